"""SQLite, whose columns can hold values of any mix of types."""

import itertools
import json
import re
from collections.abc import Generator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

import polars as pl

from rowmill.columns import Columns
from rowmill.connectors.database.connection import Connection, Result, Table, TableColumn, quoted
from rowmill.connectors.unfit import where
from rowmill.dtypes import format_as_text
from rowmill.errors import RowmillError, first_line
from rowmill.storage.disk import make_folder, remove_if_empty

_WAIT_MS = 30_000
_RESULT = "temp.rowmill_result"
_DRIVER_WORDS = re.compile(r"^[A-Z_]+: (\[SQLite\] )?(Failed to [\w ]+: )?")
# For each type: a value of it, and the SQL that gives any value in it. `quote` keeps all the digits of a float.
_READ_AS: dict[pl.DataType, tuple[str, str]] = {
    pl.Int64(): ("0", "{0}"),
    pl.Float64(): ("0.0", "CAST({0} AS REAL)"),
    pl.String(): ("''", "iif(typeof({0}) = 'real', quote({0}), CAST({0} AS TEXT))"),
    pl.Binary(): ("x'00'", "CAST({0} AS BLOB)"),
}
_UNIQUE_KEYS = """
SELECT json_group_array(info.name ORDER BY seqno)
FROM pragma_index_list($1, 'main') AS list, pragma_index_info(list.name, 'main') AS info
WHERE list."unique" AND NOT list.partial AND list.origin <> 'pk'
GROUP BY list.name HAVING count(info.name) = count(*) ORDER BY list.seq DESC
"""
_DEPENDENTS = """
SELECT
    EXISTS (
        SELECT 1 FROM main.sqlite_schema AS child, pragma_foreign_key_list(child.name, 'main') AS reference
        WHERE child.type = 'table' AND reference."table" = list.name COLLATE NOCASE
    ),
    EXISTS (SELECT 1 FROM main.sqlite_schema WHERE type = 'trigger' AND tbl_name = list.name COLLATE NOCASE),
    type = 'view',
    wr
FROM pragma_table_list($1) AS list WHERE schema = 'main'
"""
_ROWID_NAMES = ("rowid", "_rowid_", "oid")
_MAX_FUNCTION_ARGUMENTS = 1000


