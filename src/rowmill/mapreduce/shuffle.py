"""The groups of `by_key` on a cluster. Once they are many, the workers keep their results and exchange them."""

import datetime
import numbers
import pickle
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from rowmill.mapreduce.feeds import Chunk
from rowmill.mapreduce.groups import Grouping, as_arrays, fold_into, shared_out
from rowmill.mapreduce.tasks import Job, Outcome, work
from rowmill.protocols import Cluster
from rowmill.runners.pickling import dumps

MANY_GROUPS = 100_000
# Results are put together up to this size first, since a shuffle's tasks grow faster than its inputs.
SOURCE_BYTES = 4 << 20
Ranks = np.ndarray[Any, Any]
# Groups, and whether they hold lists of values instead of accumulators.
Partial = tuple[dict[Any, Any], bool]


class Shuffling:
    """Stands in for the driver's `Grouping`, which it uses for as long as the groups are few."""

    def __init__(self, grouping: Grouping, cluster: Cluster, shared_job: Any, is_listed: bool) -> None:
        self._grouping, self._cluster, self._job, self._is_listed = grouping, cluster, shared_job, is_listed
        self._kept: dict[int, object] = {}
        self._sources: list[object] = []
        self._pending: list[object] = []
        self._pending_bytes = 0

    def start(self, fold: Callable[[Job, Iterable[Any]], Any], chunk: Chunk) -> Future[Outcome]:
        self._kept.pop(id(chunk), None)
        if not self._sources:
            return self._cluster.submit(work, fold, self._job, chunk)
        kept = self._kept[id(chunk)] = self._cluster.defer(work, fold, self._job, chunk)
        return self._cluster.submit(_without_result, kept)

    def add(self, chunk: Chunk, outcome: Outcome) -> None:
        if not self._sources:
            self._grouping.add(outcome.result)
            if groups := self._grouping.take_if_many(MANY_GROUPS):
                self._sources.append((groups, False))
            return
        self._pending.append(self._kept.pop(id(chunk), outcome))
        self._pending_bytes += outcome.size
        if self._pending_bytes >= SOURCE_BYTES:
            self._flush()

    def result(self) -> Mapping[Any, Any]:
        self._flush()
        if len(self._sources) < 2:
            return self._sources[0][0] if self._sources else self._grouping.result(self._cluster, self._job)  # type: ignore[index]
        grouping, all_ranks = self._grouping, []
        for groups, ranks in self._cluster.shuffle(self._sources, _split, partial(_combine, self._job)):
            grouping.add(groups)
            all_ranks += [] if grouping.has_spilled else [ranks]
        result = grouping.result(self._cluster, self._job)
        if grouping.has_spilled or len(result) != sum(map(len, all_ranks)):
            return result
        order = np.argsort(np.concatenate(all_ranks))
        keys, values = (side[order] for side in as_arrays(result))
        return dict(zip(keys, values, strict=True))

    def _flush(self) -> None:
        if self._pending:
            self._sources.append(self._cluster.defer(_put_together, self._job, self._is_listed, *self._pending))
        self._pending, self._pending_bytes = [], 0


def _without_result(outcome: Outcome) -> Outcome:
    return replace(outcome, result=b"")


def _put_together(job: Job, is_listed: bool, *outcomes: Outcome) -> Partial:
    assert job.reduce is not None
    groups: dict[Any, Any] = {}
    for outcome in outcomes:
        fold_into(groups, pickle.loads(outcome.result), list.__iadd__ if is_listed else job.reduce, is_listed=False)
    return groups, is_listed


def _split(source: Partial, pieces: int) -> list[tuple[Partial, Ranks]]:
    """Each piece with the places that its keys had."""
    groups, is_listed = source
    shares = np.fromiter(map(steady_hash, groups), np.int64, len(groups)) % pieces
    cut = shared_out(groups, shares, pieces)
    return [((dict(zip(keys, values, strict=True)), is_listed), places) for keys, values, places in cut]


def _combine(job: Job, pieces: Sequence[tuple[Partial, Ranks]]) -> tuple[bytes, Ranks]:
    """The groups, and numbers that put them in order of first appearance among all others."""
    assert job.reduce is not None
    groups: dict[Any, Any] = {}
    ranks = []
    for source, ((later, is_listed), places) in enumerate(pieces):
        ranks.append(places[~np.fromiter(map(groups.__contains__, later), np.bool_, len(later))] + (source << 32))
        fold_into(groups, later, job.reduce, is_listed)
    return dumps(groups), np.concatenate(ranks)


def steady_hash(key: Any) -> int:
    """The same for equal keys in any process, which Python's own is not. Keys of unknown types all get 0."""
    hashing: object = type(key).__hash__
    if hashing is str.__hash__:
        return zlib.crc32(key.encode(errors="surrogatepass"))
    if isinstance(key, np.generic):
        return steady_hash(key.item()) if not isinstance(key.item(), np.generic) else steady_hash(complex(key))
    if isinstance(key, numbers.Number):
        return hash(key) if key == key else 0
    if hashing is tuple.__hash__:
        return hash(tuple(map(steady_hash, key)))
    if hashing is bytes.__hash__:
        return zlib.crc32(key)
    return key.toordinal() if hashing is datetime.date.__hash__ else 0
