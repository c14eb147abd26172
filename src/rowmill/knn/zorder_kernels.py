"""Z-values, and the search of a window along one z-order curve."""

from typing import NamedTuple

import numpy as np

from rowmill.jit import Const, inlined, kernel
from rowmill.knn.distance_kernels import score
from rowmill.knn.lane_kernels import Array, element, prefetch, put
from rowmill.knn.shortlist_kernels import Found, Spare, deliver, prefetch_line, rank

AHEAD = 8


class Grid(NamedTuple):
    """Cuts space into cells. A point's *place* is one integer: its group, its cell's z-value, then its row."""

    # The axes that have bits in the z-value, and for each: where its cells start, their number in a unit, the last one.
    axes: Array
    origins: Array
    scales: Array
    last_cells: Array
    # spread[axis, byte, value] holds the bits that one byte of a cell's number contributes to a place.
    spread: Array
    row_bits: int
    group_shift: int


@kernel()
def find_places(
    rows: Const[np.int32], space: Const[np.float64], groups: Const[np.int32], grid: Grid, places: Array
) -> None:
    """`groups` is empty if there is just one."""
    for entry in range(len(rows)):
        row = np.int64(rows[entry])
        place = row | np.int64(groups[row]) << grid.group_shift if len(groups) else row
        for used in range(len(grid.axes)):
            coordinate = element(space, row * space.shape[1] + element(grid.axes, used))
            position = (coordinate - element(grid.origins, used)) * element(grid.scales, used)
            cell = int(min(max(position, 0.0), element(grid.last_cells, used)))
            for byte in range(4):
                place |= element(grid.spread, (4 * used + byte) * 256 + (cell >> 8 * byte & 255))
        places[entry] = place


@inlined
def first_at_least(places: Array, wanted: int, low: int, high: int) -> int:
    size = high - low
    while size > 0:
        half = size >> 1
        low += size - half if element(places, low + half) < wanted else 0
        size = half
    return low


@kernel()
def search_curve(
    visits: Const[np.int64],
    queries: Const[np.float64],
    points: Const[np.float64],
    metric: int,
    curve: Const[np.int64],
    starts: Const[np.int64],
    grid: Grid,
    partitions: int,
    overlap: bool,
    found: Found,
    listed: Spare,
    spare: Spare,
) -> None:
    """Ranks the k points before and the k after each query. `visits` holds the places of the queries, sorted.

    `curve` may be a stretch that holds all their windows, with `starts` counted from its own start.
    """
    k, row_mask = found.keys.shape[1], (1 << grid.row_bits) - 1
    position = first = end = size = parts = part = 0
    group = -1
    for visit in range(len(visits)):
        prefetch_line(queries, found, visits[min(visit + AHEAD, len(visits) - 1)] & row_mask)
        line, wanted = visits[visit] & row_mask, visits[visit] & ~row_mask
        if wanted >> grid.group_shift != group:
            group = wanted >> grid.group_shift
            first = starts[group]
            position, end, size = max(first, 0), min(starts[group + 1], len(curve)), starts[group + 1] - first
            parts, part = max(min(partitions, size // k), 1), 0  # Each partition holds at least k points.
        step = 8
        while position + step < end and curve[position + step] < wanted:
            position, step = position + step, 2 * step
        position = first_at_least(curve, wanted, position, min(position + step, end))
        while part + 1 < parts and (position - first + 1) * parts > size * (part + 1):
            part += 1
        low = max(first + size * part // parts - k * overlap, first)
        high = min(first + size * (part + 1) // parts + k * overlap, first + size)
        start = max(min(position - k, high - 2 * k), low)
        count = min(2 * k, high - start)
        for entry in range(count):
            put(listed.rows, entry, element(curve, start + entry) & row_mask)
        for entry in range(start + count + AHEAD, min(start + count + AHEAD + 4, len(curve))):
            prefetch(points, (element(curve, entry) & row_mask) * points.shape[1])
        score(metric, queries[line], points, listed.rows, listed.keys, count)
        rank(listed.keys, listed.rows, count, spare)
        deliver(listed.keys, listed.rows, count, found, line)
