"""One sheet of a workbook as an input. A column whose cells are all of one kind has that type; any other is text."""

import datetime
import itertools
import shutil
import tempfile
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import polars as pl

from rowmill.columns import Columns
from rowmill.connectors.blocks import EmptyRowsBlock, frame_blocks, numbered, unreadable
from rowmill.connectors.csv_block import TOTALS
from rowmill.connectors.csv_header import header_names, refuse_repeated
from rowmill.connectors.excel_workbook import open_sheet
from rowmill.connectors.formats.footers import MAX_FOOTER_ROWS, count_footer_rows, describe_footer, looks_like_totals
from rowmill.connectors.formats.units import SAMPLE_ROWS, should_drop_units
from rowmill.connectors.input_file import InputFile
from rowmill.connectors.options import ReadOptions
from rowmill.errors import InputError
from rowmill.protocols import Block, Parsed, Reader
from rowmill.storage.spool import Spool

_CHUNK_CELLS = 1 << 16
_EXACT = 2**53
_TYPES: dict[frozenset[type], pl.DataType] = {
    frozenset({bool}): pl.Boolean(),
    frozenset({datetime.date}): pl.Date(),
    frozenset({datetime.datetime}): pl.Datetime("us"),
    frozenset({datetime.date, datetime.datetime}): pl.Datetime("us"),
    frozenset({datetime.time}): pl.Time(),
    frozenset({datetime.timedelta}): pl.Duration("us"),
    frozenset({int}): pl.Int64(),
    frozenset({float}): pl.Float64(),
    frozenset({int, float}): pl.Float64(),
}
Row = list[Any]


