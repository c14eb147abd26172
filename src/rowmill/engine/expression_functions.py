"""Keeps the identity of the Python functions in an expression across its serialization.

Polars pickles the function of `map_batches` and `map_elements`, so a deserialized expression would call a copy. Here
the pickle holds a key that resolves to the original object. Only another process, which lacks the key, loads the copy.
"""

import copyreg
import pickle
import uuid
from contextvars import ContextVar
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import polars as pl
from polars.functions.lazy import _map_batches_wrapper
lazy import cloudpickle

from rowmill.errors import JobError, first_line

_is_by_reference = ContextVar("is_by_reference", default=False)
# The user's expression keeps its functions alive.
_keys_by_function = WeakKeyDictionary[_map_batches_wrapper, str]()
_functions_by_key = WeakValueDictionary[str, _map_batches_wrapper]()


def serialize_by_reference(expression: pl.Expr) -> bytes:
    """Return Polars' binary serialization. Deserialized in this process, it calls the functions of `expression`."""
    with _is_by_reference.set(True):
        return expression.meta.serialize(format="binary")


def _reduce_function(function: _map_batches_wrapper) -> Any:
    if not _is_by_reference.get():
        return function.__reduce_ex__(pickle.DEFAULT_PROTOCOL)
    key = _keys_by_function.setdefault(function, uuid.uuid4().hex)
    _functions_by_key[key] = function
    try:
        with _is_by_reference.set(False):
            return _load_function, (key, cloudpickle.dumps(function), None)
    except Exception as error:  # A `__reduce__` method may raise anything.
        return _load_function, (key, None, first_line(error))


def _load_function(key: str, pickled_copy: bytes | None, pickling_error: str | None) -> Any:
    if (function := _functions_by_key.get(key)) is not None:
        return function
    if pickled_copy is None:
        raise JobError(f"A Python function in the expression cannot be pickled for a worker process: {pickling_error}")
    return pickle.loads(pickled_copy)


copyreg.pickle(_map_batches_wrapper, _reduce_function)
