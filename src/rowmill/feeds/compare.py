"""The pure half of `changes` and `diff`: each row against its key's stored values."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import reduce

import numpy as np
import polars as pl
from numpy.typing import NDArray

from rowmill import arrow as pa
from rowmill.columns import HIDDEN, Columns, match_name, set_columns
from rowmill.dtypes import (
    cast_keys,
    cast_losslessly,
    convert_values,
    find_conflicts,
    find_differences,
    is_text,
    resolve_naive_as_utc,
)
from rowmill.engine.report import occurrences
from rowmill.errors import InputError, JobError
from rowmill.feeds.comparison_options import ComparisonOptions
from rowmill.feeds.tolerance import is_within_tolerance, resolve_tolerances
from rowmill.keys.table import Layout, Table
from rowmill.protocols import Operator, Outlet
from rowmill.storage.frames import series_of
from rowmill.storage.keyed import Keys, Rows, same_kind, storable, take
from rowmill.storage.text_kernels import PLAINLY
from rowmill.storage.text_views import may_be_loose

# For the ordered half: the stored row's id or -1, the key's hash, whether the state must store the row, and whether
# the row is new or has a changed column.
STORED_ID = HIDDEN + "stored_id"
HASH = HIDDEN + "hash"
DIRTY = HIDDEN + "dirty"
IS_CHANGED = HIDDEN + "is_changed"
_LABELS = pl.Series("_change", ["same", "changed", "new"])
# Returns the stored columns with these names, for the rows at these indices. A new key has nulls.
ReadStored = Callable[[Rows, list[str]], pl.DataFrame]
# The results of `StoredRows.differ_in`, by delivered column.
Differences = Mapping[str, NDArray[np.bool_ | np.uint8]]
# The indices of the rows in which a column changed, by column.
ChangedCells = Mapping[str, Rows]


class Compare(Operator):
    """Adds `_change`, `_changed_columns` and, with `old`, the `_old_` columns. Without `stored`, every row is new."""

    # How error messages refer to the two sides.
    old_description = "the state"
    new_description = "this delivery"
    drift_description = "The feed's columns changed"

    def __init__(
        self,
        columns: Columns,
        key: Sequence[str],
        options: ComparisonOptions,
        old: bool,
        stored: Table | None,
        notice: Callable[[str], None],
    ) -> None:
        self.columns = columns
        self.key = list(key)
        self.options = options
        delivered = Layout(columns.schema, tuple(key), columns.untyped)
        self.stored = stored or Table(delivered)
        before = self.stored.layout
        unmatched = [name for name in before.schema if name not in columns.schema]
        # The stored name of each delivered column that has one.
        self.stored_names = {
            name: stored_name
            for name in columns.schema
            if (stored_name := name if name in before.schema else match_name(name, unmatched))
        }
        self._check_key(before)
        self._shared = [name for name in delivered.values if name in self.stored_names]
        self._added = [name for name in delivered.values if name not in self.stored_names]
        self._dropped = [name for name in before.schema if name not in self.stored_names.values()]
        known = Columns(pl.Schema({**columns.schema, **{name: before.schema[name] for name in self._dropped}}))
        self.ignored = {known.find(name) for name in options.ignore}
        self._compared = [name for name in self._shared if name not in self.ignored]
        self._tolerances = resolve_tolerances(options.tolerance, columns, self._compared, known)
        self._has_stored_types = all(
            columns.schema[name] == before.schema[self.stored_names[name]] for name in self._shared
        )
        self.old_columns = delivered.values if old else []
        columns.require_free(["_change", "_changed_columns", *(f"_old_{name}" for name in self.old_columns)])
        self.untyped = [f"_old_{name}" for name in self.old_columns if name in columns.untyped]
        # The state's layout after this delivery. If it is not the stored layout, every row is written again.
        self.layout = self._derive_layout(before, notice)
        # A row with a stored key is labelled "changed" although no column changed: always, or for these stored ids.
        self.forces_all = False
        self.forced_ids: Rows = np.zeros(0, np.int64)

    def _check_key(self, before: Layout) -> None:
        if {self.stored_names.get(name) for name in self.key} != set(before.key):
            raise JobError(
                f"The state is keyed on {list(before.key)}, not {self.key}. Another key needs another state."
            )
        self.key.sort(key=lambda name: before.key.index(self.stored_names[name]))
        # The keys that are typed in this delivery and text in the state. The state keeps them as text.
        self._key_types: dict[str, pl.DataType] = {}
        self._has_stored_key_types = True
        # The stored type of each key that is typed in the state, or was, and untyped text in this delivery.
        self._untyped_keys: dict[str, pl.DataType] = {}
        for name in self.key:
            stored_name = self.stored_names[name]
            now = self.columns.schema[name]
            then = before.schema[stored_name]
            if not _can_match_keys(now, then):
                raise JobError(
                    f"The key {name!r} is {now} in {self.new_description} but {then} in {self.old_description}. "
                    "Match them with types=."
                )
            if is_text(then) and not is_text(now):
                self._key_types[name] = pl.String()
                if stored_name in before.untyped and now != pl.Null:
                    for rows in self.stored.scan_stored():
                        _refuse_ambiguous_keys(rows[stored_name], self.old_description, now, self.new_description)
            typed = before.former_types.get(stored_name, then)
            if name in self.columns.untyped and not is_text(typed) and typed != pl.Null:
                self._untyped_keys[name] = typed
            self._has_stored_key_types &= same_kind(self._key_types.get(name, now), then)

    def _derive_layout(self, before: Layout, notice: Callable[[str], None]) -> Layout:
        schema = pl.Schema({**self.columns.schema, **self._key_types})
        for name, stored_name in self.stored_names.items():
            if schema[name] == pl.Null:
                schema[name] = before.schema[stored_name]
        retyped = [name for name, stored in self.stored_names.items() if schema[name] != before.schema[stored]]
        drift = {"added": self._added, "dropped": self._dropped, "of another type": retyped}
        if not any(drift.values()):
            return before
        description = "; ".join(f"{kind}: {', '.join(names)}" for kind, names in drift.items() if names)
        message = f"{self.drift_description} ({description})"
        if self.options.schema_drift == "error":
            raise InputError(f'{message}, and schema_drift is "error". Pass "compare" or "ignore" to accept that.')
        if self.options.schema_drift == "ignore":
            notice(f"{message}. Rows are compared on the columns that both deliveries have.")
        else:
            notice(f"{message}. An absent column is compared as null.")
        untyped = self.columns.untyped | {name for name in self._key_types if self.stored_names[name] in before.untyped}
        return replace(before, schema=schema, key=tuple(self.key), untyped=untyped, former_types={})

    @property
    def has_tolerance(self) -> bool:
        return bool(self._tolerances)

    @property
    def changes_layout(self) -> bool:
        return self.layout is not self.stored.layout

    def select_key(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Return the key columns in the state's order and in the types of the next state."""
        columns = [normalize_quoting(rows[name], name in self.columns.untyped) for name in self.key]
        for keys in columns:
            if dtype := self._untyped_keys.get(keys.name):
                _refuse_ambiguous_keys(keys, self.new_description, dtype, self.old_description)
        return pl.DataFrame([cast_keys(keys, self._key_types.get(keys.name, keys.dtype)).values for keys in columns])

    def find_stored_ids(self, rows: pl.DataFrame) -> Rows:
        """Return the id of each row's key in the stored table, or -1."""
        return self.stored.find_values(self.select_key(rows))

    def hash_keys(self, rows: pl.DataFrame) -> Keys:
        return Keys.of(storable(self.select_key(rows)))

    def rename_to_stored(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Return the delivered columns that `rows` has, under their stored names."""
        rows = set_columns(rows, self.select_key(rows).get_columns())
        names = self.stored_names.items()
        return pl.DataFrame([rows[name].alias(stored_name) for name, stored_name in names if name in rows.columns])

    def rename_to_delivered(self, stored_rows: pl.DataFrame) -> pl.DataFrame:
        names = {stored_name: name for name, stored_name in self.stored_names.items()}
        return stored_rows.rename(names, strict=False)

    def convert_for_state(self, rows: pl.DataFrame, version_columns: Sequence[pl.Series] = ()) -> pl.DataFrame:
        """Return delivered rows in the form that the next state stores."""
        columns = [*self.select_key(rows).get_columns(), *version_columns]
        named = set_columns(rows[:, list(self.columns.schema)], columns)
        return self.layout.to_stored(named if self.changes_layout else named.rename(self.stored_names))

    def keep_tolerated_values(self, rows: pl.DataFrame, is_changed: pl.Series, read_stored: ReadStored) -> pl.DataFrame:
        """Put the stored values back into the columns with a tolerance, in the rows that are not changed.

        `rows` is in the next state's form. A value is thus compared with the last one that was reported, and a drift
        in many small steps is reported once it exceeds the tolerance.
        """
        if not self._tolerances or is_changed.all():
            return rows
        stored = storable(self._read_values(read_stored, np.arange(rows.height), list(self._tolerances)))
        columns = []
        for old in stored.get_columns():
            new = rows[old.name if self.changes_layout else self.stored_names[old.name]]
            converted, causes = convert_values(old, new.dtype)
            columns.append(new.zip_with(is_changed if causes is None else is_changed | causes.is_not_null(), converted))
        return set_columns(rows, columns)

    def apply(self, rows: pl.DataFrame, outlet: Outlet) -> pl.DataFrame:
        keys = self.hash_keys(rows)
        ids = self.stored.find(keys) if self._has_stored_key_types else self.find_stored_ids(rows)
        is_new = ids < 0
        differences: Differences
        if self._has_stored_types and not is_new.all():
            differences = {
                column.name: self.stored.stored_rows.differ_in(column, self.stored_names[column.name], ids)
                for column in storable(rows[:, self._shared]).get_columns()
            }
        else:
            differences = dict.fromkeys(self._shared, ~is_new)

        def read_stored(indices: Rows, names: list[str]) -> pl.DataFrame:
            return self.stored.take(ids[indices], names)

        is_forced = np.isin(ids, self.forced_ids) if len(self.forced_ids) else None
        rows, is_changed = self.add_labels(rows, is_new, differences, read_stored, is_forced)
        stored_differences = [differences[name] for name in self._shared if name not in self._tolerances]
        if self.forces_all or is_forced is not None:  # A row that is reported has its values stored.
            is_reported = (rows["_change"] != "same").to_numpy()
            stored_differences += [np.logical_and(differences[name], is_reported) for name in self._tolerances]
        dirty = reduce(np.logical_or, stored_differences, is_changed) | self.changes_layout
        hidden_columns = {STORED_ID: ids, HASH: keys.hashes, DIRTY: dirty, IS_CHANGED: is_changed}
        return rows.hstack([pl.Series(name, values) for name, values in hidden_columns.items()])

    def add_labels(
        self,
        rows: pl.DataFrame,
        is_new: NDArray[np.bool_],
        differences: Differences,
        read_stored: ReadStored,
        is_forced: NDArray[np.bool_] | None = None,
    ) -> tuple[pl.DataFrame, NDArray[np.bool_]]:
        """Return the rows with the step's own columns, and which of them are new or have a changed column."""
        changed_cells = self._find_changed_cells(rows, ~is_new, differences, read_stored)
        labels = is_new * np.uint32(2)
        for indices in changed_cells.values():
            labels[indices] = 1
        is_changed = labels != 0
        if self.forces_all or is_forced is not None:
            labels = np.maximum(labels, np.uint32(1) if self.forces_all or is_forced is None else is_forced)
        added = [_LABELS[pl.Series(labels)], _list_changed_columns(changed_cells, rows.height)]
        old = (
            self._read_values(read_stored, np.arange(rows.height), self._shared) if self.old_columns else pl.DataFrame()
        )
        for name in self.old_columns:
            values = old[name] if name in self._shared else rows[name].clear(rows.height)
            added.append(values.alias(f"_old_{name}"))
        return rows.hstack(added), is_changed

    def _find_changed_cells(
        self, rows: pl.DataFrame, is_stored: NDArray[np.bool_], differences: Differences, read_stored: ReadStored
    ) -> ChangedCells:
        changed_cells = {}
        for name in self._compared:
            if len(indices := np.flatnonzero(np.logical_and(differences[name], is_stored))):
                is_change = (differences[name][indices] == PLAINLY) & (name not in self._tolerances)
                if len(undecided := indices[~is_change]):
                    old = self._read_values(read_stored, undecided, [name]).to_series()
                    is_change[~is_change] = self._compare_values(take(rows[:, [name]], undecided).to_series(), old)
                changed_cells[name] = indices[is_change]
        if self.options.schema_drift == "ignore" or not (self._added or self._dropped):
            return changed_cells
        indices = np.flatnonzero(is_stored)
        added = take(rows[:, [name for name in self._added if name not in self.ignored]], indices)
        dropped = read_stored(indices, [name for name in self._dropped if name not in self.ignored])
        for frame, untyped in ((added, self.columns.untyped), (dropped, self.stored.layout.untyped)):
            for values in frame.get_columns():
                has_value = normalize_quoting(values, values.name in untyped).is_not_null()
                changed_cells[values.name] = indices[has_value.to_numpy()]
        return {name: changed_cells[name] for name in (*self.columns.schema, *self._dropped) if name in changed_cells}

    def _read_values(self, read_stored: ReadStored, indices: Rows, names: list[str]) -> pl.DataFrame:
        """Return the stored values of the delivered columns `names`, under those names."""
        values = read_stored(indices, [self.stored_names[name] for name in names])
        values.columns = names
        return values

    def _compare_values(self, new: pl.Series, old: pl.Series) -> NDArray[np.bool_]:
        """Return which values of one column are changed."""
        name = new.name
        is_untyped = name in self.columns.untyped
        was_untyped = self.stored_names[name] in self.stored.layout.untyped
        new = _normalize_value(new, is_untyped)
        old = _normalize_value(old, is_untyped or (was_untyped and new.dtype != pl.String))
        is_change = find_differences(new, old, is_untyped=is_untyped or was_untyped)
        former_type = self.stored.layout.former_types.get(self.stored_names[name])
        if former_type is not None and new.dtype == old.dtype:
            former = cast_losslessly(old, former_type, declared=True).values
            is_change &= find_differences(former, old) | find_differences(former, new, is_untyped=is_untyped)
        if name in self._tolerances:
            is_change &= ~is_within_tolerance(new, old, self._tolerances[name])
        return is_change.to_numpy()


def _can_match_keys(now: pl.DataType, then: pl.DataType) -> bool:
    if is_text(now) == is_text(then) or pl.Null in (now, then):
        return not any(resolve_naive_as_utc(*pair) == pl.String for pair in find_conflicts(now, then))
    return not any(dtype.is_nested() or dtype == pl.Binary for dtype in (now, then))


def _refuse_ambiguous_keys(text: pl.Series, text_side: str, dtype: pl.DataType, typed_side: str) -> None:
    """Untyped text such as 007 or 7.0 may be the other side's key 7, or another key."""
    if (lost := cast_keys(text, dtype).lost) is None:
        return
    other_text = text.filter(lost)
    if len(ambiguous := other_text.filter(convert_values(other_text, dtype)[0].is_not_null())):
        raise JobError(
            f"The key {text.name!r} is {dtype} in {typed_side}, but {text_side} has the text {ambiguous[0]!r}, which "
            "may or may not be the same key. Pass types= (--types) so that both have one type, such as text."
        )


def count_changes(labelled: pl.DataFrame, row_count: int, outlet: Outlet) -> int:
    """Count the labels of `row_count` rows, and return how many are new. `labelled` may lack the same ones."""
    new_count = int((labelled["_change"] == "new").sum())
    changed_count = int((labelled["_change"] == "changed").sum())
    outlet.count("new", new_count)
    outlet.count("changed", changed_count)
    outlet.count("same", row_count - new_count - changed_count)
    if changed_count:
        outlet.break_down("Changed rows by column", occurrences(labelled["_changed_columns"]))
    return new_count


def normalize_quoting(values: pl.Series, is_untyped: bool) -> pl.Series:
    """In delimited text, `""` for null and spaces around a number depend only on how the file was saved."""
    if not is_untyped or values.dtype != pl.String or not may_be_loose(values):
        return values
    stripped = values.str.strip_chars(" ")
    is_number = stripped.cast(pl.Float64, strict=False).is_not_null()
    return stripped.zip_with(is_number, values).set((values == "").fill_null(False), None)


def _normalize_value(values: pl.Series, is_untyped: bool) -> pl.Series:
    """Saving delimited text with other line endings also changes those inside its values."""
    has_carriage_returns = is_untyped and values.dtype == pl.String and values.str.contains("\r", literal=True).any()
    return normalize_quoting(values.str.replace_all("\r\n?", "\n") if has_carriage_returns else values, is_untyped)


def _list_changed_columns(changed_cells: ChangedCells, row_count: int) -> pl.Series:
    indices = np.concatenate([np.zeros(0, np.int64), *changed_cells.values()])
    lengths = [len(column_indices) for column_indices in changed_cells.values()]
    numbers = np.repeat(np.arange(len(changed_cells), dtype=np.uint32), lengths)
    names = pl.Series(list(changed_cells), dtype=pl.String)[pl.Series(numbers[np.argsort(indices, kind="stable")])]
    items = names.to_arrow(compat_level=pl.CompatLevel.newest())
    offsets = np.cumsum(np.bincount(indices + 1, minlength=row_count + 1))
    # from_arrays would import pandas.
    lists = pa.Array.from_buffers(pa.large_list(items.type), row_count, [None, pa.py_buffer(offsets)], children=[items])
    return series_of(lists).alias("_changed_columns")
