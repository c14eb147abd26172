"""Where `changes` sends the last values of the keys that are gone."""

import polars as pl

from rowmill.feeds.compare import Compare
from rowmill.protocols import DELETE, Output, Run


class Deleted:
    def __init__(self, output: Output, compare: Compare, run: Run) -> None:
        self.output, self._compare = output, compare
        run.declare(output, self.rows(compare.stored.layout.schema.to_frame()).schema)

    def rows(self, stored_rows: pl.DataFrame) -> pl.DataFrame:
        """With this delivery's spelling and, if it has the same columns, their order."""
        rows, delivered = self._compare.rename_to_delivered(stored_rows), list(self._compare.columns.schema)
        rows = rows[:, delivered] if set(delivered) == set(rows.columns) else rows
        return rows.hstack([pl.repeat(True, rows.height, eager=True).alias(DELETE)]) if self.output.deletes else rows
