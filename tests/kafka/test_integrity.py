"""Tombstones, corrupt messages, lost checkpoints and missing rights."""

import shutil
import time
from pathlib import Path

import polars as pl
import pytest

import rowmill as rm
from tests.helpers import rows_of, save
from tests.kafka.fixtures import eventually
from tests.kafka.jobs import following, numbers
from tests.kafka.test_addresses import secured

pytestmark = pytest.mark.usefixtures("working_directory")


def produce_updates(topic, *updates):
    """Each update is a key and a value, which is None for a tombstone."""
    values = [None if value is None else {"id": key, "v": value} for key, value in updates]
    return topic.produce(values, keys=[key for key, _ in updates])


@pytest.mark.parametrize(("checkpoint", "batch_rows"), [(None, None), (None, 1), ("checkpoint", 2)])
def test_keyed_table_gets_latest_record_of_each_key(topic, sqlite, checkpoint, batch_rows):
    job = rm.Pusher(batch_rows=batch_rows).always(rm.write(sqlite.url, table="t", key="id"))
    job.push(produce_updates(topic, ("a", 1), ("b", 1), ("c", 1), ("a", 2)).url, checkpoint=checkpoint)
    job.push(produce_updates(topic, ("b", None), ("c", None), ("c", 3), ("a", None)).url, checkpoint=checkpoint)
    assert sqlite.rows("SELECT * FROM t") == [("c", 3)]


@pytest.mark.parametrize("checkpoint", [None, "checkpoint"])
def test_keyed_topic_gets_tombstones_in_order(new_topic, checkpoint):
    source = produce_updates(new_topic(), ("a", 1), ("a", None), ("a", 2), ("b", None))
    target = new_topic()
    rm.Pusher().always(rm.write(target.url, key="id")).push(source.url, checkpoint=checkpoint)
    assert target.rows() == source.rows()
    assert [message.key() for message in target.messages()] == [b"a", b"a", b"a", b"b"]


def create_mirror_steps(sqlite, columns, has_changes):
    """The first of `columns` is the key."""
    output = rm.write(sqlite.url, table="t", key=columns[0], columns=columns)
    return [rm.changes("state", columns[0], deleted=output), output] if has_changes else [output]


def append_to_key(row):
    return {**row, "id": row["id"] + "a"}


def double_value(row):
    return {**row, "v": row["v"] * 2}


@pytest.mark.parametrize("step", [pl.col("id") + "a", rm.map_rows(append_to_key)], ids=["expression", "function"])
def test_tombstone_of_altered_key_is_bad_row(topic, sqlite, step):
    produce_updates(topic, ("a", 1), ("aa", None))
    job = rm.Pusher().always(step, rm.write(sqlite.url, table="t", key="id"))
    with pytest.raises(rm.RowmillError, match="a step alters the key"):
        job.push(topic.url)
    rejects = rm.collect()
    rm.Pusher(rejects=rejects).always(step, rm.write(sqlite.url, table="t", key="id")).push(topic.url)
    assert rejects.frame.height == 1
    assert sqlite.rows("SELECT * FROM t") == [("aa", 1)]


@pytest.mark.parametrize(("checkpoint", "has_changes"), [(None, False), ("checkpoint", False), ("checkpoint", True)])
def test_tombstone_deletes_key_that_function_keeps(topic, sqlite, checkpoint, has_changes):
    job = rm.Pusher().always(rm.map_rows(double_value), *create_mirror_steps(sqlite, ["id", "v"], has_changes))
    job.push(produce_updates(topic, ("a", 1), ("b", 2), ("c", 3), ("a", None)).url, checkpoint=checkpoint)
    job.push(produce_updates(topic, ("b", None)).url, checkpoint=checkpoint)
    assert sqlite.rows("SELECT * FROM t") == [("c", 6)]


@pytest.mark.parametrize(("checkpoint", "has_changes"), [(None, False), ("checkpoint", False), ("checkpoint", True)])
def test_tombstone_keyed_by_other_column_is_bad_row(topic, sqlite, checkpoint, has_changes):
    job = rm.Pusher().always(*create_mirror_steps(sqlite, ["sku", "id"], has_changes))
    topic.produce([{"id": 1, "sku": 2}, {"id": 2, "sku": 1}], keys=["1", "2"])
    job.push(topic.url, checkpoint=checkpoint)
    with pytest.raises(rm.RowmillError, match=r"message keys are not the key of .*'sku'"):
        job.push(topic.produce([None], keys=["1"]).url, checkpoint=checkpoint)
    assert sqlite.rows("SELECT id, sku FROM t ORDER BY id") == [(1, 2), (2, 1)]


def test_tombstone_before_first_row_is_checked_against_later_rows(topic, sqlite):
    job = rm.Pusher(batch_rows=1).always(rm.write(sqlite.url, table="t", key="id"))
    job.push([{"id": "a", "v": 1}])
    job.push(produce_updates(topic, ("a", None), ("b", 2)).url)
    assert sqlite.rows("SELECT * FROM t") == [("b", 2)]


