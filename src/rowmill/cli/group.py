"""Runs one command, and turns whatever goes wrong into a message and an exit code."""

import importlib
import logging
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import click

from rowmill.cli import advice
from rowmill.cli.reporting import Console
from rowmill.errors import JobError, RowmillError, escape_control_characters, first_line

COMMANDS = ("changes", "copy", "diff", "history", "index", "keys", "knn", "prune", "r", "rollback", "run")
FAILED, MISUSED, DEFECT = 1, 2, 70


class Terminated(BaseException):
    """SIGTERM, which unwinds the job as Ctrl-C does."""


class _Group(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:  # click would exit with 1, as if the job were at fault.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes it once more on exit.
            return 128 + signal.SIGPIPE


def command_group(names: Sequence[str] = COMMANDS) -> click.Group:
    """Imports only the commands that are named."""

    @click.group(
        cls=_Group,
        commands=[getattr(importlib.import_module(f"rowmill.cli.{name}"), name) for name in names],
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
        epilog="`rowmill COMMAND --help` lists a command's options.",
    )
    @click.version_option(package_name="rowmill")
    def rowmill() -> None:
        """Push rows through ordered steps. `-` is standard input or output; messages go to standard error."""

    return rowmill


class _NoteFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return f"note: {escape_control_characters(super().format(record))}"


@contextmanager
def _log_notes_to_stderr() -> Iterator[None]:
    """Print warnings and rowmill's own records as notes. A host program's handlers and levels are not modified."""
    handler = logging.StreamHandler()
    handler.setFormatter(_NoteFormatter())
    handler.addFilter(lambda record: record.levelno >= logging.WARNING or record.name.startswith("rowmill."))
    logging.root.addHandler(handler)
    try:
        yield
    finally:
        logging.root.removeHandler(handler)


@contextmanager
def _raise_on_sigterm() -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():  # Only that one can handle signals.
        yield
        return
    previous_handler = signal.signal(signal.SIGTERM, _terminate)
    try:
        yield
    finally:
        # None represents a handler that was not installed from Python, which cannot be restored.
        signal.signal(signal.SIGTERM, previous_handler or signal.SIG_DFL)


@_log_notes_to_stderr()
@_raise_on_sigterm()
def execute(arguments: list[str], on_loaded: Callable[[], None]) -> int:
    name = arguments[0] if arguments and arguments[0] in COMMANDS else ""
    group, console = command_group([name] if name else COMMANDS), Console()
    try:
        on_loaded()
        return int(group.main(arguments, prog_name="rowmill", standalone_mode=False, obj=console) or 0)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        return MISUSED
    except SystemExit:
        raise
    except BaseException as caught:  # A panic in Polars is no Exception.
        failure = caught.__cause__ if isinstance(caught, click.Abort) and caught.__cause__ else caught
    command = group.commands.get(name)
    code, message = _explain(failure)
    if code == FAILED and console.exits_1_on_difference:
        code = MISUSED
    if command and name != "run" and isinstance(failure, RowmillError):
        message = advice.with_flags(message, command)
    with suppress(OSError):
        click.echo(f"rowmill: {escape_control_characters(message)}", err=True)
    if command and "--json" in arguments:
        # The command line may be what is wrong, so it is read once more, with no checks.
        lenient = command.make_context(None, arguments[1:], resilient_parsing=True, ignore_unknown_options=True)
        console.rows_to_stdout |= lenient.params.get("output") == "-"
        console.print_failure(failure, message, code)
    return code


def _terminate(_number: int, _frame: object) -> None:
    raise Terminated


def _explain(error: BaseException) -> tuple[int, str]:
    match error:
        case click.UsageError():
            path = error.ctx.command_path if error.ctx else "rowmill"
            return MISUSED, f"{advice.for_usage(error)}\nSee `{path} --help`."
        case RowmillError():
            return MISUSED if isinstance(error, JobError) else FAILED, str(error)
        case KeyboardInterrupt():
            return 128 + signal.SIGINT, "Interrupted."
        case Terminated():
            return 128 + signal.SIGTERM, "Terminated."
        case MemoryError():
            return FAILED, "Out of memory. Try fewer --workers, or a lower --memory-mb."
        case OSError():
            where = f"{error.filename}: " if error.filename else ""
            return FAILED, f"{where}{error.strerror or first_line(error)}."
    click.echo(escape_control_characters("".join(traceback.format_exception(error))), err=True, nl=False)
    return DEFECT, f"This is a defect in rowmill, and the lines above say where: {first_line(error)}"
