"""The arithmetic of the stable hash. Stored indexes and users' files hold its values, so it can never change."""

import numpy as np
from numpy.typing import NDArray

from rowmill.jit import Const, inlined, kernel
from rowmill.storage.memory_kernels import word_at
from rowmill.storage.text_kernels import is_set, long_text_at

NULL = np.uint64(0x6E756C6C6E756C6C)
_ODD = np.uint64(0x9E3779B97F4A7C15)
_ODD_TOO = np.uint64(0xD6E8FEB86659FD93)


@inlined
def _fold(state: np.uint64, word: np.uint64) -> np.uint64:
    state = (state ^ word) * _ODD
    state = (state ^ (state >> np.uint64(32))) * _ODD_TOO
    return (state ^ (state >> np.uint64(29))) + _ODD


@kernel(interpret=2000)
def fold_words(words: Const[np.uint64], valid: Const[np.bool_], hashes: NDArray[np.uint64]) -> None:
    for row in range(len(words)):
        hashes[row] = _fold(hashes[row], words[row]) if valid[row] else _fold(_fold(hashes[row], NULL), NULL)


@kernel(interpret=2000)
def digest_lists(words: Const[np.uint64], offsets: Const[np.int64], digests: NDArray[np.uint64]) -> None:
    for row in range(len(digests)):
        state = np.uint64(offsets[row + 1] - offsets[row])
        for item in range(offsets[row], offsets[row + 1]):
            state = _fold(state * _ODD, words[item])
        digests[row] = state


@inlined
def _word(address: int) -> np.uint64:
    return np.int64(word_at(address)).view(np.uint64)


@kernel(interpret=3000)
def digest_bytes(digests: NDArray[np.uint64], views: int, validity: int, bit: int, buffers: NDArray[np.int64]) -> None:
    """Folds each value's little-endian 8-byte words, the last padded with zeros, into its length."""
    for row in range(len(digests)):
        view = views + 16 * row
        length = word_at(view) & 0xFFFFFFFF if is_set(validity, bit + row) else 0
        state = np.uint64(length) * _ODD_TOO
        if length > 12:
            text = long_text_at(buffers, 0, view)
            for at in range(0, length - 8, 8):
                state = _fold(state, _word(text + at))
            state = _fold(state, _word(text + length - 8) >> np.uint64(8 * (-length & 7)))
        elif length:
            state = _fold(state, _word(view + 4))
            state = _fold(state, _word(view + 8) >> np.uint64(32)) if length > 8 else state
        digests[row] = state
