"""Where each row came from."""

import bisect
from collections.abc import Sequence

import numpy as np
import polars as pl

from rowmill.protocols import Reader

PLACE_BITS = 32


def places_in_block[Rows: (pl.Series, int)](rows: Rows) -> Rows:
    return rows & ((1 << PLACE_BITS) - 1)


class Ledger:
    """Record numbers. They are known only in the driver, once all earlier blocks have been counted."""

    def __init__(self, readers: Sequence[Reader], earlier: int = 0) -> None:
        """`earlier` is how many records a stream gave to other pushes."""
        self._names = [reader.name for reader in readers]
        self._records = earlier
        # How many records of the push came before each block, and before each reader that has been reached.
        self._blocks: list[int] = []
        self._readers = np.zeros(len(readers), np.int64)
        self._reached = 1

    @property
    def records(self) -> int:
        return self._records

    @property
    def blocks(self) -> int:
        return len(self._blocks)

    def add(self, reader: int, records: int, later: Sequence[int] = ()) -> None:
        """`later` has the place in the block at which each further reader starts, if several share it."""
        self._readers[self._reached : reader + 1] = self._records
        self._reached = reader + 1 + len(later)
        self._readers[reader + 1 : self._reached] = [self._records + place for place in later]
        self._blocks.append(self._records)
        self._records += records

    def count_anew(self) -> None:
        self._blocks.clear()

    def ordinals(self, rows: pl.Series, block: int) -> pl.Series:
        """The places in the whole push, from 0, of ROW values from one block."""
        return places_in_block(rows) + self._blocks[block]

    def places(self, rows: pl.Series) -> pl.Series:
        """As `ordinals`, for rows from any blocks. Null for a row that a step added."""
        blocks, places = np.unique(rows.to_numpy() >> PLACE_BITS, return_inverse=True)
        starts = [self._blocks[block] if block < len(self._blocks) else None for block in blocks]
        return places_in_block(rows) + pl.Series(starts, dtype=pl.Int64).gather(places)

    def names(self, rows: pl.Series) -> pl.Series:
        places = self.places(rows)
        following = np.searchsorted(self._readers[: self._reached], places.fill_null(-1).to_numpy(), side="right")
        found, which = np.unique(following, return_inverse=True)
        return pl.Series([self._names[one - 1] if one else None for one in found], dtype=pl.String).gather(which)

    def locate(self, row: int) -> tuple[str, int]:
        """The input's name and the record's number in it, from 1."""
        block, place = divmod(row, 1 << PLACE_BITS)
        if block >= len(self._blocks):
            return "the rows that a step added", 0
        place += self._blocks[block]
        reader = bisect.bisect_right(self._readers, place, hi=self._reached) - 1
        return self._names[reader], place - int(self._readers[reader]) + 1
