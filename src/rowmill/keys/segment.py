"""A segment: rows in Arrow files under one hash index. It grows while a push writes to it, and never after."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import polars as pl

from rowmill.columns import HIDDEN
from rowmill.errors import StateError
from rowmill.protocols import Cluster, Resident
from rowmill.runners.cluster import Rebuilt
from rowmill.storage.frames import MapFile, detach, map_file, map_frame, size_of, write_frame
from rowmill.storage.hash_index import HashIndex, NewFile
from rowmill.storage.keyed import Keys, Rows, StoredRows

# True in a tombstone: a row that says its key was deleted.
DELETED = HIDDEN + "deleted"
# In a feed's state: the version that stored the row, and the last version in which its key was new or changed.
STORED_IN = HIDDEN + "stored_in"
CHANGED_IN = HIDDEN + "changed_in"
VERSION_COLUMNS = (STORED_IN, CHANGED_IN)
_FILE_BYTES = 16 << 20
_LOOSE_FRAMES = 8


class Segment(Resident):
    def __init__(self, empty: pl.DataFrame, key: Sequence[str], new_file: NewFile | None) -> None:
        """`empty` has the columns, DELETED included. Without `new_file`, all rows stay in memory."""
        self._stored = StoredRows(empty)
        # How many distinct keys it has. Fewer than its rows if a key was put again.
        self.keys = 0
        self.index = HashIndex()
        self.files: list[Path] = []
        # The ids in its table of its tombstones and of the older rows that it supersedes, once they are known. They
        # stay valid, since a merge replaces only the newest segments of a table.
        self.dead_ids: Rows | None = None
        self.dead_ids_file: Path | None = None
        self._key, self._new_file = list(key), new_file
        # The rows are those in files, then those packed into buffers of their own, then those as they were put.
        self._filed = empty
        self._packed: list[pl.DataFrame] = []
        self._loose: list[pl.DataFrame] = []

    @classmethod
    def open(
        cls, files: Sequence[Path], index: Path, key: Sequence[str], is_versioned: bool, map_file: MapFile = map_file
    ) -> Segment:
        rows = pl.concat((map_frame(file, map_file) for file in files), rechunk=False)
        if is_versioned and STORED_IN not in rows.columns:  # Format version 1, whose state becomes version 1.
            rows = rows.hstack([pl.Series(name, np.ones(rows.height, np.uint32)) for name in VERSION_COLUMNS])
        segment = cls(rows, key, None)
        segment.files, segment.index, segment.keys = list(files), HashIndex.open(index), segment.rows.height
        return segment

    def for_workers(self, cluster: Cluster) -> object:
        """Workers that see its files map them. Others are sent its rows."""
        index = self.index.file
        if index and self.files and not (self._packed or self._loose) and index.exists() and cluster.sees(index):
            files = [file.absolute() for file in self.files]
            is_versioned = STORED_IN in self.rows.columns
            return Rebuilt(_reopened, (files, index.absolute(), self._key, is_versioned, index.stat().st_mtime_ns))
        return Rebuilt(_received, (self.rows, self.index, self._key, self.keys))

    @property
    def rows(self) -> pl.DataFrame:
        return self._stored.frame

    def find(self, keys: Keys) -> Rows:
        """The row that holds each key, tombstones included, or -1."""
        if not self.keys or not len(keys):
            return np.full(len(keys), -1, np.int64)
        return self.index.find(keys, self._stored, self._key)

    def put(self, rows: pl.DataFrame, keys: Keys, replaced: Rows | None = None) -> None:
        """Adds rows with distinct keys. `replaced` is what `find` says of them, and None if all are known to be new."""
        if not rows.height:
            return
        replaced = np.full(rows.height, -1, np.int64) if replaced is None else replaced
        self.keys += int(np.count_nonzero(replaced < 0))
        self.reserve(self.keys, self.rows.height + rows.height)
        self.index.point(keys.hashes, replaced, self.rows.height)
        self._loose.append(rows)
        unfiled = sum(map(size_of, self._packed + self._loose))
        if self._new_file and unfiled > _FILE_BYTES:
            self._file(self._new_file)
        elif len(self._loose) == _LOOSE_FRAMES:
            self._pack()
        self._stored = StoredRows(pl.concat([self._filed, *self._packed, *self._loose], rechunk=False))

    def reserve(self, keys: int, rows: int) -> None:
        self.index.reserve(keys, rows, self._new_file)

    def save(self, new_file: NewFile) -> tuple[list[Path], Path]:
        """The files of its rows, and that of its index."""
        if self._packed or self._loose:
            self._file(new_file)
        return self.files, self.index.save(new_file)

    def save_dead_ids(self, new_file: NewFile) -> Path | None:
        if self.dead_ids_file is None and self.dead_ids is not None:
            self.dead_ids_file = new_file(".npy")
            np.save(self.dead_ids_file, self.dead_ids)
        return self.dead_ids_file

    def discard(self) -> None:
        for file in [*self.files, *filter(None, [self.index.file])]:
            file.unlink()

    def _pack(self) -> None:
        self._packed.append(detach(pl.concat(self._loose)))
        self._loose = []
        while len(self._packed) > 1 and self._packed[-2].height < 2 * self._packed[-1].height:
            self._packed[-2:] = [pl.concat(self._packed[-2:], rechunk=True)]

    def _file(self, new_file: NewFile) -> None:
        self.files.append(new_file(".arrow"))
        write_frame(pl.concat(self._packed + self._loose, rechunk=False), self.files[-1])
        self._filed = pl.concat([self._filed, map_frame(self.files[-1])], rechunk=False)
        self._packed, self._loose = [], []


def _reopened(files: Sequence[Path], index: Path, key: Sequence[str], is_versioned: bool, modified: int) -> Segment:
    with suppress(OSError):
        if index.stat().st_mtime_ns == modified:
            return Segment.open(files, index, key, is_versioned)
    raise StateError(f"A worker does not see {index.parent} as the driver did. Has another run changed it meanwhile?")


def _received(rows: pl.DataFrame, index: HashIndex, key: Sequence[str], keys: int) -> Segment:
    segment = Segment(rows, key, None)
    segment.index, segment.keys = index, keys
    return segment
