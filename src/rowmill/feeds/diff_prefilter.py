"""The fast path of `diff` for delimited text: records that both inputs have byte for byte are never parsed.

Two identical records are an unchanged row, provided that they are well-formed and that no other record has their key.
Removing such pairs cannot change the result, so the records that remain go through the ordinary comparison. Whenever
one of the conditions is in doubt, the prefilter gives up, and the ordinary comparison reads both inputs in full.

1. While the inputs are in much the same order, each old block is matched with the new block at the same offset.
2. All other old records are kept in memory and indexed, and all other new records are matched with those.
3. `Remainder.has_unique_pairs` checks that the key of each removed pair is unique.
"""

import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np

from rowmill.allocators import memory_cap
from rowmill.connectors.csv_block import CsvBlock, Shape
from rowmill.connectors.csv_reader import CsvReader
from rowmill.feeds.diff_records import NotApplicableError, RecordIndex, Records, RecordScanner, Text, allocate_text
from rowmill.protocols import Block, Reader
from rowmill.runners.threads import Threads
from rowmill.storage.hashing import Hashes

# Smaller inputs are parsed in less time than it takes to load the kernels.
MIN_INPUT_BYTES = 1 << 20
# The largest size of the new input's remaining records, as a fraction of the old input's text.
MAX_REMAINING_FRACTION = 0.25
# Larger blocks leave the processor's cache between the passes over them, and smaller ones cost more calls.
BLOCK_BYTES = 4 << 20
# An indexed record's span, its flag and its share of the hash table.
_INDEX_BYTES_PER_RECORD = 44
# The span and the hash of an item of `Records`.
_BYTES_PER_RECORD = 24


class _RemainderReader(Reader):
    def __init__(self, reader: CsvReader, parts: Sequence[Records]) -> None:
        self.name = reader.name
        self.columns = reader.columns
        self._shape = reader.shape
        self._parts = parts

    def blocks(self, rows: int | None) -> Iterator[Block]:
        """Small parts are joined, because each block has a fixed cost."""
        data = bytearray()
        for part in self._parts:
            data += part.text[: part.byte_count].data
            if len(data) >= BLOCK_BYTES or (data and part is self._parts[-1]):
                yield CsvBlock(data, self._shape, False)
                data = bytearray()


@dataclass(frozen=True)
class Remainder:
    """The records that are left of each input. Their record numbers are not those of the files."""

    old_reader: Reader
    new_reader: Reader
    # The hashes of the keys of the removed pairs, and of the remaining records.
    pair_hashes: Hashes
    other_hashes: Hashes

    def has_unique_pairs(self) -> bool:
        """Return False if another pair or a remaining record may have the key of a removed pair."""
        self.pair_hashes.sort()
        self.other_hashes.sort()
        nearest = self.pair_hashes.take(self.pair_hashes.searchsorted(self.other_hashes), mode="clip")
        return not ((nearest == self.other_hashes).any() or (self.pair_hashes[1:] == self.pair_hashes[:-1]).any())


def remove_identical_records(
    old: Sequence[Reader], new: Sequence[Reader], key: Sequence[str], memory_bytes: int, workers: int | None
) -> Remainder | None:
    """Return what remains of the inputs, or None if the prefilter does not apply. Both inputs can be read again."""
    # A pipe has the size 0.
    readers = [reader for reader in (*old, *new) if isinstance(reader, CsvReader) and reader.size]
    old_size = sum(reader.size for reader in old)
    if len(readers) < len(old) + len(new) or not (old and new) or old_size < MIN_INPUT_BYTES:
        return None
    # Under a limit on the address space, the arrays that are reserved but never written would count too.
    if memory_cap() or not all(_has_plain_shape(reader, readers[0].shape) for reader in readers):
        return None
    old_blocks = chain.from_iterable(reader.read_blocks(BLOCK_BYTES) for reader in readers[: len(old)])
    new_blocks = chain.from_iterable(reader.read_blocks(BLOCK_BYTES) for reader in readers[len(old) :])
    # Once glibc has freed an allocation of this size, it reuses the memory of blocks instead of unmapping it.
    allocate_text(7 * BLOCK_BYTES)
    prefilter = _Prefilter(RecordScanner(readers[0].shape, key), old_size, memory_bytes)
    try:
        with Threads(workers) as threads:
            old_parts, new_parts = prefilter.match_aligned_blocks(threads, old_blocks, new_blocks)
            old_parts, new_parts = prefilter.match_in_any_order(
                threads, chain(old_parts, old_blocks), chain(new_parts, new_blocks)
            )
    except NotApplicableError:
        return None
    if not len(pair_hashes := prefilter.get_pair_hashes()):
        return None
    other_hashes = np.concatenate([records.hashes for records in (*old_parts, *new_parts)])
    old_reader = _RemainderReader(readers[0], old_parts)
    return Remainder(old_reader, _RemainderReader(readers[-1], new_parts), pair_hashes, other_hashes)


