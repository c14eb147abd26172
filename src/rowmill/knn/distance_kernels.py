"""The one formula of each metric, and the space in which a straight line stands in for it.

A *key* is what neighbours are ranked by: the distance before its last, increasing step (a root, an arcsine).
The formulas run unchanged on vector lanes and on NumPy arrays, and give the same bits on both.
"""

import math

import numpy as np

from rowmill.jit import Const, inlined, kernel
from rowmill.knn.lane_kernels import Array, Lanes, gather, greatest, least, load, root, store, zeros

EUCLIDEAN, MANHATTAN, HAVERSINE, COSINE, INNER_PRODUCT = range(5)

_RADIAN = math.pi / 180
_SINE_SERIES = tuple((-1) ** n / math.factorial(2 * n + 1) for n in range(10, 0, -1))


@inlined
def sine(degrees: Lanes) -> Lanes:
    """For -90 to 90 degrees, within two units of the last place. Unlike the C library's, it runs on lanes."""
    angle = degrees * _RADIAN
    square = angle * angle
    series = square * 0.0
    for coefficient in _SINE_SERIES:
        series = (series + coefficient) * square
    return angle + angle * series


@inlined
def keys_of(metric: int, query: Array, points: Array, rows: Lanes) -> Lanes:
    """The key from the query to each of these rows of `points`."""
    first = gather(points, rows, 0)
    total = zeros(first)
    if metric == EUCLIDEAN:
        for axis in range(len(query)):
            difference = gather(points, rows, axis) - query[axis]
            total = total + difference * difference
    elif metric == MANHATTAN:
        for axis in range(len(query)):
            total = total + abs(gather(points, rows, axis) - query[axis])
    elif metric == HAVERSINE:
        apart = abs(gather(points, rows, 1) - query[1])
        apart = least(apart, abs(apart - 360.0))
        along, across = sine((first - query[0]) * 0.5), sine(least(apart, 360.0 - apart) * 0.5)
        cosines = sine(90.0 - abs(first)) * sine(90.0 - abs(query[0]))
        total = least(along * along + cosines * (across * across), 1.0)
    else:
        squares, query_squares = total, total
        for axis in range(len(query)):
            coordinate = gather(points, rows, axis)
            total = total - coordinate * query[axis]
            squares = squares + coordinate * coordinate
            query_squares = query_squares + query[axis] * query[axis]
        if metric == COSINE:
            total = least(greatest(1.0 + total / root(squares * query_squares), 0.0), 2.0)
    return total


@inlined
def score(metric: int, query: Array, points: Array, rows: Array, keys: Array, count: int) -> None:
    """Sets the keys of the first `count` rows. Both arrays have room for eight more."""
    for place in range(count, count + 8):
        rows[place] = rows[max(count - 1, 0)]
    for place in range(0, count, 8):
        store(keys, place, keys_of(metric, query, points, load(rows, place, 8)))


@inlined
def embed(metric: int, point: Array, embedded: Array) -> None:
    """Maps a point to the space where the squared straight-line distance is the key, apart from rounding."""
    if metric == HAVERSINE:
        longitude = point[1] - 360.0 * np.rint(point[1] / 360.0)
        radius = 0.5 * sine(90.0 - abs(point[0]))
        embedded[0] = radius * sine(90.0 - abs(longitude))
        embedded[1] = radius * math.copysign(sine(90.0 - abs(90.0 - abs(longitude))), longitude)
        embedded[2] = 0.5 * sine(np.float64(point[0]))
        return
    scale = 1.0
    if metric == COSINE:
        squares = 0.0
        for axis in range(len(point)):
            squares += np.float64(point[axis]) * np.float64(point[axis])
        scale = 1.0 / math.sqrt(2.0 * squares)
    for axis in range(len(point)):
        embedded[axis] = point[axis] * scale


@inlined
def widened(metric: int, key: float, dimensions: int) -> float:
    """A bound on the key in `embed`'s space of any point whose true key is at most this, and the other way round."""
    if metric == HAVERSINE:
        return key * (1 + 1e-6) + 1e-22
    if metric == COSINE:
        return key + (dimensions + 8) * 1e-15
    return key


@kernel()
def embed_all(points: Const[np.float64], metric: int, embedded: Array) -> None:
    for row in range(len(points)):
        embed(metric, points[row], embedded[row])
