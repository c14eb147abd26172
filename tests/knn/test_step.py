import datetime
import pickle

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rowmill as rm
from tests.knn.oracle import EXACT_METHODS, METHODS

ADDED = ["knn_rank", "knn_distance", "knn_index", "ref_id"]
SHOPS = pl.DataFrame({"id": ["a", "b", "c"], "x": [0.0, 3.0, 10.0], "y": [0.0, 4.0, 0.0]})


@pytest.fixture
def shops():
    return rm.Reference.build(SHOPS, on=("x", "y"))


def run(data, *steps, **options):
    found = rm.collect()
    rm.Pusher(**options).always(*steps, found).push(data)
    return found.frame


def one_row_at_a_time(queries, points, k, by, max_distance, exclude_self, nest):
    for place, query in enumerate(queries):
        near = sorted(
            (abs(point["x"] - query["x"]), index, point["id"])
            for index, point in enumerate(points)
            if None not in (point["x"], query["x"])
            and not (by and (query["kind"] is None or query["kind"] != point["kind"]))
            and not (exclude_self and index == place)
        )
        near = [entry for entry in near if max_distance is None or entry[0] <= max_distance][:k]
        added = [(rank, *entry) for rank, entry in enumerate(near, 1)] if query["wanted"] else []
        if nest and added:
            added = [tuple(map(list, zip(*added, strict=True)))]
        yield from ((query["id"], *entry) for entry in added or [(None,) * 4])


tables = st.lists(
    st.fixed_dictionaries(
        {
            "x": st.none() | st.integers(-4, 4),
            "kind": st.sampled_from(["p", "q", "q", "", None]),
            "wanted": st.booleans(),
        }
    ),
    max_size=60,
).map(lambda rows: pl.DataFrame(rows, schema={"x": int, "kind": str, "wanted": bool}).with_row_index("id"))


@pytest.mark.slow
@settings(max_examples=250)
@given(
    queries=tables,
    points=tables,
    limits=st.sampled_from([(1, None), (3, None), (50, None), (2, 1), (20, 3), (None, 0), (None, 5)]),
    by=st.sampled_from([None, "kind"]),
    exclude_self=st.sampled_from([False, False, True, "id"]),
    nest=st.booleans(),
    method=st.sampled_from(EXACT_METHODS),
    batch_rows=st.sampled_from([1, 7, None]),
)
def test_any_mix_of_options_equals_a_loop(queries, points, limits, by, exclude_self, nest, method, batch_rows):
    queries = points if exclude_self is True else queries
    options = {"k": limits[0], "max_distance": limits[1], "by": by, "exclude_self": exclude_self, "nest": nest}
    step, found = rm.nearest(rm.Reference.build(points, on="x"), method=method, columns="id", **options), rm.collect()
    rm.Pusher(batch_rows=batch_rows).only_if(pl.col("wanted"), step).always(found).push(queries)
    assert found.frame.columns == [*queries.columns, *ADDED]
    assert found.frame["id", *ADDED].rows() == list(one_row_at_a_time(queries.to_dicts(), points.to_dicts(), **options))


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("dimensions", [2, 20])
def test_groups_of_every_size_equal_a_search_of_each(method, dimensions):
    rng = np.random.default_rng(0)
    kinds = rng.permutation(np.repeat(np.arange(6), [1, 5, 64, 65, 700, 4000]))
    points = pl.DataFrame({"kind": kinds, "v": rng.normal(size=(len(kinds), dimensions))})
    queries = pl.DataFrame({"kind": np.arange(600) % 6, "v": rng.normal(size=(600, dimensions))})
    found = run(queries, rm.nearest(rm.Reference.build(points, on="v"), k=8, by="kind", method=method, nest=True))
    for kind, vector, rows in found["kind", "v", "knn_index"].iter_rows():
        own = np.flatnonzero(kinds == kind)
        true = own[np.argsort(np.linalg.norm(points["v"].to_numpy()[own] - vector, axis=1))][:8].tolist()
        assert rows == true if method in EXACT_METHODS else len(set(rows) & set(own)) == len(true)


def test_text_keeps_its_spelling_and_bad_rows_are_rejected(working_directory):
    (working_directory / "shops.csv").write_text("code,x\n007,1.50\nNA, 9\n")
    (working_directory / "homes.csv").write_text("X\n02.0\noops\ninf\n8e0\n")
    step = rm.nearest(rm.Reference.build("shops.csv", on="x"), k=1)
    rm.Pusher(rejects="bad.csv").always(step, "out.csv").push("homes.csv")
    assert (working_directory / "out.csv").read_text().splitlines() == [
        "X,knn_rank,knn_distance,knn_index,ref_code,ref_x",
        "02.0,1,0.5,0,007,1.50",
        "8e0,1,1.0,1,NA, 9",
    ]
    bad = pl.read_csv("bad.csv")
    assert bad["record"].to_list() == [2, 3]
    assert "'oops', which is not a number" in bad["cause"][0]


