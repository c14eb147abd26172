"""Some calls of the client outlast their time-out while the brokers are away, and nothing can interrupt them.

They run on a thread of their own, so that the job can say that it is waiting, and can be stopped.
"""

import threading
from collections.abc import Callable
from concurrent import futures
from typing import Any


def in_background[T](call: Callable[[], T]) -> futures.Future[T]:
    """The thread does not keep the process alive."""
    outcome: futures.Future[T] = futures.Future()

    def run() -> None:
        try:
            outcome.set_result(call())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="rowmill-kafka", daemon=True).start()
    return outcome


def ends_within(outcome: futures.Future[Any], seconds: float) -> bool:
    return bool(futures.wait([outcome], seconds).done)
