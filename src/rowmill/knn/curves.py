"""Approximate search along z-order curves: zkNN (Zhang, Li and Jestes, 2012) and Quick zkNN."""

from dataclasses import dataclass

import numpy as np

from rowmill.knn.cores import in_pieces
from rowmill.knn.lane_kernels import Array
from rowmill.knn.points import Points
from rowmill.knn.shortlist_kernels import Found, merge, nothing_found, spare_for
from rowmill.knn.zorder import fit_grid, sorted_places
from rowmill.knn.zorder_kernels import Grid, search_curve


@dataclass(frozen=True)
class Curves:
    points: Points
    # Each copy of the curve: its grid, and the sorted places of the points.
    copies: list[tuple[Grid, Array]]
    partitions: int
    # Whether a partition also holds the k points on either side of it, so that its ends lose no candidates.
    overlap: bool

    @classmethod
    def build(cls, points: Points, copies: int, seed: int, partitions: int, overlap: bool, workers: int) -> Curves:
        space = points.metric.embed(points.values, workers)
        shifts = np.random.default_rng(seed).random((copies - 1, space.shape[1]))
        grids = [fit_grid(points, shift) for shift in (None, *shifts)]
        return cls(points, [(grid, sorted_places(points, space, grid, workers)) for grid in grids], partitions, overlap)

    def search(self, queries: Points, limit: float, found: Found, workers: int) -> None:
        """Fills the lines of the queries that take part. A window is the same size whatever the limit."""
        values = np.asarray(queries.values, np.float64)
        space, k = self.points.metric.embed(values, workers), found.keys.shape[1]
        best = found
        for grid, curve in self.copies:
            self._search_copy(sorted_places(queries, space, grid, workers), values, grid, curve, best, workers)
            if best is found:
                best = nothing_found(*found.keys.shape) if len(self.copies) > 1 else found
                continue

            def merge_part(part: slice, best: Found = best) -> None:
                merge(*best.part(part), found.part(part), spare_for(k))

            in_pieces(merge_part, len(values), (1 << 18) // k + 1, workers)

    def _search_copy(self, visits: Array, values: Array, grid: Grid, curve: Array, found: Found, workers: int) -> None:
        points, k = self.points, found.keys.shape[1]
        searched = points.values, points.metric.value, curve, points.starts, grid, self.partitions, self.overlap

        def search_part(part: slice) -> None:
            search_curve(visits[part], values, *searched, found, spare_for(2 * k), spare_for(2 * k))

        in_pieces(search_part, len(visits), (1 << 19) // (k * values.shape[1]) + 1, workers)
