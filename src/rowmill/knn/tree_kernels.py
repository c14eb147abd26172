"""A tree over points in z-order. A node has up to 16 children and a leaf 32 points, each set tested in one step."""

import math
from typing import NamedTuple

import numpy as np

from rowmill.jit import Const, called, inlined, kernel
from rowmill.knn.distance_kernels import MANHATTAN, score, widened
from rowmill.knn.lane_kernels import (
    Array,
    Lanes,
    element,
    greatest,
    highest_bit,
    load,
    mask_at_most,
    prefetch,
    put,
    store,
    zeros,
)
from rowmill.knn.shortlist_kernels import Found, Spare, deliver, prefetch_line, rank
from rowmill.knn.zorder_kernels import AHEAD, Grid, first_at_least
from rowmill.storage.memory_kernels import lowest_bit

FAN = 16
LEAF = 32


class Nodes(NamedTuple):
    """Node g is the root of group g. A child comes after its parent."""

    # links[node, child] is (node, 0) or, for a leaf, (first point, points). A leaf of copies of one point may be of any
    # size, and has that size negated. A missing child is (0, 0).
    links: Array
    # boxes[node, axis, 0 or 1, child] holds the child's lowest or highest coordinate.
    boxes: Array
    # columns[axis, point] and rows[point], in the tree's order and with a leaf of padding.
    columns: Array
    rows: Array


class Stack(NamedTuple):
    """Children that wait to be visited, with the key to their box."""

    keys: Array
    children: Array


@kernel()
def link_nodes(
    places: Array,
    row_bits: int,
    starts: Const[np.int64],
    space: Const[np.float64],
    points: Const[np.float64],
    links: Array,
    spans: Array,
    moved: Array,
) -> tuple[int, int]:
    """Splits the sorted places into nodes. Returns their number, or -1 if `links` is too short, and the depth."""
    count = level_end = len(starts) - 1
    for group in range(count):
        spans[group, 0], spans[group, 1] = starts[group], starts[group + 1] - starts[group]
    node, depth = 0, 1
    while node < count:
        if node == level_end:
            level_end, depth = count, depth + 1
        own = links[node]
        for child in range(FAN):
            own[child, 0] = own[child, 1] = 0
        if spans[node, 1]:  # The root of an empty group has no child. One of size 0 would be taken for a node.
            own[0, 0], own[0, 1] = spans[node, 0], spans[node, 1]
        children = 1
        while children < FAN:
            largest = 0
            for child in range(children):
                largest = child if own[child, 1] > own[largest, 1] else largest
            start, size = own[largest, 0], own[largest, 1]
            if size <= LEAF:
                break
            cut = _split(places, start, start + size, row_bits, space, points, moved)
            if cut == start:
                own[largest, 1] = -size
            else:
                own[largest, 1], own[children, 0], own[children, 1] = cut - start, cut, start + size - cut
                children += 1
        for child in range(children):
            if own[child, 1] > LEAF:
                if count == len(links):
                    return -1, depth
                spans[count, 0], spans[count, 1] = own[child, 0], own[child, 1]
                own[child, 0], own[child, 1] = count, 0
                count += 1
        node += 1
    return count, depth


