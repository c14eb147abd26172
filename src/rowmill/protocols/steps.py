"""What the engine asks of a step, and what a step can ask of it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import polars as pl

from rowmill.columns import Columns
from rowmill.protocols.inputs import Reader, Source
from rowmill.protocols.runners import Cluster, Pool
from rowmill.storage.delivery import Delivery
from rowmill.storage.state import State

if TYPE_CHECKING:
    from rowmill.protocols.outputs import Output


class Kind(Enum):
    PURE = "pure"  # Runs on any worker, on batches in any order.
    ORDERED = "ordered"  # Runs in the driver, on batches in input order.
    BLOCKING = "blocking"  # Takes every row in order, then gives rows back through `replay`.


class RowFailure(Exception):
    """Raised by a pure operator that failed on some row. The engine bisects the batch to find it."""


class Outlet(Protocol):
    """What an operator can do with a batch besides returning rows. Frames keep their hidden columns."""

    def reject(self, rows: pl.DataFrame, cause: str | pl.Series) -> None:
        """Reports bad rows, with one cause or one for each. The operator leaves them out of its result."""

    def emit(self, output: Output, rows: pl.DataFrame) -> None:
        """Sends rows to an output that the step declared with `Run.declare`."""

    def count(self, name: str, rows: int) -> None:
        """Adds to one of the step's counters in the report."""

    def break_down(self, title: str, counts: Mapping[str, int] | Mapping[float, int]) -> None:
        """Adds to one of the step's charts in the report: counts by name, from a bounded set, or by `report.bins`."""

    def reserve(self, cells: int) -> None:
        """Announces a result of this many values, before any other call on the outlet and before making it.

        If that is too many for one batch, the call does not return: the engine applies the operator to smaller ones.
        """


@dataclass(frozen=True)
class SharedTable:
    """A table that several steps read and write, and the columns by which a row reaches its own entry."""

    table: Hashable
    key: tuple[str, ...]


@dataclass(frozen=True)
class Needs:
    """All that an ordered operator reads besides hidden columns. On a cluster, it sees nulls in the others."""

    columns: Collection[str] = ()
    # A hidden boolean column. Of the rows where it is true, the operator reads every column.
    whole_if: str | None = None


class Resident:
    """Something large or slow to start in a pure operator. Each worker of a cluster gets it once, as it is then.

    If it is a context manager, the worker enters it, and leaves it when the push ends.
    """

    def for_workers(self, cluster: Cluster) -> object:
        """What to pickle in its place."""
        return self


class Operator(ABC):
    """A running step. The engine first applies it to an empty frame, which checks it and gives the next schema."""

    kind = Kind.PURE
    # False for a pure operator that stays in the driver's process. The others are pickled for a cluster's workers.
    travels = True
    # Only for an ordered operator that neither rejects, emits nor fans out.
    needs: Needs | None = None
    # True if one row may become several. They must be adjacent, and stay in the order of their parents.
    fans_out = False
    # True if it passes whole batches to a user's function, which may fail on a batch that has no bad row.
    passes_batches = False
    # True if a blocking operator replays the rows in another order.
    reorders = False
    # False for an operator, the last of its step, whose result's columns only its results can tell. The engine
    # takes them from the first rows, checks the later steps then, and holds all other results to them.
    settled = True
    # If one that is not settled has these, its results hold just them and some of the columns that it is given.
    declared: pl.Schema | None = None
    # If set, a row must see all that earlier rows did to this table, in any step.
    shares: SharedTable | None = None
    # Set if a row must see whether later steps rejected earlier ones. It says where to cut a batch so that the rows
    # of a piece do not depend on each other.
    independent_pieces: Callable[[pl.DataFrame], Sequence[int]] | None = None
    # Existing columns that it overwrites.
    sets: Sequence[str] = ()
    # Columns that it adds as copies of untyped text, or as lists of it.
    untyped: Sequence[str] = ()

    @abstractmethod
    def apply(self, rows: pl.DataFrame, outlet: Outlet) -> pl.DataFrame:
        """The rows that go on, in order and with their hidden columns. Pure operators are called from many threads."""

    def likely_columns(self) -> dict[str, pl.DataType]:
        """The columns that an operator that is not settled would add. Asked only if no row has given a result."""
        return {}

    def replay(self) -> Iterator[pl.DataFrame]:
        """A blocking operator's rows, once `apply` has had them all."""
        return iter(())

    def finish(self) -> None:  # noqa: B027
        """Called in the driver, in step order, once the last row has left the job. A stream may have committed it."""

    def stage(self) -> None:  # noqa: B027
        """Called in the driver before each commit, a dry run's too, when no row is under way."""

    def replay_to_keyed_outputs(self) -> Iterator[pl.DataFrame]:
        """Called after `stage`. Return rows that go through the later steps, and reach only keyed outputs."""
        return iter(())

    def committed(self) -> None:  # noqa: B027
        """Called after each commit, but not in a dry run."""


