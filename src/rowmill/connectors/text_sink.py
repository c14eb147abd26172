"""CSV, TSV and JSON Lines output. Each batch is encoded and compressed by itself, on any worker."""

import functools
import io
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import IO

import polars as pl
from isal import igzip

from rowmill import arrow as pa
from rowmill.columns import DataType, visible
from rowmill.connectors import csv_views
from rowmill.dtypes import (
    CSV_PATTERN,
    JSON_PATTERN,
    format_as_text,
    has_non_finite,
    prepare_dates,
    replace_unformattable_dates,
)
from rowmill.dtypes.text import make_json_encodable
from rowmill.errors import JobError
from rowmill.protocols import Sink

type Encoded = bytes | pa.Buffer
Encoder = Callable[[pl.DataFrame], Encoded]


class TextSink(Sink):
    def __init__(self, file: IO[bytes], encoder: Encoder, compression: str | None, header: bytes) -> None:
        self._file, self._encoder, self._compression = file, encoder, compression
        # It waits for the first rows, so that a job that fails before them prints nothing.
        self._header = self.compress(header)

    def encode(self, rows: pl.DataFrame) -> Encoded:
        return _encoded(self._encoder, self._compression, rows)

    def encoder_on(self, cluster: object) -> Encoder:
        return functools.partial(_encoded, self._encoder, self._compression)

    def append(self, encoded: Encoded) -> None:
        if encoded:
            self._write_header()
            self._file.write(encoded)
            if len(encoded) >= 1 << 20 and sys.platform == "linux":
                # This starts the writing to disk, so that the commit's sync finds little left to do.
                with suppress(OSError):
                    end = self._file.tell()
                    os.posix_fadvise(self._file.fileno(), end - len(encoded), len(encoded), os.POSIX_FADV_DONTNEED)

    def close(self) -> None:
        self._write_header()
        self._file.close()

    def abort(self) -> None:
        with suppress(OSError):
            self._file.close()

    def compress(self, data: bytes) -> Encoded:
        return _compressed(data, self._compression)

    def _write_header(self) -> None:
        self._file.write(self._header)
        self._header = b""


def _encoded(encoder: Encoder, compression: str | None, rows: pl.DataFrame) -> Encoded:
    return _compressed(encoder(rows), compression) if rows.height else b""


def _compressed(data: Encoded, compression: str | None) -> Encoded:
    # Both formats allow pieces to be joined end to end.
    if compression == "gzip":
        return igzip.compress(data, compresslevel=2, mtime=0)
    return pa.compress(data, "zstd", asbytes=True) if compression == "zstd" else data


def csv_header(schema: pl.Schema, sep: str) -> bytes:
    empty = pl.Series(dtype=pl.String)
    return pl.DataFrame(list(map(empty.alias, schema))).write_csv(separator=sep).encode() if schema else b""


def encode_csv(rows: pl.DataFrame, sep: str) -> bytes:
    return bytes(csv_buffer(rows, sep))


def csv_buffer(rows: pl.DataFrame, sep: str) -> Encoded:
    if any(map(_is_spelled, set(rows.dtypes))):
        rows = pl.DataFrame(
            [format_as_text(column) if _is_spelled(column.dtype) else column for column in rows.get_columns()]
        )
    else:
        rows = rows.clone()  # Writing locks the frame object against other threads that share it.
    rows = prepare_dates(rows, CSV_PATTERN)
    if (joined := csv_views.join(rows, sep)) is not None:
        return joined
    buffer = io.BytesIO()
    # Readers pass over a row of bare separators, so a row of nothing but nulls gets one empty quoted value.
    if rows.width == 1:
        rows.write_csv(buffer, include_header=False, separator=sep, null_value='""')
        return buffer.getvalue()
    start = 0
    if all(column.has_nulls() for column in rows.get_columns()):
        for blank in rows.select(pl.all_horizontal(pl.all().is_null()).arg_true()).to_series():
            if blank > start:
                rows[start:blank].write_csv(buffer, include_header=False, separator=sep)
            buffer.write(f'""{sep * (rows.width - 1)}\n'.encode())
            start = blank + 1
    rows[start:].write_csv(buffer, include_header=False, separator=sep)
    return buffer.getvalue()


def encode_json_lines(rows: pl.DataFrame) -> bytes:
    buffer = io.BytesIO()
    rows = pl.DataFrame([make_json_encodable(column) for column in prepare_dates(rows, JSON_PATTERN).get_columns()])
    if any(map(has_non_finite, rows.get_columns())):  # `write_ndjson` would make them null.
        format_as_text(rows.to_struct()).to_frame().write_csv(buffer, include_header=False, quote_style="never")
    else:
        rows.write_ndjson(buffer)
    return buffer.getvalue()


def check_writable_as_text(schema: pl.Schema) -> None:
    for name, dtype in schema.items():
        if dtype == pl.Object or (dtype.is_nested() and _holds_bytes(dtype)):
            raise JobError(
                f"Column {name!r} has type {dtype}, which text cannot hold. Write Parquet, or give columns=."
            )


def _holds_bytes(dtype: DataType) -> bool:
    if isinstance(dtype, pl.Struct):
        return any(_holds_bytes(field.dtype) for field in dtype.fields)
    return _holds_bytes(dtype.inner) if isinstance(dtype, pl.List | pl.Array) else dtype == pl.Binary


def _is_spelled(dtype: pl.DataType) -> bool:
    return dtype.is_nested() or dtype in (pl.Binary, pl.Duration) or isinstance(dtype, pl.BaseExtension)


def format_rows_as_json(rows: pl.DataFrame) -> list[str]:
    """Return the visible columns of each row as a JSON object, for the `text` column of rejects."""
    values = pl.DataFrame([replace_unformattable_dates(column) for column in visible(rows).get_columns()])
    return encode_json_lines(values).decode().split("\n")[:-1] if values.width else [""] * rows.height
