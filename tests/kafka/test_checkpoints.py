"""A topic read by one copy of a job, whose checkpoint holds the position."""

import shutil
import time
from pathlib import Path

import polars as pl
import pytest

import rowmill as rm
from rowmill.connectors.kafka import cluster, feed
from tests.helpers import csv_rows, rows_of
from tests.kafka.fixtures import eventually
from tests.kafka.jobs import following, numbers

pytestmark = pytest.mark.usefixtures("working_directory")
TO_FILE = rm.Pusher().always(rm.write("out.jsonl"))


@pytest.fixture(autouse=True)
def _look_often(monkeypatch):
    monkeypatch.setattr(feed, "_LOOK_SECONDS", 0.1)


def catch_up(topic, job=TO_FILE, checkpoint="checkpoint", **options):
    return job.push(rm.read(topic.url, **options), checkpoint=checkpoint)


def written(name="out.jsonl"):
    return rows_of(name) if Path(name).exists() else []


def test_the_position_passes_markers_aborted_messages_and_tombstones(topic):
    topic.produce(numbers(0, 2), transaction="commit").produce([None], keys=["k"])
    topic.produce(numbers(90, 95), transaction="abort")
    with following(TO_FILE, topic, group=topic.name) as job:
        job.until(lambda: topic.group_offsets(topic.name) == {0: 10})
        topic.produce(numbers(2, 3), transaction="commit")
        job.until(lambda: topic.group_offsets(topic.name) == {0: 12})
    topic.trim(12)
    catch_up(topic.produce(numbers(3, 4)), group=topic.name)
    assert written() == numbers(0, 4)


def test_a_tombstone_deletes_a_binary_key(topic):
    topic.produce([{"n": 1}, {"n": 2}, None], keys=[b"\xff\x00", b"\\xff\x00", b"\xff\x00"])
    job = rm.Pusher().always(rm.changes("state", key="_key", deleted=(deleted := rm.collect())))
    catch_up(topic, job, metadata="key", types={"_key": pl.Binary})
    assert deleted.frame.select("_key", "n").rows() == [(b"\xff\x00", 1)]


def test_the_position_passes_what_compaction_removed(new_topic):
    topic = new_topic(cleanup_policy="compact", segment_ms=1, min_cleanable_dirty_ratio=0)
    for n in range(4):
        topic.produce([{"n": -1}, {"n": n}], keys=[str(n)] * 2)
    eventually(lambda: len(topic.messages()) <= 5)
    catch_up(topic, group=topic.name)
    assert [row for row in written() if row["n"] >= 0] == numbers(0, 4)
    assert topic.group_offsets(topic.name) == {0: 8}


def test_the_checkpoint_is_the_truth_and_not_the_group(topic):
    catch_up(topic.produce(numbers(0, 3)), group=topic.name)
    topic.produce(numbers(3, 6))
    with topic.consumer(topic.name) as other:
        other.commit(offsets=[topic.client.TopicPartition(topic.name, 0, 5)], asynchronous=False)
    assert "2 offsets ahead" in catch_up(topic, group=topic.name).notices[0]
    assert written() == numbers(0, 6)


def test_a_dry_run_leaves_no_offsets_and_fences_nothing(topic):
    topic.produce(numbers(0, 3))
    with following(TO_FILE, topic) as job:
        job.until(written)
        stored = Path("checkpoint/manifest.json").read_bytes()
        Path("copy").mkdir()
        Path("copy/manifest.json").write_bytes(stored)
        topic.produce(numbers(3, 4))
        assert rm.Pusher().push(rm.read(topic.url, group=topic.name), checkpoint="copy", dry_run=True).rows == 1
        topic.produce(numbers(4, 5))
        job.until(lambda: len(written()) == 5)
    assert topic.group_offsets(topic.name) == {}


def test_an_offset_that_retention_removed_is_an_error_naming_the_gap(topic):
    catch_up(topic.produce(numbers(0, 3)))
    topic.produce(numbers(3, 10)).trim(7)
    with pytest.raises(rm.InputError, match="partition 0: offsets 3 to 6 were removed"):
        catch_up(topic)
    assert "offsets 3 to 6" in catch_up(topic, start="after-gap").notices[0]
    assert written() == numbers(0, 3) + numbers(7, 10)


