import json
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rowmill as rm
from rowmill.cli import main
from rowmill.storage import hashing
from rowmill.storage.state import State
from tests.crash import command
from tests.helpers import csv_rows, save, snapshot

pytestmark = pytest.mark.usefixtures("working_directory")


def deliver(data, *later, key="k", before=(), job=None, dry_run=False, state="state", **options):
    """Returns the rows that reach the end, the deleted ones and the report."""
    out, gone = rm.collect(), rm.collect()
    step = rm.changes(state, key, deleted=gone, **{"max_deleted": 1, **options})
    report = rm.Pusher(**job or {}).always(*before, step, *later, out).push(data, dry_run=dry_run)
    return out.frame, gone.frame, report


def verdicts(*arguments, **options):
    return deliver(*arguments, **options)[0]["_change"].to_list()


def feed(**values):
    return pl.DataFrame({"k": list(values), "v": list(values.values())}, {"k": pl.String, "v": pl.String})


@pytest.mark.slow
@pytest.mark.parametrize(("name", "key"), [("feed-runways", "id"), ("feed-sp500", "Symbol")])
def test_real_feeds_give_the_expected_keys(sample_data, name, key):
    folder = sample_data / name
    expectations = json.loads((folder / "expected.json").read_text())
    arguments = ["--key", key, "--state", "state", "-o", "out", "--schema-drift", "ignore"]
    assert main(["changes", str(folder / expectations[0]["old"]), *arguments]) == 0
    for expected in expectations:
        assert main(["changes", str(folder / expected["new_file"]), *arguments]) == 0
        for kind in ("new", "changed", "deleted"):
            assert sorted(row[key] for row in csv_rows(f"out/{kind}.csv")) == sorted(expected[kind])
        changed = Counter(name for row in csv_rows("out/changed.csv") for name in json.loads(row["_changed_columns"]))
        assert changed == expected["changed_by_column"]


@pytest.mark.parametrize("batch_rows", [1, None])
@pytest.mark.parametrize("is_first", [True, False])
def test_a_repeated_key(is_first, batch_rows):
    if not is_first:
        deliver(feed(a="0"))
    before, job = snapshot("state"), {"batch_rows": batch_rows, "rejects": "bad.csv"}
    save("in.csv", "k,v\na,1\nb,2\na,3\n")
    with pytest.raises(rm.InputError, match=r"in\.csv, record 1 and in in\.csv, record 3. One push is one delivery"):
        deliver("in.csv", job=job)
    assert snapshot("state") == before
    assert deliver("in.csv", job=job, duplicates="first")[0]["v"].to_list() == ["1", "2"]
    rows, _, report = deliver("in.csv", job=job, duplicates="last")
    assert rows.select("v", "_change").rows() == [("2", "new"), ("3", "new" if is_first else "changed")]
    assert report.steps[0].counts["repeats dropped"] == 1


def test_repeat_touches_nothing_and_copy_under_another_name_is_all_same(capsys):
    arguments = ["changes", save("in.csv", "k,v\na,1\n"), "--key", "k", "--state", "state", "-o", "out"]
    main(arguments)
    before = snapshot("state", "out"), Path("out/new.csv").stat().st_mtime_ns
    assert main(arguments) == 0
    assert "already applied" in capsys.readouterr().err
    assert (snapshot("state", "out"), Path("out/new.csv").stat().st_mtime_ns) == before
    assert main(["changes", save("copy.csv", "k,v\na,1\n"), *arguments[2:]]) == 0
    assert "rowmill history state --from 0 --to 1" in capsys.readouterr().err
    assert [Path(f"out/{name}.csv").read_text().count("\n") for name in ("new", "changed", "deleted")] == [1, 1, 1]


