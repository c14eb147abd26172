"""An Rserve of rowmill's own, on a private socket, that cannot outlive this process.

It imports little, so that the command can start R before it loads Polars.
"""

import os
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from rowmill.errors import RError

if TYPE_CHECKING:
    from rowmill.r.client import Connection

_INSTALL = (
    "On Debian or Ubuntu: apt-get install r-base-core r-cran-rserve. "
    "Elsewhere, install R and run install.packages('Rserve') in it."
)
# No workdir, so that R stays in the job's folder. No configuration file, which could open a port.
_SERVE = (
    "Rserve::run.Rserve(socket = commandArgs(TRUE), config.file = nullfile(), workdir = '', "
    "maxinbuf = '0x1000000', interactive = 'no')"
)
# Its standard input is a pipe from this process, so the read returns when this process dies, by whatever signal.
_WATCH = 'read -r line; rm -rf "$0"; kill -s KILL 0'
# Each batch makes and drops vectors of some megabytes. Keeping that memory, in huge pages, and collecting garbage less
# often halves the time that R spends on a simple model. The user's own settings come first.
_MALLOC = ("mmap_threshold=0x2000000", "trim_threshold=0x10000000", "hugetlb=1")
MEMORY_SETTINGS = {
    "GLIBC_TUNABLES": ":".join(f"glibc.malloc.{setting}" for setting in _MALLOC),
    "R_VSIZE": "128M",
}
# A Dask worker sets this for itself, and it would undo them.
_DASKS_OWN = ("MALLOC_TRIM_THRESHOLD_", "65536")
_START_SECONDS = 60
# A socket's path may have about 100 bytes.
_LONGEST_TEMPORARY_FOLDER = 70


class Server:
    """The watchdog leads a process group that holds Rserve, its forks and whatever they start."""

    def __init__(self, working_folder: Path | None = None) -> None:
        rscript = shutil.which("Rscript")
        if rscript is None:
            raise RError(f"R steps need R, and there is no Rscript on the PATH. {_INSTALL}")
        is_short = len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_TEMPORARY_FOLDER
        # Whoever reaches the socket can run any code, so its folder is for this user only.
        self._folder = Path(tempfile.mkdtemp(prefix="rowmill-r-", dir=None if is_short else "/tmp"))
        self._log = self._folder / "log"
        self.address = str(self._folder / "socket")
        self._watchdog = subprocess.Popen(
            ["/bin/sh", "-c", _WATCH, self._folder],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            process_group=0,
        )
        self._r: subprocess.Popen[bytes] | None = None
        try:
            with self._log.open("wb") as log:
                self._r = subprocess.Popen(
                    [rscript, "-e", _SERVE, self.address],
                    cwd=working_folder,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    env={**MEMORY_SETTINGS, **dict(os.environ.items() - {_DASKS_OWN}), "TMPDIR": str(self._folder)},
                    process_group=self._watchdog.pid,
                )
        except OSError as error:
            self.close()
            raise RError(f"Cannot run {rscript}: {error.strerror}. {_INSTALL}") from error

    def connect(self) -> Connection:
        """Waits for Rserve to listen."""
        from rowmill.r.address import Address
        from rowmill.r.client import Connection

        assert self._r is not None
        deadline = time.monotonic() + _START_SECONDS
        while self._r.poll() is None and time.monotonic() < deadline:
            try:
                return Connection(Address(self.address))
            except FileNotFoundError, ConnectionRefusedError:
                time.sleep(0.002)
        raise RError(f"R could not start Rserve. {self.last_words()}{_INSTALL}")

    def last_words(self) -> str:
        """The end of what R wrote outside any call, as a sentence for a message."""
        lines = self._log.read_text(errors="replace").splitlines() if self._log.exists() else []
        words = " ".join(line.strip() for line in lines[-12:] if line.strip() and not line.startswith(("--", "(This")))
        return f"R said: {words[-1000:]}. " if words else ""

    def close(self) -> None:
        os.killpg(self._watchdog.pid, signal.SIGKILL)
        self._watchdog.communicate()
        if self._r is not None:
            self._r.wait()
        shutil.rmtree(self._folder, ignore_errors=True)


_spare: list[Server] = []


@contextmanager
def started_ahead() -> Iterator[None]:
    """Starts R now, for the first step that calls `take_server` inside."""
    try:
        with suppress(RError, OSError):  # That step tries again, and reports it.
            _spare.append(Server())
        yield
    finally:
        while _spare:
            _spare.pop().close()


def take_server(working_folder: Path | None) -> Server:
    """The caller closes it."""
    return _spare.pop() if _spare and working_folder is None else Server(working_folder)
