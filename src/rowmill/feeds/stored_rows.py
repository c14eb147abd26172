"""Rows of a feed's state in the form of delivered rows, and in the form of the next state."""

from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np
import polars as pl

from rowmill.columns import ADDED_ROW, ROW, DataType, set_columns
from rowmill.dtypes import (
    cast_keys,
    cast_losslessly,
    choose_lossless_type,
    find_differences,
    format_for_message,
    is_text,
    make_nulls,
)
from rowmill.errors import InputError
from rowmill.feeds.compare import Compare, normalize_quoting
from rowmill.keys.segment import CHANGED_IN, STORED_IN
from rowmill.keys.table import Layout


def label_stored_rows(compare: Compare, stored_rows: pl.DataFrame, change: str, first_index: int) -> pl.DataFrame:
    """Return stored rows with the columns that leave `changes`. `first_index` numbers them among the added rows."""
    rows = _conform(compare, stored_rows, compare.columns.schema)
    return rows.with_columns(
        pl.lit(change).alias("_change"),
        pl.lit([], pl.List(pl.String)).alias("_changed_columns"),
        *(rows[name].alias(f"_old_{name}") for name in compare.old_columns),
        pl.Series(ROW, np.arange(rows.height) + ADDED_ROW + first_index),
    )


def carry_over(compare: Compare, stored_rows: pl.DataFrame, number: int) -> pl.DataFrame:
    """Return rows of the stored table as version `number` stores them if their keys are not delivered."""
    if not compare.changes_layout:
        return stored_rows
    rows = _conform(compare, compare.stored.layout.from_stored(stored_rows), compare.layout.schema)
    return compare.layout.to_stored(
        rows.hstack([create_version_column(STORED_IN, number, rows.height), stored_rows[CHANGED_IN]])
    )


def create_version_column(name: str, number: int, row_count: int) -> pl.Series:
    return pl.Series(name, np.full(row_count, number, np.uint32))


def widen_for_carry_over(
    compare: Compare, scan_carried: Callable[[], Iterable[pl.DataFrame]], written: pl.DataFrame
) -> Layout:
    """Return the next state's layout, widened until it holds the stored rows that `scan_carried` yields.

    `written` has the delivered rows in stored form. A dropped column stays as long as such a row has a value in it.
    """
    layout = compare.layout
    misfits: dict[str, pl.DataType] = {}
    for rows in scan_carried():
        for values in compare.rename_to_delivered(rows).get_columns():
            is_compared = values.name not in compare.ignored and compare.options.schema_drift != "ignore"
            dtype = layout.schema.get(values.name, pl.Null if is_compared else values.dtype)
            if _convert_stored(compare, values, dtype)[1] is not None:
                misfits[values.name] = values.dtype

    def choose_type(name: str) -> DataType:
        def read_values(dtype: DataType) -> Iterable[pl.Series]:
            if dtype == misfits[name]:
                return (compare.rename_to_delivered(rows)[name] for rows in scan_carried())
            return (layout.from_stored(rows).to_series() for rows in written[:, [name]].iter_slices())

        return choose_lossless_type([misfits[name], layout.schema.get(name, pl.Null)], read_values)

    if not misfits:
        return layout
    schema = pl.Schema({**layout.schema, **{name: choose_type(name) for name in misfits}})
    untyped = {name for name in misfits if compare.stored_names.get(name, name) in compare.stored.layout.untyped}
    return replace(layout, schema=schema, untyped=layout.untyped | untyped)


def cast_to_layout(rows: pl.DataFrame, layout: Layout) -> pl.DataFrame:
    """Cast the columns that `layout` has. A lost value becomes null, so the caller must have ruled that out."""
    return set_columns(
        rows,
        [
            (cast_keys if values.name in layout.key else cast_losslessly)(values, layout.schema[values.name]).values
            for values in rows.get_columns()
            if values.dtype != layout.schema.get(values.name, values.dtype)
        ],
    )


def _convert_stored(compare: Compare, values: pl.Series, dtype: DataType) -> tuple[pl.Series, pl.Series | None]:
    """Return stored values as `dtype`, and which of them would then compare as changed, if any."""
    if values.name in compare.key:
        return cast_keys(values, dtype)
    if not is_text(values.dtype) or is_text(dtype):
        return cast_losslessly(values, dtype)
    is_untyped = compare.stored_names.get(values.name, values.name) in compare.stored.layout.untyped
    text = normalize_quoting(values, is_untyped)
    converted = cast_losslessly(text, dtype, declared=True).values
    lost = find_differences(converted, text, is_untyped=is_untyped)
    return converted, lost if lost.any() else None


def _conform(compare: Compare, stored_rows: pl.DataFrame, schema: pl.Schema) -> pl.DataFrame:
    """A missing column becomes null. Raise InputError for a value that its type in `schema` cannot hold."""
    rows = compare.rename_to_delivered(stored_rows)
    columns = []
    for name, dtype in schema.items():
        values = rows.get_column(name, default=make_nulls(dtype, rows.height, name))
        converted, lost = _convert_stored(compare, values, dtype)
        if lost is not None:
            raise InputError(
                f"Column {name!r} is {dtype} in this delivery, which cannot hold the value "
                f"{format_for_message(values.filter(lost))[0]!r} of a row that comes from the state, so nothing was "
                "changed. Pass types= (--types) with a type that holds both."
            )
        columns.append(converted)
    return pl.DataFrame(columns)
