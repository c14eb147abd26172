"""Staged output files, and the one function that commits them together with state and a transactional output."""

import filecmp
import hashlib
import os
import secrets
from collections.abc import Callable, Collection, Hashable, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from pathlib import Path
from typing import Any, Protocol, Self, cast

from rowmill.errors import JobError, OutputError
from rowmill.storage.access import PRIVATE_MODE, copy_access
from rowmill.storage.delivery import Delivery
from rowmill.storage.disk import make_folder, release_lock, remove_if_empty, sync, try_lock, writing
from rowmill.storage.journal import (
    POINTER,
    PREPARED,
    RECORD,
    Mark,
    Move,
    Record,
    finish_pending,
    record_pending,
    write_json,
)
from rowmill.storage.state import State


class Store(Protocol):
    """A system with transactions of its own, such as a database or Kafka."""

    @property
    def name(self) -> str:
        """The same in every run, and without a password: it is written to the commit record."""

    def has_committed(self, mark: Mark) -> bool:
        """Whether the transaction with this mark committed. If one is still under way, it is awaited or fenced."""


class Participant(Protocol):
    """One push's transaction in a store."""

    def prepare(self, mark: Mark | None) -> None:
        """Does all that may fail short of committing, and adds the mark. A job that moves no state has none."""

    def commit(self) -> None: ...

    def close(self) -> None:
        """Rolls back unless committed, and releases resources. It does not raise."""


class MovedError(OutputError):
    def __init__(self, path: Path) -> None:
        super().__init__(f"Cannot append to {path}: it changed while the job ran. Run it again.")
        self.path = path


