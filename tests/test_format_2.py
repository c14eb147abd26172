"""Format version 2 opens in every later release, with the same delivery ids. The fixture is never generated again."""

import shutil
from pathlib import Path

import polars as pl
import pytest

import rowmill as rm
from tests.databases import SqliteClient
from tests.helpers import csv_rows


@pytest.fixture(autouse=True)
def stored_deliveries(working_directory):
    shutil.copytree(Path(__file__).parent / "formats" / "2", working_directory, dirs_exist_ok=True)


def test_history_has_every_version_that_was_not_pruned():
    history = rm.History("state")
    assert history.list_versions()["version"].to_list() == [2, 3, 4]
    for number in (2, 3, 4):
        expected = pl.read_csv(f"{number}.csv", infer_schema=False)
        assert history.read_as_of(number).sort("id").collect().equals(expected)
    assert history.read_scd2("a").collect()["price"].to_list() == ["2", "3"]


def test_state_and_mirror_recognise_last_delivery():
    table = rm.write("mirror.db", ["id", "price"], table="feed", key="id")
    job = rm.Pusher().always(rm.changes("state", key="id", deleted=table))
    report = job.only_if(pl.col("_change") != "same", table, "changes.csv").push("4.csv")
    assert (report.already_applied, report.version) == (True, 4)
    assert [row["id"] for row in csv_rows("changes.csv")] == ["a"]


def test_key_map_and_outputs_recognise_their_deliveries():
    counts = rm.KeyMap("counts", key="id", value="count")
    accumulating = [counts.add(1), rm.write("log.csv", "id", append=True), rm.write("events.db", "id", table="events")]
    assert rm.Pusher().always(*accumulating, "part{#}.csv").push("4.csv").already_applied
    assert rm.Pusher().always(*accumulating).push("1.csv").already_applied
    assert counts.lookup("a")["count"] == 4
    assert len(csv_rows("log.csv")) == len(SqliteClient("events.db").rows("SELECT * FROM events")) == 12
    assert not Path("part5.csv").exists()
