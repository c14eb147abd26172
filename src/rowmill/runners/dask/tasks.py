"""A job's Dask tasks: sending them, waiting for them, and starting again those whose data was lost."""

import itertools
import operator
import pkgutil
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from dask.task_spec import Task
from distributed import Client, KilledWorker
from distributed.client import ClosedClientError

from rowmill.errors import RowmillError, WorkerDiedError, WorkerError, first_line
from rowmill.runners.dask import visit
from rowmill.runners.dask.parcels import Parcels, Shared
from rowmill.runners.dask.visit import GoneError
from rowmill.runners.dask.workers import Roster
from rowmill.runners.failures import name_of
from rowmill.runners.pickling import unpickled
from rowmill.runners.worker import Ticket

# A larger call goes through the depot, since the scheduler handles a graph slowly and keeps it long.
_INLINE_BYTES = 1 << 20
_ATTEMPTS_AFTER_A_LOSS = 8


@dataclass(eq=False)
class Remote:
    """A result that stays on the cluster."""

    # Gives its Dask future.
    start: Callable[[], Any]
    future: Any = None
    lock: threading.Lock = field(default_factory=threading.Lock)

    def started(self) -> Any:
        """Dask makes a lost result again by itself, unless it came from the driver. It then fails, and starts anew."""
        with self.lock:
            if self.future is None or self.future.status == "error":
                self.future = self.start()
            return self.future


@dataclass
class Call:
    # Dask learns how long the tasks of each name take, and places them by that.
    name: str
    # The pickle of a task and its arguments, or the slip under which the depot has it.
    sent: bytes | list[int]
    holds: list[Shared]
    # What its tickets stand for.
    given: Sequence[Remote]


class Tasks:
    def __init__(self, client: Client, job: str, parcels: Parcels, roster: Roster, notice: Callable[[str], None]):
        self.is_closed = False
        self._client, self._job, self._parcels, self._roster, self._notice = client, job, parcels, roster, notice
        self._numbers, self._turns = itertools.count(), itertools.count()
        # Each takes memory in the driver and in the scheduler while it is on its way.
        self._placing = threading.Semaphore(2)

    def call(self, task: Callable[..., object], args: Sequence[Any], *, inline: bool = True) -> Call:
        if self.is_closed:
            raise WorkerError("The connection to the cluster has been closed.")
        given, tickets = [one for one in args if isinstance(one, Remote)], itertools.count()
        plain = [Ticket(next(tickets)) if isinstance(one, Remote) else one for one in args]
        (pickled, holds), name = self._parcels.pack((task, plain)), f"rowmill_{name_of(task).strip('_')}"
        if inline and len(pickled) <= _INLINE_BYTES:
            self._parcels.traffic.add(len(pickled))
            return Call(name, pickled, holds, given)
        parcel = self._parcels.put(pickled, is_kept=False)
        return Call(name, list(parcel.slip), [parcel, *holds], given)

    def start(self, call: Call, form: str, **options: Any) -> Any:
        # By name, so that a worker that joins without rowmill fails the task, instead of failing to receive it.
        run = Task(None, pkgutil.resolve_name, f"{visit.__name__}:run")
        given = [remote.started() for remote in call.given]
        key = f"{call.name}-{self._job}{next(self._numbers):016x}"
        order = self._job, visit.VERSION, form, call.sent
        return self._client.submit(operator.call, run, *order, *given, key=key, **options)

    def place(self, make: Callable[[], object], prepare: Callable[[Any], object]) -> Any:
        """The call is dropped once it has run, or the scheduler would come to hold all that was placed."""
        with self._placing:
            call, addresses = self.call(prepare, [make()], inline=False), sorted(self._roster.now())
            chosen = [addresses[next(self._turns) % len(addresses)]] if addresses else None
            future = self.start(call, "kept", workers=chosen, allow_other_workers=bool(chosen))
            self._wait(future, threading.Event(), lambda: False)
            return future

    def result(self, call: Call, waker: threading.Event, is_unwanted: Callable[[], bool]) -> Any:
        for attempt in range(_ATTEMPTS_AFTER_A_LOSS):
            future = self.start(call, "answer")
            try:
                self._wait(future, waker, is_unwanted)
                return self.opened(_gathered(future))
            except GoneError:
                time.sleep(0.05 * attempt)
            finally:
                future.release()
        raise WorkerDiedError("the workers that held its data died again and again, as happens when memory runs out")

    def opened(self, answer: bytes) -> Any:
        self._parcels.traffic.add(len(answer))
        result, error, notices = unpickled(answer)
        for message in notices:
            self._notice(message)
        if error is not None:
            raise error
        return result

    def _wait(self, future: Any, waker: threading.Event, is_unwanted: Callable[[], bool]) -> None:
        future.add_done_callback(lambda _: waker.set())
        while not future.done():
            if waker.wait(0.5):
                waker.clear()
            elif not self.is_closed:
                self._roster.now()
            if is_unwanted() or self.is_closed:
                raise WorkerError("The task is no longer wanted.")


def _gathered(future: Any) -> bytes:
    try:
        answer: bytes = future.result()
    except KilledWorker:
        raise WorkerDiedError("each worker that took up the task died, as happens when memory runs out") from None
    except OSError, CancelledError, ClosedClientError, RowmillError:
        raise
    except Exception as error:
        raise unfit(error) from None
    return answer


def unfit(error: BaseException) -> WorkerError:
    return WorkerError(
        f"A worker that has just joined cannot run the job: {first_line(error).rstrip('.')}. "
        "Install the same version of rowmill everywhere, and restart it."
    )


@contextmanager
def reaching() -> Iterator[None]:
    try:
        yield
    except (OSError, CancelledError, ClosedClientError) as error:
        raise WorkerError(f"The connection to the Dask scheduler was lost ({first_line(error)}).") from None
