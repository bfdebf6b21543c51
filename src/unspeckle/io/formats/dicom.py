"""DICONDE, the profile of DICOM for non-destructive evaluation."""

from typing import TYPE_CHECKING

import numpy as np

from unspeckle.core.exceptions import InputError
from unspeckle.core.optics import PixelSize
from unspeckle.core.stated_units import convert_pixel_size
from unspeckle.io.labelled import find_frame_rate
from unspeckle.io.registry import Format, Reader
from unspeckle.io.stack import Decoder, Frame, Metadata, ReadRequest, check_fits_in_memory

if TYPE_CHECKING:
    from pydicom import Dataset

_CENTIMETRE_CODE = 3  # of the physical units of a region


def _open_dicom(request: ReadRequest) -> Decoder:
    import pydicom
    from pydicom.pixels.processing import apply_color_lut
    from pydicom.pixels.utils import pixel_array

    dataset = pydicom.dcmread(request.path, defer_size="1 MB")
    if "Rows" not in dataset:
        raise InputError("the data set holds no image")
    frame_count = int(dataset.get("NumberOfFrames") or 1)
    shape = (dataset.Rows, dataset.Columns)
    # Frames are read from the file one at a time, unless it is compressed as a whole.
    is_deflated = dataset.file_meta.TransferSyntaxUID.is_deflated
    if is_deflated:
        check_fits_in_memory((frame_count, *shape))
    rescaling = _get_functional_group(dataset, "PixelValueTransformationSequence")
    slope = float(rescaling.get("RescaleSlope") or 1)
    intercept = float(rescaling.get("RescaleIntercept") or 0)

    def decode_frame(index: int) -> Frame:
        values = pixel_array(dataset if is_deflated else request.path, index=index)
        values = values.astype(values.dtype.newbyteorder("="), copy=False)
        padding = dataset.get("PixelPaddingValue")
        valid = None if padding is None or values.ndim == 3 else values != padding
        if dataset.get("PhotometricInterpretation") == "PALETTE COLOR":
            values = apply_color_lut(values, dataset)[..., :3]
        elif (slope, intercept) != (1, 0):
            values = values * slope + intercept
        return Frame(values, valid)

    return Decoder(frame_count, shape, decode_frame, _read_metadata(dataset, rescaling))


def _get_functional_group(dataset: Dataset, keyword: str) -> Dataset:
    """Return the shared functional group `keyword` of an enhanced image, or else `dataset`."""
    shared = dataset.get("SharedFunctionalGroupsSequence")
    group: Dataset = shared[0][keyword][0] if shared and shared[0].get(keyword) else dataset
    return group


def _read_metadata(dataset: Dataset, rescaling: Dataset) -> Metadata:
    from pydicom import uid

    time = None
    frame_rate = None
    if intervals := dataset.get("FrameTimeVector"):
        time = np.cumsum(np.array(intervals, np.float64)) / 1000
        frame_rate = find_frame_rate(time)
    elif interval := dataset.get("FrameTime"):
        frame_rate = 1000 / float(interval)
    syntax = dataset.file_meta.TransferSyntaxUID
    is_jpeg = syntax in (uid.JPEGBaseline8Bit, uid.JPEGExtended12Bit)
    lossy_compression = "JPEG" if is_jpeg else None
    if not is_jpeg and dataset.get("LossyImageCompression") == "01":
        lossy_compression = str(dataset.get("LossyImageCompressionMethod") or "a lossy method")
    units = rescaling.get("RescaleType")
    return Metadata(
        units=None if units in (None, "", "US") else str(units),  # US means unspecified
        pixel_size=_read_pixel_size(dataset),
        frame_rate=frame_rate,
        time=time,
        lossy_compression=lossy_compression,
    )


def _read_pixel_size(dataset: Dataset) -> PixelSize | None:
    if spacing := _get_functional_group(dataset, "PixelMeasuresSequence").get("PixelSpacing"):
        return convert_pixel_size(float(spacing[0]) / 1000, float(spacing[1]) / 1000, "m")
    if all(dataset.get(f"PhysicalUnits{axis}Direction") == _CENTIMETRE_CODE for axis in "YX"):
        height, width = (abs(dataset.get(f"PhysicalDelta{axis}", 0)) / 100 for axis in "YX")
        return convert_pixel_size(height, width, "m")
    return None


FORMAT = Format(
    "DICONDE", Reader(lambda _, header: header[128:132] == b"DICM", _open_dicom, (".dcm",))
)
