"""Columns from what columns.R has packed. A value that no column can hold raises RowFailure."""

from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from rowmill.dtypes import split_into_lists
from rowmill.protocols import RowFailure
from rowmill.r import wire
from rowmill.r.replies import packed_length
from rowmill.r.to_r import NA_INTEGER, NA_INTEGER64, NA_PAYLOAD

_MICROSECONDS = 10**6
# A column's name, then the names of struct fields inside it, with None for the items of a list.
Place = tuple[str | None, ...]
_SINGLE, _LIST, _RECORD = "a single value", "several values", "a named list"


class Shapes:
    """Whether each place in the results holds single values, lists or records.

    R cannot tell a scalar from a vector of one. So a declared type decides or else the first value does, for the whole
    run: that keeps the answer independent of the batch size.
    """

    def __init__(self) -> None:
        self._known: dict[Place, str] = {}

    def declare(self, place: Place, dtype: Any) -> None:
        if isinstance(dtype, pl.List | pl.Array):
            self._known[place] = _LIST
            self.declare((*place, None), dtype.inner)
        elif isinstance(dtype, pl.Struct):
            for field in dtype.fields:
                self.declare((*place, field.name), field.dtype)

    def decide(self, place: Place, found: str) -> str:
        return self._known.setdefault(place, found)

    def require(self, place: Place, found: str) -> None:
        if (known := self.decide(place, found)) != found:
            name = "$".join(part for part in place if part is not None)
            raise RowFailure(
                f"R gave {found} for {name!r}, and {known} for an earlier row. If it is a list, declare it with "
                "returns= or wrap it in I()"
            )


def text_of(values: pl.Series) -> pl.Series:
    try:
        return values.cast(pl.String)
    except pl.exceptions.PolarsError:
        raise RowFailure("R gave text that is not valid UTF-8") from None


@np.errstate(invalid="ignore")  # NA is a signalling NaN.
def unpack_column(packed: Any, place: Place, shapes: Shapes) -> pl.Series:
    if packed_length(packed) is None:
        raise RowFailure(
            f"R gave a malformed value for {place[0]!r}, such as a factor with a code beyond its levels or a data "
            "frame with columns of different lengths"
        )
    return _column(packed, place, shapes)


def _column(packed: Any, place: Place, shapes: Shapes) -> pl.Series:
    if not isinstance(packed, list):
        return _vector(packed)
    kind, *parts = packed
    match kind.item():
        case b"factor":
            return text_of(parts[1]).gather(_vector(parts[0]) - 1).cast(pl.Categorical)
        case b"integer64":
            return _with_nulls(parts[0].view(np.int64), parts[0].view(np.int64) == NA_INTEGER64)
        case b"date":
            return _ticks(np.floor(parts[0]), 1, 2**31).cast(pl.Int32).cast(pl.Date)
        case b"datetime":
            return _in_zone(_ticks(parts[0], _MICROSECONDS), text_of(parts[1]).item() or "UTC")
        case b"duration":
            return _ticks(parts[0], _MICROSECONDS).cast(pl.Duration("us"))
        case b"time":
            if ((parts[0] < 0) | (parts[0] >= 86400)).any():
                raise RowFailure("R gave a time of day that is not within a day")
            return _ticks(parts[0], 10**9).cast(pl.Time)
        case b"binary":
            return split_into_lists(pl.Series(np.frombuffer(parts[0], np.uint8)), _vector(parts[1])).cast(pl.Binary)
        case b"struct":
            return _records(text_of(parts[0]).to_list(), parts[1], parts[2] == 1, place, shapes)
        case other:
            return _cells(parts[0], parts[1], other == b"list", place, shapes)


def _vector(values: Any) -> pl.Series:
    if isinstance(values, pl.Series):
        return text_of(values)
    if values.dtype == np.int32:
        return _with_nulls(values, values == NA_INTEGER)
    if values.dtype == np.float64:
        return _with_nulls(values, np.isnan(values) & (values.view(np.uint32)[::2] == NA_PAYLOAD))
    absent = values == wire.NA_LOGICAL
    # A bare NA is logical in R, whatever it stands for.
    return _nulls(len(values)) if absent.all() else _with_nulls(values == 1, absent)


def _nulls(rows: int) -> pl.Series:
    return pl.Series(dtype=pl.Null).extend_constant(None, rows)


def _with_nulls(values: NDArray[Any], absent: NDArray[np.bool_]) -> pl.Series:
    return pl.Series(values).set(pl.Series(absent), None) if absent.any() else pl.Series(values)


def _ticks(values: NDArray[np.float64], unit: int, limit: int = 8 * 10**18) -> pl.Series:
    absent = np.isnan(values)
    values = np.where(absent, 0, values)
    if (np.abs(values) >= limit / unit).any():
        raise RowFailure("R gave a date or a time that is infinite or out of range")
    whole = np.floor(values)
    return _with_nulls(whole.astype(np.int64) * unit + np.rint((values - whole) * unit).astype(np.int64), absent)


def _in_zone(ticks: pl.Series, zone: str) -> pl.Series:
    instants = ticks.cast(pl.Datetime("us", "UTC"))
    try:
        return instants.dt.convert_time_zone(zone)
    except pl.exceptions.PolarsError:  # R also takes zones such as "EST5". The instants are the same.
        return instants


def _records(names: list[str], fields: list[Any], absent: NDArray[np.bool_], place: Place, shapes: Shapes) -> pl.Series:
    if not names:
        return _nulls(len(absent))
    shapes.require(place, _RECORD)
    if len(set(names)) < len(names):
        raise RowFailure(f"R gave a data frame with a name twice: {names}")
    columns = {name: _column(field, (*place, name), shapes) for name, field in zip(names, fields, strict=True)}
    return _where_present(pl.DataFrame(columns).to_struct().filter(pl.Series(~absent)), ~absent)


def _cells(packed: Any, sizes: NDArray[np.int32], are_lists: bool, place: Place, shapes: Shapes) -> pl.Series:
    absent = sizes == NA_INTEGER
    sizes = np.where(absent, 0, sizes)
    if absent.all():
        return _nulls(len(sizes))
    values = _column(packed, (*place, None), shapes)
    if not are_lists:
        is_one = sizes == 1
        # A lone NA says nothing about the shape.
        telling = ~absent
        telling[is_one] = values.is_not_null().to_numpy()[np.cumsum(sizes)[is_one] - 1]
        if not telling.any():
            return _nulls(len(sizes))
        if shapes.decide(place, _SINGLE if is_one[telling.argmax()] else _LIST) != _LIST:
            shapes.require(place, _LIST if (sizes > 1).any() else _SINGLE)
            return _where_present(values, is_one)
        values, absent, sizes = values.filter(pl.Series(np.repeat(telling, sizes))), ~telling, sizes * telling
    shapes.require(place, _LIST)
    return split_into_lists(values, _with_nulls(sizes, absent))


def _where_present(values: pl.Series, present: NDArray[np.bool_]) -> pl.Series:
    """The values in the places that are present, and nulls between them."""
    return values if present.all() else values.gather(_with_nulls(np.cumsum(present) - present, ~present))
