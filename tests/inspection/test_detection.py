import numpy as np
import pytest
from scipy import ndimage

from tests.inspection.shearograms import (
    SHAPE,
    X,
    Y,
    compute_sheared_phase,
    make_blister,
    record_shearogram,
    run_detector,
)
from unspeckle import denoise
from unspeckle.core.phase import wrap_phase
from unspeckle.inspection import search
from unspeckle.inspection.detection import ExclusionReason, InconclusiveReason
from unspeckle.inspection.rules import find_closed_lobes
from unspeckle.simulation.camera import apply_instrument_filter
from unspeckle.simulation.speckle import Pupil, observe


def compute_radius(x, y):
    return np.hypot(x - 110, y - 90)


def compute_stringer(x, y):
    return np.exp(-(((x + 0.2 * y - 120) / 12) ** 2))


def compute_honeycomb(x, y):
    return sum(
        np.cos(0.4 * (x * np.cos(t) + y * np.sin(t))) for t in 0.3 + np.pi / 3 * np.arange(3)
    )


def compute_clamped_panel(x, y):
    return (np.maximum(1 - (x / 106 - 1.05) ** 2, 0) * np.maximum(1 - (y / 92 - 1.04) ** 2, 0)) ** 2


def assert_is_sound(result):
    assert result.indications == []
    assert result.inconclusive == {}


DEFECTS = {
    "round": (make_blister(110, 90, 50), 50),
    "large": (make_blister(110, 90, 120), 120),
    "elongated": (make_blister(110, 90, 100, 20, 1.0), 100),
    "ring": (lambda x, y: np.maximum(1 - ((compute_radius(x, y) - 35) / 10) ** 2, 0) ** 2, 90),
    "flat-topped": (
        lambda x, y: np.sin(np.pi / 2 * np.clip(3 - compute_radius(x, y) / 10, 0, 1)) ** 2,
        60,
    ),
    "crack": (
        lambda x, y: np.exp(-abs(x - 110) / 8) * np.sqrt(np.maximum(1 - (y / 50 - 1.8) ** 2, 0)),
        100,
    ),
    "square": (
        lambda x, y: (
            (np.maximum(1 - ((x - 110) / 30) ** 2, 0) * np.maximum(1 - ((y - 90) / 30) ** 2, 0))
            ** 2
        ),
        85,
    ),
}


@pytest.mark.parametrize("name", DEFECTS)
def test_a_defect_of_any_outline_is_one_indication_of_its_true_length(name):
    deflection, length = DEFECTS[name]
    result = run_detector(record_shearogram(compute_sheared_phase(deflection, 5)))
    (indication,) = result.indications
    assert (indication.column, indication.row) == pytest.approx((110, 90), abs=4)
    assert indication.length == pytest.approx(length, rel=0.15)
    assert indication.peak_phase == pytest.approx(5, rel=0.2)
    assert not indication.is_truncated
    assert result.coverage > 0.99


@pytest.mark.parametrize("shear", [(4, 0), (-14, 14), (0, 44)])
def test_the_shear_is_removed_from_the_footprint(shear):
    phase = compute_sheared_phase(make_blister(110, 90, 48, 28, 0.5), 4, shear)
    (indication,) = run_detector(record_shearogram(phase), shear).indications
    assert indication.kind == "butterfly"
    assert (indication.x_mm, indication.y_mm) == pytest.approx((55, 45), abs=1)
    assert (indication.length_mm, indication.width_mm) == pytest.approx((24, 14), rel=0.15)
    assert indication.area_mm2 == pytest.approx(np.pi * 12 * 7, rel=0.25)
    assert indication.orientation == pytest.approx(0.5, abs=0.2)
    assert abs(indication.length - 48) < 3 * indication.size_sigma < 15


def test_the_sign_of_the_phase_changes_no_size():
    phase = record_shearogram(compute_sheared_phase(make_blister(110, 90, 40), 2))
    (positive,), (negative,) = (run_detector(sign * phase).indications for sign in (1, -1))
    assert positive.length == pytest.approx(negative.length, rel=0.03)
    assert np.cos(positive.direction - negative.direction) < -0.95


