"""The output for the items that a job could not parse or map."""

import json
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Self

import polars as pl

from rowmill.connectors.api import as_source
from rowmill.engine.deliver import REJECTS
from rowmill.engine.job import Job, PushOptions, Rule
from rowmill.engine.run import push
from rowmill.errors import JobError, OutputError, log_notice
from rowmill.protocols import Output
from rowmill.storage.disk import writing


class RejectsWriter:
    """Spools rejects to a temporary file, and commits them to `output` if the `with` block ends without an error."""

    def __init__(self, output: Output, input_files: Sequence[Path]) -> None:
        if output.file and output.file.resolve() in map(Path.resolve, input_files):
            raise JobError(f"{output.name} is both an input and the output for rejects. Write to another file.")
        if output.file:
            ancestor = next(path for path in output.file.absolute().parents if path.exists())
            if not ancestor.is_dir() or not os.access(ancestor, os.W_OK):
                raise OutputError(f"Cannot write {output.name}: {ancestor} is not a writable directory.")
        self._output = output
        self._count = 0

    def __enter__(self) -> Self:
        self._push(REJECTS.to_frame(), dry_run=True)
        with writing("temporary files"):
            self._spool = tempfile.NamedTemporaryFile("w", encoding="utf-8", prefix="rowmill-", suffix=".jsonl")
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        with self._spool:
            if error_type is None:
                self._commit()

    def add(self, file: str, record: int, step: str, cause: str, text: str) -> None:
        row = dict(zip(REJECTS, (file, record, step, cause, text), strict=True))
        # A lone surrogate cannot be stored in a column.
        line = json.dumps(row, ensure_ascii=False).encode(errors="replace").decode()
        with writing("temporary files"):
            print(line, file=self._spool)
        self._count += 1

    def _commit(self) -> None:
        with writing("temporary files"):
            self._spool.flush()
        self._push(pl.scan_ndjson(self._spool.name, schema=REJECTS) if self._count else REJECTS.to_frame())
        if self._count:
            log_notice(f"{self._count:,} bad row{'s' if self._count > 1 else ''} went to {self._output.name}.")

    def _push(self, rows: pl.DataFrame | pl.LazyFrame, *, dry_run: bool = False) -> None:
        push(Job(rules=(Rule(None, (self._output,)),)), [as_source(rows)], PushOptions(dry_run=dry_run))
