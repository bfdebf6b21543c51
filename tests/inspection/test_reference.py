import numpy as np
import pytest
from scipy import ndimage

from tests.workflows.shearograms import PIXEL_MM, SHAPE, compute_phase, make_blister, make_runout
from unspeckle.inspection.indications import create_indication
from unspeckle.inspection.reference import (
    Registration,
    register_reference,
    suppress_design_features,
)

DESIGN = (make_runout(30, 40), make_blister(62, 22, 14, 3), make_blister(60, 55, 10, -2))
SIGMA = np.full(SHAPE, 0.03)


def add_error(phase, seed):
    """Add smooth errors of 0.03 rad, as de-noising leaves."""
    error = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=phase.shape), 4)
    return phase + 0.03 * error / error.std()


@pytest.mark.parametrize(
    ("offset", "load", "degrees"), [((0, 0), 1, 0), ((4.2, -3.3), -1.6, 0), ((-9, 6), 0.5, 2.5)]
)
def test_position_rotation_and_load_are_recovered_despite_a_defect(offset, load, degrees):
    shape = np.add(SHAPE, 20)
    sound, defective = (
        ndimage.rotate(
            compute_phase(*features, load=load, offset=np.subtract(offset, 5), shape=shape),
            -degrees,
            reshape=False,
        )[10:-10, 10:-10]
        for features in (DESIGN, (*DESIGN, make_blister(15, 58, 20, 8)))
    )
    registration = register_reference(
        add_error(defective, 1), add_error(compute_phase(*DESIGN), 2), SIGMA
    )
    assert registration.load_ratio == pytest.approx(load, rel=0.05)
    assert np.degrees(registration.rotation) == pytest.approx(degrees, abs=0.5)
    if not degrees:
        assert registration.shift == pytest.approx(-np.array(offset[::-1]) / PIXEL_MM, abs=0.5)
    assert np.std((sound - registration.phase)[registration.valid]) < 0.1 * max(abs(load), 1)


def test_a_defect_that_only_amplifies_a_feature_is_not_taken_for_a_higher_load():
    reference, part = (compute_phase(make_blister(40, 36, 16, height)) for height in (1, 3))
    registration = register_reference(add_error(part, 1), add_error(reference, 2), SIGMA)
    assert np.ptp((part - registration.phase)[50:95, 55:105]) > 2


def test_a_reference_without_features_is_not_fitted_to_a_defect():
    part = compute_phase(make_blister(40, 36, 16, 0.5))
    assert register_reference(add_error(part, 1), add_error(compute_phase(), 2), SIGMA) is None


@pytest.mark.parametrize(("sigma", "is_kept"), [(0.01, False), (0.2, True)])
def test_only_a_feature_above_the_noise_of_the_reference_suppresses(sigma, is_kept):
    phase = compute_phase(make_blister(40, 36, 16, 0.5))
    valid = np.ones(SHAPE, bool)
    registration = Registration(phase, np.full(SHAPE, sigma), valid, ~valid, (0, 0), 0, 1, 1)
    indication = create_indication([(56, 64), (56, 96), (88, 96), (88, 64)], "butterfly", None)
    indications, _ = suppress_design_features([indication], [], phase, registration)
    assert indications == [indication] * is_kept


@pytest.mark.parametrize(("peak_phase", "count"), [(0.3, 0), (-0.5, 1), (0, 1)])
def test_a_difference_must_exceed_the_uncertainty_of_the_reference(peak_phase, count):
    phase = compute_phase()
    valid = np.ones(SHAPE, bool)
    registration = Registration(phase, np.full(SHAPE, 0.1), valid, ~valid, (0, 0), 0, 1, 1)
    difference = create_indication(
        [(5, 5), (5, 20), (20, 20)], "bulge", None, peak_phase=peak_phase
    )
    assert len(suppress_design_features([], [difference], phase, registration)[0]) == count
