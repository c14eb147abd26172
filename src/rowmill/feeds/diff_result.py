"""Assembles the frame that `diff` returns."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import polars as pl

from rowmill.columns import DataType
from rowmill.dtypes import cast_losslessly, choose_lossless_type
from rowmill.feeds.diff_operators import LABEL_SCHEMA
from rowmill.feeds.diff_storage import CHUNK_ROWS, FrameBuffer


def combine_changes(
    new_and_changed: FrameBuffer, deleted: FrameBuffer, new_schema: pl.Schema, old_names: Mapping[str, str]
) -> pl.LazyFrame:
    """Return the rows of both buffers, in types that hold all their values.

    `old_names` maps a column to the name of the column that holds its old values, in the old input's type.
    """
    schema: dict[str, DataType] = {**new_schema, **deleted.schema}
    for name in new_schema:
        if schema[name] != new_schema[name]:
            schema[name] = _choose_column_type(name, [new_and_changed, deleted])
    old_types = {old_name: deleted.schema.get(name, schema[name]) for name, old_name in old_names.items()}
    result_schema = pl.Schema({**schema, **LABEL_SCHEMA, **old_types})
    deleted_rows = deleted.scan().with_columns(
        *(pl.col(name).alias(old_name) for name, old_name in old_names.items() if name in deleted.schema),
        _change=pl.lit("deleted"),
        _changed_columns=pl.lit([], pl.List(pl.String)),
    )
    return pl.concat([_conform_rows(rows, result_schema) for rows in (new_and_changed.scan(), deleted_rows)])


def _choose_column_type(name: str, buffers: Sequence[FrameBuffer]) -> DataType:
    def read_values(dtype: DataType) -> Iterator[pl.Series]:
        for buffer in buffers:
            for rows in buffer.get_frame()[:, [name]].iter_slices(CHUNK_ROWS) if buffer.schema[name] == dtype else ():
                yield rows.to_series().cast(dtype)

    return choose_lossless_type([buffer.schema[name] for buffer in buffers], read_values)


def _conform_rows(rows: pl.LazyFrame, schema: pl.Schema) -> pl.LazyFrame:
    actual_schema = rows.collect_schema()
    columns = []
    for name, dtype in schema.items():
        if name not in actual_schema or actual_schema[name] == pl.Null:
            columns.append(pl.repeat(None, pl.len(), dtype=dtype).alias(name))
        elif actual_schema[name] == dtype:
            columns.append(pl.col(name))
        else:
            convert = partial(_cast_batch, dtype=dtype)
            columns.append(pl.col(name).map_batches(convert, dtype, is_elementwise=True))
    return rows.select(columns)


def _cast_batch(values: pl.Series, dtype: DataType) -> pl.Series:
    return cast_losslessly(values, dtype).values
