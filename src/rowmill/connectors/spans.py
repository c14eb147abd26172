"""Byte ranges of a file or a stored object, which a worker on another machine can fetch by itself."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from rowmill.connectors.input_file import InputFile, reading
from rowmill.connectors.object_store import CHANGED, StoredObject
from rowmill.connectors.text_stream import MAX_RECORD_BYTES
from rowmill.protocols import Cluster

_LINE_END = re.compile(rb"\n|\r(?=[^\n])")
_SLACK = 1 << 16


@dataclass(frozen=True)
class SharedFile:
    name: str
    path: Path
    size: int
    modified: int

    def open(self) -> IO[bytes]:
        try:
            file = self.path.open("rb")
        except FileNotFoundError:
            raise OSError(f"a worker has no file {self.path}. Use a path that all machines share") from None
        status = os.fstat(file.fileno())
        if (status.st_size, status.st_mtime_ns) != (self.size, self.modified):
            file.close()
            raise OSError(f"{CHANGED}, or a worker has another file at {self.path}")
        return file


Place = SharedFile | StoredObject


def place_of(file: InputFile, cluster: Cluster | None) -> Place | None:
    """None if only the driver can read it, or only from its start."""
    if file.is_pipe or file.is_copy or file.compression:
        return None
    if file.stored:
        return file.stored
    if not (cluster and cluster.sees(file.path.resolve())):
        return None
    status = file.path.stat()
    return SharedFile(file.name, file.path.resolve(), status.st_size, status.st_mtime_ns)


@dataclass(frozen=True)
class Span:
    place: Place
    start: int
    end: int

    def fetch(self) -> bytes:
        with reading(self.place.name), self.place.open() as file:
            file.seek(self.start)
            return file.read(self.end - self.start)


@dataclass(frozen=True)
class Lines:
    start: int
    data: bytes
    # True if the line after these begins in the span too, and is past the limit.
    is_cut_off: bool


@dataclass(frozen=True)
class LineSpan(Span):
    """Stands for the whole lines that begin in it."""

    is_first: bool

    def lines(self) -> Lines:
        base = self.start - (not self.is_first)
        with reading(self.place.name), self.place.open() as file:
            file.seek(base)
            data, end = file.read(self.end - base + _SLACK), self.end - base
            before = None if self.is_first else _LINE_END.search(data, 0, end)
            start = 0 if self.is_first else before.end() if before else end
            if start >= end:
                return Lines(self.end, b"", False)
            while not (after := _LINE_END.search(data, end - 1)) and base + len(data) < self.place.size:
                last = max(data.rfind(b"\n", 0, end) + 1, data.rfind(b"\r", 0, end) + 1)
                if len(data) - last > MAX_RECORD_BYTES:
                    return Lines(base + start, data[start:last], True)
                data += file.read(min(4 * (len(data) - end), MAX_RECORD_BYTES + 1 + last - len(data)))
        return Lines(base + start, data[start : after.end() if after else None], False)


def line_spans(place: Place, start: int, size: int) -> Iterator[LineSpan]:
    """`start` is where a line begins."""
    for at in range(start, place.size, size):
        yield LineSpan(place, at, min(at + size, place.size), at == start)
