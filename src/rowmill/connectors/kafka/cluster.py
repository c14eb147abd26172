"""A connection to a cluster: it makes clients, asks about topics and groups, and waits while the brokers are away."""

import functools
import logging
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent import futures
from dataclasses import dataclass
from typing import Any, Self

from confluent_kafka import (
    OFFSET_BEGINNING,
    OFFSET_END,
    Consumer,
    KafkaError,
    KafkaException,
    Message,
    TopicCollection,
    TopicPartition,
)
from confluent_kafka.admin import AdminClient, ConfigResource, NewTopic, ResourceType  # type: ignore[attr-defined]

from rowmill.connectors.kafka.address import Address
from rowmill.connectors.kafka.background import ends_within, in_background
from rowmill.errors import JobError, RowmillError
from rowmill.streams import InterruptedStreamError

# For each partition, the offset of the next message.
Offsets = dict[int, int]

# A consumer that keeps no offsets still has to name a group.
NO_GROUP = "rowmill-reader"
FIRST_CONTACT_SECONDS = 5
_REQUEST_SECONDS = 3
_PAUSE_SECONDS = 0.1
# Not under "rowmill", whose records are notices for the user.
_LOG = logging.getLogger("librdkafka")
_LOG.addHandler(logging.NullHandler())


def codes(names: str) -> frozenset[int]:
    return frozenset(getattr(KafkaError, name) for name in names.split())


PASSING = codes(
    "_TIMED_OUT _TIMED_OUT_QUEUE _TRANSPORT _ALL_BROKERS_DOWN _RESOLVE _WAIT_COORD _DESTROY_BROKER REQUEST_TIMED_OUT "
    "NETWORK_EXCEPTION BROKER_NOT_AVAILABLE COORDINATOR_NOT_AVAILABLE COORDINATOR_LOAD_IN_PROGRESS NOT_COORDINATOR "
    "LEADER_NOT_AVAILABLE NOT_LEADER_FOR_PARTITION REPLICA_NOT_AVAILABLE NOT_CONTROLLER OFFSET_NOT_AVAILABLE "
    "FENCED_LEADER_EPOCH UNKNOWN_LEADER_EPOCH KAFKA_STORAGE_ERROR UNSTABLE_OFFSET_COMMIT"
)
MISSING = codes("UNKNOWN_TOPIC_OR_PART UNKNOWN_TOPIC_ID _UNKNOWN_TOPIC _UNKNOWN_PARTITION")
# The member that read the messages is no longer in the group as it was.
REBALANCED = codes("UNKNOWN_MEMBER_ID ILLEGAL_GENERATION REBALANCE_IN_PROGRESS _ASSIGNMENT_LOST _MAX_POLL_EXCEEDED")
_TURNED_AWAY = codes("_AUTHENTICATION _SSL")


@dataclass(frozen=True)
class Topic:
    # Another after the topic has been deleted and created again. Empty if the cluster does not tell it.
    id: str
    partitions: range

    def has_id(self, topic_id: str) -> bool:
        return not self.id or not topic_id or self.id == topic_id