@pytest.mark.parametrize("dtype", [pl.List(pl.Int8), pl.List(pl.Float32), pl.Array(pl.Float64, 2), pl.String])
def test_vectors_in_one_column(dtype):
    vectors = [None, [3, 4], [1, None], [0, 1]]
    column = pl.Series("v", [None, "[3, 4]", "[1,null]", " [0,1.0]"] if dtype == pl.String else vectors, dtype)
    table = column.to_frame().with_row_index("id")
    found = run(table, rm.nearest(rm.Reference.build(table, on="v"), k=1, exclude_self=True, drop_on=True))
    assert found.columns == ["id", *ADDED]
    assert found["ref_id", "knn_distance"].rows() == [(None, None), (3, 18**0.5), (None, None), (1, 18**0.5)]


def test_a_vector_of_the_wrong_length_is_a_bad_row(shops):
    rejects = rm.collect()
    found = run({"v": ["[1,2,3]", "[3,4]", "[]", "[1,", "5"]}, rm.nearest(shops, on="v", k=1), rejects=rejects)
    assert found["v", "ref_id"].rows() == [("[3,4]", "b"), ("[]", None)]
    assert rejects.frame["record"].to_list() == [1, 4, 5]
    assert "holds 3 numbers, not 2" in rejects.frame["cause"][0]


def test_groups_match_text_from_a_file_with_typed_values(working_directory):
    day = datetime.date(2024, 2, 29)
    reference = rm.Reference.build({"zone": [7, 8], "day": [day, day], "x": [5, 1]}, on="x")
    (working_directory / "q.csv").write_text("area,day,x\n07,2024-02-29,0\nnone,2024-02-29,0\n8,2024-03-01,0\n")
    assert run("q.csv", rm.nearest(reference, by={"area": "zone", "day": "day"}))["ref_x"].to_list() == [5, None, None]


@pytest.mark.parametrize("method", METHODS)
def test_a_group_whose_points_are_all_left_out(method):
    table = pl.DataFrame({"x": [*range(3000), None], "kind": ["a"] * 3000 + ["b"]})
    step = rm.nearest(rm.Reference.build(table, on="x"), by="kind", k=1, method=method)
    assert run({"x": [1, 2], "kind": ["b", "a"]}, step)["knn_index"].to_list() == [None, 2]


def test_many_groups():
    points = pl.DataFrame({"kind": np.arange(30_000) * 2, "x": 1}).with_columns(pl.col("kind").cast(pl.UInt16))
    found = run(
        {"kind": [8, None, 7, 59_998, 8, -1], "x": [0] * 6}, rm.nearest(rm.Reference.build(points, on="x"), by="kind")
    )
    assert found["knn_index"].to_list() == [4, None, None, 29_999, 4, None]


def test_a_self_join_of_several_files_with_a_sample(working_directory):
    for part in range(3):
        pl.DataFrame({"id": range(50 * part, 50 * part + 50), "x": 0}).write_csv(f"part{part}.csv")
    step = rm.nearest(rm.Reference.build("part*.csv", on="x"), k=200, exclude_self=True)
    found = run("part*.csv", step, sample=0.3, batch_rows=16)
    assert set(found["id"].value_counts()["count"]) == {149}
    assert (found["id"] != found["ref_id"]).all()


def test_a_row_that_a_join_added_has_no_self_to_exclude():
    table = pl.DataFrame({"x": [0, 5]})
    added = rm.join(pl.DataFrame({"x": [4]}), on="x", how="full")
    found = run(table, added, rm.nearest(rm.Reference.build(table, on="x"), k=1, exclude_self=True))
    assert found["x", "ref_x"].rows() == [(0, 5), (5, 0), (4, 5)]


def test_exclude_self_refuses_other_rows(shops):
    with pytest.raises(rm.InputError, match="differ at record 1"):
        run(SHOPS.reverse(), rm.nearest(shops, exclude_self=True))
    with pytest.raises(rm.InputError, match="differ at record 4"):
        run(pl.concat([SHOPS, SHOPS]), rm.nearest(shops, exclude_self=True))


@pytest.mark.parametrize("options", [{"k": 2000}, {"k": None, "max_distance": 1e9}])
def test_a_large_fan_out_is_cut_into_small_batches(options):
    heights = []

    class Watch(rm.protocols.Step, rm.protocols.Operator):
        __str__ = object.__repr__

        def open(self, columns, run):
            return [self]

        def apply(self, rows, outlet):
            heights.append(rows.height)
            return rows.clear()

    step = rm.nearest(rm.Reference.build(np.arange(2000)), on="x", **options)
    run({"x": np.arange(1500)}, step, Watch())
    assert sum(heights) == 3_000_000
    assert max(heights) <= 600_000


