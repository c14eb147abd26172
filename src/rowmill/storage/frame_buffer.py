"""The rows of one commit, for an output that sends them later or may have to send them again."""

import tempfile
from collections.abc import Iterator
from typing import IO

import polars as pl

from rowmill.storage.disk import writing

MEMORY_BYTES = 32 << 20


class FrameBuffer:
    """Frames beyond MEMORY_BYTES go to an unnamed temporary file, which not even a crash leaves behind."""

    def __init__(self) -> None:
        self.size = 0
        # Each frame, or its offset and length in the file.
        self._parts: list[pl.DataFrame | tuple[int, int]] = []
        self._file: IO[bytes] | None = None

    def add(self, frame: pl.DataFrame) -> None:
        self.size += int(frame.estimated_size()) + 16 * frame.height
        if self.size <= MEMORY_BYTES:
            self._parts.append(frame)
            return
        with writing(f"temporary files in {tempfile.gettempdir()}"):
            self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115
            offset = self._file.seek(0, 2)
            length = self._file.write(frame.write_ipc(None, compression="lz4").getbuffer())
            self._file.flush()
        self._parts.append((offset, length))

    def read_frames(self, start: int = 0) -> Iterator[pl.DataFrame]:
        """Yield the frames from index `start`, in the order in which they were added."""
        for part in self._parts[start:]:
            if isinstance(part, pl.DataFrame):
                yield part
            else:
                assert self._file is not None
                offset, length = part
                self._file.seek(offset)
                yield pl.read_ipc(self._file.read(length))

    def close(self) -> None:
        self._parts.clear()
        if self._file:
            self._file.close()
