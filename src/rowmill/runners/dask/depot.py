"""What runs in the scheduler: it holds each job's parcels for any worker that asks, however late it joins."""

import asyncio
import pickle
from dataclasses import dataclass, field

from distributed import Scheduler, SchedulerPlugin

from rowmill.runners.dask import visit


@dataclass
class _Shelf:
    client: str
    # Each in pieces, since a message has a greatest size.
    parcels: dict[int, list[bytes]] = field(default_factory=dict)


class Depot(SchedulerPlugin):  # type: ignore[misc]
    name = f"rowmill-{visit.VERSION}"
    idempotent = True

    async def start(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._shelves: dict[str, _Shelf] = {}
        self._clearing: set[asyncio.Task[None]] = set()
        scheduler.handlers.update(rowmill_put=self._put, rowmill_get=self._get, rowmill_drop=self._drop)

    def remove_client(self, scheduler: Scheduler, client: str) -> None:
        """A driver that was killed cannot ask the workers to free its data and end its R processes."""
        for job in [job for job, shelf in self._shelves.items() if shelf.client == client]:
            self._clearing.add(task := asyncio.create_task(self._drop(job, None)))
            task.add_done_callback(self._clearing.discard)

    def _put(self, client: str, job: str, number: int, piece: bytes) -> None:
        if client in self._scheduler.clients:
            self._shelves.setdefault(job, _Shelf(client)).parcels.setdefault(number, []).append(piece)

    def _get(self, job: str, number: int, place: int) -> bytes | None:
        pieces = self._shelves[job].parcels.get(number) if job in self._shelves else None
        return None if pieces is None else pieces[place]

    async def _drop(self, job: str, numbers: list[int] | None, everywhere: bool = True) -> None:
        """Drops these parcels or, for None, all of the job."""
        if job not in self._shelves:
            return
        if numbers is None:
            del self._shelves[job]
        for number in numbers or ():
            self._shelves[job].parcels.pop(number, None)
        if everywhere:
            call = {"function": pickle.dumps(visit.drop), "args": pickle.dumps((job, numbers))}
            await self._scheduler.broadcast(msg={"op": "run", **call}, on_error="ignore")
