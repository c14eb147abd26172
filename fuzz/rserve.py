"""Whatever Rserve answers, a call gives a valid column for each row, a bad row or a RowmillError.

The first byte chooses which answer of a session is replaced, and how the other bytes are taken: as all that arrives,
as one value, or as choices that build a well-encoded value of any shape. No socket is opened.
"""

import io
import struct
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import polars as pl

from rowmill.columns import Columns
from rowmill.errors import RowmillError
from rowmill.protocols import RowFailure
from rowmill.r import client, wire
from rowmill.r.call import Call, Signature
from rowmill.r.sessions import Sessions

STREAM, VALUE, REPLY, RESULT, COLUMN = FORMS = range(5)
KINDS = ["factor", "integer64", "date", "datetime", "duration", "time", "binary", "struct", "list", "cells"]
TEXTS = [*(kind.encode() for kind in KINDS), b"", b"\xff", b"a", b"x", b"UTC", b"Asia/Tokyo", b"\x80", b"*", b"^a$"]
INTEGERS = [0, 1, 2, 3, -1, -(2**31), 2**31 - 1, 1 << 28]
DOUBLES = [0, 1, 2, -1.5, 86400, 1e9, 1e15, 1e300, np.inf, np.nan]
ROWS = pl.DataFrame({"x": [1.0, 2.0]})
GREETING = b"Rsrv0103QAP1\r\n\r\n--------------\r\n"


def as_bytes(value: wire.Encoded) -> bytes:
    return b"".join(value)


def message(body: bytes) -> bytes:
    return struct.pack("<IIII", 0x10001, len(body), 0, 0) + body


def answer(value: wire.Encoded) -> bytes:
    return message(as_bytes(wire.tagged(10, value)))


def reply(value: wire.Encoded) -> wire.Encoded:
    return wire.group(value, wire.null(), wire.logicals(np.zeros(1)), wire.texts(), wire.raw(b""))


def result(column: wire.Encoded) -> wire.Encoded:
    rows, is_shuffled = wire.doubles(np.array([ROWS.height])), wire.logicals(np.zeros(1))
    return wire.group(rows, wire.texts("y"), wire.group(column), wire.null(), is_shuffled)


def built(choices: Iterator[int], depth: int = 0) -> wire.Encoded:
    size, kind = divmod(next(choices, 0) % 48, 8)

    def some(values: list[Any]) -> list[Any]:
        return [values[next(choices, 0) % len(values)] for _ in range(size)]

    match kind:
        case 1:
            return wire.integers(np.array(some(INTEGERS)))
        case 2:
            return wire.doubles(np.array(some(DOUBLES)))
        case 3:
            return wire.logicals(np.array(some([0, 1, 2])))
        case 4:
            return wire.strings(pl.Series(dtype=pl.String)) if not size else _strings(some(TEXTS))
        case 5:
            return wire.raw(b"raw bytes"[:size])
        case 6 | 7 if depth < 8:
            label = [wire.texts(KINDS[next(choices, 0) % len(KINDS)])] if kind == 7 else []
            return wire.group(*label, *(built(choices, depth + 1) for _ in range(size)))
    return wire.null()


def _strings(values: list[bytes]) -> wire.Encoded:
    return wire.tagged(34, [value + b"\0" for value in values], b"\1")


USUAL = [
    GREETING,
    message(b""),
    answer(wire.null()),
    answer(reply(wire.null())),
    answer(reply(wire.group(wire.texts("x"), wire.texts(), wire.texts("d$x")))),
    answer(reply(wire.group(wire.group(wire.texts("z"), wire.texts("a", "b"), wire.logicals(np.ones(1)))))),
    answer(reply(result(wire.doubles(np.ones(2))))),
]
CALL = len(USUAL) - 1


def first_byte(form: int, turn: int = CALL) -> bytes:
    return bytes([turn * len(FORMS) + form])


SEEDS = [
    *(first_byte(STREAM, turn) + usual for turn, usual in enumerate(USUAL)),
    *(first_byte(VALUE, turn) + usual[20:] for turn, usual in enumerate(USUAL)),
    *(
        first_byte(COLUMN) + bytes(choices)
        for choices in [
            [23, 0, 17, 1, 2, 20, 12, 13],
            *([15, kind, 18, 1, 9] for kind in (1, 2, 4, 5)),
            [23, 3, 18, 1, 5, 12, 15],
            [23, 6, 29, 17, 1, 2],
            [31, 7, 12, 12, 14, 17, 1, 2, 19, 0, 1],
            *([23, kind, 25, 1, 2, 3, 17, 1, 2] for kind in (8, 9)),
        ]
    ),
    first_byte(RESULT) + bytes([46, 10, 2, 12, 13, 14, 0, 20, 11, 12, 11, 0]),
    first_byte(REPLY, CALL - 1) + bytes([46, 14, 30, 12, 13, 12, 12, 11, 1, 0, 11, 0, 4, 5]),
]
WORDS = [
    b"\x10\0\0\0",
    b"\x22\4\0\0a\0\1\1",
    b"\x20\4\0\0",
    b"\x21\x08\0\0",
    b"\x24\x08\0\0",
    b"\x25\4\0\0",
    b"\0\0\0\x80",
]


class Replay(io.BytesIO):
    """Stands in for the socket."""

    recv_into = io.BytesIO.readinto

    def sendall(self, _: object) -> None:
        """Requests change nothing."""

    settimeout = shutdown = sendall


def check(data: bytes, folder: Path) -> None:
    (turn, form), rest = divmod(sum(data[:1]) % (len(FORMS) * len(USUAL)), len(FORMS)), data[1:]
    value = [rest] if form in (STREAM, VALUE) else built(iter(rest))
    value = reply(result(value)) if form == COLUMN else reply(value) if form == RESULT else value
    replaced = rest if form == STREAM else answer(value)
    # A result of the wrong length or order is asked for again.
    arriving = Replay(b"".join([*USUAL[:turn], replaced, *(USUAL[turn + 1 :] or [replaced] * 3)]))
    with (
        mock.patch.object(client, "_connect", return_value=arriving),
        suppress(RowmillError, RowFailure),
        Sessions("f", [], client.Address(str(folder / "socket")), None, 1, lambda _: None) as sessions,
    ):
        run = mock.Mock(is_stream=False, cluster=None, learned=lambda _: {})
        call = Call(
            Signature("f", False, ("x",), {}, {}, None, True), Columns(ROWS.schema), sessions, run, verify=False
        )
        rows = call.apply(ROWS, mock.Mock(spec=["reject", "reserve"]))
        assert rows.height <= ROWS.height
        rows.to_arrow().validate(full=True)
