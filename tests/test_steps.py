import functools
import statistics
from collections import defaultdict
from datetime import date

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from polars.testing import assert_frame_equal

import rowmill as rm
from rowmill.jit import Kernel
from rowmill.steps.join import _Join
from rowmill.storage import hash_kernels
from tests.helpers import save

pytestmark = pytest.mark.usefixtures("working_directory")
SCHEMA = {"k": pl.Int64, "v": pl.Int64}
tables = st.lists(st.tuples(st.none() | st.integers(0, 4), st.integers(0, 9)), max_size=12)
batch_sizes = st.sampled_from([1, 5, None])


def frame(rows):
    return pl.DataFrame(rows, SCHEMA, orient="row")


def pushed(data, *steps, batch_rows=None, **options):
    out = rm.collect()
    rm.Pusher(batch_rows=batch_rows).always(*steps, out).push(data, **options)
    return out.frame


def hashes(*columns):
    table = pl.DataFrame({str(number): column for number, column in enumerate(columns)})
    return pushed(table, rm.hash_columns("hash", *table.columns))["hash"].to_list()


@pytest.mark.parametrize("is_compiled", [False, True])
def test_the_hash_never_changes(is_compiled, monkeypatch):
    for kernel in vars(hash_kernels).values():
        if isinstance(kernel, Kernel):
            monkeypatch.setattr(kernel, "allowance", 0 if is_compiled else 10**9)
            monkeypatch.setattr(kernel, "_compiled", {})
    found = hashes(["", "a", "nine byte", "é" * 9, None]) + hashes([0, -1], [1.5, None])
    found += hashes([date(2024, 1, 2)], [[1, None]], [{"a": "x"}], [True])
    assert found == [
        0x9E3779B97F4A7C15,
        0x69B542AE4FAC2DA4,
        0xB7378AD4C91D45D5,
        0x021B7F1D25BF5649,
        0x81D9C4D6CC074169,
        0x998ABC08E12FB259,
        0x8004C4CAA8C38809,
        0xCBFE2BF882BEBB12,
    ]


def test_text_of_any_length_is_hashed_by_its_words():
    def fold(state, word):
        state = (state ^ word) * 0x9E3779B97F4A7C15 % 2**64
        state = (state ^ state >> 32) * 0xD6E8FEB86659FD93 % 2**64
        return ((state ^ state >> 29) + 0x9E3779B97F4A7C15) % 2**64

    def expected(data):
        words = [int.from_bytes(data[at : at + 8], "little") for at in range(0, len(data), 8)]
        return fold(0, functools.reduce(fold, words, len(data) * 0xD6E8FEB86659FD93 % 2**64))

    values = [bytes(range(255, 255 - length, -1)) for length in range(42)]
    for copies in (1, 100):  # Enough for the compiled kernel.
        assert hashes(values * copies) == list(map(expected, values)) * copies


def test_equal_values_hash_alike_and_others_do_not():
    assert hashes(pl.Series([1, None], dtype=pl.Int8)) == hashes([1, None])
    assert hashes(pl.Series(["a"], dtype=pl.Categorical)) == hashes(["a"]) == hashes(pl.Series(["z", "a"])[1:])
    assert hashes([0.0, float("nan")]) == hashes([-0.0, -float("nan")])
    assert len(set(hashes(["ab", "a", "", None, "c", "ab\0"], ["c", "bc", None, "", "ab", "c"]))) == 6
    assert len(set(hashes([[], None, [None], [0], [0, 0]]))) == 5


def test_an_aggregation_inside_each_list_is_a_step():
    totals = pl.col("v").list.eval(pl.element().sum())
    assert pushed([{"v": [1, 2]}, {"v": [5]}], totals)["v"].to_list() == [[3], [5]]


def test_row_number_and_source_file():
    save("a.csv", "x\n1\n2\n")
    save("b.csv", "x\n3\n")
    assert pushed("?.csv", rm.row_number(), rm.source_file(), batch_rows=1).rows() == [
        ("1", 1, "a.csv"),
        ("2", 2, "a.csv"),
        ("3", 3, "b.csv"),
    ]


def test_peek_shows_the_first_rows_once(capsys):
    assert pushed([{"n": 111}, {"n": 222}, {"n": 333}], rm.peek(2), batch_rows=1).height == 3
    shown = capsys.readouterr().err
    assert [shown.count(number) for number in ("111", "222", "333")] == [1, 1, 0]


