"""Converts values for the column of an existing table, and finds those that the column would alter."""

import polars as pl

from rowmill.connectors.database.connection import TableColumn
from rowmill.connectors.unfit import first_cause, where
from rowmill.dtypes import convert_values, format_as_text
from rowmill.dtypes.nested import flatten_lists, split_into_lists

_NUMERAL = r"^\s*[-+]?(?<integer>\d*)\.?(?<fraction>\d*)(?:[eE](?<exponent>[-+]?\d{1,9}))?\s*$"
# A float64 holds every decimal of 15 significant digits, and needs at most 17 to be written out.
_EXACT_FLOAT_DIGITS = 15
_MAX_FLOAT_DIGITS = 17


def convert_for_column(values: pl.Series, column: TableColumn) -> tuple[pl.Series, pl.Series | None]:
    """Return the values to send, and the cause for each one that `column` would round, truncate or refuse.

    Text is parsed here, because the server's parser depends on session settings such as the time zone.
    """
    converted, parse_causes = _convert(values, column.holds)
    findings = {}
    if column.max_length is not None:
        is_too_long = format_as_text(values).str.len_chars() > column.max_length
        findings[f"is longer than the table's {column.max_length} characters"] = is_too_long
    if column.precision is not None and column.holds is not None and column.holds.is_temporal():
        is_finer = converted.dt.microsecond() % 10 ** (6 - column.precision) != 0
        findings[f"has more than the table's {column.precision} fractional digits of a second"] = is_finer
    elif column.precision is not None:
        numerals = _analyze_numerals(values)
        is_outside = (numerals["scale"] > column.scale) | (numerals["magnitude"] > column.precision - column.scale)
        findings[f"has more digits than the table's numeric({column.precision}, {column.scale})"] = is_outside
    elif column.has_float32_items and isinstance(values.dtype, pl.List | pl.Array) and values.dtype.inner.is_numeric():
        items, lengths = flatten_lists(values)
        is_rounded = _find_rounded_in_float32(items, items.cast(pl.Float32))
        findings["has more digits than the table's 32-bit floats"] = split_into_lists(is_rounded, lengths).list.any()
    elif column.holds == pl.Float32 and values.dtype != pl.Float32:
        findings["has more digits than the table's 32-bit float"] = _find_rounded_in_float32(values, converted)
    elif column.stores_floats and not values.dtype.is_float():
        findings["has more digits than the table's 64-bit float"] = _find_rounded_in_float64(values, column)
    causes = [where(mask, f"column {values.name!r} {finding}") for finding, mask in findings.items()]
    return converted, first_cause([parse_causes, *causes])


def _convert(values: pl.Series, dtype: pl.DataType | None) -> tuple[pl.Series, pl.Series | None]:
    if dtype is None or values.dtype == dtype:
        return values, None
    if dtype == pl.Decimal:
        if values.dtype.is_numeric():
            return values, None
        # The text is sent as it is, since the column may have more digits than any Polars type.
        text = format_as_text(values).str.strip_chars().replace("", None)
        is_number = text.str.contains(_NUMERAL) & text.str.contains(r"\d")
        is_special = text.str.contains(r"(?i)^(nan|[-+]?inf(inity)?)$")
        return text, where(~(is_number | is_special), f"column {values.name!r} is not a number")
    if dtype == pl.Binary:
        text = format_as_text(values).str.strip_prefix("\\x")
        decoded = text.str.decode("hex", strict=False)
        return decoded, where(decoded.is_null() & text.is_not_null(), f"column {values.name!r} is not hexadecimal")
    # An integer is read as its digits, such as 20240131. It is not a count of time units.
    return convert_values(
        format_as_text(values) if values.dtype.is_integer() and dtype.is_temporal() else values, dtype
    )


def _analyze_numerals(values: pl.Series) -> pl.DataFrame:
    """Return each number's significant `digits`, its `scale` after the point and its `magnitude` before it.

    They are null for zero and for text that is not a number.
    """
    parts = format_as_text(values).str.extract_groups(_NUMERAL).struct.unnest()
    unpadded = (pl.col("integer") + pl.col("fraction")).str.strip_chars_start("0").replace("", None)
    digits = unpadded.str.strip_chars_end("0")
    written_scale = pl.col("fraction").str.len_bytes().cast(pl.Int64) - pl.col("exponent").cast(pl.Int64).fill_null(0)
    magnitude = unpadded.str.len_bytes().cast(pl.Int64) - written_scale
    return parts.select(digits=digits, magnitude=magnitude, scale=digits.str.len_bytes().cast(pl.Int64) - magnitude)


def _find_rounded_in_float32(values: pl.Series, floats: pl.Series) -> pl.Series:
    """A value is kept if it equals the float or the float's shortest decimal form, as 0.1 does."""
    original = convert_values(values, pl.Float64)[0]
    return (original != floats.cast(pl.Float64)) & (original != floats.cast(pl.String).cast(pl.Float64))


def _find_rounded_in_float64(values: pl.Series, column: TableColumn) -> pl.Series:
    """A fraction of up to 17 digits is taken for a float that was written out."""
    is_rounded = pl.repeat(False, len(values), eager=True)
    if not (values.dtype == pl.String or values.dtype.is_numeric()):
        return is_rounded
    text = format_as_text(values)
    is_candidate = text.str.len_bytes() > _EXACT_FLOAT_DIGITS
    if not is_candidate.any():
        return is_rounded
    candidates = text.filter(is_candidate).str.strip_chars()
    if column.stores_integers:
        candidates = candidates.set(candidates.cast(pl.Int64, strict=False).is_not_null(), None)
    original = _analyze_numerals(candidates)
    stored = _analyze_numerals(candidates.cast(pl.Float64, strict=False))
    is_exact_form = (original["scale"] <= 0) | (original["digits"].str.len_bytes() > _MAX_FLOAT_DIGITS)
    return is_rounded.scatter(is_candidate.arg_true(), is_exact_form & original["digits"].ne_missing(stored["digits"]))
