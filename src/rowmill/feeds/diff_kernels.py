"""The per-row loops of `diff`.

A span is the address and the length of a record of delimited text, without its line ending. At least PADDING_BYTES
can be read after the end of each span.
"""

import numpy as np
from numpy.typing import NDArray

from rowmill.jit import Const, inlined, kernel
from rowmill.storage.memory_kernels import (
    bits_of_64,
    byte_at,
    copy_16,
    count_bits,
    lowest_bit,
    prefetch,
    put_byte,
    word_at,
)

PADDING_BYTES = 128
_PREFETCH_DISTANCE = 24
_QUOTE, _SPACE, _LF, _CR = b'" \n\r'
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


@kernel(interpret=5000)
def record_matches(ids: Const[np.int64], rows: Const[np.int64], keep_last: bool, matches: NDArray[np.int64]) -> int:
    """Set `matches[id]` to the row plus 1 for each id that is not -1.

    An entry that is set already is overwritten only with `keep_last`. Return the index of the first such id, or -1.
    """
    first_duplicate = -1
    for index in range(len(ids)):
        prefetch(np.int64(matches.ctypes.data) + 8 * ids[min(index + _PREFETCH_DISTANCE, len(ids) - 1)])
        if ids[index] < 0:
            continue
        is_duplicate = matches[ids[index]] != 0
        if is_duplicate and first_duplicate < 0:
            first_duplicate = index
        if keep_last or not is_duplicate:
            matches[ids[index]] = rows[index] + 1
    return first_duplicate


@inlined
def _is_padding(byte: int) -> bool:
    return (byte == _SPACE) | (byte == _QUOTE)


@inlined
def _read_word(address: int, length: int) -> int:
    """Return the first `length` bytes at `address`, at most 8, padded with zeros."""
    return word_at(address) if length >= 8 else word_at(address) & ~(-1 << 8 * length)


@inlined
def _mask_quoted_bytes(quotes: int, previous_mask: int) -> int:
    """The prefix XOR of the quote bits marks the bytes from each opening quote to its closing quote."""
    for shift in (1, 2, 4, 8, 16, 32):
        quotes ^= quotes << shift
    return quotes ^ (previous_mask >> 63)


@inlined
def _hash_field(state: np.uint64, start: int, end: int) -> np.uint64:
    """Spaces and quotes at both ends are skipped, so every spelling of one key has the same hash."""
    while start < end and _is_padding(byte_at(start)):
        start += 1
    while start < end and _is_padding(byte_at(end - 1)):
        end -= 1
    state = (state + np.uint64(end - start + 1)) * _MULTIPLIER
    while start < end:
        state = (state ^ (state >> np.uint64(29)) ^ np.uint64(_read_word(start, end - start))) * _MULTIPLIER
        state = (state ^ (state >> np.uint64(32))) * _MULTIPLIER
        start += 8
    return state


@kernel()
def scan_records(
    address: int,
    size: int,
    separator: int,
    has_quotes: bool,
    is_key: Const[np.bool_],
    spans: NDArray[np.int64],
    hashes: NDArray[np.uint64],
) -> int:
    """Write the span and the key's hash of each record, and return their number. Blank lines are skipped.

    The text must end with a line feed and have only well-formed quotes. The result is -1 if a record does not have a
    field for each item of `is_key`, has only separators, or ends with a lone carriage return.
    """
    width = len(is_key)
    last_key = width - 1
    while not is_key[last_key]:
        last_key -= 1
    count = 0
    start = address
    while start < address + size:
        chunk = field_start = start
        column = in_quotes = return_count = line_feeds = 0
        key_hash = np.uint64(0)
        while not line_feeds:
            if chunk >= address + size:
                return -1
            if has_quotes:
                in_quotes = _mask_quoted_bytes(bits_of_64(chunk, _QUOTE), in_quotes)
            line_feeds = bits_of_64(chunk, _LF) & ~in_quotes
            # The unquoted bytes before the first line feed.
            in_record = (line_feeds - 1) & ~line_feeds & ~in_quotes
            return_count += count_bits(bits_of_64(chunk, _CR) & in_record)
            separators = bits_of_64(chunk, separator) & in_record
            while separators and column <= last_key:
                field_end = chunk + lowest_bit(separators)
                if is_key[column]:
                    key_hash = _hash_field(key_hash, field_start, field_end)
                separators &= separators - 1
                field_start = field_end + 1
                column += 1
            column += count_bits(separators)
            chunk += 64
        line_feed = chunk - 64 + lowest_bit(line_feeds)
        end = line_feed - return_count
        if return_count and (return_count > 1 or byte_at(end) != _CR):
            return -1
        if end > start:
            if column != width - 1 or end - start < width:
                return -1
            spans[count, 0] = start
            spans[count, 1] = end - start
            hashes[count] = _hash_field(key_hash, field_start, end) if last_key == column else key_hash
            count += 1
        start = line_feed + 1
    return count


@kernel()
def match_records(
    spans: Const[np.int64],
    ids: Const[np.int64],
    old_spans: Const[np.int64],
    is_matched: NDArray[np.bool_],
    is_old_matched: NDArray[np.bool_],
) -> None:
    """Mark each record that has the same bytes as the old record with its id, and mark that old record."""
    last = len(ids) - 1
    for index in range(len(ids)):
        prefetch(np.int64(old_spans.ctypes.data) + 16 * ids[min(index + 2 * _PREFETCH_DISTANCE, last)])
        later_id = ids[min(index + _PREFETCH_DISTANCE, last)]
        if later_id >= 0:
            prefetch(old_spans[later_id, 0])
            prefetch(old_spans[later_id, 0] + old_spans[later_id, 1])
            prefetch(np.int64(is_old_matched.ctypes.data) + later_id)
        old_id = ids[index]
        length = spans[index, 1]
        is_matched[index] = False
        if old_id < 0 or old_spans[old_id, 1] != length:
            continue
        new = spans[index, 0]
        old = old_spans[old_id, 0]
        tail = (length - 1) & ~7
        difference = _read_word(new + tail, length - tail) ^ _read_word(old + tail, length - tail)
        for offset in range(0, tail, 8):
            difference |= word_at(new + offset) ^ word_at(old + offset)
        if difference == 0:
            is_matched[index] = True
            is_old_matched[old_id] = True


@kernel()
def copy_records(spans: Const[np.int64], target: int) -> None:
    """Copy each record and a line feed to the address `target`, which has room for PADDING_BYTES more."""
    for index in range(len(spans)):
        for offset in range(0, spans[index, 1], 16):
            copy_16(target + offset, spans[index, 0] + offset)
        target += spans[index, 1] + 1
        put_byte(target - 1, _LF)
