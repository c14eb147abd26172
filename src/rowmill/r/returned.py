"""Columns that R was given and has returned with other values, or in another order."""

import polars as pl

from rowmill.dtypes import convert_values, format_as_text


def merge(original: pl.Series, sent: pl.Series, returned: pl.Series) -> pl.Series:
    """R's values in the column's own type, if R kept the type that it was sent.

    A batch in which R changes nothing keeps `original`, so this is what makes the batch size not matter.
    """
    if returned.dtype == pl.Null:
        return original.zip_with(sent.is_null(), original.clear(len(original)))
    if original.dtype == pl.String and returned.dtype == sent.dtype:
        text = format_as_text(returned)
        text = text.str.strip_suffix(".0") if returned.dtype.is_float() else text
        return original.zip_with(returned.eq_missing(sent), text)
    if isinstance(original.dtype, pl.Datetime) and isinstance(returned.dtype, pl.Datetime):
        if returned.dtype.time_zone == (original.dtype.time_zone or "UTC"):
            return _in_own_unit(original, returned if original.dtype.time_zone else returned.dt.replace_time_zone(None))
    elif original.dtype == returned.dtype.base_type() == pl.Duration:
        return _in_own_unit(original, returned)
    elif original.dtype == pl.Enum and returned.dtype == pl.Categorical:
        converted, causes = convert_values(returned.cast(pl.String), original.dtype)
        return converted if causes is None else returned
    return returned


def _in_own_unit(original: pl.Series, returned: pl.Series) -> pl.Series:
    converted = returned.cast(original.dtype, strict=False)
    if not converted.cast(returned.dtype).equals(returned):
        return returned
    # R's times reach to the microsecond.
    is_same = ((converted - original).dt.total_microseconds() == 0).fill_null(False)
    return original.zip_with(is_same, converted)


def same_values(sent: pl.Series, returned: pl.Series) -> tuple[pl.Series, pl.Series] | None:
    """Both columns in one type, if they seem to hold the same values in any order."""
    if returned.dtype == pl.Float64 and sent.dtype.is_numeric():
        sent = sent.cast(pl.Float64)
    elif returned.dtype == pl.Categorical:
        sent, returned = format_as_text(sent), format_as_text(returned)
    elif sent.dtype.is_temporal() and returned.dtype.base_type() == sent.dtype.base_type():
        sent = sent.cast(returned.dtype)
    return (sent, returned) if sent.dtype == returned.dtype and sent.hash().sum() == returned.hash().sum() else None


def places_in(returned: pl.DataFrame, sent: pl.DataFrame) -> pl.Series | None:
    """Where each sent row is among the returned ones, if they are the same rows. Equal rows are paired in any way."""
    places = returned.hash_rows().arg_sort().gather(sent.hash_rows().arg_sort().arg_sort())
    return places if returned[places].equals(sent) else None
