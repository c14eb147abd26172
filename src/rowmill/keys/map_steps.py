"""Key-map steps and conditions, and how each is opened."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from rowmill.columns import TAKEN, Columns
from rowmill.errors import JobError
from rowmill.keys.map_binding import check_arithmetic, check_types, new_layout, pair_up
from rowmill.keys.map_deliveries import MapUpdate, MapVersions
from rowmill.keys.map_operators import Binding, Find, LookUp, Program, Reveal, result_name
from rowmill.keys.map_program import ARITHMETIC, CONDITIONS, READS_ROW_VALUES, WRITES, Instruction, fuse
from rowmill.keys.map_table import MapTable
from rowmill.keys.open_map import OpenMap
from rowmill.keys.table import Layout, Table
from rowmill.protocols import Condition, Operator, Placed, Run, Step
from rowmill.storage.delivery import compute_digest
from rowmill.storage.disk import hash_file

if TYPE_CHECKING:
    from rowmill.keys.key_map import KeyMap


@dataclass(frozen=True)
class MapStep(Step):
    map: KeyMap
    action: str
    # For add: a constant to add instead of the row's values.
    amount: float | None = None
    # For get: put before the names of the columns that it sets.
    prefix: str = ""

    def __str__(self) -> str:
        return f"{self.action}({self.map})"

    @property
    def states(self) -> Sequence[Path]:
        return (self.map.path,) if self.map.path and self.action in WRITES else ()

    @property
    def shared_table(self) -> Hashable:
        return self.map.identity

    @property
    def remembers(self) -> bool:
        return self.action in WRITES

    @property
    def passes_rows(self) -> bool:
        return self.action in WRITES and self.action not in CONDITIONS

    @property
    def needs_delivery(self) -> bool:
        return self.action in WRITES

    def describe_lookups(self) -> object:
        if self.map.path:
            return [hash_file(path) for path in self.map.files or ()]
        return self.map.frame if self.map.committed() else None

    def remark(self, position: int, steps: Sequence[Placed], keeps_rejects: bool) -> str | None:
        uses = self._uses(steps)
        if position != uses[0][0].position or not _is_written(uses) or fuse(uses, steps, keeps_rejects):
            return None
        return f"up to step {uses[-1][0].position + 1}, rows go in slices cut before each repeated key"

    def open(self, columns: Columns, run: Run) -> Sequence[Operator]:
        uses = self._uses(run.steps)
        is_written = _is_written(uses)
        if self.map.identity not in run.shared:
            run.shared[self.map.identity] = self._open_for_writing(columns, run, uses) if is_written else self._open()
        if not is_written:
            committed: Table = run.shared[self.map.identity]
            return self._look_up(committed, self._bind(columns, committed.layout, is_written), columns, run)
        opened: OpenMap = run.shared[self.map.identity]
        table = opened.table
        binding = self._bind(columns, table.layout, is_written)
        program = fuse(uses, run.steps, run.keeps_rejects) or [Instruction(self, run.position, guarded=False)]
        operators: list[Operator] = []
        if program[0].position == run.position:
            # The pass takes values from the rows as they are here, for all of its steps.
            for instruction in program:
                if instruction.step and instruction.action in READS_ROW_VALUES and instruction.step.amount is None:
                    binding = instruction.step._bind(columns, table.layout, is_written)
            ordered = Program(opened, binding, program, run)
            operators = [ordered.probe, ordered]
        return [*operators, self._reveal(self._bind(columns, table.layout, is_written), table.layout, run.position)]

    def _look_up(self, table: Table, binding: Binding, columns: Columns, run: Run) -> Sequence[Operator]:
        """Steps on the same map find each row only once, unless its key is set again between them."""
        key = tuple(binding.key.values())
        search = (self.map.identity, key, tuple(columns.set_by.get(name) for name in key))
        ids = run.shared.get(search, result_name(run.position))
        found = [] if search in run.shared else [Find(table, key, ids)]
        if not run.steps[run.position].guarded:
            run.shared[search] = ids
        return [
            *found,
            LookUp(table, binding.value, ids, self.action, self.prefix, self._untyped(binding, table.layout)),
        ]

    def _uses(self, steps: Sequence[Placed]) -> list[tuple[Placed, MapStep]]:
        mine = self.map.identity
        return [
            (placed, step) for placed in steps if isinstance(step := placed.step, MapStep) and step.map.identity == mine
        ]

    def _open(self) -> Table:
        if (committed := self.map.committed()) is None:
            raise JobError(f"There is no key map {self.map}, and no step of this job writes it.")
        return committed

    def _open_for_writing(self, columns: Columns, run: Run, uses: Sequence[tuple[Placed, MapStep]]) -> OpenMap:
        steps = [step for _, step in uses]
        state = run.state(self.map.path) if self.map.path else None
        if run.is_stream and not state:
            raise JobError("A map in memory would be empty when the job goes on from its checkpoint. Give it a path.")
        if state:
            state.claim()
        else:
            run.enter(self.map.memory.lock(str(self.map)))
        update = MapUpdate(
            str(self.map),
            MapVersions.open(state) if state else self.map.memory.versions,
            state,
            run.delivery,
            {compute_digest(step.action, *step.map.key, None, *step.map.value) for step in steps if step.remembers},
            adds=any(step.action == "add" for step in steps),
            is_read=not all(step.passes_rows for step in steps),
        )
        base = update.base
        if base is None:
            described = max((step.map for step in steps), key=lambda keymap: len(keymap.value))
            amounts = [step.amount for step in steps if step.action == "add"]
            base = Table(new_layout(self.map.key, described.value, columns, amounts))
        return OpenMap(MapTable(base, state), update, state or self.map.memory, is_stream=run.is_stream)

    def _bind(self, columns: Columns, layout: Layout, is_written: bool) -> Binding:
        key = {own: columns.find(name) for own, name in pair_up(self.map.key, layout.key, "key").items()}
        check_types(key, columns, layout, is_stored=is_written)
        reads_values = self.action in READS_ROW_VALUES
        if not reads_values and self.action != "get" and not is_written:
            return Binding(key, {})
        value = pair_up(list(self.map.value), layout.values, "value", may_be_fewer=not (is_written and reads_values))
        if self.action == "get" and not value:
            raise JobError("The map is a set, so it has no value to get. Use if_found.")
        if reads_values and self.amount is None:
            value = {own: columns.find(name) for own, name in value.items()}
        if self.action in ARITHMETIC:
            check_arithmetic(self.action, self.amount, value, columns, layout)
        if reads_values and self.amount is None:
            check_types(value, columns, layout, is_stored=is_written)
        return Binding(key, value)

    def _untyped(self, binding: Binding, layout: Layout) -> list[str]:
        return [
            self.prefix + name for own, name in binding.value.items() if own in layout.untyped and self.action == "get"
        ]

    def _reveal(self, binding: Binding, layout: Layout, position: int) -> Operator:
        if self.action in CONDITIONS:
            return Reveal({result_name(position): TAKEN})
        if self.action == "get":
            return Reveal(
                {result_name(position, own): self.prefix + name for own, name in binding.value.items()},
                self._untyped(binding, layout),
            )
        return Reveal({})


class MapCondition(MapStep, Condition):
    pass


def _is_written(uses: Sequence[tuple[Placed, MapStep]]) -> bool:
    return any(step.action in WRITES for _, step in uses)
