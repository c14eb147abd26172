"""Parses text as a type that is not nested. Text that is invalid, or that the type would alter, gives null."""

import decimal
from dataclasses import dataclass

import polars as pl

from rowmill.dtypes.nested import make_nulls, set_nulls
from rowmill.dtypes.number_formats import replace_decimal_commas
from rowmill.dtypes.text import UNITS_PER_SECOND
from rowmill.dtypes.time_zones import FRACTION_DIGITS

# Every integer up to this magnitude is a Float64.
MAX_EXACT_FLOAT_INTEGER = 2**53
_BOOLEANS = {"true": True, "t": True, "yes": True, "y": True, "1": True}
_BOOLEANS |= {"false": False, "f": False, "no": False, "n": False, "0": False}
_NAIVE_FORMATS = ("%Y-%m-%dT%H:%M:%S%.f", "%Y-%m-%dT%H:%M", "%Y-%m-%d")
_OFFSET_FORMATS = ("%Y-%m-%dT%H:%M:%S%.f%#z", "%Y-%m-%dT%H:%M%#z")
_ISO_DURATION = (
    r"^(?<sign>-?)P(?:(?<days>\d+)D)?"
    r"(?:T(?:(?<hours>\d+)H)?(?:(?<minutes>\d+)M)?(?:(?<seconds>\d+)(?:\.(?<fraction>\d{1,9})0*)?S)?)?$"
)
# As PostgreSQL and pandas write it. With days, they give the sign another meaning.
_CLOCK_DURATION = r"^(?:(\d+) days? |(-))?(\d+):(\d\d):([\d.]+)$"
_SECONDS_PER_COMPONENT = {"days": 86_400, "hours": 3_600, "minutes": 60, "seconds": 1}


@dataclass(frozen=True)
class TextFormat:
    decimal_comma: bool = False
    # A strftime pattern. None means ISO 8601.
    date_format: str | None = None


def parse_text(text: pl.Series, dtype: pl.DataType, text_format: TextFormat) -> pl.Series:
    if dtype == pl.Boolean:
        return text.str.to_lowercase().replace_strict(_BOOLEANS, default=None, return_dtype=pl.Boolean)
    if dtype == pl.Date:
        return _parse_date(text, text_format.date_format)
    if dtype == pl.Time:
        times = text.str.to_time("%H:%M:%S%.f", strict=False).fill_null(text.str.to_time("%H:%M", strict=False))
        return set_nulls(times, _has_excess_fraction(text, FRACTION_DIGITS["ns"]))
    if isinstance(dtype, pl.Datetime):
        return _parse_datetime(text, dtype, text_format.date_format)
    if isinstance(dtype, pl.Duration):
        return _parse_duration(text, dtype)
    if not dtype.is_numeric():
        return text.cast(dtype, strict=False)
    if text_format.decimal_comma:
        # A point with no comma after it may be a thousands separator or a typing error, so it is invalid.
        text = replace_decimal_commas(set_nulls(text, text.str.contains(r"\.[^,]*$")))
    numbers = text.cast(dtype, strict=False)
    if dtype.is_float():
        return _drop_altered_floats(numbers, text)
    return _drop_rounded_decimals(numbers, text, dtype.scale) if isinstance(dtype, pl.Decimal) else numbers


def parse_integral_numbers(text: pl.Series, dtype: pl.DataType, text_format: TextFormat) -> pl.Series:
    """Parse integers that may be written with a zero fraction or an exponent, such as 101.0 and 1e3."""
    integers = parse_text(text, dtype, text_format)
    if integers.null_count() == text.null_count():
        return integers
    return integers.fill_null(parse_text(text, pl.Decimal(38, 0), text_format).cast(dtype, strict=False))


def _has_excess_fraction(text: pl.Series, digit_count: int) -> pl.Series:
    return text.str.contains(rf"\.\d{{{digit_count}}}0*[1-9]")


def _drop_altered_floats(floats: pl.Series, text: pl.Series) -> pl.Series:
    """A fraction is rounded to the nearest float, but a finite number stays finite and an integer keeps its digits."""
    extremes = [number for number in (floats.min(), floats.max()) if isinstance(number, float)]
    if all(abs(number) < MAX_EXACT_FLOAT_INTEGER for number in extremes):
        return floats
    floats = set_nulls(floats, floats.is_infinite() & text.str.contains(r"\d"))
    if floats.dtype != pl.Float64:
        return floats
    indices = ((floats.abs() >= MAX_EXACT_FLOAT_INTEGER) & text.str.contains(r"^[-+]?\d+$")).arg_true()
    rounded = [
        index
        for index, digits, number in zip(indices, text[indices], floats[indices], strict=True)
        if decimal.Decimal(digits) not in (decimal.Decimal(number), decimal.Decimal(repr(number)))
    ]
    return floats.scatter(rounded, None) if rounded else floats


