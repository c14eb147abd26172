"""Exact search in many dimensions, over the whole reference or block by block."""

import math
import platform
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from rowmill.knn.cores import in_pieces
from rowmill.knn.lane_kernels import STRIP, Array
from rowmill.knn.metrics import Metric, rows_in
from rowmill.knn.points import Points
from rowmill.knn.scan_kernels import HEIGHT, WIDEST, Lists, scan
from rowmill.knn.shortlist_kernels import OVERHANG, Found, merge, nothing_found, spare_for
from rowmill.knn.strip_kernels import EXTRA_WORDS, SCALED_SIZE, Strips, count_copies, fill_strips, find_extent

# The working state of a block of queries should stay in the second-level cache.
_BLOCK_BYTES = 400_000
# The most four-byte values that the block nested loop join holds in memory. A point has seven besides its coordinates.
_BLOCK_VALUES = 1 << 24
# The dimensions at which coordinates are kept as pairs of int16, which x86 multiplies twice as fast as float32.
PAIRED = range(12, 1 << 16) if platform.machine().lower() in ("x86_64", "amd64") else range(0)


@dataclass(frozen=True)
class Scan:
    points: Points
    strips: Strips
    # Where each group starts in the strips.
    starts: Array

    @classmethod
    def build(cls, points: Points, workers: int, part: slice = slice(0, None)) -> Scan:
        """Packs the points, or this part of `points.rows`."""
        metric, values, rows = points.metric, points.values, points.rows[part]
        dimensions = metric.embedded_size(values.shape[1])
        centre = np.zeros(dimensions)
        if metric is not Metric.inner_product:  # The others do not depend on the origin, and rounding errors do.
            sample = np.sort(metric.embed(points.sample(255).values, 1), axis=0)
            centre = sample[len(sample) // 2].copy()
        piece = rows_in(1 << 19, values)

        def extent_of(part: slice) -> float:
            return find_extent(rows[part], values, metric.value, centre, np.zeros((2, dimensions)))

        extent = max(*in_pieces(extent_of, len(rows), piece, workers), 1e-100)
        scale = 2.0 ** math.floor(math.log2(SCALED_SIZE / extent))
        count = -(-len(rows) // WIDEST) * (WIDEST // STRIP)
        paired = dimensions in PAIRED and metric is not Metric.manhattan
        words = (dimensions + 1) // 2 if paired else dimensions
        strips = Strips(_aligned((count, words + EXTRA_WORDS, STRIP)), paired, rows, centre, scale, 0.0, 0.0)
        digests = np.empty(count * STRIP)

        def fill(part: slice) -> tuple[float, float]:
            return fill_strips(strips, part.start, part.stop, values, metric.value, np.empty(dimensions), digests)

        longest, blur = np.max(in_pieces(fill, count, piece // STRIP + 1, workers), axis=0).tolist()
        starts = np.clip(points.starts - part.start, 0, len(rows))
        count_copies(strips, starts, values, digests.view(np.int64), np.full(1 << len(rows).bit_length(), -1, np.int32))
        return cls(points, strips._replace(longest=longest, blur=blur), starts)

    def search(self, queries: Points, limit: float, found: Found, workers: int) -> None:
        """Fills the lines of the queries that take part."""
        points, k, dimensions = self.points, found.keys.shape[1], len(self.strips.centre)
        entries, words = 2 * k + OVERHANG, self.strips.values.shape[1] - EXTRA_WORDS
        block = min(_BLOCK_BYTES // (4 * words + 16 * k), 480, -(-queries.size // workers))
        block = max(-(-block // HEIGHT), 1) * HEIGHT

        def search_part(part: slice) -> None:
            lines = queries.rows[part]
            lists = Lists(
                words=np.zeros((block + HEIGHT, words), np.float32),
                units=np.zeros(block + HEIGHT, np.float32),
                shares=np.empty(block),
                minima=_aligned((block + HEIGHT, (2 * k // WIDEST + 1) * WIDEST)),
                thresholds=np.empty(block + HEIGHT, np.float32),
                counts=np.empty(block, np.int64),
                keys=np.empty((block, entries)),
                rows=np.empty((block, entries), np.int32),
                offsets=np.empty(block),
                errors=np.empty(block),
                sums=_aligned((HEIGHT, WIDEST)),
                masks=np.empty(HEIGHT, np.int64),
                embedded=np.empty(dimensions),
            )
            values, groups = np.asarray(queries.values[lines], np.float64), queries.groups_of(lines)
            searched = points.values, points.metric.value, self.strips, self.starts
            scan(lines, values, *searched, groups, limit, found, lists, spare_for(entries))

        per_block = block * (points.largest_group + 2000) * (dimensions + 16)
        blocks = max(min((1 << 29) // per_block, queries.size // (4 * workers * block)), 1)
        in_pieces(search_part, queries.size, blocks * block, workers)


@dataclass(frozen=True)
class BlockJoin:
    """The block nested loop join. It keeps no index, and reads one block of the reference at a time."""

    points: Points
    partitions: int

    @cached_property
    def blocks(self) -> list[slice]:
        size = min(-(-self.points.size // self.partitions), _BLOCK_VALUES // (self.points.values.shape[1] + 7) + 1)
        return [slice(start, start + size) for start in range(0, self.points.size, size)]

    def search(self, queries: Points, limit: float, found: Found, workers: int) -> None:
        """Each block meets all queries, which the scan cuts into blocks of its own for the cores."""
        found.keys.fill(np.inf)
        found.rows.fill(-1)
        best = nothing_found(*found.keys.shape)
        for block in self.blocks:
            Scan.build(self.points, workers, block).search(queries, limit, best, workers)
            merge(*best, found, spare_for(found.keys.shape[1]))


def _aligned(shape: tuple[int, ...]) -> Array:
    """An empty float32 array that starts on a cache line."""
    memory = np.empty(math.prod(shape) + STRIP, np.float32)
    start = -memory.ctypes.data % 64 // 4
    return memory[start : start + math.prod(shape)].reshape(shape)
