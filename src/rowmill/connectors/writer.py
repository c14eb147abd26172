"""An output of the user's own."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import polars as pl

from rowmill.protocols import Output, Sink, Staging


class Writer(ABC):
    """The base of an output of your own, which becomes a step through `write(MyWriter())`.

    A push calls `start`, then `write` for each batch, then `commit`, or `abort` if it fails. The calls come one at a
    time from the pushing process, with the rows in input order. A dry run makes none of them, and a stream
    makes them all again for each commit.
    """

    def start(self, schema: pl.Schema) -> None:  # noqa: B027
        """Called before any row moves."""

    @abstractmethod
    def write(self, rows: pl.DataFrame) -> None:
        """Takes a batch. For all or nothing, keep it out of sight until `commit`."""

    def commit(self, delivery: str | None) -> None:  # noqa: B027
        """Makes the rows last. It comes just before the push's own commit, which an exception here prevents.

        A crash between the two, or a repeat of the delivery, brings the same rows again with the same `delivery`, so a
        writer that stores it with the rows can skip them. Each new delivery has another. A stream passes None.
        """

    def abort(self) -> None:  # noqa: B027
        """Drops what was written. Called if the push fails after `start` and before `commit` has returned."""


@dataclass(frozen=True)
class WriterOutput(Output):
    writer: Writer
    columns: tuple[str, ...] = ()

    @property
    def accumulates(self) -> bool:
        return True

    @property
    def name(self) -> str:
        return type(self.writer).__name__

    @property
    def target(self) -> str:
        return f"{self.name} at {id(self.writer):#x}"

    @property
    def fingerprint(self) -> str:
        """The writer's attributes are left out: they change as it works."""
        return f"{type(self.writer).__qualname__}{self.columns}"

    def open_sink(self, schema: pl.Schema, staging: Staging | None) -> Sink:
        return Discard() if staging is None else _WriterSink(self, schema, staging)


class Discard(Sink):
    def append(self, encoded: pl.DataFrame) -> None:
        """A dry run keeps nothing."""


class _WriterSink(Sink):
    def __init__(self, output: WriterOutput, schema: pl.Schema, staging: Staging) -> None:
        self._writer = output.writer
        self._target = output.target
        self._delivery = staging.delivery
        self._is_committed = False
        self._writer.start(schema)
        staging.before_commit(self._commit)

    def append(self, encoded: pl.DataFrame) -> None:
        if encoded.height:
            self._writer.write(encoded)

    def _commit(self) -> None:
        self._writer.commit(self._delivery.compute_commit_id(self._target))
        self._is_committed = True

    def abort(self) -> None:
        if not self._is_committed:
            self._writer.abort()
