"""The result of inspecting one part, and the verdict that follows from it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from enum import IntEnum, StrEnum
from functools import cached_property
from typing import NamedTuple

from unspeckle.core.optics import PixelSize
from unspeckle.inspection.acceptance import AcceptanceCriteria, Assessment, assess_indications
from unspeckle.inspection.detection import InconclusiveReason
from unspeckle.inspection.indications import Indication
from unspeckle.inspection.maps import InspectionMaps


class Verdict(StrEnum):
    """The decision on a part. Each member equals its string."""

    PASS = "pass"
    FAIL = "fail"
    INCONCLUSIVE = "inconclusive"


class ExitStatus(IntEnum):
    """The exit status of `unspeckle inspect`. A batch has the highest of its parts."""

    OK = 0
    INCONCLUSIVE = 3
    REJECTED = 4


class ReviewAction(StrEnum):
    """What an operator did with an indication."""

    ACCEPTED = "accepted"  # as a defect; the acceptance criteria still apply
    REJECTED = "rejected"  # as a false call; it no longer counts
    REDRAWN = "redrawn"
    ADDED = "added"


class Observation(NamedTuple):
    """An indication in one frame of a series, whose index counts from 0."""

    frame_index: int
    indication: Indication


@dataclass(frozen=True)
class Finding:
    """An indication with its evidence and its history.

    Attributes:
        indication: As it stands after any review.
        detected: As the detector gave it; None if an operator added it.
        detail: The maps round it, from the view or frame that shows it most clearly.
        source: The name of that view or frame; empty for a single map.
        track: For a series, each frame in which it was detected.
        frame_index: For a series, the index of the frame of `detail`.
        review: The operator's last action on it.
    """

    indication: Indication
    detected: Indication | None
    detail: InspectionMaps = field(repr=False)
    source: str = ""
    track: tuple[Observation, ...] = field(default=(), repr=False)
    frame_index: int | None = None
    review: ReviewAction | None = None


class OperatorChange(NamedTuple):
    """One action of an operator on a finding, with its indication before and after."""

    finding_index: int
    action: ReviewAction
    before: Indication | None
    after: Indication
    comment: str
    time: datetime


@dataclass(frozen=True)
class Inspection:
    """The result for one part. The properties `verdict`, `indications` and `coverage` sum it up.

    Attributes:
        findings: The indications with their evidence, those that an operator rejected included.
        maps: The maps of the whole part by title: one entry for each shear direction.
        criteria: The acceptance criteria.
        minimum_coverage: The `coverage` below which the result is inconclusive.
        pixel_size: A pixel's height and width on the part, in metres.
        shear: As (x, y) in metres on the part; None if it is unknown or the views differ in it.
        doubts: The reasons for being inconclusive, other than the coverage, with their messages.
        detection_limits: For each defect diameter in pixels, the peak phase in radians that is
            detected with a probability of 90%.
        notes: Statements for the report that do not affect the verdict.
        attributes: How the result was computed: the version, the model and the settings.
        changes: What an operator changed, in order.
        unreviewed: The result before the first of `changes`; None if there are none.
    """

    findings: tuple[Finding, ...]
    maps: Mapping[str, InspectionMaps] = field(repr=False)
    criteria: AcceptanceCriteria
    minimum_coverage: float
    pixel_size: PixelSize | None
    shear: tuple[float, float] | None
    doubts: Mapping[InconclusiveReason, str]
    detection_limits: Mapping[float, float] = field(repr=False)
    notes: tuple[str, ...] = ()
    attributes: Mapping[str, object] = field(default_factory=dict, repr=False)
    changes: tuple[OperatorChange, ...] = ()
    unreviewed: Inspection | None = field(default=None, repr=False)

    @property
    def indications(self) -> list[Indication]:
        """The indications that count, the most significant first and an operator's own last."""
        return [self.findings[index].indication for index in self.assessments]

    @cached_property
    def assessments(self) -> dict[int, Assessment]:
        """The decision on each finding that counts. Keys and groups are indices of `findings`."""
        indices = [
            index
            for index, finding in enumerate(self.findings)
            if finding.review != ReviewAction.REJECTED
        ]
        indications = [self.findings[index].indication for index in indices]
        assessments = assess_indications(indications, self.criteria, self.pixel_size)
        return {
            index: assessment._replace(group=tuple(indices[member] for member in assessment.group))
            for index, assessment in zip(indices, assessments, strict=True)
        }

    @cached_property
    def coverage(self) -> float:
        """The fraction of the part that was inspected; for several shear directions, the lowest."""
        return min(maps.coverage for maps in self.maps.values())

    @property
    def reasons(self) -> dict[InconclusiveReason, str]:
        """Why the rest of the part is not shown to be sound; empty if it is."""
        reasons = dict(self.doubts)
        if self.coverage < self.minimum_coverage or not self.coverage:
            reasons[InconclusiveReason.LOW_COVERAGE] = (
                f"the coverage is {self._format_coverage()}, under the minimum of "
                f"{100 * self.minimum_coverage:g}%; if the rest is not the part, mask it"
            )
        return reasons

    @property
    def verdict(self) -> Verdict:
        """`fail` with a rejectable indication, else `inconclusive` with `reasons`, else `pass`."""
        if any(assessment.is_rejectable for assessment in self.assessments.values()):
            return Verdict.FAIL
        return Verdict.INCONCLUSIVE if self.reasons else Verdict.PASS

    @property
    def exit_status(self) -> ExitStatus:
        """The command's exit status. Only a failure against stated limits gives `REJECTED`."""
        if self.verdict == Verdict.FAIL and self.criteria.has_limits:
            return ExitStatus.REJECTED
        return ExitStatus.INCONCLUSIVE if self.reasons else ExitStatus.OK

    def format_summary(self) -> str:
        """Return one line with the verdict, the number of indications and the coverage."""
        count = len(self.assessments)
        text = f"{self.verdict.capitalize()}: {count or 'no'} indication{'s' * (count > 1)}"
        if count and self.criteria.has_limits:
            rejectable_count = sum(each.is_rejectable for each in self.assessments.values())
            text += f", {rejectable_count or 'none'} rejectable,"
        text += f" in the {self._format_coverage()} of the part that was inspected"
        if self.changes:
            text += ", after review by the operator"
        if self.reasons:
            text += f". Not inspectable in full: {'; '.join(self.reasons.values())}"
        return text

    def _format_coverage(self) -> str:
        """Round down, so that 100% means every pixel."""
        return f"{math.floor(1000 * self.coverage) / 10:g}%"
