"""A table as an output."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import polars as pl

from rowmill.columns import Columns, match_name
from rowmill.connectors.hbase.address import Address
from rowmill.connectors.hbase.cells import KEY, NEW_FAMILY, Families
from rowmill.connectors.hbase.gateway import Change, Gateway
from rowmill.connectors.text_sink import check_writable_as_text
from rowmill.connectors.unfit import Check, CheckedOutput, first_cause, refuse_unfit, where
from rowmill.connectors.writer import Discard
from rowmill.dtypes import format_as_text
from rowmill.errors import JobError, OutputError, choices
from rowmill.protocols import DELETE, Operator, Output, Run, Sink, Staging
from rowmill.storage.frame_buffer import FrameBuffer

# HBase allows 32,767 bytes, less what it adds to a key to look up its region.
MAX_KEY_BYTES = 32_000
_REQUEST_BYTES = 2 << 20
_REQUEST_ROWS = 4096
# Upper bounds for what Thrift's protocols add to a request, to each of its rows and to each of their cells.
_HEADER_BYTES, _ROW_BYTES, _CELL_BYTES = 1024, 24, 32
_MAX_FAMILY_BYTES = 128


@dataclass(frozen=True)
class HBaseOutput(CheckedOutput):
    address: Address
    key: tuple[str, ...]
    columns: tuple[str, ...] = ()
    # Key columns that the user's `columns=` leaves out, which are not also stored as cells.
    unstored: tuple[str, ...] = ()
    deletes: bool = False

    @property
    def target(self) -> str:
        return str(self.address)

    @property
    def at_least_once(self) -> bool:
        return True

    def for_deletes(self) -> Output:
        return replace(self, deletes=True, columns=self.key, unstored=())

    def open(self, columns: Columns, run: Run) -> Sequence[Operator]:
        self._key_in(columns.schema)
        return super().open(columns, run)

    def check(self, schema: pl.Schema) -> Check:
        return functools.partial(_check_rows, self._encoding(schema))

    def open_sink(self, schema: pl.Schema, staging: Staging | None) -> Sink:
        encoding = self._encoding(schema)
        if staging is None:
            with _Table(self.address) as table:
                table.layout.cells(encoding.stored)
            return Discard()
        table = staging.keep(self.address, functools.partial(_Table, self.address))
        sink = _TableSink(table, encoding)
        staging.before_commit(lambda: sink.send_rows(staging.delivery.dropped_columns.get(self.target, ())))
        return sink

    def _key_in(self, schema: pl.Schema) -> list[str]:
        if schema and self.key == (KEY,) and match_name(KEY, schema) is None:
            raise JobError(
                f"Each row of {self.name} needs a row key. Name a column that tells the rows apart with key= (--key), "
                f"or give them a column {KEY!r}. {choices(KEY, schema)}"
            )
        return Columns(schema).find_all(self.key) if schema else []

    def _encoding(self, schema: pl.Schema) -> _Encoding:
        check_writable_as_text(schema)
        key, settings = self._key_in(schema), self.address.settings
        unstored = {DELETE, *(match_name(name, schema) for name in self.unstored)}
        if self.deletes or [name.lower() for name in key] == [KEY]:
            unstored.update(key)
        frame_bytes = int(settings.frame_mb * (1 << 20)) - _HEADER_BYTES if settings.transport == "framed" else None
        return _Encoding(self.name, key, [name for name in schema if name not in unstored], frame_bytes)


@dataclass(frozen=True)
class _Encoded:
    keys: pl.Series
    values: Sequence[pl.Series]
    # At least what each row takes in a request.
    sizes: pl.Series
    deleted: pl.Series


@dataclass(frozen=True)
class _Encoding:
    name: str
    key: Sequence[str]
    stored: Sequence[str]
    frame_bytes: int | None

    def encode(self, rows: pl.DataFrame) -> _Encoded:
        keys, values = _row_keys(rows[:, self.key]), [_as_bytes(rows[name]) for name in self.stored]
        # One more cell than there are columns, for the placeholder.
        fixed = sum(_CELL_BYTES + _MAX_FAMILY_BYTES + len(name.encode()) for name in (*self.stored, ""))
        lengths = [column.bin.size().cast(pl.Int64) for column in (keys, *values)]
        sizes = sum((length.fill_null(0) for length in lengths[1:]), lengths[0].fill_null(0)) + fixed + _ROW_BYTES
        deleted = rows[DELETE].fill_null(False) if DELETE in rows.columns else pl.repeat(False, rows.height, eager=True)
        return _Encoded(keys, values, sizes, deleted)

    def unfit(self, encoded: _Encoded) -> pl.Series | None:
        length, key = encoded.keys.bin.size().fill_null(0), ", ".join(self.key)
        causes = [
            where(length == 0, f"the row key ({key}) is null or empty, which HBase does not allow"),
            where(length > MAX_KEY_BYTES, f"the row key ({key}) is longer than {MAX_KEY_BYTES:,} bytes"),
        ]
        if self.frame_bytes:
            cause = "the row is larger than a frame. Raise the gateway's limit, and then the setting frame_mb"
            causes.append(where((encoded.sizes > self.frame_bytes) & ~encoded.deleted, cause))
        return first_cause(causes)


def _check_rows(encoding: _Encoding, rows: pl.DataFrame) -> pl.Series | None:
    return encoding.unfit(encoding.encode(rows)) if rows.height else None


def _as_bytes(values: pl.Series) -> pl.Series:
    return values if values.dtype == pl.Binary else format_as_text(values).cast(pl.Binary)


def _row_keys(key: pl.DataFrame) -> pl.Series:
    """The one key column's text or, for several, a JSON list of their texts."""
    if key.width == 1:
        return _as_bytes(key.to_series())
    return _as_bytes(pl.select(pl.concat_list([format_as_text(column) for column in key.get_columns()])).to_series())


