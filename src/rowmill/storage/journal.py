"""The commit record: the moves that publish a commit. Once it is on disk, the commit has happened.

If the job has a transactional output, the record is first written as PREPARED, with the mark that the output's
transaction carries. The commit has then happened if, and only if, the output holds that mark.
"""

import json
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

from rowmill.errors import StateError
from rowmill.storage.disk import sync
from rowmill.storage.manifest import damaged
from rowmill.storage.shapes import Either, fits, is_count, is_path

RECORD = "commit.json"
PREPARED = "commit-prepared.json"
# In each further state of a job, this file points to the folder that holds the record.
POINTER = "commit-elsewhere.json"
_CHUNK = 1 << 20
_RECORD = {
    "moves": [(is_path, is_path, Either("replace", "append", "remove"), is_count)],
    "mark": Either(None, {"store": str, "owner": str, "commit": is_count, "attempt": str}),
}


@dataclass(frozen=True)
class Mark:
    """Identifies one attempt at a commit to a transactional output, which must keep each owner's last mark."""

    # The output's name, with no password.
    store: str
    # Stands for the job: its states, or its checkpoint.
    owner: str
    commit: int
    # Commit numbers start again when a state is removed or restored.
    attempt: str


# Whether a mark was committed, or None if its store is not at hand.
Ask = Callable[[Mark], bool | None]


class Move(NamedTuple):
    """One change to one file. Doing it again after a crash changes nothing more."""

    staged: Path
    target: Path
    # "append" writes the staged bytes at `offset`. "remove" moves the target to `staged`, to be swept away.
    action: Literal["replace", "append", "remove"] = "replace"
    offset: int = 0

    def do(self) -> None:
        if self.action == "append":
            if self.staged.exists():
                self._append()
                self.staged.unlink()
            return
        with suppress(FileNotFoundError):  # A staged file that is gone was renamed.
            if self.action == "replace":
                self.staged.replace(self.target)
            elif not self.staged.exists():  # Otherwise the name may already belong to a new file.
                self.target.replace(self.staged)

    def _append(self) -> None:
        if not self.target.exists() or self.target.stat().st_size < self.offset:
            raise self._changed()
        with self.staged.open("rb") as staged, self.target.open("r+b") as target:
            target.seek(self.offset)
            while chunk := staged.read(_CHUNK):
                found = target.read(len(chunk))
                if found != chunk:
                    if not chunk.startswith(found.rstrip(b"\0")):  # A power cut can leave zeros.
                        raise self._changed()
                    target.seek(-len(found), os.SEEK_CUR)
                    target.write(chunk)
        sync(self.target)

    def _changed(self) -> StateError:
        return StateError(
            f"{self.target} was changed while a run that crashed still had rows to append to it. Those rows are in "
            f"{self.staged}. Put them where they belong and remove that file, or restore {self.target.name}."
        )


@dataclass(frozen=True)
class Record:
    moves: Sequence[Move]
    mark: Mark | None = None

    def write(self, path: Path, draft: Path) -> None:
        """Paths inside the record's folder are kept relative, so a state can be moved with its commit pending."""
        inside = f"{path.parent}{os.sep}"
        moves = [
            [str(move.staged).removeprefix(inside), str(move.target).removeprefix(inside), *move[2:]]
            for move in self.moves
        ]
        write_json(path, draft, {"moves": moves, "mark": self.mark and asdict(self.mark)})

    @classmethod
    def read(cls, path: Path) -> Record:
        """The pending record, which has no moves if there is none."""
        folder = path.parent
        try:
            body = _read_json(path, _RECORD)
        except FileNotFoundError:
            return cls([])
        moves = [Move(folder / staged, folder / target, *how) for staged, target, *how in body["moves"]]
        return cls(moves, body["mark"] and Mark(**body["mark"]))

    def staged_in(self, folder: Path) -> Record:
        return Record([move for move in self.moves if move.staged.parent.parent == folder], self.mark)

    def publish(self) -> None:
        """Does the moves in order. It can be repeated after a crash."""
        for move in self.moves:
            move.do()
        for folder in {move.target.parent for move in self.moves}:
            with suppress(FileNotFoundError):
                sync(folder)
        for move in self.moves:
            if move.action == "remove":
                with suppress(OSError):  # It stops at the folder that holds the output's state, at the latest.
                    os.removedirs(move.target.parent)


class InDoubtError(StateError):
    """Only a transactional output that this job lacks can tell whether the last commit happened."""


def write_json(target: Path, draft: Path, value: object) -> None:
    draft.write_text(json.dumps(value))
    sync(draft)
    draft.replace(target)
    sync(target.parent)


def _read_json(path: Path, shape: Any) -> Any:
    with suppress(ValueError, RecursionError):
        if fits(value := json.loads(path.read_bytes()), shape):
            return value
    raise damaged(path.parent, f"{path.name} cannot be read")


def record_pending(folder: Path) -> bool:
    return (folder / RECORD).exists() or (folder / PREPARED).exists()


def finish_pending(folder: Path, ask: Ask | None = None) -> None:
    """Completes or drops a commit that a crash interrupted. The caller holds the folder's lock."""
    if (folder / POINTER).exists():
        holder = Path(os.path.normpath(folder / _read_json(folder / POINTER, is_path)))
        # The other moves belong to whoever holds the other folders' locks.
        prepared = Record.read(holder / PREPARED).staged_in(folder)
        if prepared.moves and _was_committed(prepared, holder, ask):
            prepared.publish()
        Record.read(holder / RECORD).staged_in(folder).publish()
        (folder / POINTER).unlink()
    if (folder / PREPARED).exists():
        if _was_committed(Record.read(folder / PREPARED), folder, ask):
            (folder / PREPARED).replace(folder / RECORD)
        else:
            (folder / PREPARED).unlink()
        sync(folder)
    if (folder / RECORD).exists():
        Record.read(folder / RECORD).publish()
        (folder / RECORD).unlink()
        sync(folder)


def _was_committed(prepared: Record, folder: Path, ask: Ask | None) -> bool:
    if prepared.mark is None:
        raise damaged(folder, f"{PREPARED} cannot be read")
    answer = ask(prepared.mark) if ask else None
    if answer is None:
        raise InDoubtError(
            f"A run ended while it was committing {folder} together with {prepared.mark.store}, and only that output "
            f"can tell how far it got. Run that job again. If the output is gone, remove {folder / PREPARED}."
        )
    return answer