class Transaction:
    """Everything that one push publishes. Leaving the context removes what was staged since the last `commit`."""

    def __init__(
        self,
        states: Sequence[State] = (),
        inputs: Collection[Path] = (),
        owner: str | None = None,
        notice: Callable[[str], None] = lambda _: None,
        stopping: Callable[[], bool] = lambda: False,
        delivery: Delivery | None = None,
    ) -> None:
        self.delivery = delivery or Delivery("")
        self.states, self.owner = states, owner or _owner_of(states)
        self.notice, self.stopping = notice, stopping
        self._inputs = inputs
        self._moves: dict[Path, Move] = {}
        self._private_files: set[Path] = set()
        self._created: list[Path] = []
        self._folders: set[tuple[Path, Path]] = set()
        self._callbacks: list[Callable[[], None]] = []
        self._joined: tuple[Store, Participant] | None = None
        # What one commit needs, and what all of a stream's do.
        self._resources, self._lasting = ExitStack(), ExitStack()
        self._locks = ExitStack()
        self._kept: dict[Hashable, Any] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        with self._lasting, self._resources:
            with self._locks:
                is_pending = any(record_pending(state.folder) for state in self.states)
                for move in () if is_pending else self._moves.values():
                    move.staged.unlink(missing_ok=True)
            if not is_pending:
                remove_if_empty(self._created)

    def advance(self) -> None:
        """After a commit, starts on the next."""
        self._resources.close()
        self._locks.close()
        self._joined, self._callbacks, self._created, self._folders = None, [], [], set()
        for state in self.states:
            with writing(state.folder):
                state.advance()

    def keep[T](self, key: Hashable, make: Callable[[], AbstractContextManager[T]]) -> T:
        if key not in self._kept:
            self._kept[key] = self._lasting.enter_context(make())
        return cast(T, self._kept[key])

    def file(self, target: Path) -> Path:
        """A new empty file beside `target`, which the commit renames to it."""
        with writing(target):
            real = target.resolve()
            exists = self.check(real, target)
            self._created += make_folder(real.parent)
            staged = _name_staged_file(real, self.states)
            if self.states:
                self.lock(real, target)
            lock = self._lock_file(staged, target, PRIVATE_MODE if exists else 0o666)
            self._moves[real] = Move(staged, real)
            os.ftruncate(lock, 0)
            if exists:
                # It gets the target's access rights at the commit. A crash may have left it with others.
                with suppress(PermissionError):
                    os.fchmod(lock, PRIVATE_MODE)
                self._private_files.add(staged)
        return staged

    def lock(self, real: Path, display_path: Path | None = None) -> None:
        """Exclude other runs from a file until the commit, whatever their states. Its directory exists."""
        # A run with no state stages the file under this name, and so holds the same lock.
        path = _name_staged_file(real, ())
        self._lock_file(path, display_path or real)
        self._locks.callback(path.unlink, missing_ok=True)

    def _lock_file(self, path: Path, target: Path, mode: int = 0o666) -> int:
        descriptor = try_lock(path, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, mode)
        if descriptor is None:
            raise OutputError(f"Cannot write {target}: another run is writing it.")
        self._locks.callback(release_lock, descriptor)
        return descriptor

    def add(self, move: Move) -> None:
        """Adds a move whose staged file is in the staging folder of one of the states. Moves are done in order."""
        target = move.target
        with writing(target):
            self.check(target)
            if (folders := (move.staged.parent, target.parent)) not in self._folders:
                self._folders.add(folders)
                self._created += make_folder(target.parent)
                # Either would make the move fail after the commit.
                if len({folder.stat().st_dev for folder in folders}) > 1:
                    raise OutputError(f"Cannot write {target}: its folder is on another file system than the others.")
                if not os.access(target.parent, os.W_OK):
                    raise OutputError(f"Cannot write {target}: its folder is read-only.")
        self._moves[target] = move

    def join[P: Participant](self, store: Store, begin: Callable[[], P]) -> P:
        """The push's transaction in its one store, which all outputs to that store share."""
        if self._joined is None:
            self._joined = store, begin()
            self._resources.callback(self._joined[1].close)
        assert self._joined[0].name == store.name
        return cast(P, self._joined[1])

    def before_commit(self, callback: Callable[[], None]) -> None:
        """Has `callback` called once all else is staged. If it raises, nothing is committed."""
        self._callbacks.append(callback)

    def check(self, real: Path, shown: Path | None = None) -> bool:
        """Whether the file exists. Raises if the push must not change it."""
        shown = shown or real
        if real in self._moves:
            raise JobError(f"Two outputs of this job would write {shown}. Give them different names.")
        if not real.exists():
            return False
        if self._inputs and real.resolve() in self._inputs:
            raise JobError(f"{shown} is both an input and an output. Write to another file.")
        if real.is_dir():
            raise OutputError(f"Cannot write {shown}: it is a folder. Give a file name.")
        if not os.access(real, os.W_OK):
            raise OutputError(f"Cannot write {shown}: it is read-only.")
        return True

    def commit(self) -> None:
        """Publishes all or, after a crash at any point, nothing that the next run will not complete."""
        # 1. Stage. A crash or a full disk here leaves only staged files, which the next run replaces, and a
        # transaction that the store rolls back.
        moves, changing = self._stage()
        mark = None
        if self._joined:
            mark = (
                Mark(self._joined[0].name, self.owner, changing[0].next_commit, secrets.token_hex(8))
                if changing
                else None
            )
            self._joined[1].prepare(mark)
        for callback in self._callbacks:
            callback()
        record = Record(moves, mark)
        if not changing:
            # With no state to keep in step, running the job again writes the same files again. The store comes
            # last, so once it knows the delivery, nothing is left to do.
            with writing("the outputs"):
                record.publish()
            self._moves.clear()
            self._commit_store()
            return
        holder, *others = changing
        with writing(holder.folder):
            for folder in {move.staged.parent for move in moves}:
                sync(folder)
            # 2. Point the other states to the record. A pointer that finds no record means "not committed".
            for state in others:
                write_json(
                    state.folder / POINTER, state.staging / POINTER, os.path.relpath(holder.folder, state.folder)
                )
            # 3. Write the record. Without a store this is the commit: from here on, opening a state finishes it.
            record.write(holder.folder / (PREPARED if mark else RECORD), holder.staging / RECORD)
            # 4. With a store, this is the commit. After a crash or an error, the next run asks it for the mark.
            self._commit_store()
            # 5. Move outputs, data files and manifests, then remove the record and the pointers.
            for state in changing:
                finish_pending(state.folder, lambda asked: asked == mark)
        self._moves.clear()

    def _stage(self) -> tuple[list[Move], list[State]]:
        """All moves, with their files on disk, and the states that change."""
        moves = [move for move in self._moves.values() if self._is_needed(move)]
        changing = []
        for state in self.states:
            with writing(state.folder):
                if own := state.renames():
                    changing.append(state)
                    moves += [Move(*pair) for pair in own]
        for move in moves:
            with writing(move.target):
                if move.staged in self._private_files and move.target.exists():
                    copy_access(move.target, move.staged)
                if move.action != "remove":
                    sync(move.staged)
        for move in moves:
            with writing(move.target):
                if move.action == "append" and not (move.target.exists() and move.target.stat().st_size == move.offset):
                    raise MovedError(move.target)
        return moves, changing

    def _is_needed(self, move: Move) -> bool:
        """A repeat does not touch a file that has the right content, so its modification time stays."""
        delivery = self.delivery
        target = str(move.target)
        if move.action != "replace" or not (delivery.is_repeat or target in delivery.protected_targets):
            return True
        with writing(target):
            if not move.target.is_file() or not move.target.stat().st_size:
                return True
            if filecmp.cmp(move.staged, move.target, shallow=False):
                move.staged.unlink()
                return False
        delivery.require_replaceable(target, target)
        return True

    def _commit_store(self) -> None:
        if self._joined:
            self._joined[1].commit()


def _name_staged_file(target: Path, states: Sequence[State]) -> Path:
    # The same job gets the same name again, and so replaces what a crash left. A job with other state gets
    # another, and so cannot touch a file that a pending commit still has to publish.
    owner = os.fsencode(target.name) + b"".join(b"/" + os.fsencode(state.folder) for state in states)
    return target.with_name(f".rowmill-{hashlib.sha256(owner).hexdigest()[:16]}.tmp")


def _owner_of(states: Sequence[State]) -> str:
    if not states:
        return secrets.token_hex(16)
    # Other machines and containers may have a state at the same path, and write to the same store.
    places = [(state.folder, state.folder.stat().st_ino) for state in states]
    return hashlib.sha256(repr((os.uname().nodename, places)).encode()).hexdigest()[:32]
