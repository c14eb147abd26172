import csv
import datetime
import io
import json
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rowmill as rm
from rowmill.connectors.kafka.encoding import OVERHEAD, Encoder
from rowmill.connectors.kafka.sender import Sender
from rowmill.storage import frame_buffer
from tests.helpers import csv_rows, rows_of, save
from tests.kafka.fixtures import Topic, eventually
from tests.kafka.jobs import numbers, process

pytestmark = pytest.mark.usefixtures("working_directory")


def send(rows, url, batch_rows=None, rejects=None, **options):
    return rm.Pusher(batch_rows=batch_rows, rejects=rejects).always(rm.write(url, **options)).push(rows)


def pairs(topic):
    return [(message.key(), message.value()) for message in topic.messages()]


@given(st.lists(st.tuples(*[st.none() | st.text('a,"\n\r\x01é', max_size=4)] * 2), min_size=1), st.integers(130, 200))
def test_each_row_is_one_message_and_the_size_check_is_exact(cells, limit):
    rows = pl.DataFrame(cells, schema={"a": pl.String, "b": pl.String}, orient="row")
    as_json, as_csv = (Encoder(("a", "b"), ("a",), sep, limit, needs_key=False) for sep in (None, ","))
    assert [json.loads(value) for value in as_json(rows)["value"]] == rows.to_dicts()
    records = [list(csv.reader(io.StringIO(value.decode(), newline=""))) for value in as_csv(rows)["value"]]
    assert records == [[[cell or "" for cell in row]] for row in cells]
    too_large = [len(value) + len(key or b"") + OVERHEAD > limit for value, key in as_json(rows).rows()]
    causes = as_json.check(rows)
    assert too_large == ([False] * len(cells) if causes is None else causes.is_not_null().to_list())


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [(None, b'{"id":7,"name":"a b","day":"2024-01-31"}'), (None, b'{"id":null,"name":null,"day":null}')]),
        ({"key": "id", "columns": "name"}, [(b"7", b'{"name":"a b"}'), (None, b'{"name":null}')]),
        ({"key": "DAY", "sep": " "}, [(b"2024-01-31", b'7 "a b" 2024-01-31'), (None, b'""  ')]),
        (
            {"key": ["name", "id"], "format": "tsv", "columns": ["id", "day"]},
            [(b'{"name":"a b","id":7}', b"7\t2024-01-31"), (b'{"name":null,"id":null}', b'""\t')],
        ),
    ],
)
def test_formats_and_keys_in_a_topic_that_is_created(broker, options, expected):
    topic = Topic(broker)
    rows = pl.DataFrame({"id": [7, None], "name": ["a b", None], "day": [datetime.date(2024, 1, 31), None]})
    send(rows, topic.url, **options)
    assert pairs(topic) == expected


def test_rows_with_one_key_keep_their_order_beyond_memory(new_topic, monkeypatch):
    monkeypatch.setattr(frame_buffer, "MEMORY_BYTES", 50_000)
    topic, rows = new_topic(3), [{"key": n % 7, "n": n} for n in range(20_000)]
    send(rows, topic.url, batch_rows=900, key="key")
    assert sorted(topic.rows(), key=lambda row: row["key"]) == sorted(rows, key=lambda row: row["key"])
    assert len({(message.key(), message.partition()) for message in topic.messages()}) == 7


def test_a_job_that_fails_and_a_dry_run_send_nothing(broker, topic):
    source = rm.read(save("a.csv", "a\n1\n2\nx\n"), types={"a": int})
    with pytest.raises(rm.BadRowError):
        send(source, topic.url, batch_rows=1)
    assert topic.messages("read_uncommitted") == []
    missing = Topic(broker)
    rm.Pusher().always(rm.write(missing.url)).push("a.csv", dry_run=True)
    assert missing.partitions() == 0