@called
def _split(places: Array, start: int, stop: int, row_bits: int, space: Array, points: Array, moved: Array) -> int:
    """Where to cut these places in two, or `start` if they are copies of one point."""
    bit = highest_bit(places[start] ^ places[stop - 1])
    if bit >= row_bits:
        return first_at_least(places, places[stop - 1] >> bit << bit, start, stop)
    # One crowded cell: cut its box in half, and keep each half in row order.
    row_mask, widest, extent, middle = (1 << row_bits) - 1, 0, 0.0, 0.0
    for step in ((stop - start) // 32 + 1, 1):  # A sample's box will do, unless it is a single point.
        for axis in range(space.shape[1] if extent == 0 else 0):
            low, high = np.inf, -np.inf
            for entry in range(start, stop, step):
                coordinate = space[places[entry] & row_mask, axis]
                low, high = min(low, coordinate), max(high, coordinate)
            if high - low > extent:
                widest, extent, middle = axis, high - low, (low + high) / 2
                middle = middle if middle < high else low
    if extent == 0:
        for entry in range(start, stop):
            for axis in range(points.shape[1]):  # Points that differ can meet in space, as multiples do under cosine.
                if points[places[entry] & row_mask, axis] != points[places[start] & row_mask, axis]:
                    return (start + stop) // 2
        return start
    cut, above = start, 0
    for entry in range(start, stop):
        place = places[cut] = moved[above] = places[entry]
        goes_above = space[place & row_mask, widest] > middle
        cut, above = cut + 1 - goes_above, above + goes_above
    for entry in range(above):
        places[cut + entry] = moved[entry]
    return cut


@kernel()
def fill_columns(places: Const[np.int64], first: int, row_bits: int, space: Const[np.float64], nodes: Nodes) -> None:
    row_mask, dimensions = (1 << row_bits) - 1, space.shape[1]
    for entry in range(len(places)):
        prefetch(space, (element(places, min(entry + 32, len(places) - 1)) & row_mask) * dimensions)
        row = element(places, entry) & row_mask
        put(nodes.rows, first + entry, row)
        for axis in range(dimensions):
            put(nodes.columns, axis * nodes.columns.shape[1] + first + entry, element(space, row * dimensions + axis))


@kernel()
def fit_boxes(nodes: Nodes) -> None:
    for node in range(len(nodes.links) - 1, -1, -1):
        for child in range(FAN):
            first, size = nodes.links[node, child, 0], nodes.links[node, child, 1]
            for axis in range(len(nodes.columns)):
                low, high = np.inf, -np.inf
                for point in range(first, first + (size if size >= 0 else 1)):
                    coordinate = element(nodes.columns, axis * nodes.columns.shape[1] + point)
                    low, high = min(low, coordinate), max(high, coordinate)
                for below in range(FAN if size == 0 and first > 0 else 0):
                    low = min(low, nodes.boxes[first, axis, 0, below])
                    high = max(high, nodes.boxes[first, axis, 1, below])
                nodes.boxes[node, axis, 0, child], nodes.boxes[node, axis, 1, child] = low, high


@inlined
def _box_keys(boxes: Array, node: int, position: Array, manhattan: bool) -> Lanes:
    total = zeros(load(boxes, 0, FAN))
    for axis in range(len(position)):
        at, coordinate = (node * len(position) + axis) * 2 * FAN, element(position, axis)
        gap = greatest(greatest(load(boxes, at, FAN) - coordinate, coordinate - load(boxes, at + FAN, FAN)), 0.0)
        total = total + (gap if manhattan else gap * gap)
    return total


@inlined
def _leaf_keys(columns: Array, first: int, position: Array, manhattan: bool) -> Lanes:
    total = zeros(load(columns, 0, LEAF))
    for axis in range(len(position)):
        gap = load(columns, axis * columns.shape[1] + first, LEAF) - element(position, axis)
        total = total + (abs(gap) if manhattan else gap * gap)
    return total


@kernel()
def search_tree(
    visits: Const[np.int64],
    grid: Grid,
    queries: Const[np.float64],
    positions: Const[np.float64],
    points: Const[np.float64],
    metric: int,
    nodes: Nodes,
    limit: float,
    found: Found,
    stack: Stack,
    listed: Spare,
    spare: Spare,
) -> int:
    """Answers the queries whose sorted places are `visits`. Returns the number of leaves that it read.

    A query first collects everything within a radius guessed from the queries before it, and ranks that once. If the
    radius proves too small, it tries larger ones and then none. So the guess changes the speed and never the answer.
    """
    k, dimensions, row_mask = found.keys.shape[1], positions.shape[1], (1 << grid.row_bits) - 1
    manhattan, keys, rows = metric == MANHATTAN, listed.keys, listed.rows
    margin = (1 + (2 * math.sqrt(k) + 1) / k) ** ((1 if manhattan else 2) / min(dimensions, 3))
    widest = min(widened(metric, limit, dimensions), 1e308)  # Finite, to pass over the empty box of a missing child.
    rescored = widened(metric, 0.0, dimensions) > 0
    usual, leaves, jump = widest, 0, margin**4
    for visit in range(len(visits)):
        ahead = element(visits, min(visit + AHEAD, len(visits) - 1)) & row_mask
        prefetch_line(queries, found, ahead)
        prefetch(positions, ahead * dimensions)
        line = element(visits, visit) & row_mask
        position = positions[line]
        bound = min(widened(metric, usual * margin, dimensions), widest)
        # In more dimensions a looser radius costs many leaves, so it is tightened as soon as it can be.
        full, misses = k if dimensions > 4 else 2 * k + 16, 0
        node, waiting, count = element(visits, visit) >> grid.group_shift, 0, 0
        while True:
            if node >= 0:
                box_keys = _box_keys(nodes.boxes, node, position, manhattan)
                store(spare.keys, 0, box_keys)
                near, floor = mask_at_most(box_keys, bound), waiting
                while near:  # The nearest child ends on top.
                    child = lowest_bit(near)
                    near, key, slot = near & near - 1, element(spare.keys, child), waiting
                    while slot > floor and element(stack.keys, slot - 1) < key:
                        put(stack.keys, slot, element(stack.keys, slot - 1))
                        put(stack.children, slot, element(stack.children, slot - 1))
                        slot -= 1
                    put(stack.keys, slot, key)
                    put(stack.children, slot, node * FAN + child)
                    waiting += 1
                node = -1
            while waiting > 0 and count < full:
                waiting -= 1
                if element(stack.keys, waiting) > bound:
                    continue
                link = 2 * element(stack.children, waiting)
                first, size = element(nodes.links, link), element(nodes.links, link + 1)
                if size == 0:
                    node = first
                    break
                leaves += 1
                leaf_keys = _leaf_keys(nodes.columns, first, position, manhattan)
                store(spare.keys, 0, leaf_keys)
                if size < 0:  # Of equal points, only the earliest k can win.
                    for point in range(first, first + min(-size, k)):
                        keys[count], rows[count] = spare.keys[0], nodes.rows[point]
                        count += 1
                    continue
                near = mask_at_most(leaf_keys, bound) & (1 << size) - 1
                while near:
                    point = lowest_bit(near)
                    put(keys, count, element(spare.keys, point))
                    put(rows, count, element(nodes.rows, first + point))
                    near, count = near & near - 1, count + 1
            if node >= 0:
                continue
            if rescored:
                score(metric, queries[line], points, rows, keys, count)
            rank(keys, rows, count, spare)
            count = min(count, k)
            needed = min(widened(metric, element(keys, k - 1), dimensions), widest) if count == k else widest
            if waiting > 0:
                bound, full = min(bound, needed), k + k // 2 + 4
            elif needed > bound:
                node, count, misses = element(visits, visit) >> grid.group_shift, 0, misses + 1
                bound, full = (min(bound * margin * margin, needed), full) if misses < 3 else (needed, k)
            else:
                break
        deliver(keys, rows, count, found, line)
        # A running mean, which forgets at once when the density jumps.
        usual = usual + (needed - usual) / 8 if usual / jump < needed < usual * jump else needed
    return leaves
