"""Tasks whose results are wanted in order, with the next few under way."""

import itertools
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

import polars as pl

from rowmill.protocols import Runner


def in_order[T](runner: Runner, task: Callable[..., T], items: Iterable[object]) -> Generator[T]:
    """The task's result for each item, with a few more being worked on meanwhile."""
    futures = (runner.submit(task, item) for item in items)
    started = deque(itertools.islice(futures, 2 * runner.workers))
    try:
        while started:
            started.extend(itertools.islice(futures, 1))
            yield started.popleft().result()
    finally:
        for future in started:
            future.cancel()


class _Threads(ThreadPoolExecutor):
    def __init__(self) -> None:
        # Asking starts Polars' threads, after which a forked child would hang. So it is not done on import.
        self.workers = min(pl.thread_pool_size(), 8)
        super().__init__(self.workers, thread_name_prefix="rowmill-ahead")


def on_threads[T](task: Callable[..., T], items: Iterable[object]) -> Iterator[T]:
    """As `in_order`, for work before or after rows move. A single item starts no thread."""
    items = iter(items)
    if len(first := list(itertools.islice(items, 2))) < 2:
        yield from map(task, first)
        return
    with _Threads() as threads:
        yield from in_order(threads, task, itertools.chain(first, items))
