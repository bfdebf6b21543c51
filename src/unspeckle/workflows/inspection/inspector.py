"""From the fields of one view to its inspection."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from unspeckle.core.arrays import BoolArray, ComplexArray, FloatArray
from unspeckle.core.exceptions import InputError
from unspeckle.core.phase import compute_angle, to_phasor
from unspeckle.inspection.detection import (
    ExclusionReason,
    InconclusiveReason,
    detect_defects,
)
from unspeckle.inspection.indications import Indication
from unspeckle.inspection.maps import InspectionMaps
from unspeckle.inspection.mosaic import combine_directions
from unspeckle.inspection.reference import register_reference, suppress_design_features
from unspeckle.inspection.verdict import Finding, Inspection
from unspeckle.workflows.chain import build_provenance, estimate_phase, unwrap_estimate
from unspeckle.workflows.inspection.inputs import PartField, load_part_fields
from unspeckle.workflows.inspection.options import InspectionOptions


class _Reference(NamedTuple):
    part: PartField
    unwrapped: FloatArray
    sigma: FloatArray


class _MapResult(NamedTuple):
    indications: list[Indication]
    maps: InspectionMaps
    doubts: dict[InconclusiveReason, str]
    detection_limits: dict[float, float]
    notes: tuple[str, ...] = ()


class Inspector:
    """Inspects any number of fields with one set of options, and one reference part."""

    def __init__(self, options: InspectionOptions) -> None:
        self.options = options
        self._references: list[_Reference] = []

    def inspect_part(self, parts: list[PartField]) -> Inspection:
        """Return one result for `parts`, which are the directions of one view."""
        return combine_directions(self.inspect_directions(parts))

    def inspect_directions(self, parts: list[PartField]) -> list[Inspection]:
        """Return one result for each of `parts`, which are the directions of one view."""
        return [self.inspect_field(part, index, len(parts)) for index, part in enumerate(parts)]

    def load_reference(self) -> None:
        """Read and unwrap the reference part, if there is one and it is not yet loaded."""
        if self.options.reference_part is not None and not self._references:
            parts = load_part_fields(self.options.reference_part, None, self.options)
            self._references = [_unwrap_reference(part) for part in parts]

    def inspect_field(self, part: PartField, direction: int, direction_count: int) -> Inspection:
        """Run the processing chain and the detector.

        Args:
            part: The field.
            direction: Its index among the directions of its view, which selects the reference.
            direction_count: The number of those directions.
        """
        options = self.options
        options.criteria.check_pixel_size(part.pixel_size)
        if part.shear is not None and part.pixel_size is None:
            raise InputError("shear requires pixel_size; pass --pixel-size, such as 0.2mm")
        self.load_reference()
        if len(self._references) not in (0, direction_count):
            raise InputError(
                f"reference_part must have the part's {direction_count} directions, "
                f"got {len(self._references)}"
            )
        result = self._detect(part, part.field, part.mask)
        if self._references:
            result = self._compare_with_reference(part, result, self._references[direction])
        return Inspection(
            findings=tuple(
                Finding(indication, indication, result.maps.crop_detail(indication))
                for indication in result.indications
            ),
            maps={"": result.maps},
            criteria=options.criteria,
            minimum_coverage=options.minimum_coverage,
            pixel_size=part.pixel_size,
            shear=part.shear,
            doubts=result.doubts,
            detection_limits=result.detection_limits,
            notes=result.notes,
            attributes=build_provenance(part.settings) | part.attributes,
        )

    def _detect(self, part: PartField, field: ComplexArray, mask: BoolArray | None) -> _MapResult:
        estimate = estimate_phase(field, mask, part.settings)
        unwrapped = unwrap_estimate(field, estimate).values
        has_data = np.isfinite(field) & (field != 0) & (True if mask is None else mask)
        raw_phase = np.where(has_data, compute_angle(field), np.float32(np.nan))
        detection = detect_defects(
            raw_phase,
            estimate,
            unwrapped,
            mask=mask,
            pixel_size=part.pixel_size,
            shear=None if part.shear is None else np.array(part.shear),
            minimum_coverage=self.options.minimum_coverage,
        )
        doubts = dict(detection.inconclusive)
        # An inspection derives this one from its maps, which later steps may change.
        doubts.pop(InconclusiveReason.LOW_COVERAGE, None)
        maps = InspectionMaps.from_detection(raw_phase, estimate, unwrapped, detection)
        return _MapResult(
            detection.indications, maps, doubts, detection.detection_limits, detection.notes
        )

    def _compare_with_reference(
        self, part: PartField, result: _MapResult, reference: _Reference
    ) -> _MapResult:
        _check_same_optics(part, reference.part)
        registration = register_reference(
            result.maps.unwrapped, reference.unwrapped, reference.sigma
        )
        if registration is None or not (registration.valid & result.maps.inspected).any():
            note = "No feature of the reference part matches this part, so nothing was suppressed."
            return result._replace(notes=(*result.notes, note))
        overlap = registration.valid & np.isfinite(result.maps.raw_phase)
        difference = self._detect(part, part.field * to_phasor(-registration.phase), overlap)
        indications, suppressed = suppress_design_features(
            result.indications, difference.indications, result.maps.unwrapped, registration
        )
        local_phase = np.where(overlap, difference.maps.local_phase, result.maps.local_phase)
        maps = replace(result.maps, local_phase=local_phase).exclude_pixels(
            suppressed & ~difference.maps.inspected, ExclusionReason.NO_REFERENCE
        )
        # The difference between two sound parts is constant, which does not mean a lack of load.
        difference.doubts.pop(InconclusiveReason.NO_LOAD, None)
        suppressed_count = sum(each not in indications for each in result.indications)
        note = (
            "The reference part was subtracted, after a shift of {:.1f} rows and {:.1f} columns, "
            "a rotation of {:.1f}°, a magnification of {:.3f} and a load ratio of {:.2f}. "
            "Indications that it suppressed or resized: {}."
        ).format(
            *registration.shift,
            np.degrees(registration.rotation),
            registration.magnification,
            registration.load_ratio,
            suppressed_count,
        )
        doubts = result.doubts
        if suppressed_count:
            doubts = difference.doubts | result.doubts
        return _MapResult(indications, maps, doubts, result.detection_limits, (note,))


def _unwrap_reference(part: PartField) -> _Reference:
    estimate = estimate_phase(part.field, part.mask, part.settings)
    if not estimate.valid.any():
        raise InputError("reference_part shows no fringes; give a shearogram of a loaded part")
    return _Reference(part, unwrap_estimate(part.field, estimate).values, estimate.sigma)


def _check_same_optics(part: PartField, reference: PartField) -> None:
    if reference.field.shape != part.field.shape:
        raise InputError(
            f"reference_part must have the shape of the part, {part.field.shape}, "
            f"got {reference.field.shape}"
        )
    if part.shear and reference.shear:
        difference = min(
            np.hypot(*(sign * np.array(reference.shear) - part.shear)) for sign in (1, -1)
        )
        if difference > 0.1 * np.hypot(*part.shear):
            raise InputError(
                f"reference_part must have the shear of the part, {part.shear} m, "
                f"got {reference.shear} m"
            )
