"""Times rowmill and its peers in turn on the same input, after checking that their answers agree."""

import ctypes
import gc
import importlib.metadata
import os
import platform
import statistics
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import pyarrow as pa

ROUNDS = 5
# A peer that takes this many times as long as another, and over a second, is timed only once.
_HOPELESS = 2
_LIBRARIES = """rowmill polars pyarrow numpy numba duckdb scipy pykdtree napf pycanopy sedonadb faiss-cpu scikit-learn
dask petl"""


@dataclass(frozen=True)
class Result:
    """One line of the table. `ratio` is above 1 when rowmill is ahead, unless `at_most` makes the target a ceiling."""

    case: str
    figures: dict[str, str]
    ratio: float
    target: float
    at_most: bool = False

    def __str__(self) -> str:
        met = self.ratio <= self.target if self.at_most else self.ratio >= self.target
        figures = ", ".join(f"{name} {figure}" for name, figure in self.figures.items())
        target = f"{'at most ' if self.at_most else ''}{self.target:g}x"
        return f"{self.case}: {self.ratio:.2f}x (target {target}, {'met' if met else 'MISSED'})\n      {figures}"


def machine() -> str:
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in _LIBRARIES.split())
    hardware = f"{psutil.cpu_count()} cores, {psutil.virtual_memory().total / 2**30:.0f} GB, {platform.machine()}"
    return f"{hardware}; Python {platform.python_version()}, {versions}"


@dataclass
class Peak:
    megabytes: float = 0.0


def _resident() -> int:
    total = 0
    for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
        with suppress(psutil.Error):
            total += process.memory_info().rss
    return total


def _settled() -> int:
    """Resident bytes once the allocators have given back what is free, which a run would otherwise reuse unseen."""
    gc.collect()
    pa.default_memory_pool().release_unused()
    getattr(ctypes.CDLL(None), "malloc_trim", int)(0)
    before = float("inf")
    while (now := _resident()) < before - 2**20:
        before = now
        time.sleep(0.4)  # Polars' allocator lets go by the clock.
    return now


def _high_water(*, reset: bool = False) -> float:
    """This process's peak megabytes as Linux counts them. A library that holds the GIL cannot be sampled."""
    with suppress(OSError):
        if reset:
            Path("/proc/self/clear_refs").write_text("5")
        return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024
    return 0


@contextmanager
def added_memory() -> Iterator[Peak]:
    """How far the resident memory of this process and its children rises above what it was, sampled every 5 ms."""

    def watch() -> None:
        is_done = False
        while not is_done:
            is_done = done.wait(0.005)
            peak.megabytes = max(peak.megabytes, (_resident() - start) / 2**20)

    peak, start, done = Peak(), _settled(), threading.Event()
    own_start = _high_water(reset=True)
    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield peak
    finally:
        done.set()
        watcher.join()
        peak.megabytes = max(peak.megabytes, _high_water() - own_start)


def _remove_files(answer: object) -> None:
    """So that no run pays for replacing an earlier one's files, or for their way to the disk."""
    if isinstance(answer, Path):
        answer.unlink(missing_ok=True)
    elif isinstance(answer, list | tuple) and len(answer) < 10:
        for part in answer:
            _remove_files(part)


def race(
    case: str,
    target: float,
    runs: dict[str, Callable[[], object]],
    agree: Callable[[object, object], bool],
    before: Callable[[], None] = lambda: None,
) -> Result:
    """`runs` holds "rowmill" and its peers. `before` runs untimed ahead of each call.

    The first round warms each up, and `agree(ours, theirs)` compares what the calls return. The second measures memory.
    """

    def timed(name: str) -> float:
        start = time.perf_counter()
        answer = runs[name]()
        seconds = time.perf_counter() - start
        _remove_files(answer)
        return seconds

    peers = [name for name in runs if name != "rowmill"]
    before()
    ours = runs["rowmill"]()
    for name in peers:
        before()
        if not agree(ours, runs[name]()):
            raise SystemExit(f"{case}: rowmill and {name} disagree")
    del ours
    os.sync()  # Otherwise a run that syncs its own files would wait for the inputs too.
    peaks, once = {}, {}
    for name in runs:
        before()
        with added_memory() as peaks[name]:
            once[name] = timed(name)
    slowest = max(_HOPELESS * min(once[name] for name in peers), 1)
    seconds: dict[str, list[float]] = {name: [] for name in runs if name == "rowmill" or once[name] <= slowest}
    for _ in range(ROUNDS):
        for name, times in seconds.items():
            before()
            times.append(timed(name))
    medians = once | {name: statistics.median(times) for name, times in seconds.items()}
    figures = {
        name: f"{medians[name]:.3f} s{'' if name in seconds else ' (once)'} and {peaks[name].megabytes:.0f} MB"
        for name in runs
    }
    return Result(case, figures, min(medians[name] for name in peers) / medians["rowmill"], target)
