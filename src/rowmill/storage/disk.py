"""Small file operations with the guarantees that a commit needs."""

import fcntl
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import xxhash

from rowmill.errors import InputError, JobError, OutputError, first_line

# Stored ids depend on the size of a range.
_HASH_RANGE_BYTES = 4 << 20
_READ_BYTES = 256 << 10
# The descriptors that `try_lock` has returned and `release_lock` has not yet closed.
_lock_descriptors: set[int] = set()


def sync(path: Path) -> None:
    """Makes a file's bytes, or a folder's entries, survive a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def version_of(path: Path) -> tuple[str, int, int]:
    status = path.stat()
    return str(path.resolve()), status.st_size, status.st_mtime_ns


def hash_file(path: Path) -> str:
    """Return 32 hexadecimal digits: the XXH3 hash of the XXH3 hashes of a file's ranges, which threads compute."""

    def hash_range(start: int) -> bytes:
        digest = xxhash.xxh3_128()
        buffer = memoryview(bytearray(min(_READ_BYTES, size)))
        end = min(start + _HASH_RANGE_BYTES, size)
        while start < end and (length := os.preadv(file.fileno(), [buffer[: end - start]], start)):
            digest.update(buffer[:length])
            start += length
        return digest.digest()

    try:
        with path.open("rb", buffering=0) as file:
            size = os.fstat(file.fileno()).st_size
            starts = range(0, size, _HASH_RANGE_BYTES)
            with ThreadPoolExecutor(os.process_cpu_count()) as threads:
                digests = (threads.map if len(starts) > 1 else map)(hash_range, starts)
                return xxhash.xxh3_128_hexdigest(b"".join(digests))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error


def as_folder(path: str | os.PathLike[str], what: str) -> Path:
    if "://" in os.fspath(path):
        raise JobError(f"{what} is kept in a local or mounted folder, not at an address. Give a path.")
    return Path(path).expanduser()


def try_lock(path: Path, flags: int = os.O_RDONLY, mode: int = 0o666) -> int | None:
    """A descriptor that holds the only lock on a file or folder until `release_lock`, or None if another has it."""
    descriptor = os.open(path, flags, mode)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        # The last holder may have renamed or removed it just before letting go.
        if os.path.samestat(os.fstat(descriptor), path.stat()):
            _lock_descriptors.add(descriptor)
            return descriptor
    except BlockingIOError, FileNotFoundError:
        pass
    os.close(descriptor)
    return None


def release_lock(descriptor: int) -> None:
    """Unlocks explicitly, since a child that was forked by C code still has a copy of the descriptor."""
    _lock_descriptors.discard(descriptor)
    with suppress(OSError):
        fcntl.flock(descriptor, fcntl.LOCK_UN)
    os.close(descriptor)


def _drop_inherited_locks() -> None:
    """Keeps a forked child from holding its parent's locks, or releasing them. The descriptor numbers stay valid."""
    while _lock_descriptors:
        placeholder, unused = os.pipe()
        os.dup2(placeholder, _lock_descriptors.pop(), inheritable=False)
        os.close(placeholder)
        os.close(unused)


os.register_at_fork(after_in_child=_drop_inherited_locks)


def make_folder(folder: Path) -> list[Path]:
    """Creates a folder and returns those that were missing, deepest first."""
    missing = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    for path in missing:
        sync(path.parent)
    return missing


def remove_if_empty(folders: list[Path]) -> None:
    for folder in sorted(folders, reverse=True):
        with suppress(OSError):
            folder.rmdir()


@contextmanager
def writing(what: object) -> Iterator[None]:
    """Reports a full disk or a missing permission as an error about `what`."""
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise OutputError(f"Cannot write {what}: {error.strerror or first_line(error)}.") from error
