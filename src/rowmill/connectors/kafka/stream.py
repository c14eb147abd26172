"""A topic that is read from a checkpoint."""

import secrets
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from typing import Any

import polars as pl
from confluent_kafka import TopicPartition

from rowmill.columns import Columns
from rowmill.connectors.kafka.address import Address
from rowmill.connectors.kafka.cluster import Cluster, Offsets
from rowmill.connectors.kafka.compaction import CompactionGuard, get_time_ms, parse_metadata
from rowmill.connectors.kafka.feed import FROM_GROUP, Feed, describe_offsets, pass_gap
from rowmill.connectors.kafka.group_feed import GroupFeed
from rowmill.connectors.kafka.json_values import WiderFieldsError, as_json, from_json
from rowmill.connectors.kafka.link import Consumed, Link
from rowmill.connectors.kafka.messages import Decoder, Format, MessageBlock
from rowmill.connectors.kafka.reader import existing, read_oldest_key_samples, survey
from rowmill.connectors.kafka.receipts import note
from rowmill.dtypes import ColumnTypes
from rowmill.errors import InputError, JobError, StateError
from rowmill.protocols import Block, Staging
from rowmill.streams import Follower, InterruptedStreamError, Stream


class TopicStream(Stream):
    """What the two ways of keeping a position have in common."""

    _feed: Feed
    _is_shared: bool

    def __init__(self, address: Address, format: Format, follower: Follower) -> None:
        self.name, self.sparse = str(address), not format.is_untyped
        self._address, self._format, self._options, self._follower = address, format, format.options, follower
        self._group = self._options.group or f"rowmill-{follower.identity}"
        self._claims = f"rowmill-claim-{follower.identity}"
        self._resources = ExitStack()
        self._starts: Offsets | None = None
        self._fields: ColumnTypes | None = None
        self._guard: CompactionGuard | None = None

    def seek(self, position: Any) -> None:
        follower = self._follower
        if follower.stopping():
            return
        if self._starts is not None:
            self._rewind(position)
            return
        self._cluster = self._resources.enter_context(
            Cluster(self._address, InputError, follower.notice, follower.stopping)
        )
        self._topic = existing(self._cluster)
        self._connected_at = get_time_ms()
        self._ends = None if self._options.follow else self._cluster.ends(self._topic.partitions)
        starts = self._starting_offsets(position)
        self._guard = self._create_guard(position, starts)
        self._begin(starts, is_new=position is None)
        self._find_columns(position, starts)
        self._feed = self._open_feed(starts)
        self._feed.guard = self._guard
        self._resources.callback(self._feed.close)
        self._starts = starts

    def interrupted(self, error: InterruptedStreamError) -> None:
        if isinstance(error, WiderFieldsError):
            self._fields = error.fields
            self._decode(error.fields)

    def wait(self, seconds: float) -> bool:
        return self._feed.wait(seconds)

    def blocks(self, rows: int | None) -> Iterator[Block]:
        is_behind = True
        while is_behind and not self.ended:
            messages, is_behind = self._feed.take(rows)
            if messages:
                yield MessageBlock(self.name, messages, self._decoder)

    def read_key_samples(self) -> pl.DataFrame:
        return read_oldest_key_samples(self._cluster, self._topic, self._format, self._decoder)

    @property
    def ended(self) -> bool:
        return self._feed.ended

    def position(self) -> Any:
        assert self._starts is not None
        self._advance_guard(self._feed.offsets)
        guard = self._guard
        return {
            "complete_at": {str(each): guard.get_complete_time(each) for each in self._feed.offsets} if guard else {},
            "topic": self._address.topic,
            "id": self._topic.id,
            "offsets": {str(partition): at for partition, at in sorted((self._starts | self._feed.offsets).items())},
            "group": self._group if self._is_shared else None,
            "text": self._format.is_untyped,
            "fields": as_json(pl.Struct(self._fields)) if self._fields else None,
        }

    def close(self) -> None:
        self._resources.close()

    @abstractmethod
    def _begin(self, starts: Offsets, *, is_new: bool) -> None:
        """Does what must precede the wait for a first message."""

    @abstractmethod
    def _open_feed(self, starts: Offsets) -> Feed: ...

    @abstractmethod
    def _rewind(self, position: Any) -> None: ...

    def _create_guard(self, position: Any, starts: Offsets) -> CompactionGuard | None:
        if not self._follower.applies_tombstones:
            return None
        guard = self._guard = CompactionGuard(self._cluster.config(self._address.topic), self._report_gap)
        if position and self._topic.has_id(position["id"]):
            guard.restore(_read_complete_times(position))
        # A run that finds no message makes no commit, and tells only the group that the job was up to date.
        self._restore_guard_from_group(starts)
        self._advance_guard(starts)
        self._initial_times = {partition: guard.get_complete_time(partition) for partition in starts}
        return guard

    def _restore_guard_from_group(self, offsets: Offsets) -> None:
        if self._guard is None:
            return
        for stored in self._cluster.stored(self._group, self._address.topic, offsets, settled=False):
            if stored.offset == offsets[stored.partition] and (time_ms := parse_metadata(stored.metadata)):
                self._guard.restore({stored.partition: time_ms})

    def _advance_guard(self, offsets: Offsets) -> None:
        if self._guard and self._ends is not None:
            complete = [partition for partition, offset in offsets.items() if offset >= self._ends.get(partition, 0)]
            self._guard.advance(complete, self._connected_at)

    def _report_gap(self, partition: int, description: str) -> None:
        pass_gap(f"{self.name}, partition {partition}: {description}", self._cluster, self._options, "the next message")

    def _starting_offsets(self, position: Any) -> Offsets:
        name, partitions = self._address.topic, self._topic.partitions
        oldest = self._cluster.starts(partitions)
        # Where "latest" was for a run that never got to commit, only the group knows.
        has_begun = position is None and self._options.start == "latest" and note(self._cluster, self._claims, name)
        uses_group = self._follower.shared or has_begun or self._options.start == FROM_GROUP
        in_group = self._in_group(self._group, settled=False) if uses_group else {}
        if position is None:
            is_latest = self._options.start == "latest" and not in_group
            return (self._cluster.ends(partitions) if is_latest else oldest) | in_group
        if position["topic"] != name:
            raise JobError(
                f"The checkpoint is for topic {position['topic']!r}, not {name!r}. Give another checkpoint=."
            )
        if not self._topic.has_id(position["id"]):
            gap = f"{self.name} was deleted and created again, or is on another cluster than the checkpoint's topic."
            pass_gap(gap, self._cluster, self._options)
            return oldest | in_group
        saved = _offsets_of(position)
        if (group := position["group"]) is not None:
            # The position that some copy once saved is stale, but shows which offsets the group must have.
            is_same = self._follower.shared and group == self._group
            kept = in_group if is_same else self._in_group(group, settled=True)
            if lost := sorted(set(saved) - set(kept)):
                gap = (
                    f"Group {group} has lost its offset in {self.name}, partition {lost[0]}: it expired or was deleted."
                )
                pass_gap(f"{gap} Messages would be read twice.", self._cluster, self._options)
            saved = {partition: oldest[partition] for partition in lost} | kept
        return {partition: max(saved.get(partition, 0), in_group.get(partition, 0)) for partition in partitions}

    def _find_columns(self, position: Any, starts: Offsets) -> None:
        format = self._format
        found = format.declared() if format.is_untyped else None
        if found is None and position and position["fields"] and position["text"] == format.is_untyped:
            found = {name: from_json(dtype) for name, dtype in position["fields"]}
        if found is None:
            found = survey(self._cluster, self._topic, format, starts, self._ends, self._follower.stopping)
        fields = format.settle(found or {}, open_ended=True)
        self._fields = None if found is None else fields
        if found is None and (self._follower.stopping() or not fields):
            self.columns = Columns(pl.Schema())
        else:
            self._decode(fields)

    def _decode(self, fields: ColumnTypes) -> None:
        self._decoder = Decoder(self.name, self._format, fields)
        self.columns = self._decoder.columns

    def _in_group(self, group: str, partitions: Sequence[int] = (), *, settled: bool) -> Offsets:
        stored = self._cluster.stored(group, self._address.topic, partitions or self._topic.partitions, settled=settled)
        return {each.partition: each.offset for each in stored}

    def _store(self, offsets: Offsets) -> bool:
        return self._cluster.store(self._group, describe_offsets(self._address.topic, offsets, self._guard))


