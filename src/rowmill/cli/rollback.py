import click

from rowmill.cli.options import Command, local_folder
from rowmill.cli.versions import describe_range, resolve_version
from rowmill.feeds.history import History


@click.command(cls=Command)
@click.argument("state", metavar="STATE", callback=local_folder)
@click.option("--to", "version", required=True, metavar="VERSION", help="A version's number, or its delivery's id.")
def rollback(state: str, version: str) -> None:
    """Make an earlier version of a feed's state the latest, and remove the later ones.

    Outputs are not touched. A table that mirrors the feed needs --full-refresh on the next push.
    """
    history = History(state)
    previous_latest = history.list_versions()["version"][-1]
    history.rollback(resolve_version(history, version))
    latest = history.list_versions().row(-1, named=True)
    is_unchanged = latest["version"] == previous_latest
    removed = "nothing" if is_unchanged else describe_range(latest["version"] + 1, previous_latest)
    click.echo(f"Removed {removed}. The latest is version {latest['version']}, {latest['delivery']!r}.", err=True)
