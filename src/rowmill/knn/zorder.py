"""Sorting points along a z-order curve."""

import heapq

import numpy as np

from rowmill.knn.cores import in_pieces
from rowmill.knn.lane_kernels import Array
from rowmill.knn.points import MOST_QUERIES, Points
from rowmill.knn.zorder_kernels import Grid, find_places


def fit_grid(points: Points, shift: Array | None = None) -> Grid:
    """A grid of near-cubic cells over the bulk of the points; the few outside fall into its border cells.

    A shifted grid is twice as wide, and its origin moves back by `shift`, a share of the extent for each axis.
    """
    sample = np.sort(points.metric.embed(points.sample(2048).values, 1), axis=0)
    inner_low, inner_high = sample[len(sample) // 200], sample[-1 - len(sample) // 200]
    reach = (inner_high - inner_low).max()
    low, high = np.maximum(sample[0], inner_low - reach), np.minimum(sample[-1], inner_high + reach)
    extents = np.maximum(high - low, 1e-290)
    if shift is not None:
        low, extents = low - shift * extents, 2 * extents
    row_bits = (max(len(points.values), MOST_QUERIES) - 1).bit_length()
    group_shift = 63 - (points.group_count - 1).bit_length()
    bits = _share_bits(extents, range(group_shift - 1, row_bits - 1, -1))
    axes = np.array(list(bits), np.int64)
    cells = np.array([2.0 ** len(positions) for positions in bits.values()])
    weights = np.zeros((len(axes), 32), np.int64)
    for line, positions in enumerate(bits.values()):
        weights[line, : len(positions)] = [1 << position for position in reversed(positions)]
    spread = weights.reshape(len(axes), 4, 8) @ (np.arange(256) >> np.arange(8)[:, None] & 1)
    return Grid(axes, low[axes], cells / extents[axes], cells - 1, spread, row_bits, group_shift)


def _share_bits(extents: Array, positions: range) -> dict[int, list[int]]:
    """The bits of a place that each axis gets. Each bit halves the cells along the axis where they are widest."""
    widest = [(-float(extent), axis) for axis, extent in enumerate(extents)]
    heapq.heapify(widest)
    bits: dict[int, list[int]] = {}
    for position in positions:
        if not widest:
            break
        width, axis = heapq.heappop(widest)
        bits.setdefault(axis, []).append(position)
        if len(bits[axis]) < 32:
            heapq.heappush(widest, (width / 2, axis))
    return bits


def sorted_places(points: Points, space: Array, grid: Grid, workers: int) -> Array:
    """The places of the rows that take part. `space` holds the embedded points."""
    rows, places = points.rows, np.empty(points.size, np.int64)
    groups = np.empty(0, np.int32) if points.groups is None else points.groups
    in_pieces(lambda part: find_places(rows[part], space, groups, grid, places[part]), len(rows), 1 << 16, workers)
    places.sort()
    return places
