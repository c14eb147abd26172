"""The running push as its steps see it."""

import tempfile
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import polars as pl

from rowmill.engine.job import Job, PushOptions
from rowmill.engine.ledger import Ledger
from rowmill.engine.outputs import Outputs
from rowmill.engine.report import Report
from rowmill.errors import escape_control_characters, log_notice
from rowmill.protocols import Output, Reader
from rowmill.runners.cluster import connect
from rowmill.runners.threads import worker_count
from rowmill.storage.delivery import Delivery
from rowmill.storage.disk import writing
from rowmill.storage.journal import Ask
from rowmill.storage.state import State
from rowmill.storage.streaming import memory_budget
lazy from rowmill.engine.job_digest import compute_job_digest

if TYPE_CHECKING:
    from rowmill.runners.dask.runner import DaskCluster
    from rowmill.runners.processes import Processes

_MOST_NOTICES = 1000
_LEARNED = "types "


def give_notice(report: Report, message: str, *, again: bool = False) -> None:
    """`again` is for events, such as an outage, which are logged each time."""
    message = escape_control_characters(message)
    is_new = message not in report.notices
    if is_new:
        report.notices[:] = [*report.notices[1 - _MOST_NOTICES :], message]
    if is_new or again:
        log_notice(message)


class Context:
    def __init__(self, report: Report, job: Job, options: PushOptions, reads_topic: bool, cleanup: ExitStack) -> None:
        self.report, self.dry_run, self.partial = report, report.dry_run, job.partial
        # Each process needs a thread to feed it.
        self.workers, self.parallel = max(worker_count(options.workers), job.parallel or 1), job.parallel
        self.keeps_rejects = job.rejects is not None
        self._processes: Processes | None = None
        self.position = 0
        self.steps = list(job.steps())
        self.shared: dict[Hashable, Any] = {}
        self.options = options
        self.reads_topic = reads_topic
        self.has_checkpoint = options.checkpoint is not None
        self.is_stream = reads_topic and self.has_checkpoint
        self.may_redo = False
        said = [answer for placed in self.steps if (answer := placed.step.takes_updates(reads_topic)) is not None]
        self.updates = said[0] if said else reads_topic
        # What the checkpoint held, and what the steps have asked for since.
        self.carried_over: dict[str, dict[str, Any]] = {}
        self.to_carry: dict[str, dict[str, Any]] = {}
        self.states: Mapping[Path, State] = {}
        self.ledger = Ledger([])
        # Replaced once the inputs are identified.
        self.delivery = Delivery("")
        self.outputs = Outputs(report, self.scratch, lambda: self.delivery)
        self.reject_watchers: list[Callable[[int, pl.DataFrame], None]] = []
        self.tombstone_watchers: list[Callable[[pl.DataFrame], pl.Series]] = []
        self.key_sample_watchers: list[Callable[[Reader, pl.DataFrame], None]] = []
        # By the step's position.
        self.previews: dict[int, Callable[[Iterator[pl.DataFrame]], None]] = {}
        self._interrupts: list[Callable[[], None]] = []
        self._job, self._cleanup = job, cleanup

    @cached_property
    def cluster(self) -> DaskCluster | None:
        if self.options.cluster is None:
            return None
        cluster = self.enter(connect(self.options.cluster, self))
        # The folders that the job writes are the likeliest to be shared, and to have room.
        outputs = self._job.outputs()
        written = [*(f for one in outputs for f in one.states), *self._job.states(), *(one.file for one in outputs)]
        folders = [path.absolute().parent for path in written if path and not self.dry_run]
        cluster.scratch_places = list(dict.fromkeys([*folders, *cluster.scratch_places]))

        def count_bytes() -> None:
            self.report.driver_bytes += cluster.driver_bytes

        self.on_exit(count_bytes)
        return cluster

    @property
    def reject_count(self) -> int:
        return self.report.rejects

    def lock(self, folders: Iterable[Path], ask: Ask | None) -> list[State]:
        """Opens the job's states, finishing any commit that a crash left."""
        # The first state that changes holds the commit record, so those of outputs, which users delete, come last.
        of_outputs = {folder.resolve() for output in self._job.outputs() for folder in output.states}
        ordered = sorted({folder.resolve() for folder in folders}, key=lambda folder: (folder in of_outputs, folder))
        self.states = {folder: self.enter(State(folder, ask)) for folder in ordered}
        return list(self.states.values())

    def report_delivery(self) -> None:
        """Add the outcome of a push that is not a stream to the report."""
        delivery = self.delivery
        report = self.report
        report.delivery = delivery.id if delivery.is_identified or delivery.feed_version else None
        report.version = delivery.feed_version.number if delivery.feed_version else None
        report.already_applied = delivery.is_repeat
        for output in self._job.outputs():
            if output.target in delivery.skipped_targets and output.name in report.outputs:
                report.outputs[output.name] = 0

    def carried(self, name: str) -> dict[str, Any]:
        return self.to_carry.setdefault(name, dict(self.carried_over.get(name, {})))

    def learned(self, name: str, position: int | None = None) -> dict[str, Any]:
        if not (self.is_stream or (self.updates and self.keeps_rejects)):
            return {}
        steps = [placed.step for placed in self.steps[: (self.position if position is None else position) + 1]]
        return self.carried(_LEARNED + compute_job_digest([name, steps]))

    def all_learned(self) -> dict[str, dict[str, Any]]:
        return {name: dict(found) for name, found in self.to_carry.items() if name.startswith(_LEARNED) and found}

    def limit_memory(self) -> int:
        self.enter(memory_budget(self.options.memory_mb))
        return self.options.memory_mb << 20

    def notice(self, message: str) -> None:
        give_notice(self.report, message)

    def announce(self, message: str) -> None:
        give_notice(self.report, message, again=True)

    def count(self, position: int, name: str, rows: int) -> None:
        self.report.steps[position].counts[name] += rows

    def declare(self, output: Output, schema: pl.Schema) -> None:
        self.outputs.declare(output, schema)

    def get_output_schema(self, output: Output) -> pl.Schema:
        return self.outputs.get_schema(output)

    def write(self, output: Output, rows: pl.DataFrame) -> None:
        self.outputs.write(output, rows)

    def locate(self, row: int) -> str:
        return "{}, record {}".format(*self.ledger.locate(row))

    def input_names(self, rows: pl.Series) -> pl.Series:
        return self.ledger.names(rows)

    def input_places(self, rows: pl.Series) -> pl.Series:
        return self.ledger.places(rows)

    def state(self, folder: Path) -> State:
        return self.states[folder.resolve()]

    def enter[T](self, resource: AbstractContextManager[T]) -> T:
        return self._cleanup.enter_context(resource)

    def on_exit(self, callback: Callable[[], None]) -> None:
        self._cleanup.callback(callback)

    def processes(self) -> Processes:
        from rowmill.runners.processes import Processes

        self._processes = self._processes or self.enter(Processes(self.parallel))
        return self._processes

    def preview(self, look: Callable[[Iterator[pl.DataFrame]], None]) -> None:
        self.previews[self.position] = look

    def on_stop(self, interrupt: Callable[[], None]) -> None:
        self._interrupts.append(interrupt)

    def stop_processes(self) -> None:
        for interrupt in self._interrupts:
            interrupt()
        if self._processes:
            self._processes.close()

    def scratch(self) -> Path:
        with writing("temporary files"):
            return Path(self.enter(tempfile.TemporaryDirectory(prefix="rowmill-")))

    def watch_tombstones(self, watcher: Callable[[pl.DataFrame], pl.Series]) -> None:
        self.tombstone_watchers.append(watcher)

    def watch_key_samples(self, watcher: Callable[[Reader, pl.DataFrame], None]) -> None:
        self.key_sample_watchers.append(watcher)

    def watch_rejects(self, watcher: Callable[[int, pl.DataFrame], None]) -> None:
        self.reject_watchers.append(watcher)
