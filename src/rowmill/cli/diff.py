import json
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click
import polars as pl

from rowmill.cli import diff_display
from rowmill.cli.comparison import add_comparison_options
from rowmill.cli.options import PUSH, REPORT, Command
from rowmill.cli.reporting import Console, check_report_file
from rowmill.cli.shared import ReadOptionFilter, reads_rows
from rowmill.columns import HIDDEN
from rowmill.connectors.api import database_address, read, write
from rowmill.connectors.formats.registry import format_of
from rowmill.engine.diff_report import CHANGE_KINDS, OLD_PREFIX, DiffReport
from rowmill.engine.job import MEMORY_MB, PushOptions
from rowmill.engine.report import save
from rowmill.engine.value_display import escape_text
from rowmill.errors import JobError
from rowmill.feeds.comparison_options import ComparisonOptions
from rowmill.feeds.diff import Comparison
from rowmill.feeds.diff_input import KEY_SAMPLE_ROWS, DiffInput, suggest_keys
from rowmill.protocols import Output, Source
from rowmill.pusher import Pusher
lazy from rowmill.engine.page import diff as diff_page

# Without --old, the old values are only displayed, under names that no input can have.
_HIDDEN_OLD_PREFIX = HIDDEN + "old_"
_MAX_SUGGESTED_KEYS = 5


@click.command(cls=Command)
@click.argument("inputs", metavar="OLD NEW", nargs=2)
@add_comparison_options(require_key=False)
@click.option(
    "-o",
    "--output",
    metavar="OUT",
    help="A directory for new.csv, changed.csv and deleted.csv, or one file for all changes. - is standard output.",
)
@click.option(
    "--show",
    type=click.IntRange(min=0),
    default=diff_display.SAMPLE_SIZE,
    show_default=True,
    metavar="N",
    help="How many rows of each kind to print.",
)
@click.option("--exit-code", is_flag=True, help="Exit with 1 if the inputs differ, and with 2 on an error.")
@reads_rows
@PUSH["workers"]
@PUSH["memory_mb"]
@PUSH["quiet"]
@REPORT["as_json"]
@REPORT["report"]
def diff(
    inputs: tuple[str, str],
    key: tuple[str, ...],
    ignore: tuple[str, ...],
    tolerance: float | dict[str, float] | None,
    schema_drift: str,
    duplicates: str,
    old: bool,
    output: str | None,
    show: int,
    exit_code: bool,
    workers: int | None,
    memory_mb: int | None,
    quiet: bool,
    as_json: bool,
    report: str | None,
    **read_options: Any,
) -> None:
    """Compare two inputs by key, and show the new, changed and deleted rows. It keeps no state.

    The inputs may have different formats. Without --key, it suggests one.
    """
    context = click.get_current_context()
    console = context.ensure_object(Console)
    console.exits_1_on_difference = exit_code
    options = ComparisonOptions.from_arguments(ignore, tolerance, schema_drift)
    shows_progress = not quiet and sys.stderr is not None and sys.stderr.isatty()
    memory_mb = MEMORY_MB if memory_mb is None else memory_mb
    push_options = PushOptions(workers=workers, progress=shows_progress, memory_mb=memory_mb)
    sources = _create_sources(inputs, read_options)
    outputs = _create_outputs(output, sources)
    console.note_outputs(outputs)
    if report is not None:
        check_report_file(report, sources, outputs)
    old_input = DiffInput.open_sources("old", sources[:1])
    new_input = DiffInput.open_sources("new", sources[1:])
    if not key:
        raise JobError(_explain_missing_key(old_input, new_input))

    old_prefix = OLD_PREFIX if old else _HIDDEN_OLD_PREFIX
    result = Comparison(old_input, new_input, key, options, old_prefix, duplicates).run(push_options)
    names = [name for name in result.changes.collect_schema() if not name.startswith(HIDDEN)]
    changes = result.changes.select(names)
    if output is not None and is_directory_name(output):
        write_change_files(changes, output, result.old.schema, result.new.schema)
    elif outputs:
        Pusher("diff").always(*outputs).push(changes, quiet=True)

    def create_report(sample_size: int) -> DiffReport:
        return DiffReport.from_changes(result.changes, result.key, result.old, result.new, sample_size, old_prefix)

    summary = create_report(0 if as_json or quiet or console.rows_to_stdout else show)
    is_different = summary.has_changed_rows or result.has_column_difference
    json_text = json.dumps({"ok": True, "different": is_different, **summary.to_dict()})
    if report is not None:
        is_json = report.lower().endswith(".json")
        text = json_text + "\n" if is_json else diff_page.render_diff_page(create_report(diff_page.SAMPLE_SIZE))
        save(Path(report).expanduser(), text)
    if as_json:
        click.echo(json_text, err=console.rows_to_stdout)
    elif not quiet:
        diff_display.print_report(summary, to_stderr=console.rows_to_stdout)
    if exit_code and is_different:
        context.exit(1)


