"""How `aggregate` makes groups of rows, in one go or from partial results."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import polars as pl

from rowmill.columns import HIDDEN, visible

# Each row's place among those that reached the step, which puts the groups in the order of their first rows.
PLACE = HIDDEN + "place"
# The aggregation of partial results that gives the same as each of these does on all rows.
_COMBINED_BY = {"sum": "sum", "min": "min", "max": "max", "first": "first", "last": "last", "count": "sum"}


@dataclass(frozen=True)
class Grouper:
    by: Sequence[str]
    expressions: Sequence[pl.Expr]
    # The columns that it reads, and those of them that are made 64 bits wide first.
    needed: Sequence[str]
    widened: Collection[str] = ()
    # Makes the rows to write from finished groups.
    for_output: Callable[[pl.DataFrame], pl.DataFrame] = visible

    def reduced(self, rows: pl.DataFrame, first_place: int) -> pl.DataFrame:
        places = pl.int_range(first_place, first_place + rows.height, eager=True).alias(PLACE)
        columns = [rows[name].cast(pl.Int64) if name in self.widened else rows[name] for name in self.needed]
        return pl.DataFrame([*columns, places])

    def groups(self, reduced: pl.LazyFrame) -> pl.LazyFrame:
        if not self.by:
            return reduced.select(self.expressions)
        return reduced.group_by(pl.selectors.by_name(self.by)).agg(*self.expressions, pl.col(PLACE).min())

    def in_two(self, empty: pl.DataFrame) -> tuple[Grouper, Grouper] | None:
        """One for any share of the rows and one for the results of that, if every expression can be taken apart."""
        firsts: list[pl.Expr] = []
        seconds: list[pl.Expr] = []
        types = self.groups(empty.lazy()).collect().schema

        def partial(expression: pl.Expr) -> pl.Expr:
            firsts.append(expression.alias(name := f"{HIDDEN}part{len(firsts)}"))
            return pl.col(name)

        for named in self.expressions:
            whole = named.meta.undo_aliases()
            inner, *others = whole.meta.pop(schema=empty.schema) or [whole, whole]
            if whole.meta.eq(pl.len()):
                combined = partial(whole).sum()
            elif others or not _is_row_by_row(inner, empty.schema):
                return None
            elif how := next((how for how in _COMBINED_BY if whole.meta.eq(getattr(inner, how)())), None):
                combined = getattr(partial(whole), _COMBINED_BY[how])()
            elif whole.meta.eq(inner.mean()) and _is_plain_number(empty.select(inner).dtypes[0]):
                total, count = partial(inner.cast(pl.Float64).sum()).sum(), partial(inner.count()).cast(pl.Int64).sum()
                combined = pl.when(count > 0).then(total / count)
            else:
                return None
            name = named.meta.output_name()
            seconds.append(combined.cast(types[name]).alias(name))
        parts = [first.meta.output_name() for first in firsts]
        second = Grouper(self.by, seconds, [*self.by, *parts], for_output=self.for_output)
        return Grouper(self.by, firsts, self.needed, self.widened), second


def _is_row_by_row(expression: pl.Expr, schema: pl.Schema) -> bool:
    meta = expression.meta
    return bool(meta.root_names()) and meta.is_row_separable(schema=schema) and meta.is_length_preserving(schema=schema)


def _is_plain_number(dtype: pl.DataType) -> bool:
    return dtype.is_integer() or dtype.is_float() or dtype == pl.Boolean
