import itertools
import shutil
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from datetime import date
from pathlib import Path

import polars as pl
import pytest

import rowmill as rm
from rowmill.cli import main
from rowmill.storage.state import State
from tests.crash import killed_at_operation
from tests.helpers import rows_of, save, snapshot

pytestmark = pytest.mark.usefixtures("working_directory")


def run(data, *steps, **job):
    out = rm.collect()
    rm.Pusher(**job).always(*steps, out).push(data)
    return out.frame


@pytest.mark.parametrize("path", [None, "map"])
def test_compound_keys_and_values_of_any_type(path):
    rows = pl.DataFrame(
        {
            "a": ["x", "x", None],
            "b": [date(2024, 1, 1), None, None],
            "list": [[1.5], [], None],
            "struct": [{"s": "p"}, None, {"s": None}],
            "kind": pl.Series(["p", "q", None], dtype=pl.Enum(["p", "q"])),
        }
    )
    keymap = rm.KeyMap(path, ["a", "b"], ["list", "struct", "kind"])
    run(rows, keymap.put())
    assert keymap.frame.equals(rows)
    assert run(rows.select("b", "a"), keymap.get()).select(rows.columns).equals(rows)
    assert run(keymap).schema == rows.schema
    assert keymap.lookup("x", "2024-01-01")["list"] == [1.5]
    assert keymap.lookup("y", None) is None


def test_a_set_removes_duplicates_across_pushes():
    seen, out = rm.KeyMap(key="k"), rm.collect()
    job = rm.Pusher().if_dup(seen, rm.stop()).always(out)
    job.push([{"k": key} for key in "abab"])
    assert out.frame["k"].to_list() == ["a", "b"]
    job.push([{"k": key} for key in "cbc"])
    assert (out.frame["k"].to_list(), len(seen)) == (["c"], 3)


def test_a_stored_map_knows_its_columns_and_others_can_stand_for_them():
    run([{"id": 1, "name": "one", "size": 5}], rm.KeyMap("map", "id", ["name", "size"]).put())
    assert run([{"id": 1}, {"id": 2}], rm.KeyMap("map").get()).rows() == [(1, "one", 5), (2, None, None)]
    found = run(pl.DataFrame({"parent": [1]}, {"parent": pl.Int8}), rm.KeyMap("map", "parent", "name").get("parent_"))
    assert found.to_dicts() == [{"parent": 1, "parent_name": "one"}]


def test_counting_hot_keys_through_many_batches():
    rows = pl.DataFrame({"n": range(600_000)}).select(k=pl.col("n").hash(1) % 3000 * (pl.col("n") % 2).cast(pl.UInt64))
    counts = rm.KeyMap("map", "k", "seen")
    running = run(rows, counts.add(1), counts.get(), batch_rows=4000)
    assert dict(counts.frame.rows()) == Counter(rows["k"].to_list())
    assert running["seen"].equals(rows.select(seen=pl.int_range(1, pl.len() + 1).over("k")).to_series())


def test_min_and_max_on_any_ordered_type():
    rows = [{"k": 1, "t": "b", "f": float("nan")}, {"k": 1, "t": None, "f": 2.0}, {"k": 1, "t": "a", "f": 1.0}]
    low, high = rm.KeyMap(key="k", value=["t", "f"]), rm.KeyMap(key="k", value=["t", "f"])
    run(rows, low.min(), high.max())
    assert (low.frame.row(0), high.frame.row(0)) == ((1, "a", 1.0), (1, "b", 2.0))


def test_a_sum_that_overflows_is_an_error():
    sums = rm.KeyMap(key="k", value="v")
    with pytest.raises(rm.InputError, match=r"record 2: adding to 'v'"):
        run([{"k": 1, "v": 2**62}, {"k": 1, "v": 2**62}], sums.add())
    assert len(sums) == 0


def test_the_printed_job_says_when_rows_go_in_slices():
    keymap = rm.KeyMap(key="k", value="v")
    assert "slices" not in str(
        rm.Pusher().if_miss(keymap, "a.csv", keymap.put(), rm.stop()).if_diff(keymap, keymap.put())
    )
    assert "up to step 3, rows go in slices" in str(rm.Pusher().if_miss(keymap, pl.lit(1).alias("v"), keymap.put()))