def test_keys_and_values_are_compared_as_values():
    nulls = pl.DataFrame({"a": ["x", None], "b": [None, "x"]})
    assert [verdicts(nulls, key=["a", "b"], state="nulls") for _ in range(2)] == [["new"] * 2, ["same"] * 2]
    assert verdicts(pl.DataFrame({"a": ["ab", "a"], "b": ["c", "bc"]}), key=["a", "b"], state="keys") == ["new"] * 2
    assert verdicts(save("in.csv", "k\n0042\n42\n"), state="text") == ["new"] * 2
    deliver([{"k": 1, "a": "ab", "b": "c"}])
    assert verdicts([{"k": 1, "a": "a", "b": "bc"}]) == ["changed"]


def test_each_step_of_a_value_is_one_change():
    lines = [f'{{"k":1,"v":{value}}}' for value in ("null", '""', '"z"', '"z"', "null", "5", "6", "5")]
    found = [verdicts(save(f"{number}.jsonl", line))[0] for number, line in enumerate(lines)]
    assert found == ["new", "changed", "changed", "same", "changed", "changed", "changed", "changed"]


def test_present_absent_absent_present():
    results = [deliver(rows) for rows in (feed(a="1", b="1"), feed(b="1"), feed(b="1"), feed(a="1", b="1"))]
    assert [gone.rows() for _, gone, _ in results] == [[], [("a", "1")], [], []]
    assert results[3][0]["_change"].to_list() == ["new", "same"]


@pytest.mark.parametrize(("rows", "message"), [(feed(), "no rows"), (feed(a="1"), "lacks 2 of the 3")])
def test_a_delivery_that_looks_cut_short_is_refused(rows, message):
    deliver(feed(a="1", b="1", c="1"))
    before = snapshot("state")
    with pytest.raises(rm.InputError, match=f"{message}.*max_deleted"):
        rm.Pusher().always(rm.changes("state", "k", deleted="gone.csv")).push(rows)
    assert snapshot("state") == before
    assert not Path("gone.csv").exists()
    assert deliver(rows, max_deleted=1)[1].height == 3 - rows.height


AS_NUMBER = pl.col("v").cast(pl.Int64).alias("n")


def test_a_row_that_a_later_step_rejects_comes_again():
    deliver(feed(a="1", b="1"))
    rows, gone, _ = deliver(feed(a="bad", b="2", c="bad"), AS_NUMBER, job={"rejects": "bad.csv"})
    assert (rows["k"].to_list(), gone.height) == (["b"], 0)
    rows, _, _ = deliver(feed(a="bad", b="2", c="bad"), old=True)
    assert rows.select("_change", "_old_v").rows() == [("changed", "1"), ("same", "2"), ("new", None)]


def test_a_row_rejected_earlier_is_not_deleted_but_others_are():
    deliver(rm.read(save("1.csv", "k,v\na,1\nb,1\nc,1\n"), types={"v": int}))
    _, gone, _ = deliver(rm.read(save("2.csv", "k,v\na,bad\nb,1\n"), types={"v": int}), job={"rejects": "bad.csv"})
    assert gone["k"].to_list() == ["c"]


@pytest.mark.parametrize(
    ("text", "before"), [("k,v\na\nb,1\n", ()), ("k,v\nA,bad\nb,1\n", (AS_NUMBER, pl.col("k").str.to_lowercase()))]
)
def test_a_rejected_row_whose_key_cannot_be_read_stops_all_deletes(text, before):
    deliver(save("1.csv", "k,v\na,1\nb,1\nc,1\n"), before=before)
    _, gone, report = deliver(save("2.csv", text), before=before, job={"rejects": "bad.csv"})
    assert gone.height == 0
    assert "No keys were deleted" in report.notices[0]
    assert verdicts("1.csv", before=before) == ["same"] * 3


@pytest.mark.parametrize("options", [{"dry_run": True}, {"job": {"limit": 5}}, {"job": {"sample": 1}}])
def test_dry_or_partial_run_leaves_state_and_only_dry_run_reports_deletes(options):
    deliver(feed(a="1"), **options)
    assert not Path("state").exists()
    deliver(feed(a="1", b="1"))
    before = snapshot("state")
    rows, gone, _ = deliver(feed(a="2"), **options)
    assert (rows["_change"].to_list(), gone.height, snapshot("state")) == (
        ["changed"],
        int("dry_run" in options),
        before,
    )


