"""What comes out of map_rows and map_batches, against plain loops."""

import datetime
import decimal
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from polars.testing import assert_frame_equal

import rowmill as rm


def through(step, data, **options):
    rows = rm.collect()
    rm.Pusher(**options).always(step, rows).push(data)
    return rows.frame


def numbers(count):
    return pl.DataFrame({"n": range(count)}, schema={"n": pl.Int64})


@settings(max_examples=40)
@given(st.lists(st.integers(-1, 3), max_size=25), st.sampled_from([1, 2, 7, None]), st.booleans(), st.booleans())
def test_rows_equal_a_plain_loop(copies, batch_rows, guarded, declared):
    def repeat(row):
        if row["copies"] < 0:
            raise ValueError("negative")
        return [{**row, "copy": copy} for copy in range(row["copies"])] or None

    rows = [{"n": n, "copies": count} for n, count in enumerate(copies)]
    expected, bad = [], []
    for row in rows:
        if guarded and row["n"] % 2:
            expected.append((row["n"], None))
        elif row["copies"] < 0:
            bad.append(row["n"] + 1)
        else:
            expected += [(row["n"], copy) for copy in range(row["copies"])]

    out, rejects = rm.collect(["n", "copy"]), rm.collect()
    step = rm.map_rows(repeat, {"n": int, "copies": int, "copy": int} if declared else None)
    pusher = rm.Pusher(batch_rows=batch_rows, rejects=rejects)
    pusher = pusher.only_if(pl.col("n") % 2 == 0, step) if guarded else pusher.always(step)
    report = pusher.always(out).push(pl.DataFrame(rows, schema={"n": pl.Int64, "copies": pl.Int64}))
    assert out.frame.rows() == expected
    assert rejects.frame["record"].to_list() == bad
    assert report.steps[guarded].rows_in == len(rows[:: 1 + guarded])
    assert report.steps[guarded].rows_out == sum(copy is not None for _, copy in expected)


VALUES = [None, 1, 2**53 + 1, 2**70, 2.5, 3.0, True, "a", "7", datetime.date(2020, 1, 2), [], [1], [2.5], {"k": 1}]
VALUES += [{"j": "x"}, decimal.Decimal("1.5"), decimal.Decimal("1.25"), datetime.datetime(2020, 1, 2, 3), {1}, b"x"]
VALUES += [datetime.datetime(2020, 1, 2, tzinfo=datetime.UTC), np.float32(0.5), [1, "a"], "\ud800", np.arange(2)]


@pytest.mark.slow
@settings(max_examples=120)
@given(st.lists(st.sampled_from(VALUES), min_size=1, max_size=6), st.sampled_from([None, str, float, pl.List(int)]))
def test_the_batch_size_changes_nothing_whatever_the_types(values, dtype):
    def run(batch_rows):
        rejects = rm.collect()
        step = rm.map_rows(lambda row: {"v": values[row["n"]]}, dtype and {"v": dtype})
        return through(step, numbers(len(values)), batch_rows=batch_rows, rejects=rejects), rejects.frame["record"]

    (alone, bad_alone), (together, bad_together) = run(1), run(None)
    assert_frame_equal(alone, together)
    assert bad_alone.to_list() == bad_together.to_list()
    assert alone.height + len(bad_alone) == len(values)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([1, 2.5], [1.0, 2.5]),
        ([1, 2.5, "a", True], ["1", "2.5", "a", "true"]),
        ([[1], [2.5], None, []], [[1.0], [2.5], None, []]),
        ([{"a": 1}, None, {"b": [2]}], [{"a": 1, "b": None}, None, {"a": None, "b": [2]}]),
        ([1, 2**70], [1, 2**70]),
        ([np.int64(1), 2], [1, 2]),
        ([np.array([0.5, 1]), (2, 3)], [[0.5, 1.0], [2.0, 3.0]]),
    ],
)
def test_mixed_values_get_a_type_that_holds_them_all(values, expected):
    step = rm.map_rows(lambda row: {"v": values[row["n"]]})
    assert through(step, numbers(len(values)))["v"].to_list() == expected


TYPED = pl.DataFrame(
    [
        pl.Series("small", [1, None, 3], pl.Int8),
        pl.Series("single", [0.1, float("nan"), None], pl.Float32),
        pl.Series("kind", ["a", "b", None], pl.Enum(["b", "a"])),
        pl.Series("when", [1, 2, 3], pl.Int64).cast(pl.Datetime("ns", "Europe/Paris")),
        pl.Series("vector", [[1, 2], None, [float("nan"), 4]], pl.Array(pl.Float32, 2), strict=False),
        pl.Series("price", [decimal.Decimal("1.50")] * 3, pl.Decimal(5, 2)),
        pl.Series("nothing", [None] * 3, pl.UInt16),
        pl.Series("record", [{"a": 1}, None, {"a": None}], pl.Struct({"a": pl.UInt8})),
    ]
)


