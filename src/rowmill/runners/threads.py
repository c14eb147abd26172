"""The local runner. Polars, Arrow and the kernels release the GIL, so threads use every core."""

import os
from concurrent.futures import Future, ThreadPoolExecutor, wait

from rowmill.errors import at_least


def worker_count(workers: int | None = None) -> int:
    """The number asked for or, by default, the cores that this process may use."""
    if workers is not None:
        at_least("workers", workers, 1)
        return workers
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def result_of[T](future: Future[T]) -> T:
    """Waits in a way that Ctrl-C can end. Under the signal handler of Polars, a wait with no time-out just goes on."""
    while not wait([future], timeout=0.2).done:
        pass
    return future.result()


class Threads(ThreadPoolExecutor):
    def __init__(self, workers: int | None = None) -> None:
        self.workers = worker_count(workers)
        super().__init__(self.workers, thread_name_prefix="rowmill")

    def __exit__(self, *error: object) -> None:
        self.shutdown(cancel_futures=True)
