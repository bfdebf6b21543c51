"""The search for defects in one map: the network, then the closed forms, then the rules."""

from functools import cache, cached_property

import numpy as np
from scipy import ndimage

from unspeckle.core.arrays import BoolArray, FloatArray, Shape
from unspeckle.core.optics import PixelSize
from unspeckle.core.phase import wrap_phase
from unspeckle.inspection import matched_filters, rules
from unspeckle.inspection.characterisation import measure_signature, measure_significance
from unspeckle.inspection.closed_forms import refine_outlines
from unspeckle.inspection.coverage import Coverage
from unspeckle.inspection.deformation import is_constant_map, remove_global_deformation
from unspeckle.inspection.features import CELL_SIZE, PLANE_NAMES, average_cells, compute_cell_planes
from unspeckle.inspection.footprints import (
    Footprint,
    dilate_mask,
    draw_images,
    fill_holes,
    get_image_cells,
)
from unspeckle.inspection.indications import Indication, create_indication
from unspeckle.inspection.lobes import Lobe, LobeKind, find_prominent_lobes
from unspeckle.inspection.segmentation import extract_footprints, run_segmenter
from unspeckle.inspection.selection import (
    SIGNIFICANT_CONFIDENCE,
    VERIFIED_CONFIDENCE,
    find_faint_candidates,
    find_prominent_candidates,
    select_footprints,
)
from unspeckle.inspection.steep_defects import outline_steep_defect
from unspeckle.inspection.stiffeners import estimate_stiffeners

_MIN_STIFFENER_SLOPE = 0.08  # radians a cell
_EXTRAPOLATION_DEGREE = 3  # a higher one overshoots under a defect at the edge
_MAX_CUT_WIDTH = 12  # pixels
_FINE_SCALE_COUNT = 4  # the matched filters whose clutter a closed form need not explain


