"""`History`: the versions of a feed's state, to read, roll back and prune."""

import numbers
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import polars as pl

from rowmill.columns import Columns
from rowmill.connectors.api import PathLike
from rowmill.connectors.blocks import frame_blocks
from rowmill.dtypes import cast_keys, choose_lossless_type
from rowmill.engine.checkpoint import commit_alone
from rowmill.errors import InputError, JobError, at_least
from rowmill.feeds.scd2 import scan_scd2
from rowmill.feeds.state import FeedState
from rowmill.feeds.superseded import write_compressed
from rowmill.feeds.versions import Version
from rowmill.keys.segment import STORED_IN
from rowmill.keys.table import Layout
from rowmill.protocols import Block, Reader, Source
from rowmill.storage.disk import as_folder, writing
from rowmill.storage.frames import mappable
from rowmill.storage.manifest import MANIFEST
from rowmill.storage.state import State, commit_pending, read_consistently
lazy from rowmill.feeds.diff import diff

_VERSION_LIST = pl.Schema(
    {
        "version": pl.Int64(),
        "delivery": pl.String(),
        "committed_at": pl.Datetime("us", "UTC"),
        "new": pl.Int64(),
        "changed": pl.Int64(),
        "deleted": pl.Int64(),
        "rows": pl.Int64(),
    }
)


class History:
    """The versions that `changes` has stored. Reading takes no lock, so it works while a job runs.

    A version is named by its number from 1, or by its delivery's id as a string. An id that several versions have
    names the latest of them, and a default id may be shortened to its file name.

    Args:
        state: The directory that `changes` was given.
    """

    def __init__(self, state: PathLike) -> None:
        self._directory = as_folder(state, "The state of changes")

    def __repr__(self) -> str:
        return f"History({str(self._directory)!r})"

    def list_versions(self) -> pl.DataFrame:
        """One row for each version: `version`, `delivery`, `committed_at`, `new`, `changed`, `deleted` and `rows`."""
        rows = [
            (
                version.number,
                version.name.delivery,
                version.name.committed_at,
                version.new_count,
                version.changed_count,
                version.deleted_count,
                version.row_count,
            )
            for version in self._read(FeedState.list_visible_versions)
        ]
        return pl.DataFrame(rows, _VERSION_LIST, orient="row")

    def read_as_of(self, version: int | str) -> pl.LazyFrame:
        """The feed as it was after this version, with the columns that it had then, in no fixed order."""

        def scan(feed: FeedState) -> pl.LazyFrame:
            found = self._find_version(feed, version)
            return _select_values(feed.scan_version(found), feed.read_layout(found))

        return self._read(scan)

    def read_changes(
        self, start: int | str | None = None, end: int | str | None = None, *, old_values: bool = False
    ) -> pl.LazyFrame:
        """The net changes between two versions, as `diff` gives them, under the options that `end` was stored with.

        Args:
            start: The earlier version. 0 is the empty feed. By default, the version before `end`.
            end: The later version. By default, the latest.
            old_values: Also add `_old_<column>` for each column outside the key.
        """

        def select_differences(feed: FeedState) -> tuple[_Rows, _Rows, Version]:
            last = feed.latest if end is None else self._find_version(feed, end)
            first = self._find_start(feed, last.number - 1 if start is None else start)
            if first is None:
                rows = _Rows(feed.scan_version(last), feed.read_layout(last))
                return replace(rows, frame=rows.frame.clear()), rows, last
            older, newer = sorted((first, last), key=lambda version: version.number)
            # All other rows are the same in both versions.
            old = _Rows(feed.scan_version(older, superseded_by=newer.number), feed.read_layout(older))
            new = _Rows(feed.scan_version(newer).filter(pl.col(STORED_IN) > older.number), feed.read_layout(newer))
            return (old, new, last) if older is first else (new, old, last)

        old, new, last = self._read(select_differences)
        options = last.options.select_names(Columns(pl.Schema({**old.layout.schema, **new.layout.schema})).has)
        return diff(
            old,
            new,
            new.layout.key,
            ignore=options.ignore,
            tolerance=options.tolerance,
            schema_drift="ignore" if options.schema_drift == "ignore" else "compare",
            old_values=old_values,
        )

    def read_scd2(self, *key: Any) -> pl.LazyFrame:
        """Each value that each key has had, as a slowly changing dimension of type 2.

        `_valid_from` and `_valid_to` are delivery ids, and `_valid_from_at` and `_valid_to_at` their commit times. The
        end is null while the value is current. A key's rows come in the order of their versions.

        Args:
            key: The values of one key, for its rows only. Text is read as the column's type.
        """
        return self._read(lambda feed: scan_scd2(feed, key))

    def rollback(self, version: int | str) -> None:
        """Make this version the latest, and remove the later ones for good. Outputs are not touched."""
        with self._lock() as (state, feed):
            target = self._find_version(feed, version)
            removed = feed.list_versions_after(target.number)
            if not removed:
                return
            keys = [frame for each in (target, *removed) for frame in feed.read_keys(each.unconfirmed_file)]
            keys += feed.list_touched_keys(target.number)
            table = feed.restore_table(target, state.new_file)
            keys = [frame.rename(dict(zip(frame.columns, table.layout.key, strict=True))) for frame in keys]
            unconfirmed_file = None
            if keys:
                distinct = _concat_keys(keys).unique(maintain_order=True)
                unconfirmed_file = write_compressed(distinct, state.new_file).name
            columns = {name for each in removed for name in feed.read_layout(each).schema}
            columns.update(*(each.unconfirmed_columns for each in (target, *removed)))
            restored = replace(
                target, unconfirmed_file=unconfirmed_file, unconfirmed_columns=sorted(columns), is_open=False
            )
            versions = [*feed.versions[: -len(removed) - 1], restored]
            replace(feed, table=table, versions=versions, rollback_count=feed.rollback_count + 1).stage(state)
            commit_alone(state)

    def prune(self, keep_versions: int) -> None:
        """Remove all but this many of the latest versions. The oldest that remains can still be repeated."""
        at_least("keep_versions", keep_versions, 1)
        with self._lock() as (state, feed):
            pruned = feed.prune(feed.latest.number - keep_versions + 1)
            if pruned is not feed:
                pruned.stage(state)
                commit_alone(state)

    def _read[T](self, read: Callable[[FeedState], T]) -> T:
        directory = self._directory
        result = read_consistently(directory, lambda manifest: read(FeedState.open(directory, manifest)))
        if result is None:
            raise self._create_missing_error()
        return result

    @contextmanager
    def _lock(self) -> Iterator[tuple[State, FeedState]]:
        if not (self._directory / MANIFEST).exists() and not commit_pending(self._directory):
            raise self._create_missing_error()
        with State(self._directory) as state, writing(self._directory):
            if state.manifest is None:
                raise self._create_missing_error()
            yield state, FeedState.open(state.folder, state.manifest, verify_bytes=True)

    def _create_missing_error(self) -> InputError:
        return InputError(f"{self._directory} holds no state of changes.")

    def _find_start(self, feed: FeedState, version: int | str) -> Version | None:
        if version == 0:
            return None
        # The hidden version gives the oldest visible one its changes.
        is_hidden = version == feed.versions[0].number
        return feed.versions[0] if is_hidden else self._find_version(feed, version)

    def _find_version(self, feed: FeedState, version: int | str) -> Version:
        if isinstance(version, bool) or not isinstance(version, str | numbers.Integral):
            raise JobError(f"A version is a number or a delivery's id as a string, not {type(version).__name__}.")
        names = feed.list_names()
        if isinstance(version, str):
            matches = [name for name in names if name.delivery == version]
            matches = matches or [name for name in names if name.delivery.rpartition("@")[0] == version]
        else:
            matches = [name for name in names if name.number == version]
        if matches and matches[-1].number >= feed.first_number:
            return feed.versions[matches[-1].number - feed.versions[0].number]
        finding = (
            f"Version {version!r} of {self._directory} was pruned"
            if matches
            else f"{self._directory} has no version {version!r}"
        )
        raise InputError(
            f"{finding}. It has versions {feed.first_number} to {feed.latest.number}, which "
            f"`rowmill history {self._directory}` lists."
        )


