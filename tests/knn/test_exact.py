"""Every exact method equals brute force, to the last bit and with ties."""

from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rowmill as rm
from rowmill.jit import Kernel
from rowmill.knn import scan
from tests.knn.oracle import EXACT_METHODS, assert_same, brute_force, keys_and_distances

SHAPES = ["uniform", "lattice", "duplicates", "clusters", "offset", "outliers", "scales", "sorted", "flat", "shell"]


def cloud(rng, shape, size, dimensions):
    points = rng.normal(size=(size, dimensions))
    match shape:
        case "lattice":
            return rng.integers(1, 4, (size, dimensions)) * rng.choice([-1.0, 1.0], dimensions)
        case "duplicates":
            return points[rng.integers(0, min(size, 5), size)]
        case "clusters":
            return points[rng.integers(0, min(size, 6), size)] * 100 + points * 10.0 ** rng.integers(-12, 1)
        case "offset":
            return points + 10.0 ** rng.integers(3, 13)
        case "outliers":
            points[rng.integers(0, size, 3)] *= 10.0 ** rng.integers(6, 30)
        case "scales":
            return points * 10.0 ** rng.integers(-18, 18, (size, 1))
        case "sorted":
            return np.sort(points, axis=0)
        case "flat":
            points[:, 1:] = 7
        case "shell":  # Nearly equal distances from the middle, which only float64 tells apart.
            points /= np.linalg.norm(points, axis=1, keepdims=True)
            points[-5:] *= 1e-9
    return points


@st.composite
def searches(draw):
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    dimensions = draw(st.sampled_from([1, 2, 2, 3, 5, 8, 11, 12, 17, 33, 128, 400]))
    size = draw(st.sampled_from([1, 2, 31, 33, 64, 65, 300, 1100, 2500]))
    both = cloud(rng, draw(st.sampled_from(SHAPES)), size + 13, dimensions)
    both = both.astype(draw(st.sampled_from([np.float64, np.float64, np.float32])))
    queries = np.vstack([both[size:], both[rng.integers(0, size, 4)], 50 * rng.normal(size=(2, dimensions))])
    return both[:size], queries, draw(st.sampled_from([1, 2, 11, 32, 33, 70, 1000]))


@pytest.mark.slow
@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "cosine", "inner_product"])
@settings(max_examples=150)
@given(search=searches(), partitions=st.integers(1, 7), workers=st.integers(1, 3))
def test_random_data(metric, search, partitions, workers):
    points, queries, k = search
    reference, expected = rm.Reference.build(points, metric=metric), brute_force(points, queries, k, metric)
    for method in EXACT_METHODS:
        if (metric, method) != ("inner_product", "tree"):
            assert_same(reference.query(queries, k, method, partitions=partitions, workers=workers), expected)


@settings(max_examples=100)
@given(search=searches(), metric=st.sampled_from(["euclidean", "manhattan", "cosine", "inner_product"]), data=st.data())
def test_everything_within_a_distance_that_is_exactly_a_neighbours(search, metric, data):
    points, queries, k = search
    distances, rows = brute_force(points, queries, len(points), metric)
    radius = data.draw(st.sampled_from(sorted(set(distances[0, :200]))))
    distances, rows = np.where(distances <= radius, distances, np.inf), np.where(distances <= radius, rows, -1)
    widest = (rows >= 0).sum(axis=1).max()
    reference = rm.Reference.build(points, metric=metric)
    for method in EXACT_METHODS:
        if (metric, method) != ("inner_product", "tree"):
            found = reference.query(queries, None, method, max_distance=radius)
            assert_same(found, (distances[:, :widest], rows[:, :widest]))
            assert_same(reference.query(queries, k, method, max_distance=radius), (distances[:, :k], rows[:, :k]))


@settings(max_examples=80)
@given(
    seed=st.integers(0, 2**32),
    centre=st.sampled_from([(0, 0), (90, 0), (-89.9, 10), (45, 180), (-20, -180), (10, 355)]),
    spread=st.sampled_from([1e-9, 1e-5, 0.1, 10, 200]),
    step=st.sampled_from([1e-12, 0.25, 15]),
    k=st.sampled_from([1, 11, 200]),
)
def test_places(seed, centre, spread, step, k):
    places = np.round(np.random.default_rng(seed).normal(centre, spread, (820, 2)) / step) * step
    places = places.clip((-90, -360), (90, 360))
    points, queries = places[20:], np.vstack([places[:20], places[:3] * (-1, 0.5)])
    reference = rm.Reference.build(points, latlon=True)
    distances, rows = first = reference.query(queries, k)
    for method in EXACT_METHODS:
        assert_same(reference.query(queries, k, method), first)
    # The oracle's sine rounds differently, so near ties may swap. Opposite points are ill-conditioned in the formula.
    tolerance = np.where(distances > 1.99e7, 0.5, 1e-8 + distances * 1e-12)
    assert (abs(distances - brute_force(points, queries, k, "haversine")[0]) <= tolerance).all()
    true = np.array(
        [keys_and_distances(points[near], query, "haversine")[1] for query, near in zip(queries, rows, strict=True)]
    )
    assert (abs(distances - true) <= tolerance).all()


