from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from rowmill.cli import advice, job_file
from rowmill.cli.options import Command
from rowmill.cli.shared import ReadOptionFilter, Shared, pushes_rows
from rowmill.errors import JobError


@click.command(cls=Command)
@click.argument("path", metavar="JOB.toml", type=Path)
@click.argument("inputs", metavar="[INPUT...]", nargs=-1)
@pushes_rows
def run(shared: Shared, path: Path, inputs: tuple[str, ...]) -> None:
    """Run the job in a TOML file. Inputs and options given here take the place of the file's."""
    job = job_file.parse(path) | _given(shared.job_options) | _given(shared.push_options)
    tables = [one if isinstance(one, dict) else {"path": one} for one in job_file.as_list(job.get("input", []))]
    if inputs:
        kept = [{name: value for name, value in table.items() if name != "path"} for table in tables] or [{}]
        if any(options != kept[0] for options in kept):
            raise JobError(f"The inputs of {path} differ in their options, so others cannot take their place.")
        tables = [kept[0] | {"path": one} for one in inputs]
    flags = _given(shared.read_options)
    paths = [table["path"] for table in tables if isinstance(table.get("path"), str)]
    if len(paths) == len(tables):
        option_filter = ReadOptionFilter(paths, flags)
        tables = [_with_options(table, option_filter.select(table["path"], flags)) for table in tables]
    else:
        tables = [_with_options(table, flags) for table in tables]
    loaded = job_file.load(job | {"input": tables}, str(path), shared.output_settings)
    try:
        replace(shared, push_options=shared.push_options | loaded.push_options).push(loaded.pusher, *loaded.inputs)
    except JobError as error:
        raise JobError(f"{path}: {advice.for_job_file(error)}") from error


def _with_options(table: dict[str, Any], options: dict[str, Any]) -> dict[str, Any]:
    """Settings add to the file's, so that a password can be kept out of it."""
    if "settings" in options and isinstance(table.get("settings"), dict):
        options = options | {"settings": table["settings"] | options["settings"]}
    return table | options


def _given(options: dict[str, Any]) -> dict[str, Any]:
    source_of = click.get_current_context().get_parameter_source
    return {name: value for name, value in options.items() if source_of(name) is not click.ParameterSource.DEFAULT}
