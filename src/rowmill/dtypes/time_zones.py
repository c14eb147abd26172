"""Timestamps whose UTC offset has seconds, as in Paris before 1911. ISO 8601 rounds such an offset to minutes."""

import polars as pl

from rowmill.columns import DataType
from rowmill.dtypes.nested import iterate_leaves, map_leaves

# The strftime patterns of Polars' own writers. `{digits}` is the number of fractional digits of the time unit.
TEXT_PATTERN = "%Y-%m-%d %H:%M:%S%.{digits}f%:z"
CSV_PATTERN = "%Y-%m-%dT%H:%M:%S%.{digits}f%z"
JSON_PATTERN = "%Y-%m-%dT%H:%M:%S%.f%:z"
FRACTION_DIGITS = {"ms": 3, "us": 6, "ns": 9}


def format_inexact_offsets(values: pl.Series, pattern: str) -> pl.Series:
    """Return `values` unchanged or, if an offset has seconds, with text for timestamps and those instants in UTC."""

    def format_leaf(timestamps: pl.Series) -> pl.Series:
        assert isinstance(timestamps.dtype, pl.Datetime)
        unit_pattern = pattern.format(digits=FRACTION_DIGITS[timestamps.dtype.time_unit])
        utc_text = timestamps.dt.convert_time_zone("UTC").dt.to_string(unit_pattern)
        return utc_text.zip_with(_has_inexact_offset(timestamps), timestamps.dt.to_string(unit_pattern))

    if any(_has_inexact_offset(timestamps).any() for timestamps in iterate_leaves(values, _has_local_zone)):
        return map_leaves(values, _has_local_zone, format_leaf)
    return values


def _has_local_zone(dtype: DataType) -> bool:
    return isinstance(dtype, pl.Datetime) and dtype.time_zone not in (None, "UTC")


def _has_inexact_offset(timestamps: pl.Series) -> pl.Series:
    return timestamps.dt.base_utc_offset().dt.total_seconds() % 60 != 0
