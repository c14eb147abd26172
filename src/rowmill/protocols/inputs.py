"""What the engine asks of an input."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import polars as pl

from rowmill.columns import Columns
from rowmill.protocols.runners import Cluster
from rowmill.storage.disk import hash_file


@dataclass(frozen=True)
class Unreadable:
    """Records of a block that gave no row."""

    # ROW, as a place in the block, and whichever columns could be read.
    rows: pl.DataFrame
    cause: str | pl.Series
    # True if nothing after them can be trusted, so the run ends even with `rejects=`.
    fatal: bool = False


@dataclass(frozen=True)
class Parsed:
    # With ROW, which here is the record's place in the block, from 0.
    rows: pl.DataFrame
    unreadable: Sequence[Unreadable] = field(default=())
    # Records that say only that a key is deleted: ROW, and the message's key as bytes in the column "key".
    tombstones: pl.DataFrame = field(default_factory=pl.DataFrame)
    # How many rows without any value were skipped. They are not records.
    empty_row_count: int = 0
    # A sample of `rows`, each with the key of its message as bytes in the column MESSAGE_KEY.
    key_samples: pl.DataFrame = field(default_factory=pl.DataFrame)

    @property
    def records(self) -> int:
        return self.rows.height + self.tombstones.height + sum(bad.rows.height for bad in self.unreadable)


class Block(ABC):
    """A piece of an input that any worker can read by itself."""

    # How much of its reader's `size` it covers.
    size = 0
    # True if `locate` knows better than a count of records where each is from.
    locates = False

    @abstractmethod
    def read(self) -> Parsed: ...

    def locate(self, place: int) -> tuple[str, int]:
        """What a bad row is reported under instead of a file and a record number, such as a partition and an offset."""
        raise LookupError(place)

    def texts(self, places: Sequence[int]) -> Sequence[str] | pl.Series | None:
        """These records as the input spells them, if it is text."""
        return None


class Reader(ABC):
    """One open input, such as one file of a glob. Record numbers start again with each."""

    name: str
    columns: Columns
    # In any unit, for the progress bar. 0 if unknown.
    size = 0
    # True if the format may leave out a column that is null throughout.
    sparse = False

    def read_key_samples(self) -> pl.DataFrame:
        """Return `Parsed.key_samples` of the oldest messages that have any, without changing the read position."""
        return pl.DataFrame()

    @abstractmethod
    def blocks(self, rows: int | None) -> Iterator[Block]:
        """Blocks in input order, of about this many rows or, for None, of the size that reads fastest."""


@dataclass(frozen=True)
class InputPart:
    """One file, object or table of a source."""

    # The base name, which is part of a delivery's default id.
    name: str
    # The path or address, which is not.
    location: str
    size: int
    hash_content: Callable[[], str]
    # The sheet or table that is read.
    selection: str | None = None
    modified_ns: int | None = None

    @classmethod
    def from_file(cls, path: Path, selection: str | None = None) -> InputPart:
        status = path.stat()
        return cls(path.name, str(path), status.st_size, partial(hash_file, path), selection, status.st_mtime_ns)


class Source(ABC):
    @property
    def files(self) -> Sequence[Path] | None:
        """The files that it reads, or None if its content cannot be told from files."""
        return None

    @property
    def reads_snapshot(self) -> bool:
        """Whether its rows are consistent even if another program commits to its files while they are read."""
        return False

    def list_parts(self) -> Sequence[InputPart] | None:
        """Return what identifies its content, or None if each push of it is a new delivery."""
        files = self.files
        return None if files is None else [InputPart.from_file(path) for path in files]

    def spread(self, cluster: Cluster) -> Source:
        """The same input, in blocks whose bytes the cluster's workers fetch by themselves where they can."""
        return self

    @abstractmethod
    def open(self, notice: Callable[[str], None]) -> Sequence[Reader]:
        """Finds the columns without giving out a row."""
