"""Compares two columns by value, whatever their types."""

import polars as pl

from rowmill.dtypes.conversion import cast_losslessly
from rowmill.dtypes.nested import flatten_lists, get_fields, make_nulls, set_nulls, split_into_lists
from rowmill.dtypes.promotion import is_text
from rowmill.dtypes.text import format_as_text, is_formattable

_JSON_NUMBER = r"^(-?(0|[1-9]\d*)(\.\d+)?([eE][-+]?\d+)?|NaN|-?Infinity)$"
_JSON_BOOLEAN = "^(true|false)$"


def find_differences(first: pl.Series, second: pl.Series, *, is_untyped: bool = False) -> pl.Series:
    """Return which pairs of values differ. Null equals null, and NaN equals NaN.

    Text equals the value that it parses to. A number or a boolean must be written as in JSON, so `007` differs from 7,
    unless `is_untyped` says that the text is from a delimited file and so is parsed as `types=` would parse it.
    """
    if first.dtype == second.dtype:
        return first.ne_missing(second)
    if is_text(first.dtype) != is_text(second.dtype):
        text, values = (first, second) if is_text(first.dtype) else (second, first)
        return _compare_with_text(values, text.cast(pl.String), is_untyped)
    if isinstance(first.dtype, pl.Struct) and isinstance(second.dtype, pl.Struct):
        return _compare_structs(first, second)
    if all(isinstance(values.dtype, pl.List | pl.Array | pl.Map) for values in (first, second)):
        return _compare_lists(first, second)
    if first.dtype.is_decimal() and second.dtype.is_float():
        return find_differences(second, first)  # The result must not depend on the order.
    converted, lost = cast_losslessly(first, second.dtype)
    differences = converted.ne_missing(second)
    return differences if lost is None else differences | lost


def _compare_with_text(values: pl.Series, text: pl.Series, is_untyped: bool) -> pl.Series:
    parsed, lost = cast_losslessly(text, values.dtype, declared=True)
    differences = parsed.ne_missing(values)
    if lost is not None:
        differences |= lost
    if not is_untyped:
        differences |= text.is_null() != values.is_null()
        if values.dtype.is_numeric() or values.dtype == pl.Boolean:
            pattern = _JSON_BOOLEAN if values.dtype == pl.Boolean else _JSON_NUMBER
            differences |= ~text.str.contains(pattern).fill_null(True)
    if differences.any() and is_formattable(values):
        differences &= format_as_text(values).ne_missing(text)
    return differences


def _compare_structs(first: pl.Series, second: pl.Series) -> pl.Series:
    """A field that one side lacks is compared as null."""
    first_fields = get_fields(first)
    second_fields = get_fields(second)
    absent = make_nulls(pl.Null, len(first))
    differences = first.is_null() != second.is_null()
    for name in first_fields | second_fields:
        differences |= find_differences(first_fields.get(name, absent), second_fields.get(name, absent))
    return differences


def _compare_lists(first: pl.Series, second: pl.Series) -> pl.Series:
    differences = flatten_lists(first)[1].ne_missing(flatten_lists(second)[1])
    first_items, lengths = flatten_lists(set_nulls(first, differences))
    second_items, _ = flatten_lists(set_nulls(second, differences))
    item_differences = split_into_lists(find_differences(first_items, second_items), lengths)
    return differences | item_differences.list.any().fill_null(False)
