"""A transactional producer whose calls wait while the brokers are away."""

import functools
import itertools
import time
from collections import deque
from collections.abc import Callable
from concurrent import futures
from contextlib import suppress
from typing import Any

import polars as pl
from confluent_kafka import KafkaError, KafkaException, Producer, TopicPartition

from rowmill.connectors.kafka.background import ends_within, in_background
from rowmill.connectors.kafka.cluster import Cluster

_STEP_SECONDS = 1
_CALL_SECONDS = 5
# What may wait in the producer's queue. A slow broker thus slows the job.
_QUEUED_BYTES = 32 << 20
_USUAL = {
    # Java's clients choose a key's partition in the same way.
    "partitioner": "murmur2_random",
    "retry.backoff.ms": 10,
    # Messages come in batches already.
    "linger.ms": 1,
    "batch.num.messages": 100_000,
}


class Sender:
    """Making one fences every earlier producer with the same id, and ends the transaction that it left open.

    Failures are KafkaException, after which the sender is of no more use.
    """

    def __init__(self, cluster: Cluster, name: str, seconds: int, limits: dict[str, int]) -> None:
        """`seconds` is how long a transaction may last, and `limits` the largest batch that each topic takes."""
        self.name, self.limits, self._cluster = name, dict(limits), cluster
        self.seconds = cluster.address.number("transaction.timeout.ms", seconds * 1000) / 1000
        self._is_open = False
        # The last call in the background, which must end before the producer can be closed.
        self._calls: list[futures.Future[None]] = []
        smallest = min(limits.values(), default=1 << 20)
        self._producer = cluster.client(
            Producer,
            _USUAL | {"transaction.timeout.ms": seconds * 1000},
            transactional_id=name,
            message_max_bytes=min(max([1 << 20, *limits.values()]), 1_000_000_000),
            batch_size=min(cluster.address.number("batch.size", 1_000_000), smallest),
            queue_buffering_max_messages=0,
            queue_buffering_max_kbytes=(1 << 31) - 1,
            delivery_report_only_error=True,
        )
        try:
            # Without this, the client looks up a broker and each topic only when one of its slow timers fires.
            for topic in limits or [cluster.address.topic]:
                with suppress(KafkaException):
                    self._producer.list_topics(topic, timeout=_STEP_SECONDS)
            self._patiently(self._producer.init_transactions)
        except BaseException:
            self.close()
            raise

    def begin(self) -> None:
        if not self._is_open:
            self._producer.begin_transaction()
            self._is_open = True

    def send(self, topic: str, messages: pl.DataFrame) -> None:
        """`messages` has the binary column "value", and after it may have "key"."""
        self.begin()
        self._drain(down_to=int(_QUEUED_BYTES * messages.height / (messages.estimated_size() + 100 * messages.height)))
        columns = [column.to_list() for column in messages.get_columns()]
        deque(map(self._producer.produce, itertools.repeat(topic), *columns), maxlen=0)

    def send_offsets(self, offsets: list[TopicPartition], membership: Any) -> None:
        self.begin()
        self._patiently(functools.partial(self._producer.send_offsets_to_transaction, offsets, membership))

    def flush(self) -> None:
        self._drain(down_to=0)

    def commit(self) -> None:
        if self._is_open:
            self._patiently(self._producer.commit_transaction)
            self._is_open = False

    def close(self) -> None:
        """An open transaction is aborted if the brokers answer. Otherwise they abort it when it times out."""
        ends_within(in_background(self._abort), _STEP_SECONDS)

    def _abort(self) -> None:
        producer = self._producer
        futures.wait(self._calls)
        with suppress(KafkaException):
            if self._is_open:
                producer.abort_transaction(_CALL_SECONDS)
        with suppress(KafkaException):
            producer.purge()
            producer.poll(0)
        with suppress(KafkaException):
            producer.close()

    def _drain(self, down_to: int) -> None:
        producer, since = self._producer, time.monotonic()
        producer.poll(0)
        while (left := len(producer)) > down_to:
            (producer.poll if down_to else producer.flush)(0.1)
            if len(producer) < left:
                since = time.monotonic()
            elif time.monotonic() - since > _STEP_SECONDS:
                self._cluster.await_brokers()
                since = time.monotonic()

    def _patiently(self, call: Callable[[float], None]) -> None:
        """Gives up after an outage, from which a new producer recovers sooner, or if the call stays stuck."""
        attempt = functools.partial(call, _CALL_SECONDS)
        self._calls, deadline = [in_background(attempt)], time.monotonic() + max(self.seconds, _CALL_SECONDS)
        while time.monotonic() < deadline:
            if ends_within(outcome := self._calls[0], _STEP_SECONDS):
                failure = outcome.exception()
                if not (isinstance(failure, KafkaException) and failure.args[0].retriable()):
                    return outcome.result()
                time.sleep(_STEP_SECONDS / 10)
                self._calls = [in_background(attempt)]
            if self._cluster.await_brokers():
                break
        raise KafkaException(KafkaError(KafkaError._TIMED_OUT, "the coordinator of transactions does not answer"))


def fence(cluster: Cluster, name: str) -> None:
    try:
        Sender(cluster, name, 10, {}).close()
    except KafkaException as failure:
        raise cluster.failure("start a transaction", failure.args[0]) from None
