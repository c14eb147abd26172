"""The identity of one push, and the rule by which a target that accumulates rows gets each delivery once."""

import re
import secrets
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Self

import polars as pl
import xxhash
lazy import numpy as np

from rowmill.errors import InputError, OutputError
lazy from rowmill.storage.hashing import hash_rows

_RECORD_TEXT = re.compile(r"([0-9a-f]{32}) ([0-9a-f]{32}) ([0-9a-f]{32}) (\d+) (\d+)")


def compute_digest(*values: object) -> str:
    """Return 32 hexadecimal digits for strings, integers and None. They are stored, so the encoding is fixed."""
    return xxhash.xxh3_128_hexdigest(ascii(values).encode())


@dataclass(frozen=True)
class RowDigest:
    """Identifies a multiset of rows, whatever their order and however they were batched."""

    row_count: int = 0
    hash_sum: int = 0

    @classmethod
    def from_rows(cls, rows: pl.DataFrame) -> Self:
        hashes = hash_rows([rows[name] for name in sorted(rows.columns)], rows.height)
        return cls(rows.height, int(hashes.sum(dtype=np.uint64)))

    def __add__(self, other: RowDigest) -> RowDigest:
        return RowDigest(self.row_count + other.row_count, (self.hash_sum + other.hash_sum) % (1 << 64))


@dataclass(frozen=True)
class DeliveryRecord:
    """What a target stores about a delivery: one record under each of `Delivery.record_keys`."""

    key: str
    # Digests of the delivery's id and of the job's label.
    delivery: str
    label: str
    rows: RowDigest

    def to_text(self) -> str:
        return f"{self.key} {self.delivery} {self.label} {self.rows.row_count} {self.rows.hash_sum}"

    @classmethod
    def parse_all(cls, texts: Iterable[str]) -> list[Self]:
        """Return the records among `texts`."""
        matches = filter(None, map(_RECORD_TEXT.fullmatch, texts))
        return [cls(match[1], match[2], match[3], RowDigest(int(match[4]), int(match[5]))) for match in matches]


@dataclass
class FeedVersion:
    """The version that the push gives the state of a `changes` step."""

    state_id: str
    number: int
    # True if the state has this version already, and the push computes it again.
    is_replacement: bool
    # True if the replacement has other input or other changes. It is final once the step has staged its state.
    is_correction: bool
    # The text for `Writer.commit`.
    commit_id: str
    # The targets that the replaced version was written to.
    written_targets: Collection[str] = ()
    # True if keyed outputs may hold rows of versions that were rolled back.
    follows_rollback: bool = False


@dataclass
class Mirror:
    """What a keyed table downstream of `changes` must hold before the push, and what it holds afterwards."""

    state_name: str
    state_id: str
    # A digest of the state's path, which identifies a state that was lost and started again.
    state_location: str
    # The tokens of the versions that the table may hold.
    accepted_tokens: Collection[str]
    # None if the push does not update the state.
    next_token: str | None
    # True if the table gets the feed's deletes too, so that it has exactly the feed's keys.
    gets_deletes: bool
    # True if every row of the push is new, so that an empty table is a valid start.
    is_initial: bool
    # True if the state is from format version 1, whose tables recorded no version.
    is_migrated: bool
    full_refresh: bool
    # Identifies the input files, whatever the limit or sample.
    content: str | None


class AlreadyApplied(Exception):
    """Ends a push that repeats a delivery of format version 1, which kept nothing to compute it again from."""


