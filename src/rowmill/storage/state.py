"""A folder of immutable data files under a manifest, which one push at a time may change."""

import re
import secrets
import shutil
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from rowmill.errors import JobError, StateError
from rowmill.storage.directory_lock import DirectoryLock
from rowmill.storage.disk import make_folder, remove_if_empty, writing
from rowmill.storage.journal import POINTER, Ask, InDoubtError, finish_pending, record_pending
from rowmill.storage.manifest import MANIFEST, Manifest, Seal, damaged

_DATA_FILE = re.compile(r"data-\d{6,}-\d{5,}\.\w+")
_STAGING = re.compile(r"staging-[0-9a-f]{16}")


class InUseError(StateError):
    """Another run holds the folder's lock."""


class State:
    """Locks the folder and finishes any pending commit. Use it as a context manager."""

    def __init__(self, folder: Path, ask: Ask | None = None) -> None:
        self.folder = folder.resolve()
        if self.folder.exists() and not self.folder.is_dir():
            raise StateError(f"{folder} is a file. State is kept in a folder.")
        self._claimed = False
        with writing(folder):
            self._created = make_folder(self.folder)
            lock = DirectoryLock.try_acquire(self.folder)
        if lock is None:
            raise InUseError(f"{folder} is in use by another run. Wait for it to end.")
        self._lock = lock
        try:
            with writing(folder):
                finish_pending(self.folder, ask)
                self.advance()
        except BaseException:
            lock.release()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        try:
            if self._staging.exists() and not commit_pending(self.folder):
                self._sweep(_current(self.folder))
        finally:
            self._lock.release()
            remove_if_empty(self._created)

    def advance(self) -> None:
        """Starts on the commit after the one that the folder holds."""
        # The name is new each time, so that an old commit record cannot publish this commit's files.
        self._staging = self.folder / f"staging-{secrets.token_hex(8)}"
        self._files_made = 0
        self._next: tuple[str, dict[str, Any], list[Path]] | None = None
        self.manifest = _current(self.folder)
        self._sweep(self.manifest)

    @property
    def staging(self) -> Path:
        self._staging.mkdir(exist_ok=True)
        return self._staging

    @property
    def next_commit(self) -> int:
        return self.manifest.commit + 1 if self.manifest else 1

    def claim(self) -> None:
        """Refuses a second step that would keep its own state in this folder."""
        if self._claimed:
            raise JobError(f"Another step of this job keeps its state in {self.folder}. Give each its own folder.")
        self._claimed = True

    def new_file(self, suffix: str) -> Path:
        """A path for a data file, which is thrown away unless `stage` lists it."""
        self._files_made += 1
        return self.staging / f"data-{self.next_commit:06}-{self._files_made:05}{suffix}"

    def locate(self, name: str) -> Path:
        """Return the path of a data file that is committed, or that `new_file` named."""
        return self.folder / name if self.manifest and name in self.manifest.files else self._staging / name

    def stage(self, kind: str, content: dict[str, Any], files: Iterable[Path]) -> None:
        """Says what the folder holds after the commit. `files` are committed ones to keep and new ones."""
        self._next = (kind, content, list(files))

    def renames(self) -> list[tuple[Path, Path]]:
        """Writes the next manifest, and lists the renames that put it in force, its own last."""
        if self._next is None:
            return []
        kind, content, files = self._next
        committed = self.manifest.files if self.manifest else {}
        seals = {path.name: committed.get(path.name) or Seal.of(path) for path in files}
        (self.staging / MANIFEST).write_text(Manifest(kind, content, seals, self.next_commit).to_json())
        names = [name for name in seals if name not in committed] + [MANIFEST]
        return [(self.staging / name, self.folder / name) for name in names]

    def _sweep(self, manifest: Manifest | None) -> None:
        for path in self.folder.iterdir():
            if _STAGING.fullmatch(path.name):
                shutil.rmtree(path)
            elif manifest and _DATA_FILE.fullmatch(path.name) and path.name not in manifest.files:
                path.unlink()


def commit_pending(folder: Path) -> bool:
    return record_pending(folder) or (folder / POINTER).exists()


def read_committed(folder: Path) -> Manifest | None:
    """The manifest for a reader, which takes no lock unless it has to finish the commit of a run that crashed."""
    folder = folder.resolve()
    if not folder.is_dir():
        return None
    if commit_pending(folder):
        with writing(folder), suppress(InDoubtError):  # The commit before it is still whole.
            if lock := DirectoryLock.try_acquire(folder):
                try:
                    finish_pending(folder)
                finally:
                    lock.release()
    return _current(folder)


def read_consistently[T](folder: Path, read: Callable[[Manifest], T]) -> T | None:
    """Return `read(manifest)` for the last commit, or None if there is none. It takes no lock.

    If a concurrent commit removes a file that `read` needs, `read` is called again with the newer manifest.
    """
    manifest = read_committed(folder)
    while manifest is not None:
        try:
            return read(manifest)
        except StateError, FileNotFoundError:
            failed_manifest = manifest
            manifest = read_committed(folder)
            if manifest == failed_manifest:
                raise
    return None


def _current(folder: Path) -> Manifest | None:
    if (folder / MANIFEST).exists():
        return Manifest.read(folder)
    if any(_DATA_FILE.fullmatch(path.name) for path in folder.iterdir()) and not commit_pending(folder):
        raise damaged(folder, f"{MANIFEST} is missing")
    return None
