"""A Dask cluster as a runner. Dask places the tasks, and runs those of a lost worker again."""

import copy
import functools
import secrets
import tempfile
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Self

from rowmill.errors import RowmillError, WorkerError
from rowmill.runners.dask import script_modules, visit
from rowmill.runners.dask.depot import Depot
from rowmill.runners.dask.parcels import Parcels
from rowmill.runners.dask.scratch import Keeper, Scratch, require_same, stamp_of
from rowmill.runners.dask.shuffle import shuffled
from rowmill.runners.dask.tasks import Call, Remote, Tasks, reaching, unfit
from rowmill.runners.dask.workers import Roster, check_software, client_of
from rowmill.runners.processes import WorkerStatus
from rowmill.runners.threads import result_of

# Each task that is under way has a thread in the driver.
_MOST_TASKS = 4096
_FIXED_SIZE = 8


class DaskCluster:
    def __init__(self, cluster: object, run: object, notice: Callable[[str], None]) -> None:
        """On the workers, `run` is replaced by something that has only its `notice`."""
        # Where the scratch folder may be, in order of preference.
        self.scratch_places: Sequence[Path] = [Path(tempfile.gettempdir())]
        self._job = secrets.token_hex(8)
        self._scratch: list[Path | None] = []
        self._fixed_size: int | None = None
        self._keeper: Keeper | None = None
        self._seen: dict[Path, bool] = {}
        self._finding = threading.Lock()
        self._wakers: dict[Future[Any], threading.Event] = {}
        with ExitStack() as resources, reaching():
            self._client = client = client_of(cluster, resources)
            self._roster = Roster(client, notice)
            self._roster.wait()
            check_software(client)
            client.register_plugin(Depot())
            self._parcels = Parcels(client, self._job, self, run or object())
            self._tasks = Tasks(client, self._job, self._parcels, self._roster, notice)
            self._waiters = ThreadPoolExecutor(_MOST_TASKS, thread_name_prefix="rowmill-cluster")
            resources.enter_context(
                script_modules.travelling(functools.partial(self._all_can, script_modules.require_package))
            )
            self._resources = resources.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        """Returns when the workers have dropped the job's data and ended its R processes."""
        with self._resources:
            self._tasks.is_closed = True
            self.cancel(list(self._wakers))
            self._waiters.shutdown(wait=False)
            with suppress(WorkerError), reaching():
                self._parcels.close()

    @property
    def workers(self) -> int:
        """How many tasks can run at once."""
        with reaching():
            return self._fixed_size or max(sum(int(worker["nthreads"]) for worker in self._roster.now().values()), 1)

    def of_fixed_size(self) -> DaskCluster:
        """The same cluster, for readers whose blocks must not depend on how many workers there are."""
        view = copy.copy(self)
        view._fixed_size = _FIXED_SIZE
        return view

    @property
    def memory(self) -> int | None:
        with reaching():
            return min(filter(None, (worker["memory_limit"] for worker in self._roster.now().values())), default=None)

    def count_bytes(self, size: int) -> None:
        self._parcels.traffic.add(size)

    @property
    def driver_bytes(self) -> int:
        """What the driver has sent to the workers and taken from them."""
        return self._parcels.traffic.bytes

    def status(self) -> list[WorkerStatus]:
        with reaching():
            found = self._client.run(visit.status, self._job, on_error="ignore")
        return [WorkerStatus(pid, busy, done, restarts=0) for _, (pid, busy, done) in sorted(found.items())]

    def share(self, value: object) -> object:
        with reaching():
            return self._parcels.share(value)

    def pack(self, value: object) -> object:
        """As `share`, for a value that few tasks need. If it is small, each of them carries it."""
        with reaching():
            return self._parcels.wrap(value)

    def submit[T](self, task: Callable[..., T], /, *args: Any) -> Future[T]:
        future: Future[T] = Future()
        with reaching():
            call = self._tasks.call(task, args)
        self._wakers[future] = threading.Event()
        self._waiters.submit(self._see_through, future, call)
        return future

    def result[T](self, future: Future[T]) -> T:
        return result_of(future)

    def cancel(self, unwanted: Collection[Future[Any]]) -> None:
        """Dask cannot stop a task that has started. Its result is dropped."""
        for future in unwanted:
            if future.cancel() and (waker := self._wakers.get(future)):
                waker.set()

    def defer(self, task: Callable[..., object], /, *args: Any, form: str = "answer") -> Remote:
        with reaching():
            remote = Remote(functools.partial(self._tasks.start, self._tasks.call(task, args), form))
            remote.started()
        return remote

    def place(self, make: Callable[[], object], prepare: Callable[[Any], object]) -> object:
        return Remote(functools.partial(self._tasks.place, make, prepare))

    def shuffle[T](
        self, sources: Sequence[Any], split: Callable[..., Any], combine: Callable[[list[Any]], T]
    ) -> Iterator[T]:
        with reaching():
            yield from shuffled(self, self._client, sources, split, combine)

    def on_each(self, task: Callable[..., object], /, *args: Any) -> None:
        with reaching():
            call = self._tasks.call(task, args)
            answers = self._client.run(visit.run_beside, self._job, visit.VERSION, call.sent, on_error="return")
        for address, answer in answers.items():
            try:
                if isinstance(answer, bytes):
                    self._tasks.opened(answer)
                elif not isinstance(answer, OSError):  # That worker has just gone.
                    raise unfit(answer)
            except RowmillError as error:
                error.args = (f"On the worker at {address}: {error}",)
                raise error from None

    def sees(self, path: Path) -> bool:
        """The first file of a folder stands for the others."""
        path = path.absolute()
        if path.parent not in self._seen:
            self._seen[path.parent] = self._all_can(require_same, path, stamp_of(path))
        return self._seen[path.parent]

    def scratch(self) -> Path | None:
        with self._finding:
            self._scratch = self._scratch or [next(filter(None, map(self._scratch_in, self.scratch_places)), None)]
            return self._scratch[0]

    def _scratch_in(self, parent: Path) -> Path | None:
        try:
            scratch = Scratch(parent)
        except OSError:
            return None
        with ExitStack() as trial:
            trial.callback(scratch.close)
            if not self._all_can(Keeper.require_writable, keeper := Keeper(scratch.folder)):
                return None
            self._resources.enter_context(trial.pop_all())
        self._keeper = keeper
        return scratch.folder

    def _all_can(self, task: Callable[..., object], *args: object) -> bool:
        try:
            self.on_each(task, *args)
        except WorkerError:
            return False
        return True

    def _see_through(self, future: Future[Any], call: Call) -> None:
        with suppress(InvalidStateError):  # It was cancelled.
            try:
                with reaching():
                    future.set_result(self._tasks.result(call, self._wakers[future], future.cancelled))
            except BaseException as error:
                future.set_exception(error)
        if future.cancelled():
            future.set_running_or_notify_cancel()
        del self._wakers[future]
