"""A loading or cooling series as one inspection, in which each defect is tracked."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from unspeckle.core.exceptions import InputError
from unspeckle.core.optics import PixelSize
from unspeckle.inspection.acceptance import COVERAGE_FACTOR
from unspeckle.inspection.detection import InconclusiveReason
from unspeckle.inspection.indications import Indication
from unspeckle.inspection.polygons import MIN_OVERLAP, measure_overlap, replace_outline
from unspeckle.inspection.verdict import Finding, Inspection, Observation


def combine_frames(frames: Iterable[tuple[int, Inspection | str]]) -> Inspection:
    """Combine the inspections of the frames of a series. Only two are in memory at a time.

    The maps and the coverage are those of the conclusive frame with the highest load. A frame that
    cannot be read makes the result inconclusive, because a defect may show in that frame alone.

    Args:
        frames: Each frame's index, with its inspection or the reason why it cannot be read.
    """
    tracks: list[Finding] = []
    overview: tuple[tuple[float, ...], int, Inspection] | None = None
    failures = []
    inconclusive_indices = []
    inspected_count = 0
    for index, inspection in frames:
        if isinstance(inspection, str):
            failures.append(inspection)
            continue
        inspected_count += 1
        for finding in inspection.findings:
            observation = Observation(index, finding.indication)
            tracked = replace(
                finding, source=f"frame {index}", frame_index=index, track=(observation,)
            )
            tracks = _add_to_tracks(tracks, tracked)
        if inspection.reasons:
            inconclusive_indices.append(index)
        rank = _rank_frame(inspection)
        if overview is None or rank > overview[0]:
            overview = (rank, index, inspection)
    if overview is None:
        raise InputError(f"no frame of the series can be inspected: {'; '.join(failures[:1])}")
    _, index, inspection = overview
    doubts = dict(inspection.doubts)
    if failures:
        doubts[InconclusiveReason.UNREADABLE_FRAMES] = (
            f"{len(failures)} of the frames cannot be read, such as: {failures[0]}"
        )
    notes = [f"{inspected_count} frames were inspected. The coverage is that of frame {index}."]
    if inconclusive_indices:
        notes.append(
            "Frames with too little load or too few fringes to show that the part is sound: "
            f"{_format_ranges(inconclusive_indices)}."
        )
    (maps,) = inspection.maps.values()
    tracks = [_widen_uncertainty(track, inspection.pixel_size) for track in tracks]
    return replace(
        inspection,
        findings=tuple(sorted(tracks, key=lambda finding: -finding.indication.significance)),
        maps={f"Frame {index}": maps},
        doubts=doubts,
        notes=(*notes, *inspection.notes),
    )


def _add_to_tracks(tracks: list[Finding], finding: Finding) -> list[Finding]:
    """Add `finding` to the tracks that it overlaps. If it is the clearest, it joins them."""
    matches: list[Finding] = []
    others: list[Finding] = []
    for track in tracks:
        is_match = track.frame_index != finding.frame_index and (
            measure_overlap(track.indication, finding.indication) >= MIN_OVERLAP
        )
        (matches if is_match else others).append(track)
    if all(_is_clearer(finding, track) for track in matches):
        earlier = [observation for track in matches for observation in track.track]
        return [*others, replace(finding, track=_merge_observations([*earlier, *finding.track]))]
    return others + [
        replace(track, track=_merge_observations([*track.track, *finding.track]))
        for track in matches
    ]


def _merge_observations(observations: list[Observation]) -> tuple[Observation, ...]:
    """Return the longest observation of each frame, in the order of the frames."""
    ordered = sorted(observations, key=lambda each: (each.frame_index, each.indication.size))
    return tuple({observation.frame_index: observation for observation in ordered}.values())


def _is_significantly_larger(first: Indication, second: Indication) -> bool:
    return first.size - second.size > 1 + COVERAGE_FACTOR * (first.size_sigma + second.size_sigma)


def _is_clearer(new: Finding, old: Finding) -> bool:
    """Prefer the higher significance, unless intact fringes show that the defect has grown."""
    for larger, smaller in ((new, old), (old, new)):
        is_larger = _is_significantly_larger(larger.indication, smaller.indication)
        if is_larger and not larger.detail.has_lost_fringes(larger.indication):
            return larger is new
    return new.indication.significance > old.indication.significance


def _widen_uncertainty(finding: Finding, pixel_size: PixelSize | None) -> Finding:
    """Raise `size_sigma` until the size's upper bound reaches the lower bound of every frame."""
    indication = finding.indication
    lower_bound = max(each.size - COVERAGE_FACTOR * each.size_sigma for _, each in finding.track)
    size_sigma = (lower_bound - indication.size) / COVERAGE_FACTOR
    if size_sigma <= indication.size_sigma:
        return finding
    widened = replace_outline(
        replace(indication, size_sigma=size_sigma), indication.outline, pixel_size
    )
    return replace(finding, indication=widened, detected=widened)


def _rank_frame(inspection: Inspection) -> tuple[float, ...]:
    """Order the frames by being conclusive, and then by load; inconclusive ones by coverage."""
    if inspection.reasons:
        return (0, -len(inspection.doubts), inspection.coverage)
    (maps,) = inspection.maps.values()
    return (1, float(np.nanstd(maps.unwrapped[maps.inspected])))


def _format_ranges(indices: list[int]) -> str:
    """Return ascending `indices` as text such as "0 to 2, 14"."""
    runs = np.split(indices, np.flatnonzero(np.diff(indices) > 1) + 1)
    return ", ".join(f"{run[0]} to {run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
