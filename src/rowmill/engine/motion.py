"""Opens a job's steps and outputs, and takes batches through them."""

import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Self

from rowmill.engine.batch import Batch, Move
from rowmill.engine.bursts import Progress
from rowmill.engine.context import Context
from rowmill.engine.deliver import REJECTS, Deliver
from rowmill.engine.flow import flow, stages
from rowmill.engine.held import preview
from rowmill.engine.inputs import Cut, InputBatches, Select
from rowmill.engine.job import Job
from rowmill.engine.ledger import Ledger
from rowmill.engine.outputs import Encode
from rowmill.engine.plan import Plan
from rowmill.engine.reading import Count, Tombstones
from rowmill.engine.rejects import enforce_max_rejects
from rowmill.engine.replay import create_replay_batch, plan_replay
from rowmill.engine.route import Node
from rowmill.engine.settle import CarriedSchema, Settling
from rowmill.engine.slices import Slicer
from rowmill.errors import JobError
from rowmill.protocols import Kind, Reader, Staging
from rowmill.runners.threads import Threads
from rowmill.storage.disk import writing
from rowmill.storage.spool import Spool

if TYPE_CHECKING:
    from rowmill.engine.dispatch import Dispatcher


class Motion:
    """Rows move only inside its context. Without staging, the push is a dry run."""

    def __init__(
        self,
        job: Job,
        readers: Sequence[Reader],
        context: Context,
        staging: Staging | None,
        progress: Progress | None = None,
        earlier_records: int = 0,
    ) -> None:
        self._job, self._context, self._staging = job, context, staging
        self._progress = progress or Progress()
        self.inputs = InputBatches(readers)
        context.ledger = Ledger(readers, earlier_records)
        context.report.inputs = [reader.name for reader in readers]
        self.select = Select(self.inputs, context.ledger, job.limit, job.sample, job.seed, context.report.rows)
        self._plan = Plan(job, self.inputs.columns, context)
        while not self._is_planned and (schema := self._carried_schema().get()) is not None:
            self._plan.settle(schema)
        # True while a step looks at the first rows that reach it. Until it has seen some, nothing can be committed.
        self.is_looking = False
        # The watchers of tombstones and key samples that a move of the current pass over the input calls.
        self._served_watchers: list[object] = []
        if job.rejects:
            context.declare(job.rejects, REJECTS)
        self.open_outputs()

    def __enter__(self) -> Self:
        context = self._context
        with ExitStack() as running:
            self._count = running.enter_context(Count(self._job, self.inputs.readers, context))
            self._runner = running.enter_context(Threads(context.workers))
            self._dispatcher = None
            if context.cluster:
                from rowmill.engine.dispatch import Dispatcher

                leaves_cargo = not self._progress.saves_batches
                self._dispatcher = Dispatcher(context.cluster, self._runner, leaves_cargo=leaves_cargo)
            # First, since the threads may be waiting for a slow function.
            running.callback(context.stop_processes)
            self._running = running.pop_all()
        return self

    def __exit__(self, *error: object) -> None:
        self._running.close()

    def open_outputs(self) -> None:
        later = {output.target for placed in self._plan.unopened for output in placed.step.outputs}
        self._context.outputs.open(self._staging, later, self._context.cluster)

    def move(self, batches: Iterator[Batch]) -> None:
        """Returns when all have left the job. A stream calls it for each run of batches."""
        first: int | None = 0
        while first is not None:
            for burst in self._progress.bursts(batches, lambda: self.is_looking):
                following = self._leg(burst, first)
            if (first := following) is not None:
                batches = self._replay(self._plan.nodes[first - 1])
        if self._job.partial:
            self._context.report.rows = self.select.taken

    def finish(self) -> None:
        self._context.outputs.release(self._plan.order)
        self._tell("finish")

    def stage(self) -> None:
        enforce_max_rejects(self._job, self._context.report, is_final=True)
        self._tell("stage")
        for node in self._plan.nodes:
            for rows in node.operator.replay_to_keyed_outputs():
                moves = plan_replay(self._plan.nodes, node, self._context.outputs, self._plan.order)
                deque(self._flow(iter([create_replay_batch(node, rows)]), moves), maxlen=0)
        self._context.outputs.close()

    def committed(self) -> None:
        for node in self._plan.nodes if self._staging else ():
            node.operator.committed()
        self._context.outputs.committed()
        self.inputs.count_anew()
        self._context.ledger.count_anew()

    def _tell(self, event: str) -> None:
        for node in self._plan.nodes:
            start = time.perf_counter()
            with writing(next(iter(node.placed.step.states), "temporary files")):
                getattr(node.operator, event)()
            self._context.report.steps[node.placed.position].seconds += time.perf_counter() - start

    def _leg(self, batches: Iterator[Batch], first: int) -> int | None:
        """Takes batches from one node to the end, or to a blocking node. Returns the place of the node after that."""
        job, nodes, slicer = self._job, self._plan.nodes, Slicer()
        moves: list[Move] = [] if first else [self.inputs]
        # A small file has only two blocks, and each of the job's processes should get some rows.
        pieces = -(-(job.parallel or 1) // 2)
        moves += [Cut(job.batch_rows, pieces)] if (job.batch_rows or pieces > 1) and not first else []
        moves += [self.select] if job.partial and not first else []
        self.is_looking = True
        while first < len(nodes):  # The list grows as schemas settle.
            node, first = nodes[first], first + 1
            if look := self._context.previews.pop(node.placed.position, None):
                with _Looking(self._through(batches, slicer.arrange(moves)), self._dispatcher) as reaching:
                    spool, waiting = Spool(self._context.scratch()), partial(self._wait, node, "types=")
                    batches, moves = preview(node, look, reaching, spool, waiting), []
            if not node.operator.settled:
                with _Looking(self._through(batches, slicer.arrange(moves)), self._dispatcher) as reaching:
                    (node, batches), moves = self._settle(node, reaching), []
            moves.append(node)
            if node.kind is Kind.BLOCKING:
                self._hold_outputs_across(node)
                self._drain(batches, slicer, moves, node.order)
                return first
        self._drain(batches, slicer, moves, self._plan.order)
        return None

    def _drain(self, batches: Iterator[Batch], slicer: Slicer, moves: list[Move], order: Sequence[str]) -> None:
        self.is_looking = False
        ending: list[Move] = [Encode.of(self._context.outputs, order), Deliver(self._job, self._context, order)]
        deque(self._through(batches, slicer.arrange(moves + ending)), maxlen=0)

    def _through(self, batches: Iterator[Batch], moves: list[Move]) -> Iterator[Batch]:
        if moves and moves[0] is self.inputs:
            moves = self._with_bookkeeping(moves)
        elif moves and (tombstones := self._create_tombstone_moves()):
            # The first move is the function whose schema has just been inferred, which opened the later steps.
            ordered = (index for index, move in enumerate(moves) if index and self._progress.needs_order(move))
            index = next(ordered, len(moves))
            moves = [*moves[:index], *tombstones, *moves[index:]]
        return self._progress.through(batches, moves, self._flow)

    def _with_bookkeeping(self, moves: list[Move]) -> list[Move]:
        """Adds the moves that must come before the first one that depends on earlier rows."""
        place = next((place for place, move in enumerate(moves) if self._progress.needs_order(move)), len(moves))
        after = moves.index(self.select) + 1 if self._job.partial else place
        self._served_watchers.clear()
        return [*moves[:place], self._count, *moves[place:after], *self._create_tombstone_moves(), *moves[after:]]

    def _create_tombstone_moves(self) -> list[Move]:
        """Return the move for the watchers that no earlier move serves, if there are any."""
        context = self._context
        watchers = [each for each in context.tombstone_watchers if each not in self._served_watchers]
        if not context.reads_topic or not watchers:
            return []
        sample_watchers = [each for each in context.key_sample_watchers if each not in self._served_watchers]
        self._served_watchers += [*watchers, *sample_watchers]
        return [Tombstones(watchers, sample_watchers, self.inputs.readers, is_last=self._is_planned)]

    def _flow(self, batches: Iterator[Batch], moves: Sequence[Move]) -> Iterator[Batch]:
        if self._dispatcher:
            return self._dispatcher.flow(batches, moves)
        for stage in stages(moves):
            batches = flow(batches, stage, self._runner)
        return batches

    @property
    def _is_planned(self) -> bool:
        return not self._plan.nodes or self._plan.nodes[-1].operator.settled

    def _carried_schema(self) -> CarriedSchema:
        return CarriedSchema(self._context, self.inputs.columns, self._plan.nodes[-1].placed.position)

    def _settle(self, node: Node, batches: Iterator[Batch]) -> tuple[Node, Iterator[Batch]]:
        settling = Settling(node, batches, Spool(self._context.scratch()), lambda: self._wait(node, "returns="))
        self._carried_schema().put(settling.schema)
        try:
            settled = self._plan.settle(settling.schema)
        except JobError:
            if settling.failed:  # The bad row cut the look at the results short, so it is the real fault.
                Deliver(self._job, self._context, node.order)(settling.failed)
            raise
        self.open_outputs()
        return settled, settling.batches(settled)

    def _wait(self, node: Node, option: str) -> None:
        if self._context.report.rows:
            self._context.notice(
                f"Nothing is committed until a row gets through {node.placed} and shows its types. "
                f"To spare the wait, give it {option}."
            )

    def _hold_outputs_across(self, blocking: Node) -> None:
        before, after = set[str](), set[str]()
        for placed in self._job.steps():
            side = before if placed.position < blocking.placed.position else after
            side.update(output.target for output in placed.step.outputs)
        self._context.outputs.hold(before & after)

    def _replay(self, node: Node) -> Iterator[Batch]:
        tally, start, replayed = self._context.report.steps[node.placed.position], time.perf_counter(), 0
        for frame in self._progress.evenly(node.operator.replay()):
            for rows in frame.iter_slices(self._job.batch_rows or max(frame.height, 1)):
                tally.seconds += time.perf_counter() - start
                tally.rows_out += rows.height if node.is_last else 0
                yield Batch(node.number(rows, replayed))
                start, replayed = time.perf_counter(), replayed + rows.height


class _Looking:
    """The batches for a step that looks at its first rows in the driver. They are whole until it is done."""

    def __init__(self, batches: Iterator[Batch], dispatcher: Dispatcher | None) -> None:
        self._batches, self._dispatcher = batches, dispatcher

    def __iter__(self) -> Iterator[Batch]:
        return self

    def __next__(self) -> Batch:
        batch = next(self._batches)
        return self._dispatcher.whole(batch) if self._dispatcher else batch

    def __enter__(self) -> Iterator[Batch]:
        return self

    def __exit__(self, *error: object) -> None:
        self._dispatcher = None
