"""`KeyMap`: a table from key columns to value columns, in memory or on disk."""

import os
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import polars as pl

from rowmill.columns import Columns, Names, as_names
from rowmill.connectors.api import PathLike
from rowmill.connectors.blocks import frame_blocks
from rowmill.dtypes import convert_values, parse_type
from rowmill.errors import InputError, JobError
from rowmill.keys.map_steps import MapStep
from rowmill.keys.map_table import open_committed
from rowmill.keys.open_map import MapMemory
from rowmill.keys.table import Table
from rowmill.protocols import Block, Reader, Source, Step
from rowmill.storage.disk import as_folder
from rowmill.storage.manifest import MANIFEST


@dataclass(frozen=True, init=False)
class KeyMap(Source):
    """A table from key columns to value columns. Its methods give steps, and it is also an input.

    Args:
        path: The folder that holds it. Without one it lives in this object. Either moves only when a push commits.
        key: The rows' key columns. A stored map knows its own; other names stand for them in order.
        value: The rows' value columns, or a dict that also gives their types. A new map without any is a set.
    """

    path: Path | None
    key: tuple[str, ...]
    value: Mapping[str, pl.DataType | None]
    memory: MapMemory = field(compare=False, repr=False)

    def __init__(
        self, path: PathLike | None = None, key: Names | None = None, value: Names | Mapping[str, Any] | None = None
    ) -> None:
        values: dict[str, pl.DataType | None]
        if isinstance(value, Mapping):
            values = {name: parse_type(kind) for name, kind in value.items()}
        else:
            values = dict.fromkeys(as_names(value))
        if both := set(as_names(key)) & set(values):
            raise JobError(f"{both.pop()!r} cannot be both a key and a value.")
        vars(self).update(
            path=None if path is None else as_folder(path, "A key map"),
            key=as_names(key),
            value=values,
            memory=MapMemory(),
        )

    def __str__(self) -> str:
        return os.fspath(self.path) if self.path else f"in memory by {', '.join(self.key)}"

    def __len__(self) -> int:
        table = self.committed()
        return table.size if table else 0

    def __bool__(self) -> bool:
        return True

    def put(self, if_absent: bool = False) -> Step:
        """Stores the row's values under its key, or with `if_absent` only if the key is not there."""
        return MapStep(self, "put_if_absent" if if_absent else "put")

    def get(self, prefix: str = "") -> Step:
        """Sets the value columns, each named after `prefix`, to what the map holds: null if the key is absent."""
        return MapStep(self, "get", prefix=prefix)

    def add(self, amount: float | None = None) -> Step:
        """Adds the row's values, or this amount, to the key's. `add(1)` counts. A null adds nothing."""
        if amount is not None and (isinstance(amount, bool) or not isinstance(amount, int | float)):
            raise JobError(f"add takes a number, or nothing to add the row's value columns, not {amount!r}.")
        return MapStep(self, "add", amount)

    def min(self) -> Step:
        """Keeps the lower of the row's and the key's value, in each value column."""
        return MapStep(self, "min")

    def max(self) -> Step:
        """Keeps the higher of the row's and the key's value, in each value column."""
        return MapStep(self, "max")

    def delete(self) -> Step:
        """Removes the row's key."""
        return MapStep(self, "delete")

    @property
    def frame(self) -> pl.DataFrame:
        """All entries, in no fixed order."""
        table = self.existing()
        return pl.concat([table.layout.schema.to_frame(), *table.scan()])

    def lookup(self, *key: Any) -> dict[str, Any] | None:
        """The entry with these values in its key columns, or None. Text is read as the column's type."""
        table = self.existing()
        if len(key) != len(table.layout.key):
            raise JobError(
                f"The key of {self} is {list(table.layout.key)}, so it takes as many values, not {len(key)}."
            )
        columns = [
            convert_values(pl.Series(name, [part]), table.layout.schema[name])
            for name, part in zip(table.layout.key, key, strict=True)
        ]
        if any(cause is not None for _, cause in columns):
            return None
        ids = table.find(table.layout.keys_of(pl.DataFrame([column for column, _ in columns])))
        return table.take(ids).row(0, named=True) if ids[0] >= 0 else None

    @property
    def identity(self) -> Hashable:
        """Equal for descriptions of the same table."""
        return self.path.resolve() if self.path else id(self.memory)

    def committed(self) -> Table | None:
        return open_committed(self.path) if self.path else self.memory.versions.latest

    @property
    def files(self) -> Sequence[Path] | None:
        return [self.path / MANIFEST] if self.path and (self.path / MANIFEST).exists() else None

    @property
    def reads_snapshot(self) -> bool:
        return True

    def open(self, notice: Callable[[str], None]) -> Sequence[Reader]:
        return [_MapReader(str(self), self.existing())]

    def existing(self) -> Table:
        if (table := self.committed()) is None:
            raise InputError(f"There is no key map {self}.")
        return table


class _MapReader(Reader):
    def __init__(self, name: str, table: Table) -> None:
        self.name, self.columns, self.size = name, Columns(table.layout.schema, table.layout.untyped), table.size
        self._table = table

    def blocks(self, rows: int | None) -> Iterator[Block]:
        return frame_blocks(self._table.scan(), rows, self.size)
