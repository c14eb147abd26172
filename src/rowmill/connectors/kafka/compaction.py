"""Detects that log compaction may have removed a tombstone before the job read it."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence

from confluent_kafka import Message

_METADATA_PREFIX = "rowmill complete_at="


def get_time_ms() -> int:
    return time.time_ns() // 1_000_000


class CompactionGuard:
    """A broker keeps a tombstone for at least `delete.retention.ms` after it was written.

    A removed tombstone leaves only a gap in the offsets, as a superseded message or a transaction marker does. So a
    gap is safe exactly if the offsets in it were written more recently than that.
    """

    def __init__(self, config: Mapping[str, str], report_gap: Callable[[int, str], None]) -> None:
        """`report_gap` gets a partition and a description, and raises unless the user has accepted gaps."""
        is_compacted = "compact" in config.get("cleanup.policy", "")
        self._retention_ms = int(config["delete.retention.ms"]) if is_compacted else None
        self._report_gap = report_gap
        self._started_at = get_time_ms()
        # For each partition, a time before which none of the unread offsets was written.
        self._complete_at: dict[int, int] = {}

    def get_complete_time(self, partition: int) -> int:
        """A job that has read nothing yet has no key that a tombstone could delete."""
        return self._complete_at.get(partition, self._started_at)

    def restore(self, times: Mapping[int, int]) -> None:
        """Go back to the times that were committed with the offsets."""
        self._complete_at |= times

    def advance(self, partitions: Iterable[int], time_ms: int) -> None:
        for partition in partitions:
            self._complete_at[partition] = max(self.get_complete_time(partition), time_ms)

    def check(self, offsets: Mapping[int, int], messages: Sequence[Message], next_offsets: Mapping[int, int]) -> None:
        """Check the step from `offsets` to `next_offsets`, in which the consumer got `messages`."""
        if self._retention_ms is None:
            return
        now = get_time_ms()
        cutoff = now - self._retention_ms
        expected = {each: offset for each, offset in offsets.items() if self.get_complete_time(each) < cutoff}
        for message in messages if expected else ():
            if (partition := message.partition()) in expected:
                assert partition is not None
                offset = message.offset() or 0
                self._check_gap(partition, expected[partition], offset, cutoff)
                expected[partition] = offset + 1
                self.advance([partition], min(message.timestamp()[1], now))
        for partition, offset in expected.items():
            self._check_gap(partition, offset, next_offsets[partition], cutoff)

    def _check_gap(self, partition: int, start: int, end: int, cutoff: int) -> None:
        if start < end and self.get_complete_time(partition) < cutoff:
            self._report_gap(
                partition,
                f"offsets {start} to {end - 1} have no message, and the job is further behind than the topic's "
                f"delete.retention.ms ({self._retention_ms}), so compaction may have removed a tombstone before the "
                "job read it. The outputs would then keep a deleted key.",
            )
            self.advance([partition], get_time_ms())

    def format_metadata(self, partition: int) -> str:
        """Return the text to commit with a group's offset."""
        return f"{_METADATA_PREFIX}{self.get_complete_time(partition)}"


def parse_metadata(metadata: str | None) -> int | None:
    digits = (metadata or "").removeprefix(_METADATA_PREFIX)
    return int(digits) if digits != metadata and digits.isdecimal() else None