@pytest.mark.parametrize("batch_rows", [1, None])
def test_unchanged_columns_keep_their_types(batch_rows):
    assert_frame_equal(through(rm.map_rows(lambda row: row), TYPED, batch_rows=batch_rows), TYPED)
    assert_frame_equal(through(rm.map_rows(lambda row: [row, row]), TYPED), TYPED[[0, 0, 1, 1, 2, 2]])
    assert_frame_equal(through(rm.map_rows(dict, TYPED.schema), TYPED, batch_rows=batch_rows), TYPED)
    assert_frame_equal(through(rm.map_batches(lambda frame: frame), TYPED, batch_rows=batch_rows), TYPED)


def test_unchanged_values_keep_their_nanoseconds_beside_changed_ones():
    step = rm.map_rows(lambda row: {"when": None} if row["small"] == 3 else {}, keep=True)
    assert through(step, TYPED)["when"].to_physical().to_list() == [1, 2, None]


def test_changes_in_place_are_seen():
    def grow(row):
        row["items"].append(0)
        return row

    assert through(rm.map_rows(grow), [{"items": [1]}, {"items": []}])["items"].to_list() == [[1, 0], [0]]


def test_a_function_may_reuse_its_result_or_be_a_generator():
    reused = {}

    def fill(row):
        reused["m"] = row["n"]
        return reused

    def generate(row):
        for m in range(row["n"]):
            row["m"] = m
            yield row

    assert through(rm.map_rows(fill), numbers(20))["m"].to_list() == list(range(20))
    assert through(rm.map_rows(generate), numbers(3)).rows() == [(1, 0), (2, 0), (2, 1)]


@pytest.mark.parametrize("step", [rm.map_rows(dict), rm.map_batches(pl.DataFrame), rm.map_rows(dict, {"a": str})])
def test_text_stays_untyped_text(working_directory, step):
    Path("in.csv").write_text("a\n0042\n1.50\nNA\n")
    rm.Pusher().always(step, "out.csv").push("in.csv")
    assert Path("out.csv").read_text() == Path("in.csv").read_text()
    with pytest.raises(rm.JobError, match="text, as it was read"):
        rm.Pusher().always(step, (pl.col("a") + pl.col("a")).alias("b")).push("in.csv")


@pytest.mark.parametrize("returns", [None, {"m": float}])
def test_keep_adds_to_the_row(returns):
    expected = pl.DataFrame({"n": [0, 1], "m": [0.5, 1.5]})
    for function in (lambda row: {"m": row["n"] + 0.5}, lambda row: {"m": row["n"] + 0.5, **row}):
        assert_frame_equal(through(rm.map_rows(function, returns, keep=True), numbers(2)), expected)
    step = rm.map_batches(lambda frame: frame.select(m=pl.col("n") + 0.5), returns, keep=True)
    assert_frame_equal(through(step, numbers(2)), expected)


def test_declared_types_read_text_and_lose_nothing():
    values, rejects = ["4", 5.0, 5.5, "x", None], rm.collect()
    step = rm.map_rows(lambda row: {"v": values[row["n"]]}, {"v": int})
    assert through(step, numbers(5), rejects=rejects)["v"].to_list() == [4, 5, None]
    assert rejects.frame["cause"].to_list() == [
        f"the result has '{value}' for 'v', but returns= says Int64" for value in (5.5, "x")
    ]
    with pytest.raises(rm.BadRowError, match=r"record 1.*does not name that column"):
        through(rm.map_rows(lambda row: {**row, "v": 1}, {"v": int}, keep=False), numbers(1))
    with pytest.raises(rm.BadRowError, match=r"record 1.*'w'.*does not name that column"):
        through(rm.map_rows(lambda row: {**row, "v": 1, "w": 2}, {"v": int}), numbers(1))


@pytest.mark.parametrize("batch_rows", [None, 700])
@pytest.mark.parametrize(
    "step",
    [
        rm.map_rows(lambda row: {**row, "v": str(row["n"])}, returns={"v": float}),
        rm.map_batches(lambda rows: rows.with_columns(v="n"), returns={"v": float}),
    ],
)
def test_returns_may_name_only_the_added_columns(step, batch_rows):
    total, out = (pl.col("n") + pl.col("v")).alias("total"), rm.collect()
    expected = numbers(1500).with_columns(v=pl.col("n") * 1.0, total=pl.col("n") * 2.0)
    for height in (1500, 0):
        job = rm.Pusher(batch_rows=batch_rows)
        for steps in (job.always(step), job.only_if(pl.col("n") >= 0, step)):
            steps.always(total, out).push(numbers(1500)[:height])
            assert_frame_equal(out.frame, expected[:height])


