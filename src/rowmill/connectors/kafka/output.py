"""A topic as an output."""

import functools
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import polars as pl

from rowmill.columns import Columns
from rowmill.connectors.kafka.address import Address
from rowmill.connectors.kafka.cluster import Cluster
from rowmill.connectors.kafka.encoding import Encoder
from rowmill.connectors.kafka.link import Link
from rowmill.connectors.kafka.receipts import Receipt, note
from rowmill.connectors.kafka.sender import fence
from rowmill.connectors.kafka.transaction import Connection, Transaction
from rowmill.connectors.text_sink import check_writable_as_text
from rowmill.connectors.unfit import Check, CheckedOutput, refuse_unfit
from rowmill.connectors.writer import Discard
from rowmill.errors import JobError, OutputError
from rowmill.protocols import DELETE, Output, Sink, Staging
from rowmill.storage.journal import PREPARED, InDoubtError, Mark

_USUAL_LIMIT = 1 << 20


@dataclass(frozen=True)
class Brokers:
    """A cluster as the store that a commit hinges on."""

    address: Address

    @property
    def name(self) -> str:
        return self.address.cluster

    def has_committed(self, mark: Mark) -> bool:
        receipt = Receipt.of_mark(mark)
        with Cluster(self.address, OutputError) as cluster:
            fence(cluster, receipt.name)
            topic = self.address.topic
            found = note(cluster, receipt.name, topic) if cluster.topic(topic) else None
        if found is None:
            raise InDoubtError(
                f"A run ended while it was committing to {self.name}, which no longer knows the outcome: group "
                f"{receipt.name} has expired, or its topic was deleted. Look in {self.address.topic} for that run's "
                f"last rows. If they are there, rename {PREPARED} in the job's state to commit.json. If not, remove it."
            )
        return found == receipt.text


@dataclass(frozen=True)
class Rules:
    """What a topic demands of its messages."""

    limit: int
    is_compacted: bool

    @staticmethod
    def of(cluster: Cluster, address: Address) -> Rules:
        config = cluster.config(address.topic)
        given = address.number("message.max.bytes", 0)
        limit = int(config.get("max.message.bytes") or config.get("message.max.bytes") or given or _USUAL_LIMIT)
        policy = config.get("cleanup.policy") or config.get("log.cleanup.policy") or ""
        return Rules(min(limit, given or limit), "compact" in policy)


@dataclass(frozen=True)
class TopicOutput(CheckedOutput):
    address: Address
    # The columns of the value, or all if empty. `columns` also has those that are only in the key.
    values: tuple[str, ...]
    key: tuple[str, ...]
    # None for JSON.
    sep: str | None
    columns: tuple[str, ...] = ()
    deletes: bool = False

    @property
    def target(self) -> str:
        return str(self.address)

    @property
    def store(self) -> Brokers:
        return Brokers(self.address)

    def for_deletes(self) -> Output:
        return replace(self, deletes=True, columns=self.key) if self.key else self

    @property
    def accumulates(self) -> bool:
        return True

    def check(self, schema: pl.Schema) -> Check:
        with Cluster(self.address, OutputError) as cluster:
            return self._encoder(schema, Rules.of(cluster, self.address)).check

    def open_sink(self, schema: pl.Schema, staging: Staging | None) -> Sink:
        if staging is None:
            return Discard()
        connection, link, topic = Connection.of(self.address, staging), Link.of(staging), self.address.topic
        rules = staging.keep(self.target, lambda: nullcontext(self._prepare_topic(connection.cluster)))
        connection.limits[topic], link.has_output = rules.limit, True
        transaction = staging.join(self.store, lambda: Transaction(connection, link, staging.owner, staging.delivery))
        transaction.targets[topic] = (self.target, self.is_keyed)
        encode = functools.partial(_checked, self._encoder(schema, rules), self.name)
        return TopicSink(encode, functools.partial(transaction.add, topic))

    def _prepare_topic(self, cluster: Cluster) -> Rules:
        if cluster.topic(self.address.topic) is None:
            cluster.create(self.address.topic)
        return Rules.of(cluster, self.address)

    def _encoder(self, schema: pl.Schema, rules: Rules) -> Encoder:
        columns = Columns(pl.Schema({name: dtype for name, dtype in schema.items() if name != DELETE}))
        check_writable_as_text(columns.schema)
        if rules.is_compacted and not self.key:
            raise JobError(f"{self.name} is compacted, so its messages need keys. Give key= (--key).")
        key = columns.find_all(self.key) if columns.schema else []
        values = (columns.find_all(self.values) if not self.deletes else key) or list(columns.schema)
        return Encoder(tuple(values), tuple(key), self.sep, rules.limit, rules.is_compacted)


@dataclass(frozen=True)
class TopicSink(Sink):
    _encode: Callable[[pl.DataFrame], pl.DataFrame]
    _add: Callable[[pl.DataFrame], None] = field(repr=False)

    def encode(self, rows: pl.DataFrame) -> pl.DataFrame:
        return self._encode(rows)

    def encoder_on(self, cluster: object) -> Callable[[pl.DataFrame], Any]:
        return self._encode

    def append(self, encoded: pl.DataFrame) -> None:
        if encoded.height:
            self._add(encoded)


def _checked(encoder: Encoder, name: str, rows: pl.DataFrame) -> pl.DataFrame:
    messages = encoder(rows)
    refuse_unfit(encoder.unfit(messages), name)
    return messages
