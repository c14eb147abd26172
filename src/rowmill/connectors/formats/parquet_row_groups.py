"""A Parquet file as blocks of row groups, each of which is fetched by the worker that reads it."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import polars as pl

from rowmill.connectors.blocks import numbered
from rowmill.connectors.formats.parquet_footer import ParquetDecoder, ParquetFooter, read_footer
from rowmill.connectors.formats.parquet_reader import POLARS_FAILURES, can_use_polars, scan_parquet
from rowmill.connectors.input_file import InputFile, reading
from rowmill.connectors.spans import Place, SharedFile, place_of
from rowmill.protocols import Block, Cluster, Parsed, Reader

_BLOCK_BYTES = 16 << 20
_BLOCK_ROWS = 1 << 17


class _RowGroup(NamedTuple):
    number: int
    row_count: int
    uncompressed_size: int
    byte_range: range


def open_row_group_reader(file: InputFile, cluster: Cluster | None) -> Reader | None:
    """Return None if workers cannot fetch the file, or PyArrow cannot parse its footer."""
    with file.reading():
        if (location := place_of(file, cluster)) is None:
            return None
        with location.open() as content:
            footer = read_footer(content)
        return _RowGroupReader(location, footer, cluster.workers if cluster else 1) if footer else None


class _RowGroupReader(Reader):
    def __init__(self, location: Place, footer: ParquetFooter, worker_count: int) -> None:
        metadata = footer.metadata
        self.name = location.name
        self.size = footer.row_count
        self.columns = footer.decoder.importer.columns
        self._location = location
        self._decoder = footer.decoder
        self._block_rows = min(max(self.size // max(8, 4 * worker_count), 4096), _BLOCK_ROWS)
        # The footer is followed by its length and the magic number, of four bytes each.
        self._footer_range = range(location.size - metadata.serialized_size - 8, location.size)
        self._row_groups = [_describe_row_group(metadata, number) for number in range(metadata.num_row_groups)]
        with _fetch_ranges(location, [self._footer_range]) as path:
            self._uses_polars = can_use_polars(footer, path)

    def blocks(self, rows: int | None) -> Iterator[Block]:
        first_row = row_count = uncompressed_size = 0
        row_groups: list[_RowGroup] = []
        for row_group in self._row_groups:
            row_groups.append(row_group)
            row_count += row_group.row_count
            uncompressed_size += row_group.uncompressed_size
            is_full = row_count >= (rows or self._block_rows) or uncompressed_size >= _BLOCK_BYTES
            if row_count and (is_full or row_group is self._row_groups[-1]):
                yield _RowGroupBlock(
                    self._location,
                    self._decoder,
                    self._uses_polars,
                    self._footer_range,
                    row_groups,
                    first_row,
                    row_count,
                )
                first_row += row_count
                row_count = uncompressed_size = 0
                row_groups = []


@dataclass
class _RowGroupBlock(Block):
    location: Place
    decoder: ParquetDecoder
    uses_polars: bool
    footer_range: range
    row_groups: Sequence[_RowGroup]
    first_row: int
    size: int

    def read(self) -> Parsed:
        byte_ranges = [self.footer_range, *(row_group.byte_range for row_group in self.row_groups)]
        with reading(self.location.name), _fetch_ranges(self.location, byte_ranges) as path:
            return Parsed(numbered(self.decoder.importer.add_index(self._decode(path), self.first_row)))

    def _decode(self, path: Path) -> pl.DataFrame:
        if self.uses_polars:
            with suppress(*POLARS_FAILURES):
                return scan_parquet(path).slice(self.first_row, self.size).collect()
        with path.open("rb") as content:
            return pl.concat(self.decoder.read_frames(content, [row_group.number for row_group in self.row_groups]))


def _describe_row_group(metadata: Any, number: int) -> _RowGroup:
    row_group = metadata.row_group(number)
    starts = []
    ends = []
    for column in map(row_group.column, range(row_group.num_columns)):
        starts.append(min(filter(None, [column.dictionary_page_offset, column.data_page_offset]), default=0))
        ends.append(starts[-1] + column.total_compressed_size)
    byte_range = range(min(starts, default=0), max(ends, default=0))
    return _RowGroup(number, row_group.num_rows, row_group.total_byte_size, byte_range)


@contextmanager
def _fetch_ranges(location: Place, byte_ranges: Sequence[range]) -> Iterator[Path]:
    """Yield a local file with these bytes. An object's go to their offsets in a sparse file."""
    with location.open() as content:
        if isinstance(location, SharedFile):
            yield location.path
            return
        with tempfile.NamedTemporaryFile(prefix="rowmill-") as copy:
            for byte_range in byte_ranges:
                copy.seek(content.seek(byte_range.start))
                copy.write(content.read(len(byte_range)))
            copy.flush()
            yield Path(copy.name)
