"""The user's Python functions as steps."""

import copy
from abc import abstractmethod
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import polars as pl

from rowmill.columns import HIDDEN, Columns, hidden, visible
from rowmill.dtypes import parse_type
from rowmill.engine.conform import ANY_LIST, Conformed
from rowmill.engine.function_identity import describe_function
from rowmill.engine.route import MAX_CELLS
from rowmill.errors import JobError, WorkerDiedError, WorkerError
from rowmill.protocols import Cluster, Kind, Operator, Outlet, Resident, Run, Step
from rowmill.runners.chunks import Pace, results_in_order
from rowmill.runners.failures import name_of
from rowmill.steps.functions_calls import Call, Results, call_on_batch, call_on_rows
from rowmill.steps.functions_spread import KEEPS_STATE, Copies, Function, require_bad_here_too

Row = dict[str, Any]
# A chunk's dicts should stay in the processor's cache, yet be worth a trip to another process.
_CELLS_PER_CHUNK = 64_000
_SECONDS_PER_CHUNK = 0.05
_ROWS_BEFORE_FAN_OUT_IS_KNOWN = 256
# Finding one such row takes seconds.
_MOST_DEADLY_ROWS = 10


def map_rows(fn: Callable[[Row], Any], returns: Mapping[str, Any] | None = None, *, keep: bool | None = None) -> Step:
    """A step that calls a Python function on each row.

    Args:
        fn: Takes the row as a dict. Returns the dict that replaces it, a list of dicts, or None to drop it.
        returns: The types of the result's columns, as in `read(types=)`. It may leave out those that the row had.
            By default, the first results tell.
        keep: True adds the result to the row. False says that `returns` leaves no column out.
    """
    return MapFunction(fn, _declared(fn, returns), keep, per_row=True)


def map_batches(
    fn: Callable[[pl.DataFrame], Any], returns: Mapping[str, Any] | None = None, *, keep: bool | None = None
) -> Step:
    """A step that calls a Python function on each batch. A row's result must not depend on the rows beside it.

    Args:
        fn: Takes a Polars frame. Returns the Polars, pandas or Arrow table that replaces it, row for row.
        returns: The types of the result's columns, as in `read(types=)`. It may leave out those that the batch had.
            By default, the first results tell.
        keep: True adds the result to the batch. False says that `returns` leaves no column out.
    """
    return MapFunction(fn, _declared(fn, returns), keep, per_row=False)


def _declared(function: object, returns: Mapping[str, Any] | None) -> pl.Schema | None:
    if not callable(function):
        raise JobError(f"The step needs a function, not {type(function).__name__}.")
    if returns is None:
        return None
    if not isinstance(returns, Mapping) or not all(isinstance(name, str) and HIDDEN not in name for name in returns):
        raise JobError('returns= maps the names of the result\'s columns to types, as in returns={"score": float}.')
    return pl.Schema({name: parse_type(wanted) for name, wanted in returns.items()})


@dataclass(frozen=True, eq=False)
class MapFunction(Step):
    function: Callable[[Any], Any]
    returns: pl.Schema | None
    keep: bool | None
    per_row: bool
    is_saved = True
    calls_python = True

    def __str__(self) -> str:
        return f"{'map_rows' if self.per_row else 'map_batches'}({name_of(self.function)})"

    @property
    def fingerprint(self) -> str:
        return f"{self.per_row} {self.keep} {self.returns} {describe_function(self.function)}"

    def open(self, columns: Columns, run: Run) -> Sequence[Operator]:
        operator = (_MapRows if self.per_row else _MapBatches)(self, columns, run)
        if self.returns is None:
            return [operator]
        may_pass_more = self.keep is None and not set(columns.schema) <= set(self.returns)
        # Under a condition every column stays anyway, for the other rows.
        if (may_pass_more and not run.steps[run.position].guarded) or ANY_LIST in self.returns.values():
            operator.declared = self.returns
            return [operator]
        schema = pl.Schema({**columns.schema, **self.returns}) if self.keep or may_pass_more else self.returns
        return [Conformed(operator, schema, self.returns)]


