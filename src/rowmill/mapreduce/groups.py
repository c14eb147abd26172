"""The groups of `by_key`: in a dict while they fit in memory, and then in partitions on disk."""

import functools
import pickle
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rowmill.errors import BadRowError, WorkerDiedError
from rowmill.mapreduce.spilled import PARTITIONS, Shelf, SpilledGroups, partitions_of
from rowmill.mapreduce.tasks import Job, Reduce
from rowmill.protocols import Pool
from rowmill.runners.chunks import results_in_order
from rowmill.runners.failures import FUNCTION_ERRORS, brief, in_full, name_of
from rowmill.runners.pickling import dumps, pickled

_BYTES_PER_TASK = 1 << 18
# What Python spends on a group besides its data, and how much larger data is as objects than as a pickle.
_BYTES_PER_GROUP = 100
_SWELLING = 6


def fold_into(groups: dict[Any, Any], later: dict[Any, Any], reduce: Reduce, is_listed: bool) -> None:
    """Adds later groups, which hold each key's accumulator or, if `is_listed`, the list of its values."""
    get, absent = groups.get, object()
    try:
        for key, value in later.items():
            earlier = get(key, absent)
            if earlier is absent:
                groups[key] = functools.reduce(reduce, value) if is_listed else value
            else:
                groups[key] = functools.reduce(reduce, value, earlier) if is_listed else reduce(earlier, value)
    except FUNCTION_ERRORS as error:
        raise BadRowError(f"In reduce, {name_of(reduce)}: {in_full(error)}The key was {brief(key)}.") from None


def as_arrays(groups: Mapping[Any, Any]) -> list[NDArray[Any]]:
    """The keys and the values, which can then be picked by place."""
    return [np.fromiter(side, object, len(groups)) for side in (groups, groups.values())]


def shared_out(
    groups: dict[Any, Any], numbers: NDArray[Any], shares: int
) -> Iterator[tuple[list[Any], list[Any], NDArray[Any]]]:
    """For each number below `shares`: the keys that have it, their values and their places."""
    keys, values = as_arrays(groups)
    for places in np.split(np.argsort(numbers, kind="stable"), np.cumsum(np.bincount(numbers, minlength=shares))[:-1]):
        yield keys[places].tolist(), values[places].tolist(), places


class Grouping:
    """Adds up chunks' groups in order, and spills them as one run cut into partitions when they outgrow `memory`."""

    def __init__(self, reduce: Reduce, memory: int, is_listed: bool) -> None:
        self._reduce, self._memory, self._is_listed = reduce, memory, is_listed
        self._groups: dict[Any, Any] = {}
        # No less than the size of the groups' pickle: combining may shrink values, and only a new pickle tells.
        self._bytes = 0
        self._file: Shelf | None = None
        # For each run, where its partitions start and end in the file, and whether its values are listed.
        self._runs: list[tuple[NDArray[Any], bool]] = []

    @property
    def _keeps_lists(self) -> bool:
        """After a spill, listed values wait until they meet their key's accumulator again."""
        return self._is_listed and self._file is not None

    @property
    def has_spilled(self) -> bool:
        return self._file is not None

    def take_if_many(self, many: int) -> dict[Any, Any] | None:
        """Gives up its accumulators, unless they are few or on disk. After that, it takes only accumulators."""
        if self.has_spilled or len(self._groups) < many:
            return None
        groups, self._groups, self._bytes, self._is_listed = self._groups, {}, 0, False
        return groups

    def add(self, partial: bytes) -> None:
        if self._keeps_lists:
            fold_into(self._groups, pickle.loads(partial), list.__iadd__, is_listed=False)
        else:
            fold_into(self._groups, pickle.loads(partial), self._reduce, self._is_listed)
        self._bytes += len(partial)
        if self._size() <= self._memory:
            return
        if _BYTES_PER_GROUP * len(self._groups) < self._memory // 2:
            self._bytes = len(pickled(self._groups))
        if self._size() > 0.75 * self._memory:
            self._spill()

    def result(self, pool: Pool, shared_job: object) -> Mapping[Any, Any]:
        if self._file is None:
            return self._groups
        self._spill()
        runs, merged = self._file, Shelf()

        def start(partitions: range) -> Any:
            pieces = [
                [(runs.read(*bounds[number : number + 2]), is_listed) for bounds, is_listed in self._runs]
                for number in partitions
            ]
            return pool.submit(_merge_all, shared_job, pieces)

        step = max(min(PARTITIONS * _BYTES_PER_TASK // runs.size, PARTITIONS // (4 * pool.workers)), 1)
        tasks = (range(PARTITIONS)[first : first + step] for first in range(0, PARTITIONS, step))
        bounds, length = [0], 0
        with closing(results_in_order(pool, start, tasks, lambda _: ())) as results:
            for _, result in results:
                if isinstance(result, WorkerDiedError):
                    raise WorkerDiedError(f"While combining the spilled groups, {result}.")
                for groups, count in result:
                    bounds.append(merged.append(groups))
                    length += count
        runs.close()
        return SpilledGroups(merged, bounds, length)

    def _size(self) -> int:
        return _BYTES_PER_GROUP * len(self._groups) + _SWELLING * self._bytes

    def _spill(self) -> None:
        groups, is_listed, file = self._groups, self._keeps_lists, self._file or Shelf()
        self._groups, self._bytes, self._file = {}, 0, file
        bounds = [file.size]
        for keys, values, _ in shared_out(groups, partitions_of(groups), PARTITIONS):
            bounds.append(file.append(pickled((keys, values)) if keys else b""))
        self._runs.append((np.array(bounds), is_listed))


def _merge_all(job: Job, partitions: Iterable[Iterable[tuple[bytes, bool]]]) -> list[tuple[bytes, int]]:
    return [_merge(job, pieces) for pieces in partitions]


def _merge(job: Job, pieces: Iterable[tuple[bytes, bool]]) -> tuple[bytes, int]:
    assert job.reduce is not None
    groups: dict[Any, Any] = {}
    for piece, is_listed in pieces:
        if piece:
            fold_into(groups, dict(zip(*pickle.loads(piece), strict=True)), job.reduce, is_listed)
    return dumps(groups), len(groups)