def test_retention_that_overtakes_a_running_job_is_an_error(topic):
    for start in range(0, 3000, 100):
        topic.produce([row | {"pad": "x" * 100} for row in numbers(start, start + 100)])
    pending = [2990]

    def overtake(rows):
        if pending:
            topic.trim(pending.pop())
        return rows

    job = rm.Pusher(batch_rows=10).always(rm.map_batches(overtake), rm.write("out.jsonl"))
    settings = {"queued.min.messages": 1, "max.partition.fetch.bytes": 1000}
    with pytest.raises(rm.InputError, match=r"offsets \d+ to 2989 were removed"):
        catch_up(topic, job, settings=settings)


def test_another_topic_or_one_made_anew_is_an_error(topic, new_topic):
    with following(TO_FILE, topic.produce(numbers(0, 3))) as job:
        job.until(written)
        topic.delete()
        topic.create().produce(numbers(10, 20))
        with pytest.raises(rm.InputError, match="was deleted while"):
            job.until(lambda: False)
    with pytest.raises(rm.JobError, match=f"The checkpoint is for topic '{topic.name}'"):
        catch_up(new_topic())
    with pytest.raises(rm.InputError, match="deleted and created again"):
        catch_up(topic)
    catch_up(topic, start="after-gap")
    assert written() == numbers(0, 3) + numbers(10, 20)


def test_partitions_added_later_are_read_from_their_start(topic):
    topic.produce(numbers(90, 99))
    with following(TO_FILE, topic, start="latest", group=topic.name) as job:
        job.until(lambda: topic.group_offsets(topic.name) == {0: 9})
        topic.grow(2)
        time.sleep(0.2)
        topic.produce(numbers(0, 2), partition=1)
        job.until(written)
    topic.grow(3)
    catch_up(topic.produce(numbers(2, 4), partition=2), start="latest")
    assert written() == numbers(0, 4)


def test_latest_is_where_the_first_run_began_even_if_it_never_committed(topic):
    with following(TO_FILE, topic.produce(numbers(90, 99)), start="latest", group=topic.name) as job:
        job.until(lambda: topic.group_offsets(topic.name))
    assert job.report.commits == 0
    catch_up(topic.produce(numbers(0, 2)), start="latest", group=topic.name)
    assert written() == numbers(0, 2)


def test_columns_are_kept_and_a_later_field_is_never_dropped_silently(topic):
    job = rm.Pusher(rejects="rejects.csv").always(rm.write("out.jsonl"))
    with following(job, topic) as running:
        topic.produce(["junk", None], keys="ab").produce([{"a": 1, "b": None}])
        running.until(written)
    catch_up(topic.produce([{"a": 2, "c": 5}, {"a": "2"}, {"b": "x"}]), job)
    assert written() == [{"a": 1, "b": None}, {"a": None, "b": "x"}]
    _, unknown, text = csv_rows("rejects.csv")
    assert "the field 'c' was not in the messages" in unknown["cause"]
    assert "'a' is String here, but Int64" in text["cause"]
    catch_up(topic.produce([{"a": 2.5, "c": 5}]), job, types={"a": float, "c": int})
    assert written()[-1] == {"a": 2.5, "b": None, "c": 5}


@pytest.mark.parametrize("is_shared", [False, True])
def test_types_widen_as_the_topic_grows(topic, new_topic, is_shared):
    target, rows = new_topic(), [{"lat": 48, "v": None}, {"lat": 48.5, "v": None}, {"lat": 1, "v": [1, 2]}]
    job = rm.Pusher().always(rm.write(target.url), *[rm.write("out.jsonl")] * (not is_shared))
    with following(job, topic.produce(rows[:1])) as running:
        running.until(target.rows)
        topic.produce([rows[0], *rows[1:]])
        running.until(lambda: len(target.rows()) >= 4)
    catch_up(topic.produce(rows), job)
    assert target.rows() == rows[:1] + rows * 2


