"""What runs tasks: threads, processes or a cluster."""

from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, Protocol


class Runner(Protocol):
    @property
    def workers(self) -> int: ...

    def submit[T](self, task: Callable[..., T], /, *args: Any) -> Future[T]: ...


class Pool(Runner, Protocol):
    """A runner whose workers are other processes. A task that keeps killing its worker raises WorkerDiedError."""

    def share(self, value: object) -> object:
        """A stand-in to pass as a task's argument. Each worker is sent the value once, and keeps it between tasks."""

    def cancel(self, unwanted: Collection[Future[Any]]) -> None:
        """Returns when none of these tasks is waiting or running."""


class Cluster(Pool, Protocol):
    """A pool on other machines. It cannot stop a task that has started."""

    @property
    def memory(self) -> int | None:
        """The lowest memory limit of any worker, in bytes."""

    def sees(self, path: Path) -> bool:
        """Whether every worker finds this very file under its absolute path."""

    def scratch(self) -> Path | None:
        """A folder that the driver and all workers can write, if there is one. It is removed when the push ends."""

    def result[T](self, future: Future[T]) -> T:
        """Waits in a way that Ctrl-C can end."""

    def count_bytes(self, size: int) -> None:
        """Notes for the report that the driver has read this much from that folder."""

    def on_each(self, task: Callable[..., object], /, *args: Any) -> None:
        """Runs the task on every worker. If it raises a RowmillError, so does this, with the worker's address."""

    def place(self, make: Callable[[], object], prepare: Callable[[Any], object]) -> object:
        """A task's argument that stands for `prepare(make())`. One worker prepares and keeps it, and tasks go there."""

    def defer(self, task: Callable[..., object], /, *args: Any) -> object:
        """A task's argument that stands for the result of this task, which never comes to the driver."""

    def shuffle[T](
        self, sources: Sequence[Any], split: Callable[..., Any], combine: Callable[[list[Any]], T]
    ) -> Iterator[T]:
        """`split(source, n)` cuts each in n pieces. Gives `combine` of all the first ones, the second, and so on."""
