"""A feed's state as one commit left it: the current table, and the versions that lead to it."""

import datetime
import secrets
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
import polars as pl

from rowmill.columns import HIDDEN, only
from rowmill.feeds.superseded import IS_CLOSED
from rowmill.feeds.versions import Version, VersionName
from rowmill.keys.segment import CHANGED_IN, STORED_IN, VERSION_COLUMNS
from rowmill.keys.table import FEED_STATE, Layout, Table
from rowmill.storage.hash_index import NewFile
from rowmill.storage.manifest import MANIFEST, Manifest, following_manifest
from rowmill.storage.state import State

MIGRATED_DELIVERY = "format-1"
_IS_LIVE = HIDDEN + "is_live"


@dataclass(frozen=True)
class FeedState:
    directory: Path
    manifest: Manifest
    state_id: str
    table: Table
    # Oldest first. After a prune, the first is hidden: it only lets a repeat of the second be computed.
    versions: Sequence[Version]
    # The number of the oldest version that is not hidden.
    first_number: int = 1
    pruned: Sequence[VersionName] = ()
    rollback_count: int = 0

    @classmethod
    def create(cls, directory: Path, table: Table, state_id: str) -> Self:
        return cls(directory, Manifest(FEED_STATE, {}), state_id, table, [])

    @classmethod
    def open(cls, directory: Path, manifest: Manifest, *, verify_bytes: bool = False) -> Self:
        """With `verify_bytes`, all of the current table is checked. History files are checked as they are read."""
        manifest.require_kind(directory, FEED_STATE)
        content = manifest.content
        table = Table.open(directory, manifest, verify_bytes=verify_bytes)
        if "versions" not in content:
            return cls(directory, manifest, secrets.token_hex(8), table, [_migrate_format_1(directory, table)])
        manifest.verify(directory)
        with following_manifest(directory):
            versions = list(map(Version.from_json, content["versions"]))
            pruned = list(map(VersionName.from_json, content["pruned"]))
            numbers = [name.number for name in pruned] + [version.number for version in versions]
            if not versions or numbers != list(range(1, len(numbers) + 1)):
                raise ValueError("the versions are not numbered consecutively")
            state_id = str(content["state_id"])
            first_number = int(content["first_version"])
            return cls(directory, manifest, state_id, table, versions, first_number, pruned, int(content["rollbacks"]))

    def stage(self, state: State) -> None:
        content, table_files = self.table.save(state)
        content["state_id"] = self.state_id
        content["first_version"] = self.first_number
        content["rollbacks"] = self.rollback_count
        content["pruned"] = [name.to_json() for name in self.pruned]
        content["versions"] = [version.to_json() for version in self.versions]
        version_files = [state.locate(name) for version in self.versions for name in version.list_files()]
        state.stage(FEED_STATE, content, [*table_files, *version_files])

    @property
    def latest(self) -> Version:
        return self.versions[-1]

    def list_names(self) -> list[VersionName]:
        """Return the names of all versions from 1, the pruned ones included."""
        return [*self.pruned, *(version.name for version in self.versions)]

    def list_versions_after(self, number: int) -> list[Version]:
        return [version for version in self.versions if version.number > number]

    def list_visible_versions(self) -> list[Version]:
        return self.list_versions_after(self.first_number - 1)

    def read_layout(self, version: Version) -> Layout:
        if version.layout["schema"] == self.latest.layout["schema"]:
            return self.table.layout
        return Layout.read(self.directory, self.manifest, version.layout)

    def read_keys(self, name: str | None) -> list[pl.DataFrame]:
        """Return the frame in a file of keys, if there is one."""
        return [pl.read_ipc(self.manifest.read_bytes(self.directory, name))] if name else []

    def scan_superseded(self, versions: Iterable[Version]) -> Iterator[pl.LazyFrame]:
        """Yield each file of the rows that `versions` superseded. The frames stay valid after a later commit."""
        for version in versions:
            for name, _ in version.superseded_files:
                yield pl.scan_ipc(self.manifest.read_bytes(self.directory, name))

    def scan_current(self) -> pl.LazyFrame:
        """Return the latest version in the form that segments hold."""
        return self.table.rows.hstack([pl.Series(_IS_LIVE, self.table.compute_live_mask())]).lazy().filter(_IS_LIVE)

    def scan_version(self, version: Version, *, superseded_by: int | None = None) -> pl.LazyFrame:
        """Return the rows of `version` with VERSION_COLUMNS, or only those that a version up to a number superseded."""
        layout = self.read_layout(version)
        later, has_same_layout = self._list_successors(version)
        frames = [layout.new_segment(None).rows.lazy()]
        if has_same_layout and superseded_by is None:
            frames.append(self.scan_current())
        frames += self.scan_superseded(each for each in later if superseded_by is None or each.number <= superseded_by)
        columns = [*layout.schema, *VERSION_COLUMNS]
        return pl.concat(frame.select(columns) for frame in frames).filter(pl.col(STORED_IN) <= version.number)

    def _list_successors(self, version: Version) -> tuple[list[Version], bool]:
        """Return the versions that superseded rows of `version`, and whether the current table may have some."""
        later = self.list_versions_after(version.number)
        for index, successor in enumerate(later):
            if successor.changes_layout:
                return later[: index + 1], False
        return later, True

    def restore_table(self, version: Version, new_file: NewFile) -> Table:
        """Return the table as `version` left it. It costs in proportion to what has changed since."""
        layout = self.read_layout(version)
        later, has_same_layout = self._list_successors(version)
        overlay = layout.new_segment(new_file)
        for frame in self.scan_superseded(later):
            rows = frame.collect()
            rows = layout.to_stored(only(rows, rows[STORED_IN] <= version.number))
            overlay.put(rows, layout.keys_of(rows))
        if not has_same_layout:
            empty = Table(layout, schema_file=self.manifest.path(self.directory, version.layout["schema"]))
            return empty.after(overlay, version.row_count, new_file)
        for rows in scan_newer_rows(self.table, STORED_IN, version.number):
            added = only(rows[:, list(layout.key)], pl.Series(overlay.find(layout.keys_of(rows)) < 0))
            overlay.put(layout.to_stored(added, deleted=True), layout.keys_of(added))
        return self.table.after(overlay, version.row_count, new_file)

    def list_touched_keys(self, number: int) -> list[pl.DataFrame]:
        """Return the keys that were new, changed or deleted after version `number`. A key may occur several times."""
        frames = []
        for previous, version in zip([None, *self.versions], self.versions, strict=False):
            if previous and version.number > number:
                key = list(previous.layout["key"])
                frames += [rows.filter(IS_CLOSED).select(key).collect() for rows in self.scan_superseded([version])]
        key = list(self.table.layout.key)
        return frames + [rows[:, key] for rows in scan_newer_rows(self.table, CHANGED_IN, number)]

    def prune(self, first_number: int) -> Self:
        """Return the state without the versions before `first_number`."""
        if first_number <= self.first_number:
            return self
        hidden, *visible = self.list_versions_after(first_number - 2)
        versions = [replace(hidden, superseded_files=()), *visible]
        return replace(
            self, versions=versions, first_number=first_number, pruned=self.list_names()[: hidden.number - 1]
        )


def scan_newer_rows(table: Table, column: str, number: int) -> Iterator[pl.DataFrame]:
    """Yield the rows of `table` whose `column`, one of VERSION_COLUMNS, is above `number`."""
    versions = table.rows[column]
    return table.scan_stored(lambda start, end: np.array((versions[start:end] > number).fill_null(False)))


def _migrate_format_1(directory: Path, table: Table) -> Version:
    assert table.schema_file is not None
    committed_at = datetime.datetime.fromtimestamp((directory / MANIFEST).stat().st_mtime, datetime.UTC)
    name = VersionName(1, MIGRATED_DELIVERY, False, committed_at)
    layout = table.layout.describe(table.schema_file)
    return Version(name, layout, table.size, "format1", new_count=table.size, is_migrated=True)
