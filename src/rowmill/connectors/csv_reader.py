"""Delimited text, cut into blocks of whole records."""

import functools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import polars as pl

from rowmill.columns import Columns
from rowmill.connectors import csv_views
from rowmill.connectors.blocks import EmptyRowsBlock, FaultBlock
from rowmill.connectors.csv_block import RUNAWAY, TRAILING, CsvBlock, Shape, may_end_in_totals, too_long
from rowmill.connectors.csv_dialect import SEPARATORS
from rowmill.connectors.csv_footer import TAIL_BYTES, count_footer_lines, may_have_footer
from rowmill.connectors.csv_header import read_start
from rowmill.connectors.csv_known import HEAD_BYTES, Header, KnownHeaders
from rowmill.connectors.csv_records import (
    Bytes,
    find_quotes,
    holds_a_value,
    last_record_end,
    quotes_by_the_book,
    runaway_quote,
)
from rowmill.connectors.csv_spans import CsvSpan, cut_on_workers
from rowmill.connectors.formats.footers import FooterFilter, describe_footer
from rowmill.connectors.input_file import InputFile, read_errors, unreadable_past_here
from rowmill.connectors.object_store import CHANGED
from rowmill.connectors.options import ReadOptions
from rowmill.connectors.spans import place_of
from rowmill.connectors.text_stream import MAX_RECORD_BYTES, TextStream
from rowmill.errors import InputError
from rowmill.protocols import Block, Cluster, Reader

_PADDED_CELLS = 1 << 23


