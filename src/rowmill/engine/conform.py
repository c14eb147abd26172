"""Holds a function's results to one schema, and finds the schema that holds some results.

A result may give one column as several variants, one for each type among its values, of which a row fills at most one.
Each value then goes straight from its own type to the column's, and its fate never depends on the rows beside it.
"""

from collections.abc import Container, Mapping
from dataclasses import dataclass

import polars as pl

from rowmill.columns import HIDDEN, DataType, hidden, visible
from rowmill.dtypes import cast_losslessly, format_for_message, iterate_leaf_types, make_nulls, promote_types
from rowmill.protocols import Operator, Outlet

# What a plain `list` declares. The first results give the type of its items.
ANY_LIST = pl.List(pl.Null)
_VARIANT = "\x1f" + HIDDEN


def variant(name: str, values: pl.Series) -> pl.Series:
    """The values, named so that frames with other types in this column can be stacked with them."""
    return values.alias(f"{name}{_VARIANT}{values.dtype}")


def as_variants(rows: pl.DataFrame) -> pl.DataFrame:
    return pl.DataFrame([column if HIDDEN in column.name else variant(column.name, column) for column in rows])


def _column_of(values: pl.Series) -> str:
    return values.name.partition(_VARIANT)[0]


class TypesSeen:
    """The columns of some results, in the order in which they came up."""

    def __init__(self) -> None:
        self._of_values: dict[str, DataType] = {}
        # The type of a column of nulls counts only if no value ever comes.
        self._of_nulls: dict[str, DataType] = {}

    def add(self, results: pl.DataFrame) -> None:
        for values in visible(results):
            name = _column_of(values)
            self._of_nulls[name] = promote_types(self._of_nulls.get(name, pl.Null), values.dtype, _prefer_nested)
            if values.null_count() < len(values):
                self._of_values[name] = promote_types(self._of_values.get(name, pl.Null), values.dtype, _prefer_nested)

    @property
    def schema(self) -> pl.Schema:
        return pl.Schema(self._of_nulls | self._of_values)

    @property
    def is_complete(self) -> bool:
        return not any(pl.Null in iterate_leaf_types(self._of_values.get(name, pl.Null)) for name in self._of_nulls)


def _prefer_nested(first: DataType, second: DataType) -> DataType:
    """A function that returns a list or a dict keeps that type, and a result of another kind is a bad row."""
    if first.is_nested() or second.is_nested():
        return max(first, second, key=lambda dtype: (dtype.is_nested(), dtype == pl.Struct))
    return pl.String


def _cast_columns(
    results: pl.DataFrame, schema: Mapping[str, DataType], height: int, declared: Container[str]
) -> tuple[dict[str, pl.Series], dict[str, pl.Series]]:
    """The schema's columns and, for each variant that lost values, which."""
    columns: dict[str, pl.Series] = {}
    losses: dict[str, pl.Series] = {}
    for values in results:
        name = _column_of(values)
        if values.null_count() == height:
            continue
        dtype = schema.get(name, pl.Null)
        if dtype == pl.String and values.dtype.is_nested():
            losses[values.name] = values.is_not_null()
            continue
        converted, lost = cast_losslessly(values, dtype, declared=name in declared)
        if lost is not None:
            losses[values.name] = lost
        columns[name] = columns[name].fill_null(converted) if name in columns else converted
    absent = {name: make_nulls(dtype, height) for name, dtype in schema.items() if name not in columns}
    return {name: (columns if name in columns else absent)[name] for name in schema}, losses


@dataclass
class Conformed(Operator):
    """An operator whose results are held to a schema. A row with a result that does not fit is a bad row."""

    operator: Operator
    schema: pl.Schema
    # The part of the schema that the user gave, if any.
    declared: pl.Schema | None

    def __post_init__(self) -> None:
        self.kind, self.fans_out = self.operator.kind, self.operator.fans_out
        self.sets, self.untyped = self.operator.sets, self.operator.untyped
        self.passes_batches = self.operator.passes_batches

    def apply(self, rows: pl.DataFrame, outlet: Outlet) -> pl.DataFrame:
        results = self.operator.apply(rows, outlet) if rows.height else hidden(rows)
        identity = hidden(results).columns
        columns, losses = _cast_columns(visible(results), self.schema, results.height, self.declared or ())
        conformed = pl.DataFrame(columns | {name: results[name] for name in identity})
        if not losses:
            return conformed
        causes = [pl.when(lost).then(self._cause(results[name])) for name, lost in losses.items()]
        cause = HIDDEN + "misfit"
        bad = results.select(*identity, pl.coalesce(causes).alias(cause)).drop_nulls(cause)
        bad = bad.unique(identity, keep="first", maintain_order=True)
        parents = rows.join(bad, on=identity, nulls_equal=True, maintain_order="left")
        outlet.reject(parents.drop(cause), parents[cause])
        return conformed.join(bad, on=identity, how="anti", nulls_equal=True, maintain_order="left")

    def finish(self) -> None:
        self.operator.finish()

    def stage(self) -> None:
        self.operator.stage()

    def _cause(self, values: pl.Series) -> pl.Expr:
        name = _column_of(values)
        if name not in self.schema and self.declared is not None:
            fault = "returns= does not name that column. Add it there"
        elif name not in self.schema:
            fault = "the first results had no such column. Declare the result's columns with returns="
        elif name in (self.declared or ()):
            fault = f"returns= says {self.schema[name]}"
        else:
            fault = f"the first results made that column {self.schema[name]}. Declare its type with returns="
        shown = pl.lit(format_for_message(values))
        return pl.concat_str(pl.lit("the result has '"), shown, pl.lit(f"' for {name!r}, but {fault}"))
