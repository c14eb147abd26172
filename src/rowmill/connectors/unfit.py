"""Rows that an output cannot hold, such as text too long for its field. They are bad rows, and never cut to fit."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import polars as pl

from rowmill.columns import Columns
from rowmill.connectors.tombstones import open_tombstone_deletes
from rowmill.errors import OutputError
from rowmill.protocols import Operator, Outlet, Output, Run

# Gives a cause for each unfit row and null for the others, or None if all fit.
Check = Callable[[pl.DataFrame], pl.Series | None]


class CheckedOutput(Output):
    @property
    def may_reject_rows(self) -> bool:
        return True

    @abstractmethod
    def check(self, schema: pl.Schema) -> Check | None:
        """The test for rows with these columns, or None if any such row fits."""

    def add_file_metadata(self, columns: Columns) -> Output:
        """Return the output that writes these columns, if its format depends on where they were read from."""
        return self

    def open(self, columns: Columns, run: Run) -> Sequence[Operator]:
        send = Output.open(self.add_file_metadata(columns), columns, run)
        names = columns.find_all(self.columns) or list(columns.schema)
        check = self.check(pl.Schema({name: columns.schema[name] for name in names}))
        operators = [_RejectUnfit(check), *send] if check else [*send]
        return [*open_tombstone_deletes(self, columns, run), *operators] if self.is_keyed else operators


@dataclass(frozen=True)
class _RejectUnfit(Operator):
    check: Check

    def apply(self, rows: pl.DataFrame, outlet: Outlet) -> pl.DataFrame:
        causes = self.check(rows)
        if causes is None:
            return rows
        outlet.reject(rows.filter(causes.is_not_null()), causes.drop_nulls())
        return rows.filter(causes.is_null())


def where(unfit: pl.Series, cause: str) -> pl.Series | None:
    return pl.select(pl.when(unfit).then(pl.lit(cause))).to_series() if unfit.any() else None


def first_cause(causes: Iterable[pl.Series | None]) -> pl.Series | None:
    found = [cause for cause in causes if cause is not None]
    return pl.select(pl.coalesce(found)).to_series() if found else None


def refuse_unfit(causes: pl.Series | None, output: str) -> None:
    """For rows that reach a sink from elsewhere than its own step, such as groups and deleted keys."""
    if causes is not None:
        raise OutputError(f"Cannot write {output}: {causes.drop_nulls()[0]}.")
