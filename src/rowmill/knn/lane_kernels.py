"""Operations on short vectors that stay in registers.

Each body says what the function means, in NumPy. In a kernel, lowering_kernels.py replaces it with vector instructions,
and lanes also take `+`, `-`, `*`, `/` and `abs`. Offsets count elements from the start of an array and go unchecked
once compiled.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from rowmill.jit import extend_numba

extend_numba("rowmill.knn.lowering_kernels")

Lanes = Any
Array = NDArray[Any]

# Points in one strip of the scan's layout: a cache line of float32.
STRIP = 16


def _span(array: Array, offset: int, width: int) -> Array:
    assert 0 <= offset <= array.size - width, "the compiled kernel would reach outside the array"
    return array.reshape(-1)[offset : offset + width]


def load(array: Array, offset: int, width: int) -> Lanes:
    """`width` must be a constant."""
    return _span(array, offset, width).copy()


def store(array: Array, offset: int, lanes: Lanes) -> None:
    _span(array, offset, len(lanes))[:] = lanes


def element(array: Array, offset: int) -> Any:
    """Indexing without the test for a negative index, which costs as much as the load."""
    return _span(array, offset, 1).item()


def put(array: Array, offset: int, value: Any) -> None:
    _span(array, offset, 1)[0] = value


def gather(points: Array, rows: Lanes, axis: int) -> Lanes:
    return points[rows, axis].astype(np.float64)


def prefetch(array: Array, offset: int) -> None:
    """Starts to bring an element into the cache. The offset may lie outside the array."""


def zeros(like: Lanes) -> Lanes:
    return np.zeros_like(like)


def least(a: Lanes, b: Lanes) -> Lanes:
    return np.minimum(a, b)


def greatest(a: Lanes, b: Lanes) -> Lanes:
    return np.maximum(a, b)


def root(lanes: Lanes) -> Lanes:
    return np.sqrt(lanes)


def multiply_add(a: Lanes, b: Lanes, c: Lanes) -> Lanes:
    """Rounds once or twice, as the processor prefers, so it is for filters and never for an answer."""
    return a * b + c


def put_pair(array: Array, offset: int, first: int, second: int) -> None:
    """Packs two int16 into an element of a float32 array."""
    _span(array, offset, 1).view(np.int16)[:] = first, second


def multiply_add_pairs(a: Lanes, b: Lanes, c: Lanes) -> Lanes:
    """On float32 lanes whose bits are integers: multiplies the pairs in `a` and `b`, and adds both products to `c`."""
    products = a.view(np.int16).astype(np.int32) * np.full_like(a, b).view(np.int16)
    return (c.view(np.int32) + products[::2] + products[1::2]).view(np.float32)


def from_whole(lanes: Lanes) -> Lanes:
    """Converts the sums of `multiply_add_pairs` to float32."""
    return lanes.view(np.int32).astype(np.float32)


def mask_at_most(lanes: Lanes, bound: Any) -> int:
    """Bit i is set if lane i is at most the bound."""
    return int.from_bytes(np.packbits(lanes <= bound, bitorder="little").tobytes(), "little", signed=len(lanes) == 64)


def count_above(counts: Lanes, lanes: Lanes, value: Any) -> Lanes:
    return counts + (lanes > value)


def rough_tags(keys: Lanes, first: int) -> Lanes:
    """Distinct int32 values in nearly the order of the keys: 26 bits of the key, then `first` plus the lane."""
    bits = keys.astype(np.float32).view(np.int32)
    return (bits ^ (bits >> 31 & 0x7FFFFFFF)) & -64 | first + np.arange(len(keys), dtype=np.int32)


def highest_bit(mask: int) -> int:
    return int(mask).bit_length() - 1


def tile_width() -> int:
    """The float32 lanes in a sixth of the registers that are free for sums: 64 with AVX-512, 16 with AVX2 or on Arm."""
    return STRIP


def load_tile(strips: Array, offset: int, stride: int) -> Lanes:
    """`tile_width()` lanes, from strips that lie `stride` apart."""
    return np.concatenate([load(strips, offset + strip * stride, STRIP) for strip in range(tile_width() // STRIP)])
