"""Image formats: page order, tags, calibration, colour and ImageJ's ROIs."""

from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps
from roifile import ROI_OPTIONS, ROI_TYPE, ImagejRoi

from tests.io.writers import (
    make_frames,
    quantize,
    read_metadata,
    write_dicom,
    write_tiff,
)
from unspeckle import AmbiguousInputError, read_frames, read_mask, read_phase, write_phase
from unspeckle.core.phase import wrap_phase
from unspeckle.io.frames import read_recording

IMAGEJ = {"description": "ImageJ=1.54u\n", "metadata": None}


@pytest.mark.parametrize("compressed_index", [0, 1, 2, 7])
def test_tiff_pages_keep_their_order_under_mixed_compression(compressed_index):
    frames = make_frames(9)
    with tifffile.TiffWriter("stack.tif") as file:
        for index, frame in enumerate(frames):
            file.write(
                frame, metadata=None, compression="lzw" if index == compressed_index else None
            )
        file.write(frames[0, ::2, ::2], metadata=None, subfiletype=1)
    np.testing.assert_array_equal(read_frames("stack.tif"), frames)


def test_a_tiff_page_of_another_size_is_named():
    with tifffile.TiffWriter("stack.tif") as file:
        for index, frame in enumerate(make_frames(12)):
            file.write(frame.T if index == 4 else frame, metadata=None)
    with pytest.raises(ValueError, match=r"frame 4 of stack\.tif.*different sizes"):
        read_frames("stack.tif")


def test_each_file_of_an_ome_set_gives_its_own_frames_in_time_order():
    frames = make_frames(4)
    entries = "".join(
        f'<TiffData FirstT="{time}" IFD="{1 - time % 2}" PlaneCount="1">'
        f'<UUID FileName="f{time // 2}.ome.tif">urn:uuid:{time // 2}</UUID></TiffData>'
        for time in range(4)
    )
    for index in range(2):
        xml = (
            '<?xml version="1.0"?><OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06" '
            f'UUID="urn:uuid:{index}"><Image><Pixels DimensionOrder="XYCZT" Type="uint8" SizeX="8" '
            f'SizeY="6" SizeZ="1" SizeC="1" SizeT="4"><Channel/>{entries}</Pixels></Image></OME>'
        )
        pages = frames[2 * index : 2 * index + 2][::-1]
        write_tiff(f"f{index}.ome.tif", pages, description=xml, metadata=None, ome=False)
    np.testing.assert_array_equal(read_frames("."), frames)
    np.testing.assert_array_equal(read_frames("f1.ome.tif"), frames[2:])


@pytest.mark.parametrize("options", [{"imagej": True}, {"ome": True}])
def test_a_tiff_of_several_channels_is_refused(options):
    write_tiff("stack.tif", np.zeros((3, 2, 6, 8), "u1"), metadata={"axes": "TCYX"}, **options)
    with pytest.raises(ValueError, match="several channels"):
        read_frames("stack.tif")


def test_the_lookup_table_of_imagej_does_not_change_the_values():
    (values,) = make_frames(1)
    inverting_table = np.tile(np.arange(255, -1, -1, dtype="u2") * 256, (3, 1))
    write_tiff("white.tif", values, photometric="miniswhite", **IMAGEJ)
    write_tiff("palette.tif", values, photometric="palette", colormap=inverting_table, **IMAGEJ)
    np.testing.assert_array_equal(read_frames(["white.tif", "palette.tif"]), [values, values])


def test_signed_16_bit_values_from_imagej():
    (values,) = make_frames(1, "i2") - 100
    calibration = {"cf": 0, "c0": -32768.0, "c1": 1.0, "vunit": "Gray Value"}
    write_tiff(
        "map.tif", (values.astype(int) + 32768).astype("u2"), imagej=True, metadata=calibration
    )
    np.testing.assert_array_equal(read_frames("map.tif")[0], values, strict=True)


