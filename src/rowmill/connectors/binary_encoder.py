"""Rows as fixed-width binary records."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from rowmill import arrow as pa
from rowmill.columns import Columns
from rowmill.connectors.layout import Field, Layout
from rowmill.connectors.unfit import first_cause, refuse_unfit, where
from rowmill.dtypes import convert_values, format_as_text
from rowmill.errors import JobError


class BinaryEncoder:
    def __init__(self, layout: Layout, schema: pl.Schema, output: str) -> None:
        self._record, self._output = layout.record, output
        self._fields = {Columns(schema).find(field.name): field for field in layout.columns}
        for name, field in self._fields.items():
            if not _may_hold(field, schema[name]):
                raise JobError(f"Column {name!r} has type {schema[name]}, which a field of {field.dtype} cannot hold.")

    def check(self, rows: pl.DataFrame) -> pl.Series | None:
        return first_cause(_fit(rows[name], field).causes for name, field in self._fields.items())

    def encode(self, rows: pl.DataFrame) -> bytes:
        records = np.zeros(rows.height, self._record)
        for name, field in self._fields.items():
            fitted = _fit(rows[name], field)
            refuse_unfit(fitted.causes, self._output)
            is_bytes = fitted.values.dtype == pl.Binary
            records[field.name] = _padded(fitted.values, field.count or 0) if is_bytes else fitted.values.to_numpy()
        return records.tobytes()


@dataclass(frozen=True)
class _Fitted:
    values: pl.Series
    causes: pl.Series | None


def _may_hold(field: Field, dtype: pl.DataType) -> bool:
    if field.kind == "text":
        return dtype != pl.Object
    if field.kind == "bytes":
        return dtype in (pl.Binary, pl.Null)
    if dtype in (pl.String, pl.Null):
        return True
    if isinstance(dtype, pl.List | pl.Array):
        return bool(field.count) and (dtype.inner.is_numeric() or dtype.inner == pl.Boolean)
    return not field.count and (dtype.is_numeric() or dtype == pl.Boolean)


def _fit(values: pl.Series, field: Field) -> _Fitted:
    column = f"column {values.name!r}"
    if field.kind == "text":
        text = format_as_text(values).fill_null("")
        long = where(text.str.len_bytes() > field.count, f"{column} is longer than its field of {field.count} bytes")
        ended = where(text.str.contains("\0", literal=True), f"{column} holds a zero byte, which would end its text")
        return _Fitted(text.cast(pl.Binary), first_cause([long, ended]))
    if field.kind == "bytes":
        values = values.cast(pl.Binary)
        return _Fitted(values, where(values.bin.size().ne_missing(field.count), f"{column} is not {field.count} bytes"))
    if isinstance(field.dtype, pl.Array):
        return _fit_vectors(values, field.dtype)
    return _fit_numbers(values, field.dtype)


def _fit_numbers(values: pl.Series, dtype: pl.DataType) -> _Fitted:
    numbers, causes = convert_values(values, dtype)
    column = f"column {values.name!r}"
    found = [causes, where(numbers.is_null(), f"{column} is null, which a binary field cannot hold. Use fill_null")]
    if dtype == pl.Float32 and (infinite := numbers.is_infinite()).any():
        found.append(
            where(infinite & convert_values(values, pl.Float64())[0].is_finite(), f"{column} overflows float32")
        )
    if dtype == pl.Boolean and values.dtype.is_numeric():
        found.append(where((values != 0) & (values != 1), f"{column} is neither 0 nor 1"))
    return _Fitted(numbers, first_cause(found))


def _fit_vectors(values: pl.Series, dtype: pl.Array) -> _Fitted:
    inner = pl.Series(dtype=dtype.inner).dtype
    lists = (
        convert_values(values, pl.List(pl.Float64 if inner.is_float() else inner))[0]
        if values.dtype == pl.String
        else values
    )
    if not isinstance(lists.dtype, pl.List):
        lists = lists.arr.to_list() if isinstance(lists.dtype, pl.Array) else lists.cast(pl.List(inner))
    unfit = lists.list.len().ne_missing(dtype.size).to_numpy().copy()
    elements = _fit_numbers(lists.filter(~unfit).explode(empty_as_null=False), inner)
    if elements.causes is not None:
        unfit[~unfit] = elements.causes.is_not_null().to_numpy().reshape(-1, dtype.size).any(axis=1)
    cause = f"column {values.name!r} is not {dtype.size} values of type {inner}"
    return _Fitted(elements.values.reshape((-1, dtype.size)), where(pl.Series(unfit), cause))


def _padded(values: pl.Series, width: int) -> NDArray[Any]:
    """One row of `width` bytes for each value, filled up with zeros."""
    array = values.rechunk().to_arrow(compat_level=pl.CompatLevel.oldest()).cast(pa.large_binary())
    ends = np.frombuffer(array.buffers()[1], np.int64)[array.offset : array.offset + len(array) + 1]
    cells = np.zeros((len(array), width), np.uint8)
    cells[np.arange(width) < np.diff(ends)[:, None]] = np.frombuffer(array.buffers()[2], np.uint8)[ends[0] : ends[-1]]
    return cells
