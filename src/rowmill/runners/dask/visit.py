"""What runs in a Dask worker: a job's tasks, and the values that it keeps between them."""

import asyncio
import importlib.metadata
import io
import os
import pickle
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

from distributed import Worker, get_worker
from distributed.utils import sync

from rowmill.errors import WorkerError
from rowmill.protocols import Resident
from rowmill.runners import worker
from rowmill.runners.pickling import dumps
from rowmill.runners.worker import Outcome

VERSION = importlib.metadata.version("rowmill")


class GoneError(WorkerError):
    """The scheduler no longer has a parcel."""


class Slip(NamedTuple):
    """Where a parcel is in the depot."""

    number: int
    pieces: int


@dataclass
class Kept:
    """A result that stays with a worker as an object. Dask spills it to disk when memory runs short."""

    outcome: Outcome

    def __sizeof__(self) -> int:
        return sys.getsizeof(self.outcome[0])


class Visit:
    """One job on one worker. It also stands in for the push, for an operator that has kept its `notice`."""

    def __init__(self, job: str, host: Worker) -> None:
        self.tasks_done = 0
        self._job, self._host = job, host
        self._values: dict[int, tuple[Any, ExitStack]] = {}
        self._loading: defaultdict[int, threading.Lock] = defaultdict(threading.Lock)
        self._notices: list[str] = []
        self._has_ended = False

    def notice(self, message: str) -> None:
        self._notices.append(message)

    def take_notices(self) -> list[str]:
        taken, self._notices = self._notices, []
        return list(dict.fromkeys(taken))

    def fetch(self, slip: Slip) -> bytes:
        parcel = io.BytesIO()
        for place in range(slip.pieces):
            ask = self._host.scheduler.rowmill_get
            piece = sync(self._host.loop, ask, job=self._job, number=slip.number, place=place)
            if piece is None:
                raise GoneError("A worker asked for data that the scheduler no longer has.")
            parcel.write(piece)
        return parcel.getvalue()

    def value(self, slip: Slip) -> Any:
        """A resident that is a context manager is entered here, and left when it is dropped."""
        with self._loading[slip.number]:
            if slip.number in self._values:
                return self._values[slip.number][0]
            value, resources = pickle.loads(self.fetch(slip)), ExitStack()
            if isinstance(value, Resident) and isinstance(value, AbstractContextManager):
                resources.enter_context(value)
            self._values[slip.number] = value, resources
        if self._has_ended:
            self.drop(None)
        return value

    def drop(self, numbers: Sequence[int] | None) -> None:
        self._has_ended |= numbers is None
        for number in list(self._values) if numbers is None else numbers:
            self._loading.pop(number, None)
            if held := self._values.pop(number, None):
                held[1].close()


_visits: dict[str, Visit] = {}
_thread = threading.local()


def current() -> Visit:
    visit: Visit = _thread.visit
    return visit


def shared(slip: Slip) -> Any:
    return current().value(slip)


def run(job: str, version: str, form: str, call: bytes | Sequence[int], *given: Any, host: Worker | None = None) -> Any:
    """Every task. `call` may be a parcel's slip, and `given` has the results of the tasks that it depends on."""
    if version != VERSION:
        raise ImportError(f"it has rowmill {VERSION}, and the driver has {version}")
    visit = _thread.visit = _visits.setdefault(job, Visit(job, host or get_worker()))
    try:
        return worker.answer(
            lambda: call if isinstance(call, bytes) else visit.fetch(Slip(*call)),
            lambda number: _opened(given[number]),
            _FORMS[form],
        )
    finally:
        visit.tasks_done += 1
        del _thread.visit


async def run_beside(job: str, version: str, call: bytes | Sequence[int], dask_worker: Worker) -> Any:
    """Outside the worker's own threads, which may be busy with another job."""
    return await asyncio.to_thread(run, job, version, "answer", call, host=dask_worker)


async def drop(job: str, numbers: Sequence[int] | None) -> None:
    if visit := _visits.pop(job, None) if numbers is None else _visits.get(job):
        await asyncio.to_thread(visit.drop, numbers)


def status(job: str, dask_worker: Worker) -> tuple[int, bool, int]:
    return os.getpid(), bool(dask_worker.state.executing), _visits[job].tasks_done if job in _visits else 0


def _as_answer(outcome: Outcome) -> bytes:
    return dumps((*outcome, current().take_notices()))


def _as_kept(outcome: Outcome) -> Kept:
    if isinstance(outcome[1], GoneError):
        raise outcome[1]  # For the driver to see, without fetching the result.
    return Kept(outcome)


def _as_pieces(outcome: Outcome) -> list[tuple[int, bytes]]:
    """A list of results as the items of a Dask bag, each with its number."""
    pieces, error = outcome
    return list(enumerate([dumps(outcome)] if error else [dumps((piece, None)) for piece in pieces]))


def _opened(given: Any) -> Any:
    if isinstance(given, list):  # A partition of a bag that was grouped by number.
        return ([_opened(piece) for _, piece in group] for _, group in given)
    result, error, *_ = given.outcome if isinstance(given, Kept) else pickle.loads(given)
    if error is not None:
        raise error
    return result


_FORMS: dict[str, Callable[[Outcome], Any]] = {"answer": _as_answer, "kept": _as_kept, "pieces": _as_pieces}