@pytest.mark.parametrize("fill_value", [0, -9999, -3.4028235e38])
def test_gdal_nodata_is_no_data(fringes, fill_value):
    phase = np.where(fringes > 3, wrap_phase(fringes), np.nan).astype(np.float32)
    tag = (42113, "s", 0, str(fill_value), True)
    write_tiff("map.tif", np.nan_to_num(phase, nan=fill_value), extratags=[tag])
    np.testing.assert_allclose(read_phase("map.tif"), phase, atol=1e-6)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_is_applied_as_viewers_apply_it(orientation):
    image = Image.fromarray(make_frames(1)[0])
    exif = Image.Exif()
    exif[274] = orientation
    image.save("frame.png", exif=exif)
    image.save("frame.jpg", exif=exif, quality=100)
    write_tiff("frame.tif", np.asarray(image), extratags=[(274, "H", 1, orientation, True)])
    with Image.open("frame.png") as stored:
        expected = np.asarray(ImageOps.exif_transpose(stored), int)
    for frame in read_frames(["frame.png", "frame.tif", "frame.jpg"]):
        np.testing.assert_allclose(frame, expected, atol=2)


@pytest.mark.parametrize(
    ("options", "pixel_size", "frame_rate"),
    [
        (
            {"imagej": True, "resolution": (4, 2), "metadata": {"unit": "mm", "finterval": 0.002}},
            (5e-4, 2.5e-4),
            500,
        ),
        (
            {
                "imagej": True,
                "resolution": (0.1, 0.1),
                "metadata": {"unit": "\\u00B5m", "finterval": 4, "tunit": "ms"},
            },
            (1e-5, 1e-5),
            250,
        ),
        (
            {"ome": True, "metadata": {"PhysicalSizeX": 5, "PhysicalSizeY": 7, "TimeIncrement": 2}},
            (7e-6, 5e-6),
            0.5,
        ),
        ({"resolution": (40, 40), "resolutionunit": "CENTIMETER"}, (2.5e-4, 2.5e-4), None),
        ({"resolution": (28.35, 28.35), "resolutionunit": "CENTIMETER"}, None, None),
        ({"resolution": (300, 300), "resolutionunit": "INCH"}, None, None),
        ({"metadata": {"unit": "nm"}}, None, None),
        ({"resolution": (0, 0), "resolutionunit": "CENTIMETER"}, None, None),
        ({}, None, None),
    ],
)
def test_tiff_calibration_is_read(options, pixel_size, frame_rate):
    write_tiff("stack.tif", make_frames(), **options)
    metadata = read_metadata("stack.tif")
    assert metadata.pixel_size == pytest.approx(pixel_size)
    assert metadata.frame_rate == frame_rate


def test_tiff_calibration_is_written_in_the_standard_tags():
    write_phase("map.tif", np.zeros((6, 8)), pixel_size=(5e-4, 2.5e-4))
    with tifffile.TiffFile("map.tif") as file:
        assert file.pages[0].get_resolution("CENTIMETER") == pytest.approx((40, 20))


def test_diconde_metadata_is_read():
    frames = make_frames(3, "u2")
    rescaling = {"RescaleSlope": 0.5, "RescaleIntercept": -10, "RescaleType": "nm"}
    write_dicom("scan", frames, PixelSpacing=[0.2, 0.1], FrameTime=40, **rescaling)
    values, metadata = read_recording("scan")
    np.testing.assert_array_equal(values, frames * 0.5 - 10)
    assert metadata.pixel_size == pytest.approx((2e-4, 1e-4))
    assert (metadata.frame_rate, metadata.units) == (25, "nm")


def test_plain_pgm_keeps_its_levels():
    Path("frame.pgm").write_text("P2\n3 2 # size\n1023\n0 5 1000\n7 8 9\n")
    np.testing.assert_array_equal(read_frames("frame.pgm"), [[[0, 5, 1000], [7, 8, 9]]])


@pytest.mark.parametrize("suffix", ["png", "bmp", "tif", "ppm"])
@pytest.mark.parametrize(
    ("gains", "channel"),
    [((1, 0.15, 0.03), 0), ((0.1, 1, 0.4), 1), ((0, 0, 1), 2), ((1, 0.9, 1), 1)],
)
def test_a_colour_frame_gives_its_lit_channel(suffix, gains, channel):
    rgb = (make_frames(1)[0, ..., None] * gains).astype(np.uint8)
    Image.fromarray(rgb).save(f"frame.{suffix}")
    frames, metadata = read_recording(f"frame.{suffix}")
    np.testing.assert_array_equal(frames[0], rgb[..., channel])
    assert metadata.channel == ("red", "green", "blue")[channel]
    np.testing.assert_array_equal(read_frames(f"frame.{suffix}", channel="Blue")[0], rgb[..., 2])
    with pytest.raises(ValueError, match="in colour"):
        read_phase(f"frame.{suffix}")