def test_a_second_run_on_one_state_is_refused():
    with State(Path("state")), pytest.raises(rm.StateError, match="in use by another run"):
        deliver(feed(a="1"))


def test_a_feed_saved_another_way_shows_no_changes():
    deliver(save("1.csv", "k,a,b\n1,,x\n,y,z\n"))
    rows, _, report = deliver(save("2.csv", '"B";"a";"K"\r\n"x";"";"1"\r\n"z";"y";""\r\n'))
    assert (rows["_change"].to_list(), report.notices) == (["same"] * 2, [])
    assert verdicts(save("3.csv", "k,a,b\n1,,x\n,y,other\n")) == ["same", "changed"]


def test_added_and_dropped_columns():
    deliver(save("1.csv", "k,a,b\n1,x,x\n2,x,x\n3,x,x\n"))
    rows, gone, report = deliver(save("2.csv", "k,a,c\n1,x,y\n2,y,y\n"), old=True, schema_drift="ignore")
    assert rows.select("_change", "_old_a", "_old_c").rows() == [("same", "x", None), ("changed", "x", None)]
    assert gone.to_dicts() == [{"k": "3", "a": "x", "b": "x"}]
    assert len(report.notices) == 1
    rows, _, report = deliver(save("3.csv", "k,a,c\n1,x,z\n2,y,y\n"))
    assert (rows["_changed_columns"].to_list(), report.notices) == ([["c"], []], [])


def test_a_column_that_gets_a_type_is_compared_by_value():
    deliver(save("in.csv", "k,v\na,1.50\nb,2\n"))
    assert verdicts(rm.read(save("2.csv", "k,v\na,1.50\nb,3\n"), types={"v": float})) == ["same", "changed"]
    with pytest.raises(rm.JobError, match=r"List\(Int64\) in this delivery but String in the state"):
        deliver([{"k": [1], "v": 1.0}])
    with pytest.raises(rm.JobError, match="keyed on"):
        deliver("in.csv", key="v")


@pytest.mark.parametrize("order", [1, -1])
def test_a_feed_that_goes_through_a_workbook_shows_no_changes(order):
    text = 'k,day,price,ok,note\n1,2024-01-02,1.50,TRUE,"a\nb"\n20,2024-01-03,2,FALSE,\n'
    types = {"k": int, "day": "date", "price": float, "ok": bool}
    rm.Pusher().always("in.xlsx").push(rm.read(save("in.csv", text), types=types))
    first, *others = ["in.csv", save("crlf.csv", text.replace("\n", "\r\n")), "in.xlsx"][::order]
    deliver(first, key=["k", "day"])
    for again in [*others, first]:
        assert deliver(again, key=["k", "day"])[0]["_change"].to_list() == ["same", "same"]


def test_text_that_a_stored_key_cannot_spell_is_refused():
    deliver([{"k": 42}])
    with pytest.raises(rm.JobError, match="has the text '0042'"):
        deliver(save("in.csv", "k\n0042\n"))


def test_ignored_columns():
    deliver([{"k": 1, "a": 1, "b": 1}])
    rows, _, _ = deliver([{"k": 1, "a": 2, "b": 2}], ignore="b")
    assert rows["_changed_columns"].to_list() == [["a"]]
    assert verdicts([{"k": 1, "a": 2, "b": 3}], ignore=["b"]) == ["same"]
    with pytest.raises(rm.JobError, match=r"no column 'bb'\. Did you mean 'b'"):
        deliver([{"k": 1, "a": 2, "b": 3}], ignore="bb")
    assert deliver([{"k": 2, "a": 0, "b": 0}])[1].rows() == [(1, 2, 3)]


