"""Rserve's encoding of R values (QAP1), as far as plain vectors, lists and calls go.

No value has attributes. Classes and names travel as plain vectors, which columns.R puts together and takes apart.
"""

import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

# A value as the pieces to send, so that a column goes to the socket without being copied.
Encoded = list[bytes | memoryview]

_NULL, _LIST, _SYMBOL, _CALL = 0, 16, 19, 22
_INTEGERS, _DOUBLES, _STRINGS, _LOGICALS, _RAW = 32, 33, 34, 36, 37
_LARGE = 64
_LARGEST_SMALL = 0xFFFFF0
_NA_STRING = b"\xff"
NA_LOGICAL = 2
# Keeps the functions that walk a value within Python's limit on recursion.
_MOST_LEVELS = 200


def size_of(pieces: Encoded) -> int:
    return sum(map(len, pieces))


def tagged(kind: int, pieces: Encoded, padding: bytes = b"\0") -> Encoded:
    """The pieces behind a header of their kind and size, filled up to whole words."""
    size = size_of(pieces)
    fill = padding * (-size % 4)
    size += len(fill)
    is_large = size > _LARGEST_SMALL
    header = struct.pack("<Q", size << 8 | kind | _LARGE) if is_large else struct.pack("<I", size << 8 | kind)
    return [header, *pieces, fill]


def null() -> Encoded:
    return tagged(_NULL, [])


def doubles(values: NDArray[Any]) -> Encoded:
    return tagged(_DOUBLES, [_bytes_of(values, "<f8")])


def integers(values: NDArray[Any]) -> Encoded:
    return tagged(_INTEGERS, [_bytes_of(values, "<i4")])


def logicals(values: NDArray[Any]) -> Encoded:
    return tagged(_LOGICALS, [struct.pack("<I", len(values)), _bytes_of(values, "u1")])


def raw(data: bytes | memoryview) -> Encoded:
    return tagged(_RAW, [struct.pack("<I", len(data)), data])


def texts(*values: str) -> Encoded:
    """A few strings. Like those of `strings`, they must not hold a zero byte."""
    return tagged(_STRINGS, [b"".join(value.encode() + b"\0" for value in values)], b"\1")


def strings(values: pl.Series) -> Encoded:
    ended = (values + "\0").cast(pl.Binary).fill_null(_NA_STRING + b"\0")
    return tagged(_STRINGS, [joined(ended)], b"\1")


def joined(values: pl.Series) -> memoryview:
    """The bytes of a binary column without nulls, end to end."""
    array = values.rechunk().to_arrow(compat_level=pl.CompatLevel.oldest())
    offsets = np.frombuffer(array.buffers()[1], np.int64)
    return memoryview(array.buffers()[2] or b"")[offsets[array.offset] : offsets[array.offset + len(array)]].cast("B")


def group(*items: Encoded) -> Encoded:
    """An R list."""
    return tagged(_LIST, [piece for item in items for piece in item])


def call(function: str, arguments: Sequence[Encoded]) -> Encoded:
    """A call with values for arguments. Nothing in them is ever parsed as code."""
    symbol = tagged(_SYMBOL, [function.encode() + b"\0"])
    return tagged(_CALL, [*symbol, *(piece for argument in arguments for piece in argument)])


def untag(data: memoryview) -> tuple[int, memoryview, memoryview]:
    """The kind and content of the first value, and what follows it. Like `decode`, it may raise ValueError."""
    start = 8 if data and data[0] & _LARGE else 4
    end = start + int.from_bytes(data[1:start], "little")
    if end > len(data):
        raise ValueError("a value is cut short")
    return data[0] & ~_LARGE, data[start:end], data[end:]


def decode(kind: int, content: memoryview, level: int = 0) -> Any:
    """None, a list, a NumPy array (uint8 for logicals), a binary Series for strings, or a memoryview for raw."""
    if level > _MOST_LEVELS:
        raise ValueError(f"its lists are nested more than {_MOST_LEVELS} deep")
    if kind == _LIST:
        items = []
        while content:
            item_kind, item, content = untag(content)
            items.append(decode(item_kind, item, level + 1))
        return items
    if kind in (_DOUBLES, _INTEGERS):
        # Values are aligned to four bytes only, and Polars needs eight.
        return np.require(np.frombuffer(content, "<f8" if kind == _DOUBLES else "<i4"), requirements="A")
    if kind in (_LOGICALS, _RAW):
        if (end := 4 + int.from_bytes(content[:4], "little")) > len(content):
            raise ValueError("a vector is cut short")
        values = content[4:end]
        return values if kind == _RAW else np.frombuffer(values, np.uint8)
    if kind == _STRINGS:
        return _decode_strings(content)
    if kind == _NULL:
        return None
    raise ValueError(f"it holds a value of kind {kind}")


def _decode_strings(content: memoryview) -> pl.Series:
    *values, _padding = bytes(content).split(b"\0")
    return pl.Series(values=[None if value == _NA_STRING else value for value in values], dtype=pl.Binary)


def _bytes_of(values: NDArray[Any], dtype: str) -> memoryview:
    return np.ascontiguousarray(values, dtype).view(np.uint8).data
