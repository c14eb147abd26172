import click

from rowmill.cli.options import OUTPUT_SETTINGS, Command, local_folder
from rowmill.cli.shared import writes_rows
from rowmill.errors import InputError, escape_control_characters
from rowmill.keys.key_map import KeyMap
from rowmill.protocols import Output
from rowmill.pusher import Pusher


@click.command(cls=Command)
@click.argument("folder", metavar="DIR", callback=local_folder)
@click.option("--count", is_flag=True, help="Print only the number of keys.")
@click.option("--dump", is_flag=True, help="Write every entry.")
@click.option("--get", "key", multiple=True, metavar="VALUE", help="Write one entry. Repeat it for each key column.")
@writes_rows
@OUTPUT_SETTINGS
def keys(folder: str, count: bool, dump: bool, key: tuple[str, ...], output: Output, **_: object) -> None:
    """Look inside a key map or a feed's state, as of its last commit. A job may be running on it."""
    keymap = KeyMap(folder)
    table = keymap.existing()
    if key:
        entry = keymap.lookup(*key)
        if entry is None:
            raise InputError(f"{folder} has no key {', '.join(key)}.")
        Pusher().always(output).push([entry], quiet=True)
    elif count:
        click.echo(table.size)
    elif dump or output.name != "standard output":
        Pusher().always(output).push(keymap, quiet=True)
    else:
        click.echo(f"{table.size} keys")
        for name, dtype in table.layout.schema.items():
            click.echo(escape_control_characters(f"{'key' if name in table.layout.key else 'value':6}{name}: {dtype}"))
