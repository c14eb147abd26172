"""One commit's messages on their way into topics, in one transaction with the commit's receipt."""

import random
import secrets
import time
from collections.abc import Collection
from contextlib import closing

import polars as pl
from confluent_kafka import KafkaError, KafkaException

from rowmill.connectors.kafka.address import Address
from rowmill.connectors.kafka.cluster import MISSING, REBALANCED, Cluster, codes
from rowmill.connectors.kafka.delivery_log import DeliveryLog
from rowmill.connectors.kafka.group_feed import regrouped
from rowmill.connectors.kafka.link import Link
from rowmill.connectors.kafka.receipts import Receipt, note, transactional_id
from rowmill.connectors.kafka.sender import Sender
from rowmill.errors import JobError, OutputError
from rowmill.protocols import Staging
from rowmill.storage.delivery import Delivery
from rowmill.storage.frame_buffer import FrameBuffer
from rowmill.storage.journal import Mark
from rowmill.streams import InterruptedStreamError

# A transaction that a dead job left open holds up the topic's readers until it times out, so the time-out starts
# short, and grows with the work. The longest is what brokers allow by default.
_SHORTEST_SECONDS = 20
_LONGEST_SECONDS = 900
_SLOWEST_BYTES_A_SECOND = 1 << 20
_ATTEMPTS = 6
_MAX_BACKOFF_SECONDS = 1
# Well below any sensible offsets.retention.minutes.
_NOTE_SECONDS = 600
_LASTING = MISSING | codes(
    "TOPIC_AUTHORIZATION_FAILED GROUP_AUTHORIZATION_FAILED CLUSTER_AUTHORIZATION_FAILED INVALID_TRANSACTION_TIMEOUT "
    "TRANSACTIONAL_ID_AUTHORIZATION_FAILED MSG_SIZE_TOO_LARGE RECORD_LIST_TOO_LARGE INVALID_RECORD _UNSUPPORTED_FEATURE"
)


class Connection:
    """What serves all the commits of a push."""

    def __init__(self, address: Address, staging: Staging) -> None:
        self.cluster = Cluster(address, OutputError, staging.notice, staging.stopping)
        # The largest batch that each topic takes.
        self.limits: dict[str, int] = {}
        self.sender: Sender | None = None
        self.least_seconds = _SHORTEST_SECONDS
        self.noted = float("-inf")

    @staticmethod
    def of(address: Address, staging: Staging) -> Connection:
        connection = staging.keep(Connection, lambda: closing(Connection(address, staging)))
        if (first := connection.cluster.address).settings != address.settings:
            raise JobError(f"{first} and {address} are written in one transaction, so give both the same settings.")
        return connection

    def drop_sender(self) -> None:
        sender, self.sender = self.sender, None
        if sender:
            sender.close()

    def close(self) -> None:
        self.drop_sender()
        self.cluster.close()


