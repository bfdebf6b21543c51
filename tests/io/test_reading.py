"""Stored values to radians and to masks."""

import struct
import zlib
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import tifffile
import xarray
from PIL import Image

from tests.io.writers import quantize, write_hdf5, write_tiff
from unspeckle import read_mask, read_phase, write_phase
from unspeckle.core.phase import wrap_phase
from unspeckle.io.reading import apply_phase_scale, find_phase_scale, open_maps, read_map
from unspeckle.io.stack import Frame, Metadata
from unspeckle.metrics import phase_error


def save_map(values):
    np.save("map.npy", values)
    return Path("map.npy")


@pytest.mark.parametrize("noise", [0, 0.1, 0.7, 3])
@pytest.mark.parametrize("period", [256, 255, 196, 1024, 4096, 65536])
def test_the_period_is_read_from_the_jumps(fringes, period, noise):
    phase = fringes + np.random.default_rng(0).normal(0, noise, fringes.shape)
    reading = read_map(save_map(quantize(phase, period, np.uint8 if period < 257 else np.uint16)))
    assert reading.period == pytest.approx(period, rel=1e-3)
    assert phase_error(reading.data, phase) < 0.01


@pytest.mark.parametrize(
    ("encode", "period"),
    [
        (lambda p: np.rint((wrap_phase(p) + np.pi) * 195 / (2 * np.pi)).astype(np.uint8), 195),
        (lambda p: quantize(p, 4096, np.uint16) << 4, 65536),
        (lambda p: quantize(p, 256, np.uint16) * 257, 256 * 257),
        (lambda p: quantize(p, 256, np.float32), 256),
        (lambda p: (quantize(p, 65536, np.int32) - 32768).astype(np.int16), 65536),
    ],
)
def test_other_scalings_of_grey_levels(fringes, encode, period):
    reading = read_map(save_map(encode(fringes)))
    assert reading.period == pytest.approx(period, rel=1e-3)
    assert phase_error(reading.data, fringes) < 0.012


def test_a_carrier_that_skips_the_top_levels():
    carrier = 2 * np.pi / 7 * np.arange(140) + np.zeros((30, 1)) + 0.2
    assert read_map(save_map(quantize(carrier, 256))).period == pytest.approx(256, rel=0.005)


def test_few_uneven_levels_still_give_the_period(fringes):
    noisy = fringes + np.random.default_rng(0).normal(0, 0.7, fringes.shape)
    stretched = (quantize(noisy, 64) * 3.99).astype(np.uint8)
    assert read_map(save_map(stretched)).period == pytest.approx(255.4, rel=0.005)


def test_a_zero_filled_background_does_not_hide_the_jumps(fringes):
    grey = np.pad(quantize(fringes / 4, 196), 30)
    assert read_map(save_map(grey)).period == pytest.approx(196, rel=0.01)


def test_without_jumps_the_dtype_decides_or_period_is_required():
    ramp = np.linspace(-1, 1.5, 90) + np.random.default_rng(0).normal(0, 0.05, (40, 90))
    for period, dtype in ((256, np.uint8), (65536, np.uint16)):
        assert phase_error(read_phase(save_map(quantize(ramp, period, dtype))), ramp) < 0.01
    path = save_map(quantize(ramp, 4096, np.uint16))
    with pytest.raises(ValueError, match=r"too few 2π jumps.*--period"):
        read_phase(path)
    assert phase_error(read_phase(path, period=4096), ramp) < 0.001
    assert (read_phase(save_map(np.zeros((5, 5), np.uint8))) == np.float32(-np.pi)).all()


def write_scrambled_palette(path, grey):
    order = np.random.default_rng(0).permutation(256).astype(np.uint8)
    image = Image.fromarray(np.argsort(order).astype(np.uint8)[grey])
    image.putpalette(np.repeat(order, 3).tobytes())
    return image.save(path)


WRITERS = {
    "plain": lambda path, grey: Image.fromarray(grey).save(path),
    "rgb": lambda path, grey: Image.fromarray(grey).convert("RGB").save(path),
    "rgba": lambda path, grey: Image.fromarray(grey).convert("RGBA").save(path),
    "palette": write_scrambled_palette,
}


@pytest.mark.parametrize("suffix", [".png", ".bmp", ".tif"])
@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("name", ["no extension", "相位 图.JPG"])
def test_any_grey_image_is_read_by_content(tmp_path, fringes, suffix, writer, name):
    path = tmp_path / f"map{suffix}"
    WRITERS[writer](path, quantize(fringes, 256))
    phase = read_phase(path.rename(tmp_path / name))
    assert phase.dtype == np.float32
    assert phase_error(phase, quantize(fringes, 256) * (2 * np.pi / 256) - np.pi) < 1e-6


