"""The runner for the user's Python: spawned processes that never import the user's script.

Each process has a thread in the driver that feeds it one task at a time. So the death of a process concerns just one
known task, which is tried again, while the others go on.
"""

import itertools
import os
import queue
import signal
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable, Collection
from concurrent import futures
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any, Self

from rowmill.errors import WorkerDiedError, WorkerError
from rowmill.runners.pickling import pickled, unpickled
from rowmill.runners.threads import worker_count
from rowmill.runners.worker import Parcel, Ticket

_START = "import gc, sys; gc.disable(); sys.path[:] = {!r}; from rowmill.runners.worker import serve; serve({}, {})"
_THREAD_LIMITS = ("POLARS_MAX_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "NUMBA_NUM_THREADS")
_ATTEMPTS = 2
# How long a process gets to end its task, or itself, before it is killed.
_GRACE_SECONDS = 1.0
_tickets = itertools.count()


@dataclass(frozen=True)
class WorkerStatus:
    # None while it has no process.
    pid: int | None
    busy: bool
    tasks_done: int
    restarts: int


@dataclass(frozen=True, eq=False)
class _Shared:
    ticket: Ticket
    parcel: Parcel


@dataclass
class _Task:
    future: Future[Any]
    call: bytes
    shared: list[_Shared]
    abandoned: bool = False


class Processes:
    def __init__(self, workers: int | None = None) -> None:
        self.workers = worker_count(workers)
        self._tasks: queue.SimpleQueue[_Task | None] = queue.SimpleQueue()
        self._closing = threading.Event()
        self._submitting = threading.Lock()
        threads = str(max(worker_count() // self.workers, 1))
        environment = dict.fromkeys(_THREAD_LIMITS, threads) | dict(os.environ)
        self._feeders = [_Feeder(self._tasks, self._closing, environment) for _ in range(self.workers)]
        for feeder in self._feeders:
            feeder.start()
        for feeder in self._feeders:
            feeder.spawned.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def status(self) -> list[WorkerStatus]:
        return [feeder.status() for feeder in self._feeders]

    def share(self, value: object) -> object:
        return _Shared(Ticket(next(_tickets)), Parcel(pickled(value), str(Path.cwd()), list(sys.path)))

    def submit[T](self, task: Callable[..., T], /, *args: Any) -> Future[T]:
        call = pickled((task, [given.ticket if isinstance(given, _Shared) else given for given in args]))
        future: Future[T] = Future()
        with self._submitting:
            if self._closing.is_set():
                raise WorkerError("The worker processes have been stopped.")
            self._tasks.put(_Task(future, call, [given for given in args if isinstance(given, _Shared)]))
        return future

    def cancel(self, unwanted: Collection[Future[Any]]) -> None:
        running = [future for future in unwanted if not future.cancel()]
        try:
            futures.wait(running, _GRACE_SECONDS)
        finally:
            for feeder in self._feeders:
                feeder.abandon(running)
        futures.wait(running)

    def close(self) -> None:
        """Fails the tasks that are not done, and returns when no process is left."""
        with self._submitting:
            self._closing.set()
        for feeder in self._feeders:
            self._tasks.put(None)
            feeder.abandon()
        for feeder in self._feeders:
            feeder.join()


class _Feeder(threading.Thread):
    """Owns one process. Linux ties a child's life to the thread that started it, so only this thread starts it."""

    def __init__(
        self, tasks: queue.SimpleQueue[_Task | None], closing: threading.Event, environment: dict[str, str]
    ) -> None:
        super().__init__(name="rowmill-feeder", daemon=True)
        self.spawned = threading.Event()
        self._tasks, self._closing, self._environment = tasks, closing, environment
        self._process: _Process | None = None
        self._task: _Task | None = None
        self._tasks_done = self._restarts = 0
        # Held while the task or the process changes, so that `abandon` kills the right process.
        self._changing = threading.Lock()

    def status(self) -> WorkerStatus:
        process = self._process
        pid = process.pid if process and process.is_alive() else None
        return WorkerStatus(pid, self._task is not None, self._tasks_done, self._restarts)

    def abandon(self, only: Collection[Future[Any]] | None = None) -> None:
        with self._changing:
            if self._task and (only is None or self._task.future in only):
                self._task.abandoned = True
                if self._process:
                    self._process.kill()

    def run(self) -> None:
        with suppress(OSError):  # The first task tries again, and reports it.
            self._process = _Process(self._environment)
        self.spawned.set()
        while self._serve(self._tasks.get()):
            pass
        self._retire()

    def _serve(self, task: _Task | None) -> bool:
        with self._changing:
            self._task = task if task and task.future.set_running_or_notify_cancel() else None
        if task and self._task:
            try:
                result, error = unpickled(self._attempt(task))
            except Exception as failure:  # Such as a MemoryError. The process may be in the middle of a message.
                result, error, task.abandoned = None, failure, True
            with self._changing:
                self._task = None
            if task.abandoned:
                self._retire()
            if error is None:
                self._tasks_done += 1
                task.future.set_result(result)
            else:
                task.future.set_exception(error)
        return task is not None

    def _attempt(self, task: _Task) -> bytes:
        if self._process and not self._process.is_alive():
            self._retire()
        for _ in range(_ATTEMPTS):
            process = self._process_for(task)
            with suppress(EOFError, OSError):
                return process.call(task)
            self._retire()
        raise WorkerDiedError(process.ending())

    def _process_for(self, task: _Task) -> _Process:
        with self._changing:
            if task.abandoned or self._closing.is_set():
                raise WorkerError("The worker processes have been stopped.")
            if self._process is None:
                try:
                    self._process = _Process(self._environment)
                except OSError as error:
                    raise WorkerError(f"Cannot start a worker process: {error.strerror}.") from error
                self._restarts += 1
            return self._process

    def _retire(self) -> None:
        with self._changing:
            process, self._process = self._process, None
        if process:
            process.stop()


class _Process:
    def __init__(self, environment: dict[str, str]) -> None:
        self._connection: Connection
        self._connection, theirs = Pipe()
        with theirs:
            start = _START.format(list(map(str, sys.path)), theirs.fileno(), os.getpid())
            # In a group of its own, so that Ctrl-C reaches only the driver and a kill reaches what it started too.
            self._child = subprocess.Popen(
                [sys.executable, "-c", start],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=environment,
                start_new_session=True,
            )
        self.pid = self._child.pid
        self._holds: weakref.WeakSet[_Shared] = weakref.WeakSet()
        self._has_worked = False

    def is_alive(self) -> bool:
        return self._child.poll() is None

    def call(self, task: _Task) -> bytes:
        self._has_worked = True
        new = {shared.ticket.number: shared.parcel for shared in task.shared if shared not in self._holds}
        self._connection.send(([shared.ticket.number for shared in self._holds], new))
        self._holds.update(task.shared)
        self._connection.send_bytes(task.call)
        return self._connection.recv_bytes()

    def kill(self) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)

    def stop(self) -> None:
        """Hangs up first, so that an idle process can flush the files that the user's function left open."""
        self._connection.close()
        with suppress(subprocess.TimeoutExpired):
            self._child.wait(_GRACE_SECONDS if self._has_worked else 0)
        self.kill()
        self._child.wait()

    def ending(self) -> str:
        code = self._child.returncode
        if code >= 0:
            return f"the worker process exited with status {code}"
        hint = ", as happens when memory runs out" if code == -signal.SIGKILL else ""
        return f"the worker process died of signal {-code} ({signal.strsignal(-code)}){hint}"
