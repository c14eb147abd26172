"""Fixes the schema after a function that did not declare one, from its results for the first rows that reach it."""

import base64
import copy
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

import polars as pl

from rowmill.columns import TAKEN, Columns, hidden
from rowmill.engine.batch import Batch
from rowmill.engine.conform import Conformed, TypesSeen, as_variants
from rowmill.engine.context import Context
from rowmill.engine.held import Held, Idle
from rowmill.engine.route import Node
from rowmill.protocols import Operator, Outlet
from rowmill.storage.spool import Spool

# Counted in rows, so that the schema does not depend on the batch size. A column of nulls makes it look further.
_ROWS_TO_SEE = (1000, 10_000)
_MOST_ROWS_TO_SEE = 100_000


@dataclass
class _Recorder(Operator):
    """Keeps an operator's results, which can join their batch only once their types are known."""

    operator: Operator
    results: list[pl.DataFrame] = field(default_factory=list)

    def apply(self, rows: pl.DataFrame, outlet: Outlet) -> pl.DataFrame:
        self.results.append(as_variants(self.operator.apply(rows, outlet)))
        return rows


@dataclass
class _Recording(Operator):
    results: pl.DataFrame

    def apply(self, rows: pl.DataFrame, outlet: Outlet) -> pl.DataFrame:
        return self.results


class Settling:
    """Applies a node's operator in the driver until `schema` is known. It is None if the function gave no row."""

    def __init__(self, node: Node, batches: Iterator[Batch], spool: Spool, waiting: Callable[[], None]) -> None:
        # The batch with a bad row that ends the run, if one came up.
        self.failed: Batch | None = None
        self._node, self._batches = node, batches
        self._types, self._has_results = TypesSeen(), False
        # The batches that the operator has seen, each with its results.
        self._held = Held(spool)
        self._waiting: list[Batch] = []
        self._look(waiting)
        self.schema = self._types.schema if self._has_results else None

    def batches(self, settled: Node) -> Iterator[Batch]:
        """The whole stream again, for a stage whose first move is the settled node. Those that made it skip it."""
        assert isinstance(settled.operator, Conformed)
        replaying = copy.copy(settled)
        for batch, (results,) in self._held.release():
            replaying.operator = replace(settled.operator, operator=_Recording(results))
            replaying(batch)
            yield replace(batch, moves_made=1)
        while self._waiting:
            yield self._waiting.pop()
        yield from self._batches

    def _look(self, waiting: Callable[[], None]) -> None:
        seen = 0
        for enough in itertools.chain(_ROWS_TO_SEE, itertools.count(_MOST_ROWS_TO_SEE, _MOST_ROWS_TO_SEE)):
            while seen < enough:
                batch = self._waiting.pop() if self._waiting else next(self._batches, None)
                if batch is None or (isinstance(batch, Idle) and self._has_results):
                    return
                if isinstance(batch, Idle):
                    waiting()
                    continue
                seen += self._apply(batch, enough - seen)
                if self.failed:
                    return
            if self._has_results and (self._types.is_complete or enough >= _MOST_ROWS_TO_SEE):
                return

    def _apply(self, batch: Batch, most: int) -> int:
        """Applies the operator to the batch if it has no more than `most` rows for it. Returns how many it had."""
        node, rows, recorder = self._node, batch.rows, _Recorder(self._node.operator)
        places = rows[TAKEN].arg_true() if node.placed.guarded else range(rows.height)
        recording = copy.copy(node)
        recording.operator, recording.is_first, recording.is_last = recorder, False, False
        if pieces := batch.split([places[most]], node.order) if len(places) > most else recording(batch):
            self._waiting += reversed(pieces)
            return 0
        batch.rows = rows
        results = pl.concat([hidden(rows).clear(), *(part for part in recorder.results if part.height)], how="diagonal")
        self._types.add(results)
        self._has_results |= results.height > 0
        if any(bad.fatal or not node.finds_all_failures for bad in batch.rejected):
            self.failed = batch
        self._held.add(batch, results)
        return len(places)


class CarriedSchema:
    """The schema that a function's first results gave, for later runs on the same columns."""

    def __init__(self, context: Context, read: Columns, position: int) -> None:
        self._carried = context.learned(f"results on {read.schema}", position)

    def get(self) -> pl.Schema | None:
        saved = self._carried.get("arrow")
        return None if saved is None else pl.read_ipc_stream(base64.b64decode(saved)).schema

    def put(self, schema: pl.Schema | None) -> None:
        if schema is not None and pl.Object not in schema.dtypes():
            self._carried["arrow"] = base64.b64encode(schema.to_frame().write_ipc_stream(None).getvalue()).decode()
