"""Streaming, resuming, locks, clusters and lazy arrays."""

import errno
import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import dask.array
import h5py
import numpy as np
import pytest
import tifffile
import xarray
import zarr
from PIL import Image

import unspeckle
from unspeckle import InputError, denoise_series, load_result
from unspeckle.cli.app import main
from unspeckle.core.phase import wrap_phase
from unspeckle.metrics import phase_error
from unspeckle.workflows.series import directories, runs, sources

Y, X = np.indices((24, 32))
CHEAP = {"method": "scaf", "passes": 1}
CHEAP_OPTIONS = ["--method", "scaf", "--passes", "1"]


@pytest.fixture(autouse=True)
def use_short_chunks_in_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sources, "_MAX_CHUNK_LENGTH", 4)


def simulate_maps(count, noise=0.3):
    truth = np.linspace(0, 0.6, count)[:, None, None] * X
    return wrap_phase(truth + np.random.default_rng(0).normal(0, noise, truth.shape)).astype("f4")


def denoise_each(maps, **options):
    return np.stack([unspeckle.denoise(frame, **options or CHEAP) for frame in maps])


def list_directory(directory="."):
    return sorted(path.name for path in Path(directory).iterdir())


def call_after_two_chunks(action):
    return lambda stage, completed_count, task_count: completed_count == 2 and action()


def raise_interrupt():
    raise KeyboardInterrupt


def test_stack_streams_to_each_format_and_equals_the_function():
    np.save("mask.npy", X > 5)
    tifffile.imwrite("stack.tif", simulate_maps(6))
    expected = denoise_each(simulate_maps(6), mask=X > 5, **CHEAP)
    names = ["out.nc", "out.npy", "out.tif", "out.zarr"]
    for name in names:
        assert main(["denoise", "stack.tif", "--mask", "mask.npy", *CHEAP_OPTIONS, "-o", name]) == 0
        np.testing.assert_array_equal(unspeckle.read_frames(name), expected)
    assert load_result("out.zarr").phase.units == "rad"
    assert main(["denoise", "stack.tif", "-o", "out.zarr"]) == 1
    assert main(["denoise", "out.zarr", "-o", "out.zarr", "--overwrite"]) == 1
    assert main(["denoise", "stack.tif", "-o", "out.zarr", "--overwrite"]) == 0
    expected = denoise_each(simulate_maps(6), method="default")
    np.testing.assert_array_equal(load_result("out.zarr").phase, expected)
    assert list_directory() == ["mask.npy", *names, "stack.tif"]


def test_numbered_files_share_one_period_and_each_bad_or_absent_one_is_named(capsys):
    Path("frames").mkdir()
    maps = simulate_maps(14)
    for number, phase in enumerate(maps, 1):
        levels = np.rint((phase + np.pi) / (2 * np.pi) * 1024).astype(np.uint16) % 1024
        if number not in (3, 4, 5, 6):
            Image.fromarray(levels[: 20 if number == 8 else None]).save(f"frames/f{number}.png")
    os.truncate("frames/f1.png", 200)
    Image.fromarray(X >= 0).save("frames/mask.png")
    Image.fromarray(levels).save("frames/reference.png")
    for source in ("frames", "frames/f*.png"):
        arguments = [source, "--mask", "frames/mask.png", *CHEAP_OPTIONS, "--overwrite"]
        assert main(["denoise", *arguments, "-o", "out.zarr"]) == 3
        errors = capsys.readouterr().err
        assert all(text in errors for text in ("f1.png", "f4.png", "f8.png is (20, 32)"))
        assert ("reference.png" in errors) == (source == "frames")
        result = load_result("out.zarr")
        missing = [0, 2, 3, 4, 5, 7]
        assert np.flatnonzero(result.missing).tolist() == missing
        assert list(map(int, json.loads(result.missing_frames))) == missing
        assert result.phase[missing].isnull().all()
        for index in (1, 9, 13):
            assert phase_error(result.phase[index].values, denoise_each(maps)[index]) < 0.01