def _has_plain_shape(reader: CsvReader, expected: Shape) -> bool:
    shape = reader.shape
    is_expected = shape.dialect == expected.dialect and shape.names == expected.names
    # With `null`, one key has several spellings. With one column, a blank line may be a record.
    is_plain = not shape.options.null and not shape.dialect.spaced
    return is_expected and is_plain and 1 < len(shape.names) == len(reader.columns.schema)


class _Prefilter:
    def __init__(self, scanner: RecordScanner, old_size: int, memory_bytes: int) -> None:
        self._scanner = scanner
        self._old_size = old_size
        self._memory_bytes = memory_bytes
        self._lock = threading.Lock()
        self._used_bytes = 0
        self._is_aligned = True
        # How much old text has been read, and how much new text is finally unmatched.
        self._old_bytes = 0
        self._remaining_bytes = 0
        self._unmatched_count = 0
        self._pair_count = 0
        # Only the pages that are written take memory, and one large array gets huge pages.
        self._pair_hashes = np.empty(memory_bytes // 8, np.uint64)
        self._free_text = allocate_text(memory_bytes)

    def match_aligned_blocks(
        self, threads: Threads, old_blocks: Iterator[Block], new_blocks: Iterator[Block]
    ) -> tuple[list[Records], list[Records]]:
        """Take blocks from both inputs until two have little in common, and return their unmatched records."""

        def read_block_pairs() -> Iterator[tuple[Block, Block | None]]:
            while self._is_aligned and (old_block := next(old_blocks, None)):
                yield old_block, next(new_blocks, None)

        results = list(threads.map(self._match_block_pair, read_block_pairs(), buffersize=threads.workers + 1))
        return [old for old, _ in results], [new for _, new in results if new is not None]

    def _match_block_pair(self, blocks: tuple[Block, Block | None]) -> tuple[Records, Records | None]:
        old = self._scanner.scan_block(blocks[0])
        new = None
        record_count = len(old)
        with self._lock:
            self._old_bytes += old.byte_count
        if blocks[1] is not None:
            index = RecordIndex(record_count, record_count)
            index.add_records(old)
            new = self._remove_matches(index, self._scanner.scan_block(blocks[1]))
            old = self._scanner.copy_records(index.spans, index.is_matched)
        self._reserve_memory(old.byte_count + _BYTES_PER_RECORD * len(old))
        with self._lock:
            self._unmatched_count += len(old)
            self._is_aligned &= 2 * len(old) <= record_count
        return old, new

    def match_in_any_order(
        self, threads: Threads, old_parts: Iterator[Records | Block], new_parts: Iterator[Records | Block]
    ) -> tuple[list[Records], list[Records]]:
        """Return the records of both inputs that have no identical record in the other."""
        capacity = self._memory_bytes // _INDEX_BYTES_PER_RECORD
        index = RecordIndex(capacity, min(self._estimate_unmatched_count(), capacity))

        def add_part(part: Records | Block) -> slice:
            records = part if isinstance(part, Records) else self._scanner.scan_block(part, self._allocate_old_text)
            self._reserve_memory(_INDEX_BYTES_PER_RECORD * len(records))
            return index.add_records(records)

        def match_part(part: Records | Block) -> Records:
            remaining = self._remove_matches(
                index, part if isinstance(part, Records) else self._scanner.scan_block(part)
            )
            with self._lock:
                self._remaining_bytes += remaining.byte_count
                if self._remaining_bytes > MAX_REMAINING_FRACTION * self._old_bytes:
                    raise NotApplicableError
            return remaining

        def copy_unmatched(ids: slice) -> Records:
            return self._scanner.copy_records(index.spans[ids], index.is_matched[ids])

        id_ranges = list(threads.map(add_part, old_parts, buffersize=threads.workers + 1))
        new_remaining = list(threads.map(match_part, new_parts, buffersize=threads.workers + 1))
        return list(map(copy_unmatched, id_ranges)), new_remaining

    def get_pair_hashes(self) -> Hashes:
        return self._pair_hashes[: self._pair_count]

    def _estimate_unmatched_count(self) -> int:
        """Return about how many old records are unmatched or unread, so that their index seldom has to grow."""
        read_count = self._pair_count + self._unmatched_count
        unread_bytes = max(self._old_size - self._old_bytes, 0)
        return self._unmatched_count + unread_bytes * read_count // max(self._old_bytes, 1)

    def _remove_matches(self, index: RecordIndex, records: Records) -> Records:
        is_matched = index.match_records(records)
        hashes = records.hashes[is_matched]
        remaining = self._scanner.copy_records(records.spans, is_matched)
        self._reserve_memory(hashes.nbytes + remaining.byte_count + _BYTES_PER_RECORD * len(remaining))
        with self._lock:
            self._pair_hashes[self._pair_count : self._pair_count + len(hashes)] = hashes
            self._pair_count += len(hashes)
        return remaining

    def _allocate_old_text(self, size: int) -> Text:
        self._reserve_memory(size)
        with self._lock:
            text = self._free_text[:size]
            self._free_text = self._free_text[size:]
            self._old_bytes += size
        return text

    def _reserve_memory(self, byte_count: int) -> None:
        with self._lock:
            self._used_bytes += byte_count
            if self._used_bytes > self._memory_bytes:
                raise NotApplicableError
