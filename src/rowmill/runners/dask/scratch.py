"""The folder through which workers hand rows to each other, and to the commit."""

import secrets
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Self

from rowmill.errors import WorkerError
from rowmill.protocols import Resident
from rowmill.storage.disk import release_lock, try_lock

_PREFIX = ".rowmill-cluster-"


class Scratch:
    """It is locked while it is in use, so that a later push can tell one that a killed driver left, and remove it."""

    def __init__(self, parent: Path) -> None:
        for stale in parent.glob(_PREFIX + "*"):
            _remove_if_stale(stale)
        lock = None
        while lock is None:  # Another push may take it for a stale one, until it is locked.
            self.folder = parent.absolute() / (_PREFIX + secrets.token_hex(8))
            self.folder.mkdir(0o700)
            with suppress(FileNotFoundError):
                lock = try_lock(self.folder)
        self._lock = lock

    def close(self) -> None:
        _remove(self.folder, self._lock)


class Keeper(Resident):
    """On each worker, so that the folder is removed when the driver is killed."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        _remove_if_stale(self._folder)

    def require_writable(self) -> None:
        try:
            (self._folder / secrets.token_hex(8)).touch()
        except OSError as error:
            raise WorkerError(f"It cannot write to {self._folder}: {error.strerror}.") from None


def _remove_if_stale(folder: Path) -> None:
    with suppress(OSError):
        if (lock := try_lock(folder)) is not None:
            _remove(folder, lock)


def _remove(folder: Path, lock: int) -> None:
    # Under another name, no task that is still running can add a file to it.
    with suppress(OSError):
        shutil.rmtree(folder.rename(folder.with_name(_PREFIX + secrets.token_hex(8))), ignore_errors=True)
    release_lock(lock)


def stamp_of(path: Path) -> tuple[int, int] | None:
    with suppress(OSError):
        status = path.stat()
        return status.st_size, status.st_mtime_ns
    return None


def require_same(path: Path, stamp: tuple[int, int] | None) -> None:
    if stamp is None or stamp_of(path) != stamp:
        raise WorkerError(f"It does not see {path}.")
