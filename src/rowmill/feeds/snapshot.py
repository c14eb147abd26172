"""The ordered half of `changes` on a whole feed: duplicate keys, deleted keys, and the next state."""

import os
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np
import polars as pl
from numpy.typing import NDArray

from rowmill.columns import HIDDEN, ROW, only, set_columns, without
from rowmill.errors import InputError
from rowmill.feeds.compare import DIRTY, HASH, IS_CHANGED, STORED_ID, Compare, count_changes
from rowmill.feeds.deleted import Deleted
from rowmill.feeds.format_hints import FormatHints
from rowmill.feeds.keyed_outputs import KeyedOutputs
from rowmill.feeds.next_version import NextVersion
from rowmill.feeds.rejected_keys import RejectedKeys
from rowmill.feeds.stored_rows import (
    carry_over,
    cast_to_layout,
    create_version_column,
    label_stored_rows,
    widen_for_carry_over,
)
from rowmill.keys.segment import CHANGED_IN, STORED_IN
from rowmill.keys.table import Table
from rowmill.protocols import Kind, Needs, Operator, Outlet, Output, Run
from rowmill.storage import index_kernels
from rowmill.storage.disk import writing
from rowmill.storage.keyed import Keys, Rows, take

# One bit for each id of the stored table.
Bitmap = NDArray[np.uint8]
_ALLOW_DELETES = "pass max_deleted=1 (--max-deleted 1)"
_TOMBSTONE = 'the message is a tombstone, which a snapshot cannot have. Give mode="updates" (--mode)'
_CHUNK_ROWS = 1 << 20
_KEY_SAMPLE_ROWS = 1000
_MIN_SCAN_ROWS = 1 << 16
_MAX_LOGGED_IN_MEMORY = 1 << 22
_MAX_LOGGED_ARRAYS = 256


@dataclass(frozen=True)
class SnapshotOptions:
    keeps_first_duplicate: bool
    # Fractions of the stored keys.
    max_deleted: float
    max_changed: float | None


