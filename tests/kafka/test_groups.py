"""Copies of a job without state, which share a consumer group."""

import signal
import time
from contextlib import ExitStack

import pytest

import rowmill as rm
from tests.helpers import rows_of
from tests.kafka.fixtures import eventually
from tests.kafka.jobs import following, numbers, process

pytestmark = pytest.mark.usefixtures("working_directory")
QUICK = {"session.timeout.ms": 1500, "heartbeat.interval.ms": 100}


def fill(topic, start, stop):
    return topic.produce(numbers(start, stop), keys=[str(n % 40) for n in range(start, stop)])


def assert_each_once_in_order(target, count):
    found = [row["n"] for row in target.rows()]
    assert sorted(found, key=lambda n: n % 40) == sorted(range(count), key=lambda n: n % 40)


def members(topic):
    return len(topic.admin("describe_consumer_groups", [topic.name]).members)


def test_copies_that_come_and_go_neither_lose_nor_repeat_a_row(new_topic):
    topic, target = fill(new_topic(4), 0, 6000), new_topic()
    slow = rm.map_batches(lambda rows: time.sleep(0.02) or rows)
    job = rm.Pusher(batch_rows=25).always(slow, rm.write(target.url))
    options = {"commit_seconds": 0.4, "group": topic.name, "settings": QUICK}
    with following(job, topic, **options) as first:
        first.until(target.rows)
        with following(job, topic, "another", **options) as second:
            second.until(lambda: members(topic) == 2)
            before = len(target.rows())
            second.until(lambda: len(target.rows()) > before + 1500)
        first.until(lambda: sum(topic.group_offsets(topic.name).values()) == 6000)
    assert second.report.rows > 0
    assert first.report.rows + second.report.rows == 6000
    assert_each_once_in_order(target, 6000)


COPY = """
import time
source = rm.read({source!r}, follow=True, group={group!r}, settings={settings})
output = rm.write({target!r}, settings={{"transaction.timeout.ms": 2000}})
slow = rm.map_batches(lambda rows: time.sleep(0.03) or rows)
rm.Pusher(batch_rows=20).always(slow, output).push(source, checkpoint="checkpoint", commit_seconds=0.2)
"""


def test_copies_that_are_killed_or_frozen_neither_lose_nor_repeat_a_row(new_topic):
    topic, target = fill(new_topic(4), 0, 8000), new_topic()
    program = COPY.format(source=topic.url, group=topic.name, settings=QUICK, target=target.url)
    done = lambda: sum(topic.group_offsets(topic.name).values())  # noqa: E731
    with ExitStack() as running:
        killed, frozen, last = (running.enter_context(process(program)) for _ in range(3))
        eventually(lambda: members(topic) == 3)
        start = done()
        eventually(lambda: done() > start + 500)
        killed.kill()
        frozen.send_signal(signal.SIGSTOP)
        eventually(lambda: members(topic) == 1)
        start = done()
        eventually(lambda: done() > start or start == 8000)
        frozen.send_signal(signal.SIGCONT)
        eventually(lambda: done() == 8000 and members(topic) == 2)
        for copy in (frozen, last):
            copy.terminate()
            assert copy.wait(30) == 0, copy.stderr.read()
    assert_each_once_in_order(target, 8000)


def test_a_slow_output_keeps_its_place_in_the_group(topic, capfd):
    pending = [2]
    slow = rm.map_batches(lambda rows: time.sleep(pending.pop() if pending else 0) or rows)
    job = rm.Pusher().always(slow, rm.write("-", format="jsonl"))
    with following(job, fill(topic, 0, 3), group=topic.name, settings=QUICK) as running:
        running.until(lambda: topic.group_offsets(topic.name) == {0: 3})
    assert not running.report.notices
    assert capfd.readouterr().out == '{"n":0}\n{"n":1}\n{"n":2}\n'


def test_the_group_takes_up_new_partitions_and_starts_where_it_is_told(topic, new_topic):
    target = new_topic()
    settings = QUICK | {"topic.metadata.refresh.interval.ms": 200}
    options = {"group": topic.name, "start": "latest", "settings": settings, "names": "n", "types": {"n": int}}
    with following(rm.Pusher().always(rm.write(target.url)), topic.produce(numbers(90, 99)), **options) as running:
        running.until(lambda: topic.group_offsets(topic.name) == {0: 9})
        topic.grow(2)
        topic.produce(numbers(0, 3), partition=1)
        running.until(target.rows)
    assert target.rows() == numbers(0, 3)


def test_a_job_may_change_between_sharing_and_not(topic, new_topic):
    target = new_topic()
    shared = rm.Pusher().always(rm.write(target.url))
    alone = shared.always(rm.write("out.jsonl"))
    for run, (job, group) in enumerate([(shared, "a"), (shared, "b"), (alone, "c"), (alone, "c"), (shared, "d")]):
        source = rm.read(topic.produce(numbers(3 * run, 3 * run + 3)).url, group=topic.name + group)
        job.push(source, checkpoint="checkpoint", commit_seconds=0.001)
    assert target.rows() == numbers(0, 15)
    assert rows_of("out.jsonl") == numbers(6, 12)


def test_offsets_that_the_group_has_lost_are_an_error(topic, new_topic):
    target = new_topic()
    job, source = rm.Pusher().always(rm.write(target.url)), rm.read(topic.produce(numbers(0, 3)).url, group=topic.name)
    job.push(source, checkpoint="checkpoint")
    topic.admin("delete_consumer_groups", [topic.name])
    with pytest.raises(rm.InputError, match="has lost its offset"):
        job.push(source, checkpoint="checkpoint")
    assert target.rows() == numbers(0, 3)
