"""The cause that a bad row gets when a cast loses one of its values."""

import polars as pl

from rowmill.dtypes.nested import make_nulls
from rowmill.dtypes.text import format_for_message

_DECIMAL_COMMA_HINT = ". If the comma is a decimal mark, give decimal_comma=True (--decimal-comma)"
_DATE_FORMAT_HINT = ". Dates are read as year-month-day; for another spelling give date_format= (--date-format)"
_PROMOTION_HINT = ". Other rows need that type. Pass types= or cast the column to a type that holds all its values"
# The first pattern that the text of a value matches selects the hint.
_NUMBER_HINTS = {
    r"^\s*[-+]?[1-9]\d{0,2},\d{3}\s*$": (
        f'{_DECIMAL_COMMA_HINT}; if it groups thousands, give thousands="," (--thousands ,)'
    ),
    r"^\s*[-+]?(\d*|\d{1,3}(\.\d{3})+),\d+\s*$": _DECIMAL_COMMA_HINT,
    r"^\s*[-+]?\d{1,3}([,.'\u2019\s]\d{2,3})*[,.'\u2019\s]\d{3}([.,]\d+)?\s*$": (
        ". If its digits are grouped, give the mark between them as thousands= (--thousands)"
    ),
    r"(?i)^\s*(n/?a|#n/a|null|none|\\N|-)\s*$": ". If it marks a missing value, give null= (--null)",
}
_FLOAT_HINTS = {r"^\s*[-+]?\d{16,}\s*$": " that a float holds exactly. Use int, decimal or text"}
_DATE_HINTS = {r"^\s*\d{4}-\d\d-\d\d[T ]\d": ". To keep the time of day, use datetime", "": _DATE_FORMAT_HINT}
_DATETIME_HINTS = {
    r":\d\d\.\d{3}0*[1-9]": ". To keep every digit of the seconds, use datetime[ns]",
    r"^\s*-?\d{9,}\s*$": '. For seconds since 1970, pass date_format="%s"; for milliseconds, use datetime[ms]',
    "": _DATE_FORMAT_HINT,
}


def describe_losses(values: pl.Series, lost: pl.Series, dtype: pl.DataType, *, is_promoted: bool = False) -> pl.Series:
    """Return a cause for each value that is `lost` in the cast to `dtype`, and null for the others."""
    text = pl.lit(format_for_message(values.filter(lost)))
    if is_promoted:
        reason = pl.lit(f"{dtype} cannot hold exactly{_PROMOTION_HINT}")
    else:
        reason = f"is not {_describe_type(dtype)}" + _select_hint(text, dtype)
    causes = pl.select(pl.concat_str(pl.lit(f"column {values.name!r} holds '"), text, pl.lit("', which "), reason))
    return make_nulls(pl.String, len(values)).scatter(lost.arg_true(), causes.to_series())


def _describe_type(dtype: pl.DataType) -> str:
    if dtype == pl.Int64:
        return "a whole number"
    return "a number" if dtype.is_float() else f"a value of type {dtype}"


def _select_hint(text: pl.Expr, dtype: pl.DataType) -> pl.Expr:
    if dtype.is_temporal():
        hints = _DATE_HINTS if dtype == pl.Date else _DATETIME_HINTS if dtype == pl.Datetime else {}
    elif isinstance(dtype, pl.Decimal):
        hints = {rf"^\s*[-+]?\d*\.\d{{{dtype.scale}}}\d+\s*$": f". It has more than {dtype.scale} decimal places"}
        hints |= _NUMBER_HINTS
    else:
        hints = _NUMBER_HINTS | (_FLOAT_HINTS if dtype.is_float() else {})
    matches = [pl.when(text.str.contains(pattern)).then(pl.lit(hint)) for pattern, hint in hints.items()]
    return pl.coalesce(*matches, pl.lit(""))
