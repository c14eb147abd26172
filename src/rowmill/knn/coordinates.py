"""Turns columns, arrays and .npy files into points."""

import os
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from rowmill.columns import Columns
from rowmill.dtypes import convert_values, replace_leaf_types
from rowmill.errors import InputError, JobError, first_line
from rowmill.knn.lane_kernels import Array
from rowmill.knn.metrics import INVALID, Metric
from rowmill.knn.points import Points

# The column that holds the rows of an array.
VECTOR = "vector"
_MOST_POINTS = 2**31 - 64


@dataclass(frozen=True)
class Coordinates:
    """The columns of a table that hold its points: one for each axis, or one of lists."""

    names: tuple[str, ...]
    listed: bool
    dimensions: int

    @classmethod
    def of_reference(cls, names: tuple[str, ...], frame: pl.DataFrame, columns: Columns) -> Coordinates:
        """The first list sets the length that all must have."""
        names = _find(names, columns)
        given = frame[names[0]]
        if given.dtype == pl.String and len(names) == 1:
            given = given[given.str.contains(r"^\s*\[\s*[^\s\]]").arg_true().head(1)]
            given = convert_values(given, pl.List(pl.Float64))[0] if len(given) else given
        if isinstance(given.dtype, pl.Array):
            return cls(names, True, given.dtype.size)
        if isinstance(given.dtype, pl.List):
            lengths = given.list.len()
            return cls(names, True, next(iter(lengths.filter(lengths > 0).head(1)), 1))
        return cls(names, False, len(names))

    def for_queries(self, names: tuple[str, ...], columns: Columns, *, any_size: bool) -> Coordinates:
        """The columns of the queries that match these of the reference. An empty reference has `any_size`."""
        names = _find(names, columns)
        dtype = columns.schema[names[0]]
        listed = dtype.is_nested() or (len(names) == 1 and dtype == pl.String and (self.listed or self.dimensions > 1))
        size = dtype.size if isinstance(dtype, pl.Array) else self.dimensions if listed else len(names)
        if size != self.dimensions and not any_size:
            raise JobError(f"The reference has {self.dimensions} coordinates, and {list(names)} give {size}.")
        return Coordinates(names, listed, size)

    def read(self, frame: pl.DataFrame, metric: Metric) -> tuple[Points, pl.Series | None]:
        """The points, and a cause for each bad row if there are any. Bad and missing points take no part."""
        values, causes = self._read_lists(frame[self.names[0]]) if self.listed else self._read_columns(frame)
        points, invalid = as_points(values, metric)
        if len(invalid):
            faults = [metric.fault(point) for point in values[invalid]]
            causes.append(pl.repeat(None, len(values), dtype=pl.String, eager=True).scatter(invalid, faults))
        return points, pl.select(pl.coalesce(causes)).to_series() if causes else None

    def _read_columns(self, frame: pl.DataFrame) -> tuple[Array, list[pl.Series]]:
        given = [frame[name] for name in self.names]
        dtype = pl.Float32() if all(column.dtype == pl.Float32 for column in given) else pl.Float64()
        converted = [_convert_coordinates(column, dtype) for column in given]
        values = pl.DataFrame([numbers for numbers, _ in converted]).to_numpy(order="c")
        return values, [causes for _, causes in converted if causes is not None]

    def _read_lists(self, lists: pl.Series) -> tuple[Array, list[pl.Series]]:
        inner = pl.Float32() if getattr(lists.dtype, "inner", None) == pl.Float32 else pl.Float64()
        causes = []
        if not isinstance(lists.dtype, pl.Array):
            lists, unreadable = _convert_coordinates(lists, pl.List(inner))
            causes += [] if unreadable is None else [unreadable]
            length = pl.lit(lists).list.len()
            if (lists.list.len() != self.dimensions).any():
                found = pl.format("{} holds {} numbers", pl.lit(f"column {lists.name!r}"), length)
                wrong = pl.when((length != self.dimensions) & (length > 0)).then(found + f", not {self.dimensions}")
                causes += [cause for cause in pl.select(wrong) if cause.count()]
                lists = pl.select(pl.when(length == self.dimensions).then(lists)).to_series()
        arrays = lists.cast(pl.Array(inner, self.dimensions))
        if arrays.has_nulls():  # What lies under a null is not defined.
            values = np.full((len(arrays), self.dimensions), np.nan, np.float32 if inner == pl.Float32 else np.float64)
            values[arrays.is_not_null().to_numpy()] = arrays.drop_nulls().to_numpy()
            return values, causes
        return np.ascontiguousarray(arrays.to_numpy()).reshape(len(arrays), self.dimensions), causes