class _Map(Operator, Resident):
    """Cuts a batch into chunks, so that even a small input keeps every process busy. Its results are variants."""

    settled = False

    def __init__(self, step: MapFunction, columns: Columns, run: Run) -> None:
        self._step, self._run, self._position = str(step), run, run.position
        # With .parallel, the user has said that the function needs no state.
        self._is_watched, self._is_sent, self._batches = bool(run.cluster) and not run.parallel, False, 0
        call = Call(step.function, bool(step.keep), run.keeps_rejects)
        self._function: Function | Copies = Function(call, self._is_watched)
        if run.cluster:
            run.watch_rejects(self._check_rejects)
        self._task = call_on_rows if step.per_row else call_on_batch
        self._pool = run.processes() if run.parallel and not run.cluster else None
        self._shared = self._pool.share(self._call) if self._pool else None
        self._deadly_rows = 0
        # In the driver, a function that keeps state sees the rows in order and from one thread.
        self.kind = Kind.PURE if self._pool or run.cluster else Kind.ORDERED
        self.sets, self.untyped = list(columns.schema), list(columns.untyped)

    @property
    def _call(self) -> Call:
        return self._function.call

    def for_workers(self, cluster: Cluster) -> object:
        self._is_sent, sent = True, copy.copy(self)
        sent._batches = 0
        return sent

    def stage(self) -> None:
        if self._is_watched and self._is_sent and self._run.cluster:
            self._run.cluster.on_each(_Map._require_unchanged, self)

    def _require_unchanged(self, *, only_own: bool = False) -> None:
        assert isinstance(self._function, Copies)
        self._function.require_unchanged(self._step, only_own=only_own)

    def _watch(self) -> None:
        """After batches 1, 2, 4 and so on, since the function may hold a large model. `stage` has the last word."""
        self._batches += 1
        if not self._is_watched or self._batches & (self._batches - 1):
            return
        if isinstance(self._function, Copies):
            self._require_unchanged(only_own=True)
        elif not self._is_sent and self._function.has_changed():
            self.kind, self._is_watched = Kind.ORDERED, False
            self._run.notice(f"{self._step} {KEEPS_STATE}. It stays in the driver; .parallel(1) spreads it anyway.")

    def _check_rejects(self, position: int, rows: pl.DataFrame) -> None:
        if position == self._position and self._is_sent:
            require_bad_here_too(self._step, self._call, self._task, rows)

    @abstractmethod
    def _chunks(self, height: int) -> Iterator[range]:
        """The rows of each call, in order."""

    def _note(self, chunk: range, results: Results) -> None:
        """Learns from a chunk."""

    def apply(self, rows: pl.DataFrame, outlet: Outlet) -> pl.DataFrame:
        parts = [hidden(rows).clear()]
        causes: dict[int, str] = {}
        with closing(self._results(visible(rows), rows.height)) as all_results:
            for chunk, results in all_results:
                causes |= {chunk.start + place: cause for place, cause in results.causes.items()}
                if results.parents:
                    parts.append(results.beside(rows[chunk.start : chunk.stop]))
                if causes and not self._call.goes_on:
                    break
        if rows.height:
            self._watch()
        if causes:
            places = sorted(causes)
            outlet.reject(rows[places], pl.Series([causes[place] for place in places]))
        return pl.concat(parts, how="diagonal")

    def _results(self, rows: pl.DataFrame, height: int) -> Generator[tuple[range, Results]]:
        pool = self._pool
        if pool is None:
            for chunk in self._chunks(height):
                results = self._task(self._call, rows[chunk.start : chunk.stop], len(chunk))
                self._note(chunk, results)
                yield chunk, results
            return
        outcomes = results_in_order(
            pool,
            lambda chunk: pool.submit(self._task, self._shared, rows[chunk.start : chunk.stop], len(chunk)),
            self._chunks(height),
            lambda chunk: [chunk[: len(chunk) // 2], chunk[len(chunk) // 2 :]] if len(chunk) > 1 else [],
        )
        with closing(outcomes):
            for chunk, outcome in outcomes:
                if not isinstance(outcome, WorkerDiedError):
                    self._note(chunk, outcome)
                    yield chunk, outcome
                elif self._deadly_rows < _MOST_DEADLY_ROWS:
                    self._deadly_rows += 1
                    yield chunk, Results(pl.DataFrame(), (), {0: f"{outcome}, and again when the row was retried"})
                else:
                    raise WorkerError(f"{self._step} has crashed on more than {_MOST_DEADLY_ROWS} rows: {outcome}.")


class _MapBatches(_Map):
    passes_batches = True

    def _chunks(self, height: int) -> Iterator[range]:
        size = max(-(-height // (self._pool.workers if self._pool else 1)), 1)
        return (range(height)[start : start + size] for start in range(0, height, size))


class _MapRows(_Map):
    fans_out = True

    def __init__(self, step: MapFunction, columns: Columns, run: Run) -> None:
        super().__init__(step, columns, run)
        self._width = max(len(columns.schema), 1)
        self._pace = Pace(_SECONDS_PER_CHUNK, most=max(_CELLS_PER_CHUNK // self._width, 64))
        self._cells_per_row: float | None = None

    def apply(self, rows: pl.DataFrame, outlet: Outlet) -> pl.DataFrame:
        if self._cells_per_row is not None:
            outlet.reserve(int(rows.height * self._cells_per_row))
        elif rows.height > _ROWS_BEFORE_FAN_OUT_IS_KNOWN:
            outlet.reserve(4 * MAX_CELLS)
        return super().apply(rows, outlet)

    def _chunks(self, height: int) -> Iterator[range]:
        start = 0
        while start < height:
            yield (chunk := range(start, min(start + self._pace.items, height)))
            start = chunk.stop

    def _note(self, chunk: range, results: Results) -> None:
        self._pace.record(len(chunk), results.seconds)
        self._cells_per_row = len(results.parents) * (results.rows.width + len(results.unchanged)) / len(chunk)