@pytest.mark.parametrize(
    ("encode", "options"),
    [
        (lambda p: wrap_phase(p).astype(np.float32), {"compression": "lzw", "byteorder": ">"}),
        (lambda p: p % (2 * np.pi), {"bigtiff": True, "tile": (32, 32)}),
        (lambda p: wrap_phase(p)[None], {}),
        (lambda p: 255 - quantize(p, 256), {"photometric": "miniswhite"}),
        (lambda p: np.stack([quantize(p, 256)] * 3), {"photometric": "rgb", "planarconfig": 2}),
        (lambda p: np.exp(1j * p), {}),
    ],
)
def test_tiff_variants(tmp_path, fringes, encode, options):
    tifffile.imwrite(tmp_path / "map.tif", encode(fringes), **options)
    assert phase_error(read_phase(tmp_path / "map.tif"), fringes) < 0.01


@pytest.mark.parametrize("channels", [2, 4])
def test_transparent_pixels_are_no_data_and_16_bits_are_preserved(tmp_path, fringes, channels):
    pixels = np.stack([quantize(fringes, 4096, np.uint16)] * channels, -1)
    pixels[..., -1] = 65535
    pixels[:10] = (60000, 0, 0, 0)[:channels]
    (tmp_path / "map.png").write_bytes(imagecodecs.png_encode(pixels))
    phase = read_phase(tmp_path / "map.png")
    assert np.isnan(phase[:10]).all()
    assert abs(wrap_phase(phase - fringes)[10:]).max() < 0.003


def test_masked_values_do_not_affect_the_period(fringes):
    grey = quantize(fringes, 196)
    grey[:20] = 255
    valid = grey < 255
    assert read_map(save_map(grey), mask=valid).period == 196


