"""Joins on equal keys, beyond memory if need be. Rows keep their order, and a row's matches keep theirs."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import polars as pl

from rowmill.columns import HIDDEN, Columns, Names, as_names, without
from rowmill.connectors.api import as_source
from rowmill.dtypes import cast_columns_or_raise, cast_losslessly, find_conflicts, is_text, promote_types
from rowmill.engine.load import load_into
from rowmill.errors import JobError, MissingColumnError, one_of
from rowmill.protocols import Kind, Operator, Outlet, Run, Source, Step
from rowmill.steps.join_lookup import LookUpJoin
from rowmill.storage.spool import Spool
from rowmill.storage.streaming import FedQuery

_LEFT, _RIGHT = HIDDEN + "left", HIDDEN + "right"
_AFTER_ALL = (1 << 63) - 1


@dataclass(frozen=True)
class Join(Step):
    other: Source | None
    on: tuple[str, ...]
    right_on: tuple[str, ...]
    how: Any
    suffix: str

    def __str__(self) -> str:
        return f"join({self.how}, on {', '.join(self.on)})"

    @property
    def sources(self) -> Sequence[Source]:
        return (self.other,) if self.other is not None else ()

    @property
    def needs_end(self) -> bool:
        return True

    def open(self, columns: Columns, run: Run) -> Sequence[Operator]:
        join = _Join(self, columns, run)
        sides = run.steps[: run.position], run.steps[run.position :]
        before, after = ({placed.step.shared_table for placed in side} - {None} for side in sides)
        # What a key map holds at a later step, whether a condition is refused, and which stages a checkpoint saves
        # must not depend on a size or on the budget.
        must_wait = before & after or run.steps[run.position].guarded or run.has_checkpoint
        return [join.in_memory(columns) if join.fits and not must_wait else join]


class _Join(Operator):
    kind = Kind.BLOCKING
    fans_out = True

    def __init__(self, step: Join, columns: Columns, run: Run) -> None:
        self._step, self._run = step, run
        self.sets = self._on = columns.find_all(step.on)
        self._share = share = run.limit_memory() // 4
        self._other, self._results = Spool(run.scratch(), share), Spool(run.scratch(), share)
        other = columns if step.other is None else load_into(self._other.add, step.other, run.workers)
        try:
            self._other_schema, self._right_on = other.schema, other.find_all(step.right_on)
        except MissingColumnError as error:
            advice = "Name its keys with right_on=."
            raise MissingColumnError(f"In the other input: {error} {advice}", error.column) from None
        self._key_types: dict[tuple[str, str], pl.DataType] = {}
        for left, right in zip(self._on, self._right_on, strict=True):
            mine, theirs = columns.schema[left], other.schema[right]
            if find_conflicts(mine, theirs):
                raise JobError(
                    f"{left!r} is {mine} but the other side's {right!r} is {theirs}. Match them with types=."
                )
            if mine != theirs:
                self._key_types[left, right] = _choose_key_type(mine, theirs, step.how)
        self.untyped = [name + step.suffix * (name in columns.schema) for name in other.untyped]
        self.untyped += [name for name in self._on if name in columns.untyped]
        self._query: FedQuery[Iterator[pl.DataFrame]] | None = None
        self._schema = pl.Schema()
        self._is_fed = False

    @property
    def fits(self) -> bool:
        return self._step.other is not None and self._step.how != "full" and self._other.size < self._share

    def in_memory(self, columns: Columns) -> LookUpJoin:
        other = pl.concat([self._other_schema.to_frame(), *self._other.drain()], rechunk=True)
        joined = self._joined(columns.schema.to_frame().lazy(), other.clear().lazy()).collect().schema
        keys = [
            cast_losslessly(other[theirs], self._key_types.get((mine, theirs), other[theirs].dtype)).values.alias(mine)
            for mine, theirs in zip(self._on, self._right_on, strict=True)
        ]
        names = joined.names()[len(columns.schema) :]
        added = [column.alias(name) for column, name in zip(without(other, self._right_on), names, strict=False)]
        on = {name: joined[name] for name in self._on}
        return LookUpJoin(self._step.how, on, pl.DataFrame(keys), pl.DataFrame(added), self.untyped)

    def apply(self, rows: pl.DataFrame, outlet: Outlet) -> pl.DataFrame:
        if not self._schema:
            self._schema = rows.schema
            return self._joined(rows.lazy(), self._other_schema.to_frame().lazy()).collect()
        if self._step.other is None:
            self._other.add(rows)
        else:
            self._started().put(rows)
        return rows.clear()

    def replay(self) -> Iterator[pl.DataFrame]:
        if self._step.other is None:
            rows = self._other.scan(self._schema)
            return iter(self._joined(rows, rows.drop(pl.selectors.starts_with(HIDDEN))).collect_batches())
        query, self._is_fed = self._started(), True
        rest = query.result()
        return itertools.chain(self._results.drain(), rest)

    def _started(self) -> FedQuery[Iterator[pl.DataFrame]]:
        self._query = self._query or self._run.enter(FedQuery(self._schema, self._park_early_results))
        return self._query

    def _park_early_results(self, rows: pl.LazyFrame) -> Iterator[pl.DataFrame]:
        batches = iter(self._joined(rows, self._other.scan(self._other_schema)).collect_batches())
        for batch in batches:
            self._results.add(batch)
            if self._is_fed:
                break
        return batches

    def _joined(self, left: pl.LazyFrame, right: pl.LazyFrame) -> pl.LazyFrame:
        step = self._step
        for (mine, theirs), dtype in self._key_types.items():
            left = _cast_key(left, mine, dtype, may_drop=False)
            right = _cast_key(right, theirs, dtype, may_drop=step.how != "full")
        options: dict[str, Any] = {
            "left_on": self._on,
            "right_on": self._right_on,
            "suffix": step.suffix,
            "coalesce": True,
        }
        adds_columns = step.how not in ("semi", "anti")
        # Polars can keep the order only while the other side fits in memory.
        if self._other.size < self._share and step.how != "full":
            return left.join(right, how=step.how, maintain_order="left_right" if adds_columns else "left", **options)
        order = [_LEFT, _RIGHT] if adds_columns else [_LEFT]
        joined = left.with_row_index(_LEFT).join(right.with_row_index(_RIGHT), how=step.how, **options)
        # Rows that only the other side has come last, and are from no record of the input.
        numbers = pl.selectors.starts_with(HIDDEN) & pl.selectors.by_dtype(pl.Int64)
        return joined.sort(order, nulls_last=True).drop(order).with_columns(numbers.fill_null(_AFTER_ALL))


def _choose_key_type(left_type: pl.DataType, right_type: pl.DataType, how: str) -> pl.DataType:
    """Return the promoted type if it holds every key or if the result has keys of both sides, else `left_type`."""
    promoted = promote_types(left_type, right_type)
    holds_every_key = left_type == pl.Null or is_text(promoted) or (promoted.is_integer() and left_type != pl.UInt128)
    return promoted if holds_every_key or how == "full" else left_type


def _cast_key(rows: pl.LazyFrame, name: str, dtype: pl.DataType, *, may_drop: bool) -> pl.LazyFrame:
    """A key that `dtype` cannot hold becomes null, which matches nothing, if `may_drop`. Otherwise it is an error."""

    def cast_batch(keys: pl.Series) -> pl.Series:
        if may_drop:
            return cast_losslessly(keys, dtype).values
        return cast_columns_or_raise(keys.to_frame(name), {name: dtype}).to_series()

    if rows.collect_schema()[name] == dtype:
        return rows
    return rows.with_columns(pl.col(name).map_batches(cast_batch, dtype, is_elementwise=True))


def join(
    other: Any = None,
    on: Names | None = None,
    how: str = "inner",
    *,
    right_on: Names | None = None,
    suffix: str = "_right",
) -> Step:
    """Joins each row to the rows of another input with an equal key. Neither has to be sorted. Null matches nothing.

    Args:
        other: Any input, or None to join the rows that reach this step to themselves.
        on: The key columns.
        how: "inner", "left", "full", "semi" (keep rows with a match) or "anti" (keep rows without one).
        right_on: The other side's key columns, if they have other names.
        suffix: Added to the other side's column names that the rows already have.
    """
    one_of("how", how, ["inner", "left", "full", "semi", "anti"])
    left, right = as_names(on), as_names(right_on or on)
    if not left or len(left) != len(right):
        raise JobError("join needs the key columns as on=, and as many in right_on= if that is given.")
    return Join(None if other is None else as_source(other), left, right, how, suffix)
