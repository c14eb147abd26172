"""Lets a job on files go on where it was killed, and still commit all or nothing.

Batches move in bursts of a few seconds. After each, what left every run of moves that keeps no state is saved. The
next push takes those batches from the checkpoint instead of making the moves, and repeats only the moves that keep
state, which so come to hold what they held.
"""

import itertools
import secrets
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import polars as pl

from rowmill.engine.batch import Batch, Move
from rowmill.engine.batch_file import BatchFile
from rowmill.engine.bursts import Flow, Progress
from rowmill.engine.checkpoint import commit_alone
from rowmill.engine.context import Context
from rowmill.engine.deliver import Deliver
from rowmill.engine.delivery import hash_input_parts, list_input_parts
from rowmill.engine.function_identity import are_modules_unchanged, hash_user_modules
from rowmill.engine.job import Job
from rowmill.engine.job_digest import compute_job_digest
from rowmill.engine.outputs import Encode
from rowmill.engine.route import Node
from rowmill.errors import JobError, StateError
from rowmill.own_code import code_digest
from rowmill.protocols import Kind, Source
from rowmill.storage.disk import writing
from rowmill.storage.state import State

SAVED_PROGRESS = "checkpoint of a job on files"
_EVEN_ROWS = 1 << 16
# Bursts grow with the time that the job has run, so that the list of saved files stays short.
_SHARE_OF_TIME_AT_RISK = 0.01


