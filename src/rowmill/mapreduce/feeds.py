"""A job's data as chunks that a worker can turn into items."""

import itertools
import os
import pickle
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from rowmill.columns import ROW, visible
from rowmill.connectors.api import as_source
from rowmill.connectors.dicts import snapshot
from rowmill.connectors.text_sink import format_rows_as_json
from rowmill.engine.batch import CAUSE, Batch, Origin
from rowmill.engine.delivery import InputGuard
from rowmill.engine.inputs import InputBatches
from rowmill.engine.ledger import places_in_block
from rowmill.errors import BadRowError, JobError, log_notice, require_usable_polars
from rowmill.protocols import Cluster, Source
from rowmill.row_dicts import as_dicts
from rowmill.runners.chunks import Pace
from rowmill.runners.pickling import pickled

_ROWS_AT_ONCE = 500
# An iterator is watched for this many items, to see whether it changes an item after yielding it.
_WATCHED_ITEMS = 4


@dataclass(frozen=True)
class Items:
    values: Iterable[Any]
    # The index of each value among the chunk's records.
    indices: Sequence[int]
    # How many records the values and the unreadable ones cover.
    count: int
    # The cause for each record that was skipped, by index.
    unreadable: Mapping[int, str] = field(default_factory=dict)
    # Why the record after them cannot be read, if that ends the job.
    fault: str | None = None


class Chunk(ABC):
    # How many bytes it takes to send, if that depends on its number of items.
    weight = 0
    # Which of the job's inputs it comes from.
    part = 0

    @abstractmethod
    def open(self) -> Items: ...

    def item(self, place: int) -> Any:
        """The value at this position, as it was before any function could change it."""
        return next(itertools.islice(self.open().values, place, None), None)

    @abstractmethod
    def format_records(self, indices: Sequence[int]) -> Sequence[str]:
        """The records at these indices, for the `text` column of rejects."""

    @abstractmethod
    def halves(self) -> Sequence[Chunk]:
        """Nothing, if it has at most one item."""

    @abstractmethod
    def progress(self) -> float:
        """How much of its feed's `size` it covers."""


class Feed(ABC):
    # In any unit. 0 if unknown.
    size = 0
    files: Sequence[Path] = ()

    @abstractmethod
    def chunks(self, pace: Pace, workers: int) -> Generator[Chunk]: ...

    def require_unchanged(self) -> None:  # noqa: B027
        """Called once every chunk has been read."""

    @abstractmethod
    def get_input_name(self, part: int) -> str: ...

    @abstractmethod
    def error(self, part: int, number: int, cause: str) -> BadRowError:
        """For the item with this number in its input, from 1."""


def feed_of(data: Any, cluster: Cluster | None, *, skips_unreadable: bool) -> Feed:
    kind = type(data)
    is_table = hasattr(kind, "__arrow_c_stream__") and (hasattr(kind, "columns") or hasattr(kind, "schema"))
    if is_table or isinstance(data, Source | str | os.PathLike | pl.LazyFrame):
        return _RowFeed(as_source(data).spread(cluster) if cluster else as_source(data), skips_unreadable)
    if not isinstance(data, Iterable):
        raise JobError(f"data is an iterable, a path, a table or read(...), not {type(data).__name__}.")
    return _ItemFeed(data)


def _share(pace: Pace, left: float, workers: int) -> int:
    """The next chunk's size. The last ones shrink, so that the workers end together."""
    return max(int(min(pace.items, left / workers / 1.5)), pace.items // 8, 1)


@dataclass(frozen=True)
class _PickledItem:
    """Unpickles as the item."""

    pickle: bytes

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self.pickle,)


def _snapshot_items(items: Iterable[Any]) -> Iterator[Any]:
    """Items that are safe to hold while more are taken. Only an iterator that reuses objects pays for deep copies."""
    iterator = iter(items)
    previous_item = None
    previous_pickle = pickled(previous_item)
    for item in itertools.islice(iterator, _WATCHED_ITEMS):
        reuses_objects = pickled(previous_item) != previous_pickle
        previous_item = snapshot(item)
        previous_pickle = pickled(previous_item)
        yield _PickledItem(previous_pickle)
        if reuses_objects:
            yield from (_PickledItem(pickled(later_item)) for later_item in iterator)
    yield from map(snapshot, iterator)


class _ItemFeed(Feed):
    def __init__(self, items: Iterable[Any]) -> None:
        self._items = items
        self.size = len(items) if isinstance(items, Sized) else 0

    def chunks(self, pace: Pace, workers: int) -> Generator[Chunk]:
        items, rest, taken = self._items, _snapshot_items(self._items), 0
        while True:
            size = _share(pace, self.size - taken, workers) if self.size else pace.items
            is_sliced = isinstance(items, range | list | np.ndarray)
            piece = items[taken : taken + size] if is_sliced else list(itertools.islice(rest, size))  # type: ignore[index]
            if not len(piece):
                return
            taken += len(piece)
            yield _ItemChunk(pickled(piece), len(piece))

    def get_input_name(self, part: int) -> str:
        return "items"

    def error(self, part: int, number: int, cause: str) -> BadRowError:
        return BadRowError(f"Item {number:,}: {cause}.", record=number)


