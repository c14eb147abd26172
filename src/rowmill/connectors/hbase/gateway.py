"""One connection to a Thrift gateway, with the time-outs and retries that happybase lacks."""

import logging
import re
import struct
import time
from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from typing import Any, Self

import happybase
import Hbase_thrift as thrift  # happybase makes this module.
from thriftpy2.protocol.cybin import ProtocolError
from thriftpy2.thrift import TException

from rowmill.connectors.hbase.address import Address
from rowmill.errors import RowmillError, choices, first_line

# A row key, and a value for each `family:qualifier`. None removes the cell, or all of a bare `family`.
Change = tuple[bytes, Sequence[tuple[bytes, bytes | None]]]

_FAILURES = (TException, ProtocolError, OSError, struct.error, UnicodeError)
_FROM_HBASE = (thrift.IOError, thrift.IllegalArgument)
# The gateway sends Java's exceptions as text. Trying again cannot help with these.
_LASTING = re.compile(
    r"TableNotFound|TableNotEnabled|NamespaceNotFound|NoSuchColumnFamily|AccessDenied|RowTooBig|SpaceLimiting"
    r"|IllegalArgumentException|DoNotRetryIOException"
)
_FETCH_ROWS = 2048
_FETCH_CELLS = 50_000

# Without a handler, Python prints a traceback for each connection that is refused.
logging.getLogger("thriftpy2").addHandler(logging.NullHandler())


