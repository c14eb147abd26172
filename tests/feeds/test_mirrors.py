"""Keyed outputs after corrections, rollbacks and accidents."""

import json
import re
import shutil

import polars as pl
import pytest

import rowmill as rm
from tests.helpers import csv_rows, save
from tests.kafka.fixtures import Topic

pytestmark = pytest.mark.usefixtures("working_directory")
IS_CHANGE = pl.col("_change") != "same"
SCORE = rm.map_rows(lambda row: {"score": int(row["price"]) * 10}, returns={"score": int}, keep=True)


def save_feed(name="feed.csv", **prices):
    return save(name, "id,price\n" + "".join(f"{key},{price}\n" for key, price in prices.items()))


def create_job(mirror, *steps, state="state", rejects=None, **options):
    job = rm.Pusher(rejects=rejects).always(rm.changes(state, "id", deleted=mirror, max_deleted=1, **options))
    return job.only_if(~IS_CHANGE, rm.stop()).always(*steps, SCORE, mirror, "changes.csv")


@pytest.fixture
def table(database):
    return rm.write(database.url, ["id", "score"], table="feed", key="id")


def read_table(database):
    return dict(database.rows("SELECT id, score FROM feed"))


def read_topic(topic):
    latest = {message.key().decode(): message.value() for message in topic.messages()}
    return {key: json.loads(value)["score"] for key, value in latest.items() if value}


def push_wrong_then_corrected_delivery(job):
    job.push(save_feed(a=1, b=1, c=1, d=1), delivery=1)
    job.push(save_feed(a=2, b=2, d=1, x=1), delivery=2)
    job.push(save_feed(a=1, b=3, c=1, y=1), delivery=2)
    return {"a": 10, "b": 30, "c": 10, "y": 10}


def test_correction_repairs_table_and_files_get_only_real_changes(database, table):
    counts = rm.KeyMap("counts", key="id", value="count")
    assert push_wrong_then_corrected_delivery(create_job(table, counts.add(1))) == read_table(database)
    assert [row["id"] for row in csv_rows("changes.csv")] == ["b", "y"]
    assert dict(counts.frame.rows()) == {"a": 1, "b": 2, "c": 1, "d": 1, "y": 1}


@pytest.mark.parametrize("step", [rm.sort("id"), rm.row_number()], ids=str)
def test_correction_repairs_table_behind_step_that_depends_on_other_rows(database, table, step):
    job = rm.Pusher().always(rm.changes("state", "id", deleted=table), step).only_if(IS_CHANGE, SCORE, table)
    assert push_wrong_then_corrected_delivery(job) == read_table(database)


def test_correction_is_refused_if_repair_would_show_in_other_outputs(database, table):
    job = create_job(table, rm.sort("id"))
    with pytest.raises(rm.OutputError, match=r"cannot go through.*sort.*force"):
        push_wrong_then_corrected_delivery(job)
    job.push("feed.csv", delivery=2, force=True)
    assert read_table(database) == {"a": 10, "b": 30, "c": 10, "y": 10}


def test_correction_whose_rows_are_filtered_out_withdraws_replaced_rows(database, table):
    job = rm.Pusher().always(rm.changes("state", "id", deleted=table))
    job = job.only_if(IS_CHANGE & (pl.col("price") != "0"), SCORE, table)
    job.push(save_feed(a=1), delivery=1)
    job.push(save_feed(a=2, b=2), delivery=2)
    job.push(save_feed(a=0, b=0), delivery=2)
    assert read_table(database) == {"a": 10}


def test_correction_restores_soft_delete_of_earlier_version(database):
    table = rm.write(database.url, table="feed", key="id", columns=["id", "price", "_change"])
    job = rm.Pusher().always(rm.changes("state", "id", emit_deleted=True, max_deleted=1)).only_if(IS_CHANGE, table)
    for delivery, prices in [(1, {"b": 1, "c": 1}), (2, {"c": 1}), (3, {"b": 2, "c": 2, "x": 1}), (3, {})]:
        job.push(save_feed(a=1, **prices), delivery=delivery)
    assert sorted(database.rows("SELECT * FROM feed")) == [
        ("a", "1", "new"),
        ("b", "1", "deleted"),
        ("c", "1", "deleted"),
    ]


