"""What a job on a stream keeps between its commits and its runs."""

import itertools
import os
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from rowmill.storage.commit import Transaction
from rowmill.storage.disk import release_lock, try_lock, writing
from rowmill.storage.journal import Ask
from rowmill.storage.manifest import following_manifest
from rowmill.storage.state import InUseError, State
lazy from rowmill.engine.job_digest import compute_job_digest

CHECKPOINT = "checkpoint of a stream"
_SECONDS_TO_WAIT_FOR_A_COPY = 10


@dataclass
class Checkpoint:
    identity: str
    # The stream's own account of where it is. None before the first commit.
    position: Any = None
    # How many records all runs have taken.
    records: int = 0
    carried: dict[str, dict[str, Any]] = field(default_factory=dict)

    @classmethod
    def of(cls, state: State, dry_run: bool) -> Self:
        """A new one is saved at once, since the job's transactions go by its identity."""
        # The same job may have run on files before, and finished.
        if state.manifest and state.manifest.content.get("bursts") != []:
            state.manifest.require_kind(state.folder, CHECKPOINT)
            with following_manifest(state.folder):
                return cls(**state.manifest.content)
        new = cls(secrets.token_hex(8))
        if not dry_run:
            new.save(state)
        return new

    def stage(self, state: State) -> None:
        state.stage(CHECKPOINT, asdict(self), ())

    def save(self, state: State) -> None:
        self.stage(state)
        commit_alone(state)


def commit_alone(state: State) -> None:
    """Commits what is staged in it, apart from the job's outputs and other states."""
    with Transaction([state]) as transaction:
        transaction.commit()
        transaction.advance()


def between_copies(folder: Path, ask: Ask | None) -> State:
    """The folder of a job whose copies share it, each of which locks it only for a moment."""
    deadline = time.monotonic() + _SECONDS_TO_WAIT_FOR_A_COPY
    while True:
        try:
            return State(folder, ask)
        except InUseError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.02)


@contextmanager
def copy_name(folder: Path) -> Iterator[str]:
    """The first that no running copy has. One that takes a dead copy's name also ends its open transaction."""
    # The folder may have been copied, here or to another machine.
    place = compute_job_digest([os.uname().nodename, folder])[:8]
    for number in itertools.count():
        with writing(folder):
            lock = try_lock(folder / f"copy-{number}.lock", os.O_WRONLY | os.O_CREAT)
        if lock is not None:
            try:
                yield f"{place}-{number}"
            finally:
                release_lock(lock)
            return
