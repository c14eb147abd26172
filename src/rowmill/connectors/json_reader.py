"""JSON Lines. The file is read twice: a field that first shows in its last line is still a column."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import polars as pl

from rowmill.columns import Columns
from rowmill.connectors.ahead import in_order, on_threads
from rowmill.connectors.allowance import allowance
from rowmill.connectors.blocks import FaultBlock, ending_in_fault
from rowmill.connectors.csv_header import MAX_COLUMNS, skip_lines
from rowmill.connectors.input_file import InputFile, read_errors, unreadable_past_here
from rowmill.connectors.json_limits import MAX_SPARSE_CELLS, count_list_items
from rowmill.connectors.json_lines import JsonBlock, count_list_keys
from rowmill.connectors.json_numbers import choose_source_types, find_decimal_comma_fields
from rowmill.connectors.options import ReadOptions
from rowmill.connectors.spans import LineSpan, line_spans, place_of
from rowmill.connectors.text_stream import RECORD_TOO_LONG, Broken, TextStream
from rowmill.dtypes import ColumnTypes, count_leaf_fields, promote_schemas
from rowmill.errors import InputError
from rowmill.protocols import Block, Cluster, Parsed, Reader

_BLOCK_CELLS = 1 << 22
_BLOCK_ROWS = 1 << 18


class JsonLinesReader(Reader):
    sparse = True

    def __init__(
        self, file: InputFile, skip: int, notice: Callable[[str], None], cluster: Cluster | None = None
    ) -> None:
        file.spool()
        self.name, self.size = file.name, file.size
        self._file, self._skip = file, skip
        self._block_bytes = file.block_bytes(cluster.workers if cluster else 1)
        self.columns = Columns(pl.Schema())
        self._place, self._position = place_of(file, cluster) if cluster else None, None
        if self._place:
            with closing(self._open()) as stream:
                self._position = stream.position
        self._bytes_per_record = 1
        self._checks_keys = False
        self._decimal_comma_fields = frozenset[str]()
        self.columns = Columns(pl.Schema(self._survey(cluster if self._position is not None else None)))
        # A step would say only that its column is missing.
        for block in itertools.islice(self.blocks(1), 0 if self.columns.schema else 1):
            for bad in block.read().unreadable[:1]:
                cause = bad.cause if isinstance(bad.cause, str) else bad.cause[0]
                notice(f"{self.name} has no columns, since no record can be read. In the first, {cause}.")

    def prepare_for_types(self, options: ReadOptions) -> None:
        self.columns = Columns(pl.Schema(choose_source_types(self.columns.schema, options)))
        self._decimal_comma_fields = find_decimal_comma_fields(self.columns.schema, options)

    def blocks(self, rows: int | None) -> Iterator[Block]:
        size = min(rows * self._bytes_per_record, self._block_bytes) if rows else self._block_bytes
        if self._place and self._position is not None:
            for span in line_spans(self._place, self._position, size):
                yield JsonSpan(
                    span, self.columns.schema, span.end - span.start, self._checks_keys, self._decimal_comma_fields
                )
            return
        stream = self._open()
        try:
            for data in self._pieces(stream, size):
                yield JsonBlock(
                    data, self.columns.schema, stream.progress(), self._checks_keys, self._decimal_comma_fields
                )
        except Broken as fault:
            yield FaultBlock(self.columns.schema, str(fault))
        except read_errors() as error:
            yield FaultBlock(self.columns.schema, unreadable_past_here(error))
        finally:
            stream.close()

    def _survey(self, cluster: Cluster | None) -> ColumnTypes:
        """Finds the fields, and makes blocks smaller if they would have too many cells."""
        allowance.expect([2 * self.size])
        types: ColumnTypes = {}
        size = lines = 0
        max_item_density = 0.0
        for found in (
            in_order(cluster, _survey, self.blocks(None)) if cluster else on_threads(_survey, self.blocks(None))
        ):
            types, size, lines = promote_schemas(types, found.types), size + found.size, lines + found.lines
            self._checks_keys |= found.may_repeat_keys
            max_item_density = max(max_item_density, found.list_item_count / max(found.size, 1))
            if count_leaf_fields(types) > MAX_COLUMNS:
                raise InputError(f"{self.name} has more columns and nested fields than the limit of {MAX_COLUMNS:,}.")
        self._bytes_per_record = size // max(lines, 1) + 1
        most_rows = min(_BLOCK_CELLS // max(count_leaf_fields(types), 1), _BLOCK_ROWS)
        self._block_bytes = min(self._block_bytes, most_rows * self._bytes_per_record)
        if cells_per_byte := max_item_density * count_list_keys(types):
            self._block_bytes = min(self._block_bytes, max(int(2 * MAX_SPARSE_CELLS / cells_per_byte), 1))
        return types

    def _open(self) -> TextStream:
        with self._file.reading():
            stream = self._file.open_text()
            skip_lines(stream, self._skip, self.name)
        return stream

    def _pieces(self, stream: TextStream, size: int) -> Iterator[bytes]:
        yield from iter(lambda: stream.take_lines(size), None)
        yield from map(bytes, stream.whole_lines(size))


@dataclass
class JsonSpan(Block):
    span: LineSpan
    schema: pl.Schema
    size: int
    checks_keys: bool = True
    decimal_comma_fields: frozenset[str] = frozenset()

    def read(self) -> Parsed:
        lines = self.span.lines()
        parsed = JsonBlock(lines.data, self.schema, self.size, self.checks_keys, self.decimal_comma_fields).read()
        return ending_in_fault(parsed, RECORD_TOO_LONG) if lines.is_cut_off else parsed

    def texts(self, places: Sequence[int]) -> Sequence[str]:
        lines = self.span.lines()
        return JsonBlock(lines.data + b"\n..." * lines.is_cut_off, self.schema).texts(places)


class _Survey(NamedTuple):
    types: ColumnTypes
    size: int
    lines: int
    list_item_count: int = 0
    may_repeat_keys: bool = False


def _survey(block: Block) -> _Survey:
    if isinstance(block, JsonSpan):
        block = JsonBlock(block.span.lines().data, block.schema)
    if not isinstance(block, JsonBlock):
        return _Survey({}, 0, 0)
    types = block.types()
    line_count = int(np.count_nonzero(np.frombuffer(block.data, np.uint8) == ord("\n")))
    has_lists = any(dtype.is_nested() for dtype in types.values())
    return _Survey(
        types, len(block.data), line_count, count_list_items(block.data) if has_lists else 0, block.may_repeat_keys()
    )
