"""The options that several commands share, each under the name of the argument that it stands for."""

import re
from collections.abc import Callable, Sequence

import click

# A comma that is not between the parameters of a type, as in decimal(18,2).
_PAIR_SEPARATOR = re.compile(r",(?![^,=()\[\]]*[)\]]\s*(?:,|$))")


def names(_context: object, _option: object, given: str | Sequence[str] | None) -> tuple[str, ...]:
    """A click callback for a list of columns, separated by commas or given by repeating the option."""
    lists = [given] if isinstance(given, str) else given or ()
    return tuple(name.strip() for listed in lists for name in listed.split(","))


def type_pairs(_context: object, _option: object, given: Sequence[str]) -> dict[str, str]:
    pairs = [pair.rpartition("=" if "=" in pair else ":") for listed in given for pair in _PAIR_SEPARATOR.split(listed)]
    if not all(name.strip() for name, _, _ in pairs):
        raise click.BadParameter("give COLUMN=TYPE, as in age=int,price=float")
    return {name.strip(): wanted.strip() for name, _, wanted in pairs}


def _layout(context: object, option: object, given: str | None) -> dict[str, str] | None:
    fields = type_pairs(context, option, [given] if given else [])
    if given and len(fields) <= given.count(","):
        raise click.BadParameter("give each field its own name")
    return fields or None


def _settings(_context: object, _option: object, given: Sequence[str]) -> dict[str, str]:
    pairs = [pair.partition("=") for pair in given]
    if not all(name.strip() and equals for name, equals, _ in pairs):
        # What was given is not repeated, since it may be a password.
        raise click.BadParameter("give NAME=VALUE, as in security.protocol=SSL")
    return {name.strip(): value for name, _, value in pairs}


def _parse_count_or_fraction(_context: object, _option: object, text: str | None) -> int | float | None:
    if text is None:
        return None
    try:
        return int(text) if text.isdigit() else float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        raise click.BadParameter("pass a count such as 100, or a fraction such as 0.01 or 1%") from None


def local_folder(_context: object, _option: object, given: str | None) -> str | None:
    if given is not None and (not given or "://" in given):
        raise click.BadParameter("give a folder on this machine")
    return given


