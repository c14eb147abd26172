"""The running forms of key-map steps."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl
from numpy.typing import NDArray

from rowmill.columns import HIDDEN, ROW, TAKEN, set_columns, without
from rowmill.dtypes import cast_columns_or_raise, find_differences
from rowmill.errors import InputError
from rowmill.keys import map_kernels
from rowmill.keys.map_program import ARITHMETIC, COMPARES, CONDITIONS, READS_ROW_VALUES, WRITES, Instruction
from rowmill.keys.open_map import OpenMap
from rowmill.keys.table import Layout, Table
from rowmill.protocols import Kind, Needs, Operator, Outlet, Run, SharedTable
from rowmill.storage.disk import writing
from rowmill.storage.frames import mappable
from rowmill.storage.keyed import Keys, Rows, differs, same_kind, storable, take

_ACTIONS = {
    "if_found": map_kernels.FOUND,
    "if_miss": map_kernels.MISS,
    "if_match": map_kernels.MATCH,
    "if_diff": map_kernels.DIFF,
    "if_dup": map_kernels.DUP,
    "get": map_kernels.GET,
    "put": map_kernels.PUT,
    "put_if_absent": map_kernels.PUT_IF_ABSENT,
    "delete": map_kernels.DELETE,
    "stop": map_kernels.STOP,
    **dict.fromkeys(ARITHMETIC, map_kernels.DERIVE),
}
_HASH, _COMMITTED_ID = HIDDEN + "map_hash", HIDDEN + "map_id"


@dataclass(frozen=True)
class Binding:
    """The rows' column for each of the map's key and value columns, by the map's name for it."""

    key: Mapping[str, str]
    value: Mapping[str, str]


def result_name(position: int, value: str = "") -> str:
    """The hidden column in which a program leaves its answer for the step at this position."""
    return f"{HIDDEN}map{position}_{value}"


@dataclass(frozen=True)
class Find(Operator):
    """Leaves each row's id in a map that the job does not write, for the steps that follow."""

    table: Table
    key: Sequence[str]
    ids: str

    def apply(self, rows: pl.DataFrame, outlet: Outlet) -> pl.DataFrame:
        return rows.hstack([pl.Series(self.ids, self.table.find_values(rows[:, list(self.key)]))])


@dataclass(frozen=True)
class LookUp(Operator):
    """A step on a map that the job does not write, which any worker can answer."""

    table: Table
    value: Mapping[str, str]
    ids: str
    action: str
    prefix: str
    untyped: Sequence[str]

    @property
    def sets(self) -> Sequence[str]:  # type: ignore[override]
        return [self.prefix + name for name in self.value.values()] if self.action == "get" else ()

    def apply(self, rows: pl.DataFrame, outlet: Outlet) -> pl.DataFrame:
        ids = rows[self.ids].to_numpy()
        if self.action == "get":
            stored = self.table.take(ids, list(self.value)).get_columns()
            return set_columns(rows, [column.alias(name) for column, name in zip(stored, self.sets, strict=True)])
        taken = (ids >= 0) != (self.action == "if_miss")
        if self.action in COMPARES:
            taken &= self._find_unequal(rows, ids) == (self.action == "if_diff")
        return set_columns(rows, [pl.Series(TAKEN, taken)])

    def _find_unequal(self, rows: pl.DataFrame, ids: Rows) -> NDArray[np.bool_]:
        unequal = np.zeros(rows.height, np.bool_)
        for stored_name, name in self.value.items():
            if same_kind(rows[name].dtype, self.table.layout.schema[stored_name]):
                unequal |= self.table.stored_rows.differ(storable(rows[:, [name]]), [stored_name], ids)
            else:
                unequal |= find_differences(rows[name], self.table.take(ids, [stored_name]).to_series()).to_numpy()
        return unequal


@dataclass(frozen=True)
class Reveal(Operator):
    """Gives a step the answer that a program left for it."""

    names: Mapping[str, str]
    untyped: Sequence[str] = ()

    @property
    def sets(self) -> Sequence[str]:  # type: ignore[override]
        return [name for name in self.names.values() if name != TAKEN]

    def apply(self, rows: pl.DataFrame, outlet: Outlet) -> pl.DataFrame:
        if not self.names:
            return rows
        revealed = set_columns(rows, [rows[hidden].alias(name) for hidden, name in self.names.items()])
        return without(revealed, self.names)


@dataclass
class Probe(Operator):
    """The part of a program that needs no order: hashing the keys and finding them in the committed table."""

    table: Table
    binding: Binding

    def apply(self, rows: pl.DataFrame, outlet: Outlet) -> pl.DataFrame:
        keys = Keys.of(_as_stored(rows, self.binding.key, self.table.layout))
        return set_columns(rows, [pl.Series(_HASH, keys.hashes), pl.Series(_COMMITTED_ID, self.table.find(keys))])


