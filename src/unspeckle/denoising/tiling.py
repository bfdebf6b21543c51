"""Running a filter over a map of any size in bounded memory."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import batched, groupby, pairwise, product
from typing import NamedTuple

import numpy as np

from unspeckle.core.arrays import FloatArray
from unspeckle.core.phase import PhaseMap, wrap_phase
from unspeckle.denoising.fill import exclude_filled_areas, find_glints
from unspeckle.denoising.reliability import WEIGHT_RADIUS, compute_amplitude_weight

MAX_BATCH_PIXELS = 2**22
LARGE_MAP_PIXELS = 2**24

type BatchFunction = Callable[[list[FloatArray], list[FloatArray]], Sequence[FloatArray]]


class Filter(NamedTuple):
    """A de-noiser and its tiling parameters.

    Attributes:
        apply: Maps a tile's phase (radians) and weight (0 is no data) to its de-noised phase.
        halo: The overlap in pixels that a tile needs on each side.
        stride: The period in pixels of the filter's shift equivariance.
        tile: The maximum side of a tile in pixels.
        apply_batch: As `apply`, for lists of tiles of one shape; set where that is faster.
        min_halo: A smaller halo that costs little accuracy; see `select_halo`.
    """

    apply: Callable[[FloatArray, FloatArray], FloatArray]
    halo: int
    stride: int
    tile: int
    apply_batch: BatchFunction | None = None
    min_halo: int | None = None


class Span(NamedTuple):
    """The extent of one tile along one axis."""

    read: slice  # the range of the map that is read
    keep: slice  # the range of the map that is written
    inner: slice  # `keep`, relative to the tile


class Tile(NamedTuple):
    """A filter's input, and the index of its result in the map and in the tile."""

    phase: FloatArray
    weight: FloatArray
    target: tuple[slice, slice]
    interior: tuple[slice, slice]


def split_axis(length: int, halo: int, stride: int, tile: int) -> Iterator[Span]:
    """Cover `length` pixels with the fewest tiles of about equal size; see `Filter`."""
    overlap = math.ceil(2 * halo / stride) * stride
    max_step = max((tile - overlap) // stride, 1) * stride
    count = 1 if length <= tile else max(math.ceil((length - overlap) / max_step), 1)
    step = math.ceil((length - overlap) / (count * stride)) * stride
    if count == 1:
        step = length
    # Each tile keeps its half of an overlap.
    bounds = [0, *(step * index + overlap // 2 for index in range(1, count)), length]
    for index, (start, stop) in enumerate(pairwise(bounds)):
        offset = step * index
        read = slice(offset, offset + step + overlap)
        yield Span(read, slice(start, stop), slice(start - offset, stop - offset))


def select_halo(source: PhaseMap, halo: int, min_halo: int | None) -> int:
    """Return `min_halo` for a large `source`, where `halo` would add half to the time."""
    return min_halo if min_halo is not None and source.valid.size > LARGE_MAP_PIXELS else halo


def iterate_tiles(source: PhaseMap, halo: int, stride: int, tile: int) -> Iterator[Tile]:
    """Yield the tiles of `source` that contain data; see `Filter` for the other parameters.

    The saturated pixels of glints get no weight, so that a filter interpolates over them.
    """
    has_amplitude = np.iscomplexobj(source.values)
    # The weights change near a tile's border, which matters only within a narrow halo.
    if has_amplitude and halo < 3 * WEIGHT_RADIUS:
        halo += WEIGHT_RADIUS
    spans = (split_axis(length, halo, stride, tile) for length in source.valid.shape)
    for rows, columns in product(*spans):
        window = (rows.read, columns.read)
        interior = (rows.inner, columns.inner)
        valid = source.valid[window]
        if not valid[interior].any():
            continue
        if has_amplitude:
            weight = compute_amplitude_weight(np.abs(source.values[window]), valid)
        else:
            weight = valid.astype(np.float32)
        phase = source.to_radians(window)
        if (is_glint := find_glints(phase, valid)) is not None:
            weight[is_glint] = 0
        yield Tile(phase, weight, (rows.keep, columns.keep), interior)


def run_tiled(method: Filter, source: PhaseMap) -> FloatArray:
    """Apply `method` to `source`, and return wrapped radians with NaN where there is no data.

    An area filled with a constant is hidden from `method`, and returned unchanged.
    """
    return run_tiled_batch(method, [source])[0]


def run_tiled_batch(method: Filter, sources: Sequence[PhaseMap]) -> list[FloatArray]:
    """As `run_tiled` for each of `sources`, batching tiles of one shape if `method` allows it."""
    results: list[FloatArray] = [
        np.full(source.valid.shape, np.nan, np.float32) for source in sources
    ]
    reduced_sources = [exclude_filled_areas(source) for source in sources]
    for source, reduced, result in zip(sources, reduced_sources, results, strict=True):
        if reduced is not source:
            np.copyto(result, source.to_radians(), where=source.valid)
    jobs = (
        (tile, source.valid[tile.target], result[tile.target])
        for source, result in zip(reduced_sources, results, strict=True)
        for tile in iterate_tiles(
            source, select_halo(source, method.halo, method.min_halo), method.stride, method.tile
        )
    )
    apply_batch = method.apply_batch or partial(map, method.apply)
    for shape, group in groupby(jobs, lambda job: job[0].phase.shape):
        batch_size = max(MAX_BATCH_PIXELS // math.prod(shape), 1) if method.apply_batch else 1
        for batch in batched(group, batch_size, strict=False):
            phases = [tile.phase for tile, _, _ in batch]
            weights = [tile.weight for tile, _, _ in batch]
            outputs = apply_batch(phases, weights)
            for (tile, valid, target), output in zip(batch, outputs, strict=True):
                np.copyto(target, wrap_phase(output[tile.interior]), where=valid)
    return results