def _convert_coordinates(values: pl.Series, dtype: pl.DataType) -> tuple[pl.Series, pl.Series | None]:
    """Distances are computed in float64, so an integer coordinate is rounded to it."""
    rounded = values.cast(replace_leaf_types(values.dtype, lambda leaf: pl.Float64 if leaf.is_integer() else leaf))
    converted, causes = convert_values(rounded, dtype)
    if causes is None or values.dtype != pl.String:
        return converted, causes
    return convert_values(values.str.replace_all(r"((?:^|[\[,\s])[-+]?\d{16,})\b(?:\.(\d*))?", "${1}.${2}0"), dtype)


def _find(names: tuple[str, ...], columns: Columns) -> tuple[str, ...]:
    found = tuple(columns.find_all(names))
    for name in found:
        dtype = columns.schema[name]
        if isinstance(dtype, pl.List | pl.Array) and len(found) == 1:
            usable = dtype.inner.is_numeric() or dtype.inner == pl.Null
        else:
            usable = dtype.is_numeric() or dtype in (pl.String, pl.Boolean, pl.Null)
        if not usable:
            raise JobError(f"Column {name!r} is of type {dtype}. Coordinates are columns of numbers, or one of lists.")
    return found


def as_points(values: Array, metric: Metric) -> tuple[Points, Array]:
    """The points, and the rows whose coordinates the metric refuses."""
    states = metric.inspect(values)
    if states is None:
        return Points(values, metric), np.empty(0, np.int64)
    return Points(values, metric, -(states > 0).astype(np.int32)), np.flatnonzero(states == INVALID)


def is_npy(data: object) -> bool:
    return isinstance(data, str | os.PathLike) and os.fspath(data).lower().endswith(".npy")


def check_count(points: int) -> None:
    if points > _MOST_POINTS:
        raise JobError(f"A reference or an array holds at most {_MOST_POINTS:,} points.")


def as_array(data: Any) -> Array:
    """One or two dimensions of float32 or float64, in C order. A .npy file of that kind is mapped, not read."""
    try:
        array = np.load(os.path.expanduser(data), mmap_mode="r") if is_npy(data) else data  # noqa: PTH111
        array = array.astype(float).filled(np.nan) if hasattr(array, "filled") else np.asarray(array)
        if array.dtype.kind not in "biufO" or array.ndim not in (1, 2) or array.shape[1:] == (0,):
            raise ValueError(f"found an array of {array.dtype} with shape {array.shape}")
        check_count(len(array))  # Before it is copied or read.
        return np.ascontiguousarray(array, np.float32 if array.dtype in (np.float16, np.float32) else np.float64)
    except JobError:
        raise
    except OSError as error:
        raise InputError(f"Cannot read {data}: {error.strerror or first_line(error)}.") from error
    except (ValueError, TypeError, EOFError) as error:
        where = f"{data}: " if is_npy(data) else ""
        raise InputError(f"{where}Points must be numbers, with a row for each: {first_line(error)}") from error


def vectors(data: Any) -> pl.DataFrame:
    """An array or a .npy file as a table of queries: `index`, the row from 0, and `vector`."""
    array = as_array(data)
    array = array[:, None] if array.ndim == 1 else array
    column = pl.Series(VECTOR, array.reshape(-1)).reshape(array.shape)
    return pl.DataFrame([pl.Series("index", np.arange(len(array))), column])