class Step(ABC):
    """One step of a job. Subclasses are frozen dataclasses, whose fields identify the job to a checkpoint."""

    # True if no row that reaches it goes on, and it does nothing else.
    stops = False
    # True if opening it has no effect, so that it can be checked ahead of its turn.
    opens_freely = False
    # True if its results are good to save and use again although it is ordered: a function, which is slow to repeat.
    is_saved = False
    # True if it calls a Python function of the user's, which may overwrite any column or leave it as it is.
    calls_python = False

    @property
    def needs_end(self) -> bool:
        """Whether it has to see the input end before anything can be committed."""
        return False

    def takes_updates(self, reads_topic: bool) -> bool | None:
        """Whether it takes the rows for updates to their keys or for a whole feed, if it cares."""
        return None

    @property
    def remembers(self) -> bool:
        """Whether a row leaves something behind on which the results for later rows depend."""
        return False

    @property
    def passes_rows(self) -> bool:
        """Whether it only has side effects, and the rows continue as they are."""
        return False

    @property
    def needs_delivery(self) -> bool:
        """Whether it treats a repeated delivery differently from a new one."""
        return False

    @property
    def key_columns(self) -> Sequence[str]:
        """The columns by which it identifies a row that an earlier step rejected."""
        return ()

    @property
    def shared_table(self) -> Hashable | None:
        """Identifies a table that other steps of the job may use too."""
        return None

    def describe_lookups(self) -> object:
        """Return a description of the data that it looks things up in. A checkpoint is invalid once that changes."""
        return None

    @property
    def sources(self) -> Sequence[Source]:
        """The inputs that it reads by itself."""
        return ()

    @property
    def states(self) -> Sequence[Path]:
        """The folders that it keeps state in. The engine locks them before anything else."""
        return ()

    @property
    def outputs(self) -> Sequence[Output]:
        return ()

    def remark(self, position: int, steps: Sequence[Placed], keeps_rejects: bool) -> str | None:
        """What a printed job should say about this step in this place."""
        return None

    def begin(self, run: Run) -> None:  # noqa: B027
        """Called for every step, in order, before any is opened."""

    @abstractmethod
    def open(self, columns: Columns, run: Run) -> Sequence[Operator]:
        """Checks the step against the columns that reach it. Raises JobError, to which the engine adds its name."""

    @abstractmethod
    def __str__(self) -> str:
        """The step's name in plans, reports and errors."""


class Condition(Step):
    """A step whose operators leave the hidden boolean column TAKEN, which selects the rows for the steps under it."""


@dataclass(frozen=True)
class Placed:
    step: Step
    # From 0, counting conditions too.
    position: int
    # Whether it applies only to the rows that its rule's condition took.
    guarded: bool

    def __str__(self) -> str:
        return f"step {self.position + 1}, {self.step}"


