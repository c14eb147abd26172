"""The front door for jobs made of a map function and a reduce function."""

import operator
import os
import pickle
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Generator, Mapping
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext, suppress
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any, Self

from rowmill.connectors.api import PathLike, as_output
from rowmill.engine.job import MEMORY_MB
from rowmill.engine.progress import progress_bar
from rowmill.errors import JobError, WorkerDiedError, at_least
from rowmill.mapreduce.feeds import Chunk, Feed, feed_of
from rowmill.mapreduce.groups import Grouping
from rowmill.mapreduce.laws import is_associative, is_neutral, simplified
from rowmill.mapreduce.rejects import RejectsWriter
from rowmill.mapreduce.shuffle import Shuffling
from rowmill.mapreduce.tasks import Folded, Job, Map, Outcome, Reduce, fold_all, group_all, list_all, map_all, work
from rowmill.protocols import Output
from rowmill.runners.chunks import Pace, results_in_order
from rowmill.runners.cluster import connect
from rowmill.runners.failures import FUNCTION_ERRORS, brief, in_full, name_of
from rowmill.runners.processes import Processes, WorkerStatus
from rowmill.runners.threads import result_of, worker_count

_SECONDS_PER_CHUNK = 0.25
_ITEMS_PER_CHUNK = 1 << 18
_BYTES_PER_CHUNK = 8 << 20


