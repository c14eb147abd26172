"""The top k of every method. Candidates are appended unsorted, then ranked in one go, by key and then by row."""

from typing import NamedTuple

import numpy as np

from rowmill.jit import Const, called, inlined, kernel
from rowmill.knn.lane_kernels import Array, count_above, element, load, prefetch, put, rough_tags, store, zeros

# Entries that may be appended, or read as lanes, past the point where a list counts as full.
OVERHANG = 96
# The longest list that is ranked by counting. Tags have six bits for a place.
_COUNTED = 64
# The most entries of one bucket that are left to an insertion sort.
_CROWDED = 128


class Found(NamedTuple):
    """One line for each query, nearest first. Unused places hold infinity and -1."""

    keys: Array
    rows: Array

    def part(self, lines: slice) -> Found:
        return Found(self.keys[lines], self.rows[lines])


def nothing_found(queries: int, k: int) -> Found:
    return Found(np.full((queries, k), np.inf), np.full((queries, k), -1, np.int64))


class Spare(NamedTuple):
    """Working space for `rank`."""

    keys: Array
    rows: Array
    tags: Array
    places: Array


def spare_for(entries: int) -> Spare:
    size = entries + OVERHANG
    return Spare(np.zeros(size), np.zeros(size, np.int32), np.zeros(size, np.int32), np.zeros(2 * size, np.int32))


@inlined
def precedes(key: float, row: int, other_key: float, other_row: int) -> bool:
    return key < other_key or (key == other_key and row < other_row)


@inlined
def rank(keys: Array, rows: Array, count: int, spare: Spare) -> None:
    """Sorts the first `count` entries: nearly, without branches, into `spare`; then exactly, on the way back."""
    if count <= _COUNTED:
        for block in range(0, count, 32):
            store(spare.tags, block, rough_tags(load(keys, block, 32), block))
        for block in range(0, count, 32):
            tags = load(spare.tags, block, 32)
            places = zeros(tags)
            for other in range(count):
                places = count_above(places, tags, element(spare.tags, other))
            store(spare.places, block, places)
        for entry in range(count):
            place = element(spare.places, entry)
            put(spare.keys, place, element(keys, entry))
            put(spare.rows, place, element(rows, entry))
    else:
        _distribute(keys, rows, count, spare)
    last = -np.inf
    for entry in range(count):
        key, row, place = element(spare.keys, entry), element(spare.rows, entry), entry
        if key <= last:
            while place > 0 and precedes(key, row, element(keys, place - 1), element(rows, place - 1)):
                put(keys, place, element(keys, place - 1))
                put(rows, place, element(rows, place - 1))
                place -= 1
        else:
            last = key
        put(keys, place, key)
        put(rows, place, row)


@called
def _distribute(keys: Array, rows: Array, count: int, spare: Spare) -> None:
    """A bucket sort by key into `spare`."""
    low = high = keys[0]
    for entry in range(count):
        low, high = min(low, element(keys, entry)), max(high, element(keys, entry))
    buckets, starts = 2 * count, spare.places
    scale = (buckets - 1) / max(high - low, 1e-290)
    for bucket in range(buckets):
        put(starts, bucket, 0)
    for entry in range(count):
        bucket = int((element(keys, entry) - low) * scale)
        put(spare.tags, entry, bucket)
        put(starts, bucket, element(starts, bucket) + 1)
    total = fullest = 0
    for bucket in range(buckets):
        size = element(starts, bucket)
        put(starts, bucket, total)
        total, fullest = total + size, max(fullest, size)
    for entry in range(count):
        bucket = element(spare.tags, entry)
        place = element(starts, bucket)
        put(starts, bucket, place + 1)
        put(spare.keys, place, element(keys, entry))
        put(spare.rows, place, element(rows, entry))
    if fullest > _CROWDED:
        _heapsort(spare.keys, spare.rows, count)


@called
def _heapsort(keys: Array, rows: Array, count: int) -> None:
    for step in range(count + count // 2 - 1, 0, -1):  # Steps from `count` up build the heap; the rest empty it.
        end, hole = (count, step - count) if step >= count else (step, 0)
        taken = hole if step >= count else end
        key, row = keys[taken], rows[taken]
        keys[taken], rows[taken] = keys[hole], rows[hole]
        while 2 * hole + 1 < end:
            child = 2 * hole + 1
            if child + 1 < end and precedes(keys[child], rows[child], keys[child + 1], rows[child + 1]):
                child += 1
            if not precedes(key, row, keys[child], rows[child]):
                break
            keys[hole], rows[hole], hole = keys[child], rows[child], child
        keys[hole], rows[hole] = key, row


@inlined
def deliver(keys: Array, rows: Array, count: int, found: Found, line: int) -> None:
    k = found.keys.shape[1]
    for place in range(k):
        used = place < count
        put(found.keys, line * k + place, element(keys, place) if used else np.inf)
        put(found.rows, line * k + place, element(rows, place) if used else -1)


@inlined
def prefetch_line(queries: Array, found: Found, line: int) -> None:
    """Queries are visited in z-order, so their lines lie far apart."""
    k = found.keys.shape[1]
    prefetch(queries, line * queries.shape[1])
    for place in range(0, min(k + 7, 32), 8):
        prefetch(found.keys, line * k + min(place, k - 1))
        prefetch(found.rows, line * k + min(place, k - 1))


@kernel()
def merge(keys: Const[np.float64], rows: Const[np.int64], found: Found, spare: Spare) -> None:
    """Adds more results to `found`. A row that is in both counts once."""
    k = keys.shape[1]
    for line in range(len(keys)):
        old = new = 0
        for place in range(k):
            old_key, old_row = found.keys[line, old], found.rows[line, old]
            new_key, new_row = keys[line, new], rows[line, new]
            takes_new = precedes(new_key, new_row, old_key, old_row)
            spare.keys[place], spare.rows[place] = (new_key, new_row) if takes_new else (old_key, old_row)
            old += not takes_new
            new += takes_new or new_row == old_row
        deliver(spare.keys, spare.rows, k, found, line)
