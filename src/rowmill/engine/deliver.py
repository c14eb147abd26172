"""The last move of every batch: its bad rows are reported and its output is appended."""

from collections.abc import Sequence
from dataclasses import dataclass

import polars as pl

from rowmill.columns import HIDDEN, ROW
from rowmill.connectors.text_sink import format_rows_as_json
from rowmill.engine.batch import CAUSE, INPUT, Batch, Rejected, in_order
from rowmill.engine.context import Context
from rowmill.engine.job import Job
from rowmill.engine.ledger import places_in_block
from rowmill.engine.rejects import enforce_max_rejects
from rowmill.errors import BadRowError
from rowmill.protocols import Kind

REJECTS = pl.Schema({"file": pl.String, "record": pl.Int64, "step": pl.String, "cause": pl.String, "text": pl.String})
_POSITION = HIDDEN + "position"


@dataclass(frozen=True)
class Deliver:
    job: Job
    context: Context
    order: Sequence[str]
    kind = Kind.ORDERED

    def __call__(self, batch: Batch) -> None:
        if batch.rejected:
            self._reject(batch)
        for target, digest, encoded in batch.encoded:
            self.context.outputs.append(target, digest, encoded)
        for position, tally in batch.tallies.items():
            self.context.report.add_tally(position, tally)

    def _reject(self, batch: Batch) -> None:
        if ending := [bad for bad in batch.rejected if bad.fatal or self.job.rejects is None]:
            first = in_order([self._facts(bad) for bad in ending], self.order).row(0, named=True)
            file, record = self._locate(batch, first[ROW])
            step = "" if first[_POSITION] == INPUT else f"in {self._step_name(first[_POSITION])}: "
            raise BadRowError(f"{file}, record {record}: {step}{first[CAUSE].rstrip('.')}.", file, record)
        assert self.job.rejects is not None
        frames = []
        for bad in batch.rejected:
            for watcher in self.context.reject_watchers:
                watcher(bad.position, bad.rows)
            step = "input" if bad.position == INPUT else self._step_name(bad.position)
            frames.append(self._facts(bad).with_columns(step=pl.lit(step), text=_texts(batch, bad)))
        rows = in_order(frames, self.order)
        rows = rows.with_columns(**self._places(batch, rows[ROW]), cause=CAUSE)
        self.context.write(self.job.rejects, rows.select(REJECTS.names()))
        self.context.report.add_rejects(rows.select(REJECTS.names()))
        enforce_max_rejects(self.job, self.context.report, is_final=False)

    def _places(self, batch: Batch, rows: pl.Series) -> dict[str, pl.Series | pl.Expr]:
        if batch.origin and not batch.origin.block.locates:  # All are of one block, so they count on from the first.
            file, record = self._locate(batch, rows[0])
            return {"file": pl.lit(file), "record": rows - rows[0] + record}
        files, records = zip(*(self._locate(batch, row) for row in rows), strict=True)
        return {"file": pl.Series(files), "record": pl.Series(records)}

    def _locate(self, batch: Batch, row: int) -> tuple[str, int]:
        if batch.origin and batch.origin.block.locates:
            return batch.origin.block.locate(places_in_block(row))
        return self.context.ledger.locate(row)

    def _facts(self, bad: Rejected) -> pl.DataFrame:
        order = [name for name in self.order if name in bad.rows.columns]
        return bad.rows.select(*order, CAUSE, pl.lit(bad.position).alias(_POSITION))

    def _step_name(self, position: int) -> str:
        return f"step {position + 1}, {self.context.report.steps[position].name}"


def _texts(batch: Batch, bad: Rejected) -> pl.Series:
    """The records as the input spelled them or, if it was not text or is no longer at hand, the rows as JSON."""
    texts = batch.origin.block.texts(places_in_block(bad.rows[ROW]).to_list()) if batch.origin else None
    if texts is None:
        texts = format_rows_as_json(bad.rows)
    return pl.Series(texts, dtype=pl.String)
