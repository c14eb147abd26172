"""Compares every query with every point, without storing the distances.

Sums for six queries and a tile of points stay in registers, and leave only when one is under its query's threshold.
They are rounded, and so just a filter: the threshold is widened by their error, and survivors get the true formula.
"""

import math
from typing import NamedTuple

import numpy as np

from rowmill.jit import Const, called, inlined, kernel
from rowmill.knn.distance_kernels import INNER_PRODUCT, MANHATTAN, embed, score, widened
from rowmill.knn.lane_kernels import (
    STRIP,
    Array,
    Lanes,
    element,
    from_whole,
    least,
    load_tile,
    mask_at_most,
    multiply_add,
    multiply_add_pairs,
    prefetch,
    put,
    store,
    tile_width,
    zeros,
)
from rowmill.knn.shortlist_kernels import Found, Spare, deliver, rank
from rowmill.knn.strip_kernels import COPIES, EXTRA_WORDS, START, UNIT, Strips, pack
from rowmill.storage.memory_kernels import lowest_bit

# Queries in a tile, and the most points that one can have.
HEIGHT = 6
WIDEST = 64
# The sums of a longer scaled query could overflow. It passes the filter with every point.
_LONGEST_QUERY = 2.0**50


class Lists(NamedTuple):
    """The working state of a block of queries, with a line for each."""

    # The query's words, and what a sum of paired products is multiplied by.
    words: Array
    units: Array
    # A sum plus `offsets` is the scaled key, to within `errors` plus the share `shares` of that key.
    offsets: Array
    errors: Array
    shares: Array
    thresholds: Array
    minima: Array
    counts: Array
    keys: Array
    rows: Array
    # For one tile and one point at a time.
    sums: Array
    masks: Array
    embedded: Array


@inlined
def _key_scale(metric: int, strips: Strips) -> float:
    return strips.scale if metric == MANHATTAN else strips.scale * strips.scale


@inlined
def _begin(query: Array, metric: int, strips: Strips, lists: Lists, slot: int) -> None:
    """Packs a query and bounds the error of its sums."""
    dimensions, words, longest = len(strips.centre), lists.words[slot], strips.longest
    embed(metric, query, lists.embedded)
    length, unit, blur = pack(lists.embedded, strips, words, 0, 1)
    factor = 1.0 if metric == MANHATTAN else -1.0 if metric == INNER_PRODUCT else -2.0
    # A float32 sum is within `rounding` of the sizes of its terms, and a dot product within `blur` of its two lengths.
    rounding, blur = (2 * dimensions + 16) * 2.0**-24, 1.01 * (blur + strips.blur)
    offset, share = length * length, 0.0
    if metric == MANHATTAN:
        offset, error, share = 0.0, 2.0**-22 * math.sqrt(dimensions) * length, rounding
    elif metric == INNER_PRODUCT:
        offset, error = 0.0, (rounding + blur) * length * longest
    elif longest <= 2 * length:
        error = rounding * (offset + longest * longest) + 2 * blur * length * longest
    else:  # A point is no longer than the query and their distance together.
        error, share = 3 * (rounding + blur) * offset, 2 * rounding + blur
    error += dimensions * (1e-24 + 1e-30 * (length + longest) + 1e-300 * _key_scale(metric, strips))
    usable = length < _LONGEST_QUERY and rounding + blur < 0.1
    for word in range(len(words)):
        if not (usable and strips.paired):
            words[word] = words[word] * factor if usable else 0.0
    lists.units[slot], lists.offsets[slot] = (factor * unit, offset) if usable else (0.0, 0.0)
    lists.errors[slot], lists.shares[slot], lists.counts[slot] = error if usable else np.inf, share, 0


@inlined
def _cutoff(key: float, metric: int, strips: Strips, lists: Lists, slot: int) -> float:
    """The most that the filter can give for a point whose true key is at most this."""
    scaled = min(max(widened(metric, key, len(strips.centre)) * _key_scale(metric, strips), -1e300), 1e300)
    return float(scaled + abs(scaled) * lists.shares[slot] + lists.errors[slot])


@inlined
def _highest_key(filtered: float, metric: int, strips: Strips, lists: Lists, slot: int) -> float:
    """The most that the true key can be of a point for which the filter gave this."""
    scaled = (filtered + lists.errors[slot]) / (1 - min(lists.shares[slot], 0.5))
    return widened(metric, scaled / _key_scale(metric, strips), len(strips.centre))