def _drop_rounded_decimals(decimals: pl.Series, text: pl.Series, scale: int) -> pl.Series:
    has_exponent = text.str.contains("[eE]")
    is_rounded = _has_excess_fraction(text, scale)
    if has_exponent.any():
        parts = text.str.extract_groups(r"^[-+]?(?<integer>\d*)\.?(?<fraction>\d*)[eE](?<exponent>[-+]?\d+)$")
        significant_digits = (pl.col("integer") + pl.col("fraction")).str.strip_chars_end("0").str.len_bytes()
        point_index = pl.col("integer").str.len_bytes() + pl.col("exponent").cast(pl.Float64)
        is_beyond_scale = (significant_digits > 0) & (significant_digits - point_index > scale)
        is_rounded = parts.struct.unnest().select(is_beyond_scale).to_series().zip_with(has_exponent, is_rounded)
    return set_nulls(decimals, is_rounded)


def _parse_date(text: pl.Series, date_format: str | None) -> pl.Series:
    dates = text.str.to_date(date_format or "%Y-%m-%d", strict=False)
    if date_format is None and dates.null_count() > text.null_count():
        without_midnight = text.str.replace(r"[T ]00:00(:00(\.0+)?)?$", "")
        dates = without_midnight.str.to_date("%Y-%m-%d", strict=False)
    return _drop_short_years(dates, text)


def _drop_short_years(dates: pl.Series, text: pl.Series) -> pl.Series:
    """Polars accepts a year of one or two digits, so 31-01-24 would be in the year 31."""
    is_early = dates.dt.year() < 100
    return set_nulls(dates, is_early & ~text.str.contains(r"00\d\d")) if is_early.any() else dates


def _parse_datetime(text: pl.Series, dtype: pl.Datetime, date_format: str | None) -> pl.Series:
    timestamps = _apply_datetime_formats(text, dtype, date_format)
    if dtype.time_unit == "ns":  # Polars wraps around outside the years 1677 to 2262.
        microseconds = _apply_datetime_formats(text, pl.Datetime("us", dtype.time_zone), date_format)
        timestamps = set_nulls(timestamps, timestamps.dt.year().ne_missing(microseconds.dt.year()))
    is_truncated = text.str.contains(rf":\d\d[.,]\d{{{FRACTION_DIGITS[dtype.time_unit]}}}0*[1-9]")
    return _drop_short_years(set_nulls(timestamps, is_truncated), text)


def _apply_datetime_formats(text: pl.Series, dtype: pl.Datetime, date_format: str | None) -> pl.Series:
    """The formats are explicit, because Polars would infer one from each batch's first value.

    Text with no offset is local time in the zone of `dtype`. For a `dtype` with no zone, text with an offset gives UTC.
    """
    if date_format is None:
        text = text.str.replace(" ", "T", literal=True)
    timestamps = make_nulls(dtype, len(text), text.name)
    for pattern in [date_format] if date_format else (*_NAIVE_FORMATS, *_OFFSET_FORMATS):
        parsed = text.str.to_datetime(pattern, time_unit=dtype.time_unit, strict=False)
        if parsed.dtype == pl.Datetime(dtype.time_unit) and dtype.time_zone and "%s" not in pattern:
            parsed = parsed.dt.replace_time_zone(dtype.time_zone, ambiguous="null", non_existent="null")
        timestamps = timestamps.fill_null(parsed.cast(dtype))
        if timestamps.null_count() == text.null_count():
            break
    return timestamps


def _parse_duration(text: pl.Series, dtype: pl.Duration) -> pl.Series:
    """Accept ISO 8601 without years and months, `2 days 03:04:05`, or an integer count of the unit."""

    def get_component(digits: pl.Expr) -> pl.Expr:
        return digits.fill_null("0").cast(pl.Int64, strict=False).cast(pl.Int128)

    seconds = sum(get_component(pl.col(name)) * factor for name, factor in _SECONDS_PER_COMPONENT.items())
    nanoseconds = seconds * 10**9 + get_component(pl.col("fraction").str.pad_end(9, "0"))
    unit = 10**9 // UNITS_PER_SECOND[dtype.time_unit]
    sign = pl.when(pl.col("sign") == "-").then(-1).when(pl.col("sign") == "").then(1)
    counts = pl.when(nanoseconds % unit == 0).then((sign * (nanoseconds // unit)).cast(pl.Int64, strict=False))
    iso_text = text.str.replace(_CLOCK_DURATION, "${2}P0${1}DT${3}H${4}M${5}S").str.replace(r"^(\d+) days?$", "P${1}D")
    components = set_nulls(iso_text, ~text.str.contains(r"\d")).str.extract_groups(_ISO_DURATION).struct.unnest()
    return text.cast(pl.Int64, strict=False).fill_null(components.select(counts).to_series()).cast(dtype)