class CsvReader(Reader):
    def __init__(
        self,
        file: InputFile,
        usual_sep: str,
        options: ReadOptions,
        notice: Callable[[str], None],
        cluster: Cluster | None = None,
        known: KnownHeaders | None = None,
    ) -> None:
        self.name = file.name
        self._file, self._cluster = file, cluster
        self._options = options
        self._read_start = functools.partial(
            read_start, name=file.name, usual_sep=usual_sep, options=options, notice=notice
        )
        self._pipe: TextStream | None = None
        head, self.size, self._version = file.read_small(HEAD_BYTES) or (b"", file.size, None)
        if not (known and (header := known.find(head))):
            version, header = self._version, self._read_header()
            if known and version == self._version:
                known.add(head, header)
        self._start, self.columns, self._position = header.start, header.columns, header.position
        self.is_small = bool(head) and self._position is not None and not self.shape.dialect.spaced
        self._place = None
        if cluster:
            with file.reading():
                self._place = place_of(file, cluster)

    def _read_header(self) -> Header:
        with self._file.reading():
            stream = self._open_text()
            self._version = self._file.version
            start, position = self._read_start(stream), stream.position
        # A file is opened again when its turn comes, so that a glob can match any number of them.
        if self._file.is_pipe:
            self._pipe = stream
        else:
            stream.close()
        names = [name for name in start.shape.names if not name.startswith(TRAILING)]
        return Header(start, Columns(pl.Schema(dict.fromkeys(names, pl.String)), frozenset(names)), position)

    @property
    def shape(self) -> Shape:
        return self._start.shape

    def could_swell(self, size: int) -> bool:
        """Whether this many bytes of short rows could be padded to more than a block should hold."""
        return self.shape.options.ragged and size // 2 * len(self.shape.names) > _PADDED_CELLS

    def joinable_text(self) -> bytes | None:
        """All records of a small file, if they mean the same between those of other files. It ends a line."""
        data, size, version = (self.is_small and self._file.read_small(self.size + 1)) or (b"", 0, None)
        if version != self._version or not data or len(data) != size:
            return None
        dialect, text = self.shape.dialect, data[self._position :].lstrip(b"\r\n")
        quotes = quotes_by_the_book(text, dialect)
        if quotes is None or len(quotes.bounds) % 2:
            return None
        if self.shape.options.totals != "keep" and may_end_in_totals(text, dialect):
            return None
        if may_have_footer(text[-TAIL_BYTES:], self.shape) and count_footer_lines(text, self.shape):
            return None
        return text if not text or text.endswith(b"\n") else text + b"\n"

    def blocks(self, rows: int | None) -> Iterator[Block]:
        size = self._file.block_bytes(self._cluster.workers if self._cluster else 1)
        # Each column of a block has a cost of its own.
        size = max(size, min(len(self._start.shape.names) << 11, 16 << 20))
        if self._start.shape.options.ragged:  # Short rows would be padded to many times their size.
            rows = min(rows or _PADDED_CELLS, max(_PADDED_CELLS // len(self._start.shape.names), 1))
        return self.read_blocks(min(rows * self._start.bytes_per_record, size) if rows else size)

    def read_blocks(self, size: int) -> Iterator[Block]:
        """Yield blocks of about `size` bytes of text."""
        if self._cluster and self._place and self._position is not None:
            blocks = cut_on_workers(
                self._place, self._position, size, self._start.shape, self.columns.schema, self._cluster
            )
        else:
            blocks = self._cut_here(size)
        # Blocks are held back until it is known whether they have the file's last record, or a footer.
        tail: deque[Block] = deque()
        tail_bytes = 0
        for block in blocks:
            tail.append(block)
            tail_bytes += _count_record_bytes(block)
            while tail_bytes - _count_record_bytes(tail[0]) >= TAIL_BYTES:
                tail_bytes -= _count_record_bytes(tail[0])
                yield tail.popleft()
        text_blocks = [block for block in tail if isinstance(block, CsvBlock | CsvSpan) and _count_record_bytes(block)]
        if text_blocks and not isinstance(tail[-1], FaultBlock):
            text_blocks[-1].is_last = True
            self._refuse_footer(text_blocks)
        yield from tail

    def _refuse_footer(self, last_blocks: Sequence[CsvBlock | CsvSpan]) -> None:
        last_block = last_blocks[-1]
        if isinstance(last_block, CsvSpan):
            span = last_block.span
            text_end: Bytes = replace(span, start=max(span.start, span.end - TAIL_BYTES)).fetch()
        else:
            text_end = last_block.data[-TAIL_BYTES:]
        if not may_have_footer(text_end, self.shape):
            return
        data = b"".join(block.span.fetch() if isinstance(block, CsvSpan) else block.data for block in last_blocks)
        if line_count := count_footer_lines(data, self.shape):
            raise InputError(describe_footer(self.name, line_count, self.shape.options.skip_footer or 0))

    def _open_text(self) -> TextStream:
        stream = self._file.open_text()
        if not (line_count := self._options.skip_footer):
            return stream
        separators = (self._options.sep or SEPARATORS).encode()
        return stream.apply_filter(lambda text: FooterFilter(text, line_count, separators))

    def _cut_here(self, size: int) -> Iterator[Block]:
        with self._file.reading():
            stream = self._pipe or self._open_text()
            if self._position is not None and self._file.version == self._version:
                stream.seek(self._position)
            elif not self._pipe and self._read_start(stream).shape != self._start.shape:
                raise OSError(CHANGED)
        try:
            for block in self._cut(stream, size):
                if isinstance(block, CsvBlock) and not holds_a_value(block.data, block.shape.dialect, len(block.data)):
                    # A long run of empty lines is not kept in memory with the tail.
                    yield EmptyRowsBlock(self.columns.schema, block.count_empty_lines(), block.size)
                else:
                    yield block
        finally:
            stream.close()

    def _cut(self, stream: TextStream, size: int) -> Iterator[Block]:
        shape, wanted, is_plain = self._start.shape, size, True
        while stream.data or not stream.ended:
            fault = None
            try:
                while is_plain and (lines := stream.take_lines(size, without=b'"')):
                    yield CsvBlock(lines, shape, False, stream.progress())
                is_plain = False
                stream.fill(wanted)
            except read_errors() as error:
                fault = unreadable_past_here(error)
            data = stream.data if len(stream.data) <= wanted else stream.data[:wanted]
            is_rest = stream.ended and data is stream.data
            if not (is_rest or fault) and (end := csv_views.last_record_end(data, shape.dialect)):
                yield CsvBlock(stream.take(end), shape, False, stream.progress())
                wanted = size
                continue
            quotes = find_quotes(data, shape.dialect)
            runaway = runaway_quote(data, quotes, ended=is_rest)
            if runaway is not None:
                end, fault = last_record_end(data, quotes, runaway), RUNAWAY
            else:
                end = len(data) if is_rest else last_record_end(data, quotes, len(data))
            if not end and len(data) > MAX_RECORD_BYTES:
                fault = too_long(bool(len(quotes.bounds) % 2))
            if end:
                yield CsvBlock(stream.take(end), shape, bool((quotes.flawed < end).any()), stream.progress())
            if fault:
                yield FaultBlock(self.columns.schema, fault)
                return
            wanted = size if end else min(4 * wanted, MAX_RECORD_BYTES + 1)


def _count_record_bytes(block: Block) -> int:
    """Return the size of a block of text, or 0 if it has only empty lines."""
    if isinstance(block, CsvSpan):
        return block.span.end - block.span.start if block.has_value else 0
    return len(block.data) if isinstance(block, CsvBlock) else 0