def test_key_type_with_other_text_needs_full_refresh(sqlite):
    job = create_job(rm.write(sqlite.url, ["id", "score"], table="feed", key="id"))
    save("feed.csv", "id,price\n2026-01-01,1\n2026-01-02,1\n")
    job.push(rm.read("feed.csv", types={"id": "date"}), delivery=1)
    retyped = rm.read("feed.csv", types={"id": "datetime"})
    with pytest.raises(rm.OutputError, match=r"might be doubled.*full_refresh"):
        job.push(retyped, delivery=2)
    job.push(retyped, delivery=2, full_refresh=True)
    assert len(read_table(sqlite)) == 2


def test_step_that_alters_key_before_mirror_is_refused_but_cast_is_not(sqlite):
    table = rm.write(sqlite.url, ["id", "score"], table="feed", key="id")
    with pytest.raises(rm.JobError, match="alters the key 'id'"):
        create_job(table, pl.col("id").str.to_uppercase()).push(save_feed(a=1))
    create_job(table, pl.col("id").cast(int)).push(save("feed.csv", "id,price\n1,1\n"))
    assert list(map(int, read_table(sqlite))) == [1]


def test_correction_of_table_that_gets_every_row_adds_no_duplicate(database, table):
    job = rm.Pusher().always(rm.changes("state", "id", deleted=table), SCORE, table)
    expected = push_wrong_then_corrected_delivery(job)
    assert sorted(database.rows("SELECT id, score FROM feed")) == sorted(expected.items())


def test_correction_withdraws_key_from_table_that_gets_no_deletes(database, table):
    job = rm.Pusher().always(rm.changes("state", "id")).only_if(IS_CHANGE, SCORE, table)
    assert push_wrong_then_corrected_delivery(job) | {"d": 10} == read_table(database)


def test_correction_is_refused_if_table_has_another_key(database):
    job = rm.Pusher().always(rm.changes("state", "id"), rm.write(database.url, table="feed", key="price"))
    with pytest.raises(rm.OutputError, match="not the feed's key"):
        push_wrong_then_corrected_delivery(job)


def test_correction_and_rollback_repair_topic_and_repeat_sends_nothing(topic):
    job = create_job(rm.write(topic.url, ["id", "score"], key="id"))
    assert push_wrong_then_corrected_delivery(job) == read_topic(topic)
    message_count = len(topic.messages())
    assert job.push("feed.csv", delivery=2).already_applied
    assert len(topic.messages()) == message_count
    rm.History("state").rollback(1)
    job.push(save_feed(a=1, b=1, c=1, d=1, e=1), delivery=2)
    assert read_topic(topic) == dict.fromkeys("abcde", 10)


def test_topic_keeps_version_after_its_notes_expire(topic):
    job = create_job(rm.write(topic.url, ["id", "score"], key="id"))
    job.push(save_feed(a=1))
    notes = [message.key() for message in Topic(topic.broker, "__consumer_offsets").messages("read_uncommitted")]
    (name,) = re.findall(
        rb"rowmill-delivery-[0-9a-f]{32}", b" ".join(key for key in notes if topic.name.encode() in key)
    )
    topic.admin("delete_consumer_groups", [name.decode()])
    assert job.push("feed.csv").already_applied
    assert len(topic.messages()) == 1


def lose_state(database):
    shutil.rmtree("state")


def restore_state(database):
    shutil.rmtree("state")
    shutil.copytree("backup", "state")


INCIDENTS = {
    "dropped": lambda database: database.run("DROP TABLE feed"),
    "emptied": lambda database: database.run("DELETE FROM feed"),
    "replaced": lambda database: (
        rm.Pusher().always(rm.write(database.url, table="feed", replace=True)).push([{"id": "z", "score": 0}])
    ),
    "state_lost": lose_state,
    "state_restored": restore_state,
    "rolled_back": lambda database: rm.History("state").rollback(1),
    "state_advanced_alone": lambda database: rm.Pusher().always(rm.changes("state", "id")).push(save_feed(a=5, c=1)),
}


@pytest.mark.parametrize("incident", INCIDENTS.values(), ids=INCIDENTS)
def test_table_that_does_not_match_state_is_refused_until_full_refresh(database, table, incident):
    job = create_job(table)
    job.push(save_feed(a=1, b=1))
    shutil.copytree("state", "backup")
    job.push(save_feed(a=1, c=1))
    incident(database)
    save_feed(a=1, d=1)
    for dry_run in (True, False):
        with pytest.raises(rm.OutputError, match="full_refresh"):
            job.push("feed.csv", dry_run=dry_run)
    job.push("feed.csv", full_refresh=True)
    assert read_table(database) == {"a": 10, "d": 10}
    job.push(save_feed(d=2))
    assert read_table(database) == {"d": 20}


