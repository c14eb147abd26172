"""Nearest neighbours in few dimensions, on arrays. Every time includes building the index."""

import numpy as np

import rowmill as rm
from benchmarks.harness import race
from rowmill.runners.threads import worker_count

MILLION = 1_000_000


def tree_peers(points, queries, k):
    """Each at the leaf size and the build options that were fastest for it. They return the neighbours' rows."""
    import napf
    import pycanopy
    from pykdtree.kdtree import KDTree
    from scipy.spatial import cKDTree

    cores = worker_count()
    peers = {
        "SciPy": lambda: cKDTree(points, 32, balanced_tree=False, compact_nodes=False).query(queries, k, workers=cores)[
            1
        ],
        "pykdtree": lambda: KDTree(points, leafsize=16).query(queries, k)[1],
        "napf": lambda: napf.KDT(points, 2, 32, cores).knn_search(queries, k, cores)[1],
    }
    if points.shape[1] == 2:
        axes, query_axes = points.T.astype(float, order="C"), queries.T.astype(float, order="C")
        peers["PyCanopy"] = lambda: pycanopy.Engine.from_coords(*axes).batch_knn_join(*query_axes, k)
    return peers


def equally_near(points, queries, tolerance=1e-9):
    """Compares two answers by their distances, since peers break ties in other ways. It checks 20,000 queries."""
    step = len(queries) // 20_000 + 1

    def distances(rows):
        rows = np.asarray(rows).reshape(len(queries), -1)[::step]
        return np.sort([np.linalg.norm(points[nth] - queries[::step], axis=1) for nth in rows.T], axis=0)

    return lambda ours, theirs: np.allclose(distances(ours), distances(theirs), rtol=tolerance, atol=0)


def against_trees(case, target, points, queries, k, without=None):
    runs = {"rowmill": lambda: rm.Reference.build(points).query(queries, k)[1], **tree_peers(points, queries, k)}
    runs.pop(without, None)
    return race(case, target, runs, equally_near(points, queries))


def uniform(points, queries, dimensions):
    return np.split(np.random.default_rng(0).random((points + queries, dimensions)), [points])


def clustered(points, queries):
    """A thousand towns, whose populations and widths each span two orders of magnitude."""
    rng, size = np.random.default_rng(0), points + queries
    weights, widths = 10 ** rng.uniform(0, 2, 1000), 10 ** rng.uniform(-4, -2, (1000, 1))
    towns = rng.choice(1000, size, p=weights / weights.sum())
    return np.split(rng.random((1000, 2))[towns] + rng.normal(size=(size, 2)) * widths[towns], [points])


def k1(folder):
    yield against_trees("2-D uniform, 1M x 1M, k=11", 3, *uniform(MILLION, MILLION, 2), 11)
    # PyCanopy is over ten times slower than the others on these.
    yield against_trees("2-D clustered, 1M x 1M, k=11", 3, *clustered(MILLION, MILLION), 11, without="PyCanopy")


def k2(folder):
    places = [
        np.column_stack([np.degrees(np.arcsin(2 * a - 1)), 360 * b - 180])
        for a, b in map(np.transpose, uniform(MILLION, MILLION, 2))
    ]
    yield on_the_globe("globe, 1M x 1M, k=11", 2, *places)
    yield against_trees("3-D, 500k x 1M, k=11", 2, *uniform(MILLION, 500_000, 3), 11)
    yield against_trees("8-D, 20k x 200k, k=11", 2, *uniform(200_000, 20_000, 8), 11)
    yield against_trees("2-D, 1M x 1M, k=1", 2, *uniform(MILLION, MILLION, 2), 1)
    yield against_trees("2-D, 100k x 1M, k=100", 2, *uniform(MILLION, 100_000, 2), 100)
    points, queries = uniform(MILLION, 100_000, 2)
    points[0] = 1e15
    yield against_scipy("one point at 1e15 among 1M, 100k queries", points, queries)
    yield against_scipy("200k equal points, 1k queries", np.full((200_000, 2), 0.5), queries[:1000])


def on_the_globe(case, target, places, asked):
    points, queries = unit_vectors(places), unit_vectors(asked)  # The peers get these for nothing.
    runs = {"rowmill": lambda: rm.Reference.build(places, latlon=True).query(asked, 11)[1]}
    return race(case, target, runs | tree_peers(points, queries, 11), equally_near(points, queries))


def against_scipy(case, points, queries):
    runs = {"rowmill": lambda: rm.Reference.build(points).query(queries, 11)[1]}
    return race(case, 1, runs | {"SciPy": tree_peers(points, queries, 11)["SciPy"]}, equally_near(points, queries))


def unit_vectors(places):
    latitude, longitude = np.radians(places).T
    return np.column_stack(
        [np.cos(latitude) * np.cos(longitude), np.cos(latitude) * np.sin(longitude), np.sin(latitude)]
    )


def k5(folder):
    points, queries = uniform(10 * MILLION, 1000, 2)
    rm.Reference.build(points).save(folder)
    runs = {"rowmill": lambda: rm.Reference.open(folder).query(queries, 11)[1], **tree_peers(points, queries, 11)}
    yield race("open a saved 10M points, 1,000 queries", 100, runs, equally_near(points, queries))


def k6(folder):
    points, queries = uniform(MILLION, MILLION, 2)
    recall = rm.Reference.build(points).recall(queries, 11, "quick-zknn")
    runs = {
        "rowmill": lambda: rm.Reference.build(points).query(queries, 11, "quick-zknn")[0],
        "exact": lambda: rm.Reference.build(points).query(queries, 11)[0],
    }
    case = f"quick-zknn, 2-D, 1M x 1M, k=11, recall {recall:.2f}"
    yield race(case, 1.5, runs, lambda quick, exact: (quick <= exact[:, -1:]).mean() >= 0.6)


ROWS = {"K1": k1, "K2": k2, "K5": k5, "K6": k6}
