"""Reading a topic, and finding its columns."""

from collections.abc import Callable, Iterator
from contextlib import closing

import polars as pl

from rowmill.connectors.csv_header import MAX_COLUMNS
from rowmill.connectors.kafka.address import Address
from rowmill.connectors.kafka.cluster import NO_GROUP, Cluster, Offsets, Topic
from rowmill.connectors.kafka.feed import Feed
from rowmill.connectors.kafka.messages import Decoder, Format, MessageBlock
from rowmill.dtypes import ColumnTypes, promote_schemas
from rowmill.errors import InputError
from rowmill.protocols import Block, Reader

# How many messages of a followed topic its columns are taken from, if it has that many.
SAMPLE = 10_000
_WAIT_SECONDS = 0.1
_FORMAT_ADVICE = "If they are not JSON objects, give format= (--format) or sep= (--sep)."


class TopicReader(Reader):
    """From the start to what is now the end. It holds no connection between finding the columns and `blocks`."""

    def __init__(self, address: Address, format: Format, notice: Callable[[str], None]) -> None:
        self.name, self.sparse = str(address), not format.is_untyped
        self._address, self._format, self._notice = address, format, notice
        with Cluster(address, InputError, notice) as cluster:
            self._topic = existing(cluster)
            self._starts = cluster.starts(self._topic.partitions)
            self._ends = cluster.ends(self._topic.partitions)
            found = survey(cluster, self._topic, format, self._starts, self._ends)
        self.size = sum(self._ends.values()) - sum(self._starts.values())
        self._decoder = Decoder(self.name, format, format.settle(found or {}, open_ended=not found))
        self.columns = self._decoder.columns

    def blocks(self, rows: int | None) -> Iterator[Block]:
        with (
            Cluster(self._address, InputError, self._notice) as cluster,
            closing(Feed(cluster, self._topic, self._format.options, NO_GROUP, self._ends)) as feed,
        ):
            feed.assign(self._starts)
            while not feed.ended:
                if feed.wait(_WAIT_SECONDS) and (messages := feed.take(rows)[0]):
                    yield MessageBlock(self.name, messages, self._decoder)

    def read_key_samples(self) -> pl.DataFrame:
        with Cluster(self._address, InputError, self._notice) as cluster:
            return read_oldest_key_samples(cluster, self._topic, self._format, self._decoder)


def read_oldest_key_samples(cluster: Cluster, topic: Topic, format: Format, decoder: Decoder) -> pl.DataFrame:
    """Read with a separate consumer, up to the first block that has a row with a message key."""
    with closing(Feed(cluster, topic, format.options, NO_GROUP, cluster.ends(topic.partitions))) as feed:
        feed.assign(cluster.starts(topic.partitions))
        while not feed.ended:
            if feed.wait(_WAIT_SECONDS):
                messages = feed.take(None)[0]
                if messages.sampled_keys and (samples := decoder(messages).key_samples).height:
                    return samples
    return pl.DataFrame()


def existing(cluster: Cluster) -> Topic:
    address = cluster.address
    if (topic := cluster.topic(address.topic)) is None:
        raise InputError(f"There is no topic {address.topic!r} at {address.cluster}. Check its name, or create it.")
    return topic


def survey(
    cluster: Cluster,
    topic: Topic,
    format: Format,
    starts: Offsets,
    ends: Offsets | None,
    stopping: Callable[[], bool] = lambda: False,
) -> ColumnTypes | None:
    """The fields of all messages up to `ends`. Without those, of the first ones, for which it waits.

    None if no message had any.
    """
    if (declared := format.declared()) is not None:
        return declared
    found: ColumnTypes = {}
    present = ends or cluster.ends(topic.partitions)
    seen, is_told, no_columns = 0, False, f"No message in {cluster.address} has shown any columns."
    with closing(Feed(cluster, topic, format.options, NO_GROUP, ends)) as feed:
        feed.assign(starts)
        while not feed.ended and not stopping():
            if feed.wait(_WAIT_SECONDS):
                values = format.utf8(feed.take(None)[0].values)[0]
                found = promote_schemas(found, format.survey(values))
                seen += len(values)
            if len(found) > MAX_COLUMNS:
                raise InputError(f"{cluster.address} has more columns than the limit of {MAX_COLUMNS:,}.")
            has_all = not ends and all(feed.offsets[partition] >= end for partition, end in present.items())
            if found and (format.is_untyped or has_all or (not ends and seen >= SAMPLE)):
                break
            if has_all and seen and not is_told:
                is_told = True
                cluster.notice(f"{no_columns} Waiting for one that does. {_FORMAT_ADVICE}")
    if ends and seen and not found:
        cluster.notice(f"{no_columns} {_FORMAT_ADVICE}")
    return found or None
