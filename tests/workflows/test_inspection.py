import numpy as np
import pytest
import xarray

import unspeckle
from tests.workflows.shearograms import (
    OPTICS,
    SHAPE,
    compute_phase,
    make_blister,
    make_runout,
    simulate_frames,
    simulate_map,
)
from unspeckle.models.runtime import WEIGHTS_DIRECTORY

BLISTER = make_blister(45, 36, 18)
COLUMNS = np.indices(SHAPE)[1]


def list_positions(inspection):
    return sorted((each.x_mm, each.y_mm) for each in inspection.indications)


@pytest.fixture(scope="module")
def frames():
    return simulate_frames([np.zeros(SHAPE), compute_phase(BLISTER)])


@pytest.fixture(scope="module")
def result(frames):
    return unspeckle.measure(*frames, wavelength=532e-9, **OPTICS)


def test_the_three_verdicts():
    sound = unspeckle.inspect_part(simulate_map(), **OPTICS)
    assert (sound.verdict, sound.indications) == ("pass", [])
    assert sound.coverage > 0.95
    defective = simulate_map(BLISTER)
    assert unspeckle.inspect_part(defective, acceptance_size="10 mm", **OPTICS).verdict == "fail"
    assert unspeckle.inspect_part(defective, acceptance_size=0.04, **OPTICS).verdict == "pass"
    for phase in (simulate_map(coherence=0), simulate_map(load=0), np.zeros(SHAPE)):
        assert unspeckle.inspect_part(phase, **OPTICS).verdict == "inconclusive"
    with pytest.raises(unspeckle.NotInspectableError, match="coverage is 0"):
        unspeckle.find_defects(simulate_map(coherence=0))


def test_coverage_is_a_fraction_of_the_mask():
    phase = np.where(COLUMNS < 130, simulate_map(), simulate_map(coherence=0))
    partial = unspeckle.inspect_part(phase, **OPTICS)
    assert (partial.verdict, partial.coverage) == ("inconclusive", pytest.approx(0.74, abs=0.07))
    assert unspeckle.inspect_part(phase, minimum_coverage=0.6, **OPTICS).verdict == "pass"
    assert unspeckle.inspect_part(phase, mask=COLUMNS < 130, **OPTICS).verdict == "pass"


def test_an_unlit_area_of_camera_frames_counts_against_the_coverage():
    frames = simulate_frames([np.zeros(SHAPE), compute_phase()])
    frames[..., 120:] = 0
    assert unspeckle.inspect_part(*frames, **OPTICS).verdict == "inconclusive"
    assert unspeckle.inspect_part(unspeckle.measure(*frames)).verdict == "inconclusive"
    assert unspeckle.inspect_part(*frames, mask=COLUMNS < 120, **OPTICS).verdict == "pass"


def test_the_mask_of_a_result_is_kept(frames):
    inspection = unspeckle.inspect_part(unspeckle.measure(*frames, mask=COLUMNS < 140))
    assert inspection.coverage > 0.95
    assert not inspection.maps[""].status[:, 140:].any()


def test_frames_and_their_result_give_the_same_inspection(frames, result, tmp_path):
    direct = unspeckle.inspect_part(*frames, **OPTICS)
    np.testing.assert_allclose(list_positions(direct), [(45, 36)], atol=2)
    np.testing.assert_array_equal(direct.maps[""].phase, result.phase)
    unspeckle.save_result(tmp_path / "result.nc", result)
    for stored in (result, tmp_path / "result.nc"):
        inspection = unspeckle.inspect_part(stored)
        assert inspection.shear == direct.shear
        assert inspection.indications[0].size_mm == pytest.approx(
            direct.indications[0].size_mm, 0.01
        )


def test_a_map_is_converted_or_refused_by_its_unit(result):
    with pytest.raises(unspeckle.InputError, match="slope is in m/m"):
        unspeckle.inspect_part(result.slope)
    with pytest.raises(unspeckle.InputError, match="slope is in m/m"):
        unspeckle.inspect_part(result, variable="slope")
    for name in ("sigma", "unwrapped_sigma", "coherence"):
        with pytest.raises(unspeckle.InputError, match=f"{name} is not a phase"):
            unspeckle.inspect_part(result[name])
    with pytest.raises(unspeckle.InputError, match=r"no raw_phase, only slope \(m/m\)"):
        unspeckle.inspect_part(result[["slope"]])
    with pytest.raises(unspeckle.InputError, match="fringes were lost"):
        unspeckle.inspect_part(
            result.phase.where(np.hypot(result.x - 0.045, result.y - 0.036) > 0.01)
        )
    cycles = xarray.DataArray(simulate_map(BLISTER) / (2 * np.pi), attrs={"units": "cycles"})
    np.testing.assert_allclose(
        list_positions(unspeckle.inspect_part(cycles, **OPTICS)), [(45, 36)], atol=2
    )


