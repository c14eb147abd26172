"""The rounded copy of the points that the scan filters with."""

import math
from typing import NamedTuple

import numpy as np

from rowmill.jit import Const, inlined, kernel
from rowmill.knn.distance_kernels import INNER_PRODUCT, MANHATTAN, embed
from rowmill.knn.lane_kernels import STRIP, Array, element, put, put_pair

# Points are scaled to at most this, so that a far larger query still cannot overflow a float32 sum.
SCALED_SIZE = 2.0**35
# A point as whole numbers is at most this long, so that a dot product fits in an int32.
_WHOLE_LENGTH = 46_000
# A point's last words: where its sum starts, its unit, and how many equal points are known to come before it.
EXTRA_WORDS = 3
START, UNIT, COPIES = range(-EXTRA_WORDS, 0)


class Strips(NamedTuple):
    """Points as (coordinate - centre) * scale, sixteen to a strip."""

    # values[strip, word, point]. A word is one coordinate as a float32 or, if `paired`, two as int16 multiples of the
    # point's own unit. The EXTRA_WORDS follow.
    values: Array
    paired: bool
    # The reference row of each point. Points are ordered by group.
    rows: Array
    centre: Array
    scale: float
    # The greatest length of a scaled point, and the greatest share of its length by which pairing moved one.
    longest: float
    blur: float


@inlined
def pack(point: Array, strips: Strips, words: Array, first: int, stride: int) -> tuple[float, float, float]:
    """Scales an embedded point in place and writes its words. Returns its length, its unit and its blur."""
    squares = largest = 0.0
    for axis in range(len(point)):
        scaled = (element(point, axis) - element(strips.centre, axis)) * strips.scale
        put(point, axis, scaled)
        squares, largest = squares + scaled * scaled, max(largest, abs(scaled))
    length = math.sqrt(squares)
    if not strips.paired:
        for axis in range(len(point)):
            put(words, first + axis * stride, element(point, axis))
        return length, 1.0, 0.0
    unit = max(length / _WHOLE_LENGTH, largest / 32767, 1e-30)
    per_unit, moved = 1 / unit, 0.0
    for word in range((len(point) + 1) // 2):
        a = element(point, 2 * word) * per_unit
        b = element(point, 2 * word + 1) * per_unit if 2 * word + 1 < len(point) else 0.0
        put_pair(words, first + word * stride, np.rint(a), np.rint(b))
        moved += (a - np.rint(a)) ** 2 + (b - np.rint(b)) ** 2
    # For a point almost at the centre, the scan's allowance for underflow covers the move.
    return length, unit, math.sqrt(moved) * unit / length if unit > 1e-30 else 0.0


@kernel()
def find_extent(
    rows: Const[np.int32], points: Const[np.float64], metric: int, centre: Const[np.float64], embedded: Array
) -> float:
    """The greatest distance from the centre along any axis. `embedded` has a second line, of zeros."""
    point, extents = embedded[0], embedded[1]
    for row in rows:
        embed(metric, points[row], point)
        for axis in range(len(point)):
            extents[axis] = max(extents[axis], abs(point[axis] - centre[axis]))
    extent = 0.0
    for axis in range(len(point)):
        extent = max(extent, extents[axis])
    return extent


@kernel()
def fill_strips(
    strips: Strips, first: int, last: int, points: Const[np.float64], metric: int, embedded: Array, digests: Array
) -> tuple[float, float]:
    """Fills these strips, repeating the last point to the end. Returns their `longest` and their `blur`.

    It also gives each point a digest, which equal points share.
    """
    values, longest, most_blur = strips.values, 0.0, 0.0
    for strip in range(first, last):
        for lane in range(STRIP):
            embed(metric, points[strips.rows[min(strip * STRIP + lane, len(strips.rows) - 1)]], embedded)
            length, unit, blur = pack(embedded, strips, values, strip * values.shape[1] * STRIP + lane, STRIP)
            values[strip, START, lane] = 0.0 if metric in (MANHATTAN, INNER_PRODUCT) else length * length
            values[strip, UNIT, lane], values[strip, COPIES, lane], digest = unit, 0, length
            for axis in range(len(embedded)):
                digest += element(embedded, axis) * ((axis + 1) ** 2 * 2654435761 & 0xFFFFFF)
            digests[strip * STRIP + lane] = digest
            longest, most_blur = max(longest, length), max(most_blur, blur)
    return longest, most_blur


@kernel()
def count_copies(
    strips: Strips, starts: Const[np.int64], points: Const[np.float64], digests: Const[np.int64], latest: Array
) -> None:
    """Sets COPIES, since no filter can tell equal points apart and only the first k can win. Too low a count is safe.

    `latest` starts as -1, and its length is a power of two. It holds the last point seen for each slot of digests.
    """
    values = strips.values
    for group in range(len(starts) - 1):
        for point in range(starts[group], starts[group + 1]):
            slot = digests[point] * 0x2545F4914F6CDD1D >> 32 & len(latest) - 1
            other, latest[slot] = latest[slot], point
            if other >= starts[group] and digests[other] == digests[point]:
                differences = 0
                for axis in range(points.shape[1]):
                    differences += points[strips.rows[point], axis] != points[strips.rows[other], axis]
                if not differences:
                    values[point // STRIP, COPIES, point % STRIP] = values[other // STRIP, COPIES, other % STRIP] + 1