class Cluster:
    """`error` is the kind of error that it raises, as an input or as an output."""

    def __init__(
        self,
        address: Address,
        error: type[RowmillError],
        notice: Callable[[str], None] = lambda _: None,
        stopping: Callable[[], bool] = lambda: False,
    ) -> None:
        self.address, self.notice, self._error, self._stopping = address, notice, error, stopping
        self._is_away = False
        self._request: futures.Future[Any] | None = None
        self._outsiders: dict[tuple[str, bool], Consumer] = {}
        # The callback does not refer to this object, so that no cycle keeps a client's threads alive.
        self._troubles: dict[int, str] = {}
        # The client reports a group that the user may not use only once, as an event. Its requests just time out.
        self._denied_groups: dict[str, KafkaError] = {}
        self._admin = self.client(AdminClient)
        try:
            self._reach()
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        closings = [outsider.close for outsider in self._outsiders.values()]
        self.release(*closings, functools.partial(self._admin.__exit__, None, None, None))

    def release(self, *closings: Callable[[], object]) -> None:
        """Closes clients, once no request is using them. In an outage it does not wait for that."""
        pending = [self._request] if self._request else []
        outcomes = [in_background(functools.partial(_after, pending, close)) for close in closings]
        futures.wait(outcomes, _PAUSE_SECONDS if self._is_away else _REQUEST_SECONDS)

    def client[T](self, kind: Callable[[dict[str, Any]], T], usual: Mapping[str, Any] = {}, **fixed: Any) -> T:
        """The user's settings replace the `usual` ones. In the names of the fixed ones, _ stands for a dot."""
        troubles, given = self._troubles, self.address.settings
        settings = {
            "client.id": "rowmill",
            "reconnect.backoff.max.ms": 1000,
            "socket.nagle.disable": True,
            "socket.keepalive.enable": True,
            **({} if "debug" in given else {"logger": _LOG}),
            **usual,
            **given,
            **{name.replace("_", "."): value for name, value in fixed.items()},
            "bootstrap.servers": self.address.servers,
            "allow.auto.create.topics": False,
            "error_cb": lambda error: troubles.update({error.code(): error.str()}),
        }
        try:
            return kind(settings)
        except (KafkaException, TypeError, ValueError) as error:
            reason = error.args[0].str() if isinstance(error, KafkaException) else error
            raise JobError(f"The settings for {self.address} cannot be used: {reason}") from None

    def failure(self, doing: str, error: KafkaError) -> RowmillError:
        return self._error(f"Cannot {doing} at {self.address.cluster}: {error.str().rstrip('.')}.")

    def await_brokers(self) -> bool:
        """Returns when they answer, and says whether all had been down since it was last called."""
        self.topic(self.address.topic)
        return self._troubles.pop(KafkaError._ALL_BROKERS_DOWN, None) is not None

    def topic(self, name: str) -> Topic | None:
        if not self._has_controller:
            return self.ask(f"look up topic {name}", functools.partial(self._fetch_topic_metadata, name), MISSING)
        found = self._administer(f"look up topic {name}", "describe_topics", TopicCollection([name]), MISSING)
        return found and Topic(str(found.topic_id), range(len(found.partitions)))

    def create(self, name: str) -> None:
        """With the cluster's usual number of partitions and replicas."""
        self._administer(f"create topic {name}", "create_topics", [NewTopic(name)], codes("TOPIC_ALREADY_EXISTS"))
        # Brokers learn of a new topic one by one.
        deadline = time.monotonic() + FIRST_CONTACT_SECONDS
        while self.topic(name) is None and time.monotonic() < deadline:
            time.sleep(_PAUSE_SECONDS / 10)

    def config(self, name: str) -> dict[str, str]:
        """The topic's settings, or a broker's if there is no such topic. Empty for a user who may not see them."""
        if not self._has_controller:
            return {}
        if self.topic(name):
            resource = ConfigResource(ResourceType.TOPIC, name)
        else:
            resource = ConfigResource(ResourceType.BROKER, str(self._broker))
        hidden = codes("TOPIC_AUTHORIZATION_FAILED CLUSTER_AUTHORIZATION_FAILED")
        found = self._administer(f"read the settings of topic {name}", "describe_configs", [resource], hidden)
        return {setting: entry.value for setting, entry in (found or {}).items()}

    def starts(self, partitions: Iterable[int]) -> Offsets:
        return self._offsets(partitions, OFFSET_BEGINNING, settled=False)

    def ends(self, partitions: Iterable[int], *, settled: bool = True) -> Offsets:
        """What is settled ends where the first open transaction begins."""
        return self._offsets(partitions, OFFSET_END, settled=settled)

    def stored(self, group: str, topic: str, partitions: Iterable[int], *, settled: bool) -> list[TopicPartition]:
        """A group's offsets. With `settled`, it waits for the outcome of transactions that would change them."""
        asked, outsider = [TopicPartition(topic, each) for each in partitions], self._outsider(group, settled)
        found = asked and self.ask(
            f"read group {group}", lambda: outsider.committed(asked, _REQUEST_SECONDS), group=group
        )
        return [each for each in found or () if each.offset >= 0]

    def store(self, group: str, offsets: list[TopicPartition]) -> bool:
        """Sets a group's offsets from outside. False if the group has members, which alone may set them."""
        commit = functools.partial(self._outsider(group, True).commit, offsets=offsets, asynchronous=False)
        return bool(self.ask(f"write to group {group}", commit, REBALANCED, group=group))

    def close_offset_client(self, group: str) -> None:
        """Free the client that `stored` or `as_outsider` opened for a group."""
        if consumer := self._outsiders.pop((group, True), None):
            self.release(consumer.close)

    def has_had_messages(self, name: str) -> bool:
        """Return whether any message was ever written to the topic, even if retention has deleted it."""
        topic = self.topic(name)
        return topic is not None and any(self._offsets(topic.partitions, OFFSET_END, name, settled=False).values())

    def as_outsider(self, group: str) -> Any:
        """What a transaction needs to set the offsets of a group that has no members."""
        return self._outsider(group, True).consumer_group_metadata()

    def ask[T](
        self, doing: str, call: Callable[[], T], tolerated: frozenset[int] = frozenset(), *, group: str = ""
    ) -> T | None:
        """The result of a request, for as long as it takes. None after a tolerated error.

        `group` is the consumer group that the request is about, if any.
        """
        start, misses = time.monotonic(), 0
        if self._request and not self._request.done():  # It was left when the job was stopped, and holds its client.
            self._waiting()
        while True:
            self._request = request = in_background(call)
            while not ends_within(request, _PAUSE_SECONDS):
                # A request about a denied group ends at its timeout, and is no sign of an outage.
                if time.monotonic() - start >= _REQUEST_SECONDS + (5 * _PAUSE_SECONDS if group else 0):
                    self._waiting()
            self._serve_callbacks()
            try:
                result: T = _checked(request.result())
            except KafkaException as failure:
                error: KafkaError = failure.args[0]
            else:
                self._answered()
                return result
            error = self._denied_groups.get(group, error)
            if error.code() in tolerated:
                return None
            # A broker may not know of a partition that was just made, nor a client of any while no broker answers.
            if error.code() in MISSING and misses < FIRST_CONTACT_SECONDS / _PAUSE_SECONDS:
                misses += 1
                self.await_brokers()
            elif error.code() not in PASSING:
                raise self.failure(doing, error)
            elif time.monotonic() - start >= _REQUEST_SECONDS:
                self._waiting()
            time.sleep(_PAUSE_SECONDS)

    def _administer(self, doing: str, method: str, asked: object, tolerated: frozenset[int]) -> Any:
        def call() -> Any:
            (answer,) = getattr(self._admin, method)(asked, request_timeout=_REQUEST_SECONDS).values()
            return answer.result()

        return self.ask(doing, call, tolerated)

    def _outsider(self, group: str, settled: bool) -> Consumer:
        """A consumer that only asks. The admin client's requests about offsets can crash the process in an outage."""
        if (group, settled) not in self._outsiders:
            self._outsiders[group, settled] = self.client(
                Consumer,
                group_id=group,
                enable_auto_commit=False,
                isolation_level="read_committed" if settled else "read_uncommitted",
                # How long a commit waits for the group's coordinator.
                session_timeout_ms=int(1000 * _REQUEST_SECONDS),
            )
        return self._outsiders[group, settled]

    def _offsets(self, partitions: Iterable[int], which: int, topic: str | None = None, *, settled: bool) -> Offsets:
        name = topic or self.address.topic
        outsider = self._outsider(NO_GROUP, settled)
        asked = [TopicPartition(name, each, which) for each in partitions]

        def call() -> list[TopicPartition]:
            outsider.list_topics(name, _REQUEST_SECONDS)  # It would not know of partitions that were added.
            return outsider.offsets_for_times(asked, _REQUEST_SECONDS)

        found = asked and self.ask(f"read topic {name}", call)
        return {each.partition: each.offset for each in found or ()}

    def _serve_callbacks(self) -> None:
        """Log lines and errors would otherwise pile up."""
        self._admin.poll(0)
        for (group, _), outsider in self._outsiders.items():
            for error in filter(None, map(Message.error, outsider.consume(100, 0))):
                if error.code() == KafkaError.GROUP_AUTHORIZATION_FAILED:
                    self._denied_groups[group] = error

    def _fetch_topic_metadata(self, name: str) -> Topic:
        metadata = self._admin.list_topics(name, _REQUEST_SECONDS).topics[name]
        if metadata.error:
            raise KafkaException(metadata.error)
        return Topic("", range(len(metadata.partitions)))

    def _reach(self) -> None:
        deadline = time.monotonic() + self.address.number("socket.connection.setup.timeout.ms", 0) / 1000
        deadline = max(deadline, time.monotonic() + FIRST_CONTACT_SECONDS)
        # Every broker answers a metadata request, whereas the admin API needs a controller.
        answer = in_background(
            functools.partial(self._admin.list_topics, self.address.topic, deadline - time.monotonic())
        )
        self._request = answer
        while not ends_within(answer, _PAUSE_SECONDS) and _TURNED_AWAY.isdisjoint(self._troubles):
            self._admin.poll(0)
        if answer.done() and answer.exception() is None:
            metadata = answer.result()
            self._broker = min(metadata.brokers, default=0)
            self._has_controller = metadata.controller_id in metadata.brokers
            return
        self._admin.poll(0)
        self._troubles.pop(KafkaError._ALL_BROKERS_DOWN, None)
        reasons = [text for code, text in self._troubles.items() if code in _TURNED_AWAY] or self._troubles.values()
        raise self._error(
            f"Cannot connect to {self.address.cluster}: {next(iter(reasons), 'no broker answered')}. "
            "Check the address and the security settings, and that the broker is running."
        )

    def _waiting(self) -> None:
        if self._stopping():
            raise InterruptedStreamError(f"The job was stopped while it waited for {self.address.cluster}.")
        if not self._is_away:
            self._is_away = True
            self.notice(f"{self.address.cluster} does not answer. Waiting for it.")

    def _answered(self) -> None:
        if self._is_away:
            self._is_away = False
            self.notice(f"{self.address.cluster} answers again.")


def _after(requests: list[futures.Future[Any]], close: Callable[[], object]) -> None:
    futures.wait(requests)
    close()


def _checked[T](result: T) -> T:
    for partition in result if isinstance(result, list) else ():
        if partition.error:
            raise KafkaException(partition.error)
    return result