def _concat_keys(frames: Sequence[pl.DataFrame]) -> pl.DataFrame:
    """The frames have the same column names, but may be from versions with other types."""

    def concat_column(parts: Sequence[pl.Series]) -> pl.Series:
        dtype = choose_lossless_type(
            [part.dtype for part in parts], lambda dtype: [part for part in parts if part.dtype == dtype]
        )
        return pl.concat([cast_keys(part, dtype).values for part in parts])

    return pl.DataFrame([concat_column([frame[name] for frame in frames]) for name in frames[0].columns])


def _select_values(rows: pl.LazyFrame, layout: Layout) -> pl.LazyFrame:
    casts = {name: dtype for name, dtype in layout.schema.items() if mappable(dtype) != dtype}
    return rows.select(list(layout.schema)).cast(pl.Schema(casts))


@dataclass(frozen=True, eq=False)
class _Rows(Source, Reader):
    """Stored rows as an input that still knows which of its columns are untyped text."""

    frame: pl.LazyFrame
    layout: Layout
    name = "the history"

    @property
    def columns(self) -> Columns:  # type: ignore[override]
        return Columns(self.layout.schema, self.layout.untyped)

    def open(self, notice: Callable[[str], None]) -> Sequence[Reader]:
        return [self]

    def blocks(self, rows: int | None) -> Iterator[Block]:
        return frame_blocks(_select_values(self.frame, self.layout).collect_batches(lazy=True), rows, 0)
