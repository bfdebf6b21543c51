"""Acceptance, review, views and tracking, on indications of known geometry."""

from dataclasses import replace

import numpy as np
import pytest

from unspeckle import InputError
from unspeckle.inspection import review
from unspeckle.inspection.acceptance import AcceptanceCriteria
from unspeckle.inspection.detection import ExclusionReason, InconclusiveReason
from unspeckle.inspection.indications import create_indication
from unspeckle.inspection.maps import INSPECTED, InspectionMaps
from unspeckle.inspection.mosaic import combine_views
from unspeckle.inspection.profiles import sample_profile
from unspeckle.inspection.tracking import combine_frames
from unspeckle.inspection.verdict import Finding, Inspection

PIXEL_SIZE = (1e-3, 1e-3)
SHAPE = (100, 120)
NO_LOAD = {InconclusiveReason.NO_LOAD: "no load"}


def build_circle(row, column, diameter):
    angles = np.linspace(0, 2 * np.pi, 120, endpoint=False)
    return diameter / 2 * np.c_[np.sin(angles), np.cos(angles)] + (row, column)


def build_disc(row, column, diameter, kind="butterfly", **fields):
    return create_indication(build_circle(row, column, diameter), kind, PIXEL_SIZE, **fields)


def build_box(top, left, bottom, right, **fields):
    corners = [(top, left), (top, right), (bottom, right), (bottom, left)]
    return create_indication(corners, "anomaly", PIXEL_SIZE, **fields)


def build_inspection(*indications, load=1.0, lost=None, shear=(4e-3, 0), doubts=(), **criteria):
    ramp = load * np.indices(SHAPE, np.float32)[1] / 100
    maps = InspectionMaps(ramp, ramp.copy(), ramp, ramp, ramp, np.full(SHAPE, INSPECTED, np.uint8))
    if lost is not None:
        maps = maps.exclude_pixels(lost, ExclusionReason.NO_FRINGES)
    findings = tuple(Finding(each, each, maps.crop_detail(each)) for each in indications)
    return Inspection(
        findings,
        {"": maps},
        AcceptanceCriteria(**criteria),
        0.9,
        PIXEL_SIZE,
        shear,
        dict(doubts),
        {},
    )


@pytest.mark.parametrize(
    ("indication", "criteria", "verdict", "exit_status", "reason"),
    [
        (build_disc(50, 50, 9), {}, "fail", 0, "no acceptance criteria"),
        (build_disc(50, 50, 9, size_sigma=0.4), {"size": 0.01}, "pass", 0, "within"),
        (build_disc(50, 50, 9, size_sigma=0.6), {"size": 0.01}, "fail", 4, "9.0 ± 1.2 mm may"),
        (build_disc(50, 50, 11), {"size": 0.01}, "fail", 4, "length 11.0 mm exceeds 10 mm"),
        (build_disc(2, 50, 5, is_truncated=True), {"size": 0.01}, "fail", 4, "edge"),
        (build_disc(50, 50, 10), {"area": 80e-6}, "pass", 0, "within"),
        (build_disc(50, 50, 10, size_sigma=0.2), {"area": 80e-6}, "fail", 4, "may exceed 80 mm²"),
        (build_box(40, 40, 42, 70), {"size": 0.05, "area": 59e-6}, "fail", 4, "area 60.0"),
        (build_box(40, 40, 40, 70), {"size": 0.02}, "fail", 4, "length 30.0"),
    ],
)
def test_acceptance_is_guarded_by_the_uncertainty(
    indication, criteria, verdict, exit_status, reason
):
    inspection = build_inspection(indication, **criteria)
    assert (inspection.verdict, inspection.exit_status) == (verdict, exit_status)
    assert reason in inspection.assessments[0].reason


