"""Columns and Python values, packed as columns.R unpacks them. A value that R cannot hold raises RowFailure."""

import datetime
import decimal
from collections.abc import Mapping
from typing import Any

import numpy as np
import polars as pl

from rowmill.protocols import RowFailure
from rowmill.r import wire
from rowmill.r.wire import Encoded

# R keeps a missing value as one of each type's bit patterns.
NA_INTEGER = -(2**31)
NA_INTEGER64 = -(2**63)
NA_PAYLOAD = 1954
_NA_DOUBLE = 0x7FF0000000000000 | NA_PAYLOAD
LARGEST_EXACT = 2**53
TICKS_A_SECOND = {"ms": 10**3, "us": 10**6, "ns": 10**9}
_FIT_INTEGER = (pl.Int8, pl.Int16, pl.Int32, pl.UInt8, pl.UInt16)
_SCALARS = (bool, int, float, str, datetime.datetime, datetime.date, datetime.time, datetime.timedelta, decimal.Decimal)


def pack_column(values: pl.Series, column: str) -> Encoded:
    """`column` names the values in messages."""
    dtype = values.dtype
    if dtype.is_float():
        return _doubles(values.cast(pl.Float64))
    if dtype.is_numeric():
        return _exact_numbers(values, column)
    if dtype in (pl.Boolean, pl.Null):
        return wire.logicals(values.cast(pl.UInt8).fill_null(wire.NA_LOGICAL).to_numpy())
    if dtype == pl.String:
        return _strings(values, column)
    if dtype in (pl.Categorical, pl.Enum):
        # A Categorical knows the categories of every column in the process, so only those present become levels.
        levels = dtype.categories if isinstance(dtype, pl.Enum) else values.unique().drop_nulls().cast(pl.String).sort()
        codes = values.cast(pl.String).cast(pl.Enum(levels)).to_physical().cast(pl.Int32) + 1
        return _kind("factor", _integers(codes), _strings(levels, column))
    if dtype.is_temporal():
        return _temporal(values)
    if dtype == pl.Binary:
        return _kind("list", wire.raw(wire.joined(values.fill_null(b""))), _integers(values.bin.size()))
    if isinstance(dtype, pl.Array):
        return pack_column(values.arr.to_list(), column)
    if isinstance(dtype, pl.List):
        items = values.list.explode(empty_as_null=False, keep_nulls=False)
        return _kind("list", pack_column(items, column), _integers(values.list.len()))
    if isinstance(dtype, pl.Struct):
        fields = [pack_column(field, column) for field in values.struct.unnest()]
        return _kind("struct", names(values.struct.fields), wire.group(*fields), pack_column(values.is_null(), column))
    raise RowFailure(f"column {column!r} is of type {dtype}, which R has nothing for. Leave it out with columns=")


def pack_integer64(values: pl.Series, column: str) -> Encoded:
    if (values == NA_INTEGER64).any():
        raise RowFailure(f"column {column!r} holds {NA_INTEGER64}, which is integer64's mark for NA")
    return _kind("integer64", wire.doubles(values.fill_null(NA_INTEGER64).to_numpy().view(np.float64)))


def pack_value(value: Any, name: str) -> Encoded:
    """A dict becomes a named list, a list of like scalars a vector, any other list a list, and a table a data frame."""
    if value is None:
        return wire.null()
    if isinstance(value, bytes):
        return wire.raw(value)
    if isinstance(value, Mapping):
        items = [pack_value(item, name) for item in value.values()]
        return _kind("record", names([str(key) for key in value]), wire.group(*items))
    if isinstance(value, np.ndarray) and value.ndim > 1:
        return _kind("matrix", pack_value(value.ravel("F"), name), wire.integers(np.array(value.shape)))
    if isinstance(value, np.generic) or (isinstance(value, np.ndarray) and not value.ndim):
        return pack_value(value.item(), name)
    if isinstance(value, np.ndarray) or hasattr(value, "__arrow_c_stream__"):
        is_table = hasattr(value, "columns")
        return pack_column(pl.DataFrame(value).to_struct() if is_table else pl.Series(value), name)
    if isinstance(value, _SCALARS):
        return pack_column(pl.Series([value]), name)
    if not isinstance(value, list | tuple | range):
        raise RowFailure(f"R has nothing for a value of type {type(value).__name__}")
    kinds = {_scalar_kind(item) for item in value if item is not None}
    if kinds == {int, float}:
        pack_value([item for item in value if isinstance(item, int)], name)  # Refuses those that would be rounded.
        return pack_column(pl.Series([item if item is None else float(item) for item in value]), name)
    if len(kinds) == 1 and None not in kinds:
        return pack_column(pl.Series(list(value)), name)
    return _kind("items", wire.group(*(pack_value(item, name) for item in value)))


def names(given: list[str]) -> Encoded:
    if any("\0" in name for name in given):
        raise RowFailure("a name holds a zero byte, which R's text cannot")
    return wire.texts(*given)


def _scalar_kind(item: Any) -> type | None:
    item = item.item() if isinstance(item, np.generic) else item
    return next((kind for kind in _SCALARS if isinstance(item, kind)), None)


def _kind(kind: str, *parts: Encoded) -> Encoded:
    return wire.group(wire.texts(kind), *parts)


def _integers(values: pl.Series) -> Encoded:
    return wire.integers(values.cast(pl.Int32).fill_null(NA_INTEGER).to_numpy())


def _doubles(values: pl.Series) -> Encoded:
    numbers = values.to_numpy()
    if len(numbers) and np.isnan(numbers.max()):
        numbers = np.where(np.isnan(numbers), np.nan, numbers)  # Some NaN may have the payload of NA.
        numbers.view(np.uint64)[values.is_null().to_numpy()] = _NA_DOUBLE
    return wire.doubles(numbers)


def _exact_numbers(values: pl.Series, column: str) -> Encoded:
    if values.dtype in _FIT_INTEGER and values.min() != NA_INTEGER:
        return _integers(values)
    for extreme in (values.min(), values.max()):
        if isinstance(extreme, int | decimal.Decimal) and not -LARGEST_EXACT <= extreme <= LARGEST_EXACT:
            raise RowFailure(too_large(column, str(extreme)))
    return _doubles(values.cast(pl.Float64))


def too_large(column: str, number: str) -> str:
    return (
        f"column {column!r} holds {number}, which R's numbers would round. Give r_function types= (--r-types) with "
        "'character' or 'integer64' for that column, or leave it out with columns= (--columns)"
    )


def _strings(values: pl.Series, column: str) -> Encoded:
    if values.str.contains("\0", literal=True).any():
        raise RowFailure(f"column {column!r} holds a zero byte, which R's text cannot")
    return wire.strings(values)


def _temporal(values: pl.Series) -> Encoded:
    dtype, ticks = values.dtype, values.to_physical()
    if dtype == pl.Date:
        return _kind("date", _doubles(ticks.cast(pl.Float64)))
    unit = TICKS_A_SECOND[getattr(dtype, "time_unit", "ns")]
    # Whole seconds and their fraction apart, since the ticks alone may not fit a double.
    seconds = _doubles((ticks // unit).cast(pl.Float64) + pl.Series((ticks % unit).to_numpy() / unit))
    if isinstance(dtype, pl.Datetime):
        return _kind("datetime", seconds, wire.texts(dtype.time_zone or "UTC"))
    return _kind("time" if dtype == pl.Time else "duration", seconds)
