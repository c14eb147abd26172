"""Where the records of delimited text begin and end. A quote opens only at the start of a field."""

import csv
import re
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

Places = NDArray[np.int64]
Bytes = bytes | bytearray
_QUOTE, _LF, _CR, _SPACE = b'"\n\r '
_LARGE_BYTES = 16 << 20
_NONE: Places = np.zeros(0, np.int64)


@dataclass(frozen=True)
class Dialect:
    sep: str
    quote: bool
    # Whether spaces after a separator belong to it.
    spaced: bool = False


@dataclass(frozen=True)
class Quotes:
    """The quoted stretches of text that starts at the beginning of a record."""

    # Where each opens and closes, in turn. One that never closes has no second entry.
    bounds: Places
    # Where those open whose closing quote is followed by more text.
    flawed: Places

    def outside(self, places: Places) -> Places:
        return places[np.searchsorted(self.bounds, places) % 2 == 0] if len(self.bounds) else places


def quotes_by_the_book(data: Bytes, dialect: Dialect) -> Quotes | None:
    """Such quotes simply alternate, and a doubled one closes and opens again. None if there are others."""
    if not dialect.quote or _QUOTE not in data:
        return Quotes(_NONE, _NONE)
    text = np.frombuffer(data, np.uint8)
    quotes = np.flatnonzero(text == _QUOTE)
    may_touch = _table(dialect.sep + '"\r\n')
    before, after = text.take(quotes[::2] - 1, mode="clip"), text.take(quotes[1::2] + 1, mode="clip")
    return Quotes(quotes, _NONE) if may_touch.take(before).all() and may_touch.take(after).all() else None


def find_quotes(data: Bytes, dialect: Dialect) -> Quotes:
    if not dialect.quote or _QUOTE not in data:
        return Quotes(_NONE, _NONE)
    # The quick way keeps the place of each doubled quote too, which is too much for a giant record of them.
    quotes = quotes_by_the_book(data, dialect) if len(data) < _LARGE_BYTES else None
    return quotes or _any_quotes(np.frombuffer(data, np.uint8), dialect)


def _any_quotes(text: NDArray[np.uint8], dialect: Dialect) -> Quotes:
    """Goes by runs of quotes. An even run leaves the text as it was, inside quotes or outside.

    An odd run turns one into the other if it stands where a field could start, and otherwise leaves the text outside.
    """
    edges = np.flatnonzero(np.diff(text == _QUOTE, prepend=False, append=False))
    starts, ends, is_boundary = edges[::2], edges[1::2], _table(dialect.sep + "\r\n")
    could_open = is_boundary.take(text.take(starts - 1)) | (starts == 0)
    if dialect.spaced:
        could_open |= text.take(_past_spaces(text, starts - 1, -1), mode="clip") == ord(dialect.sep)
    is_odd = ((ends - starts) & 1).astype(np.bool_)
    turns = np.cumsum(is_odd & could_open, dtype=np.int32)
    inside_after = ((turns - np.maximum.accumulate(turns * (is_odd & ~could_open))) & 1).astype(np.bool_)
    inside_before = np.append(False, inside_after[:-1])
    opens = could_open & ~inside_before
    bounds = edges[np.column_stack([opens, (opens | inside_before) & ~inside_after]).ravel()]
    following = bounds[1::2] if dialect.sep == " " else _past_spaces(text, bounds[1::2], 1)
    is_flawed = ~is_boundary.take(text.take(following, mode="clip")) & (following < len(text))
    bounds[1::2] -= 1
    return Quotes(bounds, bounds[:-1:2][is_flawed])


def _past_spaces(text: NDArray[np.uint8], places: Places, step: int) -> Places:
    """From each place, the first one in this direction that holds no space."""
    on_space = np.flatnonzero((text.take(places, mode="clip") == _SPACE) & (places >= 0) & (places < len(text)))
    if len(on_space):
        edges, places = np.flatnonzero(np.diff(text == _SPACE, prepend=False, append=False)), places.copy()
        run_end = np.searchsorted(edges, places[on_space], side="right")
        places[on_space] = edges[run_end] if step > 0 else edges[run_end - 1] - 1
    return places


