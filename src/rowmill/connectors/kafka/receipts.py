"""How a cluster remembers commits: as notes on the offsets of groups that read nothing.

Offsets are the one thing besides messages that a transaction can carry, and they need no topic of their own.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from confluent_kafka import TopicPartition

from rowmill.connectors.kafka.cluster import Cluster
from rowmill.storage.journal import Mark


@dataclass(frozen=True)
class Receipt:
    # The name of both the group and the transactional id, so that a question can first fence the writer.
    name: str
    text: str

    @classmethod
    def of_mark(cls, mark: Mark) -> Self:
        return cls(transactional_id(mark.owner), f"{mark.commit}-{mark.attempt}")

    def offsets(self, topics: Iterable[str]) -> list[TopicPartition]:
        return [TopicPartition(topic, 0, 0, self.text) for topic in topics]


def transactional_id(owner: str) -> str:
    return f"rowmill-commit-{owner[:48]}"


def note(cluster: Cluster, group: str, topic: str) -> str | None:
    """It goes when the topic is deleted, and by default a week after it was written."""
    return next((each.metadata or "" for each in cluster.stored(group, topic, [0], settled=True)), None)
