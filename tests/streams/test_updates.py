"""`changes(mode="updates")` against a loop over a dict."""

import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rowmill as rm
from rowmill.engine import follow
from tests.helpers import csv_rows, save
from tests.streams.log import Log, Tombstone

pytestmark = pytest.mark.usefixtures("working_directory")
SCHEMA = {"k": pl.String, "v": pl.Int64, "t": pl.String}
keys = st.sampled_from("aaabbcd")
row = st.fixed_dictionaries({"k": keys, "v": st.sampled_from([1, 2, None]), "t": st.sampled_from(["1", "1", "2", "x"])})
messages = st.lists(st.one_of(row, row, row, keys.map(Tombstone)), min_size=1, max_size=20)


@pytest.fixture(autouse=True)
def _quickly(monkeypatch):
    monkeypatch.setattr(follow, "_PAUSE_SECONDS", 0)
    monkeypatch.setattr(follow, "_CAREFUL_COMMITS", 1)


def one_by_one(messages, can_reject, skipped):
    """What the job writes, with its deletes in their place, and the state that it leaves."""
    state, written = {}, []
    for message in messages:
        if isinstance(message, Tombstone):
            if (gone := state.pop(message.key, None)) is not None:
                written.append(gone | {"_change": None, "_changed_columns": None, "_old_v": None})
        elif message["v"] != skipped and not (can_reject and message["t"] == "x"):
            old = state.get(message["k"])
            differing = [name for name in ("v", "t") if old and old[name] != message[name]]
            change = "new" if old is None else "changed" if differing else "same"
            written.append(message | {"_change": change, "_changed_columns": differing, "_old_v": old and old["v"]})
            state[message["k"]] = message
    return written, state


@pytest.mark.slow
@pytest.mark.parametrize("can_reject", [False, True])
@pytest.mark.parametrize("checkpoint", [None, "checkpoint"])
@given(messages, st.sampled_from([1, 2, 5, None]), st.sampled_from([0, 2]), st.integers(0, 20))
@settings(max_examples=40)
def test_random_updates(can_reject, checkpoint, messages, batch_rows, skipped, restart):
    with tempfile.TemporaryDirectory() as folder:
        out, written = rm.collect(["k", "v", "t"]), []
        labels = rm.collect(["_change", "_changed_columns", "_old_v"])
        job = (
            rm.Pusher(batch_rows=batch_rows, rejects=rm.collect() if can_reject else None)
            .only_if(pl.col("v") == skipped, rm.stop())
            .always(rm.changes(Path(folder, "state"), "k", deleted=out, old=True))
            .always(*[pl.col("t").cast(pl.Int64).alias("n")] * can_reject, out, labels)
        )
        found = []
        for part in (messages[:restart], messages if checkpoint else messages[restart:]):
            options = {"checkpoint": checkpoint and Path(folder, checkpoint), "commit_seconds": 0}
            if job.push(Log(part, SCHEMA, burst=7), **options).rows:
                written += out.frame.to_dicts()
                found += labels.frame.to_dicts()
        expected, state = one_by_one(messages, can_reject, skipped)
        assert written == [{name: row[name] for name in SCHEMA} for row in expected]
        assert found == [{name: row[name] for name in labels.columns} for row in expected if row["_change"]]
        stored = rm.KeyMap(Path(folder, "state"))
        assert {row["k"]: row for row in stored.frame.to_dicts()} == state
        assert len(stored) == len(state)


@given(messages, st.sampled_from([1, 3, 20]))
@settings(max_examples=15)
def test_a_keyed_table_mirrors_the_state_however_many_updates_a_commit_has(messages, burst):
    with tempfile.TemporaryDirectory() as folder:
        table = rm.write(Path(folder, "mirror.sqlite"), table="mirror", key="k", columns=["k", "v", "copy"])
        rm.Pusher().always(
            rm.changes(Path(folder, "state"), "k", deleted=table),
            pl.lit([1, 2]).alias("copy"),
            rm.explode("copy"),
            table,
        ).push(Log(messages, SCHEMA, burst), checkpoint=Path(folder, "checkpoint"), commit_seconds=0)
        with closing(sqlite3.connect(Path(folder, "mirror.sqlite"))) as database:
            found = database.execute("SELECT k, v, copy FROM mirror ORDER BY k, copy").fetchall()
    state = one_by_one(messages, False, 0)[1]
    assert found == [(key, state[key]["v"], copy) for key in sorted(state) for copy in (1, 2)]


def changed(data, key="k", rejects=None, **options):
    out = rm.collect()
    rm.Pusher(rejects=rejects).always(rm.changes("state", key, **options), out).push(data)
    return out.frame


