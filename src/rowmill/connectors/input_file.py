"""One input file or pipe as a stream of bytes: inflated, and in UTF-8 if it is text."""

import bz2
import codecs
import io
import lzma
import os
import shutil
import sys
import tempfile
import weakref
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

import polars as pl
from isal import igzip, isal_zlib

from rowmill import arrow as pa
from rowmill.connectors.files.multistream import MultistreamReader
from rowmill.connectors.object_store import StoredObject
from rowmill.connectors.text_stream import TextStream
from rowmill.errors import InputError, first_line

STANDARD = "-"
# A file of up to this size costs less to parse than a batch of its own does.
SMALL_BYTES = 256 << 10
ENCODING_ADVICE = 'Give the file\'s encoding, such as encoding="cp1252" (--encoding cp1252)'
_BOMS = {codecs.BOM_UTF32_LE: "utf-32", codecs.BOM_UTF32_BE: "utf-32"}
_BOMS |= {codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16", codecs.BOM_UTF8: "utf-8"}


class InputFile:
    def __init__(self, path: str | StoredObject, compression: str | None, encoding: str | None) -> None:
        self.stored = path if isinstance(path, StoredObject) else None
        path = path.name if isinstance(path, StoredObject) else path
        self.name = "standard input" if path == STANDARD else os.fsencode(path).decode(errors="backslashreplace")
        self.path = Path(path)
        self._standard = path == STANDARD
        self.compression = compression
        self._encoding = encoding
        self.is_copy = False
        # A pipe can be read only once.
        self.is_pipe = self._standard or not (self.stored or self.path.is_file())

    @property
    def size(self) -> int:
        return 0 if self.is_pipe else self.stored.size if self.stored else self.path.stat().st_size

    @property
    def version(self) -> object:
        if self.is_pipe or self.stored:
            return self.stored
        return _version(self.path.stat())

    def read_small(self, most: int) -> tuple[bytes, int, object] | None:
        """Up to `most` first bytes, the size and the `version`, with few system calls.

        None unless it is a small, plain, local file that can be read. The usual way of reading explains a failure.
        """
        if self.is_pipe or self.stored or self.compression:
            return None
        try:
            file = os.open(self.path, os.O_RDONLY)
            try:
                status = os.fstat(file)
                if status.st_size > SMALL_BYTES:
                    return None
                return os.read(file, min(most, status.st_size + 1)), status.st_size, _version(status)
            finally:
                os.close(file)
        except OSError:
            return None

    def block_bytes(self, workers: int = 1) -> int:
        """Large enough to spread the cost of a batch, and small enough to share a small file among workers."""
        expected = self.size * (4 if self.compression else 1)
        pieces = 4 * workers if workers > 1 else min(2 + 2 * (expected >> 22), 8)
        return min(max(expected // pieces + 1, SMALL_BYTES), 8 << 20) if expected else 1 << 20

    def spool(self) -> None:
        """Copies a pipe to a temporary file, for formats that must be read twice or from the end."""
        if self.is_pipe:
            self.make_local()

    def make_local(self) -> None:
        """Copies a pipe or a stored object to a temporary file, for libraries that need a path."""
        if self.is_pipe or self.stored:
            with self.reading(), ExitStack() as stack, self.replace_with_copy() as copy:
                shutil.copyfileobj(self._raw(stack), copy)

    @contextmanager
    def replace_with_copy(self) -> Iterator[IO[bytes]]:
        """Yield a temporary file, which is read instead of the input once it is written."""
        with tempfile.NamedTemporaryFile(delete=False) as copy:
            weakref.finalize(self, Path(copy.name).unlink)
            yield copy
        self.path = Path(copy.name)
        self._standard = self.is_pipe = False
        self.stored = None
        self.is_copy = True

    def reading(self) -> AbstractContextManager[None]:
        return reading(self.name)

    def member_name(self) -> str:
        """The name of the one file in a zip archive."""
        self.spool()
        with self.reading(), ExitStack() as stack, zipfile.ZipFile(self._raw(stack)) as archive:
            return _only_member(archive).filename

    def open_text(self) -> TextStream:
        with ExitStack() as stack:
            stream, raw = self._inflated(stack)
            start = stream.read(4)
            bom = next((bom for bom in _BOMS if start.startswith(bom)), b"")
            encoding = codecs.lookup(_BOMS.get(bom) or self._encoding or "utf-8").name
            if encoding in ("utf-8", "utf-8-sig"):
                return TextStream(stream, start.removeprefix(bom), None, raw, stack.pop_all())
            decoder = codecs.getincrementaldecoder(encoding)()
            return TextStream(stream, decoder.decode(start).encode(), decoder, raw, stack.pop_all())

    def open_bytes(self) -> TextStream:
        """The bytes as they are, with no regard to an encoding."""
        with ExitStack() as stack:
            stream, raw = self._inflated(stack)
            return TextStream(stream, b"", None, raw, stack.pop_all())

    def _inflated(self, stack: ExitStack) -> tuple[Any, IO[bytes] | None]:
        """The stream, and the file under it if that can tell its position."""
        raw = stream = self._raw(stack)
        if self.compression == "gzip":
            # The file object itself has no `readinto` but one that copies.
            stream = stack.enter_context(igzip.open(raw))._buffer  # type: ignore[no-untyped-call]
        elif self.compression == "zstd":
            stream = io.BufferedReader(stack.enter_context(pa.CompressedInputStream(raw, "zstd")))
        elif self.compression in ("bzip2", "xz"):
            decompressor = bz2.BZ2Decompressor if self.compression == "bzip2" else lzma.LZMADecompressor
            stream = io.BufferedReader(MultistreamReader(raw, decompressor))
        elif self.compression == "zip":
            archive = stack.enter_context(zipfile.ZipFile(raw))
            try:
                stream = stack.enter_context(archive.open(_only_member(archive)))
            except RuntimeError as error:  # It is encrypted, or packed in an unknown way.
                raise OSError(f"{first_line(error).rpartition('> ')[2]}. Unpack it first") from None
        return stream, None if self.is_pipe else raw

    def _raw(self, stack: ExitStack) -> Any:
        if self._standard:
            if sys.stdin is None:
                raise OSError("it is closed")
            # A replacement such as StringIO has no binary buffer.
            return sys.stdin.buffer if hasattr(sys.stdin, "buffer") else io.BytesIO(sys.stdin.read().encode())
        return stack.enter_context(self.stored.open() if self.stored else self.path.open("rb"))


def _version(status: os.stat_result) -> object:
    return status.st_ino, status.st_size, status.st_mtime_ns


def _only_member(archive: zipfile.ZipFile) -> zipfile.ZipInfo:
    members = [one for one in archive.infolist() if not one.is_dir() and not one.filename.startswith("__MACOSX/")]
    if len(members) != 1:
        raise OSError(f"the archive holds {len(members)} files, and only an archive of one is read. Unpack it first")
    return members[0]


def read_errors() -> tuple[Any, ...]:
    unpacking = EOFError, isal_zlib.error, zlib.error, lzma.LZMAError, zipfile.BadZipFile
    return OSError, UnicodeError, *unpacking, pa.ArrowException, pl.exceptions.PolarsError


@contextmanager
def reading(name: str) -> Iterator[None]:
    try:
        yield
    except read_errors() as error:
        raise InputError(f"Cannot read {name}: {explain(error)}.") from error


def unreadable_past_here(error: BaseException) -> str:
    return f"the file cannot be read past here: {explain(error)}"


def explain(error: BaseException) -> str:
    if isinstance(error, UnicodeError):
        return f"it is not in the encoding that was expected ({first_line(error)}). {ENCODING_ADVICE}"
    if isinstance(error, EOFError) or "Truncated" in str(error):
        return "the compressed data is cut short"
    return getattr(error, "strerror", None) or first_line(error).rstrip(".")