def test_state_does_not_depend_on_the_hash_seed():
    for seed in "12":
        program = command("changes", save(f"{seed}.csv", "k,v\na,1\nb,2\n"), "--key", "k", "--state", "s", "-o", "out")
        subprocess.run([sys.executable, "-c", program], env=os.environ | {"PYTHONHASHSEED": seed}, check=True)
    assert csv_rows("out/new.csv") == csv_rows("out/changed.csv") == csv_rows("out/deleted.csv") == []


def flip_a_byte(path):
    data, status = bytearray(path.read_bytes()), path.stat()
    data[len(data) // 2] ^= 1
    path.write_bytes(data)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize("harm", [Path.unlink, lambda path: path.write_bytes(b""), flip_a_byte])
def test_damaged_state_is_never_taken_for_empty(harm):
    for number in range(4):
        deliver(feed(a="1"), state=f"state{number}")
        harm(sorted(Path(f"state{number}").iterdir())[number])
        with pytest.raises(rm.StateError, match="damaged"):
            deliver(feed(a="1"), state=f"state{number}")


def test_state_of_an_unknown_version():
    deliver(feed(a="1"))
    manifest = Path("state/manifest.json")
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 99}))
    with pytest.raises(rm.StateError, match="format version 99"):
        deliver(feed(a="1"))


def test_columns_of_any_type():
    def rows(last):
        return pl.DataFrame(
            {
                "k": pl.Series(["a", "b"], dtype=pl.Categorical),
                "j": [[1, None], None],
                "f": [float("nan"), -0.0],
                "big": pl.Series([1 << 100, 1], dtype=pl.Int128),
                "s": [{"x": [1]}, {"x": [last]}],
            }
        )

    deliver(rows(1), key=["k", "j"])
    found, _, _ = deliver(rows(2), key=["j", "k"], old=True)
    assert found["_changed_columns"].to_list() == [[], ["s"]]
    assert found["_old_big"].to_list() == [1 << 100, 1]
    assert deliver(rows(2).head(1), key=["k", "j"])[1].equals(rows(2).tail(1))


deliveries = st.lists(
    st.dictionaries(st.sampled_from("abcdefghijkl"), st.sampled_from(["1", "2", "bad", None])), min_size=1, max_size=7
)


@pytest.mark.slow
@given(deliveries, st.sampled_from([1, 5, None]), st.booleans())
@settings(max_examples=60)
def test_any_history_equals_a_dict(tmp_path_factory, history, batch_rows, hashes_collide):
    state, stored = tmp_path_factory.mktemp("state"), {}
    with pytest.MonkeyPatch.context() as patch:
        if hashes_collide:
            real = hashing.hash_rows
            patch.setattr(hashing, "hash_rows", lambda *given: real(*given) & np.uint64(1 << 63))
        for values in history:
            job = {"batch_rows": batch_rows, "rejects": rm.collect()}
            rows, gone, _ = deliver(feed(**values), AS_NUMBER, job=job, state=state, old=True)
            accepted = {key: value for key, value in values.items() if value != "bad"}
            assert rows.select("k", "_change", "_old_v").rows() == [
                (key, "new" if key not in stored else "same" if stored[key] == value else "changed", stored.get(key))
                for key, value in accepted.items()
            ]
            assert sorted(gone.rows()) == sorted(pair for pair in stored.items() if pair[0] not in values)
            stored = {key: value for key, value in stored.items() if key in values} | accepted
            assert json.loads((state / "manifest.json").read_text())["content"]["size"] == len(stored)


@pytest.mark.slow
def test_a_commit_costs_what_changed_and_segments_stay_few():
    rows = pl.DataFrame({"k": range(700_000), "v": 0})
    deliver(rows)
    first = set(Path("state").iterdir())
    for day in range(1, 13):
        rows = rows.with_columns(v=pl.when(pl.col("k") % 1000 == day).then(day).otherwise("v"))
        assert deliver(rows)[2].steps[0].counts["changed"] == 700
    assert sum(path.stat().st_size for path in set(Path("state").iterdir()) - first) < 1_000_000
    assert len(json.loads(Path("state/manifest.json").read_text())["content"]["segments"]) <= 4
