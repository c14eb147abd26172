"""Runs of small delimited files as one block each, since a batch costs more than a small file's rows do."""

import bisect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from rowmill.connectors.csv_block import CsvBlock, Shape
from rowmill.connectors.csv_reader import CsvReader
from rowmill.connectors.input_file import SMALL_BYTES
from rowmill.connectors.typed import TypedReader
from rowmill.protocols import Block, Parsed, Reader

_MOST_BYTES = 2 << 20


@dataclass
class JoinedBlock(Block):
    """All the records of some readers that follow each other."""

    block: Block
    names: Sequence[str]
    # How many of its records come before each reader's.
    starts: Sequence[int]
    size: int
    locates = True

    def read(self) -> Parsed:
        return self.block.read()

    def locate(self, place: int) -> tuple[str, int]:
        file = bisect.bisect_right(self.starts, place) - 1
        return self.names[file], place - self.starts[file] + 1

    def texts(self, places: Sequence[int]) -> Sequence[str] | pl.Series | None:
        return self.block.texts(places)


def joined_blocks(readers: Sequence[Reader]) -> Iterator[tuple[int, Block]]:
    """The blocks of all readers, each after the place of its first reader. The cuts depend on the files alone."""
    most = min(max(sum(reader.size for reader in readers) // 8, SMALL_BYTES), _MOST_BYTES)
    first = 0
    while first < len(readers):
        shape, texts = _run(readers, first, most)
        if shape and len(texts) > 1:
            if any(texts):
                yield first, _join(readers[first : first + len(texts)], texts, shape)
            first += len(texts)
        else:
            for block in readers[first].blocks(None):
                yield first, block
            first += 1


def _run(readers: Sequence[Reader], first: int, most: int) -> tuple[Shape | None, list[bytes]]:
    """The texts of the readers from `first` on that can be one block of about `most` bytes, and their shape."""
    shape, texts, size = None, list[bytes](), 0
    for place in range(first, len(readers)):
        reader = readers[place]
        reader = reader.reader if isinstance(reader, TypedReader) else reader
        if size >= most or not isinstance(reader, CsvReader) or reader.shape != (shape or reader.shape):
            break
        if reader.could_swell(size + reader.size) or (text := reader.joinable_text()) is None:
            break
        shape, size = reader.shape, size + reader.size
        texts.append(text)
    return shape, texts


def _join(readers: Sequence[Reader], texts: Sequence[bytes], shape: Shape) -> JoinedBlock:
    data = b"".join(texts)
    # A block of its own counts them, since a block keeps what it has found.
    starts = CsvBlock(data, shape, False).records_before(np.cumsum([0, *map(len, texts[:-1])]))
    block: Block = CsvBlock(data, shape, False)
    block = readers[0].typed(block) if isinstance(readers[0], TypedReader) else block
    names, size = [reader.name for reader in readers], sum(reader.size for reader in readers)
    return JoinedBlock(block, names, starts.tolist(), size)