class _Table(Gateway):
    """The connection that serves all the commits of a stream, with the families that the table has or will have."""

    def __init__(self, address: Address) -> None:
        super().__init__(address, OutputError)
        try:
            names = self.families()
            self._exists = names is not None
            self.layout = Families(address, names or [address.settings.family or NEW_FAMILY])
        except BaseException:
            self.close()
            raise

    def ensure(self) -> None:
        if not self._exists:
            self.create(self.layout.names[0])
            self._exists = True


class _TableSink(Sink):
    """HBase has no transaction, so no row is sent until every check of the push has passed."""

    def __init__(self, table: _Table, encoding: _Encoding) -> None:
        self._table = table
        self._encoding = encoding
        self._buffer = FrameBuffer()
        self._cells = list(table.layout.cells(encoding.stored))
        family = self._cells[0].partition(b":")[0].decode() if self._cells else table.layout.address.settings.family
        self._placeholder = f"{family or table.layout.names[0]}:".encode()

    def encode(self, rows: pl.DataFrame) -> pl.DataFrame | None:
        if not rows.height:
            return None
        encoded = self._encoding.encode(rows)
        refuse_unfit(self._encoding.unfit(encoded), self._encoding.name)
        columns = [encoded.deleted, encoded.keys, encoded.sizes, *encoded.values]
        return pl.DataFrame([column.alias(str(index)) for index, column in enumerate(columns)])

    def append(self, encoded: pl.DataFrame | None) -> None:
        if encoded is not None:
            self._buffer.add(encoded)

    def send_rows(self, dropped_columns: Sequence[str]) -> None:
        """Each write sets every column, so of the rows with one key only a removal and the last write matter."""
        self._table.ensure()
        dropped_cells = [cell for cell in self._table.layout.cells(dropped_columns) if cell not in self._cells]
        nulls = [(cell, None) for cell in dropped_cells]
        nulls_size = sum(_CELL_BYTES + len(cell) for cell in dropped_cells)
        for frame in self._buffer.read_frames():
            is_deleted, keys = frame.get_columns()[:2]
            if is_deleted.any():
                self._remove(keys.filter(is_deleted).unique(maintain_order=True))
            rows = frame.filter(keys.is_last_distinct() & ~is_deleted).iter_rows()
            self._send(((key, [*self._row(values), *nulls]), size + nulls_size) for _, key, size, *values in rows)
        self._buffer.close()

    def abort(self) -> None:
        self._buffer.close()

    def _remove(self, keys: pl.Series) -> None:
        # Asked anew, since a table may gain a family while a stream runs.
        whole_row = [(family.encode(), None) for family in self._table.families() or self._table.layout.names]
        size = _ROW_BYTES + len(whole_row) * (_CELL_BYTES + _MAX_FAMILY_BYTES)
        self._send(((key, whole_row), len(key) + size) for key in keys)

    def _row(self, values: list[bytes | None]) -> list[tuple[bytes, bytes | None]]:
        cells = dict(zip(self._cells, values, strict=True))
        if values.count(None) == len(values):
            cells[self._placeholder] = b""
        return list(cells.items())

    def _send(self, changes: Iterable[tuple[Change, int]]) -> None:
        for request in _requests(changes, min(self._encoding.frame_bytes or _REQUEST_BYTES, _REQUEST_BYTES)):
            self._table.mutate(request)


def _requests(changes: Iterable[tuple[Change, int]], limit: int) -> Iterator[list[Change]]:
    request: list[Change] = []
    total = 0
    for change, size in changes:
        if request and (total + size > limit or len(request) == _REQUEST_ROWS):
            yield request
            request, total = [], 0
        request.append(change)
        total += size
    if request:
        yield request