class _ItemChunk(Chunk):
    def __init__(self, items: bytes, count: int) -> None:
        self._items, self._count, self.weight = items, count, len(items)

    def open(self) -> Items:
        return Items(pickle.loads(self._items), range(self._count), self._count)

    def format_records(self, indices: Sequence[int]) -> Sequence[str]:
        items = pickle.loads(self._items)
        return [repr(items[index]) for index in indices]

    def halves(self) -> Sequence[Chunk]:
        items, half = pickle.loads(self._items), self._count // 2
        return [_ItemChunk(pickled(piece), len(piece)) for piece in (items[:half], items[half:])] if half else []

    def progress(self) -> float:
        return self._count


class _RowFeed(Feed):
    """The workers parse the blocks. If one is too much work for a chunk, several parse it and each takes a share."""

    def __init__(self, source: Source, skips_unreadable: bool) -> None:
        self.files = source.files or ()
        self._skips_unreadable = skips_unreadable
        require_usable_polars()
        self._guard = InputGuard([source])
        self._delivery = InputBatches(source.open(log_notice))
        sizes = [reader.size for reader in self._delivery.readers]
        self.size = sum(sizes) if all(sizes) else 0

    def chunks(self, pace: Pace, workers: int) -> Generator[Chunk]:
        parser = self._delivery.for_workers()
        records, left = 0, self.size
        for batch in self._delivery.batches(None):
            assert batch.origin is not None
            block = batch.origin.block
            # The first block's number of records stands for the others'.
            records = records or block.read().records
            shares, start = max(records, 1), 0
            while start < shares:
                records_left = left * shares / block.size - start if self.size and block.size else float("inf")
                size = _share(pace, records_left, workers)
                stop = shares if start + 1.5 * size >= shares else start + size
                yield _RowChunk(
                    parser, batch.origin, range(start, stop), shares, self._skips_unreadable, batch.origin.reader
                )
                start = stop
            left -= block.size

    def require_unchanged(self) -> None:
        self._guard.require_unchanged()

    def get_input_name(self, part: int) -> str:
        return self._delivery.readers[part].name

    def error(self, part: int, number: int, cause: str) -> BadRowError:
        name = self.get_input_name(part)
        return BadRowError(f"{name}, record {number}: {cause}.", name, number)


@dataclass(frozen=True)
class _RowChunk(Chunk):
    """Some of the equal shares of a block's records."""

    parser: InputBatches
    origin: Origin
    taken: range
    shares: int
    skips_unreadable: bool
    part: int = 0

    def open(self) -> Items:
        batch, places = self._parse()
        failures = [
            (place - places.start, cause, bad.fatal or not self.skips_unreadable)
            for bad in batch.rejected
            for place, cause in zip(places_in_block(bad.rows[ROW]), bad.rows[CAUSE], strict=True)
            if place in places
        ]
        fatal_failures = [(index, cause) for index, cause, is_fatal in failures if is_fatal]
        count, fault = min(fatal_failures, default=(len(places), None))
        unreadable = {index: cause for index, cause, _ in failures if index < count}
        indices = places_in_block(batch.rows[ROW]) - places.start
        first = int((indices < 0).sum())
        stop = int((indices < count).sum())
        value_indices = range(count) if stop - first == count else indices[first:stop].to_list()
        return Items(_dicts(visible(batch.rows[first:stop])), value_indices, count, unreadable, fault)

    def format_records(self, indices: Sequence[int]) -> Sequence[str]:
        batch, places = self._parse()
        selected = [places[index] for index in indices]
        if (texts := self.origin.block.texts(selected)) is not None:
            return list(texts)
        rows = pl.concat([batch.rows, *(bad.rows for bad in batch.rejected)], how="diagonal_relaxed").sort(ROW)
        return format_rows_as_json(rows.filter(places_in_block(rows[ROW]).is_in(selected)))

    def _parse(self) -> tuple[Batch, range]:
        """The whole block, and the indices of this chunk's records in it."""
        batch = Batch(self.parser.empty, self.origin)
        self.parser(batch)
        return batch, self._places(batch.records or 0)

    def halves(self) -> Sequence[Chunk]:
        records = self.origin.block.read().records
        places = self._places(records)
        half = len(places) // 2
        return [replace(self, taken=taken, shares=records) for taken in (places[:half], places[half:])] if half else []

    def progress(self) -> float:
        return self.origin.block.size * len(self.taken) / self.shares

    def _places(self, records: int) -> range:
        return range(records * self.taken.start // self.shares, records * self.taken.stop // self.shares)


def _dicts(rows: pl.DataFrame) -> Iterator[dict[str, Any]]:
    return itertools.chain.from_iterable(
        as_dicts(some.columns, [column.to_list() for column in some], some.height)
        for some in rows.iter_slices(_ROWS_AT_ONCE)
    )
