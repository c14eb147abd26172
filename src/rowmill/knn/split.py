"""A reference that is too large for one worker of a cluster. Each worker keeps some parts, and queries go to those."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from rowmill.knn.curves import Curves
from rowmill.knn.lane_kernels import Array
from rowmill.knn.metrics import Metric
from rowmill.knn.points import Points
from rowmill.knn.scan import BlockJoin
from rowmill.knn.search import Request, Searcher, bytes_per_point
from rowmill.knn.shortlist_kernels import Found, merge, nothing_found, spare_for
from rowmill.knn.tree import Tree
from rowmill.knn.zorder_kernels import Grid, search_curve
from rowmill.protocols import Cluster
from rowmill.runners.threads import result_of

# With its index, a part takes at most this share of a worker's memory, which leaves Dask room to move and spill parts.
_PARTS_IN_MEMORY = 10
_MERGED_AT_ONCE = 8


class SplitSearcher(Searcher):
    def __init__(self, points: Points, cluster: Cluster, memory: int) -> None:
        super().__init__(points)
        self._cluster = cluster
        self._part_size = max(memory // _PARTS_IN_MEMORY // bytes_per_point(points), 1)

    def _tree_pays(self, workers: int) -> bool:
        """Measuring would need a tree of the whole."""
        return self.points.metric is not Metric.inner_product and self.points.values.shape[1] <= 4

    def _index(self, request: Request, workers: int) -> Any:
        if not request.exact:
            curves = super()._index(request, workers)
            assert isinstance(curves, Curves)
            spread = curves.points, curves.copies, curves.partitions, curves.overlap, self._cluster, self._part_size
            return self._once(("spread", id(curves)), lambda: _SpreadCurves(*spread))
        method = self.exact_method(workers) if request.method == "exact" else request.method
        parts = int(request.partitions) if method == "bnlj" else self._cluster.workers
        size = min(self._part_size, -(-len(self.points.values) // parts))
        options = method == "tree", size if method == "bnlj" else 0
        return self._once(options, lambda: _BlockGrid(self.points, self._cluster, size, method == "tree"))


@dataclass(frozen=True)
class _Block:
    """Consecutive rows of the reference."""

    points: Points
    first_row: int
    tree: Tree | None = None

    def __sizeof__(self) -> int:
        arrays = self.points.values, self.points.rows, *(self.tree.nodes if self.tree else ())
        return sum(array.nbytes for array in arrays)


def _prepare_block(with_tree: bool, block: _Block) -> _Block:
    return _Block(block.points, block.first_row, Tree.build(block.points, 1)) if with_tree else block


def _search_block(block: _Block, queries: Points, limit: float, k: int) -> Found:
    found = nothing_found(len(queries.values), k)
    (block.tree or BlockJoin(block.points, 1)).search(queries, limit, found, 1)
    found.rows[found.rows >= 0] += block.first_row
    return found


def _best(first: Found, *others: Found) -> Found:
    for other in others:
        merge(*other, first, spare_for(first.keys.shape[1]))
    return first


class _BlockGrid:
    """Each batch of queries meets each block of the reference where that is kept, and workers merge the best k."""

    def __init__(self, points: Points, cluster: Cluster, size: int, with_trees: bool) -> None:
        self._cluster = cluster
        parts = [slice(start, start + size) for start in range(0, len(points.values), size)]
        self._blocks = [
            cluster.place(partial(_cut_block, points, part), partial(_prepare_block, with_trees))
            for part in parts
            if points.take(part).size
        ]

    def search(self, queries: Points, limit: float, found: Found, workers: int) -> None:
        cluster, k = self._cluster, found.keys.shape[1]
        shared = cluster.share(queries)
        results = [cluster.defer(_search_block, block, shared, limit, k) for block in self._blocks]
        while len(results) > _MERGED_AT_ONCE:
            starts = range(0, len(results), _MERGED_AT_ONCE)
            results = [cluster.defer(_best, *results[start : start + _MERGED_AT_ONCE]) for start in starts]
        found.keys[:], found.rows[:] = result_of(cluster.submit(_best, *results))


def _cut_block(points: Points, part: slice) -> _Block:
    return _Block(points.take(part), part.start)


@dataclass(frozen=True)
class _Stretch:
    """Consecutive places of one curve. Its points are numbered from 0 in the order of their rows, so ties hold."""

    curve: Array
    values: Array
    rows: Array
    # Where each group starts, counted from the stretch's own start.
    starts: Array
    metric: Metric
    grid: Grid

    def __sizeof__(self) -> int:
        return sum(array.nbytes for array in (self.curve, self.values, self.rows, self.starts))


def _cut_stretch(points: Points, grid: Grid, curve: Array, start: int, stop: int) -> _Stretch:
    places, row_mask = curve[start:stop], (1 << grid.row_bits) - 1
    rows, numbers = np.unique(places & row_mask, return_inverse=True)
    values = points.values[rows]
    return _Stretch(places & ~row_mask | numbers, values, rows, points.starts - start, points.metric, grid)


def _search_stretch(stretch: _Stretch, visits: Array, values: Array, k: int, partitions: int, overlap: bool) -> Found:
    found = nothing_found(len(visits), k)
    searched = stretch.values, stretch.metric.value, stretch.curve, stretch.starts, stretch.grid, partitions, overlap
    search_curve(visits, values, *searched, found, spare_for(2 * k), spare_for(2 * k))
    return Found(found.keys, np.where(found.rows >= 0, stretch.rows[found.rows], -1))


def _as_it_is(stretch: _Stretch) -> _Stretch:
    return stretch


@dataclass(frozen=True)
class _SpreadCurves(Curves):
    """The driver keeps the order of the points along each curve, and sends a query to the stretch that it falls in."""

    cluster: Cluster
    most: int
    # By curve, and by how many more points each has at either end, so that no window is cut short.
    placed: dict[tuple[int, int], tuple[int, Sequence[object]]] = field(default_factory=dict)

    def _search_copy(self, visits: Array, values: Array, grid: Grid, curve: Array, found: Found, workers: int) -> None:
        k, row_mask = found.keys.shape[1], (1 << grid.row_bits) - 1
        size, stretches = self._stretches(grid, curve, margin=max(4 << k.bit_length(), 256))
        lines, wanted = visits & row_mask, visits & ~row_mask
        bounds = [0, *np.searchsorted(np.searchsorted(curve, wanted), np.arange(size, len(curve), size)), len(visits)]
        searches = []
        for stretch, start, stop in zip(stretches, bounds[:-1], bounds[1:], strict=True):
            if start < stop:
                own = lines[start:stop]
                asked = wanted[start:stop] | np.arange(len(own)), values[own], k, self.partitions, self.overlap
                searches.append((own, self.cluster.submit(_search_stretch, stretch, *asked)))
        for own, search in searches:
            found.keys[own], found.rows[own] = result_of(search)

    def _stretches(self, grid: Grid, curve: Array, margin: int) -> tuple[int, Sequence[object]]:
        if (key := (id(curve), margin)) not in self.placed:
            size = min(self.most, -(-len(curve) // self.cluster.workers))
            cut = partial(_cut_stretch, self.points, grid, curve)
            stretches = [
                self.cluster.place(partial(cut, max(start - margin, 0), start + size + margin), _as_it_is)
                for start in range(0, len(curve), size)
            ]
            self.placed.setdefault(key, (size, stretches))
        return self.placed[key]