class Run(Protocol):
    """What a step can ask of the push that opens it."""

    @property
    def workers(self) -> int: ...

    @property
    def parallel(self) -> int | None:
        """How many processes the user asked for to run Python and R functions."""

    @property
    def keeps_rejects(self) -> bool:
        """Whether the run goes on after a bad row."""

    @property
    def cluster(self) -> Cluster | None: ...

    def processes(self) -> Pool:
        """The push's `parallel` processes for Python functions, started on the first call."""

    def limit_memory(self) -> int:
        """Makes Polars spill to disk beyond the push's budget, until the push ends. Returns the budget in bytes."""

    @property
    def steps(self) -> Sequence[Placed]: ...

    @property
    def shared(self) -> dict[Hashable, Any]:
        """For what several steps of one push have in common."""

    @property
    def position(self) -> int:
        """The position in the job of the step that is being opened."""

    @property
    def delivery(self) -> Delivery: ...

    @property
    def reject_count(self) -> int: ...

    @property
    def dry_run(self) -> bool: ...

    @property
    def partial(self) -> bool:
        """Whether a limit or a sample hides some of the input."""

    @property
    def updates(self) -> bool:
        """Whether a later row with the same key takes the place of an earlier one, as on a stream."""

    @property
    def reads_topic(self) -> bool: ...

    @property
    def is_stream(self) -> bool:
        """Whether the push goes on from the last one's position, and may commit many times."""

    @property
    def has_checkpoint(self) -> bool: ...

    @property
    def may_redo(self) -> bool:
        """Whether raising GotAheadError would void the work since the last commit without a trace."""

    def carried(self, name: str) -> dict[str, Any]:
        """A small JSON object that a stream commits with its position. It is empty in any other push."""

    def learned(self, name: str) -> dict[str, Any]:
        """For types that the step being opened finds from its first rows, as JSON.

        They come back when a stream goes on or the work is redone, unless the job has changed up to this step.
        """

    def notice(self, message: str) -> None:
        """Tells the user something, once, and keeps it in the report."""

    def count(self, position: int, name: str, rows: int) -> None:
        """Adds to a step's counter from `finish` or `stage`."""

    def declare(self, output: Output, schema: pl.Schema) -> None:
        """Says, while opening, that the step will send these columns to an output."""

    def get_output_schema(self, output: Output) -> pl.Schema:
        """Return the columns that all steps have declared for an output."""

    def write(self, output: Output, rows: pl.DataFrame) -> None:
        """Writes to a declared output from `finish` or `stage`."""

    def locate(self, row: int) -> str:
        """The file and record number of a ROW value, for a message. Driver only."""

    def input_names(self, rows: pl.Series) -> pl.Series:
        """The name of the input of each ROW value. Driver only."""

    def input_places(self, rows: pl.Series) -> pl.Series:
        """The place in the whole push, from 0, of each ROW value; null for a row that a step added. Driver only."""

    def state(self, folder: Path) -> State:
        """One of the step's `states`, locked. What the step stages in it is committed with the outputs."""

    def enter[T](self, resource: AbstractContextManager[T]) -> T:
        """Enters a context that is left when the push ends, however it ends."""

    def preview(self, look: Callable[[Iterator[pl.DataFrame]], None]) -> None:
        """Has the driver call `look` before the step's first batch, to take as many of the step's rows as it needs."""

    def on_stop(self, interrupt: Callable[[], None]) -> None:
        """Has `interrupt` called when rows stop moving, to free workers that are waiting for something slow."""

    def scratch(self) -> Path:
        """A new folder that is removed when the push ends."""

    def watch_tombstones(self, watcher: Callable[[pl.DataFrame], pl.Series]) -> None:
        """Has the driver call `watcher` with each block's tombstones, before any ordered operator gets its rows.

        It returns a cause for each that is a bad row, and null for the others.
        """

    def watch_key_samples(self, watcher: Callable[[Reader, pl.DataFrame], None]) -> None:
        """Have the driver call `watcher` with each block's reader and `Parsed.key_samples`, before its tombstones."""

    def watch_rejects(self, watcher: Callable[[int, pl.DataFrame], None]) -> None:
        """Has the driver call `watcher(position, rows)` for rejected rows, as they were at the step that failed.

        The position is -1 for the input, whose rejects have only the columns that could be read.
        """