def test_explode_keeps_rows_with_no_items_and_rejects_uneven_lists():
    rows = [{"a": [1, 2], "b": [3, 4]}, {"a": [], "b": []}, {"a": None, "b": None}]
    assert pushed(rows, rm.explode("a", "b")).rows() == [(1, 3), (2, 4), (None, None), (None, None)]
    with pytest.raises(rm.BadRowError, match="record 4"):
        pushed([*rows, {"a": [1], "b": [1, 2]}], rm.explode("a", "b"))


@given(tables, batch_sizes, st.booleans())
@settings(max_examples=30)
def test_sort_is_stable(rows, batch_rows, descending):
    expected = sorted(rows, key=lambda row: (row[0] is None, (row[0] or 0) * (-1 if descending else 1)))
    assert pushed(frame(rows), rm.sort("k", descending=descending), batch_rows=batch_rows).rows() == expected


def test_sort_refuses_numbers_that_were_never_given_a_type():
    save("in.csv", "n,code,name\n10,02,b\n9,01,a\n")
    with pytest.raises(rm.JobError, match=r"'n' holds numbers.*types="):
        pushed("in.csv", rm.sort("n"))
    for source, column in [("in.csv", "code"), ("in.csv", "name"), (rm.read("in.csv", types={"n": int}), "n")]:
        assert pushed(source, rm.sort(column))["name"].to_list() == ["a", "b"]


def test_a_bad_row_after_a_sort_names_its_source_record():
    with pytest.raises(rm.BadRowError, match="record 3"):
        pushed([{"t": "1"}, {"t": "2"}, {"t": "-"}], rm.sort("t"), pl.col("t").cast(pl.Int64))


def nested_loop_join(left, right, how):
    joined = []
    for key, value in left:
        matches = [other for other_key, other in right if key is not None and other_key == key]
        if how in ("semi", "anti"):
            joined += [(key, value)] * (bool(matches) == (how == "semi"))
        else:
            joined += [(key, value, other) for other in matches or [None] * (how != "inner")]
    keys = {key for key, _ in left} - {None}
    return joined + [(key, None, other) for key, other in right if key not in keys and how == "full"]


@pytest.mark.parametrize("how", ["inner", "left", "full", "semi", "anti"])
@given(tables, st.none() | tables, batch_sizes, st.booleans())
@settings(max_examples=40)
def test_join_equals_a_nested_loop(how, left, right, batch_rows, is_large):
    step = rm.join(None if right is None else frame(right), "k", how)
    with pytest.MonkeyPatch.context() as patch:
        if is_large:
            patch.setattr(_Join, "fits", False)
        joined = pushed(frame(left), step, batch_rows=batch_rows)
    assert joined.rows() == nested_loop_join(left, left if right is None else right, how)


KEYS = [
    (pl.Series([1, -1, 3, None], dtype=pl.Int8), pl.Series([3, 255, 1, 3], dtype=pl.UInt8)),
    (pl.Series([-1, 5]), pl.Series([2**64 - 1, 5], dtype=pl.UInt64)),
    (pl.Series([2**70, 5], dtype=pl.Int128), pl.Series([5, 0])),
    (pl.Series([0.0, float("nan"), 1.5]), pl.Series([float("nan"), -0.0])),
    (pl.Series(["a", "b", None], dtype=pl.Categorical), pl.Series(["b", None, "b"])),
    (pl.Series(["a", "b"], dtype=pl.Categorical), pl.Series(["b", "c"], dtype=pl.Categorical)),
    (pl.Series([[1, None], [], None]), pl.Series([[], [1, None], None], dtype=pl.List(pl.Int64))),
    (pl.Series([{"a": None}, {"a": 1}, None]), pl.Series([None, {"a": 1}, {"a": None}])),
    (pl.Series([None, None]), pl.Series([date(2020, 1, 1), None])),
    (pl.Series([f"a long key {n}" for n in range(5000)]), pl.Series([f"a long key {n // 3 * 7}" for n in range(5000)])),
]