class Program(Operator):
    kind = Kind.ORDERED

    def __init__(
        self,
        opened: OpenMap,
        binding: Binding,
        instructions: Sequence[Instruction],
        run: Run,
    ) -> None:
        self._opened = opened
        self._table = table = opened.table
        self._binding = binding
        self._instructions = instructions
        self._run = run
        self._actions = [instruction.action for instruction in instructions]
        self._arithmetic = next((one.step for one in instructions if one.action in ARITHMETIC), None)
        self.probe = Probe(table.committed, binding)
        self.needs = Needs([*binding.key.values(), *binding.value.values()])
        self.shares = SharedTable(table, tuple(binding.key.values()))

    def apply(self, rows: pl.DataFrame, outlet: Outlet) -> pl.DataFrame:
        layout, height = self._table.layout, rows.height
        keys = Keys(_as_stored(rows, self._binding.key, layout), rows[_HASH].to_numpy())
        firsts = keys.first_occurrences()
        heads = np.flatnonzero(firsts == np.arange(height))
        numbers = np.empty(height, np.int64)
        numbers[heads] = np.arange(len(heads))
        entries = self._table.look_up(keys.at(heads), rows[_COMMITTED_ID].to_numpy()[heads])

        row_values = self._own_values(rows) if layout.values else pl.DataFrame()
        if set(self._actions) & set(WRITES):
            self._opened.update.observe(keys.hashes, row_values)
        values = pl.concat([entries.values, row_values]) if layout.values else entries.values
        compares = layout.values and set(self._actions) & set(COMPARES)
        codes = Keys.of(values).first_occurrences() if compares else np.zeros(len(heads) + height, np.int64)
        before = np.where(entries.present, np.arange(len(heads)), -1)
        sources = before.copy()
        results = np.zeros((len(self._actions), height), np.int64)
        derived = np.empty((2, height * sum(action in ARITHMETIC for action in self._actions)), np.int64)
        actions = np.array([_ACTIONS[action] for action in self._actions])
        guarded = np.array([instruction.guarded for instruction in self._instructions])
        count = map_kernels.run_program(numbers[firsts], actions, guarded, codes, sources, results, derived)
        if count:
            values = self._with_derived(values, derived[0, :count], derived[1, :count], rows[ROW], len(heads))

        moved = np.flatnonzero(sources != before)
        present, new = sources[moved] >= 0, take(values, sources[moved])
        is_change = present != entries.present[moved]
        if layout.values:
            is_change |= differs(new, take(entries.values, moved))
        if is_change.any():
            with writing("the key map"):
                changed = [column.filter(pl.Series(is_change)) for column in new.get_columns()]
                self._table.write(entries, moved[is_change], present[is_change], changed)
        return without(rows, [_HASH, _COMMITTED_ID]).hstack(self._answers(results, values))

    def stage(self) -> None:
        self._opened.stage()

    def committed(self) -> None:
        self._opened.finish_commit()
        self.probe.table = self._table.committed

    def _own_values(self, rows: pl.DataFrame) -> pl.DataFrame:
        layout, amount = self._table.layout, self._arithmetic.amount if self._arithmetic else None
        if amount is None and set(self._actions) & set(READS_ROW_VALUES):
            return _as_stored(rows, self._binding.value, layout)[:, layout.values]
        constants = {
            name: pl.repeat(amount, rows.height, dtype=mappable(layout.schema[name]), eager=True)
            for name in layout.values
        }
        return pl.DataFrame(constants)

    def _with_derived(
        self, values: pl.DataFrame, left: Rows, right: Rows, records: pl.Series, first_row: int
    ) -> pl.DataFrame:
        assert self._arithmetic is not None
        if self._arithmetic.action != "add":
            lowest = self._arithmetic.action == "min"
            return pl.DataFrame([_extremes(column, left, right, lowest) for column in values.get_columns()])
        columns = []
        for column in values.get_columns():
            sums, overflows = _sums(column, left, right)
            if overflows.any():
                place = self._run.locate(records[int(right[overflows.argmax()]) - first_row])
                raise InputError(
                    f"{place}: adding to {column.name!r} in the key map goes past what {column.dtype} holds."
                )
            columns.append(sums)
        return pl.DataFrame(columns)

    def _answers(self, results: NDArray[np.int64], values: pl.DataFrame) -> list[pl.Series]:
        answers = []
        for instruction, result in zip(self._instructions, results, strict=True):
            if instruction.action in CONDITIONS:
                answers.append(pl.Series(result_name(instruction.position), result != 0))
            elif instruction.action == "get":
                found = self._table.layout.from_stored(take(values[:, list(self._binding.value)], result))
                answers += [
                    column.alias(result_name(instruction.position, column.name)) for column in found.get_columns()
                ]
        return answers


def _as_stored(rows: pl.DataFrame, names: Mapping[str, str], layout: Layout) -> pl.DataFrame:
    """Raise InputError for a value that the map's type cannot hold."""
    columns = pl.DataFrame([rows[name].alias(own) for own, name in names.items()])
    return storable(cast_columns_or_raise(columns, layout.schema))


def _sums(column: pl.Series, left: Rows, right: Rows) -> tuple[pl.Series, NDArray[np.bool_]]:
    """The column followed by the derived sums, and which of those its type cannot hold."""
    wide = column.cast(pl.Float64 if column.dtype.is_float() else pl.Int64).fill_null(0).to_numpy()
    values = np.concatenate([wide, np.empty(len(left), wide.dtype)])
    known = np.concatenate([column.is_not_null().to_numpy(), np.empty(len(left), np.bool_)])
    map_kernels.add_up(left, right, values, known)
    sums = pl.Series(column.name, values).cast(column.dtype, strict=False)
    overflows = sums[len(column) :].is_null().to_numpy()
    if not column.dtype.is_float():
        total = values[len(column) :]
        overflows = overflows | ((values[left] ^ total) & (values[right] ^ total) < 0)
    return sums if known.all() else sums.set(pl.Series(~known), None), overflows


def _extremes(column: pl.Series, left: Rows, right: Rows, lowest: bool) -> pl.Series:
    """The column followed by the derived minima or maxima. Null and NaN lose to any other value."""
    ranked = column.fill_nan(None) if column.dtype.is_float() else column
    ranks = ranked.rank("dense", descending=lowest).cast(pl.Int64).fill_null(0).to_numpy()
    picks = np.arange(len(column) + len(left))
    map_kernels.pick_highest(left, right, ranks, picks)
    return column.gather(picks)
