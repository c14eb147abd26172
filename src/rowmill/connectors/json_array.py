"""A JSON array of objects. It is turned into JSON Lines a block at a time, and never parsed whole."""

import re
from collections.abc import Iterator
from contextlib import closing, suppress

import numpy as np
from numpy.typing import NDArray

from rowmill.connectors.input_file import InputFile, read_errors
from rowmill.connectors.json_limits import NESTING, broken_limit, without_escapes
from rowmill.connectors.json_reader import JsonLinesReader
from rowmill.connectors.text_stream import MAX_RECORD_BYTES, RECORD_TOO_LONG, Broken, TextStream

_QUOTE, _COMMA, _LF, _CR, _SPACE = b'",\n\r '
# For bytes.translate: 1 for the bytes that give JSON its shape, and for line ends.
_MARKS = bytes(byte in b'"[]{},\n\r' for byte in range(256))
_WHITE = b" \t\r\n"


class JsonArrayReader(JsonLinesReader):
    """Also takes objects that follow each other with no array around them, as many .json files hold."""

    def _pieces(self, stream: TextStream, size: int) -> Iterator[bytes]:
        first = _next_byte(stream)
        if first == b"[":
            stream.take(1)
            yield from _elements(stream, size, in_array=True)
            if _next_byte(stream):
                raise Broken("there is more text after the end of the array")
        elif first == b"{":
            yield from _elements(stream, size, in_array=False)
        else:
            raise Broken("the file does not start with a JSON array or object" if first else "the file is empty")


def starts_with_array(file: InputFile) -> bool:
    """Whether it starts as an array of objects does, which JSON Lines never do."""
    file.spool()
    with suppress(*read_errors()), closing(file.open_text()) as stream:
        stream.fill(256)
        return bool(re.match(rb"\s*\[\s*\{", stream.data))
    return False


def _next_byte(stream: TextStream) -> bytes:
    """Passes over white space."""
    while True:
        stream.take(len(stream.data) - len(stream.data.lstrip(_WHITE)))
        if stream.data or stream.ended:
            return bytes(stream.data[:1])
        stream.fill(1 << 16)


def _elements(stream: TextStream, size: int, *, in_array: bool) -> Iterator[bytes]:
    wanted = size
    while True:
        stream.fill(wanted)
        lines, used, is_closed = _as_lines(stream.data, in_array)
        if used:
            stream.take(used)
            yield lines
        if is_closed or (stream.ended and not in_array and not stream.data.strip(_WHITE)):
            return
        if stream.ended and not used:
            raise Broken("the JSON ends too early: the file is cut short, or a quote or a bracket is not closed")
        if len(stream.data) > MAX_RECORD_BYTES:
            raise Broken(f"{RECORD_TOO_LONG}, or a quote or a bracket is not closed")
        if not used and len(stream.data) > 1 << 22 and (cause := broken_limit(stream.data)):
            raise Broken(cause)
        wanted = size + len(stream.data) if used else min(4 * wanted, MAX_RECORD_BYTES + 1)


def _as_lines(data: bytearray, in_array: bool) -> tuple[bytes, int, bool]:
    """The whole elements at the start of the data, one a line; the bytes they took; whether the array ends there."""
    places, marks, breaks = _structure(data)
    depth = np.cumsum(NESTING.take(marks), dtype=np.int32)
    closed = np.flatnonzero(depth < 0)[:1]
    is_closed = bool(len(closed) and in_array and marks[closed[0]] == ord("]"))
    if len(closed):
        within = slice(closed[0] + is_closed)
        places, marks, depth = places[within], marks[within], depth[within]
    if in_array:
        ends = places[((marks == _COMMA) & (depth == 0)) | (depth < 0)]
    else:
        ends = places[(NESTING.take(marks) < 0) & (depth == 0)]
    if not len(ends):
        if len(closed):  # Only now, so that the error has the number of its record.
            raise Broken("a bracket closes that was never opened")
        return b"", 0, False
    text = np.frombuffer(data, np.uint8)[: ends[-1] + 1].copy()
    text[breaks[breaks < len(text)]] = _SPACE
    if in_array:
        text[ends] = _LF
        return text.tobytes(), len(text), is_closed
    return np.insert(text, ends + 1, _LF).tobytes(), len(text), False


def _structure(data: bytearray) -> tuple[NDArray[np.int64], NDArray[np.uint8], NDArray[np.int64]]:
    """Outside strings: where the brackets and commas are, which they are, and where the line ends are."""
    plain = without_escapes(data)
    places = np.flatnonzero(np.frombuffer(plain.translate(_MARKS), np.bool_))
    marks = np.frombuffer(plain, np.uint8).take(places)
    is_quote = marks == _QUOTE
    outside = np.flatnonzero(~(np.logical_xor.accumulate(is_quote) | is_quote))
    places, marks = places.take(outside), marks.take(outside)
    return places, marks, places[(marks == _LF) | (marks == _CR)]
