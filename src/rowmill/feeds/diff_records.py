"""Records of delimited text as spans of bytes, and an index that finds identical ones."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from rowmill.connectors.csv_block import CsvBlock, Shape, may_end_in_totals
from rowmill.connectors.csv_views import count_lines
from rowmill.feeds import diff_kernels
from rowmill.feeds.diff_kernels import PADDING_BYTES
from rowmill.protocols import Block
from rowmill.storage.hash_index import HashIndex
from rowmill.storage.hashing import Hashes

Text = NDArray[np.uint8]
Spans = NDArray[np.int64]


class NotApplicableError(Exception):
    """The inputs cannot be compared as bytes."""


@dataclass(frozen=True)
class Records:
    # The memory that the spans point into.
    text: Text
    spans: Spans
    # Of the key. Equal keys have equal hashes, however they are quoted.
    hashes: Hashes

    def __len__(self) -> int:
        return len(self.spans)

    @property
    def byte_count(self) -> int:
        return len(self.text) - PADDING_BYTES


def allocate_text(size: int) -> Text:
    return np.empty(size, np.uint8)


class RecordScanner:
    def __init__(self, shape: Shape, key: Sequence[str]) -> None:
        self._dialect = shape.dialect
        self._is_key = np.array([name in key for name in shape.names])

    def scan_block(self, block: Block, allocate: Callable[[int], Text] = allocate_text) -> Records:
        """Raise NotApplicableError unless the reader would turn each record into one row."""
        if not isinstance(block, CsvBlock) or block.has_flawed_quotes:
            raise NotApplicableError
        data = block.data if block.data.endswith(b"\n") else block.data + b"\n"
        if (line_count := count_lines(data)) is None:
            raise NotApplicableError
        text = allocate(len(data) + PADDING_BYTES)
        text[: len(data)] = np.frombuffer(data, np.uint8)
        records = self._scan_text(text, line_count, b'"' in data)
        # The reader has further rules for a row of totals and for records that are not one line each.
        if len(records) != line_count or (block.is_last and may_end_in_totals(bytes(data), self._dialect)):
            parsed = block.read()
            if parsed.unreadable or parsed.rows.height != len(records):
                raise NotApplicableError
        return records

    def copy_records(self, spans: Spans, is_excluded: NDArray[np.bool_]) -> Records:
        """Return the other records in memory of their own, one on each line."""
        spans = spans.take(np.flatnonzero(~is_excluded), axis=0)
        text = allocate_text(int(spans[:, 1].sum()) + len(spans) + PADDING_BYTES)
        diff_kernels.copy_records(spans, text.ctypes.data)
        return self._scan_text(text, len(spans), True)

    def _scan_text(self, text: Text, max_count: int, has_quotes: bool) -> Records:
        spans = np.empty((max_count, 2), np.int64)
        hashes = np.empty(max_count, np.uint64)
        size = len(text) - PADDING_BYTES
        text[size:] = 0
        separator = ord(self._dialect.sep)
        has_quotes = has_quotes and self._dialect.quote
        count = diff_kernels.scan_records(text.ctypes.data, size, separator, has_quotes, self._is_key, spans, hashes)
        if count < 0:
            raise NotApplicableError
        return Records(text, spans[:count], hashes[:count])


class RecordIndex:
    """Records by the hash of their key. Any threads may add records and, once all are added, match others."""

    def __init__(self, capacity: int, expected_count: int) -> None:
        self._lock = threading.Lock()
        self._index = HashIndex()
        self._index.reserve(expected_count, expected_count, None)
        self._texts: list[Text] = []
        self._count = 0
        # Only the pages that are written take memory.
        self.spans = np.empty((capacity, 2), np.int64)
        self.is_matched = np.zeros(capacity, np.bool_)

    def add_records(self, records: Records) -> slice:
        """Return the ids of the records. One whose hash is already in the index is never matched."""
        with self._lock:
            ids = slice(self._count, self._count + len(records))
            self._count = ids.stop
            self._texts.append(records.text)
            self._index.reserve(ids.stop, ids.stop, None)
            self._index.insert(records.hashes, np.arange(ids.start, ids.stop))
        self.spans[ids] = records.spans
        return ids

    def match_records(self, records: Records) -> NDArray[np.bool_]:
        """Return which records have the same bytes as an indexed record, and mark those in `is_matched`."""
        ids = self._index.find_candidates(records.hashes)
        is_matched = np.empty(len(ids), np.bool_)
        diff_kernels.match_records(records.spans, ids, self.spans, is_matched, self.is_matched)
        return is_matched