def test_tombstone_without_keyed_row_is_bad_row(topic, sqlite):
    topic.produce([{"id": "a"}]).produce([None], keys=["a"])
    with pytest.raises(rm.RowmillError, match="no message with a value shows"):
        rm.Pusher().always(rm.write(sqlite.url, table="t", key="id")).push(topic.url)


@pytest.mark.parametrize("is_shared", [False, True])
def test_tombstone_removed_by_compaction_is_an_error(new_topic, sqlite, is_shared):
    topic = new_topic(cleanup_policy="compact", delete_retention_ms=100, min_cleanable_dirty_ratio=0, segment_ms=100)
    output = rm.write(new_topic().url, key="id") if is_shared else rm.write(sqlite.url, table="t", key="id")
    job = rm.Pusher().always(output)
    unkeyed_job = rm.Pusher().always(rm.write("log.jsonl"))
    job.push(produce_updates(topic, ("a", 1), ("b", 1)).url, checkpoint="checkpoint")
    unkeyed_job.push(topic.url, checkpoint="unkeyed")
    produce_updates(topic, ("b", None))

    def is_compacted():
        time.sleep(0.2)
        produce_updates(topic, ("c", 1))  # It rolls the active segment, which is never compacted.
        return b"b" not in [message.key() for message in topic.messages()]

    eventually(is_compacted)
    for _ in range(2):
        with pytest.raises(rm.InputError, match=r"partition 0: offsets 2 to \d+ have no message.*tombstone"):
            job.push(topic.url, checkpoint="checkpoint")
    assert unkeyed_job.push(topic.url, checkpoint="unkeyed").rows
    assert job.push(rm.read(topic.url, start="after-gap"), checkpoint="checkpoint").rows


def test_gap_within_tombstone_retention_is_no_error(new_topic, sqlite):
    topic = new_topic(cleanup_policy="compact", delete_retention_ms=3000)
    job = rm.Pusher().always(rm.write(sqlite.url, table="t", key="n"))
    with following(job, topic.produce(numbers(0, 1), keys=["0"])) as running:
        running.until(lambda: sqlite.path.exists() and "t" in sqlite.tables())
        time.sleep(3.5)
        topic.produce(numbers(1, 2), keys=["1"], transaction="abort").produce(numbers(2, 3), keys=["2"])
        running.until(lambda: len(sqlite.rows("SELECT * FROM t")) == 2)
    assert running.report.rows == 2


def test_corrupt_message_is_an_error(broker, topic):
    topic.produce([{"price": 1000}])
    (segment,) = (broker.folder / "data" / f"{topic.name}-0").glob("*.log")
    with segment.open("r+b") as file:
        file.seek(file.read().index(b": 1000}") + 2)
        file.write(b"9")
    with pytest.raises(rm.InputError, match="CRC"):
        rows_of(topic.url)
    topic.delete()


@pytest.mark.parametrize("is_restored", [False, True])
def test_lost_or_restored_checkpoint_does_not_insert_rows_twice(topic, sqlite, is_restored):
    def catch_up(**options):
        job = rm.Pusher().always(rm.write(sqlite.url, table="t"))
        job.push(rm.read(topic.url, group=topic.name, **options), checkpoint="checkpoint")

    topic.produce(numbers(0, 1))
    catch_up()
    shutil.copytree("checkpoint", "backup")
    topic.produce(numbers(1, 2))
    catch_up()
    shutil.rmtree("checkpoint")
    if is_restored:
        Path("backup").rename("checkpoint")
    topic.produce(numbers(2, 3))
    for _ in range(2):
        with pytest.raises(rm.StateError, match="would get rows twice"):
            catch_up()
    catch_up(start="group")
    assert sqlite.rows("SELECT * FROM t") == [(0,), (1,), (2,)]


def test_denied_group_is_an_authorization_error(broker, topic):
    from confluent_kafka import admin

    denial = admin.AclBinding(
        admin.ResourceType.GROUP,
        "rowmill-",
        admin.ResourcePatternType.PREFIXED,
        f"User:{broker.user}",
        "*",
        admin.AclOperation.ALL,
        admin.AclPermissionType.DENY,
    )
    url = f"kafka://{broker.listeners['SASL_SSL']}/{topic.produce(numbers(0, 1)).name}"
    settings = secured(broker, "SASL_SSL")
    topic.admin("create_acls", [denial])
    try:
        with pytest.raises(rm.InputError, match=r"(?i)group authorization failed"):
            rm.Pusher().push(rm.read(url, settings=settings), checkpoint="checkpoint")
        for data in (numbers(0, 1), save("in.csv", "n\n1\n")):
            with pytest.raises(rm.OutputError, match=r"(?i)group authorization failed"):
                rm.Pusher().always(rm.write(url, settings=settings)).push(data)
    finally:
        topic.admin("delete_acls", [admin.AclBindingFilter(*denial._to_tuple())])


def test_broker_without_controller_is_read():
    from confluent_kafka import Producer

    producer = Producer({"test.mock.num.brokers": 1, "log_level": 0})
    (mock_broker,) = producer.list_topics(timeout=30).brokers.values()
    producer.produce("prices", '{"n": 1}')
    assert producer.flush(30) == 0
    assert rows_of(f"kafka://{mock_broker.host}:{mock_broker.port}/prices") == [{"n": 1}]
