"""Polars' streaming engine, fed batch by batch and held to a memory budget."""

import mmap
import os
import queue
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self

import numpy as np
import polars as pl
from polars.io.plugins import register_io_source

from rowmill import arrow
from rowmill.allocators import set_variable

# Polars keeps its settings in environment variables, which pushes in several threads must not save and restore at once.
POLARS_CONFIG_LOCK = threading.Lock()
_BUDGET = "POLARS_OOC_MEMORY_BUDGET_MB"
_INTERPRETER_MB = 100
_MOST_UNCOUNTED_MB = 128


class FedQuery[T]:
    """Runs `consume` on another thread, on a lazy frame whose rows are those given to `put`. It may be read once."""

    def __init__(self, schema: pl.Schema, consume: Callable[[pl.LazyFrame], T], waiting: int = 0) -> None:
        """`waiting` is the size of the rows for it that have been read already."""
        self._batches: queue.Queue[pl.DataFrame | None] = queue.Queue(maxsize=1)
        self._abandoned = False
        self._arrow_bytes_before = max(arrow.allocated_bytes() - waiting, 0)
        thread = ThreadPoolExecutor(1, thread_name_prefix="rowmill-query")
        self._result = thread.submit(consume, register_io_source(self._frames, schema=schema))
        thread.shutdown(wait=False)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        """Ends the query, unless `result` has."""
        self._abandoned = True
        with suppress(queue.Full):
            self._batches.put_nowait(None)
        self._result.exception()

    def put(self, frame: pl.DataFrame | None) -> None:
        """Waits while the query is behind, and raises if it has failed."""
        frame = frame if frame is None else self._counted(frame)
        while not self._result.done():
            with suppress(queue.Full):
                self._batches.put(frame, timeout=0.05)
                return
        self._result.result()

    def result(self) -> T:
        """Says that no more rows come, and waits for `consume`."""
        self.put(None)
        return self._result.result()

    def _counted(self, frame: pl.DataFrame) -> pl.DataFrame:
        """Polars counts only its own memory against the budget. Once Arrow's holds much, text is copied over."""
        held, budget = arrow.allocated_bytes() - self._arrow_bytes_before, os.environ.get(_BUDGET)
        if budget is None or held < min(int(budget) // 6, _MOST_UNCOUNTED_MB) << 20:
            return frame
        return pl.DataFrame(
            [_copied(column) if column.dtype == pl.String else column for column in frame.get_columns()]
        )

    def _frames(self, columns: list[str] | None, predicate: pl.Expr | None, *_: object) -> Iterator[pl.DataFrame]:
        while (frame := self._batches.get()) is not None and not self._abandoned:
            frame = frame if predicate is None else frame.filter(predicate)
            yield frame if columns is None else frame[:, columns]
        if self._abandoned:
            raise InterruptedError("the push ended")


def _copied(text: pl.Series) -> pl.Series:
    copy = text + ""
    # It still shares the marks of its nulls, which would keep all of the original alive.
    return copy.gather(np.arange(len(copy))) if copy.has_nulls() else copy


class _SharedBudget:
    """Polars' one setting for the whole process, which holds the lowest budget of all pushes that are running."""

    def __init__(self) -> None:
        self._active_megabytes: list[int] = []
        self._host_value: str | None = None

    def add(self, megabytes: int) -> None:
        with POLARS_CONFIG_LOCK:
            if not self._active_megabytes:
                self._host_value = os.environ.get(_BUDGET)
            self._active_megabytes.append(megabytes)
            self._apply()

    def remove(self, megabytes: int) -> None:
        with POLARS_CONFIG_LOCK:
            self._active_megabytes.remove(megabytes)
            self._apply()

    def _apply(self) -> None:
        set_variable(_BUDGET, str(min(self._active_megabytes)) if self._active_megabytes else self._host_value)
        pl.Config.reload_env_vars()


_shared_budget = _SharedBudget()


@contextmanager
def memory_budget(megabytes: int) -> Iterator[None]:
    """Polars spills to disk beyond this much more than the process holds now."""
    total_megabytes = megabytes + _megabytes_held()
    _shared_budget.add(total_megabytes)
    try:
        yield
    finally:
        _shared_budget.remove(total_megabytes)


def _megabytes_held() -> int:
    """About what the user's own tables take, which Polars counts against the budget. 0 where the system cannot say."""
    try:
        _, resident, mapped, *_ = map(int, Path("/proc/self/statm").read_text().split())
    except OSError:
        return 0
    return max(((resident - mapped) * mmap.PAGESIZE >> 20) - _INTERPRETER_MB, 0)
