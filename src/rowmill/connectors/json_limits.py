"""The JSON records that are too deep or too large to give to a parser, found without parsing."""

import re

import numpy as np

MAX_DEPTH = 100
MAX_VALUES = 2_000_000
# The parser takes about 140 bytes for each.
MAX_SPARSE_CELLS = 500_000
STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?')
NESTING = np.zeros(256, np.int8)
NESTING[list(b"[{")], NESTING[list(b"]}")] = 1, -1
_NOT_MARKS = bytes(set(range(256)) - set(b'"[]{},'))
_IS_OBJECT_MARK = bytes(byte in b'"{}:\n' for byte in range(256))
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_PIECE = 1 << 20


def any_past_a_limit(data: bytes) -> bool:
    text = np.frombuffer(data, np.uint8)
    ends = np.append(np.flatnonzero(text == ord("\n")), len(data))
    suspects = np.flatnonzero((lengths := np.diff(ends, prepend=0)) > MAX_DEPTH)
    if len(suspects) and lengths.max() <= MAX_VALUES:
        outermost = np.count_nonzero(text[ends[ends + 1 < len(data)] + 1] == ord("{"))
        if b"[" not in data and np.count_nonzero(text == ord("{")) - outermost < MAX_DEPTH:
            return False
        opening = np.flatnonzero((text | 0x20) == ord("{"))  # Both kinds of bracket.
        suspects = np.flatnonzero(np.diff(np.searchsorted(opening, ends), prepend=0) > MAX_DEPTH)
    return any(broken_limit(data[ends[line] - lengths[line] : ends[line]]) for line in suspects)


def broken_limit(record: bytes | bytearray) -> str | None:
    """It may be just the start of a record."""
    if len(record) <= MAX_VALUES and record.count(b"[") + record.count(b"{") <= MAX_DEPTH:
        return None
    marks = np.frombuffer(without_escapes(record).translate(None, _NOT_MARKS), np.uint8)
    marks = marks[~np.logical_xor.accumulate(marks == ord('"'))]
    depth = 0
    for start in range(0, len(marks), _PIECE):
        depths = depth + NESTING.take(marks[start : start + _PIECE]).cumsum()
        if depths.max() > MAX_DEPTH:
            return f"the JSON is nested deeper than the limit of {MAX_DEPTH}"
        depth = depths[-1]
    if np.count_nonzero(marks == ord(",")) + np.count_nonzero(marks == ord("[")) > MAX_VALUES:
        return f"the record has more values than the limit of {MAX_VALUES:,}"
    return None


def may_repeat_keys(data: bytes) -> bool:
    """Whether some object may have a key twice. Keys are compared by their length and their first and last 8 bytes."""
    plain = without_escapes(data)
    offsets = np.flatnonzero(np.frombuffer(plain.translate(_IS_OBJECT_MARK), np.bool_))
    marks = np.frombuffer(plain, np.uint8)[offsets]
    is_quote = marks == ord('"')
    is_kept = is_quote | ~np.logical_xor.accumulate(is_quote)
    is_line_end = marks == ord("\n")
    # After a line with an open string or object, the marks that follow would be misread.
    if not is_kept[is_line_end].all() or np.cumsum(NESTING[marks] * is_kept)[is_line_end].any():
        return True
    offsets = offsets[is_kept]
    marks = marks[is_kept]
    colons = np.flatnonzero(marks[2:] == ord(":")) + 2
    if not len(colons):
        return False
    # Sorted by depth, each colon follows the brace that opens its object, with no other such brace between them.
    order = np.argsort(np.cumsum(NESTING[marks], dtype=np.int16), kind="stable")
    object_ids = np.empty(len(marks), np.uint64)
    object_ids[order] = np.cumsum(marks[order] == ord("{"))
    starts = offsets[colons - 2]
    ends = offsets[colons - 1]
    words = np.ndarray(len(data), "<u8", data + bytes(8), strides=(1,))
    lengths = (ends - starts).astype(np.uint64)
    first_words = words[starts] << (64 - 8 * np.minimum(lengths, 8))
    last_words = words[np.maximum(ends - 8, 0)] * (lengths > 8)
    hashes = object_ids[colons]
    for part in (first_words, last_words, lengths):
        hashes = (hashes ^ (hashes >> 32)) * _HASH_MULTIPLIER ^ part
    hashes.sort()
    return bool((hashes[1:] == hashes[:-1]).any())


def count_list_items(data: bytes) -> int:
    """Return an upper bound of the objects and nulls in lists, each of which gets a cell for every key."""
    return data.count(b"{") + data.count(b"null") if b"[" in data else 0


def find_sparse_list_cause(record: bytes, key_count: int) -> str | None:
    """`key_count` is the number of distinct keys of all objects in lists. The record must be valid JSON."""
    max_cells = max(MAX_SPARSE_CELLS, 2 * len(record))
    if count_list_items(record) * key_count <= max_cells:
        return None
    if count_list_items(STRING.sub(b"", record)) * key_count <= max_cells:
        return None
    return (
        f"the objects in lists have {key_count:,} distinct keys, so this record would expand to more cells than the "
        f"limit of {max_cells:,}. Keys that are data, such as ids, should be values"
    )


def without_escapes(data: bytes | bytearray) -> bytes | bytearray:
    """Of the same length, with spaces for escaped quotes and backslashes."""
    return data.replace(b"\\\\", b"  ").replace(b'\\"', b"  ") if b"\\" in data else data
