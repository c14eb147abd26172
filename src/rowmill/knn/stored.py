"""A reference on disk: .npy arrays and an Arrow table, under a manifest."""

from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from rowmill.errors import StateError
from rowmill.knn.coordinates import Coordinates
from rowmill.knn.metrics import Metric
from rowmill.knn.points import Points
from rowmill.knn.scan import Scan
from rowmill.knn.search import Searcher
from rowmill.knn.strip_kernels import Strips
from rowmill.knn.tree import Tree
from rowmill.knn.tree_kernels import Nodes
from rowmill.knn.zorder_kernels import Grid
from rowmill.storage.commit import Transaction
from rowmill.storage.disk import writing
from rowmill.storage.frames import map_frame, write_frame
from rowmill.storage.manifest import Manifest, following_manifest
from rowmill.storage.state import State, read_committed

KIND = "reference"
# Kernels trust the arrays, so this changes whenever their layout does.
LAYOUT = 1


class Contents(NamedTuple):
    searcher: Searcher
    coordinates: Coordinates
    frame: pl.DataFrame
    untyped: frozenset[str]
    fingerprint: str


def write(folder: Path, contents: Contents, workers: int) -> None:
    searcher, points = contents.searcher, contents.searcher.points
    with State(folder) as state, Transaction([state]) as transaction:
        if state.manifest:
            state.manifest.require_kind(folder, KIND)
        files: list[Path] = []

        def described(fields: dict[str, Any]) -> dict[str, Any]:
            """The fields for the manifest, with each array or table in a file and its name in its place."""
            for name, value in fields.items():
                if isinstance(value, np.ndarray | pl.DataFrame):
                    files.append(state.new_file(".npy" if isinstance(value, np.ndarray) else ".arrow"))
                    np.save(files[-1], value) if isinstance(value, np.ndarray) else write_frame(value, files[-1])
                    fields[name] = files[-1].name
            return fields

        method = searcher.exact_method(workers)
        with writing(folder):
            data = {"values": points.values, "groups": points.groups, "starts": points.starts}
            parts = {"data": described(data | {"frame": contents.frame if contents.frame.width else None})}
            if points.size and method == "tree":
                tree = searcher.tree(workers)
                parts |= {"grid": described(tree.grid._asdict()), "nodes": described(tree.nodes._asdict())}
                parts["data"]["depth"] = tree.depth
            elif points.size:
                parts["strips"] = described(searcher.scan(workers).strips._asdict())
        content = {
            "layout": LAYOUT,
            "metric": points.metric.name,
            "method": method,
            "coordinates": asdict(contents.coordinates),
            "untyped": sorted(contents.untyped),
            "fingerprint": contents.fingerprint,
            "parts": parts,
        }
        state.stage(KIND, content, files)
        transaction.commit()


def read(folder: Path) -> Contents:
    manifest = _manifest(folder)
    while True:
        try:
            manifest.verify(folder)
            with following_manifest(folder):
                return _mapped(folder, manifest)
        except (StateError, OSError) as error:
            earlier, manifest = manifest, _manifest(folder)
            if manifest == earlier:  # Otherwise a save replaced the files while they were being opened.
                raise error if isinstance(error, StateError) else _unreadable(folder, error) from None


def _manifest(folder: Path) -> Manifest:
    try:
        manifest = read_committed(folder)
    except OSError as error:
        raise _unreadable(folder, error) from error
    if manifest is None:
        raise StateError(f"{folder} is not a saved reference. Make one with `rowmill index` or Reference.save.")
    manifest.require_kind(folder, KIND)
    if manifest.content.get("layout") != LAYOUT:
        raise StateError(f"{folder} was saved by another version of rowmill. Build and save the reference again.")
    return manifest


def _unreadable(folder: Path, error: OSError) -> StateError:
    return StateError(f"Cannot read {folder}: {error.strerror or error}.")


def _mapped(folder: Path, manifest: Manifest) -> Contents:
    content = manifest.content

    def opened(value: Any) -> Any:
        if not isinstance(value, str):
            return value
        path = manifest.path(folder, value)
        return np.asarray(np.load(path, "r")) if path.suffix == ".npy" else map_frame(path)

    parts = {part: {name: opened(value) for name, value in fields.items()} for part, fields in content["parts"].items()}
    data = parts["data"]
    points = Points(data["values"], Metric[content["metric"]], data["groups"])
    vars(points).update(
        starts=data["starts"], size=int(data["starts"][-1])
    )  # Finding them would read every row's group.
    built = {"exact": content["method"]}
    if "nodes" in parts:
        built["tree"] = Tree(points, Grid(**parts["grid"]), Nodes(**parts["nodes"]), data["depth"])
    if "strips" in parts:
        built["scan"] = Scan(points, Strips(**parts["strips"]), data["starts"])
    coordinates = Coordinates(**content["coordinates"] | {"names": tuple(content["coordinates"]["names"])})
    frame = pl.DataFrame() if data["frame"] is None else data["frame"]
    return Contents(Searcher(points, built), coordinates, frame, frozenset(content["untyped"]), content["fingerprint"])
