"""What a file that already has rows asks of the rows that are added to it."""

import codecs
import io
from dataclasses import dataclass, replace
from pathlib import Path

import polars as pl

from rowmill.columns import match_name
from rowmill.connectors.csv_header import read_start
from rowmill.connectors.file_format import FileFormat
from rowmill.connectors.input_file import InputFile
from rowmill.connectors.options import ReadOptions
from rowmill.errors import InputError, OutputError

APPENDABLE = ("csv", "tsv", "jsonl", "binary")


@dataclass(frozen=True)
class Continuation:
    # With no header, and with the file's separator.
    format: FileFormat
    # The rows' columns in the file's order.
    columns: tuple[str, ...]
    # Goes before the rows: the line end that the file lacks.
    start: bytes


def continuation(
    path: Path, format: FileFormat, schema: pl.Schema, is_ours: bool, of_stream: bool
) -> Continuation | None:
    """`is_ours` says that the file is as the last push left it, so its end needs no look.

    None for a stream's file that has other columns and no row: its header was written before they were known.
    """
    file = InputFile(str(path), format.compression, None)
    columns = tuple(schema)
    try:
        with file.reading():
            lacks_line_end = not is_ours and _check_end(file, format)
            if format.name in ("csv", "tsv") and format.header:
                sep, names, has_rows = _header_of(file, format)
                format, columns = replace(format, sep=sep), tuple(match_name(name, schema) or "" for name in names)
                if sorted(columns) != sorted(schema):
                    if of_stream and not has_rows:
                        return None
                    raise InputError(
                        f"it has the columns {list(names)}, and the rows have {schema.names()}. "
                        "Move the file away, or choose its columns with columns= (--output-columns)."
                    )
    except InputError as error:
        raise OutputError(f"Cannot append to {path}: {error}") from error
    return Continuation(replace(format, header=False), columns, b"\n" if lacks_line_end else b"")


def _check_end(file: InputFile, format: FileFormat) -> bool:
    """Whether the last line is open. A compressed file is read through, which also shows that it is whole."""
    stream = file.open_bytes()
    try:
        stream.fill(4)
        if not format.layout and stream.data.startswith(
            (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)
        ):
            raise InputError("it is not in UTF-8.")
        size, last = file.size, b""
        if format.compression:
            size = 0
            while stream.data:
                size, last = size + len(stream.data), bytes(stream.take(len(stream.data))[-1:])
                stream.fill(1 << 20)
        else:
            with file.path.open("rb") as plain:
                plain.seek(-1, io.SEEK_END)
                last = plain.read()
    finally:
        stream.close()
    if format.layout and size % format.layout.size:
        raise InputError(f"it does not hold whole records of {format.layout.size} bytes.")
    return not format.layout and last not in b"\r\n"


def _header_of(file: InputFile, format: FileFormat) -> tuple[str, tuple[str, ...], bool]:
    """The file's separator and names, and whether anything follows them."""
    stream = file.open_text()
    try:
        shape = read_start(stream, file.name, format.separator, ReadOptions(sep=format.sep), lambda _: None).shape
        stream.fill(3)
        return shape.dialect.sep, shape.names, bytes(stream.data[:3]) not in (b"", b"\n", b"\r\n")
    finally:
        stream.close()
