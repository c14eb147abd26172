"""Compares text in Arrow's view layout where it lies, at rows scattered over a mapped table.

Nearly every such row is a cache miss. A library's gather waits for each in turn; these loops ask for them ahead.

A view is 16 bytes: the length, then up to 12 bytes of text padded with zeros or, for longer text, its first 4 bytes, a
buffer's number and an offset in that buffer.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rowmill.jit import Const, called, inlined, kernel
from rowmill.storage.memory_kernels import bits_of_8, bits_of_16, byte_at, prefetch, word_at

PAGE_BITS = 10
# The verdict on two texts that differ, of which neither is loose: empty, spaced at an end, or with a carriage return.
PLAINLY = 2
_SPACE, _CR = b" \r"
_AHEAD = 24
_LOW = 0xFFFFFFFF


class Texts(NamedTuple):
    """Where a column lies in memory."""

    # For each chunk: its first row, the address of its first view, that of its validity bits or 0, the number of its
    # first bit, and the place of its first buffer in `buffers`. A last entry holds the number of rows.
    chunks: NDArray[np.int64]
    # The chunk of every row whose number is a multiple of 2 ** PAGE_BITS.
    pages: NDArray[np.int64]
    buffers: NDArray[np.int64]


@called
def _find_views(rows: NDArray[np.int64], texts: Texts, views: NDArray[np.int64], buffers: NDArray[np.int64]) -> None:
    """The address of each row's view, 0 for a null or for row -1, and the place of its chunk's first buffer."""
    start = end = first_view = validity = first_bit = first_buffer = 0
    for i in range(len(rows)):
        row = rows[i]
        if row < 0:
            views[i] = 0
            continue
        if np.uint64(row - start) >= np.uint64(end - start):
            chunk = texts.pages[row >> PAGE_BITS]
            while row >= texts.chunks[chunk + 1, 0]:
                chunk += 1
            start, end = texts.chunks[chunk, 0], texts.chunks[chunk + 1, 0]
            first_view, validity = texts.chunks[chunk, 1], texts.chunks[chunk, 2]
            first_bit, first_buffer = texts.chunks[chunk, 3], texts.chunks[chunk, 4]
        is_valid = is_set(validity, first_bit + row - start)
        views[i], buffers[i] = first_view + 16 * (row - start) if is_valid else 0, first_buffer


@inlined
def is_set(validity: int, bit: int) -> bool:
    return validity == 0 or (byte_at(validity + (bit >> 3)) >> (bit & 7)) & 1 == 1


@inlined
def long_text_at(buffers: NDArray[np.int64], first_buffer: int, view: int) -> int:
    location = word_at(view + 8)
    return buffers[first_buffer + (location & _LOW)] + (location >> 32)  # type: ignore[no-any-return]


@called
def _is_loose_text(text: int, length: int) -> bool:
    """Of more than 12 bytes."""
    returns = bits_of_8(text + length - 8, _CR)
    for at in range(0, length - 8, 8):
        returns |= bits_of_8(text + at, _CR)
    return returns != 0 or byte_at(text) == _SPACE or byte_at(text + length - 1) == _SPACE


@inlined
def _is_loose(texts: Texts, first_buffer: int, view: int) -> bool:
    if view == 0:
        return False
    length = word_at(view) & _LOW
    if length > 12:
        return _is_loose_text(long_text_at(texts.buffers, first_buffer, view), length)
    return length == 0 or (bits_of_16(view, _SPACE) & (16 | 8 << length) | bits_of_16(view, _CR) >> 4) != 0


@kernel()
def any_loose(texts: Texts) -> bool:
    for chunk in range(len(texts.chunks) - 1):
        views, validity, first_bit = texts.chunks[chunk, 1], texts.chunks[chunk, 2], texts.chunks[chunk, 3]
        for row in range(texts.chunks[chunk + 1, 0] - texts.chunks[chunk, 0]):
            if is_set(validity, first_bit + row) and _is_loose(texts, texts.chunks[chunk, 4], views + 16 * row):
                return True
    return False


@kernel()
def compare(
    rows: Const[np.int64], near: Texts, far: Texts, found: NDArray[np.int64], verdicts: NDArray[np.uint8]
) -> None:
    """Each near value against the far one at its row: 0 if equal, else PLAINLY or 1. `found` is room for four rows."""
    count, long = len(rows), 0
    for i in range(count):
        found[2, i] = i
    _find_views(found[2], near, found[0], found[1])
    _find_views(rows, far, found[2], found[3])
    for i in range(count):
        prefetch(found[2, min(i + _AHEAD, count - 1)])
        one, other, verdicts[i] = found[0, i], found[2, i], 0
        if one == other:
            continue
        if one and other and word_at(one) == word_at(other):
            if word_at(one) & _LOW > 12:
                near_text = long_text_at(near.buffers, found[1, i], one)
                far_text = long_text_at(far.buffers, found[3, i], other)
                found[0, long], found[1, long], found[2, long] = near_text, i, far_text
                found[3, long] = word_at(one) & _LOW
                long += 1
                continue
            if word_at(one + 8) == word_at(other + 8):
                continue
        verdicts[i] = PLAINLY - (_is_loose(near, found[1, i], one) or _is_loose(far, found[3, i], other))
    for i in range(long):
        ahead = min(i + _AHEAD, long - 1)
        prefetch(found[2, ahead])
        prefetch(found[2, ahead] + found[3, ahead] - 1)
        one, other, last = found[0, i], found[2, i], found[3, i] - 8
        bits = word_at(one + last) ^ word_at(other + last)
        for at in range(4, last, 8):
            bits |= word_at(one + at) ^ word_at(other + at)
        if bits:
            verdicts[found[1, i]] = PLAINLY - (_is_loose_text(one, last + 8) or _is_loose_text(other, last + 8))
