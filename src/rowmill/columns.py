"""The columns that reach a step: the user's, and the hidden ones that the engine carries beside them."""

from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import polars as pl
from polars.datatypes import DataTypeClass

from rowmill.errors import JobError, MissingColumnError, choices

HIDDEN = "__rowmill_"
# Identifies a row's source record: its block's number in the high 32 bits, its place in the block in the low.
ROW = HIDDEN + "row"
# In a sample of a topic's rows: the key of each row's message, as bytes.
MESSAGE_KEY = f"{HIDDEN}message key"
# The prefix of the further hidden columns that give the order of rows after a step that fans out or reorders.
ORDER = HIDDEN + "order"
# Whether the row met the current condition.
TAKEN = HIDDEN + "taken"

# The ROW of a row that a step added, plus its index among those rows.
ADDED_ROW = (1 << 30) << 32

DataType = pl.DataType | DataTypeClass
Names = str | Sequence[str]


def as_names(names: Names | None) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names or ())


def visible(rows: pl.DataFrame) -> pl.DataFrame:
    return pl.DataFrame([column for column in rows.get_columns() if not column.name.startswith(HIDDEN)])


def hidden(rows: pl.DataFrame) -> pl.DataFrame:
    return pl.DataFrame([column for column in rows.get_columns() if column.name.startswith(HIDDEN)])


# These three do what `with_columns`, `drop` and `filter` do, on the calling thread. Those hand each call to Polars'
# own threads, and waiting for one of them costs more than the work while every core is busy with a batch.


def set_columns(rows: pl.DataFrame, columns: Iterable[pl.Series]) -> pl.DataFrame:
    return pl.DataFrame(list({column.name: column for column in (*rows.get_columns(), *columns)}.values()))


def without(rows: pl.DataFrame, names: Container[str]) -> pl.DataFrame:
    return pl.DataFrame([column for column in rows.get_columns() if column.name not in names])


def only(rows: pl.DataFrame, kept: pl.Series) -> pl.DataFrame:
    return rows if kept.all() else pl.DataFrame([column.filter(kept) for column in rows.get_columns()])


def is_pattern(name: str) -> bool:
    return name == "*" or (name.startswith("^") and name.endswith("$"))


def escape_name(values: pl.Series) -> pl.Series:
    """Most methods of a Series select it by name, and find nothing if Polars takes that name for a pattern."""
    return values.alias(f" {values.name}") if is_pattern(values.name) else values


def require_plain(name: str) -> None:
    if is_pattern(name):
        raise JobError(f"Polars takes the column name {name!r} for a pattern. Rename the column, as names= can.")


def match_name(name: str, known: Iterable[str]) -> str | None:
    """The known name that equals this one or, failing that, the only one that differs just in letter case."""
    names = list(known)
    if name in names:
        return name
    alike = [other for other in names if other.casefold() == str(name).strip().casefold()]
    return alike[0] if len(alike) == 1 else None


def left_out(names: Sequence[str], chosen: Sequence[str]) -> tuple[str, ...]:
    """Those of the names that a `columns=` option lacks. An empty one chooses all."""
    return tuple(name for name in names if chosen and match_name(name, chosen) is None)


@dataclass(frozen=True)
class FileMetadata:
    """What Parquet and Arrow inputs have besides their values, for outputs in those formats."""

    # The columns as they were read. `key_values` applies only to rows that still have exactly these.
    schema: pl.Schema
    key_values: Mapping[bytes, bytes]
    # The PyArrow field of each column that was converted to a Polars type, such as UUID to String.
    arrow_fields: Mapping[str, Any]

    def intersect(self, other: FileMetadata | None) -> FileMetadata | None:
        """Return what holds for the rows of both inputs."""
        if other is None:
            return None
        key_values = {key: value for key, value in self.key_values.items() if other.key_values.get(key) == value}
        fields = {
            name: field
            for name, field in self.arrow_fields.items()
            if name in other.arrow_fields and field.equals(other.arrow_fields[name], check_metadata=True)
        }
        return FileMetadata(self.schema, key_values, fields)


@dataclass(frozen=True)
class Columns:
    schema: pl.Schema
    # Text from a delimited file that was never given a type. It may hold numbers, and empty means the same as null.
    untyped: frozenset[str] = frozenset()
    # The position in the job of the last step that set each column. Columns as they were read are absent.
    set_by: Mapping[str, int] = field(default_factory=dict)
    # Lists of text that was never given a type.
    untyped_lists: frozenset[str] = frozenset()
    # As `set_by`, without the Python functions that got the column, and so may have left it as it was.
    computed_by: Mapping[str, int] = field(default_factory=dict)
    file_metadata: FileMetadata | None = field(default=None, compare=False)

    def select_file_metadata(self) -> FileMetadata | None:
        """Return the inputs' metadata without the types of the columns that steps have set."""
        if (metadata := self.file_metadata) is None:
            return None
        fields = {
            name: field
            for name, field in metadata.arrow_fields.items()
            if name not in self.set_by and self.schema.get(name) == metadata.schema[name]
        }
        return FileMetadata(metadata.schema, metadata.key_values, fields)

    def find(self, name: str) -> str:
        """The column that the user means by this name."""
        if not isinstance(name, str):
            raise JobError(f"A column is named by text, not by {name!r}.")
        found = name if name in self.schema else match_name(name, self.schema)
        if found is None:
            raise MissingColumnError(f"There is no column {name!r}. {choices(str(name), self.schema)}", name)
        require_plain(found)
        return found

    def has(self, name: str) -> bool:
        return match_name(name, self.schema) is not None

    def name_original(self, name: str) -> str:
        """Return the hidden column that holds the values of `name` from before any Python function got them."""
        return f"{HIDDEN}original{self.computed_by.get(name, '')} {name}"

    def find_all(self, names: Iterable[str]) -> list[str]:
        found = [self.find(name) for name in names]
        if len(set(found)) < len(found):
            raise JobError(f"A column is named twice in {found}.")
        return found

    def require_free(self, names: Iterable[str]) -> None:
        """Refuses a step whose own columns would overwrite the user's."""
        if taken := [name for name in names if name in self.schema]:
            raise JobError(f"The step adds the column {taken[0]!r}, which the rows already have. Rename that column.")
