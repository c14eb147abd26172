"""`rejects=`, and inputs or functions for which a parallel fold would differ from the sequential one."""

import functools
import gzip
import operator
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import polars as pl
import pytest

import rowmill as rm


@pytest.fixture(scope="module")
def pool():
    with rm.MapReduce(2) as pool:
        yield pool


def test_lyrics_file_with_a_cut_last_line(working_directory):
    Path("songs.txt").write_text("%i,love\nTRA,1,1:3,2:1\nTRB,2,2:4\nTRC,3,1:2,2")
    with rm.MapReduce(1, rejects="rejects.csv") as pool:
        assert pool.run(lambda song: sum(song["counts"]), operator.add, 0, rm.read("songs.txt", format="mxm")) == 8
    assert pl.read_csv("rejects.csv")["file", "record", "step", "text"].rows() == [
        ("songs.txt", 3, "input", "TRC,3,1:2,2")
    ]


@pytest.mark.parametrize("combine", [None, operator.iadd])
def test_unreadable_rows_and_map_failures_are_rejected_in_order(pool, working_directory, combine):
    fields = ["x" if index % 1000 == 0 else str(index % 777) for index in range(5000)]
    Path("a.csv").write_text("n\n1\n")
    Path("b.csv").write_text("n\n" + "\n".join(fields) + "\n")
    rejects = rm.collect()
    data = rm.read("*.csv", types={"n": int})
    result = pool.run(lambda row: [1 / row["n"]], operator.iadd, [], data, combine=combine, rejects=rejects)
    assert result == [1 / int(field) for field in ["1", *fields] if field not in ("x", "0")]
    expected = [
        ("b.csv", record, "input" if field == "x" else "map", field)
        for record, field in enumerate(fields, 1)
        if field in ("x", "0")
    ]
    assert rejects.frame["file", "record", "step", "text"].rows() == expected


@pytest.mark.parametrize("associative", [False, True])
@pytest.mark.parametrize("is_table", [False, True])
def test_item_that_fails_in_by_key_contributes_no_pair(pool, associative, is_table):
    def yield_pairs(row):
        yield "count", 1
        yield "inverse", 1 / row["n"]

    rows = [{"n": 1}, {"n": 0}, {"n": 2}]
    rejects = rm.collect()
    data = pl.DataFrame(rows) if is_table else rows
    groups = pool.by_key(yield_pairs, operator.add, data, associative=associative, rejects=rejects)
    assert groups == {"count": 2, "inverse": 1.5}
    assert rejects.frame["record", "text"].rows() == [(2, '{"n":0}' if is_table else "{'n': 0}")]
    assert "ZeroDivisionError" in rejects.frame["cause"][0]


@pytest.mark.parametrize("combine", [None, operator.add])
def test_reduce_failure_names_its_item_and_writes_no_rejects(pool, working_directory, combine):
    items = ["x" if index % 3 == 0 else "-1" if index == 500 else "1" for index in range(1000)]
    with pytest.raises(rm.BadRowError, match="Item 501:"):
        pool.run(int, lambda total, n: total + 1 // (n + 1), 0, items, combine=combine, rejects="rejects.csv")
    assert not list(working_directory.iterdir())


def test_job_without_rejects_replaces_the_file(pool, working_directory):
    Path("rejects.csv").write_text("earlier rejects")
    assert pool.run(int, operator.add, 0, ["1"], rejects="rejects.csv") == 1
    assert Path("rejects.csv").read_text() == "file,record,step,cause,text\n"


def test_truncated_compressed_input_ends_the_job(pool, working_directory):
    content = gzip.compress("".join(f"{index}\n" for index in range(50_000)).encode())
    Path("a.csv.gz").write_bytes(content[:-100])
    with pytest.raises(rm.InputError):
        pool.run(len, operator.add, 0, "a.csv.gz", rejects="rejects.csv")


def test_input_that_changes_while_it_is_read_is_refused(pool, working_directory):
    path = working_directory / "a.csv"
    path.write_text("n\n1\n")
    with pytest.raises(rm.InputError, match="changed while it was read"):
        pool.run(lambda _: path.write_text("n\n22\n"), max, 0, path, rejects="rejects.csv")
    assert not (working_directory / "rejects.csv").exists()


def test_invalid_rejects_output_is_refused_before_any_item(pool, working_directory):
    Path("a.csv").write_text("n\n1\n")
    with pytest.raises(rm.JobError, match="both an input"):
        pool.run(len, operator.add, 0, "a.csv", rejects="a.csv")
    with pytest.raises(rm.RowmillError, match=r"a\.csv"):
        pool.run(Path.touch, max, 0, [working_directory / "mapped"], rejects="a.csv/rejects.csv")
    assert not (working_directory / "mapped").exists()


@pytest.mark.parametrize("override_index", [0, 50, 19_999])
def test_initial_that_is_neutral_only_for_itself(pool, override_index):
    initial = {"status": "unknown"}
    updates = [{"status": "open"} if index == override_index else {"index": index} for index in range(20_000)]
    result = pool.run(dict, operator.or_, initial, updates, combine=operator.or_)
    assert result == functools.reduce(operator.or_, updates, initial)


def test_counters_with_negative_counts_need_associative_false(pool):
    pairs = [[("key", Counter(stock=count))] for count in [5, 1, -3, 1] * 50]
    with pytest.raises(rm.JobError, match="associative=False"):
        pool.by_key(list, operator.add, pairs)
    assert pool.by_key(list, operator.add, pairs, associative=False) == {"key": Counter(stock=200)}
    assert pool.by_key(list, operator.add, pairs[:2] * 50) == {"key": Counter(stock=300)}


def test_generator_may_refill_a_nested_object(pool):
    def generate_items():
        buffer = SimpleNamespace(value=None)
        for value in range(500):
            buffer.value = value
            yield {"buffer": buffer}

    assert pool.run(lambda item: [item["buffer"].value], operator.iadd, [], generate_items()) == list(range(500))
