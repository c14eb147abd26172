from typing import Any

import click

from rowmill.cli.options import Command, local_folder, names
from rowmill.cli.shared import reads_rows
from rowmill.connectors.api import read
from rowmill.knn.coordinates import is_npy
from rowmill.knn.reference import Reference

on_option = click.option("--on", callback=names, metavar="A,B,..", help="Columns of coordinates, or one of lists.")
latlon_option = click.option("--latlon", callback=names, metavar="LAT,LON", help="Columns of latitude and longitude.")
metric_option = click.option("--metric", help="euclidean (the default), manhattan, cosine, inner_product or haversine.")


def build_reference(
    path: str,
    read_options: dict[str, Any],
    on: tuple[str, ...],
    latlon: tuple[str, ...],
    metric: str | None,
    on_disk: bool,
) -> Reference:
    data = path if is_npy(path) else read(path, **read_options)
    return Reference.build(data, on=on or None, latlon=latlon or None, metric=metric, on_disk=on_disk)


@click.command(cls=Command)
@click.argument("reference")
@on_option
@latlon_option
@metric_option
@click.option("-o", "--output", required=True, callback=local_folder, metavar="DIR", help="The folder to save it in.")
@reads_rows
@click.option("-q", "--quiet", is_flag=True, help="Show no summary.")
def index(
    reference: str, on: tuple[str, ...], latlon: tuple[str, ...], metric: str, output: str, quiet: bool, **options: Any
) -> None:
    """Index a table or a .npy file once, as a REFERENCE that `rowmill knn` opens at once."""
    built = build_reference(reference, options, on, latlon, metric, on_disk=False)
    built.save(output)
    if not quiet:
        click.echo(
            f"index: {len(built):,} rows, {built.left_out:,} left out, searched by {built.exact_method}", err=True
        )
