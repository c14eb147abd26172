"""Lets the deleted keys follow the delivered rows through the later steps."""

from collections.abc import Iterator

import polars as pl

from rowmill.columns import ORDER, ROW
from rowmill.feeds.compare import Compare
from rowmill.feeds.snapshot import Snapshot
from rowmill.protocols import Kind, Operator, Outlet, Output, Run, name_exclusion_column
from rowmill.storage.spool import Spool


class EmitDeleted(Operator):
    """It is blocking because a key is absent only once every row, and every earlier step's rejects, have been seen."""

    kind = Kind.BLOCKING

    def __init__(self, snapshot: Snapshot, compare: Compare, run: Run, deleted: Output | None) -> None:
        self._snapshot = snapshot
        self._spool = Spool(run.scratch(), run.limit_memory() // 4)
        # A mirror removes the deleted keys, so a later step must not write them back.
        self._exclusion = [name_exclusion_column(deleted.target)] if deleted and deleted.deletes else []
        self._empty = pl.DataFrame()
        # The deleted rows lack the hidden columns that earlier steps derived from these.
        self.sets = list(compare.columns.schema)
        self.untyped = list(compare.columns.untyped)

    def apply(self, rows: pl.DataFrame, outlet: Outlet) -> pl.DataFrame:
        rows = rows.with_columns(pl.lit(False).alias(name) for name in self._exclusion)
        self._empty = rows.clear()
        if rows.height:
            self._spool.add(rows)
        return self._empty

    def replay(self) -> Iterator[pl.DataFrame]:
        yield from self._spool.drain()
        for rows in self._snapshot.scan_deleted_rows():
            rows = rows.with_columns(pl.lit(True).alias(name) for name in self._exclusion)
            # Other hidden columns give the order of the rows, which is that of ROW here.
            order = [name for name in self._empty.columns if name.startswith(ORDER)]
            yield pl.concat([self._empty, rows.with_columns(pl.col(ROW).alias(name) for name in order)], how="diagonal")