def test_a_bulge_without_shear_keeps_its_sign():
    phase = record_shearogram(-6 * make_blister(110, 90, 60)(X, Y))
    (indication,) = run_detector(phase, None).indications
    assert indication.kind == "bulge"
    assert indication.peak_phase == pytest.approx(-6, rel=0.1)
    assert indication.length == pytest.approx(60, rel=0.15)


def test_a_close_pair_is_two_indications_with_the_more_significant_first():
    phase = sum(
        compute_sheared_phase(make_blister(x, 90, 28), peak) for x, peak in ((90, 2), (130, 4))
    )
    columns = [x.column for x in run_detector(record_shearogram(phase)).indications]
    assert columns == pytest.approx([130, 90], abs=3)


@pytest.mark.parametrize("blister", [(0, 90, 40, 110), (10, 10, 44), (110, 185, 50)])
def test_a_defect_that_the_frame_cuts_is_found_and_marked(blister):
    phase = record_shearogram(compute_sheared_phase(make_blister(*blister), 6))
    (indication,) = run_detector(phase).indications
    assert (indication.column, indication.row) == pytest.approx(blister[:2], abs=14)
    assert indication.is_truncated


@pytest.mark.parametrize(("structure", "peak"), [(compute_stringer, 5), (compute_honeycomb, 0.7)])
def test_a_defect_on_a_design_feature_is_found(structure, peak):
    phase = compute_sheared_phase(structure, peak) + compute_sheared_phase(
        make_blister(112, 90, 44), 4
    )
    (indication,) = run_detector(record_shearogram(phase)).indications
    assert indication.length == pytest.approx(44, rel=0.15)


def test_a_faint_small_defect_is_found():
    phase = record_shearogram(compute_sheared_phase(make_blister(110, 90, 24), 0.9))
    (indication,) = run_detector(phase).indications
    assert (indication.column, indication.row) == pytest.approx((110, 90), abs=6)


def test_a_faint_broad_defect_in_plain_noise_needs_no_network(monkeypatch):
    monkeypatch.setattr("unspeckle.inspection.search.extract_footprints", lambda *_: [])
    butterfly = (X - 110) / 8 * np.exp(0.5 - ((X - 110) ** 2 + (Y - 90) ** 2) / (2 * 8**2))
    (indication,) = run_detector(record_shearogram(0.45 * butterfly), None).indications
    assert (indication.column, indication.row) == pytest.approx((110, 90), abs=10)


def test_the_detection_limit_is_about_as_stated():
    limits = run_detector(record_shearogram()).detection_limits
    size = min(limits, key=lambda x: abs(x - 30))
    butterfly = compute_sheared_phase(make_blister(110, 90, size), 1, (4, 0))
    weak, strong = (
        np.mean(
            [
                bool(
                    run_detector(
                        record_shearogram(factor * limits[size] * butterfly, seed), None
                    ).indications
                )
                for seed in range(5)
            ]
        )
        for factor in (0.3, 1.4)
    )
    assert weak < 0.3
    assert strong > 0.7


@pytest.mark.parametrize(("height", "kind"), [(25, "butterfly"), (300, "decorrelated")])
def test_a_blister_that_loses_its_fringes_has_its_true_size(height, kind):
    blister = make_blister(110, 90, 70)
    rng = np.random.default_rng(0)
    images = []
    for offset in (5, -5):
        deflection = height * blister(X + offset, Y) + 2e-3 * (X + offset) ** 2 / 2
        is_in_pupil = np.hypot(*np.gradient(deflection)) < np.pi
        images.append(observe(deflection, rng, pupil=Pupil((3, 3)), coherence=0.98 * is_in_pupil))
    (indication,) = run_detector(np.angle(images[0] * images[1].conj())).indications
    expected_peak = height * abs(blister(X + 5, Y) - blister(X - 5, Y)).max()
    assert indication.kind == kind
    assert indication.length == pytest.approx(70, rel=0.15)
    assert indication.peak_phase == pytest.approx(expected_peak * (kind == "butterfly"), rel=0.25)


