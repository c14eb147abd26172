import click

from rowmill.cli.options import Command, local_folder
from rowmill.cli.versions import describe_range
from rowmill.feeds.history import History


@click.command(cls=Command)
@click.argument("state", metavar="STATE", callback=local_folder)
@click.option("--keep", required=True, type=click.IntRange(min=1), metavar="N", help="How many versions to keep.")
def prune(state: str, keep: int) -> None:
    """Remove all but the latest versions of a feed's state."""
    history = History(state)
    previous_first = history.list_versions()["version"][0]
    history.prune(keep)
    numbers = history.list_versions()["version"]
    removed = "nothing" if numbers[0] == previous_first else describe_range(previous_first, numbers[0] - 1)
    click.echo(f"Removed {removed}. The state has {describe_range(numbers[0], numbers[-1])}.", err=True)
