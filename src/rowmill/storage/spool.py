"""Frames parked until a blocking step has seen them all."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import polars as pl

from rowmill.dtypes import ColumnTypes, cast_columns_or_raise, promote_schemas
from rowmill.storage.disk import writing
from rowmill.storage.frames import fit_to_hold, size_of


class Spool:
    """Keeps the first `memory` bytes in memory, and the rest in Arrow files."""

    def __init__(self, folder: Path, memory: int = 0) -> None:
        self.size = 0
        self.folder, self._memory = folder, memory
        self._parts: list[pl.DataFrame | Path] = []

    def add(self, frame: pl.DataFrame) -> None:
        self.size += size_of(frame)
        if self.size < self._memory:
            self._parts.append(fit_to_hold(frame, len(self._parts)))
            return
        path = self.folder / f"{len(self._parts):08}.arrow"
        with writing(f"temporary files in {self.folder}"), path.open("wb") as file:
            frame.clone().write_ipc(file)  # Writing locks the frame object against other threads that share it.
        self._parts.append(path)

    def drain(self, *, backwards: bool = False) -> Iterator[pl.DataFrame]:
        """The frames, each let go once read."""
        parts, self._parts = self._parts[:: 1 if backwards else -1], []
        while parts:
            part = parts.pop()
            yield part if isinstance(part, pl.DataFrame) else pl.read_ipc(part.read_bytes())
            if isinstance(part, Path):
                part.unlink()

    def scan(self, schema: pl.Schema) -> pl.LazyFrame:
        """All frames, which have this schema."""
        frames = [part for part in self._parts if isinstance(part, pl.DataFrame)]
        files = [part for part in self._parts if isinstance(part, Path)]
        in_memory = pl.concat([schema.to_frame(), *frames], rechunk=False).lazy()
        return pl.concat([in_memory, pl.scan_ipc(files, glob=False)], parallel=False) if files else in_memory

    def sorted(self, by: Sequence[str]) -> Iterator[pl.DataFrame]:
        """Frames of any columns, in the order of those of `by` that any of them has, nulls first."""
        if self._parts:
            parts = [
                part.lazy() if isinstance(part, pl.DataFrame) else pl.scan_ipc(part, glob=False) for part in self._parts
            ]
            schema: ColumnTypes = {}
            for part in parts:
                schema = promote_schemas(schema, part.collect_schema())
            rows = pl.concat([_cast_part(part, schema) for part in parts], how="diagonal")
            yield from rows.sort([name for name in by if name in rows.collect_schema()]).collect_batches()


def _cast_part(rows: pl.LazyFrame, schema: ColumnTypes) -> pl.LazyFrame:
    promoted = pl.Schema({name: schema[name] for name in rows.collect_schema()})
    if promoted == rows.collect_schema():
        return rows
    return rows.map_batches(partial(cast_columns_or_raise, schema=promoted), schema=promoted, streamable=True)
