"""Calls the user's function on some rows, in the driver or in a worker process."""

import operator
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import polars as pl

from rowmill.columns import HIDDEN, hidden
from rowmill.dtypes import build_typed_variants
from rowmill.engine.conform import as_variants, variant
from rowmill.errors import JobError, first_line
from rowmill.protocols import RowFailure
from rowmill.row_dicts import as_columns, as_dicts
from rowmill.runners.failures import (
    FUNCTION_ERRORS,
    SINGLE_ROW_COPIES,
    brief,
    in_full,
    in_one_line,
    name_of,
    users_frames,
)

_ABSENT = object()
# A value of one of these types is the same after a trip through Python.
_ROUND_TRIP = (pl.String, pl.Int64, pl.Float64, pl.Boolean)


@dataclass(frozen=True)
class Call:
    function: Callable[[Any], Any]
    keep: bool
    # If not, the first bad row ends the run, and its cause is told in full.
    goes_on: bool

    def cause(self, error: BaseException, rows: pl.DataFrame) -> str:
        if self.goes_on or rows.height > 1:
            return in_one_line(error)
        return f"{in_full(error)}The row was {brief(rows.row(0, named=True) if rows.width else {})}"


@dataclass
class Results:
    # As variants.
    rows: pl.DataFrame
    # For each result, the place of the row that it came from.
    parents: Sequence[int]
    causes: dict[int, str] = field(default_factory=dict)
    seconds: float = 0.0
    # The columns that are left out of `rows` because they are just as they were given, by their place among all.
    unchanged: dict[int, str] = field(default_factory=dict)

    def beside(self, given: pl.DataFrame) -> pl.DataFrame:
        """All columns, with the hidden ones of the rows that were given."""
        given = given[:, [*self.unchanged.values(), *hidden(given).columns]]
        given = given if self.parents == range(given.height) else given[list(self.parents)]
        columns = self.rows.get_columns()
        for place, name in self.unchanged.items():
            columns.insert(place, variant(name, given[name]))
        return hidden(given).hstack(columns)


def call_on_batch(call: Call, rows: pl.DataFrame, height: int) -> Results:
    try:
        result = _call_and_collect(call, rows)
    except FUNCTION_ERRORS as error:
        if rows.height != 1:
            raise RowFailure(call.cause(error, rows)) from None
        result = _retry_on_copies(call, rows, error)
    frame = _as_frame(result, name_of(call.function))
    if frame.height != height:
        raise JobError(
            f"{name_of(call.function)} returned {frame.height:,} rows for a batch of {height:,}. map_batches needs one "
            "for each, in the same order. To drop or add rows, use stop(), explode or map_rows."
        )
    return Results(as_variants(rows.with_columns(frame.get_columns()) if call.keep else frame), range(height))


def _call_and_collect(call: Call, rows: pl.DataFrame) -> Any:
    result = call.function(rows.clone())
    return result.collect() if isinstance(result, pl.LazyFrame) else result


def _retry_on_copies(call: Call, row: pl.DataFrame, single_row_error: BaseException) -> pl.DataFrame:
    """The result for a row on which the function failed alone, as one that squeezes an array does on any row."""
    cause = call.cause(single_row_error, row)
    try:
        result = _call_and_collect(call, row[[0] * SINGLE_ROW_COPIES])
    except FUNCTION_ERRORS as error:
        if _list_line_numbers(error) != _list_line_numbers(single_row_error):
            cause += f". On {SINGLE_ROW_COPIES} copies of the row: {in_one_line(error)}"
        raise RowFailure(cause) from None
    frame = _as_frame(result, name_of(call.function))
    if frame.height != SINGLE_ROW_COPIES:
        raise RowFailure(cause)
    return frame.head(1)


def _list_line_numbers(error: BaseException) -> list[int]:
    return [line_number for _, line_number in traceback.walk_tb(users_frames(error))]


def _as_frame(result: Any, function: str) -> pl.DataFrame:
    if not isinstance(result, pl.DataFrame):
        if not isinstance(result, Mapping) and not hasattr(result, "columns"):
            raise JobError(f"{function} returned {type(result).__name__}, where map_batches needs a frame.")
        try:
            result = pl.DataFrame(result)
        except Exception as error:  # Each library refuses a column in its own way.
            raise JobError(f"{function} returned a table that Polars cannot take: {first_line(error)}") from None
    frame: pl.DataFrame = result
    for name, dtype in frame.schema.items():
        if dtype == pl.Object or HIDDEN in name:
            fault = "holds Python objects" if dtype == pl.Object else "has a name that rowmill keeps for itself"
            raise JobError(f"{function} returned the column {name!r}, which {fault}.")
    return frame