def _table(characters: str) -> NDArray[np.bool_]:
    table = np.zeros(256, np.bool_)
    table[list(characters.encode())] = True
    return table


def without_spacing(data: Bytes, dialect: Dialect) -> bytes:
    """Takes out the spaces that follow separators."""
    text = np.frombuffer(data, np.uint8)
    spaces = find_quotes(data, dialect).outside(np.flatnonzero(text == _SPACE))
    starts_run = np.diff(spaces, prepend=-2) > 1
    follows_separator = text.take(spaces[starts_run] - 1, mode="clip") == ord(dialect.sep)
    return np.delete(text, spaces[follows_separator[np.cumsum(starts_run) - 1]]).tobytes()


def holds_a_value(data: Bytes, dialect: Dialect, end: int) -> bool:
    return bool(re.compile(rb"[^\r\n%s]" % re.escape(dialect.sep.encode())).search(data, 0, end))


def last_record_end(data: Bytes, quotes: Quotes, before: int) -> int:
    """The position after the last line end, outside quotes, that lies before `before`. 0 if there is none."""
    window = 1 << 12
    while before > 0:
        start = max(before - window, 0)
        text = np.frombuffer(data, np.uint8)[start:before]
        if len(ends := quotes.outside(np.flatnonzero((text == _LF) | (text == _CR)) + start)):
            return int(ends[-1]) + 1
        before, window = start, min(8 * window, 1 << 21)
    return 0


def runaway_quote(data: Bytes, quotes: Quotes, *, ended: bool) -> int | None:
    """Where the first quote opens that is never closed, or is closed wrongly on a later line."""
    for opening in quotes.flawed.tolist():
        closing = quotes.bounds[np.searchsorted(quotes.bounds, opening) + 1]
        if data.find(b"\n", opening, closing) >= 0 or data.find(b"\r", opening, closing) >= 0:
            return int(opening)
    return int(quotes.bounds[-1]) if ended and len(quotes.bounds) % 2 else None


@dataclass(frozen=True)
class Records:
    """The records that hold anything besides separators."""

    starts: Places
    ends: Places
    widths: Places
    flawed: NDArray[np.bool_]
    separators: Places
    # How many lines of bare separators lie among them.
    empty_row_count: int = 0

    def __len__(self) -> int:
        return len(self.starts)

    def only(self, kept: NDArray[np.bool_] | Places | slice) -> Records:
        return replace(
            self, starts=self.starts[kept], ends=self.ends[kept], widths=self.widths[kept], flawed=self.flawed[kept]
        )

    def drop_empty_lines(self) -> Records:
        has_value = self.ends - self.starts >= self.widths
        return replace(self.only(has_value), empty_row_count=int(np.count_nonzero(~has_value & (self.widths > 1))))


def split_records(data: Bytes, dialect: Dialect) -> Records:
    quotes = find_quotes(data, dialect)
    text = np.frombuffer(data, np.uint8)
    ends = np.append(quotes.outside(np.flatnonzero((text == _LF) | (text == _CR))), len(data))
    starts = np.append(0, ends[:-1] + 1)
    separators = quotes.outside(np.flatnonzero(text == ord(dialect.sep)))
    widths = np.diff(np.searchsorted(separators, ends), prepend=0) + 1
    flawed = np.zeros(len(ends), np.bool_)
    flawed[np.searchsorted(ends, quotes.flawed)] = True
    return Records(starts, ends, widths, flawed, separators).drop_empty_lines()


def split_fields(record: Bytes, dialect: Dialect) -> list[str]:
    """Split one record, for a heuristic. Return no fields if one exceeds the csv module's size limit."""
    quote = '"' if dialect.quote else None
    try:
        return next(csv.reader([record.decode(errors="replace")], delimiter=dialect.sep, quotechar=quote))
    except csv.Error:
        return []


def joined(data: Bytes, records: Records) -> bytes:
    """These records alone, each with the byte that ends it."""
    edges = np.column_stack([records.starts, np.minimum(records.ends + 1, len(data))]).ravel()
    kept = np.repeat(np.tile([False, True], len(records)), np.diff(edges, prepend=0))
    return bytes(np.frombuffer(data, np.uint8)[: len(kept)][kept].data)
