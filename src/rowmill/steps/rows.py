"""Small steps on single rows: a hash, a number, the input's name, a look, and one row for each item of a list."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import polars as pl

from rowmill.columns import ROW, Columns, set_columns, visible
from rowmill.errors import JobError, at_least, escape_control_characters, first_line
from rowmill.protocols import Kind, Needs, Operator, Outlet, RowFailure, Run, Step
from rowmill.storage.hashing import hash_rows
from rowmill.storage.streaming import POLARS_CONFIG_LOCK


@dataclass(frozen=True)
class HashColumns(Step, Operator):
    name: str
    of: tuple[str, ...]

    def __str__(self) -> str:
        return f"hash_columns({self.name})"

    @property
    def sets(self) -> Sequence[str]:  # type: ignore[override]
        return (self.name,)

    def open(self, columns: Columns, run: Run) -> Sequence[Operator]:
        return [HashColumns(self.name, tuple(map(columns.find, self.of)))]

    def apply(self, rows: pl.DataFrame, outlet: Outlet) -> pl.DataFrame:
        return set_columns(rows, [pl.Series(self.name, hash_rows([rows[name] for name in self.of], rows.height))])


def hash_columns(name: str, *columns: str) -> Step:
    """Sets `name` to a 64-bit hash of the columns, in this order. It never changes between releases or machines."""
    if not columns:
        raise JobError("hash_columns takes the new column's name, then the columns to hash.")
    return HashColumns(name, columns)


@dataclass(frozen=True)
class RowNumber(Step):
    name: str
    start: int

    def __str__(self) -> str:
        return f"row_number({self.name})"

    @property
    def remembers(self) -> bool:
        return True

    def open(self, columns: Columns, run: Run) -> Sequence[Operator]:
        twins = [placed.position for placed in run.steps if placed.step == self]
        return [_Number(self.name, self.start, run.carried(f"{self} {twins.index(run.position)}"))]


class _Number(Operator):
    kind = Kind.ORDERED
    needs = Needs()

    def __init__(self, name: str, start: int, carried: dict[str, Any]) -> None:
        self.sets, self._carried = [name], carried
        carried.setdefault("next", start)

    def apply(self, rows: pl.DataFrame, outlet: Outlet) -> pl.DataFrame:
        start = self._carried["next"]
        self._carried["next"] += rows.height
        return rows.with_columns(pl.int_range(start, start + rows.height, eager=True).alias(self.sets[0]))


def row_number(name: str = "row", start: int = 1) -> Step:
    """Numbers the rows that reach this step, through all inputs of the push."""
    at_least("start", start, 0)
    return RowNumber(name, start)


@dataclass(frozen=True)
class SourceFile(Step):
    name: str

    def __str__(self) -> str:
        return f"source_file({self.name})"

    def open(self, columns: Columns, run: Run) -> Sequence[Operator]:
        return [_NameInput(self.name, run)]


class _NameInput(Operator):
    kind = Kind.ORDERED
    needs = Needs()

    def __init__(self, name: str, run: Run) -> None:
        self.sets, self._run = [name], run

    def apply(self, rows: pl.DataFrame, outlet: Outlet) -> pl.DataFrame:
        return rows.with_columns(self._run.input_names(rows[ROW]).alias(self.sets[0]))


def source_file(name: str = "file") -> Step:
    """Sets `name` to the path of the file that each row came from."""
    return SourceFile(name)


@dataclass(frozen=True)
class Peek(Step):
    rows: int

    def __str__(self) -> str:
        return f"peek({self.rows})"

    @property
    def passes_rows(self) -> bool:
        return True

    def open(self, columns: Columns, run: Run) -> Sequence[Operator]:
        return [_Show(self.rows, columns.schema.to_frame())]


class _Show(Operator):
    kind = Kind.ORDERED

    def __init__(self, wanted: int, empty: pl.DataFrame) -> None:
        self._wanted = wanted
        self._seen: pl.DataFrame | None = empty

    def apply(self, rows: pl.DataFrame, outlet: Outlet) -> pl.DataFrame:
        if self._seen is not None:
            self._seen = self._seen.vstack(visible(rows).head(self._wanted - self._seen.height))
            if self._seen.height == self._wanted:
                self.finish()
        return rows

    def finish(self) -> None:
        if self._seen is not None:
            with POLARS_CONFIG_LOCK, pl.Config(tbl_rows=-1, tbl_cols=-1):
                table = str(self._seen)
            print(escape_control_characters(table), file=sys.stderr)
        self._seen = None


def peek(n: int = 5) -> Step:
    """Prints the first n rows that reach this step to standard error. All rows go on."""
    at_least("n", n, 1)
    return Peek(n)


@dataclass(frozen=True)
class Explode(Step):
    lists: tuple[str, ...]

    def __str__(self) -> str:
        return f"explode({', '.join(self.lists)})"

    def open(self, columns: Columns, run: Run) -> Sequence[Operator]:
        names = columns.find_all(self.lists)
        for name in names:
            if not isinstance(columns.schema[name], pl.List | pl.Array | pl.Null):
                raise JobError(
                    f"Column {name!r} is {columns.schema[name]}, not a list. Split text with .str.split() first."
                )
        return [_Explode(names)]


class _Explode(Operator):
    fans_out = True

    def __init__(self, names: Sequence[str]) -> None:
        self.sets = names

    def apply(self, rows: pl.DataFrame, outlet: Outlet) -> pl.DataFrame:
        rows = set_columns(
            rows, [rows[name].cast(pl.List(pl.Null)) for name in self.sets if rows[name].dtype == pl.Null]
        )
        # Other lists are copied whole for each item.
        copied = [column for column in rows.get_columns() if column.dtype.is_nested() and column.name not in self.sets]
        cells = rows.width + sum(column.estimated_size() for column in copied) / (8 * max(rows.height, 1))
        outlet.reserve(int(len(rows[self.sets[0]].explode(empty_as_null=True)) * cells))
        try:
            return rows.explode(pl.selectors.by_name(self.sets), empty_as_null=True)
        except pl.exceptions.ShapeError as error:
            raise RowFailure(f"the lists are not of one length ({first_line(error)})") from error


def explode(*columns: str) -> Step:
    """Gives one row for each item of a list column, or of several of equal length. An empty list gives one null."""
    if not columns:
        raise JobError("explode needs a list column.")
    return Explode(columns)
