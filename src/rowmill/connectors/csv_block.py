"""Parsing one block of whole CSV records into text columns and bad rows."""

import codecs
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from rowmill import arrow as pa
from rowmill.columns import HIDDEN, ROW, set_columns
from rowmill.connectors import csv_views
from rowmill.connectors.blocks import numbered, unreadable
from rowmill.connectors.csv_records import (
    Bytes,
    Dialect,
    Places,
    Records,
    find_quotes,
    joined,
    split_records,
    without_spacing,
)
from rowmill.connectors.formats.footers import looks_like_totals
from rowmill.connectors.input_file import ENCODING_ADVICE
from rowmill.connectors.options import ReadOptions
from rowmill.connectors.text_stream import RECORD_TOO_LONG
from rowmill.protocols import Block, Parsed, Unreadable

# Starts the names of fields with no name and no values, such as those after separators that end every line.
TRAILING = HIDDEN + "trailing"
NOT_UTF8 = f"the text is not UTF-8. {ENCODING_ADVICE}"
TOTALS = 'the last row looks like a row of totals. Give totals="drop" or totals="keep" (--totals)'
RUNAWAY = "a quote opens and never closes. If quotes are plain text in this file, give quote=False (--no-quote)"
_FLAWED = "there is text after a closing quote. If quotes are plain text, give quote=False (--no-quote)"
_RAGGED = "To pad short rows and cut long ones, give ragged=True (--ragged)"
_JOINED_LINES = (
    "a pair of quotes would join lines that are complete records. If quotes are plain text in this file, pass "
    "quote=False (--no-quote); if they enclose fields, pass quote=True (--quote)"
)
# Database exports with these separators usually have no quoting.
_UNQUOTED_SEPARATORS = "\t|"


@dataclass(frozen=True)
class Shape:
    dialect: Dialect
    # One for each field, TRAILING included.
    names: tuple[str, ...]
    options: ReadOptions


