"""The history of a feed: the rows that each version replaced or deleted, in compressed Arrow files.

Every row, here and in the current table, has the version that stored it. Version V therefore consists of the rows
stored up to V that no version up to V superseded, and reading it takes no join.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import polars as pl

from rowmill.columns import HIDDEN, only, without
from rowmill.keys.segment import CHANGED_IN, DELETED, STORED_IN, VERSION_COLUMNS, Segment
from rowmill.keys.table import Table, latest_rows
from rowmill.storage.frames import size_of
from rowmill.storage.hash_index import NewFile
from rowmill.storage.keyed import take

# True if the key was changed or deleted. False if only a difference that is not a change superseded the row.
IS_CLOSED = HIDDEN + "is_closed"
_MAX_FILE_BYTES = 32 << 20
_MAX_ROWS_TO_MERGE = 1 << 17


@dataclass
class Superseded:
    # Each file with its row count.
    files: list[tuple[Path, int]] = field(default_factory=list)
    changed_count: int = 0
    deleted_count: int = 0


def write_superseded_rows(
    base: Table, result: Table, written: Segment | None, number: int, new_file: NewFile
) -> Superseded:
    """Save the rows of `base` that version `number` supersedes.

    `written` has all differences between `base` and `result`. If it is None, every row of `base` is looked up.
    """
    superseded = Superseded()
    buffered: list[pl.DataFrame] = []

    def flush() -> None:
        rows = pl.concat(buffered)
        superseded.files.append((write_compressed(rows, new_file), rows.height))
        buffered.clear()

    for rows, successors in _pair_with_successors(base, result, written):
        is_deleted = successors[DELETED].fill_null(True)
        is_closed = (is_deleted | (successors[CHANGED_IN] == number)) & (rows[CHANGED_IN] < number)
        is_replaced = (is_deleted | (successors[STORED_IN] == number)) & (rows[STORED_IN] < number)
        superseded.deleted_count += int((is_closed & is_deleted).sum())
        superseded.changed_count += int((is_closed & ~is_deleted).sum())
        rows = only(without(rows, [DELETED]).hstack([is_closed.alias(IS_CLOSED)]), is_replaced | is_closed)
        if rows.height:
            buffered.append(rows)
        if sum(map(size_of, buffered)) > _MAX_FILE_BYTES:
            flush()
    if buffered:
        flush()
    return superseded


def _pair_with_successors(
    base: Table, result: Table, written: Segment | None
) -> Iterator[tuple[pl.DataFrame, pl.DataFrame]]:
    """Yield rows of `base`, with the marks of what `result` has for their keys: nulls if it has nothing."""
    marks = [DELETED, *VERSION_COLUMNS]
    if not base.size:
        return
    if written is None:
        for rows in base.scan_stored():
            yield rows, take(result.rows[:, marks], result.find_values(rows[:, list(base.layout.key)]))
        return
    for successors, keys in latest_rows([written], base.layout):
        ids = base.find(keys)
        indices = np.flatnonzero(ids >= 0)
        yield take(base.rows, ids[indices]), take(successors[:, marks], indices)


def merge_small_files(files: Sequence[tuple[Path, int]], new_file: NewFile) -> list[tuple[Path, int]]:
    """Merge the last files while they are of similar size, so that a stream's many commits leave few."""
    kept = list(files)
    merging = [kept.pop()] if kept else []
    while kept and kept[-1][1] <= min(2 * sum(row_count for _, row_count in merging), _MAX_ROWS_TO_MERGE):
        merging.insert(0, kept.pop())
    if len(merging) < 2:
        return list(files)
    rows = pl.concat(pl.read_ipc(path.read_bytes()) for path, _ in merging)
    return [*kept, (write_compressed(rows, new_file), rows.height)]


def write_compressed(rows: pl.DataFrame, new_file: NewFile) -> Path:
    path = new_file(".arrow")
    with path.open("wb") as file:
        # The oldest level stores text as one buffer with offsets, which compresses better than views.
        rows.rechunk().write_ipc(file, compression="zstd", compat_level=pl.CompatLevel.oldest())
    return path
