"""The exclusive lock of a state directory."""

import errno
import os
from contextlib import suppress
from pathlib import Path
from typing import Self

from rowmill.storage.disk import release_lock, try_lock

LOCK_FILE = ".lock"
_READ_ONLY_ERRORS = (errno.EACCES, errno.EPERM, errno.EROFS)


class DirectoryLock:
    """A lock on a regular file, because NFS keeps a lock on a directory local to one host.

    The file exists only while the lock is held, or after a crash.
    """

    def __init__(self, path: Path, descriptor: int | None) -> None:
        self._path = path
        self._descriptor = descriptor
        self._process_id = os.getpid()

    @classmethod
    def try_acquire(cls, directory: Path) -> Self | None:
        """Return None if another process holds the lock."""
        path = directory / LOCK_FILE
        try:
            # NFS grants an exclusive lock only on a file that is open for writing.
            descriptor = try_lock(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW)
        except OSError as error:
            if error.errno not in _READ_ONLY_ERRORS:
                raise
            if not path.exists():
                # A process that cannot create a file here cannot commit, so it has nobody to exclude.
                return cls(path, None)
            descriptor = try_lock(path)
        return None if descriptor is None else cls(path, descriptor)

    def release(self) -> None:
        if self._descriptor is not None:
            if os.getpid() == self._process_id:  # A forked child must leave its parent's lock in place.
                with suppress(OSError):
                    self._path.unlink()
            release_lock(self._descriptor)