def test_state_in_another_directory_is_refused_but_two_feeds_may_share_table(database, table):
    create_job(table, state="east").push(save_feed(a=1, b=1))
    with pytest.raises(rm.OutputError, match="another state"):
        create_job(table, state="east_again").push(save_feed(a=1))
    create_job(table, state="west").push(save_feed(x=1, y=1))
    create_job(table, state="east").push(save_feed(a=2), full_refresh=True)
    create_job(table, state="west").push(save_feed(x=1))
    assert read_table(database) == {"a": 20, "x": 10}


def test_limited_push_of_another_input_makes_table_need_full_refresh(sqlite):
    table = rm.write(sqlite.url, ["id", "score"], table="feed", key="id")
    limited = rm.Pusher(limit=1).always(rm.changes("state", "id", deleted=table), SCORE, table)
    create_job(table).push(save_feed(a=1, b=1))
    limited.push(save_feed(a=2, b=2))
    create_job(table).push("feed.csv")
    limited.push(save_feed(a=3, b=3))
    with pytest.raises(rm.OutputError, match="limit or a sample"):
        create_job(table).push(save_feed(a=2, b=4))


def test_row_rejected_during_full_refresh_stays_in_table_and_comes_again(database, table):
    def fail_on_b(row):
        if row["id"] == "b":
            raise ValueError("the model cannot score it")
        return row

    create_job(table).push(save_feed(a=1, b=1))
    create_job(table, rm.map_rows(fail_on_b), rejects="bad.csv").push(save_feed(a=2, b=1), full_refresh=True)
    assert read_table(database) == {"a": 20, "b": 10}
    for price, expected in ((3, ["a", "b"]), (4, ["a"])):
        create_job(table).push(save_feed(a=price, b=1))
        assert [row["id"] for row in csv_rows("changes.csv")] == expected


def test_full_refresh_of_updates_fills_table_from_state(database, table):
    job = create_job(table, mode="updates")
    job.push(save_feed(a=1, b=1))
    database.run("DROP TABLE feed")
    job.push(save_feed(b=2, c=1), full_refresh=True)
    assert sorted(database.rows("SELECT id, score FROM feed")) == [("a", 10), ("b", 20), ("c", 10)]


def test_stream_adds_one_version_to_history_and_verifies_its_table(sqlite, topic):
    def follow(*events, **options):
        topic.produce({"id": key, "price": price} for key, price in events)
        job.push(topic.url, checkpoint="checkpoint", **options)

    table = rm.write(sqlite.url, ["id", "score"], table="feed", key="id")
    job = rm.Pusher().always(rm.changes("state", "id", deleted=table)).only_if(IS_CHANGE, SCORE, table)
    job.push([{"id": key, "price": 1} for key in "abc"])
    follow(("a", 2), ("d", 1))
    follow(("a", 3), ("b", 2))
    history = rm.History("state")
    assert history.list_versions().select("new", "changed", "rows").rows() == [(3, 0, 3), (1, 2, 4)]
    assert dict(history.read_as_of(1).collect().rows()) == dict.fromkeys("abc", 1)
    assert history.read_scd2("a").collect()["price"].to_list() == [1, 3]
    sqlite.run("DROP TABLE feed")
    with pytest.raises(rm.OutputError, match="full_refresh"):
        follow(("e", 1))
    follow(full_refresh=True)
    assert read_table(sqlite) == {"a": 30, "b": 20, "c": 10, "d": 10, "e": 10}


@pytest.mark.parametrize("rollback_versions", [[1], [2, 1]])
def test_full_refresh_clears_column_that_only_rolled_back_version_had(database, rollback_versions):
    database.run("CREATE TABLE feed (id text, price text, note text, _change text, _changed_columns text)")
    mirror = rm.write(database.url, table="feed", key="id")
    job = rm.Pusher().always(rm.changes("state", "id", deleted=mirror)).only_if(IS_CHANGE, mirror)
    job.push(save_feed(a=1, b=1), delivery=1)
    job.push(save_feed(a=1, b=2), delivery=2)
    job.push(save("feed.csv", "id,price,note\na,1,x\nb,2,y\n"), delivery=3)
    assert sorted(database.rows("SELECT id, note FROM feed")) == [("a", "x"), ("b", "y")]
    for version in rollback_versions:
        rm.History("state").rollback(version)
    job.push(save_feed(a=1, b=3), delivery=2, full_refresh=True)
    assert sorted(database.rows("SELECT id, price, note FROM feed")) == [("a", "1", None), ("b", "3", None)]