def test_files_of_updates_delete_nothing_and_share_their_state_with_snapshots():
    changed(save("all.csv", "k,v\na,1\nb,2\nc,3\n"))
    assert changed(save("some.csv", 'K,v\na,5\na,6\nb," 2"\nd,1\n'), mode="updates")["_change"].to_list() == [
        "changed",
        "changed",
        "same",
        "new",
    ]
    assert changed(save("next.csv", "k,v\na,6\nb,2\nd,1\n"), deleted="gone.csv")["_change"].to_list() == ["same"] * 3
    assert csv_rows("gone.csv") == [{"k": "c", "v": "3"}]


def test_columns_that_come_go_and_widen_lose_no_stored_value():
    changed([{"k": 1, "v": 1, "note": "kept"}, {"k": 2, "v": 2, "note": "x"}], mode="updates")
    second = changed([{"k": 2, "v": 2.0, "w": None}, {"k": 2, "v": 2.5, "w": "z"}], mode="updates")
    assert second["_changed_columns"].to_list() == [["note"], ["v", "w"]]
    assert changed([{"k": 2, "v": 2}], mode="updates")["_changed_columns"].to_list() == [["v", "w"]]
    assert rm.KeyMap("state").lookup(1) == {"k": 1, "v": 1.0, "note": "kept", "w": None}


def test_keys_alone():
    log = Log([{"k": "a"}, {"k": "a"}, Tombstone("a"), {"k": "a"}], {"k": pl.String})
    assert changed(log)["_change"].to_list() == ["new", "same", "new"]


@pytest.mark.parametrize(
    ("key", "spelled"),
    [("id", "7"), ("id", '"7"'), ("id", '{"ID": 7}'), ("kind", "a"), (["kind", "id"], '{"id": 7, "kind": "a"}')],
)
def test_the_spellings_of_a_tombstone(key, spelled):
    messages = [{"id": 7, "kind": "a"}, {"id": 8, "kind": "b"}, Tombstone(spelled)]
    changed(Log(messages, {"id": pl.Int64, "kind": pl.String}), key)
    assert rm.KeyMap("state").frame["id"].to_list() == [8]


@pytest.mark.parametrize("spelled", [None, "seven", '{"other": 7}'])
def test_a_tombstone_that_names_no_key_is_a_bad_row(spelled):
    log = Log([{"k": 7}, Tombstone(spelled), {"k": 7}], {"k": pl.Int64})
    with pytest.raises(rm.BadRowError, match="record 2: the message is a tombstone"):
        changed(log)
    assert changed(log, rejects="bad.csv")["_change"].to_list() == ["new", "same"]
    assert [row["record"] for row in csv_rows("bad.csv")] == ["2"]


def test_a_reject_that_comes_too_late_to_hold_back_ends_the_run_rather_than_spoil_the_state():
    def check(row):
        return {"ratio": 1 / row["v"]}

    def push(rows, **options):
        out = rm.collect()
        steps = rm.changes("state", "k", mode="updates"), rm.map_rows(check, keep=True, **options), out
        rm.Pusher(rejects=rm.collect()).always(*steps).push(rows)
        return out.frame["_change"].to_list()

    assert push([{"k": "a", "v": 1}, {"k": "a", "v": 2}, {"k": "a", "v": 0}]) == ["new", "changed"]
    rows = [{"k": "a", "v": 0}, {"k": "a", "v": 2}]
    with pytest.raises(rm.JobError, match="returns="):
        push(rows)
    assert push(rows, returns={"ratio": float}) == ["same"]


@pytest.mark.parametrize("checkpoint", [None, "checkpoint"])
def test_a_rejected_row_and_its_correction_among_the_rows_that_give_a_function_its_types(checkpoint):
    out = rm.collect()
    steps = rm.changes("state", "k"), rm.map_rows(lambda row: {"ratio": 1 / row["v"]}, keep=True), out
    log = Log([{"k": "a", "v": 0}, {"k": "a", "v": 2}], {"k": pl.String, "v": pl.Int64})
    report = rm.Pusher(rejects="bad.csv").always(*steps).push(log, checkpoint=checkpoint)
    assert out.frame.select("_change", "ratio").rows() == [("new", 0.5)]
    assert (report.rows, report.rejects, len(csv_rows("bad.csv"))) == (2, 1, 1)


def test_a_snapshot_refuses_a_tombstone():
    with pytest.raises(rm.BadRowError, match="a snapshot cannot have"):
        changed(Log([{"k": "a"}, Tombstone("a")], {"k": pl.String}), mode="snapshot")


def test_a_limit_moves_neither_the_state_nor_a_checkpoint():
    job = rm.Pusher(limit=1).always(rm.changes("state", "k"))
    log = Log([{"k": "a"}, {"k": "b"}], {"k": pl.String})
    assert job.push(log).rows == 1
    assert not Path("state").exists()
    with pytest.raises(rm.JobError, match="dry_run"):
        job.push(log, checkpoint="checkpoint")
