"""JSON Lines whose values are all single ones, to columns of text in the views of csv_kernels.

No scan passes a line feed, and no read goes more than 16 bytes past one.
"""

import numpy as np
from numpy.typing import NDArray

from rowmill.connectors.csv_kernels import put_view
from rowmill.jit import Const, called, inlined, kernel
from rowmill.storage.memory_kernels import byte_at, lowest_bit, put_byte, word_at

TEXT, WHOLE, FRACTION, TRUTH, NOTHING = range(5)
_QUOTE, _BACKSLASH, _LF, _CR, _SPACE, _COLON, _COMMA, _OPEN, _CLOSE = b'"\\\n\r :,{}'
_ZERO, _NINE, _MINUS, _PLUS, _POINT, _A, _E, _F, _U = b"09-+.aefu"
_NULL, _TRUE, _FALSE = (int.from_bytes(word, "little") for word in (b"null", b"true", b"false"))
_ONES = 0x0101010101010101
_HIGH_BITS = -0x7F7F7F7F7F7F7F80
# More digits than this may need a wider type.
INT64_DIGITS = 18
# The byte that each one stands for after a backslash, or 0.
_ESCAPED = np.zeros(256, np.int64)
_ESCAPED[list(b'"\\/bfnrt')] = list(b'"\\/\b\f\n\r\t')


@inlined
def _past_spaces(at: int) -> int:
    while byte_at(at) == _SPACE:
        at += 1
    return at


@inlined
def _past_digits(at: int) -> int:
    while _ZERO <= byte_at(at) <= _NINE:
        at += 1
    return at


@inlined
def _past_plain_text(at: int) -> int:
    """The address of the next quote, backslash or control character."""
    while True:
        word = word_at(at)
        marks = ((word ^ _ONES * _QUOTE) - _ONES) | ((word ^ _ONES * _BACKSLASH) - _ONES)
        stops = (marks | (word - _ONES * _SPACE)) & ~word & _HIGH_BITS
        if stops:
            return at + (lowest_bit(stops) >> 3)
        at += 8


@inlined
def _starts_with(at: int, name: int, length: int) -> bool:
    while length > 8 and word_at(at) == word_at(name):
        at, name, length = at + 8, name + 8, length - 8
    return length <= 8 and (word_at(at) ^ word_at(name)) << 8 * (8 - length) == 0


@inlined
def _number_end(start: int, kind: int) -> int:
    """0 unless it is a number that a cast of its text to this kind is sure to read as a parser would."""
    first = start + (byte_at(start) == _MINUS)
    at = whole = _past_digits(first)
    is_valid = 0 < at - first <= INT64_DIGITS and (byte_at(first) != _ZERO or at - first == 1)
    if kind == FRACTION and byte_at(at) == _POINT:
        at = _past_digits(at + 1)
        is_valid &= at > whole + 1
    if kind == FRACTION and byte_at(at) | 32 == _E:
        digits = at + 1 + (byte_at(at + 1) == _MINUS or byte_at(at + 1) == _PLUS)
        at = _past_digits(digits)
        is_valid &= 0 < at - digits <= 2
    is_minus_zero = at == whole and first > start and byte_at(first) == _ZERO
    return at if is_valid and not is_minus_zero else 0


@inlined
def _code_at(at: int) -> int:
    """Of an escape with four hexadecimal digits, or -1."""
    code = 0 if byte_at(at) == _BACKSLASH and byte_at(at + 1) == _U else -1
    for place in range(at + 2, at + 6):
        byte = byte_at(place)
        digit = byte - _ZERO if _ZERO <= byte <= _NINE else (byte | 32) - _A + 10 if _A <= byte | 32 <= _F else -1
        code = code << 4 | digit
    return code


@called
def _unescape(at: int, target: int) -> tuple[int, int]:
    """Copies a string's content. Returns the addresses of its closing quote, or 0 if it is odd, and after the copy."""
    while byte_at(at) != _QUOTE:
        code, more = byte_at(at), 0
        if code < _SPACE:
            return 0, 0
        if code != _BACKSLASH:
            at += 1
        elif _ESCAPED[byte_at(at + 1)]:
            code, at = _ESCAPED[byte_at(at + 1)], at + 2
        else:
            code, at = _code_at(at), at + 6
            if code >> 10 == 0x36 and _code_at(at) >> 10 == 0x37:  # A surrogate pair.
                code, at = 0x10000 + ((code & 0x3FF) << 10 | _code_at(at) & 0x3FF), at + 6
            if code <= 0 or code >> 11 == 0x1B:
                return 0, 0
            more = (code >= 0x80) + (code >= 0x800) + (code >= 0x10000)
        put_byte(target, (0xFF80 >> more & 0xFF if more else 0) | code >> 6 * more)
        for place in range(1, more + 1):
            put_byte(target + place, 0x80 | code >> 6 * (more - place) & 0x3F)
        target += more + 1
    return at, target


@kernel()
def split_flat(at: int, end: int, row: int, spare: int, fields: Const[np.int64], sizes: NDArray[np.int64]) -> int:
    """Fills the views from `row` on, which start as nulls. Returns the next row, or -1 if anything is unusual.

    For each field: the address and length of its quoted name, its kind, and the address of its views. `sizes` gets each
    one's long bytes. `spare` has room for all the text.
    """
    width = len(fields)
    while at < end:
        at, column, mark = _past_spaces(at), width - 1, _OPEN
        while byte_at(at) == mark:
            at, mark = _past_spaces(at + 1), _COMMA
            for tried in range(width + 1):  # Mostly it is the field after the last one.
                column = column + 1 if column + 1 < width else 0
                if tried == width:
                    return -1
                if _starts_with(at, fields[column, 0], fields[column, 1]):
                    break
            at, kind, view = _past_spaces(at + fields[column, 1]), fields[column, 2], fields[column, 3] + 16 * row
            if byte_at(at) != _COLON or word_at(view) or word_at(view + 8) != 1:
                return -1
            source = _past_spaces(at + 1)
            word = word_at(source)
            if kind == TEXT and byte_at(source) == _QUOTE:
                source += 1
                at = _past_plain_text(source)
                length = at - source
                if byte_at(at) != _QUOTE:
                    at, after = _unescape(source, spare)
                    source, length, spare = spare, after - spare, after
                at += at > 0
            elif word & 0xFFFFFFFF == _NULL:
                put_byte(view + 8, 2)  # Still a null, but one that has been seen.
                at = _past_spaces(source + 4)
                continue
            else:
                at = _number_end(source, kind) if WHOLE <= kind <= FRACTION else 0
                if kind == TRUTH:
                    is_true, is_false = word & 0xFFFFFFFF == _TRUE, word & 0xFFFFFFFFFF == _FALSE
                    at = source + 4 + is_false if is_true or is_false else 0
                length = at - source
            if not at:
                return -1
            put_view(view, source, source, length, False)
            sizes[column] += length if length > 12 else 0
            at = _past_spaces(at)
        if mark == _COMMA:
            if byte_at(at) != _CLOSE:
                return -1
            at, row = _past_spaces(at + 1), row + 1
        at += byte_at(at) == _CR
        if byte_at(at) != _LF:
            return -1
        at += 1
    return row
