"""The musiXmatch format: a vocabulary, then a line for each song with the numbers and counts of its words."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa
from numpy.typing import NDArray

from rowmill.columns import Columns
from rowmill.connectors import mxm_kernels as kernels
from rowmill.connectors.blocks import FaultBlock, numbered, unreadable
from rowmill.connectors.csv_block import NOT_UTF8
from rowmill.connectors.csv_header import skip_lines
from rowmill.connectors.input_file import InputFile, read_errors, unreadable_past_here
from rowmill.connectors.text_stream import Broken, TextStream
from rowmill.errors import InputError
from rowmill.protocols import Block, Parsed, Reader

_IDS = ("track_id", "mxm_id")
_SCHEMA = pl.Schema(
    {"track_id": pl.String(), "mxm_id": pl.String(), "words": pl.List(pl.Categorical), "counts": pl.List(pl.Int64)}
)
_FIRST_CONTENT = re.compile(rb"(?:^|[\r\n]) *+([^#\r\n][^\r\n]*)")
_BYTES_PER_SONG = 500
# Its columns take several times as much, and should stay in the processor's cache.
_MOST_BLOCK_BYTES = 4 << 20
_CAUSES = {
    kernels.NO_IDS: "the line does not start with a track id and a musiXmatch id",
    kernels.NOT_A_PAIR: "a field after the two ids is not index:count, with two whole numbers",
    kernels.OUTSIDE: "a word's index is outside the vocabulary, which runs from 1 to {:,}",
    kernels.TWICE: "a word's index comes twice",
    kernels.OTHER_VOCABULARY: "the line starts another vocabulary. Keep the songs of each in a file of their own",
}


class MxmReader(Reader):
    columns = Columns(_SCHEMA, frozenset(_IDS))

    def __init__(self, file: InputFile, skip: int = 0) -> None:
        file.spool()
        self.name, self.size = file.name, file.size
        self._file, self._skip = file, skip
        with file.reading():
            stream = self._open()
            found = None
            with suppress(Broken):
                found = next(filter(None, map(_FIRST_CONTENT.search, _whole_lines(stream, 1 << 17))), None)
            stream.close()
            if not found or not found[1].startswith(b"%"):
                raise InputError(f"{self.name} is not in the musiXmatch format: no % line of words precedes the songs.")
            self._vocabulary_line = found[1]
            self._vocabulary = pl.Series([word.strip() for word in found[1][1:].decode().rstrip(", ").split(",")])

    def blocks(self, rows: int | None) -> Iterator[Block]:
        size = min(self._file.block_bytes(), _MOST_BLOCK_BYTES)
        with self._file.reading():
            stream = self._open()
        try:
            for data in _whole_lines(stream, min(rows * _BYTES_PER_SONG, size) if rows else size):
                yield _MxmBlock(data, self._vocabulary_line, self._vocabulary, stream.progress())
        except Broken as fault:
            yield FaultBlock(_SCHEMA, str(fault))
        except read_errors() as error:
            yield FaultBlock(_SCHEMA, unreadable_past_here(error))
        finally:
            stream.close()

    def _open(self) -> TextStream:
        stream = self._file.open_text()
        skip_lines(stream, self._skip, self.name)
        return stream


def _whole_lines(stream: TextStream, size: int) -> Iterator[bytes | bytearray]:
    """Pieces that each end with a line end, which the kernel relies on."""
    yield from iter(lambda: stream.take_lines(size), None)
    for piece in stream.whole_lines(size):
        if stream.ended:
            piece += b"\n"
        yield piece


@dataclass
class _MxmBlock(Block):
    data: bytes | bytearray = field(repr=False)
    vocabulary_line: bytes = field(repr=False)
    vocabulary: pl.Series = field(repr=False)
    size: int = 0

    def read(self) -> Parsed:
        records, columns = self._parse()
        faults, causes = records[:, kernels.FAULT], {}
        for place in np.flatnonzero(faults).tolist():
            causes[place] = _CAUSES[faults[place]].format(len(self.vocabulary))
        rows = pl.DataFrame(columns)
        try:
            rows = rows.cast(dict.fromkeys(_IDS, pl.String))
        except pl.exceptions.PolarsError:
            broken = [place for place, ids in enumerate(rows[_IDS].rows()) if not _is_utf8(b",".join(ids))]
            causes = dict.fromkeys(broken, NOT_UTF8) | causes
        if not causes:
            return Parsed(numbered(rows))
        good = [place for place in range(len(records)) if place not in causes]
        # The songs after another vocabulary would get the wrong words.
        is_fatal = {place: faults[place] == kernels.OTHER_VOCABULARY for place in causes}
        groups = {fatal: [place for place in causes if is_fatal[place] == fatal] for fatal in set(is_fatal.values())}
        bad = [unreadable(places, [causes[place] for place in places], fatal) for fatal, places in groups.items()]
        return Parsed(numbered(rows[good].cast(dict.fromkeys(_IDS, pl.String)), good), bad)

    def texts(self, places: Sequence[int]) -> Sequence[str]:
        bounds = self._parse()[0][list(places)][:, [kernels.START, kernels.END]]
        return [self.data[start:end].decode(errors="backslashreplace") for start, end in bounds]

    def _parse(self) -> tuple[NDArray[np.int64], dict[str, pl.Series]]:
        """The kernel's facts about each record, and the columns, with the ids still as bytes."""
        text = np.frombuffer(self.data, np.uint8)
        records = np.empty((np.count_nonzero(text <= ord("\r")), 6), np.int64)
        track_ids, mxm_ids = _room(len(text), np.uint8), _room(len(text), np.uint8)
        most_pairs = len(text) // len(",1:1")
        words, counts = _room(most_pairs, np.uint32), _room(most_pairs, np.int64)
        vocabulary_line, last_song = np.frombuffer(self.vocabulary_line, np.uint8), np.full(len(self.vocabulary), -1)
        found = kernels.parse_songs(text, vocabulary_line, last_song, records, track_ids, mxm_ids, words, counts)
        records = records[:found]
        pairs = records[-1, kernels.PAIRS_END] if found else 0

        def cut(kind: pa.DataType, ends: int, *content: Any, items: pa.Array | None = None) -> pl.Series:
            buffers = [None, *map(pa.py_buffer, (np.append(0, records[:, ends]), *content))]
            return pl.Series(pa.Array.from_buffers(kind, found, buffers, children=None if items is None else [items]))

        named = pa.DictionaryArray.from_arrays(_array(words[:pairs]), self.vocabulary.to_arrow(), safe=False)
        return records, {
            "track_id": cut(pa.large_binary(), kernels.TRACK_END, track_ids),
            "mxm_id": cut(pa.large_binary(), kernels.MXM_END, mxm_ids),
            "words": cut(pa.large_list(named.type), kernels.PAIRS_END, items=named),
            "counts": cut(pa.large_list(pa.int64()), kernels.PAIRS_END, items=_array(counts[:pairs])),
        }


def _room(size: int, dtype: type) -> NDArray[Any]:
    """Arrow's allocator uses memory again, where NumPy's has the system clear new pages for each block."""
    return np.frombuffer(pa.allocate_buffer(size * np.dtype(dtype).itemsize), dtype)


def _array(values: NDArray[Any]) -> pa.Array:
    """Unlike pa.array, this does not import pandas."""
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [None, pa.py_buffer(values)])


def _is_utf8(text: bytes) -> bool:
    return text.decode(errors="replace").encode() == text
