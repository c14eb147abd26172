"""What the commands do with their shared options."""

import functools
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import click

from rowmill.cli.advice import with_flags
from rowmill.cli.options import DELIVERY, JOB, OUTPUT, OUTPUT_SETTINGS, PUSH, READ, REPORT, STREAM, WRITE
from rowmill.cli.reporting import Console, check_report_file, save_report
from rowmill.connectors.api import database_address, find_foreign_options, read, service_of, write
from rowmill.errors import JobError
from rowmill.protocols import Output, Source
from rowmill.pusher import Pusher


@dataclass(frozen=True)
class Shared:
    """The values of the shared options."""

    read_options: dict[str, Any]
    job_options: dict[str, Any]
    push_options: dict[str, Any]
    report_options: dict[str, Any]
    output_settings: dict[str, str]
    # The command's inputs.
    input_paths: tuple[str, ...] = ()

    def read(self, path: str) -> Source:
        options = self.read_options
        if options["query"] or not database_address(path, options["format"]):
            options = options | {"table": None}  # It is the output's.
        if options["settings"] and "://" not in path:
            raise JobError("--setting is for an input in Kafka, HBase or S3. Outputs take --output-setting.")
        return read(path, **self._option_filter.select(path, options))

    @functools.cached_property
    def _option_filter(self) -> ReadOptionFilter:
        return ReadOptionFilter(self.input_paths, self.read_options)

    def write(self, path: str, **options: Any) -> Output:
        return write(path, settings=self.output_settings if service_of(path) else None, **options)

    def pusher(self, label: str) -> Pusher:
        options: dict[str, Any] = self.job_options | {"label": self.job_options["label"] or label}
        try:
            options["rejects"] = None if options["rejects"] is None else self.write(options["rejects"])
        except JobError as error:  # No flag sets the format of the rejects.
            raise JobError(f"--rejects: {error}".replace("Give format=, or use", "Use")) from error
        return Pusher(**options)

    def push(self, pusher: Pusher, *inputs: str | Source) -> None:
        console, outputs = click.get_current_context().ensure_object(Console), pusher.outputs
        console.note_outputs(outputs)
        sources = [given if isinstance(given, Source) else self.read(given) for given in inputs]
        if self.output_settings and not any(service_of(output.name) for output in outputs):
            raise JobError(
                "--output-setting is for an output that is a topic or an HBase table. Inputs take --setting."
            )
        if (file := self.report_options["report"]) is not None:
            check_report_file(file, sources, outputs)
        report = pusher.push(
            *sources, **{name: value for name, value in self.push_options.items() if value is not None}
        )
        if file is not None:
            save_report(report, file)
        if self.report_options["as_json"]:
            console.print_report(report)
        elif not self.push_options["quiet"] and sys.stderr and not sys.stderr.isatty():  # A terminal has shown it.
            click.echo(report, err=True)


class ReadOptionFilter:
    """Gives each input the flags that apply to it. A flag is refused only if it applies to none of `input_paths`."""

    def __init__(self, input_paths: Sequence[str], options: dict[str, Any]) -> None:
        get_source = click.get_current_context().get_parameter_source
        has_flags = any(get_source(name) is not click.ParameterSource.DEFAULT for name in READ)
        self._foreign_options = find_foreign_options(input_paths, options) if has_flags else {}

    def select(self, path: str, options: dict[str, Any]) -> dict[str, Any]:
        if not self._foreign_options:
            return options
        return {name: value for name, value in options.items() if name not in self._foreign_options.get(path, ())}


def reads_rows(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the options of `read` to a command."""
    for option in reversed(READ.values()):
        command = option(command)
    return command


def pushes_rows(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the shared options to a command, which receives them as its first argument."""

    @functools.wraps(command)
    def with_shared(output_settings: dict[str, str], **given: Any) -> None:
        reading, job, push, report = (
            {name: given.pop(name) for name in group} for group in (READ | STREAM, JOB, DELIVERY | PUSH, REPORT)
        )
        input_paths = tuple(given.get("inputs", ()))
        command(Shared(reading, job, push, report, output_settings, input_paths), **given)

    running = JOB | DELIVERY | PUSH | REPORT
    for option in reversed([*STREAM.values(), OUTPUT_SETTINGS, *running.values()]):
        with_shared = option(with_shared)
    return reads_rows(with_shared)


def add_output_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add -o and its options to a command, which passes their values to `create_output`."""
    for option in reversed([OUTPUT, *WRITE.values()]):
        command = option(command)
    return command


def create_output(values: dict[str, Any]) -> Output:
    """Return the output that -o and its options describe, and remove their values from `values`."""
    path = values.pop("output")
    options = {name: values.pop(f"output_{name}") for name in WRITE}
    if database_address(path, options["format"]):
        options["table"] = options["table"] or values.get("table")
    try:
        return write(path, settings=values["output_settings"] if service_of(path) else None, **options)
    except JobError as error:
        raise JobError(with_flags(str(error), click.get_current_context().command, "output_")) from error


def writes_rows(command: Callable[..., None]) -> Callable[..., None]:
    """Adds -o and its options to a command, which receives an `output`."""

    @functools.wraps(command)
    def with_output(**values: Any) -> None:
        output = create_output(values)
        command(output=output, **values)

    return add_output_options(with_output)
