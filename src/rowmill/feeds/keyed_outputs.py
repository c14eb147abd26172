"""The keyed outputs downstream of one `changes` step. They get only changes, so they must stay in step with its state.

A correction or a rollback leaves them with rows of a version that no longer exists. The keys of such a version are
unconfirmed: the push sends their rows again, or deletes them.
"""

import itertools
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl
from numpy.typing import NDArray

from rowmill.columns import match_name, only
from rowmill.dtypes import cast_keys, is_text
from rowmill.errors import OutputError
from rowmill.feeds.compare import Compare
from rowmill.feeds.next_version import NextVersion
from rowmill.feeds.stored_rows import label_stored_rows
from rowmill.feeds.superseded import IS_CLOSED
from rowmill.keys.segment import CHANGED_IN
from rowmill.keys.table import Layout, Table
from rowmill.protocols import DELETE, KEEP, REPLAYED, Output, Placed, Run, name_exclusion_column
from rowmill.storage.delivery import Mirror
from rowmill.storage.keyed import Rows, differs, take

_REPLAY_BATCH_ROWS = 1 << 16


@dataclass(frozen=True)
class _Replay:
    """Stored rows to send through the later steps."""

    frames: Iterable[pl.DataFrame]
    change: str = "changed"
    # The targets that must not get them.
    excluded: Collection[str] = ()


