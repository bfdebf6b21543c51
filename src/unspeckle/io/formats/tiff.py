"""TIFF and BigTIFF, with the metadata of ImageJ, OME and GDAL."""

import math
import struct
from bisect import bisect_right
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple
from xml.etree import ElementTree

import numpy as np

from unspeckle.core.exceptions import InputError
from unspeckle.core.optics import PixelSize
from unspeckle.core.stated_units import convert_pixel_size, get_unit_factor
from unspeckle.io.arrays import decode_cf
from unspeckle.io.images import ORIENTATION_TAG, split_alpha
from unspeckle.io.registry import ArrayStream, Format, Reader, Writer, match_signature
from unspeckle.io.stack import Decoder, Frame, Metadata, Pixels, ReadRequest

if TYPE_CHECKING:
    from tifffile import TiffFile, TiffPage, TiffPageSeries

_SUFFIXES = (".tif", ".tiff")
_GDAL_NODATA_TAG = 42113
_JPEG_COMPRESSIONS = (6, 7, 34892)
_MAX_CLASSIC_SIZE = 2**31  # bytes of pixel data, above which BigTIFF is written
# Graphics programs write these as defaults, in dots per inch. They are no calibration.
_PRINT_RESOLUTIONS = (1, 2.54, 72, 75, 90, 96, 100, 120, 144, 150, 180, 200, 240, 300, 600, 1200)
_CHANNEL_MESSAGE = "each frame has several channels; save only one"


class _FrameIndex(NamedTuple):
    """The frames of a file: their number, a page that describes them, and a reader of each."""

    frame_count: int
    first_page: TiffPage
    read_pixels: Callable[[int], tuple[TiffPage, Pixels]]


def _open_tiff(request: ReadRequest) -> Decoder:
    import tifffile

    with ExitStack() as cleanup:
        file = cleanup.enter_context(tifffile.TiffFile(request.path))
        _check_not_truncated(file)
        ome = None
        with suppress(ElementTree.ParseError):  # the pages are readable without it
            ome = ElementTree.fromstring(file.ome_metadata or "")
        index = _index_series(file) or _index_pages(file, ome)
        page = index.first_page
        imagej = file.imagej_metadata
        # A stack may have one page for all its frames. If it is truncated, tifffile reads that one.
        stated_count = int((imagej or {}).get("images", 1))
        if index.frame_count < stated_count // page.samplesperpixel:
            raise EOFError(f"the file is truncated before the last of its {stated_count} frames")

        def decode_frame(frame_index: int) -> Frame:
            return _interpret_pixels(*index.read_pixels(frame_index), imagej)

        decoder = Decoder(
            index.frame_count,
            (page.imagelength, page.imagewidth),
            decode_frame,
            _read_metadata(file, page, ome),
            orientation=int(page.tags.valueof(ORIENTATION_TAG, 1)),
        )
        return replace(decoder, close=cleanup.pop_all().close)


def _check_not_truncated(file: TiffFile) -> None:
    """tifffile stops without an error at the last page that it can reach."""
    page_count = len(file.pages)
    file.filehandle.seek(file.pages.next_page_offset or 0)
    if struct.unpack(file.tiff.offsetformat, file.filehandle.read(file.tiff.offsetsize))[0]:
        raise EOFError(f"the file is truncated after {page_count} frames")


def _check_shapes(shapes: set[tuple[int, int, int]]) -> None:
    """Each shape is a page's (depth, rows, columns)."""
    if len(shapes) != 1 or any(depth > 1 for depth, _, _ in shapes):
        sizes = sorted(shape if shape[0] > 1 else shape[1:] for shape in shapes)
        raise InputError(f"the frames have different sizes, or are volumes: {sizes}")


def _get_shape(page: TiffPage) -> tuple[int, int, int]:
    return page.imagedepth, page.imagelength, page.imagewidth


