"""Groups on disk, in partitions by the hash of their keys.

Only the driver hashes keys. Python's hash differs between processes, and no other agrees with `==` for every type.
"""

import itertools
import os
import pickle
import tempfile
import weakref
from collections.abc import Collection, ItemsView, Iterator, Mapping, ValuesView
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rowmill.storage.disk import writing

_PARTITION_BITS = 11
PARTITIONS = 1 << _PARTITION_BITS
_ODD = np.uint64(0x9E3779B97F4A7C15)


def partitions_of(keys: Collection[Any]) -> NDArray[np.uint16]:
    hashes = np.fromiter(map(hash, keys), np.int64, len(keys)).view(np.uint64)
    return (hashes * _ODD >> np.uint64(64 - _PARTITION_BITS)).astype(np.uint16)


class Shelf:
    """A temporary file with no name, so that no other user can change its pickles and no crash leaves it behind."""

    def __init__(self) -> None:
        with writing("temporary files"):
            self._file = tempfile.TemporaryFile(prefix="rowmill-")  # noqa: SIM115
        self.close = weakref.finalize(self, self._file.close)
        self.size = 0

    def append(self, data: bytes) -> int:
        """Returns where the data ends."""
        with writing("temporary files"):
            self.size += self._file.write(data)
            self._file.flush()
        return self.size

    def read(self, start: int, end: int) -> bytes:
        most = 1 << 30  # One call reads at most 2 GB.
        return b"".join(os.pread(self._file.fileno(), min(most, end - at), at) for at in range(start, end, most))


class SpilledGroups(Mapping[Any, Any]):
    """Groups in a temporary file, in no particular order. Going through them is fast; a look-up reads a partition."""

    def __init__(self, file: Shelf, bounds: list[int], length: int) -> None:
        self._file, self._bounds, self._length = file, bounds, length
        self._last: tuple[int, dict[Any, Any]] = (-1, {})

    def __len__(self) -> int:
        return self._length

    def __repr__(self) -> str:
        return f"<{self._length:,} groups on disk>"

    def __getitem__(self, key: Any) -> Any:
        return self._partition(int(partitions_of([key])[0]))[key]

    def __iter__(self) -> Iterator[Any]:
        return itertools.chain.from_iterable(self.partitions())

    def items(self) -> ItemsView[Any, Any]:
        return _Items(self)

    def values(self) -> ValuesView[Any]:
        return _Values(self)

    def partitions(self) -> Iterator[dict[Any, Any]]:
        return map(self._partition, range(PARTITIONS))

    def _partition(self, number: int) -> dict[Any, Any]:
        if (last := self._last)[0] != number:
            last = self._last = number, pickle.loads(self._file.read(*self._bounds[number : number + 2]))
        return last[1]


class _Items(ItemsView[Any, Any]):
    _mapping: SpilledGroups

    def __iter__(self) -> Iterator[tuple[Any, Any]]:
        return itertools.chain.from_iterable(map(dict.items, self._mapping.partitions()))


class _Values(ValuesView[Any]):
    _mapping: SpilledGroups

    def __iter__(self) -> Iterator[Any]:
        return itertools.chain.from_iterable(map(dict.values, self._mapping.partitions()))
