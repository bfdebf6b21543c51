"""Streams of frames, and the directory that a camera writes."""

import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from itertools import batched, count, islice
from pathlib import Path
from time import sleep

import numpy as np
import pytest
import xarray

import unspeckle
from unspeckle import InputError, process_stream, watch_directory
from unspeckle.cli.app import main
from unspeckle.workflows.series import watching
from unspeckle.workflows.series.pipeline import Pipeline
from unspeckle.workflows.series.streams import iterate_stream_states
from unspeckle.workflows.settings import load_settings

Y, X = np.indices((40, 48))
RAMP = np.maximum(X - 10, 0) ** 2 / 37**2
SETTINGS = {"reference": (0, 0, 40, 8), "frames_per_state": 4, "method": "fast"}


@pytest.fixture(autouse=True)
def use_short_settling_time_in_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(watching, "_SETTLING_TIME", 0.05)


def generate_frames(step, correlation=1.0):
    """Yield four frames for each state, in one reused buffer, while the speckle decorrelates."""
    rng = np.random.default_rng(0)
    buffer = np.empty(X.shape)
    speckle = rng.normal(size=(2, *X.shape))
    for index in count():
        field = (speckle[0] + 1j * speckle[1]) * np.exp(1j * step * index * RAMP)
        for quarter in range(4):
            buffer[:] = abs(field * 1j**quarter + 2) ** 2 + 5 + rng.normal(0, 0.3, X.shape)
            yield buffer
        renewal = np.sqrt(1 - correlation**2) * rng.normal(size=speckle.shape)
        speckle = correlation * speckle + renewal


def test_state_of_a_stream_equals_the_single_measurement():
    frames = np.array([frame.copy() for frame in islice(generate_frames(2), 12)])
    *_, last = process_stream(iter(frames), wavelength=532e-9, **SETTINGS)
    settings = SETTINGS | {"frames_per_state": None, "wavelength": 532e-9}
    expected = unspeckle.measure(frames[:4], frames[8:], **settings)
    assert (last.state_index, last.reference_index, last.skipped_count) == (2, 0, 0)
    for name in last:
        np.testing.assert_allclose(last[name], expected[name], atol=1e-13)


def test_reference_state_is_renewed_and_a_blank_state_is_bridged_in_constant_memory():
    frames = (
        0 * frame if index // 4 == 9 else frame
        for index, frame in enumerate(generate_frames(0.5, correlation=0.92))
    )
    results = process_stream(frames, **SETTINGS)
    missing = [x.state_index for x in islice(results, 12) if "missing_reason" in x.attrs]
    assert missing == [9]
    tracemalloc.start()
    try:
        sizes = [tracemalloc.get_traced_memory()[0] for _ in islice(results, 12)]
    finally:
        tracemalloc.stop()
    assert min(sizes[-4:]) - max(sizes[:6]) < 6 * X.nbytes
    result = next(results)
    assert 15 < result.reference_index < result.state_index == 25
    error = abs(result.unwrapped - 0.5 * 25 * RAMP)
    assert error.notnull().mean() > 0.95
    assert (error > 4 * result.unwrapped_sigma).mean() < 0.02


def test_live_stream_skips_to_the_newest_state_and_counts_the_rest():
    is_displayed = threading.Event()
    is_exhausted = threading.Event()

    def generate_burst():
        frames = generate_frames(0.5)
        yield from islice(frames, 8)
        is_displayed.wait()
        yield from islice(frames, 24)
        is_exhausted.set()
        raise OSError("camera unplugged")

    results = process_stream(generate_burst(), live=True, frames_per_state=4, method="fast")
    assert "relative" in next(results).offset
    is_displayed.set()
    assert is_exhausted.wait(60)
    result = next(results)
    assert (result.state_index, result.skipped_count) == (7, 5)
    assert np.std(result.unwrapped - 3.5 * RAMP) < 0.1
    with pytest.raises(OSError, match="unplugged"):
        next(results)


@pytest.mark.parametrize("series", [None, "consecutive"])
def test_reading_ahead_changes_no_result(series):
    frames = [frame.copy() for frame in islice(generate_frames(0.5, correlation=0.85), 36)]
    frames[16:20] = np.zeros((4, *X.shape))
    actual, expected = (
        list(process_stream(frames, read_ahead=read_ahead, series=series, **SETTINGS))
        for read_ahead in (True, False)
    )
    assert actual[-1].reference_index > 4
    for pair in zip(actual, expected, strict=True):
        xarray.testing.assert_identical(*pair)


@pytest.mark.parametrize(("read_ahead", "max_lead"), [(True, 3), (False, 0)])
def test_reading_ahead_is_bounded_and_ends_with_the_stream(read_ahead, max_lead):
    counter = count()
    frames = (frame for frame, _ in zip(generate_frames(0.5), counter, strict=False))
    threads = set(threading.enumerate())
    results = process_stream(frames, read_ahead=read_ahead, **SETTINGS)
    assert [result.state_index for result in islice(results, 3)] == [1, 2, 3]
    sleep(0.1)
    results.close()
    assert next(counter) in range(16, 17 + 4 * max_lead, 4)
    assert not any(thread.daemon for thread in set(threading.enumerate()) - threads)


