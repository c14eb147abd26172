"""Reads a table as a reference, into memory or into temporary files that are mapped."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from rowmill.columns import Columns
from rowmill.connectors.api import write
from rowmill.engine.load import load, load_into
from rowmill.errors import InputError
from rowmill.knn.coordinates import Coordinates, as_points
from rowmill.knn.metrics import Metric
from rowmill.knn.points import Points
from rowmill.storage.disk import writing
from rowmill.storage.frames import map_frame

_SLICE_VALUES = 1 << 20


def read_table(data: Any, on_disk: bool) -> tuple[pl.DataFrame, Columns]:
    if not on_disk:
        frame, columns = load(data)
        return frame.rechunk(), columns
    with writing("temporary files"), tempfile.TemporaryDirectory(prefix="rowmill-") as folder:
        path = Path(folder, "reference.arrow")
        columns = load_into(write(path), data)
        return map_frame(path), columns


def read_points(frame: pl.DataFrame, coordinates: Coordinates, metric: Metric, on_disk: bool) -> Points:
    if not on_disk or not frame.height:
        return _checked(frame, 0, coordinates, metric)
    step = _SLICE_VALUES // coordinates.dimensions + 1
    with writing("temporary files"), tempfile.TemporaryFile(prefix="rowmill-") as file:
        for start in range(0, frame.height, step):
            values = _checked(frame.slice(start, step), start, coordinates, metric).values
            file.write(values.data)
        file.flush()
        mapped = np.memmap(file, values.dtype, "r", shape=(frame.height, coordinates.dimensions))
    return as_points(np.asarray(mapped), metric)[0]


def _checked(frame: pl.DataFrame, first_row: int, coordinates: Coordinates, metric: Metric) -> Points:
    points, causes = coordinates.read(frame, metric)
    if causes is not None:
        row = causes.is_not_null().arg_true()[0]
        raise InputError(f"Record {first_row + row + 1} of the reference: {causes[row]}")
    return points
