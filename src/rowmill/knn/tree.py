"""Exact search in few dimensions, or in many where the points lie in clusters."""

from dataclasses import dataclass

import numpy as np

from rowmill.knn.cores import in_pieces
from rowmill.knn.points import Points
from rowmill.knn.shortlist_kernels import Found, spare_for
from rowmill.knn.tree_kernels import FAN, LEAF, Nodes, Stack, fill_columns, fit_boxes, link_nodes, search_tree
from rowmill.knn.zorder import fit_grid, sorted_places
from rowmill.knn.zorder_kernels import Grid


@dataclass(frozen=True)
class Tree:
    points: Points
    grid: Grid
    nodes: Nodes
    depth: int

    @classmethod
    def build(cls, points: Points, workers: int) -> Tree:
        grid, space = fit_grid(points), points.metric.embed(points.values, workers)
        places = sorted_places(points, space, grid, workers)
        size, dimensions = len(places), space.shape[1]
        originals = points.values if points.metric.embeds else space
        count, room = -1, points.group_count + size // LEAF + 1
        while count < 0:
            links, spans = np.empty((room, FAN, 2), np.int32), np.empty((room, 2), np.int32)
            count, depth = link_nodes(
                places, grid.row_bits, points.starts, space, originals, links, spans, np.empty_like(places)
            )
            room *= 4
        boxes, columns = np.empty((count, dimensions, 2, FAN)), np.zeros((dimensions, size + LEAF))
        nodes = Nodes(links[:count], boxes, columns, np.zeros(size + LEAF, np.int32))
        in_pieces(
            lambda part: fill_columns(places[part], part.start, grid.row_bits, space, nodes), size, 1 << 17, workers
        )
        fit_boxes(nodes)
        return cls(points, grid, nodes, depth)

    def search(self, queries: Points, limit: float, found: Found, workers: int) -> int:
        """Fills the lines of the queries that take part. Returns the number of leaves that it read."""
        metric, k = self.points.metric, found.keys.shape[1]
        values = np.asarray(queries.values, np.float64)
        space = metric.embed(values, workers)
        visits = sorted_places(queries, space, self.grid, workers)
        originals = self.points.values if metric.embeds else space  # Read only for a metric that embeds.

        def search_part(part: slice) -> int:
            stack = Stack(np.empty(FAN * self.depth), np.empty(FAN * self.depth, np.int64))
            lists = spare_for(3 * k), spare_for(3 * k)
            return search_tree(
                visits[part], self.grid, values, space, originals, metric.value, self.nodes, limit, found, stack, *lists
            )

        cost = (k + 8) * min(space.shape[1], 16) ** 2
        return sum(in_pieces(search_part, len(visits), max((1 << 20) // cost, 16), workers))
