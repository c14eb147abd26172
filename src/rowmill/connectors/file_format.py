"""The sink for each file format, on a file that is already open."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import IO

import numpy as np
import polars as pl

from rowmill.columns import FileMetadata
from rowmill.connectors import excel_sink
from rowmill.connectors.binary_encoder import BinaryEncoder
from rowmill.connectors.csv_records import Dialect, find_quotes
from rowmill.connectors.formats.columnar_sink import make_columnar_opener
from rowmill.connectors.layout import Layout
from rowmill.connectors.text_sink import (
    TextSink,
    check_writable_as_text,
    csv_buffer,
    csv_header,
    encode_csv,
    encode_json_lines,
)
from rowmill.connectors.unfit import Check
from rowmill.errors import JobError
from rowmill.protocols import Sink

Opener = Callable[[IO[bytes]], Sink]


@dataclass(frozen=True)
class FileFormat:
    name: str
    compression: str | None = None
    header: bool = True
    sep: str | None = None
    sheet: str | None = None
    layout: Layout | None = None
    # That of the inputs. It is set when the output is opened.
    file_metadata: FileMetadata | None = field(default=None, compare=False, repr=False)

    def __post_init__(self) -> None:
        if self.sheet is not None:
            excel_sink.check_sheet_name(self.sheet)

    @property
    def separator(self) -> str:
        return self.sep or ("\t" if self.name == "tsv" else ",")

    @property
    def may_reject_rows(self) -> bool:
        return self.layout is not None or self.name == "excel"

    def check(self, schema: pl.Schema, output: str) -> Check | None:
        if not self.may_reject_rows:
            return None
        if self.layout:
            return BinaryEncoder(self.layout, schema, output).check
        check_writable_as_text(schema)
        return functools.partial(excel_sink.check_cells, names=schema.names())

    def lines(self, rows: pl.DataFrame) -> tuple[bytes, list[int]]:
        """The rows as delimited text or JSON Lines, and where each starts and the last ends."""
        is_json = self.name == "jsonl"
        data = encode_json_lines(rows) if is_json else encode_csv(rows, self.separator)
        ends = np.flatnonzero(np.frombuffer(data, np.uint8) == ord("\n"))
        if len(ends) > rows.height:
            ends = find_quotes(data, Dialect(self.separator, quote=True)).outside(ends)
        return data, [0, *(ends + 1).tolist()]

    def opener(self, schema: pl.Schema, output: str) -> Opener:
        """Checks the columns once, for any number of files."""
        compression = self.compression
        if self.name in ("parquet", "arrow"):
            return make_columnar_opener(self.name, schema, self.file_metadata, output)
        if self.layout:
            records = BinaryEncoder(self.layout, schema, output)
            return lambda file: TextSink(file, records.encode, compression, b"")
        check_writable_as_text(schema)
        if self.name == "excel":
            if len(schema) > excel_sink.MAX_COLUMNS:
                raise JobError(f"{output}: a sheet holds {excel_sink.MAX_COLUMNS:,} columns. Write CSV or Parquet.")
            return lambda file: excel_sink.ExcelSink(file, schema, self.sheet or "Sheet1", self.header, output)
        if self.name == "json":
            return lambda file: _JsonArraySink(file, compression)
        if self.name == "jsonl":
            return lambda file: TextSink(file, encode_json_lines, compression, b"")
        header = csv_header(schema, self.separator) if self.header else b""
        return lambda file: TextSink(file, functools.partial(csv_buffer, sep=self.separator), compression, header)


class _JsonArraySink(TextSink):
    def __init__(self, file: IO[bytes], compression: str | None) -> None:
        super().__init__(file, lambda rows: encode_json_lines(rows)[:-1].replace(b"\n", b",\n"), compression, b"[")
        self._joint = b"\n"

    def append(self, encoded: bytes) -> None:
        if encoded:
            super().append(self.compress(self._joint))
            super().append(encoded)
            self._joint = b",\n"

    def close(self) -> None:
        super().append(self.compress(b"\n]\n"))
        super().close()
