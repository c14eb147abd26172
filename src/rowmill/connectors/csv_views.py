"""Parses and writes large blocks of delimited text with kernels, two or three times as fast as the libraries do.

Each function gives None for what it leaves to the libraries. The results are the same either way.
"""

from typing import NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from rowmill import arrow as pa
from rowmill.connectors import csv_kernels as kernels
from rowmill.connectors import csv_write_kernels
from rowmill.connectors.allowance import allowance
from rowmill.connectors.csv_records import Bytes, Dialect, Records
from rowmill.storage.frames import series_of
from rowmill.storage.text_views import Addresses

_SAME_AS_TEXT = (pl.String, pl.Boolean, pl.Date, pl.Categorical, pl.Enum, pl.Float64, pl.Float32)
_WHOLE = (pl.Int64, pl.Int32, pl.UInt32)


class Split(NamedTuple):
    # Of the records that have the right width.
    rows: pl.DataFrame
    # The end and the width of each line.
    lines: NDArray[np.int64]

    def records(self, data: Bytes) -> Records:
        ends, widths = self.lines.T
        starts = np.append(0, ends[:-1] + 1 + (np.frombuffer(data, np.uint8)[ends[:-1]] == ord("\r")))
        return Records(starts, ends, widths, np.zeros(len(ends), np.bool_), ends[:0]).drop_empty_lines()


class _Text:
    """Keeps the memory alive that `text` points to."""

    def __init__(self, data: Bytes, dialect: Dialect) -> None:
        self._data, self._tail = pa.py_buffer(data), pa.py_buffer(data[-64:].rjust(64) + bytes(80))
        quoted = dialect.quote and b'"' in data
        self.text = kernels.Text(self._data.address, len(data), self._tail.address, ord(dialect.sep), quoted)


def last_record_end(data: Bytes, dialect: Dialect) -> int | None:
    """As in csv_records, if all quotes are by the book."""
    if not (dialect.quote and b'"' in data and allowance.is_spent_by(len(data))):
        return None
    held = _Text(data, dialect)
    return kernels.last_record_end(held.text) or None


def split(data: Bytes, dialect: Dialect, names: tuple[str, ...]) -> Split | None:
    if not (data.endswith(b"\n") and allowance.is_spent_by(len(data))):
        return None
    held = _Text(data, dialect)
    if (line_feeds := count_lines(data)) is None:
        return None
    # A line that turns out not to be a row is written one past the last.
    most_rows = min(line_feeds, len(data) // len(names)) + 1
    views = [pa.allocate_buffer(16 * most_rows) for _ in names]
    spare = pa.allocate_buffer(held.text.quoted * len(data) + 16)
    sizes = np.zeros(len(names), np.int64)
    lines = np.frombuffer(pa.allocate_buffer(16 * line_feeds), np.int64).reshape(-1, 2)
    addresses = np.array([buffer.address for buffer in views])
    count, height = kernels.split(held.text, addresses, spare.address, sizes, lines)
    if count < 0:
        return None
    columns = [packed_column(buffer, height, size) for buffer, size in zip(views, sizes.tolist(), strict=True)]
    return Split(pl.DataFrame(pa.RecordBatch.from_arrays(columns, list(names))), lines[:count])


def count_lines(data: Bytes) -> int | None:
    """The number of line feeds, or None if the text is not UTF-8."""
    held = _Text(data, Dialect(",", quote=False))
    line_feeds, is_ascii = kernels.count_lines(held.text)
    return line_feeds if is_ascii or _is_utf8(data) else None


def stretches(data: Bytes, bounds: NDArray[np.int64]) -> pl.Series:
    """The bytes from each bound to the next, with no copy."""
    buffers = [None, pa.py_buffer(bounds), pa.py_buffer(data)]
    return series_of(pa.Array.from_buffers(pa.large_binary(), len(bounds) - 1, buffers))


def _is_utf8(data: Bytes) -> bool:
    try:
        stretches(data, np.array([0, len(data)], np.int64)).cast(pl.String)
    except pl.exceptions.PolarsError:
        return False
    return True


def packed_column(views: pa.Buffer, height: int, size: int) -> pa.Array:
    if not size:
        return pa.Array.from_buffers(pa.string_view(), height, [None, views], 0)
    data, validity = pa.allocate_buffer(size), np.full(height // 8 + 1, 0xFF, np.uint8)
    size, nulls = kernels.pack(views.address, height, data.address, validity)
    buffers = [pa.py_buffer(validity) if nulls else None, views, data.slice(0, size)]
    return pa.Array.from_buffers(pa.string_view(), height, buffers, nulls)


def join(rows: pl.DataFrame, sep: str) -> pa.Buffer | None:
    # Polars does not quote a number that holds the separator.
    is_text = sep in ",;\t|" and all(dtype.is_integer() or dtype in _SAME_AS_TEXT for dtype in rows.dtypes)
    if not (is_text and rows.height and allowance.is_spent_by(8 * rows.height * rows.width)):
        return None
    cells = [column.cast(pl.Int64 if column.dtype in _WHOLE else pl.String) for column in rows.get_columns()]
    addresses = Addresses()
    columns = np.array([addresses.of(column.rechunk()) for column in cells], np.int64)
    text_bytes = csv_write_kernels.sum_lengths(columns, rows.height)
    out = pa.allocate_buffer(2 * text_bytes + 3 * rows.height * rows.width + 32)
    buffers = np.array(addresses.buffers, np.int64)
    return out.slice(0, csv_write_kernels.join(columns, buffers, rows.height, ord(sep), out.address))
