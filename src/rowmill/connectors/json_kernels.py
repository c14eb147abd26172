"""Finds the few lines of a block of JSON Lines that have all its fields and types."""

import numpy as np
from numpy.typing import NDArray

from rowmill.connectors.json_flat_kernels import INT64_DIGITS
from rowmill.jit import inlined, kernel
from rowmill.storage.memory_kernels import bits_of_16, byte_at, lowest_bit, word_at

_QUOTE, _BACKSLASH, _LF, _SPACE, _COLON, _ZERO, _NINE = b'"\\\n :09'
_ODD = 0x2545F4914F6CDD1D


@inlined
def _fold(state: int, word: int) -> int:
    state = (state ^ word) * _ODD
    return state ^ ((state >> 32) & 0xFFFFFFFF)


@inlined
def _string_end(at: int) -> int:
    """The address of the closing quote, or of the line's end."""
    while True:
        stops = bits_of_16(at, _QUOTE) | bits_of_16(at, _BACKSLASH) | bits_of_16(at, _LF)
        at += lowest_bit(stops | 1 << 16)
        if stops:
            if byte_at(at) != _BACKSLASH:
                return at
            at += 1 + (byte_at(at + 1) != _LF)


@kernel()
def hash_shapes(address: int, size: int, shapes: NDArray[np.int64], ends: NDArray[np.int64]) -> None:
    """Hashes each line but for its text values and digits. The last byte ends a line, and 16 more can be read."""
    at, line, state = address, 0, 1
    while at < address + size:
        byte, start = byte_at(at), at
        at += 1
        is_kept = False
        if byte == _QUOTE:
            at = _string_end(at)
            if byte_at(at) == _QUOTE:
                at += 1
                is_kept = byte_at(at) == _COLON or byte_at(at) <= _SPACE
        elif _ZERO <= byte <= _NINE:
            while _ZERO <= byte_at(at) <= _NINE:
                at += 1
            byte, is_kept = _ZERO, at - start > INT64_DIGITS
        while is_kept and start < at:
            state = _fold(state, word_at(start) << 8 * max(start + 8 - at, 0))
            start += 8
        state = _fold(state, byte)
        if byte == _LF:
            shapes[line], ends[line] = state, at - address
            line, state = line + 1, 1
