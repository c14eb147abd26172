"""A consumer that reads a topic's committed messages from given offsets, and knows exactly how far it has got."""

import itertools
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import polars as pl
from confluent_kafka import Consumer, KafkaError, KafkaException, Message, TopicPartition

from rowmill.connectors.kafka.cluster import MISSING, PASSING, REBALANCED, Cluster, Offsets, Topic
from rowmill.connectors.kafka.compaction import CompactionGuard, get_time_ms
from rowmill.connectors.kafka.messages import Messages
from rowmill.connectors.options import ReadOptions
from rowmill.errors import InputError
from rowmill.host import pause_garbage_collection

AFTER_GAP = "after-gap"
FROM_GROUP = "group"
_BLOCK_BYTES = 4 << 20
_BLOCK_ROWS = 1 << 14
# How long a block that has a message waits for more.
_LINGER_SECONDS = 0.002
_LOOK_SECONDS = 2
_KEY_SAMPLE_SIZE = 64
_USUAL = {
    "check.crcs": True,
    "fetch.queue.backoff.ms": 10,
    "max.partition.fetch.bytes": 4 << 20,
    # The end of a partition shows only in a fetch that comes back empty.
    "fetch.wait.max.ms": 50,
    # A slow output delays the next poll. The group learns of a dead member from its heartbeats.
    "max.poll.interval.ms": 86_400_000,
    "session.timeout.ms": 10_000,
    "heartbeat.interval.ms": 500,
    "topic.metadata.refresh.interval.ms": 5000,
}


