"""Runs the pure stages of a job on a cluster."""

import itertools
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import polars as pl

from rowmill.engine import cargo
from rowmill.engine.batch import Batch, Move
from rowmill.engine.cargo import Wanted
from rowmill.engine.deliver import Deliver
from rowmill.engine.flow import advance, flow
from rowmill.engine.inputs import Cut, InputBatches, Select
from rowmill.engine.line import Line
from rowmill.engine.outputs import Encode
from rowmill.engine.reading import Count, Tombstones
from rowmill.engine.route import Node
from rowmill.errors import WorkerDiedError
from rowmill.protocols import Kind, Runner, Send

if TYPE_CHECKING:
    from rowmill.runners.dask.runner import DaskCluster

# A smaller batch is not worth a file.
LEAST_CARGO_BYTES = 1 << 16
# A worker that had to split its batch goes on with the pieces up to these limits, and leaves the rest to any worker.
_BYTES_OF_A_TASK = 32 << 20
_SECONDS_OF_A_TASK = 0.5


@dataclass(frozen=True)
class _Leg:
    """A stage, and what becomes of the batches after it."""

    moves: Sequence[Move]
    # Where to leave rows, if anywhere.
    folder: Path | None
    # False if the driver takes the batches whole.
    leaves: bool
    wanted: Wanted | None
    least_bytes: int

    def leave(self, batch: Batch, wanted: Wanted | None) -> None:
        if self.folder is not None and cargo.weight(batch) >= self.least_bytes:
            cargo.leave(batch, self.folder, wanted)


class Dispatcher:
    def __init__(self, cluster: DaskCluster, threads: Runner, *, leaves_cargo: bool) -> None:
        self._cluster, self._threads, self._leaves_cargo = cluster, threads, leaves_cargo

    def flow(self, batches: Iterator[Batch], moves: Sequence[Move]) -> Iterator[Batch]:
        """The batches that come out may have cargo."""
        stages = [list(stage) for _, stage in itertools.groupby(moves, lambda move: (_is_pure(move), _travels(move)))]
        for place, stage in enumerate(stages):
            if _travels(stage[0]):
                batches = self._on_cluster(batches, stage, stages[place + 1 : place + 2])
                continue
            is_served = place > 0 and _travels(stages[place - 1][0]) and _wanted_by(stage) is not None
            if not is_served and not all(map(_passes_rows_by, stage)):
                batches = map(self.whole, batches)
            batches = flow(batches, stage, self._threads)
        return batches

    def whole(self, batch: Batch) -> Batch:
        files = batch.cargo.files if batch.cargo else []
        cargo.claim(batch)
        for parked in files:
            self._cluster.count_bytes(parked.size)
            parked.remove()
        return batch

    def _on_cluster(self, batches: Iterator[Batch], stage: list[Move], following: list[list[Move]]) -> Iterator[Batch]:
        after = [move for later in following for move in later if not _passes_rows_by(move)]
        wanted = _wanted_by(after) if after else None
        leaves = not isinstance(stage[-1], Encode) and (wanted is not None or not after)
        folder = self._cluster.scratch() if self._leaves_cargo else None
        leg = self._cluster.pack(
            _Leg([_for_workers(move) for move in stage], folder, leaves, wanted, LEAST_CARGO_BYTES)
        )
        reads = isinstance(stage[0], InputBatches)
        # Rows that are in the driver already gain nothing from a trip just to be encoded.
        is_light = all(isinstance(move, Encode | Cut) or _only_routes(move) for move in stage)
        in_driver = _Leg(stage, None, False, None, 0)

        def start(batch: Batch) -> Future[list[Batch]]:
            if is_light and batch.cargo is None:
                return self._threads.submit(_work, in_driver, batch)
            cargo.hide(batch)
            sent = batch if reads and not batch.moves_made else replace(batch, origin=None)
            return self._cluster.submit(_work, leg, sent)

        # A second task for each worker hides the time that it takes to hand one over. But a look ahead needs few.
        depth = 1 if self._leaves_cargo and leaves and not after else 2
        line = Line(len(stage), start, _receive, lambda: depth * self._cluster.workers)
        try:
            yield from line.through(batches)
        except WorkerDiedError as death:
            if not any(task.done() and task.exception() is death for task in line.running):
                raise
            steps = dict.fromkeys(str(move.placed) for move in stage if isinstance(move, Node))
            raise WorkerDiedError(f"In {'; '.join(steps) or 'reading or writing'}: {death}.") from None
        finally:
            self._cluster.cancel(line.running)


def _receive(given: Batch, pieces: list[Batch]) -> None:
    for parked in given.cargo.files if given.cargo else ():
        parked.remove()
    for piece in pieces:
        piece.origin = given.origin
        cargo.show(piece)


def _work(leg: _Leg, batch: Batch) -> list[Batch]:
    """On a worker. Returns the batch's pieces in order: those that have made all moves, then any that have not."""
    cargo.claim(batch)
    waiting, done = [batch], list[Batch]()
    room, due = _BYTES_OF_A_TASK, time.monotonic() + _SECONDS_OF_A_TASK
    while waiting and (not done or (room > 0 and time.monotonic() < due)):
        result = advance(waiting.pop(), leg.moves)
        if isinstance(result, list):
            waiting += reversed(result)
            continue
        result.moves_made = len(leg.moves)
        if isinstance(leg.moves[-1], Encode):
            result.rows = pl.DataFrame()
        if leg.leaves:
            leg.leave(result, leg.wanted)
        room -= cargo.weight(result)
        done.append(result)
    for piece in waiting:
        leg.leave(piece, None)
    return [replace(piece, origin=None) for piece in (*done, *reversed(waiting))]


def _is_pure(move: Move) -> bool:
    return move.kind is Kind.PURE


def _travels(move: Move) -> bool:
    return _is_pure(move) and (not isinstance(move, Node) or move.operator.travels)


def _passes_rows_by(move: Move) -> bool:
    return isinstance(move, Count | Tombstones | Deliver)


def _only_routes(move: Move) -> bool:
    return isinstance(move, Node) and (isinstance(move.operator, Send) or move.placed.step.stops)


def _wanted_by(stage: Sequence[Move]) -> Wanted | None:
    """None if a stage in the driver needs whole batches."""
    all_needs, sets = [], set[str]()
    for move in itertools.filterfalse(_passes_rows_by, stage):
        if isinstance(move, Node) and move.kind is Kind.ORDERED and move.operator.needs is not None:
            all_needs.append(move.operator.needs)
            sets |= move.sets
        elif not isinstance(move, Select):
            return None
    reads = {name for needs in all_needs for name in needs.columns}
    return Wanted(reads, sets, [needs.whole_if for needs in all_needs if needs.whole_if])


def _for_workers(move: Move) -> Move:
    if isinstance(move, Node | InputBatches | Encode):
        return move.for_workers()
    return move
