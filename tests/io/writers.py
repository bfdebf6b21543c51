"""Writers of test files, which share no code with the readers under test."""

import struct
from fractions import Fraction
from pathlib import Path

import av
import h5py
import numpy as np
import pydicom
import tifffile
import xarray
import zarr
from scipy.io import savemat

from unspeckle.io.formats import open_stack


def read_metadata(name):
    with open_stack(Path(name), role="frames") as stack:
        return stack.read_frame(0).metadata


def quantize(phase, period, dtype=np.uint8):
    return (np.rint((phase + np.pi) * period / (2 * np.pi)) % period).astype(dtype)


def make_frames(frame_count=5, dtype="u1", shape=(6, 8), high=255):
    return np.random.default_rng(0).uniform(0, high, (frame_count, *shape)).astype(dtype)


def move_frames_last(values):
    return np.moveaxis(values, 0, -1) if values.ndim == 3 else values


def write_matlab_5(path, **arrays):
    savemat(path, {name: move_frames_last(x) for name, x in arrays.items()}, appendmat=False)


def write_matlab_header(path, text=b"MATLAB 7.3 MAT-file"):
    with Path(path).open("r+b") as file:
        file.write(text.ljust(124) + b"\0\2IM")


def write_matlab_73(path, **arrays):
    with h5py.File(path, "w", userblock_size=512) as file:
        for name, values in arrays.items():
            stored = move_frames_last(values).T
            if values.dtype.kind == "c":
                stored = np.rec.fromarrays([stored.real, stored.imag], names="real,imag")
            is_logical = values.dtype == bool
            stored = stored.astype("u1") if is_logical else stored
            dataset = file.create_dataset(name, data=stored, compression="gzip")
            dataset.attrs["MATLAB_class"] = np.bytes_("logical" if is_logical else "double")
    write_matlab_header(path)


def write_hdf5(path, **arrays):
    with h5py.File(path, "w", userblock_size=2048) as file:
        file.create_group("entry").update(arrays)


def write_npz(path, **arrays):
    with Path(path).open("wb") as file:
        np.savez_compressed(file, **arrays)


def write_zarr_group(path, **arrays):
    group = zarr.open_group(path, mode="w")
    for name, values in arrays.items():
        group[name] = values


def write_zarr_2(path, values):
    zarr.save_array(path, values, zarr_format=2)


def write_netcdf_3(path, values):
    dimensions = ("time", "y", "x")[-values.ndim :]
    if values.dtype.kind == "u":  # the format has only signed integers
        variable = (dimensions, values.view(f"i{values.itemsize}"), {"_Unsigned": "true"})
    else:
        variable = (dimensions, values)
    xarray.Dataset({"frames": variable}).to_netcdf(path, engine="scipy")


def write_npy(path, values):
    with Path(path).open("wb") as file:
        np.save(file, np.asfortranarray(values))


def write_tiff(path, values, **options):
    tifffile.imwrite(path, values, **{"photometric": "minisblack"} | options)


def write_tiff_by_page(path, values):
    with tifffile.TiffWriter(path) as file:
        for frame in values.reshape(-1, *values.shape[-2:]):
            file.write(frame)


def write_pgm(path, values):
    frames = values.reshape(-1, *values.shape[-2:])
    max_value = 255 if values.itemsize == 1 else 4095
    header = f"P5\n# camera 1\n{frames.shape[2]} {frames.shape[1]}\n{max_value}\n".encode()
    images = (header + frame.astype(frame.dtype.newbyteorder(">")).tobytes() for frame in frames)
    Path(path).write_bytes(b"".join(images))


def write_dicom(path, values, **elements):
    dataset = pydicom.Dataset()
    dataset.SOPClassUID = pydicom.uid.SecondaryCaptureImageStorage
    dataset.set_pixel_data(values, "MONOCHROME2", 8 * values.itemsize)
    dataset.update(elements)
    dataset.save_as(path, enforce_file_format=True)


def write_video(
    path, values, container="matroska", codec="ffv1", pixel_format=None, rate=30, indices=None,
    options=None, is_colour=False,
):  # fmt: skip
    """`indices` are the frames' times in units of 1 / `rate`."""
    frames = values if is_colour else values.reshape(-1, *values.shape[-2:])
    source_format = "rgb24" if is_colour else "gray" if values.itemsize == 1 else "gray16le"
    with av.open(str(path), "w", format=container) as file:
        stream = file.add_stream(codec, rate, options=options or {})
        stream.codec_context.height, stream.codec_context.width = frames.shape[1:3]
        stream.codec_context.pix_fmt = pixel_format or source_format
        for index, pixels in zip(indices or range(len(frames)), frames, strict=True):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), source_format)
            frame.pts = index
            frame.time_base = Fraction(1, rate)
            file.mux(stream.encode(frame))
        file.mux(stream.encode())


def write_cine(path, values, rate=10_000, time=None, bit_depth=None, packing=0):
    frames = values.reshape(-1, *values.shape[-2:])
    frame_count, row_count, column_count = frames.shape
    bits = 8 * values.itemsize
    setup = bytearray(0x2000)
    struct.pack_into("<2sH", setup, 140, b"ST", len(setup))
    struct.pack_into("<I", setup, 768, rate)
    struct.pack_into("<I", setup, 896, bit_depth or bits)
    if time is not None:
        ticks = np.rint(np.asarray(time) * 2**32).astype("<u8") + (1_600_000_000 << 32)
        setup += struct.pack("<IHH", 8 + ticks.nbytes, 1002, 0) + ticks.tobytes()
    index_offset = 84 + len(setup)
    header = struct.pack(
        "<2s3HiIiI3I8x", b"CI", 44, 0, 1, 0, frame_count, 0, frame_count, 44, 84, index_offset
    )
    bitmap = struct.pack("<I2i2HI20x", 40, column_count, row_count, 1, bits, packing)
    images = [struct.pack("<2I", 8, frame.nbytes) + frame[::-1].tobytes() for frame in frames]
    offsets = index_offset + 8 * frame_count + len(images[0]) * np.arange(frame_count)
    Path(path).write_bytes(
        header + bitmap + setup + offsets.astype("<u8").tobytes() + b"".join(images)
    )


def write_photron(name, frames, bits, suffix, save_step=1, separator=" : "):
    frame_count, row_count, column_count = frames.shape
    if bits == 12:
        first, second = frames.reshape(-1, 2).T
        frames = np.stack([first >> 4, (first & 15) << 4 | second >> 8, second & 255], 1)
    Path(f"{name}.mraw").write_bytes(frames.astype("<u2" if bits == 16 else "u1").tobytes())
    fields = {
        "Record Rate(fps)": 100000,
        "Total Frame": frame_count,
        "Save Step": save_step,
        "Image Width": column_count,
        "Image Height": row_count,
        "Color Bit": bits,
        "Comment Text": "5 µs",
    }
    text = "#Camera Information Header\r\n"
    text += "".join(f"{key}{separator}{value}\r\n" for key, value in fields.items())
    xml = (
        "CIHX\0\xff<cih><recordInfo><recordRate>100000</recordRate></recordInfo><frameInfo>"
        f"<totalFrame>{frame_count}</totalFrame><skipFrame>{save_step}</skipFrame></frameInfo>"
        f"<imageDataInfo><resolution><width>{column_count}</width><height>{row_count}</height>"
        f"</resolution><colorInfo><bit>{bits}</bit></colorInfo></imageDataInfo></cih>\0\1"
    )
    Path(name + suffix).write_bytes((text if suffix == ".cih" else xml).encode("latin-1"))