def _index_series(file: TiffFile) -> _FrameIndex | None:
    """Index a file whose description lists its frames, which then need not have a page each."""
    if file.is_ome or not (file.is_imagej or file.is_shaped or file.is_stk):
        return None
    if any(series.kind not in ("imagej", "shaped", "stk") for series in file.series):
        return None
    parts: list[TiffPageSeries] = [x for x in file.series if not x.keyframe.is_reduced]
    _check_shapes({_get_shape(series.keyframe) for series in parts})
    for axes in {series.axes.replace("S", "") for series in parts}:
        if "C" in axes and len(axes) > 3:
            raise InputError(_CHANNEL_MESSAGE)
        if {"Y", "X"} <= set(axes) and not axes.endswith("YX") and axes != "YXC":
            raise InputError(f"the axes are {axes}; save the stack with the axes TYX")
    starts = [0, *accumulate(series.size // series.keyframe.size for series in parts)]

    def read_pixels(index: int) -> tuple[TiffPage, Pixels]:
        part_index = bisect_right(starts, index) - 1
        series = parts[part_index]
        index -= starts[part_index]
        page = series.keyframe
        if series.dataoffset is None:
            return page, series.asarray(key=index)
        assert page.dtype is not None
        file.filehandle.seek(series.dataoffset + index * page.nbytes)
        return page, file.filehandle.read_array(file.byteorder + page.dtype.char, page.size)

    return _FrameIndex(starts[-1], parts[0].keyframe, read_pixels)


def _index_pages(file: TiffFile, ome: ElementTree.Element | None) -> _FrameIndex:
    """Index this file's own pages in file order, whatever their compression, less thumbnails."""

    def read_page(page_index: int) -> TiffPage:
        return file.pages[page_index].aspage()

    indices = list(range(len(file.pages)))
    # Parsing a page costs as much as decoding a small one, so a uniform file is checked lazily.
    if not file.is_uniform:
        indices = [index for index in indices if _holds_frame(read_page(index))]
    if not indices:
        raise InputError("the file holds no full-resolution image")
    first_page = read_page(indices[0])
    _check_shapes({_get_shape(first_page)})
    if ome is not None:
        indices = _order_ome_pages(ome, indices)

    def read_pixels(index: int) -> tuple[TiffPage, Pixels]:
        page = read_page(indices[index])
        _check_shapes({_get_shape(first_page), _get_shape(page)})
        return page, page.asarray()

    return _FrameIndex(len(indices), first_page, read_pixels)


def _holds_frame(page: TiffPage) -> bool:
    return not page.is_reduced and not page.is_mask


def _order_ome_pages(ome: ElementTree.Element, indices: list[int]) -> list[int]:
    """Sort the page `indices` by the time points that the OME-XML assigns to this file's pages."""
    images = ome.findall(".//{*}Pixels")
    for image in images:
        plane_count = int(image.get("SizeT", 1)) * int(image.get("SizeZ", 1))
        if len(image.findall("{*}Channel")) > 1 and plane_count > 1 and len(indices) > 1:
            raise InputError(_CHANNEL_MESSAGE)
    positions = {
        int(entry.get("IFD", 0)): (int(entry.get("FirstT", 0)), int(entry.get("FirstZ", 0)))
        for entry in ome.iterfind(".//{*}TiffData")
        if entry.findtext("{*}UUID") in (None, ome.get("UUID"))
    }
    if len(images) == 1 and positions.keys() == set(indices):
        return sorted(indices, key=positions.__getitem__)
    return indices


def _interpret_pixels(page: TiffPage, pixels: Pixels, imagej: Mapping[str, object] | None) -> Frame:
    """Apply the samples, the fill value and the photometric interpretation of `page`."""
    from tifffile import PHOTOMETRIC

    colour_count = 3 if page.photometric in (PHOTOMETRIC.RGB, PHOTOMETRIC.YCBCR) else 1
    has_alpha = page.extrasamples in ((1,), (2,))
    if page.samplesperpixel != colour_count + has_alpha:
        raise InputError(f"each frame has {page.samplesperpixel} channels; save only one")
    pixels = pixels.reshape(page.shape)
    if page.axes.startswith("S"):
        pixels = np.moveaxis(pixels, 0, -1)
    values, valid = split_alpha(pixels.reshape(page.imagelength, page.imagewidth, -1))
    if (fill_value := page.tags.valueof(_GDAL_NODATA_TAG)) is not None:
        has_data = decode_cf(values, {"_FillValue": float(fill_value.replace(",", "."))}).valid
        if has_data is not None:
            has_data = np.atleast_3d(has_data).any(axis=2)
            valid = has_data if valid is None else valid & has_data
    if imagej is not None:
        # ImageJ's lookup table, inverting or not, changes the display and not the pixel values.
        return Frame(_apply_imagej_calibration(values, imagej), valid)
    # A 16-bit palette only tints the display; its indices have the finer resolution.
    if page.photometric == PHOTOMETRIC.PALETTE and page.colormap is not None:
        if page.bitspersample <= 8:
            palette = page.colormap.T >> (8 if page.colormap.max() > 255 else 0)
            values = palette.astype(np.uint8)[values.astype(np.uint8)]
    elif page.photometric == PHOTOMETRIC.MINISWHITE and values.dtype.kind in "bu":
        values = ~values if values.dtype == bool else 2**page.bitspersample - 1 - values
    return Frame(values, valid)


def _apply_imagej_calibration(values: Pixels, imagej: Mapping[str, object]) -> Pixels:
    """Apply a straight-line calibration, which is also how ImageJ stores signed 16-bit images."""
    if imagej.get("cf") != 0 or values.dtype.kind != "u":
        return values
    offset = float(str(imagej.get("c0", 0)))
    scale = float(str(imagej.get("c1", 1)))
    if (offset, scale) == (0, 1):
        return values
    calibrated = offset + scale * values
    return calibrated.astype(np.int16 if (offset, scale) == (-32768, 1) else np.float32)


def _read_metadata(file: TiffFile, page: TiffPage, ome: ElementTree.Element | None) -> Metadata:
    from tifffile import PHOTOMETRIC, RESUNIT

    # The description of a file that is not in ImageJ's format may hold the same keys as JSON.
    description = file.imagej_metadata or (file.shaped_metadata or [{}])[0]
    length_units = _unescape_unit(description.get("unit"))
    value_units = _unescape_unit(description.get("vunit") or description.get("units"))
    if not file.is_imagej and page.resolutionunit == RESUNIT.NONE and page.resolution == (1, 1):
        # There is no resolution to which "unit" could refer.
        value_units = value_units or length_units
        length_units = None
    pixel_size = _read_pixel_size(page, length_units)
    interval = description.get("finterval")
    time_units = _unescape_unit(description.get("tunit")) or "s"
    if ome is not None and (image := ome.find(".//{*}Pixels")) is not None:
        height, width = (
            float(image.get(f"PhysicalSize{axis}", 0))
            * (get_unit_factor(image.get(f"PhysicalSize{axis}Unit", "µm"), "length") or 0)
            for axis in "YX"
        )
        pixel_size = convert_pixel_size(height, width, "m") or pixel_size
        interval = image.get("TimeIncrement")
        time_units = image.get("TimeIncrementUnit", "s")
    seconds = float(interval or 0) * (get_unit_factor(time_units, "time") or 0)
    return Metadata(
        units=value_units,
        pixel_size=pixel_size,
        frame_rate=float(f"{1 / seconds:.12g}") if seconds > 0 else None,
        lossy_compression="JPEG" if page.compression in _JPEG_COMPRESSIONS else None,
        channel="mosaic" if page.photometric == PHOTOMETRIC.CFA else None,
    )


def _unescape_unit(units: object) -> str | None:
    """ImageJ escapes the micro sign."""
    return str(units).replace("\\u00B5", "µ") if units else None


def _read_pixel_size(page: TiffPage, units: str | None) -> PixelSize | None:
    """Read the resolution tags in `units`, the description's, or else in centimetres."""
    from tifffile import RESUNIT

    if "XResolution" not in page.tags or not all(page.resolution):
        return None
    x_resolution, y_resolution = page.resolution
    if units in (None, "inch"):
        if units is None and page.resolutionunit != RESUNIT.CENTIMETER:
            return None
        dots_per_inch = x_resolution * (1 if units else 2.54)
        if any(math.isclose(dots_per_inch, x, rel_tol=0.002) for x in _PRINT_RESOLUTIONS):
            return None
    return convert_pixel_size(1 / y_resolution, 1 / x_resolution, units or "cm")


def _write_tiff(path: Path, array: ArrayStream) -> None:
    import tifffile

    metadata = array.metadata
    description: dict[str, str | float] = {"axes": "TYX"[-len(array.shape) :]}
    resolution = None
    if metadata.units:
        description["vunit"] = metadata.units
    if metadata.pixel_size:
        height, width = metadata.pixel_size
        resolution = (0.01 / width, 0.01 / height)
        description["unit"] = "cm"
    if metadata.frame_rate:
        description["finterval"] = 1 / metadata.frame_rate
    is_large = math.prod(array.shape) * array.dtype.itemsize > _MAX_CLASSIC_SIZE
    # ImageJ reads the frame interval only from its own format, which has few types and no BigTIFF.
    suits_imagej = array.dtype in (np.uint8, np.uint16, np.float32) and not is_large
    tifffile.imwrite(
        path,
        iter(array.frames),
        shape=array.shape,
        dtype=array.dtype,
        photometric="minisblack",
        bigtiff=is_large,
        imagej=bool(metadata.frame_rate) and suits_imagej,
        resolution=resolution,
        resolutionunit="CENTIMETER" if resolution else None,
        metadata=description,
    )


FORMAT = Format(
    "TIFF",
    Reader(match_signature(b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"), _open_tiff, _SUFFIXES),
    array_writer=Writer(_write_tiff, _SUFFIXES, "exact"),
)
