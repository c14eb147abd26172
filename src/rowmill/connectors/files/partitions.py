"""Hive partitions: directories named `column=value`, whose values are columns of the files below them."""

import datetime
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from urllib.parse import unquote

import polars as pl

from rowmill.columns import ROW, match_name
from rowmill.protocols import Block, Parsed, Reader

NULL_VALUE = "__HIVE_DEFAULT_PARTITION__"
# Only the canonical form is a number, so that `zip=00501` stays text.
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,18}")
_DATE = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}")
# The characters that Hive escapes, and those that some file system forbids or drops.
_ESCAPED = re.compile(r"""[\x00-\x1f\x7f"#%'*/:<=>?\[\\\]^{|}]|[. ]\Z""")

Partition = Mapping[str, str | None]


def parse_partition(directories: Sequence[str]) -> Partition:
    partition: dict[str, str | None] = {}
    for directory in directories:
        name, _, value = directory.partition("=")
        partition[unquote(name)] = None if value == NULL_VALUE else unquote(value)
    return partition


def select_partition_directories(relative_path: str) -> tuple[str, ...]:
    """Return the directories of the form `column=value` in a file's path."""
    if "=" not in relative_path:
        return ()
    return tuple(directory for directory in relative_path.split("/")[:-1] if directory.find("=") > 0)


def encode_partition_value(value: str | None, *, escape_all: bool = False) -> str:
    """`escape_all` gives another encoding of the same value, for file systems that ignore letter case."""
    if value is None:
        return NULL_VALUE
    if escape_all or value == NULL_VALUE:
        return "".join(f"%{byte:02X}" for byte in value.encode())
    return _ESCAPED.sub(lambda match: f"%{ord(match[0]):02X}", value)


def infer_partition_types(partitions: Sequence[Partition]) -> dict[str, pl.DataType]:
    """Return Int64 or Date for each column whose values all have that form."""
    types: dict[str, pl.DataType] = {}
    for name in {name for partition in partitions for name in partition}:
        values = {value for partition in partitions if (value := partition.get(name)) is not None}
        if values and all(_INTEGER.fullmatch(value) and -(2**63) <= int(value) < 2**63 for value in values):
            types[name] = pl.Int64()
        elif values and all(map(_is_date, values)):
            types[name] = pl.Date()
    return types


def _is_date(text: str) -> bool:
    try:
        datetime.date.fromisoformat(text)
    except ValueError:
        return False
    return bool(_DATE.fullmatch(text))


class PartitionReader(Reader):
    """Adds the partition's values to each row. A column that the file also has is read from the file."""

    def __init__(self, reader: Reader, partition: Partition, types: Mapping[str, pl.DataType]) -> None:
        self.name = reader.name
        self.size = reader.size
        self.sparse = reader.sparse
        self._reader = reader
        self._values = [
            pl.Series(name, [value], pl.String)
            for name, value in partition.items()
            if match_name(name, reader.columns.schema) is None
        ]
        self._values = [_parse_value(value, types.get(value.name)) for value in self._values]
        self.columns = replace(
            reader.columns,
            schema=pl.Schema({**reader.columns.schema, **{value.name: value.dtype for value in self._values}}),
            untyped=reader.columns.untyped | {value.name for value in self._values if value.dtype == pl.String},
        )

    def blocks(self, rows: int | None) -> Iterator[Block]:
        for block in self._reader.blocks(rows):
            yield _PartitionBlock(block, self._values, block.size)


def _parse_value(text: pl.Series, dtype: pl.DataType | None) -> pl.Series:
    return text.str.to_date("%Y-%m-%d") if dtype == pl.Date else text.cast(dtype or pl.String)


@dataclass
class _PartitionBlock(Block):
    block: Block
    # Each has one element.
    values: Sequence[pl.Series]
    size: int

    def read(self) -> Parsed:
        parsed = self.block.read()
        unreadable = [replace(records, rows=self._add_values(records.rows)) for records in parsed.unreadable]
        return replace(parsed, rows=self._add_values(parsed.rows), unreadable=unreadable)

    def texts(self, indices: Sequence[int]) -> Sequence[str] | pl.Series | None:
        return self.block.texts(indices)

    def _add_values(self, rows: pl.DataFrame) -> pl.DataFrame:
        file_columns = [column for column in rows.get_columns() if column.name != ROW]
        return pl.DataFrame(
            [*file_columns, *(value.new_from_index(0, rows.height) for value in self.values), rows[ROW]]
        )
