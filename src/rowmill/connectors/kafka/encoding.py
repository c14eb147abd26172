"""Rows as messages."""

from dataclasses import dataclass

import numpy as np
import polars as pl
import pyarrow as pa

from rowmill.connectors.text_sink import encode_csv, encode_json_lines
from rowmill.connectors.unfit import first_cause, where
from rowmill.dtypes import format_as_text
from rowmill.protocols import DELETE

# What a batch of one message holds besides its key and value.
OVERHEAD = 128
# The most bytes that JSON makes of one byte of text, and of a value of a fixed size.
_ESCAPED = 6
_SCALAR = 400


@dataclass(frozen=True)
class Encoder:
    values: tuple[str, ...]
    key: tuple[str, ...]
    # None for JSON.
    sep: str | None
    # The largest batch that the topic takes.
    limit: int
    needs_key: bool

    def __call__(self, rows: pl.DataFrame) -> pl.DataFrame:
        """The binary column "value", and "key" if there is one."""
        value = self._lines(rows[:, list(self.values)], self.sep).alias("value")
        if DELETE in rows.columns:
            value = value.set(rows[DELETE].fill_null(False), None)
        return pl.DataFrame([value, self._key(rows).alias("key")] if self.key else [value])

    def check(self, rows: pl.DataFrame) -> pl.Series | None:
        """Most batches are passed by a bound on their size, and so are encoded only once."""
        has_null_key = self.needs_key and len(self.key) == 1 and rows[self.key[0]].has_nulls()
        largest = sum(_largest(rows[name]) for name in (*self.values, *self.key))
        return self.unfit(self(rows)) if has_null_key or largest + OVERHEAD > self.limit else None

    def unfit(self, messages: pl.DataFrame) -> pl.Series | None:
        room = self.limit - OVERHEAD
        is_large = messages.select(pl.sum_horizontal(pl.all().bin.size()) > room).to_series()
        causes = [where(is_large, f"the message would be larger than the {room:,} bytes that the topic takes")]
        if self.needs_key:
            causes.append(where(messages["key"].is_null(), "the key is null, which a compacted topic does not take"))
        return first_cause(causes)

    def _key(self, rows: pl.DataFrame) -> pl.Series:
        if len(self.key) > 1:
            return self._lines(rows[:, list(self.key)], None)
        column = rows[self.key[0]]
        return column if column.dtype == pl.Binary else format_as_text(column).cast(pl.Binary)

    @staticmethod
    def _lines(rows: pl.DataFrame, sep: str | None) -> pl.Series:
        """Each row as a file would have it, without the line end."""
        if not rows.height:
            return pl.Series(dtype=pl.Binary)
        data = encode_json_lines(rows) if sep is None else encode_csv(rows, sep)
        text = np.frombuffer(data, np.uint8)
        ends = np.flatnonzero(text == ord("\n"))
        if len(ends) > rows.height:  # Some are inside quotes.
            ends = ends[np.searchsorted(np.flatnonzero(text == ord('"')), ends) % 2 == 0]
        # Lines and line ends take turns.
        bounds = np.append(0, np.column_stack([ends, ends + 1]))
        buffers = [None, pa.py_buffer(bounds), pa.py_buffer(data)]
        return pl.Series(pa.Array.from_buffers(pa.large_binary(), 2 * len(ends), buffers)).gather_every(2)


def _largest(column: pl.Series) -> float:
    """A bound on the bytes that one value adds to a message."""
    name = _ESCAPED * len(column.name.encode()) + 8
    if column.dtype == pl.String:
        return name + _ESCAPED * int(column.str.len_bytes().max() or 1)  # type: ignore[arg-type]
    is_fixed = column.dtype.is_numeric() or column.dtype.is_temporal() or column.dtype in (pl.Boolean, pl.Null)
    return name + _SCALAR if is_fixed else float("inf")
