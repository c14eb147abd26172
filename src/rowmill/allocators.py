"""Keeps the libraries' allocators from reserving what they do not use, if the process's address space is capped.

By default they reserve over 2 GB for a small job, which costs nothing until `ulimit -v` or `ulimit -d` counts it.
Each library reads its setting from the environment as it loads, so the variable is set only during that import.
"""

import importlib.util
import os
import resource
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

_AMPLE = 64 << 30
# The GNU C library reserves up to eight arenas of 64 MB for each core, an eighth of this.
_AMPLE_FOR_EACH_CORE = 4 << 30
_M_ARENA_MAX = -8
_JEMALLOC_VARIABLE = "_RJEM_MALLOC_CONF"


def memory_cap() -> int | None:
    """The lower of `ulimit -v` and `ulimit -d` in bytes, if it is low enough to matter."""
    caps = [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    return min((cap for cap in caps if 0 <= cap < _AMPLE), default=None)


class _ImportWithVariable:
    """An import hook that sets an environment variable while the module `module_name` is executed."""

    def __init__(self, module_name: str, variable: str, value: str) -> None:
        self._module_name = module_name
        self._variable = variable
        self._value = value
        self._is_searching = False

    def find_spec(self, name: str, _path: Sequence[str] | None, _target: ModuleType | None = None) -> ModuleSpec | None:
        if name != self._module_name or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec is None or spec.loader is None:
            return None
        execute_module = spec.loader.exec_module

        def execute_with_variable(module: ModuleType) -> None:
            previous_value = os.environ.get(self._variable)
            os.environ[self._variable] = self._value
            try:
                execute_module(module)
            finally:
                set_variable(self._variable, previous_value)

        spec.loader.exec_module = execute_with_variable  # type: ignore[method-assign]
        return spec


def set_variable(name: str, value: str | None) -> None:
    """Sets an environment variable, or removes it if `value` is None."""
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value


def _limit_reservations(cap: int) -> None:
    # jemalloc takes the last value of an option, so the user's own come after these.
    jemalloc_options = ",".join(filter(None, ["retain:false,narenas:1", os.environ.get(_JEMALLOC_VARIABLE)]))
    arrow_pool = os.environ.get("ARROW_DEFAULT_MEMORY_POOL", "system")
    for module_name, variable, value in [
        ("polars", _JEMALLOC_VARIABLE, jemalloc_options),
        ("pyarrow", "ARROW_DEFAULT_MEMORY_POOL", arrow_pool),
    ]:
        if module_name not in sys.modules:
            sys.meta_path.insert(0, _ImportWithVariable(module_name, variable, value))
    is_tight = cap < _AMPLE_FOR_EACH_CORE * (os.cpu_count() or 1)
    if is_tight and sys.platform == "linux" and "MALLOC_ARENA_MAX" not in os.environ:
        import ctypes

        # Other C libraries lack the call.
        getattr(ctypes.CDLL(None), "mallopt", lambda *_: 0)(_M_ARENA_MAX, 1)


if (_cap := memory_cap()) is not None:
    _limit_reservations(_cap)
