"""One connection to Rserve, which is one R process."""

import socket
import struct
import time
from contextlib import suppress
from typing import Any

import numpy as np

from rowmill.errors import RError
from rowmill.r import wire
from rowmill.r.address import Address
from rowmill.r.replies import malformed

_LOGIN, _EVALUATE, _SET_ENCODING = 0x01, 0x03, 0x82
_TEXT, _VALUE = 4, 10
_HEADER = struct.Struct("<IIII")
_OK, _FAILED = 0x10001, 0x10002
_CONNECT_SECONDS = 10
# Pieces below this size are joined, since each send costs a system call.
_SMALL = 1 << 14
_SEND_BUFFER = 4 << 20
_REFUSALS = {
    0x41: "it refused the user name or password",
    0x4B: "the batch is larger than its maxinbuf setting. Raise that, or lower batch_rows",
    0x4C: "the result is larger than its maxsendbuf setting. Raise that, or lower batch_rows",
    0x4D: "it ran out of memory. Lower batch_rows",
    0x7F: "R abandoned the call, and gave no reason",
}
# Ctrl-C ends a wait that has a timeout. Under the signal handler of Polars, one without it is restarted.
_UNLIMITED_SECONDS = 24 * 24 * 3600


class Connection:
    """Its methods raise TimeoutError when R takes too long, and another OSError when R is gone."""

    def __init__(self, address: Address) -> None:
        self._address = address
        self._socket = _connect(address.place)
        self._deadline: float | None = time.monotonic() + _CONNECT_SECONDS
        try:
            self._greet()
        except BaseException:
            self.close()
            raise

    def evaluate(self, expression: wire.Encoded, timeout: float | None) -> Any:
        self._deadline = None if timeout is None else time.monotonic() + timeout
        answer = self._request(_EVALUATE, wire.tagged(_VALUE, expression))
        try:
            return wire.decode(*wire.untag(wire.untag(answer)[1])[:2])
        except ValueError as error:
            raise malformed(str(error)) from None

    def interrupt(self) -> None:
        """Ends a call that another thread is waiting on."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._socket.close()

    def _greet(self) -> None:
        greeting = bytes(self._receive(32))
        if not greeting.startswith(b"Rsrv0103QAP1"):
            raise RError(f"What answers at {self._address} is not Rserve in its plain mode.")
        logins = {greeting[at : at + 4] for at in range(12, 32, 4) if greeting[at : at + 2] == b"AR"}
        if logins and self._address.login is None:
            raise RError(f"Rserve at {self._address} needs a login. Give it as rserve://user:password@host:port.")
        if logins and b"ARpt" not in logins:
            raise RError(f"Rserve at {self._address} takes only crypt passwords. Set 'plaintext enable' for it.")
        if logins:
            self._request(_LOGIN, wire.tagged(_TEXT, [f"{self._address.login}\0".encode()]))
        self._request(_SET_ENCODING, wire.tagged(_TEXT, [b"utf8\0"]))

    def _request(self, command: int, pieces: wire.Encoded) -> memoryview:
        size = wire.size_of(pieces)
        waiting = bytearray(_HEADER.pack(command, size & 0xFFFFFFFF, 0, size >> 32))
        for piece in pieces:
            if len(piece) < _SMALL:
                waiting += piece
            else:
                self._send(waiting)
                self._send(piece)
                waiting.clear()
        self._send(waiting)
        status, low, _, high = _HEADER.unpack(self._receive(_HEADER.size))
        if status & 0xFFFFFF not in (_OK, _FAILED):
            self.interrupt()  # Nothing tells where the next answer starts.
            raise malformed("it has no valid header")
        answer = self._receive(high << 32 | low)
        if status != _OK:
            reason = _REFUSALS.get(status >> 24 & 0x7F, f"it answered with status {status:#x}")
            raise RError(f"Rserve failed: {reason}.")
        return answer

    def _send(self, data: bytes | bytearray | memoryview) -> None:
        if data:
            self._keep_deadline()
            self._socket.sendall(data)

    def _receive(self, size: int) -> memoryview:
        try:
            data = rest = np.empty(size, np.uint8).data  # It takes up memory only as it is filled.
        except MemoryError, ValueError:
            self.interrupt()
            raise RError(f"Rserve's answer of {size:,} bytes does not fit in memory. Lower batch_rows.") from None
        while rest:
            self._keep_deadline()
            if not (received := self._socket.recv_into(rest)):
                raise ConnectionResetError("the connection was closed")
            rest = rest[received:]
        return data

    def _keep_deadline(self) -> None:
        remaining = _UNLIMITED_SECONDS if self._deadline is None else self._deadline - time.monotonic()
        self._socket.settimeout(max(remaining, 0.001))


def _connect(place: str | tuple[str, int]) -> socket.socket:
    if not isinstance(place, str):
        connected = socket.create_connection(place, _CONNECT_SECONDS)
        connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return connected
    connected = socket.socket(socket.AF_UNIX)
    try:
        with suppress(OSError):  # Room for a batch spares the two processes many turns.
            connected.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER)
        connected.connect(place)
    except OSError:
        connected.close()
        raise
    return connected
