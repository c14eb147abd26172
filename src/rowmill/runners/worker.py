"""What runs inside a worker process, and the messages that it exchanges with the driver."""

import ctypes
import functools
import gc
import os
import pickle
import signal
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import polars as pl

from rowmill.errors import RowmillError, WorkerError
from rowmill.host import claim_process
from rowmill.protocols import RowFailure
from rowmill.runners.pickling import dumps

_PR_SET_PDEATHSIG = 1
# A result and None, or None and an error.
Outcome = tuple[Any, BaseException | None]


@dataclass(eq=False)
class Parcel:
    """A shared value on its way to a worker, with the surroundings in which the driver shared it."""

    pickled: bytes
    folder: str
    import_path: list[str]

    @functools.cached_property
    def value(self) -> Any:
        os.chdir(self.folder)
        sys.path[:] = self.import_path
        return pickle.loads(self.pickled)


@dataclass(frozen=True)
class Ticket:
    """Stands for a shared value among a task's arguments."""

    number: int


def serve(descriptor: int, driver: int) -> None:
    """Answers tasks until the driver hangs up."""
    _end_with(driver)
    os.set_inheritable(descriptor, False)
    connection = Connection(descriptor)
    # A fork that kept the connection open would hide this process's death from the driver.
    os.register_at_fork(after_in_child=connection.close)
    gc.freeze()  # Spares every collection, and the exit, a walk through all that was imported.
    gc.enable()
    claim_process()
    parcels: dict[int, Parcel] = {}
    with suppress(EOFError, ConnectionError):
        while True:
            in_use, new = connection.recv()
            parcels = {number: parcels[number] for number in in_use} | new
            reply = _reply(connection.recv_bytes(), parcels)
            for stream in filter(None, (sys.stdout, sys.stderr)):
                with suppress(OSError, ValueError):
                    stream.flush()
            connection.send_bytes(reply)


def _end_with(driver: int) -> None:
    """Has the kernel kill this process when the driver goes, which works even while a function holds the GIL."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != driver:
        sys.exit()


def answer[T](load: Callable[[], bytes], look_up: Callable[[int], Any], pack: Callable[[Outcome], T]) -> T:
    """Runs a pickled task, in whose arguments `look_up` replaces each ticket."""
    try:
        doing = "load the function or its data"
        task, arguments = pickle.loads(load())
        arguments = [look_up(given.number) if isinstance(given, Ticket) else given for given in arguments]
        doing = "finish its work"
        result = task(*arguments)
        doing = "send back its result"
        return pack((result, None))
    except (RowmillError, RowFailure) as error:
        return pack((None, error))
    except (Exception, pl.exceptions.PanicException) as error:
        # The type and message come first. Notes follow, such as pickle's "when serializing list item 0".
        cause = ", ".join(line.strip() for line in traceback.format_exception_only(error))
        return pack((None, WorkerError(f"A worker process could not {doing}: {cause}")))


def _reply(call: bytes, parcels: dict[int, Parcel]) -> bytes:
    return answer(lambda: call, lambda number: parcels[number].value, dumps)
