"""The R processes of one step: each is set up once, and serves one thread at a time."""

import math
import secrets
import sys
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import polars as pl

from rowmill.errors import JobError, RError, choices
from rowmill.protocols import Cluster, Resident, RowFailure
from rowmill.r import to_r, wire
from rowmill.r.address import Address
from rowmill.r.client import Connection
from rowmill.r.replies import checked
from rowmill.r.server import Server, take_server
from rowmill.r.setup import Action
from rowmill.runners.cluster import Rebuilt

_MOST_NOTICES = 100
_MOST_PRINTED = 4000
_RUNTIME_FILES = ("columns.R", "errors.R", "inspect.R", "models.R", "runtime.R")


class Sessions(Resident):
    """Processes are started as threads need them. An error in R raises RowFailure; losing R raises RError."""

    def __init__(
        self,
        function: str,
        setup: Sequence[Action],
        address: Address | None,
        timeout: float | None,
        size: int,
        notice: Callable[[str], None],
        folder: Path | None = None,
        is_in_driver: bool = True,
    ) -> None:
        self._function, self._setup, self._address, self._timeout = function, setup, address, timeout
        self._notice, self._noticed = notice, set[str]()
        self._folder = folder
        self._is_in_driver = is_in_driver
        self._server: Server | None = None
        self._turns = threading.Semaphore(size)
        self._all: list[Connection] = []
        self._idle: list[Connection] = []
        self._interrupted = False

    def __enter__(self) -> Self:
        if self._address is None:
            self._server = take_server(self._folder if self._folder and self._folder.is_dir() else None)
        return self

    def __exit__(self, *error: object) -> None:
        self.interrupt()
        for connection in self._all:
            connection.close()
        if self._server:
            self._server.close()

    def for_workers(self, cluster: Cluster) -> object:
        """Each worker has an Rserve of its own, with a process for each thread, in the job's folder if it has that."""
        given = self._function, self._setup, self._address, self._timeout
        return Rebuilt(Sessions, (*given, sys.maxsize, self._notice, Path.cwd(), False))

    def start(self) -> None:
        """Sets up one process ahead of the first call."""
        self._idle.append(self._open())

    def call(self, action: str, arguments: wire.Encoded, *, quiet: bool = False) -> Any:
        """With `quiet`, R's warnings, messages and printed output are dropped."""
        with self._turns:
            try:
                connection = self._idle.pop()
            except IndexError:
                connection = self._open()
            try:
                value, error = self._ask(connection, f"running {self._function}", action, arguments, quiet=quiet)
            finally:
                self._idle.append(connection)
        if error is not None:
            raise RowFailure(f"R error: {error}")
        return value

    def interrupt(self) -> None:
        """Ends the calls in progress, and refuses new ones until `resume`."""
        self._interrupted = True
        for connection in list(self._all):
            if connection not in self._idle:
                connection.interrupt()

    def resume(self) -> None:
        self._interrupted = False

    def _open(self) -> Connection:
        connection = self._connect()
        self._all.append(connection)
        self._evaluate(connection, "starting", _start_runtime())
        for action in self._setup:
            _, error = self._ask(connection, action.what, action.function, [action.arguments])
            if error is not None:
                raise JobError(f"R failed in {action.what}: {error}")
        defined, error = self._ask(connection, "starting", "find_function", wire.group(to_r.names([self._function])))
        if error is not None or defined is not None:
            advice = error or f"Define it with source= or load=. {choices(self._function, sorted(_lines(defined)))}"
            raise JobError(f"R has no function {self._function!r}. {advice}")
        # Only one process continues the random stream that the setup may have seeded.
        keeps_stream = self._is_in_driver and connection is self._all[0]
        seed = wire.null() if keeps_stream else wire.integers(np.array([secrets.randbits(31)]))
        self._ask(connection, "starting", "start_random_stream", wire.group(seed))
        return connection

    def _connect(self) -> Connection:
        try:
            if self._server:
                return self._server.connect()
            assert self._address is not None
            return Connection(self._address)
        except OSError as error:
            where = "" if self._server else f" at {self._address}"
            raise RError(f"Cannot reach Rserve{where}: {error.strerror or error}.") from None

    def _ask(
        self, connection: Connection, what: str, action: str, arguments: wire.Encoded, *, quiet: bool = False
    ) -> tuple[Any, str | None]:
        limit = wire.doubles(np.array([math.inf if self._timeout is None else self._timeout + 1]))
        request = wire.call(".rowmill", [wire.texts(action), limit, arguments])
        value, error, refuses_job, said, printed = checked(self._evaluate(connection, what, request), action)
        if not quiet:
            self._report_output(said, printed)
        if refuses_job[0]:
            raise JobError(_lines(error)[0])
        return value, None if error is None else _lines(error)[0]

    def _report_output(self, messages: pl.Series, printed: memoryview) -> None:
        for message in _lines(messages):
            self._tell(message)
        if text := bytes(printed[: _MOST_PRINTED + 1]).decode(errors="replace").rstrip():
            self._tell(f"R printed: {text}{' ...' if len(printed) > _MOST_PRINTED else ''}")

    def _evaluate(self, connection: Connection, what: str, request: wire.Encoded) -> Any:
        if self._interrupted:
            raise RError("The push has ended.")
        try:
            return connection.evaluate(request, self._timeout)
        except TimeoutError:
            connection.interrupt()  # Its late answer must never be taken for that of the next call.
            raise RError(
                f"R gave no answer within {self._timeout:g} s while {what}. If it needs longer, raise timeout= "
                "(--timeout)."
            ) from None
        except OSError:
            words = self._server.last_words() if self._server else ""
            raise RError(
                f"R ended while {what}: it called quit(), crashed or was killed, as for lack of memory. {words}".strip()
            ) from None

    def _tell(self, message: str) -> None:
        if len(self._noticed) < _MOST_NOTICES:
            self._noticed.add(message)
            self._notice(message)
        elif message not in self._noticed:
            self._notice(f"R has said {_MOST_NOTICES} different things; the rest are not shown.")


def _start_runtime() -> wire.Encoded:
    """Runs rowmill's R code in an environment of its own."""
    code = "".join(Path(__file__).with_name(name).read_text("utf-8") for name in _RUNTIME_FILES)
    environment = wire.call("new.env", [wire.logicals(np.ones(1)), wire.call("baseenv", [])])
    return wire.call("eval", [wire.call("str2expression", [wire.texts(code)]), environment])


def _lines(texts: pl.Series) -> list[str]:
    return [(text or b"NA").decode(errors="replace") for text in texts]
