"""The `nearest` step: its options, and their checks against the columns that reach it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from rowmill.columns import Columns, Names, as_names
from rowmill.errors import JobError
from rowmill.knn.coordinates import Coordinates
from rowmill.knn.lookup import Lookup, find_in_reference
from rowmill.knn.metrics import Metric
from rowmill.knn.operators import Join, MeasureRecall, NumberRows, Queries
from rowmill.knn.reference import Reference
from rowmill.knn.search import DEFAULT_K, DEFAULT_PARTITIONS, DEFAULT_SHIFTS, Request, bytes_per_point, resolve_k
from rowmill.protocols import Cluster, Operator, Run, Step
from rowmill.storage.frames import size_of


def nearest(
    reference: Reference,
    on: Names | None = None,
    latlon: Names | bool | None = None,
    k: int | None = DEFAULT_K,
    method: str = "exact",
    partitions: int = DEFAULT_PARTITIONS,
    by: Names | Mapping[str, str] | None = None,
    max_distance: float | None = None,
    exclude_self: bool | str = False,
    columns: Names | None = None,
    nest: bool = False,
    *,
    drop_on: bool = False,
    shifts: int = DEFAULT_SHIFTS,
    seed: int = 0,
) -> Step:
    """A step that joins each row to its nearest neighbours in the reference.

    A row becomes one for each neighbour, with `knn_rank` (from 1), `knn_distance`, `knn_index` (the reference row, from
    0) and the reference's columns as `ref_<name>`. A row with no neighbour is kept, with nulls in these columns.

    Args:
        reference: What `Reference.build` or `Reference.open` returned.
        on: The columns of coordinates, or one column of lists. By default, those of the reference's names.
        latlon: The columns of latitude and longitude. Distances are then in metres.
        k: How many neighbours. With `max_distance` and an exact method, the default is None: all within it.
        method: exact (which picks tree or scan), tree, scan or bnlj; or the approximate zknn or quick-zknn.
        partitions: How many parts bnlj and quick-zknn cut the reference into.
        by: Columns in which a neighbour must equal the row. A dict maps them to other names in the reference.
        max_distance: The farthest that a neighbour may be, inclusive.
        exclude_self: True if the input is the reference itself, record for record: a row then does not find itself.
            Or the name of a column that identifies a row in both.
        columns: The reference's columns to add. By default all but a column of vectors.
        nest: Keep one row for each query, with a list in each new column.
        drop_on: Leave the row's own coordinates out of the result, which saves copying a long vector k times.
        shifts: How many copies of the z-order curve zknn searches.
        seed: Chooses how those copies are shifted.
    """
    if not isinstance(reference, Reference):
        raise JobError(f"nearest needs Reference.build(...) or Reference.open(...), not {type(reference).__name__}.")
    metric = reference.searcher.points.metric
    request = Request(resolve_k(k, method, max_distance), method, max_distance, partitions, shifts, seed)
    request.check(metric)
    if on is not None and latlon:
        raise JobError("Give on= (--on) or latlon= (--latlon), not both.")
    if latlon and metric is not Metric.haversine:
        raise JobError(f"The reference's metric is {metric.name}. Give latlon= (--latlon) for both or for neither.")
    return Nearest(
        reference,
        as_names(on if isinstance(latlon, bool | None) else latlon) or reference.coordinates.names,
        request,
        dict(by) if isinstance(by, Mapping) else {name: name for name in as_names(by)},
        exclude_self,
        None if columns is None else as_names(columns),
        nest,
        drop_on,
    )


@dataclass(frozen=True)
class Nearest(Step):
    reference: Reference
    on: tuple[str, ...]
    request: Request
    by: Mapping[str, str]
    exclude_self: bool | str
    columns: tuple[str, ...] | None
    nest: bool
    drop_on: bool

    def __str__(self) -> str:
        request = self.request
        options = [f"k={request.k}"] if request.k else []
        options += [] if request.max_distance is None else [f"max_distance={request.max_distance}"]
        options += [] if request.method == "exact" else [request.method]
        return f"nearest({', '.join(options)})"

    def open(self, columns: Columns, run: Run) -> Sequence[Operator]:
        reference, theirs = self.reference, Columns(self.reference.frame.schema, self.reference.untyped)
        names = list(theirs.schema) if self.columns is None else find_in_reference(list(self.columns), theirs)
        columns.require_free(["knn_rank", "knn_distance", "knn_index", *(f"ref_{name}" for name in names)])
        groups = Lookup.build(self.by, columns, reference.frame, theirs) if self.by else None
        queries = _split_if_large(Queries(self._coordinates(columns), reference, groups), run.cluster)
        if reference.left_out:
            run.notice(f"Left out of the reference for an empty coordinate or a zero vector: {reference.left_out:,}.")
            run.count(run.position, "left out of the reference", reference.left_out)
        # A cluster's worker has a thread for each core that it may use.
        join = Join(queries, self.request, names, self.nest, 1 if run.cluster else run.workers, bool(self.exclude_self))
        join.untyped = [f"ref_{name}" for name in names if name in theirs.untyped]
        join.dropped = queries.coordinates.names if self.drop_on else ()
        operators: list[Operator] = [] if self.request.exact else [MeasureRecall(queries, self.request, run)]
        if isinstance(self.exclude_self, str):
            join.identities = self._identities(self.exclude_self, columns, theirs)
        elif self.exclude_self:
            operators.append(NumberRows(run))
        return [*operators, join]

    def _coordinates(self, columns: Columns) -> Coordinates:
        reference = self.reference
        is_empty = reference.left_out == len(reference) and reference.metric != Metric.haversine.name
        return reference.coordinates.for_queries(self.on, columns, any_size=is_empty)

    def _identities(self, name: str, columns: Columns, theirs: Columns) -> Lookup:
        lookup = Lookup.build({name: name}, columns, self.reference.frame, theirs)
        if not np.array_equal(lookup.reference_numbers, np.arange(len(self.reference))):
            raise JobError(f"exclude_self needs a different value of {name!r} in every row of the reference.")
        return lookup


def _split_if_large(queries: Queries, cluster: Cluster | None) -> Queries:
    """A worker holds the whole reference if that takes less than half of its memory."""
    if cluster is None or (memory := cluster.memory) is None:
        return queries
    points = queries.searcher.points
    # The table is there twice while it is being received.
    if len(points.values) * bytes_per_point(points) + 2 * size_of(queries.reference.frame) < memory // 2:
        return queries
    from rowmill.knn.split import SplitSearcher

    return replace(queries, split=SplitSearcher(points, cluster, memory))