@pytest.mark.parametrize(
    ("gap", "sigma", "verdict"), [(4.9, 0, "fail"), (5.2, 0, "pass"), (5.2, 0.2, "fail")]
)
def test_indications_within_the_spacing_count_as_one(gap, sigma, verdict):
    pair = [build_disc(50, column, 6, size_sigma=sigma) for column in (40, 46 + gap)]
    inspection = build_inspection(*pair, build_disc(10, 100, 6), size=0.01, spacing=0.005)
    assert inspection.verdict == verdict
    assert not inspection.assessments[2].is_rejectable
    if verdict == "fail":
        assert inspection.assessments[1].group == (0, 1)
        assert f"length {12 + gap:.1f} mm" in inspection.assessments[0].reason


def test_a_pass_needs_coverage_and_a_failure_does_not():
    lost = np.indices(SHAPE)[1] < 13
    small = build_inspection(build_disc(50, 50, 5), lost=lost, size=0.01)
    assert (small.verdict, small.exit_status) == ("inconclusive", 3)
    assert small.coverage == pytest.approx(107 / 120)
    assert replace(small, minimum_coverage=0.89).verdict == "pass"
    large = build_inspection(build_disc(50, 50, 15), lost=lost, size=0.01)
    assert (large.verdict, large.exit_status) == ("fail", 4)
    assert replace(build_inspection(lost=lost | True), minimum_coverage=0).verdict == "inconclusive"


def test_a_review_changes_the_verdict_and_is_recorded():
    detected = build_inspection(build_disc(50, 50, 15, size_sigma=1), size=0.01)
    assert review.accept_indication(detected, 0).verdict == "fail"
    dismissed = review.reject_indication(detected, 0, "a label")
    assert (dismissed.verdict, dismissed.indications) == ("pass", [])
    assert review.accept_indication(dismissed, 0).verdict == "fail"
    redrawn = review.redraw_indication(detected, 0, build_circle(50, 50, 9))
    assert (redrawn.verdict, redrawn.indications[0].size_mm) == ("pass", pytest.approx(9, abs=0.01))
    assert review.redraw_indication(detected, 0, build_circle(2, 50, 6)).verdict == "fail"
    added = review.add_indication(redrawn, [(20, 20), (20, 40)], "a crack")
    assert added.verdict == "fail"
    assert [(each.finding_index, each.action) for each in added.changes] == [
        (0, "redrawn"),
        (1, "added"),
    ]
    assert added.changes[0].before == detected.indications[0]
    assert detected.changes == ()
    with pytest.raises(InputError, match="outline must be"):
        review.add_indication(detected, [(1, 1)])


def test_a_dismissed_hole_is_not_inspected():
    inspection = build_inspection(build_box(20, 20, 70, 70))
    inspection.maps[""].phase[25:65, 25:65] = np.nan
    dismissed = review.reject_indication(inspection, 0)
    assert dismissed.coverage == pytest.approx(1 - 1600 / 12000)
    assert dismissed.verdict == "inconclusive"
    assert review.accept_indication(dismissed, 0).coverage == 1


def test_a_profile_follows_the_line_on_the_part():
    detail = build_inspection(build_disc(50, 60, 20)).findings[0].detail
    profile = sample_profile(detail, (44, 52), (56, 68), (1e-3, 1e-3))
    assert profile.distance[-1] == pytest.approx(20)
    np.testing.assert_allclose(profile.local_phase, (52 + 0.8 * profile.distance) / 100, atol=0.006)


def combine_tiles(left, right, overlap=20):
    return combine_views({"left": left, "right": right}, [(0, 0), (0, SHAPE[1] - overlap)])


def test_a_defect_across_a_seam_is_joined():
    left = build_inspection(build_box(40, 85, 50, 119, is_truncated=True), size=0.06)
    right = build_inspection(build_box(40, 0, 50, 35, is_truncated=True), size=0.06)
    combined = combine_tiles(left, right)
    (indication,) = combined.indications
    assert (indication.x_mm, indication.area_mm2) == pytest.approx((110, 500), abs=0.1)
    assert (indication.is_truncated, combined.verdict) == (False, "pass")
    assert next(iter(combined.maps.values())).shape == (100, 220)


def test_the_view_that_shows_all_of_a_defect_sizes_it():
    left = build_inspection(build_box(46, 114, 54, 119, is_truncated=True))
    (indication,) = combine_tiles(left, build_inspection(build_disc(50, 20, 14))).indications
    assert (indication.column, indication.size) == pytest.approx((120, 14), abs=0.01)
    assert not indication.is_truncated


