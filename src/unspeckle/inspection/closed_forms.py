"""Refining an outline by the closed-form deflection of a blister or a crack.

A deflection fades towards its edge, so the network is unsure of the ends of a long or faint
defect. Where a closed form explains the phase to within the noise, it gives the better outline.
It never decides whether there is a defect. Lengths are cells.
"""

import math
from dataclasses import replace
from itertools import combinations

import numpy as np

from unspeckle.core.arrays import BoolArray, FloatArray
from unspeckle.inspection.deflections import Ellipse
from unspeckle.inspection.features import CELL_SIZE
from unspeckle.inspection.footprints import CellIndices, Footprint, draw_images, get_image_cells
from unspeckle.inspection.form_fitting import fit_outline

_EXCESS_WEIGHT = 0.5
_MIN_PAIR_ASPECT = 1.5
_MAX_JOINED_COUNT = 4  # with more footprints than this, no pairs are tried


def refine_outlines(
    footprints: list[Footprint],
    values: FloatArray,
    is_excluded: BoolArray,
    shear: FloatArray,
    noise_level: float,
) -> list[Footprint]:
    """Replace each footprint, or pair of neighbours, that one closed form explains.

    Args:
        footprints: The network's outlines.
        values: [rows, columns] of cells: the phase with its noise, in radians; NaN if invalid.
        is_excluded: [rows, columns], True in the cells that show other defects.
        shear: In cells, as (rows, columns). With zeros, the phase is taken for the deflection.
        noise_level: An upper bound on the σ of the noise and fine clutter in `values`.
    """
    images = [get_image_cells(footprint, shear, values.shape) for footprint in footprints]
    counts = is_excluded.astype(np.int16)
    for cells in images:
        counts[*cells.T] += 1

    def find_available_cells(indices: tuple[int, ...]) -> BoolArray:
        other_counts = counts.copy()
        for index in indices:
            other_counts[*images[index].T] -= 1
        return np.asarray(other_counts == 0)

    def fit_cells(
        cells: CellIndices, is_available: BoolArray, confidence: float
    ) -> Footprint | None:
        fitted = fit_outline(Ellipse.from_cells(cells), values, is_available, shear, noise_level)
        return fitted and replace(fitted, confidence=confidence, is_closed_form=True)

    def fit_group(indices: tuple[int, ...]) -> Footprint | None:
        cells = np.concatenate([footprints[index].cells for index in indices])
        confidence = max(footprints[index].confidence for index in indices)
        fitted = fit_cells(cells, find_available_cells(indices), confidence)
        if fitted is None:
            return None
        # The form may explain only the strongest part of a defect that the network sees whole.
        excess = max(max(footprints[index].length for index in indices) - fitted.length, 0)
        # The network tends to enclose both images of a defect that is no longer than the shear.
        if fitted.length < 1.2 * CELL_SIZE * np.hypot(*shear):
            excess = 0
        return replace(fitted, size_sigma=math.hypot(fitted.size_sigma, _EXCESS_WEIGHT * excess))

    def fit_halves(index: int) -> list[Footprint]:
        """Two defects that are closer than the shear may have one outline."""
        footprint = footprints[index]
        ellipse = Ellipse.from_cells(footprint.cells)
        is_long = ellipse.log_half_length - ellipse.log_half_width > math.log(_MIN_PAIR_ASPECT)
        # With the shear unknown, the halves could be the two lobes of one defect.
        if not (is_long and shear.any()):
            return [footprint]
        is_first = ellipse.normalise_points(footprint.cells.astype(float))[0] < 0
        halves = [replace(footprint, cells=footprint.cells[x]) for x in (is_first, ~is_first)]
        for side in (0, 1):
            other = draw_images([halves[1 - side]], shear, values.shape)
            is_available = find_available_cells((index,)) & ~other
            fitted = fit_cells(halves[side].cells, is_available, footprint.confidence)
            if fitted is None or fitted.length > 0.6 * footprint.length:
                return [footprint]
            halves[side] = fitted
        first, second = (draw_images([x], 0 * shear, values.shape) for x in halves)
        return [footprint] if (first & second).any() else halves

    refined = []
    remaining = set(range(len(footprints)))
    # A crack along the shear shows mostly at its tips, which the network may not join.
    for pair in combinations(
        range(len(footprints)) if len(footprints) <= _MAX_JOINED_COUNT else (), 2
    ):
        first, second = (footprints[index] for index in pair)
        distance = np.linalg.norm(first.outline.mean(0) - second.outline.mean(0))
        is_near = distance < 2.5 * (first.length + second.length)
        if is_near and remaining >= set(pair) and (joined := fit_group(pair)):
            covered = draw_images([joined], shear, values.shape)
            if all(covered[*images[index].T].mean() > 0.4 for index in pair):
                refined.append(joined)
                remaining -= set(pair)
    for index in sorted(remaining):
        fitted = fit_group((index,))
        refined += [fitted] if fitted else fit_halves(index)
    return refined