def test_a_row_too_large_for_the_topic_is_a_bad_row(new_topic):
    small, large = new_topic(max_message_bytes=2000), new_topic(max_message_bytes=3_000_000)
    room = 2000 - OVERHEAD - len('{"a":""}')
    rows = [{"a": "x" * size} for size in (1, room, room + 1, 2_000_000, *[1000] * 50)]
    with pytest.raises(rm.BadRowError, match=r"record 3: .*larger than the 1,872 bytes"):
        send(rows, small.url)
    rm.Pusher(rejects="rejects.csv").always(rm.write(large.url), rm.write(small.url)).push(rows)
    assert [bad["record"] for bad in rows_of("rejects.csv")] == ["3", "4"]
    assert (small.rows(), large.rows()) == (rows[:2] + rows[4:], rows)


def test_a_compacted_topic_needs_keys(new_topic):
    topic = new_topic(cleanup_policy="compact")
    with pytest.raises(rm.JobError, match="is compacted"):
        send([{"a": 1}], topic.url)
    send([{"a": 1}, {"a": None}], topic.url, rejects="rejects.csv", key="a")
    assert topic.rows() == [{"a": 1}]
    assert "the key is null" in csv_rows("rejects.csv")[0]["cause"]


def test_deleted_keys_become_tombstones(new_topic):
    both, deletes = new_topic(), new_topic()
    for topic, steps in [(both, [rm.write(both.url, key="id")]), (deletes, [])]:
        changes = rm.changes(topic.name, key="id", deleted=rm.write(topic.url, key="id"))
        job = rm.Pusher().always(changes).only_if(pl.col("_change") == "same", rm.stop()).always(*steps)
        job.push([{"id": "a", "v": 1}, {"id": "b", "v": 1}, {"id": "c", "v": 1}])
        job.push([{"id": "a", "v": 2}, {"id": "c", "v": 1}])
    found = [(key, value and json.loads(value)["v"]) for key, value in pairs(both)]
    assert found == [(b"a", 1), (b"b", 1), (b"c", 1), (b"a", 2), (b"b", None)]
    assert pairs(deletes) == [(b"b", None)]


def test_a_file_is_sent_once_until_it_or_the_topic_changes(topic):
    save("a.csv", "a\n1\n")
    assert [send("a.csv", topic.url).already_applied for _ in range(2)] == [False, True]
    os.utime("a.csv", (1, 1))
    assert send("a.csv", topic.url).already_applied
    assert not send(save("a.csv", "a\n1\n\n"), topic.url).already_applied
    assert topic.rows() == [{"a": "1"}] * 2
    topic.trim(topic.client.OFFSET_END)  # As retention does, after the consumers have read the rows.
    assert send("a.csv", topic.url).already_applied
    topic.delete()
    topic.create().produce([{"a": "other"}])
    assert not send("a.csv", topic.url).already_applied
    assert topic.rows() == [{"a": "other"}, {"a": "1"}]


def last_notes(topic, prefix=b"rowmill-commit-"):
    """What the broker has logged of the commit groups' offsets in the topic. Each expires a week after its last."""
    logged = Topic(topic.broker, "__consumer_offsets").messages("read_uncommitted")
    return [one for one in logged if prefix in one.key() and topic.name.encode() in one.key()]


def test_a_run_that_finds_its_file_sent_renews_the_receipt(topic):
    send(save("a.csv", "a\n1\n"), topic.url)
    (first,) = last_notes(topic, b"rowmill-delivery-")
    assert send("a.csv", topic.url).already_applied
    assert [one.key() for one in last_notes(topic, b"rowmill-delivery-")] == [first.key()] * 2
    assert send("a.csv", topic.url).already_applied


def test_a_commit_is_never_left_in_doubt_under_an_old_receipt(topic, monkeypatch):
    job = rm.Pusher().always(rm.changes("state", key="a"), rm.write(topic.url))
    job.push([{"a": 1}])
    earlier, counts = len(last_notes(topic)), []
    before_first(monkeypatch, "send_offsets", lambda: counts.append(len(last_notes(topic))))
    job.push([{"a": 1}, {"a": 2}])
    assert counts == [earlier + 1]


