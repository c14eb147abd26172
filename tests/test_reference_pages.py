import click

import rowmill
from rowmill.cli.group import command_group
from scripts.reference import pages


def test_the_reference_is_up_to_date():
    assert [path.name for path, text in pages().items() if path.read_text() != text] == [], "Run `make docs`."


def test_every_public_name_and_option_is_explained():
    assert [name for name in rowmill.__all__ if not getattr(rowmill, name).__doc__] == []
    options = [
        one for command in command_group().commands.values() for one in command.params if isinstance(one, click.Option)
    ]
    assert [option.name for option in options if not option.help] == []
