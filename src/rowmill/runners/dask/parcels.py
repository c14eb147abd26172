"""The driver's side of the depot: values that go to each worker once."""

import io
import itertools
import pickle
import threading
import weakref
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from types import MethodType
from typing import Any

from distributed import Client

from rowmill.errors import JobError
from rowmill.protocols import Cluster, Resident
from rowmill.runners.dask import visit
from rowmill.runners.dask.script_modules import advice
from rowmill.runners.dask.visit import Slip
from rowmill.runners.pickling import Pickler, pickled

_PIECE_BYTES = 8 << 20
_WRAPPED_BYTES = 16 << 10


@dataclass(frozen=True, eq=False)
class Shared:
    """On a worker, its pickle loads as the shared value. The workers drop that once nothing here refers to this."""

    slip: Slip
    holds: Sequence[Shared]


@dataclass(frozen=True)
class _Wrapped:
    parcel: bytes
    holds: Sequence[Shared]

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self.parcel,)


class Traffic:
    def __init__(self) -> None:
        self.bytes, self._adding = 0, threading.Lock()

    def add(self, size: int) -> None:
        with self._adding:
            self.bytes += size


class Parcels:
    def __init__(self, client: Client, job: str, cluster: Cluster, run: object) -> None:
        self.traffic = Traffic()
        self._client, self._job, self._cluster, self._run = client, job, cluster, run
        self._numbers = itertools.count(1)
        self._residents: dict[int, Shared] = {}
        self._sharing = threading.RLock()
        # Parcels that nothing refers to any more, and whether workers keep them. The next `put` drops them.
        self._unwanted: deque[tuple[int, bool]] = deque()
        # From here on, the scheduler clears up after this driver.
        self._ask("put", client=client.id, number=0, piece=b"")

    def pack(self, value: object) -> tuple[bytes, list[Shared]]:
        """The pickle, and the shared values that it refers to."""
        holds: list[Shared] = []

        def dump(value: object) -> bytes:
            with io.BytesIO() as file:
                _Packer(file, self, self._run, value, holds).dump(value)
                return file.getvalue()

        try:
            return pickled(value, dump), holds
        except JobError as error:
            raise JobError(str(error).removesuffix(advice()) + advice()) from None

    def share(self, value: object) -> Shared:
        parcel, holds = self.pack(value)
        return self.put(parcel, holds, is_kept=True)

    def wrap(self, value: object) -> object:
        parcel, holds = self.pack(value)
        return _Wrapped(parcel, holds) if len(parcel) < _WRAPPED_BYTES else self.put(parcel, holds, is_kept=True)

    def resident(self, value: Resident) -> Shared:
        with self._sharing:
            if id(value) not in self._residents:
                self._residents[id(value)] = self.share(value.for_workers(self._cluster))
                weakref.finalize(value, _forget, weakref.ref(self), id(value))
            return self._residents[id(value)]

    def put(self, parcel: bytes, holds: Sequence[Shared] = (), *, is_kept: bool) -> Shared:
        self._drop_unwanted()
        number, starts = next(self._numbers), range(0, len(parcel), _PIECE_BYTES)
        for start in starts:
            self._ask("put", client=self._client.id, number=number, piece=parcel[start : start + _PIECE_BYTES])
        self.traffic.add(len(parcel))
        shared = Shared(Slip(number, len(starts)), holds)
        weakref.finalize(shared, self._unwanted.append, (number, is_kept))
        return shared

    def close(self) -> None:
        self._ask("drop", numbers=None)

    def _drop_unwanted(self) -> None:
        with self._sharing:
            unwanted = dict(self._unwanted.popleft() for _ in range(len(self._unwanted)))
        if unwanted:
            self._ask("drop", numbers=list(unwanted), everywhere=any(unwanted.values()))

    def _ask(self, action: str, **arguments: object) -> None:
        if self._client.scheduler is None:
            raise ConnectionError("the client is closed")
        self._client.sync(getattr(self._client.scheduler, f"rowmill_{action}"), job=self._job, **arguments)


def _forget(parcels: weakref.ref[Parcels], resident: int) -> None:
    if alive := parcels():
        alive._residents.pop(resident, None)


class _Packer(Pickler):
    def __init__(self, file: io.BytesIO, parcels: Parcels, run: object, root: object, holds: list[Shared]) -> None:
        super().__init__(file, 5)
        self._parcels, self._run, self._root, self._holds = parcels, run, root, holds

    def reducer_override(self, value: object) -> Any:
        if value is self._run:
            return visit.current, ()
        if isinstance(value, MethodType) and value.__self__ is self._run:
            return getattr, (self._run, value.__name__)
        if isinstance(value, Resident) and value is not self._root:
            value = self._parcels.resident(value)
        if isinstance(value, Shared):
            self._holds.append(value)
            return visit.shared, (value.slip,)
        return super().reducer_override(value)
