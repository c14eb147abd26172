"""Writes the file of each group of a split output: in the driver, or on a cluster's workers."""

import hashlib
import shutil
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from rowmill.connectors.grouping import Array, Part, Runs, Values, require_few, spans, write_run
from rowmill.connectors.text_sink import TextSink
from rowmill.connectors.tracked_files import Form, Openers, OpenFile, TrackedFiles
from rowmill.errors import OutputError
from rowmill.protocols import Cluster
from rowmill.storage.disk import writing
from rowmill.storage.frames import size_of
from rowmill.storage.parked import new_name

_TASKS_PER_WORKER = 4


class GroupWriter:
    def __init__(self, openers: Openers) -> None:
        self._openers = openers
        self._shared: pl.DataFrame | None = None
        # The shared frame's text for each separator: files that are appended to may each have their own.
        self._lines: dict[str, tuple[bytes, list[int]]] = {}

    def write(self, form: Form, path: Path, parts: Iterable[Part]) -> None:
        file = self._openers.open(form, path)
        try:
            for part in parts:
                file.sink.append(self._encode(file, part))
            file.sink.close()
        except BaseException:
            file.sink.abort()
            raise

    def _encode(self, file: OpenFile, part: Part) -> Any:
        """Encoding has a high cost for each call, so a frame that groups share is encoded once and its text is cut."""
        rows, start, stop = part
        is_lines = file.format.name in ("csv", "tsv", "jsonl") and file.order is None
        if not (is_lines and isinstance(file.sink, TextSink) and stop - start < rows.height):
            return file.encode(rows.slice(start, stop - start))
        if rows is not self._shared:
            self._shared, self._lines = rows, {}
        if file.format.separator not in self._lines:
            self._lines[file.format.separator] = file.format.lines(rows)
        text, starts = self._lines[file.format.separator]
        return file.sink.compress(text[starts[start] : starts[stop]])


@dataclass(frozen=True)
class _Run:
    """One batch in the shared folder, sorted by group."""

    path: Path
    values: list[Values]
    numbers: Array
    sizes: Array
    bytes: int


class WorkersRuns:
    """Workers sort their batches by group, and later write whole files from those. The driver only names the files."""

    def __init__(self, files: TrackedFiles, by: Sequence[str], cluster: Cluster, folder: Path) -> None:
        self._files, self._cluster, self._folder = files, cluster, folder
        self.encoder = partial(_sorted_run, by, files.schema, folder)
        # By number, in the order in which they came.
        self._values: dict[int, Values] = {}
        self._sizes: dict[int, int] = {}
        self._paths: list[Path] = []
        self._bytes = 0

    def add(self, run: _Run) -> None:
        self._paths.append(run.path)
        self._bytes += run.bytes
        for values, number, size in zip(run.values, run.numbers.tolist(), run.sizes.tolist(), strict=True):
            if (known := self._values.setdefault(number, values)) != values:
                raise OutputError(
                    f"Cannot write {self._files.output} on a cluster: {known} and {values} have the same 62-bit digest."
                )
            self._sizes[number] = self._sizes.get(number, 0) + size
        require_few(len(self._values), self._files.output)

    def write_files(self) -> None:
        files, cluster = self._files, self._cluster
        planned = {number: files.plan(values) for number, values in self._values.items()}
        numbers = np.array(sorted(planned), np.int64)
        sizes = np.array([self._sizes[number] for number in numbers.tolist()], np.int64)
        runs, rows, tasks = cluster.share(Runs(self._paths, files.schema)), int(sizes.sum()), []
        with ExitStack() as running:
            for first, end in spans(sizes, rows // (_TASKS_PER_WORKER * cluster.workers) + 1):
                own = [planned[number] for number in numbers[first:end].tolist()]
                groups = numbers[first:end], sizes[first:end], self._bytes * int(sizes[first:end].sum()) // rows
                task = cluster.submit(_write, runs, groups, [one.form for one in own], files.output, self._folder)
                running.callback(cluster.cancel, [task])
                tasks.append((own, task))
            for own, task in tasks:
                for one, path in zip(own, cluster.result(task), strict=True):
                    if one.move.staged.exists():
                        shutil.copymode(one.move.staged, path)
                    shutil.move(path, one.move.staged)
        for one in planned.values():
            files.note_written(one)
        for path in self._paths:
            path.unlink()


def _sorted_run(by: Sequence[str], schema: pl.Schema, folder: Path, rows: pl.DataFrame) -> _Run:
    path = new_name(folder)
    with writing(f"temporary files in {folder}"):
        return _Run(path, *write_run(rows, by, schema, path, _number), size_of(rows))


def _number(values: Values) -> int:
    """The same on every worker, with no word between them."""
    return int.from_bytes(hashlib.blake2b(ascii(values).encode(), digest_size=8).digest()) >> 2


def _write(runs: Runs, groups: tuple[Array, Array, int], forms: list[Form], output: str, folder: Path) -> list[Path]:
    writer, paths = GroupWriter(Openers(runs.schema, output)), [new_name(folder) for _ in forms]
    with writing(output):
        for form, path, parts in zip(forms, paths, runs.groups(*groups), strict=True):
            writer.write(form, path, parts)
    return paths
