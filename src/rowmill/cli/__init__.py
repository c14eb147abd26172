"""The `rowmill` command. Nothing slow is imported before Ctrl-C and SIGTERM are blocked."""

import atexit
import gc
import logging
import os
import signal
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress

from rowmill.host import claim_process


def main(arguments: list[str] | None = None) -> int:
    """Runs one command inside a host program, and returns its exit code. docs/errors.md lists the codes.

    Args:
        arguments: The command line without the program's name. By default, that of `sys.argv`.
    """
    return _run_command(sys.argv[1:] if arguments is None else arguments, on_loaded=lambda: None)


def run_console() -> int:
    """The console entry point: `main`, in a process that does nothing else and can be tuned for it."""
    claim_process()
    arguments = sys.argv[1:]
    exit_codes: list[int] = []
    atexit.register(_exit_without_teardown, exit_codes)  # Before the libraries' handlers, so that it runs after them.
    is_quiet = not {"-q", "--quiet"}.isdisjoint(arguments)
    logging.getLogger("rowmill.kernels").setLevel(logging.ERROR if is_quiet else logging.INFO)
    gc.disable()  # What imports make is never garbage.
    exit_codes.append(_run_command(arguments, on_loaded=_finish_console_setup))
    return exit_codes[0]


def _finish_console_setup() -> None:
    gc.freeze()
    gc.enable()
    # Polars sets SA_RESTART for SIGINT as it loads, so Ctrl-C would not end a blocking system call.
    signal.siginterrupt(signal.SIGINT, True)


def _run_command(arguments: list[str], on_loaded: Callable[[], None]) -> int:
    with ExitStack() as whole, ExitStack() as loading:
        if _will_start_r(arguments):
            from rowmill.r.server import started_ahead

            whole.enter_context(started_ahead())
        # A signal waits for the imports, since a library that is stopped half loaded raises an error of its own.
        blocked = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM})
        loading.callback(signal.pthread_sigmask, signal.SIG_SETMASK, blocked)
        loading.callback(on_loaded)
        from rowmill.cli.group import execute

        return execute(arguments, on_loaded=loading.close)


def _will_start_r(arguments: list[str]) -> bool:
    is_elsewhere = "ROWMILL_RSERVE" in os.environ or any(one.startswith(("--server", "--cluster")) for one in arguments)
    return arguments[:1] == ["r"] and not is_elsewhere and {"-h", "--help"}.isdisjoint(arguments)


def _exit_without_teardown(exit_codes: list[int]) -> None:
    """Spares a small job the time that Python takes to unload the libraries."""
    if exit_codes:
        with suppress(OSError, ValueError):  # Python then ends as usual, and reports it.
            for stream in filter(None, (sys.stdout, sys.stderr)):
                stream.flush()
            os._exit(exit_codes[0])