def test_the_set_up_of_a_measurement_serves_a_phase_map(tmp_path):
    setup = tmp_path / "setup.toml"
    setup.write_text(
        f"method = 'fast'\nmodel = '{WEIGHTS_DIRECTORY / 'fast.onnx'}'\nwavelength = '532 nm'\n"
        "pixel_size = '0.5 mm'\nshear = '4 mm'\nsteps = '0, 90, 180, 270 deg'\nframes_per_state = 4"
    )
    inspection = unspeckle.inspect_part(simulate_map(BLISTER), setup=setup)
    np.testing.assert_allclose(list_positions(inspection), [(45, 36)], atol=2)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"acceptance_size": 0.01}, "acceptance_size requires pixel_size"),
        ({"acceptance_size": 10, **OPTICS}, "with its unit"),
        ({"acceptance_area": "80 mm", **OPTICS}, "the unit must be"),
        ({"acceptance_spacing": 0.01, **OPTICS}, "requires acceptance_size"),
        ({"shear": 0.004}, "shear requires pixel_size"),
        ({"minimum_coverage": 90}, "minimum_coverage must be"),
        ({"pixelsize": 1e-3}, "did you mean pixel_size"),
        ({"period": 1}, "period is for files"),
    ],
)
def test_a_mistake_is_named(settings, message):
    with pytest.raises(unspeckle.InputError, match=message):
        unspeckle.inspect_part(simulate_map(), **settings)


def test_a_reference_part_suppresses_the_design_and_keeps_a_defect():
    design = (make_runout(30, 42), make_blister(66, 20, 14))
    reference = simulate_map(*design, seed=1)
    moved = {"load": -1.3, "offset": (2, -1.5)}
    sound = simulate_map(*design, **moved)
    assert unspeckle.inspect_part(sound, **OPTICS).verdict == "fail"
    assert unspeckle.inspect_part(sound, reference_part=reference, **OPTICS).verdict == "pass"
    defective = simulate_map(*design, make_blister(32, 44, 16, 3), **moved)
    inspection = unspeckle.inspect_part(defective, reference_part=reference, **OPTICS)
    np.testing.assert_allclose(list_positions(inspection), [(30, 45.5)], atol=2)
    with pytest.raises(unspeckle.InputError, match="reference_part shows no fringes"):
        unspeckle.inspect_part(sound, reference_part=simulate_map(coherence=0))


def test_two_shear_directions_give_one_verdict(tmp_path):
    shears = [(4, 0), (0, 4)]
    views = [simulate_map(BLISTER, shear=shear, seed=shear[0]) for shear in shears]
    inspection = unspeckle.inspect_views(views, shears=np.array(shears) * 1e-3, pixel_size=5e-4)
    np.testing.assert_allclose(list_positions(inspection), [(45, 36)], atol=2)
    assert list(inspection.maps) == ["Shear 4, 0 mm", "Shear 0, 4 mm"]
    optics = {"shear": (np.array(shears) * 1e-3).tolist(), "pixel_size": 5e-4}
    unspeckle.save_result(tmp_path / "xy.nc", unspeckle.measure(views, wavelength=532e-9, **optics))
    for other in (
        unspeckle.inspect_part(views, **optics),
        unspeckle.inspect_part(tmp_path / "xy.nc"),
    ):
        assert list(other.maps) == list(inspection.maps)
        np.testing.assert_allclose(list_positions(other), list_positions(inspection), atol=0.1)
    with pytest.raises(unspeckle.InputError, match="one shear for each of 2 views"):
        unspeckle.inspect_views(views, shears=[0.004])


@pytest.mark.parametrize("defects", [(), (make_blister(78, 36, 30, 6),)])
def test_overlapping_views_give_one_map_without_an_indication_at_the_seam(defects):
    views = [
        simulate_map(*defects, seed=1),
        simulate_map(*defects, seed=2, load=-1.4, offset=(70, 5)),
    ]
    inspection = unspeckle.inspect_views(views, offsets=[(0, 0), "70, 5 mm"], **OPTICS)
    assert [maps.shape for maps in inspection.maps.values()] == [(154, 316)]
    assert inspection.verdict == ("fail" if defects else "pass")
    assert [each.size_mm for each in inspection.indications] == pytest.approx(
        [30] * len(defects), 0.25
    )


@pytest.mark.parametrize("recording", ["maps", "frames"])
def test_a_cooling_series_gives_one_finding_for_each_defect(recording):
    heights = [(0, 0), (4, 0), (1.5, 2), (0, 5)]
    features = [(make_blister(25, 30, 16, a), make_blister(62, 42, 20, b)) for a, b in heights]
    loads = [0, 0.6, 0.8, 1]
    if recording == "maps":
        stack = np.array(
            [simulate_map(*f, load=x, seed=1) for f, x in zip(features, loads, strict=True)]
        )
        inspection = unspeckle.inspect_part(stack, **OPTICS)
    else:
        phases = [compute_phase(*f, load=x) for f, x in zip(features, loads, strict=True)]
        stack = simulate_frames(phases).reshape(-1, *SHAPE)
        inspection = unspeckle.inspect_series(stack, frames_per_state=4, **OPTICS)
    np.testing.assert_allclose(list_positions(inspection), [(25, 30), (62, 42)], atol=2)
    findings = sorted(inspection.findings, key=lambda finding: finding.indication.x_mm)
    assert [finding.frame_index for finding in findings] == [1, 3]
    assert [each.frame_index for each in findings[1].track] == [2, 3]
    assert not inspection.reasons
