"""Fixed-width binary records as an input."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa
from numpy.typing import NDArray

from rowmill.columns import ROW, Columns
from rowmill.connectors.blocks import FaultBlock, numbered
from rowmill.connectors.input_file import ENCODING_ADVICE, InputFile, read_errors, unreadable_past_here
from rowmill.connectors.layout import Field, Layout
from rowmill.protocols import Block, Parsed, Reader, Unreadable


class BinaryReader(Reader):
    def __init__(self, file: InputFile, layout: Layout, skip: int, encoding: str | None) -> None:
        self.name, self.size = file.name, file.size
        self.columns = Columns(pl.Schema({field.name: field.dtype for field in layout.columns}))
        self._file, self._layout, self._skip, self._encoding = file, layout, skip, encoding

    def blocks(self, rows: int | None) -> Iterator[Block]:
        width, fitting = self._layout.size, max(self._file.block_bytes() // self._layout.size, 1)
        with self._file.reading():
            stream = self._file.open_bytes()
        try:
            skip = self._skip
            while skip and not stream.ended:
                stream.fill(min(skip, 1 << 20))
                skip -= len(stream.take(min(skip, len(stream.data))))
            while not stream.ended:
                stream.fill(min(rows or fitting, fitting) * width)
                if whole := len(stream.data) // width * width:
                    yield _BinaryBlock(stream.take(whole), self._layout, self._encoding, stream.progress())
            if skip:
                yield FaultBlock(self.columns.schema, f"the file is shorter than the {self._skip} bytes to skip")
            elif stream.data:
                cause = f"the file ends after {len(stream.data)} of the record's {width} bytes"
                yield FaultBlock(self.columns.schema, f"{cause}. It is cut short, or the layout is not its own")
        except read_errors() as error:
            yield FaultBlock(self.columns.schema, unreadable_past_here(error))
        finally:
            stream.close()


@dataclass
class _BinaryBlock(Block):
    data: bytearray
    layout: Layout
    encoding: str | None
    size: int

    def read(self) -> Parsed:
        records = np.frombuffer(self.data, self.layout.record)
        columns, undecodable = [], np.zeros(len(records), np.bool_)
        for field in self.layout.columns:
            values = np.ascontiguousarray(records[field.name], field.element)
            if field.kind == "text":
                columns.append(self._decode(values, undecodable).alias(field.name))
            else:
                columns.append(_column(field, values))
        rows = numbered(pl.DataFrame(columns))
        if not undecodable.any():
            return Parsed(rows)
        bad = Unreadable(rows.filter(undecodable).select(ROW), f"a text field cannot be decoded. {ENCODING_ADVICE}")
        return Parsed(rows.filter(~undecodable), [bad])

    def texts(self, places: Sequence[int]) -> Sequence[str]:
        width = self.layout.size
        return [self.data[place * width : (place + 1) * width].hex() for place in places]

    def _decode(self, cells: NDArray[np.uint8], undecodable: NDArray[np.bool_]) -> pl.Series:
        """Text ends at its first zero byte, as in C. Marks the records whose text is not in the encoding."""
        raw = pa.array(cells.view(f"S{cells.shape[1]}").ravel(), pa.binary())
        if self.encoding is None:
            try:
                return pl.Series(raw.cast(pa.string())).replace("", None)
            except pa.ArrowInvalid:
                pass
        decoded: list[str | None] = [None] * len(cells)
        for place, value in enumerate(raw.to_pylist()):
            try:
                decoded[place] = value.decode(self.encoding or "utf-8") or None
            except UnicodeError:
                undecodable[place] = True
        return pl.Series(decoded, dtype=pl.String)


def _column(field: Field, values: NDArray[Any]) -> pl.Series:
    if field.kind == "bytes":
        cells = pa.Array.from_buffers(pa.binary(field.count), len(values), [None, pa.py_buffer(values)])
        return pl.Series(field.name, cells.cast(pa.binary()))
    return pl.Series(field.name, values != 0 if field.kind == "bool" else values)
