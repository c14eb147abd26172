"""Keys with their hashes, and exact comparisons between them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from rowmill.storage import hashing, index_kernels, text_kernels, text_views
from rowmill.storage.frames import mappable
from rowmill.storage.hashing import Hashes
from rowmill.storage.text_views import TextColumn

Rows = NDArray[np.int64]


@dataclass(frozen=True)
class Keys:
    frame: pl.DataFrame
    hashes: Hashes

    @classmethod
    def of(cls, frame: pl.DataFrame) -> Keys:
        return cls(frame, hashing.hash_rows(frame.get_columns(), frame.height))

    def __len__(self) -> int:
        return len(self.hashes)

    def at(self, places: Rows) -> Keys:
        """`places` are increasing, so as many as there are keys means all of them."""
        return self if len(places) == len(self) else Keys(take(self.frame, places), self.hashes[places])

    def first_occurrences(self) -> Rows:
        """For each key, the place of the first that equals it."""
        firsts = np.empty(len(self), np.int64)
        table = np.zeros(2 << len(self).bit_length(), np.uint32)
        index_kernels.first_with_hash(self.hashes, table, firsts)
        repeats = np.flatnonzero(firsts != np.arange(len(self)))
        if not len(repeats):
            return firsts
        checked = np.arange(len(self)) if 2 * len(repeats) > len(self) else repeats
        if StoredRows(self.frame).differ(self.at(checked).frame, self.frame.columns, firsts[checked]).any():
            places = pl.DataFrame({"key": self.frame.to_struct(), "place": np.arange(len(self))})
            return places.select(pl.col("place").min().over("key")).to_series().to_numpy()  # Two keys share a hash.
        return firsts


class StoredRows:
    """Rows that are reached at random, to be compared with a batch."""

    def __init__(self, frame: pl.DataFrame) -> None:
        self.frame = frame
        self._texts: dict[str, TextColumn] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return StoredRows, (self.frame,)  # `_texts` holds addresses in memory.

    def differ(self, given: pl.DataFrame, names: Sequence[str], rows: Rows) -> NDArray[np.bool_]:
        """Which given rows differ from the named columns at these rows. Row -1 is all nulls."""
        different = np.zeros(len(rows), np.bool_)
        for column, name in zip(given.get_columns(), names, strict=True):
            different |= self.differ_in(column, name, rows) != 0
        return different

    def differ_in(self, column: pl.Series, name: str, rows: Rows) -> NDArray[np.uint8]:
        """For each row, 0 if it is as stored. Otherwise 1 or, for some text, text_kernels.PLAINLY."""
        stored = self.frame[name]
        if len(rows) < text_views.KERNEL_ROWS or not column.dtype == stored.dtype == pl.String:
            return differs(column.to_frame(), take(stored.to_frame(), rows)).view(np.uint8)
        if name not in self._texts:
            self._texts.setdefault(name, TextColumn(stored))  # Another thread may be using the one that it made.
        near, found, verdicts = TextColumn(column), np.empty((4, len(rows)), np.int64), np.empty(len(rows), np.uint8)
        text_kernels.compare(rows, near.texts, self._texts[name].texts, found, verdicts)
        return verdicts


def storable(frame: pl.DataFrame) -> pl.DataFrame:
    if all(mappable(dtype) == dtype for dtype in set(frame.dtypes)):
        return frame
    return pl.DataFrame([column.cast(mappable(column.dtype)) for column in frame.get_columns()])


def same_kind(first: pl.DataType, second: pl.DataType) -> bool:
    """Whether equal values of the two types are equal as keys: they hash alike and can be compared."""
    first, second = mappable(first), mappable(second)
    both_whole, both_float = first.is_integer() and second.is_integer(), first.is_float() and second.is_float()
    return first == second or both_whole or both_float or pl.Null in (first, second)


def take(frame: pl.DataFrame, rows: Rows) -> pl.DataFrame:
    """The rows at these places, and a row of nulls for each -1."""
    places = pl.Series(rows.astype(np.uint32))
    if len(rows) and rows.min() < 0:
        places = places.set(pl.Series(rows < 0), None)
    return pl.DataFrame([column[places] for column in frame.get_columns()])


def differs(first: pl.DataFrame, second: pl.DataFrame) -> NDArray[np.bool_]:
    """Which rows differ in any column, compared by position. Null equals null, and NaN equals NaN."""
    found = None
    for one, other in zip(first.get_columns(), second.get_columns(), strict=True):
        unequal = one.ne_missing(other)
        found = unequal if found is None else found | unequal
    return np.zeros(first.height, np.bool_) if found is None else found.to_numpy()
