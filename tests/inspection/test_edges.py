"""Defects that the frame cuts, and the strips and clamps that resemble them."""

import numpy as np
import pytest

from tests.inspection.shearograms import X, Y, make_blister, record_shearogram, run_detector
from unspeckle.inspection import lobes, search
from unspeckle.inspection.stiffeners import Stiffeners


def compute_lobe(x, y, width):
    return np.exp(-((X - x) ** 2 + (Y - y) ** 2) / (2 * width**2))


def remove_fringes(is_lost, phase=None):
    return np.where(is_lost, record_shearogram(coherence=0), record_shearogram(phase))


@pytest.fixture
def without_network(monkeypatch):
    monkeypatch.setattr(search, "extract_footprints", lambda *_: [])


@pytest.mark.usefixtures("without_network")
@pytest.mark.parametrize(("x", "y", "peak"), [(-6, 60, 12), (26, 12, -10), (120, 196, 9)])
def test_a_strong_lobe_that_the_frame_cuts_is_reported_with_its_peak(x, y, peak):
    phase = peak * compute_lobe(x, y, 19)
    (indication,) = run_detector(record_shearogram(phase), None).indications
    assert (indication.column, indication.row) == pytest.approx((x, y), abs=28)
    assert indication.is_truncated
    assert indication.peak_phase == pytest.approx(np.sign(peak) * abs(phase).max(), rel=0.3)


@pytest.mark.usefixtures("without_network")
@pytest.mark.parametrize(("x", "y", "width"), [(22, -4, 18), (-2, 90, 7)])
def test_a_lobe_beside_a_corner_or_alone_in_the_strip_is_reported(x, y, width):
    (indication,) = run_detector(record_shearogram(7 * compute_lobe(x, y, width)), None).indications
    assert (indication.column, indication.row) == pytest.approx((x, y), abs=25)


SOUND_PHASES = {
    "clamp": 14 * compute_lobe(-8, -8, 30),
    "sheared clamp": 40 * np.exp(-np.hypot(X + 8, Y + 8) / 16) * (X - Y) / np.hypot(X + 8, Y + 8),
    "wavy strip": 5 * np.sin(X / 14) * np.clip(1 - Y / 18, 0, 1),
}


@pytest.mark.parametrize("name", SOUND_PHASES)
def test_a_clamp_or_a_strip_is_no_lobe(name):
    assert run_detector(record_shearogram(SOUND_PHASES[name]), None).indications == []


def test_an_error_of_the_stiffener_model_is_no_lobe(monkeypatch):
    relief = 6 * compute_lobe(60, 10, 16)[::2, ::2]
    stiffeners = Stiffeners(relief, np.zeros((2, *relief.shape)))
    monkeypatch.setattr(search, "estimate_stiffeners", lambda *_: stiffeners)
    monkeypatch.setattr(search.rules, "find_strong_anomalies", lambda *_: [])
    assert run_detector(record_shearogram(bending=0.3), None).indications == []


def test_a_small_patch_that_the_instrument_zeroed_is_reported():
    phase = np.where(np.hypot(X - 90, Y - 100) < 6, 0, record_shearogram())
    (indication,) = run_detector(phase, None).indications
    assert (indication.column, indication.row) == pytest.approx((90, 100), abs=3)


def test_a_clamp_is_noted_for_the_report():
    (note,) = run_detector(record_shearogram(SOUND_PHASES["sheared clamp"]), None).notes
    assert "taken for a clamp" in note
    assert run_detector(record_shearogram(), None).notes == ()


@pytest.mark.usefixtures("without_network")
def test_a_lobe_in_a_corner_is_no_clamp_if_the_plate_bends_back_beside_it():
    phase = 9 * compute_lobe(0, 0, 12) - 3 * compute_lobe(30, 22, 9)
    assert run_detector(record_shearogram(phase), None).indications


def test_a_lobe_that_only_the_fitted_background_has_is_not_reported(monkeypatch):
    relief = 6 * compute_lobe(60, 10, 16)[::2, ::2]
    monkeypatch.setattr(lobes, "_iterate_reliefs", lambda *_: [(relief, 0.1)])
    has_fringes = np.ones(relief.shape, bool)
    assert len(list(lobes.find_prominent_lobes(relief, has_fringes))) == 1
    assert not list(lobes.find_prominent_lobes(np.zeros_like(relief), has_fringes))


@pytest.mark.usefixtures("without_network")
@pytest.mark.parametrize("centre", [(-5, 90), (8, 12)])
def test_a_steep_blister_that_bites_into_the_edge_is_reported_unless_it_is_masked(centre):
    is_lost = make_blister(*centre, 56)(X, Y) > 0
    (indication,) = run_detector(remove_fringes(is_lost), None).indications
    assert indication.kind == "decorrelated"
    assert indication.is_truncated
    assert run_detector(remove_fringes(is_lost), None, ~is_lost).indications == []


def test_an_unlit_corner_a_lost_strip_and_a_steep_clamp_pass():
    distance = np.hypot(X, Y)
    for phase in (
        remove_fringes(X + Y < 55),
        remove_fringes(Y < 14),
        remove_fringes(distance < 30, 60 * np.exp(-distance / 22)),
    ):
        result = run_detector(phase, None)
        assert (result.indications, result.inconclusive) == ([], {})
