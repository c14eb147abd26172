"""Chooses a method, builds its index when it is first needed, and turns its keys into distances."""

import math
import numbers
import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from rowmill.errors import JobError, at_least, one_of
from rowmill.knn import direct
from rowmill.knn.cores import in_pieces
from rowmill.knn.lane_kernels import Array
from rowmill.knn.metrics import Metric, rows_in
from rowmill.knn.points import MOST_QUERIES, Points
from rowmill.knn.shortlist_kernels import Found, nothing_found

if TYPE_CHECKING:  # A job imports only the method that it uses, and a small one none.
    from rowmill.knn.curves import Curves
    from rowmill.knn.scan import BlockJoin, Scan
    from rowmill.knn.tree import Tree


EXACT_METHODS = ("exact", "tree", "scan", "bnlj")
METHODS = (*EXACT_METHODS, "zknn", "quick-zknn")
DEFAULT_PARTITIONS = 4
DEFAULT_SHIFTS = 5
RECALL_SAMPLE = 1000
# Up to this many points, or more in many dimensions, the choice between tree and scan is not worth measuring.
_SMALL = 2048


class _DefaultK(int):
    """The type of DEFAULT_K, which tells an omitted `k` from one that was passed."""


DEFAULT_K: int = _DefaultK(11)


def resolve_k(k: int | None, method: str, max_distance: float | None) -> int | None:
    """If `k` is omitted, an exact search with `max_distance` returns every neighbour within that distance."""
    if not isinstance(k, _DefaultK):
        return k
    return None if max_distance is not None and method in EXACT_METHODS else int(k)


@dataclass(frozen=True)
class Request:
    """What to search for, and how."""

    k: int | None = DEFAULT_K
    method: str = "exact"
    max_distance: float | None = None
    partitions: int = DEFAULT_PARTITIONS
    shifts: int = DEFAULT_SHIFTS
    seed: int = 0

    def check(self, metric: Metric) -> None:
        one_of("method", self.method, METHODS)
        at_least("partitions", self.partitions, 1)
        at_least("shifts", self.shifts, 1)
        at_least("seed", self.seed, 0)
        if self.k is not None:
            at_least("k", self.k, 1)
        elif self.max_distance is None:
            raise JobError("Give k, max_distance or both.")
        elif not self.exact:
            raise JobError(f"Method {self.method!r} needs k. For everything within a distance, use method 'exact'.")
        lowest = -math.inf if metric is Metric.inner_product else 0
        distance: object = self.max_distance
        if distance is not None and not (isinstance(distance, numbers.Real) and float(distance) >= lowest):
            raise JobError(f"max_distance must be a number of at least {lowest}, not {distance!r}.")
        if metric is Metric.inner_product and self.method not in ("exact", "scan", "bnlj"):
            raise JobError(f"Method {self.method!r} cannot rank by inner product. Use 'exact' or 'bnlj'.")

    @property
    def exact(self) -> bool:
        return self.method in EXACT_METHODS


class Neighbours(NamedTuple):
    """The neighbours of all queries, one query after another, and how many each has."""

    counts: Array
    distances: Array
    rows: Array


