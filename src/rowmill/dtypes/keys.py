"""Casts key columns. A key has exactly one text, so that distinct keys stay distinct in either direction."""

import polars as pl

from rowmill.columns import DataType
from rowmill.dtypes.conversion import CastResult, cast_losslessly
from rowmill.dtypes.nested import set_nulls
from rowmill.dtypes.promotion import is_text
from rowmill.dtypes.text import format_as_text, require_formattable


def cast_keys(keys: pl.Series, dtype: DataType) -> CastResult:
    """Like `cast_losslessly`, but text converts to another type too, if it is the text of the result: 7, not 007."""
    if is_text(keys.dtype) == is_text(dtype) or keys.null_count() == len(keys):
        return cast_losslessly(keys, dtype)
    if is_text(dtype):
        return cast_losslessly(_format_keys(keys), dtype)
    parsed = cast_losslessly(keys, dtype, declared=True).values
    lost = _format_keys(parsed).ne_missing(keys.cast(pl.String))
    return CastResult(set_nulls(parsed, lost), lost if lost.any() else None)


def _format_keys(keys: pl.Series) -> pl.Series:
    """The text is what a workbook's reader gives such a cell in a column that also has text."""
    if keys.dtype.is_float():
        return format_as_text(keys).str.strip_suffix(".0")
    if isinstance(keys.dtype, pl.Datetime) and keys.dtype.time_zone is None:
        require_formattable(keys)
        return keys.dt.to_string("%Y-%m-%dT%H:%M:%S%.f")
    return format_as_text(keys)
