"""A database as the store that a commit hinges on, and the table in which it remembers commits."""

from collections.abc import Sequence
from dataclasses import dataclass

from rowmill.connectors.database.address import Address
from rowmill.connectors.database.connection import Connection, Table
from rowmill.connectors.database.postgres import Postgres
from rowmill.connectors.database.sqlite import Sqlite
from rowmill.errors import OutputError, RowmillError
from rowmill.storage.delivery import DeliveryRecord
from rowmill.storage.journal import Mark

COMMITS = "rowmill_commits"
_SEQUENCE_DIGITS = 12


@dataclass(frozen=True)
class Database:
    address: Address

    @property
    def name(self) -> str:
        return self.address.name

    def name_of(self, table: str) -> str:
        return f"table {table} in {self.name}"

    def connect(self, error: type[RowmillError] = OutputError, doing: str = "Cannot write to") -> Connection:
        return (Sqlite if self.address.file else Postgres)(self.address, error, f"{doing} {self.name}")

    def has_committed(self, mark: Mark) -> bool:
        with self.connect() as connection, connection.inspect(read_only=False):
            return text_of(mark) in Commits(connection).list_marks(mark.owner)


def text_of(mark: Mark) -> str:
    return f"{mark.commit}-{mark.attempt}"


def owner_of(table: Table) -> str:
    return f"table {table.sql}"


def has_rows(connection: Connection, table: Table) -> bool:
    return bool(table.columns and connection.fetch(f"SELECT 1 FROM {table.sql} LIMIT 1"))


class Commits:
    """For each state, its last commit. For each table, the deliveries that were added or the version that it mirrors.

    Use it inside a transaction. An owner's lock is taken before its marks are touched, so a question waits for the
    outcome of a commit that a dead run had already sent.
    """

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def list_marks(self, owner: str, condition: str = "1 = 1") -> list[str]:
        """`condition` is SQL over the column `mark`."""
        self._connection.lock(owner)
        table = self._connection.table(COMMITS)
        query = f"SELECT mark FROM {table.sql} WHERE owner = $1 AND {condition} ORDER BY mark"
        return [mark for (mark,) in self._connection.fetch(query, owner)] if table.columns else []

    def add(self, owner: str, marks: Sequence[str]) -> None:
        self._connection.lock(owner)
        table = self._connection.table(COMMITS)
        if not table.columns:
            self._connection.lock(COMMITS)
            columns = "owner TEXT NOT NULL, mark TEXT NOT NULL, PRIMARY KEY (owner, mark)"
            self._connection.execute(f"CREATE TABLE IF NOT EXISTS {table.sql} ({columns})")
        statement = f"INSERT INTO {table.sql} VALUES ($1, $2) ON CONFLICT DO NOTHING"
        self._connection.execute_many(statement, [(owner, mark) for mark in marks])

    def list_deliveries(self, table: Table, keys: Sequence[str]) -> tuple[list[DeliveryRecord], list[str]]:
        """Return a table's records with these hexadecimal keys, oldest first, and its ids of format version 1."""
        listed = ", ".join(f"'{key}'" for key in keys)
        is_match = f"substr(mark, {_SEQUENCE_DIGITS + 2}, {len(keys[0])}) IN ({listed})"
        marks = self.list_marks(owner_of(table), f"({is_match} OR mark NOT LIKE '% %')")
        records = DeliveryRecord.parse_all(mark.partition(" ")[2] for mark in marks)
        return records, [mark for mark in marks if " " not in mark]

    def add_deliveries(self, table: Table, records: Sequence[DeliveryRecord]) -> None:
        """Each mark starts with a number that grows with each delivery."""
        sequence = 0
        if (commits := self._connection.table(COMMITS)).columns:
            query = f"SELECT count(*) FROM {commits.sql} WHERE owner = $1"
            ((sequence,),) = self._connection.fetch(query, owner_of(table))
        self.add(owner_of(table), [f"{sequence:0{_SEQUENCE_DIGITS}} {record.to_text()}" for record in records])

    def clear(self, owner: str) -> None:
        self._connection.lock(owner)
        if (table := self._connection.table(COMMITS)).columns:
            self._connection.execute(f"DELETE FROM {table.sql} WHERE owner = $1", owner)