def call_on_rows(call: Call, rows: pl.DataFrame, height: int) -> Results:
    start = time.perf_counter()
    try:
        given = {column.name: column.to_list() for column in rows}
    except FUNCTION_ERRORS as error:
        raise RowFailure(f"the row has a value that Python cannot hold ({first_line(error)})") from None
    returned, causes = _call_each(call, rows, as_dicts(rows.columns, list(given.values()), height))
    dicts, parents = _flatten(returned, causes)
    columns, faults = _columns_of(dicts, parents, rows, given, call.keep)
    if faults:
        causes |= {parents[place]: cause for place, cause in sorted(faults.items(), reverse=True)}
        good = [place for place, parent in enumerate(parents) if parent not in causes]
        dicts, parents = [dicts[place] for place in good], [parents[place] for place in good]
        columns, _ = _columns_of(dicts, parents, rows, given, call.keep)
    unchanged = {place: column for place, column in enumerate(columns) if isinstance(column, str)}
    changed = pl.DataFrame([column for column in columns if not isinstance(column, str)])
    return Results(changed, parents, causes, time.perf_counter() - start, unchanged)


def _call_each(call: Call, rows: pl.DataFrame, dicts: list[dict[str, Any]]) -> tuple[list[Any], dict[int, str]]:
    function, causes = call.function, {}
    returned: list[Any] = []
    for row in dicts:
        try:
            result = function(row)
            # A function may fill the same dict or list again for the next row.
            if result is not row:
                result = result.copy() if type(result) is dict else _copied(result)
            returned.append(result)
        except FUNCTION_ERRORS as error:
            causes[len(returned)] = call.cause(error, rows.slice(len(returned), 1))
            returned.append(None)
            if not call.goes_on:
                break
    return returned, causes


def _copied(result: Any) -> Any:
    if isinstance(result, Mapping):
        return dict(result)
    if isinstance(result, list | tuple) or hasattr(result, "__next__"):
        return [row.copy() if type(row) is dict else dict(row) if isinstance(row, Mapping) else row for row in result]
    return result


def _flatten(returned: list[Any], causes: dict[int, str]) -> tuple[list[dict[Any, Any]], Sequence[int]]:
    """The dicts among the results, and the place of each one's row. A result of another type adds to `causes`."""
    if set(map(type, returned)) == {dict}:
        return returned, range(len(returned))
    dicts, parents = [], []
    for place, result in enumerate(returned):
        if type(result) is dict:
            dicts.append(result)
            parents.append(place)
        elif type(result) is list and set(map(type, result)) <= {dict}:
            dicts += result
            parents += [place] * len(result)
        elif result is not None:
            causes[place] = f"the function returned {brief(result)}, not a dict, a list of dicts or None"
    return dicts, parents


def _columns_of(
    dicts: list[dict[Any, Any]], parents: Sequence[int], rows: pl.DataFrame, given: dict[str, list[Any]], keep: bool
) -> tuple[list[pl.Series | str], dict[int, str]]:
    """The dicts as variants and names of unchanged columns, and by place the cause for each that no frame can hold."""
    if not dicts:
        return [], {}
    returned = as_columns(dicts, _ABSENT if keep else None)
    places = None if parents == range(rows.height) else pl.Series(parents, dtype=pl.UInt32)
    columns: list[pl.Series | str] = []
    faults: dict[int, str] = {}
    for name in {**given, **returned} if keep else returned:
        if not isinstance(name, str) or not name or HIDDEN in name:
            fault = f"the result has the key {name!r}, which cannot name a column"
            faults |= {place: fault for place, result in enumerate(dicts) if name in result}
            continue
        values, unchanged = returned.get(name), []
        if name in given:
            column = rows[name] if places is None else rows[name].gather(places)
            if values is not None:
                before = given[name] if places is None else list(map(given[name].__getitem__, parents))
                column, values = _set_apart_unchanged(column, before, values, keep)
            unchanged = [column]
        elif keep and values is not None:
            values = [None if value is _ABSENT else value for value in values]
        if values is None:
            columns.append(name)
            continue
        changed, causes = build_typed_variants(values)
        faults |= {place: f"the result's {name!r} cannot be stored: {cause}" for place, cause in causes.items()}
        by_type = {series.dtype: series for series in unchanged}
        for series in changed:
            by_type[series.dtype] = series.fill_null(by_type[series.dtype]) if series.dtype in by_type else series
        columns += [variant(name, series) for series in by_type.values()]
    return columns, faults


def _set_apart_unchanged(
    column: pl.Series, before: list[Any], values: list[Any], keep: bool
) -> tuple[pl.Series, list[Any] | None]:
    """The column where the function left its value, which so keeps its type, and the other values if any."""
    with suppress(*FUNCTION_ERRORS):  # Comparing with an array raises.
        if column.dtype == pl.String and values == before:
            return column, None
    if keep:
        values = [old if new is _ABSENT else new for old, new in zip(before, values, strict=True)]
    if column.dtype in _ROUND_TRIP:
        return (
            (column, None)
            if all(map(operator.is_, values, before, strict=True))
            else (column.clear(len(column)), values)
        )
    is_same = list(map(operator.is_, values, before, strict=True))
    if column.dtype.is_nested():  # The function may have changed it in place.
        is_same = [
            same and _is_intact(new, old) for same, new, old in zip(is_same, values, column.to_list(), strict=True)
        ]
    if all(is_same):
        return column, None
    kept = pl.select(pl.when(pl.Series(is_same)).then(column)).to_series()
    return kept, [None if same else value for same, value in zip(is_same, values, strict=True)]


def _is_intact(value: object, original: object) -> bool:
    with suppress(*FUNCTION_ERRORS):
        return value == original or repr(value) == repr(original)  # NaN is not equal to itself.
    return False
