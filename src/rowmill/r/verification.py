"""Detects a function whose result for a row depends on the other rows of its batch.

A sample is scored whole, and then in other partitions and orders. Any difference in a row's result is the evidence.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np
import polars as pl

from rowmill.dtypes import format_as_text
from rowmill.protocols import RowFailure
from rowmill.runners.failures import brief

# Batches whose number is a power of this are verified, so the cost grows with the logarithm of the input. A stream has
# no verification at its end.
_BATCH_INTERVAL_FACTOR = 64
_STREAM_BATCH_INTERVAL_FACTOR = 4
_EVENLY_SPACED_ROWS = 64
_MAX_RETAINED_BATCHES = 32
_MAX_SINGLE_ROW_CALLS = 4
# The rows with extreme values are sampled from this many numeric columns.
_MAX_EXTREME_COLUMNS = 32
# BLAS sums in another order for another matrix shape.
_RELATIVE_TOLERANCE = 1e-8
_TOLERANCE_OF_COLUMN_MAXIMUM = 1e-11
# A tie that is broken at random goes the same way this often with a probability of about 1e-9.
_MAX_RANDOM_REPEATS = 30

type Score = Callable[[pl.DataFrame], pl.DataFrame]


class Sampler:
    """Retains rows from all parts of the input, since in sorted input one batch may hold a single level."""

    def __init__(self, *, is_stream: bool) -> None:
        self._interval_factor = _STREAM_BATCH_INTERVAL_FACTOR if is_stream else _BATCH_INTERVAL_FACTOR
        self._batch_count = 0
        self._next_verified_batch = 1
        self._retention_interval = 1
        self._retained: list[pl.DataFrame] = []
        self._first_rows_with_null: dict[str, pl.DataFrame] = {}
        self._last_row: pl.DataFrame | None = None

    def add(self, rows: pl.DataFrame, sent: pl.DataFrame) -> tuple[pl.DataFrame, list[int]] | None:
        """If this batch is to be verified: a sample that starts with some of its rows, and their indices.

        `sent` is `rows` in the types that R got. Threads may race here, which only changes which rows are sampled.
        """
        self._batch_count += 1
        selection = None
        if self._batch_count >= self._next_verified_batch:
            self._next_verified_batch = self._batch_count * self._interval_factor
            indices = _select_indices(sent)
            selection = pl.concat([rows[indices], *self._list_retained()]), indices
        self._last_row = None if selection else rows.tail(1)
        self._retain(rows, sent)
        return selection

    def take_unverified(self) -> pl.DataFrame | None:
        """The retained rows, if a batch was added since the last verification."""
        last_row = self._last_row
        self._last_row = None
        return None if last_row is None else pl.concat([*self._list_retained(), last_row])

    def _list_retained(self) -> list[pl.DataFrame]:
        return [*self._retained, *self._first_rows_with_null.values()]

    def _retain(self, rows: pl.DataFrame, sent: pl.DataFrame) -> None:
        for column in sent:
            if column.has_nulls() and column.name not in self._first_rows_with_null:
                self._first_rows_with_null[column.name] = _copy_row(rows, column.is_null().arg_true()[0])
        if (self._batch_count - 1) % self._retention_interval == 0:
            self._retained.append(_copy_row(rows, rows.height // 2))
        if len(self._retained) > _MAX_RETAINED_BATCHES:
            self._retained = self._retained[::2]
            self._retention_interval *= 2


def _copy_row(rows: pl.DataFrame, index: int) -> pl.DataFrame:
    """A deep copy, since a slice would keep the whole batch in memory."""
    return pl.DataFrame.deserialize(rows.slice(index, 1).serialize())


def _select_indices(rows: pl.DataFrame) -> list[int]:
    """Evenly spaced rows, and those that imputing or clipping by a statistic of the batch would change."""
    indices: set[int | None] = set(np.linspace(0, rows.height - 1, _EVENLY_SPACED_ROWS, dtype=int).tolist())
    indices.update(column.is_null().arg_max() for column in rows if column.has_nulls())
    for column in [column for column in rows if column.dtype.is_numeric()][:_MAX_EXTREME_COLUMNS]:
        indices.update((column.arg_min(), column.arg_max()))
    return sorted(index for index in indices if index is not None)


def _list_partitions(sample: pl.DataFrame, results: pl.DataFrame) -> Iterator[list[int]]:
    """Row indices: two unequal parts in reverse order, then single rows that are likely to differ when alone."""
    row_count = sample.height
    if row_count > 2:
        reversed_indices = list(reversed(range(row_count)))
        yield reversed_indices[: 2 * row_count // 3]
        yield reversed_indices[2 * row_count // 3 :]
    if row_count == 1:
        yield [0, 0]
        return
    candidates = [column.arg_max() for column in results if column.dtype.is_numeric() and column.name not in sample][:1]
    candidates += [column.is_null().arg_max() for column in sample if column.has_nulls()][:1]
    # The last label in sorted order has the code 1 only when it is alone.
    candidates += [column.cast(pl.String).arg_max() for column in sample if column.dtype in (pl.String, pl.Categorical)]
    indices = dict.fromkeys(index for index in (*candidates, row_count - 1) if index is not None)
    yield from ([index] for index in list(indices)[:_MAX_SINGLE_ROW_CALLS])


@dataclass(frozen=True)
class _Difference:
    column: str
    # Of the row in the sample.
    index: int
    expected: Any
    actual: Any


def find_batch_dependence(
    sample: pl.DataFrame, score: Score, batch_results: pl.DataFrame | None, is_randomness_expected: Callable[[], bool]
) -> str | None:
    """Describes a result that differs between two partitions of `sample`, if there is one.

    Args:
        sample: Rows that the function has scored without an error.
        score: Returns some rows with the columns that the function sets.
        batch_results: The results that the first rows of `sample` got in their batch.
        is_randomness_expected: Whether to ignore a result that also varies between calls on the same rows.
    """
    expected = _try_score(score, sample)
    if expected is None:
        return None
    differences = []
    if batch_results is not None:
        differences += _compare_results(expected, batch_results, range(batch_results.height))
    for indices in _list_partitions(sample, expected):
        if (actual := _try_score(score, sample[indices])) is not None:
            differences += _compare_results(expected, actual, indices)
    if differences and is_randomness_expected():
        differences = _drop_random_differences(differences, expected, sample, score)
    if not differences:
        return None
    difference = differences[0]
    return (
        f"the column {difference.column!r} is {brief(difference.expected)} in one batch and "
        f"{brief(difference.actual)} in another, for the row {brief(sample.row(difference.index, named=True))}"
    )


def _try_score(score: Score, rows: pl.DataFrame) -> pl.DataFrame | None:
    """None if the function fails. A function of one record fails on any larger batch, and is still correct."""
    with suppress(RowFailure):
        return score(rows)
    return None


def _drop_random_differences(
    differences: list[_Difference], expected: pl.DataFrame, sample: pl.DataFrame, score: Score
) -> list[_Difference]:
    """Those that remain without the columns that vary between calls on the whole sample."""
    for _ in range(_MAX_RANDOM_REPEATS):
        if not differences or (repeated := _try_score(score, sample)) is None:
            break
        random_columns = {varying.column for varying in _compare_results(expected, repeated, range(sample.height))}
        differences = [difference for difference in differences if difference.column not in random_columns]
    return differences


def _compare_results(expected: pl.DataFrame, actual: pl.DataFrame, indices: Sequence[int]) -> list[_Difference]:
    """The first difference in each column. `indices` has the row of `expected` for each row of `actual`."""
    differences = []
    for name in dict.fromkeys([*expected.columns, *actual.columns]):
        # A column that is absent from a result counts as null.
        expected_column = expected[name] if name in expected else pl.Series([None] * expected.height)
        actual_column = actual[name] if name in actual else pl.Series([None] * len(indices))
        if expected_column.gather(list(indices)).equals(actual_column, check_dtypes=True):
            continue
        tolerance = _compute_absolute_tolerance(expected_column)
        expected_values = _to_python(expected_column)
        for index, actual_value in zip(indices, _to_python(actual_column), strict=True):
            if not _are_equal(expected_values[index], actual_value, tolerance):
                differences.append(_Difference(name, index, expected_values[index], actual_value))
                break
    return differences


def _to_python(column: pl.Series) -> list[Any]:
    """Dates and times become text, since Python's do not reach every year."""
    return (format_as_text(column) if column.dtype.is_temporal() else column).to_list()


def _compute_absolute_tolerance(column: pl.Series) -> float:
    if not column.dtype.is_float():
        return 0.0
    return _TOLERANCE_OF_COLUMN_MAXIMUM * float(np.max(column.filter(column.is_finite()).abs().to_numpy(), initial=0))


def _are_equal(expected: Any, actual: Any, tolerance: float) -> bool:
    if isinstance(expected, list) and isinstance(actual, list):
        return len(expected) == len(actual) and all(
            _are_equal(*pair, tolerance) for pair in zip(expected, actual, strict=True)
        )
    if isinstance(expected, dict) and isinstance(actual, dict):
        return all(_are_equal(expected.get(name), actual.get(name), tolerance) for name in {*expected, *actual})
    if isinstance(expected, Real | Decimal) and isinstance(actual, Real | Decimal):
        are_both_nan = math.isnan(expected) and math.isnan(actual)
        return are_both_nan or math.isclose(expected, actual, rel_tol=_RELATIVE_TOLERANCE, abs_tol=tolerance)
    return bool(expected == actual)