@pytest.mark.parametrize("size", [1e-160, 1e-40, 1e40, 1e149])
@pytest.mark.parametrize("dimensions", [2, 40])
@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "inner_product"])
def test_sizes_far_outside_float32(metric, dimensions, size):
    rng = np.random.default_rng(0)
    points = rng.uniform(-1, 1, (700, dimensions)) * size
    queries = rng.uniform(-1, 1, (12, dimensions)) * np.repeat([size, 1, 1e149, 0], 3)[:, None]
    reference = rm.Reference.build(points, metric=metric)
    for method in ["exact", "scan"] if metric == "inner_product" else EXACT_METHODS:
        assert_same(reference.query(queries, 5, method), brute_force(points, queries, 5, metric))


@pytest.mark.parametrize("paired", [range(0), range(1, 1000)])
@pytest.mark.parametrize("dimensions", [1, 3, 129])
def test_either_kind_of_strip_at_any_dimension(monkeypatch, dimensions, paired):
    monkeypatch.setattr(scan, "PAIRED", paired)
    rng = np.random.default_rng(0)
    points, queries = rng.normal(size=(5000, dimensions)), rng.normal(size=(40, dimensions))
    assert_same(rm.Reference.build(points).query(queries, 11, "scan"), brute_force(points, queries, 11))


@pytest.mark.slow
@settings(max_examples=40)
@given(search=searches(), metric=st.sampled_from(["euclidean", "manhattan", "cosine"]))
def test_kernels_stay_inside_their_arrays(search, metric):
    """Compiled code checks no bounds, so this runs the kernels as plain Python, where every access is checked."""
    points, queries, k = search[0][:400, :13], search[1][-8:, :13], search[2]

    def interpret(kernel, *arguments):
        with np.errstate(all="ignore"):
            return kernel.function(*arguments)

    for method in ("tree", "scan", "zknn"):
        compiled = rm.Reference.build(points, metric=metric).query(queries, k, method, shifts=2)
        with mock.patch.object(Kernel, "__call__", interpret):
            assert_same(rm.Reference.build(points, metric=metric).query(queries, k, method, shifts=2), compiled)


def test_many_queries_give_the_same_on_any_number_of_threads():
    rng = np.random.default_rng(0)
    points, queries = cloud(rng, "clusters", 60_000, 2), rng.normal(size=(150_000, 2)) * 100
    reference = rm.Reference.build(points)
    distances, rows = reference.query(queries, 4, workers=4)
    assert_same(reference.query(queries, 4, workers=1), (distances, rows))
    assert_same((distances[::1500], rows[::1500]), brute_force(points, queries[::1500], 4))


def test_more_queries_than_one_grid_can_number():
    queries = np.random.default_rng(0).uniform(0, 99, 2**21 + 10)
    np.testing.assert_array_equal(rm.Reference.build(np.arange(100)).query(queries, 1)[1][:, 0], np.round(queries))


def test_a_deep_tree():
    points = np.repeat(0.5 ** np.arange(500.0), 40)[:, None] * (1, -1)
    assert_same(rm.Reference.build(points).query(points[::999], 50, "tree"), brute_force(points, points[::999], 50))


def test_exact_chooses_from_the_data():
    rng = np.random.default_rng(0)
    on_a_plane = rng.normal(size=(100_000, 2)) @ rng.normal(size=(2, 32))
    assert rm.Reference.build(rng.random((40_000, 3))).exact_method == "tree"
    assert rm.Reference.build(rng.random((40_000, 32))).exact_method == "scan"
    assert rm.Reference.build(rng.random((40_000, 16))).exact_method == "scan"
    assert rm.Reference.build(on_a_plane).exact_method == "tree"
    assert rm.Reference.build(on_a_plane, metric="inner_product").exact_method == "scan"


@pytest.mark.slow
def test_airports_against_cities(sample_data):
    cities = rm.Reference.build(sample_data / "geo-cities/cities5000.csv", latlon=("lat", "lng"))
    found = rm.collect()
    step = rm.nearest(cities, latlon=("lat", "lon"), k=11)
    rm.Pusher().always(step, found).push(sample_data / "geo-airports/airports.csv")
    points = cities.frame["lat", "lng"].cast(float).to_numpy()
    queries = found.frame["lat", "lon"].gather_every(11).cast(float).to_numpy()
    distances, rows = (found.frame[name].to_numpy().reshape(-1, 11) for name in ("knn_distance", "knn_index"))
    assert len(queries) == 28_291
    for query, its_distances, its_rows in zip(queries, distances, rows, strict=True):
        # A city further in latitude alone than the last neighbour cannot be nearer. A degree is over 111 km.
        band = np.flatnonzero(abs(points[:, 0] - query[0]) <= its_distances[-1] / 111_000)
        true_distances, true_rows = brute_force(points[band], [query], 11, "haversine")
        assert band[true_rows[0]].tolist() == its_rows.tolist()
        assert abs(true_distances[0] - its_distances).max() < 1e-6