class Sqlite(Connection):
    """On a file that is missing, it works on an empty database in memory."""

    upserts_by_rewriting = True

    def _connect(self) -> Any:
        from adbc_driver_sqlite import dbapi

        file = self.address.file
        assert file is not None
        # Even a reader asks for writing, which it needs to roll back what a crash left.
        connection = dbapi.connect(
            f"file:{quote(bytes(file))}?mode=rw" if file.exists() else ":memory:", autocommit=True
        )
        with connection.cursor() as cursor:
            cursor.execute(f"PRAGMA busy_timeout = {_WAIT_MS}")
            cursor.fetchall()
        return connection

    def _explain(self, error: Exception) -> RowmillError:
        return self.failure(_DRIVER_WORDS.sub("", first_line(error)))

    def table_names(self) -> list[str]:
        listed = self.fetch("SELECT name FROM main.sqlite_schema WHERE type IN ('table', 'view') ORDER BY name")
        return [name for (name,) in listed if not name.startswith("sqlite_")]

    def table(self, name: str) -> Table:
        self.check_name(name)
        sql = f"main.{quoted(name)}"
        listed = self.fetch("SELECT name, type, \"notnull\", pk FROM pragma_table_xinfo($1, 'main')", name)
        if not listed:
            return Table(sql, {})
        columns = {column: _describe_column(kind, required and not pk) for column, kind, required, pk in listed}
        primary_key = [column for column, _, _, pk in listed if pk]
        unique_keys = [primary_key, *(json.loads(key) for (key,) in self.fetch(_UNIQUE_KEYS, name))]
        ((is_referenced, has_triggers, is_view, lacks_rowid),) = self.fetch(_DEPENDENTS, name)
        rowid_names = [each for each in _ROWID_NAMES if each not in map(str.lower, columns)]
        if lacks_rowid:
            locators = [f"t.{quoted(column)}" for column in primary_key]
        elif is_view or not rowid_names:
            is_view = True
            locators = [self.format_row([f"t.{quoted(column)}" for column in columns])]
        else:
            locators = [f"t.{rowid_names[0]}"]
        is_plain = not (is_referenced or has_triggers or is_view)
        return Table(sql, columns, bool(is_referenced), is_plain, bool(is_view), [*filter(None, unique_keys)], locators)

    def result(self, query: str) -> Result:
        # With a copy, the query runs once although types take a pass of their own, and no lock outlasts this call.
        self.execute(f"CREATE TABLE {_RESULT} AS SELECT * FROM (\n{query}\n)")
        declared = dict(self.fetch("SELECT name, type FROM pragma_table_info('rowmill_result', 'temp')"))
        surveys = [
            f"group_concat(DISTINCT iif({column} NOT BETWEEN -{2**53} AND {2**53}, 'big ' || typeof({column}), "
            f"typeof({column})))"
            for column in map(quoted, declared)
        ]
        (found,) = self.fetch(f"SELECT {', '.join(surveys)} FROM {_RESULT}")
        kinds = {name: set((listed or "").split(",")) for name, listed in zip(declared, found, strict=True)}
        schema = pl.Schema({name: _type_for(kinds[name], declared[name]) for name in declared})
        ((height,),) = self.fetch(f"SELECT count(*) FROM {_RESULT}")
        return Result(Columns(schema), self._frames(schema), height)

    def _frames(self, schema: pl.Schema) -> Generator[pl.DataFrame]:
        # The driver takes each column's type from its first values, so a row of examples goes first.
        examples = ", ".join(_READ_AS[dtype][0] for dtype in schema.values())
        values = ", ".join(_READ_AS[dtype][1].format(quoted(name)) for name, dtype in schema.items())
        query = f"SELECT {examples} UNION ALL SELECT {values} FROM {_RESULT}"
        with self, self.reporting():
            for number, batch in enumerate(self.stream(query, **{"adbc.sqlite.query.batch_rows": "8192"})):
                batch.validate(full=True)  # SQLite does not check that text is UTF-8.
                yield pl.DataFrame(batch.rename_columns(schema.names())).slice(int(number == 0))

    def begin(self, *, read_only: bool = False) -> None:
        self.execute("BEGIN" if read_only else "BEGIN IMMEDIATE")

    def enforce_foreign_keys(self) -> None:
        self.execute("PRAGMA foreign_keys = ON")

    def format_row(self, values: Sequence[str]) -> str:
        # `quote` would stop at a zero byte in text.
        texts = [f"iif(typeof({value}) = 'text', json_quote({value} || ''), quote({value}))" for value in values]
        groups = itertools.batched(texts, _MAX_FUNCTION_ARGUMENTS - 1, strict=False)
        return "(" + " || ',' || ".join(f"concat_ws(',', {', '.join(group)})" for group in groups) + ")"

    def lock(self, name: str) -> None:
        """`begin` has locked the whole database."""

    def column_type(self, dtype: pl.DataType) -> str:
        if dtype == pl.Boolean or _fits_integer(dtype):
            return "INTEGER"
        return "REAL" if dtype.is_float() else "BLOB" if dtype == pl.Binary else "TEXT"

    def sendable(self, values: pl.Series) -> pl.Series:
        sent = {"INTEGER": pl.Int64(), "REAL": pl.Float64(), "BLOB": pl.Binary()}.get(self.column_type(values.dtype))
        return format_as_text(values) if sent is None else values.cast(sent)

    @staticmethod
    def unfit(values: pl.Series) -> pl.Series | None:
        if not values.dtype.is_float():
            return None
        return where(values.is_nan(), f"column {values.name!r} is NaN, which SQLite cannot hold. Use fill_nan")

    def staged_type(self, dtype: pl.DataType) -> str:
        return self.column_type(dtype)

    def cast(self, staged: str, dtype: pl.DataType, column: TableColumn) -> str:
        # The plus drops the staged column's affinity. Otherwise the number 42 would match the text key '0042'.
        return f"+{staged}"


class NewFile:
    """Makes a database file if it is missing, and takes it away again if nothing was committed to it."""

    def __init__(self, file: Path) -> None:
        self._file, self._is_new = file, not file.exists()
        self._folders = make_folder(file.parent)
        if self._is_new:
            file.touch()

    def remove_if_unused(self) -> None:
        with suppress(OSError):
            if self._is_new and not self._file.stat().st_size:
                self._file.unlink()
        remove_if_empty(self._folders)


def _describe_column(declared_type: str, required: bool) -> TableColumn:
    """Follows SQLite's rules for a column's affinity."""
    kind = declared_type.upper()
    if "INT" not in kind and (kind in ("", "ANY") or re.search("CHAR|CLOB|TEXT|BLOB", kind)):
        return TableColumn(declared_type, bool(required))
    is_real = "INT" not in kind and re.search("REAL|FLOA|DOUB", kind)
    return TableColumn(declared_type, bool(required), stores_floats=True, stores_integers=not is_real)


def _fits_integer(dtype: pl.DataType) -> bool:
    return dtype.is_integer() and dtype not in (pl.UInt64, pl.Int128, pl.UInt128)


def _type_for(kinds: set[str], declared: str) -> pl.DataType:
    """The narrowest type that holds all of a column's values exactly."""
    plain = {kind.removeprefix("big ") for kind in kinds} - {"null", ""}
    if not plain:
        return {"INT": pl.Int64(), "REAL": pl.Float64()}.get(declared, pl.String())
    if "blob" in plain:
        return pl.Binary()
    if plain == {"integer"}:
        return pl.Int64()
    return pl.String() if "text" in plain or "big integer" in kinds else pl.Float64()
