"""Tells whether a function is the one that an earlier run had: its code, and all the values that it can reach.

A pickle would not do. It differs with the hash seed and with line numbers, and only names an imported function.
"""

import copyreg
import dis
import functools
import hashlib
import os
import site
import sys
import sysconfig
import types
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from rowmill.storage.disk import hash_file

_PLAIN = {str, bytes, int, float, complex, bool, type(None), type(...)}
_BOOKKEEPING = {"__dict__", "__weakref__", "__doc__", "__firstlineno__", "__slotnames__", "_abc_impl"}
# The first refers to the whole class body, line number included. The second appears when annotations are first read.
_BOOKKEEPING |= {"__annotate_func__", "__annotations_cache__"}


def describe_function(function: object) -> str:
    """A digest that is the same for an equal function in another process."""
    return _Digests().of(function, frozenset())


def hash_user_modules() -> dict[str, str]:
    """Return the hash of each imported source file of the user's, which covers imports inside a function."""
    modules = [module for name, module in list(sys.modules.items()) if name != "__main__" and not _is_library(name)]
    paths = [Path(file) for module in modules if isinstance(file := getattr(module, "__file__", None), str)]
    return {str(path): hash_file(path) for path in paths if path.is_file()}


def are_modules_unchanged(hashes: Mapping[str, str]) -> bool:
    return all(Path(path).is_file() and hash_file(Path(path)) == digest for path, digest in hashes.items())


class _Digests:
    def __init__(self) -> None:
        # By id, with the value itself, so that the id is not given to another.
        self._known: dict[tuple[int, frozenset[str]], tuple[object, str]] = {}

    def of(self, value: object, names: frozenset[str]) -> str:
        """`names` are those that the nearest function mentions, and so may look up in a module."""
        if isinstance(value, types.LazyImportType):
            with suppress(ImportError):
                value = value.resolve()
        if type(value) in _PLAIN:
            return hex(value) if type(value) is int else repr(value)
        key = id(value), names if isinstance(value, types.ModuleType) else frozenset()
        if key not in self._known:
            self._known[key] = value, "itself"
            digest = hashlib.sha256(type(value).__qualname__.encode())
            # What cannot be looked into, such as a lock or a connection, counts by its type.
            with suppress(Exception):
                for part in self._parts(value, names):
                    digest.update(part.encode(errors="backslashreplace") + b"\0")
            self._known[key] = value, digest.hexdigest()
        return self._known[key][1]

    def _parts(self, value: Any, names: frozenset[str]) -> Iterator[str]:
        if isinstance(value, set | frozenset):
            yield from sorted(self.of(item, names) for item in value)
        elif type(value) is dict:
            # One that was filled from a set has another order in each process.
            yield from sorted(f"{self.of(key, names)}:{self.of(item, names)}" for key, item in value.items())
        elif isinstance(value, bytearray | memoryview):
            yield hashlib.sha256(value).hexdigest()
        else:
            if isinstance(value, types.FunctionType):
                names = frozenset(name for code in _codes(value.__code__) for name in code.co_names)
            yield from (self.of(part, names) for part in _contents(value, names))


def _contents(value: Any, names: frozenset[str]) -> Any:
    if type(value) in (list, tuple):
        return value
    if isinstance(value, types.FunctionType):
        return _function_contents(value)
    if isinstance(value, types.CodeType):
        return value.co_code, value.co_consts, value.co_names, value.co_exceptiontable
    if isinstance(value, types.CellType):
        return (value.cell_contents,)
    if isinstance(value, types.ModuleType):
        used = (
            {} if _is_library(value.__name__) else {name: item for name, item in vars(value).items() if name in names}
        )
        return value.__name__, used
    if isinstance(value, type):
        if _is_library(value.__module__):
            return value.__module__, value.__qualname__
        return value.__bases__, {name: item for name, item in vars(value).items() if name not in _BOOKKEEPING}
    if isinstance(value, types.MethodType | types.BuiltinMethodType):
        # Such as random.random, whose hidden owner is different in each process.
        is_exported = getattr(sys.modules.get(type(value.__self__).__module__), value.__name__, None) is value
        return value.__qualname__, getattr(value, "__func__", None), None if is_exported else value.__self__
    if isinstance(value, property):
        return (value.fget,)
    if isinstance(value, functools.cached_property):
        return (value.func,)
    if isinstance(value, types.MappingProxyType):
        return (dict(value),)
    if value is os.environ:  # It differs from shell to shell, so only the variables that the code spells out count.
        return ()
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return str(value.dtype), value.shape, bytearray(value.tobytes())
    if isinstance(value, pl.Series | pl.DataFrame):
        frame = pl.DataFrame(value)
        return str(frame.schema), frame.hash_rows().to_numpy() if frame.width else None
    if callable(value) and hasattr(type(value), "__get__") and hasattr(value, "__wrapped__"):
        return (value.__wrapped__,)
    reducer = copyreg.dispatch_table.get(type(value))
    reduced = reducer(value) if reducer else value.__reduce_ex__(4)
    return [list(part) if isinstance(part, Iterator) else part for part in reduced]


def _function_contents(function: types.FunctionType) -> tuple[object, ...]:
    carried = function.__defaults__, function.__kwdefaults__, function.__closure__
    if _is_library(function.__globals__.get("__name__")):
        return function.__module__, function.__qualname__, carried
    instructions = [instruction for code in _codes(function.__code__) for instruction in dis.get_instructions(code)]
    loaded = {step.argval for step in instructions if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    spelled = {step.argval for step in instructions if step.opname == "LOAD_CONST" and isinstance(step.argval, str)}
    used = {name: value for name, value in function.__globals__.items() if name in loaded}
    reads_environment = any({"environ", "getenv"} & set(code.co_names) for code in _codes(function.__code__))
    variables = {name: value for name, value in os.environ.items() if reads_environment and name in spelled}
    return function.__code__, carried, used, variables, vars(function)


def _codes(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _codes(constant)


def _is_library(name: str | None) -> bool:
    """Whether a module came with Python or was installed, so that its name says what it does."""
    if name in (None, "__main__"):
        return False
    module = sys.modules.get(str(name))
    file = getattr(module, "__file__", None)
    if file is None:
        return str(name).partition(".")[0] in sys.stdlib_module_names
    return str(name).partition(".")[0] == "rowmill" or file.startswith(_library_folders())


@functools.cache
def _library_folders() -> tuple[str, ...]:
    return (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
