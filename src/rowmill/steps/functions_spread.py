"""The user's function on a cluster, where two things could silently change its results: its state, and the machine."""

import pickle
import threading
from collections.abc import Callable
from typing import Any

import polars as pl

from rowmill.columns import visible
from rowmill.engine.batch import CAUSE
from rowmill.engine.function_identity import describe_function
from rowmill.errors import JobError, WorkerError
from rowmill.protocols import RowFailure
from rowmill.runners.pickling import pickled
from rowmill.steps.functions_calls import Call, Results

KEEPS_STATE = "changes a variable outside itself, so a row's result may depend on earlier rows"
_OF_THE_MACHINE = r"^(?:Import|ModuleNotFound|FileNotFound|Permission|NotADirectory|IsADirectory)Error\b"


class Function:
    """If it is `watched`, it can tell whether calling it has changed anything that it can reach."""

    def __init__(self, call: Call, watched: bool) -> None:
        self.call, self._digest = call, describe_function(call.function) if watched else None

    def has_changed(self) -> bool:
        return self._digest is not None and describe_function(self.call.function) != self._digest

    def __reduce__(self) -> tuple[Any, ...]:
        return Copies, (pickled(self.call), self._digest is not None)


class Copies:
    """Each thread of a worker has a copy of the function to itself, as each of the driver's processes has."""

    def __init__(self, call: bytes, watched: bool) -> None:
        self._pickled, self._watched = call, watched
        self._by_thread: dict[int, Function] = {}

    @property
    def call(self) -> Call:
        if (thread := threading.get_ident()) not in self._by_thread:
            self._by_thread[thread] = Function(pickle.loads(self._pickled), self._watched)
        return self._by_thread[thread].call

    def require_unchanged(self, step: str, *, only_own: bool) -> None:
        copies = [self._by_thread[threading.get_ident()]] if only_own else list(self._by_thread.values())
        if any(copy.has_changed() for copy in copies):
            raise JobError(
                f"{step} {KEEPS_STATE}, and each worker sees only some. If that does no harm, as with a cache, add "
                ".parallel(1). Otherwise keep the state in a KeyMap, or run the job without the cluster."
            )


def require_bad_here_too(step: str, call: Call, task: Callable[..., Results], rejected: pl.DataFrame) -> None:
    """A file or a module that a worker lacks is no fault of the row."""
    suspect = rejected.filter(rejected[CAUSE].str.contains(_OF_THE_MACHINE)).head(1)
    try:
        if suspect.is_empty() or task(call, visible(suspect), 1).causes:
            return
    except RowFailure:
        return
    raise WorkerError(
        f"{step} works in the driver but not on a worker: {suspect[CAUSE][0].rstrip('.')}. Give it absolute paths "
        "that the workers share, and import at the top of the script."
    )
