"""A Dask scheduler and its workers, each a process of its own."""

import os
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
from distributed import Client, Scheduler

from services.server import HOST, Server, free_ports

USUAL_PORTS = (8786,)
# Each process has an HTTP server even without a dashboard, and by default that listens on every interface.
LOCAL_ONLY = ["--host", HOST, "--protocol", "tcp", "--no-dashboard", "--dashboard-address", f"{HOST}:0"]


class Dask(Server):
    """With `nanny`, a worker that dies or passes its memory limit is started again."""

    name = "Dask"

    def __init__(
        self,
        folder: Path,
        ports: Sequence[int] | None = None,
        workers: int = 2,
        threads: int = 1,
        nanny: bool = True,
        memory_limit: str = "4GB",
        environment: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(folder, ports or free_ports(1))
        self.address = f"tcp://{HOST}:{self.ports[0]}"
        self._workers, self._nanny = workers, nanny
        self._options = ["--nthreads", str(threads), "--memory-limit", memory_limit, "--local-directory", str(folder)]
        self._environment = {"AWS_EC2_METADATA_DISABLED": "true", "POLARS_MAX_THREADS": "1", **(environment or {})}
        self._client: Client | None = None

    def launch(self) -> None:
        self._dask({}, "scheduler", "--port", str(self.ports[0]))
        self.wait_until(lambda: self.is_listening(*self.ports))
        for _ in range(self._workers):
            self.add_worker()
        self.wait_for_workers(self._workers)

    @property
    def client(self) -> Client:
        self._client = self._client or Client(self.address, set_as_default=False)
        return self._client

    def add_worker(self, nanny: bool = True, **environment: str) -> subprocess.Popen[bytes]:
        watched = "--nanny" if nanny and self._nanny else "--no-nanny"
        return self._dask(environment, "worker", self.address, *self._options, watched)

    def remove_worker(self, process: subprocess.Popen[bytes]) -> None:
        self.processes.remove(process)
        _kill_with_children(process)

    def wait_for_workers(self, count: int) -> None:
        self.wait_until(lambda: len(self.client.nthreads()) == count)

    def worker_pids(self) -> list[int]:
        return sorted(self.client.run(os.getpid).values())

    @contextmanager
    def tasks_run(self) -> Iterator[set[str]]:
        """At the end of the block, it holds the names of the kinds of task that were sent during it."""

        def counts(dask_scheduler: Scheduler) -> dict[str, int]:
            return {name: sum(prefix.state_counts.values()) for name, prefix in dask_scheduler.task_prefixes.items()}

        names, before = set[str](), self.client.run_on_scheduler(counts)
        yield names
        names.update(name for name, count in self.client.run_on_scheduler(counts).items() if count != before.get(name))

    def listening(self) -> set[tuple[str, int]]:
        """Also the sockets of the workers that nannies started."""
        found = super().listening()
        for process in self.processes:
            with suppress(psutil.NoSuchProcess):
                for child in psutil.Process(process.pid).children(recursive=True):
                    found |= {one.laddr for one in child.net_connections("inet") if one.status == psutil.CONN_LISTEN}
        return found

    def stop(self, kill: bool = False) -> None:
        """A cluster keeps nothing, so its processes are always killed."""
        if self._client:
            self._client.close()
        self._client = None
        while self.processes:
            _kill_with_children(self.processes.pop())

    def _dask(self, environment: Mapping[str, str], *arguments: str) -> subprocess.Popen[bytes]:
        settings = [f"{name}={value}" for name, value in {**self._environment, **environment}.items()]
        return self.run(["env", *settings, sys.executable, "-m", "dask", *arguments, *LOCAL_ONLY])


def _kill_with_children(process: subprocess.Popen[bytes]) -> None:
    """Not their own children: R ends with its worker, and removes its folder first."""
    with suppress(psutil.NoSuchProcess):
        children = psutil.Process(process.pid).children() if "--nanny" in process.args else []
        process.kill()
        for child in children:
            with suppress(psutil.NoSuchProcess):
                child.kill()
    process.wait()
