"""The batches of one stage on a cluster: they leave in order, while workers go on with those behind a slow one."""

from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass

from rowmill.engine.batch import Batch
from rowmill.engine.cargo import weight
from rowmill.engine.held import Idle

# For each task that may be under way: how many batches, and how many bytes of finished ones, may wait for their turn.
_PLACES = 8
_BYTES = 32 << 20


@dataclass
class _Running:
    given: Batch
    pieces: Future[list[Batch]]


@dataclass
class _Finished:
    batch: Batch
    weight: int


class Line:
    def __init__(
        self,
        moves: int,
        start: Callable[[Batch], Future[list[Batch]]],
        receive: Callable[[Batch, list[Batch]], None],
        tasks: Callable[[], int],
    ) -> None:
        """`start` gives a batch's pieces, of which some may not have made all moves. `tasks` may run at once."""
        self._moves, self._start, self._receive, self._tasks = moves, start, receive, tasks
        self._line: list[Batch | _Running | _Finished] = []

    @property
    def running(self) -> list[Future[list[Batch]]]:
        return [entry.pieces for entry in self._line if isinstance(entry, _Running)]

    def through(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        while True:
            self._line = [piece for entry in self._line for piece in self._pieces_of(entry)]
            self._fill(batches)
            if not self._line:
                return
            head = self._line[0]
            if isinstance(head, _Finished):
                del self._line[0]
                head.batch.moves_made = 0
                yield head.batch
            elif isinstance(head, _Running) and head.pieces.done():
                head.pieces.result()  # A failure waits for its turn, so that it is the same at any speed.
            else:
                # Ctrl-C cannot end a wait that has no time-out.
                unfailed = [task for task in self.running if not (task.done() and task.exception())]
                wait(unfailed, 0.2, FIRST_COMPLETED)

    def _pieces_of(self, entry: Batch | _Running | _Finished) -> list[Batch | _Running | _Finished]:
        if not isinstance(entry, _Running) or not entry.pieces.done() or entry.pieces.exception():
            return [entry]
        self._receive(entry.given, pieces := entry.pieces.result())
        return list(map(self._entry, pieces))

    def _entry(self, batch: Batch) -> Batch | _Finished:
        is_finished = batch.moves_made == self._moves or isinstance(batch, Idle)
        return _Finished(batch, weight(batch)) if is_finished else batch

    def _fill(self, batches: Iterator[Batch]) -> None:
        tasks, line = self._tasks(), self._line
        free, room = tasks - len(self.running), _BYTES * tasks
        for place in range(_PLACES * tasks):
            if place == len(line):
                # After a stream has caught up, asking for more would only hold back what has come.
                has_caught_up = line and isinstance(line[-1], _Finished) and isinstance(line[-1].batch, Idle)
                if free <= 0 or has_caught_up or (batch := next(batches, None)) is None:
                    return
                line.append(self._entry(batch))
            if isinstance(entry := line[place], Batch) and (free > 0 or place == 0):
                line[place], free = _Running(entry, self._start(entry)), free - 1
            elif isinstance(entry, _Finished) and (room := room - entry.weight) < 0:
                return
