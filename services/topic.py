"""A topic that is written and read with the plain client, so that it can judge rowmill."""

import json
import time
import uuid
from contextlib import closing

QUIET = {"log_level": 0}


def eventually(condition, seconds=60):
    """Waits until the condition gives a true value, and returns that."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.05)
    return result


def as_bytes(value):
    if isinstance(value, dict):
        value = json.dumps(value)
    return value.encode() if isinstance(value, str) else value


class Topic:
    def __init__(self, broker, name=None):
        # Imported here, so that test runs which use no topic do not load the client.
        import confluent_kafka.admin

        self.client = confluent_kafka
        self.broker = broker
        self.name = name or f"topic-{uuid.uuid4().hex[:12]}"
        self.url = f"{broker.address}/{self.name}"
        self.settings = {"bootstrap.servers": broker.servers, **QUIET}

    def admin(self, method, *arguments):
        """The result of one call of the admin client."""
        admin = self.client.admin.AdminClient(self.settings)
        (future,) = getattr(admin, method)(*arguments).values()
        return future.result(30)

    def create(self, partitions=1, **config):
        """`config` holds topic settings, with _ for each dot."""
        config = {name.replace("_", "."): str(value) for name, value in config.items()}
        self.admin("create_topics", [self.client.admin.NewTopic(self.name, partitions, config=config)])
        eventually(lambda: self.partitions() == partitions)
        return self

    def delete(self):
        self.admin("delete_topics", [self.name])
        eventually(lambda: self.partitions() == 0)

    def grow(self, partitions):
        self.admin("create_partitions", [self.client.admin.NewPartitions(self.name, partitions)])
        eventually(lambda: self.partitions() == partitions)

    def trim(self, before, partition=0):
        """Removes the messages before an offset, as retention does."""
        self.admin("delete_records", [self.client.TopicPartition(self.name, partition, before)])

    def partitions(self):
        admin = self.client.admin.AdminClient(self.settings)
        return len(admin.list_topics(self.name, timeout=30).topics[self.name].partitions)

    def produce(self, values, keys=None, partition=None, transaction=None):
        """Sends dicts as JSON, text and bytes as they are, and None as a tombstone.

        `transaction` is "commit" or "abort", or "open" to get the producer back with its transaction unfinished.
        """
        settings = {"enable.idempotence": True, "message.max.bytes": 50_000_000, "retry.backoff.ms": 10}
        if transaction:
            settings["transactional.id"] = uuid.uuid4().hex
        producer = self.client.Producer(self.settings | settings | {"queue.buffering.max.messages": 0})
        producer.list_topics(self.name, timeout=30)
        if transaction:
            producer.init_transactions(30)
            producer.begin_transaction()
        failures = []
        values = list(values)
        for value, key in zip(values, keys or [None] * len(values), strict=True):
            producer.produce(
                self.name,
                as_bytes(value),
                as_bytes(key),
                -1 if partition is None else partition,
                on_delivery=lambda error, _: error and failures.append(error),
            )
        assert producer.flush(60) == 0
        assert not failures
        if transaction in ("commit", "abort"):
            getattr(producer, f"{transaction}_transaction")(30)
        return producer if transaction == "open" else self

    def consumer(self, group="oracle", **settings):
        fixed = {"group.id": group, "enable.auto.commit": False, "enable.partition.eof": True, "fetch.wait.max.ms": 10}
        return closing(self.client.Consumer(self.settings | fixed | settings))

    def messages(self, isolation="read_committed"):
        """All messages so far, by partition and then offset. A topic that does not exist has none."""
        with self.consumer(**{"isolation.level": isolation, "fetch.queue.backoff.ms": 10}) as consumer:
            unfinished = set(consumer.list_topics(self.name, timeout=30).topics[self.name].partitions)
            start = self.client.OFFSET_BEGINNING
            consumer.assign([self.client.TopicPartition(self.name, each, start) for each in unfinished])
            found = []
            deadline = time.monotonic() + 120
            while unfinished:
                assert time.monotonic() < deadline, "the topic could not be read to its end"
                for message in consumer.consume(10_000, 0.01):
                    if message.error() is None:
                        found.append(message)
                    elif message.error().code() == self.client.KafkaError._PARTITION_EOF:
                        unfinished.discard(message.partition())
        return sorted(found, key=lambda message: (message.partition(), message.offset()))

    def values(self):
        """The committed messages as text, with None for a tombstone."""
        return [None if message.value() is None else message.value().decode() for message in self.messages()]

    def rows(self):
        """The committed JSON messages as dicts, with None for a tombstone."""
        return [None if value is None else json.loads(value) for value in self.values()]

    def group_offsets(self, group):
        """What a lag tool shows for a consumer group: the next offset of each partition that has one."""
        with self.consumer(group, **{"isolation.level": "read_uncommitted"}) as consumer:
            asked = [self.client.TopicPartition(self.name, each) for each in range(self.partitions())]
            return {each.partition: each.offset for each in consumer.committed(asked, 30) if each.offset >= 0}
