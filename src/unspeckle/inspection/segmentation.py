"""Running the segmentation network at several resolutions, and outlining what it finds."""

import math
from collections.abc import Callable
from dataclasses import replace
from itertools import product
from typing import NamedTuple

import numpy as np
from scipy import ndimage, special

from unspeckle.core.arrays import BoolArray, FloatArray
from unspeckle.denoising.tiling import split_axis
from unspeckle.inspection.features import (
    CELL_SIZE,
    PLANE_NAMES,
    SIGNED_PLANE_COUNT,
    Orientation,
    average_cells,
    stack_views,
)
from unspeckle.inspection.footprints import (
    Footprint,
    create_footprint,
    dilate_mask,
    expand_window,
    fill_holes,
    get_window_origin,
    trace_outline,
)
from unspeckle.inspection.indications import measure_diameters
from unspeckle.inspection.selection import SIGNIFICANT_CONFIDENCE, VERIFIED_CONFIDENCE
from unspeckle.models.runtime import Model, load_model

# Lengths count the samples of a level.
_MAX_TRAINED_SIDE = 112  # a larger map also needs a coarser level
_MIN_SIDE = 40
_MAX_WHOLE_SIDE = 140
_TILE_SIZE = 1024
_CONTEXT = 48
_MAX_WINDOW_FRACTION = 0.85  # of a level's area; with more, one run on all of it is faster
_SOUND_LOGIT = -6.0
_CANDIDATE_CONFIDENCE = -2.5  # the logit above which the next finer level is segmented
_WIDE_RADIUS = 10  # a candidate that holds a square of this half-side needs no finer level
_SIGN_MARGIN = 0.7  # logits by which the other sign may raise the mean
_FUSION_WIDTH = 4.0  # of the coarser level
_FUSION_GAIN = 1.6
_MIN_AREA = 5
_OUTLINE_THRESHOLD = -0.3  # this and the next two are logits
_NECK_THRESHOLD = 2.5  # two defects that touch are joined below this
_CORE_THRESHOLD = 4.5
_MAX_NECK_WIDTH = 0.55  # over the diameter of the smaller defect
_MODEL_SIGMA = 0.07  # the relative error of a length that the contours do not show
_WEIGHT = PLANE_NAMES.index("weight")
_HAS_DATA = PLANE_NAMES.index("has_data")


class Segmentation(NamedTuple):
    """The network's output, as [rows, columns] of samples."""

    footprint: FloatArray  # logits
    confidence: FloatArray  # logits
    step: int  # cells between samples


def build_pyramid(planes: FloatArray) -> list[FloatArray]:
    """Halve `planes`, [planes, rows, columns] of cells, until the network sees the whole part."""
    pyramid = [planes]
    while planes[_HAS_DATA].sum() > _MAX_TRAINED_SIDE**2 and min(planes.shape[1:]) >= 2 * _MIN_SIDE:
        weighted = planes.copy()
        weighted[:2] *= planes[_WEIGHT]
        planes = _halve_rows(_halve_rows(weighted).swapaxes(1, 2)).swapaxes(1, 2)
        planes[:2] *= 2 / (planes[_WEIGHT] + 1e-6)
        pyramid.append(planes)
    return pyramid


def _halve_rows(planes: FloatArray) -> FloatArray:
    """Filter by (1, 3, 3, 1) / 8, so that the noise of the slope does not alias."""
    padded = np.pad(planes, ((0, 0), (1, 1 + planes.shape[1] % 2), (0, 0)), "edge")
    return np.asarray(
        (padded[:, :-3:2] + padded[:, 3::2] + 3 * (padded[:, 1:-2:2] + padded[:, 2:-1:2])) / 8
    )