def test_defects_of_very_different_sizes_on_a_large_map_are_each_reported_once():
    shape = (560, 720)
    phase = sum(
        compute_sheared_phase(make_blister(*blister), peak, shape=shape)
        for blister, peak in (((250, 280, 340), 9), ((600, 120, 22), 2))
    )
    lengths = sorted(x.length for x in run_detector(record_shearogram(phase)).indications)
    assert lengths == pytest.approx([22, 340], rel=0.2)


SOUND_PHASES = {
    "plain": np.zeros(SHAPE),
    "stringer": compute_sheared_phase(compute_stringer, 6),
    "honeycomb": compute_sheared_phase(compute_honeycomb, 0.8),
    "clamped": compute_sheared_phase(compute_clamped_panel, 9),
    "broad bulge": 15 * np.exp(-(compute_radius(X, Y) ** 2) / (2 * 60**2)),
    "strip": (Y < 18) * (1.5 + 0.5 * np.sin(X / 15)),
    "corner clamp": 15 * np.exp(-np.hypot(X + 5, Y + 5) / 25),
}


@pytest.mark.parametrize("shear", [(10, 0), None])
@pytest.mark.parametrize("name", SOUND_PHASES)
def test_a_sound_part_passes(name, shear):
    assert_is_sound(run_detector(record_shearogram(SOUND_PHASES[name]), shear))


def test_a_smoothed_a_denoised_and_a_noise_free_map_pass():
    phase = record_shearogram(coherence=0.9, bending=3)
    smoothed = np.angle(apply_instrument_filter(np.exp(1j * phase), 3, 2))
    for sound in (smoothed, denoise(phase), wrap_phase(0.3 * X + 1e-3 * Y**2)):
        assert_is_sound(run_detector(sound))


def test_a_defect_in_a_denoised_map_is_found():
    phase = denoise(record_shearogram(compute_sheared_phase(make_blister(110, 90, 40), 2)))
    (indication,) = run_detector(phase).indications
    assert indication.length == pytest.approx(40, rel=0.15)


def test_a_zero_filled_background_is_not_part_of_the_part():
    is_part = compute_radius(X, Y) < 80
    result = run_detector(np.where(is_part, record_shearogram(), 0))
    assert_is_sound(result)
    assert not result.part[~is_part].any()


@pytest.mark.parametrize("fill", ["noise", "zeros"])
def test_a_band_without_fringes_is_inconclusive_unless_it_is_masked(fill):
    phase = np.where(
        X > 60, record_shearogram(), record_shearogram(coherence=0) * (fill == "noise")
    )
    result = run_detector(phase)
    assert result.indications == []
    assert list(result.inconclusive) == [InconclusiveReason.LOW_COVERAGE]
    assert result.coverage == pytest.approx(1 - 61 / SHAPE[1], abs=0.04)
    np.testing.assert_array_equal(sum(result.excluded.values()), ~result.inspected)
    assert_is_sound(run_detector(phase, mask=X > 60))
    assert_is_sound(run_detector(phase, minimum_coverage=0.6))


def test_missing_data_within_the_mask_counts_against_the_coverage():
    result = run_detector(np.where(X > 60, record_shearogram(), np.nan), mask=np.ones(SHAPE, bool))
    assert InconclusiveReason.LOW_COVERAGE in result.inconclusive
    np.testing.assert_array_equal(result.excluded[ExclusionReason.NO_DATA], X <= 60)


def test_a_map_without_load_is_inconclusive():
    speckled = record_shearogram(bending=0)
    for phase in (np.zeros(SHAPE), speckled, wrap_phase(speckled + np.pi), denoise(speckled)):
        result = run_detector(phase)
        assert result.indications == []
        assert InconclusiveReason.NO_LOAD in result.inconclusive
    assert_is_sound(run_detector(record_shearogram(bending=0.05)))


def test_a_decorrelated_or_tiny_map_is_inconclusive():
    for phase in (
        record_shearogram(coherence=0),
        record_shearogram(coherence=0.4),
        record_shearogram()[:30, :30],
    ):
        result = run_detector(phase)
        assert result.indications == []
        assert result.inconclusive


