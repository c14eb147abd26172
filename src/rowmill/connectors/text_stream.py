"""Bytes on their way from a file to blocks of whole records."""

import codecs
import io
import os
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import IO, Any

MAX_RECORD_BYTES = 64 << 20
RECORD_TOO_LONG = "the record is longer than the limit of 64 MB"


class Broken(Exception):
    """The text stops making sense, so that no later record can be trusted."""


class TextStream:
    """UTF-8 bytes that have been read but not yet taken, and the stream that more come from."""

    def __init__(
        self,
        stream: Any,
        start: bytes,
        decoder: codecs.IncrementalDecoder | None,
        raw: IO[bytes] | None,
        stack: ExitStack,
    ) -> None:
        self.data = bytearray(start)
        self.ended = False
        self._stream = stream
        self._decoder = decoder
        self._raw = raw
        self._reported = 0
        self.close = weakref.finalize(self, stack.close)

    def fill(self, size: int) -> None:
        """Reads until `data` has this many bytes or the stream ends."""
        if size - len(self.data) > 1 << 20 and not (self.ended or self._decoder):  # This saves a copy.
            larger, held = bytearray(size), len(self.data)
            larger[:held] = self.data
            with memoryview(larger) as view:
                held += self._stream.readinto(view[held:])
            self.data = larger if held == size else larger[:held]
        while len(self.data) < size and not self.ended:
            more = self._stream.read(size - len(self.data))
            self.ended = not more
            self.data += self._decoder.decode(more, self.ended).encode() if self._decoder else more

    def take(self, size: int) -> bytearray:
        if size < len(self.data) // 2:
            taken = self.data[:size]
            del self.data[:size]
        else:
            taken, self.data = self.data, self.data[size:]
            del taken[size:]
        return taken

    def whole_lines(self, size: int) -> Iterator[bytearray]:
        """The rest, about `size` bytes at a time. Only the last piece may lack a line end."""
        wanted = size
        while self.data or not self.ended:
            self.fill(wanted)
            end = len(self.data) if self.ended else self.data.rfind(b"\n") + 1 or self.data.rfind(b"\r") + 1
            if end:
                yield self.take(end)
            elif len(self.data) > MAX_RECORD_BYTES:
                raise Broken(RECORD_TOO_LONG)
            wanted = size + len(self.data) if end else min(4 * wanted, MAX_RECORD_BYTES + 1)

    @property
    def position(self) -> int | None:
        """Where in the file the bytes that are not yet taken start. None unless they are the file's own."""
        is_own = self._raw is self._stream and not self._decoder
        return self._raw.tell() - len(self.data) if self._raw and is_own else None

    def seek(self, position: int) -> None:
        """To a `position` that the file had."""
        self._stream.seek(position)
        self.data.clear()

    def take_lines(self, size: int, without: bytes | None = None) -> bytes | None:
        """Just over `size` bytes that end a line, in one read and no copy.

        None, with nothing taken, if they hold `without`, if no line ends there, or if this is not a plain file.
        """
        if (start := self.position) is None or self.ended or not isinstance(self._stream.raw, io.FileIO):
            return None
        file = self._stream.fileno()
        rest_of_line = os.pread(file, 1 << 13, start + size).find(b"\n") + 1
        lines = os.pread(file, size + rest_of_line, start) if rest_of_line else b""
        if not lines or (without and without in lines):
            return None
        self.seek(start + len(lines))
        return lines

    def apply_filter(self, make_filter: Callable[[TextStream], io.RawIOBase]) -> TextStream:
        """Return a stream of the bytes that the filter makes of this one, which it owns."""
        stack = ExitStack()
        stack.callback(self.close)
        return TextStream(io.BufferedReader(make_filter(self)), b"", None, self._raw, stack)

    def progress(self) -> int:
        """How many bytes of the file on disk were read since the last call."""
        before, self._reported = self._reported, self._raw.tell() if self._raw and not self._raw.closed else 0
        return max(self._reported - before, 0)
