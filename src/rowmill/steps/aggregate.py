"""Groups the rows that reach a step, and writes the groups when the input ends."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import polars as pl

from rowmill.columns import HIDDEN, ROW, Columns, Names, as_names, set_columns
from rowmill.connectors.api import PathLike, as_output
from rowmill.engine.expression_checks import Checked
from rowmill.errors import JobError
from rowmill.protocols import Kind, Needs, Operator, Outlet, Output, Run, Step
from rowmill.steps.aggregate_groups import PLACE, Grouper
from rowmill.steps.aggregate_spread import Partials, Spread, naming
from rowmill.steps.aggregate_sums import ExactSums
from rowmill.steps.arithmetic import rewrite_arithmetic
from rowmill.steps.expressions import RowExpression
from rowmill.storage.spool import Spool
from rowmill.storage.streaming import FedQuery

_PARTITION = HIDDEN + "partition"
_GROUPS_IN_A_FILE = 1 << 18
# Polars folds these as rows come. For a median and the like it would hold all rows, whatever the memory budget.
_FOLDED = {"Sum", "Mean", "Min", "Max", "Count", "First", "Last", "Std", "Var"}
# Folded, these would break a tie in a way that depends on the batches.
_BREAK_TIES = {"MaxBy", "MinBy", "ArgMax", "ArgMin"}


@dataclass(frozen=True, eq=False)
class Aggregate(Step):
    output: Output
    by: tuple[str, ...]
    expressions: Mapping[str, pl.Expr]

    def __str__(self) -> str:
        return f"aggregate({self.output.name}{', by ' if self.by else ''}{', '.join(self.by)})"

    @property
    def outputs(self) -> Sequence[Output]:
        return (self.output,)

    @property
    def passes_rows(self) -> bool:
        return True

    @property
    def needs_end(self) -> bool:
        return True

    def open(self, columns: Columns, run: Run) -> Sequence[Operator]:
        checked = [Checked(expression.alias(name), columns) for name, expression in self.expressions.items()]
        grouper = _grouper(self, columns, checked)
        empty = grouper.reduced(columns.schema.to_frame(), 0)
        run.declare(self.output, grouper.for_output(grouper.groups(empty.lazy()).collect()).schema)
        # With no groups to share out, streaming is the only way to spare memory.
        folds = all(_folds(one, columns.schema) if self.by else not one.operations & _BREAK_TIES for one in checked)
        operators: list[Operator]
        if run.cluster and (halves := grouper.in_two(empty)):
            partial = halves[0].groups(empty.lazy()).collect()
            operators = _spread(self, *halves, _Group(self, halves[1], partial, True, run), columns, run)
        elif run.cluster and self.by:
            operators = _spread(self, None, grouper, _Group(self, grouper, empty, folds, run), columns, run)
        else:
            operators = [_Group(self, grouper, empty, folds, run)]
        parts = [part for one in checked for part in _row_by_row_parts(one.expression, columns.schema)]
        schema = pl.Schema({**columns.schema, **dict.fromkeys(grouper.widened, pl.Int64())})
        try_rows = _TryRows([RowExpression(part, schema) for part in parts], grouper.widened)
        return [try_rows, *operators] if parts else operators


def _grouper(step: Aggregate, columns: Columns, checked: Sequence[Checked]) -> Grouper:
    by = columns.find_all(step.by)
    for one in checked:
        if not by and not one.expression.meta.is_scalar(schema=columns.schema):
            raise JobError(f"{one.expression.meta.output_name()}= must give one value, as .sum() or .implode() does.")
    needed = list(dict.fromkeys([*by, *(name for one in checked for name in one.reads)]))
    # Polars adds 32-bit numbers in 32 bits, and wraps.
    summed = {name for one in checked if "Sum" in one.operations for name in one.reads} - set(by)
    widened = {name for name in summed if columns.schema[name] in (pl.Int32, pl.UInt32)}
    schema = pl.Schema({**columns.schema, **dict.fromkeys(widened, pl.Int64())})
    sums = ExactSums(str(step), [one.expression for one in checked], schema)
    # _TryRows checks single rows for overflow. In a group, Polars would also check a branch that a row does not take.
    expressions = [
        rewritten
        for expression in sums.expressions
        for rewritten in rewrite_arithmetic(expression, schema, check_row_overflow=False)
    ]
    return Grouper(by, expressions, needed, widened, sums.for_output)


def _spread(
    step: Aggregate, first: Grouper | None, second: Grouper, group: _Group, columns: Columns, run: Run
) -> list[Operator]:
    partials = Partials(step, first, second, run, group.add)
    needed = {name: columns.schema[name] for name in (first or second).needed}
    # A frame of no columns would have no length.
    run.declare(partials, pl.Schema(needed or {ROW: pl.Int64}))
    return [Spread(partials, group.finish)]


def _row_by_row_parts(expression: pl.Expr, schema: pl.Schema) -> Iterator[pl.Expr]:
    """The largest parts that work on single rows and are more than a column, such as a cast inside a mean."""
    expression = expression.meta.undo_aliases()
    if not expression.meta.root_names() or expression.meta.is_column():
        return
    if expression.meta.is_row_separable(schema=schema):
        yield expression
    else:
        for inner in expression.meta.pop(schema=schema):
            yield from _row_by_row_parts(inner, schema)


def _folds(checked: Checked, schema: pl.Schema) -> bool:
    """Whether it is one plain aggregation of values that each row gives by itself."""
    expression = checked.expression.meta.undo_aliases()
    if not expression.meta.is_scalar(schema=schema) or (checked.outermost not in _FOLDED and checked.reads):
        return False
    return all(inner.meta.is_row_separable(schema=schema) for inner in expression.meta.pop(schema=schema))


@dataclass(frozen=True)
class _TryRows(Operator):
    """Makes a row that the expressions fail on a bad row with a record number, before it can spoil a group."""

    parts: Sequence[RowExpression]
    # The columns that the grouper casts to Int64.
    widened: Collection[str]

    def apply(self, rows: pl.DataFrame, outlet: Outlet) -> pl.DataFrame:
        operands = set_columns(rows, [rows[name].cast(pl.Int64) for name in self.widened])
        for part in self.parts:
            part.evaluate(operands)
        return rows


class _Group(Operator):
    kind = Kind.ORDERED

    def __init__(self, step: Aggregate, grouper: Grouper, empty: pl.DataFrame, is_folded: bool, run: Run) -> None:
        """`empty` has the columns that the grouper reads."""
        self._step, self._grouper, self._is_folded, self._run = step, grouper, is_folded, run
        self._by, self._groups, self.needs = grouper.by, grouper.groups, Needs(grouper.needed)
        self._empty = grouper.reduced(empty, 0)
        self._places, self._share = 0, run.limit_memory() // 4
        self._query: FedQuery[Spool] | None = None
        self._rows = Spool(run.scratch(), 2 * self._share)

    def apply(self, rows: pl.DataFrame, outlet: Outlet) -> pl.DataFrame:
        self.add(rows)
        return rows

    def add(self, rows: pl.DataFrame) -> None:
        if rows.height:
            reduced, self._places = self._grouper.reduced(rows, self._places), self._places + rows.height
            self._started().put(reduced) if self._is_folded else self._rows.add(reduced)

    def finish(self) -> None:
        with naming(self._step):
            groups = self._started().result() if self._is_folded else self._group_in_partitions()
            for rows in groups.drain() if self._is_folded or not self._by else groups.sorted([PLACE]):
                self._run.write(self._step.output, self._grouper.for_output(rows))

    def _started(self) -> FedQuery[Spool]:
        if self._query is None:
            groups = Spool(self._run.scratch(), self._share)

            def fold(rows: pl.LazyFrame) -> Spool:
                for batch in (self._groups(rows).sort(PLACE) if self._by else self._groups(rows)).collect_batches():
                    groups.add(batch)
                return groups

            self._query = self._run.enter(FedQuery(self._empty.schema, fold))
        return self._query

    def _group_in_partitions(self) -> Spool:
        """Shares the groups out by hash, so that each share fits in memory."""
        share = self._share
        partitions = [self._rows]
        if self._rows.size >= 2 * share and self._by:
            # Grouping takes several times the rows' own size, if most groups are small.
            partitions = [Spool(self._run.scratch()) for _ in range(2 * self._rows.size // share + 1)]
            number = (pl.struct(self._by).hash() % len(partitions)).alias(_PARTITION)
            for rows in self._rows.drain():
                for (place,), part in (
                    rows.with_columns(number).partition_by(_PARTITION, as_dict=True, include_key=False).items()
                ):
                    partitions[place].add(part)
        groups = Spool(self._run.scratch(), share)
        for partition in partitions:
            rows = pl.concat([self._empty, *partition.drain()], rechunk=True)
            found = self._groups(rows.lazy()).collect(engine="in-memory")
            for part in found.iter_slices(_GROUPS_IN_A_FILE):
                groups.add(part)
        return groups


def aggregate(output: Output | PathLike, by: Names | None = None, **expressions: pl.Expr) -> Step:
    """Writes one row for each group of the rows that reach it, in order of first appearance. Rows go on unchanged.

    Args:
        output: Gets the groups when the input ends.
        by: The columns that make a group. Without them, all rows are one group.
        expressions: A Polars aggregation for each column of the output, as in `total=pl.col("amount").sum()`.
    """
    if wrong := [name for name, expression in expressions.items() if not isinstance(expression, pl.Expr)]:
        raise JobError(f"{wrong[0]}= must be a Polars expression, such as pl.len() or pl.col('a').sum().")
    if not expressions and not by:
        raise JobError("aggregate needs by= or an expression, as in rows=pl.len().")
    return Aggregate(as_output(output), as_names(by), expressions)