class Feed:
    """With `ends` it stops there. Without, it also takes up the partitions that are added to the topic."""

    def __init__(self, cluster: Cluster, topic: Topic, options: ReadOptions, group: str, ends: Offsets | None) -> None:
        self._cluster, self._topic, self._options, self._ends = cluster, topic, options, ends
        self._name = cluster.address.topic
        # Just past what `take` has given out.
        self.offsets: Offsets = {}
        # Called every few seconds.
        self.on_look: Callable[[], None] = lambda: None
        # Set if the job must not miss a tombstone.
        self.guard: CompactionGuard | None = None
        # The partitions whose last event was their end.
        self._at_end: set[int] = set()
        # What has been consumed and not yet taken: messages, and the ends of partitions that the client has met.
        self._held: list[Message] = []
        self._reached: Offsets = {}
        self._looked = time.monotonic()
        self._block_rows = 16
        self._consumer = cluster.client(
            Consumer,
            _USUAL,
            group_id=group,
            isolation_level="read_committed",
            enable_auto_commit=False,
            enable_auto_offset_store=False,
            enable_partition_eof=True,
            auto_offset_reset="error",
            group_protocol="classic",
            partition_assignment_strategy="range",
        )

    @property
    def ended(self) -> bool:
        return self._ends is not None and all(self.offsets[each] >= self._ends.get(each, 0) for each in self.offsets)

    def partitions(self, offsets: Mapping[int, int]) -> list[TopicPartition]:
        return [TopicPartition(self._name, partition, offset) for partition, offset in offsets.items()]

    def list_committable(self) -> list[TopicPartition]:
        return describe_offsets(self._name, self.offsets, self.guard)

    def assign(self, offsets: Offsets) -> None:
        self._held, self._reached, self.offsets = [], {}, self._available(offsets)
        self._at_end.clear()
        self._consumer.assign(self.partitions(self.offsets))

    def wait(self, seconds: float) -> bool:
        """Whether `take` would now move the offsets."""
        deadline = time.monotonic() + seconds
        self._keep_up()
        while not self._has_news() and not self.ended:
            self._consume(1, max(deadline - time.monotonic(), 0.001))  # The client counts in whole milliseconds.
            if time.monotonic() >= deadline:
                break
        return self._has_news()

    def take(self, rows: int | None) -> tuple[Messages, bool]:
        """The next messages, which may be none, and whether more are likely to be ready."""
        self._keep_up()
        wanted = min(rows or self._block_rows, self._block_rows)
        with (
            pause_garbage_collection()
        ):  # The client's short-lived objects would set it off for a third of the whole time.
            count = len(self._held)
            count += self._consume(wanted - count, _LINGER_SECONDS) if wanted > count else 0
            messages = self._give_out()
        sample = messages.values[:: len(messages) // 64 + 1]
        if size := sum(map(len, filter(None, sample))):
            self._block_rows = min(max(_BLOCK_BYTES * len(sample) // size, 1), _BLOCK_ROWS, 4 * self._block_rows)
        return messages, count == wanted

    def look(self) -> None:
        """Checks that the topic is still the one that the offsets are of. It waits while the brokers are away."""
        topic = self._cluster.topic(self._name)
        if topic is None or not topic.has_id(self._topic.id):
            raise InputError(f"{self._cluster.address} was deleted while the job read it.")
        self._topic, self._looked = topic, time.monotonic()
        self.on_look()
        self._take_up(topic.partitions)

    def close(self) -> None:
        self._cluster.release(self._consumer.close)

    def _keep_up(self) -> None:
        """Does whatever may have to wait for the brokers."""
        if time.monotonic() - self._looked > _LOOK_SECONDS:
            self.look()

    def _take_up(self, partitions: range) -> None:
        if self._ends is None and (added := {each: 0 for each in partitions if each not in self.offsets}):
            added = self._available(added)
            self.offsets |= added
            self._consumer.incremental_assign(self.partitions(added))

    def _poll(self, count: int, seconds: float) -> list[Message]:
        return self._consumer.consume(count, seconds)

    def _consume(self, count: int, seconds: float) -> int:
        """Returns how many messages and events came."""
        try:
            found = self._poll(count, seconds)
        except KafkaException as failure:
            raise self._cluster.failure(f"read topic {self._name}", failure.args[0]) from None
        if self.guard and not found and not self._has_news():
            self.guard.advance({*self._at_end, *self._reached}, get_time_ms())
        events = list(filter(Message.error, found))
        self._held += itertools.filterfalse(Message.error, found) if events else found
        for event in events:
            error: Any = event.error()
            if error.code() == KafkaError._PARTITION_EOF:
                # Past the last message there may be aborted ones, markers of transactions, or what compaction removed.
                self._reached[event.partition()] = event.offset()  # type: ignore[index, assignment]
            elif error.code() == KafkaError._AUTO_OFFSET_RESET:
                self.look()
                self.assign(self.offsets)
                return 0
            elif error.code() not in PASSING | MISSING | REBALANCED:
                raise self._cluster.failure(f"read topic {self._name}", error)
        return len(found)

    def _has_news(self) -> bool:
        return bool(self._held) or any(end > self.offsets[partition] for partition, end in self._reached.items())

    def _give_out(self) -> Messages:
        taken, reached, self._held, self._reached = self._held, self._reached, [], {}
        partitions = np.fromiter(map(Message.partition, taken), np.int64, len(taken))
        offsets = np.fromiter(map(Message.offset, taken), np.int64, len(taken))
        last = np.full(max(self.offsets, default=0) + 1, -1)
        last[partitions] = offsets
        previous_offsets = dict(self.offsets)
        for partition, offset in self.offsets.items():
            furthest = max(int(last[partition]) + 1, reached.get(partition, 0))
            limit = furthest if self._ends is None else self._ends.get(partition, 0)
            self.offsets[partition] = max(offset, min(furthest, limit))
        if self._ends is not None:
            ends = np.array([self._ends.get(partition, 0) for partition in range(len(last))])
            if not (inside := offsets < ends[partitions]).all():
                taken = [each for each, is_inside in zip(taken, inside, strict=True) if is_inside]
                partitions, offsets = partitions[inside], offsets[inside]
        if self.guard:
            self.guard.check(previous_offsets, taken, self.offsets)
            self._at_end -= set(np.flatnonzero(last >= 0).tolist())
            self._at_end |= {each for each, end in reached.items() if self.offsets.get(each) == end}
        values: list[Any] = list(map(Message.value, taken))
        facts = [pl.Series("partition", partitions), pl.Series("offset", offsets)]
        if "key" in self._options.metadata or not all(values):
            facts.append(pl.Series("key", list(map(Message.key, taken)), pl.Binary))
        if "time" in self._options.metadata:
            times = [time if time >= 0 else None for _, time in map(Message.timestamp, taken)]
            facts.append(pl.Series("time", times, pl.Int64))
        return Messages(values, pl.DataFrame(facts), _sample_keys(taken, values))

    def _available(self, offsets: Offsets) -> Offsets:
        """The same offsets, unless the topic no longer has one of them."""
        cluster, available = self._cluster, dict(offsets)
        starts, ends = cluster.starts(offsets), cluster.ends(offsets, settled=False)
        for partition, offset in offsets.items():
            start, end, place = starts[partition], ends[partition], f"{cluster.address}, partition {partition}"
            if offset < start:
                gap = f"{place}: offsets {offset} to {start - 1} were removed before the job read them."
            elif offset > end:
                gap = f"{place}: the job had reached offset {offset}, but the partition now ends at {end}."
            else:
                continue
            pass_gap(gap, cluster, self._options)
            available[partition] = start
        return available


def _sample_keys(messages: Sequence[Message], values: Sequence[bytes | None]) -> dict[int, bytes]:
    indices = range(len(values)) if all(values) else [index for index, value in enumerate(values) if value]
    sampled = indices[:: len(indices) // _KEY_SAMPLE_SIZE + 1]
    return {index: key for index in sampled if (key := messages[index].key()) is not None}


def describe_offsets(topic: str, offsets: Offsets, guard: CompactionGuard | None) -> list[TopicPartition]:
    """Return the offsets in the form that a group stores."""
    return [
        TopicPartition(topic, partition, offset, guard.format_metadata(partition) if guard else "")
        for partition, offset in offsets.items()
    ]


def pass_gap(gap: str, cluster: Cluster, options: ReadOptions, next_message: str = "the oldest message") -> None:
    if options.start != AFTER_GAP:
        hint = f'To accept that and go on from {next_message}, give start="{AFTER_GAP}" (--start {AFTER_GAP}).'
        raise InputError(f"{gap} {hint}")
    cluster.notice(f"{gap} Going on from {next_message}.")
