"""A local Parquet file as an input."""

from collections.abc import Iterator
from pathlib import Path

import polars as pl

from rowmill.columns import Columns
from rowmill.connectors.blocks import frame_blocks
from rowmill.connectors.formats.arrow_import import add_index
from rowmill.connectors.formats.parquet_footer import ParquetFooter, read_footer
from rowmill.connectors.input_file import InputFile
from rowmill.protocols import Block, Reader

# Polars raises these for a feature that it lacks, as well as for a corrupt file.
POLARS_FAILURES = (pl.exceptions.PolarsError, pl.exceptions.PanicException)


def scan_parquet(path: Path) -> pl.LazyFrame:
    return pl.scan_parquet(path.resolve(), glob=False, hive_partitioning=False)


def can_use_polars(footer: ParquetFooter, path: Path) -> bool:
    """Whether the footer has nothing unusual, and Polars finds the same columns in it as PyArrow."""
    try:
        return (
            not footer.requires_pyarrow and scan_parquet(path).collect_schema() == footer.decoder.importer.file_schema
        )
    except POLARS_FAILURES:
        return False


class ParquetReader(Reader):
    def __init__(self, file: InputFile) -> None:
        file.make_local()
        self.name = file.name
        self._file = file
        with file.reading(), file.path.open("rb") as content:
            footer = read_footer(content)
            self._decoder = footer.decoder if footer else None
            self._uses_polars = footer is None or can_use_polars(footer, file.path)
            if footer:
                self.columns = footer.decoder.importer.columns
                self.size = footer.row_count
            else:
                self.columns = Columns(scan_parquet(file.path).collect_schema())
                self.size = scan_parquet(file.path).select(pl.len()).collect().item()

    def blocks(self, rows: int | None) -> Iterator[Block]:
        frames = self._read_frames()
        with self._file.reading():
            yield from frame_blocks(
                add_index(frames, self._decoder.importer) if self._decoder else frames, rows, self.size
            )

    def _read_frames(self) -> Iterator[pl.DataFrame]:
        """If Polars fails on a page, such as one with an encoding that it lacks, PyArrow continues at that row."""
        skipped_count = 0
        if self._uses_polars:
            try:
                for frame in scan_parquet(self._file.path).collect_batches():
                    yield frame
                    skipped_count += frame.height
                return
            except POLARS_FAILURES:
                if self._decoder is None:
                    raise
        assert self._decoder is not None
        with self._file.path.open("rb") as content:
            for frame in self._decoder.read_frames(content):
                yield frame.slice(skipped_count)
                skipped_count = max(skipped_count - frame.height, 0)
