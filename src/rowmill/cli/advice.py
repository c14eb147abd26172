"""Puts an error in the words of the command line."""

import re

import click

from rowmill.errors import JobError, closest

# An argument as the library's messages name it, unless its flag follows already.
_ARGUMENT = re.compile(r"(?<![\w'\"=-])(?:read\(\.\.\., (types)=\)|(\w+)=(?=[\s.,]|$))(?! \(--)")
_CAST = " or .cast()"


def with_flags(message: str, command: click.Command, prefix: str = "") -> str:
    """Spells `sep=` as `--sep` or, with the prefix "output_", as `--output-sep`."""
    flags = {option.name: max(option.opts, key=len) for option in command.params if isinstance(option, click.Option)}
    spelled = _ARGUMENT.sub(lambda found: flags.get(prefix + (found[1] or found[2]), found[0]), message)
    return spelled.replace("--types" + _CAST, "--types")


def for_job_file(error: JobError) -> str:
    message = str(error).replace("read(..., types=)" + _CAST, "`types` in the input, or CAST(... AS DOUBLE)")
    missing = re.search(r"There is no column '(.*?)'\. Available", message)
    if missing and f'col("{missing[1]}")' in message:
        message += f" In SQL, text takes single quotes: '{missing[1]}'."
    return message


def for_usage(error: click.UsageError) -> str:
    command = error.ctx.command if error.ctx else None
    if command and isinstance(error, click.NoSuchOption):
        options = [option for option in command.params if isinstance(option, click.Option)]
        spellings = [flag for option in options for flag in (*option.opts, *option.secondary_opts)]
        flags = {flag.lstrip("-").replace("-", "_"): flag for flag in spellings}
        meant = closest(error.option_name.lstrip("-").replace("-", "_"), flags)
        return f"There is no option {error.option_name}." + (f" Did you mean {flags[meant]}?" if meant else "")
    message = error.format_message()
    if isinstance(command, click.Group):
        return f"{message} The commands are {', '.join(command.commands)}."
    if message.startswith("Got unexpected extra argument"):
        # It is not repeated, since it may be an address with a password.
        return "There are too many arguments. Write a list without spaces, as in a,b, and name the output with -o."
    return message
