"""The running parts of the `nearest` step."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from rowmill.columns import HIDDEN, ROW
from rowmill.engine.report import bins
from rowmill.errors import InputError
from rowmill.knn.coordinates import Coordinates
from rowmill.knn.lane_kernels import Array
from rowmill.knn.lookup import Lookup
from rowmill.knn.metrics import Metric
from rowmill.knn.points import Points
from rowmill.knn.reference import Reference
from rowmill.knn.search import RECALL_SAMPLE, Neighbours, Request, Searcher
from rowmill.protocols import Kind, Needs, Operator, Outlet, Resident, Run
from rowmill.storage.keyed import take

# The row's place in the whole push, from 0, or -1 if a step added it.
_PLACE = HIDDEN + "knn_place"
_OWNER = HIDDEN + "knn_owner"


@dataclass(frozen=True)
class Queries:
    """How rows become queries, and what they search."""

    coordinates: Coordinates
    reference: Reference
    groups: Lookup | None
    # Takes the place of the reference's own, if that is too large for one worker of a cluster.
    split: Searcher | None = None

    @property
    def searcher(self) -> Searcher:
        searcher, groups = self.reference.searcher, self.groups
        if self.split or groups is None:
            return self.split or searcher
        return searcher.within((groups.schema, groups.untyped), groups.reference_numbers, groups.keys.count)

    def read(self, rows: pl.DataFrame) -> tuple[Points, pl.Series | None, int]:
        """The points, the causes of bad rows if any, and the number of rows that are bad or have no point."""
        points, causes = self.coordinates.read(rows, self.searcher.points.metric)
        unusable = rows.height - points.size
        if self.groups:
            points = points.within(self.groups.numbers(rows), self.groups.keys.count)
        return points, causes, unusable


class Join(Operator, Resident):
    def __init__(
        self,
        queries: Queries,
        request: Request,
        added: Sequence[str],
        nest: bool,
        workers: int,
        excludes_self: bool,
    ) -> None:
        self._queries, self._request, self._nest, self._workers = queries, request, nest, workers
        self._names, self._excludes_self = added, excludes_self
        self.fans_out, self.travels = not nest, queries.split is None
        # Tells which reference row a query is. Without it, the query's place in the push does.
        self.identities: Lookup | None = None
        self.dropped: tuple[str, ...] = ()

    @property
    def _added(self) -> pl.DataFrame:
        return pl.DataFrame([self._queries.reference.frame[name].alias(f"ref_{name}") for name in self._names])

    def apply(self, rows: pl.DataFrame, outlet: Outlet) -> pl.DataFrame:
        searcher, request = self._queries.searcher, self._request
        if self._excludes_self and request.k:
            request = replace(request, k=request.k + 1)
        cells = 3 + len(self._names) + (0 if self._nest else _cells_in_row(rows.drop(self.dropped)))
        outlet.reserve(rows.height * searcher.first_k(request) * cells)
        points, causes, unusable = self._queries.read(rows)
        found = searcher.neighbours(points, request, self._workers, lambda pairs: outlet.reserve(pairs * cells))
        if self._excludes_self:
            own = self.identities.numbers(rows) if self.identities else self._places(rows, points)
            found = _without(found, own, self._request.k)
        if causes is not None:
            is_good = causes.is_null()
            outlet.reject(rows.filter(~is_good), causes.drop_nulls())
            rows, found = rows.filter(is_good), found._replace(counts=found.counts[is_good.to_numpy()])
            unusable -= causes.count()
        if rows.height:
            method = searcher.exact_method(self._workers) if request.method == "exact" else request.method
            outlet.count(f"searched by {method}", rows.height - unusable)
        unit = " in metres" if searcher.points.metric is Metric.haversine else ""
        outlet.break_down(f"Neighbours by distance{unit}", bins(found.distances))
        if unusable:
            outlet.count("without coordinates", unusable)
        if alone := int((found.counts == 0).sum()):
            outlet.count("without neighbours", alone)
        rows = rows.drop(*self.dropped, _PLACE, strict=False)
        return self._nested(rows, found) if self._nest else self._flat(rows, found)

    def _places(self, rows: pl.DataFrame, points: Points) -> Array:
        """The reference row of each query in a self-join, after checking that it is one."""
        places, values = rows[_PLACE].to_numpy(), self._queries.searcher.points.values
        checked = points.rows[places[points.rows] >= 0]
        known = places[checked]
        differs = known >= len(values)
        if not differs.any():
            differs = (points.values[checked].astype(values.dtype) != values[known]).any(axis=1)
        if differs.any():
            raise InputError(
                "exclude_self needs the input to be the reference, and they differ at record "
                f"{known[differs].min() + 1}. Name a column that identifies a row in both instead: "
                "exclude_self='id' (--exclude-self-by id)."
            )
        return places

    def _columns(self, found: Neighbours) -> pl.DataFrame:
        own = pl.DataFrame({"knn_rank": _ranks(found.counts), "knn_distance": found.distances, "knn_index": found.rows})
        return own.hstack(take(self._added, found.rows)) if self._names else own

    def _flat(self, rows: pl.DataFrame, found: Neighbours) -> pl.DataFrame:
        columns, repeats = self._columns(found), np.maximum(found.counts, 1)
        if not found.counts.all():
            columns = _spread(columns, np.repeat(found.counts > 0, repeats))
        owners = np.repeat(np.arange(rows.height), repeats)
        return (rows if len(owners) == rows.height else take(rows, owners)).hstack(columns)

    def _nested(self, rows: pl.DataFrame, found: Neighbours) -> pl.DataFrame:
        owners = pl.Series(_OWNER, np.repeat(np.arange(rows.height, dtype=np.uint32), found.counts)).set_sorted()
        lists = self._columns(found).hstack([owners]).group_by(_OWNER, maintain_order=True).agg(pl.all()).drop(_OWNER)
        return rows.hstack(lists if lists.height == rows.height else _spread(lists, found.counts > 0))


def _spread(rows: pl.DataFrame, is_filled: Array) -> pl.DataFrame:
    """The rows at the places that are filled, and nulls between them."""
    return take(rows, np.where(is_filled, np.cumsum(is_filled) - 1, -1))


def _cells_in_row(rows: pl.DataFrame) -> int:
    """A list counts by its size, since each neighbour's row gets a copy."""
    nested = sum(column.estimated_size() for column in rows.get_columns() if column.dtype.is_nested())
    return rows.width + int(nested) // (8 * max(rows.height, 1))