KILLED = """
import os
from rowmill.connectors.kafka.sender import Sender
commit = Sender.commit
Sender.commit = lambda sender: ({commits} and commit(sender), os.kill(os.getpid(), 9))
{job}.push("a.csv")
"""


def kill_at_commit(job, commits):
    with process(KILLED.format(job=job, commits=commits)) as running:
        assert running.wait() == -9, running.stderr.read()


@pytest.mark.parametrize("commits", [False, True])
@pytest.mark.parametrize("state", ["", "rm.changes('state', key='a'), "])
def test_a_job_killed_on_either_side_of_its_commit_sends_each_row_once(topic, commits, state):
    save("a.csv", "a\n1\n2\n")
    job = f"rm.Pusher().always({state}rm.write({topic.url!r}, columns='a'))"
    kill_at_commit(job, commits)
    assert len(topic.messages("read_uncommitted")) == 2
    assert eval(job).push("a.csv").already_applied == commits
    assert topic.rows() == [{"a": "1"}, {"a": "2"}]


def test_a_commit_that_the_broker_has_forgotten_is_not_guessed_at(topic, working_directory):
    save("a.csv", "a\n1\n")
    job = f"rm.Pusher().always(rm.changes('state', key='a'), rm.write({topic.url!r}, columns='a'))"
    kill_at_commit(job, commits=True)
    assert topic.rows() == [{"a": "1"}]
    prepared = working_directory / "state" / "commit-prepared.json"
    topic.admin("delete_consumer_groups", [f"rowmill-commit-{json.loads(prepared.read_text())['mark']['owner']}"])
    with pytest.raises(rm.StateError, match=r"no longer knows the outcome.*rename commit-prepared\.json"):
        eval(job).push("a.csv")
    prepared.rename(prepared.with_name("commit.json"))
    assert eval(job).push("a.csv").already_applied


def before_first(monkeypatch, method, action):
    original, pending = getattr(Sender, method), [action]
    monkeypatch.setattr(Sender, method, lambda *given: (pending and pending.pop()(), original(*given))[1])


def client_threads():
    count = 0
    for path in Path("/proc/self/task").glob("*/comm"):
        with suppress(OSError):  # The thread has just ended.
            count += path.read_text().startswith("rdk:main")
    return count


def test_a_transaction_that_times_out_is_sent_again(topic, monkeypatch):
    senders, make = [], Sender.__init__
    monkeypatch.setattr(Sender, "__init__", lambda sender, *given: (senders.append(sender), make(sender, *given))[1])
    before = client_threads()
    before_first(monkeypatch, "commit", lambda: eventually(lambda: topic.produce([{"n": -1}]).rows()))
    send(numbers(0, 3), topic.url, settings={"transaction.timeout.ms": 1000})
    # Both producers are closed, although something still refers to them.
    assert len(senders) == 2
    eventually(lambda: client_threads() <= before, 10)
    assert [row for row in topic.rows() if row["n"] >= 0] == numbers(0, 3)
    assert sum(b"-" not in message.value() for message in topic.messages("read_uncommitted")) == 6


def test_a_broker_that_restarts_during_the_commit_loses_nothing(broker, topic, monkeypatch):
    save("a.jsonl", "".join(json.dumps(row) + "\n" for row in numbers(0, 50_000)))
    with ThreadPoolExecutor(1) as thread:

        def restart():
            thread.submit(broker.stop).result()
            thread.submit(broker.start)

        before_first(monkeypatch, "send", restart)
        before_first(monkeypatch, "commit", restart)
        send("a.jsonl", topic.url)
    assert topic.rows() == numbers(0, 50_000)


def test_outputs_share_one_cluster_and_its_settings(new_topic):
    first, second = new_topic(), new_topic()
    with pytest.raises(rm.JobError, match="same settings"):
        rm.Pusher().always(rm.write(first.url), rm.write(f"{second.url}?linger.ms=1")).push([{"a": 1}])
    with pytest.raises(rm.JobError, match="only one"):
        rm.Pusher().always(rm.write(first.url), rm.write("a.db", table="t")).push([{"a": 1}])
