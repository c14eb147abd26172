"""An open database, and what each kind of database must say for itself."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Self

import polars as pl
import pyarrow as pa

from rowmill.columns import HIDDEN, Columns
from rowmill.connectors.database.address import Address
from rowmill.errors import RowmillError, first_line

# In the frames of a result: why a row cannot be read, or null.
FAULT = HIDDEN + "fault"


def quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


@dataclass(frozen=True)
class TableColumn:
    # As a cast spells it.
    type: str
    required: bool = False
    # The type that values are converted to before they are sent. Any Decimal means a numeral of any length.
    holds: pl.DataType | None = None
    max_length: int | None = None
    # The digits of a numeric column, or the fractional digits of a time.
    precision: int | None = None
    scale: int = 0
    # Whether a numeral becomes a 64-bit float, and whether it stays an integer if it fits 64 bits.
    stores_floats: bool = False
    stores_integers: bool = False
    has_float32_items: bool = False
    # The full type, if its modifier may round values in a way that only the database can check.
    rounding_type: str | None = None


@dataclass(frozen=True)
class Table:
    # Quoted and qualified.
    sql: str
    # Empty if the table does not exist.
    columns: dict[str, TableColumn]
    # Whether removing a row may remove or orphan rows of other tables.
    is_referenced: bool = False
    # Whether deleting a row has no other effect: no trigger, rule, foreign key or publication depends on it.
    is_plain: bool = False
    is_view: bool = False
    # The columns of each unique key, the primary key first.
    unique_keys: Sequence[Sequence[str]] = ()
    # Expressions over the alias `t` that identify a row. In a view, identical rows have the same.
    locators: Sequence[str] = ()


@dataclass(frozen=True)
class Result:
    columns: Columns
    frames: Generator[pl.DataFrame]
    # 0 if unknown.
    height: int = 0


class Connection(ABC):
    """It commits each statement by itself until `begin`. Any failure is raised as `error`, and starts with `doing`."""

    # False if a pooler may hand the session to another client after each transaction.
    has_own_session = True
    # True if an upsert may delete and insert the rows of a plain table, which takes the right to delete.
    upserts_by_rewriting = False

    def __init__(self, address: Address, error: type[RowmillError], doing: str) -> None:
        self.address, self._error, self._doing = address, error, doing
        with self.reporting():
            self._adbc = self._connect()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        """Rolls back what is not committed."""
        from adbc_driver_manager import Error

        with suppress(Error):
            self._adbc.close()

    def failure(self, finding: str) -> RowmillError:
        return self._error(f"{self._doing}: {finding.rstrip('.')}.")

    @contextmanager
    def reporting(self) -> Iterator[None]:
        from adbc_driver_manager import Error

        try:
            yield
        except (Error, OSError, pa.ArrowException) as error:
            failure = self._explain(error)
        else:
            return
        # Raised out here, the error keeps no link to the driver's, which may quote the address.
        raise failure from None

    def execute(self, statement: str, *values: object) -> None:
        if values:
            self.execute_many(statement, [values])
            return
        with self.reporting(), self._adbc.cursor() as cursor:
            cursor.adbc_statement.set_sql_query(statement)
            cursor.adbc_statement.execute_update()

    def execute_many(self, statement: str, rows: list[tuple[object, ...]]) -> None:
        with self.reporting(), self._adbc.cursor() as cursor:
            cursor.executemany(statement, rows)

    def fetch(self, query: str, *values: object) -> list[tuple[Any, ...]]:
        with self.reporting(), self._adbc.cursor() as cursor:
            cursor.execute(query, values or None)
            return list(cursor.fetchall())

    def stream(self, query: str, **options: str) -> Iterator[pa.RecordBatch]:
        with self.reporting(), self._adbc.cursor() as cursor:
            cursor.adbc_statement.set_options(**options)
            cursor.execute(query)
            with cursor.fetch_record_batch() as batches:
                yield from batches

    def ingest(self, temporary_table: str, rows: pl.DataFrame) -> None:
        arrow_rows = rows.to_arrow(compat_level=pl.CompatLevel.oldest())
        with self.reporting(), self._adbc.cursor() as cursor:
            cursor.adbc_ingest(temporary_table, arrow_rows, mode="append", temporary=True)

    def create_temporary_table(self, definition: str) -> str:
        """Return the table's name. `definition` is a list of columns in parentheses, or "AS" and a query."""
        name = f"rowmill_stage_{secrets.token_hex(8)}"
        self.execute(f"CREATE TEMPORARY TABLE {name} {self._limit_lifetime(definition)}")
        return name

    @contextmanager
    def inspect(self, *, read_only: bool = True) -> Iterator[None]:
        """A transaction that is rolled back. Behind a pooler, only a transaction keeps one server connection."""
        self.begin(read_only=read_only)
        yield
        self.execute("ROLLBACK")

    def find_table(self, name: str) -> Table:
        """Like `table`, for use outside a transaction."""
        with self.inspect():
            return self.table(name)

    def _limit_lifetime(self, definition: str) -> str:
        return definition

    def _explain(self, error: Exception) -> RowmillError:
        return self.failure(first_line(error))

    @abstractmethod
    def _connect(self) -> Any: ...

    @abstractmethod
    def table_names(self) -> list[str]: ...

    @abstractmethod
    def table(self, name: str) -> Table: ...

    @abstractmethod
    def result(self, query: str) -> Result:
        """The connection is closed when the frames end."""

    @abstractmethod
    def begin(self, *, read_only: bool = False) -> None: ...

    @abstractmethod
    def lock(self, name: str) -> None:
        """Waits for, then keeps out until this transaction ends, any other that locks the name."""

    @abstractmethod
    def column_type(self, dtype: pl.DataType) -> str:
        """The type of a new table's column."""

    @abstractmethod
    def sendable(self, values: pl.Series) -> pl.Series:
        """The values in a type that the driver sends unchanged."""

    @staticmethod
    @abstractmethod
    def unfit(values: pl.Series) -> pl.Series | None:
        """The cause for each value that the database would change or refuse in any column."""

    @abstractmethod
    def staged_type(self, dtype: pl.DataType) -> str:
        """The type of a temporary column for what `sendable` makes."""

    @abstractmethod
    def cast(self, staged: str, dtype: pl.DataType, column: TableColumn) -> str:
        """SQL for a temporary column's value as the table's column takes it."""

    @abstractmethod
    def format_row(self, values: Sequence[str]) -> str:
        """Return SQL for a text that is equal only for identical values. It is never null."""

    def analyze(self, temporary_table: str) -> None:  # noqa: B027
        """Give the query planner the statistics of a temporary table."""

    def exclude_writers(self, table: Table) -> None:  # noqa: B027
        """Keep the table's `locators` valid until the transaction ends."""

    def enforce_foreign_keys(self) -> None:  # noqa: B027
        """Call it outside a transaction."""

    def before_commit(self) -> None:  # noqa: B027
        """Makes the checks that would otherwise wait for the commit."""

    def check_name(self, name: str) -> None:
        if not name or "\0" in name:
            raise self.failure(f"{name!r} cannot be the name of a table or a column")
