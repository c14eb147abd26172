import re

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rowmill as rm
from tests.knn.oracle import METHODS, assert_same, brute_force, keys_and_distances


def recall(rows, true_rows):
    return np.mean([len(set(found) & set(true)) / len(true) for found, true in zip(rows, true_rows, strict=True)])


@pytest.mark.slow
@given(
    seed=st.integers(0, 2**32),
    size=st.integers(1, 300),
    dimensions=st.sampled_from([1, 2, 3, 70]),
    k=st.integers(1, 80),
    partitions=st.integers(1, 400),
    metric=st.sampled_from(["euclidean", "manhattan", "cosine"]),
    method=st.sampled_from(METHODS),
)
def test_k_distinct_neighbours_with_true_distances(seed, size, dimensions, k, partitions, metric, method):
    rng = np.random.default_rng(seed)
    # Two clumps on either side of zero, and queries in the gap between them and beyond them.
    points = np.round(rng.normal(size=(size, dimensions)), 1) + rng.choice([-50, 50], (size, 1))
    queries = rng.uniform(-80, 80, (20, dimensions))
    distances, rows = rm.Reference.build(points, metric=metric).query(queries, k, method, partitions=partitions)
    for query, its_distances, its_rows in zip(queries, distances, rows, strict=True):
        assert len(set(its_rows) - {-1}) == min(k, size)
        keys, true = keys_and_distances(points[its_rows], query, metric)
        assert true.tolist() == its_distances.tolist()
        assert sorted(zip(keys, its_rows, strict=True)) == list(zip(keys, its_rows, strict=True))


def test_on_a_line_the_window_of_zknn_holds_the_true_neighbours_across_partitions():
    rng = np.random.default_rng(0)
    points, queries = rng.permutation(1000)[:, None] - 500.0, rng.uniform(-600, 600, (500, 1))
    reference, expected = rm.Reference.build(points), brute_force(points, queries, 7)
    assert_same(reference.query(queries, 7, "zknn", shifts=1, partitions=10), expected)
    assert_same(reference.query(queries, 7, "quick-zknn", partitions=1), expected)
    rows = reference.query(queries, 7, "quick-zknn", partitions=10)[1]
    assert all(len(set((points[line, 0] + 500) // 100)) == 1 for line in rows)


def test_more_shifts_find_more_and_the_seed_fixes_them():
    rng = np.random.default_rng(0)
    points, queries = rng.normal(size=(5000, 2)), rng.normal(size=(300, 2))
    points[0] = 1e15
    reference, true_rows = rm.Reference.build(points), brute_force(points, queries, 10)[1]
    recalls = [recall(reference.query(queries, 10, "zknn", shifts=shifts)[1], true_rows) for shifts in (1, 2, 5)]
    assert 0.55 < recalls[0] < recalls[1] < recalls[2] > 0.93
    assert reference.recall(queries, 10, "zknn", shifts=2) == pytest.approx(recalls[1])
    assert_same(
        rm.Reference.build(points).query(queries, 10, "zknn", seed=3), reference.query(queries, 10, "zknn", seed=3)
    )
    assert (reference.query(queries, 10, "zknn", seed=3)[1] != reference.query(queries, 10, "zknn", seed=4)[1]).any()


@pytest.mark.parametrize("method", ["zknn", "quick-zknn"])
def test_rows_and_reported_recall_do_not_depend_on_batch_size(method):
    rng = np.random.default_rng(0)
    points, queries = rng.normal(size=(3000, 2)), rng.normal(size=(2500, 2))
    reference = rm.Reference.build(points)
    rows, notices = reference.query(queries, 5, method)[1], set()
    for batch_rows in (37, 1000, None):
        found = rm.collect()
        job = rm.Pusher(batch_rows=batch_rows).always(rm.nearest(reference, k=5, method=method), found)
        notices.update(job.push(pl.DataFrame({"vector": queries})).notices)
        assert found.frame["knn_index"].to_list() == rows.ravel().tolist()
    (notice,) = notices
    reported = float(re.search(r"recall (\d\.\d+)", notice)[1])
    assert reported == pytest.approx(recall(rows, brute_force(points, queries, 5)[1]), abs=0.03)


@pytest.mark.parametrize(("method", "floor"), [("zknn", 0.95), ("quick-zknn", 0.6)])
def test_recall_of_airports_against_cities(sample_data, method, floor):
    cities = rm.Reference.build(sample_data / "geo-cities/cities5000.csv", latlon=("lat", "lng"))
    airports = pl.read_csv(sample_data / "geo-airports/airports.csv", columns=["lat", "lon"]).to_numpy()
    assert recall(cities.query(airports, 20, method)[1], cities.query(airports, 20)[1]) >= floor
