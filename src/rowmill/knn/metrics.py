"""What each metric accepts as a point, and how its keys become distances. The formulas are in distance_kernels.py."""

import enum
import math

import numpy as np

from rowmill.errors import one_of
from rowmill.knn import distance_kernels as formulas
from rowmill.knn.cores import in_pieces
from rowmill.knn.lane_kernels import Array

EARTH_RADIUS = 6_371_008.8
# Beyond these sizes the formulas would overflow, or divide by zero.
_LARGEST = 1e150
_COSINE_SIZES = (1e-70, 1e70)

USABLE, MISSING, INVALID = range(3)


class Metric(enum.IntEnum):
    euclidean = formulas.EUCLIDEAN
    manhattan = formulas.MANHATTAN
    haversine = formulas.HAVERSINE
    cosine = formulas.COSINE
    inner_product = formulas.INNER_PRODUCT

    @classmethod
    def named(cls, name: str) -> Metric:
        spelled = str(name).lower().replace("-", "_").replace(" ", "_")
        one_of("metric", spelled, cls.__members__)
        return cls[spelled]

    @property
    def embeds(self) -> bool:
        """Whether indexes hold other coordinates than the points' own."""
        return self in (Metric.haversine, Metric.cosine)

    def embedded_size(self, dimensions: int) -> int:
        return 3 if self is Metric.haversine else dimensions

    def embed(self, points: Array, workers: int) -> Array:
        if not self.embeds:
            return np.asarray(points, np.float64)
        space = np.empty((len(points), self.embedded_size(points.shape[1])))
        in_pieces(
            lambda part: formulas.embed_all(np.asarray(points[part], np.float64), self.value, space[part]),
            len(points),
            rows_in(1 << 17, points),
            workers,
        )
        return space

    def to_distances(self, keys: Array) -> None:
        """Converts in place."""
        if self in (Metric.euclidean, Metric.haversine):
            np.sqrt(keys, out=keys)
        if self is Metric.haversine:
            np.arcsin(keys, out=keys, where=True if keys.max(initial=0) <= 1 else keys <= 1)
            keys *= 2 * EARTH_RADIUS

    def key_limit(self, distance: float | None) -> float:
        """A key that no point within this distance exceeds."""
        if distance is None:
            return math.inf
        if self is Metric.haversine:
            distance = math.sin(min(distance / (2 * EARTH_RADIUS), math.pi / 2))
        return distance * distance * (1 + 1e-12) if self in (Metric.euclidean, Metric.haversine) else distance

    def inspect(self, points: Array) -> Array | None:
        """USABLE, MISSING or INVALID for each point, or None if all are usable."""
        states = None
        step = rows_in(1 << 16, points)
        for start in range(0, len(points), step):
            part = points[start : start + step]
            if self is Metric.cosine or not self._all_in_range(part):
                states = np.zeros(len(points), np.int8) if states is None else states
                states[start : start + step] = self._states(part)
        return states if states is not None and states.any() else None

    def _all_in_range(self, points: Array) -> bool:
        size = max(float(points.max()), -float(points.min()))  # NaN if there is one.
        if self is Metric.haversine:
            return size <= 360 and np.abs(points[:, 0]).max() <= 90
        return size <= _LARGEST

    def _states(self, points: Array) -> Array:
        sizes = np.abs(points).max(axis=1).astype(np.float64)
        missing, invalid = np.isnan(sizes), sizes > _LARGEST
        if self is Metric.haversine:
            invalid = (np.abs(points[:, 0]) > 90) | (np.abs(points[:, 1]) > 360)
        elif self is Metric.cosine:
            missing |= sizes == 0
            invalid = (sizes > _COSINE_SIZES[1]) | ((sizes < _COSINE_SIZES[0]) & ~missing)
        return np.where(invalid, INVALID, np.where(missing, MISSING, USABLE))

    def fault(self, point: Array) -> str:
        """Why this point is INVALID."""
        if self is not Metric.haversine:
            allowed = "from 1e-70 to 1e70 under cosine" if self is Metric.cosine else "at most 1e150"
            return f"the largest coordinate has size {np.abs(point).max():g}, and must be {allowed}"
        if abs(point[0]) > 90:
            return f"latitude {point[0]:.10g} is outside -90 to 90. Are the latitude and longitude columns swapped?"
        return f"longitude {point[1]:.10g} is outside -360 to 360"


def rows_in(values: int, table: Array) -> int:
    """How many rows of the table hold about this many values."""
    return max(values // max(int(table.shape[1]), 1), 1)
