"""PostgreSQL."""

import re
from collections import Counter
from collections.abc import Generator, Sequence
from dataclasses import replace
from typing import Any

import polars as pl

from rowmill.columns import Columns, DataType
from rowmill.connectors.database.address import malformed
from rowmill.connectors.database.connection import FAULT, Connection, Result, Table, TableColumn, quoted
from rowmill.connectors.unfit import where
from rowmill.dtypes import UNITS_PER_SECOND, format_as_text, is_text, iterate_leaf_types
from rowmill.errors import RowmillError, first_line, needs_extra

MAX_NAME_BYTES = 63
_TIMED_TYPES = (pl.Datetime, pl.Duration)
# In days from 1970: from 4000 BC to the year 200000, and the durations that fit in 64 bits of microseconds.
_DATE_DAYS = (-2_180_132, 72_328_972)
_INTERVAL_DAYS = (-106_751_991, 106_751_991)
# The types that pass as they are, both ways. Any other passes as text.
_TYPES: dict[str, pl.DataType] = {
    "bool": pl.Boolean(),
    "int2": pl.Int16(),
    "int4": pl.Int32(),
    "int8": pl.Int64(),
    "float4": pl.Float32(),
    "float8": pl.Float64(),
    "text": pl.String(),
    "bytea": pl.Binary(),
    "date": pl.Date(),
    "time": pl.Time(),
    "timestamp": pl.Datetime("us"),
    "timestamptz": pl.Datetime("us", "UTC"),
}
_TYPES |= {f"_{name}": pl.List(_TYPES[name]) for name in ("bool", "int2", "int4", "int8", "float4", "float8", "text")}
_NAMES = {dtype: name for name, dtype in _TYPES.items()} | {pl.Duration("us"): "interval"}
_WIDER: dict[DataType, pl.DataType] = {pl.Int8: pl.Int16(), pl.UInt8: pl.Int16(), pl.UInt16: pl.Int32()}
_WIDER |= {pl.UInt32: pl.Int64(), pl.Float16: pl.Float32()}
_TEXTS = ("text", "varchar", "bpchar", "name")
_SERVER_SAYS = re.compile(r"(?:ERROR|FATAL): +(.*)(?:(?:\n(?!DETAIL).*)*\nDETAIL: +(.*))?")
_DRIVER_WORDS = re.compile(r"^[A-Z_]+: (\[libpq\] )?(Failed to connect: )?")
# A domain stands for the type under it, since a cast to the domain would cut text that is too long.
_COLUMNS = """
WITH RECURSIVE typed AS (
    SELECT attnum, attname, attnotnull, atttypid AS type, atttypmod AS modifier FROM pg_attribute
    WHERE attrelid = to_regclass($1) AND attnum > 0 AND NOT attisdropped
    UNION ALL
    SELECT attnum, attname, attnotnull, typbasetype, typtypmod FROM typed JOIN pg_type ON oid = type AND typtype = 'd'
)
SELECT attname::text, attnotnull, typnamespace::regnamespace::text, typname::text, modifier, format_type(type, modifier)
FROM typed JOIN pg_type ON oid = type AND typtype <> 'd' ORDER BY attnum
"""
# A write reaches the tables under a view, and a table's partitions and children.
_DEPENDENTS = """
WITH RECURSIVE reached (id) AS (
    SELECT to_regclass($1)::oid
    UNION
    SELECT child FROM reached, LATERAL (
        SELECT refobjid FROM pg_rewrite JOIN pg_depend ON classid = 'pg_rewrite'::regclass AND objid = pg_rewrite.oid
        WHERE ev_class = id AND refclassid = 'pg_class'::regclass
        UNION ALL
        SELECT inhrelid FROM pg_inherits WHERE inhparent = id
    ) AS children (child)
)
SELECT
    EXISTS (SELECT FROM pg_constraint JOIN reached ON confrelid = id),
    relkind = 'r' AND NOT (relhastriggers OR relhasrules OR relhassubclass)
        AND NOT EXISTS (SELECT FROM pg_publication),
    relkind NOT IN ('r', 'p')
FROM pg_class WHERE oid = to_regclass($1)
"""
_UNIQUE_KEYS = """
SELECT indisprimary, ARRAY(
    SELECT attname::text FROM pg_attribute WHERE attrelid = indrelid AND attnum = ANY (indkey[0:indnkeyatts - 1])
)
FROM pg_index
WHERE indrelid = to_regclass($1) AND indisunique AND indisvalid AND indpred IS NULL AND indexprs IS NULL
ORDER BY indisprimary DESC, indexrelid
"""
_SCHEMA_NAME = re.compile(r"[\w$ -]+")
_TIME_KINDS = ("time", "timestamp", "timestamptz")


