"""The fields of a fixed-width binary record."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from rowmill.connectors.text_stream import MAX_RECORD_BYTES, RECORD_TOO_LONG
from rowmill.errors import JobError, one_of

_NUMBERS: dict[str, pl.DataType] = {
    "int8": pl.Int8(),
    "int16": pl.Int16(),
    "int32": pl.Int32(),
    "int64": pl.Int64(),
    "uint8": pl.UInt8(),
    "uint16": pl.UInt16(),
    "uint32": pl.UInt32(),
    "uint64": pl.UInt64(),
    "float32": pl.Float32(),
    "float64": pl.Float64(),
    "bool": pl.Boolean(),
}
_SIZED = ("text", "bytes", "pad")
_FIELD = re.compile(r"(?P<kind>[a-z]+\d*)(?::(?P<count>[1-9]\d{0,11}))?")


@dataclass(frozen=True)
class Field:
    name: str
    kind: str
    # Bytes for text, bytes and padding. For a number, the length of a vector of them, or None for one.
    count: int | None

    @property
    def dtype(self) -> pl.DataType:
        if self.kind in _SIZED:
            return pl.String() if self.kind == "text" else pl.Binary()
        return pl.Array(_NUMBERS[self.kind], self.count) if self.count else _NUMBERS[self.kind]

    @property
    def element(self) -> np.dtype[Any]:
        return np.dtype("uint8" if self.kind in (*_SIZED, "bool") else self.kind)


@dataclass(frozen=True)
class Layout:
    fields: tuple[Field, ...]
    byte_order: str

    @property
    def columns(self) -> list[Field]:
        return [field for field in self.fields if field.kind != "pad"]

    @property
    def size(self) -> int:
        return sum(field.element.itemsize * (field.count or 1) for field in self.fields)

    @property
    def record(self) -> np.dtype[Any]:
        order: Any = self.byte_order
        return np.dtype([(f.name, f.element.newbyteorder(order), (f.count,) if f.count else ()) for f in self.fields])


def as_layout(fields: Mapping[str, Any] | None, byte_order: str) -> Layout | None:
    one_of("byte_order", byte_order, ["little", "big"])
    if fields is None:
        return None
    if not isinstance(fields, Mapping) or not all(isinstance(name, str) and name for name in fields):
        raise JobError('layout= maps names to fields, as in layout={"id": "int32", "name": "text:20"}.')
    layout = Layout(tuple(_field(name, str(spelled)) for name, spelled in fields.items()), byte_order)
    if not layout.columns:
        raise JobError("layout= needs at least one field that is not padding.")
    if layout.size > MAX_RECORD_BYTES:
        raise JobError(f"layout=: {RECORD_TOO_LONG}.")
    return layout


def _field(name: str, spelled: str) -> Field:
    found = _FIELD.fullmatch(spelled.strip().lower())
    if not found or not (found["kind"] in _NUMBERS or (found["kind"] in _SIZED and found["count"])):
        raise JobError(
            f"layout= gives {name!r} the field {spelled!r}. A field is {', '.join(_NUMBERS)}, a vector such as "
            "float32:128, or text:N, bytes:N or pad:N with N bytes."
        )
    return Field(name, found["kind"], int(found["count"]) if found["count"] else None)
