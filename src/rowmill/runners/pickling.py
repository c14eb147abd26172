"""How functions, frames and results travel between processes."""

import io
import linecache
import marshal
import operator
import pickle
from collections.abc import Callable
from pathlib import Path
from types import CodeType, LazyImportType
from typing import Any

import cloudpickle
import polars as pl

from rowmill.errors import JobError, RowmillError, WorkerError, first_line

_MOST_UNNOTED_TEXT = 32 << 20


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: object) -> Any:
        # Polars' own pickle is slower, and that of an Arrow table has all the text of the frame that it was cut from.
        if type(value) is pl.DataFrame and value.width and pl.Object not in value.dtypes:
            # Writing locks a frame, and another thread that then touches it would wait with the GIL held.
            return _load_frame, (value.clone().write_ipc_stream(None).getvalue(),)
        # cloudpickle would drop the file's name, which a traceback needs. A notebook's cell has no file at all.
        if type(value) is CodeType:
            lines = None if Path(value.co_filename).exists() else linecache.getlines(value.co_filename)
            return _load_code, (marshal.dumps(value), lines)
        # A global that `lazy import` binds holds a proxy until its first use.
        if type(value) is LazyImportType:
            return operator.getitem, ([value.resolve()], 0)
        return super().reducer_override(value)


def _load_code(marshalled: bytes, lines: list[str] | None) -> CodeType:
    code: CodeType = marshal.loads(marshalled)
    if lines:
        linecache.cache[code.co_filename] = sum(map(len, lines)), None, lines, code.co_filename
    return code


def _load_frame(stream: bytes) -> pl.DataFrame:
    return pl.read_ipc_stream(stream)


def dumps(value: object) -> bytes:
    """A pickle that can hold lambdas, and the functions and classes of a script or a notebook."""
    with io.BytesIO() as file:
        pickler = Pickler(file, pickle.HIGHEST_PROTOCOL)
        pickler.fast = _is_lines(value)
        pickler.dump(value)
        return file.getvalue()


def _is_lines(value: object) -> bool:
    """Noting each object, so that one that comes twice is written once, is most of the time that these take."""
    return type(value) is list and set(map(type, value)) == {str} and sum(map(len, value)) < _MOST_UNNOTED_TEXT


def pickled(value: object, dump: Callable[[object], bytes] = dumps) -> bytes:
    try:
        return dump(value)
    except RowmillError:
        raise
    except Exception as error:  # A class's own way of pickling may raise anything.
        raise JobError(
            f"A function or its data cannot be sent to a worker process: {first_line(error).rstrip('.')}. "
            "Open files, locks and connections inside the function."
        ) from None


def unpickled(answer: bytes) -> Any:
    try:
        return pickle.loads(answer)
    except Exception as failure:
        raise WorkerError(f"The result from a worker process cannot be loaded: {first_line(failure)}") from None
