"""Rows gathered by the values of some columns, on disk, so that each group can be written in one go."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl
import pyarrow as pa

from rowmill.columns import HIDDEN
from rowmill.dtypes import format_as_text
from rowmill.errors import OutputError
from rowmill.storage.access import PRIVATE_MODE
from rowmill.storage.frames import mappable, size_of

MAX_GROUPS = 1_000_000
_GROUP = HIDDEN + "group"
_MEMORY_BYTES = 32 << 20
Values = tuple[str | None, ...]
Array = np.ndarray[Any, Any]


class Part(NamedTuple):
    """Some of a group's rows. Small groups share one frame."""

    frame: pl.DataFrame
    start: int
    stop: int


class Grouping:
    """Keeps runs of rows sorted by group. Groups are numbered as they first come, and keep their rows' order."""

    def __init__(self, by: Sequence[str], schema: pl.Schema, folder: Path, output: str) -> None:
        """`schema` has the columns to give back."""
        self._by, self._schema, self._folder, self._output = by, schema, folder, output
        self._numbers: dict[Values, int] = {}
        self._pending: list[pl.DataFrame] = []
        self._pending_bytes = 0
        self._runs: list[Path] = []
        self._sizes = np.zeros(0, np.int64)
        self._bytes = 0

    def add(self, rows: pl.DataFrame) -> None:
        self._pending.append(rows)
        self._pending_bytes += size_of(rows)
        if self._pending_bytes > _MEMORY_BYTES:
            self._spill()

    def groups(self) -> Iterator[tuple[Values, Iterator[Part]]]:
        """Each group's values and rows. The rows must be taken before the next group is."""
        self._spill()
        runs = Runs(self._runs, self._schema)
        yield from zip(self._numbers, runs.groups(np.arange(len(self._sizes)), self._sizes, self._bytes), strict=True)
        for path in self._runs:
            path.unlink()

    def _spill(self) -> None:
        if not self._pending:
            return
        rows = pl.concat(self._pending)
        self._bytes += self._pending_bytes
        self._pending, self._pending_bytes = [], 0
        self._runs.append(self._folder / f"run-{len(self._runs)}.arrow")
        self._runs[-1].touch(PRIVATE_MODE)
        _, numbers, counts = write_run(rows, self._by, self._schema, self._runs[-1], self._number)
        self._sizes = np.pad(self._sizes, (0, len(self._numbers) - len(self._sizes)))
        self._sizes[numbers] += counts

    def _number(self, values: Values) -> int:
        number = self._numbers.setdefault(values, len(self._numbers))
        require_few(len(self._numbers), self._output)
        return number


def require_few(groups: int, output: str) -> None:
    if groups > MAX_GROUPS:
        raise OutputError(f"Cannot write {output}: the rows need more than the limit of {MAX_GROUPS:,} files.")


def write_run(
    rows: pl.DataFrame, by: Sequence[str], schema: pl.Schema, path: Path, number: Callable[[Values], int]
) -> tuple[list[Values], Array, Array]:
    """Saves the rows in the order of their groups' numbers. Returns the groups as they came, with numbers and sizes."""
    keys = pl.DataFrame([format_as_text(rows[name]).alias(str(place)) for place, name in enumerate(by)])
    distinct = keys.unique(maintain_order=True)
    values = distinct.rows()
    numbers = np.array(list(map(number, values)), np.int64)
    distinct = distinct.with_row_index(_GROUP)
    places = keys.join(distinct, on=keys.columns, how="left", nulls_equal=True, maintain_order="left")[_GROUP]
    groups = pl.Series(_GROUP, numbers).gather(places)
    stored = pl.DataFrame([groups, *(rows[name].cast(mappable(dtype)) for name, dtype in schema.items())])
    # Arrow's older layout keeps text in row order, so reading a slice touches only its own pages.
    with path.open("wb") as file:
        stored.sort(_GROUP, maintain_order=True).write_ipc(
            file, compat_level=pl.CompatLevel.oldest(), record_batch_size=stored.height
        )
    return values, numbers, np.bincount(places.to_numpy(), minlength=len(values))


def spans(sizes: Array, most: int) -> Iterator[tuple[int, int]]:
    """Cuts groups of these sizes into stretches of at most so many rows, or of one group."""
    ends, first = np.cumsum(sizes), 0
    while first < len(sizes):
        end = max(int(np.searchsorted(ends, ends[first] - sizes[first] + most, side="right")), first + 1)
        yield first, end
        first = end


class Runs(NamedTuple):
    """Files from `write_run`, in the order of their rows."""

    paths: Sequence[Path]
    schema: pl.Schema

    def groups(self, numbers: Array, sizes: Array, all_bytes: int) -> Iterator[Iterator[Part]]:
        """The rows of each of these groups. Their numbers rise, and leave no group out between them."""
        for first, end in spans(sizes, max(int(_MEMORY_BYTES * sizes.sum() / max(all_bytes, 1)), 1)):
            slices = self._slices(numbers[first], numbers[end - 1])
            if end == first + 1:
                yield (Part(self._restored(run), 0, run.height) for run in slices)
                continue
            rows = self._restored(pl.concat(slices).sort(_GROUP, maintain_order=True))
            for start, stop in itertools.pairwise(itertools.accumulate(sizes[first:end].tolist(), initial=0)):
                yield iter([Part(rows, start, stop)])

    def _slices(self, first: int, last: int) -> Iterator[pl.DataFrame]:
        for path in self.paths:
            with pa.memory_map(str(path)) as file:
                run = pa.ipc.open_file(file).read_all()
            start, stop = np.searchsorted(run[_GROUP].to_numpy(), [first, last + 1])
            if stop > start:
                # `take` copies, so that no run stays mapped.
                yield pl.DataFrame(run.take(np.arange(start, stop)))

    def _restored(self, rows: pl.DataFrame) -> pl.DataFrame:
        return pl.DataFrame([rows[name].cast(dtype) for name, dtype in self.schema.items()])
