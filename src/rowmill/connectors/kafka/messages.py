"""A run of messages as a block. Whatever a message holds, it is exactly one record."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import polars as pl

from rowmill.columns import MESSAGE_KEY, ROW, Columns, set_columns
from rowmill.connectors.blocks import numbered, unreadable
from rowmill.connectors.csv_block import is_utf8
from rowmill.connectors.options import ReadOptions
from rowmill.connectors.typed import with_types
from rowmill.dtypes import ColumnTypes
from rowmill.errors import JobError
from rowmill.protocols import Block, Parsed, Reader, Unreadable

METADATA = {"key": pl.String(), "partition": pl.Int64(), "offset": pl.Int64(), "time": pl.Datetime("ms", "UTC")}
EMPTY = "the message is empty"
_BINARY_KEY = 'the key is not UTF-8. To keep its bytes, give types={"_key": pl.Binary}'


@dataclass(frozen=True)
class Messages:
    # None for a tombstone.
    values: list[bytes | None] = field(repr=False)
    # "partition" and "offset", and "key" and "time" if they are needed.
    facts: pl.DataFrame = field(repr=False)
    # The keys of a sample of the messages that have both a key and a value, by index.
    sampled_keys: Mapping[int, bytes] = field(default_factory=dict, repr=False)

    def __len__(self) -> int:
        return len(self.values)


class Format(ABC):
    """How the values of messages become rows."""

    # True if its columns are text that was never given a type.
    is_untyped = False

    def __init__(self, options: ReadOptions) -> None:
        self.options = options

    @abstractmethod
    def declared(self) -> ColumnTypes | None:
        """The fields, if the options leave nothing for the messages to tell."""

    @abstractmethod
    def survey(self, values: list[bytes]) -> ColumnTypes:
        """The fields of the valid messages."""

    def settle(self, found: ColumnTypes, *, open_ended: bool) -> ColumnTypes:
        """The fields to read, given those found. `open_ended` says that messages which were not surveyed will come."""
        return found

    @abstractmethod
    def parse(self, values: list[bytes], fields: ColumnTypes) -> Parsed:
        """One record for each value, with its place among them as ROW."""

    def utf8(self, values: Sequence[bytes | None]) -> tuple[list[bytes], Sequence[int] | None, dict[int, str]]:
        """The values that have text, their places unless that is all of them, and the causes of those left out."""
        encoding = self.options.encoding
        if encoding is None and all(values):
            return values, None, {}  # type: ignore[return-value]
        texts, causes = {}, {}
        for place, value in enumerate(values):
            try:
                if value is not None:
                    texts[place] = value.decode(encoding).encode() if encoding else value
            except UnicodeError:
                causes[place] = f"the text is not {encoding}"
        return list(texts.values()), list(texts), causes


class Decoder:
    """Makes rows of one topic's messages: their fields, then the metadata, then `types=`."""

    def __init__(self, name: str, format: Format, fields: ColumnTypes) -> None:
        self._name, self._format, self._fields, options = name, format, fields, format.options
        self._metadata = {f"_{fact}": METADATA[fact] for fact in options.metadata}
        if "_key" in self._metadata and options.types.get("_key") == pl.Binary:
            self._metadata["_key"] = pl.Binary()
        if taken := [column for column in self._metadata if column in fields]:
            raise JobError(f"The messages of {name} have a field {taken[0]!r}, so metadata= cannot add that column.")
        self._untyped = frozenset(fields if format.is_untyped else ())
        self.columns = self._typed(Parsed(pl.Schema({**fields, **self._metadata}).to_frame())).columns

    def __call__(self, messages: Messages) -> Parsed:
        values, places, causes = self._format.utf8(messages.values)
        parsed = self._format.parse(values, self._fields)
        parsed = parsed if places is None else around(parsed, places, causes)
        rows, bad = parsed.rows, list(parsed.unreadable)
        if self._metadata:
            rows = self._with_metadata(rows, messages.facts, bad)
        (block,) = self._typed(Parsed(rows, bad)).blocks(None)
        typed = block.read()
        tombstones = pl.DataFrame() if places is None else _tombstones(messages)
        return Parsed(typed.rows, typed.unreadable, tombstones, key_samples=_select_key_samples(typed.rows, messages))

    def _typed(self, parsed: Parsed) -> Reader:
        schema = pl.Schema({name: dtype for name, dtype in parsed.rows.schema.items() if name != ROW})
        return with_types(_Ready(self._name, Columns(schema, self._untyped), parsed), self._format.options)

    def _with_metadata(self, rows: pl.DataFrame, facts: pl.DataFrame, bad: list[Unreadable]) -> pl.DataFrame:
        added = [facts[name[1:]].gather(rows[ROW]).alias(name) for name in self._metadata]
        rows = set_columns(rows, added)[:, [*self._fields, *self._metadata, ROW]]
        if self._metadata.get("_key") == pl.String and (unfit := _not_utf8(rows["_key"])):
            bad.append(Unreadable(rows[unfit, [ROW]], _BINARY_KEY))
            rows = rows[np.delete(np.arange(rows.height), unfit)]
        return set_columns(rows, [rows[name].cast(dtype) for name, dtype in self._metadata.items()])


@dataclass
class MessageBlock(Block):
    name: str
    messages: Messages
    decoder: Decoder
    locates = True

    def __post_init__(self) -> None:
        self.size = len(self.messages)

    def read(self) -> Parsed:
        return self.decoder(self.messages)

    def locate(self, place: int) -> tuple[str, int]:
        facts = self.messages.facts
        return f"{self.name}, partition {facts['partition'][place]}", facts["offset"][place]

    def texts(self, places: Sequence[int]) -> Sequence[str]:
        return [(self.messages.values[place] or b"").decode(errors="backslashreplace") for place in places]


@dataclass
class _Ready(Reader, Block):
    """Rows that have been parsed, in the form that `with_types` takes."""

    name: str
    columns: Columns
    parsed: Parsed

    def blocks(self, rows: int | None) -> Iterator[Block]:
        yield self

    def read(self) -> Parsed:
        return self.parsed


def around(parsed: Parsed, places: Sequence[int], causes: Mapping[int, str]) -> Parsed:
    """Some of a block's records, with the `places` that they have in it, and the bad ones that were set aside."""
    in_block = pl.Series(ROW, places, pl.Int64)

    def move(rows: pl.DataFrame) -> pl.DataFrame:
        return set_columns(rows, [in_block.gather(rows[ROW])])

    bad = [Unreadable(move(one.rows), one.cause) for one in parsed.unreadable]
    return Parsed(move(parsed.rows), [*bad, unreadable(list(causes), list(causes.values()))] if causes else bad)


def _not_utf8(values: pl.Series) -> list[int]:
    try:
        values.cast(pl.String)
    except pl.exceptions.PolarsError:
        return [place for place, value in enumerate(values) if value and not is_utf8(value)]
    return []


def _select_key_samples(rows: pl.DataFrame, messages: Messages) -> pl.DataFrame:
    if not messages.sampled_keys:
        return pl.DataFrame()
    samples = rows[np.flatnonzero(np.isin(rows[ROW].to_numpy(), list(messages.sampled_keys)))]
    return samples.hstack([pl.Series(MESSAGE_KEY, [messages.sampled_keys[row] for row in samples[ROW]], pl.Binary)])


def _tombstones(messages: Messages) -> pl.DataFrame:
    places = [place for place, value in enumerate(messages.values) if value is None]
    if not places:
        return pl.DataFrame()
    return numbered(messages.facts[places, ["key"]], places)
