"""The step after which a row goes no further."""

from collections.abc import Sequence
from dataclasses import dataclass

import polars as pl

from rowmill.columns import Columns
from rowmill.protocols import Operator, Outlet, Run, Step


@dataclass(frozen=True)
class Stop(Step, Operator):
    stops = True

    def __str__(self) -> str:
        return "stop()"

    def open(self, columns: Columns, run: Run) -> Sequence[Operator]:
        return [self]

    def apply(self, rows: pl.DataFrame, outlet: Outlet) -> pl.DataFrame:
        return rows.clear()


def stop() -> Step:
    """Later steps skip the rows that reach this one."""
    return Stop()
