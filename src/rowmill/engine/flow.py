"""Streams batches through moves: runs of pure ones on the workers, the rest in the driver, always in order."""

import itertools
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future

from rowmill.engine.batch import Batch, Move
from rowmill.protocols import Kind, Runner
from rowmill.runners.threads import result_of


def stages(moves: Sequence[Move]) -> list[list[Move]]:
    return [list(stage) for _, stage in itertools.groupby(moves, lambda move: move.kind is Kind.PURE)]


def flow(batches: Iterator[Batch], stage: Sequence[Move], runner: Runner) -> Iterator[Batch]:
    return _on_workers(batches, stage, runner) if stage[0].kind is Kind.PURE else _in_driver(batches, stage)


def advance(batch: Batch, stage: Sequence[Move]) -> Batch | list[Batch]:
    """The batch after the stage, or the pieces that it had to be split into on the way."""
    while batch.moves_made < len(stage):
        if pieces := stage[batch.moves_made](batch):
            return pieces
        batch.moves_made += 1
    batch.moves_made = 0
    return batch


def _in_driver(batches: Iterator[Batch], stage: Sequence[Move]) -> Iterator[Batch]:
    for batch in batches:
        # Pieces are put together again, up to the size of the batch that they came from.
        size, pieces, rows = batch.rows.height, [], 0
        for piece in _depth_first(batch, stage):
            pieces.append(piece)
            rows += piece.rows.height
            if rows >= size:
                yield Batch.join(pieces)
                pieces, rows = [], 0
        if pieces:
            yield Batch.join(pieces)


def _depth_first(batch: Batch, stage: Sequence[Move]) -> Iterator[Batch]:
    result = advance(batch, stage)
    if isinstance(result, Batch):
        yield result
    else:
        for piece in result:
            yield from _depth_first(piece, stage)


def _on_workers(batches: Iterator[Batch], stage: Sequence[Move], runner: Runner) -> Iterator[Batch]:
    # Only the batches at the head of the line are started, which is what bounds memory.
    window = runner.workers + 1
    line: deque[Batch | Future[Batch | list[Batch]]] = deque()
    while True:
        for place in range(window):
            if place == len(line):
                if (batch := next(batches, None)) is None:
                    break
                line.append(batch)
            if isinstance(waiting := line[place], Batch):
                line[place] = runner.submit(advance, waiting, stage)
        if not line:
            return
        head = line.popleft()
        assert isinstance(head, Future)
        result = result_of(head)
        if isinstance(result, Batch):
            yield result
        else:
            line.extendleft(reversed(result))