def test_a_job_that_waits_for_its_columns_says_so_and_can_be_stopped(topic, caplog):
    with following(TO_FILE, topic.produce(["1.5 2.5"])) as job:
        job.until(lambda: "give format=" in caplog.text)
    assert job.report.rows == 0
    assert "give format=" in catch_up(topic, metadata="key").notices[0]
    with following(TO_FILE, topic, sep=" ", names=["lat", "lon"]) as job:
        job.until(written)
    assert written() == [{"lat": "1.5", "lon": "2.5"}]


@pytest.mark.parametrize("to_topic", [False, True])
def test_a_newer_copy_fences_the_older(topic, new_topic, to_topic):
    target = new_topic()
    jobs = [rm.Pusher().always(rm.write(f"{n}/out.jsonl"), *[rm.write(target.url)] * to_topic) for n in ("old", "new")]
    with following(jobs[0], topic.produce(numbers(0, 3)), "old/checkpoint", group=topic.name) as older:
        older.until(lambda: topic.group_offsets(topic.name) == {0: 3})
        shutil.copytree("old", "new")
        with following(jobs[1], topic, "new/checkpoint") as newer:
            with pytest.raises(rm.StateError, match="A newer copy of this job has taken over"):
                older.until(lambda: False)
            topic.produce(numbers(3, 6))
            newer.until(lambda: len(written("new/out.jsonl")) == 6)
        assert newer.report.rows == 3
    assert written("old/out.jsonl") == numbers(0, 3)
    assert target.rows() == numbers(0, 6) * to_topic


def test_an_older_copy_in_mid_commit_does_not_fence_back(topic, new_topic):
    target, pending = new_topic(), [True]

    def be_overtaken(rows):
        if rows["n"].max() == 5 and pending and pending.pop():
            shutil.copytree("old", "new")
            catch_up(topic, job("new"), "new/checkpoint")
        return rows

    def job(folder):
        return rm.Pusher().always(rm.map_batches(be_overtaken), rm.write(f"{folder}/out.jsonl"), rm.write(target.url))

    with following(job("old"), topic.produce(numbers(0, 3)), "old/checkpoint", commit_seconds=0.3) as older:
        older.until(lambda: written("old/out.jsonl"))
        topic.produce(numbers(3, 6))
        with pytest.raises(rm.StateError, match="A newer copy"):
            older.until(lambda: False)
    assert target.rows() == written("new/out.jsonl") == numbers(0, 6)


@pytest.mark.parametrize("is_shared", [False, True])
def test_the_job_waits_for_a_broker_that_stops(broker, topic, new_topic, caplog, monkeypatch, is_shared):
    monkeypatch.setattr(cluster, "_REQUEST_SECONDS", 0.5)
    target = new_topic()
    steps = [rm.map_batches(lambda rows: time.sleep(0.01) or rows), rm.write(target.url)]
    job = rm.Pusher(batch_rows=20).always(*steps, *[rm.write("out.jsonl")] * (not is_shared))
    with following(job, topic.produce(numbers(0, 3000)), settings={"queued.min.messages": 100}) as running:
        running.until(target.rows)
        broker.stop(kill=is_shared)
        try:
            running.until(lambda: "does not answer. Waiting" in caplog.text)
        finally:
            broker.start()
        topic.produce(numbers(3000, 3010))
        running.until(lambda: len(target.rows()) >= 3010)
    assert "answers again" in caplog.text
    assert running.report.rows == 3010
    assert target.rows() == numbers(0, 3010)
    assert written() == numbers(0, 3010) * (not is_shared)


def test_a_job_can_be_stopped_while_the_broker_is_away(broker, topic, new_topic, caplog, monkeypatch):
    monkeypatch.setattr(cluster, "_REQUEST_SECONDS", 0.5)
    target = new_topic()
    job = rm.Pusher().always(rm.write(target.url))
    try:
        with following(job, topic.produce(numbers(0, 3))) as running:
            running.until(target.rows)
            broker.stop()
            running.until(lambda: "does not answer" in caplog.text)
        assert running.report.rows == 3
    finally:
        broker.start()
