"""The version that a push gives a feed's state: a new one, or the latest one computed again."""

import datetime
import secrets
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl

from rowmill.columns import Columns, match_name
from rowmill.errors import InputError
from rowmill.feeds.comparison_options import ComparisonOptions
from rowmill.feeds.state import FeedState, scan_newer_rows
from rowmill.feeds.superseded import Superseded, merge_small_files, write_compressed, write_superseded_rows
from rowmill.feeds.versions import Version, VersionName, is_earlier_id
from rowmill.keys.segment import CHANGED_IN, STORED_IN, Segment
from rowmill.keys.table import Layout, Table
from rowmill.protocols import Run, Step
from rowmill.storage.delivery import AlreadyApplied, FeedVersion, compute_digest
from rowmill.storage.disk import writing
from rowmill.storage.keyed import differs, take
from rowmill.storage.state import State


class NextVersion:
    def __init__(self, name: Path, state: State, run: Run, options: ComparisonOptions) -> None:
        """`name` is the state's directory as the user gave it."""
        self.name = name
        self.state = state
        self._run = run
        self._options = options
        # A limit or a sample hides rows, so such a push compares with the latest version and stores nothing.
        self.is_stored = not run.partial and not (run.is_stream and run.dry_run)
        # The push reads nearly all of the current table anyway, so every byte of that is checked.
        self.feed = FeedState.open(state.folder, state.manifest, verify_bytes=True) if state.manifest else None
        if run.partial and not run.dry_run and any(_accumulates(placed.step) for placed in run.steps):
            run.notice(
                f"A limit or a sample does not update {name}, so a whole push will add these rows to the job's other "
                "outputs and key maps again. To try a job out, pass dry_run=True (--dry-run)."
            )
        self.state_id = self.feed.state_id if self.feed else secrets.token_hex(8)
        self.location = compute_digest(str(state.folder))
        versions = list(self.feed.versions) if self.feed else []
        self.replaced = versions.pop() if self._replaces_latest() else None
        # The version that rows are compared with.
        self.base_version = versions[-1] if versions else None
        self.number = self.base_version.number + 1 if self.base_version else 1
        # True if a stream adds to `base_version`, which has `number`.
        self._amends = False
        self.token: str | None = None
        self.outcome = FeedVersion(self.state_id, self.number, False, False, self._compute_commit_id())
        if self.replaced:
            self.outcome.is_replacement = True
            self.outcome.is_correction = self.replaced.content != run.delivery.content
            self.outcome.written_targets = self.replaced.targets
            self.outcome.follows_rollback = self.replaced.unconfirmed_file is not None

    def _replaces_latest(self) -> bool:
        """Raise InputError for a delivery that would move the state backwards."""
        delivery = self._run.delivery
        if self.feed is None or not self.is_stored or delivery.force or not delivery.is_identified:
            return False
        latest = self.feed.latest
        if delivery.id == latest.name.delivery and not latest.is_migrated:
            return True
        if delivery.is_named:
            self._refuse_late_delivery(delivery.id, self.feed.list_names())
        if delivery.content is not None and delivery.content == latest.content:
            self._run.notice(
                f"This delivery has the same content as version {latest.number} under another id, so it is a new "
                f"version. For the changes of version {latest.number}, run: rowmill history {self.name} "
                f"--from {latest.number - 1} --to {latest.number} -o DIR"
            )
        return False

    def _refuse_late_delivery(self, delivery_id: str, names: Sequence[VersionName]) -> None:
        comparisons = [(name, is_earlier_id(delivery_id, name.delivery)) for name in names if name.is_named]
        ordered = [(name, is_earlier) for name, is_earlier in comparisons if is_earlier is not None]
        if same := [name for name in names if name.delivery == delivery_id]:
            finding = f"is version {same[-1].number} of {self.name}, which has later versions"
            number = same[-1].number
        elif ordered and ordered[-1][1]:
            finding = f"is earlier than {ordered[-1][0].delivery!r}, which {self.name} already has"
            number = next(name.number for name, is_earlier in ordered if is_earlier) - 1
        else:
            return
        assert self.feed is not None
        remedy = "No rollback reaches back that far, so to apply it in order, start a new state."
        if number >= self.feed.first_number:
            remedy = (
                f"To apply it in order, undo the later deliveries with `rowmill rollback {self.name} --to {number}` "
                "and push them again afterwards. Appended files and topics keep the rows that they have."
            )
        raise InputError(
            f"Delivery {delivery_id!r} {finding}, so nothing was changed. {remedy} To make it the latest version "
            "anyway, pass force=True (--force)."
        )

    def _compute_commit_id(self) -> str:
        """It is derived, not random, so that a retry after a crash gets the same."""
        delivery = self._run.delivery
        parent = self.base_version and self.base_version.commit_id
        rollback_count = self.feed.rollback_count if self.feed else 0
        return compute_digest(self.location, parent, rollback_count, delivery.id, delivery.content)

    def open_base(self, columns: Columns, key: Sequence[str]) -> Table:
        """Return the table that rows are compared with."""
        if self.feed is None or self.base_version is None:
            return Table(Layout(columns.schema, tuple(key), columns.untyped, is_versioned=True))
        if self.replaced is None:
            return self.feed.table
        with writing(self.state.folder):
            return self.feed.restore_table(self.base_version, self.state.new_file)

    def select_options(self, columns: Columns, base: Table) -> ComparisonOptions:
        """Return the options without the columns that an earlier version's options named and that the feed dropped."""
        known = Columns(pl.Schema({**base.layout.schema, **columns.schema}))
        earlier_names = self.base_version.options.list_names() if self.base_version else set()
        return self._options.select_names(lambda name: known.has(name) or name not in earlier_names)

    def amend_open_version(self) -> None:
        """Let a stream's commit add to the version that its earlier commits made, if there is one."""
        self._amends = self.base_version is not None and self.base_version.is_open
        if self.base_version is not None:
            self.number = self.base_version.number + (not self._amends)

    def advance(self) -> Table:
        """On a stream, continue from what has just been committed. Return the committed table."""
        assert self.state.manifest is not None
        self.feed = FeedState.open(self.state.folder, self.state.manifest)
        self.base_version = self.feed.latest
        self.amend_open_version()
        return self.feed.table

    def read_pending_keys(self) -> list[pl.DataFrame]:
        return self.feed.read_keys(self.base_version.pending_file) if self.feed and self.base_version else []

    @property
    def has_unconfirmed_keys(self) -> bool:
        return self.replaced is not None or bool(self.base_version and self.base_version.unconfirmed_file)

    def read_unconfirmed_keys(self, *, with_replaced: bool) -> list[pl.DataFrame]:
        """Return the keys for which keyed outputs may hold something other than the base version."""
        if self.feed is None:
            return []
        versions = filter(None, (self.base_version, self.replaced))
        frames = [keys for version in versions for keys in self.feed.read_keys(version.unconfirmed_file)]
        return frames + (self.feed.list_touched_keys(self.number - 1) if self.replaced and with_replaced else [])

    def stage(
        self, base: Table, result: Table, written: Segment | None, pending_keys: Sequence[pl.DataFrame] = ()
    ) -> None:
        """Stage `result` as this version. `written` is as for `write_superseded_rows`."""
        new_file = self.state.new_file
        superseded = write_superseded_rows(base, result, written, self.number, new_file)
        changes_layout = self.base_version is not None and result.layout != base.layout
        if not changes_layout:
            result.schema_file = base.schema_file
        self._check_legacy_repeat(base, result, superseded)
        pending = [keys for keys in pending_keys if keys.height]
        pending_file = write_compressed(pl.concat(pending), new_file).name if pending else None
        version = self._describe_version(base, result, superseded, changes_layout, pending_file)
        is_needed = True
        if self.replaced:
            version, is_needed = self._reconcile_with_replaced(version, result)
        self.token = version.token
        if is_needed:
            feed = self.feed or FeedState.create(self.state.folder, result, self.state_id)
            versions = [*(earlier for earlier in feed.versions if earlier.number < self.number), version]
            replace(feed, table=result, versions=versions).stage(self.state)

    def _check_legacy_repeat(self, base: Table, result: Table, superseded: Superseded) -> None:
        """A state of format version 1 has its last delivery if files make no difference to it."""
        delivery = self._run.delivery
        if self.state.manifest is None or self.state.manifest.legacy_delivery is None or delivery.content is None:
            return
        has_difference = superseded.changed_count or superseded.deleted_count or result.size != base.size
        # A file that has been written since may be a second download, unless it would lose columns or rejects.
        assert self.base_version is not None
        is_newer = (delivery.modified_ns or 0) > self.base_version.name.committed_at.timestamp() * 1e9
        has_difference = has_difference or (is_newer and (result.layout != base.layout or self._run.reject_count > 0))
        if not (has_difference or delivery.is_named or delivery.force or delivery.full_refresh):
            raise AlreadyApplied

    def _describe_version(
        self, base: Table, result: Table, superseded: Superseded, changes_layout: bool, pending_file: str | None
    ) -> Version:
        delivery = self._run.delivery
        files = superseded.files
        changed_count = superseded.changed_count
        deleted_count = superseded.deleted_count
        new_count = result.size - base.size + deleted_count
        token = secrets.token_hex(8)
        if self._amends:
            earlier = self.base_version
            assert earlier is not None
            files = [(self.state.locate(name), row_count) for name, row_count in earlier.superseded_files] + files
            files = merge_small_files(files, self.state.new_file) if superseded.files else files
            new_count += earlier.new_count
            changed_count += earlier.changed_count
            deleted_count += earlier.deleted_count
            token = earlier.token
        outputs = [output for placed in self._run.steps for output in placed.step.outputs]
        return Version(
            name=VersionName(self.number, delivery.id, delivery.is_named, datetime.datetime.now(datetime.UTC)),
            layout=result.save_layout(self.state),
            row_count=result.size,
            token=token,
            commit_id=self.outcome.commit_id,
            content=delivery.content,
            options=self._options,
            new_count=new_count,
            changed_count=changed_count,
            deleted_count=deleted_count,
            superseded_files=[(path.name, row_count) for path, row_count in files],
            changes_layout=changes_layout,
            is_open=delivery.is_stream and self._run.updates and not changes_layout,
            pending_file=pending_file,
            targets=sorted({output.target for output in outputs if output.accumulates and output.store}),
        )

    def _reconcile_with_replaced(self, version: Version, result: Table) -> tuple[Version, bool]:
        """Decide between a repeat and a correction. Return the version, and whether it differs from the stored one."""
        replaced = self.replaced
        assert self.feed is not None
        assert replaced is not None
        stored = self.feed.table
        all_columns = list(result.layout.schema)
        ignored = {match_name(name, all_columns) for name in self._options.ignore}
        compared = [name for name in all_columns if name not in ignored]
        has_same_changes = (
            stored.layout == result.layout
            and _get_counts(version) == _get_counts(replaced)
            and _have_equal_rows(stored, result, CHANGED_IN, self.number, compared)
            and self._has_same_deletes(result)
        )
        outcome = self.outcome
        outcome.is_correction |= not has_same_changes
        if outcome.is_correction:
            outcome.commit_id = compute_digest(replaced.commit_id, version.content, *_get_counts(version))
            return replace(version, commit_id=outcome.commit_id), True
        outcome.commit_id = replaced.commit_id
        targets = sorted({*version.targets, *replaced.targets})
        version = replace(
            version, name=replaced.name, token=replaced.token, commit_id=replaced.commit_id, targets=targets
        )
        is_identical = (
            (version.options, version.targets) == (replaced.options, replaced.targets)
            and not (version.pending_file or replaced.pending_file or replaced.unconfirmed_file)
            and _have_equal_rows(stored, result, STORED_IN, self.number, all_columns)
        )
        return version, not is_identical

    def _has_same_deletes(self, result: Table) -> bool:
        """Given equal counts: whether the keys that the replaced version deleted are absent from `result` too."""
        assert self.feed is not None
        assert self.replaced is not None
        if not self.replaced.deleted_count:
            return True
        assert self.base_version is not None
        for frame in self.feed.scan_superseded([self.replaced]):
            keys = frame.select(self.base_version.layout["key"]).collect()
            if ((self.feed.table.find_values(keys) < 0) != (result.find_values(keys) < 0)).any():
                return False
        return True


def _accumulates(step: Step) -> bool:
    return (step.remembers and step.passes_rows) or any(output.accumulates for output in step.outputs)


def _get_counts(version: Version) -> tuple[int, int, int]:
    return version.new_count, version.changed_count, version.deleted_count


def _have_equal_rows(first: Table, second: Table, column: str, number: int, compared: Collection[str]) -> bool:
    """Return whether the rows whose version `column` is `number` are equal in the columns `compared`."""
    names = [*compared, column]
    row_count = 0
    for rows in scan_newer_rows(first, column, number - 1):
        ids = second.find(first.layout.keys_of(rows))
        if np.any(ids < 0) or differs(rows[:, names], take(second.rows[:, names], ids)).any():
            return False
        row_count += rows.height
    return row_count == sum(rows.height for rows in scan_newer_rows(second, column, number - 1))