def test_signed_stack_has_one_zero():
    truth = 0.9 + np.linspace(0, 0.6, 8)[:, None, None] * X
    np.save("stack.npy", np.rint(wrap_phase(truth) * 32767 / np.pi).astype(np.int16))
    assert abs(wrap_phase(unspeckle.open_series("stack.npy").values - truth)).max() < 0.03


def test_labels_reach_the_output():
    coordinates = {
        "t": ("t", 5 + 2 * np.arange(6), {"units": "ms"}),
        "y": ("y", 0.2 * Y[:, 0], {"units": "mm"}),
        "x": ("x", 0.1 * X[0], {"units": "mm"}),
    }
    maps = simulate_maps(6)
    labelled = xarray.DataArray(np.degrees(maps), coordinates, ("t", "y", "x"), "phase")
    labelled = labelled.assign_attrs(units="deg").transpose("y", "x", "t")
    labelled.to_netcdf("labelled.nc", engine="h5netcdf")
    for source in (labelled, labelled.chunk(t=5), "labelled.nc"):
        denoise_series(source, "out.zarr", overwrite=True, **CHEAP)
        result = load_result("out.zarr")
        assert abs(wrap_phase(result.phase.values - denoise_each(maps))).max() < 1e-4
        np.testing.assert_allclose(result.time, 0.005 + 0.002 * np.arange(6))
        assert (float(result.y[1]), float(result.x[1])) == pytest.approx((2e-4, 1e-4))
    opened = unspeckle.open_series("labelled.nc")
    xarray.testing.assert_allclose(opened.time, result.time)
    xarray.testing.assert_allclose(opened.x, result.x)


def test_unrelated_maps_get_one_output_each(capsys):
    Path("maps").mkdir()
    phase = simulate_maps(2)[1]
    unspeckle.write_phase("maps/a.png", phase)
    unspeckle.write_phase("maps/a.tif", phase[:20])
    unspeckle.write_phase("maps/b.npy", phase[:, :30])
    Path("maps/c.bmp").write_bytes(b"BM\0\0\0")
    assert main(["denoise", "maps", *CHEAP_OPTIONS]) == 3
    assert "c.bmp" in capsys.readouterr().err
    names = ["a.png_denoised.tif", "a.tif_denoised.tif", "b_denoised.tif"]
    assert list_directory("maps_denoised") == names
    expected = unspeckle.denoise(phase[:, :30], **CHEAP)
    np.testing.assert_array_equal(tifffile.imread("maps_denoised/b_denoised.tif"), expected)
    assert main(["denoise", "maps"]) == 1
    for _ in range(2):
        arguments = ["maps/[ab].*", "-o", "maps", "--wavelength", "633nm", "--overwrite"]
        assert main(["measure", *arguments]) == 0
    assert len(list(Path("maps").glob("*.nc"))) == 3
    assert load_result("maps/b.nc").displacement.shape == (24, 30)


