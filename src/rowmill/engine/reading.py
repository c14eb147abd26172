"""The driver's first moves on a block that has been read."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import polars as pl

from rowmill.columns import ROW
from rowmill.connectors.small_files import JoinedBlock
from rowmill.engine.batch import CAUSE, EMPTY_ROWS, INPUT, Batch, Rejected
from rowmill.engine.context import Context
from rowmill.engine.job import Job
from rowmill.engine.progress import progress_bar
from rowmill.protocols import Kind, Reader


class Count(ExitStack):
    """Enters each block in the ledger and moves the progress bar."""

    kind = Kind.ORDERED

    def __init__(self, job: Job, readers: Sequence[Reader], context: Context) -> None:
        super().__init__()
        self._context, self._bar = context, None
        self._needs_origin = job.rejects is not None or job.partial
        self._empty_row_count = 0
        self.callback(self._report_empty_rows)
        if context.options.progress:
            sizes = [reader.size for reader in readers]
            self._bar = self.enter_context(progress_bar(job.label, sum(sizes) if all(sizes) else 0))

    def __call__(self, batch: Batch) -> None:
        if (origin := batch.origin) is None:
            return
        self._empty_row_count += batch.tally(INPUT).counts.pop(EMPTY_ROWS, 0)
        later = origin.block.starts[1:] if isinstance(origin.block, JoinedBlock) else ()
        if batch.records is not None:
            self._context.ledger.add(origin.reader, batch.records, later)
            self._context.report.rows += batch.records
            if self._bar is not None:
                self._bar.set_postfix_str(f"{self._context.report.rows:,} rows", refresh=False)
                self._bar.update(origin.block.size)
        if not self._needs_origin and (later or not origin.block.locates):
            batch.origin = None  # Frees the block's bytes, which only a reject's text would need.

    def _report_empty_rows(self) -> None:
        if count := self._empty_row_count:
            self._context.notice(f"Skipped {count:,} empty row{'s' * (count > 1)} of the input.")


@dataclass(frozen=True)
class Tombstones:
    """Takes tombstones past the steps, which have no use for a key alone, to those that asked for them."""

    watchers: Sequence[Callable[[pl.DataFrame], pl.Series]]
    key_sample_watchers: Sequence[Callable[[Reader, pl.DataFrame], None]]
    readers: Sequence[Reader]
    # False if steps that are not open yet may add watchers, for which the batch keeps its tombstones.
    is_last: bool
    kind = Kind.ORDERED

    def __call__(self, batch: Batch) -> None:
        if batch.origin and (batch.key_samples is not None or batch.tombstones is not None):
            samples = pl.DataFrame() if batch.key_samples is None else batch.key_samples
            for sample_watcher in self.key_sample_watchers:
                sample_watcher(self.readers[batch.origin.reader], samples)
        if batch.tombstones is not None and batch.tombstones.height:
            causes = [watcher(batch.tombstones) for watcher in self.watchers]
            bad = batch.tombstones.with_columns(pl.coalesce(causes).alias(CAUSE)).drop_nulls(CAUSE)
            batch.rejected += [Rejected(bad, INPUT)] if bad.height else []
            batch.tombstones = batch.tombstones.filter(~pl.col(ROW).is_in(bad[ROW].implode()))
        if self.is_last:
            batch.tombstones = None
            batch.key_samples = None
