"""Columns of text as addresses that kernels can follow."""

import numpy as np
import polars as pl

from rowmill.storage import text_kernels
from rowmill.storage.text_kernels import PAGE_BITS, Texts

# Below this, Polars costs less than loading the kernels.
KERNEL_ROWS = 2048
_NEWEST = pl.CompatLevel.newest()


class Addresses:
    """Keeps the memory alive that they point to."""

    def __init__(self) -> None:
        self.buffers: list[int] = []
        self._arrays: list[object] = []

    def of(self, chunk: pl.Series) -> tuple[int, int, int, int]:
        """The address of its first view and of its validity bits or 0, its first bit, and its place in `buffers`.

        An Int64 column has numbers instead of views, and the place -1.
        """
        self._arrays.append(array := chunk.to_arrow(compat_level=_NEWEST))
        validity, views, *data = array.buffers()
        bits, first_buffer = validity.address if array.null_count else 0, len(self.buffers)
        if chunk.dtype == pl.Int64:
            return views.address + 8 * array.offset, bits, array.offset, -1
        self.buffers += [buffer.address if buffer else 0 for buffer in data]
        return views.address + 16 * array.offset, bits, array.offset, first_buffer


class TextColumn:
    def __init__(self, column: pl.Series) -> None:
        self._addresses, chunks, start = Addresses(), [], 0
        for chunk in filter(len, column.get_chunks()):
            chunks.append((start, *self._addresses.of(chunk)))
            start += len(chunk)
        table = np.array([*chunks, (start, 0, 0, 0, 0)], np.int64)
        pages = table[:, 0].searchsorted(np.arange(0, start, 1 << PAGE_BITS), "right") - 1
        self.texts = Texts(table, pages, np.array(self._addresses.buffers, np.int64))


def may_be_loose(text: pl.Series) -> bool:
    """False only if no value is empty, has a space at either end, or holds a carriage return."""
    if len(text) < KERNEL_ROWS:
        return bool(len(text))
    column = TextColumn(text)
    return text_kernels.any_loose(column.texts)
