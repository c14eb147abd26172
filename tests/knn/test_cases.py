"""Inputs that other tools get wrong, through the step and with every exact method."""

import numpy as np
import polars as pl
import pytest

import rowmill as rm
from tests.knn.oracle import EXACT_METHODS, assert_same, brute_force

pytestmark = pytest.mark.parametrize("method", EXACT_METHODS)


def join(queries, reference, **options):
    found = rm.collect()
    report = rm.Pusher().always(rm.nearest(reference, **options), found).push(pl.DataFrame(queries))
    return found.frame, report.steps[0].counts


def places(*pairs):
    return pl.DataFrame(list(pairs), schema={"lat": float, "lon": float}, orient="row")


@pytest.mark.parametrize(
    ("query", "farther", "nearer", "kilometres"),
    [
        ((60, 0), (61, 0), (60, 1.5), [83.39, 111.2]),
        ((0, 179.9), (0, 179), (0, -179.9), [22.24, 100.08]),
        ((89.9, 0), (89.5, 0), (89.9, 180), [22.24, 44.48]),
    ],
)
def test_the_globe_is_round(method, query, farther, nearer, kilometres):
    found, _ = join(places(query), rm.Reference.build(places(farther, nearer), latlon=("lat", "lon")), method=method)
    assert found["knn_index"].to_list() == [1, 0]
    assert (found["knn_distance"] / 1000).round(2).to_list() == kilometres


@pytest.mark.parametrize(
    ("query", "tied"),
    [((10, 20), [(10, 21), (10, 19)]), ((5, 180), [(5, -179), (5, 179)]), ((90, 3), [(80, 100), (80, -7), (80, 0)])],
)
def test_a_tie_on_the_globe_goes_to_the_earlier_row(method, query, tied):
    for points in (tied, tied[::-1]):
        distances, rows = rm.Reference.build(points, latlon=True).query(query, 3, method)
        assert rows[0].tolist() == list(range(len(tied)))
        assert len(set(distances[0])) == 1


def test_latitude_120_is_a_bad_row(method):
    reference = rm.Reference.build(places((0, 0)), latlon=("lat", "lon"))
    with pytest.raises(rm.BadRowError, match=r"record 2.*latitude 120.*swapped"):
        join(places((1, 1), (120, 30)), reference, method=method)


def test_by_kind(method):
    reference = rm.Reference.build({"kind": ["bus", "rail"], "x": [1, 7]}, on="x")
    found, counts = join({"kind": ["rail", "ferry"], "x": [0, 0]}, reference, by="kind", method=method)
    assert found.rows() == [("rail", 0, 1, 7.0, 1, "rail", 7), ("ferry", 0, None, None, None, None, None)]
    assert counts["without neighbours"] == 1


@pytest.mark.parametrize("dimensions", [1, 128])
def test_a_large_offset(method, dimensions):
    points, query = np.full((2, dimensions), 0.1), np.full((1, dimensions), 0.1)
    points[:, -1], query[:, -1] = (1e9 + 1, 1e9 + 4), 1e9 + 3
    found, _ = join({"v": query}, rm.Reference.build(points), on="v", k=1, method=method)
    assert found["knn_index", "knn_distance"].rows() == [(1, 1.0)]


def test_a_tie_and_the_edge_of_a_radius(method):
    reference = rm.Reference.build({"x": [2, -2]}, on="x")
    assert join({"x": [0]}, reference, k=1, method=method)[0]["ref_x"].to_list() == [2]
    assert join({"x": [0]}, reference, k=None, max_distance=2, method=method)[0]["ref_x"].to_list() == [2, -2]
    assert join({"x": [0]}, reference, max_distance=np.nextafter(2, 0), method=method)[0]["ref_x"].to_list() == [None]


def test_a_self_join_with_equal_points(method):
    table = {"name": ["a", "b", "c"], "x": [0, 0, 5]}
    found, _ = join(table, rm.Reference.build(table, on="x"), k=1, exclude_self=True, method=method)
    assert found["name", "ref_name", "knn_distance"].rows() == [("a", "b", 0), ("b", "a", 0), ("c", "a", 5)]


def test_k_above_the_size_of_the_reference(method):
    reference = rm.Reference.build({"x": [3, 1]}, on="x")
    assert join({"x": [0]}, reference, k=10**12, method=method)[0]["ref_x"].to_list() == [1, 3]
    assert reference.query([0], 5, method)[1].tolist() == [[1, 0]]


def test_an_empty_reference(method):
    reference = rm.Reference.build(pl.DataFrame(schema={"x": float}), on="x")
    found, counts = join({"x": [1.0]}, reference, method=method)
    assert found.rows() == [(1.0, None, None, None, None)]
    assert counts["without neighbours"] == 1


def test_a_query_with_an_empty_coordinate(method):
    found, counts = join({"x": ["", "1", None, "nan"]}, rm.Reference.build({"x": [3]}, on="x"), method=method)
    assert found["x", "knn_distance"].rows() == [("", None), ("1", 2.0), (None, None), ("nan", None)]
    assert counts["without coordinates"] == 3


def test_unusable_reference_points_are_left_out(method):
    reference = rm.Reference.build(
        {"x": [None, np.nan, 0.0, 1.0, 1.0], "y": [1, 1, 0, 0, 1]}, on=("x", "y"), metric="cosine"
    )
    found, counts = join({"x": [2], "y": [2]}, reference, method=method)
    assert found["knn_index"].to_list() == [4, 3]
    assert reference.left_out == counts["left out of the reference"] == 3


@pytest.mark.parametrize("rest", [[], [1] * 30])
def test_200_000_equal_points(method, rest):
    reference = rm.Reference.build(np.ones((200_000, 2 + len(rest))))
    distances, rows = reference.query([[1, 1, *rest], [4, 5, *rest]], 3, method)
    assert rows.tolist() == [[0, 1, 2]] * 2
    assert distances.tolist() == [[0] * 3, [5] * 3]


def test_one_point_at_1e15_among_a_million(method):
    rng = np.random.default_rng(0)
    points, queries = rng.random((1_000_000, 2)), rng.random((4, 2))
    points[77], queries[0] = 1e15, 9e14
    assert_same(rm.Reference.build(points).query(queries, 11, method), brute_force(points, queries, 11))
