"""The operators of `diff`: one pair indexes the old input, and one collects the differences of the new input."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from rowmill.columns import ROW, only, set_columns
from rowmill.dtypes import format_as_text
from rowmill.errors import InputError
from rowmill.feeds import diff_kernels
from rowmill.feeds.compare import HASH, IS_CHANGED, STORED_ID, Compare
from rowmill.feeds.diff_storage import CHUNK_ROWS, FrameBuffer, SpillDirectory, build_index
from rowmill.keys.segment import Segment
from rowmill.keys.table import Table
from rowmill.protocols import Kind, Operator, Outlet
from rowmill.storage.frames import detach
from rowmill.storage.keyed import Rows, storable

LABEL_SCHEMA = {"_change": pl.String(), "_changed_columns": pl.List(pl.String)}
_HIDDEN_SCHEMA = {ROW: pl.Int64(), HASH: pl.UInt64()}


class InputCompare(Compare):
    old_description = "the old input"
    new_description = "the new input"
    drift_description = "The old and the new input have different columns"


class InputOperator(Operator):
    """The last operator for one input. It keeps rows until the input ends, and handles duplicate keys."""

    kind = Kind.ORDERED
    # "old" or "new".
    side: str
    # Returns the file and the record number of a ROW value. It is set when the input is read.
    locate_row: Callable[[int], str]

    def __init__(self, duplicates: str, directory: SpillDirectory) -> None:
        self._duplicates = duplicates
        self._keep_last = duplicates == "last"
        self._directory = directory

    def _check_duplicate(self, key: pl.DataFrame, first_row: int, second_row: int) -> None:
        """Raise InputError unless duplicates are allowed. `key` is one row, and the other arguments are ROW values."""
        if self._duplicates != "error":
            return
        key_text = ", ".join(f"{name}={value!r}" for name, value in key.row(0, named=True).items())
        raise InputError(
            f"The {self.side} input has the key {key_text} twice: in {self.locate_row(first_row)} and in "
            f"{self.locate_row(second_row)}. Add a column to the key or, to keep one of the rows, pass "
            'duplicates="first" or "last" (--duplicates).'
        )

    def _index_rows(self, rows: pl.DataFrame, key: Sequence[str], on_dropped: Callable[[Rows], None]) -> Segment:
        """Index rows that have ROW and HASH, and pass the ids of the duplicates that are dropped to `on_dropped`."""
        segment = Segment(rows.drop(ROW, HASH), key, None)
        segment.keys = rows.height

        def drop_duplicates(ids: Rows, kept_ids: Rows) -> None:
            self._check_duplicate(rows[int(ids[0]), list(key)], rows[ROW][int(kept_ids[0])], rows[ROW][int(ids[0])])
            segment.keys -= len(ids)
            on_dropped(ids)

        segment.index = build_index(rows[:, [*key, HASH]], self._keep_last, self._directory, drop_duplicates)
        return segment


@dataclass(frozen=True)
class ConvertOldRows(Operator):
    """Converts rows to their stored form and adds the hash of their key."""

    compare: Compare
    # Typed key columns that are matched as text.
    text_key: Sequence[str]

    def apply(self, rows: pl.DataFrame, outlet: Outlet) -> pl.DataFrame:
        stored = self.compare.convert_for_state(
            set_columns(rows, [format_as_text(rows[name]) for name in self.text_key])
        )
        hashes = self.compare.layout.keys_of(stored).hashes
        return stored.hstack([rows[ROW], pl.Series(HASH, hashes)])


class IndexOldRows(InputOperator):
    side = "old"

    def __init__(self, compare: Compare, duplicates: str, directory: SpillDirectory) -> None:
        super().__init__(duplicates, directory)
        self._layout = compare.layout
        self._rows = FrameBuffer(pl.Schema({**self._layout.new_segment(None).rows.schema, **_HIDDEN_SCHEMA}), directory)
        self.table = Table(self._layout)
        # For each row: 1 plus the ROW of the new row with its key, 0 if there is none, or -1 for a dropped duplicate.
        self.matches: Rows = np.zeros(0, np.int64)

    def apply(self, rows: pl.DataFrame, outlet: Outlet) -> pl.DataFrame:
        self._rows.append(rows)
        return rows.clear()

    def finish(self) -> None:
        """The index is built once its size is known, so it never has to grow."""
        rows = self._rows.get_frame()
        self.matches = self._directory.allocate_zeros(rows.height)
        segment = self._index_rows(rows, self._layout.key, lambda ids: self.matches.put(ids, -1))
        self.table = Table(self._layout, [segment], segment.keys)


class CollectChanges(InputOperator):
    """Keeps the new and changed rows, and records in `matches` which old rows have a new row with their key."""

    side = "new"

    def __init__(
        self, compare: Compare, matches: Rows, old_names: Mapping[str, str], duplicates: str, directory: SpillDirectory
    ) -> None:
        super().__init__(duplicates, directory)
        self._compare = compare
        self._matches = matches
        # The name of the result's column for each column whose old values are kept.
        self._old_names = old_names
        old_schema = self._read_old_values(np.zeros(0, np.int64)).schema
        schema = pl.Schema({**compare.columns.schema, **LABEL_SCHEMA, **old_schema})
        self.changes = FrameBuffer(schema, directory)
        # The STORED_ID and ROW of each row of `changes`.
        self._origins = FrameBuffer(pl.Schema({STORED_ID: pl.Int64, ROW: pl.Int64}), directory)
        key_schema = storable(compare.select_key(compare.columns.schema.to_frame())).schema
        self._new_keys = FrameBuffer(pl.Schema({**key_schema, **_HIDDEN_SCHEMA}), directory)
        self._has_duplicates = False
        self.new_key_count = 0

    def apply(self, rows: pl.DataFrame, outlet: Outlet) -> pl.DataFrame:
        if not rows.height:
            return rows
        ids = rows[STORED_ID].to_numpy()
        index = diff_kernels.record_matches(ids, rows[ROW].to_numpy(), self._keep_last, self._matches)
        if index >= 0:
            self._check_duplicate(rows[index, self._compare.key], int(self._matches[ids[index]]) - 1, rows[ROW][index])
            self._has_duplicates = True
        if rows[IS_CHANGED].any():
            # Without a copy, a few rows would keep all of the batch's text in memory.
            self._append_changes(detach(only(rows, rows[IS_CHANGED])))
        return rows.clear()

    def _append_changes(self, rows: pl.DataFrame) -> None:
        old_values = self._read_old_values(rows[STORED_ID].to_numpy())
        self.changes.append(set_columns(rows, old_values.get_columns())[:, list(self.changes.schema)])
        self._origins.append(rows[:, [STORED_ID, ROW]])
        if (is_new := rows[STORED_ID] < 0).any():
            new_rows = only(rows[:, [*self._compare.key, ROW, HASH]], is_new)
            self._new_keys.append(self._compare.select_key(new_rows).hstack([new_rows[ROW], new_rows[HASH]]))

    def _read_old_values(self, ids: Rows) -> pl.DataFrame:
        if not self._old_names:
            return pl.DataFrame()
        values = self._compare.rename_to_delivered(self._compare.stored.take(ids, self._compare.stored.layout.values))
        return pl.DataFrame([column.alias(self._old_names[column.name]) for column in values.get_columns()])

    def finish(self) -> None:
        new_keys = self._new_keys.get_frame()
        is_dropped = self._directory.allocate_zeros(new_keys.height)
        self.new_key_count = self._index_rows(new_keys, self._compare.key, lambda ids: is_dropped.put(ids, 1)).keys
        if self._has_duplicates or self.new_key_count < new_keys.height:
            self._drop_duplicate_changes(is_dropped)

    def _drop_duplicate_changes(self, is_dropped: Rows) -> None:
        """`is_dropped` has an entry for each change with a new key. The other changes are kept if they are matches."""
        changes = self.changes.get_frame()
        origins = self._origins.get_frame()
        self.changes = FrameBuffer(self.changes.schema, self._directory)
        for rows, origin in zip(changes.iter_slices(CHUNK_ROWS), origins.iter_slices(CHUNK_ROWS), strict=True):
            ids = origin[STORED_ID].to_numpy()
            is_new = ids < 0
            new_count = np.count_nonzero(is_new)
            is_kept = np.empty(len(ids), np.bool_)
            is_kept[is_new] = is_dropped[:new_count] == 0
            is_kept[~is_new] = self._matches[ids[~is_new]] == origin[ROW].to_numpy()[~is_new] + 1
            is_dropped = is_dropped[new_count:]
            self.changes.append(only(rows, pl.Series(is_kept)))

    def scan_deleted_rows(self) -> Iterator[pl.DataFrame]:
        """Yield the old rows that no new row matched, under the new input's column names."""
        for start in range(0, len(self._matches), 8 * CHUNK_ROWS):
            deleted_ids = start + np.flatnonzero(self._matches[start : start + 8 * CHUNK_ROWS] == 0)
            for offset in range(0, len(deleted_ids), CHUNK_ROWS):
                rows = self._compare.stored.take(deleted_ids[offset : offset + CHUNK_ROWS])
                yield self._compare.rename_to_delivered(detach(rows))
