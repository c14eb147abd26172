"""The sinks of a tracked output: for one file, and for one file for each value of some columns."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import polars as pl

from rowmill.connectors.grouping import Grouping
from rowmill.connectors.staged_parts import GroupWriter, WorkersRuns
from rowmill.connectors.tracked_files import TrackedFiles, in_order_of
from rowmill.protocols import Cluster, Sink


class OneFileSink(Sink):
    def __init__(self, files: TrackedFiles, always: bool) -> None:
        self._files, self._planned, self._is_wanted = files, files.plan(()), always
        self._file = files.openers.open(self._planned.form, self._planned.move.staged)

    def encode(self, rows: pl.DataFrame) -> Any:
        return self._file.encode(rows)

    def encoder_on(self, cluster: Cluster) -> Callable[[pl.DataFrame], Any] | None:
        encoder = self._file.sink.encoder_on(cluster)
        return encoder and partial(in_order_of, self._file.order, encoder)

    def append(self, encoded: Any) -> None:
        self._file.sink.append(encoded)
        self._is_wanted = True

    def close(self) -> None:
        self._file.sink.close()
        self._files.note_written(self._planned)
        if self._is_wanted:
            self._files.finish()

    def abort(self) -> None:
        self._file.sink.abort()


class SplitSink(Sink):
    """Writes the files when the input has ended, one after another, so one is open however many there are."""

    def __init__(self, files: TrackedFiles, by: Sequence[str], always: bool) -> None:
        self._files, self._by, self._is_wanted = files, by, always
        self._grouping = Grouping(by, files.schema, files.state.staging, files.output) if files.state else None
        self._on_workers: WorkersRuns | None = None

    def encoder_on(self, cluster: Cluster) -> Callable[[pl.DataFrame], Any] | None:
        if self._grouping and (folder := cluster.scratch()):
            self._on_workers = WorkersRuns(self._files, self._by, cluster, folder)
        return self._on_workers.encoder if self._on_workers else None

    def append(self, encoded: Any) -> None:
        if self._on_workers:
            self._on_workers.add(encoded)
        elif self._grouping and encoded.height:
            self._grouping.add(encoded)
        else:
            return
        self._is_wanted = True

    def close(self) -> None:
        if self._on_workers:
            self._on_workers.write_files()
        writer = GroupWriter(self._files.openers)
        for values, parts in self._grouping.groups() if self._grouping else ():
            planned = self._files.plan(values)
            writer.write(planned.form, planned.move.staged, parts)
            self._files.note_written(planned)
        if self._is_wanted:
            self._files.finish()