class TestRulesWithoutTheNetwork:
    @pytest.fixture(autouse=True)
    def disable_network(self, monkeypatch):
        monkeypatch.setattr(search, "extract_footprints", lambda *_: [])

    def test_an_enclosed_area_without_fringes_is_an_indication_unless_it_is_masked(self):
        is_hole = compute_radius(X, Y) < 25
        phase = np.where(is_hole, record_shearogram(coherence=0), record_shearogram())
        (indication,) = run_detector(phase).indications
        assert indication.kind == "decorrelated"
        assert indication.length == pytest.approx(50, rel=0.25)
        assert_is_sound(run_detector(phase, mask=~is_hole))

    def test_a_patch_of_four_grains_without_fringes_is_an_indication_and_a_glint_is_not(self):
        sound = record_shearogram(coherence=0.99)
        for radius, count in ((5, 1), (2, 0)):
            is_lost = compute_radius(X, Y) < radius
            phase = np.where(is_lost, record_shearogram(seed=1, coherence=0), sound)
            assert len(run_detector(phase).indications) == count

    @pytest.mark.parametrize("column", [110, 25])
    def test_a_strong_anomaly_is_an_indication(self, column):
        phase = 5 * np.sin(X / 5) * np.cos(Y / 7) * make_blister(column, 90, 60)(X, Y)
        (indication,) = run_detector(record_shearogram(phase)).indications
        assert indication.kind == "anomaly"
        assert (indication.column, indication.row) == pytest.approx((column, 90), abs=10)


def test_a_gaussian_defect_is_five_sigma_long():
    phase = compute_sheared_phase(
        lambda x, y: np.exp(-(compute_radius(x, y) ** 2) / 98), 3, (20, 0)
    )
    (indication,) = run_detector(record_shearogram(phase), (20, 0)).indications
    assert indication.length == pytest.approx(35, rel=0.15)


def test_a_small_steep_defect_under_a_wide_shear_has_its_true_size():
    phase = compute_sheared_phase(make_blister(110, 90, 14), 4, (20, 0))
    for seed in range(3):
        (indication,) = run_detector(record_shearogram(phase, seed), (20, 0)).indications
        assert indication.length == pytest.approx(14, rel=0.2)


def test_a_weak_defect_on_a_smoothed_map_with_blotches_is_found():
    shape = (320, 384)
    blotches = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=shape), 14)
    sound = 0.12 * blotches / blotches.std()
    defect = compute_sheared_phase(make_blister(200, 150, 70), 1.5, shape=shape)
    for phase, count in ((sound, 0), (sound + defect, 1)):
        field = apply_instrument_filter(np.exp(1j * record_shearogram(phase, coherence=0.9)), 3, 2)
        assert len(run_detector(np.angle(field), None).indications) == count


def test_a_small_butterfly_at_the_edge_is_found_without_the_shear():
    phase = compute_sheared_phase(make_blister(110, 185, 30), 2.5, (4, 0))
    (indication,) = run_detector(record_shearogram(phase), None).indications
    assert (indication.column, indication.row) == pytest.approx((110, 185), abs=10)


def test_a_small_defect_that_the_denoiser_bridges_is_found():
    phase = compute_sheared_phase(make_blister(110, 90, 14), 8, (20, 0))
    (indication,) = run_detector(record_shearogram(phase), (20, 0)).indications
    assert (indication.column, indication.row) == pytest.approx((110, 90), abs=3)
    assert indication.size == pytest.approx(14, rel=0.15)


@pytest.mark.parametrize("margin", [3, 30])
def test_a_masked_margin_does_not_hide_a_defect(margin):
    phase = record_shearogram(compute_sheared_phase(make_blister(110, 90, 36), 2))
    mask = (margin < X) & (SHAPE[0] - margin > Y)
    assert len(run_detector(phase, None, mask).indications) == 1


def test_a_closed_lobe_is_reported_and_a_ridge_is_not():
    has_fringes = np.ones((96, 96), bool)
    y, x = np.indices(has_fringes.shape) - 48
    (lobe,) = find_closed_lobes(5 * np.exp(-(x**2 + y**2) / 150), has_fringes, ~has_fringes)
    assert lobe.cells.mean(0) == pytest.approx((48, 48))
    assert not list(find_closed_lobes(5 * np.exp(-(x**2) / 150), has_fringes, ~has_fringes))