def test_a_column_that_returns_leaves_out_may_be_changed_or_dropped():
    step = rm.map_rows(lambda row: {"v": 1, "a": float(row["a"])}, returns={"v": int})
    out = rm.collect()
    rm.Pusher().always(step, pl.col("a") * 2, out).push([{"a": "1.5", "b": "x"}])
    assert (out.frame.columns, out.frame.rows()) == (["v", "a"], [(1, 3.0)])


def test_with_returns_later_steps_are_checked_before_any_call():
    calls = []
    with pytest.raises(rm.JobError, match="no column 'missing'"):
        rm.Pusher().always(rm.map_rows(calls.append, {"v": int}), pl.col("missing")).push(numbers(3))
    assert not calls


def test_without_parallel_a_function_sees_each_row_once_and_in_order():
    seen = []
    through(rm.map_rows(lambda row: seen.append(row["n"]) or row), numbers(30_000), batch_rows=700)
    assert seen == list(range(30_000))


def test_a_large_fan_out_is_cut_into_bounded_batches():
    heights = []
    fan = rm.map_rows(lambda row: [dict.fromkeys("abcdefghij", 1)] * 100, dict.fromkeys("abcdefghij", int))
    rm.Pusher().always(fan, rm.map_batches(lambda frame: heights.append(frame.height) or frame)).push(numbers(4000))
    assert sum(heights) == 400_000
    assert max(heights) <= 200_000


@pytest.mark.parametrize("step", [rm.map_rows, rm.map_batches])
def test_a_failure_shows_the_traceback_and_the_record(working_directory, step):
    def check_age(rows):
        if "x" in list(rows["age"]):
            raise ValueError("not an age")
        return rows

    Path("in.csv").write_text("name,age\nann,3\nbob,x\ncy,x\n")
    with pytest.raises(rm.BadRowError) as caught:
        rm.Pusher().always(step(check_age), "out.csv").push("in.csv")
    message = str(caught.value)
    assert message.startswith(f"in.csv, record 2: in step 1, {step.__name__}(check_age): ValueError: not an age")
    assert 'raise ValueError("not an age")' in message
    assert "{'age': 'x', 'name': 'bob'}" in message or "{'name': 'bob', 'age': 'x'}" in message
    assert message.count('File "') == 1
    assert not Path("out.csv").exists()

    rejects = rm.collect()
    assert through(step(check_age), "in.csv", rejects=rejects).rows() == [("ann", "3")]
    assert rejects.frame["record", "text"].rows() == [(2, "bob,x"), (3, "cy,x")]


@pytest.mark.parametrize(
    ("result", "cause"),
    [(5, "returned 5, not a dict"), ([{}, 1], "not a dict"), ({1: 2}, "the key 1"), ({"v": object()}, "type object")],
)
def test_an_unusable_result_is_a_bad_row(result, cause):
    with pytest.raises(rm.BadRowError, match=f"record 2.*{cause}"):
        through(rm.map_rows(lambda row: result if row["n"] == 1 else row), numbers(3))


@pytest.mark.parametrize(
    ("function", "fault"), [(lambda frame: frame[1:], "returned 2 rows for a batch of 3"), (len, "needs a frame")]
)
def test_an_unusable_batch_ends_the_run_even_with_rejects(function, fault):
    with pytest.raises(rm.JobError, match=fault):
        through(rm.map_batches(function), numbers(3), rejects=rm.collect())


@pytest.mark.parametrize("method", ["to_pandas", "to_arrow", "lazy", "to_dict"])
def test_a_batch_may_come_back_as_another_table(method):
    assert_frame_equal(through(rm.map_batches(getattr(pl.DataFrame, method)), numbers(3)), numbers(3))


def test_a_date_beyond_python_is_a_bad_row():
    with pytest.raises(rm.BadRowError, match=r"record 2.*Python cannot hold"):
        through(rm.map_rows(dict), pl.DataFrame({"day": [1, 4_000_000]}).cast(pl.Date))


def test_bad_arguments():
    with pytest.raises(rm.JobError, match="needs a function"):
        rm.map_rows("f")
    with pytest.raises(rm.JobError, match="returns= maps"):
        rm.map_batches(len, ["a"])


@pytest.mark.parametrize("keep", [None, True])
def test_a_plain_list_takes_the_type_of_its_items(keep):
    step = rm.map_rows(lambda row: {**row, "v": ["a"] * row["n"]}, returns={"v": list}, keep=keep)
    assert through(step, numbers(2)).rows() == [(0, []), (1, ["a"])]
