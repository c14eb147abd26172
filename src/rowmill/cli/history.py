import click
import polars as pl

from rowmill.cli.options import OUTPUT_SETTINGS, Command, local_folder
from rowmill.cli.shared import add_output_options, create_output
from rowmill.cli.versions import resolve_version
from rowmill.errors import InputError, JobError
from rowmill.feeds.history import History
from rowmill.pusher import Pusher
lazy from rowmill.cli.diff import is_directory_name, write_change_files


@click.command(cls=Command)
@click.argument("state", metavar="STATE", callback=local_folder)
@click.option("--as-of", metavar="VERSION", help="Write the feed as it was after this version.")
@click.option("--from", "start", metavar="VERSION", help="Write the net changes since this version. 0 is before all.")
@click.option("--to", "end", metavar="VERSION", help="Write the net changes up to this version.")
@click.option("--old", is_flag=True, help="With --from or --to, add each column's previous value as _old_COLUMN.")
@click.option("--scd2", is_flag=True, help="Write each value of each key with its period of validity (SCD type 2).")
@click.option("--get", "key", multiple=True, metavar="VALUE", help="As --scd2, for one key. Repeat for each column.")
@add_output_options
@OUTPUT_SETTINGS
def history(
    state: str,
    as_of: str | None,
    start: str | None,
    end: str | None,
    old: bool,
    scd2: bool,
    key: tuple[str, ...],
    **output_options: object,
) -> None:
    """List the versions of a feed's state, or write what they held. A job may be running on it.

    A VERSION is a number or a delivery's id. With --from or --to, a directory as -o gets new.csv, changed.csv and
    deleted.csv.
    """
    feed = History(state)
    has_range = start is not None or end is not None
    if (as_of is not None) + has_range + (scd2 or bool(key)) > 1:
        raise JobError("Pass only one of --as-of, --from with --to, and --scd2 or --get.")
    if old and not has_range:
        raise JobError("--old needs --from or --to.")
    if has_range:
        versions = [None if text is None else resolve_version(feed, text) for text in (start, end)]
        rows = feed.read_changes(*versions, old_values=old)
        if is_directory_name(path := str(output_options["output"])):
            write_change_files(rows, path)
            return
    elif as_of is not None:
        rows = feed.read_as_of(resolve_version(feed, as_of))
    elif key:
        key_rows = feed.read_scd2(*key).collect()
        if key_rows.is_empty():
            raise InputError(f"No version of {state} has the key {', '.join(key)}.")
        rows = key_rows.lazy()
    elif scd2:
        rows = feed.read_scd2()
    elif output_options["output"] == "-" and output_options["output_format"] is None:
        click.echo(_format_versions(feed.list_versions()))
        return
    else:
        rows = feed.list_versions().lazy()
    Pusher("history").always(create_output(output_options)).push(rows, quiet=True)


def _format_versions(versions: pl.DataFrame) -> str:
    """Return an aligned table: text on the left, and numbers on the right."""
    columns = []
    for column in versions.with_columns(pl.col("committed_at").dt.to_string("%Y-%m-%dT%H:%M:%SZ")):
        is_text = column.dtype == pl.String
        cells = [column.name, *(repr(value)[1:-1] if is_text else f"{value:,}" for value in column)]
        width = max(map(len, cells))
        columns.append([cell.ljust(width) if is_text else cell.rjust(width) for cell in cells])
    return "\n".join("  ".join(row) for row in zip(*columns, strict=True))
