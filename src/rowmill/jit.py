"""The kernel decorator. Numba is imported, and a kernel compiled or loaded, only when a call needs it.

Kernels live in files whose names end in `kernels.py`. The cache folder is keyed on all of those files, because
Numba's own check misses a change to a function in another file.

A kernel that allocates nothing and returns only numbers is cached as an object file, which later processes run without
importing Numba. Any other kernel goes through Numba's cache, and costs each process most of a second.
"""

import functools
import hashlib
import importlib
import inspect
import logging
import os
import shutil
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, TypeVar, get_args

import numpy as np
from numpy.typing import NDArray

from rowmill import native
from rowmill.host import pause_garbage_collection
from rowmill.own_code import code_digest

Scalar = TypeVar("Scalar", bound=np.generic)

# An array that a kernel only reads. It is passed read-only and in C order, so that one compiled version serves all.
Const = Annotated[NDArray[Scalar], "const"]

# Where a kernel has an alternative in plain Python or a library: "always" takes the kernel, "never" the alternative,
# and "auto" the kernel once the process has done enough work to pay for loading it.
POLICY_VARIABLE = "ROWMILL_JIT"
POLICIES = ("auto", "always", "never")
POLICY = os.environ.get(POLICY_VARIABLE) or "auto"

_OPTIONS = {"nogil": True, "error_model": "numpy"}
_compiling = threading.Lock()
_unregistered: list[tuple[Callable[..., Any], bool]] = []
_extensions: set[str] = set()


def scale_threshold(amount: int) -> int:
    """Return how much work to do without a kernel. `amount` is the value for the policy "auto"."""
    return {"always": -1, "never": 1 << 62}.get(POLICY, amount)


def inlined[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Lets kernels call a function. It stays plain Python for other callers."""
    _unregistered.append((function, True))
    return function


def called[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Like `inlined`, for a function so large that a copy at each call would slow compiling."""
    _unregistered.append((function, False))
    return function


def extend_numba(module: str) -> None:
    """Names a module that teaches Numba new functions. It is imported before a kernel is compiled."""
    _extensions.add(module)


def kernel[**P, R](interpret: int = 0) -> Callable[[Callable[P, R]], Kernel[P, R]]:
    """Compiles a function of arrays, numbers and named tuples of them, to run without the GIL.

    Loading Numba takes longer than a small job does. So the function runs as plain Python until the lengths of its
    first argument, summed over all calls, pass `interpret`.
    """
    return lambda function: Kernel(function, interpret)


class Kernel[**P, R]:
    def __init__(self, function: Callable[P, R], interpret: int) -> None:
        assert function.__module__.endswith("kernels"), "the cache would miss changes to this file"
        self.function = function
        self.allowance = interpret and scale_threshold(interpret)
        parameters = inspect.signature(function).parameters.values()
        self._const = ["const" in get_args(parameter.annotation) for parameter in parameters]
        self._compiled: dict[tuple[object, ...], Callable[..., R]] = {}

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        values: list[Any] = [_read_only(arg) if const else arg for arg, const in zip(args, self._const, strict=True)]
        if self.allowance > 0 and not self._compiled:
            self.allowance -= len(values[0])
            if self.allowance > 0:
                interpreted: Callable[..., R] = self.function
                with np.errstate(over="ignore"):
                    return interpreted(*values)
        types = tuple(map(native.signature_of, values))
        if types not in self._compiled:
            with _compiling, pause_garbage_collection():
                if types not in self._compiled:
                    self._compiled[types] = _load(self.function, values, types)
        return self._compiled[types](*values)


def _read_only(array: Any) -> Any:
    view = np.ascontiguousarray(array).view()
    view.flags.writeable = False
    return view


def _load[R](function: Callable[..., R], values: list[Any], types: object) -> Callable[..., R]:
    variant = hashlib.sha256(repr((function.__module__, types, native.target())).encode()).hexdigest()[:16]
    path = _cache_folder() / f"{function.__name__}-{variant}.code"
    compiled = native.ObjectCode.load(path)
    if compiled is None:
        _announce()
        _register()
        # Empty code records that the kernel needs Numba, so that later processes do not try again.
        compiled = native.compile_alone(function, values, _OPTIONS) or native.ObjectCode("", None, b"")
        compiled.save(path)
    return native.LinkedKernel(compiled, values) if compiled.code else _load_with_numba(function, values)


@functools.cache
def _announce() -> None:
    is_watched = sys.stderr is not None and sys.stderr.isatty()
    message = "Compiling kernels for this machine. It takes a few seconds, and later runs reuse them."
    logging.getLogger("rowmill.kernels").log(logging.WARNING if is_watched else logging.INFO, message)


def _register() -> None:
    from numba.extending import register_jitable

    for module in _extensions:
        importlib.import_module(module)
    while _unregistered:
        function, inline = _unregistered.pop()
        register_jitable(forceinline=inline, no_cfunc_wrapper=True, **_OPTIONS)(function)


def _load_with_numba[R](function: Callable[..., R], values: list[Any]) -> Callable[..., R]:
    import numba

    _register()
    signature = tuple(numba.typeof(value) for value in values)
    users_folder, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(_cache_folder())
    compiled: Callable[..., R]
    try:
        _cache_folder().mkdir(parents=True, exist_ok=True)
        compiled = numba.njit([signature], cache=True, **_OPTIONS)(function)
    except numba.core.errors.NumbaError:
        raise
    except Exception:  # The cache is unwritable or damaged, which Numba reports in many ways.
        shutil.rmtree(_cache_folder(), ignore_errors=True)
        compiled = numba.njit([signature], **_OPTIONS)(function)
    finally:
        numba.config.CACHE_DIR = users_folder
    return compiled


@functools.cache
def _cache_folder() -> Path:
    import platformdirs

    return platformdirs.user_cache_path("rowmill") / code_digest("jit.py", "native.py", "*kernels.py")
