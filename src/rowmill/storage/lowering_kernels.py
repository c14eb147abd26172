"""Teaches Numba the functions of memory_kernels.py."""

from collections.abc import Callable
from functools import partial
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, type_callable

from rowmill.storage import memory_kernels as memory

_BYTE, _WORD = ir.IntType(8), ir.IntType(64)


def _lower(function: Any, build: Callable[..., Any], *, returns: bool = True) -> None:
    """All arguments, and the result, are 64-bit integers."""
    count, result = function.__code__.co_argcount, types.int64 if returns else types.none
    signature = result(*[types.int64] * count)
    typer = (lambda first: signature) if count == 1 else (lambda first, second: signature)
    type_callable(function)(lambda context: typer)

    def lowered(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        value = build(builder, *values)
        return builder.zext(value, _WORD) if returns else context.get_dummy_value()

    lower_builtin(function, *signature.args)(lowered)


def _load(kind: Any, builder: Any, address: Any) -> Any:
    return builder.load(builder.inttoptr(address, kind.as_pointer()), align=1)


def _store(kind: Any, builder: Any, address: Any, value: Any) -> None:
    builder.store(builder.trunc(value, kind), builder.inttoptr(address, kind.as_pointer()), align=1)


def _copy(kind: Any, builder: Any, target: Any, source: Any) -> None:
    _store(kind, builder, target, _load(kind, builder, source))


def _equal_bytes(count: int, builder: Any, address: Any, byte: Any) -> Any:
    vector, index = ir.VectorType(_BYTE, count), ir.IntType(32)
    first = builder.insert_element(vector(ir.Undefined), builder.trunc(byte, _BYTE), index(0))
    repeated = builder.shuffle_vector(first, first, ir.VectorType(index, count)(None))
    return builder.bitcast(builder.icmp_unsigned("==", _load(vector, builder, address), repeated), ir.IntType(count))


def _prefetch(builder: Any, address: Any) -> None:
    pointer, number = _BYTE.as_pointer(), ir.IntType(32)
    declared = ir.FunctionType(ir.VoidType(), [pointer, number, number, number])
    for_reading, keep_close, is_data = number(0), number(3), number(1)
    function = cgutils.get_or_insert_function(builder.module, declared, "llvm.prefetch.p0")
    builder.call(function, [builder.inttoptr(address, pointer), for_reading, keep_close, is_data])


_lower(memory.word_at, partial(_load, _WORD))
_lower(memory.byte_at, partial(_load, _BYTE))
_lower(memory.put_word, partial(_store, _WORD), returns=False)
_lower(memory.put_byte, partial(_store, _BYTE), returns=False)
_lower(memory.copy_16, partial(_copy, ir.VectorType(_BYTE, 16)), returns=False)
_lower(memory.bits_of_8, partial(_equal_bytes, 8))
_lower(memory.bits_of_16, partial(_equal_bytes, 16))
_lower(memory.bits_of_64, partial(_equal_bytes, 64))
_lower(memory.lowest_bit, lambda builder, bits: builder.cttz(bits, ir.IntType(1)(1)))
_lower(memory.count_bits, lambda builder, bits: builder.ctpop(bits))
_lower(memory.prefetch, _prefetch, returns=False)