class Searcher:
    """Searches one set of points. It may be called from many threads."""

    def __init__(self, points: Points, built: dict[Any, Any] | None = None) -> None:
        self.points = points
        self._built = built or {}
        self._building = threading.RLock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Searcher, (self.points,)

    def _once[T](self, name: object, build: Callable[[], T]) -> T:
        with self._building:
            if name not in self._built:
                self._built[name] = build()
            built: T = self._built[name]
            return built

    def within(self, name: object, groups: Array, count: int) -> Searcher:
        """The searcher of the same points in these groups, which is kept under `name`."""
        return self._once(name, lambda: Searcher(self.points.within(groups, count)))

    def tree(self, workers: int) -> Tree:
        from rowmill.knn.tree import Tree

        return self._once("tree", lambda: Tree.build(self.points, workers))

    def scan(self, workers: int) -> Scan:
        from rowmill.knn.scan import Scan

        return self._once("scan", lambda: Scan.build(self.points, workers))

    def exact_method(self, workers: int) -> str:
        """Either "tree" or "scan": the one that should be faster on these points."""
        return self._once("exact", lambda: "tree" if self._tree_pays(workers) else "scan")

    def _tree_pays(self, workers: int) -> bool:
        points, dimensions = self.points, int(self.points.values.shape[1])
        if points.metric is Metric.inner_product:
            return False
        if points.group_count > 1 and points.largest_group <= 64:  # A group's root would be larger than its points.
            return False
        if dimensions <= 4 or points.largest_group <= max(_SMALL, 256 * dimensions):
            return dimensions <= 4
        from rowmill.knn.tree import Tree

        # A whole tree is dear to build, so trees over growing samples must first show promise.
        size = _SMALL
        while 4 * size <= points.size:
            if _cost_against_scan(Tree.build(points.sample(size), workers), 2) > math.sqrt(points.size / size):
                return False
            size *= 8
        tree = Tree.build(points, workers)
        if _cost_against_scan(tree, DEFAULT_K) > 1:
            return False
        self._built["tree"] = tree
        return True

    def nearest(self, queries: Points, request: Request, workers: int) -> Found:
        """A line of distances for each query, as wide as `request.k` or as the largest group if that is smaller."""
        assert request.k is not None
        shape = len(queries.values), min(int(request.k), self.points.largest_group)
        if not shape[1] or not queries.size:
            return nothing_found(*shape)
        found = _unfilled(shape, workers) if queries.groups is None else nothing_found(*shape)
        if request.method != "exact" or not direct.search_if_small(self.points, queries, found):
            index = self._index(request, workers)
            limit = float(self.points.metric.key_limit(request.max_distance))
            step = min(rows_in(1 << 25, queries.values), MOST_QUERIES)
            for start in range(0, shape[0], step):
                part = slice(start, start + step)
                index.search(queries.take(part), limit, found.part(part), workers)

        def finish(part: slice) -> None:
            distances, rows = found.part(part)
            self.points.metric.to_distances(distances)
            if request.max_distance is not None:
                beyond = distances > request.max_distance
                distances[beyond], rows[beyond] = np.inf, -1

        in_pieces(finish, shape[0], rows_in(1 << 17, found.keys), workers)
        return found

    def _index(self, request: Request, workers: int) -> Tree | Scan | BlockJoin | Curves:
        method = self.exact_method(workers) if request.method == "exact" else request.method
        if method == "tree":
            return self.tree(workers)
        if method == "scan":
            return self.scan(workers)
        if method == "bnlj":
            from rowmill.knn.scan import BlockJoin

            return BlockJoin(self.points, int(request.partitions))
        from rowmill.knn.curves import Curves

        copies, overlap = (request.shifts, True) if method == "zknn" else (1, False)
        options = int(copies), int(request.seed), min(int(request.partitions), self.points.size), overlap
        return self._once(options, lambda: Curves.build(self.points, *options, workers))

    def first_k(self, request: Request) -> int:
        """How many places for each query `neighbours` starts with."""
        most = min(self.points.largest_group, int(request.k or self.points.size))
        return min(most, 16) if request.max_distance is not None and request.exact else most

    def neighbours(
        self, queries: Points, request: Request, workers: int, reserve: Callable[[int], None] = lambda pairs: None
    ) -> Neighbours:
        """Like `nearest`, but unpadded and also for `k=None`. `reserve` hears of each size before it is allocated.

        Within a distance, it asks for few neighbours first, and again for more only where all places were taken.
        """
        k, most = self.first_k(request), min(self.points.largest_group, request.k or self.points.size)
        counts, lines = np.zeros(len(queries.values), np.int64), np.arange(len(queries.values))
        rounds: list[tuple[Array, Array, Array]] = []
        while True:
            reserve(sum(len(rows) for _, _, rows in rounds) + len(lines) * k)
            distances, rows = self.nearest(queries, replace(request, k=k), workers)
            if not rounds and k == most and k and rows[:, -1].min(initial=0) >= 0:
                return Neighbours(counts + k, distances.reshape(-1), rows.reshape(-1))
            used = rows >= 0
            again = used[:, -1].copy() if k < most else np.zeros(len(lines), bool)
            used[again] = False
            counts[lines] = used.sum(axis=1)
            rounds.append((np.repeat(lines, counts[lines]), distances[used], rows[used]))
            if not again.any():
                break
            queries, lines, k = queries.take(again), lines[again], min(4 * k, most)
        owners, distances, rows = (np.concatenate(parts) for parts in zip(*rounds, strict=True))
        order = np.argsort(owners, kind="stable") if len(rounds) > 1 else slice(None)
        return Neighbours(counts, distances[order], rows[order])

    def recall(self, queries: Points, request: Request, workers: int) -> float:
        """The share of true neighbours that the method finds for a sample. One as near as the last true one counts."""
        sample = queries.sample(RECALL_SAMPLE)
        found = self.nearest(sample, request, workers).keys
        true = self.nearest(sample, replace(request, method="exact"), workers).keys
        farthest = np.where(true < np.inf, true, -np.inf).max(axis=1, keepdims=True, initial=-np.inf)
        return float((found <= farthest).sum() / wanted) if (wanted := (true < np.inf).sum()) else 1.0


def bytes_per_point(points: Points) -> int:
    """About what a point takes with an exact index, while that is being built."""
    dimensions = int(points.values.shape[1])
    return dimensions * points.values.itemsize + 10 * points.metric.embedded_size(dimensions) + 40


def _unfilled(shape: tuple[int, int], workers: int) -> Found:
    """Searches write all over their result. Touching its pages in order first keeps threads from both faulting one."""
    found = Found(np.empty(shape), np.empty(shape, np.int64))

    def touch(part: slice) -> None:
        for array in found.part(part):
            array.reshape(-1)[::512] = 0

    in_pieces(touch, shape[0], rows_in(1 << 20, found.keys), workers)
    return found


def _cost_against_scan(tree: Tree, k: int) -> float:
    """The tree's time over the scan's, estimated from the leaves that it reads to answer some of its own points."""
    probes, dimensions = tree.points.sample(48), len(tree.nodes.columns)
    leaves = tree.search(probes, math.inf, nothing_found(probes.size, min(k + 1, tree.points.largest_group)), 1)
    scanned = np.diff(tree.points.starts)[probes.groups_of(probes.rows)].mean()
    # Processor cycles, fitted to timings. A large tree waits for memory; the scan reuses each point from the cache.
    per_leaf = (60 + 12 * dimensions) * (1.5 if tree.nodes.columns.nbytes < 4e6 else 3)
    per_point = (dimensions + 5) / 30 if dimensions < 12 else (dimensions + 12) / 66
    return float(leaves / probes.size * per_leaf / (3000 + scanned * per_point))
