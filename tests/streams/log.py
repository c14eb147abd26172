"""A stream in memory, for tests that run hundreds of jobs or need to choose the moment of an interruption."""

from dataclasses import dataclass, field

import polars as pl

from rowmill.columns import Columns
from rowmill.connectors.blocks import numbered
from rowmill.protocols import Block, Parsed
from rowmill.streams import InterruptedStreamError, Stream, StreamSource


@dataclass(frozen=True)
class Tombstone:
    key: str | None


@dataclass(eq=False)
class Log(StreamSource):
    # Dicts and tombstones.
    messages: list
    schema: dict
    # How many messages come before it has caught up, each time.
    burst: int = 3
    # It is interrupted once just before the commit of each of these offsets.
    interruptions: set = field(default_factory=set)
    follow: bool = False
    untyped: set = field(default_factory=set)

    def open(self, notice):
        stream = LogStream(self, burst=len(self.messages))
        stream.seek(None)
        return [stream]

    def keeps_position_for(self, outputs):
        return False

    def connect(self, follower):
        return LogStream(self, self.burst)


@dataclass
class LogBlock(Block):
    messages: list
    schema: dict

    def read(self):
        rows = {place: message for place, message in enumerate(self.messages) if isinstance(message, dict)}
        keys = {place: message.key for place, message in enumerate(self.messages) if place not in rows}
        tombstones = numbered(
            pl.DataFrame({"key": list(keys.values())}, {"key": pl.String}).cast(pl.Binary), list(keys)
        )
        return Parsed(numbered(pl.DataFrame(list(rows.values()), self.schema), list(rows)), (), tombstones)


class LogStream(Stream):
    name = "log"

    def __init__(self, log, burst):
        self.log, self.burst, self.columns = log, burst, Columns(pl.Schema(log.schema), frozenset(log.untyped))

    def seek(self, position):
        self.offset = self.start = position or 0

    def wait(self, seconds):
        return self.offset < len(self.log.messages)

    def blocks(self, rows):
        end = min(self.offset + self.burst, len(self.log.messages))
        while self.offset < end:
            start, self.offset = self.offset, min(self.offset + (rows or end), end)
            yield LogBlock(self.log.messages[start : self.offset], self.log.schema)

    @property
    def ended(self):
        return not self.log.follow and self.offset == len(self.log.messages)

    def position(self):
        return self.offset

    def join(self, staging):
        if hit := self.log.interruptions & set(range(self.start, self.offset)):
            self.log.interruptions -= {min(hit)}
            raise InterruptedStreamError("The log was interrupted.")

    def committed(self):
        self.start = self.offset

    def close(self):
        self.log = None
