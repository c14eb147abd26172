"""A batch: some rows on their way through the job, and all that they have produced so far."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Protocol

import polars as pl

from rowmill.columns import HIDDEN
from rowmill.dtypes import concat_losslessly
from rowmill.engine.report import StepReport
from rowmill.protocols import Block, Kind
from rowmill.storage.delivery import RowDigest

if TYPE_CHECKING:
    from rowmill.engine.cargo import Cargo

CAUSE = HIDDEN + "cause"
# The position of the input, which comes before the first step.
INPUT = -1
# The key, in the input's counts, of the rows without any value that its reader skipped.
EMPTY_ROWS = "empty_rows"


@dataclass(frozen=True)
class Origin:
    """The block that a batch came from."""

    block: Block
    # Among all blocks of the push, and its reader's among all readers.
    number: int
    reader: int


@dataclass(frozen=True)
class Sent:
    """Rows on their way to an output."""

    rows: pl.DataFrame
    position: int
    target: str


@dataclass(frozen=True)
class Rejected:
    # With CAUSE.
    rows: pl.DataFrame
    position: int
    fatal: bool = False


@dataclass
class Batch:
    rows: pl.DataFrame
    origin: Origin | None = None
    # How many records its block has. Of a block's pieces, only the first says.
    records: int | None = None
    sent: list[Sent] = field(default_factory=list)
    rejected: list[Rejected] = field(default_factory=list)
    # What the sinks made of `sent`: the target, a digest of the rows and the sink's own data.
    encoded: list[tuple[str, RowDigest, Any]] = field(default_factory=list)
    tallies: dict[int, StepReport] = field(default_factory=dict)
    # Its block's, until the driver has passed them on. Of a block's pieces, the first has them.
    tombstones: pl.DataFrame | None = None
    key_samples: pl.DataFrame | None = None
    # How many moves of the current stage it has made.
    moves_made: int = 0
    # On a cluster: what of it is not here, but in the shared folder.
    cargo: Cargo | None = None

    def tally(self, position: int) -> StepReport:
        return self.tallies.setdefault(position, StepReport(""))

    def split(self, starts: Sequence[int], order: Sequence[str]) -> list[Batch]:
        """Cuts before these rows. Each piece takes the sent and rejected rows that come before the next one's first."""
        cuts = self.rows[list(starts), list(order)]
        bounds = itertools.pairwise([0, *starts, self.rows.height])
        pieces = [Batch(self.rows[start:end], self.origin, moves_made=self.moves_made) for start, end in bounds]
        pieces[0].records, pieces[0].tallies, pieces[0].tombstones = self.records, self.tallies, self.tombstones
        pieces[0].key_samples = self.key_samples
        for sent in self.sent:
            for piece, rows in zip(pieces, _cut(sent.rows, cuts), strict=True):
                piece.sent += [replace(sent, rows=rows)] if rows.height else []
        for rejected in self.rejected:
            for piece, rows in zip(pieces, _cut(rejected.rows, cuts), strict=True):
                piece.rejected += [replace(rejected, rows=rows)] if rows.height else []
        return pieces

    @classmethod
    def join(cls, pieces: Sequence[Batch]) -> Batch:
        """The reverse of `split`, for pieces that follow each other."""
        if len(pieces) == 1:
            return pieces[0]
        whole = cls(pl.concat([piece.rows for piece in pieces], rechunk=True), pieces[0].origin, pieces[0].records)
        whole.tombstones = pieces[0].tombstones
        whole.key_samples = pieces[0].key_samples
        for piece in pieces:
            whole.sent += piece.sent
            whole.rejected += piece.rejected
            whole.encoded += piece.encoded
            for position, tally in piece.tallies.items():
                whole.tally(position).add(tally)
        return whole


class Move(Protocol):
    """One thing that happens to each batch."""

    @property
    def kind(self) -> Kind: ...

    def __call__(self, batch: Batch) -> list[Batch] | None:
        """Changes the batch, or returns smaller ones that have to make this move instead."""


def in_order(frames: Sequence[pl.DataFrame], order: Sequence[str]) -> pl.DataFrame:
    """Merges frames, each in order, as one row at a time would have reached them. Ties go to the earlier frame.

    A row that was set aside before a fan-out lacks that order column, and so comes before its own children.
    """
    merged = concat_losslessly(frames) if len(frames) > 1 else frames[0]
    if sum(frame.height > 0 for frame in frames) < 2:
        return merged
    return merged.sort([name for name in order if name in merged.columns], maintain_order=True)


def _cut(rows: pl.DataFrame, cuts: pl.DataFrame) -> list[pl.DataFrame]:
    """`cuts` has the order columns of the rows to cut before."""
    places = rows[:, [name for name in cuts.columns if name in rows.columns]]
    is_cut = in_order([cuts.with_columns(is_cut=True), places.with_columns(is_cut=False)], cuts.columns)["is_cut"]
    ends = [place - number for number, place in enumerate(is_cut.arg_true())]
    return [rows.slice(start, end - start) for start, end in itertools.pairwise([0, *ends, rows.height])]