class DefectSearch:
    """Finds the defects of one map on construction. Its maps are of cells, unless named otherwise.

    Args:
        phase: The raw phase, [rows, columns] of pixels in radians.
        clean: The de-noised phase, alike.
        unwrapped: `clean` unwrapped, and NaN where it is not tracked.
        coverage: The classes of the pixels, of which some must be searchable.
        shear: In cells, as (rows, columns). Zeros if it is unknown.
    """

    def __init__(
        self,
        phase: FloatArray,
        clean: FloatArray,
        unwrapped: FloatArray,
        coverage: Coverage,
        shear: FloatArray,
    ) -> None:
        self._shear = shear
        self._unwrapped_pixels = unwrapped
        self._planes = compute_cell_planes(
            np,
            _pad_to_cells(np.where(coverage.is_tracked, phase, 0)),
            _pad_to_cells(np.where(coverage.is_tracked, clean, 0)),
            _pad_to_cells(coverage.is_tracked),
            _pad_to_cells(coverage.has_data),
        )
        self._has_data = self._get_plane("has_data") > 0
        self._has_fringes = average_cells(_pad_to_cells(coverage.is_searchable)) > 0
        is_cut = coverage.is_tracked & np.isnan(unwrapped)
        self._is_cut = self._has_fringes & (average_cells(_pad_to_cells(is_cut)) > 0.5)
        self._total_phase = _average_finite_cells(_fill_cuts(unwrapped, clean, is_cut))
        self._phase = self._total_phase
        self._is_on_stiffener = np.zeros_like(self._has_data)
        self._remove_stiffeners()
        local = remove_global_deformation(self._phase, self._has_fringes)
        values = local + self._get_plane("residual")
        self._responses = matched_filters.apply_matched_filters(
            values, self._has_fringes & np.isfinite(values)
        )
        self._noise_step = matched_filters.estimate_noise_step(self._responses)
        self._resolved_responses = [x for x in self._responses if x.width > self._noise_step]
        self._is_clamp = rules.find_lost_clamps(self._has_data, self._has_fringes, self._planes[:2])
        self._lobes = list(
            filter(self._is_measured, find_prominent_lobes(self._phase, self._has_fringes))
        )
        self._is_lobe = self._draw_lobes(LobeKind.DISTINCT, LobeKind.STRIP)
        self._footprints = self._segment_defects(local)
        self._apply_rules(local)
        if self._footprints:
            raw = _pad_to_cells(np.where(coverage.has_data, phase, np.nan))
            is_sound = self._has_fringes & ~self._draw_images(margin=1)
            self._footprints = [
                outline_steep_defect(
                    x, raw, self._total_phase, self._get_plane("agreement"), is_sound, shear
                )
                for x in self._footprints
            ]
        self._is_sound = self._has_fringes & ~self._draw_images(margin=1)

    def list_indications(self, pixel_size: PixelSize | None) -> list[Indication]:
        """Measure the defects, the most significant first. `pixel_size` is in metres."""
        if not self._footprints:
            return []

        @cache
        def compute_local_cells(is_truncated: bool) -> FloatArray:
            if not is_truncated:
                return remove_global_deformation(self._phase, self._is_sound)
            return remove_global_deformation(
                self._phase, self._is_beyond_lobes, _EXTRAPOLATION_DEGREE
            )

        indications = []
        for footprint in self._footprints:
            cells = footprint.cells.clip(0, np.array(self._phase.shape) - 1)
            is_truncated = bool(self._is_unseen[*cells.T].any())
            local = compute_local_cells(is_truncated)
            indications.append(self._describe_footprint(footprint, local, is_truncated, pixel_size))
        return sorted(indications, key=lambda indication: -indication.significance)

    def has_clamp(self) -> bool:
        """Return whether a disturbance in a corner was taken for a clamp, and is not reported."""
        is_clamp = self._is_clamp | self._draw_lobes(LobeKind.CLAMP)
        return bool(is_clamp.any() and not self._draw_images(margin=2)[is_clamp].any())

    def compute_detection_limits(self) -> dict[float, float]:
        """Return `Detection.detection_limits`."""
        cell_count = int(self._has_fringes.sum())
        return matched_filters.compute_detection_limits(
            self._resolved_responses, cell_count, is_smoothed=self._noise_step > 1
        )

    def is_insensitive(self) -> bool:
        """Return whether the noise hides half a fringe from the matched filters at every size."""
        cell_count = int(self._has_fringes.sum())
        limits = matched_filters.compute_detection_limits(self._resolved_responses, cell_count)
        return min(limits.values(), default=np.inf) > np.pi

    def compute_local_phase(self) -> FloatArray:
        """Return `Detection.local_phase`."""
        return remove_global_deformation(self._unwrapped_pixels, self._expand_cells(self._is_sound))

    def draw_defect_pixels(self) -> BoolArray:
        """Return a map of pixels that is True where a defect shows."""
        return self._expand_cells(self._draw_images(margin=1))

    def is_unloaded(self) -> bool:
        """Return whether the phase cannot be told from a constant."""
        values = np.where(
            self._has_fringes, self._total_phase + self._get_plane("residual"), np.nan
        )
        if not self._responses:
            return False
        return is_constant_map(values, float(np.median([x.noise_level for x in self._responses])))

    def _remove_stiffeners(self) -> None:
        weight = self._get_plane("weight")
        stiffeners = estimate_stiffeners(self._planes[:2], self._has_fringes & (weight > 0.4))
        if stiffeners is None:
            return
        self._planes[:2] -= stiffeners.slopes * (weight > 0)
        self._phase = self._total_phase - stiffeners.phase
        self._is_on_stiffener = dilate_mask(np.hypot(*stiffeners.slopes) > _MIN_STIFFENER_SLOPE, 3)

    def _segment_defects(self, local: FloatArray) -> list[Footprint]:
        is_significant = matched_filters.find_significant_cells(
            self._resolved_responses, self._has_fringes
        )
        is_significant |= self._is_lobe
        min_confidence = VERIFIED_CONFIDENCE if is_significant.any() else SIGNIFICANT_CONFIDENCE
        is_incoherent = rules.find_low_agreement(
            self._get_plane("agreement"), self._has_data, self._noise_step
        )

        def find_suspects(step: int) -> BoolArray:
            return is_incoherent | matched_filters.find_suspect_cells(
                self._resolved_responses, local, self._has_fringes, step
            )

        segmentation = run_segmenter(
            self._planes, self._shear, self._noise_step, min_confidence, find_suspects
        )
        footprints = self._select_candidates(extract_footprints(segmentation, is_significant), [])
        if self._shear.any() and is_significant.any():
            is_explained = draw_images(footprints, self._shear, self._has_data.shape)
            candidates = find_prominent_candidates(
                self._resolved_responses, is_explained, self._shear
            )
            footprints += self._select_candidates(candidates, footprints)
        if not footprints and is_significant.any() and self._resolved_responses:
            candidates = find_faint_candidates(self._resolved_responses, self._has_fringes)
            footprints = self._select_candidates(candidates, [])
        return footprints

    def _select_candidates(
        self, candidates: list[Footprint], known: list[Footprint]
    ) -> list[Footprint]:
        """Refine `candidates` without the cells of the `known` defects, and keep the credible."""
        is_known = draw_images(known, self._shear, self._has_data.shape)
        fine_responses = self._responses[:_FINE_SCALE_COUNT]
        noise_level = max((x.noise_level for x in fine_responses), default=0)

        def refine_footprints(footprints: list[Footprint]) -> list[Footprint]:
            values = self._phase + self._get_plane("residual")
            return refine_outlines(footprints, values, is_known, self._shear, noise_level)

        if not candidates:
            return []
        # Any blotch resembles a bulge, so without a shear a fit is no evidence of a defect.
        selected = select_footprints(
            refine_footprints(candidates) if self._shear.any() else candidates,
            self._resolved_responses,
            self._has_data,
            self._has_fringes,
            self._shear,
            self._is_on_stiffener | (self._noise_step > 1),
            self._is_lobe,
            self._is_clamp,
        )
        if not self._shear.any():
            selected = refine_footprints(selected)
        return _remove_duplicates([*known, *selected], self._has_data.shape)[len(known) :]

    def _apply_rules(self, local: FloatArray) -> None:
        self._footprints += rules.find_gaps(
            self._has_data,
            self._has_fringes,
            self._get_plane("agreement"),
            self._draw_images(margin=2),
            self._noise_step,
            self._shear,
            self._is_clamp,
        )
        self._footprints += rules.find_discontinuities(
            self._is_cut & ~self._is_on_stiffener,
            self._has_fringes,
            self._draw_images(margin=2),
        )
        self._footprints += rules.find_strong_anomalies(
            self._resolved_responses, self._has_fringes, self._draw_images(margin=2)
        )
        for footprint in (x.footprint for x in self._lobes if x.kind == LobeKind.DISTINCT):
            if not self._draw_images(margin=2)[*footprint.cells.T].any():
                self._footprints.append(footprint)
        # The polynomial rings round a strong defect, so this rule waits until nothing is reported.
        if not self._footprints:
            self._footprints += rules.find_closed_lobes(
                local, self._has_fringes, self._is_on_stiffener
            )

    def _describe_footprint(
        self,
        footprint: Footprint,
        local: FloatArray,
        is_truncated: bool,
        pixel_size: PixelSize | None,
    ) -> Indication:
        cells = get_image_cells(footprint, self._shear, local.shape)
        is_sound = (self._is_beyond_lobes if is_truncated else self._is_sound) & np.isfinite(local)
        signature = measure_signature(footprint, cells, local, is_sound, self._shear)
        return create_indication(
            footprint.outline.clip(-0.5, np.array(self._unwrapped_pixels.shape) - 0.5),
            signature.kind,
            pixel_size,
            peak_phase=signature.peak_phase,
            significance=measure_significance(cells, self._responses, self._get_plane("agreement")),
            direction=signature.direction,
            centre=signature.centre,
            size_sigma=footprint.size_sigma,
            is_truncated=is_truncated,
        )

    @cached_property
    def _is_beyond_lobes(self) -> BoolArray:
        """True in the sound cells that are clear of the flanks of the prominent lobes."""
        return np.asarray(self._is_sound & ~dilate_mask(self._is_lobe, 4))

    @cached_property
    def _is_unseen(self) -> BoolArray:
        """True at the frame's edge, and beside areas without fringes that are no defect."""
        is_seen = self._has_fringes | (self._draw_images(margin=4) & self._has_data)
        is_seen = fill_holes(is_seen)
        return np.asarray(~ndimage.minimum_filter(is_seen, 3, mode="constant"))

    def _get_plane(self, name: str) -> FloatArray:
        return np.asarray(self._planes[PLANE_NAMES.index(name)])

    def _draw_images(self, margin: int) -> BoolArray:
        return dilate_mask(draw_images(self._footprints, self._shear, self._has_data.shape), margin)

    def _is_measured(self, lobe: Lobe) -> bool:
        """Return whether `lobe` is in the measured phase, and not only in the models' errors."""
        values = self._total_phase[
            *get_image_cells(lobe.footprint, self._shear, self._phase.shape).T
        ]
        return bool(np.nanmax(values) - np.nanmin(values) > rules.MIN_LOBE_PEAK / 2)

    def _draw_lobes(self, *kinds: LobeKind) -> BoolArray:
        footprints = [x.footprint for x in self._lobes if x.kind in kinds]
        return draw_images(footprints, self._shear, self._has_data.shape)

    def _expand_cells(self, cells: BoolArray) -> BoolArray:
        rows, columns = self._unwrapped_pixels.shape
        return cells.repeat(CELL_SIZE, 0).repeat(CELL_SIZE, 1)[:rows, :columns]