def test_full_disk_stops_a_run_into_the_input_directory_which_then_resumes(monkeypatch, capsys):
    Path("maps").mkdir()
    for index, phase in enumerate(simulate_maps(8)):
        np.save(f"maps/m{index}.npy", phase)
    arguments = ["denoise", "maps", "-o", "maps", *CHEAP_OPTIONS]
    imwrite = tifffile.imwrite

    def write_until_full(*arguments, **options):
        if len(list(Path("maps").glob("*.tif"))) >= 3:
            raise OSError(errno.ENOSPC, "No space left on device")
        imwrite(*arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(tifffile, "imwrite", write_until_full)
        assert main(arguments) == 1
    assert "_denoised.tif: No space left" in capsys.readouterr().err
    versions = {path: path.stat().st_mtime_ns for path in Path("maps").glob("*.tif")}
    assert main(arguments) == 0
    assert all(path.stat().st_mtime_ns == version for path, version in versions.items())
    assert main([*arguments, "--overwrite"]) == 0
    assert len(list_directory("maps")) == 16
    with pytest.raises(FileExistsError, match="is an input"):
        directories.denoise_directory(sorted(Path("maps").iterdir()), Path("maps"), overwrite=True)


def test_killed_run_resumes_repeats_nothing_and_refuses_other_settings(monkeypatch, capsys):
    monkeypatch.setattr(sources, "_MAX_CHUNK_LENGTH", 32)
    maps = simulate_maps(320)
    np.save("stack.npy", maps)
    script = (
        "import os, unspeckle; unspeckle.denoise_series('stack.npy', 'out.zarr', method='scaf', "
        "passes=1, report=lambda stage, count, total: count == 2 and os._exit(9))"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 9
    completed = {int(path.stem) for path in Path("out.zarr.unfinished").glob("*/[0-9]*.json")}
    assert not Path("out.zarr").exists()
    with pytest.raises(ValueError, match="unfinished"):
        unspeckle.read_frames("out.zarr.unfinished/results")
    assert main(["denoise", "stack.npy", "--method", "scaf", "-o", "out.zarr"]) == 1
    assert "other inputs or settings" in capsys.readouterr().err

    started = set()
    assert (
        denoise_series("stack.npy", "out.zarr", report=lambda *x: started.add(x[1]), **CHEAP) == {}
    )
    assert started == set(range(len(completed), 11))
    assert len(completed) >= 2
    np.testing.assert_array_equal(unspeckle.read_frames("out.zarr"), denoise_each(maps))
    assert list_directory() == ["out.zarr", "stack.npy"]


def test_second_run_is_refused_while_the_first_is_live():
    def start_second_run():
        second = executor.submit(denoise_series, -simulate_maps(9), "out.zarr", overwrite=True)
        with pytest.raises(FileExistsError, match="another run"):
            second.result()

    with ThreadPoolExecutor() as executor:
        report = call_after_two_chunks(start_second_run)
        denoise_series(simulate_maps(9), "out.zarr", report=report, **CHEAP)
    np.testing.assert_array_equal(load_result("out.zarr").phase, denoise_each(simulate_maps(9)))


def test_interrupted_clean_up_is_not_resumed(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(runs, "_delete_work_directory", lambda run: raise_interrupt())
        with pytest.raises(KeyboardInterrupt):
            denoise_series(simulate_maps(3), "out.zarr", **CHEAP)
    denoise_series(simulate_maps(3), "out.zarr", overwrite=True, **CHEAP)
    np.testing.assert_array_equal(load_result("out.zarr").phase, denoise_each(simulate_maps(3)))
    assert list_directory() == ["out.zarr"]


def test_output_that_appears_during_a_run_is_kept_and_the_run_resumes():
    report = call_after_two_chunks(lambda: Path("out.tif").write_text("foreign"))
    with pytest.raises(FileExistsError):
        denoise_series(simulate_maps(9), "out.tif", report=report, **CHEAP)
    assert Path("out.tif").read_text() == "foreign"
    Path("out.tif").unlink()
    counts = []
    denoise_series(simulate_maps(9), "out.tif", report=lambda *x: counts.append(x[1]), **CHEAP)
    assert counts == [3]


@pytest.mark.parametrize(
    "open_input",
    [lambda: "in.zarr", lambda: dask.array.from_zarr("in.zarr"), lambda: zarr.open("in.zarr")],
    ids=["path", "dask", "zarr"],
)
def test_input_that_changes_is_never_mixed(open_input):
    stored = zarr.create_array("in.zarr", data=simulate_maps(40), chunks=(8, *X.shape))

    def change_input():
        stored[:] = -stored[:]

    with pytest.raises(InputError, match="changed during the run"):
        denoise_series(open_input(), "o.zarr", report=call_after_two_chunks(change_input), **CHEAP)
    assert list_directory() == ["in.zarr"]
    with pytest.raises(KeyboardInterrupt):
        report = call_after_two_chunks(raise_interrupt)
        denoise_series(open_input(), "o.zarr", report=report, **CHEAP)
    change_input()
    with pytest.raises(FileExistsError, match="other inputs"):
        denoise_series(open_input(), "o.zarr", **CHEAP)


def test_each_stored_chunk_is_decoded_a_bounded_number_of_times(monkeypatch):
    maps = simulate_maps(120)
    with h5py.File("stack.h5", "w") as file:
        file.create_dataset("phase", data=maps, chunks=(60, 12, 16), compression="gzip")
    reads = []
    read = h5py.Dataset.__getitem__
    monkeypatch.setattr(h5py.Dataset, "__getitem__", lambda *x: reads.append(1) or read(*x))
    denoise_series("stack.h5", "out.zarr", **CHEAP)
    assert len(reads) == 2

    reads.clear()
    lazy = dask.array.from_array(maps, chunks=(60, -1, -1))
    lazy = lazy.map_blocks(lambda block: reads.append(1) or block, meta=maps[:0])
    denoise_series(lazy, "lazy.zarr", **CHEAP)
    assert len(reads) <= 3 * 2  # for the sample, the run, and the check that nothing has changed
    xarray.testing.assert_equal(load_result("lazy.zarr"), load_result("out.zarr"))


def test_cluster_survives_a_lost_worker_and_reports_a_lost_connection():
    from distributed import Client, LocalCluster

    np.save("stack.npy", simulate_maps(14))
    settings = {"wavelength": 532e-9, "frame_rate": 50, "series": "increments", "reference": (0, 0)}
    expected = unspeckle.measure_series("stack.npy", "local.zarr", **settings)
    options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with (
        LocalCluster(n_workers=1, silence_logs=50, **options) as cluster,
        Client(cluster, set_as_default=False, timeout=2) as client,
    ):
        workers = list(client.run(os.getpid).values())
        kill_signal = getattr(signal, "SIGKILL", signal.SIGTERM)
        report = call_after_two_chunks(lambda: workers and os.kill(workers.pop(), kill_signal))
        result = unspeckle.measure_series(
            "stack.npy", "cluster.zarr", scheduler=client, report=report, **settings
        )
        assert not workers
        xarray.testing.assert_identical(result.compute(), expected.compute())

        lazy = dask.array.from_array(simulate_maps(9), chunks=(5, -1, -1))
        denoise_series(lazy, "lazy.zarr", scheduler=cluster.scheduler_address, **CHEAP)
        np.testing.assert_array_equal(load_result("lazy.zarr").phase, denoise_each(lazy.compute()))

        report = call_after_two_chunks(client.close)
        with pytest.raises(runs.ClusterError, match="repeat the command"):
            denoise_series(
                simulate_maps(200), "lost.zarr", scheduler=client, report=report, **CHEAP
            )


def test_lazy_arrays_stay_lazy_and_keep_their_labels():
    def raise_if_computed(block):
        raise AssertionError("computed too early")

    lazy = dask.array.zeros((5, *X.shape)).map_blocks(raise_if_computed, meta=np.empty((0, 0, 0)))
    assert unspeckle.unwrap(unspeckle.denoise(lazy)).shape == (5, *X.shape)
    with pytest.raises(ValueError, match="method must be"):
        unspeckle.denoise(lazy, method="median")
    labelled = xarray.DataArray(simulate_maps(5), {"load": np.arange(5) * 2.5}, ("load", "y", "x"))
    expected = labelled.copy(data=denoise_each(simulate_maps(5)))
    for source in (labelled, labelled.chunk(load=2, x=20)):
        result = unspeckle.denoise(source, **CHEAP)
        assert (result.chunks is None) == (source.chunks is None)
        xarray.testing.assert_equal(result.compute(), expected)


def test_stored_series_of_format_1_opens_whole_and_can_be_replaced():
    if "UNSPECKLE_RELEASED_DATA" not in os.environ:
        pytest.skip("UNSPECKLE_RELEASED_DATA is not set")
    Path(os.environ["UNSPECKLE_RELEASED_DATA"], "series.zarr").copy("series.zarr")
    series = load_result("series.zarr").load()
    assert set(series) == {"displacement", "displacement_sigma", "velocity", "missing"}
    assert np.isfinite(series.displacement).any(("y", "x")).all()
    assert main(["export", "series.zarr", "--state", "1", "-o", "state.npy"]) == 0
    np.testing.assert_array_equal(np.load("state.npy"), series.displacement[1])
    denoise_series(simulate_maps(2), "series.zarr", overwrite=True, **CHEAP)
