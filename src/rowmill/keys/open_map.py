"""A key map that a push writes, from its first step to the commit."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from rowmill.errors import StateError
from rowmill.keys.map_deliveries import MapUpdate, MapVersions
from rowmill.keys.map_table import MapTable
from rowmill.keys.table import Table
from rowmill.storage.state import State


class MapMemory:
    """Takes the role of the state directory for a map without a path."""

    def __init__(self, versions: MapVersions | None = None) -> None:
        self.versions = versions or MapVersions()
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return MapMemory, (self.versions,)

    @contextmanager
    def lock(self, name: str) -> Iterator[None]:
        if not self._lock.acquire(blocking=False):
            raise StateError(f"Another push is writing the key map {name}. Wait for it to end.")
        try:
            yield
        finally:
            self._lock.release()


class OpenMap:
    """Several steps may share it, so each method acts only on its first call for a commit."""

    def __init__(self, table: MapTable, update: MapUpdate, storage: State | MapMemory, *, is_stream: bool) -> None:
        self.table = table
        self.update = update
        self._storage = storage
        self._is_stream = is_stream
        self._is_staged = False

    def stage(self) -> None:
        if not self._is_staged:
            self.update.stage(self.table.build_result())
            self._is_staged = True

    def finish_commit(self) -> None:
        storage = self._storage
        if isinstance(storage, MapMemory):
            storage.versions = self.update.versions
        elif self._is_stream and self._is_staged:
            assert storage.manifest is not None
            self.table.start_from(Table.open(storage.folder, storage.manifest))
        self._is_staged = False