def test_a_map_as_a_cache_for_a_function():
    calls, cache, out = [], rm.KeyMap(key="k", value={"square": int}), rm.collect()

    def square(row):
        calls.append(row["k"])
        return {"k": row["k"], "square": row["k"] ** 2}

    def job(**returns):
        return rm.Pusher().if_miss(cache, rm.map_rows(square, **returns), cache.put()).always(cache.get(), out)

    rows = [{"k": key} for key in (2, 3, 2, 2, 3)]
    job(returns={"k": int, "square": int}).push(rows)
    assert (calls, out.frame["square"].to_list()) == ([2, 3], [4, 9, 4, 4, 9])
    with pytest.raises(rm.JobError, match="returns="):
        job().push([{"k": 5}])


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda: rm.KeyMap("none", "k").get(), "no key map none, and no step of this job writes it"),
        (lambda: rm.KeyMap(key="k").get(), "no key map"),
        (lambda: rm.KeyMap("ints").get(), "'k' is String, but the map holds Int64.*types="),
        (lambda: rm.KeyMap("ints", ["k", "v"]).put(), "does not match"),
        (lambda: rm.KeyMap(key="k", value="v").add(), "'v' is text.*types="),
        (lambda: rm.KeyMap(key="k", value="v").max(), "'v' is text.*types="),
        (lambda: rm.KeyMap(key="k").add(1), "is a set"),
        (lambda: rm.KeyMap(key="k", value="w").put(), "no column 'w'"),
        (lambda: rm.KeyMap("feed", "k").put(), "holds a feed state"),
    ],
)
def test_mistakes(step, message):
    run([{"k": 1, "v": 1}], rm.KeyMap("ints", "k", "v").put(), rm.changes("feed", "k"))
    with pytest.raises(rm.RowmillError, match=message):
        run(save("in.csv", "k,v\n1,2\n"), step())
    assert not Path("none").exists()


def test_a_commit_writes_about_what_changed():
    keymap = rm.KeyMap("map", "k", "v")
    run(pl.DataFrame({"k": range(1_000_000), "v": 0}), keymap.put())
    before = set(Path("map").iterdir())
    run(
        pl.DataFrame({"k": range(0, 1_000_000, 10)}).with_columns(v=(pl.col("k") % 1000 == 0).cast(pl.Int32)),
        keymap.put(),
    )
    assert sum(path.stat().st_size for path in set(Path("map").iterdir()) - before) < 50_000
    assert (len(keymap), keymap.frame["v"].sum()) == (1_000_000, 1000)


def test_the_keys_command_works_while_a_job_holds_the_map(capsys):
    run([{"a": 1, "b": "x", "v": 2.5}], rm.KeyMap("map", ["a", "b"], "v").put(), rm.changes("feed", "a"))

    def printed(*arguments):
        return main(["keys", *arguments]), capsys.readouterr().out

    with State(Path("map")):
        assert printed("map") == (0, "1 keys\nkey   a: Int64\nkey   b: String\nvalue v: Float64\n")
        assert printed("map", "--count") == (0, "1\n")
        assert printed("map", "--dump") == printed("map", "--get", "1", "--get", "x") == (0, "a,b,v\n1,x,2.5\n")
        assert printed("map", "--get", "2", "--get", "x") == printed("nothing") == (1, "")
    assert printed("feed", "--dump") == (0, "a,b,v\n1,x,2.5\n")


JOB = """
import rowmill as rm
counts, seen = rm.KeyMap("work/counts", "k", "n"), rm.KeyMap("work/seen", "k")
rm.Pusher().always(counts.add(1)).if_dup(seen, rm.stop()).always("work/fresh.csv").push(%r)
"""


@pytest.mark.slow
def test_two_maps_and_a_file_move_together_whenever_the_job_is_killed():
    exec(JOB % save("1.csv", "k\na\nb\n"))
    save("2.csv", "k\nb\nc\nc\n")
    shutil.copytree("work", "before")
    for count in itertools.count(1):
        shutil.rmtree("work")
        shutil.copytree("before", "work")
        was_killed = killed_at_operation(JOB % "2.csv", count)
        # Opening the second state first must agree with the first on whether the commit happened.
        assert (len(rm.KeyMap("work/seen")), len(rm.KeyMap("work/counts"))) in [(2, 2), (3, 3)]
        exec(JOB % "2.csv")
        assert dict(rm.KeyMap("work/counts").frame.rows()) == {"a": 1, "b": 2, "c": 2}
        assert Path("work/fresh.csv").read_text() == "k\nc\n"
        assert len(snapshot("work")) == 15, count
        if not was_killed:
            break
    assert count > 20


def test_key_of_row_that_an_output_rejects_is_not_stored():
    known = rm.KeyMap(key="id")
    job = rm.Pusher(rejects=rm.collect()).if_miss(known, rm.write("new.db", table="t"), known.put())
    assert "slices" in str(job)
    report = job.push([{"id": "a", "v": float("nan")}, {"id": "a", "v": 1.0}, {"id": "b", "v": float("nan")}])
    assert report.rejects == 2
    assert rows_of("new.db") == [{"id": "a", "v": 1.0}]
    assert known.frame["id"].to_list() == ["a"]


def test_overlapping_push_to_in_memory_map_is_refused():
    counts = rm.KeyMap(key="id", value="count")
    job = rm.Pusher().always(counts.add(1))
    errors = []

    def push_from_other_thread(rows):
        with ThreadPoolExecutor(1) as executor:
            errors.append(executor.submit(job.push, [{"id": "a"}]).exception())
        return rows

    job.always(rm.map_batches(push_from_other_thread, returns={"id": str})).push([{"id": "a"}])
    assert errors
    assert all(isinstance(error, rm.StateError) for error in errors)
    job.push([{"id": "a"}])
    assert counts.lookup("a")["count"] == 2
