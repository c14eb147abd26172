"""Headers that an earlier file had, so that a small file that starts alike needs no second look."""

import codecs
import re
from dataclasses import dataclass

from rowmill.columns import Columns
from rowmill.connectors.csv_dialect import SEPARATORS
from rowmill.connectors.csv_header import Start
from rowmill.connectors.csv_records import split_fields
from rowmill.connectors.formats.units import is_unit_row

HEAD_BYTES = 1 << 14


@dataclass(frozen=True)
class Header:
    start: Start
    columns: Columns
    # Where in the file it ends, if the file's bytes are its text.
    position: int | None


class KnownHeaders:
    """For files with the same options. It holds only headers of which `read_start` is sure to say the same again.

    They name every column and can be split in one way only. The rows then have a say in one thing: whether a separator
    ends each line. A first row of the header's width rules that out.
    """

    def __init__(self) -> None:
        self._by_line: dict[bytes, tuple[Header, re.Pattern[bytes]]] = {}

    def find(self, head: bytes) -> Header | None:
        """`head` is a file's first bytes."""
        line = _first_line(head)
        header, first_row = self._by_line.get(line, (None, None))
        row = first_row.match(head, len(line)) if first_row else None
        if not (header and row):
            return None
        # Most rows start with a number, which rules out a row of units.
        may_be_units = not row[0][:1].isdigit() and is_unit_row(split_fields(row[0], header.start.shape.dialect))
        return None if may_be_units else header

    def add(self, head: bytes, header: Header) -> None:
        line, shape = _first_line(head), header.start.shape
        if not line or header.position != len(line.rstrip(b"\r\n")):
            return
        sep, text = shape.dialect.sep, line.removeprefix(codecs.BOM_UTF8).decode(errors="replace")
        is_plain = shape.names == tuple(field.strip().strip('"') for field in text.split(sep))
        could_differ = f"{sep} " in text or set(SEPARATORS).intersection(text) != {sep}
        if is_plain and len(shape.names) > 1 and (shape.options.sep or not could_differ):
            first_row = _row_pattern(sep, len(shape.names), shape.dialect.quote)
            if first_row.match(head, len(line)):
                self._by_line[line] = header, first_row


def _first_line(head: bytes) -> bytes:
    return head[: head.find(b"\n") + 1]


def _row_pattern(sep: str, width: int, quote: bool) -> re.Pattern[bytes]:
    """A record of this many fields that is more than bare separators."""
    sep = re.escape(sep)
    field = rf'(?:"(?:[^"]++|"")*+"|[^"{sep}\r\n]*+)' if quote else rf"[^{sep}\r\n]*+"
    return re.compile(rf"(?!{sep}*+[\r\n]){field}(?:{sep}{field}){{{width - 1}}}[\r\n]".encode())
