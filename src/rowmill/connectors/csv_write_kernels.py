"""Columns of whole numbers, and of text in Arrow's view layout, to delimited text."""

import numpy as np

from rowmill.connectors.csv_kernels import copy_long
from rowmill.jit import Const, called, inlined, kernel
from rowmill.storage.memory_kernels import (
    bits_of_8,
    bits_of_16,
    byte_at,
    copy_16,
    lowest_bit,
    prefetch,
    put_byte,
    put_word,
    word_at,
)
from rowmill.storage.text_kernels import is_set, long_text_at

_QUOTE, _LF, _CR, _MINUS = b'"\n\r-'
_E8, _ZEROS = 10**8, 0x3030303030303030
_AHEAD = 16
_LOW = 0xFFFFFFFF


@kernel()
def sum_lengths(columns: Const[np.int64], rows: int) -> int:
    """Takes the same columns as `join`."""
    total = 0
    for column in range(len(columns)):
        views = columns[column, 0]
        if columns[column, 3] < 0:
            total += 20 * rows
            continue
        for row in range(rows):
            total += word_at(views + 16 * row) & _LOW
    return total


@inlined
def _special_8(at: int, sep: int) -> int:
    return bits_of_8(at, sep) | bits_of_8(at, _QUOTE) | bits_of_8(at, _LF) | bits_of_8(at, _CR)


@inlined
def _special_16(at: int, sep: int) -> int:
    return bits_of_16(at, sep) | bits_of_16(at, _QUOTE) | bits_of_16(at, _LF) | bits_of_16(at, _CR)


@called
def _put_quoted(target: int, source: int, length: int) -> int:
    """Returns the address after the closing quote."""
    put_byte(target, _QUOTE)
    target, end = target + 1, source + length
    while source < end:
        if end - source >= 16:
            copy_16(target, source)
            plain = lowest_bit(bits_of_16(source, _QUOTE) | 1 << 16)
            source, target = source + plain, target + plain
            if plain == 16:
                continue
        byte = byte_at(source)
        put_byte(target, byte)
        put_byte(target + 1, _QUOTE)
        source, target = source + 1, target + 1 + (byte == _QUOTE)
    put_byte(target, _QUOTE)
    return target + 1


@inlined
def _eight_digits(number: int) -> int:
    """The digits of a number below 10 ** 8, one to a byte, the first lowest. All halves are divided at once."""
    halves = number // 10_000 | (number % 10_000) << 32
    hundreds = (halves * 10_486 >> 20) & 0x7F0000007F
    pairs = hundreds | (halves - 100 * hundreds) << 16
    tens = (pairs * 103 >> 10) & 0x000F000F000F000F
    return tens | (pairs - 10 * tens) << 8


@inlined
def _put_leading(target: int, number: int) -> int:
    digits = _eight_digits(number)
    zeros = lowest_bit(digits | 1 << 56) >> 3
    put_word(target, (digits | _ZEROS) >> 8 * zeros)
    return target + 8 - zeros


@called
def _put_number(target: int, number: int) -> int:
    """Returns the address after it."""
    if 0 <= number < _E8:
        return _put_leading(target, number)
    put_byte(target, _MINUS)
    target, size = target + (number < 0), np.uint64(number)
    size = ~size + np.uint64(1) if number < 0 else size
    high, low = int(np.int64(size // np.uint64(_E8))), int(np.int64(size % np.uint64(_E8)))
    if high == 0:
        return _put_leading(target, low)
    target = _put_leading(target, high // _E8 or high)
    if high >= _E8:
        put_word(target, _eight_digits(high % _E8) | _ZEROS)
        target += 8
    put_word(target, _eight_digits(low) | _ZEROS)
    return target + 8


@kernel()
def join(columns: Const[np.int64], buffers: Const[np.int64], rows: int, sep: int, out: int) -> int:
    """Writes the rows at `out`, which has 16 bytes to spare, and returns their size.

    `columns` has what `Addresses.of` says of each.
    """
    width, target = len(columns), out
    for row in range(rows):
        line = target
        for column in range(width):
            view, validity, bit = columns[column, 0] + 16 * row, columns[column, 1], columns[column, 2] + row
            if not is_set(validity, bit):
                pass
            elif columns[column, 3] < 0:
                target = _put_number(target, word_at(columns[column, 0] + 8 * row))
            else:
                length, rest = word_at(view) & _LOW, word_at(view + 8)
                if length <= 12:
                    source = view + 4
                    put_word(target, word_at(source))
                    put_word(target + 4, rest)
                    special = (_special_16(view, sep) >> 4) & ~(-1 << length) | (length == 0)
                else:
                    source = long_text_at(buffers, columns[column, 3], view)
                    # After a sort or a join, each long value lies somewhere else.
                    ahead = min(_AHEAD, rows - 1 - row)
                    if word_at(view + 16 * ahead) & _LOW > 12 and is_set(validity, bit + ahead):
                        prefetch(long_text_at(buffers, columns[column, 3], view + 16 * ahead) + 8)
                    copy_long(target, source, length)
                    if length < 16:
                        special = _special_8(source, sep) | _special_8(source + length - 8, sep)
                    else:
                        special, at = _special_16(source + length - 16, sep), 0
                        while at < length - 16 and not special:
                            special, at = _special_16(source + at, sep), at + 16
                target = _put_quoted(target, source, length) if special else target + length
            put_byte(target, sep)
            target += 1
        if target - line == width:  # Readers pass over a row of bare separators.
            put_byte(line, _QUOTE)
            put_byte(line + 1, _QUOTE)
            put_byte(max(target, line + 2), sep)
            target += 2
        put_byte(target - 1, _LF)
    return target - out