def _remove_duplicates(footprints: list[Footprint], shape: Shape) -> list[Footprint]:
    """Drop each closed form that overlaps earlier `footprints`, on a map of `shape`."""
    is_covered = np.zeros(shape, bool)
    unique = []
    for footprint in footprints:
        cells = footprint.cells.clip(0, np.array(shape) - 1)
        if not footprint.is_closed_form or is_covered[*cells.T].mean() < 0.12:
            unique.append(footprint)
            is_covered[*cells.T] = True
    return unique


def _pad_to_cells(pixels: FloatArray | BoolArray) -> FloatArray:
    padding = [(0, -n % CELL_SIZE) for n in pixels.shape]
    values = pixels.astype(np.float32, copy=False)
    return np.pad(values, padding) if np.any(padding) else values


def _average_finite_cells(pixels: FloatArray) -> FloatArray:
    """Return the mean of each cell's finite pixels, and NaN if it has none."""
    is_finite = np.isfinite(pixels)
    total = average_cells(_pad_to_cells(np.where(is_finite, pixels, 0)))
    weight = average_cells(_pad_to_cells(is_finite))
    return np.asarray(total / np.where(weight > 0, weight, np.nan))


def _fill_cuts(unwrapped: FloatArray, clean: FloatArray, is_cut: BoolArray) -> FloatArray:
    """Continue `unwrapped` by `clean` into the bands that the unwrapper left out, in pixels.

    The steep edge of a defect can look to it like the rim of a hole.
    """
    if not is_cut.any():
        return unwrapped
    unwrapped = unwrapped.copy()
    rows, columns = np.nonzero(is_cut)
    for _ in range(_MAX_CUT_WIDTH):
        for row_step, column_step in ((1, 0), (-1, 0), (0, 1), (0, -1)):
            neighbours = unwrapped[
                (rows + row_step).clip(0, len(clean) - 1),
                (columns + column_step).clip(0, clean.shape[1] - 1),
            ]
            unwrapped[rows, columns] = neighbours + wrap_phase(clean[rows, columns] - neighbours)
            rows = rows[np.isnan(neighbours)]
            columns = columns[np.isnan(neighbours)]
    return unwrapped
