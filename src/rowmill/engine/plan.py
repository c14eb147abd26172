"""Opens a job's steps in order and checks each against the columns that reach it."""

import copy
import itertools
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import polars as pl

from rowmill.columns import ORDER, ROW, TAKEN, Columns, match_name, visible
from rowmill.engine.conform import ANY_LIST, Conformed
from rowmill.engine.context import Context
from rowmill.engine.job import Job
from rowmill.engine.route import Node, next_order
from rowmill.errors import JobError, MissingColumnError, first_line
from rowmill.protocols import Kind, Operator, Outlet, Placed, RowFailure


class Plan:
    """`nodes` ends at the first operator whose schema is not settled, and grows with each call of `settle`."""

    def __init__(self, job: Job, columns: Columns, context: Context) -> None:
        self.nodes: list[Node] = []
        self.order: tuple[str, ...] = (ROW,)
        self.unopened = deque(job.steps())
        self._job, self._context = job, context
        self._columns = columns
        self._empty = pl.DataFrame(schema={**columns.schema, ROW: pl.Int64})
        # The function that gave no row, so that nobody knows its columns, and whether any row gets past it.
        self._silent: Placed | None = None
        self._rows_go_on = True
        self._private = frozenset[str]()
        for placed in self.unopened:
            with naming(placed):
                context.position = placed.position
                placed.step.begin(context)
        self._open_steps()

    def settle(self, schema: pl.Schema | None) -> Node:
        """Replaces the last node by one that holds its results to the schema, and returns that."""
        node = self.nodes.pop()
        if schema is None:
            self._silent, self._rows_go_on = node.placed, self._rows_go_on and node.placed.guarded
            schema = pl.Schema({**self._columns.schema, **node.operator.likely_columns()})
        declared = node.operator.declared
        if declared is not None:
            open_lists = {name for name in schema if declared.get(name) == ANY_LIST and schema[name] == pl.List}
            declared = pl.Schema({name: (schema if name in open_lists else declared)[name] for name in declared})
            passed = {name for name in schema if name in self._columns.schema and name not in declared}
            kept = {name: dtype for name, dtype in schema.items() if passed and (name in passed or name in declared)}
            schema = pl.Schema({**kept, **declared})
        operator = Conformed(node.operator, schema, declared)
        with naming(node.placed):
            self._add(node.placed, operator, is_first=node.is_first, is_last=True)
        settled = self.nodes[-1]
        self._open_steps()
        return settled

    def _open_steps(self) -> None:
        while self.unopened:
            placed = self.unopened.popleft()
            with naming(placed):
                self._context.position = placed.position
                self._copy_key_columns(placed)
                operators = self._open(placed)
                for operator in operators:
                    self._add(placed, operator, is_first=operator is operators[0], is_last=operator is operators[-1])
            if operators and not operators[-1].settled:
                if (declared := operators[-1].declared) is not None:
                    self._check_ahead(declared)
                return

    def _copy_key_columns(self, placed: Placed) -> None:
        """Let later steps tell whether a function alters their key, and so whether its rejects have valid keys."""
        if not placed.step.calls_python or self._job.rejects is None:
            return
        keys = [match_name(name, self._columns.schema) for later in self.unopened for name in later.step.key_columns]
        copies = {self._columns.name_original(name): name for name in keys if name}
        if missing := {copy: name for copy, name in copies.items() if copy not in self._empty.columns}:
            self._add(replace(placed, guarded=False), CopyColumns(missing))

    def _check_ahead(self, declared: pl.Schema) -> None:
        """Refuses a column that the next steps need and that the last node cannot give, whatever its results."""
        trial = copy.copy(self)
        trial.nodes = list(self.nodes)
        trial.unopened = deque(itertools.takewhile(lambda placed: placed.step.opens_freely, self.unopened))
        try:
            trial.settle(pl.Schema({**self._columns.schema, **declared}))
        except JobError as error:
            # The types of the other columns are not known yet.
            if isinstance(error.__cause__, MissingColumnError):
                raise

    def _open(self, placed: Placed) -> Sequence[Operator]:
        while True:
            try:
                return placed.step.open(self._columns, self._context)
            except JobError as error:
                if self._silent is None:
                    raise
                if isinstance(error, MissingColumnError) and error.column not in self._columns.schema:
                    self._add(replace(placed, guarded=False), _NullColumn(error.column))
                elif self._rows_go_on or placed.step.outputs or placed.step.states:
                    advice = f"No row came from {self._silent}, so its columns are unknown. Declare them with returns=."
                    raise JobError(f"{error} {advice}") from error
                else:
                    return [_NullColumn(TAKEN, pl.Boolean())]

    def _add(self, placed: Placed, operator: Operator, *, is_first: bool = False, is_last: bool = False) -> None:
        if placed.guarded and operator.kind is Kind.BLOCKING:
            raise JobError(
                "It needs all rows, so it cannot stand under a condition. Drop the others first with stop()."
            )
        numbering = f"{ORDER}{len(self.nodes)}" if operator.fans_out or operator.reorders else None
        private = self._private if placed.guarded else frozenset()
        node = Node(operator, placed, self.order, numbering, is_first, is_last, self._job.rejects is not None, private)
        empty, batch = node.check(self._empty)
        self._context.report.steps[placed.position].add(batch.tally(placed.position))
        self.nodes.append(node)
        if not operator.settled:
            return
        self._empty, self.order = empty, next_order(node)

        before, schema = self._columns, visible(self._empty).schema
        node.sets = now_set = {*operator.sets, *(name for name in schema if name not in before.schema)}
        # Under a condition, the other rows still hold the text that was read.
        untyped = (before.untyped | before.untyped_lists) - (set() if placed.guarded else now_set) | {*operator.untyped}
        self._private = private | {name for name in schema if name not in before.schema and placed.guarded}
        set_by = {**before.set_by, **dict.fromkeys(now_set, placed.position)}
        text = frozenset(name for name in untyped if schema.get(name) == pl.String)
        lists = frozenset(name for name in untyped if schema.get(name) == pl.List(pl.String))
        computed = now_set - set(before.schema) if placed.step.calls_python else now_set
        computed_by = {**before.computed_by, **dict.fromkeys(computed, placed.position)}
        self._columns = Columns(schema, text, set_by, lists, computed_by, before.file_metadata)


@dataclass(frozen=True)
class CopyColumns(Operator):
    # The source column of each copy.
    sources: Mapping[str, str]

    def apply(self, rows: pl.DataFrame, outlet: Outlet) -> pl.DataFrame:
        return rows.hstack([rows[source].alias(name) for name, source in self.sources.items()])


@dataclass(frozen=True)
class _NullColumn(Operator):
    """Stands in for a column that a function would have made if any row had reached it."""

    name: str
    dtype: pl.DataType | None = None

    def apply(self, rows: pl.DataFrame, outlet: Outlet) -> pl.DataFrame:
        return rows.with_columns(pl.lit(None, self.dtype).alias(self.name))


@contextmanager
def naming(placed: Placed) -> Iterator[None]:
    try:
        yield
    except (JobError, RowFailure, pl.exceptions.PolarsError) as error:
        message = str(error) if isinstance(error, JobError) else first_line(error)
        raise JobError(f"In {placed}: {message}") from error
