"""Values keep their meaning wherever two types meet in one column."""

from datetime import UTC, date, datetime
from decimal import Decimal

import polars as pl
import polars.selectors as cs
import pytest

import rowmill as rm
from tests.helpers import rows_of, save

pytestmark = pytest.mark.usefixtures("working_directory")
c = pl.col


def run(data, *steps, **job):
    out = rm.collect()
    rm.Pusher(**job).always(*steps, out).push(*(data if isinstance(data, tuple) else [data]))
    return out.frame


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ('{"x":1}', '{"y":"q","x":2}', [{"x": 1, "y": None}, {"x": 2, "y": "q"}]),
        ('{"x":1,"y":2}', '{"y":3,"x":4}', [{"x": 1, "y": 2}, {"x": 4, "y": 3}]),
        ('{"x":1}', '"n/a"', ['{"x":1}', "n/a"]),
        ("[1]", "[1.5]", [[1.0], [1.5]]),
    ],
)
def test_json_files_whose_values_differ_in_shape(first, second, expected):
    files = save("1.jsonl", f'{{"a":{first}}}'), save("2.jsonl", f'{{"a":{second}}}')
    assert run(files)["a"].to_list() == expected


def test_tables_whose_numbers_differ_in_width():
    narrow = pl.DataFrame({"n": pl.Series([1], dtype=pl.Int32), "d": [Decimal("12345678901234567.89")]})
    found = run((narrow, pl.DataFrame({"n": [1], "d": [Decimal("0.001")]})))
    assert (found["n"].dtype, found["d"].to_list()) == (pl.Int64, [Decimal("12345678901234567.89"), Decimal("0.001")])
    hashed = run(narrow, c("n").cast(pl.Int128).alias("wide"), rm.hash_columns("a", "n"), rm.hash_columns("b", "wide"))
    assert hashed["a"].item() == hashed["b"].item()


def test_a_date_is_never_merged_with_a_number():
    days = pl.DataFrame({"k": [1, 2], "day": date(2020, 1, 1)})
    with pytest.raises(rm.JobError, match="'day' would be Date in some rows and Int32 in others"):
        rm.Pusher().only_if(c("k") == 1, pl.lit(5).alias("day")).push(days)
    with pytest.raises(rm.JobError, match="'day' would be Date"):
        run(days, "out.csv", c("day").dt.year(), "out.csv")


@pytest.mark.parametrize(
    ("before", "after", "change"),
    [
        ([{"a": 2}, {"a": 3}], ['{"a":2,"c":9}', ""], "changed"),
        ([7, 1], ["007", "n/a"], "changed"),
        ([7, 1], ["7", "n/a"], "same"),
        ([True, True], [1, 1], "changed"),
        ([[1], [1]], [[1.9], [1.0]], "changed"),
        ([{"a": 1}] * 2, [{"b": None, "a": 1}] * 2, "same"),
        (
            [datetime(2024, 1, 1, tzinfo=UTC)] * 2,
            pl.Series([datetime(2024, 1, 1, 1)] * 2).dt.replace_time_zone("Europe/Paris"),
            "same",
        ),
    ],
)
def test_a_feed_whose_column_changes_type(before, after, change):
    found = [run(pl.DataFrame({"k": [1, 2], "v": values}), rm.changes("state", "k")) for values in (before, after)]
    assert found[1]["_change"][0] == change


def test_spaces_around_numbers_are_no_change_but_around_text_they_are():
    run(save("1.csv", "k,n,t\n1,5,a\n2,6,b\n"), rm.changes("state", "k"))
    found = run(save("2.csv", "k,n,t\n 1 , 5,a\n2,6, b\n"), rm.changes("state", "k"))
    assert found["_change"].to_list() == ["same", "changed"]


def test_only_the_rejected_one_of_a_rows_children_is_held_back():
    steps = rm.explode("k"), rm.changes("state", "k"), c("k").cast(int).alias("n")
    found = [run([{"k": ["1", "x", "3"]}], *steps, rejects="bad.csv")["_change"].to_list() for _ in range(2)]
    assert found == [["new", "new"], ["same", "same"]]