def is_directory_name(output: str) -> bool:
    """Return whether -o names a directory for the three files, as opposed to one file or an address."""
    if output == "-" or output.startswith("/dev/") or "://" in output:
        return False
    if output.endswith("/") or Path(output).expanduser().is_dir():
        return True
    return format_of(output, None).name is None and not database_address(output, None)


def write_change_files(
    changes: pl.LazyFrame, directory: str, old_schema: pl.Schema | None = None, new_schema: pl.Schema | None = None
) -> None:
    """Write new.csv, changed.csv and deleted.csv in one commit. `changes` has the layout of the result of `diff`.

    With the schemas of the inputs, each file has only its own input's columns, as the files of `changes` have.
    """
    schema = changes.collect_schema()
    names = schema.names()
    data_schema = pl.Schema({name: schema[name] for name in names[: names.index("_change")]})
    old_schema = old_schema or data_schema
    new_schema = new_schema or data_schema
    excluded = {text for name in data_schema if name not in new_schema for text in (name, OLD_PREFIX + name)}
    new_names = [name for name in names if name not in excluded or name in new_schema]
    old_names = list(new_schema if set(old_schema) == set(new_schema) else old_schema)
    # A number is written in its own input's type, so an integer does not gain a decimal point.
    is_deleted = pl.col("_change") == "deleted"
    numbers = [
        pl.when(is_deleted)
        .then(pl.col(name).cast(old_schema[name], strict=False).cast(pl.String))
        .otherwise(pl.col(name).cast(dtype, strict=False).cast(pl.String))
        for name, dtype in new_schema.items()
        if schema[name].is_numeric() and old_schema.get(name, dtype) not in (dtype, pl.Null) and dtype != pl.Null
    ]
    pusher = Pusher("diff")
    for kind in CHANGE_KINDS:
        output = write(_get_change_path(directory, kind), old_names if kind == "deleted" else new_names)
        pusher = pusher.only_if(pl.col("_change") == kind, output)
    pusher.push(changes.with_columns(numbers), quiet=True)


def _get_change_path(directory: str, kind: str) -> str:
    return f"{directory.rstrip('/')}/{kind}.csv"


def _create_sources(inputs: Sequence[str], read_options: dict[str, Any]) -> list[Source]:
    if inputs[0] == inputs[1] == "-":
        raise JobError("Only one of OLD and NEW can be standard input.")
    databases = [path for path in inputs if database_address(path, read_options["format"])]
    addresses = [path for path in inputs if "://" in path]
    option_filter = ReadOptionFilter(inputs, read_options)
    sources = []
    for path in inputs:
        # An option that only the other input can take is meant for that input.
        options = dict(read_options)
        if databases and path not in databases:
            options |= {"table": None, "query": None}
        if addresses and path not in addresses:
            options |= {"settings": None, "metadata": None}
        sources.append(read(path, **option_filter.select(path, options)))
    return sources


def _create_outputs(output: str | None, sources: Sequence[Source]) -> list[Output]:
    """Return the outputs that -o names, after checking that they can be written."""
    if output is None:
        return []
    if not output or "://" in output or database_address(output, None) or output.lower().endswith((".html", ".htm")):
        raise JobError("-o takes a directory, a data file such as changes.parquet, or -. For a page, pass --report.")
    paths = [_get_change_path(output, kind) for kind in CHANGE_KINDS] if is_directory_name(output) else [output]
    outputs = [write(path) for path in paths]
    input_files = {file.resolve() for source in sources for file in source.files or ()}
    for candidate in outputs:
        if candidate.file and candidate.file.resolve() in input_files:
            raise JobError(f"{candidate.name} is both an input and an output. Pass another name to -o.")
    return outputs


def _explain_missing_key(old: DiffInput, new: DiffInput) -> str:
    message = "Pass --key with the columns that identify a row."
    if not (old.columns.schema and new.columns.schema):
        return message
    heads = [diff_input.read_head(KEY_SAMPLE_ROWS) for diff_input in (old, new)]
    is_sample = any(head.height == KEY_SAMPLE_ROWS for head in heads)
    scope = f"the first {KEY_SAMPLE_ROWS:,} rows of both inputs" if is_sample else "both inputs"
    if not (keys := suggest_keys(*heads)):
        columns = ", ".join(map(repr, new.columns.schema.names()[:30]))
        return f"{message} No single column is unique in {scope}. The new input has {columns}."
    flags = [f"  --key {shlex.quote(escape_text(','.join(key)))}" for key in keys[:_MAX_SUGGESTED_KEYS]]
    return "\n".join([f"{message} Unique in {scope}:", *flags])