def run_segmenter(
    planes: FloatArray,
    shear: FloatArray,
    min_step: int,
    min_confidence: float,
    find_suspects: Callable[[int], BoolArray],
) -> Segmentation:
    """Run the network at each resolution, and fuse its outputs.

    The coarsest and any small level are segmented whole. Another is segmented only round the narrow
    candidates of the level above it, and round the suspect cells.

    Args:
        planes: [planes, rows, columns] of cells, from `compute_cell_planes`.
        shear: In cells, as (rows, columns). Zeros if it is unknown.
        min_step: Levels with fewer cells between samples are skipped, except for the coarsest.
        min_confidence: The logit below which no candidate will be reported.
        find_suspects: Takes a level's cells between samples. Returns [rows, columns] of cells,
            True where a defect that needs that level may be.
    """
    model = load_model("segmenter")
    pyramid = build_pyramid(planes)
    step = 2 ** (len(pyramid) - 1)
    is_needed = np.ones(pyramid[-1].shape[1:], bool)
    logits = _compute_logits(model, pyramid.pop(), is_needed, shear / step, min_confidence)
    while step > min_step:
        step //= 2
        planes = pyramid.pop()
        is_candidate = logits[1] > _CANDIDATE_CONFIDENCE
        is_wide = dilate_mask(~dilate_mask(~is_candidate, _WIDE_RADIUS), 2 * _WIDE_RADIUS)
        is_needed = (is_candidate & ~is_wide).repeat(2, 0).repeat(2, 1)
        is_needed = is_needed[: planes.shape[1], : planes.shape[2]]
        is_needed[*(np.argwhere(find_suspects(step)) // step).T] = True
        is_needed |= is_needed.size <= _MAX_WHOLE_SIDE**2
        fine = _compute_logits(model, planes, is_needed, shear / step, min_confidence)
        logits = _fuse_levels(logits, fine)
    return Segmentation(logits[0], logits[1], step)


def _fuse_levels(coarse: FloatArray, fine: FloatArray) -> FloatArray:
    """Take the logits of a large defect from `coarse`, and those of a small one from `fine`.

    `fine` is NaN where it was not computed.
    """
    padded = np.pad(fine[1], [(0, n % 2) for n in fine.shape[1:]], "edge")
    probability = special.expit(np.fmax(coarse[1], average_cells(padded)))
    weight = np.minimum(_FUSION_GAIN * ndimage.gaussian_filter(probability, _FUSION_WIDTH), 1)
    enlarged = _double_rows(_double_rows(np.stack([*coarse, weight])).swapaxes(1, 2)).swapaxes(1, 2)
    enlarged = enlarged[:, : fine.shape[1], : fine.shape[2]]
    return np.where(np.isnan(fine), enlarged[:2], fine + enlarged[2] * (enlarged[:2] - fine))


def _double_rows(planes: FloatArray) -> FloatArray:
    """Interpolate linearly."""
    padded = np.pad(planes, ((0, 0), (1, 1), (0, 0)), "edge")
    doubled = 0.75 * planes.repeat(2, 1)
    doubled[:, ::2] += 0.25 * padded[:, :-2]
    doubled[:, 1::2] += 0.25 * padded[:, 2:]
    return doubled


def _compute_logits(
    model: Model, planes: FloatArray, is_needed: BoolArray, shear: FloatArray, min_confidence: float
) -> FloatArray:
    """Return the network's two outputs as [2, rows, columns]; NaN far from `is_needed`."""
    if not is_needed.any():
        return np.full((2, *is_needed.shape), np.nan, np.float32)
    orientation = Orientation.from_shear(shear.tolist())
    shear = np.sort(abs(shear))
    views = stack_views(np, orientation.transform_planes(np, planes), shear.tolist())
    # A suspect cell shows a point of the part that is half the shear away.
    radius = _CONTEXT // 3 + round(shear[1] / 2)
    is_needed = dilate_mask(orientation.transform_map(np, is_needed), radius)
    logits = np.empty((2, *views.shape[1:]), np.float32)
    spans = (split_axis(n, model.halo, model.stride, _TILE_SIZE) for n in views.shape[1:])
    for rows, columns in product(*spans):
        read = np.s_[rows.read, columns.read]
        tile = _run_both_signs(model, views[:, *read], is_needed[read], shear, min_confidence)
        logits[:, rows.keep, columns.keep] = tile[:, rows.inner, columns.inner]
    is_seen = views[_HAS_DATA :: len(PLANE_NAMES)].max(0) > 0
    logits[:, ~dilate_mask(is_seen, 1)] = _SOUND_LOGIT
    return np.asarray(orientation.restore_map(np, logits))


def _split_into_windows(mask: BoolArray) -> list[tuple[tuple[slice, ...], BoolArray]]:
    """Cover `mask` with windows that add context, each with the part of `mask` that it serves."""
    labels = ndimage.label(mask)[0]
    # The edge of a window is no edge of the part, so the result near it is not used.
    windows = [expand_window(x, _CONTEXT // 2) for x in ndimage.find_objects(labels)]
    if sum(mask[x].size for x in windows) > _MAX_WINDOW_FRACTION * mask.size:
        return [(np.s_[:, :], mask)]
    return [(window, labels[window] == label) for label, window in enumerate(windows, 1)]


def _run_both_signs(
    model: Model, views: FloatArray, is_needed: BoolArray, shear: FloatArray, min_confidence: float
) -> FloatArray:
    """Average the logits over both signs of the phase, wherever one sign shows a candidate."""

    def run_model(values: FloatArray) -> FloatArray:
        # The map is centred in its padding, as most of the network's training panels were.
        padding = [(x // 2, x - x // 2) for x in (-n % model.stride for n in values.shape[1:])]
        padded = np.pad(values, [(0, 0), *padding])
        constant = np.broadcast_to(shear[:, None, None], (2, *padded.shape[1:]))
        outputs = model.run(["footprint", "confidence"], views=padded, shear=constant)
        return np.stack(outputs)[
            :, *(slice(x, x + n) for (x, _), n in zip(padding, values.shape[1:], strict=True))
        ]

    logits = np.full((2, *is_needed.shape), np.nan, np.float32)
    for window, is_served in _split_into_windows(is_needed):
        np.copyto(logits[:, *window], run_model(views[:, *window]), where=is_served)
    is_near = is_needed & dilate_mask(logits[1] > min_confidence - _SIGN_MARGIN, _CONTEXT // 2)
    is_signed = np.arange(len(views)) % len(PLANE_NAMES) < SIGNED_PLANE_COUNT
    signs = np.where(is_signed, -1, 1).astype(np.float32)[:, None, None]
    for window, is_served in _split_into_windows(is_near):
        mean = (logits[:, *window] + run_model(signs * views[:, *window])) / 2
        np.copyto(logits[:, *window], mean, where=is_served)
    return logits


def extract_footprints(segmentation: Segmentation, is_significant: BoolArray) -> list[Footprint]:
    """Outline each connected area that may be a defect; `select_footprints` decides which are.

    Args:
        segmentation: The network's output.
        is_significant: [rows, columns] of cells, True where a matched filter rules out noise.
    """
    confidence = segmentation.confidence
    is_seed = confidence > SIGNIFICANT_CONFIDENCE
    samples = np.argwhere(is_significant) // segmentation.step
    is_seed[*samples.T] |= confidence[*samples.T] > VERIFIED_CONFIDENCE
    if not is_seed.any():
        return []
    field = ndimage.gaussian_filter(segmentation.footprint, 0.8) - _OUTLINE_THRESHOLD
    # A defect whose outline is uncertain everywhere still gets one.
    labels = ndimage.label(is_seed)[0]
    field[is_seed & ~np.isin(labels, labels[field > 0])] = 0.5
    labels = ndimage.label(fill_holes(field > 0))[0]
    windows = ndimage.find_objects(labels)
    footprints = []
    for label in np.unique(labels[is_seed & (labels > 0)]):
        window = expand_window(windows[label - 1], 8)
        origin = get_window_origin(window)
        for is_inside in _split_at_necks(labels[window] == label, field[window]):
            if is_inside.sum() < _MIN_AREA:
                continue
            is_other = dilate_mask((field[window] > 0) & ~is_inside, 8)
            outside = np.where(is_other, -2, field[window])
            values = np.where(is_inside, np.maximum(field[window], 0.01), outside)
            size_sigma = _estimate_length_sigma(values) * segmentation.step * CELL_SIZE
            footprint = create_footprint(values, origin, segmentation.step, size_sigma)
            footprints.append(
                replace(footprint, confidence=float(confidence[window][is_inside].max()))
            )
    return footprints


def _split_at_necks(region: BoolArray, logits: FloatArray) -> list[BoolArray]:
    """Divide `region` where a narrow neck of low `logits` joins parts of high ones."""
    labels = ndimage.label(region & (logits > _NECK_THRESHOLD))[0]
    cores = np.unique(labels[region & (logits > _CORE_THRESHOLD)])
    if len(cores) < 2:
        return [region]
    nearest = ndimage.distance_transform_edt(
        ~np.isin(labels, cores), return_distances=False, return_indices=True
    )
    parts = [region & (labels[*nearest] == core) for core in cores]
    for part in parts:
        neck_width = (ndimage.binary_dilation(part) & region & ~part).sum()
        if neck_width > _MAX_NECK_WIDTH * math.sqrt(4 * part.sum() / math.pi):
            return [region]
    return parts


def _estimate_length_sigma(logits: FloatArray) -> float:
    """Return the uncertainty in samples, from the contours at probabilities near 16% and 84%."""
    outer, inner = (
        measure_diameters(trace_outline(logits, level))[0]
        for level in (-1.5, min(1.5, 0.8 * float(logits.max())))
    )
    return math.hypot((outer - inner) / 2, _MODEL_SIGMA * outer, 0.3)