class Transaction:
    """If the brokers give up on it, as after an outage, a new producer sends it again.

    A stream's messages are sent as they come. All others wait for the commit, since nothing bounds the time until then.
    """

    def __init__(self, connection: Connection, link: Link, owner: str, delivery: Delivery) -> None:
        self._delivery = delivery
        # For each topic: its output's target, and whether that has a key.
        self.targets: dict[str, tuple[str, bool]] = {}
        self._connection, self._cluster, self._link = connection, connection.cluster, link
        self._name = transactional_id(owner)
        self._buffer = FrameBuffer()
        # The topic of each frame in the buffer.
        self._topics: list[str] = []
        self._receipt: Receipt | None = None
        self._sent = self._failures = 0
        self._began: float | None = None
        self._is_committed = False

    def add(self, topic: str, messages: pl.DataFrame) -> None:
        self._buffer.add(messages)
        self._topics.append(topic)
        if self._link.follower and not self._failures:
            try:
                self._send_messages()
            except KafkaException as failure:
                self._recover(failure.args[0])

    def prepare(self, mark: Mark | None) -> None:
        if mark:
            self._receipt = Receipt.of_mark(mark)
        elif not self._link.consumed:
            # Overlapping runs of one delivery share the transactional id, so the later one fences the earlier.
            delivery = self._delivery
            name = transactional_id(delivery.lookup_keys[0]) if delivery.is_identified else self._name
            self._receipt = Receipt(name, secrets.token_hex(8))
        self._name = self._receipt.name if self._receipt else self._name
        while True:
            try:
                self._sender()
                if mark:
                    self._leave_a_note()
                self._send_all()
                return
            except KafkaException as failure:
                self._recover(failure.args[0])

    def commit(self) -> None:
        is_sent = True
        while not self._is_committed:
            try:
                sender = self._sender()
                if is_sent:
                    sender.commit()
                elif not self._has_landed():
                    if self._link.consumed:  # Its partitions may have gone to another copy by now.
                        raise InterruptedStreamError(f"{self._cluster.address.cluster} gave up on a commit.")
                    self._send_all()
                    sender.commit()
                self._is_committed = True
            except KafkaException as failure:
                is_sent = False
                self._recover(failure.args[0])

    def close(self) -> None:
        self._buffer.close()
        if not self._is_committed:
            self._connection.drop_sender()

    def _sender(self) -> Sender:
        connection, follower = self._connection, self._link.follower
        if connection.sender and (connection.sender.name, connection.sender.limits) != (self._name, connection.limits):
            connection.drop_sender()
        if connection.sender is None:
            self._sent, self._began = 0, None
            work = 2 * follower.commit_seconds if follower else self._buffer.size / _SLOWEST_BYTES_A_SECOND
            seconds = min(int(connection.least_seconds + work), _LONGEST_SECONDS)
            # A copy that has been replaced must not fence the newer one in turn.
            self._link.check_claim()
            connection.sender = Sender(self._cluster, self._name, seconds, connection.limits)
        self._began = self._began or time.monotonic()
        return connection.sender

    def _send_messages(self, skipped_topics: Collection[str] = ()) -> Sender:
        sender = self._sender()
        for topic, messages in zip(self._topics[self._sent :], self._buffer.read_frames(self._sent), strict=True):
            if topic not in skipped_topics:
                sender.send(topic, messages)
            self._sent += 1
        return sender

    def _send_all(self) -> None:
        consumed = self._link.consumed
        sender = self._sender()
        log = DeliveryLog(self._cluster, self._delivery, self.targets) if self._delivery.is_identified else None
        self._send_messages(log.skipped_topics if log else ())
        for group, offsets in log.offsets.items() if log else ():
            sender.send_offsets(offsets, self._cluster.as_outsider(group))
        if consumed and consumed.offsets:
            sender.send_offsets(consumed.offsets, consumed.membership)
        if self._receipt:
            sender.send_offsets(self._receipt.offsets(sender.limits), self._cluster.as_outsider(self._name))
        sender.flush()

    def _leave_a_note(self) -> None:
        """Gives the job a new receipt of no commit, so that having none can only mean that it has expired.

        The one that it replaces is of a commit that is settled, and may be about to expire.
        """
        connection = self._connection
        if time.monotonic() - connection.noted > _NOTE_SECONDS:
            self._cluster.store(self._name, Receipt(self._name, "none").offsets(connection.limits))
            connection.noted = time.monotonic()

    def _has_landed(self) -> bool:
        if consumed := self._link.consumed:
            sent = {each.partition: each.offset for each in consumed.offsets}
            stored = self._cluster.stored(consumed.group, consumed.topic, sent, settled=True)
            return sent == {each.partition: each.offset for each in stored}
        assert self._receipt is not None
        return note(self._cluster, self._name, self._cluster.address.topic) == self._receipt.text

    def _recover(self, error: KafkaError) -> None:
        """Returns if the transaction is worth sending again."""
        connection, consumed = self._connection, self._link.consumed
        allowed = connection.sender.seconds if connection.sender else _LONGEST_SECONDS
        has_timed_out = self._began is not None and time.monotonic() - self._began > allowed
        connection.drop_sender()
        self._failures += 1
        if consumed and error.code() in REBALANCED:
            raise regrouped(consumed.group)
        self._link.check_claim()
        if error.code() in _LASTING or self._failures >= _ATTEMPTS:
            raise self._cluster.failure(f"write to {', '.join(connection.limits)}", error)
        if not self._link.follower:  # Two runs that fence each other must not retry at the same moment.
            time.sleep(random.SystemRandom().uniform(0, _MAX_BACKOFF_SECONDS * self._failures))
        if has_timed_out and self._failures > 1:
            connection.least_seconds = int(4 * allowed)
