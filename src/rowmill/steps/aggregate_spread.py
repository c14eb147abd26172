"""`aggregate` on a cluster. Each worker groups its own batches, and if much is left they exchange it by key."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from rowmill.columns import without
from rowmill.errors import InputError, first_line
from rowmill.protocols import Cluster, Output, Run, Send, Sink, Staging, Step
from rowmill.steps.aggregate_groups import PLACE, Grouper
from rowmill.storage.hashing import hash_rows
from rowmill.storage.parked import Parked
from rowmill.storage.spool import Spool

# Up to this many rows of partial results, the driver is quicker than a shuffle.
MANY_ROWS = 500_000
_SOURCE_BYTES = 64 << 20
# Some partial results, each with the place of its first row among all.
_Source = list[tuple[Parked, int]]


class Partials(Output, Sink):
    """Partial results go the way of an output's rows: workers encode each batch, and the driver gets them in order."""

    is_listed = False

    def __init__(
        self, step: Step, first: Grouper | None, second: Grouper, run: Run, in_driver: Callable[[pl.DataFrame], None]
    ) -> None:
        """Without `first`, the rows themselves are the partial results. `in_driver` takes them if they are few."""
        self._first, self._second, self._run, self._in_driver = first, second, run, in_driver
        self._step, self._position, self._output = str(step), run.position, step.outputs[0]
        self._parked: list[Parked] = []

    def __str__(self) -> str:
        return self._step

    @property
    def target(self) -> str:
        return f"the groups of step {self._position + 1}"

    def open_sink(self, schema: pl.Schema, staging: Staging | None) -> Sink:
        return self

    def encoder_on(self, cluster: Cluster) -> Callable[[pl.DataFrame], Any]:
        return partial(_partial_result, self._step, self._first, cluster.scratch() if self._second.by else None)

    def append(self, encoded: Parked | pl.DataFrame) -> None:
        if isinstance(encoded, Parked):
            self._parked.append(encoded)
        else:
            self._in_driver(encoded)

    def finish(self, in_driver: Callable[[], None]) -> None:
        """Writes the groups, or has the driver finish them."""
        cluster = self._run.cluster
        assert cluster is not None
        if sum(parked.height for parked in self._parked) <= MANY_ROWS:
            for parked in self._parked:
                cluster.count_bytes(parked.size)
                self._in_driver(parked.read())
            in_driver()
            return
        most = min(_SOURCE_BYTES, (cluster.memory or 1 << 40) // 64)
        size = min(most, sum(parked.size for parked in self._parked) // cluster.workers + 1)
        starts = itertools.accumulate((parked.height for parked in self._parked), initial=0)
        offsets = itertools.accumulate((parked.size for parked in self._parked), initial=0)
        sources: dict[int, _Source] = {}
        for parked, start, offset in zip(self._parked, starts, offsets, strict=False):
            sources.setdefault(offset // size, []).append((parked, start))
        groups = Spool(self._run.scratch(), self._run.limit_memory() // 4)
        split, combine = partial(_split, self._second), partial(_combine, self._step, self._second)
        for some in cluster.shuffle(list(sources.values()), split, combine):
            groups.add(some)
        for rows in groups.sorted([PLACE]):
            self._run.write(self._output, self._second.for_output(rows))


@dataclass(frozen=True)
class Spread(Send):
    output: Partials
    finish_in_driver: Callable[[], None]

    def finish(self) -> None:
        self.output.finish(self.finish_in_driver)


@contextmanager
def naming(step: object) -> Iterator[None]:
    try:
        yield
    except pl.exceptions.PolarsError as error:
        raise InputError(f"In {step}: {first_line(error)}") from error


def _partial_result(step: str, first: Grouper | None, folder: Path | None, rows: pl.DataFrame) -> Parked | pl.DataFrame:
    if first is not None:
        with naming(step):
            groups = first.groups(first.reduced(rows, 0).lazy())
            rows = without((groups.sort(PLACE) if first.by else groups).collect(engine="in-memory"), [PLACE])
    return rows if folder is None else Parked.of(rows, folder)


def _split(grouper: Grouper, source: _Source, pieces: int) -> list[pl.DataFrame]:
    rows = pl.concat([grouper.reduced(parked.read(), start) for parked, start in source], rechunk=True)
    shares = (hash_rows([rows[name] for name in grouper.by], rows.height) % np.uint64(pieces)).astype(np.uint16)
    chosen = np.split(np.argsort(shares, kind="stable"), np.cumsum(np.bincount(shares, minlength=pieces))[:-1])
    return [rows[places] for places in chosen]


def _combine(step: str, grouper: Grouper, pieces: Sequence[pl.DataFrame]) -> pl.DataFrame:
    with naming(step):
        return grouper.groups(pl.concat(pieces, rechunk=True).lazy()).collect(engine="in-memory")