def settings_option(flag: str, name: str, whose: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    explained = f"For the client that reaches {whose}, such as Kafka's. Repeat it for more."
    return click.option(flag, name, multiple=True, callback=_settings, metavar="NAME=VALUE", help=explained)


_BYTE_ORDER = click.Choice(["little", "big"])
READ = {
    "format": click.option("--format", help="The input's format, if its extension does not say: csv, tsv, jsonl, ..."),
    "sep": click.option("--sep", help="The separator. By default it is told from the first lines."),
    "header": click.option("--header/--no-header", default=None, help="Whether the first line names the columns."),
    "names": click.option("--names", callback=names, metavar="A,B,..", help="The column names."),
    "types": click.option(
        "--types",
        multiple=True,
        callback=type_pairs,
        metavar="A=TYPE,..",
        help="int, float, date, decimal(18,2), datetime(UTC), ...",
    ),
    "encoding": click.option("--encoding", help="By default UTF-8, or what a byte order mark says."),
    "skip": click.option("--skip", default=0, metavar="N", help="Lines to pass over before the header."),
    "skip_footer": click.option("--skip-footer", type=int, metavar="N", help="Non-empty lines to drop at the end."),
    "null": click.option("--null", multiple=True, metavar="TEXT", help="Text that means a missing value."),
    "quote": click.option("--quote/--no-quote", default=None, help="Whether double quotes enclose fields."),
    "ragged": click.option("--ragged", is_flag=True, help="Pad short rows and cut long ones."),
    "totals": click.option("--totals", type=click.Choice(["keep", "drop"]), help="What to do with a row of totals."),
    "units": click.option("--units", type=click.Choice(["keep", "drop"]), help="What to do with a row of units."),
    "decimal_comma": click.option("--decimal-comma", is_flag=True, help="Read 1,5 as 1.5."),
    "thousands": click.option(
        "--thousands", metavar="MARK", help="Groups digits: a comma, point, space or apostrophe."
    ),
    "date_format": click.option("--date-format", metavar="PATTERN", help="How dates are spelled, as in %d/%m/%Y."),
    "match": click.option("--match", metavar="REGEX", help="Of a folder or glob, read the files with such a name."),
    "sheet": click.option("--sheet", metavar="NAME", help="The sheet of a workbook."),
    "layout": click.option(
        "--layout", callback=_layout, metavar="A=FIELD,..", help="Binary fields: int32, text:20, ..."
    ),
    "byte_order": click.option("--byte-order", type=_BYTE_ORDER, default="little", help="Of binary numbers."),
    "table": click.option("--table", metavar="NAME", help="The table, where the input or the output is a database."),
    "query": click.option("--query", metavar="SQL", help="Read this query's result from a database."),
    "metadata": click.option(
        "--metadata",
        callback=names,
        metavar="A,B,..",
        help="Columns to add from messages: key, partition, offset, time.",
    ),
    "settings": settings_option("--setting", "settings", "the input"),
}
# The options of `read` that go with a checkpoint.
STREAM = {
    "follow": click.option("--follow", is_flag=True, help="Read a topic as it grows, until Ctrl-C or SIGTERM."),
    "group": click.option("--group", metavar="NAME", help="The consumer group of a job with a checkpoint."),
    "start": click.option(
        "--start",
        type=click.Choice(["earliest", "latest", "group", "after-gap"]),
        help="Where a job starts in a topic.",
    ),
}
# By the name of the argument of `write`, which "output_" precedes in the command's.
WRITE = {
    "format": click.option("--output-format", metavar="FORMAT", help="The output's, if its extension does not say."),
    "columns": click.option("--output-columns", callback=names, metavar="A,B,..", help="Write only these."),
    "sep": click.option("--output-sep", metavar="SEP", help="The output's separator."),
    "header": click.option("--output-header/--no-output-header", default=True, help="Whether to write the names."),
    "append": click.option("--append", "output_append", is_flag=True, help="Add the rows to the output file."),
    "backup": click.option("--backup", "output_backup", is_flag=True, help="Keep the replaced file as OUT.bak."),
    "sheet": click.option("--output-sheet", metavar="NAME", help="The name of the sheet to write."),
    "layout": click.option("--output-layout", callback=_layout, metavar="A=FIELD,..", help="As --layout."),
    "byte_order": click.option("--output-byte-order", type=_BYTE_ORDER, default="little", help="As --byte-order."),
    "table": click.option("--output-table", metavar="NAME", help="The table to write, if it is not --table."),
    "key": click.option(
        "--key", "output_key", callback=names, metavar="COL[,COL]", help="The key of a table or a topic."
    ),
    "replace": click.option("--replace", "output_replace", is_flag=True, help="Replace all the table's rows."),
}
JOB = {
    "rejects": click.option("--rejects", metavar="FILE", help="Write bad rows here and go on."),
    "max_rejects": click.option(
        "--max-rejects",
        callback=_parse_count_or_fraction,
        metavar="N",
        help="Commit nothing beyond this many bad rows: a count, or a fraction such as 0.01 or 1%.",
    ),
    "limit": click.option("--limit", type=int, metavar="N", help="Stop after N records."),
    "sample": click.option("--sample", type=float, metavar="SHARE", help="Take this share of the records."),
    "seed": click.option("--seed", type=int, metavar="N", help="Chooses the sample."),
    "label": click.option("--label", metavar="NAME", help="Tells apart jobs that add rows to one output."),
}
DELIVERY = {
    "delivery": click.option(
        "--delivery", metavar="ID", help="The delivery's id, such as its date. By default, its files' names and hash."
    ),
    "force": click.option("--force", is_flag=True, help="Treat the push as a new delivery, even if it is a repeat."),
    "full_refresh": click.option(
        "--full-refresh", is_flag=True, help="Count no row as same, and make a mirror table equal to the delivery."
    ),
    "on_repeat": click.option(
        "--on-repeat",
        type=click.Choice(["error", "skip"]),
        help="If an output that rows are added to has other rows from this delivery: fail (the default), or skip it.",
    ),
}
PUSH = {
    "dry_run": click.option("--dry-run", is_flag=True, help="Do the work but commit nothing."),
    "workers": click.option("--workers", type=int, metavar="N", help="By default, one for each core."),
    "memory_mb": click.option(
        "--memory-mb", type=int, metavar="N", help="Beyond this, sort, join and aggregate spill."
    ),
    "checkpoint": click.option(
        "--checkpoint", callback=local_folder, metavar="DIR", help="Keeps the position, so that the job can resume."
    ),
    "commit_seconds": click.option(
        "--commit-seconds", type=float, metavar="SECONDS", help="How often a job with a checkpoint commits."
    ),
    "cluster": click.option("--cluster", metavar="ADDRESS", help="The Dask scheduler whose workers do the work."),
    "quiet": click.option("-q", "--quiet", is_flag=True, help="Show no progress and no summary."),
}
REPORT = {
    "as_json": click.option("--json", "as_json", is_flag=True, help="Print the report, or the error, as JSON."),
    "report": click.option("--report", metavar="FILE", help="Save the report as a page (.html) or as data (.json)."),
}
OUTPUT = click.option(
    "-o",
    "--output",
    default="-",
    metavar="OUT",
    help="A file, or the address of a database, a topic or an HBase table; by default, standard output. "
    "A file's name may hold {COLUMN}, {%Y-%m-%d} and {###}.",
)
OUTPUT_SETTINGS = settings_option("--output-setting", "output_settings", "an output")
SECTIONS = {
    "Reading": [*READ],
    "Streams": [*STREAM],
    "Writing": [*(f"output_{name}" for name in WRITE), "output_settings"],
    "Deliveries": [*DELIVERY],
    "Running": [*JOB, *PUSH, *REPORT],
}


class Command(click.Command):
    """Its help shows its own options first, and then the shared ones by subject."""

    def sections(self, context: click.Context) -> dict[str, list[tuple[str, str]]]:
        found: dict[str, list[tuple[str, str]]] = {title: [] for title in ("Options", *SECTIONS)}
        for option in self.get_params(context):
            if isinstance(option, click.Option) and (record := option.get_help_record(context)):
                title = next((title for title, shared in SECTIONS.items() if option.name in shared), "Options")
                found[title].append(record)
        return {title: records for title, records in found.items() if records}

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, records in self.sections(ctx).items():
            with formatter.section(title):
                formatter.write_dl(records)
