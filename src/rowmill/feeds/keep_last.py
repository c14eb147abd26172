"""Drops each row whose key comes again later in the delivery."""

import itertools
from collections.abc import Iterator

import numpy as np
import polars as pl

from rowmill.feeds.compare import Compare
from rowmill.keys.segment import Segment
from rowmill.protocols import Kind, Operator, Outlet, Run
from rowmill.storage.disk import writing
from rowmill.storage.spool import Spool


class KeepLast(Operator):
    kind = Kind.BLOCKING

    def __init__(self, compare: Compare, run: Run) -> None:
        self._compare, self._run, self._position = compare, run, run.position
        self._spool, self._kept = Spool(run.scratch()), Spool(run.scratch())

    def apply(self, rows: pl.DataFrame, outlet: Outlet) -> pl.DataFrame:
        if rows.height:
            self._spool.add(rows)
        return rows.clear()

    def replay(self) -> Iterator[pl.DataFrame]:
        """Read from the end, the last row of a key is the first that is seen."""
        folder, files = self._run.scratch(), itertools.count()
        empty = self._compare.hash_keys(self._compare.columns.schema.to_frame()).frame
        seen = Segment(empty, empty.columns, lambda suffix: folder / f"{next(files)}{suffix}")
        for rows in self._spool.drain(backwards=True):
            keys = self._compare.hash_keys(rows.reverse())
            is_last = (seen.find(keys) < 0) & (keys.first_occurrences() == np.arange(len(keys)))
            unseen = keys.at(np.flatnonzero(is_last))
            with writing(f"temporary files in {folder}"):
                seen.put(unseen.frame, unseen)
            self._kept.add(rows.filter(pl.Series(is_last[::-1])))
            self._run.count(self._position, "repeats dropped", len(keys) - len(unseen))
        yield from self._kept.drain(backwards=True)