class OwnStream(TopicStream):
    """One copy of the job reads all partitions. The checkpoint holds its offsets, and the group only shows them.

    Each run writes a token to a group of its own, and a run that finds another's token there has been replaced.
    The producer's epoch cannot tell that, since a transaction that times out fences its producer too.
    """

    _is_shared = False

    def join(self, staging: Staging) -> None:
        link = Link.of(staging)
        link.follower, link.check_claim = self._follower, self._check_claim
        staging.before_commit(self._feed.look)

    def committed(self) -> None:
        self._show(self._feed.offsets)

    def _begin(self, starts: Offsets, *, is_new: bool) -> None:
        self._token, self._is_told = secrets.token_hex(8), False
        shown = self._in_group(self._group, settled=False)
        if again := sum(max(shown.get(partition, 0) - offset, 0) for partition, offset in starts.items()):
            finding = f"Group {self._group} is {again:,} offsets ahead of the checkpoint"
            self._refuse_repeated_rows(finding, is_new)
            self._follower.notice(f"{finding}. The job goes by the checkpoint.")
        if not self._follower.dry_run:
            self._show(starts)
            self._claim()

    def _refuse_repeated_rows(self, finding: str, is_new: bool) -> None:
        """A copy of a checkpoint may take over a job that writes topics, since it fences the older run."""
        for output in self._follower.outputs if self._options.start != "earliest" else ():
            if output.store is None or not output.accumulates or output.is_keyed:
                continue
            if is_new or output.store.name != self._address.cluster:
                raise StateError(
                    f"{finding}, as it is after the checkpoint was lost or restored, so {output.name} would get rows "
                    f'twice. To continue from the group, pass start="{FROM_GROUP}" and group= (--start {FROM_GROUP} '
                    f'--group {self._group}). To add the rows again, pass start="earliest" (--start earliest).'
                )

    def _open_feed(self, starts: Offsets) -> Feed:
        feed = Feed(self._cluster, self._topic, self._options, self._group, self._ends)
        with ExitStack() as on_failure:
            on_failure.callback(feed.close)
            feed.assign(starts)
            on_failure.pop_all()
        if not self._follower.dry_run:
            feed.on_look = self._check_claim
        return feed

    def _rewind(self, position: Any) -> None:
        assert self._starts is not None
        is_of_this_run = position and self._topic.has_id(position["id"]) and position["group"] is None
        if self._guard:
            self._guard.restore(self._initial_times)
            for partition, time_ms in _read_complete_times(position).items() if is_of_this_run else ():
                self._guard.advance([partition], time_ms)
        self._feed.assign(self._starts | (_offsets_of(position) if is_of_this_run else {}))

    def _claim(self) -> None:
        self._cluster.store(self._claims, [TopicPartition(self._address.topic, 0, 0, self._token)])

    def _check_claim(self) -> None:
        token = note(self._cluster, self._claims, self._address.topic)
        if token is None:  # It has expired.
            self._claim()
        elif token != self._token:
            raise StateError(
                f"A newer copy of this job has taken over {self.name}, with a copy of its checkpoint. "
                "This copy has stopped, and its work since the last commit is void."
            )

    def _show(self, offsets: Offsets) -> None:
        # The commit has happened, so a request to stop must not void it.
        with suppress(InterruptedStreamError):
            if not self._store(offsets) and not self._is_told:
                self._is_told = True
                self._follower.notice(f"Group {self._group} has other members, so it cannot show this job's offsets.")


