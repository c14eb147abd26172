"""Keeps a compiled kernel as an object file, and runs that file without Numba.

Importing Numba and loading one function from its own cache takes most of a second. Linking the object file with
llvmlite and calling it through ctypes takes a tenth of that. This works for kernels that allocate nothing.
"""

import contextlib
import ctypes
import functools
import hashlib
import json
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

_C_LIBRARY = {"memcpy", "memmove", "memset", "sqrt", "exp", "log", "log2", "pow"}


@dataclass(frozen=True)
class ObjectCode:
    symbol: str
    # The NumPy type of the returned number, or a list of them for a tuple. None if the kernel returns nothing.
    returns: str | list[str] | None
    code: bytes

    def save(self, path: Path) -> None:
        """Does nothing if the folder cannot be written: the next process then compiles again."""
        content = json.dumps([self.symbol, self.returns]).encode() + b"\n" + self.code
        unfinished = path.with_suffix(f".{os.getpid()}")
        with contextlib.suppress(OSError):
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            unfinished.write_bytes(hashlib.sha256(content).digest() + content)
            unfinished.replace(path)

    @classmethod
    def load(cls, path: Path) -> ObjectCode | None:
        """None if the file is missing or damaged."""
        try:
            stored = path.read_bytes()
        except OSError:
            return None
        checksum, content = stored[:32], stored[32:]
        if hashlib.sha256(content).digest() != checksum:
            return None
        header, _, code = content.partition(b"\n")
        symbol, returns = json.loads(header)
        return cls(symbol, returns, code)


def signature_of(value: Any) -> object:
    """What two values must have in common to share compiled code."""
    if isinstance(value, np.ndarray):
        return value.dtype, value.ndim, value.flags.c_contiguous
    if isinstance(value, tuple):
        return type(value).__name__, *map(signature_of, value)
    return type(value).__name__


@functools.cache
def target() -> str:
    """Names the processor, and the settings that change the code Numba makes for it."""
    import llvmlite.binding as llvm

    settings = sorted(item for item in os.environ.items() if item[0].startswith("NUMBA_"))
    return repr((llvm.get_process_triple(), llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten(), settings))


def compile_alone(function: Callable[..., Any], values: Sequence[Any], options: dict[str, Any]) -> ObjectCode | None:
    """The function's code for arguments like these, or None if it needs Numba's runtime."""
    import numba

    dispatcher = numba.njit(_nrt=False, no_cpython_wrapper=True, no_cfunc_wrapper=True, **options)(function)
    try:
        dispatcher.compile(tuple(map(_numba_type, values)))
    except numba.core.errors.NumbaError, RuntimeError:
        return None
    (result,) = dispatcher.overloads.values()
    library, symbol, returned = result.library, result.fndesc.mangled_name, result.signature.return_type
    numbers = list(returned) if isinstance(returned, numba.types.BaseTuple) else [returned]
    if returned == numba.none:
        numbers = []
    module = library.get_function(symbol).module
    needed = {item.name for item in (*module.functions, *module.global_variables) if item.is_declaration}
    if (
        library.has_dynamic_globals
        or any(name not in _C_LIBRARY and not name.startswith("llvm.") for name in needed)
        or not all(isinstance(number, numba.types.Number | numba.types.Boolean) for number in numbers)
        or len(list(library.get_function(symbol).arguments)) != 2 + len(_flatten(values, []))
    ):
        return None
    names = [number.name if number.name in np.sctypeDict else "int64" for number in map(numba.types.unliteral, numbers)]
    returns = names if isinstance(returned, numba.types.BaseTuple) else names[0] if names else None
    return ObjectCode(symbol, returns, library._get_compiled_object())


class LinkedKernel:
    """Calls object code by Numba's own convention. ctypes releases the GIL for the call."""

    def __init__(self, compiled: ObjectCode, values: Sequence[Any]) -> None:
        import llvmlite.binding as llvm

        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(jit=True)
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(compiled.code))
        self._engine.finalize_object()
        kinds = [ctypes.c_int64 if type(value) is int else type(value) for value in _flatten(values, [0, 0])]
        self._function = ctypes.CFUNCTYPE(ctypes.c_int32, *kinds)(self._engine.get_function_address(compiled.symbol))
        self._returns = compiled.returns
        names = [compiled.returns] if isinstance(compiled.returns, str) else compiled.returns or ["int64"]
        self._result = np.dtype([("", name) for name in names], align=True)

    def __call__(self, *values: Any) -> Any:
        result, exception = np.zeros(1, self._result), ctypes.c_void_p()
        status = self._function(*_flatten(values, [result.ctypes.data, ctypes.addressof(exception)]))
        if status > 0 or status == -1:
            raise RuntimeError("A kernel raised an exception.")
        if self._returns is None:
            return None
        return result.item()[0] if isinstance(self._returns, str) else result.item()


def _flatten(values: Sequence[Any], arguments: list[Any]) -> list[Any]:
    """Python's own whole numbers among them stand for 64-bit ones."""
    for value in values:
        if isinstance(value, np.ndarray):
            # Numba's array: two owners (none here), length, item size, address, shape and strides.
            arguments += (0, 0, value.size, value.itemsize, value.ctypes.data, *value.shape, *value.strides)
        elif isinstance(value, tuple):
            _flatten(value, arguments)
        else:
            arguments.append(value if type(value) is int else _c_type(np.dtype(type(value)))(value))
    return arguments


@functools.cache
def _c_type(dtype: np.dtype[Any]) -> Any:
    return np.ctypeslib.as_ctypes_type(dtype)


def _numba_type(value: Any) -> Any:
    import numba

    if isinstance(value, np.ndarray):
        return numba.types.Array(numba.from_dtype(value.dtype), value.ndim, "C" if value.flags.c_contiguous else "A")
    if isinstance(value, tuple):
        return numba.types.BaseTuple.from_types([_numba_type(item) for item in value], type(value))
    return numba.from_dtype(np.dtype(type(value)))