def test_an_edge_indication_goes_only_if_a_like_view_shows_the_area_sound():
    left = build_inspection(build_box(40, 112, 50, 119, is_truncated=True))
    refuted = combine_tiles(left, build_inspection())
    assert refuted.verdict == "pass"
    assert "right shows all of that area" in refuted.notes[0]
    for right, overlap in (
        (build_inspection(), 10),
        (build_inspection(shear=(0, 4e-3)), 20),
        (build_inspection(doubts=NO_LOAD), 20),
    ):
        assert combine_tiles(left, right, overlap).verdict == "fail"
    assert (
        combine_tiles(build_inspection(build_disc(50, 110, 6)), build_inspection()).verdict
        == "fail"
    )


def test_tiles_fill_each_others_gaps_and_shear_directions_do_not():
    gapped = build_inspection(lost=np.indices(SHAPE)[1] >= 100)
    assert combine_tiles(gapped, build_inspection()).coverage == 1
    other = build_inspection(shear=(0, 4e-3))
    assert combine_views({"x": gapped, "y": other}, [(0, 0)] * 2).verdict == "inconclusive"
    unloaded = combine_views({"x": build_inspection(doubts=NO_LOAD), "y": other}, [(0, 0)] * 2)
    assert list(unloaded.reasons.values()) == ["x: no load"]


def test_each_defect_is_tracked_and_shown_at_its_clearest_frame():
    def build_frame(index):
        early = build_disc(30, 30 + index % 2, 12, significance=20 - (index - 2) ** 2, size_sigma=1)
        late = build_disc(70, 90, 20, significance=index, size_sigma=1)
        indications = [early] * (0 < index < 5) + [late] * (index > 3)
        return build_inspection(*indications, load=index, doubts=NO_LOAD if index == 0 else {})

    series = combine_frames((index, build_frame(index)) for index in range(7))
    assert [finding.frame_index for finding in series.findings] == [2, 6]
    tracks = [[each.frame_index for each in finding.track] for finding in series.findings]
    assert tracks == [[1, 2, 3, 4], [4, 5, 6]]
    assert (list(series.maps), series.reasons) == (["Frame 6"], {})


def test_a_neighbour_that_touches_a_track_gets_its_own():
    first = build_disc(50, 40, 14, significance=20)
    second = build_disc(50, 52, 12, significance=9)
    series = combine_frames(enumerate([build_inspection(first), build_inspection(first, second)]))
    assert series.indications == [first, second]


def test_a_growing_defect_is_judged_at_its_largest():
    frames = [
        build_inspection(
            build_disc(50, 50, diameter, significance=significance, size_sigma=0.3), size=0.01
        )
        for diameter, significance in ((8, 30), (16, 10), (8, 40))
    ]
    series = combine_frames(enumerate(frames))
    assert (series.verdict, series.findings[0].frame_index) == ("fail", 1)


def test_a_larger_size_from_lost_fringes_widens_the_uncertainty():
    clear = build_inspection(build_disc(50, 50, 8, significance=30, size_sigma=0.3), size=0.01)
    overloaded = build_inspection(
        build_disc(50, 50, 13, significance=20, size_sigma=0.5), size=0.01
    )
    overloaded.findings[0].detail.unwrapped[22:27, 22:27] = np.nan
    series = combine_frames(enumerate([clear, overloaded]))
    (indication,) = series.indications
    assert (indication.size_mm, indication.size_sigma_mm) == pytest.approx((8, 2), abs=0.01)
    assert (series.verdict, series.findings[0].frame_index) == ("fail", 0)


def test_a_series_without_load_or_with_an_unreadable_frame_is_inconclusive():
    assert (
        combine_frames(enumerate([build_inspection(doubts=NO_LOAD)] * 2)).verdict == "inconclusive"
    )
    series = combine_frames(enumerate([build_inspection(), "f1.png is truncated"]))
    assert series.verdict == "inconclusive"
    assert "f1.png is truncated" in series.format_summary()
