"""A table as an output."""

import functools
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace

import polars as pl

from rowmill.columns import Columns, match_name, visible
from rowmill.connectors.database.connection import TableColumn
from rowmill.connectors.database.database import Database
from rowmill.connectors.database.load import Change, Mode, Session
from rowmill.connectors.database.mirror import MirrorMarkers
from rowmill.connectors.database.values import convert_for_column
from rowmill.connectors.text_sink import check_writable_as_text
from rowmill.connectors.unfit import Check, CheckedOutput, first_cause, where
from rowmill.connectors.writer import Discard
from rowmill.protocols import Operator, Output, Run, Sink, Staging
from rowmill.storage.delivery import Delivery, Mirror


@dataclass(frozen=True)
class TableOutput(CheckedOutput):
    database: Database
    table: str
    mode: Mode
    key: tuple[str, ...] = ()
    columns: tuple[str, ...] = ()
    # Columns that are left out if an existing table lacks them.
    optional_columns: tuple[str, ...] = ()

    @property
    def target(self) -> str:
        return self.database.name_of(self.table)

    @property
    def deletes(self) -> bool:  # type: ignore[override]
        return self.mode == "delete"

    @property
    def wants_records(self) -> bool:  # type: ignore[override]
        return self.mode == "upsert"

    @property
    def store(self) -> Database:
        return self.database

    def continued(self, *, new_push: bool) -> Output:
        return replace(self, mode="insert") if self.mode == "replace" else self

    def for_deletes(self) -> Output:
        return replace(self, mode="delete", columns=self.key) if self.key else self

    @property
    def accumulates(self) -> bool:
        return self.mode == "insert"

    def verify_mirror(self, mirror: Mirror) -> bool:
        with self.database.connect() as connection, connection.inspect(read_only=False):
            MirrorMarkers(connection, connection.table(self.table), self.target, mirror).verify()
        return True

    def open(self, columns: Columns, run: Run) -> Sequence[Operator]:
        if not self.optional_columns or self.columns:
            return super().open(columns, run)
        return replace(self, columns=self._choose_columns(columns.schema, run), optional_columns=()).open(columns, run)

    def _choose_columns(self, schema: pl.Schema, run: Run) -> tuple[str, ...]:
        """A table that has only columns of the input is a projection of it, and gets just those."""
        with self.database.connect() as connection:
            table = connection.find_table(self.table)
        present = [name for name in schema if match_name(name, table.columns)]
        missing = [name for name in schema if name not in present and name not in self.optional_columns]
        has_optional = any(name in self.optional_columns for name in present)
        has_key = all(match_name(name, present) for name in self.key)
        if missing and len(present) == len(table.columns) and has_key and not has_optional:
            run.notice(f"Table {self.table} has no column for {', '.join(missing)}, so only its own are written.")
            return tuple(present)
        return (*present, *missing) if table.columns else ()

    def check(self, schema: pl.Schema) -> Check:
        with self.database.connect() as connection:
            table = connection.find_table(self.table)
        return functools.partial(
            _check_rows, schema.names(), self._change(schema).find_columns(table), connection.unfit
        )

    def open_sink(self, schema: pl.Schema, staging: Staging | None) -> Sink:
        change = self._change(schema)
        if staging is None:
            with closing(Session(self.database, Delivery(""), dry_run=True, stateful=False)) as session:
                session.load(change)
            return Discard()
        begin = functools.partial(
            Session, self.database, staging.delivery, dry_run=False, stateful=bool(staging.states)
        )
        return staging.join(self.database, begin).load(change)

    def _change(self, schema: pl.Schema) -> Change:
        own = visible(schema.to_frame()).schema
        check_writable_as_text(own)
        key = Columns(own).find_all(self.key) if own else ()
        return Change(self.table, self.target, self.mode, own, key, [name for name in schema if name not in own])


def _check_rows(
    names: Sequence[str],
    columns: dict[str, TableColumn],
    unfit: Callable[[pl.Series], pl.Series | None],
    rows: pl.DataFrame,
) -> pl.Series | None:
    causes = [unfit(rows[name]) for name in names]
    for name, column in columns.items():
        values, cause = convert_for_column(rows[name], column)
        causes.append(cause)
        if column.required:
            causes.append(where(values.is_null(), f"column {name!r} is null, which the table does not allow"))
    return first_cause(causes)
