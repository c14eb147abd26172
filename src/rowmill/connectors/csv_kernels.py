"""Delimited text to columns of text in Arrow's view layout.

A view is 16 bytes: the length, then up to 12 bytes of text padded with zeros or, for longer text, its first 4 bytes, a
buffer's number and an offset in that buffer. Text is searched 64 bytes at a time, with a bit for each byte.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rowmill.jit import Const, called, inlined, kernel
from rowmill.storage.memory_kernels import (
    bits_of_16,
    bits_of_64,
    byte_at,
    copy_16,
    count_bits,
    lowest_bit,
    put_byte,
    put_word,
    word_at,
)

_QUOTE, _LF, _CR = b'"\n\r'
_LOW = 0xFFFFFFFF
_HIGH_BITS = -0x7F7F7F7F7F7F7F80
# For each length up to 12, the bits of a view's two words that it uses.
_USED = np.array([np.frombuffer((b"\xff" * (4 + length)).ljust(16, b"\0"), np.int64) for length in range(13)])


class Text(NamedTuple):
    address: int
    size: int
    # The address of a copy of its last 64 bytes with 64 zeros after them, so that no read goes past its end.
    tail: int
    sep: int
    # Whether it may hold quotes that are not plain text.
    quoted: bool


@inlined
def _readable(text: Text, at: int) -> int:
    return text.address + at if at + 64 <= text.size else text.tail + at + 64 - text.size


@inlined
def _inside(quotes: int, before: int) -> int:
    """The bits from each opening quote up to its closing one. `before` is the same for the 64 bytes before."""
    for shift in (1, 2, 4, 8, 16, 32):
        quotes ^= quotes << shift
    return quotes ^ (before >> 63)


@kernel()
def count_lines(text: Text) -> tuple[int, bool]:
    """Also whether all is ASCII."""
    lines = high = 0
    for at in range(0, text.size, 64):
        address = _readable(text, at)
        lines += count_bits(bits_of_64(address, _LF))
        for word in range(8):
            high |= word_at(address + 8 * word)
    return lines, high & _HIGH_BITS == 0


@kernel()
def last_record_end(text: Text) -> int:
    """The position after the last line end outside quotes. 0 if there is none, or a quote is not by the book."""
    end = inside = closes = 0
    may_touch = -1
    for at in range(0, text.size, 64):
        address, after_touch, after_close = _readable(text, at), (may_touch >> 63) & 1, (closes >> 63) & 1
        quotes, line_ends = bits_of_64(address, _QUOTE), bits_of_64(address, _LF) | bits_of_64(address, _CR)
        past_the_end = -1 << (text.size - at) if text.size - at < 64 else 0
        may_touch = quotes | line_ends | bits_of_64(address, text.sep) | past_the_end
        inside = _inside(quotes, inside)
        closes = quotes & ~inside
        if quotes & inside & ~(may_touch << 1 | after_touch) or (closes << 1 | after_close) & ~may_touch:
            return 0
        line_ends &= ~inside
        while line_ends:
            end = at + lowest_bit(line_ends) + 1
            line_ends &= line_ends - 1
    return end


@called
def _undouble(source: int, end: int, target: int) -> int:
    """Copies a quoted field's content, and returns its length. -1 if it holds a lone quote."""
    first = target
    while source < end:
        if end - source >= 16 and not bits_of_16(source, _QUOTE):
            copy_16(target, source)
            source, target = source + 16, target + 16
            continue
        for _ in range(16):
            byte = byte_at(source)
            if byte == _QUOTE:
                source += 1
                if source == end or byte_at(source) != _QUOTE:
                    return -1
            put_byte(target, byte)
            source, target = source + 1, target + 1
            if source == end or byte == _QUOTE:
                break
    return target - first


@inlined
def put_view(view: int, source: int, first: int, length: int, is_null: bool) -> None:
    """For `pack` to finish. `first` is where 12 bytes of the value can be read."""
    short = min(length, 12)
    put_word(view, (word_at(first) << 32 | length) & _USED[short, 0])
    put_word(view + 8, source if length > 12 else word_at(first + 4) & _USED[short, 1] | is_null)


@kernel()
def split(
    text: Text, views: Const[np.int64], spare: int, sizes: NDArray[np.int64], lines: NDArray[np.int64]
) -> tuple[int, int]:
    """Fills each column's views, at these addresses, from the lines that have a field for each, and are not bare.

    A long value's view gets its address, and a null's second word is 1; `pack` finishes both. `sizes` gets each
    column's long bytes, plus 1 for a null, and `lines` each line's end and width. `spare` has room for all the text.
    Returns the numbers of lines and rows, or -1 for a quote that is not by the book or a lone carriage return.
    """
    width, address = len(views), text.address
    line = line_start = row = column = start = inside = quotes = earlier_quotes = field_quotes = 0
    for at in range(0, text.size, 64):
        chunk = _readable(text, at)
        line_feeds, returns = bits_of_64(chunk, _LF), bits_of_64(chunk, _CR)
        if text.quoted:
            earlier_quotes += count_bits(quotes)
            quotes = bits_of_64(chunk, _QUOTE)
            inside = _inside(quotes, inside)
        if returns & ~inside and returns & ~inside & ~bits_of_64(_readable(text, at + 1), _LF):
            return -1, 0
        ends = (bits_of_64(chunk, text.sep) | line_feeds) & ~inside
        while ends:
            bit = lowest_bit(ends)
            after, end, ends_line = at + bit + 1, at + bit, (line_feeds >> bit) & 1
            if ends_line and end > start and byte_at(address + end - 1) == _CR:
                end -= 1
            source, first, length = address + start, _readable(text, start), end - start
            is_null = length == 0
            if text.quoted:
                before, field_quotes = field_quotes, earlier_quotes + count_bits(quotes & ~(-1 << bit))
                if field_quotes > before:
                    if byte_at(source) != _QUOTE or byte_at(address + end - 1) != _QUOTE:
                        return -1, 0
                    source, first, length = source + 1, first + 1, length - 2
                    if field_quotes > before + 2:
                        length = _undouble(source, source + length, spare)
                        if length < 0:
                            return -1, 0
                        source, first, spare = spare, spare, spare + length
            if column < width:
                put_view(views[column] + 16 * row, source, first, length, is_null)
                if length > 12 or is_null:
                    sizes[column] += length + is_null
            column, start, ends = column + 1, after, ends & (ends - 1)
            if ends_line:
                lines[line, 0], lines[line, 1] = end, column
                row += column == width and end - line_start >= width
                line, line_start, column = line + 1, after, 0
    return -1 if start < text.size else line, row


@kernel()
def pack(views: int, rows: int, data: int, validity: NDArray[np.uint8]) -> tuple[int, int]:
    """Moves a column's long values to `data` and clears the bits of its nulls. Returns the bytes and the nulls."""
    size = nulls = 0
    for row in range(rows):
        view = views + 16 * row
        length, source = word_at(view) & _LOW, word_at(view + 8)
        if length > 12:
            copy_long(data + size, source, length)
            put_word(view + 8, size << 32)
            size += length
        elif length == 0 and source:
            put_word(view + 8, 0)
            validity[row >> 3] &= ~(1 << (row & 7))
            nulls += 1
    return size, nulls


@inlined
def copy_long(target: int, source: int, length: int) -> None:
    if length < 16:
        put_word(target, word_at(source))
        put_word(target + length - 8, word_at(source + length - 8))
        return
    at = 0
    while at < length - 16:
        copy_16(target + at, source + at)
        at += 16
    copy_16(target + length - 16, source + length - 16)
