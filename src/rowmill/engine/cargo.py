"""What a batch leaves in a cluster's shared folder between two stages, so that the driver gets only what it needs.

A file outlives the worker that wrote it. So a lost worker costs only the task that it was running.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import polars as pl

from rowmill.columns import HIDDEN, only, set_columns, visible, without
from rowmill.engine.batch import Batch, Sent
from rowmill.storage.frames import size_of
from rowmill.storage.parked import Parked

# A row's place in its cargo.
_PLACE = HIDDEN + "cargo"


@dataclass(frozen=True)
class Wanted:
    """What a stage in the driver does with the rows. It gets the hidden columns in any case."""

    reads: Collection[str]
    sets: Collection[str]
    # Hidden boolean columns, any of which makes it read the whole row.
    whole_if: Sequence[str]


@dataclass(frozen=True)
class Cargo:
    rows: Parked
    # Each with its step's position and its target.
    sent: Sequence[tuple[Parked, int, str]]
    # The columns in `rows`, if the batch has kept its others. On the way, it has Null columns in their places.
    schema: pl.Schema | None = None
    # For the rows that the driver wants whole: their places, and the columns that it does not get for the others.
    whole: pl.DataFrame | None = None

    @property
    def files(self) -> list[Parked]:
        return [self.rows, *(parked for parked, _, _ in self.sent)]


def weight(batch: Batch) -> int:
    """About how many bytes it takes to send."""
    parts = [batch.rows, *(one.rows for one in batch.sent), *(data for _, _, data in batch.encoded)]
    frames = sum(size_of(part) for part in parts if isinstance(part, pl.DataFrame))
    return frames + sum(len(part) for part in parts if isinstance(part, bytes))


def leave(batch: Batch, folder: Path, wanted: Wanted | None) -> None:
    """On a worker: parks all but what is wanted."""
    rows, sent = batch.rows, [(Parked.of(one.rows, folder), one.position, one.target) for one in batch.sent]
    batch.sent = []
    if wanted is None:
        batch.rows, batch.cargo = pl.DataFrame(), Cargo(Parked.of(rows, folder), sent)
        return
    left = without(visible(rows), wanted.sets)
    unread, whole = without(left, wanted.reads), None
    places = pl.int_range(rows.height, dtype=pl.UInt32, eager=True).alias(_PLACE)
    if wanted.whole_if and unread.width:
        whole = only(unread.hstack([places]), rows.select(pl.any_horizontal(wanted.whole_if)).to_series())
    batch.rows = set_columns(_blanked(rows, unread.columns), [places])
    batch.cargo = Cargo(Parked.of(left, folder), sent, left.schema, whole)


def show(batch: Batch) -> None:
    """In the driver: gives the columns their types back, with nulls where nothing was sent."""
    cargo, rows = batch.cargo, batch.rows
    if cargo is None or cargo.schema is None:
        return
    blank = [name for name in cargo.schema if rows[name].dtype == pl.Null]
    if cargo.whole is None or cargo.whole.is_empty():
        columns = [pl.Series(name, dtype=cargo.schema[name]).clear(rows.height) for name in blank]
    elif cargo.whole.height == rows.height:
        columns = without(cargo.whole, [_PLACE]).get_columns()
    else:
        nowhere = pl.Series(dtype=pl.UInt32).clear(rows.height)
        places = nowhere.scatter(cargo.whole[_PLACE], pl.int_range(cargo.whole.height, dtype=pl.UInt32, eager=True))
        columns = [column.gather(places) for column in without(cargo.whole, [_PLACE])]
    batch.rows, batch.cargo = set_columns(rows, columns), replace(cargo, whole=None)


def hide(batch: Batch) -> None:
    """In the driver: spares the way back all that the cargo has."""
    if batch.cargo is not None and batch.cargo.schema is not None:
        batch.rows = _blanked(batch.rows, batch.cargo.schema)


def claim(batch: Batch) -> None:
    """Makes the batch whole again."""
    cargo, batch.cargo = batch.cargo, None
    if cargo is None:
        return
    batch.sent[:0] = [Sent(parked.read(), position, target) for parked, position, target in cargo.sent]
    rows = cargo.rows.read()
    if cargo.schema is not None:
        # A step that was given no row has given back the columns that it was checked with.
        places = batch.rows.get_column(_PLACE, default=pl.Series(dtype=pl.UInt32))
        columns = [column if len(places) == rows.height else column.gather(places) for column in rows]
        rows = set_columns(without(batch.rows, [_PLACE]), columns)
    batch.rows = rows


def _blanked(rows: pl.DataFrame, names: Collection[str]) -> pl.DataFrame:
    return set_columns(rows, [pl.Series(name, dtype=pl.Null).clear(rows.height) for name in names])
