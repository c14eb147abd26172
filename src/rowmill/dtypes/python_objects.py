"""Columns from Python values, with no value silently changed.

Plain values need no NumPy, whose import would be a quarter of a worker process's start.
"""

import datetime
import decimal
import itertools
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import polars as pl

from rowmill.dtypes.nested import split_into_lists
from rowmill.dtypes.text import format_as_text
from rowmill.errors import first_line
from rowmill.row_dicts import as_columns

_NONE = type(None)
_PLAIN_TYPES: dict[type, pl.DataType] = {str: pl.String(), float: pl.Float64(), int: pl.Int64(), bool: pl.Boolean()}
_OTHER_TYPES = (str, bytes, int, float, datetime.date, datetime.time, datetime.timedelta, decimal.Decimal)
BUILD_ERRORS = (pl.exceptions.PolarsError, TypeError, ValueError, OverflowError, RuntimeError)


def build_column(values: list[Any]) -> pl.Series:
    """Numbers mix if none is rounded, and text makes text of other plain values. Any other mix raises."""
    try:
        return _series(values, nested=True)
    except BUILD_ERRORS:
        variants, causes = build_typed_variants(values)
        types = [series.dtype for series in variants]
        if causes or pl.String not in types or any(dtype.is_nested() for dtype in types):
            raise
    return pl.select(pl.coalesce(map(format_as_text, variants))).to_series()


def build_typed_variants(values: list[Any]) -> tuple[list[pl.Series], dict[int, str]]:
    """A series for each type among the values, null where the others are, and by place why a value has no type."""
    with suppress(*BUILD_ERRORS):
        return [_series(values)], {}
    groups: defaultdict[object, list[int]] = defaultdict(list)
    causes = {}
    for place, value in enumerate(values):
        try:
            is_plain = type(value) in (float, bool, _NONE) or (type(value) is str and value.isascii())
            is_plain = is_plain or (type(value) is int and value.bit_length() < 64)
            groups[type(value) if is_plain else (_kind(value), _series([value]).dtype)].append(place)
        except BUILD_ERRORS as error:
            causes[place] = first_line(error)
    by_type: dict[pl.DataType, pl.Series] = {}
    for places in groups.values():
        spread: list[Any] = [None] * len(values)
        for place in places:
            spread[place] = values[place]
        series = _series(spread)
        by_type[series.dtype] = by_type[series.dtype].fill_null(series) if series.dtype in by_type else series
    return list(by_type.values()), causes


def _kind(value: object) -> object:
    """Values of one kind make a series together just as each would alone."""
    if isinstance(value, datetime.datetime | datetime.time):
        return type(value), str(value.tzinfo)
    if isinstance(value, decimal.Decimal):
        return type(value), value.as_tuple().exponent
    return type(value), getattr(value, "dtype", None)


def _series(values: list[Any], *, nested: bool = False) -> pl.Series:
    """Raises unless one type holds all the values. Polars' own inference would cut [[1], [2.5]] to [[1], [2]]."""
    types = set(map(type, values)) - {_NONE}
    if not types:
        return pl.Series(values=values, dtype=pl.Null)
    if len(types) == 1 and (dtype := _PLAIN_TYPES.get(next(iter(types)))):
        with suppress(OverflowError, TypeError):
            return pl.Series(values=values, dtype=dtype)
        if types == {int} and (nested or all(value is None or not -(1 << 63) <= value < 1 << 63 for value in values)):
            return pl.Series(values=values, dtype=pl.Int128)
        raise ValueError("it is text that is not valid Unicode" if types == {str} else "the integers differ in size")
    import numpy as np

    list_types = (list, tuple, np.ndarray, pl.Series)
    if all(issubclass(kind, list_types) for kind in types):
        lengths = pl.Series([None if value is None else len(value) for value in values], dtype=pl.Int64)
        return split_into_lists(_items([value for value in values if value is not None], types), lengths)
    if all(issubclass(kind, Mapping) for kind in types):
        return _structs(values)
    if odd := [kind for kind in types if not issubclass(kind, (*_OTHER_TYPES, *list_types, np.generic, Mapping))]:
        raise TypeError(f"no column type holds a value of type {odd[0].__name__}")
    if nested and len(types) > 1:
        return _mixed_items(values, types)
    if len({_kind(value) for value in values if value is not None}) > 1 and not (nested and types == {decimal.Decimal}):
        raise TypeError("it mixes values of different kinds")
    if any(map(_is_unfit, values)):
        raise ValueError("it is a decimal that is not finite, a time of day with a zone, or finer than a microsecond")
    series = pl.Series(values=values)
    if series.dtype == pl.Object:
        raise TypeError(f"no column type holds a value of type {types.pop().__name__}")
    return series


def _is_unfit(value: object) -> bool:
    if isinstance(value, decimal.Decimal):
        return not value.is_finite()
    if isinstance(value, datetime.datetime | datetime.timedelta):  # Those of pandas have nanoseconds.
        return bool(getattr(value, "nanosecond", 0) or getattr(value, "nanoseconds", 0))
    return isinstance(value, datetime.time) and value.tzinfo is not None


def _items(lists: list[Any], types: set[type]) -> pl.Series:
    import numpy as np

    if types == {np.ndarray} and len({(array.dtype, array.ndim) for array in lists}) == 1:
        items = np.concatenate(lists) if lists[0].ndim == 1 else None
        if items is not None and items.dtype.kind in "biuf":
            return pl.Series(items)
    return _series(list(itertools.chain.from_iterable(lists)), nested=True)


def _mixed_items(items: list[Any], types: set[type]) -> pl.Series:
    """Only numbers mix."""
    import numpy as np

    if any(issubclass(kind, np.number | np.str_ | np.bool_) for kind in types):
        plain = [item.item() if isinstance(item, np.number | np.str_ | np.bool_) else item for item in items]
        return _series(plain, nested=True)
    if types == {int, float}:
        numbers = [None if item is None else float(item) for item in items]
        if all(number == item for number, item in zip(numbers, items, strict=True) if type(item) is int):
            return pl.Series(values=numbers, dtype=pl.Float64)
    raise TypeError(f"it mixes {' and '.join(sorted(kind.__name__ for kind in types))}")


def _structs(dicts: list[Any]) -> pl.Series:
    fields = as_columns([{} if value is None else value for value in dicts])
    if odd := [name for name in fields if not isinstance(name, str)]:
        raise TypeError(f"it is a dict with the key {odd[0]!r}, which is not text")
    if not fields:
        return pl.Series(values=dicts, dtype=pl.Struct({}))
    structs = pl.DataFrame({name: _series(values, nested=True) for name, values in fields.items()}).to_struct()
    return pl.select(pl.when(pl.Series([value is not None for value in dicts])).then(structs)).to_series()