class SharedStream(TopicStream):
    """Copies of the job divide the partitions between them. The group holds the offsets."""

    _is_shared = True
    _feed: GroupFeed

    def join(self, staging: Staging) -> None:
        link, feed = Link.of(staging), self._feed
        link.follower = self._follower
        link.consumed = Consumed(self._group, self._address.topic, feed.list_committable(), feed.membership)
        if not link.has_output:  # All rows are out by then, and the offsets are the whole commit.
            staging.before_commit(feed.commit)

    def committed(self) -> None:
        self._feed.committed()

    def _begin(self, starts: Offsets, *, is_new: bool) -> None:
        """Gives the group an offset in every partition. If it has members, the first of them has done so."""
        in_group = self._in_group(self._group, settled=False)
        if ahead := {partition: at for partition, at in starts.items() if at > in_group.get(partition, -1)}:
            self._store(ahead)

    def _open_feed(self, starts: Offsets) -> Feed:
        return GroupFeed(self._cluster, self._topic, self._options, self._group, self._ends, self._settled)

    def _rewind(self, position: Any) -> None:
        self._feed.rewind()

    def _settled(self, partitions: list[int]) -> Offsets:
        """A partition that has no offset yet is new."""
        assert self._starts is not None
        stored = self._in_group(self._group, partitions, settled=True) if partitions else {}
        self._restore_guard_from_group(stored)
        return {partition: stored.get(partition, self._starts.get(partition, 0)) for partition in partitions}


def _read_complete_times(position: Any) -> dict[int, int]:
    """A position of format version 1 has none."""
    return {int(partition): time_ms for partition, time_ms in position.get("complete_at", {}).items()}


def _offsets_of(position: Any) -> Offsets:
    return {int(partition): offset for partition, offset in position["offsets"].items()}
