"""What a job's stream and its topic outputs know of each other. It lasts for all the commits of a push."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

from confluent_kafka import TopicPartition

from rowmill.protocols import Staging
from rowmill.streams import Follower


@dataclass(frozen=True)
class Consumed:
    """The offsets that a member of a group commits together with its rows."""

    group: str
    topic: str
    offsets: list[TopicPartition]
    membership: Any


@dataclass
class Link:
    has_output: bool = False
    # The rest is set by a stream, before each commit.
    follower: Follower | None = None
    consumed: Consumed | None = None
    # Raises if a newer copy of the job has taken over.
    check_claim: Callable[[], None] = lambda: None

    @staticmethod
    def of(staging: Staging) -> Link:
        return staging.keep(Link, lambda: nullcontext(Link()))
