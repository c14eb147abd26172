"""Batches that wait while a step looks at the first rows that reach it."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import chain

import polars as pl

from rowmill.engine.batch import Batch
from rowmill.engine.route import Node
from rowmill.storage.spool import Spool

_BYTES_IN_MEMORY = 32 << 20
_BYTES_PER_RECORD = 100


class Idle(Batch):
    """Has no rows, and says that a stream has caught up. A look at its first rows makes do with what it has seen."""


class Held:
    """A queue of batches, each with some frames of the holder's own. Past a budget, their frames wait on disk."""

    def __init__(self, spool: Spool) -> None:
        self._spool = spool
        # With the holder's frames or, if all are in the spool, with how many there are.
        self._queue: deque[tuple[Batch, list[pl.DataFrame] | int]] = deque()
        self._bytes = 0

    def add(self, batch: Batch, *own: pl.DataFrame) -> None:
        frames = [*own, batch.rows, *(sent.rows for sent in batch.sent)]
        has_room = self._bytes <= _BYTES_IN_MEMORY
        # However few its rows, a batch keeps its block alive.
        self._bytes += _BYTES_PER_RECORD * (batch.records or 0) + int(sum(frame.estimated_size() for frame in frames))
        if has_room:
            self._queue.append((batch, list(own)))
            return
        for frame in frames:
            self._spool.add(frame)
        batch.rows, batch.sent = pl.DataFrame(), [replace(sent, rows=pl.DataFrame()) for sent in batch.sent]
        batch.origin = batch.origin if batch.rejected or batch.tombstones is not None else None
        self._queue.append((batch, len(own)))

    def release(self) -> Iterator[tuple[Batch, list[pl.DataFrame]]]:
        frames = self._spool.drain()
        while self._queue:
            batch, own = self._queue.popleft()
            if isinstance(own, int):
                own, batch.rows = [next(frames) for _ in range(own)], next(frames)
                batch.sent = [replace(sent, rows=next(frames)) for sent in batch.sent]
            yield batch, own


def preview(
    node: Node,
    look: Callable[[Iterator[pl.DataFrame]], None],
    batches: Iterator[Batch],
    spool: Spool,
    waiting: Callable[[], None],
) -> Iterator[Batch]:
    """Lets `look` take as many of the node's rows as it wants. Returns the whole stream."""
    held = Held(spool)

    def frames() -> Iterator[pl.DataFrame]:
        has_rows = False
        for batch in batches:
            if isinstance(batch, Idle):
                if has_rows:
                    return
                waiting()
                continue
            rows = node.given(batch.rows)
            has_rows |= rows.height > 0
            held.add(batch)
            yield rows

    look(frames())
    return chain((batch for batch, _ in held.release()), batches)
