"""What the first lines of delimited text say: its column names."""

import itertools
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from rowmill.connectors.csv_block import NOT_UTF8, TRAILING, Shape, is_utf8
from rowmill.connectors.csv_dialect import TITLE_ADVICE, find_dialect, read_more
from rowmill.connectors.csv_records import Dialect, Records, find_quotes, split_fields
from rowmill.connectors.formats.units import SAMPLE_ROWS, is_unit_row, should_drop_units
from rowmill.connectors.options import ReadOptions
from rowmill.connectors.text_stream import TextStream
from rowmill.errors import InputError

MAX_COLUMNS = 100_000
_LINE = re.compile(rb"[^\r\n]*+(?:\r\n|\n|\r(?=[^\n]))")


@dataclass(frozen=True)
class Start:
    shape: Shape
    bytes_per_record: int


def read_start(
    stream: TextStream, name: str, usual_sep: str, options: ReadOptions, notice: Callable[[str], None]
) -> Start:
    """Takes the skipped lines and the header from the stream, and leaves the records."""
    skip_lines(stream, options.skip, name)
    dialect, records = find_dialect(stream, name, usual_sep, options, notice)
    if len(records) and records.widths[0] > MAX_COLUMNS:
        raise InputError(f"{name} has {records.widths[0]:,} columns, and the limit is {MAX_COLUMNS:,}.")
    if not len(records) and not options.names:
        raise InputError(f"{name} is empty: it has not even a header.")
    header = _first_fields(stream.data, records, dialect, name) if options.header and len(records) else None
    body = records.only(slice(1, None)) if header is not None else records
    # How many of the first fields hold all the rows' values. Any after them come from separators that end a line.
    filled = _filled_fields(stream.data, dialect, body)
    if options.names:
        names = list(options.names)
    elif header is None:
        names = [f"column_{number + 1}" for number in range(records.widths[0])]
    else:
        spacers = _spacers(stream.data, header, body)
        others = [one for at, one in enumerate(header) if at not in spacers]
        named = iter(header_names(others, filled - len(spacers), name, notice))
        names = list(
            filter(None, [f"{TRAILING}_{at}" if at in spacers else next(named, "") for at in range(len(header))])
        )
    refuse_repeated(names, name)
    widths = set(body.widths.tolist()) or {len(header or names)}
    if len(widths) == 1 and filled <= len(names):
        names += [f"{TRAILING}{number}" for number in range(widths.pop() - len(names))]
    if header is not None:
        header_end = int(records.ends[0])
        first_rows = _split_first_rows(stream.data, body, dialect)
        if should_drop_units(first_rows, options.units, name):
            header_end = int(body.ends[0])
        if len(names) == 1:  # Its line end would be counted as an empty row.
            header_end += 2 if stream.data.startswith(b"\r\n", header_end) else header_end < len(stream.data)
        stream.take(header_end)
    return Start(Shape(dialect, tuple(names), options), int(np.mean(body.ends - body.starts)) + 1 if len(body) else 1)


def _split_first_rows(data: bytearray, body: Records, dialect: Dialect) -> list[list[str]]:
    """Return the fields of the first records, or of none unless the first could be a row of units."""
    rows = []
    for start, end in zip(body.starts[:SAMPLE_ROWS], body.ends, strict=False):
        rows.append(split_fields(data[start:end], dialect))
        if not is_unit_row(rows[0]):
            return []
    return rows


def _spacers(data: bytearray, header: list[str], body: Records) -> set[int]:
    """The columns with neither a name nor a value, between or before the others, as a sheet's empty columns leave."""
    last = max((at for at, name in enumerate(header) if name), default=0)
    unnamed = [at for at in range(last) if not header[at]]
    if unnamed in ([], [0]) or not len(body):
        return set()
    for start, width in zip(body.starts.tolist(), body.widths.tolist(), strict=True):
        first = np.searchsorted(body.separators, start)
        cuts = [start - 1, *body.separators[first : first + width - 1].tolist()]
        unnamed = [at for at in unnamed if at + 1 >= width or not data[cuts[at] + 1 : cuts[at + 1]].strip(b'" ')]
    return set(unnamed)


def refuse_repeated(names: list[str], name: str) -> None:
    if repeated := [column for column, count in Counter(names).items() if count > 1]:
        raise InputError(f"{name} has two columns named {repeated[0]!r}. Rename one, or give names= with header=True.")


def _filled_fields(data: bytearray, dialect: Dialect, records: Records) -> int:
    most, filled = records.widths.max(initial=0), 0
    for start, end, width in zip(records.starts, records.ends, records.widths, strict=True):
        filled = max(filled, int(width - (end - start - len(data[start:end].rstrip(dialect.sep.encode())))))
        if filled == most:
            break
    return filled


def skip_lines(stream: TextStream, count: int, name: str) -> None:
    for _ in range(count):
        while not (line := _LINE.match(stream.data)) and not stream.ended:
            read_more(stream, name)
        if not line:
            stream.data.clear()
            return
        stream.take(line.end())


def _first_fields(data: bytearray, records: Records, dialect: Dialect, name: str) -> list[str]:
    line = data[records.starts[0] : records.ends[0]]
    if not is_utf8(line):
        raise InputError(f"{name}, header: {NOT_UTF8}.")
    if records.flawed[0] or len(find_quotes(line, dialect).bounds) % 2:
        raise InputError(f"{name}, header: a quote is not closed at the end of its name.")
    first = np.searchsorted(records.separators, records.starts[0])
    cuts = [records.starts[0] - 1, *records.separators[first : first + records.widths[0] - 1], records.ends[0]]
    fields = [data[start + 1 : end].decode().strip() for start, end in itertools.pairwise(cuts)]
    return [_unquote(field).strip() for field in fields] if dialect.quote else fields


def _unquote(field: str) -> str:
    return field[1:-1].replace('""', '"') if len(field) > 1 and field[0] == field[-1] == '"' else field


def header_names(header: list[str], filled: int, name: str, notice: Callable[[str], None]) -> list[str]:
    names = list(header)
    while len(names) > max(filled, 1) and not names[-1]:
        names.pop()
    if len(names) > 1 and not names[0] and all(names[1:]):  # R and pandas write their row names so.
        names[0] = "column_1"
        notice(f"{name}: the first column has no name, so it is called 'column_1'.")
    if "" in names:
        raise InputError(
            f"{name}: column {names.index('') + 1} has no name in the header. {TITLE_ADVICE}. "
            "Otherwise name it, or give names= with header=True."
        )
    return names
