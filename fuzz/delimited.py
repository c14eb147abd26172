"""Delimited text gives the same records in blocks of any size as in one, and those that Python's csv module finds.

The first byte chooses the options and the second the size of a block.
"""

import csv
import io
from pathlib import Path
from typing import Any

from fuzz.records import BAD, FATAL, ONE_BLOCK, REFUSED, Inline, records_of
from rowmill.connectors.file_source import FileSource
from rowmill.connectors.options import ReadOptions

SEEDS = [
    bytes([options, 5]) + text
    for options in (0, 1, 2, 5, 9)
    for text in (b'a,b\n1,"x\r\ny"\n"""",\n', b'a,b\r9" nail,"2"x\r\n,\n \n3', b"\xef\xbb\xbfa;b;\n1;2;\nTotal;2;\n")
]
WORDS = [b'"', b'""', b'","', b"\r\n", b'\n"', b'"\n', b"\xef\xbb\xbf", b"\xc3\xa9", b"sep=;\n", b"Total"]
# The reader passes over these at the start of a file, so a file that is compared with the csv module starts with this.
FIRST_RECORD = b"first," + b"x" * 64 + b"\n"


def check(data: bytes, folder: Path) -> None:
    flags, size, text = data[:2].ljust(2, b"\0")[0], data[:2].ljust(2, b"\0")[1] % 64 + 1, data[2:]
    is_described, ragged, quote, is_narrow = bool(flags & 1), bool(flags & 2), not flags & 4, bool(flags & 8)
    options = ReadOptions(ragged=ragged, quote=quote)
    if is_described:
        names = ("a",) if is_narrow else ("a", "b")
        text = (FIRST_RECORD.replace(b",", b"") if is_narrow else FIRST_RECORD) + text
        options = ReadOptions(sep=",", header=False, names=names, ragged=ragged, quote=quote, totals="keep")
    path = folder / "input.csv"
    path.write_bytes(text)
    source = FileSource(str(path), options)
    whole = records_of(source, ONE_BLOCK)
    assert (cut := records_of(source, size)) == whole, f"in blocks of {size}: {cut}, in one: {whole}"
    assert (cut := records_of(source.spread(Inline()), size)) == whole, f"in spans of {size}: {cut}, in one: {whole}"
    if is_described and (expected := by_the_csv_module(text, options)) is not None:
        found = [record if record in (BAD, FATAL, REFUSED) else [v or "" for v in record.values()] for record in whole]
        assert without_blanks(found) == without_blanks(expected), f"the csv module: {expected}, rowmill: {whole}"


def by_the_csv_module(text: bytes, options: ReadOptions) -> list[Any] | None:
    """None if it finds fault with the text."""
    width, quoting = len(options.names), csv.QUOTE_MINIMAL if options.quote else csv.QUOTE_NONE
    try:
        rows = list(csv.reader(io.StringIO(text.decode(), newline=""), strict=True, quoting=quoting))
    except csv.Error, UnicodeDecodeError:
        return None
    if any(len(row) != width and is_blank(row) for row in rows if row):
        return None  # Whether it is a record depends on its quotes, which the csv module does not show.
    return [(row + [""] * width)[:width] if options.ragged or len(row) == width else BAD for row in rows if row]


def is_blank(record: Any) -> bool:
    return isinstance(record, list) and not "".join(record).strip()


def without_blanks(records: list[Any]) -> list[Any]:
    return [record for record in records if not is_blank(record)]
