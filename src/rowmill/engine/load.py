"""A whole input at once, for the data that a step searches or joins. The first bad row raises BadRowError."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import polars as pl

from rowmill.columns import Columns, visible
from rowmill.connectors.api import as_source
from rowmill.engine.job import Job, PushOptions, Rule
from rowmill.engine.run import push
from rowmill.protocols import Kind, Operator, Outlet, Output, Run, Step


@dataclass(eq=False)
class _Take(Step, Operator):
    take: Callable[[pl.DataFrame], None]
    kind = Kind.ORDERED

    def __str__(self) -> str:
        return "load"

    def open(self, columns: Columns, run: Run) -> Sequence[Operator]:
        self.columns = columns
        return [self]

    def apply(self, rows: pl.DataFrame, outlet: Outlet) -> pl.DataFrame:
        self.take(visible(rows))
        return rows.clear()


def load_into(target: Output | Callable[[pl.DataFrame], None], data: Any, workers: int | None = None) -> Columns:
    """A function is given an empty frame, then each batch in order."""
    step = _Take(lambda rows: None) if isinstance(target, Output) else _Take(target)
    job = Job(rules=(Rule(None, (target, step) if isinstance(target, Output) else (step,)),))
    push(job, [as_source(data)], PushOptions(workers=workers))
    return step.columns


def load(data: Any, workers: int | None = None) -> tuple[pl.DataFrame, Columns]:
    frames: list[pl.DataFrame] = []
    columns = load_into(frames.append, data, workers)
    return pl.concat(frames), columns
