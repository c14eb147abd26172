"""Cuts delimited text into blocks without the driver reading it.

A line begins either a record or the rest of a quoted field. Workers survey spans of lines, each on a guess about its
first line. The driver learns the truth from the span before, and has a wrong guess surveyed again.
"""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import polars as pl

from rowmill.connectors.ahead import in_order
from rowmill.connectors.blocks import FaultBlock, ending_in_fault
from rowmill.connectors.csv_block import RUNAWAY, CsvBlock, Shape, too_long
from rowmill.connectors.csv_records import (
    Dialect,
    find_quotes,
    holds_a_value,
    last_record_end,
    quotes_by_the_book,
    runaway_quote,
)
from rowmill.connectors.spans import LineSpan, Place, Span, line_spans
from rowmill.connectors.text_stream import MAX_RECORD_BYTES
from rowmill.protocols import Block, Cluster, Parsed


@dataclass
class CsvSpan(Block):
    """Whole records, unless a quote in them never closes."""

    span: Span
    shape: Shape
    size: int
    is_last: bool = False
    has_value: bool = True

    def read(self) -> Parsed:
        block, runs_away = self._fetch()
        return ending_in_fault(block.read(), RUNAWAY) if runs_away else block.read()

    def texts(self, places: Sequence[int]) -> Sequence[str]:
        block, runs_away = self._fetch()
        count = block.read().records if runs_away else None
        whole = [place for place in places if place != count]
        texts = dict(zip(whole, block.texts(whole), strict=True))
        return [texts.get(place, "") for place in places]

    def _fetch(self) -> tuple[CsvBlock, bool]:
        data = self.span.fetch()
        quotes = find_quotes(data, self.shape.dialect)
        runaway = runaway_quote(data, quotes, ended=True)
        end = len(data) if runaway is None else last_record_end(data, quotes, runaway)
        is_last = self.is_last and runaway is None
        return CsvBlock(data[:end], self.shape, bool((quotes.flawed < end).any()), 0, is_last), runaway is not None


@dataclass(frozen=True)
class _Survey:
    span: LineSpan
    starts_in_quotes: bool
    ends_in_quotes: bool
    # Where its last record ends, if any does.
    cut: int | None
    holds_a_value: bool
    end: int
    is_cut_off: bool


def _survey(dialect: Dialect, span: LineSpan, in_quotes: bool | None = None) -> _Survey:
    lines = span.lines()
    if in_quotes is None:
        in_quotes = not span.is_first and quotes_by_the_book(lines.data, dialect) is None
    data = b'"' * in_quotes + lines.data
    quotes, end = find_quotes(data, dialect), lines.start + len(lines.data)
    length = len(data) if lines.data and end == span.place.size else last_record_end(data, quotes, len(data))
    cut = lines.start + length - in_quotes if length else None
    is_open = bool(len(quotes.bounds) % 2)
    return _Survey(span, in_quotes, is_open, cut, holds_a_value(data, dialect, length), end, lines.is_cut_off)


def cut_on_workers(
    place: Place, start: int, size: int, shape: Shape, schema: pl.Schema, cluster: Cluster
) -> Iterator[Block]:
    if place.size - start <= size:
        yield CsvSpan(Span(place, start, place.size), shape, place.size)
        return
    task, in_quotes = functools.partial(_survey, shape.dialect), False
    for survey in in_order(cluster, task, line_spans(place, start, size)):
        if survey.starts_in_quotes != in_quotes:
            survey = cluster.submit(task, survey.span, in_quotes).result()
        in_quotes = survey.ends_in_quotes
        if survey.cut is not None:
            yield CsvSpan(Span(place, start, survey.cut), shape, survey.cut - start, has_value=survey.holds_a_value)
            start = survey.cut
        if survey.is_cut_off or survey.end - start > MAX_RECORD_BYTES:
            yield FaultBlock(schema, too_long(in_quotes))
            return
