"""Rows on their way into a table. They are staged, and one transaction applies them at the commit."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import polars as pl

from rowmill.columns import ROW, match_name
from rowmill.connectors.database.connection import Connection, Table, TableColumn, quoted
from rowmill.connectors.database.database import Commits, Database, has_rows, owner_of, text_of
from rowmill.connectors.database.merge import Merge
from rowmill.connectors.database.mirror import MirrorMarkers, name_mirror_owner
from rowmill.connectors.database.sqlite import NewFile
from rowmill.connectors.database.values import convert_for_column
from rowmill.connectors.unfit import first_cause, refuse_unfit
from rowmill.errors import JobError, choices
from rowmill.protocols import DELETE, KEEP, REPLAYED, Sink
from rowmill.storage.delivery import Delivery
from rowmill.storage.disk import writing
from rowmill.storage.frame_buffer import FrameBuffer
from rowmill.storage.journal import Mark

# "upsert" replaces the rows of each key, and "replace" all rows.
Mode = Literal["insert", "upsert", "replace", "delete"]
_MARKS = {DELETE: "deleted", KEEP: "kept", ROW: "record", REPLAYED: "replayed"}


@dataclass(frozen=True)
class Change:
    table: str
    # The output's `target`.
    target: str
    mode: Mode
    schema: pl.Schema
    key: Sequence[str]
    # The hidden columns, among those in _MARKS, that the rows come with.
    marks: Sequence[str]

    def names_in(self, table: Table) -> dict[str, str]:
        """The table's name for each column."""
        names = {name: match_name(name, table.columns) for name in self.schema}
        for name, found in names.items():
            if found is None:
                advice = "Choose the columns to write with columns= (--output-columns)."
                raise JobError(f"Table {self.table} has no column {name!r}. {choices(name, table.columns)} {advice}")
        if len(set(names.values())) < len(names):
            raise JobError(f"Two of the columns {list(names)} mean the same column of table {self.table}.")
        return {name: str(found) for name, found in names.items()}

    def find_columns(self, table: Table) -> dict[str, TableColumn]:
        """Return the table's column for each written one, or nothing if the table does not exist."""
        return {name: table.columns[found] for name, found in self.names_in(table).items()} if table.columns else {}


class Session:
    """One push's connection and transaction, for all its tables. A dry run creates no file and never commits."""

    def __init__(self, database: Database, delivery: Delivery, *, dry_run: bool, stateful: bool) -> None:
        self._delivery = delivery
        file = database.address.file
        with writing(database.name):
            self._file = NewFile(file) if file and not dry_run else None
        try:
            self.connection = database.connect()
        except BaseException:
            self._remove_unused_file()
            raise
        self._stateful = stateful
        self._loads: list[Load] = []

    def load(self, change: Change) -> Load:
        """Tries the change with no rows and rolls it back, so that a missing right or type fails before rows move."""
        table = self.connection.find_table(change.table)
        if table.is_referenced and (change.mode == "replace" or DELETE in change.marks):
            # A row that refers to a deleted one would pass to the next row that gets the same id.
            self.connection.enforce_foreign_keys()
        load = Load(self.connection, change, table)
        self._loads.append(load)
        with self.connection.inspect(read_only=False):
            load.apply(Delivery(""), trial=True)
            if self._stateful or (change.mode == "insert" and self._delivery.is_identified):
                Commits(self.connection).add(f"trial {secrets.token_hex(8)}", ["trial"])
        return load

    def prepare(self, mark: Mark | None) -> None:
        connection = self.connection
        connection.begin()
        # Locks are taken in one order, so that two pushes cannot each hold one that the other waits for.
        for owner in sorted({owner_of(connection.table(load.change.table)) for load in self._loads}):
            connection.lock(owner)
        for load in self._loads:
            load.apply(self._delivery)
        if mark:
            Commits(connection).clear(mark.owner)
            Commits(connection).add(mark.owner, [text_of(mark)])
        connection.before_commit()

    def commit(self) -> None:
        self.connection.execute("COMMIT")

    def close(self) -> None:
        for load in self._loads:
            load.buffer.close()
        self.connection.close()
        self._remove_unused_file()

    def _remove_unused_file(self) -> None:
        if self._file:
            self._file.remove_if_unused()