class Postgres(Connection):
    """Settings, locks and temporary tables end with their transaction, so a pooler's other clients never see them."""

    has_own_session = False

    def _connect(self) -> Any:
        with needs_extra("postgres", "PostgreSQL"):
            from adbc_driver_postgresql import dbapi
        return dbapi.connect(self.address.url, autocommit=True)

    def _explain(self, error: Exception) -> RowmillError:
        if said := _SERVER_SAYS.search(str(error)):
            return self.failure(". ".join(filter(None, said.groups())))
        if re.search(r"\bURI\b|percent-encoded|://|invalid .*(value|option)", str(error)):
            return malformed()
        return self.failure(_DRIVER_WORDS.sub("", first_line(error)))

    def table_names(self) -> list[str]:
        listed = self.fetch(
            "SELECT CASE WHEN table_schema = current_schema() THEN '' ELSE table_schema || '.' END || table_name "
            "FROM information_schema.tables WHERE table_schema NOT IN ('pg_catalog', 'information_schema') "
            "AND table_type <> 'LOCAL TEMPORARY' ORDER BY 1"
        )
        return [name for (name,) in listed]

    def table(self, name: str) -> Table:
        """`a.b` is the table b in the schema a. The name of an existing schema or table may be in lower case."""
        schema, dot, rest = name.partition(".")
        query = "SELECT nspname::text FROM pg_namespace WHERE nspname::text IN ($1, $2) ORDER BY nspname::text <> $1"
        schemas = self.fetch(query, schema, schema.lower()) if dot else []
        prefix = f"{quoted(schemas[0][0])}." if schemas else ""
        name = rest if schemas else name
        self.check_name(name)
        for sql in dict.fromkeys([prefix + quoted(name), prefix + quoted(name.lower())]):
            if listed := self.fetch(_COLUMNS, sql):
                return self._describe_table(sql, {column: _describe_column(*facts) for column, *facts in listed})
        if dot and not schemas and _SCHEMA_NAME.fullmatch(schema):
            raise self.failure(
                f"there is no schema {schema!r}. Create it, or qualify a table name that has a dot, as in public.{name}"
            )
        return Table(prefix + quoted(name), {})

    def _describe_table(self, sql: str, columns: dict[str, TableColumn]) -> Table:
        ((is_referenced, is_plain, is_view),) = self.fetch(_DEPENDENTS, sql)
        indexes = self.fetch(_UNIQUE_KEYS, sql)
        if is_view:
            locators = [self.format_row([f"t.{quoted(name)}" for name in columns])]
        elif indexes and indexes[0][0]:
            # Unlike a ctid, the primary key survives an update by a trigger or a cascade.
            locators = [*(f"t.{quoted(name)}" for name in indexes[0][1]), "t.tableoid"]
        else:
            locators = ["t.ctid", "t.tableoid"]
        return Table(sql, columns, is_referenced, is_plain, is_view, [key for _, key in indexes], locators)

    def check_name(self, name: str) -> None:
        super().check_name(name)
        if len(name.encode()) > MAX_NAME_BYTES:
            raise self.failure(f"the name {name!r} is longer than PostgreSQL's limit of {MAX_NAME_BYTES} bytes")

    def result(self, query: str) -> Result:
        with self.inspect(), self.reporting(), self._adbc.cursor() as cursor:
            fields = list(cursor.adbc_execute_schema(f"SELECT * FROM (\n{query}\n) AS result"))
        if repeated := [name for name, count in Counter(field.name for field in fields).items() if count > 1]:
            raise self.failure(f"the result has two columns named {repeated[0]!r}. Rename one with AS")
        kinds = {field.name: (field.metadata or {}).get(b"POSTGRESQL:type", b"").decode() for field in fields}
        kinds = {name: "_text" if kind == "_varchar" else kind for name, kind in kinds.items()}
        schema = pl.Schema({name: _TYPES.get(kind, pl.String()) for name, kind in kinds.items()})
        numerals = frozenset(name for name, kind in kinds.items() if kind == "numeric")
        return Result(Columns(schema, numerals), self._frames(query, kinds))

    def _frames(self, query: str, kinds: dict[str, str]) -> Generator[pl.DataFrame]:
        values = [f"{quoted(name)}::{kind if kind in _TYPES else 'text'}" for name, kind in kinds.items()]
        tests = [(name, found) for name, kind in kinds.items() if (found := _unreadable(quoted(name), kind))]
        if tests:
            values.append(f"CASE {' '.join(f'WHEN {test} THEN {n}' for n, (_, (test, _)) in enumerate(tests))} END")
        causes = {
            n: f"column {name!r} holds {what}. Cast it to text in query=" for n, (name, (_, what)) in enumerate(tests)
        }
        options = {"adbc.postgresql.batch_size_hint_bytes": str(4 << 20)}
        with self, self.inspect():
            for batch in self.stream(f"SELECT {', '.join(values)} FROM (\n{query}\n) AS result", **options):
                frame = pl.DataFrame(batch.rename_columns([*kinds, FAULT][: len(values)]))
                yield frame.with_columns(frame[FAULT].replace_strict(causes, default=None)) if tests else frame

    def begin(self, *, read_only: bool = False) -> None:
        if read_only:
            self.execute("BEGIN READ ONLY")
            self.execute("SET LOCAL client_min_messages = error")
            return
        # What `lock` waited for must be visible to the next statement.
        self.execute("BEGIN ISOLATION LEVEL READ COMMITTED")
        self.execute("SET LOCAL client_min_messages = error")
        self.execute("SET LOCAL extra_float_digits = 3")
        self.execute("SET CONSTRAINTS ALL DEFERRED")

    def _limit_lifetime(self, definition: str) -> str:
        return f"ON COMMIT DROP {definition}" if definition.startswith("AS") else f"{definition} ON COMMIT DROP"

    def format_row(self, values: Sequence[str]) -> str:
        return f"ROW({', '.join(values)})::text"

    def exclude_writers(self, table: Table) -> None:
        if "t.ctid" in table.locators:
            self.execute(f"LOCK TABLE {table.sql} IN SHARE ROW EXCLUSIVE MODE")

    def lock(self, name: str) -> None:
        self.fetch("SELECT 1 FROM pg_advisory_xact_lock(hashtextextended($1, 0))", f"rowmill {name}")

    def analyze(self, temporary_table: str) -> None:
        self.execute(f"ANALYZE {temporary_table}")

    def before_commit(self) -> None:
        self.execute("SET CONSTRAINTS ALL IMMEDIATE")

    def column_type(self, dtype: pl.DataType) -> str:
        if (native := _native(dtype)) is not None:
            return _NAMES[native]
        return "numeric" if dtype.is_numeric() else "jsonb" if dtype.is_nested() else "text"

    def sendable(self, values: pl.Series) -> pl.Series:
        native = _native(values.dtype)
        return format_as_text(values) if native is None else values.cast(native)

    @staticmethod
    def unfit(values: pl.Series) -> pl.Series | None:
        column, dtype = f"column {values.name!r}", values.dtype
        if any(map(is_text, iterate_leaf_types(dtype))):
            # In JSON, a zero byte is an escape that follows an even number of backslashes.
            pattern = r"(^|[^\\])(\\\\)*\\u0000" if dtype.is_nested() else r"\x00"
            has_zero_byte = format_as_text(values).str.contains(pattern)
            return where(has_zero_byte, f"{column} holds a zero byte, which PostgreSQL cannot")
        if dtype == pl.Time or getattr(dtype, "time_unit", None) == "ns":
            return where(values.to_physical() % 1000 != 0, f"{column} is finer than PostgreSQL's microseconds")
        if dtype.is_temporal():
            units_per_day = 86_400 * UNITS_PER_SECOND[dtype.time_unit] if isinstance(dtype, _TIMED_TYPES) else 1
            min_days, max_days = _INTERVAL_DAYS if dtype == pl.Duration else _DATE_DAYS
            is_in_range = values.to_physical().is_between(min_days * units_per_day, max_days * units_per_day)
            return where(~is_in_range, f"{column} is out of the range that PostgreSQL's driver supports")
        return None

    def staged_type(self, dtype: pl.DataType) -> str:
        return _NAMES[_native(dtype) or pl.String()]

    def cast(self, staged: str, dtype: pl.DataType, column: TableColumn) -> str:
        given, wanted = self.staged_type(dtype), column.type.removeprefix("pg_catalog.").strip('"')
        if given == wanted or (given == "text" and wanted in _TEXTS):
            return staged
        if given == "timestamptz":  # Its text would depend on the session's time zone.
            return f"(({staged} AT TIME ZONE 'UTC')::text || '+00')::{column.type}"
        if given.startswith("_") and wanted in ("json", "jsonb", *_TEXTS):
            return f"to_json({staged})::text::{column.type}"
        # By way of text, a fraction is refused by an integer column rather than rounded.
        return f"NULLIF({staged}::text, '')::{column.type}"


