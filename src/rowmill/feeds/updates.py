"""`changes` on updates: each row against its key's latest value, which the row before it may have set."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import polars as pl
from numpy.typing import NDArray

from rowmill.columns import HIDDEN, ROW, DataType, only, set_columns
from rowmill.connectors.tombstones import MessageKeyCheck, Tombstones
from rowmill.dtypes import cast_columns, choose_lossless_type, is_text
from rowmill.engine.slices import repeats
from rowmill.feeds.compare import Compare, count_changes
from rowmill.feeds.deleted import Deleted
from rowmill.feeds.keyed_outputs import KeyedOutputs
from rowmill.feeds.next_version import NextVersion
from rowmill.feeds.stored_rows import cast_to_layout, create_version_column
from rowmill.keys.map_table import Entries, MapTable
from rowmill.keys.segment import CHANGED_IN, DELETED, STORED_IN, VERSION_COLUMNS
from rowmill.keys.table import Layout, Table, latest_rows
from rowmill.protocols import Kind, Operator, Outlet, Output, Run
from rowmill.storage.disk import writing
from rowmill.storage.keyed import Rows, differs, take
from rowmill.streams import GotAheadError

# What a row holds instead of a place in the history: it changed nothing, or a row of its own batch has built on it.
_CHANGED_NOTHING, _BUILT_ON = -1, -2


def widen_table(compare: Compare, version: NextVersion, notice: Callable[[str], None]) -> Table:
    """The stored table with room for the delivered columns. It keeps the others: some keys may never come again."""
    stored, columns = compare.stored, compare.columns
    schema = pl.Schema(stored.layout.schema)
    for name, dtype in columns.schema.items():
        own = compare.stored_names.get(name, name)
        schema[own] = _choose_stored_type(stored, own, dtype)
    if schema == stored.layout.schema:
        return stored
    added = [name for name in schema if name not in stored.layout.schema]
    if added:
        notice(f"The feed has new columns ({', '.join(added)}). They are null for the keys that were stored before.")
    formatted = {
        name: dtype
        for name, dtype in stored.layout.schema.items()
        if schema[name] == pl.String and not is_text(dtype) and dtype != pl.Null
    }
    layout = replace(
        stored.layout,
        schema=schema,
        untyped=stored.layout.untyped | (columns.untyped & set(added)),
        former_types={**stored.layout.former_types, **formatted},
    )
    segment = layout.new_segment(version.state.new_file)
    with writing(version.state.folder):
        for rows in stored.scan_stored():
            versions = [create_version_column(STORED_IN, version.number, rows.height), rows[CHANGED_IN]]
            widened = set_columns(_in_layout(stored.layout.from_stored(rows), layout), versions)
            segment.put(widened, layout.keys_of(widened))
    return Table(layout, [segment] if segment.keys else [], stored.size)


def _choose_stored_type(stored: Table, name: str, delivered_type: DataType) -> DataType:
    """Return a type that holds every stored value. A delivered value that it cannot hold makes a bad row."""
    stored_type = stored.layout.schema.get(name, pl.Null())

    def read_values(dtype: DataType) -> Iterator[pl.Series]:
        return (rows[name].cast(dtype) for rows in (stored.scan_stored() if dtype == stored_type else ()))

    return choose_lossless_type([stored_type, delivered_type], read_values)


def _in_layout(rows: pl.DataFrame, layout: Layout, deleted: bool = False) -> pl.DataFrame:
    return layout.to_stored(cast_to_layout(rows, layout), deleted)


@dataclass(frozen=True)
class _Applied:
    """For each event, a row or a tombstone, in order."""

    # Its key's entry just before it, in stored form. It is marked as deleted if there was none.
    before: pl.DataFrame
    # Its place in the history, _CHANGED_NOTHING or _BUILT_ON.
    undo: Rows


class Updates(Operator):
    kind = Kind.ORDERED

    def __init__(
        self,
        compare: Compare,
        base: Table,
        version: NextVersion,
        keyed_outputs: KeyedOutputs,
        run: Run,
        deleted: Output | None,
    ) -> None:
        """`base` is the table before `widen_table`."""
        self._compare = compare
        self._base = base
        self._version = version
        self._keyed_outputs = keyed_outputs
        self._run = run
        self._position = run.position
        self.untyped = compare.untyped
        self._table = MapTable(compare.stored, version.state)
        self._layout = compare.stored.layout
        self._deleted = Deleted(deleted, compare, run) if deleted else None
        stored_types = {name: self._layout.schema[stored_name] for name, stored_name in compare.stored_names.items()}
        key = pl.Schema({name: stored_types[name] for name in compare.key})
        # If a step sets the key, message keys are in the new form, which the rows as they were read do not show.
        is_key_set = any(name in compare.columns.set_by for name in key)
        check = None if is_key_set else MessageKeyCheck(key, "changes", run, is_strict=False)
        self._tombstones = Tombstones(key, check)
        self._retyped = {name: dtype for name, dtype in stored_types.items() if dtype != compare.columns.schema[name]}
        run.watch_tombstones(self._tombstones.add)
        self._undo = f"{HIDDEN}undo{run.position}"
        self._history = None
        if run.keeps_rejects:
            folder, files = run.scratch(), itertools.count()
            self._new_file = lambda suffix: folder / f"{next(files)}{suffix}"
            # What each key held before its latest event, to go back to if a later step rejects that row.
            self._history = self._layout.new_segment(self._new_file)
            run.watch_rejects(self._hold_back)

    @property
    def independent_pieces(self) -> Callable[[pl.DataFrame], Sequence[int]] | None:  # type: ignore[override]
        """Rows seldom build on one that is then rejected, so where the work can be done again, they do not wait."""
        return None if self._history is None or self._run.may_redo else self._cuts

    def apply(self, rows: pl.DataFrame, outlet: Outlet) -> pl.DataFrame:
        if self._retyped and (causes := cast_columns(rows, self._retyped)[1]) is not None:
            outlet.reject(rows.filter(causes.is_not_null()), causes.drop_nulls())
            rows = rows.filter(causes.is_null())
        if not self._compare.has_tolerance or not rows.height:
            return self._apply_rows(rows, outlet)
        # The value that a row is compared with depends on the label of its key's previous row.
        bounds = itertools.pairwise([0, *self._cuts(rows), rows.height])
        return pl.concat([self._apply_rows(rows[start:end], outlet) for start, end in bounds])

    def _apply_rows(self, rows: pl.DataFrame, outlet: Outlet) -> pl.DataFrame:
        tombstones = self._tombstones_among(rows)
        events, is_row = self._events(rows, tombstones)
        with writing("the state of changes"):
            applied = self._apply(events)
        gone = self._take_tombstones(tombstones, applied.before.filter(~is_row), outlet.count)
        if self._deleted and gone is not None:
            outlet.emit(self._deleted.output, gone)

        before = applied.before.filter(is_row)
        is_new = before[DELETED].to_numpy()
        own, names = events.filter(is_row), self._compare.stored_names
        differing = {name: own[known].ne_missing(before[known]).to_numpy() for name, known in names.items()}
        places = np.where(is_new, -1, np.arange(rows.height))

        def read_stored(indices: Rows, names: list[str]) -> pl.DataFrame:
            return self._layout.from_stored(take(before[:, names], places[indices]))

        rows, is_changed = self._compare.add_labels(rows, is_new, differing, read_stored)
        if self._compare.has_tolerance and not is_changed.all() and not self._compare.forces_all:
            kept = self._compare.keep_tolerated_values(own, pl.Series(is_changed), read_stored)
            self._overwrite(only(kept, pl.Series(~is_changed)))
        count_changes(rows, rows.height, outlet)
        return rows if self._history is None else rows.hstack([pl.Series(self._undo, applied.undo[is_row])])

    def stage(self) -> None:
        tombstones = self._tombstones.before(None)
        before = self._apply(self._stored(tombstones, deleted=True)).before
        gone = self._take_tombstones(tombstones, before, lambda name, rows: self._run.count(self._position, name, rows))
        if self._deleted and gone is not None:
            self._run.write(self._deleted.output, gone)
        if self._history:
            self._history.discard()
            self._history = self._layout.new_segment(self._new_file)
        if self._version.is_stored:
            self._stage_version()

    def _stage_version(self) -> None:
        if self._version.number > 1:
            self._restore_version_columns()
        result = self._table.build_result()
        written = self._table.written if self._base is self._table.committed else None
        self._version.stage(self._base, result, written, self._version.read_pending_keys())
        self._keyed_outputs.stage(self._base, result)

    def _restore_version_columns(self) -> None:
        """Every write is marked as a change. Undo that for keys whose compared columns are as they were."""
        committed = self._table.committed
        names = self._layout.values
        ignored = {self._compare.stored_names.get(name, name) for name in self._compare.ignored}
        compared = [name for name in names if name not in ignored]
        restored = []
        for rows, keys in latest_rows([self._table.written], self._layout):
            before = take(committed.rows, committed.find(keys))
            is_stored = ~(rows[DELETED] | before[DELETED].fill_null(True))
            is_same = is_stored & pl.Series(~differs(rows[:, [DELETED, *compared]], before[:, [DELETED, *compared]]))
            is_identical = pl.Series(~differs(rows[:, [DELETED, *names]], before[:, [DELETED, *names]]))
            versions = [before[STORED_IN].zip_with(is_identical, rows[STORED_IN]), before[CHANGED_IN]]
            restored.append(only(set_columns(rows, versions), is_same))
        for rows in restored:
            keys = self._layout.keys_of(rows)
            self._table.written.put(rows, keys, self._table.written.find(keys))

    def replay_to_keyed_outputs(self) -> Iterator[pl.DataFrame]:
        return self._keyed_outputs.replay()

    def committed(self) -> None:
        if self._run.is_stream:
            # The first table's files would otherwise stay mapped long after they are removed.
            self._base = self._compare.stored = self._version.advance()
            self._table.start_from(self._base)
            self._keyed_outputs.finish_commit()

    def _stored(self, rows: pl.DataFrame, deleted: bool = False) -> pl.DataFrame:
        return _in_layout(self._compare.rename_to_stored(rows), self._layout, deleted)

    def _tombstones_among(self, rows: pl.DataFrame) -> pl.DataFrame:
        last = rows[ROW].max()
        return self._tombstones.before(last if isinstance(last, int) else 0)

    def _events(self, rows: pl.DataFrame, tombstones: pl.DataFrame) -> tuple[pl.DataFrame, NDArray[np.bool_]]:
        """Both in stored form and in the order that they came, and which are rows."""
        events, is_row = self._stored(rows), np.ones(rows.height + tombstones.height, np.bool_)
        if not tombstones.height:
            return events, is_row
        following = np.searchsorted(rows[ROW].fill_null(0).cum_max().to_numpy(), tombstones[ROW].to_numpy())
        is_row[following + np.arange(tombstones.height)] = False
        order = np.where(is_row, np.cumsum(is_row), rows.height + np.cumsum(~is_row)) - 1
        return take(pl.concat([events, self._stored(tombstones, deleted=True)]), order), is_row

    def _apply(self, events: pl.DataFrame) -> _Applied:
        keys, places = self._layout.keys_of(events), np.arange(events.height)
        firsts = keys.first_occurrences()
        heads = np.flatnonzero(firsts == places)
        distinct = keys.at(heads)
        entries = self._table.look_up(distinct, self._table.committed.find(distinct))
        held = self._layout.to_stored(distinct.frame.hstack(entries.values.get_columns()), pl.Series(~entries.present))
        if len(heads) == events.height:
            before, lasts = held, heads
        else:
            # Each key's events side by side: all but the first follow their neighbour.
            by_key = np.argsort(firsts, kind="stable")
            starts = np.flatnonzero(firsts[by_key] == by_key)
            sources = np.empty(events.height, np.int64)
            sources[by_key[1:]] = by_key[:-1] + len(heads)
            sources[heads] = np.arange(len(heads))
            before, lasts = take(pl.concat([held, events]), sources), by_key[np.append(starts[1:], events.height) - 1]
        latest = take(events, lasts)
        moved = np.flatnonzero(differs(latest, held))
        if len(moved):
            self._write(entries, moved, take(latest, moved))
        is_dirty = differs(events, before)
        undo = np.where(is_dirty, _BUILT_ON, _CHANGED_NOTHING)
        if self._history:
            undo[lasts] = np.where(is_dirty[lasts], self._history.rows.height + np.arange(len(lasts)), _CHANGED_NOTHING)
            self._history.put(take(before, lasts), distinct, self._history.find(distinct))
        return _Applied(before, undo)

    def _write(self, entries: Entries, places: Rows, rows: pl.DataFrame) -> None:
        values = [rows[name] for name in self._layout.values]
        versions = [create_version_column(name, self._version.number, rows.height) for name in VERSION_COLUMNS]
        self._table.write(entries, places, ~rows[DELETED].to_numpy(), [*values, *versions])

    def _overwrite(self, rows: pl.DataFrame) -> None:
        """Write rows in stored form, whose keys are distinct."""
        keys = self._layout.keys_of(rows)
        with writing("the state of changes"):
            self._write(self._table.look_up(keys, self._table.committed.find(keys)), np.arange(len(keys)), rows)

    def _take_tombstones(
        self, tombstones: pl.DataFrame, before: pl.DataFrame, count: Callable[[str, int], None]
    ) -> pl.DataFrame | None:
        """Counts them, and gives the rows for the output of deleted keys."""
        self._tombstones.drop(tombstones.height)
        was_there = ~before[DELETED]
        count("deleted", int(was_there.sum()))
        if not was_there.all():
            count("tombstones of absent keys", int((~was_there).sum()))
        if not (self._deleted and not self._run.partial and was_there.any()):
            return None
        rows = self._deleted.rows(self._layout.from_stored(before.filter(was_there)))
        return rows.hstack([tombstones[ROW].filter(was_there)])

    def _cuts(self, rows: pl.DataFrame) -> Sequence[int]:
        events, is_row = self._events(rows, self._tombstones_among(rows))
        rows_before: Rows = np.cumsum(is_row) - is_row
        return sorted({int(rows_before[start]) for start in repeats(events[:, list(self._layout.key)])} - {0})

    def _hold_back(self, position: int, rows: pl.DataFrame) -> None:
        if position <= self._position or self._undo not in rows.columns:
            return
        assert self._history is not None
        undo = rows[self._undo].drop_nulls().unique().to_numpy()
        places = undo[undo >= 0]
        before = take(self._history.rows, places)
        keys = self._layout.keys_of(before)
        if (undo == _BUILT_ON).any() or (self._history.find(keys) != places).any():
            raise GotAheadError(
                f"In {self._run.steps[position]}: a row was rejected after a later one had been compared with it. Rows "
                "get that far ahead only before a sort or a join, or while a function's types are found from its first "
                "rows. Give the function returns=, and R also types=."
            )
        self._overwrite(before)