def _ranks(counts: Array) -> Array:
    if len(counts) and counts.min() == counts.max():
        return np.tile(np.arange(1, counts[0] + 1), len(counts))
    return np.asarray(np.arange(1, counts.sum() + 1) - np.repeat(np.cumsum(counts) - counts, counts))


def _without(found: Neighbours, own: Array, k: int | None) -> Neighbours:
    """Drops each query's own row or, where that was not among the k + 1 found, the last."""
    owners = np.repeat(np.arange(len(own)), found.counts)
    kept = found.rows != own[owners]
    counts = found.counts - np.bincount(owners[~kept], minlength=len(own))
    if k is not None:
        kept[np.cumsum(found.counts)[counts > k] - 1] = False
        counts = np.minimum(counts, k)
    return Neighbours(counts, found.distances[kept], found.rows[kept])


class NumberRows(Operator):
    """Adds each row's place in the push, which only the driver knows."""

    kind = Kind.ORDERED
    needs = Needs()

    def __init__(self, run: Run) -> None:
        self._run = run

    def apply(self, rows: pl.DataFrame, outlet: Outlet) -> pl.DataFrame:
        return rows.hstack([self._run.input_places(rows[ROW]).fill_null(-1).alias(_PLACE)])


class MeasureRecall(Operator):
    """Keeps every n-th row, doubling n as they come, and compares the method with exact search on those at the end."""

    kind = Kind.ORDERED

    def __init__(self, queries: Queries, request: Request, run: Run) -> None:
        self._queries, self._request, self._run = queries, request, run
        self._names = list(
            dict.fromkeys(queries.coordinates.names + (queries.groups.query_names if queries.groups else ()))
        )
        self._kept, self.needs = pl.DataFrame(), Needs(self._names)
        self._seen, self._stride = 0, 1

    def apply(self, rows: pl.DataFrame, outlet: Outlet) -> pl.DataFrame:
        taken = rows[self._names].gather_every(self._stride, offset=-self._seen % self._stride)
        self._kept = pl.concat([self._kept, taken]) if self._seen else taken
        self._seen += rows.height
        while self._kept.height > 2 * RECALL_SAMPLE:
            self._kept, self._stride = self._kept.gather_every(2), 2 * self._stride
        return rows

    def finish(self) -> None:
        points = self._queries.read(self._kept)[0].sample(RECALL_SAMPLE)
        if points.size:
            recall = self._queries.searcher.recall(points, self._request, self._run.workers)
            measured = f"measured against exact search on {points.size:,} rows"
            self._run.notice(f"{self._request.method} has recall {recall:.3f}, {measured}.")