@dataclass
class Delivery:
    id: str
    is_named: bool = False
    # A digest of the inputs' content without their names, or None if only reading the rows would tell it.
    content: str | None = None
    # For each input file, a digest of its base name, its content and the part of it that is read.
    file_keys: Sequence[str] = ()
    # The latest modification time of the local input files.
    modified_ns: int | None = None
    label: str | None = None
    force: bool = False
    full_refresh: bool = False
    skips_ambiguous: bool = False
    is_stream: bool = False
    # Returns the id that format version 1 gave this push, if any.
    compute_legacy_id: Callable[[], str | None] = lambda: None
    # True if that id covers bytecode, and so differs between Python versions.
    is_legacy_id_unstable: bool = False
    notice: Callable[[str], None] = lambda _: None

    # The steps and outputs fill in the rest. The first `changes` step of a job decides for the outputs.
    feed_versions: list[FeedVersion] = field(default_factory=list)
    # By target.
    mirrors: dict[str, Mirror] = field(default_factory=dict)
    # The columns that the feed no longer has. A keyed table sets them to null in the rows that it gets.
    dropped_columns: dict[str, Sequence[str]] = field(default_factory=dict)
    row_digests: dict[str, RowDigest] = field(default_factory=dict)
    # For each target that remembers deliveries: whether it had this one already.
    is_repeat_for: dict[str, bool] = field(default_factory=dict)
    # The targets that had the delivery already, and get none of its rows.
    skipped_targets: set[str] = field(default_factory=set)
    # The targets whose rows must not be replaced, each with the reason.
    protected_targets: dict[str, str] = field(default_factory=dict)

    @property
    def is_identified(self) -> bool:
        """Whether another push can be the same delivery."""
        return self.is_named or self.content is not None

    @property
    def feed_version(self) -> FeedVersion | None:
        return self.feed_versions[0] if self.feed_versions else None

    @property
    def is_repeat(self) -> bool:
        if self.feed_versions:
            is_unchanged = all(version.is_replacement and not version.is_correction for version in self.feed_versions)
            return is_unchanged and not self.full_refresh
        return bool(self.is_repeat_for) and all(self.is_repeat_for.values())

    @property
    def lookup_keys(self) -> list[str]:
        """The keys under which a target would have recorded this delivery, or some of its files."""
        if version := self.feed_version:
            return [compute_digest("version", version.state_id, version.number)]
        return [compute_digest("name", self.id)] if self.is_named else sorted(set(self.file_keys))

    @property
    def record_keys(self) -> list[str]:
        return self.lookup_keys if self.feed_version else list(dict.fromkeys([*self.lookup_keys, *self.file_keys]))

    @property
    def id_digest(self) -> str:
        return compute_digest(self.id)

    @property
    def label_digest(self) -> str:
        return compute_digest(None if self.feed_version else self.label)

    @property
    def repeat_key(self) -> str | None:
        """Equal for a later push of the same job that repeats or corrects this one."""
        return compute_digest(*self.lookup_keys, self.id, self.label_digest) if self.is_identified else None

    @property
    def is_forced(self) -> bool:
        """Whether targets ignore their records. In a job with `changes`, `force` makes a new version instead."""
        return self.force and not self.feed_version

    @property
    def may_repeat_legacy_delivery(self) -> bool:
        """Whether outputs and key maps compare it with the deliveries that format version 1 recorded in them."""
        return not (self.force or self.is_named or self.feed_version)

    def compute_commit_id(self, target: str) -> str | None:
        """Return text that is equal for a repeat and differs for each new delivery, or None on a stream."""
        if self.is_stream:
            return None
        if version := self.feed_version:
            return version.commit_id
        if self.force:
            return secrets.token_hex(16)
        # Only its rows tell a named delivery from memory from a correction of it.
        rows = self.row_digests.get(target, RowDigest())
        return compute_digest(self.id, self.label, self.content or rows.hash_sum)

    def require_replaceable(self, target: str, name: object) -> None:
        """Call it before the rows that an output has are replaced."""
        if target in self.protected_targets:
            raise InputError(f"{name} would lose its rows because {self.protected_targets[target]}")

    def matches_legacy_id(self, legacy_ids: Collection[str]) -> bool:
        """Return whether a target that format version 1 wrote has this delivery."""
        if not (legacy_ids and self.may_repeat_legacy_delivery):
            return False
        return self.compute_legacy_id() in legacy_ids

    def admit(
        self, target: str, name: str, records: Iterable[DeliveryRecord], *, is_keyed: bool = False
    ) -> list[DeliveryRecord] | None:
        """Decide whether an output that has `records`, oldest first, gets the rows that were sent to `target`.

        Returns the records to store with the rows, or None if the output must not get them. Raises OutputError if
        neither is safe. The caller excludes other runs from the output until it has committed.
        """
        if not self.is_identified:
            return []
        rows = self.row_digests.get(target, RowDigest())
        keys = set(self.lookup_keys)
        label = self.label_digest
        earlier = [record for record in records if record.key in keys and record.label == label]
        if version := self.feed_version:
            is_skipped = self._has_version(name, version, earlier, rows, is_keyed)
        else:
            is_skipped = not self.force and self._has_rows(name, [record.rows for record in earlier], rows)
        self.set_skipped(target, is_skipped)
        if is_skipped:
            return None
        id_digest = self.id_digest
        return [DeliveryRecord(key, id_digest, label, rows) for key in self.record_keys]

    def set_skipped(self, target: str, is_skipped: bool) -> None:
        self.is_repeat_for[target] = is_skipped
        if is_skipped:
            self.skipped_targets.add(target)
        else:
            self.skipped_targets.discard(target)

    def _has_rows(self, name: str, earlier: Sequence[RowDigest], rows: RowDigest) -> bool:
        if rows in earlier:
            return True
        if not rows.row_count or not any(digest.row_count for digest in earlier):
            return False
        self.skip_or_refuse(name)
        return True

    def skip_or_refuse(self, name: str) -> None:
        """Raise for a target that has other rows from this delivery, unless `on_repeat` is "skip"."""
        finding = f"{name} already has this delivery, or some of its files, from a run with other rows"
        if not self.skips_ambiguous:
            raise OutputError(
                f"{finding}, so nothing was changed. If this is a retry, as after an edit to the job, pass "
                'on_repeat="skip" (--on-repeat skip). To add the rows anyway, pass force=True (--force). If another '
                "job wrote them, give each job its own label (--label). If a glob has grown, name only the new files."
            )
        self.notice(f'{finding}. Nothing was added to it, because on_repeat is "skip".')

    def _has_version(
        self, name: str, version: FeedVersion, earlier: Sequence[DeliveryRecord], rows: RowDigest, is_keyed: bool
    ) -> bool:
        if not earlier or earlier[-1].delivery != self.id_digest:
            return False
        earlier_rows = earlier[-1].rows
        is_correction = any(each.is_correction for each in self.feed_versions)
        if is_keyed:
            # A later message with the same key supersedes the earlier one, so sending again is a correction.
            if not version.is_replacement or is_correction or version.follows_rollback:
                return False
            if self.full_refresh:
                return rows == earlier_rows
        elif rows == earlier_rows:
            return True
        elif not version.is_replacement or not earlier_rows.row_count:
            return False
        elif is_correction and not self.skips_ambiguous:
            raise OutputError(
                f"This push gives delivery {self.id!r} other changes than its last run did, and the rows that {name} "
                "got then cannot be taken back, so nothing was changed. To add the differences as a new version, pass "
                'force=True (--force). To leave that output as it is, pass on_repeat="skip" (--on-repeat skip).'
            )
        if rows != earlier_rows:
            self.notice(f"{name} already has version {version.number}, so the rows of this run were not added to it.")
        return True