class KeyedOutputs:
    def __init__(self, run: Run, version: NextVersion, deleted: Output | None, *, emits_deleted: bool) -> None:
        """Raise OutputError if a table does not hold the version that the push builds on."""
        self._run = run
        self._version = version
        later = list(itertools.takewhile(lambda placed: not placed.step.key_columns, run.steps[run.position + 1 :]))
        writers = [placed for placed in later if isinstance(placed.step, Output) and placed.step.is_keyed]
        self._has_writers = bool(writers)
        self._whole_row_targets = [
            output.target for placed in writers for output in placed.step.outputs if not output.columns
        ]
        self._obstacle = _find_replay_obstacle(run.steps, run.position, writers[-1].position) if writers else None
        # Labelling a row "changed" can replace a replay only if nothing but keyed outputs would notice.
        self._can_relabel = not any(placed.step.passes_rows for placed in later if placed not in writers)
        self._emits_deleted = emits_deleted
        self._deleted_target = deleted.target if deleted and deleted.deletes else None
        outputs = [*(placed.step.outputs[0] for placed in writers), *([deleted] if deleted and deleted.deletes else [])]
        # Each in the form that removes keys.
        self._outputs = {output.target: output.for_deletes() for output in outputs}
        self._mirrors: dict[str, Mirror] = {}
        for target, output in self._outputs.items():
            mirror = self._describe_mirror(gets_deletes=target == self._deleted_target)
            if output.verify_mirror(mirror):
                self._mirrors[target] = run.delivery.mirrors[target] = mirror
        self._replays: list[_Replay] = []

    def _describe_mirror(self, *, gets_deletes: bool) -> Mirror:
        version = self._version
        base = version.base_version
        return Mirror(
            state_name=str(version.name),
            state_id=version.state_id,
            state_location=version.location,
            accepted_tokens=[each.token for each in (base, version.replaced) if each],
            next_token=None,
            gets_deletes=gets_deletes,
            is_initial=base is None,
            is_migrated=base is not None and base.is_migrated,
            full_refresh=self._run.delivery.full_refresh,
            content=self._run.delivery.content,
        )

    def open(self, compare: Compare, base: Table, *, takes_updates: bool) -> None:
        """Declare the hidden columns that the outputs may get, and choose the rows that do not count as same."""
        self._compare = compare
        self._takes_updates = takes_updates
        version = self._version
        refreshes = self._run.delivery.full_refresh
        compare.forces_all = refreshes
        if self._outputs and base.size:
            self._check_key_types(base.layout)
        forced_keys = version.read_pending_keys()
        if self._obstacle and self._can_relabel and version.has_unconfirmed_keys:
            forced_keys += version.read_unconfirmed_keys(with_replaced=version.base_version is not None)
        self._run.delivery.dropped_columns |= dict.fromkeys(self._whole_row_targets, self._list_dropped_columns())
        if not takes_updates:
            compare.forced_ids = _find_distinct_ids(compare.stored, forced_keys)
        for target, output in self._outputs.items() if version.is_stored else ():
            marks = [DELETE] if version.has_unconfirmed_keys else []
            if target in self._mirrors and version.has_unconfirmed_keys and not takes_updates:
                marks.append(REPLAYED)
            if target in self._mirrors and target == self._deleted_target and refreshes:
                marks.append(KEEP)
            if marks and (key := self._match_key(output)):
                self._run.declare(output, pl.Schema(dict.fromkeys(key, pl.Null()) | dict.fromkeys(marks, pl.Boolean())))
            elif marks and target == self._deleted_target:
                columns = dict.fromkeys(compare.columns.schema, pl.Null())
                self._run.declare(output, pl.Schema(columns | dict.fromkeys(marks, pl.Boolean())))

    def _check_key_types(self, before: Layout) -> None:
        """The state matches keys by value, but an output may hold them as text."""
        compare = self._compare
        for name in compare.key:
            stored_name = compare.stored_names[name]
            delivered_type = compare.columns.schema[name]
            if _have_same_text(delivered_type, before.schema[stored_name]):
                continue
            next_type = compare.layout.schema[name if compare.changes_layout else stored_name]
            can_refresh = _have_same_text(delivered_type, next_type) and list(self._mirrors) == [self._deleted_target]
            can_refresh &= len(self._outputs) == 1
            if not (can_refresh and self._run.delivery.full_refresh):
                remedy = (
                    "pass full_refresh=True (--full-refresh)" if can_refresh else "start a new state and new outputs"
                )
                raise OutputError(
                    f"The key {name!r} is {delivered_type} in this delivery, and the keyed outputs got it as "
                    f"{before.schema[stored_name]}, so its rows might be doubled. Nothing was changed. Read it in the "
                    f"earlier type with types= (--types), or {remedy}."
                )

    def _list_dropped_columns(self) -> list[str]:
        """Return the columns that the outputs may hold from an earlier version, and that are now compared as null."""
        compare = self._compare
        if compare.options.schema_drift == "ignore":
            return []
        feed = self._version.feed
        base = self._version.base_version
        names = dict.fromkeys(compare.stored.layout.schema)
        names |= dict.fromkeys(feed.table.layout.schema if feed else ())
        names |= dict.fromkeys(base.unconfirmed_columns if base else ())
        return [name for name in names if not match_name(name, compare.columns.schema) and name not in compare.ignored]

    def _match_key(self, output: Output) -> list[str] | None:
        """Return the feed's key if it is the output's key too."""
        key = self._compare.key
        return key if {match_name(name, key) for name in output.columns} == set(key) else None

    def keep_rows(self, stored_rows: pl.DataFrame) -> None:
        """Have a full refresh leave these keys of the stored table in the mirror, although they get no row."""
        for target, output in self._outputs.items():
            schema = self._run.get_output_schema(output) if target == self._deleted_target else pl.Schema()
            if KEEP in schema:
                rows = self._compare.rename_to_delivered(stored_rows)
                columns = [match_name(name, rows.columns) for name in output.columns]
                self._run.write(output, rows.select(*filter(None, columns), pl.lit(True).alias(KEEP)))

    def stage(self, base: Table, result: Table) -> None:
        """Delete the unconfirmed keys that `result` lacks, and choose the rows for `replay`."""
        version = self._version
        for mirror in self._mirrors.values():
            mirror.next_token = version.token
        if not self._outputs:
            return
        unchanged_ids = [np.zeros(0, np.int64)]
        changed_ids = [np.zeros(0, np.int64)]
        for keys in version.read_unconfirmed_keys(with_replaced=version.outcome.is_correction):
            self._require_same_key(keys)
            ids = result.find_values(keys)
            self._delete_absent(self._rename_key(only(keys, pl.Series(ids < 0))), base)
            ids = ids[ids >= 0]
            is_unchanged = (take(result.rows[:, [CHANGED_IN]], ids).to_series() < version.number).to_numpy()
            unchanged_ids.append(ids[is_unchanged])
            changed_ids.append(ids[~is_unchanged])
        if self._compare.forces_all:
            # Updates do not bring every key, so the state supplies them.
            if self._takes_updates:
                self._add_replay(result, np.flatnonzero(result.compute_live_mask()))
            return
        forced_ids = result.find_values(base.take(self._compare.forced_ids, base.layout.key))
        self._add_replay(result, np.setdiff1d(np.concatenate(unchanged_ids), forced_ids))
        if version.replaced and not self._takes_updates:
            self._undo_replaced_rows(base, result, np.unique(np.concatenate(changed_ids)))

    def _add_replay(self, table: Table, ids: Rows, excluded: Collection[str] = ()) -> None:
        if len(ids) and self._has_writers:
            starts = range(0, len(ids), _REPLAY_BATCH_ROWS)
            frames = (table.take(ids[start : start + _REPLAY_BATCH_ROWS]) for start in starts)
            self._replays.append(_Replay(frames, excluded=excluded))

    def _undo_replaced_rows(self, base: Table, result: Table, ids: Rows) -> None:
        """Put keys that the correction gives other values back as they were, in case a step drops their new rows.

        A table lets a delivered row win over this. Other outputs take the last write, so they are left out.
        """
        assert self._version.feed is not None
        replaced = self._version.feed.table
        if not self._mirrors or not len(ids):
            return
        rows = result.take(ids)
        keys = rows[:, list(result.layout.key)]
        if replaced.layout == result.layout:
            keys = only(keys, pl.Series(differs(rows, replaced.take(replaced.find_values(keys)))))
        base_ids = base.find_values(keys)
        for target in self._mirrors:
            if (base_ids < 0).any() and self._match_key(self._outputs[target]):
                self._write_deletes(self._outputs[target], self._rename_key(only(keys, pl.Series(base_ids < 0))))
        if not self._obstacle:
            self._add_replay(base, base_ids[base_ids >= 0], excluded=self._outputs.keys() - self._mirrors.keys())

    def _rename_key(self, keys: pl.DataFrame) -> pl.DataFrame:
        return pl.DataFrame([column.alias(name) for column, name in zip(keys, self._compare.key, strict=True)])

    def _require_same_key(self, keys: pl.DataFrame) -> None:
        key = self._compare.key
        if [match_name(name, key) for name in keys.columns] != key:
            raise OutputError(
                f"The keyed outputs have this delivery under the key {keys.columns}, not {key}, so nothing was "
                "changed. Another key needs another state."
            )

    def _delete_absent(self, keys: pl.DataFrame, base: Table) -> None:
        if not keys.height:
            return
        # This version deletes the keys of `base` anyway. An output that gets no deletes needs them only if it has
        # rows from the replaced version.
        is_unknown = base.find_values(keys) < 0
        feed = self._version.feed
        is_replaced = feed.table.find_values(keys) >= 0 if feed and self._version.replaced else False
        is_restored = self._restore_deleted_rows(keys, is_unknown) if self._emits_deleted else np.zeros_like(is_unknown)
        for target, output in self._outputs.items():
            is_needed = is_unknown if target == self._deleted_target else (is_unknown | is_replaced) & ~is_restored
            if is_needed.any():
                self._write_deletes(output, only(keys, pl.Series(is_needed)))

    def _restore_deleted_rows(self, keys: pl.DataFrame, is_unknown: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """Replay the rows with which earlier versions reported keys as deleted. Return which keys get such a row."""
        feed = self._version.feed
        assert feed is not None
        is_pending = is_unknown.copy()
        earlier = [version for version in feed.versions if version.number < self._version.number]
        for previous, version in reversed(list(itertools.pairwise(earlier))) if not self._obstacle else ():
            layout = feed.read_layout(previous)
            for frame in feed.scan_superseded([version]):
                rows = layout.to_stored(frame.filter(IS_CLOSED).collect())
                segment = layout.new_segment(None)
                segment.put(rows, layout.keys_of(rows))
                closed = Table(layout, [segment])
                ids = np.where(is_pending, closed.find_values(keys), -1)
                if (ids >= 0).any():
                    excluded = [self._deleted_target] if self._deleted_target else []
                    self._replays.append(_Replay([closed.take(ids[ids >= 0])], "deleted", excluded))
                    is_pending &= ids < 0
        # This version itself emits the deleted keys of the base version.
        return ~is_pending

    def _write_deletes(self, output: Output, keys: pl.DataFrame) -> None:
        schema = self._run.get_output_schema(output) if self._match_key(output) else None
        results = [cast_keys(column, schema[column.name]) for column in keys] if schema is not None else []
        if results and all(result.lost is None for result in results):
            typed = pl.DataFrame([result.values for result in results])
            self._run.write(output, typed.with_columns(pl.lit(True).alias(DELETE)))
        elif not self._run.delivery.full_refresh:
            raise OutputError(
                f"{output.name} has rows for keys that this delivery withdraws, and they cannot be deleted because "
                f"its key is not the feed's key {self._compare.key}. Nothing was changed. To write every current key "
                "again, pass full_refresh=True (--full-refresh)."
            )

    def replay(self) -> Iterator[pl.DataFrame]:
        replays = self._replays if self._has_writers else []
        self._replays = []
        if replays and self._obstacle:
            remedy = 'Push a whole delivery with mode="snapshot" and' if self._takes_updates else "Pass"
            raise OutputError(
                f"The keyed outputs need rows from the state, which cannot go through {self._obstacle}, so nothing "
                f"was changed. {remedy} full_refresh=True (--full-refresh), which writes every key again."
                + " Or pass force=True (--force), which makes a new version."
                * bool(self._version.replaced)
            )
        row_count = 0
        for replay in replays:
            exclusions = [pl.lit(True).alias(name_exclusion_column(target)) for target in replay.excluded]
            for rows in replay.frames:
                yield label_stored_rows(self._compare, rows, replay.change, row_count).with_columns(exclusions)
                row_count += rows.height

    def finish_commit(self) -> None:
        """On a stream, only the first commit is a full refresh."""
        self._compare.forces_all = False
        for mirror in self._mirrors.values():
            mirror.accepted_tokens = [str(mirror.next_token)]
            mirror.full_refresh = False
            mirror.is_initial = False


def _have_same_text(first: pl.DataType, second: pl.DataType) -> bool:
    """Return whether equal keys of two types are also equal as text."""
    if first == second or pl.Null in (first, second):
        return True
    return all(is_text(dtype) or dtype.is_integer() or dtype == pl.Date for dtype in (first, second))


def _find_distinct_ids(table: Table, frames: Sequence[pl.DataFrame]) -> Rows:
    ids = np.unique(
        np.concatenate([np.zeros(0, np.int64), *(table.find_values(keys) for keys in frames if table.size)])
    )
    return ids[ids >= 0]


def _find_replay_obstacle(steps: Sequence[Placed], source: int, last_writer: int) -> Placed | None:
    """Return the first step between two positions whose result for a row depends on other rows."""
    written_tables = {placed.step.shared_table for placed in steps if placed.step.remembers}
    # Steps on one map share their lookups, through hidden columns that replayed rows lack.
    earlier_tables = {placed.step.shared_table for placed in steps[:source]}
    tables = (written_tables | earlier_tables) - {None}
    for placed in steps[source + 1 : last_writer]:
        step = placed.step
        if not step.passes_rows and (step.needs_end or step.remembers or step.shared_table in tables):
            return placed
    return None
