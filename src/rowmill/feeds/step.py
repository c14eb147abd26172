"""`changes`: what is new, changed, the same and gone since a feed's last delivery."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from rowmill.columns import Columns, Names, as_names
from rowmill.connectors.api import PathLike, as_output
from rowmill.engine.plan import CopyColumns
from rowmill.errors import JobError, one_of
from rowmill.feeds.compare import Compare
from rowmill.feeds.comparison_options import DUPLICATE_MODES, ComparisonOptions
from rowmill.feeds.keyed_outputs import KeyedOutputs
from rowmill.feeds.next_version import NextVersion
from rowmill.feeds.snapshot import Snapshot, SnapshotOptions
from rowmill.protocols import Condition, Operator, Output, Run, Step, name_original_key_prefix
from rowmill.storage.disk import as_folder
lazy from rowmill.feeds.emit_deleted import EmitDeleted
lazy from rowmill.feeds.keep_last import KeepLast
lazy from rowmill.feeds.updates import Updates, widen_table


@dataclass(frozen=True)
class Changes(Step):
    state: Path
    key: tuple[str, ...]
    ignore: tuple[str, ...]
    deleted: Output | None
    old: bool
    duplicates: str
    max_deleted: float
    mode: str | None
    schema_drift: str = "compare"
    tolerance: float | Mapping[str, float] | None = None
    max_changed: float | None = None
    emit_deleted: bool = False

    def __str__(self) -> str:
        return f"changes({self.state})"

    @property
    def states(self) -> Sequence[Path]:
        return (self.state,)

    @property
    def outputs(self) -> Sequence[Output]:
        return (self.deleted,) if self.deleted else ()

    @property
    def needs_end(self) -> bool:
        return self.mode == "snapshot"

    def takes_updates(self, reads_topic: bool) -> bool:
        return reads_topic if self.mode is None else self.mode == "updates"

    @property
    def needs_delivery(self) -> bool:
        return True

    @property
    def key_columns(self) -> Sequence[str]:
        return self.key

    @property
    def _comparison(self) -> ComparisonOptions:
        return ComparisonOptions(self.ignore, self.tolerance, self.schema_drift)

    def begin(self, run: Run) -> None:
        state = run.state(self.state)
        state.claim()
        version = NextVersion(self.state, state, run, self._comparison)
        if version.is_stored:
            run.delivery.feed_versions.append(version.outcome)
        run.shared[Changes, run.position] = (
            version,
            KeyedOutputs(run, version, self.deleted, emits_deleted=self.emit_deleted),
        )

    def open(self, columns: Columns, run: Run) -> Sequence[Operator]:
        version, keyed_outputs = run.shared[Changes, run.position]
        if self.takes_updates(run.updates):
            return self._open_updates(columns, run, version, keyed_outputs)
        key = columns.find_all(self.key)
        base = version.open_base(columns, key)
        compare = Compare(columns, key, version.select_options(columns, base), self.old, base, run.notice)
        options = SnapshotOptions(self.duplicates == "first", self.max_deleted, self.max_changed)
        keyed_outputs.open(compare, base, takes_updates=False)
        snapshot = Snapshot(compare, version, keyed_outputs, run, self.deleted, options)
        operators: list[Operator] = [KeepLast(compare, run)] if self.duplicates == "last" else []
        operators += [compare, snapshot, *self._guard_mirror_key(columns, run)]
        return [*operators, EmitDeleted(snapshot, compare, run, self.deleted)] if self.emit_deleted else operators

    def _open_updates(
        self, columns: Columns, run: Run, version: NextVersion, keyed_outputs: KeyedOutputs
    ) -> Sequence[Operator]:
        if self.emit_deleted or self.max_changed is not None:
            raise JobError(
                'emit_deleted and max_changed apply to a whole feed. Pass mode="snapshot" (--mode snapshot).'
            )
        if run.is_stream and run.partial and not run.dry_run:
            raise JobError(
                "A limit or a sample never moves the state of changes, but the checkpoint would pass those rows. "
                "Add dry_run=True (--dry-run), or leave the checkpoint out."
            )
        key = columns.find_all(self.key)
        create_compare = partial(Compare, columns, key, self._comparison, self.old, notice=lambda _: None)
        base = version.open_base(columns, key)
        table = widen_table(create_compare(base), version, run.notice)
        if run.is_stream and table is base:
            version.amend_open_version()
        compare = create_compare(table)
        # The state keeps its columns, whichever a delivery has.
        compare.layout = table.layout
        keyed_outputs.open(compare, base, takes_updates=True)
        return [
            Updates(compare, base, version, keyed_outputs, run, self.deleted),
            *self._guard_mirror_key(columns, run),
        ]

    def _guard_mirror_key(self, columns: Columns, run: Run) -> list[Operator]:
        """Deletes reach a mirror with the keys that this step saw, so later steps must not alter those."""
        mirror = self.deleted
        if mirror is None or not mirror.deletes:
            return []
        later = [placed.step for placed in run.steps[run.position + 1 :]]
        if all(step.passes_rows or step.stops or isinstance(step, Condition) for step in later):
            return []
        names = columns.find_all(filter(columns.has, mirror.columns))
        return [CopyColumns({name_original_key_prefix(mirror.target) + name: name for name in names})]


def changes(
    state: PathLike,
    key: Names,
    ignore: Names | None = None,
    deleted: Output | PathLike | None = None,
    old: bool = False,
    mode: str | None = None,
    *,
    duplicates: str = "error",
    max_deleted: float = 0.5,
    max_changed: float | None = None,
    tolerance: float | Mapping[str, float] | None = None,
    schema_drift: str = "compare",
    emit_deleted: bool = False,
) -> Step:
    """A step that adds `_change` (new, changed or same) and `_changed_columns` by comparing with the last delivery.

    Args:
        state: The directory that holds each key's values and their history. It is updated when the push commits.
        key: The column or columns that identify a row.
        ignore: Columns whose differences do not make a row changed.
        deleted: An output for the last values of the keys that this delivery lacks.
        old: Also add `_old_<column>` for each column outside the key.
        mode: "snapshot" takes a push as the whole feed. "updates" compares each row with its key's latest value, and
            deletes only on a tombstone. By default, a topic holds updates and any other input is a snapshot.
        duplicates: For a key that comes twice in a snapshot, "error", or keep the "first" or the "last" row.
        max_deleted: The largest fraction of stored keys that a snapshot may lack. 1 also allows one with no rows.
        max_changed: The largest fraction of stored keys that a snapshot may change. By default, any.
        tolerance: The largest absolute difference between numbers that is not a change, or one for each column.
        schema_drift: For an added or dropped column: "compare" it as null, "ignore" it, or raise an "error".
        emit_deleted: After a snapshot's rows, send the last values of its deleted keys through the later steps, with
            `_change` "deleted".
    """
    if mode is not None:
        one_of("mode", mode, ["snapshot", "updates"])
    one_of("duplicates", duplicates, DUPLICATE_MODES)
    if not as_names(key):
        raise JobError("changes needs at least one key column.")
    _validate_fraction("max_deleted", max_deleted)
    if max_changed is not None:
        _validate_fraction("max_changed", max_changed)
    comparison = ComparisonOptions.from_arguments(ignore, tolerance, schema_drift)
    return Changes(
        state=as_folder(state, "The state of changes"),
        key=as_names(key),
        ignore=comparison.ignore,
        deleted=None if deleted is None else as_output(deleted).for_deletes(),
        old=old,
        duplicates=duplicates,
        max_deleted=max_deleted,
        mode=mode,
        schema_drift=schema_drift,
        tolerance=comparison.tolerance,
        max_changed=max_changed,
        emit_deleted=emit_deleted,
    )


def _validate_fraction(name: str, value: object) -> None:
    if not (isinstance(value, int | float) and 0 <= value <= 1):
        raise JobError(f"{name} is a fraction of the stored keys, from 0 to 1, not {value!r}.")