class Load(Sink):
    """The temporary table's columns are numbered, so no name of the user's passes through the driver."""

    def __init__(self, connection: Connection, change: Change, table: Table) -> None:
        self.change = change
        # Holds the rows until the commit if a temporary table cannot.
        self.buffer = FrameBuffer()
        self._connection = connection
        self._columns = change.find_columns(table)
        self._schema = self._convert(change.schema.to_frame()).schema
        self._staged = {name: f"c{index}" for index, name in enumerate(change.schema)}
        self._row_count = 0
        self._stage = self._create_stage() if connection.has_own_session else ""

    def encode(self, rows: pl.DataFrame) -> pl.DataFrame:
        converted = self._convert(rows)
        sent = [self._connection.sendable(converted[name]).alias(staged) for name, staged in self._staged.items()]
        sent += [rows[name].cast(pl.Int64).fill_null(0).alias(_MARKS[name]) for name in self.change.marks]
        return pl.DataFrame(sent)

    def append(self, encoded: pl.DataFrame) -> None:
        if not encoded.height:
            return
        if self.change.mode != "insert":
            positions = pl.int_range(self._row_count, self._row_count + encoded.height, eager=True)
            encoded = encoded.hstack([positions.alias("position")])
        self._row_count += encoded.height
        if self._connection.has_own_session:
            self._connection.ingest(self._stage, encoded)
        else:
            self.buffer.add(encoded)

    def apply(self, delivery: Delivery, *, trial: bool = False) -> None:
        connection = self._connection
        change = self.change
        table = connection.table(change.table)
        if not table.columns and (change.mode == "delete" or not self._staged):
            return
        was_empty = not has_rows(connection, table)
        if change.mode == "insert" and not self._admit(delivery, table, was_empty):
            return
        if not connection.has_own_session:
            self._stage = self._create_stage()
            for rows in self.buffer.read_frames():
                connection.ingest(self._stage, rows)
        markers = self._verify_mirror(delivery, table)
        is_new = not table.columns
        table = self._create(table) if is_new else table
        self._require_unrounded(table)
        if change.mode == "replace":
            self._replace_rows(table, delivery, was_empty, trial)
        elif change.mode == "insert" or (was_empty and (is_new or not trial)):
            self._insert_rows(table)
        elif self._staged:
            self._merge_rows(table, delivery, deletes_other_keys=bool(markers and markers.is_replaced))
        if trial and change.key and (DELETE in change.marks or KEEP in change.marks):
            connection.execute(f"DELETE FROM {table.sql} WHERE false")
        if is_new and change.key:
            self._index(table)
        if markers:
            markers.store(table, has_written_rows=self._row_count > 0)

    def _convert(self, rows: pl.DataFrame) -> pl.DataFrame:
        columns = []
        causes = []
        for name in self.change.schema:
            values = rows[name]
            causes.append(self._connection.unfit(values))
            if name in self._columns:
                values, cause = convert_for_column(values, self._columns[name])
                causes.append(cause)
            columns.append(values)
        refuse_unfit(first_cause(causes), f"table {self.change.table}")
        return pl.DataFrame(columns)

    def _create_stage(self) -> str:
        connection = self._connection
        columns = [f"{self._staged[name]} {connection.staged_type(dtype)}" for name, dtype in self._schema.items()]
        if not columns:
            return ""
        integers = [_MARKS[name] for name in self.change.marks] + ["position"] * (self.change.mode != "insert")
        columns += [f"{name} {connection.staged_type(pl.Int64())}" for name in integers]
        return connection.create_temporary_table(f"({', '.join(columns)})")

    def _admit(self, delivery: Delivery, table: Table, was_empty: bool) -> bool:
        """Record the delivery, and return whether its rows are to be inserted. An empty table holds no delivery."""
        commits = Commits(self._connection)
        target = self.change.target
        if was_empty:
            commits.clear(owner_of(table))
        if not delivery.is_identified:
            return True
        earlier, legacy_ids = commits.list_deliveries(table, delivery.lookup_keys)
        records = delivery.admit(target, f"The {target}", earlier)
        if records:
            commits.add_deliveries(table, records)
        if delivery.matches_legacy_id(legacy_ids):
            delivery.set_skipped(target, True)
        return target not in delivery.skipped_targets

    def _verify_mirror(self, delivery: Delivery, table: Table) -> MirrorMarkers | None:
        if (mirror := delivery.mirrors.get(self.change.target)) is None:
            return None
        markers = MirrorMarkers(self._connection, table, self.change.target, mirror)
        markers.verify(lambda: self._has_staged_key(table))
        return markers

    def _has_staged_key(self, table: Table) -> bool:
        merge = self._create_merge(table)
        return merge.has_any_key(merge.load_keys(self._stage))

    def _cast_staged(self, table: Table) -> dict[str, str]:
        """Return the SQL for each staged column's values, by the table's name for it."""
        return {
            found: self._connection.cast(self._staged[name], self._schema[name], table.columns[found])
            for name, found in self.change.names_in(table).items()
        }

    def _create_merge(self, table: Table, cleared_columns: Sequence[str] = ()) -> Merge:
        names = self.change.names_in(table)
        values = self._cast_staged(table)
        for name in cleared_columns:
            if (found := match_name(name, table.columns)) and not table.columns[found].required:
                values.setdefault(found, "NULL")
        return Merge(self._connection, table, values, [names[name] for name in self.change.key])

    def _require_unrounded(self, table: Table) -> None:
        for name, value in self._cast_staged(table).items():
            if rounding_type := table.columns[name].rounding_type:
                is_rounded = f"({value})::text <> ({value})::{rounding_type}::text"
                if "numeric" in rounding_type:  # The text of an equal number may have more zeros.
                    is_rounded = f"{value} <> ({value})::{rounding_type}"
                if self._connection.fetch(f"SELECT 1 FROM {self._stage} WHERE {is_rounded} LIMIT 1"):
                    raise self._connection.failure(f"column {name!r} has a value that {rounding_type} would alter")

    def _is_rewritable(self, table: Table) -> bool:
        """Return whether deleting and inserting a row has the effect of keeping it."""
        return table.is_plain and len(self._staged) == len(table.columns)

    def _replace_rows(self, table: Table, delivery: Delivery, was_empty: bool, trial: bool) -> None:
        connection = self._connection
        target = self.change.target
        if not was_empty:
            delivery.require_replaceable(target, f"The {target}")
        Commits(connection).clear(owner_of(table))
        Commits(connection).clear(name_mirror_owner(table))
        if trial:
            connection.execute(f"DELETE FROM {table.sql} WHERE false")
        elif not was_empty and (self._is_rewritable(table) or not self._row_count):
            connection.execute(f"DELETE FROM {table.sql}")
        elif not was_empty:
            merge = self._create_merge(table)
            merge.replace(merge.load_rows(self._stage))
            return
        self._insert_rows(table)

    def _insert_rows(self, table: Table) -> None:
        if self._staged and self.change.mode != "delete":
            values = self._cast_staged(table)
            is_ranked = ROW in self.change.marks or REPLAYED in self.change.marks
            query = f"SELECT {', '.join(values.values())} FROM {self._select_written_rows(table)}"
            order = " ORDER BY position" if is_ranked else ""
            self._connection.execute(f"INSERT INTO {table.sql} ({', '.join(map(quoted, values))}) {query}{order}")

    def _merge_rows(self, table: Table, delivery: Delivery, *, deletes_other_keys: bool) -> None:
        """Deletes come first, since they may free a unique value that another row takes."""
        change = self.change
        merge = self._create_merge(table, delivery.dropped_columns.get(change.target, ()))
        if KEEP in change.marks and deletes_other_keys:
            merge.delete_other_keys(merge.load_keys(self._stage))
        rows = None if change.mode == "delete" else merge.load_rows(self._select_written_rows(table))
        if DELETE in change.marks:
            merge.delete_keys(merge.load_keys(f"{self._stage} WHERE deleted = 1"), rows)
        if rows and self._connection.upserts_by_rewriting and self._is_rewritable(table):
            merge.rewrite_keys(rows)
        elif rows:
            merge.upsert(rows)

    def _select_written_rows(self, table: Table) -> str:
        """Return a FROM clause. Of updates, only the rows of each key's last record count."""
        marks = self.change.marks
        is_row = "kept = 0" if KEEP in marks else "1 = 1"
        is_written = "deleted = 0" if DELETE in marks else "1 = 1"
        if ROW not in marks and REPLAYED not in marks:
            return f"{self._stage} WHERE {is_row} AND {is_written}"
        rank = "record" if ROW in marks else "-replayed"
        values = self._cast_staged(table)
        names = self.change.names_in(table)
        latest = f"max({rank}) OVER (PARTITION BY {', '.join(values[names[name]] for name in self.change.key)})"
        ranked = f"SELECT *, {latest} AS latest FROM {self._stage} WHERE {is_row}"
        return f"({ranked}) AS ranked WHERE {rank} = latest AND {is_written}"

    def _create(self, table: Table) -> Table:
        connection, change = self._connection, self.change
        for name in change.schema:
            connection.check_name(name)
        columns = [f"{quoted(name)} {connection.column_type(dtype)}" for name, dtype in change.schema.items()]
        connection.execute(f"CREATE TABLE {table.sql} ({', '.join(columns)})")
        return connection.table(change.table)

    def _index(self, table: Table) -> None:
        """Not unique, since a key may have several rows."""
        name = f"rowmill_key_{secrets.token_hex(8)}"
        key = ", ".join(map(quoted, self.change.key))
        self._connection.execute(f"CREATE INDEX {name} ON {table.sql.removeprefix('main.')} ({key})")
