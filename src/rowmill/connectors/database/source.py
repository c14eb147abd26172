"""A table or a query as an input."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

import polars as pl

from rowmill.columns import ROW
from rowmill.connectors.blocks import frame_blocks, numbered
from rowmill.connectors.database.connection import FAULT, Connection
from rowmill.connectors.database.database import COMMITS, Database
from rowmill.connectors.options import ReadOptions
from rowmill.connectors.typed import with_types
from rowmill.errors import InputError, JobError, choices
from rowmill.protocols import Block, InputPart, Parsed, Reader, Source, Unreadable
from rowmill.storage.delivery import RowDigest, compute_digest


@dataclass(frozen=True)
class DatabaseSource(Source):
    database: Database
    options: ReadOptions

    def __post_init__(self) -> None:
        if self.options.table is not None and self.options.query is not None:
            raise JobError("Give table= or query=, not both.")

    @property
    def files(self) -> Sequence[Path] | None:
        """A query may give other rows from the same file, as one with date('now') does."""
        file = self.database.address.file
        if file is None or self.options.query is not None or not file.is_file():
            return None
        log = file.with_name(f"{file.name}-wal")
        return [file, log] if log.is_file() and log.stat().st_size else [file]

    @property
    def reads_snapshot(self) -> bool:
        return True

    def list_parts(self) -> Sequence[InputPart] | None:
        """An SQLite table is identified by its rows, since writing any other table changes the file."""
        if not (files := self.files):
            return None
        return [replace(InputPart.from_file(files[0], self.options.table), hash_content=self._hash_rows)]

    def _hash_rows(self) -> str:
        with self.database.connect(InputError, "Cannot read") as connection:
            result = connection.result(self._query(connection)[0])
            digest = sum(map(RowDigest.from_rows, result.frames), RowDigest())
        return compute_digest(*result.columns.schema, digest.row_count, digest.hash_sum)

    @property
    def target(self) -> str | None:
        """The output that would add to the table that it reads."""
        return self.database.name_of(self.options.table) if self.options.table else None

    def open(self, notice: Callable[[str], None]) -> Sequence[Reader]:
        file = self.database.address.file
        if file and not file.is_file():
            raise InputError(f"There is no file {file}.")
        connection = self.database.connect(InputError, "Cannot read")
        try:
            return [with_types(_ResultReader(connection, *self._query(connection)), self.options)]
        except BaseException:
            connection.close()
            raise

    def _query(self, connection: Connection) -> tuple[str, str]:
        """The SQL, and a name for its rows."""
        if self.options.query is not None:
            return self.options.query.rstrip("; \t\r\n"), f"the query on {self.database.name}"
        with connection.inspect():
            return self._select_table(connection, self.options.table)

    def _select_table(self, connection: Connection, name: str | None) -> tuple[str, str]:
        if name is None or not connection.table(name).columns:
            known = [table for table in connection.table_names() if table != COMMITS]
            if name is not None:
                raise connection.failure(f"there is no table {name!r}. {choices(name, known)}")
            if len(known) != 1:
                raise connection.failure(f"give table= (--table) or query= (--query). {choices('', known)}")
            name = known[0]
        return f"SELECT * FROM {connection.table(name).sql}", self.database.name_of(name)


class _ResultReader(Reader):
    def __init__(self, connection: Connection, query: str, name: str) -> None:
        result = connection.result(query)
        self.name, self.columns, self.size = name, result.columns, result.height
        self._frames = result.frames
        weakref.finalize(self, connection.close)  # A push may end before this input's turn.

    def blocks(self, rows: int | None) -> Iterator[Block]:
        with closing(self._frames):
            for block in frame_blocks(self._frames, rows, self.size):
                yield _FaultyBlock(block.frame, block.size) if FAULT in block.frame.columns else block


@dataclass
class _FaultyBlock(Block):
    frame: pl.DataFrame
    size: int

    def read(self) -> Parsed:
        causes, rows = self.frame[FAULT], numbered(self.frame.drop(FAULT))
        if causes.null_count() == len(causes):
            return Parsed(rows)
        bad = Unreadable(rows.filter(causes.is_not_null()).select(ROW), causes.drop_nulls())
        return Parsed(rows.filter(causes.is_null()), [bad])