def _describe_column(required: bool, schema: str, kind: str, modifier: int, full_type: str) -> TableColumn:
    holds = _TYPES.get(kind)
    is_parsed = holds is not None and holds != pl.String and not holds.is_nested()
    column = TableColumn(f"{schema}.{quoted(kind)}", required, holds if is_parsed else None)
    if kind == "numeric":
        column = replace(column, holds=pl.Decimal())
    if kind == "float8":
        return replace(column, stores_floats=True)
    if kind == "_float4":
        return replace(column, has_float32_items=True)
    if kind == "money":
        return replace(column, precision=19, scale=2)
    if kind == "name":
        return replace(column, max_length=MAX_NAME_BYTES)
    # An array of char(n) only pads its items, and an extension's modifier may have any meaning.
    if modifier < 0 or kind == "_bpchar" or schema != "pg_catalog":
        return column
    if kind in _TEXTS:
        return replace(column, max_length=modifier - 4)
    if kind in _TIME_KINDS:
        return replace(column, precision=modifier)
    if kind == "numeric":
        # The precision is in the high 16 bits, and the scale is a signed number in the low 11.
        precision, low_bits = divmod(modifier - 4, 1 << 16)
        return replace(column, precision=precision, scale=((low_bits & 0x7FF) ^ 0x400) - 0x400)
    return replace(column, rounding_type=full_type)


def _native(dtype: DataType) -> pl.DataType | None:
    """The type that the values are sent in, or None for text."""
    if isinstance(dtype, pl.List | pl.Array):
        inner = _native(dtype.inner)
        return pl.List(inner) if inner is not None and pl.List(inner) in _NAMES else None
    if isinstance(dtype, pl.Datetime):
        return pl.Datetime("us", dtype.time_zone and "UTC")
    if isinstance(dtype, pl.Duration):
        return pl.Duration("us")
    return _WIDER.get(dtype.base_type()) or next((known for known in _NAMES if known == dtype), None)


def _unreadable(column: str, kind: str) -> tuple[str, str] | None:
    """The SQL test for values that the driver would silently change, and what they are."""
    if kind in ("date", "timestamp", "timestamptz"):
        return f"{column} NOT BETWEEN '4000-01-01 BC' AND '200000-01-01'", "an infinite or very distant date"
    if kind == "time":
        return f"{column} = '24:00'", "the time 24:00"
    return (f"array_ndims({column}) > 1", "an array of arrays") if kind in _TYPES and kind.startswith("_") else None
