"""How a push's batches are grouped into runs, between which nothing is under way."""

from collections.abc import Callable, Iterator, Sequence

import polars as pl

from rowmill.engine.batch import Batch, Move
from rowmill.protocols import Kind

Flow = Callable[[Iterator[Batch], Sequence[Move]], Iterator[Batch]]


class Progress:
    """Saves nothing."""

    saves_batches = False

    def bursts(self, batches: Iterator[Batch], must_go_on: Callable[[], bool]) -> Iterator[Iterator[Batch]]:
        """At least one. Each is taken to its end before the next is asked for."""
        yield batches

    def needs_order(self, move: Move) -> bool:
        return move.kind is not Kind.PURE

    def through(self, batches: Iterator[Batch], moves: Sequence[Move], flow: Flow) -> Iterator[Batch]:
        return flow(batches, moves)

    def evenly(self, frames: Iterator[pl.DataFrame]) -> Iterator[pl.DataFrame]:
        return frames

    def clear(self) -> None:
        """Called once the delivery is committed."""


class LookFirst(Progress):
    """A step that looks at its first rows cuts a stage in two. The batches after those go through it in one task."""

    def bursts(self, batches: Iterator[Batch], must_go_on: Callable[[], bool]) -> Iterator[Iterator[Batch]]:
        def while_looking() -> Iterator[Batch]:
            while must_go_on() and (batch := next(batches, None)) is not None:
                yield batch

        yield while_looking()
        yield batches
