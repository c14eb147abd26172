"""The options of the commands that compare rows by key. Each value is named as the Python argument is."""

from collections.abc import Callable, Sequence

import click

from rowmill.cli.options import names
from rowmill.feeds.comparison_options import DUPLICATE_MODES, SCHEMA_DRIFT_MODES

CommandFunction = Callable[..., None]


def parse_tolerance(context: object, option: object, values: Sequence[str]) -> float | dict[str, float] | None:
    """A click callback for one number, or for COLUMN=NUMBER pairs."""
    pairs = [item.rpartition("=") for item in names(context, option, values)]
    try:
        if len(pairs) == 1 and not pairs[0][1]:
            return float(pairs[0][2])
        if all(name for name, _, _ in pairs):
            return {name.strip(): float(number) for name, _, number in pairs} or None
    except ValueError:
        pass
    raise click.BadParameter("pass one number, as in 0.01, or one for each column, as in price=0.01,weight=0.5")


def add_comparison_options(*, require_key: bool = True) -> Callable[[CommandFunction], CommandFunction]:
    """Return a decorator that passes `key`, `ignore`, `tolerance`, `schema_drift`, `duplicates` and `old`."""
    options = [
        click.option(
            "--key",
            required=require_key,
            multiple=True,
            callback=names,
            metavar="COL[,COL]",
            help="The columns that identify a row.",
        ),
        click.option(
            "--ignore", multiple=True, callback=names, metavar="COL[,COL]", help="Columns that are not compared."
        ),
        click.option(
            "--tolerance",
            multiple=True,
            callback=parse_tolerance,
            metavar="N|COL=N,..",
            help="The largest absolute difference between numbers that is not a change.",
        ),
        click.option(
            "--schema-drift",
            type=click.Choice(SCHEMA_DRIFT_MODES),
            default="compare",
            help="For an added or dropped column: compare it as null (the default), ignore it, or fail.",
        ),
        click.option(
            "--duplicates",
            type=click.Choice(DUPLICATE_MODES),
            default="error",
            help="For a duplicate key: fail (the default), or keep the first or the last row.",
        ),
        click.option("--old", is_flag=True, help="Add each column's previous value as _old_COLUMN."),
    ]

    def decorate(command: CommandFunction) -> CommandFunction:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate
