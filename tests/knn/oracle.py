"""Brute force, written from the documented formulas and sharing no code with rowmill."""

import numpy as np

EXACT_METHODS = ["exact", "tree", "scan", "bnlj"]
METHODS = [*EXACT_METHODS, "zknn", "quick-zknn"]


def summed(terms):
    """In axis order. `sum` would add in pairs, which rounds differently."""
    return np.cumsum(terms, axis=-1)[..., -1]


def keys_and_distances(points, query, metric):
    points, query = np.asarray(points, float), np.asarray(query, float)
    if metric == "euclidean":
        keys = summed((points - query) ** 2)
        return keys, np.sqrt(keys)
    if metric == "haversine":
        along, across = np.sin(np.radians(points - query).T / 2) ** 2
        keys = along + np.cos(np.radians(points[:, 0])) * np.cos(np.radians(query[0])) * across
        return keys, 2 * 6_371_008.8 * np.arcsin(np.sqrt(np.clip(keys, 0, 1)))
    if metric == "manhattan":
        keys = summed(abs(points - query))
    elif metric == "inner_product":
        keys = -summed(points * query)
    else:
        keys = np.clip(1 - summed(points * query) / np.sqrt(summed(points * points) * summed(query * query)), 0, 2)
    return keys, keys


def brute_force(points, queries, k, metric="euclidean"):
    """Distances and rows, with ties to the earlier row."""
    k = min(k, len(points))
    distances, rows = np.empty((len(queries), k)), np.empty((len(queries), k), int)
    for line, query in enumerate(queries):
        keys, to_all = keys_and_distances(points, query, metric)
        near = np.flatnonzero(keys <= np.partition(keys, k - 1)[k - 1])
        rows[line] = near[np.argsort(keys[near], kind="stable")[:k]]
        distances[line] = to_all[rows[line]]
    return distances, rows


def assert_same(found, expected):
    np.testing.assert_array_equal(found[1], expected[1])
    np.testing.assert_array_equal(found[0], expected[0])
