"""What format version 1 recorded about deliveries is still recognised. The fixture is never generated again.

That version identified a delivery by the SHA-256 of a text with absolute paths. The fixture has each text, so the
test can put the digest for its own directory into the stored files.
"""

import hashlib
import json
import os
import shutil
import zlib
from pathlib import Path

import polars as pl
import pytest

import rowmill as rm
from tests.databases import SqliteClient
from tests.helpers import csv_rows, save, snapshot

MODIFIED_SECONDS = 1_700_000_000
WEDNESDAY = "id,price\na,5\nb,9\nd,4\n"


@pytest.fixture(autouse=True)
def stored_deliveries(working_directory):
    shutil.copytree(Path(__file__).parent / "formats" / "1-deliveries", working_directory, dirs_exist_ok=True)
    for name in ("monday.csv", "tuesday.csv"):
        os.utime(name, (MODIFIED_SECONDS, MODIFIED_SECONDS))
    for old_digest, description in json.loads(Path("descriptions.json").read_text()).items():
        digest = hashlib.sha256(
            description.replace("<directory>", str(working_directory.resolve())).encode()
        ).hexdigest()
        SqliteClient("events.db").run(f"UPDATE rowmill_commits SET mark = '{digest}' WHERE mark = '{old_digest}'")
        for path in working_directory.glob("*/manifest.json"):
            body = json.loads(path.read_text().replace(old_digest, digest))
            del body["format_version"], body["crc32"]
            checksum = zlib.crc32(json.dumps(body, sort_keys=True).encode())
            path.write_text(json.dumps({"format_version": 1, "crc32": checksum, **body}))


def create_feed_job():
    table = rm.write("mirror.db", ["id", "price"], table="feed", key="id")
    job = rm.Pusher().always(rm.changes("state", key="id", deleted=table))
    return job.only_if(pl.col("_change") != "same", table, "changes.csv")


def download_again(name):
    return save(name, Path(name).read_text())


def test_state_recognises_last_delivery_and_adopts_mirror():
    before = snapshot("state"), csv_rows("changes.csv")
    assert create_feed_job().push(download_again("tuesday.csv")).already_applied
    assert (snapshot("state"), csv_rows("changes.csv")) == before
    reports = [create_feed_job().push(save("wednesday.csv", WEDNESDAY)) for _ in range(2)]
    assert [(report.version, report.already_applied) for report in reports] == [(2, False), (2, True)]
    assert [row["id"] for row in csv_rows("changes.csv")] == ["a"]
    assert SqliteClient("mirror.db").rows("SELECT * FROM feed ORDER BY id") == [("a", "5"), ("b", "9"), ("d", "4")]


def test_newer_file_that_differs_only_in_bad_row_is_new_delivery():
    save("wednesday.csv", Path("tuesday.csv").read_text() + "e,1,surplus\n")
    os.utime("state/manifest.json", (MODIFIED_SECONDS, MODIFIED_SECONDS))
    report = rm.Pusher(rejects="bad.csv").always(rm.changes("state", key="id")).push("wednesday.csv")
    assert (report.version, len(csv_rows("bad.csv"))) == (2, 1)


def test_state_refuses_mirror_that_was_dropped_before_upgrade():
    SqliteClient("mirror.db").run("DROP TABLE feed")
    with pytest.raises(rm.OutputError, match="full_refresh"):
        create_feed_job().push(save("wednesday.csv", WEDNESDAY))


def test_key_map_recognises_last_delivery():
    counts = rm.KeyMap("counts", key="id", value="count")
    job = rm.Pusher().always(counts.add(1))
    assert job.push("tuesday.csv").already_applied
    assert dict(counts.frame.rows()) == {"a": 2, "b": 2, "c": 1, "d": 1}
    for _ in range(2):
        job.push(save("wednesday.csv", WEDNESDAY))
    assert dict(counts.frame.rows()) == {"a": 3, "b": 3, "c": 1, "d": 2}


def test_key_map_refuses_to_guess_for_job_with_function():
    counts = rm.KeyMap("counts", key="id", value="count")
    job = rm.Pusher().always(rm.map_rows(lambda row: row), counts.add(1))
    with pytest.raises(rm.OutputError, match="depends on the Python version"):
        job.push("tuesday.csv")
    assert job.push("tuesday.csv", on_repeat="skip").already_applied
    assert counts.lookup("a")["count"] == 2


@pytest.mark.parametrize("steps", [(), (rm.map_rows(lambda row: row),)], ids=["same_job", "other_digest"])
def test_appended_file_recognises_last_delivery(steps):
    job = rm.Pusher().always(*steps, rm.write("log.csv", append=True))
    assert [job.push("tuesday.csv").already_applied for _ in range(2)] == [True, True]
    job.push(save("wednesday.csv", WEDNESDAY))
    assert [row["price"] for row in csv_rows("log.csv")] == list("123194594")


def test_appended_file_and_table_recognise_earlier_deliveries():
    for output in (rm.write("log.csv", append=True), rm.write("events.db", table="events")):
        job = rm.Pusher().always(output)
        job.push(save("wednesday.csv", WEDNESDAY))
        assert job.push("monday.csv").already_applied
    assert len(csv_rows("log.csv")) == len(SqliteClient("events.db").rows("SELECT * FROM events")) == 9


def test_numbered_output_keeps_number_of_last_delivery():
    assert rm.Pusher().always("part{#}.csv").push("tuesday.csv").already_applied
    assert sorted(map(str, Path().glob("part*"))) == ["part1.csv", "part2.csv"]