@pytest.mark.parametrize(
    ("encode", "message"),
    [
        (lambda p, rng: (127 + 120 * np.cos(p)).astype(np.uint8), "cosine fringes"),
        (lambda p, rng: np.cos(p), "cosine fringes"),
        (
            lambda p, rng: (127.5 + 127.5 * np.cos(p + rng.normal(0, 0.6, p.shape))).astype("u1"),
            "cos",
        ),
        (lambda p, rng: rng.exponential(60, p.shape).clip(0, 255).astype("u1"), "intensity frame"),
        (lambda p, rng: (128 + 127 * np.cos(p + rng.normal(0, 1.5, p.shape))).astype("u1"), "cos"),
        (lambda p, rng: rng.rayleigh(40, p.shape).astype("u1"), "intensity frame"),
        (lambda p, rng: rng.rayleigh(110, p.shape).clip(0, 255).astype("u1"), "intensity frame"),
        (lambda p, rng: rng.normal(120, 25, p.shape).astype("u1"), "intensity frame"),
        (lambda p, rng: rng.exponential(8, p.shape).astype("u1"), "intensity frame"),
        (
            lambda p, rng: sum(np.roll(quantize(p, 256) // 5, (n, n), (0, 1)) for n in range(5)),
            "blur",
        ),
        (lambda p, rng: np.degrees(wrap_phase(p)), "-179.* to 1[78].*--period"),
        (lambda p, rng: p, "unwrapped"),
        (lambda p, rng: wrap_phase(p) / np.pi, "not radians.*--period"),
        (lambda p, rng: (p > 9) * np.uint8(255), "like a mask"),
        (lambda p, rng: p > 9, "like a mask"),
        (lambda p, rng: np.stack([wrap_phase(p)] * 2), "holds 2 frames"),
        (lambda p, rng: np.array([[{}]], object), "cannot be read as NumPy .npy"),
    ],
)
def test_what_is_not_wrapped_phase_is_refused(fringes, encode, message):
    with pytest.raises(ValueError, match=message):
        read_phase(save_map(encode(fringes, np.random.default_rng(0))))


@pytest.mark.parametrize("noise", [0.01, 0.3, 0.5])
def test_noise_on_a_flat_phase_is_radians(noise):
    for seed in range(20):
        phase = np.random.default_rng(seed).normal(0.4, noise, (48, 64)).astype(np.float32)
        np.testing.assert_allclose(read_phase(save_map(phase)), phase, atol=1e-6)


def test_degrees_are_read_with_their_period(fringes):
    path = save_map(np.degrees(wrap_phase(fringes)))
    assert phase_error(read_phase(path, period=360), fringes) < 1e-6


def test_colour_stacks_and_truncated_files_are_refused(tmp_path, fringes):
    grey = quantize(fringes, 256)
    Image.fromarray(np.dstack([grey, grey // 2, grey])).save(tmp_path / "colour.png")
    tifffile.imwrite(tmp_path / "stack.tif", np.stack([grey] * 5))
    Image.fromarray(grey).save(tmp_path / "lossy.jpg")
    expected = {
        "colour.png": "in colour",
        "stack.tif": "5 frames",
        "lossy.jpg": "lossy compression",
    }
    for name in ("truncated.png", "truncated.bmp", "truncated.tif", "truncated.npy"):
        write_phase(tmp_path / name, wrap_phase(fringes))
        content = (tmp_path / name).read_bytes()
        (tmp_path / name).write_bytes(content[: len(content) // 2])
        expected[name] = f"{name} cannot be read"
    for name, message in expected.items():
        with pytest.raises(ValueError, match=message):
            read_phase(tmp_path / name)


def test_an_oversized_header_is_refused_before_decoding(tmp_path):
    Image.new("L", (4, 4)).save(tmp_path / "huge.png")
    content = bytearray((tmp_path / "huge.png").read_bytes())
    content[16:24] = struct.pack(">II", 90000, 90000)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    (tmp_path / "huge.png").write_bytes(content)
    with pytest.raises(ValueError, match="past the limit"):
        read_phase(tmp_path / "huge.png")


def test_a_format_that_would_lose_data_is_refused(tmp_path, fringes):
    with pytest.raises(ValueError, match="only wrapped"):
        write_phase(tmp_path / "map.png", fringes)
    with pytest.raises(ValueError, match="no data"):
        write_phase(tmp_path / "map.bmp", np.array([[0, np.nan]]))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("mode", ["1", "L", "RGB", "P"])
@pytest.mark.parametrize("suffix", [".png", ".bmp", ".tif"])
def test_white_is_valid_in_a_mask(tmp_path, fringes, mode, suffix):
    Image.fromarray(fringes > 9).convert("L").convert(mode).save(tmp_path / f"mask{suffix}")
    np.testing.assert_array_equal(read_mask(tmp_path / f"mask{suffix}"), fringes > 9)


def test_a_grey_image_is_not_a_mask(fringes):
    with pytest.raises(ValueError, match="largely grey"):
        read_mask(save_map(quantize(fringes, 256)))


@pytest.mark.parametrize("period", [65534, 4096])
def test_a_signed_stack_has_one_zero(fringes, period):
    phase = wrap_phase(0.9 + np.linspace(0, 1, 8)[:, None, None] * (fringes - fringes.min()))
    write_tiff("stack.tif", np.rint(phase * period / (2 * np.pi)).astype(np.int16))
    with open_maps(Path("stack.tif")) as maps:
        for index, expected in enumerate(phase):
            assert abs(wrap_phase(maps.read_map(index).data - expected)).max() < 0.003


def test_maps_of_different_encodings_do_not_share_a_scale(fringes):
    radians = Frame(wrap_phase(fringes))
    scale = find_phase_scale([radians], "maps")
    for other in (
        Frame(quantize(fringes, 256)),
        Frame(radians.values, metadata=Metadata(units="deg")),
        Frame(radians.values, metadata=Metadata(units="µm")),
    ):
        with pytest.raises(ValueError, match="stored as floats and as"):
            find_phase_scale([radians, other], "maps")
        with pytest.raises(ValueError, match="stored as floats and as"):
            apply_phase_scale(other, scale, "map 2")


def test_non_negative_int16_on_the_full_range_has_its_zero_at_zero():
    phase = np.linspace(0.5, 2.5, 40) * np.ones((30, 1))
    levels = np.rint(phase * 32768 / np.pi).astype(np.int16)
    np.testing.assert_allclose(read_phase(save_map(levels)), phase, atol=1e-4)


def save_with_units(values, units):
    xarray.Dataset({"data": (("y", "x"), values, {"units": units})}).to_netcdf("map.nc")
    return "map.nc"


@pytest.mark.parametrize(
    ("units", "period"),
    [("rad", 2 * np.pi), ("degrees", 360), ("°", 360), ("cycles", 1), ("counts", 2 * np.pi)],
)
def test_an_angle_is_converted_by_its_unit(units, period):
    phase = np.linspace(-1, 2, 40) * np.ones((30, 1))
    path = save_with_units(phase * period / (2 * np.pi), units)
    np.testing.assert_allclose(read_phase(path), phase, atol=1e-6)


@pytest.mark.parametrize("units", ["m", "nm", "µm", "m/m", "um m-1", "mm/s", "microstrain", "µrad"])
def test_another_quantity_requires_its_period(fringes, units):
    path = save_with_units(fringes / 20, units)
    with pytest.raises(ValueError, match=f"is in {units}.*--period"):
        read_phase(path)
    assert phase_error(read_phase(path, period=np.pi / 10), fringes) < 1e-5


def test_an_array_named_as_another_quantity_is_refused(fringes):
    write_hdf5("map.h5", slope_x=fringes * 1e-5)
    with pytest.raises(ValueError, match="named as slope"):
        read_phase("map.h5")