@called
def _tighten(
    query: Array, points: Array, metric: int, strips: Strips, lists: Lists, slot: int, k: int, last: bool, spare: Spare
) -> None:
    """Drops entries that cannot be among the best k, and lowers the threshold. The `last` call leaves true keys."""
    keys, rows, count, cutoff = lists.keys[slot], lists.rows[slot], lists.counts[slot], np.inf
    for exact in (False, True):
        if exact:
            score(metric, query, points, rows, keys, count)
        rank(keys, rows, count, spare)
        if count >= k:
            kth = keys[k - 1] if exact else _highest_key(keys[k - 1], metric, strips, lists, slot)
            cutoff = _cutoff(kth, metric, strips, lists, slot)
            while count > k and (exact or keys[count - 1] > cutoff):
                count -= 1
        if exact and not last:
            for entry in range(count):
                keys[entry] = keys[entry] * _key_scale(metric, strips) if lists.errors[slot] < np.inf else 0.0
        if not last and count <= k + k // 2 + 4:  # Otherwise there are ties that the filter cannot break.
            break
    lists.counts[slot] = count
    lists.thresholds[slot] = min(lists.thresholds[slot], cutoff - lists.offsets[slot])


@called
def _prime(metric: int, strips: Strips, lists: Lists, slot: int, k: int, spare: Spare) -> float:
    """A bound on the k-th key. Each of the minima belongs to a different point, so the k-th of them is one."""
    keys, rows, minima = lists.keys[slot], lists.rows[slot], lists.minima[slot]
    for entry in range(len(minima)):
        keys[entry], rows[entry] = minima[entry] + lists.offsets[slot], entry
    rank(keys, rows, len(minima), spare)
    return _highest_key(keys[k - 1], metric, strips, lists, slot)


