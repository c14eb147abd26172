from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from rowmill.cli.index import build_reference, latlon_option, metric_option, on_option
from rowmill.cli.options import Command, names, settings_option
from rowmill.cli.shared import ReadOptionFilter, Shared, pushes_rows, writes_rows
from rowmill.connectors.api import read, service_of
from rowmill.errors import InputError, JobError
from rowmill.knn.coordinates import VECTOR, is_npy, vectors
from rowmill.knn.metrics import Metric
from rowmill.knn.reference import Reference
from rowmill.knn.search import DEFAULT_K, DEFAULT_PARTITIONS, DEFAULT_SHIFTS, METHODS
from rowmill.knn.step import nearest
from rowmill.protocols import Output

_OF_A_STREAM = ("follow", "group", "start")
_OF_MESSAGES = ("format", "sep", "names", "header", "metadata")


@click.command(cls=Command)
@click.argument("queries")
@click.argument("reference")
@click.option(
    "-k", type=int, metavar="N", help=f"Neighbours for each query: {DEFAULT_K}, or all within --max-distance."
)
@on_option
@latlon_option
@click.option("--ref-on", callback=names, metavar="A,B,..", help="The reference's columns, if their names differ.")
@click.option("--ref-latlon", callback=names, metavar="LAT,LON", help="Likewise.")
@click.option("--ref-alike", is_flag=True, help="Read the reference with the queries' options, such as --encoding.")
@settings_option("--ref-setting", "ref_settings", "the reference")
@metric_option
@click.option(
    "--method",
    default="exact",
    show_default=True,
    type=click.Choice(METHODS),
    help="zknn and quick-zknn are approximate.",
)
@click.option("--by", multiple=True, callback=names, metavar="COL[=REF_COL]", help="Search within equal values.")
@click.option("--max-distance", type=float, metavar="D", help="The farthest neighbour; in metres with --latlon.")
@click.option("--exclude-self", is_flag=True, help="The two inputs are the same: a row must not find itself.")
@click.option("--exclude-self-by", metavar="COL", help="A row must not find the one with its value in this column.")
@click.option("--columns", callback=names, metavar="A,B,..", help="The reference's columns to add. By default, all.")
@click.option("--nest", is_flag=True, help="Write one row for each query, with lists.")
@click.option("--drop-on", is_flag=True, help="Leave the coordinates of the queries out of the output.")
@click.option("--partitions", default=DEFAULT_PARTITIONS, show_default=True, metavar="N", help="For bnlj, quick-zknn.")
@click.option("--shifts", default=DEFAULT_SHIFTS, show_default=True, metavar="N", help="Copies of the curve, for zknn.")
@writes_rows
@pushes_rows
def knn(shared: Shared, queries: str, reference: str, output: Output, **given: Any) -> None:
    """Join each row of QUERIES to its nearest rows of REFERENCE.

    Each is a file, a .npy array or an address. REFERENCE may also be a folder that `rowmill index` made.
    """
    if queries == reference == "-":
        raise JobError("Only one of QUERIES and REFERENCE can be standard input.")
    is_saved = Path(reference).is_dir()
    searched = _open_saved(reference, given) if is_saved else _build(shared, queries, reference, output, given)
    step = nearest(
        searched,
        on=VECTOR if is_npy(queries) else given["on"] or None,
        latlon=None if is_npy(queries) else given["latlon"] or None,
        k=DEFAULT_K if given["k"] is None else given["k"],
        by={pair.partition("=")[0]: pair.rpartition("=")[2] for pair in given["by"]},
        exclude_self=given["exclude_self_by"] or given["exclude_self"],
        columns=[name for name in given["columns"] if name] if given["columns"] else None,
        drop_on=given["drop_on"] or is_npy(queries),
        seed=shared.job_options["seed"] or 0,
        **{name: given[name] for name in ("method", "partitions", "shifts", "max_distance", "nest")},
    )
    data: Any = vectors(queries) if is_npy(queries) else queries
    if given["ref_alike"] and not (is_npy(queries) or is_npy(reference)):
        shared = replace(shared, input_paths=(queries, reference))
    shared.push(shared.pusher("knn").always(step, output), data)


def _build(shared: Shared, queries: str, reference: str, output: Output, given: dict[str, Any]) -> Reference:
    own = given["ref_on"], given["ref_latlon"]
    on, latlon = own if any(own) else (given["on"], given["latlon"])
    if on and given["latlon"] and not given["on"]:
        on, latlon = (), on
    alike = given["ref_alike"] or queries == reference
    options = _alike(shared.read_options, queries, reference) if alike else {}
    if not (is_npy(queries) or is_npy(reference)):
        options = ReadOptionFilter([queries, reference], options).select(reference, options)
    options |= {"settings": given["ref_settings"]} if given["ref_settings"] else {}
    files = [Path(reference)] if is_npy(reference) else read(reference, **options).files or ()
    if output.file and output.file.resolve() in map(Path.resolve, files):
        raise JobError(f"{output.name} is both the reference and the output. Write to another file.")
    try:
        return build_reference(reference, options, on, latlon, given["metric"], on_disk=given["method"] == "bnlj")
    except JobError as error:
        if any(own) or "no column" not in str(error):
            raise
        raise JobError(f"{error} Name the reference's own with --ref-on or --ref-latlon.") from error
    except InputError as error:
        if alike or "(--" not in str(error):
            raise
        raise InputError(
            f"{error}\nTo use such an option on the reference, add --ref-alike or run `rowmill index`."
        ) from error


def _alike(options: dict[str, Any], queries: str, reference: str) -> dict[str, Any]:
    """The options of the queries that can also describe the reference, which is read once, to its end."""
    left_out = list(_OF_A_STREAM)
    if queries != reference:
        left_out += ["settings", *(_OF_MESSAGES if service_of(queries) == "kafka" else ())]
    return {name: value for name, value in options.items() if name not in left_out}


def _open_saved(folder: str, given: dict[str, Any]) -> Reference:
    saved = Reference.open(folder)
    if given["metric"] and Metric.named(given["metric"]).name != saved.metric:
        raise JobError(f"{folder} was indexed for the metric {saved.metric}. Index it again for {given['metric']}.")
    own = given["ref_on"] or given["ref_latlon"]
    if own and [name.casefold() for name in own] != [name.casefold() for name in saved.coordinates.names]:
        raise JobError(
            f"{folder} was indexed on {', '.join(saved.coordinates.names)}. Index it again for other columns."
        )
    return saved
