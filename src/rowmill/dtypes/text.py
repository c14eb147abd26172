"""Formats values of any type as text."""

import os

import polars as pl

from rowmill.columns import DataType, escape_name, is_pattern
from rowmill.dtypes.geometry import format_as_wkt, is_geometry
from rowmill.dtypes.nested import (
    build_structs,
    flatten_lists,
    get_fields,
    has_non_finite,
    iterate_leaf_types,
    iterate_leaves,
    map_leaves,
    split_into_lists,
)
from rowmill.dtypes.time_zones import JSON_PATTERN, TEXT_PATTERN, format_inexact_offsets
from rowmill.errors import InputError

# Prefixes the numbers that pass through Polars' JSON code as strings. It is random, so that no value can start with it.
NUMBER_MARKER = os.urandom(12).hex()
UNITS_PER_SECOND = {"ms": 10**3, "us": 10**6, "ns": 10**9}
# Polars panics when it formats a date that is much further than this from 1970: about 260,000 years.
_MAX_FORMATTABLE_DAYS = 95_000_000


def format_as_text(values: pl.Series) -> pl.Series:
    """Format lists and structs as JSON, bytes as hexadecimal and durations as ISO 8601.

    Raise InputError for a date that is out of the calendar's range.
    """
    if values.dtype == pl.String:
        return values
    if is_pattern(values.name):
        return format_as_text(escape_name(values)).alias(values.name)
    require_formattable(values)
    if values.dtype.is_nested():
        return _format_as_json(format_inexact_offsets(values, JSON_PATTERN))
    if is_geometry(values.dtype):
        return format_as_wkt(values)
    if isinstance(values.dtype, pl.BaseExtension):
        return format_as_text(values.ext.storage())
    if values.dtype == pl.Binary:
        return values.bin.encode("hex")
    if values.dtype == pl.Time:
        return values.dt.to_string("%H:%M:%S%.f")
    if values.dtype == pl.Duration:
        return values.dt.to_string("iso")
    return format_inexact_offsets(values, TEXT_PATTERN).cast(pl.String)


def format_for_message(values: pl.Series) -> pl.Series:
    """Return at most 80 characters of each value."""
    return format_as_text(replace_unformattable_dates(values)).str.head(80)


def replace_unformattable_dates(values: pl.Series) -> pl.Series:
    """If a date is out of the calendar's range, replace the dates with their stored integers."""
    return values if is_formattable(values) else map_leaves(values, _has_date, pl.Series.to_physical)


def prepare_dates(rows: pl.DataFrame, pattern: str) -> pl.DataFrame:
    """Return rows whose dates Polars' writer with this strftime `pattern` formats exactly, or raise InputError."""
    if not any(_has_date(leaf) for dtype in set(rows.dtypes) for leaf in iterate_leaf_types(dtype)):
        return rows
    for values in rows.get_columns():
        require_formattable(values)
    return pl.DataFrame([format_inexact_offsets(values, pattern) for values in rows.get_columns()])


def is_formattable(values: pl.Series) -> bool:
    for dates in iterate_leaves(values, _has_date):
        units_per_day = 86_400 * UNITS_PER_SECOND[dates.dtype.time_unit] if isinstance(dates.dtype, pl.Datetime) else 1
        counts = dates.to_physical()
        extremes = [count for count in (counts.min(), counts.max()) if isinstance(count, int)]
        if any(abs(count) > _MAX_FORMATTABLE_DAYS * units_per_day for count in extremes):
            return False
    return True


def require_formattable(values: pl.Series) -> None:
    if not is_formattable(values):
        raise InputError(
            f"Column {values.name!r} holds a date that is more than 260,000 years from 1970, which cannot be "
            "formatted as text. Write Parquet or Arrow, or replace the value."
        )


def unquote_marked_numbers(json_text: pl.Series) -> pl.Series:
    return json_text.str.replace_all(f'"{NUMBER_MARKER}([^"]*)"', "$1")


def _has_date(dtype: DataType) -> bool:
    return dtype in (pl.Date, pl.Datetime)


def make_json_encodable(values: pl.Series) -> pl.Series:
    """Format as text what JSON has no value for: bytes, geometries, and the keys of maps."""
    values = map_leaves(values, lambda leaf: leaf == pl.Binary or isinstance(leaf, pl.BaseExtension), format_as_text)
    return _format_map_keys(values)


def _has_map(dtype: DataType) -> bool:
    if isinstance(dtype, pl.Struct):
        return any(_has_map(field.dtype) for field in dtype.fields)
    return _has_map(dtype.inner) if isinstance(dtype, pl.List | pl.Array) else isinstance(dtype, pl.Map)


def _format_map_keys(values: pl.Series) -> pl.Series:
    if not _has_map(values.dtype):
        return values
    if isinstance(values.dtype, pl.Struct):
        return build_structs(list(map(_format_map_keys, get_fields(values).values())), values.is_null()).alias(
            values.name
        )
    items, lengths = flatten_lists(values)
    if not isinstance(values.dtype, pl.Map):
        return split_into_lists(_format_map_keys(items), lengths).alias(values.name)
    fields = get_fields(items)
    entries = pl.DataFrame([format_as_text(fields["key"]), _format_map_keys(fields["value"])]).to_struct()
    return split_into_lists(entries, lengths).list.to_map().alias(values.name)


def _format_as_json(values: pl.Series) -> pl.Series:
    encodable = make_json_encodable(values)
    has_markers = has_non_finite(values)
    if has_markers:
        encodable = map_leaves(encodable, lambda leaf: leaf.is_float(), _mark_finite_floats)
    wrapped = encodable.alias("v").to_frame().to_struct().struct.json_encode()
    if has_markers:
        wrapped = unquote_marked_numbers(wrapped)
    return wrapped.str.slice(len('{"v":')).str.head(-1).set(values.is_null(), None).alias(values.name)


def _mark_finite_floats(floats: pl.Series) -> pl.Series:
    """JSON has no NaN or infinity, and Polars would write null. They become "NaN", "Infinity" and "-Infinity"."""
    text = floats.cast(pl.String)
    return (NUMBER_MARKER + text).zip_with(floats.is_finite(), text.str.replace("inf", "Infinity"))
