"""What a release has stored must open, whole, in every later one. The folders under formats/ are never made again."""

import shutil
from datetime import date
from pathlib import Path

import pytest

import rowmill as rm
from rowmill.engine.checkpoint import Checkpoint
from rowmill.storage.state import State
from tests.helpers import csv_rows, save
from tests.kafka.fixtures import Topic


@pytest.fixture(autouse=True)
def stored(working_directory):
    shutil.copytree(Path(__file__).parent / "formats" / "1", working_directory, dirs_exist_ok=True)


def test_feed_state():
    rows, gone = rm.collect(), rm.collect()
    delivery = [{"k": f"key number {number:03}", "v": number} for number in range(1, 20)]
    rm.Pusher().always(rm.changes("feed", "k", deleted=gone, old=True), rows).push(delivery)
    assert [row for row in rows.frame.select("v", "_change", "_old_v").rows() if row[1] != "same"] == [
        (3, "changed", -3),
        (19, "new", None),
    ]
    assert gone.frame.rows() == [("key number 000", 0)]


def test_feed_state_becomes_first_version_of_history():
    history = rm.History("feed")
    migrated = history.read_as_of(1).collect().sort("k")
    assert migrated.equals(rm.KeyMap("feed").frame.sort("k"))
    assert history.list_versions().select("version", "new", "rows").rows() == [(1, 19, 19)]
    rm.Pusher().always(rm.changes("feed", "k")).push(migrated.with_columns(v=7).tail(18))
    assert history.list_versions().select("changed", "deleted").row(-1) == (17, 1)
    assert history.read_as_of(1).collect().sort("k").equals(migrated)
    history.rollback(1)
    assert rm.KeyMap("feed").frame.sort("k").equals(migrated)


def test_key_map():
    found = rm.collect()
    rm.Pusher().always(rm.KeyMap("map").get(), found).push({"n": n, "day": date(2024, 1, 2)} for n in range(20))
    assert found.frame["names"].to_list() == [*([f"a{n}"] for n in range(19)), None]


@pytest.mark.parametrize("method", ["tree", "scan", "bnlj", "zknn", "quick-zknn"])
def test_reference(method):
    found = rm.collect()
    rm.Pusher().always(rm.nearest(rm.Reference.open("reference"), k=2, method=method), found).push(
        [{"x": 41.25, "y": 0}]
    )
    assert found.frame.select("ref_name", "knn_distance").rows() == [("p41", 0.25), ("p42", 0.75)]


def test_checkpoint_of_a_stream(broker):
    topic = Topic(broker, "stored-sample").create().produce({"n": n, "tags": ["a"]} for n in range(5))
    # The broker gives each topic a random id, so the sample is told this one's.
    rm.Pusher().always("other.csv").push(topic.url, checkpoint="other")
    with State(Path("stream/checkpoint")) as state, State(Path("other")) as other:
        checkpoint = Checkpoint.of(state, dry_run=False)
        checkpoint.position["id"] = Checkpoint.of(other, dry_run=False).position["id"]
        checkpoint.save(state)
    assert (
        rm.Pusher().always(rm.row_number(), "stream/out.csv").push(topic.url, checkpoint="stream/checkpoint").rows == 2
    )
    assert [(row["n"], row["row"]) for row in csv_rows("stream/out.csv")] == [(f"{n}", f"{n + 1}") for n in range(5)]


def test_checkpoint_of_a_job_on_files():
    """Its saved rows are for the input that it was made on, so another input starts again."""
    report = rm.Pusher().always("out.csv").push(save("in.csv", "k\n1\n"), checkpoint="progress")
    assert "starts again" in report.notices[0]
    assert csv_rows("out.csv") == [{"k": "1"}]


def test_history_of_a_numbered_output():
    rm.Pusher().always("series/part{###}.csv").push([{"n": 3}])
    assert sorted(path.name for path in Path("series").glob("*.csv")) == ["part001.csv", "part003.csv"]


def test_commit_that_a_crash_left_pending():
    assert rm.KeyMap("pending").frame.rows() == [("a", 1)]
