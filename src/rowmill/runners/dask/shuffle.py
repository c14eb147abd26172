"""Dask's task shuffle, on pieces that rowmill cuts and combines. Each item of the bag is a whole piece."""

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from functools import partial
from typing import TYPE_CHECKING, Any

import dask
from distributed import Client

from rowmill.errors import WorkerDiedError
from rowmill.runners.chunks import results_in_order
from rowmill.runners.dask.tasks import Remote

if TYPE_CHECKING:
    from rowmill.runners.dask.runner import DaskCluster

# Dask shares the pieces' numbers out by hash, which is even only if there are several for each partition.
_PIECES_IN_A_PARTITION = 4
_MOST_PIECES = 2048


def shuffled[T](
    cluster: DaskCluster,
    client: Client,
    sources: Sequence[Any],
    split: Callable[..., Any],
    combine: Callable[[list[Any]], T],
) -> Iterator[T]:
    from dask.bag.core import from_delayed

    pieces = min(_PIECES_IN_A_PARTITION * len(sources), _MOST_PIECES)
    splits = [cluster.defer(_cut, split, source, place, pieces, form="pieces") for place, source in enumerate(sources)]
    bag = from_delayed([dask.delayed(remote.future) for remote in splits])
    grouped = bag.groupby(operator.itemgetter(0), shuffle="tasks").to_delayed()
    futures = client.compute(grouped)
    partitions = [Remote(partial(client.compute, part), future) for part, future in zip(grouped, futures, strict=True)]
    results = results_in_order(cluster, lambda part: cluster.submit(_combined, combine, part), partitions, lambda _: ())
    with closing(results):
        for _, result in results:
            if isinstance(result, WorkerDiedError):
                raise WorkerDiedError(f"While combining the groups, {result}.")
            yield from result


def _cut(split: Callable[..., Any], source: Any, place: int, pieces: int) -> list[tuple[int, Any]]:
    return [(place, piece) for piece in split(source, pieces)]


def _combined[T](combine: Callable[[list[Any]], T], groups: Iterable[list[tuple[int, Any]]]) -> list[T]:
    return [combine([piece for _, piece in sorted(group, key=operator.itemgetter(0))]) for group in groups]