@pytest.mark.parametrize("how", ["inner", "left", "anti"])
@pytest.mark.parametrize(("left", "right"), KEYS)
def test_a_join_is_the_same_whatever_the_size_of_the_other_side(how, left, right, monkeypatch):
    rows = pl.DataFrame({"v": range(len(left)), "k": left, "c": 1})
    other = pl.DataFrame({"v": range(len(right)), "r": right, "c": 1})
    step = rm.join(other, ["k", "c"], how, right_on=["r", "c"])
    small = pushed(rows, step)
    monkeypatch.setattr(_Join, "fits", False)
    assert_frame_equal(small, pushed(rows, step))


def test_a_map_is_whole_after_a_join_to_a_small_table():
    counts = rm.KeyMap(key="k", value="n")
    steps = counts.add(1), rm.join(frame([(1, 0)]), "k"), counts.get()
    assert pushed(frame([(1, 5), (1, 6)]), *steps, batch_rows=1)["n"].to_list() == [2, 2]
    with pytest.raises(rm.JobError, match="cannot stand under a condition"):
        rm.Pusher().only_if(pl.col("k") > 0, steps[1]).push(frame([]))


def test_join_checks_its_keys():
    save("right.csv", "id,v\n1,x\n")
    with pytest.raises(rm.JobError, match=r"'k' is Int64 but the other side's 'id' is String"):
        pushed(frame([]), rm.join("right.csv", "k", right_on="id"))
    with pytest.raises(rm.JobError, match="both an input and an output"):
        pushed(frame([]), rm.join("right.csv", "id"), "right.csv")


@given(tables, batch_sizes, st.booleans())
@settings(max_examples=30)
def test_aggregate_equals_a_dict_of_lists(rows, batch_rows, with_median):
    groups, out, v = defaultdict(list), rm.collect(), pl.col("v")
    for key, value in rows:
        groups[key].append(value)
    extra = {"median": v.median(), "all": v} if with_median else {}
    step = rm.aggregate(out, "k", rows=pl.len(), sum=v.sum(), first=v.first(), last=v.last(), **extra)
    assert pushed(frame(rows), step, batch_rows=batch_rows).rows() == rows
    assert out.frame.rows() == [
        (key, len(values), sum(values), values[0], values[-1], *[statistics.median(values), values][: len(extra)])
        for key, values in groups.items()
    ]


def test_aggregate_of_two_columns_and_of_no_rows():
    out, x, y = rm.collect(), pl.col("k"), pl.col("v")
    step = rm.aggregate(out, rows=pl.len(), r=pl.corr(x, y), slope=pl.cov(x, y) / x.var())
    rows = [(1, 2), (2, 3), (4, 9)]
    pushed(frame(rows), step, batch_rows=1)
    xs, ys = zip(*rows, strict=True)
    assert out.frame.row(0) == pytest.approx(
        (3, statistics.correlation(xs, ys), statistics.linear_regression(xs, ys)[0])
    )
    pushed(frame([]), step)
    assert out.frame["rows"].to_list() == [0]


def test_a_row_that_an_aggregate_fails_on_is_a_bad_row():
    out, bad = rm.collect(), rm.collect()
    rm.Pusher(rejects=bad).always(rm.aggregate(out, sum=pl.col("N").cast(pl.Int64).sum())).push(
        save("in.csv", "n\n4\nx\n6\n")
    )
    assert (out.frame.item(), bad.frame["record"].to_list()) == (10, [2])


def test_blocking_steps_give_the_same_when_they_spill():
    rows = pl.DataFrame({"v": range(150_000)}).with_columns(k=pl.format("key number {}", pl.col("v").hash(1) % 100_000))
    for step in (rm.sort("k"), rm.join(rows, "k", "left"), rm.join(None, "k")):
        assert pushed(rows, step, memory_mb=4).equals(pushed(rows, step))
    for expression in (pl.col("v").sum(), pl.col("v").median()):
        out = rm.collect()
        pushed(rows, rm.aggregate(out, "k", v=expression), memory_mb=4)
        assert out.frame.equals(rows.group_by("k", maintain_order=True).agg(expression))


def test_a_failure_elsewhere_ends_a_blocking_step():
    rows = [{"t": str(number)} for number in range(50)] + [{"t": "x"}]
    for step in (rm.sort("t"), rm.join(rows, "t"), rm.aggregate("out.parquet", "t")):
        with pytest.raises(rm.BadRowError, match="record 51"):
            pushed(rows, pl.col("t").cast(pl.Int64).alias("n"), step, batch_rows=5)
