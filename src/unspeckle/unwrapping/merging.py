"""Unwrapping by region merging: Borůvka's algorithm on a graph of patches.

The initial patches are short runs along the rows, so there are far fewer nodes than pixels. The
weight of a border is summed over its length, so a narrow bridge across a crack cannot outweigh it.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from unspeckle.core.arrays import BoolArray, FloatArray
from unspeckle.core.phase import count_cycle_jumps, wrap_phase

MAX_RUN_LENGTH = 16  # pixels
MIN_COST = 0.01  # radians
COST_EXPONENT = 4  # high enough that a short reliable border outweighs a long unreliable one


class _Edges(NamedTuple):
    """The edges of the patch graph. Node `end` lies `offset` cycles above node `start`."""

    start: NDArray[np.integer]
    end: NDArray[np.integer]
    offset: FloatArray
    weight: FloatArray


def count_cycles_by_merging(
    radians: FloatArray, valid: BoolArray, sigma: FloatArray | None
) -> FloatArray:
    """Compute the whole cycles to add to each pixel; exact if the valid pixels have no residues.

    Args:
        radians: Wrapped phase with shape [rows, columns].
        valid: True where there is data.
        sigma: The uncertainty in radians, which raises the cost of a border, or None.
    """
    cycles = np.zeros_like(radians)
    np.cumsum(-count_cycle_jumps(radians, 1), 1, out=cycles[:, 1:])
    # Each row is now continuous. These are the cycles still missing between adjacent rows.
    row_offsets = -count_cycle_jumps(radians, 0) - np.diff(cycles, axis=0)
    if valid.all() and (row_offsets == row_offsets[:, :1]).all():
        cycles[1:] += row_offsets[:, :1].cumsum(0)
        return cycles
    run_index, edges = _build_run_graph(radians, valid, sigma, row_offsets.ravel())
    cycles += _solve_node_offsets(int(run_index[-1]) + 1, edges)[run_index].reshape(cycles.shape)
    return cycles


def _build_run_graph(
    radians: FloatArray, valid: BoolArray, sigma: FloatArray | None, row_offsets: FloatArray
) -> tuple[NDArray[np.int32], _Edges]:
    """Split the rows into runs; return each pixel's run (flattened), and the edges between runs."""
    column_count = radians.shape[1]
    linked_y = valid[:-1] & valid[1:]
    linked_x = valid[:, :-1] & valid[:, 1:]
    cost = _compute_curvature_cost(radians, (linked_y, linked_x))
    if sigma is not None:
        cost += 0.7 * np.where(valid, sigma, 0)
    sample = cost[valid][::97]
    unreliable = cost > min(np.quantile(sample, 0.96), 1.5 * np.quantile(sample, 0.2))
    cost = cost.ravel()

    is_run_start = np.ones(radians.shape, bool)
    is_run_start[:, 1:] = valid[:, 1:] != valid[:, :-1]
    is_run_start[:, 1:] |= linked_x & (unreliable[:, 1:] | unreliable[:, :-1])
    is_run_start[:, ::MAX_RUN_LENGTH] = True
    run_index = is_run_start.cumsum(dtype=np.int32) - 1

    # A horizontal edge joins consecutive runs of one row.
    left = np.flatnonzero(np.pad(is_run_start[:, 1:] & linked_x, ((0, 0), (0, 1))))
    horizontal_weight = (cost[left] + cost[left + 1]) ** -COST_EXPONENT

    # A vertical edge covers the columns over which two runs touch with one offset.
    is_edge_start = (is_run_start[:-1] | is_run_start[1:]).ravel()
    is_edge_start[1:] |= row_offsets[1:] != row_offsets[:-1]
    upper = np.flatnonzero(is_edge_start)
    pair_weight = (cost[:-column_count] + cost[column_count:]) ** -COST_EXPONENT
    is_linked = linked_y.ravel()[upper]
    vertical_weight = np.add.reduceat(pair_weight, upper)[is_linked]
    upper = upper[is_linked]

    return run_index, _Edges(
        run_index[np.r_[left, upper]],
        run_index[np.r_[left + 1, upper + column_count]],
        np.r_[np.zeros(len(left), np.float32), row_offsets[upper]],
        np.r_[horizontal_weight, vertical_weight],
    )


def _compute_curvature_cost(radians: FloatArray, links: tuple[BoolArray, BoolArray]) -> FloatArray:
    """Sum the absolute second differences, which are large at cracks and in noise."""
    cost = np.full(radians.shape, MIN_COST, np.float32)
    for axis, linked in enumerate(links):
        slope = wrap_phase(np.diff(radians, axis=axis)).swapaxes(0, axis)
        linked = linked.swapaxes(0, axis)
        cost.swapaxes(0, axis)[1:-1] += abs(np.diff(slope, axis=0)) * (linked[1:] & linked[:-1])
    return cost


def _solve_node_offsets(node_count: int, edges: _Edges) -> FloatArray:
    """Return the cycles of each node, merging nodes along their heaviest edges recursively."""
    if not len(edges.start):
        return np.zeros(node_count, np.float32)
    nodes = np.arange(node_count)
    # The edge index breaks ties, so that the selected edges form no cycle of three or more nodes.
    weight_bits = edges.weight.astype(np.float32).view(np.int32).astype(np.int64)
    rank = weight_bits << 32 | np.arange(len(edges.start))
    best_rank = np.full(node_count, -1)
    np.maximum.at(best_rank, edges.start, rank)
    np.maximum.at(best_rank, edges.end, rank)
    is_isolated = best_rank < 0
    selected = np.where(is_isolated, 0, best_rank & 0xFFFFFFFF)
    is_start = edges.start[selected] == nodes
    neighbour = np.where(is_start, edges.end[selected], edges.start[selected])
    parent = np.where(is_isolated, nodes, neighbour)
    offset = np.where(is_start, -edges.offset[selected], edges.offset[selected])
    is_root = (parent[parent] == nodes) & (nodes <= parent)
    parent[is_root] = nodes[is_root]
    offset[is_root] = 0
    while not is_root[parent].all():
        offset = offset + offset[parent]
        parent = parent[parent]

    patch_index = (is_root.cumsum() - 1)[parent]
    patch_count = int(is_root.sum())
    patch_edges = _contract_edges(edges, offset, patch_index, patch_count)
    return np.asarray(offset + _solve_node_offsets(patch_count, patch_edges)[patch_index])


def _contract_edges(
    edges: _Edges, node_offset: FloatArray, patch_index: NDArray[np.integer], patch_count: int
) -> _Edges:
    """Convert edges between nodes to edges between patches, summing those of equal offset."""
    external = np.flatnonzero(patch_index[edges.start] != patch_index[edges.end])
    start = edges.start[external]
    end = edges.end[external]
    offset = edges.offset[external] + node_offset[start] - node_offset[end]
    start = patch_index[start]
    end = patch_index[end]
    offset = np.where(start < end, offset, -offset)
    low = np.minimum(start, end)
    high = np.maximum(start, end)
    key = (low * patch_count + high) * 16 + offset.astype(np.int64) % 16
    _, first, group = np.unique(key, return_index=True, return_inverse=True)
    total_weight = np.bincount(group, edges.weight[external]).astype(np.float32)
    return _Edges(low[first], high[first], offset[first], total_weight)
