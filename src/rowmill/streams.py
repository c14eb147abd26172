"""The contracts between the engine and an input that grows, such as a topic."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from rowmill.errors import JobError, RowmillError
from rowmill.protocols import Block, Output, Reader, Source, Staging


class InterruptedStreamError(RowmillError):
    """The work since the last commit is void, as after a rebalance or a transaction that the broker gave up on.

    A stream or an output may raise it at any point. A checkpointed push drops that work and goes on from the last
    commit. Any other push ends with the message.
    """


class GotAheadError(JobError):
    """A step built on a row that was then rejected. The work can be redone if the rows can wait for each other now."""


@dataclass(frozen=True)
class Follower:
    """The job that reads a stream from a checkpoint."""

    # Made with the checkpoint, and the same in each run and in each copy of its folder. It is safe in names.
    identity: str
    # True if copies of the job may run at once, so that the stream's own system keeps the position.
    shared: bool
    # A dry run leaves no trace there, and does not disturb a copy that is running.
    dry_run: bool
    commit_seconds: float
    notice: Callable[[str], None]
    # True once the job has been asked to stop. A wait should then end soon.
    stopping: Callable[[], bool]
    outputs: Sequence[Output] = ()
    # Whether a step or an output deletes the key of a tombstone.
    applies_tombstones: bool = False


class Stream(Reader):
    """The engine calls `seek`, then for each commit: `wait` and `blocks` as often as needed, `join`, `committed`."""

    @abstractmethod
    def seek(self, position: Any) -> None:
        """Goes to what `position` gave at the last commit, or to the start for None, and sets `columns`.

        It is called again after an interruption. If the columns must come from messages, it waits for some.
        """

    def interrupted(self, error: InterruptedStreamError) -> None:
        """Called before the `seek` that follows such an error."""

    @abstractmethod
    def wait(self, seconds: float) -> bool:
        """Waits at most about this long, and says whether `blocks` would now move the position."""

    @abstractmethod
    def blocks(self, rows: int | None) -> Iterator[Block]:
        """Blocks of at most this many records, until it has caught up. The engine may stop taking them sooner."""

    @property
    @abstractmethod
    def ended(self) -> bool:
        """Whether it has given out all that there was when the push began. Never true if it is followed."""

    @abstractmethod
    def position(self) -> Any:
        """Just past the last block given out, and all else that a later run needs, such as the columns. As JSON."""

    @abstractmethod
    def join(self, staging: Staging) -> None:
        """Called just before a commit, with the sinks closed, to have the position committed in their transaction."""

    @abstractmethod
    def committed(self) -> None: ...

    @abstractmethod
    def close(self) -> None:
        """Does not raise."""


class StreamSource(Source):
    """Without a checkpoint, `open` reads it to its present end like any other input."""

    follow: bool

    @abstractmethod
    def keeps_position_for(self, outputs: Sequence[Output]) -> bool:
        """Whether its own system can commit the position so that each of these outputs has its guarantee."""

    @abstractmethod
    def connect(self, follower: Follower) -> Stream: ...
