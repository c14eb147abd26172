"""Decompresses xz and bzip2 files that consist of several streams.

The standard library's file classes stop without an error at padding between streams, and at a later stream that is
corrupt, because they take both for trailing garbage.
"""

import bz2
import io
import lzma
from collections.abc import Buffer, Callable
from typing import IO

_READ_BYTES = 1 << 16


class MultistreamReader(io.RawIOBase):
    def __init__(
        self, file: IO[bytes], make_decompressor: Callable[[], bz2.BZ2Decompressor | lzma.LZMADecompressor]
    ) -> None:
        self._file = file
        self._make_decompressor = make_decompressor
        self._decompressor = make_decompressor()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Buffer) -> int:
        view = memoryview(buffer).cast("B")
        while view:
            compressed = b""
            if self._decompressor.eof:
                compressed = self._skip_padding(self._decompressor.unused_data)
                if not compressed:
                    break
                self._decompressor = self._make_decompressor()
            elif self._decompressor.needs_input:
                compressed = self._file.read(_READ_BYTES)
                if not compressed:
                    raise EOFError("the file ends inside a compressed stream")
            if data := self._decompressor.decompress(compressed, len(view)):
                view[: len(data)] = data
                return len(data)
        return 0

    def _skip_padding(self, data: bytes) -> bytes:
        """Return the first bytes of the next stream, or none at the end of the file."""
        while not (stream_start := data.lstrip(b"\0")):
            data = self._file.read(_READ_BYTES)
            if not data:
                break
        return stream_start
