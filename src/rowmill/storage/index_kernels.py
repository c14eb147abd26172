"""An open-addressing table from hashes to row numbers.

A slot is 0 if empty. Otherwise its low `row_bits` hold the row number plus one, and the rest is the top of the hash.
A hash's home is its top `64 - shift` bits, so slots lie nearly in hash order and growing the table is sequential.
"""

import numpy as np
from numpy.typing import NDArray

from rowmill.jit import Const, inlined, kernel
from rowmill.storage.memory_kernels import prefetch

_ONE = np.uint64(1)
_AHEAD = 24


@inlined
def _prefetch_home(hashes: Const[np.uint64], i: int, slots: Const[np.uint64], shift: int) -> None:
    """Asks for the slot of a key some way ahead, so that cache misses overlap."""
    prefetch(
        np.int64(slots.ctypes.data + np.uint64(8) * (hashes[min(i + _AHEAD, len(hashes) - 1)] >> np.uint64(shift)))
    )


@kernel(interpret=2000)
def find_candidates(
    hashes: Const[np.uint64], slots: Const[np.uint64], shift: int, row_bits: int, skip: int, rows: NDArray[np.int64]
) -> None:
    """The row of each hash's first matching slot after `skip` matching ones, or -1."""
    last, row_mask = np.uint64(len(slots) - 1), (_ONE << np.uint64(row_bits)) - _ONE
    for i in range(len(hashes)):
        _prefetch_home(hashes, i, slots, shift)
        at, to_skip, row = hashes[i] >> np.uint64(shift), skip, -1
        while slots[at]:
            if (slots[at] ^ hashes[i]) <= row_mask:
                if to_skip == 0:
                    row = int(slots[at] & row_mask) - 1
                    break
                to_skip -= 1
            at = (at + _ONE) & last
        rows[i] = row


@kernel(interpret=2000)
def point_to(
    hashes: Const[np.uint64],
    replaced: Const[np.int64],
    first_row: int,
    slots: NDArray[np.uint64],
    shift: int,
    row_bits: int,
) -> None:
    """Points each hash to a row from `first_row` on: in the slot of the row that it replaces, or for -1 a new one."""
    last, row_mask = np.uint64(len(slots) - 1), (_ONE << np.uint64(row_bits)) - _ONE
    for i in range(len(hashes)):
        _prefetch_home(hashes, i, slots, shift)
        at, old = hashes[i] >> np.uint64(shift), np.uint64(replaced[i] + 1)
        while (slots[at] & row_mask) != old:
            at = (at + _ONE) & last
        slots[at] = (hashes[i] & ~row_mask) | np.uint64(first_row + i + 1)


@kernel(interpret=2000)
def insert_hashes(
    hashes: Const[np.uint64],
    rows: Const[np.int64],
    force: bool,
    slots: NDArray[np.uint64],
    shift: int,
    row_bits: int,
    skipped: NDArray[np.bool_],
) -> None:
    """Point each hash to its row. Without `force`, a hash that matches an occupied slot is marked in `skipped`."""
    last = np.uint64(len(slots) - 1)
    row_mask = (_ONE << np.uint64(row_bits)) - _ONE
    for i in range(len(hashes)):
        _prefetch_home(hashes, i, slots, shift)
        at = hashes[i] >> np.uint64(shift)
        while slots[at] and (force or (slots[at] ^ hashes[i]) > row_mask):
            at = (at + _ONE) & last
        skipped[i] = slots[at] != 0
        if not skipped[i]:
            slots[at] = (hashes[i] & ~row_mask) | np.uint64(rows[i] + 1)


@kernel(interpret=10_000)
def move_slots(old: Const[np.uint64], old_row_bits: int, slots: NDArray[np.uint64], shift: int, row_bits: int) -> None:
    last, row_mask = np.uint64(len(slots) - 1), (_ONE << np.uint64(row_bits)) - _ONE
    old_row_mask = (_ONE << np.uint64(old_row_bits)) - _ONE
    for slot in old:
        if slot:
            at = slot >> np.uint64(shift)
            while slots[at]:
                at = (at + _ONE) & last
            slots[at] = (slot & ~row_mask) | (slot & old_row_mask)


@kernel(interpret=2000)
def first_with_hash(hashes: Const[np.uint64], table: NDArray[np.uint32], firsts: NDArray[np.int64]) -> None:
    """For each hash, where it first occurs. `table` is zeroed, and a power of two longer than `hashes`."""
    last = np.uint64(len(table) - 1)
    for i in range(len(hashes)):
        at = hashes[i] & last
        while table[at] and hashes[table[at] - 1] != hashes[i]:
            at = (at + _ONE) & last
        if not table[at]:
            table[at] = i + 1
        firsts[i] = table[at] - 1


@kernel(interpret=2000)
def mark(rows: Const[np.int64], bits: NDArray[np.uint8], again: NDArray[np.bool_]) -> None:
    """Sets the bit of each row that is not -1, and says whether it was set already."""
    for i in range(len(rows)):
        if rows[i] >= 0:
            bit = np.uint8(1 << (rows[i] & 7))
            again[i] = (bits[rows[i] >> 3] & bit) != 0
            bits[rows[i] >> 3] |= bit