@pytest.mark.parametrize(
    "steps",
    [
        lambda: [c("a").fill_null(0) + c("b").fill_null(0)],
        lambda: [pl.sum_horizontal(pl.all())],
        lambda: [pl.max_horizontal(c("a", "b"))],
        lambda: [rm.aggregate("out.csv", top=c("a").drop_nulls().max())],
        lambda: [rm.join("in.csv", "a"), rm.sort("a")],
        lambda: [(keymap := rm.KeyMap("map", "a", "b")).put(), keymap.get("old_"), c("old_b") + c("a")],
    ],
)
def test_untyped_text_is_not_added_or_ranked_by_a_roundabout_way(steps):
    with pytest.raises(rm.JobError, match="types="):
        run(save("in.csv", "a,b\n10,9\n9,10\n"), *steps())


def test_selectors_and_other_spellings_see_each_of_the_users_columns_once():
    rows, out = pl.DataFrame({"g": "a", "X": [1, 1, 1], "y": 2}), rm.collect()
    run(rows, rm.aggregate(out, "g", total=pl.sum_horizontal(cs.numeric()).sum(), kinds=pl.struct(pl.all()).n_unique()))
    assert out.frame.row(0) == ("a", 9, 1)
    assert run(rows, (pl.sum_horizontal(cs.numeric()) / c("x")).alias("share"))["share"][0] == 3
    assert run([{"l": ["a", "b"]}], c("l").list.filter(pl.element() != "a"))["l"].to_list() == [["b"]]


def test_aggregates_neither_wrap_nor_depend_on_the_batches():
    rows, out, found = (
        pl.DataFrame({"v": range(60_000)}).with_columns(k=c("v") % 3, big=pl.lit(2**30, pl.Int32)),
        rm.collect(),
        [],
    )
    for batch_rows in (None, 3000, 7000):
        run(rows, rm.aggregate(out, "k", top=c("v").max_by(c("v") % 5), sum=c("big").sum()), batch_rows=batch_rows)
        found.append(out.frame.rows())
    assert found[0] == found[1] == found[2]
    assert found[0][0][2] == 20_000 * 2**30


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("31-01-24", {"types": {"a": date}}),
        ('"[1.5,2]"', {"types": {"a": pl.List(pl.Int64)}}),
        ("1.234", {"types": {"a": float}, "decimal_comma": True}),
    ],
)
def test_types_never_take_a_value_for_another(text, options):
    with pytest.raises(rm.BadRowError, match="record 1"):
        rows_of(save("in.csv", f"a;b\n{text};x\n"), **options)


def test_thousands_before_a_decimal_comma():
    assert rows_of(save("in.csv", "a;b\n1.234,5;x\n"), types={"a": float}, decimal_comma=True)[0]["a"] == 1234.5


def test_an_expression_that_fails_on_every_value_is_not_a_matter_for_rejects():
    with pytest.raises(rm.JobError, match="not supported"):
        run(save("in.csv", "d,e\n2024-01-01,x\n"), c("d").cast(pl.Date), rejects="bad.csv")


def test_columns_of_nulls_or_categories_and_odd_names():
    rows = pl.DataFrame({"k": pl.Series(["a"], dtype=pl.Categorical), "none": None})
    assert run(rows, rm.explode("none"), rm.join([{"k": "a", "v": 1}], "k")).rows() == [("a", None, 1)]
    assert run(rows, rm.join([{"none": 1, "v": 1}], "none", "left"))["v"].to_list() == [None]
    with pytest.raises(rm.JobError, match="holds only nulls"):
        run(rows, rm.KeyMap("map", "k", "none").put())
    assert run(pl.DataFrame({"": [2, 1]}), rm.sort("column_1")).to_dicts() == [{"column_1": 1}, {"column_1": 2}]
    assert rows_of(save("in.csv", "k,^a$\n1,2\n")) == [{"k": "1", "^a$": "2"}]
    with pytest.raises(rm.JobError, match="for a pattern"):
        run("in.csv", rm.changes("state", "k"))


@pytest.mark.parametrize("batch_rows", [1, None])
def test_a_value_that_its_column_would_change_is_a_bad_row(batch_rows):
    bad = rm.collect()
    assert rows_of([{"a": 1}, {"a": date(2020, 1, 1)}, {"a": 2}], batch_rows, bad) == [{"a": 1}, {"a": 2}]
    assert bad.frame["record"].to_list() == [2]
    save("in.jsonl", '{"a":1.5}\n{"a":9007199254740993}\n{"a":1e20}\n')
    assert rows_of("in.jsonl", batch_rows, bad) == [{"a": 1.5}, {"a": 1e20}]
    assert "would be rounded" in bad.frame["cause"].item()
