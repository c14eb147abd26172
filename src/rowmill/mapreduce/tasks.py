"""What a worker does with a chunk."""

import itertools
import operator
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from types import GeneratorType
from typing import Any

from rowmill.connectors.dicts import snapshot
from rowmill.errors import JobError
from rowmill.mapreduce.feeds import Chunk, Items
from rowmill.mapreduce.laws import is_empty_container, is_neutral, require_no_negative_count
from rowmill.runners.failures import FUNCTION_ERRORS, brief, in_full, in_one_line, users_frames
from rowmill.runners.pickling import dumps

Map = Callable[[Any], Any]
Reduce = Callable[[Any, Any], Any]


@dataclass(frozen=True)
class Job:
    map: Map
    reduce: Reduce | None = None
    initial: Any = None
    combine: Reduce | None = None
    # Whether an item that `map` fails on is skipped and reported, instead of ending the job.
    keeps_rejects: bool = False
    # Whether `reduce` was only assumed to be associative, which depends on the values.
    checks_associativity: bool = False


@dataclass(frozen=True)
class Reject:
    # Among the records of its chunk.
    index: int
    step: str
    cause: str
    text: str


@dataclass(frozen=True)
class Outcome:
    # Pickled, so that its size is known and it takes little room while it waits its turn.
    result: bytes
    # How many records it covers, with the rejected ones.
    items: int
    seconds: float
    # Why the item after those failed, which ends the job.
    fault: str | None = None
    # Of the result, also where that has stayed with a worker.
    size: int = 0
    # In the order of their records.
    rejects: Sequence[Reject] = ()

    def find_record_index(self, value_index: int) -> int:
        """The index in the chunk of the record that gave this mapped value."""
        record_index = value_index
        for reject in self.rejects:
            record_index += reject.index <= record_index
        return record_index


@dataclass(frozen=True)
class Folded:
    """A chunk's accumulator, which started from `initial`."""

    accumulator: Any
    # Whether the next chunk may start from `initial` too.
    is_initial_neutral: bool


def work(fold: Callable[[Job, Iterable[Any]], Any], job: Job, chunk: Chunk) -> Outcome:
    start, items = time.perf_counter(), chunk.open()
    numbers = itertools.count(1)
    values: Iterable[Any] = itertools.compress(items.values, numbers)  # Counts the items as they are taken.
    gives_pairs = fold in (group_all, list_all)
    map_failures: dict[int, str] = {}
    if job.keeps_rejects:
        values = _map_or_skip(job.map, values, map_failures, gives_pairs=gives_pairs)
        job = replace(job, map=_identity)
    try:
        result = fold(job, values)
    except FUNCTION_ERRORS as error:
        is_misshapen = gives_pairs and isinstance(error, TypeError | ValueError) and not users_frames(error)
        if isinstance(error, JobError) and not users_frames(error):
            raise
        advice = (
            "map must give (key, value) pairs with hashable keys and values that reduce takes. " if is_misshapen else ""
        )
        place = max(next(numbers) - 2, 0)
        index = items.indices[place] if items.indices else 0
        return Outcome(b"", index, 0.0, f"{in_full(error)}{advice}The item was {brief(chunk.item(place))}")
    seconds, result = time.perf_counter() - start, dumps(result)
    return Outcome(result, items.count, seconds, items.fault, len(result), _list_rejects(chunk, items, map_failures))


def _identity(value: Any) -> Any:
    return value


def _map_or_skip(function: Map, items: Iterable[Any], failures: dict[int, str], *, gives_pairs: bool) -> Iterator[Any]:
    """The mapped items. An item on which `function` fails adds its cause to `failures`, and none of its pairs."""
    for position, item in enumerate(items):
        try:
            value = function(item)
            value = list(value) if gives_pairs and isinstance(value, Iterator) else value
        except FUNCTION_ERRORS as error:
            failures[position] = in_one_line(error)
        else:
            yield value


def _list_rejects(chunk: Chunk, items: Items, map_failures: Mapping[int, str]) -> list[Reject]:
    failures = {index: ("input", cause) for index, cause in items.unreadable.items()}
    failures |= {items.indices[position]: ("map", cause) for position, cause in map_failures.items()}
    if not failures:
        return []
    indices = sorted(failures)
    texts = chunk.format_records(indices)
    return [Reject(index, *failures[index], text) for index, text in zip(indices, texts, strict=True)]


def map_all(job: Job, items: Iterable[Any]) -> list[Any]:
    function = job.map
    # Not the built-in map, which would take a StopIteration from the function for the end of the items.
    return [snapshot(function(item)) for item in items]


def fold_all(job: Job, items: Iterable[Any]) -> Folded:
    function, reduce, accumulator = job.map, job.reduce, deepcopy(job.initial)
    assert reduce is not None
    assert job.combine is not None
    for item in items:
        accumulator = reduce(accumulator, function(item))
    return Folded(accumulator, is_empty_container(job.initial) or is_neutral(job.combine, job.initial, accumulator))


def group_all(job: Job, items: Iterable[Any]) -> dict[Any, Any]:
    """Each key's values, combined."""
    function, reduce = job.map, job.reduce
    assert reduce is not None
    groups: dict[Any, Any] = {}
    # The commonest reducer is worth saving a call for.
    get, absent, adds = groups.get, object(), reduce is operator.add
    for item in items:
        pairs = function(item)
        for key, value in pairs if type(pairs) is GeneratorType else _as_pairs(pairs):
            earlier = get(key, absent)
            if earlier is not absent:
                groups[key] = earlier + value if adds else reduce(earlier, value)
                continue
            groups[key] = value
            if type(value) is Counter and job.checks_associativity:
                require_no_negative_count(value)
                adds = False
                reduce = partial(_reduce_counters, job)
    return groups


def _reduce_counters(job: Job, accumulator: Any, value: Any) -> Any:
    assert job.reduce is not None
    require_no_negative_count(value)
    return job.reduce(accumulator, value)


def list_all(job: Job, items: Iterable[Any]) -> dict[Any, list[Any]]:
    """Each key's values, as they are."""
    function = job.map
    groups: defaultdict[Any, list[Any]] = defaultdict(list)
    for item in items:
        for key, value in _as_pairs(function(item)):
            groups[key].append(value)
    return dict(groups)


def _as_pairs(returned: Any) -> Iterable[Any]:
    if isinstance(returned, tuple) and returned and isinstance(returned[0], str):  # ("US", "CA") would unpack.
        raise TypeError("map returned one pair, not a list of pairs")
    return returned.items() if isinstance(returned, dict) else () if returned is None else returned
