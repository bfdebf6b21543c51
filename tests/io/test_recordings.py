"""Video and the recordings of high-speed cameras."""

import os
import struct
from pathlib import Path

import av
import numpy as np
import pytest

from tests.io.writers import make_frames, read_metadata, write_cine, write_photron, write_video
from unspeckle import read_frames, read_phase
from unspeckle.io.formats import list_companion_files, open_stack
from unspeckle.io.frames import read_recording


@pytest.mark.parametrize(("suffix", "separator"), [(".cih", " : "), (".cih", ":"), (".cihx", "")])
def test_the_photron_save_step_divides_the_frame_rate(suffix, separator):
    write_photron("shot", make_frames(3), 8, suffix, save_step=10, separator=separator)
    assert read_metadata("shot.mraw").frame_rate == 10_000
    assert list_companion_files(Path("shot.mraw")) == [Path(f"shot{suffix}"), Path("shot.mraw")]


def test_a_truncated_photron_recording_names_the_frame():
    write_photron("shot", make_frames(3), 8, ".cih")
    os.truncate("shot.mraw", Path("shot.mraw").stat().st_size - 1)
    with pytest.raises(ValueError, match=r"frame 2 of shot.*truncated"):
        read_frames("shot.cih")


@pytest.mark.parametrize("container", ["avi", "mp4", "matroska"])
def test_reordered_frames_of_lossy_video_are_read_in_any_order(container):
    levels = 20 + 7 * np.arange(30)
    frames = (levels[:, None, None] + np.zeros((32, 48))).astype(np.uint8)
    options = {"g": "8", "bf": "2", "qmax": "2", "sc_threshold": "1000000000"}
    write_video("clip", frames, container, "mpeg4", "yuv420p", options=options)
    with open_stack(Path("clip"), role="frames") as stack:
        assert stack.frame_count == 30
        assert (stack.metadata.frame_rate, stack.metadata.lossy_compression) == (30, "mpeg4")
        for index in [*range(30), *np.random.default_rng(0).permutation(30).tolist()]:
            assert stack.read_frame(index).values.mean() == pytest.approx(levels[index], abs=3)


def test_lossy_video_is_refused_as_phase():
    write_video("clip.avi", make_frames(1, shape=(16, 16)), "avi", "mjpeg", "yuvj420p")
    with pytest.raises(ValueError, match="lossy compression"):
        read_phase("clip.avi", period=256)


def test_8_bit_avi_keeps_its_palette_after_seeking():
    frames = make_frames()
    inverting_palette = np.stack([np.full(256, 255), *[255 - np.arange(256)] * 3], axis=1)
    with av.open("clip.avi", "w") as file:
        stream = file.add_stream("rawvideo", 30)
        stream.codec_context.height, stream.codec_context.width = frames.shape[1:]
        stream.codec_context.pix_fmt = "pal8"
        for frame in frames:
            content = (255 - frame, inverting_palette.astype(np.uint8))
            file.mux(stream.encode(av.VideoFrame.from_ndarray(content, "pal8")))
    with open_stack(Path("clip.avi")) as stack:
        for index in (3, 0, 1, 4):
            np.testing.assert_array_equal(stack.read_frame(index).values, frames[index])


def test_colour_video_gives_its_lit_channel():
    rgb = (make_frames()[..., None] * [0.1, 1, 0.3]).astype(np.uint8)
    write_video("clip.mkv", rgb, pixel_format="bgr0", is_colour=True)
    np.testing.assert_array_equal(read_frames("clip.mkv"), rgb[..., 1])


@pytest.mark.parametrize("container", ["avi", "matroska"])
def test_dropped_video_frames_show_in_the_times(container):
    indices = [0, 1, 2, 5, 6]
    write_video("clip", make_frames(), container, rate=25, indices=indices)
    metadata = read_metadata("clip")
    assert metadata.frame_rate is None
    np.testing.assert_allclose(metadata.time, np.array(indices) / 25)


def test_the_rotation_of_a_video_is_applied():
    frames = make_frames()
    write_video("clip", frames, "mp4", "png")
    content = bytearray(Path("clip").read_bytes())
    clockwise_matrix = (0, 1 << 16, 0, -1 << 16, 0, 0, 0, 0, 1 << 30)
    struct.pack_into(">9i", content, content.index(b"tkhd") + 44, *clockwise_matrix)
    Path("clip").write_bytes(content)
    np.testing.assert_array_equal(read_frames("clip"), np.rot90(frames, -1, axes=(1, 2)))


def test_cine_keeps_its_12_bit_levels_and_its_frame_rate():
    frames = make_frames(dtype="u2", high=4095)
    write_cine("shot.cine", frames, rate=20_000, time=np.arange(5) / 20_000, bit_depth=12)
    values, metadata = read_recording("shot.cine")
    np.testing.assert_array_equal(values, frames)
    assert metadata.frame_rate == 20_000


def test_the_timestamps_of_a_decimated_cine_give_its_frame_rate():
    write_cine("shot.cine", make_frames(), rate=20_000, time=np.arange(5) / 2000)
    assert read_metadata("shot.cine").frame_rate == pytest.approx(2000)


def test_a_packed_cine_is_refused():
    write_cine("shot.cine", make_frames(dtype="u2"), packing=256)
    with pytest.raises(ValueError, match="unpacked"):
        read_frames("shot.cine")
