"""What the engine asks of an output."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Protocol

import polars as pl

from rowmill.columns import HIDDEN, ROW, Columns
from rowmill.dtypes import convert_values
from rowmill.errors import JobError
from rowmill.protocols.runners import Cluster
from rowmill.protocols.steps import Operator, Outlet, Run, Step
from rowmill.storage.commit import Participant, Store
from rowmill.storage.delivery import Delivery, Mirror
from rowmill.storage.journal import Move
from rowmill.storage.state import State

# In the rows for a keyed output that also gets deletes: true where the row removes its key.
DELETE = HIDDEN + "delete"
# In the rows for a table that a full refresh makes equal to a feed: true where the key keeps the rows that it has.
KEEP = HIDDEN + "keep"
# True in the rows that are sent again from a feed's state. They count only for keys that get no other row.
REPLAYED = HIDDEN + "replayed"


def name_exclusion_column(target: str) -> str:
    """Return the name of the hidden column that is true in the rows that steps must not write to `target`."""
    return f"{HIDDEN}not for {target}"


def name_original_key_prefix(target: str) -> str:
    """Return the prefix of the hidden columns with the key under which `changes` will delete a row from `target`."""
    return f"{HIDDEN}key for {target}: "


class Staging(Protocol):
    """Where a sink puts its files until the commit."""

    def file(self, target: Path) -> Path:
        """A new empty file, which the commit syncs and renames to `target`."""

    @property
    def states(self) -> Sequence[State]:
        """The job's states, those of its outputs included."""

    @property
    def delivery(self) -> Delivery: ...

    @property
    def owner(self) -> str:
        """Names the job, as the marks of its commits do. It is safe in names.

        It is the same in each run of a job with state or a checkpoint. Copies that share a stream each have their own.
        """

    def notice(self, message: str, /) -> None:
        """Tells the user of something that holds the commit up."""

    def stopping(self) -> bool:
        """Whether the job has been asked to stop, so that a wait for a store that is away should end."""

    def keep[T](self, key: Hashable, make: Callable[[], AbstractContextManager[T]]) -> T:
        """A resource, such as a connection, that is entered on first use and serves all the commits of a stream."""

    def check(self, real: Path) -> bool:
        """Whether the file exists. Raises if the push must not change it."""

    def lock(self, real: Path) -> None:
        """Exclude other runs from a file that `add` will move, until the commit. Raises if one is writing it."""

    def add(self, move: Move) -> None:
        """Has the commit replace, extend or remove a file, through the staging folder of the output's own state."""

    def join[P: Participant](self, store: Store, begin: Callable[[], P]) -> P:
        """The push's transaction in the output's `store`. `begin` is called for the first output that asks."""

    def before_commit(self, callback: Callable[[], None]) -> None:
        """Has `callback` called once all else is staged. If it raises, nothing is committed."""


class Sink(ABC):
    """An open output. Nothing that it writes is visible before the commit, unless its docs say so.

    A stream opens a sink for each commit, also for one that brings it no row.
    """

    def encode(self, rows: pl.DataFrame) -> Any:
        """The pure part of writing a batch, run on any worker."""
        return rows

    def encoder_on(self, cluster: Cluster) -> Callable[[pl.DataFrame], Any] | None:
        """What takes the place of `encode` on a cluster. It is pickled. Without one, the rows come to the driver."""
        return None

    @abstractmethod
    def append(self, encoded: Any) -> None:
        """Takes what `encode` made, in input order."""

    def close(self) -> None:  # noqa: B027
        """Finishes the staged data. Called after the last batch, before the commit."""

    def committed(self) -> None:  # noqa: B027
        """Called once the push has committed, or has ended as a dry run."""

    def abort(self) -> None:  # noqa: B027
        """Releases resources when the push fails, before or after `close`."""


class Output(Step):
    """A destination, which is also the step that writes to it."""

    # The columns that it takes, or all if empty.
    columns: Sequence[str] = ()
    # False for one that is only a step's way to the driver, and has no place in the report.
    is_listed = True
    # True if the rows that it is sent remove their keys. It shares the sink of any output with the same target.
    deletes = False
    # True if, when rows are updates, its sink needs their ROW to tell which are the latest of a key.
    wants_records = False

    def __str__(self) -> str:
        return f"write({self.name})"

    @property
    def at_least_once(self) -> bool:
        """True if its rows are delivered before the commit point, so that a crash may repeat but not lose them."""
        return False

    @property
    @abstractmethod
    def target(self) -> str:
        """Names the destination, with no password. Outputs with one target share one sink."""

    @property
    def name(self) -> str:
        """The destination as the user gave it, for messages and the report."""
        return self.target

    @property
    def file(self) -> Path | None:
        """The file that it replaces, if any."""
        return None

    @property
    def outputs(self) -> Sequence[Output]:
        return (self,)

    @property
    def store(self) -> Store | None:
        """The system whose transaction it writes in. A job has at most one, and its commit is the job's."""
        return None

    @property
    def passes_rows(self) -> bool:
        return True

    @property
    def may_reject_rows(self) -> bool:
        """Whether a row that it cannot hold is a bad row, which the later steps then do not get."""
        return False

    @property
    def accumulates(self) -> bool:
        """Whether writing the same rows again would add to it, so that its sink must call `Delivery.admit`."""
        return False

    @property
    def needs_delivery(self) -> bool:
        return self.accumulates or bool(self.states)

    @property
    def is_keyed(self) -> bool:
        """Whether the rows that are written for a key supersede its earlier ones."""
        return self.for_deletes().deletes

    def verify_mirror(self, mirror: Mirror) -> bool:
        """Raise unless it holds a version that `mirror` accepts. Return False if it cannot record versions."""
        return False

    def continued(self, *, new_push: bool) -> Output:
        """The output for a stream's commits after the first, which add to it. Raises JobError if none can.

        `new_push` says that the earlier commits were made by other pushes.
        """
        return self

    def for_deletes(self) -> Output:
        """The output to use when it is given as `deleted=`. A keyed one gives itself with `deletes` set."""
        return self

    def open(self, columns: Columns, run: Run) -> Sequence[Operator]:
        has_records = self.wants_records and run.updates
        run.declare(self, pl.Schema({**columns.schema, ROW: pl.Int64()}) if has_records else columns.schema)
        return [Send(self)]

    @abstractmethod
    def open_sink(self, schema: pl.Schema, staging: Staging | None) -> Sink:
        """Without staging the push is a dry run, and the sink must leave no trace outside the process."""


@dataclass(frozen=True)
class Send(Operator):
    output: Output

    def apply(self, rows: pl.DataFrame, outlet: Outlet) -> pl.DataFrame:
        self._require_original_key(rows)
        excluded = rows.get_column(name_exclusion_column(self.output.target), default=None)
        outlet.emit(self.output, rows if excluded is None else rows.filter(~excluded.fill_null(False)))
        return rows

    def _require_original_key(self, rows: pl.DataFrame) -> None:
        prefix = name_original_key_prefix(self.output.target)
        for copy_name in (name for name in rows.columns if name.startswith(prefix)):
            values = rows.get_column(copy_name.removeprefix(prefix), default=None)
            if values is None or not rows.height:
                continue
            original = convert_values(rows[copy_name], values.dtype)[0]
            if (original.ne_missing(values) & rows[copy_name].is_not_null()).any():
                raise JobError(
                    f"A step after changes alters the key {values.name!r}, so the deletes of changes would miss the "
                    f"rows in {self.output.target}. Move that step before changes."
                )

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker needs only the target. The output may hold the user's own objects, or a password."""
        return Send, (SimpleNamespace(target=self.output.target),)
