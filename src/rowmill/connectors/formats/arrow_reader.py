"""An Arrow IPC file, in the file or the stream format, as an input."""

from collections.abc import Iterator

import polars as pl
import pyarrow as pa

from rowmill.columns import Columns
from rowmill.connectors.blocks import frame_blocks
from rowmill.connectors.formats.arrow_import import ArrowImporter, add_index
from rowmill.connectors.input_file import InputFile
from rowmill.protocols import Block, Reader


class ArrowReader(Reader):
    def __init__(self, file: InputFile) -> None:
        file.make_local()
        self.name = file.name
        self._file = file
        self._importer: ArrowImporter | None = None
        with file.reading(), pa.OSFile(str(file.path)) as content:
            self._is_stream = content.read(6) != b"ARROW1"
            content.seek(0)
            try:
                reader = pa.ipc.open_stream(content) if self._is_stream else pa.ipc.open_file(content)
            except pa.ArrowNotImplementedError:  # Polars writes 128-bit integers, which only it reads.
                if self._is_stream:
                    raise
                self.columns = Columns(self._scan().collect_schema())
                return
            row_count = None if self._is_stream else reader.count_rows()
            self._importer = ArrowImporter(reader.schema, row_count)
        self.columns = self._importer.columns
        self.size = row_count or 0

    def blocks(self, rows: int | None) -> Iterator[Block]:
        with self._file.reading():
            yield from frame_blocks(self._read_frames(), rows, self.size)

    def _scan(self) -> pl.LazyFrame:
        return pl.scan_ipc(self._file.path.resolve(), glob=False, hive_partitioning=False)

    def _read_frames(self) -> Iterator[pl.DataFrame]:
        if self._importer is None:
            return self._scan().collect_batches()
        if self._is_stream or self._importer.needs_conversion:
            return add_index(self._importer.convert_batches(self._read_batches()), self._importer)
        return add_index(self._scan().collect_batches(), self._importer)

    def _read_batches(self) -> Iterator[pa.RecordBatch]:
        with pa.OSFile(str(self._file.path)) as content:
            if self._is_stream:
                yield from pa.ipc.open_stream(content)
            else:
                reader = pa.ipc.open_file(content)
                yield from map(reader.get_batch, range(reader.num_record_batches))
