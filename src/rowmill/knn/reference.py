"""The set of points that is searched."""

import hashlib
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from rowmill.columns import Names, as_names
from rowmill.errors import InputError, JobError, StateError
from rowmill.knn.coordinates import VECTOR, Coordinates, as_array, as_points, check_count, is_npy
from rowmill.knn.lane_kernels import Array
from rowmill.knn.lookup import find_in_reference
from rowmill.knn.metrics import Metric
from rowmill.knn.points import Points
from rowmill.knn.search import DEFAULT_K, DEFAULT_PARTITIONS, DEFAULT_SHIFTS, Request, Searcher, resolve_k
from rowmill.knn.shortlist_kernels import nothing_found
from rowmill.knn.tables import read_points, read_table
from rowmill.protocols import Cluster, Resident
from rowmill.runners.cluster import Rebuilt
from rowmill.runners.threads import worker_count
from rowmill.storage.hashing import hash_rows
from rowmill.storage.manifest import MANIFEST


class Reference(Resident):
    """Points, their metric and the other columns of their rows. Make one with `build` or `open`.

    It does not change once made, and many threads may search it. An index is built when a search first needs it.
    """

    def __init__(
        self,
        searcher: Searcher,
        coordinates: Coordinates,
        frame: pl.DataFrame,
        untyped: frozenset[str] = frozenset(),
        fingerprint: str | None = None,
    ) -> None:
        self.searcher = searcher
        self.coordinates = coordinates
        self.frame = frame
        self.untyped = untyped
        self._fingerprint = fingerprint
        self._folder: Path | None = None

    @classmethod
    def build(
        cls,
        data: Any,
        on: Names | None = None,
        latlon: Names | bool | None = None,
        metric: str | None = None,
        *,
        on_disk: bool = False,
    ) -> Reference:
        """Reads the points. One with an empty or NaN coordinate, or a zero vector under cosine, is left out.

        Args:
            data: Any input of a job, a NumPy array with a row for each point, or a .npy file.
            on: The columns of coordinates, or one column of lists.
            latlon: The columns of latitude and longitude, in degrees. True for an array of such pairs.
            metric: euclidean (the default for `on`), manhattan, cosine, inner_product or haversine.
            on_disk: Keep a table in temporary files instead of memory, for `method="bnlj"`. A .npy file stays on disk.
        """
        chosen = Metric.named(metric or ("haversine" if latlon else "euclidean"))
        if latlon and (on is not None or chosen is not Metric.haversine):
            raise JobError("latlon= (--latlon) names the coordinates and sets the metric. Give no on= or metric=.")
        names = as_names(on if isinstance(latlon, bool | None) else latlon)
        if _is_array(data):
            reference = cls._of_array(data, chosen)
            if not all(isinstance(name, str) for name in names) or len(names) not in (0, 1, reference.dimensions):
                raise JobError(
                    f"The array has {reference.dimensions} coordinates, and {list(names)} cannot choose among them. "
                    "Give an array of only those that are wanted."
                )
        elif names:
            reference = cls._of_table(data, names, chosen, on_disk)
        else:
            raise JobError("Name the columns of coordinates, with on= (--on) or latlon= (--latlon).")
        check_count(len(reference))
        return reference

    @classmethod
    def _of_array(cls, data: Any, metric: Metric) -> Reference:
        values = as_array(data)
        if isinstance(data, np.ndarray) and not isinstance(data, np.memmap) and np.may_share_memory(values, data):
            values = values.copy()  # The caller may change theirs.
        values = values[:, None] if values.ndim == 1 else values
        _check_size(values.shape[1], metric)
        points = _usable(values, metric, "the reference")
        return cls(Searcher(points), Coordinates((VECTOR,), True, values.shape[1]), pl.DataFrame())

    @classmethod
    def _of_table(cls, data: Any, names: tuple[str, ...], metric: Metric, on_disk: bool) -> Reference:
        frame, columns = read_table(data, on_disk)
        coordinates = Coordinates.of_reference(tuple(find_in_reference(list(names), columns)), frame, columns)
        _check_size(coordinates.dimensions, metric)
        points = read_points(frame, coordinates, metric, on_disk)
        frame = frame.drop(coordinates.names if coordinates.listed else ())
        return cls(Searcher(points), coordinates, frame, columns.untyped & set(frame.columns))

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> Reference:
        """Maps a saved reference into memory. A search reads only the parts that it needs."""
        from rowmill.knn import stored

        folder = Path(path).expanduser()
        reference = cls(*stored.read(folder))
        reference._folder = folder.absolute()
        return reference

    def for_workers(self, cluster: Cluster) -> object:
        # Workers that see where it is saved map it, index and all. Others are sent the points, and index them.
        with suppress(StateError):
            if self._folder and cluster.sees(self._folder / MANIFEST):
                _reopened(self._folder, self.fingerprint)
                return Rebuilt(_reopened, (self._folder, self.fingerprint))
        return self

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the points, the columns and the exact index to a folder. It replaces an earlier one all at once."""
        from rowmill.knn import stored

        contents = stored.Contents(self.searcher, self.coordinates, self.frame, self.untyped, self.fingerprint)
        stored.write(Path(path).expanduser(), contents, worker_count())

    def query(
        self,
        points: Any,
        k: int | None = DEFAULT_K,
        method: str = "exact",
        *,
        max_distance: float | None = None,
        partitions: int = DEFAULT_PARTITIONS,
        shifts: int = DEFAULT_SHIFTS,
        seed: int = 0,
        workers: int | None = None,
    ) -> tuple[Array, Array]:
        """The distances and reference rows of each point's neighbours: two arrays with a line for each, nearest first.

        The arrays are k wide, or as wide as the reference is large. Where a point has fewer neighbours than that, or a
        NaN coordinate, its line ends in infinity and -1. The options are those of `nearest`.
        """
        k = resolve_k(k, method, max_distance)
        request = Request(k, method, max_distance, partitions, shifts, seed)
        request.check(self.searcher.points.metric)
        queries = self._queries(points)
        if k is not None:
            distances, rows = self.searcher.nearest(queries, request, worker_count(workers))
            return distances, rows
        neighbours = self.searcher.neighbours(queries, request, worker_count(workers))
        distances, rows = nothing_found(len(neighbours.counts), neighbours.counts.max(initial=0))
        used = np.arange(rows.shape[1]) < neighbours.counts[:, None]
        distances[used], rows[used] = neighbours.distances, neighbours.rows
        return distances, rows

    def recall(self, points: Any, k: int = DEFAULT_K, method: str = "zknn", **options: Any) -> float:
        """The share of the true neighbours that a method finds, on a sample of the points. See `query` for options."""
        request = replace(Request(k, method), **options)
        request.check(self.searcher.points.metric)
        return self.searcher.recall(self._queries(points), request, worker_count())

    def _queries(self, points: Any) -> Points:
        names = list(self.coordinates.names)
        if not self.coordinates.listed and set(names) <= set(map(str, getattr(points, "columns", ()))):
            points = points[names]
        values = as_array(points)
        if values.ndim == 1:
            values = values.reshape(-1, self.dimensions) if self.dimensions == 1 or not len(values) else values[None]
        if values.shape[1] != self.dimensions and len(self):
            raise JobError(f"The reference has {self.dimensions} coordinates, and the queries have {values.shape[1]}.")
        _check_size(values.shape[1], self.searcher.points.metric)
        return _usable(values, self.searcher.points.metric, "the queries")

    def __len__(self) -> int:
        """The number of rows, counting those left out."""
        return len(self.searcher.points.values)

    def __repr__(self) -> str:
        return f"Reference({len(self):,} points, {self.dimensions} coordinates, {self.metric})"

    @property
    def dimensions(self) -> int:
        return self.coordinates.dimensions

    @property
    def metric(self) -> str:
        return self.searcher.points.metric.name

    @property
    def left_out(self) -> int:
        """How many rows have no usable point, and so are nobody's neighbour."""
        return len(self) - self.searcher.points.size

    @property
    def exact_method(self) -> str:
        """What `method="exact"` stands for on these points: "tree" or "scan"."""
        return self.searcher.exact_method(worker_count())

    @property
    def fingerprint(self) -> str:
        """The same in any process for the same content."""
        if self._fingerprint is None:
            values = self.searcher.points.values
            digest = hashlib.sha256(repr((self.metric, self.coordinates, values.dtype.str, self.frame.schema)).encode())
            digest.update(values.reshape(-1).data)
            digest.update(hash_rows(self.frame.get_columns(), self.frame.height).data)
            self._fingerprint = digest.hexdigest()
        return self._fingerprint


def _reopened(folder: Path, fingerprint: str) -> Reference:
    reference = Reference.open(folder)
    if reference.fingerprint != fingerprint:
        raise StateError(f"Another reference was saved in {folder} while the job ran.")
    return reference


def _is_array(data: Any) -> bool:
    if isinstance(data, Sequence) and not isinstance(data, str | bytes) and data:
        return not isinstance(data[0], Mapping | str | os.PathLike)
    return isinstance(data, np.ndarray) or is_npy(data)


def _check_size(dimensions: int, metric: Metric) -> None:
    if metric is Metric.haversine and dimensions != 2:
        raise JobError(f"A place has two coordinates, latitude then longitude, not {dimensions}.")


def _usable(values: Array, metric: Metric, whose: str) -> Points:
    points, invalid = as_points(values, metric)
    if len(invalid):
        raise InputError(f"Index {invalid[0]} of {whose}: {metric.fault(values[invalid[0]])}")
    return points
