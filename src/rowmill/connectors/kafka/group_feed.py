"""A feed whose partitions and offsets come from a consumer group that several copies of a job share."""

import functools
from collections.abc import Callable
from typing import Any

from confluent_kafka import Consumer, Message, TopicPartition

from rowmill.connectors.kafka.cluster import REBALANCED, Cluster, Offsets, Topic
from rowmill.connectors.kafka.feed import Feed
from rowmill.connectors.kafka.messages import Messages
from rowmill.connectors.options import ReadOptions
from rowmill.streams import InterruptedStreamError


def regrouped(group: str) -> InterruptedStreamError:
    return InterruptedStreamError(f"The partitions of group {group} were shared out anew.")


class GroupFeed(Feed):
    """`stored` gives the group's offsets for some partitions, once no transaction can change them."""

    def __init__(
        self,
        cluster: Cluster,
        topic: Topic,
        options: ReadOptions,
        group: str,
        ends: Offsets | None,
        stored: Callable[[list[int]], Offsets],
    ) -> None:
        super().__init__(cluster, topic, options, group, ends)
        self._group, self._stored = group, stored
        # The group's generation in which the partitions were given. The broker refuses offsets from an older one.
        self.membership: Any = None
        self._partitions: list[int] | None = None
        self._is_placed = self._has_changed = self._has_work = False
        self._consumer.subscribe([self._name], on_assign=self._on_assign, on_revoke=self._on_revoke)

    @property
    def ended(self) -> bool:
        return self._is_placed and super().ended

    def rewind(self) -> None:
        """Drops what was taken since the last commit. The next poll goes back to the group's offsets."""
        self._held, self._reached, self.offsets = [], {}, {}
        self._at_end.clear()
        self._is_placed = self._has_work = False

    def take(self, rows: int | None) -> tuple[Messages, bool]:
        messages, is_behind = super().take(rows)
        self._has_work |= len(messages) > 0
        return messages, is_behind

    def commit(self) -> None:
        """Stores the offsets outside any transaction."""
        commit = functools.partial(self._consumer.commit, offsets=self.list_committable(), asynchronous=False)
        if self.offsets and not self._cluster.ask(f"write to group {self._group}", commit, REBALANCED):
            raise regrouped(self._group)

    def committed(self) -> None:
        self._has_work = False

    def _take_up(self, partitions: range) -> None:
        """The group does that."""

    def _keep_up(self) -> None:
        super()._keep_up()
        if not self._is_placed and self._partitions is not None:
            self.assign(self._stored(self._partitions))
            self._is_placed = True

    def _poll(self, count: int, seconds: float) -> list[Message]:
        self._has_changed = False
        found = super()._poll(count, seconds)
        if not self._has_changed:
            return found
        had_work = self._has_work
        self.rewind()
        if had_work:
            raise regrouped(self._group)
        return []

    def _on_assign(self, consumer: Consumer, partitions: list[TopicPartition]) -> None:
        # Fetching starts in a later poll, so that no poll returns messages from both before and after a change.
        consumer.assign([])
        self._partitions, self._has_changed = [each.partition for each in partitions], True
        self.membership = consumer.consumer_group_metadata()

    def _on_revoke(self, consumer: Consumer, partitions: list[TopicPartition]) -> None:
        self._partitions, self._has_changed = None, True