class SavedProgress(Progress):
    saves_batches = True

    def __init__(self, job: Job, sources: Sequence[Source], context: Context) -> None:
        if context.delivery.content is None:
            raise JobError(
                "checkpoint= needs an input that can be read again and told to be the same: files, objects or a topic."
            )
        assert context.options.checkpoint is not None
        self._job, self._context, self._started = job, context, time.monotonic()
        self._state = state = context.enter(State(context.options.checkpoint))
        self._calls_python = any(placed.step.calls_python for placed in job.steps())
        self._identity = _identify_work(job, sources, context)
        # For each burst: how many batches went in, their size, and a file for each run of moves.
        self._bursts: list[dict[str, Any]] = []
        self._done = 0
        if state.manifest:
            state.manifest.require_kind(state.folder, SAVED_PROGRESS)
            content = state.manifest.content
            if content.get("identity") == self._identity and are_modules_unchanged(content.get("modules", {})):
                state.manifest.verify(state.folder)
                self._bursts = state.manifest.content["bursts"]
        self._is_void = bool(state.manifest and state.manifest.content.get("bursts") and not self._bursts)

    def bursts(self, batches: Iterator[Batch], must_go_on: Callable[[], bool]) -> Iterator[Iterator[Batch]]:
        if not self._done and self._is_void:
            self._context.notice("The job, its inputs or its state changed since the checkpoint, so it starts again.")
        elif not self._done and self._bursts:
            self._context.notice(f"Going on from the checkpoint in {self._context.options.checkpoint}.")
        while True:
            self._is_saved = self._done < len(self._bursts)
            self._burst: dict[str, Any] = {"batches": 0, "size": 0, "is_last": False, "files": []}
            yield self._take_saved(batches) if self._is_saved else self._take_new(batches, must_go_on)
            if not self._is_saved:
                self._bursts.append(self._burst)
                self._save()
            self._done += 1
            if self._bursts[self._done - 1]["is_last"]:
                return

    def needs_order(self, move: Move) -> bool:
        return move.kind is not Kind.PURE and not (isinstance(move, Node) and move.placed.step.is_saved)

    def through(self, batches: Iterator[Batch], moves: Sequence[Move], flow: Flow) -> Iterator[Batch]:
        runs = [list(run) for _, run in itertools.groupby(moves, self._is_repeated)]
        for run, following in itertools.zip_longest(runs, runs[1:]):
            if self._is_repeated(run[0]) or not any(isinstance(move, Node) for move in run):
                batches = flow(batches, run)
            elif self._is_saved:
                self._burst["files"].append(name := self._bursts[self._done]["files"][len(self._burst["files"])])
                batches = self._recall(batches, self._state.folder / name)
            else:
                self._burst["files"].append((path := self._state.new_file(".batches")).name)
                keeps_rows = not (following and isinstance(following[0], Encode))
                batches = self._record(flow(batches, run), path, keeps_rows)
        return batches

    def evenly(self, frames: Iterator[pl.DataFrame]) -> Iterator[pl.DataFrame]:
        """Cuts a blocking step's rows in the same places each time."""
        rest: pl.DataFrame | None = None
        for frame in frames:
            rest = frame if rest is None else pl.concat([rest, frame], how="vertical_relaxed")
            while rest.height >= _EVEN_ROWS:
                yield rest[:_EVEN_ROWS]
                rest = rest[_EVEN_ROWS:]
        if rest is not None:
            yield rest

    def clear(self) -> None:
        self._bursts = []
        self._save()

    def _is_repeated(self, move: Move) -> bool:
        return self.needs_order(move) or isinstance(move, Encode | Deliver)

    def _take_new(self, batches: Iterator[Batch], must_go_on: Callable[[], bool]) -> Iterator[Batch]:
        now = time.monotonic()
        due = now + max(self._context.options.commit_seconds, (now - self._started) * _SHARE_OF_TIME_AT_RISK)
        for batch in self._measured(batches):
            yield batch
            if time.monotonic() >= due and not must_go_on():
                return
        self._burst["is_last"] = True

    def _take_saved(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        saved = self._bursts[self._done]
        yield from self._measured(batches if saved["is_last"] else itertools.islice(batches, saved["batches"]))
        # With a limit, how far the input is read past it is a matter of timing.
        if self._job.limit is None and any(self._burst[name] != saved[name] for name in ("batches", "size")):
            self.clear()
            raise StateError("The input was cut into other blocks than before. The checkpoint is dropped; run again.")

    def _measured(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        for batch in batches:
            self._burst["batches"] += 1
            self._burst["size"] += batch.origin.block.size if batch.origin else batch.rows.height
            yield batch

    def _record(self, batches: Iterator[Batch], path: Path, keeps_rows: bool) -> Iterator[Batch]:
        with writing(self._state.folder):
            file = BatchFile(path.open("wb"), self._job)
        with closing(file):
            for batch in batches:
                with writing(self._state.folder):
                    file.write(batch if keeps_rows else replace(batch, rows=pl.DataFrame()))
                yield batch

    def _recall(self, unused: Iterator[Batch], path: Path) -> Iterator[Batch]:
        """The batches that come in are passed over, but the moves before this have to see each block first."""
        origin, ahead = None, next(unused, None)
        with closing(BatchFile(path.open("rb"), self._job)) as file:
            for block, batch in file.read():
                while ahead is not None and (block is None or ahead.origin is None or ahead.origin.number <= block):
                    origin, ahead = ahead.origin, next(unused, None)
                batch.origin = origin if origin and origin.number == block else None
                yield batch
        for _ in unused:
            pass

    def _save(self) -> None:
        state = self._state
        names = [name for burst in self._bursts for name in burst["files"]]
        files = list(map(state.locate, names))
        modules = hash_user_modules() if self._bursts and self._calls_python else {}
        state.stage(SAVED_PROGRESS, {"identity": self._identity, "bursts": self._bursts, "modules": modules}, files)
        commit_alone(state)


def _identify_work(job: Job, sources: Sequence[Source], context: Context) -> str:
    """Return a digest of everything that the saved batches depend on."""
    delivery = context.delivery
    options = context.options
    return compute_job_digest(
        [
            job.rules,
            job.rejects,
            job.batch_rows,
            delivery.id,
            delivery.file_keys,
            delivery.force,
            delivery.full_refresh,
            [getattr(source, "options", None) for source in sources],
            list(map(_identify_side_input, job.list_sources())),
            [placed.step.describe_lookups() for placed in job.steps()],
            [state.manifest and state.manifest.to_json() for state in context.states.values()],
            options.cluster is not None,
            code_digest(),
            pl.__version__,
        ]
    )


def _identify_side_input(source: Source) -> object:
    """One that cannot be identified without consuming it differs in every run, so the job starts again."""
    if (parts := list_input_parts([source])) is not None:
        return hash_input_parts(parts)
    data = getattr(source, "data", None)
    return data if isinstance(data, pl.DataFrame) else secrets.token_hex()
