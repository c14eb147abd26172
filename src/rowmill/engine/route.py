"""One batch through one operator: its condition, its failures and its counts."""

import copy
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from rowmill.columns import TAKEN, only, set_columns, without
from rowmill.dtypes import cast_columns, concat_losslessly, merge_schemas
from rowmill.engine.batch import CAUSE, Batch, Rejected, Sent, in_order
from rowmill.errors import JobError
from rowmill.protocols import Condition, Kind, Operator, Output, Placed, RowFailure

# A batch that would grow past this many values is split first. Most values take 8 or 16 bytes.
MAX_CELLS = 2_000_000
_MAX_LONG_STRIDE = 256


class _TooLarge(Exception):
    def __init__(self, pieces: int) -> None:
        self.pieces = pieces


@dataclass
class _Outlet:
    batch: Batch
    position: int
    may_split: bool

    def reject(self, rows: pl.DataFrame, cause: str | pl.Series) -> None:
        if rows.height:
            self.batch.rejected.append(Rejected(rows.with_columns(pl.lit(cause).alias(CAUSE)), self.position))
            self.batch.tally(self.position).rejects += rows.height

    def emit(self, output: Output, rows: pl.DataFrame) -> None:
        if rows.height:
            self.batch.sent.append(Sent(rows, self.position, output.target))

    def count(self, name: str, rows: int) -> None:
        self.batch.tally(self.position).counts[name] += rows

    def break_down(self, title: str, counts: Mapping[str, int] | Mapping[float, int]) -> None:
        self.batch.tally(self.position).break_down(title, counts)

    def reserve(self, cells: int) -> None:
        if cells > MAX_CELLS and self.may_split:
            raise _TooLarge(-(-cells // MAX_CELLS))


@dataclass
class Node:
    """The move that applies an operator."""

    operator: Operator
    placed: Placed
    # The hidden columns that give the order of the rows that reach it.
    order: tuple[str, ...]
    # The order column that it adds, if it fans out or reorders.
    numbering: str | None
    # A step's rows are counted into its first operator and out of its last.
    is_first: bool
    is_last: bool
    # Without `rejects=` the first bad row ends the run, so there is no need to find the others.
    finds_all_failures: bool
    # Columns that earlier steps under the same condition added. The other rows have no value there to keep.
    private: frozenset[str] = frozenset()

    def __post_init__(self) -> None:
        self._no_result = pl.DataFrame()
        # A copy of the node may replace `operator` with one that records its results.
        self._original_operator = self.operator
        # No rows, and the columns of the batches that leave it.
        self.empty_result = pl.DataFrame()
        # The columns that it adds or overwrites.
        self.sets: set[str] = set()
        self._stops, self._is_condition = self.placed.step.stops, isinstance(self.placed.step, Condition)

    @property
    def kind(self) -> Kind:
        return self.operator.kind

    def for_workers(self) -> Node:
        """Without its step, which may hold much that the operator has no use for."""
        node = copy.copy(self)
        node.placed = replace(self.placed, step=None)  # type: ignore[arg-type]
        return node

    def check(self, empty: pl.DataFrame) -> tuple[pl.DataFrame, Batch]:
        """Applies the operator to no rows. Returns the rows that go on, and the batch with its counters at zero."""
        batch = Batch(empty)
        self._no_result = self.operator.apply(empty, _Outlet(batch, self.placed.position, may_split=False))
        result = self._no_result
        if self.placed.guarded:
            merge_schemas(without(empty, self.private).schema, result.schema)
            result = self._with_the_rest(empty, empty, result, batch)
        self.empty_result = self.number(result, 0)
        return self.empty_result, batch

    def __call__(self, batch: Batch) -> list[Batch] | None:
        start, rows = time.perf_counter(), batch.rows
        if self.placed.guarded and self._stops:  # No need to gather rows that go nowhere.
            batch.rows = only(rows, ~rows[TAKEN])
            batch.tally(self.placed.position).rows_in += rows.height - batch.rows.height
            return None
        given = self.given(rows)
        try:
            result = self._apply(given, batch) if given.height else self._no_result
        except _TooLarge as large:
            size = -(-rows.height // large.pieces)
            return batch.split(range(size, rows.height, size), self.order)
        tally = batch.tally(self.placed.position)
        tally.rows_in += given.height if self.is_first else 0
        if self.is_last:
            tally.rows_out += int(result[TAKEN].sum()) if self._is_condition else result.height
        if self.placed.guarded:
            result = rows if result is given else self._with_the_rest(rows, given, result, batch)
        batch.rows = self.number(result, 0)
        tally.seconds += time.perf_counter() - start
        return None

    def _with_the_rest(
        self, rows: pl.DataFrame, given: pl.DataFrame, result: pl.DataFrame, batch: Batch
    ) -> pl.DataFrame:
        taken = rows[TAKEN]
        rest = only(rows, ~taken)
        if retyped := [name for name in self.private if name in result.columns]:
            rest = rest.with_columns(result[name].clear(rest.height) for name in retyped)
        result_types = dict(zip(result.columns, result.dtypes, strict=True))
        rest_types = zip(rest.columns, rest.dtypes, strict=True)
        if conflicting := {name: dtype for name, dtype in rest_types if result_types.get(name, dtype) != dtype}:
            schema = merge_schemas(conflicting, {name: result_types[name] for name in conflicting})
            rest = self._promote(rest, schema, batch)
            result = self._promote(result, schema, batch)
        has_all_rows = result.height == given.height and rest.height + given.height == rows.height
        if not has_all_rows or self.operator.fans_out or not given.height or not rest.height:
            return in_order([rest, result], self.order)
        # Each row has one result, so its place is known without sorting.
        places = (taken.cum_sum() + rest.height).zip_with(taken, (~taken).cum_sum()) - 1
        return pl.concat([rest, result], how="diagonal")[places]

    def _promote(self, rows: pl.DataFrame, schema: pl.Schema, batch: Batch) -> pl.DataFrame:
        """Cast the columns in `schema`, and reject the rows in which that loses a value."""
        promoted, causes = cast_columns(rows, schema)
        if causes is None:
            return promoted
        outlet = _Outlet(batch, self.placed.position, may_split=False)
        outlet.reject(rows.filter(causes.is_not_null()), causes.drop_nulls())
        return promoted.filter(causes.is_null())

    def given(self, rows: pl.DataFrame) -> pl.DataFrame:
        """The rows that the operator is to see."""
        return only(rows, rows[TAKEN]) if self.placed.guarded else rows

    def number(self, rows: pl.DataFrame, start: int) -> pl.DataFrame:
        if self.numbering is None:
            return rows
        return set_columns(rows, [pl.Series(self.numbering, np.arange(start, start + rows.height))])

    def _apply(self, rows: pl.DataFrame, batch: Batch) -> pl.DataFrame:
        outlet = _Outlet(batch, self.placed.position, may_split=rows.height > 1)
        try:
            return self.operator.apply(rows, outlet)
        except RowFailure as failure:
            cause = str(failure)
        outlet.may_split = False
        results, failures = self._search(rows, outlet) if rows.height > 1 else ([], [(0, cause)])
        places, causes = zip(*failures, strict=True) if failures else ((), ())
        outlet.reject(rows[list(places)], pl.Series(causes, dtype=pl.String))
        results = [result for result in results if result.height] or [self._no_result]
        return concat_losslessly(results).rechunk()

    def _search(self, rows: pl.DataFrame, outlet: _Outlet) -> tuple[list[pl.DataFrame], list[tuple[int, str]]]:
        """The results and the bad rows of some that failed together.

        It halves its way to the first bad row, then goes on in strides of about the distance between those so far.
        """
        results: list[pl.DataFrame] = []
        failures: list[tuple[int, str]] = []
        # A bad row lies among so many from `start`. 0 if none is known.
        start, suspects, since_failure = 0, rows.height, 0
        # A row that has passed in a part of several rows.
        valid_row = None
        next_long_stride = 4
        while start < rows.height and (self.finds_all_failures or not failures):
            stride = max(2 * start // (3 * len(failures) + 1), since_failure // 2, 1)
            if self._original_operator.passes_batches and not results and len(failures) >= next_long_stride:
                # No part has passed yet, which single rows never would if the function needs several.
                stride = min(next_long_stride, _MAX_LONG_STRIDE)
                next_long_stride *= 2
            part = rows.slice(start, (suspects + 1) // 2 or stride)
            try:
                results.append(self.operator.apply(part, outlet))
                suspects, since_failure = max(suspects - part.height, 0), since_failure + part.height
                valid_row = part.head(1) if part.height > 1 else valid_row
            except RowFailure as failure:
                if part.height > 1:
                    suspects = part.height
                    continue
                failures.append((start, str(failure)))
                suspects = since_failure = 0
            start += part.height
        if failures and valid_row is not None and self._original_operator.passes_batches:
            self._require_valid_alone(valid_row)
        return results, failures

    def _require_valid_alone(self, valid_row: pl.DataFrame) -> None:
        """The search blames a row that fails alone, which is sound only if valid rows pass alone."""
        try:
            self._original_operator.apply(valid_row, _Outlet(Batch(valid_row), self.placed.position, may_split=False))
        except RowFailure as failure:
            raise JobError(
                f"In {self.placed}: the function fails on a row alone that it accepts among other rows, so the bad "
                f"rows of a failed batch cannot be identified. Make it work on any number of rows. The error was: "
                f"{str(failure).rstrip('.')}."
            ) from None


def next_order(node: Node) -> tuple[str, ...]:
    """The order columns after a node. Rows keep ROW even when it no longer leads, since it says where they are from."""
    if node.numbering is None:
        return node.order
    return (node.numbering, *node.order) if node.operator.reorders else (*node.order, node.numbering)
