"""Where a command's report and errors go."""

import json
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

from rowmill.connectors.file_output import FileOutput, find_descriptor
from rowmill.engine.report import Report, save
from rowmill.errors import BadRowError, JobError, OutputError
from rowmill.protocols import Output, Source

_PAGES, _DATA = (".html", ".htm"), ".json"


@dataclass
class Console:
    """JSON goes to standard output, unless rows do: it is then the last line of standard error."""

    rows_to_stdout: bool = False
    # If so, a failure exits with 2 instead of 1.
    exits_1_on_difference: bool = False

    def note_outputs(self, outputs: Sequence[Output]) -> None:
        paths = {output.path for output in outputs if isinstance(output, FileOutput)}
        self.rows_to_stdout = any(path == "-" or find_descriptor(path) == 1 for path in paths)
        if self.rows_to_stdout and sys.stdout is None:
            raise OutputError("Standard output is closed. Name a file with -o.")

    def print_report(self, report: Report) -> None:
        click.echo(json.dumps(_succeeded(report)), err=self.rows_to_stdout)

    def print_failure(self, error: BaseException, message: str, exit_code: int) -> None:
        facts: dict[str, Any] = {"type": type(error).__name__, "message": message}
        if isinstance(error, BadRowError):
            facts |= {"file": error.file, "record": error.record}
        with suppress(OSError):
            click.echo(json.dumps({"ok": False, "exit_code": exit_code, "error": facts}), err=self.rows_to_stdout)


def check_report_file(name: str, sources: Sequence[Source], outputs: Sequence[Output]) -> None:
    """Called before any row moves, since the report is written when the job has committed."""
    path = Path(name).expanduser()
    if "://" in name or path.suffix.lower() not in (*_PAGES, _DATA):
        raise JobError("--report takes a local file whose name ends in .html or .json.")
    used = [*(file for source in sources for file in source.files or ()), *(output.file for output in outputs)]
    if path.resolve() in (file.resolve() for file in used if file):
        raise JobError(f"{name} is both the report and an input or output. Give the report a file of its own.")
    existing = next(one for one in (path, *path.parents) if one.exists())
    if existing.is_dir() == (existing == path) or not os.access(existing, os.W_OK):
        raise OutputError(f"Cannot write the report {name}: {existing} is in the way, or is read-only.")


def save_report(report: Report, name: str) -> None:
    path = Path(name).expanduser()
    try:
        save(path, json.dumps(_succeeded(report)) + "\n" if path.suffix.lower() == _DATA else report.to_html())
    except OutputError as error:
        raise OutputError(f"{error} The job itself has finished; only its report is missing.") from error


def _succeeded(report: Report) -> dict[str, Any]:
    return {"ok": True, **report.to_dict()}
