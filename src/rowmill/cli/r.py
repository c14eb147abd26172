import csv
import json
from collections.abc import Sequence
from typing import Any

import click

from rowmill.cli.options import Command, names, type_pairs
from rowmill.cli.shared import Shared, pushes_rows, writes_rows
from rowmill.protocols import Output
from rowmill.r.step import DEFAULT_TIMEOUT, r_function


def _values(_context: object, _option: object, given: Sequence[str]) -> dict[str, Any]:
    values = {}
    for pair in given:
        name, _, text = pair.partition("=")
        try:
            values[name.strip()] = json.loads(text)
        except ValueError, RecursionError:
            raise click.BadParameter(
                f"{pair!r} is not NAME=JSON. Text needs double quotes, as in --assign 'label=\"high\"'"
            ) from None
    return values


def _parse_levels(_context: object, _option: object, arguments: Sequence[str]) -> dict[str, list[str]]:
    levels = {}
    for argument in arguments:
        column, _, labels = argument.partition("=")
        if not column.strip() or not labels or "\n" in labels or "\r" in labels:
            raise click.BadParameter(f"{argument!r} is not COLUMN=LEVEL,LEVEL,..., as in kind=ship,bus")
        levels[column.strip()] = next(csv.reader([labels]))
    return levels


@click.command(cls=Command)
@click.argument("inputs", metavar="INPUT...", nargs=-1, required=True)
@click.option(
    "--function", "name", metavar="NAME", help="The R function, of a data frame. By default, predict on the model."
)
@click.option("--source", multiple=True, metavar="FILE", help="R code to run first, or a file of it.")
@click.option("--load", multiple=True, metavar="FILE", help="An RData file, or NAME.rds to bind as NAME.")
@click.option("--assign", multiple=True, callback=_values, metavar="NAME=JSON", help="A value to bind in R.")
@click.option("--per-row", is_flag=True, help="Call the function on each record, as a named list.")
@click.option("--columns", callback=names, metavar="A,B,..", help="The columns that R gets. By default, all.")
@click.option(
    "--r-types", "r_types", multiple=True, callback=type_pairs, metavar="A=TYPE,..", help="numeric, factor, Date, ..."
)
@click.option(
    "--levels", multiple=True, callback=_parse_levels, metavar="A=X,Y,..", help="A column's factor levels, in order."
)
@click.option("--verify/--no-verify", default=True, help="Refuse a function whose results depend on the batch.")
@click.option("--returns", multiple=True, callback=type_pairs, metavar="A=TYPE,..", help="The columns that it sets.")
@click.option("--timeout", default=DEFAULT_TIMEOUT, show_default=True, metavar="SECONDS", help="For one call.")
@click.option("--server", envvar="ROWMILL_RSERVE", show_envvar=True, metavar="HOST:PORT", help="A running Rserve.")
@writes_rows
@pushes_rows
def r(shared: Shared, inputs: tuple[str, ...], output: Output, r_types: Any, returns: Any, **options: Any) -> None:
    """Call an R function on the rows, and write them with the columns that it returns."""
    step = r_function(types=r_types, returns=returns or None, **options)
    shared.push(shared.pusher("r").always(step, output), *inputs)