def test_false_colour_has_no_lit_channel(fringes):
    rgb = np.dstack([quantize(fringes + shift, 256) for shift in (0, 2, 4)])
    Image.fromarray(rgb).save("plot.png")
    with pytest.raises(AmbiguousInputError, match=r"--channel.*false-colour"):
        read_frames("plot.png")


def test_a_channel_of_a_grey_file_is_refused():
    write_tiff("frame.tif", make_frames())
    with pytest.raises(ValueError, match="omit channel"):
        read_frames("frame.tif", channel="red")


@pytest.mark.parametrize("name", ["map.jpg", "map.tif"])
def test_jpeg_is_noted_for_frames_and_refused_for_phase(fringes, name):
    Image.fromarray(quantize(fringes, 256)).save(name, compression="jpeg")
    assert read_recording(name).metadata.lossy_compression == "JPEG"
    with pytest.raises(ValueError, match="lossy compression"):
        read_phase(name, period=256)


def test_an_imagej_roi_is_valid_inside():
    y, x = np.indices((120, 160)) + 0.5
    bounds = {"left": 20, "top": -10, "right": 100, "bottom": 50}
    corner_distance = np.hypot(np.maximum(abs(x - 60) - 25, 0), np.maximum(abs(y - 20) - 15, 0))
    cases = [
        (ImagejRoi(roitype=ROI_TYPE.RECT, **bounds), (x > 20) & (x < 100) & (y < 50)),
        (ImagejRoi(roitype=ROI_TYPE.OVAL, **bounds), np.hypot((x - 60) / 40, (y - 20) / 30) < 1),
        (
            ImagejRoi(roitype=ROI_TYPE.RECT, rounded_rect_arc_size=30, **bounds),
            corner_distance < 15,
        ),
        (
            ImagejRoi.frompoints([[100, 60], [140, 60], [100, 101]]),
            (x > 100) & (y > 60) & ((x - 100) / 40 + (y - 60) / 41 < 1),
        ),
    ]
    for number, (roi, expected) in enumerate(cases):
        roi.tofile("area.roi")
        roi.tofile("RoiSet.zip", name=str(number))
        np.testing.assert_array_equal(read_mask("area.roi", shape=x.shape), expected)
    union = np.any([expected for _, expected in cases], axis=0)
    np.testing.assert_array_equal(read_mask("RoiSet.zip", shape=x.shape), union)
    ImagejRoi(roitype=ROI_TYPE.LINE).tofile("line.roi")
    with pytest.raises(ValueError, match="select an area"):
        read_mask("line.roi", shape=x.shape)


def test_a_spline_roi_through_points_of_a_circle_is_that_circle():
    angles = np.arange(8) * np.pi / 4
    roi = ImagejRoi.frompoints(60 + 50 * np.column_stack([np.cos(angles), np.sin(angles)]))
    roi.roitype = ROI_TYPE.POLYGON
    roi.options |= ROI_OPTIONS.SPLINE_FIT
    roi.tofile("spline.roi")
    assert read_mask("spline.roi", shape=(120, 120)).sum() == pytest.approx(
        np.pi * 50**2, rel=0.005
    )


def test_a_composite_roi_with_a_curve_and_a_hole():
    parabola = [0, 10, 10, 2, 55, 130, 100, 10, 4]  # its area is 2/3 of 90 x 60
    hole = [0, 50, 20, 1, 60, 20, 1, 60, 30, 1, 50, 30, 4]
    path = np.array(parabola + hole, "f4")
    roi = ImagejRoi(roitype=ROI_TYPE.RECT, shape_roi_size=len(path), multi_coordinates=path)
    roi.tofile("composite.roi")
    assert read_mask("composite.roi", shape=(120, 120)).sum() == pytest.approx(3500, rel=0.005)
