"""The process that rowmill runs in, which belongs to a host program unless the console entry point has claimed it."""

import gc
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path


@dataclass
class _ProcessState:
    is_claimed: bool = False
    has_started_polars: bool = False
    # Threads do not survive a fork, so Polars would wait forever for its thread pool.
    has_lost_polars_threads: bool = False


_state = _ProcessState()


def claim_process() -> None:
    """Declares that this process runs nothing but rowmill, which may then change process-wide settings."""
    _state.is_claimed = True


@contextmanager
def pause_garbage_collection() -> Iterator[None]:
    """For code that allocates many objects and no cycles. It does nothing in a host program."""
    with ExitStack() as stack:
        if _state.is_claimed and gc.isenabled():
            gc.disable()
            stack.callback(gc.enable)
        yield


def try_use_polars() -> bool:
    """Records that Polars' thread pool is about to be used. False in a child that was forked after it had started."""
    _state.has_started_polars = True
    return not _state.has_lost_polars_threads


def _detect_polars_threads() -> None:
    """The host may have started the pool itself. Only Linux lists the names of threads."""
    if "polars" in sys.modules and not _state.has_started_polars:
        with suppress(OSError):
            names = [path.read_bytes() for path in Path("/proc/self/task").glob("*/comm")]
            _state.has_started_polars = b"polars-0\n" in names


def _record_fork() -> None:
    _state.has_lost_polars_threads = _state.has_started_polars


os.register_at_fork(before=_detect_polars_threads, after_in_child=_record_fork)
