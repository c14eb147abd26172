"""Temporary storage for `diff`: rows and key indexes that stay in memory up to a budget and in mapped files beyond."""

import itertools
from collections.abc import Callable
from pathlib import Path

import numpy as np
import polars as pl

from rowmill.storage.disk import writing
from rowmill.storage.frames import map_frame, size_of, write_frame
from rowmill.storage.hash_index import HashIndex
from rowmill.storage.keyed import Keys, Rows, StoredRows, storable, take

CHUNK_ROWS = 1 << 17
_FILE_BYTES = 16 << 20
# At the lowest load factor.
_INDEX_BYTES_PER_KEY = 27


class SpillDirectory:
    """Names temporary files, and tracks how many bytes may still be kept in memory."""

    def __init__(self, path: Path, memory_bytes: int) -> None:
        self.path = path
        self._free_bytes = memory_bytes
        self._file_numbers = itertools.count()

    def create_path(self, suffix: str) -> Path:
        return self.path / f"{next(self._file_numbers)}{suffix}"

    def try_reserve(self, byte_count: int) -> bool:
        if byte_count > self._free_bytes:
            return False
        self._free_bytes -= byte_count
        return True

    def allocate_zeros(self, length: int) -> Rows:
        if not length or self.try_reserve(8 * length):
            return np.zeros(length, np.int64)
        path = self.create_path(".bin")
        with writing(f"temporary files in {self.path}"), path.open("wb") as file:
            # The zeros are written, because filling a sparse mapped file on a full disk raises SIGBUS.
            for start in range(0, 8 * length, _FILE_BYTES):
                file.write(bytes(min(_FILE_BYTES, 8 * length - start)))
        return np.asarray(np.memmap(path, np.int64, "r+"))


class FrameBuffer:
    """An append-only list of frames with one schema. Mapped frames stay valid after their files are removed."""

    def __init__(self, schema: pl.Schema, directory: SpillDirectory) -> None:
        self.schema = schema
        self._directory = directory
        self._frames = [storable(schema.to_frame())]
        self._pending: list[pl.DataFrame] = []
        self._pending_bytes = 0

    def append(self, rows: pl.DataFrame) -> None:
        if not rows.height:
            return
        rows = storable(rows)
        byte_count = size_of(rows)
        if not self._pending and self._directory.try_reserve(byte_count):
            self._frames.append(rows)
            return
        self._pending.append(rows)
        self._pending_bytes += byte_count
        if self._pending_bytes > _FILE_BYTES:
            path = self._directory.create_path(".arrow")
            with writing(f"temporary files in {self._directory.path}"):
                write_frame(pl.concat(self._pending, rechunk=False), path)
            self._frames.append(map_frame(path))
            self._pending = []
            self._pending_bytes = 0

    def get_frame(self) -> pl.DataFrame:
        """Return all rows, in the types that `storable` gives."""
        return pl.concat([*self._frames, *self._pending], rechunk=False)

    def scan(self) -> pl.LazyFrame:
        """Return all rows, in the types of `schema`."""
        rows = self.get_frame()
        stored_schema = rows.schema
        return rows.lazy().cast({name: dtype for name, dtype in self.schema.items() if stored_schema[name] != dtype})


def build_index(
    rows: pl.DataFrame, keep_last: bool, directory: SpillDirectory, on_duplicates: Callable[[Rows, Rows], None]
) -> HashIndex:
    """Index the first or last row of each key. `rows` has the key columns and then the hash of each key.

    `on_duplicates` receives the ids of rows that are left out, and for each the id of the indexed row with its key.
    """
    index = HashIndex()
    stored = StoredRows(rows[:, :-1])
    names = stored.frame.columns
    with writing(f"temporary files in {directory.path}"):
        is_in_memory = directory.try_reserve(_INDEX_BYTES_PER_KEY * rows.height)
        index.reserve(rows.height, rows.height, None if is_in_memory else directory.create_path)
    step = -1 if keep_last else 1
    for start in range(0, rows.height, CHUNK_ROWS)[::step]:
        hashes = rows[start : start + CHUNK_ROWS].to_series(-1).to_numpy()[::step]
        ids = np.arange(start, start + len(hashes))[::step]
        if not len(skipped := index.insert(hashes, ids)):
            continue
        ids = ids[skipped]
        keys = Keys(take(stored.frame, ids), hashes[skipped])
        # A key that is not found only shares the stored bits of its hash with another key.
        is_collision = (index.find(keys, stored, names) < 0) & (keys.first_occurrences() == np.arange(len(ids)))
        index.insert(keys.hashes[is_collision], ids[is_collision], force=True)
        if len(duplicates := np.flatnonzero(~is_collision)):
            on_duplicates(ids[duplicates], index.find(keys.at(duplicates), stored, names))
    return index