@dataclass
class CsvBlock(Block):
    data: Bytes
    shape: Shape
    has_flawed_quotes: bool
    size: int = 0
    is_last: bool = False
    # Where the kernels found the lines.
    _split: csv_views.Split | None = None

    def read(self) -> Parsed:
        if self.shape.dialect.spaced:
            return self._unspaced().read()
        rows, bad = self._read_with_kernels() or self._read_with_libraries()
        if trailing := [name for name in self.shape.names if name.startswith(TRAILING)]:
            filled = rows.select(pl.concat_str(trailing, ignore_nulls=True).str.strip_chars() != "").to_series()
            if filled.any() and not self.shape.options.ragged:
                where = "after the last column" if self.shape.names[-1] in trailing else "in a column with no name"
                bad.append(Unreadable(rows.filter(filled).select(ROW), f"there is a value {where}"))
                rows = rows.filter(~filled)
            rows = rows.drop(trailing)
        rows = self._restore_null_rows(rows)
        if len(joined_indexes := self._find_joined_lines(Parsed(rows, bad).records)):
            is_before = pl.col(ROW) < joined_indexes[0]
            bad = [_filter_unreadable(records, is_before) for records in bad]
            bad = [records for records in bad if records.rows.height]
            return Parsed(rows.filter(is_before), [*bad, unreadable(joined_indexes[:1], _JOINED_LINES, fatal=True)])
        if self.is_last and self.shape.options.totals != "keep" and _ends_in_totals(rows, bad):
            if self.shape.options.totals is None:
                bad.append(Unreadable(rows.tail(1).select(ROW), TOTALS))
            rows = rows.head(-1)
        return Parsed(rows, bad, empty_row_count=self._count_empty_rows())

    def _restore_null_rows(self, rows: pl.DataFrame) -> pl.DataFrame:
        """A row of only nulls is written as `""` and separators, since a line of bare separators is no record."""
        first, *others = [column for column in rows.get_columns() if column.name != ROW]
        if not (self.shape.dialect.quote and all(column.has_nulls() for column in others) and b'"' in self.data):
            return rows
        is_null_row = first.eq_missing("")
        for column in others:
            if not is_null_row.any():
                break
            is_null_row &= column.is_null()
        return set_columns(rows, [first.set(is_null_row, None)]) if is_null_row.any() else rows

    def _find_joined_lines(self, record_count: int) -> Places:
        """Return the records whose first and last lines would each be a complete record if quotes were plain text."""
        dialect = self.shape.dialect
        width = len(self.shape.names)
        is_checked = dialect.sep in _UNQUOTED_SEPARATORS and dialect.quote and not self.shape.options.trusts_quotes
        if not (is_checked and width > 1 and b'"' in self.data):
            return np.zeros(0, np.int64)
        text = np.frombuffer(self.data, np.uint8)
        line_ends = np.flatnonzero(text == ord("\n" if b"\n" in self.data else "\r"))
        if len(line_ends) + (self.data[-1] not in b"\r\n") <= record_count:
            return np.zeros(0, np.int64)
        first_lines = np.searchsorted(line_ends, self._records.starts)
        last_lines = np.searchsorted(line_ends, self._records.ends)
        separators = np.flatnonzero(text == ord(dialect.sep))
        is_complete = np.diff(np.searchsorted(separators, line_ends), prepend=0, append=len(separators)) == width - 1
        return np.flatnonzero((first_lines < last_lines) & is_complete[first_lines] & is_complete[last_lines])

    def _count_empty_rows(self) -> int:
        if len(self.shape.names) == 1:
            return self.count_empty_lines()
        # The fast paths do not need `_records`, and decline a block that has a line of bare separators.
        return self._records.empty_row_count if "_records" in vars(self) else 0

    def count_empty_lines(self) -> int:
        """Count the lines that other programs write for a row of nulls: bare separators or, in one column, nothing."""
        if len(self.shape.names) > 1:
            return self._records.empty_row_count if self.shape.dialect.sep.encode() in self.data else 0
        text = np.frombuffer(self.data, np.uint8)
        is_blank_after = text[:-1] == ord("\n")
        is_blank_after &= (text[1:] == ord("\n")) | (text[1:] == ord("\r"))
        # A block may start between the two bytes of a line end.
        starts_blank = self.data.startswith(b"\r\n" if b"\r" in self.data else b"\n")
        if b'"' not in self.data or not is_blank_after.any():
            return starts_blank + int(np.count_nonzero(is_blank_after))
        return starts_blank + len(find_quotes(self.data, self.shape.dialect).outside(np.flatnonzero(is_blank_after)))

    def texts(self, places: Sequence[int]) -> Sequence[str] | pl.Series:
        if self.shape.dialect.spaced:
            return self._unspaced().texts(places)
        if not places:
            return []
        lines = self._stretches.gather(2 * np.array(places))
        try:
            return lines.cast(pl.String)
        except pl.exceptions.PolarsError:
            return [line.decode(errors="backslashreplace") for line in lines]

    def records_before(self, positions: Places) -> Places:
        """How many records start before each of these places in `data`, without parsing them."""
        if b'"' not in self.data and b"\r" not in self.data:
            text = np.frombuffer(self.data, np.uint8)
            starts = np.append(0, np.flatnonzero(text[:-1] == ord("\n")) + 1)
            # A line that starts with a value is a record, so the separators need not be found.
            if ((text[starts] > ord(" ")) & (text[starts] != ord(self.shape.dialect.sep))).all():
                return np.searchsorted(starts, positions)
        return np.searchsorted(self._records.starts, positions)

    def _read_with_kernels(self) -> tuple[pl.DataFrame, list[Unreadable]] | None:
        shape = self.shape
        split = None if shape.options.null else csv_views.split(self.data, shape.dialect, shape.names)
        if split is None:
            return None
        self._split = split._replace(rows=pl.DataFrame())
        if split.rows.height == len(split.lines):
            return numbered(split.rows), []
        is_ragged = self._records.widths != len(shape.names)
        if not is_ragged.any():
            return numbered(split.rows), []
        if shape.options.ragged:
            self._split = None
            del self._records
            return self._read_record_by_record()
        return numbered(split.rows, np.flatnonzero(~is_ragged)), [self._of_wrong_width(np.flatnonzero(is_ragged))]

    def _read_with_libraries(self) -> tuple[pl.DataFrame, list[Unreadable]]:
        rows = None if self.has_flawed_quotes else self._read_regular()
        return self._read_record_by_record() if rows is None else (rows, [])

    def _unspaced(self) -> CsvBlock:
        shape = replace(self.shape, dialect=replace(self.shape.dialect, spaced=False))
        return replace(self, data=without_spacing(self.data, self.shape.dialect), shape=shape)

    def _parse(self, data: Bytes) -> pl.DataFrame:
        """Raises ArrowInvalid unless every record has a field for each name and all text is UTF-8."""
        from pyarrow import csv

        dialect, names = self.shape.dialect, self.shape.names
        if not data or data.startswith(codecs.BOM_UTF8):  # PyArrow refuses the one and strips the other.
            data = b"\n" + data
        if not data.endswith((b"\n", b"\r")):  # It would take an empty last field after a quoted one for quoted.
            data = data + b"\n"
        table = csv.read_csv(
            pa.BufferReader(data),
            csv.ReadOptions(use_threads=False, block_size=len(data) + 1, column_names=names),
            csv.ParseOptions(delimiter=dialect.sep, quote_char=dialect.quote and '"', newlines_in_values=True),
            csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.string()),
                strings_can_be_null=True,
                null_values=["", *self.shape.options.null],
                quoted_strings_can_be_null=False,
            ),
        )
        return pl.DataFrame(table)

    def _parse_quickly(self) -> pl.DataFrame | None:
        """Polars is faster on text without quotes, but it pads short rows and keeps lone carriage returns.

        So it gets only blocks that have none of those, and its result stands only if no row was short.
        """
        dialect, names, text = self.shape.dialect, self.shape.names, np.frombuffer(self.data, np.uint8)
        if (dialect.quote and b'"' in self.data) or self.shape.options.null or len(names) == 1:
            return None
        if b"\r" in self.data and (text.take(np.flatnonzero(text == ord("\r")) + 1, mode="clip") != ord("\n")).any():
            return None
        data = bytes(self.data).lstrip(b"\r\n")
        if data.startswith(codecs.BOM_UTF8) or not data.endswith(b"\n"):  # It strips the one, and is lax at the other.
            return None
        if data.count(dialect.sep.encode(), 0, data.find(b"\n")) != len(names) - 1:  # It would name each field.
            return None
        try:
            rows = pl.read_csv(
                data,
                has_header=False,
                separator=dialect.sep,
                quote_char=None,
                schema=dict.fromkeys(names, pl.String),
            )
        except pl.exceptions.PolarsError, OSError:  # It takes some first bytes for the mark of compressed data.
            return None
        separators = rows.height * (len(names) - 1)
        is_whole = not rows[names[-1]].has_nulls() or np.count_nonzero(text == ord(dialect.sep)) == separators
        return rows.rechunk() if is_whole else None

    def _read_regular(self) -> pl.DataFrame | None:
        """The rows, or None if some record is bad or may be one of bare separators."""
        try:
            rows = self._parse_quickly()
            rows = self._parse(self.data) if rows is None else rows
        except pa.ArrowInvalid:
            return None
        all_have_nulls = all(column.has_nulls() for column in rows.get_columns())
        if all_have_nulls and rows.select(pl.all_horizontal(pl.all().is_null()).any()).item():
            return None
        return numbered(rows)

    @functools.cached_property
    def _records(self) -> Records:
        """The block's records. A line of spaces is none, unless the file has a single column."""
        records = self._split.records(self.data) if self._split else split_records(self.data, self.shape.dialect)
        kept = np.ones(len(records), np.bool_)
        if len(self.shape.names) > 1:
            could_be_blank = (records.widths == 1) & (np.frombuffer(self.data, np.uint8)[records.starts] <= ord(" "))
            for place in np.flatnonzero(could_be_blank):
                kept[place] = not self.data[records.starts[place] : records.ends[place]].isspace()
        return records.only(kept)

    @functools.cached_property
    def _stretches(self) -> pl.Series:
        """The bytes of each record, in turn with those between it and the next."""
        return csv_views.stretches(self.data, np.column_stack([self._records.starts, self._records.ends]).ravel())

    def _read_record_by_record(self) -> tuple[pl.DataFrame, list[Unreadable]]:
        records, width = self._records, len(self.shape.names)
        undecodable = np.zeros(len(records), np.bool_)
        if not is_utf8(self.data):
            undecodable[:] = [not is_utf8(line) for line in self._lines(records)]
        good, is_ragged = ~(undecodable | records.flawed), records.widths != width
        bad = [
            unreadable(np.flatnonzero(undecodable), NOT_UTF8),
            unreadable(np.flatnonzero(records.flawed & ~undecodable), _FLAWED),
        ]
        if self.shape.options.ragged and is_ragged.any():
            lines = self._fitted(records.only(good))
            rows = self._parse(b"\n".join(lines))
            if rows.height < len(lines):  # The parser passes over a row that was cut to one empty field.
                is_filled = pl.Series(list(map(bool, lines)))
                rows = rows.select(pl.all().gather((is_filled.cum_sum() - 1).set(~is_filled, None)))
        else:
            bad.append(self._of_wrong_width(np.flatnonzero(good & is_ragged)))
            good &= ~is_ragged
            rows = self._parse(joined(self.data, records.only(good)))
        return numbered(rows, np.flatnonzero(good)), [some for some in bad if some.rows.height]

    def _of_wrong_width(self, places: Places) -> Unreadable:
        widths, which = np.unique(self._records.widths[places], return_inverse=True)
        expected = f"where {len(self.shape.names)} are expected. {_RAGGED}"
        causes = [f"the row has {found} field{'s' * (found != 1)} {expected}" for found in widths.tolist()]
        return unreadable(places, pl.Series(causes, dtype=pl.String).gather(which))

    def _lines(self, records: Records) -> Iterator[Bytes]:
        return (self.data[start:end] for start, end in zip(records.starts.tolist(), records.ends.tolist(), strict=True))

    def _fitted(self, records: Records) -> list[Bytes]:
        """The records, padded or cut to the header's width."""
        lines, width = list(self._lines(records)), len(self.shape.names)
        for place in np.flatnonzero(records.widths != width).tolist():
            start, found = records.starts[place], int(records.widths[place])
            if found < width:
                lines[place] += self.shape.dialect.sep.encode() * (width - found)
            else:
                end = records.separators[np.searchsorted(records.separators, start) + width - 1]
                lines[place] = self.data[start:end]
        return lines


def _filter_unreadable(records: Unreadable, predicate: pl.Expr) -> Unreadable:
    is_kept = records.rows.select(predicate).to_series()
    cause = records.cause if isinstance(records.cause, str) else records.cause.filter(is_kept)
    return Unreadable(records.rows.filter(is_kept), cause, records.fatal)


def too_long(in_quotes: bool) -> str:
    return RECORD_TOO_LONG + (", or a quote never closes" if in_quotes else "")


def is_utf8(data: Bytes) -> bool:
    try:
        data.decode()
    except UnicodeDecodeError:
        return False
    return True


def _ends_in_totals(rows: pl.DataFrame, bad: Sequence[Unreadable]) -> bool:
    if rows.height == 0:
        return False
    *cells, place = rows.row(-1)
    return place == Parsed(rows, bad).records - 1 and looks_like_totals(cells)


def may_end_in_totals(data: bytes, dialect: Dialect) -> bool:
    """False only if the last record is surely no row of totals. All quotes must be by the book, and closed."""
    text = data.rstrip(b" \t\r\n\v\f" + dialect.sep.encode())
    line = text[text.rfind(b"\n") + 1 :]
    return b"total" in (data if line.count(b'"') % 2 or dialect.sep.isalpha() else line).lower()
