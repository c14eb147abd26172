"""Memory by address. Each body says what the function means; in a kernel, lowering_kernels.py stands in for it."""

import ctypes
from typing import SupportsInt

from rowmill.jit import extend_numba

extend_numba("rowmill.storage.lowering_kernels")


def word_at(address: int) -> int:
    return ctypes.c_int64.from_address(int(address)).value


def byte_at(address: int) -> int:
    return ctypes.c_uint8.from_address(int(address)).value


def put_word(address: int, word: int) -> None:
    ctypes.c_int64.from_address(int(address)).value = word


def put_byte(address: int, byte: int) -> None:
    ctypes.c_uint8.from_address(int(address)).value = byte


def copy_16(target: int, source: int) -> None:
    ctypes.memmove(target, source, 16)


def bits_of_8(address: int, byte: int) -> int:
    """A bit for each of the 8 bytes from this address, set if it is this byte."""
    return _bits(address, byte, 8)


def bits_of_16(address: int, byte: int) -> int:
    return _bits(address, byte, 16)


def bits_of_64(address: int, byte: int) -> int:
    return _bits(address, byte, 64)


def _bits(address: int, byte: int, count: int) -> int:
    return ctypes.c_int64(sum((byte_at(address + at) == byte) << at for at in range(count))).value


def lowest_bit(bits: int) -> int:
    """Its number. `bits` is not 0."""
    return (int(bits) & -int(bits)).bit_length() - 1


def count_bits(bits: int) -> int:
    return (bits % (1 << 64)).bit_count()


def prefetch(address: SupportsInt) -> None:
    """Starts to bring any address into the cache."""
