"""A feed's history as a slowly changing dimension of type 2."""

import itertools
from collections.abc import Iterator, Sequence
from functools import partial, reduce

import polars as pl

from rowmill.columns import HIDDEN, Columns, DataType, match_name
from rowmill.dtypes import cast_keys, cast_losslessly, choose_lossless_type, convert_values
from rowmill.errors import JobError
from rowmill.feeds.state import FeedState
from rowmill.feeds.superseded import IS_CLOSED
from rowmill.keys.segment import CHANGED_IN
from rowmill.keys.table import Layout

_CLOSED_IN = HIDDEN + "closed_in"
_ADDED_COLUMNS = ("_valid_from", "_valid_to", "_valid_from_at", "_valid_to_at")


def scan_scd2(feed: FeedState, key: Sequence[object]) -> pl.LazyFrame:
    """Return the closed rows of each visible version, then the current ones: of all keys, or of `key`."""
    parts: list[tuple[pl.LazyFrame, Layout]] = []
    for previous, version in itertools.pairwise(feed.list_visible_versions()):
        layout = feed.read_layout(previous)
        closed_in = pl.lit(version.number, pl.UInt32).alias(_CLOSED_IN)
        parts += [(rows.filter(IS_CLOSED).with_columns(closed_in), layout) for rows in feed.scan_superseded([version])]
    parts.append((feed.scan_current().with_columns(pl.lit(None, pl.UInt32).alias(_CLOSED_IN)), feed.table.layout))

    # Every column that a version has had, under its latest name, in a type that holds all its values.
    schema = pl.Schema()
    for _, layout in reversed(parts):
        renamed = {_find_latest_name(name, layout, schema): dtype for name, dtype in layout.schema.items()}
        schema = pl.Schema({**schema, **renamed})
    versions: dict[str, list[tuple[pl.LazyFrame, str, DataType]]] = {name: [] for name in schema}
    for frame, layout in reversed(parts):
        for name, dtype in layout.schema.items():
            versions[_find_latest_name(name, layout, schema)].append((frame, name, dtype))
    schema = pl.Schema({name: _choose_column_type(columns) for name, columns in versions.items()})
    Columns(schema).require_free(_ADDED_COLUMNS)
    rows = pl.concat(_conform(frame, layout, schema) for frame, layout in parts)
    if key:
        rows = rows.filter(_match_key(feed.table.layout.key, schema, key))

    names = feed.list_names()
    deliveries = pl.lit(pl.Series([None, *(name.delivery for name in names)], dtype=pl.String))
    times = pl.lit(pl.Series([None, *(name.committed_at for name in names)], dtype=pl.Datetime("us", "UTC")))
    lookups = itertools.product((deliveries, times), (CHANGED_IN, _CLOSED_IN))
    added = [
        values.gather(pl.col(column)).alias(name)
        for name, (values, column) in zip(_ADDED_COLUMNS, lookups, strict=True)
    ]
    return rows.select(*schema, *added)


def _find_latest_name(name: str, layout: Layout, schema: pl.Schema) -> str:
    return name if name in schema else match_name(name, set(schema) - set(layout.schema)) or name


def _choose_column_type(columns: Sequence[tuple[pl.LazyFrame, str, DataType]]) -> DataType:
    """`columns` has the rows of each part of the history, with the column's name and type there."""

    def read_values(selected_type: DataType) -> Iterator[pl.Series]:
        for rows, name, dtype in columns:
            if dtype == selected_type:
                yield from (batch.to_series().cast(dtype) for batch in rows.select(name).collect_batches())

    return choose_lossless_type([dtype for _, _, dtype in columns], read_values)


def _cast_batch(values: pl.Series, dtype: DataType, is_key: bool) -> pl.Series:
    return (cast_keys if is_key else cast_losslessly)(values, dtype).values


def _conform(rows: pl.LazyFrame, layout: Layout, schema: pl.Schema) -> pl.LazyFrame:
    columns = {name: pl.lit(None, dtype) for name, dtype in schema.items()}
    for name, dtype in layout.schema.items():
        latest_name = _find_latest_name(name, layout, schema)
        common_type = schema[latest_name]
        values = pl.col(name).cast(dtype)
        if dtype != common_type:
            values = values.map_batches(
                partial(_cast_batch, dtype=common_type, is_key=name in layout.key), common_type, is_elementwise=True
            )
        columns[latest_name] = values
    return rows.select(*(values.alias(name) for name, values in columns.items()), CHANGED_IN, _CLOSED_IN)


def _match_key(names: Sequence[str], schema: pl.Schema, key: Sequence[object]) -> pl.Expr:
    if len(key) != len(names):
        raise JobError(f"The key is {list(names)}, so it takes as many values, not {len(key)}.")
    conditions = []
    for name, value in zip(names, key, strict=True):
        converted, causes = convert_values(pl.Series(name, [value]), schema[name])
        conditions.append(pl.col(name).eq_missing(pl.lit(converted).first()) if causes is None else pl.lit(False))
    return reduce(pl.Expr.and_, conditions)