class Gateway:
    """Connects on first use. A gateway that has never answered is not tried again, unless `was_reached`."""

    def __init__(self, address: Address, error: type[RowmillError], was_reached: bool = False) -> None:
        self._address, self._error, self._was_reached = address, error, was_reached
        self._table = address.table.encode()
        self._connection: Any = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            with suppress(*_FAILURES):
                connection.close()

    def families(self) -> list[str] | None:
        """The table's column families, or None if there is no such table."""

        def describe(client: Any) -> list[str] | None:
            try:
                described = client.getColumnDescriptors(self._table)
            except thrift.IOError as error:
                if "TableNotFoundException" in _message(error):
                    return None
                raise
            return sorted(name.decode(errors="replace").removesuffix(":") for name in described)

        return self._call(describe)

    def no_such_table(self) -> RowmillError:
        names = [name.decode() for name in self._call(lambda client: client.getTableNames())]
        table = self._address.table
        return self._error(f"HBase at {self._address.gateway} has no table {table!r}. {choices(table, names)}")

    def create(self, family: str) -> None:
        described = thrift.ColumnDescriptor(
            name=f"{family}:".encode(), maxVersions=1, bloomFilterType="ROW", blockCacheEnabled=True
        )

        def create(client: Any) -> None:
            try:
                client.createTable(self._table, [described])
            except (thrift.AlreadyExists, thrift.IOError) as error:
                if not isinstance(error, thrift.AlreadyExists) and "TableExistsException" not in _message(error):
                    raise

        self._call(create)

    def region_starts(self) -> list[bytes]:
        regions = self._call(lambda client: client.getTableRegions(self._table))
        return sorted({b"", *(region.startKey or b"" for region in regions)})

    def scan(self, start: bytes, stop: bytes, lengths_only: bool = False) -> Generator[list[Any]]:
        """The rows from `start` up to `stop`, a few at a time. An empty key is the table's beginning or end.

        With `lengths_only`, a cell holds the length of its value as four bytes, high byte first.
        """
        family = self._address.settings.family
        scanner: int | None = None
        last: bytes | None = None
        # A range whose values are read is known to be small. Any other may have very wide rows.
        wanted = 64 if lengths_only else _FETCH_ROWS

        def fetch(client: Any) -> list[Any]:
            nonlocal scanner
            # After any failure the scanner may have moved on, and a restarted gateway gives its number to another.
            used, scanner = scanner, None
            if used is None:
                scan = thrift.TScan(
                    startRow=last or start,
                    stopRow=stop or None,
                    columns=[family.encode()] if family else None,
                    caching=_FETCH_ROWS,
                    filterString=b"KeyOnlyFilter(true)" if lengths_only else None,
                )
                used = client.scannerOpenWithScan(self._table, scan, {})
            rows: list[Any] = client.scannerGetList(used, wanted)
            scanner = used
            return rows

        try:
            while rows := self._call(fetch):
                cells = sum(len(row.columns) for row in rows)
                wanted = max(min(4 * wanted, _FETCH_ROWS, _FETCH_CELLS * len(rows) // cells), 1)
                is_repeat, last = rows[0].row == last, rows[-1].row
                yield rows[is_repeat:]
        finally:
            if scanner is not None and self._connection is not None:
                try:
                    self._connection.client.scannerClose(scanner)
                except _FAILURES:
                    self.close()

    def mutate(self, changes: Sequence[Change]) -> None:
        """One request, in which no key may occur twice: the gateway applies all its puts, then all its removals."""
        mutation = thrift.Mutation
        rows = [
            thrift.BatchMutation(key, [mutation(value is None, cell, value) for cell, value in cells])
            for key, cells in changes
        ]
        # A request that timed out may still be running, and would overwrite the rows sent after its second copy.
        self._call(lambda client: client.mutateRows(self._table, rows, {}), retry_timeouts=False)
        # A removal also hides whatever is put later in the same millisecond.
        time.sleep(0.002)

    def _call[T](self, request: Callable[[Any], T], retry_timeouts: bool = True) -> T:
        deadline, pause = None, 0.0
        while True:
            is_sent = False
            try:
                client = self._client()
                is_sent = True
                result = request(client)
            except _FAILURES as error:
                self.close()
                is_final = _is_lasting(error) or (is_sent and _is_timeout(error) and not retry_timeouts)
                deadline = deadline or time.monotonic() + self._address.settings.retry_seconds
                is_first_contact = not self._was_reached and not isinstance(error, thrift.IOError)
                if is_final or is_first_contact or (pause and time.monotonic() > deadline):
                    raise self._error(self._explain(error, is_sent)) from None
                time.sleep(pause)
                pause = min(2 * pause + 0.05, 2)
            except BaseException:
                self.close()  # A reply may be half read.
                raise
            else:
                self._was_reached = True
                return result

    def _client(self) -> Any:
        if self._connection is None:
            address, settings = self._address, self._address.settings
            self._connection = happybase.Connection(
                address.host,
                address.port,
                timeout=int(settings.timeout_seconds * 1000),
                transport=settings.transport,
                protocol=settings.protocol,
            )
        return self._connection.client

    def _explain(self, error: Exception, is_sent: bool) -> str:
        address, settings = self._address, self._address.settings
        if isinstance(error, _FROM_HBASE):
            return f"HBase failed on {address}: {_message(error)}"
        silence = f"gave no answer in {settings.timeout_seconds:g} s"
        if self._was_reached:
            if _is_timeout(error):
                return f"The gateway of {address} {silence}. If it is only slow, raise the setting timeout_seconds."
            return (
                f"Lost the connection to {address}, and could not go on within {settings.retry_seconds:g} s. "
                "Check the gateway's log, and run the job again."
            )
        if not is_sent:
            return (
                f"Cannot connect to {address}. Check that HBase's Thrift gateway (hbase thrift start) "
                f"is running at {address.gateway}."
            )
        return (
            f"The server at {address.gateway} {silence if _is_timeout(error) else 'did not answer as expected'}. "
            f"Check that it is HBase's Thrift gateway (not thrift2), that HBase is up, and that the settings "
            f"transport={settings.transport} and protocol={settings.protocol} are the gateway's: "
            "--framed there needs transport=framed, and --compact needs protocol=compact."
        )


def _message(error: Any) -> str:
    text = error.message.decode(errors="replace") if isinstance(error.message, bytes) else str(error.message)
    return re.sub(r"\b(?:org|java)\.(?:[a-z0-9]+\.)+(?=[A-Z])", "", first_line(Exception(text)))[:400]


def _is_lasting(error: Exception) -> bool:
    return isinstance(error, _FROM_HBASE) and _LASTING.search(_message(error)) is not None


def _is_timeout(error: BaseException) -> bool:
    return isinstance(error, TimeoutError) or isinstance(error.__context__, TimeoutError)
