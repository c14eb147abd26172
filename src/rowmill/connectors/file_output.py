"""A file, or standard output, as an output."""

import codecs
import io
import os
import re
import stat
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any, cast

import polars as pl

from rowmill.columns import Columns
from rowmill.connectors.file_format import FileFormat
from rowmill.connectors.input_file import STANDARD
from rowmill.connectors.unfit import Check, CheckedOutput
from rowmill.errors import JobError
from rowmill.protocols import Output, Sink, Staging

_DESCRIPTOR_PATH = re.compile(r"(?:/dev|/proc/(?:self|(\d+)))/fd/(\d+)")
_MAX_SYMLINK_DEPTH = 40


def is_stream(path: str) -> bool:
    """Whether it is standard output, an open descriptor, a pipe or a device, which are written as rows come."""
    try:
        kind = stat.S_IFMT(Path(path).stat().st_mode)
    except OSError:  # Staging the file reports why.
        kind = stat.S_IFREG
    return path == STANDARD or kind not in (stat.S_IFREG, stat.S_IFDIR) or find_descriptor(path) is not None


def find_descriptor(path: str) -> int | None:
    """Return the descriptor of this process that a path such as /dev/stdout or /dev/fd/3 names, or None."""
    link = Path(path)
    for _ in range(_MAX_SYMLINK_DEPTH):
        link = Path(os.path.realpath(link.parent), link.name)
        if (match := _DESCRIPTOR_PATH.fullmatch(str(link))) and match[1] in (None, str(os.getpid())):
            return int(match[2])
        try:
            link = link.parent / link.readlink()
        except OSError:
            break
    return None


@dataclass(frozen=True)
class FileOutput(CheckedOutput):
    path: str
    format: FileFormat
    columns: tuple[str, ...] = ()

    def __str__(self) -> str:
        return f"write({self.path})"

    @property
    def name(self) -> str:
        return "standard output" if self.path == STANDARD else self.path

    @property
    def target(self) -> str:
        return self.name if self.path == STANDARD else os.path.realpath(self.path)

    @property
    def file(self) -> Path | None:
        return None if is_stream(self.path) else Path(self.path)

    @property
    def at_least_once(self) -> bool:
        return self.file is None

    def continued(self, *, new_push: bool) -> Output:
        from rowmill.connectors.appending import APPENDABLE
        from rowmill.connectors.tracked_output import TrackedOutput

        if self.file:
            escaped = self.path.replace("{", "{{").replace("}", "}}")
            return TrackedOutput(escaped, self.format, self.columns).continued(new_push=new_push)
        if self.format.name not in APPENDABLE:
            raise JobError(f"A stream can write only CSV, TSV, JSON Lines or binary records to {self.name}.")
        return replace(self, format=replace(self.format, header=self.format.header and new_push))

    def add_file_metadata(self, columns: Columns) -> Output:
        return replace(self, format=replace(self.format, file_metadata=columns.select_file_metadata()))

    @property
    def may_reject_rows(self) -> bool:
        return self.format.may_reject_rows

    def check(self, schema: pl.Schema) -> Check | None:
        return self.format.check(schema, self.name)

    def open_sink(self, schema: pl.Schema, staging: Staging | None) -> Sink:
        return self.format.opener(schema, self.name)(self._open_file(staging))

    def _open_file(self, staging: Staging | None) -> IO[bytes]:
        if staging is None:
            return Path(os.devnull).open("wb")
        if self.file:
            return staging.file(self.file).open("wb")
        if self.path != STANDARD:
            # A pipe stays open between the commits of a stream, or its reader would take the first for the end.
            return cast(IO[bytes], _Unbuffered(staging.keep(self.target, self._open_stream)))
        if sys.stdout is None:
            raise OSError("it is closed")
        if hasattr(sys.stdout, "buffer"):
            return cast(IO[bytes], _Unbuffered(sys.stdout.buffer))
        if self.format.compression or self.format.name not in ("csv", "tsv", "json", "jsonl"):
            raise OSError("sys.stdout was replaced by a text stream, which cannot take a binary format")
        return cast(IO[bytes], _DecodingWriter(sys.stdout))

    def _open_stream(self) -> IO[bytes]:
        descriptor = find_descriptor(self.path)
        if descriptor is None:
            return Path(self.path).open("wb", 0)
        # Opening the path again would truncate a file that the shell has opened for appending.
        return open(descriptor, "wb", 0, closefd=False)


class _DecodingWriter(io.RawIOBase):
    """Writes UTF-8 bytes to a text stream that has no binary buffer, as in a notebook or under `redirect_stdout`."""

    def __init__(self, stream: IO[str]) -> None:
        self._stream = stream
        self._decoder = codecs.getincrementaldecoder("utf-8")()

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self._stream.write(self._decoder.decode(bytes(data)))
        self._stream.flush()
        return len(data)


class _Unbuffered(io.RawIOBase):
    """Passes each write on at once, and can be closed without closing the stream."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        if sys.stdout is not None:
            sys.stdout.flush()
        view = memoryview(data).cast("B")
        written = 0
        while written < len(view):  # A raw stream may take only a part.
            written += self._stream.write(view[written:])
        self._stream.flush()
        return written
