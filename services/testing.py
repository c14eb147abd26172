"""For pytest fixtures."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

import pytest

from services.jars import UnavailableError
from services.server import Server


def skip_or_fail(reason: str) -> NoReturn:
    """Skip a test whose service is unavailable, or fail it when CI=true."""
    if os.environ.get("CI") == "true":
        pytest.fail(reason)
    pytest.skip(reason)


@contextmanager
def running[S: Server](server: S) -> Iterator[S]:
    """A server that cannot start skips the test, or fails it when CI=true."""
    try:
        server.start()
    except UnavailableError as error:
        skip_or_fail(str(error))
    try:
        yield server
        server.assert_loopback_only()
    finally:
        server.stop(kill=True)
