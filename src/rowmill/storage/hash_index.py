"""Finds rows by their keys: in memory while it is small, in a mapped .npy file beyond that."""

import io
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from rowmill.errors import StateError
from rowmill.storage import index_kernels
from rowmill.storage.hashing import Hashes
from rowmill.storage.keyed import Keys, Rows, StoredRows

NewFile = Callable[[str], Path]
_MAX_LOAD = 0.6
_MAX_SLOT_BITS = 31
_SLOTS_IN_MEMORY = 1 << 20


class HashIndex:
    """Two keys can share what it keeps of a hash, so the keys themselves are always compared."""

    def __init__(self, slots: NDArray[np.uint64] | None = None, file: Path | None = None) -> None:
        self._slots = np.zeros(16, np.uint64) if slots is None else slots
        self.file = file

    @classmethod
    def open(cls, file: Path) -> HashIndex:
        return cls(np.asarray(np.load(file, mmap_mode="r")), file)

    @property
    def _bits(self) -> tuple[int, int]:
        """The shift that gives a hash's home, and the width of a row number."""
        slot_bits = len(self._slots).bit_length() - 1
        return 64 - slot_bits, slot_bits + 2

    def find(self, keys: Keys, stored: StoredRows, names: Sequence[str]) -> Rows:
        """The row that holds each key in the named columns, or -1."""
        rows = self.find_candidates(keys.hashes, 0)
        unsure, skip = np.flatnonzero(rows >= 0), 0
        while len(unsure):
            wrong, skip = unsure[stored.differ(keys.at(unsure).frame, names, rows[unsure])], skip + 1
            if len(wrong):
                rows[wrong] = self.find_candidates(keys.hashes[wrong], skip)
            unsure = wrong[rows[wrong] >= 0]
        return rows

    def find_candidates(self, hashes: Hashes, skip: int = 0) -> Rows:
        """Return the row of each hash's first matching slot after `skip` matching ones, or -1. No key is compared."""
        rows = np.empty(len(hashes), np.int64)
        index_kernels.find_candidates(hashes, self._slots, *self._bits, skip, rows)
        return rows

    def point(self, hashes: Hashes, replaced: Rows, first_row: int) -> None:
        index_kernels.point_to(hashes, replaced, first_row, self._slots, *self._bits)

    def insert(self, hashes: Hashes, rows: Rows, *, force: bool = False) -> Rows:
        """Point each hash to its row. Return the indices of the hashes that were skipped as possibly present."""
        skipped = np.empty(len(hashes), np.bool_)
        index_kernels.insert_hashes(hashes, rows, force, self._slots, *self._bits, skipped)
        return np.flatnonzero(skipped)

    def reserve(self, keys: int, rows: int, new_file: NewFile | None) -> None:
        """Makes room for this many keys in all, with row numbers up to `rows`."""
        size = len(self._slots)
        while keys > size * _MAX_LOAD or rows >= size * 4:
            size *= 2
        if size == len(self._slots):
            return
        if size > 1 << _MAX_SLOT_BITS:
            raise StateError("One table can hold 1,200,000,000 keys, and this has more.")
        old_slots, old_row_bits, old_file = self._slots, self._bits[1], self.file
        self.file = new_file(".npy") if new_file and size > _SLOTS_IN_MEMORY else None
        self._slots = _mapped_zeros(self.file, size) if self.file else np.zeros(size, np.uint64)
        if old_slots.any():
            index_kernels.move_slots(old_slots, old_row_bits, self._slots, *self._bits)
        if old_file:
            old_file.unlink()

    def rows_in_use(self, rows: int) -> NDArray[np.bool_]:
        used = np.zeros(rows + 1, np.bool_)
        for start in range(0, len(self._slots), _SLOTS_IN_MEMORY):
            used[self._slots[start : start + _SLOTS_IN_MEMORY] & np.uint64((1 << self._bits[1]) - 1)] = True
        return used[1:]

    def save(self, new_file: NewFile) -> Path:
        if self.file is None:
            self.file = new_file(".npy")
            with self.file.open("wb") as file:
                file.write(_header(len(self._slots)))
                file.write(self._slots.data)
        return self.file


def _header(size: int) -> bytes:
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<u8", "fortran_order": False, "shape": (size,)})
    return header.getvalue()


def _mapped_zeros(path: Path, size: int) -> NDArray[np.uint64]:
    # The zeros are really written: filling a hole in a mapped file on a full disk would kill the process.
    zeros = bytes(1 << 20)
    with path.open("wb") as file:
        file.write(_header(size))
        for _ in range(8 * size // len(zeros)):
            file.write(zeros)
    return np.asarray(np.load(path, mmap_mode="r+"))
