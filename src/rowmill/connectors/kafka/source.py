"""A topic as an input."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from rowmill.connectors.kafka.address import Address
from rowmill.connectors.kafka.json_values import JsonValues
from rowmill.connectors.kafka.messages import Format
from rowmill.connectors.kafka.reader import TopicReader
from rowmill.connectors.kafka.stream import OwnStream, SharedStream
from rowmill.connectors.kafka.text_values import TextValues
from rowmill.connectors.options import ReadOptions
from rowmill.errors import JobError
from rowmill.protocols import Output, Reader
from rowmill.streams import Follower, Stream, StreamSource


@dataclass(frozen=True)
class TopicSource(StreamSource):
    address: Address
    options: ReadOptions
    # None for JSON.
    sep: str | None
    follow: bool

    def open(self, notice: Callable[[str], None]) -> Sequence[Reader]:
        if self.options.group is not None or self.options.start == "latest":
            option = "group=" if self.options.group is not None else 'start="latest"'
            raise JobError(f"{option} needs checkpoint= (--checkpoint). Without one, a job reads the whole topic.")
        return [TopicReader(self.address, self._format(), notice)]

    def keeps_position_for(self, outputs: Sequence[Output]) -> bool:
        cluster = self.address.cluster
        return all(output.store.name == cluster if output.store else output.at_least_once for output in outputs)

    def connect(self, follower: Follower) -> Stream:
        is_member = follower.shared and not follower.dry_run
        return (SharedStream if is_member else OwnStream)(self.address, self._format(), follower)

    def _format(self) -> Format:
        return JsonValues(self.options) if self.sep is None else TextValues(self.options, self.sep)
