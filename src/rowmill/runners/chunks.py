"""Work for processes in chunks: how large to make them, and their results in order."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass

from rowmill.errors import WorkerDiedError
from rowmill.protocols import Pool
from rowmill.runners.threads import result_of

_CHUNKS_PER_WORKER = 3
_GROWTH = 32


@dataclass
class Pace:
    """How many items take about `seconds`. It starts at one and grows by steps, in case the first were cheap."""

    seconds: float
    most: int
    items: int = 1

    def record(self, items: int, seconds: float) -> None:
        if items:
            fitting = int(items * self.seconds / max(seconds, 1e-9))
            # A small chunk's time is mostly overhead, so it is no reason to shrink unless it was too slow itself.
            at_least = self.items if seconds < self.seconds else 1
            self.items = max(min(fitting, _GROWTH * items, self.most), at_least)


def results_in_order[Chunk, T](
    pool: Pool, start: Callable[[Chunk], Future[T]], chunks: Iterable[Chunk], split: Callable[[Chunk], Sequence[Chunk]]
) -> Generator[tuple[Chunk, T | WorkerDiedError]]:
    """Each chunk with its result, taking only as many ahead as keep the workers busy. Closing it cancels those.

    A chunk that kills its worker each time is replaced by what `split` makes of it. If that is nothing, its result is
    the error.
    """
    line: deque[tuple[Chunk, Future[T]]] = deque()
    waiting = iter(chunks)
    try:
        while True:
            while len(line) < _CHUNKS_PER_WORKER * pool.workers and (chunk := next(waiting, None)) is not None:
                line.append((chunk, start(chunk)))
            if not line:
                return
            result: T | WorkerDiedError
            try:
                result = result_of(line[0][1])
            except WorkerDiedError as death:
                result = death
            chunk = line.popleft()[0]
            if isinstance(result, WorkerDiedError) and (pieces := split(chunk)):
                line.extendleft(reversed([(piece, start(piece)) for piece in pieces]))
            else:
                yield chunk, result
    finally:
        pool.cancel([future for _, future in line])
