"""Keeps the digits of JSON numbers, which Polars' reader passes through a 64-bit float."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import polars as pl

from rowmill.columns import DataType, match_name, set_columns
from rowmill.connectors.json_limits import STRING
from rowmill.connectors.options import ReadOptions
from rowmill.dtypes import (
    MAX_EXACT_FLOAT_INTEGER,
    NUMBER_MARKER,
    ColumnTypes,
    find_conflicts,
    iterate_leaf_types,
    iterate_leaves,
    map_leaves,
    replace_leaf_types,
    unquote_marked_numbers,
)

_STRING_OR_NUMBER = r'("(?:[^"\\]|\\.)*")|(-?[0-9][-+.0-9eE]*)'
# What Polars makes of a number, an array or an object in a text column.
_FORMATTED_VALUE = r"^(?:-?[0-9]+(?:\.[0-9]+)?$|[\[{])"
# Follows a field's name if its value is neither a string, nor null, nor an array of those.
_OTHER_VALUE = rb'\s*:\s*(?:[^"n\[\s]|\[(?:\s*(?:%s|null)\s*,)*+\s*[^"n\]\s])' % STRING.pattern
# JSON text cannot hold a control character.
_DELIMITER = "\x01"


def choose_source_types(inferred: Mapping[str, DataType], options: ReadOptions) -> ColumnTypes:
    """Return `inferred` with String for each field that `types=` must convert from its text to keep every digit."""
    types = dict(inferred)
    for declared_name, declared in options.types.items():
        name = match_name(declared_name, types)
        if name is None:
            continue
        has_floats = any(leaf.is_float() for leaf in iterate_leaf_types(types[name]))
        is_exact = any(leaf.is_integer() or leaf in (pl.Decimal, pl.String) for leaf in iterate_leaf_types(declared))
        # An inferred struct has the keys of all the objects, which neither JSON text nor a map may gain.
        needs_keys = declared == pl.String or any(pl.Map in pair for pair in find_conflicts(types[name], declared))
        # Only the JSON text tells a nested number from a string, which alone has a decimal comma.
        needs_quotes = options.decimal_comma and declared.is_nested() and pl.String in iterate_leaf_types(types[name])
        if (has_floats and is_exact) or ((needs_keys or needs_quotes) and types[name].is_nested()):
            types[name] = pl.String
    return types


def find_decimal_comma_fields(types: Mapping[str, DataType], options: ReadOptions) -> frozenset[str]:
    """Return the text fields that `decimal_comma=` and `thousands=` apply to. They would misread a decimal point."""
    if not options.decimal_comma:
        return frozenset()
    non_numeric = {match_name(name, types) for name, dtype in options.types.items() if not dtype.is_numeric()}
    return frozenset(name for name, dtype in types.items() if dtype == pl.String and name not in non_numeric)


def restore_number_text(
    rows: pl.DataFrame,
    data: bytes,
    parse: Callable[[bytes, pl.Schema], pl.DataFrame],
    decimal_comma_fields: frozenset[str],
) -> pl.DataFrame:
    """Give the numbers in the text columns of `rows` their text in `data`, the JSON Lines that `parse` has read.

    A number in one of `decimal_comma_fields` gets a decimal comma, like the strings in that field.
    """
    types = {column.name: column.dtype for column in rows.get_columns() if _may_have_numbers_as_text(column, data)}
    if not types:
        return rows
    lines = pl.Series([data.decode()]).str.split("\n").explode(empty_as_null=False)
    # A replacement has no conditionals, so a string is followed by two delimiters with nothing between them.
    delimited = lines.str.replace_all(_STRING_OR_NUMBER, f"${{1}}{_DELIMITER * 2}${{2}}{_DELIMITER}")
    marked = delimited.str.join("\n").item().replace(_DELIMITER * 3, "")
    marked = marked.replace(_DELIMITER * 2, f'"{NUMBER_MARKER}').replace(_DELIMITER, '"')
    text_types = {
        name: replace_leaf_types(dtype, lambda leaf: pl.String if leaf.is_numeric() else leaf)
        for name, dtype in types.items()
    }
    columns = parse(marked.encode(), pl.Schema(text_types)).get_columns()
    columns = [_write_decimal_commas(column) if column.name in decimal_comma_fields else column for column in columns]
    return set_columns(
        rows, [map_leaves(column, _is_string, _remove_markers).cast(types[column.name]) for column in columns]
    )


def may_have_rounded_integers(column: pl.Series) -> bool:
    """Return whether a float at any depth is so large that an integer may have been rounded to it."""
    leaves = iterate_leaves(column, lambda leaf: leaf == pl.Float64)
    return any((floats.abs() >= MAX_EXACT_FLOAT_INTEGER).any() for floats in leaves)


def find_rounded_integer(value: Any, dtype: DataType | None) -> int | None:
    """Return the first integer in a decoded JSON value that a float in `dtype` would round."""
    if type(value) is int:
        return value if dtype == pl.Float64 and abs(value) < 1e300 and float(value) != value else None
    children: list[tuple[Any, DataType | None]] = []
    if isinstance(value, dict) and isinstance(dtype, pl.Struct):
        children = [(value.get(field.name), field.dtype) for field in dtype.fields]
    elif isinstance(value, list) and isinstance(dtype, pl.List):
        children = [(item, dtype.inner) for item in value]
    return next(filter(None, (find_rounded_integer(*child) for child in children)), None)


def _is_string(dtype: DataType) -> bool:
    return dtype == pl.String


def _may_have_numbers_as_text(column: pl.Series, data: bytes) -> bool:
    for text in iterate_leaves(column, _is_string):
        if text.str.contains(_FORMATTED_VALUE).any():
            has_no_escapes = re.fullmatch(r"[\w -]+", text.name, re.ASCII)
            if not has_no_escapes or re.search(b'"%s"%s' % (text.name.encode(), _OTHER_VALUE), data):
                return True
    return False


def _write_decimal_commas(text: pl.Series) -> pl.Series:
    return text.str.replace(rf"^({NUMBER_MARKER}-?[0-9]+)\.", "${1},")


def _remove_markers(text: pl.Series) -> pl.Series:
    return unquote_marked_numbers(text.str.strip_prefix(NUMBER_MARKER))