class MapReduce:
    """Worker processes that stay alive between jobs, until `close` or the end of a `with` block.

    A job's `data` is any iterable, or a path, a table or `read(...)`, whose items are its rows as dicts.

    Args:
        workers: How many processes. By default, one for each core.
        cluster: A Dask client or a scheduler's address, whose workers then take the place of the processes.
        quiet: Show no progress bar, which otherwise appears if standard error is a terminal.
        rejects: An output for the rows that cannot be parsed and the items that `map` fails on, which each job writes
            when it succeeds. Without one, the first such row or item ends the job.
    """

    def __init__(
        self,
        workers: int | None = None,
        cluster: Any = None,
        *,
        quiet: bool = False,
        rejects: Output | PathLike | None = None,
    ) -> None:
        worker_count(workers)
        self._rejects = None if rejects is None else as_output(rejects)
        self._cluster = None if cluster is None else connect(cluster)
        self._pool, self._quiet = self._cluster or Processes(workers), quiet
        self._owner_pid = os.getpid()
        self._closing = weakref.finalize(self, _close_in_owner, self._pool.close, self._owner_pid)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        states = ["busy" if worker.busy else "idle" if worker.pid else "stopped" for worker in self.status()]
        return f"<MapReduce: {', '.join(f'{count} {state}' for state, count in Counter(states).items())}>"

    def close(self) -> None:
        self._closing()

    @property
    def driver_bytes(self) -> int:
        """On a cluster: the bytes that this process has sent to the workers and got back, in all jobs so far."""
        return self._cluster.driver_bytes if self._cluster else 0

    def status(self) -> list[WorkerStatus]:
        """For each worker: `pid`, `busy`, `tasks_done` and `restarts`. Another thread may ask during a job."""
        return self._pool.status()

    def run(
        self,
        map: Map,
        reduce: Reduce,
        initial: Any,
        data: Any,
        *,
        combine: Reduce | None = None,
        rejects: Output | PathLike | None = None,
    ) -> Any:
        """Folds the mapped items in input order, like `functools.reduce(reduce, map(map, data), initial)`.

        Args:
            map: Takes an item and returns a value. It runs in the workers.
            reduce: Takes the accumulator and a value, and returns the new accumulator.
            initial: The first accumulator. It is copied, so `reduce` may change an accumulator in place.
            data: The items.
            combine: Merges two accumulators, the earlier first. With it, each worker folds its own chunks.
            rejects: This job's output for bad rows, instead of the pool's.
        """
        self._check(map=map, reduce=reduce, combine=combine or reduce)
        rejects_output = self._choose_rejects(rejects)
        feed = feed_of(data, self._cluster, skips_unreadable=rejects_output is not None)
        accumulator = initial
        with suppress(TypeError):  # An open file, say, cannot be copied.
            accumulator = initial if type(initial) is object else deepcopy(initial)  # A sentinel must stay itself.
        workers_fold = combine is not None and is_neutral(combine, initial, initial)
        job = Job(map, reduce, initial, combine) if workers_fold else Job(map)
        shared = self._pool.share(replace(job, keeps_rejects=rejects_output is not None))

        def start(chunk: Chunk) -> Future[Outcome]:
            return self._pool.submit(work, fold_all if workers_fold else map_all, shared, chunk)

        with (
            _open_rejects(rejects_output, feed) as writer,
            closing(self._results(start, feed, writer, results_grow=lambda: not workers_fold)) as results,
        ):
            for chunk, before, outcome in results:
                result = pickle.loads(outcome.result)
                if isinstance(result, Folded) and not workers_fold:
                    # It was started before `initial` turned out not to be neutral.
                    repeated = result_of(start(chunk))
                    _require_no_fault(repeated, feed, chunk, before)
                    result = pickle.loads(repeated.result)
                role, step, values = "reduce", reduce, result
                if combine and isinstance(result, Folded):
                    role, step, values = "combine", combine, [result.accumulator]
                    workers_fold = result.is_initial_neutral
                try:
                    for index, value in enumerate(values):  # noqa: B007
                        accumulator = step(accumulator, value)
                except FUNCTION_ERRORS as error:
                    cause = f"in {role}, {name_of(step)}: {in_full(error)}The value was {brief(value)}"
                    raise feed.error(chunk.part, before + outcome.find_record_index(index) + 1, cause) from None
        return accumulator

    def by_key(
        self,
        map: Map,
        reduce: Reduce,
        data: Any,
        *,
        associative: bool | None = None,
        memory_mb: int = MEMORY_MB // 2,
        rejects: Output | PathLike | None = None,
    ) -> Mapping[Any, Any]:
        """Folds the values of each key in input order, starting from its first value.

        Returns a dict in order of first appearance or, if that would outgrow `memory_mb`, a read-only mapping on disk.

        Args:
            map: Takes an item and yields (key, value) pairs. A list of pairs, a dict or None will do too.
            reduce: Takes a key's accumulator and a value, and returns the new accumulator.
            data: The items.
            associative: Whether `reduce` may take the accumulator of later values for a value, which lets each worker
                fold its own chunks. By default, only if it is a plain sum or an operator that is known to allow it.
            memory_mb: About how much memory the groups may take.
            rejects: This job's output for bad rows, instead of the pool's.
        """
        self._check(map=map, reduce=reduce)
        at_least("memory_mb", memory_mb, 1)
        reduce = simplified(reduce)
        is_listed = not (is_associative(reduce) if associative is None else associative)
        rejects_output = self._choose_rejects(rejects)
        keeps_rejects = rejects_output is not None
        checks_associativity = associative is None and reduce in (operator.add, operator.iadd)
        shared = self._pool.share(
            Job(map, reduce, keeps_rejects=keeps_rejects, checks_associativity=checks_associativity)
        )
        grouping = Grouping(reduce, memory_mb << 20, is_listed)
        fold = list_all if is_listed else group_all
        feed = feed_of(data, self._cluster, skips_unreadable=keeps_rejects)
        with _open_rejects(rejects_output, feed) as writer:
            if self._cluster:
                shuffling = Shuffling(grouping, self._cluster, shared, is_listed)
                with closing(self._results(partial(shuffling.start, fold), feed, writer)) as results:
                    for chunk, _, outcome in results:
                        shuffling.add(chunk, outcome)
                return shuffling.result()
            with closing(self._results(partial(self._pool.submit, work, fold, shared), feed, writer)) as results:
                for _, _, outcome in results:
                    grouping.add(outcome.result)
            return grouping.result(self._pool, shared)

    def _choose_rejects(self, rejects: Output | PathLike | None) -> Output | None:
        return self._rejects if rejects is None else as_output(rejects)

    def _check(self, **functions: object) -> None:
        if not self._closing.alive:
            raise JobError("This MapReduce is closed. Run its jobs inside the with block.")
        if os.getpid() != self._owner_pid:
            raise JobError("This MapReduce was created before a fork, and its workers belong to the parent process.")
        for role, function in functions.items():
            if not callable(function):
                raise JobError(f"{role} must be a function, not {type(function).__name__}.")

    def _results(
        self,
        start: Callable[[Chunk], Future[Outcome]],
        feed: Feed,
        rejects: RejectsWriter | None,
        *,
        results_grow: Callable[[], bool] = lambda: True,
    ) -> Generator[tuple[Chunk, int, Outcome]]:
        """Each chunk in order, how many items came before it in its input, and what became of it."""
        pool, pace, done = self._pool, Pace(_SECONDS_PER_CHUNK, _ITEMS_PER_CHUNK), Counter[int]()
        with ExitStack() as running:
            is_shown = not self._quiet and sys.stderr is not None and sys.stderr.isatty()
            bar = running.enter_context(progress_bar(None, feed.size)) if is_shown else None
            chunks = running.enter_context(closing(feed.chunks(pace, pool.workers)))
            outcomes = results_in_order(pool, start, chunks, lambda chunk: chunk.halves())
            for chunk, outcome in running.enter_context(closing(outcomes)):
                before = done[chunk.part]
                if isinstance(outcome, WorkerDiedError):
                    item = brief(chunk.item(0))
                    raise feed.error(chunk.part, before + 1, f"{outcome}, and again on a retry. The item was {item}")
                _require_no_fault(outcome, feed, chunk, before)
                for reject in outcome.rejects:
                    assert rejects is not None
                    name = feed.get_input_name(chunk.part)
                    rejects.add(name, before + reject.index + 1, reject.step, reject.cause, reject.text)
                # Large items or results count as slow ones, which caps the bytes in flight. An accumulator may be
                # as large for one item as for many.
                bulk = (chunk.weight + (outcome.size if results_grow() else 0)) / _BYTES_PER_CHUNK
                pace.record(outcome.items, max(outcome.seconds, bulk * pace.seconds))
                done[chunk.part] += outcome.items
                if bar is not None:
                    bar.set_postfix_str(f"{done.total():,} items", refresh=False)
                    bar.update(chunk.progress())
                yield chunk, before, outcome
        feed.require_unchanged()


def _close_in_owner(close_pool: Callable[[], None], owner_pid: int) -> None:
    """A forked child inherits the finalizer, and must not end its parent's workers."""
    if os.getpid() == owner_pid:
        close_pool()


def _open_rejects(output: Output | None, feed: Feed) -> AbstractContextManager[RejectsWriter | None]:
    return nullcontext() if output is None else RejectsWriter(output, feed.files)


def _require_no_fault(outcome: Outcome, feed: Feed, chunk: Chunk, records_before: int) -> None:
    if outcome.fault is not None:
        raise feed.error(chunk.part, records_before + outcome.items + 1, outcome.fault.rstrip("."))
