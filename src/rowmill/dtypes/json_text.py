"""Splits JSON text into its items or fields, one level at a time. Every number keeps its digits."""

import json
from collections.abc import Iterable
from typing import Any, NamedTuple

import polars as pl


class _NumberLiteral(str):
    __slots__ = ()


_INVALID = object()
_DECODER = json.JSONDecoder(parse_float=_NumberLiteral, parse_int=_NumberLiteral, parse_constant=_NumberLiteral)


class JsonArrays(NamedTuple):
    items: list[Any]
    # Null for a value that is not an array.
    lengths: pl.Series


def decode_json_values(text: pl.Series) -> list[Any]:
    """Decode each value to Python objects. Invalid JSON gives an object that is neither null nor a container."""
    return [None if value is None else _decode_value(value) for value in text]


def split_json_arrays(values: list[Any]) -> JsonArrays:
    items = [item for value in values if isinstance(value, list) for item in value]
    return JsonArrays(
        items, pl.Series([len(value) if isinstance(value, list) else None for value in values], dtype=pl.Int64)
    )


def format_json_leaves(values: Iterable[Any]) -> pl.Series:
    """Return strings and numbers as their text, and other values as JSON."""
    texts = [value if value is None or isinstance(value, str) else _encode_value(value) for value in values]
    return pl.Series([None if text is None else str(text) for text in texts], dtype=pl.String)


def write_decimal_commas(values: Iterable[Any]) -> list[Any]:
    """Return `values` with each JSON number as text with a decimal comma."""
    return [value.replace(".", ",") if isinstance(value, _NumberLiteral) else value for value in values]


def _decode_value(text: str) -> Any:
    try:
        value = _DECODER.decode(text)
        if "\\u" in text:  # An unpaired surrogate is not valid UTF-8.
            _encode_value(value).encode()
    except ValueError, RecursionError:
        return _INVALID
    return value


def _encode_value(value: Any) -> str:
    """The separators are those of Polars' JSON reader, which formats an object in a text column."""
    if isinstance(value, _NumberLiteral):
        return value
    if isinstance(value, list):
        return f"[{', '.join(map(_encode_value, value))}]"
    if isinstance(value, dict):
        return f"{{{', '.join(f'{_encode_value(name)}: {_encode_value(item)}' for name, item in value.items())}}}"
    return json.dumps(value, ensure_ascii=False)
