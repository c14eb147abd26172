"""Sorting, beyond memory if need be."""

import itertools
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import polars as pl

from rowmill.columns import HIDDEN, Columns
from rowmill.engine.expression_checks import TYPES_ADVICE
from rowmill.errors import JobError
from rowmill.protocols import Kind, Operator, Outlet, Run, Step
from rowmill.storage.frames import fit_to_hold, size_of
from rowmill.storage.streaming import FedQuery

_PLACE = HIDDEN + "sort_place"
_BATCH_BYTES = 16 << 20


@dataclass(frozen=True)
class Sort(Step):
    by: tuple[str, ...]
    descending: tuple[bool, ...]
    nulls_last: bool

    def __str__(self) -> str:
        return f"sort({', '.join(self.by)})"

    @property
    def needs_end(self) -> bool:
        return True

    def open(self, columns: Columns, run: Run) -> Sequence[Operator]:
        return [_Sort(self, columns, run)]


class _Sort(Operator):
    kind = Kind.BLOCKING
    reorders = True

    def __init__(self, step: Sort, columns: Columns, run: Run) -> None:
        self._step, self._by, self._run = step, columns.find_all(step.by), run
        # Sorting in memory needs some room besides the rows.
        self._room, self._held = run.limit_memory() * 3 // 4, deque[pl.DataFrame]()
        self._size = 0
        self._query: FedQuery[Iterator[pl.DataFrame]] | None = None
        # Untyped columns in which no value has yet shown that they are text.
        self._numbers = [name for name in self._by if name in columns.untyped]
        self._widths: dict[str, set[int]] = {name: set() for name in self._numbers}
        self._sorted(columns.schema.to_frame().lazy()).collect()

    def apply(self, rows: pl.DataFrame, outlet: Outlet) -> pl.DataFrame:
        if rows.height:
            self._held.append(fit_to_hold(rows, len(self._held)))
            self._size += size_of(rows)
            while self._held and self._size > self._room:
                self._query = self._query or self._run.enter(FedQuery(rows.schema, self._start, self._size))
                self._query.put(self._held.popleft())
            self._numbers = [name for name in self._numbers if self._holds_only_numbers(rows[name])]
        return rows.clear()

    def replay(self) -> Iterator[pl.DataFrame]:
        if mistaken := [name for name in self._numbers if len(self._widths[name]) > 1 or 0 in self._widths[name]]:
            raise JobError(
                f"In {self._step}: column {mistaken[0]!r} holds numbers but is text, as it was read, so '9' would come "
                f"after '10'. {TYPES_ADVICE} If text is what you mean, cast it to pl.String."
            )
        return self._query.result() if self._query else self._from_memory()

    def _from_memory(self) -> Iterator[pl.DataFrame]:
        if not self._held:
            return
        columns = pl.concat(self._held, rechunk=False).get_columns()
        self._held.clear()
        for place in range(len(columns)):  # One at a time, so that its pieces are let go before the next is copied.
            columns[place] = columns[place].rechunk()
        rows = pl.DataFrame(columns)
        order = self._sorted(rows[:, self._by].lazy().with_row_index(_PLACE)).select(_PLACE).collect()
        for places in order.iter_slices(max(_BATCH_BYTES * rows.height // self._size, 1)):
            yield rows[places.to_series()]

    def _holds_only_numbers(self, text: pl.Series) -> bool:
        """Also notes the widths of their whole parts, 0 for a sign: numbers of one width do sort alike as text."""
        text = text.drop_nulls().str.strip_chars()
        text = text.filter(text != "")
        if text.cast(pl.Float64, strict=False).has_nulls():
            return False
        if len(self._widths[text.name]) < 2:
            self._widths[text.name].update(text.str.extract(r"^(\d*)").str.len_bytes().unique())
        return True

    def _sorted(self, rows: pl.LazyFrame) -> pl.LazyFrame:
        by = [pl.selectors.by_name(name).as_expr() for name in self._by]
        return rows.sort(by, descending=self._step.descending, nulls_last=self._step.nulls_last, maintain_order=True)

    def _start(self, rows: pl.LazyFrame) -> Iterator[pl.DataFrame]:
        batches = iter(self._sorted(rows).collect_batches())
        return itertools.chain([next(batches)], batches)


def sort(*by: str, descending: bool | Sequence[bool] = False, nulls_last: bool = True) -> Step:
    """Later steps get the rows in the order of these columns. Equal rows keep their order."""
    if not by or not all(isinstance(name, str) for name in by):
        raise JobError("sort takes column names. To sort by an expression, set a column to it first.")
    directions = tuple(map(bool, descending)) if isinstance(descending, Sequence) else (bool(descending),) * len(by)
    if len(directions) != len(by):
        raise JobError(f"descending has {len(directions)} entries for {len(by)} columns.")
    return Sort(by, directions, nulls_last)
