"""File outputs that depend on what earlier pushes did: appended, backed up, dated, numbered or split by value.

Each keeps a small state in a hidden folder beside its files. The state locks the output, stages its files, lists those
that the last push left and knows that push's delivery, so a retry after a crash does not append or number again.
"""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import polars as pl

from rowmill.columns import Columns, left_out
from rowmill.connectors.appending import APPENDABLE
from rowmill.connectors.file_format import FileFormat
from rowmill.connectors.file_names import Column, Number, Pattern
from rowmill.connectors.tracked_files import TrackedFiles
from rowmill.connectors.tracked_sinks import OneFileSink, SplitSink
from rowmill.connectors.unfit import Check, CheckedOutput
from rowmill.errors import JobError, MissingColumnError
from rowmill.protocols import Operator, Output, Run, Sink, Staging
from rowmill.storage.state import State


@dataclass(frozen=True)
class TrackedOutput(CheckedOutput):
    path: str = field(compare=False)
    format: FileFormat
    # The columns that the files get, or all if empty.
    written: tuple[str, ...] = ()
    append: bool = False
    backup: bool = False
    # False if a commit that brings it no row makes no file.
    always: bool = field(default=True, compare=False)

    def __post_init__(self) -> None:
        if self.append and self.format.name not in APPENDABLE:
            raise JobError(
                f"{self.path}: only CSV, TSV, JSON Lines and binary files can be appended to. "
                "To give each push a file of its own, put {###} in the name."
            )
        if self.append and (self.backup or self._pattern.has(Number)):
            raise JobError(f"{self.path}: append= cannot be combined with backup= or with a numbered name.")
        by = left_out(self._pattern.columns, self.written)
        object.__setattr__(self, "columns", (*self.written, *by) if self.written else ())

    @property
    def name(self) -> str:
        return self.path

    @property
    def target(self) -> str:
        pattern = self._pattern
        return str(pattern.folder / str(pattern))

    @property
    def states(self) -> Sequence[Path]:
        pattern = self._pattern
        return (pattern.folder / f".rowmill-{hashlib.sha256(os.fsencode(str(pattern))).hexdigest()[:16]}",)

    @property
    def fingerprint(self) -> str:
        return repr((self.target, self.format, self.written, self.append, self.backup))

    @property
    def _pattern(self) -> Pattern:
        pattern = Pattern.parse(self.path)
        if len(pattern.parts) > 1:
            return Pattern(pattern.folder.resolve(), pattern.parts)
        real = (pattern.folder / pattern.filled({})).resolve()
        return Pattern(real.parent, (real.name,))

    @property
    def accumulates(self) -> bool:
        return self.append

    def continued(self, *, new_push: bool) -> Output:
        if self._pattern.has(Number):
            return replace(self, always=False)
        if self.format.name not in APPENDABLE:
            raise JobError(
                f"A stream adds rows to {self.path} at each commit, and only CSV, TSV, JSON Lines and binary files can "
                "be added to. To give each commit a file of its own, put {###} in the name."
            )
        return replace(self, append=True, backup=False, always=False)

    def add_file_metadata(self, columns: Columns) -> Output:
        return replace(self, format=replace(self.format, file_metadata=columns.select_file_metadata()))

    @property
    def may_reject_rows(self) -> bool:
        return self.format.may_reject_rows

    def check(self, schema: pl.Schema) -> Check | None:
        return self.format.check(self._written(schema), self.path)

    def open(self, columns: Columns, run: Run) -> Sequence[Operator]:
        self._split_by(columns.schema)
        return super().open(columns, run)

    def open_sink(self, schema: pl.Schema, staging: Staging | None) -> Sink:
        state = self._own(staging.states) if staging else None
        files = TrackedFiles(
            self._pattern,
            self.format,
            self._written(schema),
            self.append,
            self.backup,
            self.path,
            self.target,
            state,
            staging,
            of_stream=not self.always,
        )
        if self._pattern.has(Column):
            return SplitSink(files, self._split_by(schema), self.always)
        return OneFileSink(files, self.always)

    def _own(self, states: Sequence[State]) -> State:
        folder = self.states[0].resolve()
        return next(state for state in states if state.folder == folder)

    def _written(self, schema: pl.Schema) -> pl.Schema:
        names = Columns(schema).find_all(self.written)
        if not names and self.format.name in ("parquet", "arrow"):
            # PyArrow and Spark refuse a dataset whose files repeat a partition column.
            names = list(left_out(schema.names(), self._pattern.partition_columns))
        return pl.Schema({name: schema[name] for name in names or schema})

    def _split_by(self, schema: pl.Schema) -> list[str]:
        try:
            return Columns(schema).find_all(self._pattern.columns)
        except MissingColumnError as error:
            advice = "In a file name, {name} stands for a column's value, and {{ and }} for braces."
            raise MissingColumnError(f"{error} {advice}", error.column) from None
