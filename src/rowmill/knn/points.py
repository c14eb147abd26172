"""The arrays on either side of a search."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from rowmill.knn.lane_kernels import Array
from rowmill.knn.metrics import Metric

# The most queries that an index takes at once. A z-order grid leaves room to number them.
MOST_QUERIES = 1 << 21


@dataclass(frozen=True)
class Points:
    """A point finds, and is found by, only points of its own group."""

    values: Array
    metric: Metric
    # int32 for each row: from 0, or -1 to leave the row out. None if all rows are in group 0.
    groups: Array | None = None
    group_count: int = 1

    @cached_property
    def rows(self) -> Array:
        """The rows that take part, ordered by group and then by row."""
        if self.groups is None:
            return np.arange(len(self.values), dtype=np.int32)
        rows = np.flatnonzero(self.groups >= 0)
        if self.group_count > 1:
            rows = np.sort(self.groups[rows].astype(np.int64) << 32 | rows)
        return rows.astype(np.int32)

    @cached_property
    def starts(self) -> Array:
        """Where each group starts in `rows`, and where the last one ends."""
        if self.groups is None:
            return np.array([0, len(self.values)], np.int64)
        return np.searchsorted(self.groups[self.rows], np.arange(self.group_count + 1)).astype(np.int64)

    @cached_property
    def size(self) -> int:
        return len(self.values) if self.groups is None else len(self.rows)

    @cached_property
    def largest_group(self) -> int:
        return int(np.diff(self.starts).max(initial=0))

    def groups_of(self, rows: Array) -> Array:
        return np.zeros(len(rows), np.int32) if self.groups is None else np.asarray(self.groups[rows])

    def within(self, groups: Array, count: int) -> Points:
        """The same points in these groups. A row that was left out stays out."""
        groups = groups if self.groups is None else np.where(self.groups < 0, self.groups, groups)
        return Points(self.values, self.metric, groups, max(count, 1))

    def take(self, rows: Array | slice) -> Points:
        groups = None if self.groups is None else self.groups[rows]
        return Points(self.values[rows], self.metric, groups, self.group_count)

    def sample(self, size: int) -> Points:
        """At most this many of the rows that take part, the same ones every time."""
        # Steps of the golden ratio spread evenly and cannot fall in time with a pattern in the rows.
        shares = np.arange(size) * 0.6180339887498949 % 1
        places = np.arange(self.size) if self.size <= size else np.sort((shares * self.size).astype(np.int64))
        places = places[np.diff(places, prepend=-1) > 0]
        return self.take(places if self.groups is None else self.rows[places])
