import click

from rowmill.cli.options import Command
from rowmill.cli.shared import Shared, pushes_rows, writes_rows
from rowmill.connectors.api import side_by_side
from rowmill.errors import InputError, JobError
from rowmill.protocols import Output


@click.command(cls=Command)
@click.argument("inputs", metavar="INPUT...", nargs=-1, required=True)
@writes_rows
@click.option("--side-by-side", "in_step", is_flag=True, help="Make each row of one record from each input.")
@pushes_rows
def copy(shared: Shared, inputs: tuple[str, ...], output: Output, in_step: bool) -> None:
    """Copy rows from the inputs to one output: files in any format, tables or topics."""
    sources = list(map(shared.read, inputs))
    if any(getattr(source, "target", None) == output.target for source in sources):
        raise JobError(f"The {output.name} is both an input and the output. Name another with --output-table.")
    try:
        shared.push(shared.pusher("copy").always(output), *([side_by_side(*sources)] if in_step else sources))
    except InputError as error:
        if len(inputs) == 2 and output.name == "standard output" and f"no file {inputs[1]}" in str(error):
            raise InputError(f"{error} To copy to it, write -o before it.") from error
        raise