def test_a_step_can_be_sent_to_another_process(shops):
    step = rm.nearest(shops, by="id", method="tree")
    assert run(SHOPS, step).equals(run(SHOPS, pickle.loads(pickle.dumps(step))))


def test_repeated_delivery_is_joined_to_current_reference(working_directory):
    SHOPS.write_csv("feed.csv")

    def join_new_rows(table):
        step = rm.nearest(rm.Reference.build(table, on=("x", "y")), k=1)
        job = rm.Pusher().always(rm.changes("state", key="id")).only_if(pl.col("_change") == "new", step, "out.csv")
        job.push("feed.csv")
        return set(pl.read_csv("out.csv", infer_schema=False)["ref_id"])

    renamed = SHOPS.with_columns(pl.col("id") + "!")
    original_ids = join_new_rows(SHOPS)
    assert original_ids
    assert join_new_rows(renamed) == {f"{name}!" for name in original_ids}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"k": 0}, "k must be a whole number"),
        ({"k": 1.5}, "k must be a whole number"),
        ({"k": None}, "k, max_distance or both"),
        ({"k": None, "max_distance": 1, "method": "zknn"}, "needs k"),
        ({"max_distance": -1}, "max_distance must be"),
        ({"max_distance": float("nan")}, "max_distance must be"),
        ({"max_distance": "3"}, "max_distance must be"),
        ({"method": "zknnn"}, "Did you mean 'zknn'"),
        ({"partitions": 0}, "partitions must be"),
        ({"on": ("x", "z")}, "no column 'z'"),
        ({"on": ("x", "day")}, "'day' is of type Date"),
        ({"on": "x"}, "has 2 coordinates"),
        ({"latlon": ("x", "y")}, "metric is euclidean"),
        ({"by": "day"}, "In the reference: There is no column 'day'"),
        ({"by": {"day": "x"}}, "Give them one type"),
        ({"columns": "name"}, "In the reference: There is no column 'name'"),
        ({"exclude_self": "y"}, "a different value of 'y'"),
    ],
)
def test_a_wrong_option_fails_before_any_row_moves(shops, options, message):
    with pytest.raises(rm.JobError, match=message):
        run(SHOPS.with_columns(day=datetime.date(2024, 1, 1)).clear(), rm.nearest(shops, **options))


def test_it_does_not_overwrite_a_column(shops):
    with pytest.raises(rm.JobError, match="'knn_rank', which the rows already have"):
        run(SHOPS, rm.nearest(shops), rm.nearest(shops))


def test_max_distance_without_k_gives_every_neighbour_within_it():
    reference = rm.Reference.build(pl.DataFrame({"x": np.arange(50.0)}), on="x")
    assert run([{"x": 0.0}], rm.nearest(reference, max_distance=29.5))["knn_index"].to_list() == list(range(30))
    assert reference.query(np.zeros((1, 1)), max_distance=29.5)[1].tolist() == [list(range(30))]
    for options in ({}, {"k": 11, "max_distance": 29.5}, {"method": "zknn", "max_distance": 29.5}):
        assert run([{"x": 0.0}], rm.nearest(reference, **options)).height == 11


@pytest.mark.parametrize(
    "summarize",
    [
        lambda prices: prices.list.max(),
        lambda prices: prices.list.mean(),
        lambda prices: prices.list.sort().list.first(),
        lambda prices: prices.list.head(2).list.sum(),
        lambda prices: prices.list.agg(pl.element().max()),
        lambda prices: prices.list.first() + prices.list.last(),
    ],
)
def test_arithmetic_on_lists_of_untyped_reference_text_is_refused(working_directory, summarize):
    (working_directory / "reference.csv").write_text("x,price\n1,99\n2,1000\n3,20\n")
    neighbours = rm.nearest(rm.Reference.build("reference.csv", on="x"), k=3, nest=True)
    with pytest.raises(rm.JobError, match=r"'ref_price' is text.*types="):
        run([{"x": 0.0}], neighbours, summarize(pl.col("ref_price")).alias("summary"))
    numbers = pl.col("ref_price").cast(pl.List(pl.Int64))
    assert run([{"x": 0.0}], neighbours, summarize(numbers).alias("summary"))["summary"].item() >= 20


@pytest.mark.parametrize("coordinate", [2**53 + 1, str(2**53 + 1), [2**53 + 1]])
def test_integer_coordinate_is_rounded_to_float64(coordinate):
    reference = rm.Reference.build(pl.DataFrame({"x": [0.0, 2.0**53]}), on="x")
    assert run([{"x": coordinate}], rm.nearest(reference, k=1))["knn_distance"].to_list() == [0]