@inlined
def _tile(strips: Strips, point: int, manhattan: bool, lists: Lists, slot: int) -> bool:
    """Whether any sum of this tile passes the filter. It leaves in `lists` the sums and a mask for each query."""
    values, queries, words = strips.values, lists.words, lists.words.shape[1]
    stride = (words + EXTRA_WORDS) * STRIP
    base, at = (point // STRIP) * stride, slot * words
    a = b = c = d = e = f = start = load_tile(values, base + stride + START * STRIP, stride)
    if strips.paired:
        a = b = c = d = e = f = zeros(start)
        for word in range(words):
            column = load_tile(values, base + word * STRIP, stride)
            a = multiply_add_pairs(column, element(queries, at + word), a)
            b = multiply_add_pairs(column, element(queries, at + words + word), b)
            c = multiply_add_pairs(column, element(queries, at + 2 * words + word), c)
            d = multiply_add_pairs(column, element(queries, at + 3 * words + word), d)
            e = multiply_add_pairs(column, element(queries, at + 4 * words + word), e)
            f = multiply_add_pairs(column, element(queries, at + 5 * words + word), f)
        a, b, c, d, e, f = (
            _unpair(a, values, base, stride, element(lists.units, slot)),
            _unpair(b, values, base, stride, element(lists.units, slot + 1)),
            _unpair(c, values, base, stride, element(lists.units, slot + 2)),
            _unpair(d, values, base, stride, element(lists.units, slot + 3)),
            _unpair(e, values, base, stride, element(lists.units, slot + 4)),
            _unpair(f, values, base, stride, element(lists.units, slot + 5)),
        )
    elif manhattan:
        for word in range(words):
            column = load_tile(values, base + word * STRIP, stride)
            a = a + abs(column - element(queries, at + word))
            b = b + abs(column - element(queries, at + words + word))
            c = c + abs(column - element(queries, at + 2 * words + word))
            d = d + abs(column - element(queries, at + 3 * words + word))
            e = e + abs(column - element(queries, at + 4 * words + word))
            f = f + abs(column - element(queries, at + 5 * words + word))
    else:
        for word in range(words):
            column = load_tile(values, base + word * STRIP, stride)
            a = multiply_add(column, element(queries, at + word), a)
            b = multiply_add(column, element(queries, at + words + word), b)
            c = multiply_add(column, element(queries, at + 2 * words + word), c)
            d = multiply_add(column, element(queries, at + 3 * words + word), d)
            e = multiply_add(column, element(queries, at + 4 * words + word), e)
            f = multiply_add(column, element(queries, at + 5 * words + word), f)
    return bool(
        _offer(a, lists, slot, 0)
        | _offer(b, lists, slot, 1)
        | _offer(c, lists, slot, 2)
        | _offer(d, lists, slot, 3)
        | _offer(e, lists, slot, 4)
        | _offer(f, lists, slot, 5)
    )


@inlined
def _unpair(whole: Lanes, values: Array, base: int, stride: int, unit: float) -> Lanes:
    starts, units = (
        load_tile(values, base + stride + START * STRIP, stride),
        load_tile(values, base + stride + UNIT * STRIP, stride),
    )
    return multiply_add(from_whole(whole) * units, unit, starts)


@inlined
def _offer(sums: Lanes, lists: Lists, slot: int, line: int) -> int:
    store(lists.sums, line * WIDEST, sums)
    passed = mask_at_most(sums, element(lists.thresholds, slot + line))
    put(lists.masks, line, passed)
    return passed


@inlined
def _collect(strips: Strips, point: int, passed: int, lists: Lists, slot: int, line: int) -> int:
    """Appends the points of a tile that passed for one query. Returns the length of its list."""
    count: int = element(lists.counts, slot)
    while passed:
        lane, entry = lowest_bit(passed), slot * lists.keys.shape[1] + count
        put(lists.keys, entry, element(lists.sums, line * WIDEST + lane) + element(lists.offsets, slot))
        put(lists.rows, entry, element(strips.rows, point + lane))
        passed, count = passed & passed - 1, count + 1
    put(lists.counts, slot, count)
    return count


@kernel()
def scan(
    lines: Const[np.int32],
    queries: Const[np.float64],
    points: Const[np.float64],
    metric: int,
    strips: Strips,
    starts: Const[np.int64],
    groups: Const[np.int32],
    limit: float,
    found: Found,
    lists: Lists,
    spare: Spare,
) -> None:
    """Answers these lines of `found`. `queries` and `groups` have an entry for each, and are ordered by group.

    A block of queries first meets a spread of tiles, only to find thresholds to start from. Then it meets every tile.
    """
    k, bins, width, done = found.keys.shape[1], lists.minima.shape[1], tile_width(), 0
    tile_size, stride = width * strips.values.shape[1], STRIP * strips.values.shape[1]
    while done < len(lines):
        block = 1
        while block < len(lists.keys) and done + block < len(lines) and groups[done + block] == groups[done]:
            block += 1
        for slot in range(block):
            _begin(queries[done + slot], metric, strips, lists, slot)
            lists.thresholds[slot] = _cutoff(limit, metric, strips, lists, slot) - lists.offsets[slot]
        for slot in range(block, block + HEIGHT):
            lists.thresholds[slot] = -np.inf
        start, stop = starts[groups[done]], starts[groups[done] + 1]
        base, tiles = start - start % width, (stop - 1) // width - start // width + 1
        primers = min(tiles // 4, 2000 * k // tile_size + 2 * bins // width)
        primers = primers if primers * width >= bins else 0
        share = min(tile_size // (block // HEIGHT + 1) + STRIP, 64 * STRIP)
        for step in range(-primers, tiles):
            point = base + width * (step if step >= 0 else 1 + (tiles - 2) * (step + primers) // primers)
            inside = -1 << max(start - point, 0) & (-1 if stop - point >= WIDEST else (1 << stop - point) - 1)
            copies = load_tile(strips.values, (point // STRIP + 1) * stride + COPIES * STRIP, stride)
            inside &= mask_at_most(copies, k - 1)
            upcoming, binned = (point // width + 1) * tile_size, (step + primers) * width
            for first in range(0, block, HEIGHT):
                for offset in range(upcoming, upcoming + share, STRIP):
                    prefetch(strips.values, offset)
                upcoming += share
                hit = _tile(strips, point, metric == MANHATTAN, lists, first)
                if step < 0:
                    for line in range(HEIGHT):
                        sums, at = load_tile(lists.sums, line * WIDEST, STRIP), (first + line) * bins + binned % bins
                        store(
                            lists.minima, at, sums if binned < bins else least(sums, load_tile(lists.minima, at, STRIP))
                        )
                elif hit:
                    waiting = 0
                    for line in range(HEIGHT):
                        waiting |= (element(lists.masks, line) & inside != 0) << line
                    while waiting:
                        line = lowest_bit(waiting)
                        waiting, slot = waiting & waiting - 1, first + line
                        if _collect(strips, point, element(lists.masks, line) & inside, lists, slot, line) >= 2 * k + 8:
                            _tighten(queries[done + slot], points, metric, strips, lists, slot, k, False, spare)
            for slot in range(block if step == -1 else 0):
                kth = min(_prime(metric, strips, lists, slot, k, spare), limit)
                lists.thresholds[slot] = _cutoff(kth, metric, strips, lists, slot) - lists.offsets[slot]
        for slot in range(block):
            _tighten(queries[done + slot], points, metric, strips, lists, slot, k, True, spare)
            deliver(lists.keys[slot], lists.rows[slot], lists.counts[slot], found, lines[done + slot])
        done += block
