"""Batches in a file: for each, a line of JSON, then its frames in Arrow's format."""

import json
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import IO, Any

import polars as pl

from rowmill.engine.batch import Batch, Rejected, Sent
from rowmill.engine.job import Job
from rowmill.engine.report import StepReport
from rowmill.errors import JobError, first_line


class BatchFile:
    def __init__(self, file: IO[bytes], job: Job) -> None:
        self._file = file
        # An output is saved as its place in the job, since its target may be an address in memory.
        self._targets = dict(enumerate(output.target for output in job.outputs()))
        self._places = {target: place for place, target in self._targets.items()}

    def write(self, batch: Batch) -> None:
        frames = [batch.rows, *(part.rows for part in batch.sent), *(part.rows for part in batch.rejected)]
        try:
            # Polars locks a frame while it writes, which would deadlock with a worker that has the same one.
            pieces = [frame.clone().write_ipc_stream(None, compression="lz4").getbuffer() for frame in frames]
        except pl.exceptions.PolarsError as error:
            raise JobError(f"The rows cannot be saved in a checkpoint: {first_line(error)}") from error
        head = {
            "block": batch.origin and batch.origin.number,
            "records": batch.records,
            "sent": [(sent.position, self._places.get(sent.target, sent.target)) for sent in batch.sent],
            "rejected": [(bad.position, bad.fatal) for bad in batch.rejected],
            "tallies": [(position, _to_json(tally)) for position, tally in batch.tallies.items()],
            "sizes": list(map(len, pieces)),
        }
        self._file.writelines([json.dumps(head).encode(), b"\n", *pieces])
        self._file.flush()

    def read(self) -> Iterator[tuple[int | None, Batch]]:
        """Each batch, after the number of its block."""
        while line := self._file.readline():
            head = json.loads(line)
            frames = (pl.read_ipc_stream(self._file.read(size)) for size in head["sizes"])
            batch = Batch(next(frames), records=head["records"])
            batch.sent = [
                Sent(next(frames), position, self._targets.get(place, place)) for position, place in head["sent"]
            ]
            batch.rejected = [Rejected(next(frames), position, fatal) for position, fatal in head["rejected"]]
            batch.tallies = {position: _from_json(*tally) for position, tally in head["tallies"]}
            yield head["block"], batch

    def close(self) -> None:
        with suppress(OSError):  # A write that failed has been reported.
            self._file.close()


def _to_json(tally: StepReport) -> list[Any]:
    breakdowns = {title: list(rows.items()) for title, rows in tally.breakdowns.items()}
    return [tally.rows_in, tally.rows_out, tally.rejects, tally.counts, breakdowns]


def _from_json(rows_in: int, rows_out: int, rejects: int, counts: Any, breakdowns: Any) -> StepReport:
    broken_down = {title: Counter(dict(rows)) for title, rows in breakdowns.items()}
    return StepReport("", rows_in, rows_out, rejects, counts=Counter(counts), breakdowns=broken_down)
