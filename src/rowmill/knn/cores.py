"""Spreads a search over idle cores. There is no pool, so searches that run inside a job's workers do not nest any."""

import threading
from collections.abc import Callable

# Threads of this process that are working on some search.
_working: set[threading.Thread] = set()


def in_pieces[T](task: Callable[[slice], T], size: int, piece: int, workers: int) -> list[T]:
    """Calls `task` on consecutive slices of `range(size)`, and returns the results in no particular order.

    The calling thread does the work. Others join it only while fewer than `workers` threads are searching.
    """
    pending = [slice(start, min(start + piece, size)) for start in reversed(range(0, size, piece))]
    results: list[T] = []
    errors: list[BaseException] = []
    helpers: list[threading.Thread] = []

    def work_once() -> None:
        try:
            piece = pending.pop()
        except IndexError:
            return
        results.append(task(piece))

    def help_out() -> None:
        try:
            while pending and len(_working) <= workers:
                work_once()
        except BaseException as error:
            errors.append(error)
            pending.clear()
        finally:
            _working.discard(threading.current_thread())

    _working.add(threading.current_thread())
    try:
        while pending:
            for _ in range(min(workers - len(_working), len(pending) - 1)):
                helpers.append(threading.Thread(target=help_out, name="rowmill-search"))
                _working.add(helpers[-1])
                helpers[-1].start()
            work_once()
    finally:
        pending.clear()
        _working.discard(threading.current_thread())
        for helper in helpers:
            helper.join()
    if errors:
        raise errors[0]
    return results
