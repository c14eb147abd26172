"""A pass over a table without its values, which finds the columns and cuts the keys into ranges of a bounded size."""

import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import closing
from typing import NamedTuple

from rowmill.connectors.hbase.address import Address
from rowmill.connectors.hbase.cells import is_placeholder
from rowmill.connectors.hbase.gateway import Gateway
from rowmill.errors import InputError

MAX_COLUMNS = 4096
_PIECE_ROWS, _PIECE_BYTES = 1024, 1 << 20
_BLOCK_ROWS, _BLOCK_BYTES, _BLOCK_VALUES = 8192, 8 << 20, 1 << 20
# What a cell costs as Python objects, besides its name and value.
_CELL_BYTES = 160
_REGIONS_AT_ONCE = 8


class KeyRange(NamedTuple):
    """From `start` up to `stop`. An empty key is the table's beginning or end."""

    start: bytes
    stop: bytes
    rows: int = 0
    size: int = 0


class Survey:
    def __init__(self, address: Address, only: Iterable[bytes] | None = None) -> None:
        self._address, self._only = address, None if only is None else frozenset(only)
        self._is_abandoned = threading.Event()
        # The cells that it has met, of those that it looks for.
        self.cells: set[bytes] = set()

    def of_regions(self, starts: list[bytes]) -> list[KeyRange]:
        regions = zip(starts, [*starts[1:], b""], strict=True)
        with ThreadPoolExecutor(_REGIONS_AT_ONCE, "rowmill-hbase") as pool:
            try:
                surveys = [pool.submit(list, self.pieces(*region)) for region in regions]
                for survey in wait(surveys, return_when=FIRST_EXCEPTION).done:
                    survey.result()
            finally:
                self._is_abandoned.set()
        return [piece for survey in surveys for piece in survey.result()]

    def pieces(self, start: bytes = b"", stop: bytes = b"") -> Iterator[KeyRange]:
        """Small ranges that together are the whole one."""
        if self._is_abandoned.is_set():
            return
        rows = size = 0
        gateway = Gateway(self._address, InputError, was_reached=True)
        with gateway, closing(gateway.scan(start, stop, lengths_only=True)) as scan:
            for fetched in scan:
                if self._is_abandoned.is_set():
                    return
                for row in fetched:
                    if rows >= _PIECE_ROWS or size >= _PIECE_BYTES:
                        yield KeyRange(start, row.row, rows, size)
                        start, rows, size = row.row, 0, 0
                    rows, size = rows + 1, size + len(row.row)
                    for cell, content in row.columns.items():
                        length = int.from_bytes(content.value)
                        size += _CELL_BYTES + len(cell) + length
                        if cell not in self.cells:
                            self._meet(cell, length)
        yield KeyRange(start, stop, rows, size)

    def _meet(self, cell: bytes, length: int) -> None:
        if not is_placeholder(cell, length) and (self._only is None or cell in self._only):
            self.cells.add(cell)
        if self._only is None and len(self.cells) > MAX_COLUMNS:
            raise InputError(
                f"{self._address} has more than {MAX_COLUMNS:,} columns. Choose some with names= (--names)."
            )


def joined(pieces: Iterable[KeyRange], rows: int | None, columns: int) -> Iterator[KeyRange]:
    """Adjacent pieces, joined into the ranges that one worker reads at a time."""
    most_rows = min(rows or _BLOCK_ROWS, _BLOCK_VALUES // columns)
    held = None
    for piece in pieces:
        if held:
            piece = KeyRange(held.start, piece.stop, held.rows + piece.rows, held.size + piece.size)
        held = piece
        if held.rows >= most_rows or held.size >= _BLOCK_BYTES:
            yield held
            held = None
    if held:
        yield held