def test_result_does_not_wait_for_later_frames():
    results_received = threading.Semaphore(2)

    def generate_on_demand():
        for state in batched(map(np.copy, generate_frames(0.5)), 4, strict=True):
            assert results_received.acquire(timeout=60)
            yield from state

    for result in islice(process_stream(generate_on_demand(), **SETTINGS), 3):
        results_received.release()
        assert result.skipped_count == 0


def test_live_pipeline_discards_a_result_that_waited_longer_than_it_took():
    completed = threading.Semaphore(0)
    with Pipeline(iter([]), is_live=True) as pipeline:
        results = pipeline.run_tasks(lambda item: lambda: completed.release() or item, [0, 1, 2])
        first = next(results)
        assert all(completed.acquire(timeout=60) for _ in range(3))
        sleep(0.3)
        assert [first, *results] in ([0, 2], [1, 2], [2])


@pytest.mark.parametrize("series", [None, "consecutive", "totals", "increments"])
def test_new_reference_makes_the_latest_state_the_zero(series):
    rng = np.random.default_rng(0)
    if series in ("totals", "increments"):
        loads = range(1, 8) if series == "totals" else [1] * 7
        frames = [np.exp(1j * (load * RAMP + rng.normal(0, 0.2, X.shape))) for load in loads]
        settings = load_settings(series=series, **SETTINGS | {"frames_per_state": None})
    else:
        frames = islice(generate_frames(1), 28)
        settings = load_settings(series=series, **SETTINGS)
    new_reference = threading.Event()
    for state in iterate_stream_states(frames, settings, new_reference=new_reference):
        if state.result.state_index == 2:
            new_reference.set()
    assert (state.result.state_index, state.result.zero_index) == (6, 2)
    assert np.sqrt(np.mean((state.result.unwrapped - 4 * RAMP) ** 2)) < 0.15
    (raw,) = state.compute_raw_fields()
    correlation = np.mean(raw.field * np.exp(-4j * RAMP)) / np.mean(abs(raw.field))
    assert correlation.real > 0.85


def test_blank_states_at_the_start_are_skipped():
    frames = np.array([frame.round() for frame in islice(generate_frames(2), 8)], np.uint8)
    blank = np.zeros_like(frames[:4])
    (result,) = process_stream([*blank, *blank, *frames[:4], *blank, *frames[4:]], **SETTINGS)
    assert (result.state_index, result.zero_index, result.skipped_count) == (4, 2, 3)
    assert abs(result.unwrapped - 2 * RAMP).max() < 0.3
    with pytest.raises(InputError, match="set frames_per_state"):
        next(process_stream(frames))


def test_half_written_file_is_read_only_when_complete():
    np.save("complete.npy", X)
    content = Path("complete.npy").read_bytes()
    Path("camera").mkdir()
    np.save("camera/f9.npy", Y)
    Path("camera/f10.npy").write_bytes(content[:5000])
    np.save("camera/f11.npy", Y + 1)
    Path("camera/f12.npy.tmp").write_bytes(content)
    frames = watch_directory("camera", timeout=30)
    np.testing.assert_array_equal(next(frames), Y)
    with ThreadPoolExecutor() as executor:
        second = executor.submit(next, frames)
        sleep(0.3)
        assert not second.done()
        Path("camera/f10.npy").write_bytes(content)
        np.testing.assert_array_equal(second.result(), X)
    np.testing.assert_array_equal(next(frames), Y + 1)
    Path("camera/f12.npy.tmp").rename("camera/f12.npy")
    np.testing.assert_array_equal(next(frames), X)
    np.save("camera/f14.npy", X)
    with pytest.raises(InputError, match=r"f13\.npy is missing"):
        next(frames)


def test_irregular_file_numbers_are_reported_once(caplog):
    Path("camera").mkdir()
    for index in range(12):
        np.save(f"camera/t{100 * index // 3}.npy", X)
    assert len(list(watch_directory("camera", timeout=0))) == 12
    assert caplog.text.count("no constant step") == 1


def test_command_records_every_state(capsys):
    Path("camera").mkdir()
    for index, frame in enumerate(islice(generate_frames(1), 16)):
        np.save(f"camera/f{index}.npy", frame)
    arguments = ["watch", "camera", "--frames-per-state=4", "--method=fast", "--timeout=0.1"]
    assert main([*arguments, "--reference=0,0,40,8", "-o", "states"]) == 0
    assert "state 3 (0 skipped)" in capsys.readouterr().out
    assert len(list(Path("states").iterdir())) == 3
    assert abs(unspeckle.load_result("states/state_000003.nc").unwrapped - 3 * RAMP).max() < 0.3
    assert main([*arguments, "-o", "states"]) == 1
