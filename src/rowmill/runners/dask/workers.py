"""Reaching a cluster, and what the driver knows of its workers."""

import platform
import re
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import polars as pl
from distributed import Client
from distributed.deploy.cluster import Cluster

from rowmill.errors import JobError, WorkerError, first_line
from rowmill.own_code import code_digest
from rowmill.runners.dask.visit import VERSION

CONNECT_SECONDS = 10
# How long a job goes on waiting while the cluster has no worker at all.
PATIENCE_SECONDS = 120.0
_QUIET_SECONDS = 3.0
_FRESH_SECONDS = 1.0
_ADDRESS = re.compile(r"(?:(?:tcp|tls|wss?)://)?(?:[\w.-]+|\[[\da-fA-F:.]+\]):(\d{1,5})|inproc://[\w./]+")


def client_of(cluster: object, resources: ExitStack) -> Client:
    """The user's own client is left open."""
    if not isinstance(cluster, Client | Cluster | str) or cluster == "":
        raise JobError(f"cluster= takes a Dask client, a Dask cluster or a scheduler's address, not {cluster!r}.")
    if isinstance(cluster, Client):
        if cluster.status != "running" or cluster.asynchronous:
            raise JobError("cluster= needs a Dask client that is open and not asynchronous.")
        return cluster
    if isinstance(cluster, str) and not ((found := _ADDRESS.fullmatch(cluster)) and int(found[1] or 0) < 1 << 16):
        # It is not shown, since it may hold a password.
        raise JobError("cluster= (--cluster) takes an address such as tcp://10.0.0.5:8786, with no user or password.")
    try:
        client = Client(cluster, timeout=CONNECT_SECONDS, set_as_default=False, name="rowmill")
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        raise WorkerError(
            f"Cannot reach a Dask scheduler at {getattr(cluster, 'scheduler_address', cluster)}: "
            f"{first_line(error).rstrip('.')}. Give the address that it printed, such as tcp://10.0.0.5:8786."
        ) from None
    resources.callback(client.close)
    return client


class Roster:
    """The workers, as the scheduler described them at most a second ago."""

    def __init__(self, client: Client, notice: Callable[[str], None]) -> None:
        self._client, self._notice = client, notice
        self._workers: Mapping[str, Mapping[str, Any]] = {}
        self._asked = -_FRESH_SECONDS
        self._last_seen = time.monotonic()

    def now(self, *, fresh: bool = False) -> Mapping[str, Mapping[str, Any]]:
        """Raises if there has been no worker for too long."""
        now = time.monotonic()
        if fresh or now - self._asked >= _FRESH_SECONDS:
            if self._client.scheduler is None:
                raise ConnectionError("the client is closed")
            had_workers = self._has_workers
            self._asked, self._workers = now, self._client.sync(self._client.scheduler.identity)["workers"]
            self._last_seen = now if self._has_workers or had_workers else self._last_seen
        if not self._has_workers and now - self._last_seen > min(_QUIET_SECONDS, PATIENCE_SECONDS):
            lack = "no worker that Dask has not paused for lack of memory" if self._workers else "no worker"
            if now - self._last_seen > PATIENCE_SECONDS:
                advice = "Raise their --memory-limit" if self._workers else "Start some with `dask worker`"
                raise WorkerError(f"For {PATIENCE_SECONDS:g} s, the cluster has had {lack}. {advice}.")
            self._notice(f"The cluster has {lack}. The job waits for one.")
        return self._workers

    @property
    def _has_workers(self) -> bool:
        return any(worker["status"] != "paused" for worker in self._workers.values())

    def wait(self) -> None:
        while not self.now(fresh=True):
            time.sleep(0.1)


def software() -> dict[str, str]:
    """What must be the same wherever a pickled operator is loaded."""
    return {
        "Python": f"{platform.python_implementation()} {sys.version_info.major}.{sys.version_info.minor}",
        "rowmill": VERSION,
        "Polars": pl.__version__,
        "the rowmill code": code_digest(),
    }


def check_software(client: Client) -> None:
    async def describe() -> dict[str, str] | str:  # Nested, so that it is sent as code to where rowmill is missing.
        import asyncio
        import importlib

        def load() -> dict[str, str] | str:
            try:
                importlib.import_module("rowmill")
            except Exception as error:
                return f"cannot import rowmill ({type(error).__name__}: {error})"
            try:
                return dict(importlib.import_module("rowmill.runners.dask.workers").software())
            except Exception as error:
                return f"has another version of rowmill ({type(error).__name__}: {error})"

        return await asyncio.to_thread(load)

    ours, latest, found = None, software(), {}
    while ours != latest:  # In a shared checkout, a file may be saved between one look and the next.
        answers = client.run(describe, on_error="ignore")
        found = {f"The worker at {address}": theirs for address, theirs in answers.items()}
        found["The scheduler"] = client.run_on_scheduler(describe)
        ours, latest = latest, software()
    for who, theirs in found.items():
        if not isinstance(theirs, str):
            name = next((name for name in latest if theirs.get(name) != latest[name]), None)
            theirs = name and f"has {name} {theirs.get(name)}, and the driver has {latest[name]}"
        if theirs:
            raise WorkerError(f"{who} {theirs}. Install the same version of rowmill everywhere, and restart it.")
