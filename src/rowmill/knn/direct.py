"""Exact search in plain NumPy, for jobs that would be over before the kernels had loaded."""

import numpy as np

from rowmill.jit import scale_threshold
from rowmill.knn.distance_kernels import keys_of
from rowmill.knn.metrics import Metric
from rowmill.knn.points import Points
from rowmill.knn.shortlist_kernels import Found

# The array operations on single values that a process may spend here in all: some tens of milliseconds.
ALLOWANCE = scale_threshold(100_000_000)
_allowance = ALLOWANCE


def search_if_small(points: Points, queries: Points, found: Found) -> bool:
    """Fills the lines of the queries that take part and returns True, or does nothing."""
    global _allowance
    per_pair = 60 if points.metric is Metric.haversine else 3 * points.values.shape[1] + 10
    cost = (queries.size + 4) * (points.size + 2000) * per_pair + 20 * found.keys.size
    if cost > _allowance:
        return False
    _allowance -= cost
    search(points, queries, found)
    return True


def search(points: Points, queries: Points, found: Found) -> None:
    rows, k = np.sort(points.rows), found.keys.shape[1]
    groups = points.groups_of(rows)
    step = 50_000 // len(rows) + 1
    for start in range(0, queries.size, step):
        lines = queries.rows[start : start + step]
        by_axis = np.asarray(queries.values[lines], np.float64).T[:, :, None]
        keys = keys_of(points.metric.value, by_axis, points.values, rows)
        if points.group_count > 1:
            keys[queries.groups_of(lines)[:, None] != groups] = np.inf
        line, place = np.divmod(np.flatnonzero(keys <= np.partition(keys, k - 1)[:, k - 1 : k]), len(rows))
        order = np.lexsort((keys[line, place], line))
        best = order[np.searchsorted(line, np.arange(len(lines)))[:, None] + np.arange(k)]
        found.keys[lines] = best_keys = keys[line[best], place[best]]
        found.rows[lines] = np.where(best_keys < np.inf, rows[place[best]], -1)
