"""Messages that each hold one record of delimited text. None is a header."""

import codecs
import re
from collections import Counter

import polars as pl

from rowmill.columns import ROW
from rowmill.connectors.blocks import numbered
from rowmill.connectors.csv_block import CsvBlock, Shape
from rowmill.connectors.csv_header import MAX_COLUMNS
from rowmill.connectors.csv_records import Dialect, split_records
from rowmill.connectors.kafka.messages import EMPTY, Format, around
from rowmill.connectors.options import ReadOptions
from rowmill.dtypes import ColumnTypes
from rowmill.errors import InputError
from rowmill.protocols import Parsed

_LINE_BREAK = "the message has a line break outside quotes, and must hold one row"
_QUOTE = "a quote is not closed at the end of its field. If quotes are plain text, give quote=False (--no-quote)"
_SAMPLE = 100


class TextValues(Format):
    is_untyped = True

    def __init__(self, options: ReadOptions, sep: str) -> None:
        super().__init__(options)
        self._dialect, self._sep = Dialect(sep, options.quote), sep.encode()
        ends = re.escape(self._sep) + rb"\r\n"
        field = rb'(?:"[^"]*+(?:""[^"]*+)*+"%s|(?!")[^%s]*+)' % (b"" if sep == " " else b" *+", ends)
        record = rb"%s(?:%s%s)*+" % (field, re.escape(self._sep), field)
        self._record = re.compile(record if options.quote else rb"[^\r\n]*+")

    def declared(self) -> ColumnTypes | None:
        return dict.fromkeys(self.options.names, pl.String) or None

    def survey(self, values: list[bytes]) -> ColumnTypes:
        """As many columns as most of the first messages have fields."""
        lines = [line for line in map(_trimmed, values) if not self._fault(line)][:_SAMPLE]
        widths = Counter(split_records(b"\n".join(lines), self._dialect).widths.tolist())
        width = max(widths, key=widths.__getitem__, default=0)
        if width > MAX_COLUMNS:
            raise InputError(f"The messages have {width:,} fields, and the limit is {MAX_COLUMNS:,}.")
        return {f"column_{number + 1}": pl.String for number in range(width)}

    def parse(self, values: list[bytes], fields: ColumnTypes) -> Parsed:
        shape, data = Shape(self._dialect, tuple(fields) or ("",), self.options), b"\n".join([*values, b""])
        if self._is_plain(data, len(values)) and fields:
            parsed = CsvBlock(data, shape, False).read()
            if parsed.records == len(values) and not parsed.unreadable:
                return parsed
        lines = [self._without_trailing(line, len(fields)) for line in map(_trimmed, values)]
        causes = {place: cause for place, line in enumerate(lines) if (cause := self._fault(line))}
        # In a file, a line of bare separators is no record. As a message it is a row of nulls.
        bare = {place for place, line in enumerate(lines) if place not in causes and not line.strip(self._sep)}
        if not fields:
            return around(Parsed(numbered(pl.DataFrame())), [], dict.fromkeys(bare, EMPTY) | causes)
        places = [place for place in range(len(lines)) if place not in causes and place not in bare]
        parsed = CsvBlock(b"\n".join([lines[place] for place in places]), shape, False).read()
        parsed = around(parsed, places, causes)
        rows = pl.concat([parsed.rows, numbered(pl.DataFrame(), list(bare))], how="diagonal").sort(ROW)
        return Parsed(rows, parsed.unreadable)

    def _is_plain(self, data: bytes, count: int) -> bool:
        has_quotes = self._dialect.quote and b'"' in data
        return not has_quotes and data.count(b"\n") == count and b"\r" not in data and codecs.BOM_UTF8 not in data

    def _fault(self, line: bytes) -> str | None:
        if not line.strip(b" \r\n\v\f" if self._sep == b"\t" else None):
            return EMPTY
        if self._record.fullmatch(line):
            return None
        stop = self._record.match(line)
        return _LINE_BREAK if stop and line[stop.end()] in b"\r\n" else _QUOTE

    def _without_trailing(self, line: bytes, width: int) -> bytes:
        """As in a file, separators after the last column are passed over."""
        if not line.endswith(self._sep) or self._fault(line):
            return line
        extra = int(split_records(line, self._dialect).widths.sum()) - width
        return line.removesuffix(self._sep * extra) if width and extra > 0 else line


def _trimmed(value: bytes) -> bytes:
    return value.removeprefix(codecs.BOM_UTF8).rstrip(b"\r\n")
