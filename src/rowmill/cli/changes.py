from dataclasses import replace
from typing import Any

import click
import polars as pl

from rowmill.cli.comparison import add_comparison_options
from rowmill.cli.options import WRITE, Command, local_folder
from rowmill.cli.shared import Shared, pushes_rows
from rowmill.connectors.api import database_address, service_of
from rowmill.errors import JobError
from rowmill.feeds import step
lazy from rowmill.connectors.database.output import TableOutput


@click.command(cls=Command)
@click.argument("inputs", metavar="INPUT...", nargs=-1, required=True)
@click.option("--state", required=True, callback=local_folder, metavar="DIR", help="Holds the feed and its history.")
@click.option("-o", "--output", required=True, metavar="DIR", help="Gets the three files. Or an address.")
@WRITE["columns"]
@add_comparison_options()
@click.option(
    "--mode",
    type=click.Choice(["snapshot", "updates"]),
    help="Whether the input is the whole feed, or updates to it. By default, a topic holds updates.",
)
@click.option(
    "--max-deleted", default=0.5, metavar="FRACTION", show_default=True, help="The most keys that may be absent."
)
@click.option("--max-changed", type=float, metavar="FRACTION", help="The most keys that may be changed.")
@click.option(
    "--emit-deleted",
    is_flag=True,
    help="Write deleted keys as rows whose _change is deleted. A table or a topic then keeps them.",
)
@pushes_rows
def changes(shared: Shared, inputs: tuple[str, ...], output: str, output_columns: Any, **options: Any) -> None:
    """Compare a delivery with the last one, and write new.csv, changed.csv and deleted.csv.

    If the output is the address of a topic, an HBase table or a database (with --table), the new and changed rows are
    written to it under their keys, and the deleted keys are removed from it. An existing table need not have
    the columns _change and _changed_columns.
    """
    arguments = {name: value for name, value in options.items() if value is not None}
    emits_deleted = options["emit_deleted"]
    pusher = shared.pusher("changes")
    change = pl.col("_change")
    if (database := database_address(output, None)) or service_of(output):
        table = shared.read_options["table"] if database else None
        mirror = shared.write(output, key=options["key"], table=table, columns=output_columns)
        if database:
            assert isinstance(mirror, TableOutput)
            # Without `_change`, a deleted key's row would look like any other.
            optional_columns = ("_changed_columns",) if emits_deleted else ("_change", "_changed_columns")
            mirror = replace(mirror, optional_columns=optional_columns)
        pusher = pusher.always(step.changes(deleted=None if emits_deleted else mirror, **arguments))
        pusher = pusher.only_if(change != "same", mirror)
    elif not output or output == "-" or output.lower().endswith(".csv"):
        raise JobError("-o names the folder that gets new.csv, changed.csv and deleted.csv, as in -o out.")
    else:
        directory = output.rstrip("/")
        pusher = pusher.always(step.changes(deleted=None if emits_deleted else f"{directory}/deleted.csv", **arguments))
        for label in ("new", "changed", "deleted") if emits_deleted else ("new", "changed"):
            pusher = pusher.only_if(change == label, shared.write(f"{directory}/{label}.csv", columns=output_columns))
    shared.push(pusher, *inputs)
