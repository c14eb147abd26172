"""Blocks that several readers share."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl
from numpy.typing import NDArray

from rowmill.columns import ROW, escape_name
from rowmill.protocols import Block, Parsed, Unreadable

_BLOCK_BYTES = 8 << 20
_BLOCK_ROWS = 1 << 17


def numbered(frame: pl.DataFrame, places: Sequence[int] | NDArray[np.int64] | None = None) -> pl.DataFrame:
    """The frame with ROW: the given places in the block, or all from 0."""
    column = pl.Series(ROW, np.arange(frame.height) if places is None else places, pl.Int64)
    return frame.hstack([column]) if frame.width else column.to_frame()


def unreadable(
    places: Sequence[int] | NDArray[np.int64], causes: str | Sequence[str] | pl.Series, fatal: bool = False
) -> Unreadable:
    cause = causes if isinstance(causes, str | pl.Series) else pl.Series(causes, dtype=pl.String)
    return Unreadable(numbered(pl.DataFrame(), places), cause, fatal)


def ending_in_fault(parsed: Parsed, cause: str) -> Parsed:
    """With one more record, at which the input stops making sense."""
    return Parsed(parsed.rows, [*parsed.unreadable, unreadable([parsed.records], cause, fatal=True)])


@dataclass
class FrameBlock(Block):
    frame: pl.DataFrame
    size: int = 0

    def read(self) -> Parsed:
        return Parsed(numbered(self.frame))


@dataclass
class EmptyRowsBlock(Block):
    """Reports rows without any value, which a reader has skipped."""

    schema: pl.Schema
    row_count: int
    size: int = 0

    def read(self) -> Parsed:
        return Parsed(numbered(self.schema.to_frame()), empty_row_count=self.row_count)


@dataclass
class FaultBlock(Block):
    """Stands for the record at which an input stops making sense, so that the error gets its number."""

    schema: pl.Schema
    cause: str

    def read(self) -> Parsed:
        return ending_in_fault(Parsed(numbered(self.schema.to_frame())), self.cause)


def _spelled_size(frame: pl.DataFrame) -> int:
    """Polars counts a text once however many rows share it, and an output spells it for each."""
    columns = (escape_name(column) for column in frame.get_columns() if column.dtype == pl.String)
    texts = (column.str.len_bytes().cast(pl.Int64).sum() for column in columns)
    return int(max(frame.estimated_size(), sum(texts)))


def frame_blocks(frames: Iterable[pl.DataFrame], rows: int | None, total: int) -> Iterator[FrameBlock]:
    """Slices of the frames. `total` is the input's number of rows, or 0 if unknown."""
    for frame in frames:
        by_size = max(int(_BLOCK_BYTES * frame.height / max(_spelled_size(frame), 1)), 1)
        shared_out = max(total // 8, 4096) if total else _BLOCK_ROWS
        for piece in frame.iter_slices(rows or min(by_size, shared_out, _BLOCK_ROWS)):
            yield FrameBlock(piece, piece.height)