class Snapshot(Operator):
    kind = Kind.ORDERED

    def __init__(
        self,
        compare: Compare,
        version: NextVersion,
        keyed_outputs: KeyedOutputs,
        run: Run,
        deleted: Output | None,
        options: SnapshotOptions,
    ) -> None:
        self._compare = compare
        self._version = version
        self._keyed_outputs = keyed_outputs
        self._run = run
        self._position = run.position
        self._options = options
        self._stored = compare.stored
        self._has_forced_rows = compare.forces_all or len(compare.forced_ids) > 0
        labels = ["_change", "_changed_columns"] if self._has_forced_rows else []
        self.needs = Needs([*compare.key, *labels], whole_if=DIRTY)
        self._written = compare.layout.new_segment(version.state.new_file)
        self._new_count = 0
        self._known_count = 0
        self._changed_count = 0
        # The key was delivered; a step before this one rejected its row; a later step did.
        self._seen = np.zeros(self._stored.rows.height // 8 + 1, np.uint8)
        self._rejected_earlier = np.zeros_like(self._seen)
        self._rejected_later = np.zeros_like(self._seen)
        self._rejected_keys = RejectedKeys(compare)
        self._format_hints = FormatHints(compare)
        self._rejected_writes: list[Rows] = []
        # Hidden columns for the rows that a later step rejects: their index in `_written` and their stored id, or -1.
        self._written_index = f"{HIDDEN}written{run.position}"
        self._stored_id = f"{HIDDEN}stored{run.position}"
        # The hash and ROW of every delivered row, to name the first record of a duplicate key.
        scratch = run.scratch()
        self._hashes = _IntegerLog(run.enter((scratch / "hashes").open("w+b")))
        self._rows = _IntegerLog(run.enter((scratch / "rows").open("w+b")))
        run.watch_rejects(self._record_rejects)
        run.watch_tombstones(lambda tombstones: pl.repeat(_TOMBSTONE, tombstones.height, eager=True))
        self._deleted = Deleted(deleted, compare, run) if deleted else None

    def apply(self, rows: pl.DataFrame, outlet: Outlet) -> pl.DataFrame:
        self._rejected_keys.observe(rows)
        with writing(f"{self._version.state.folder} or its temporary files"):
            self._hashes.append(rows[HASH].to_numpy().view(np.int64))
            self._rows.append(rows[ROW].to_numpy())
            dirty, updates, keys = self._select_updates(rows)
            if (is_duplicate := self._find_duplicates(rows, keys)).any():
                if not self._options.keeps_first_duplicate:
                    raise self._create_duplicate_error(rows[int(is_duplicate.argmax())])
                outlet.count("repeats dropped", int(is_duplicate.sum()))
                rows = only(rows, pl.Series(~is_duplicate))
                dirty, updates, keys = self._select_updates(rows)
            written_index = np.full(rows.height, -1)
            written_index[rows[DIRTY].to_numpy()] = np.arange(dirty.height) + self._written.rows.height
            self._written.put(updates, keys)
        new_count = count_changes(rows if self._has_forced_rows else dirty, rows.height, outlet)
        self._format_hints.observe(dirty)
        self._new_count += new_count
        self._known_count += rows.height - new_count
        self._changed_count += int(dirty[IS_CHANGED].sum()) - new_count
        hidden = [pl.Series(self._written_index, written_index), rows[STORED_ID].alias(self._stored_id)]
        return without(rows, [STORED_ID, HASH, DIRTY, IS_CHANGED]).hstack(hidden)

    def _select_updates(self, rows: pl.DataFrame) -> tuple[pl.DataFrame, pl.DataFrame, Keys]:
        """Return the rows that the state must store: as they are, in its form, and their keys."""
        dirty = only(rows, rows[DIRTY])
        updates = self._convert_for_state(dirty) if dirty.height else self._written.rows.clear()
        return dirty, updates, Keys(updates[:, list(self._compare.layout.key)], dirty[HASH].to_numpy())

    def _convert_for_state(self, dirty: pl.DataFrame) -> pl.DataFrame:
        ids = dirty[STORED_ID].to_numpy()
        is_changed = dirty[IS_CHANGED]
        stored_in = create_version_column(STORED_IN, self._version.number, dirty.height)
        changed_in = stored_in.alias(CHANGED_IN)
        if not is_changed.all():
            changed_in = changed_in.zip_with(is_changed, take(self._stored.rows[:, [CHANGED_IN]], ids).to_series())
        updates = self._compare.convert_for_state(dirty, [stored_in, changed_in])
        is_reported = dirty["_change"] != "same" if self._has_forced_rows else is_changed
        return self._compare.keep_tolerated_values(
            updates, is_reported, lambda indices, names: self._stored.take(ids[indices], names)
        )

    def _find_duplicates(self, rows: pl.DataFrame, dirty_keys: Keys) -> NDArray[np.bool_]:
        """Return which rows have a key that this delivery has had before."""
        ids = rows[STORED_ID].to_numpy()
        is_duplicate = _set_bits(self._seen, ids)
        if (is_new := ids < 0).any():
            keys = dirty_keys.at(np.flatnonzero(is_new[rows[DIRTY].to_numpy()]))
            is_duplicate[is_new] = (self._written.find(keys) >= 0) | (keys.first_occurrences() != np.arange(len(keys)))
        return is_duplicate

    def _create_duplicate_error(self, row: pl.DataFrame) -> InputError:
        first = self._hashes.find_first(row[HASH].to_numpy().view(np.int64)[0])
        key = ", ".join(f"{name}={row[name][0]!r}" for name in self._compare.key)
        return InputError(
            f"The key {key} comes twice: in {self._run.locate(self._rows.get(first))} and in "
            f"{self._run.locate(row[ROW][0])}. One push is one delivery, so push deliveries one at a time. "
            'To keep one of the rows, give duplicates="first" or "last" (--duplicates).'
        )

    def _record_rejects(self, position: int, rows: pl.DataFrame) -> None:
        if position <= self._position:
            _set_bits(self._rejected_earlier, self._rejected_keys.find_stored_ids(position, rows))
            return
        indices = rows[self._written_index].drop_nulls().to_numpy()
        self._rejected_writes.append(indices[(indices >= 0) & (indices < self._written.rows.height)])
        ids = rows[self._stored_id].drop_nulls().to_numpy()
        _set_bits(self._rejected_later, ids[ids < self._stored.rows.height])

    def _find_absent(self) -> Bitmap:
        """Return the ids of the keys to delete. Raise InputError if the delivery exceeds a limit."""
        stored = self._stored
        options = self._options
        if options.max_changed is not None and self._changed_count > options.max_changed * stored.size:
            raise InputError(
                f"The delivery changes {self._changed_count:,} of the {stored.size:,} stored keys, and max_changed is "
                f"{options.max_changed}, so nothing was changed. Its columns or formats may have shifted. If the "
                "changes are real, pass max_changed=1 (--max-changed 1)."
                + "".join(f" {hint}" for hint in self._format_hints.describe_values())
            )
        if not self._rejected_keys.is_complete:
            self._run.notice("No keys were deleted, because the key of a rejected row could not be read.")
            return np.zeros_like(self._seen)
        row_count = self._new_count + self._known_count
        if not row_count and not self._rejected_earlier.any() and options.max_deleted < 1:
            raise InputError(
                f"The delivery has no rows, so nothing was changed. If it is meant to be empty, {_ALLOW_DELETES}."
            )
        absent = ~(self._seen | self._rejected_earlier | self._rejected_later)
        if stored.size - self._known_count > options.max_deleted * stored.size:
            self._limit_deletes(
                sum(rows.height for rows in stored.scan_stored(_select_bits(absent))), stored.size, absent
            )
        if self._version.replaced and not self._version.base_version:
            self._limit_deletes(self._version.replaced.row_count - row_count, self._version.replaced.row_count, absent)
        return absent if self._known_count < stored.size else np.zeros_like(absent)

    def _limit_deletes(self, absent_count: int, stored_count: int, absent: Bitmap) -> None:
        if absent_count > self._options.max_deleted * stored_count:
            reason = self._describe_key_format(absent, _CHUNK_ROWS) or "It may be cut short."
            raise InputError(
                f"The delivery lacks {absent_count:,} of the {stored_count:,} stored keys, more than "
                f"{self._options.max_deleted:.0%}, so nothing was changed. {reason} If the keys are "
                f"really gone, {_ALLOW_DELETES}."
            )

    def _describe_key_format(self, absent: Bitmap, max_rows: int) -> str | None:
        samples = (rows.head(max_rows) for rows in self._scan(absent) if rows.height)
        sample = next(samples, None) if self._new_count and absent.any() else None
        return None if sample is None else self._format_hints.describe_keys(sample)

    def scan_deleted_rows(self) -> Iterator[pl.DataFrame]:
        """Yield the last values of the absent keys as labelled rows. Call it after the last delivered row."""
        row_count = 0
        for rows in self._scan(self._find_absent()) if self._version.is_stored else ():
            ids = pl.Series(self._stored_id, self._stored.find(self._stored.layout.keys_of(rows)))
            yield label_stored_rows(self._compare, rows, "deleted", row_count).hstack([ids])
            row_count += rows.height

    def stage(self) -> None:
        self._run.count(self._position, "deleted", 0)
        for hint in self._format_hints.describe_values():
            self._run.notice(hint)
        if not self._version.is_stored:
            return
        stored = self._stored
        # If every row was written, as it is when the columns change, the next table needs no stored segment.
        is_rewrite = self._written.rows.height == self._new_count + self._known_count
        absent = self._find_absent()
        if key_hint := self._describe_key_format(absent, _KEY_SAMPLE_ROWS):
            self._run.notice(key_hint)
        undelivered = ~(self._seen | absent) if self._known_count < stored.size else np.zeros_like(absent)
        if self._compare.changes_layout:
            self._widen_layout(undelivered | self._rejected_later)
        size = stored.size + self._new_count - self._revert_rejected_writes()
        size -= self._delete(absent, writes_tombstones=not is_rewrite)
        for rows in stored.scan_stored(_select_bits(undelivered)) if is_rewrite else ():
            self._put(carry_over(self._compare, rows, self._version.number))
        base = Table(self._compare.layout) if is_rewrite else stored
        result = base.after(self._written, size, self._version.state.new_file)
        deque(result.list_dead_ids(), maxlen=0)  # Stored with the table, they spare every reader the lookups.
        pending_keys = self._list_pending_keys(undelivered | self._rejected_later)
        self._version.stage(stored, result, None if is_rewrite else self._written, pending_keys)
        self._keyed_outputs.stage(stored, result)

    def replay_to_keyed_outputs(self) -> Iterator[pl.DataFrame]:
        return self._keyed_outputs.replay()

    def _widen_layout(self, carried: Bitmap) -> None:
        """Write the delivered rows again in wider types, if the next state cannot hold the `carried` rows."""
        narrow = self._compare.layout
        delivered = self._written
        layout = widen_for_carry_over(self._compare, lambda: self._scan(carried), delivered.rows)
        if layout is narrow:
            return
        self._compare.layout = layout
        self._written = layout.new_segment(self._version.state.new_file)
        for rows in delivered.rows.iter_slices(_CHUNK_ROWS):
            widened = layout.to_stored(set_columns(rows, cast_to_layout(narrow.from_stored(rows), layout)))
            self._written.put(widened, layout.keys_of(widened))
        delivered.discard()

    def _revert_rejected_writes(self) -> int:
        """Undo the updates of rows that a later step rejected. Return how many of those were new."""
        if not self._rejected_writes:
            return 0
        new_count = 0
        reverted = np.unique(np.concatenate(self._rejected_writes))
        for indices in np.array_split(reverted, len(reverted) // _CHUNK_ROWS + 1):
            rows = take(self._written.rows, indices)
            ids = self._stored.find_values(rows[:, list(self._compare.layout.key)])
            self._put(carry_over(self._compare, take(self._stored.rows, ids[ids >= 0]), self._version.number))
            self._put(self._compare.layout.to_stored(rows.filter(pl.Series(ids < 0)), deleted=True))
            new_count += int(np.count_nonzero(ids < 0))
        return new_count

    def _delete(self, absent: Bitmap, *, writes_tombstones: bool) -> int:
        layout = self._stored.layout
        deleted_count = 0
        for rows in self._scan(absent):
            deleted_count += rows.height
            if writes_tombstones:
                self._put(layout.to_stored(rows[:, list(layout.key)], deleted=True))
            if self._deleted:
                self._run.write(self._deleted.output, self._deleted.rows(rows))
        self._run.count(self._position, "deleted", deleted_count)
        return deleted_count

    def _list_pending_keys(self, rejected: Bitmap) -> list[pl.DataFrame]:
        """Return the keys among `rejected` that were not to count as same, and so must not next time either."""
        if not self._has_forced_rows:
            return []
        if not self._compare.forces_all:
            forced = np.zeros_like(rejected)
            _set_bits(forced, self._compare.forced_ids)
            rejected = rejected & forced
        frames = []
        for rows in self._scan(rejected):
            self._keyed_outputs.keep_rows(rows)
            frames.append(rows[:, list(self._stored.layout.key)])
        return frames

    def _scan(self, bitmap: Bitmap) -> Iterator[pl.DataFrame]:
        """Yield the values of the stored keys whose bits are set, in few frames."""
        frames = self._stored.scan_stored(_select_bits(bitmap)) if bitmap.any() else ()
        buffered: list[pl.DataFrame] = []
        for rows in frames:
            buffered.append(rows)
            if sum(frame.height for frame in buffered) >= _MIN_SCAN_ROWS:
                yield self._stored.layout.from_stored(pl.concat(buffered))
                buffered = []
        if buffered:
            yield self._stored.layout.from_stored(pl.concat(buffered))

    def _put(self, rows: pl.DataFrame) -> None:
        keys = self._compare.layout.keys_of(rows)
        self._written.put(rows, keys, self._written.find(keys))


def _set_bits(bitmap: Bitmap, ids: Rows) -> NDArray[np.bool_]:
    """Set the bit of each id but -1. Return which were set already."""
    was_set = np.zeros(len(ids), np.bool_)
    index_kernels.mark(ids, bitmap, was_set)
    return was_set


def _select_bits(bitmap: Bitmap) -> Callable[[int, int], NDArray[np.bool_]]:
    def select(start: int, end: int) -> NDArray[np.bool_]:
        unpacked = np.unpackbits(bitmap[start // 8 : end // 8 + 1], bitorder="little")
        return unpacked[start % 8 :][: end - start].view(np.bool_)

    return select


class _IntegerLog:
    """Integers that move to a file once there are many, since there is one for every row of the delivery."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._size = 0
        self._buffered: list[NDArray[np.int64]] = []

    def append(self, values: NDArray[np.int64]) -> None:
        self._buffered.append(values)
        if sum(map(len, self._buffered)) > _MAX_LOGGED_IN_MEMORY or len(self._buffered) > _MAX_LOGGED_ARRAYS:
            self._flush()

    def get(self, index: int) -> int:
        self._flush()
        return int(self._read(index, 1)[0])

    def find_first(self, value: int) -> int:
        self._flush()
        for start in range(0, self._size, _CHUNK_ROWS):
            if len(indices := np.flatnonzero(self._read(start, _CHUNK_ROWS) == value)):
                return start + int(indices[0])
        raise LookupError(value)

    def _flush(self) -> None:
        for values in self._buffered:
            self._file.write(np.ascontiguousarray(values).data)
            self._size += len(values)
        self._file.flush()
        self._buffered = []

    def _read(self, start: int, count: int) -> NDArray[np.int64]:
        return np.frombuffer(os.pread(self._file.fileno(), 8 * count, 8 * start), np.int64)