class ExcelReader(Reader):
    """The sheet is converted when the reader opens and waits on disk, so only one sheet at a time is in memory."""

    def __init__(self, file: InputFile, options: ReadOptions, notice: Callable[[str], None]) -> None:
        file.make_local()
        self.name, self._options = file.name, options
        self._spool = Spool(Path(tempfile.mkdtemp(prefix="rowmill-")))
        weakref.finalize(self, shutil.rmtree, self._spool.folder, ignore_errors=True)
        with open_sheet(file, options.sheet, notice) as sheet:
            header, self._totals, height = self._survey(sheet)
            start = int(options.header)
            if options.header:
                first_rows = itertools.islice(self._enumerate_rows(sheet), 1, min(height, SAMPLE_ROWS + 1))
                start += should_drop_units(
                    [list(map(_as_text, row)) for _, row in first_rows], options.units, self.name
                )
            kinds = _kinds(self._chunks(sheet, start, height))
            names = self._names(header, kinds, notice)
            types = {place: _TYPES.get(frozenset(kinds.get(place, ())), pl.String()) for place in names}
            for chunk in self._chunks(sheet, start, height):
                self._spool.add(pl.DataFrame([_column(names[at], chunk[at], types[at]) for at in names]))
        schema = pl.Schema({names[place]: types[place] for place in names})
        self.columns = Columns(schema, frozenset(name for name in schema if schema[name] == pl.String))
        self.size = max(height - start, 0)

    def blocks(self, rows: int | None) -> Iterator[Block]:
        yield from frame_blocks(self._spool.drain(), rows, self.size)
        if self._empty_row_count:
            yield EmptyRowsBlock(self.columns.schema, self._empty_row_count)
        if self._totals and self._options.totals is None:
            yield _TotalsBlock(self.columns.schema, self._totals)

    def _enumerate_rows(self, sheet: Any) -> Iterator[tuple[int, Row]]:
        """Yield the rows that hold anything, each after its index."""
        rows = sheet.iter_rows(preserve_errors=True, empty_as_none=True) if sheet.height else ()
        for index, row in enumerate(itertools.islice(rows, self._options.skip, None)):
            null_count = row.count(None)
            if null_count == len(row) - 1 and row[0] == "":  # As in delimited text, this is a row of only nulls.
                yield index, [None] * len(row)
            elif null_count < len(row):
                yield index, row

    def _survey(self, sheet: Any) -> tuple[Row, str, int]:
        """The first row, the text of a last row of totals that is to be left out, and the number of other rows."""
        options = self._options
        footer_size = options.skip_footer or 0
        first: Row = []
        first_index = 0
        tail: deque[tuple[int, Row]] = deque(maxlen=footer_size + MAX_FOOTER_ROWS)
        height = 0
        for index, row in self._enumerate_rows(sheet):
            if not height:
                first = row
                first_index = index
            tail.append((index, row))
            height += 1
        height = max(height - footer_size, 0)
        if not height and not options.names:
            raise InputError(f"{self.name} is empty: it has not even a header.")
        table_tail = list(tail)[: max(len(tail) - footer_size, 0)]
        self._empty_row_count = table_tail[-1][0] - first_index + 1 - height if table_tail else 0
        last_rows = [list(map(_as_text, row)) for _, row in table_tail]
        last_rows = last_rows[1:] if options.header and len(last_rows) == height else last_rows
        if options.skip_footer != 0:
            # The table may start to the right of the first column.
            first_column = next((index for index, cell in enumerate(first) if cell is not None), 0)
            table_rows = [row[first_column:] for row in last_rows]
            width = len(first) - first_column
            if row_count := count_footer_rows(table_rows, width, includes_totals=options.totals is None):
                raise InputError(describe_footer(self.name, row_count, footer_size))
        if last_rows and options.totals != "keep" and looks_like_totals(last_rows[-1]):
            return first, ",".join(cell or "" for cell in last_rows[-1]), height - 1
        return first, "", height

    def _chunks(self, sheet: Any, start: int, end: int) -> Iterator[list[Sequence[Any]]]:
        """The cells of these rows, by column."""
        rows = (row for _, row in itertools.islice(self._enumerate_rows(sheet), start, end))
        null = set(self._options.null)
        while chunk := list(itertools.islice(rows, _CHUNK_CELLS // max(sheet.width, 1))):
            columns: list[Sequence[Any]] = list(zip(*chunk, strict=True))
            yield [[None if _as_text(c) in null else c for c in cells] for cells in columns] if null else columns

    def _names(self, first: Row, kinds: dict[int, set[type]], notice: Callable[[str], None]) -> dict[int, str]:
        """The names of the columns by their place. A column with neither a name nor a value is none."""
        header = [(_as_text(cell) or "").strip() for cell in first]
        places = [place for place, name in enumerate(header) if name or kinds.get(place)]
        if not self._options.header and places:
            places = list(range(places[0], places[-1] + 1))
        if self._options.names:
            names = list(self._options.names)
            if first and len(names) != len(places):
                raise InputError(f"{self.name} has {len(places)} columns, and names= gives {len(names)}.")
        elif self._options.header:
            names = header_names([header[place] for place in places], len(places), self.name, notice)
        else:
            names = [f"column_{number + 1}" for number in range(len(places))]
        refuse_repeated(names, self.name)
        return dict(zip(places or range(len(names)), names, strict=True))


@dataclass
class _TotalsBlock(Block):
    schema: pl.Schema
    text: str

    def read(self) -> Parsed:
        return Parsed(numbered(self.schema.to_frame()), [unreadable([0], TOTALS)])

    def texts(self, places: Sequence[int]) -> Sequence[str]:
        return [self.text]


def _kinds(chunks: Iterator[list[Sequence[Any]]]) -> dict[int, set[type]]:
    """The Python types in each column, with int for whole numbers."""
    kinds: dict[int, set[type]] = {}
    for chunk in chunks:
        for place, cells in enumerate(chunk):
            found = set(map(type, cells)) - {type(None)}
            if found == {float}:
                numbers = pl.Series(cells, dtype=pl.Float64)
                found = {int} if ((numbers == numbers.floor()) & (numbers.abs() <= _EXACT)).all() else found
            kinds.setdefault(place, set()).update(found)
    return kinds


def _column(name: str, cells: Sequence[Any], dtype: pl.DataType) -> pl.Series:
    if dtype == pl.String:
        cells = [cell if type(cell) is str else _as_text(cell) for cell in cells]
    elif dtype == pl.Datetime:
        cells = [datetime.datetime(c.year, c.month, c.day) if type(c) is datetime.date else c for c in cells]
    return pl.Series(name, cells, dtype, strict=False)


def _as_text(cell: Any) -> str | None:
    if cell is None or isinstance(cell, str):
        return cell
    if isinstance(cell, float) and cell.is_integer() and abs(cell) <= _EXACT:
        return str(int(cell))
    if isinstance(cell, datetime.date | datetime.time):
        return cell.isoformat()
    # An error, such as #DIV/0!, has its text in `value`.
    return str(cell).lower() if isinstance(cell, bool) else str(getattr(cell, "value", cell))
