"""The record of one version in the manifest of a feed's state."""

import datetime
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Self

from rowmill.feeds.comparison_options import ComparisonOptions


@dataclass(frozen=True)
class VersionName:
    """What remains of a version once it has been pruned."""

    number: int
    delivery: str
    is_named: bool
    committed_at: datetime.datetime

    @classmethod
    def from_json(cls, value: dict[str, Any]) -> Self:
        committed_at = datetime.datetime.fromisoformat(value["committed_at"])
        return cls(int(value["number"]), str(value["delivery"]), bool(value["is_named"]), committed_at)

    def to_json(self) -> dict[str, Any]:
        return {
            "number": self.number,
            "delivery": self.delivery,
            "is_named": self.is_named,
            "committed_at": self.committed_at.isoformat(),
        }


@dataclass(frozen=True)
class Version:
    name: VersionName
    # The result of `Layout.describe`.
    layout: dict[str, Any]
    row_count: int
    # Random, and new whenever the version's changes are. A mirror table records it.
    token: str
    commit_id: str = ""
    content: str | None = None
    options: ComparisonOptions = field(default_factory=ComparisonOptions)
    new_count: int = 0
    changed_count: int = 0
    deleted_count: int = 0
    # The files with the rows that this version superseded, each with its row count.
    superseded_files: Sequence[tuple[str, int]] = ()
    # True if its columns differ from the previous version's, so that it superseded every row.
    changes_layout: bool = False
    # True if a stream's next commit may add to it.
    is_open: bool = False
    # True for the state that format version 1 stored.
    is_migrated: bool = False
    # A file of keys whose rows the next delivery labels "changed", since a full refresh could not deliver them.
    pending_file: str | None = None
    # A file of keys that versions which were rolled back have touched, so that keyed outputs may have them wrong.
    unconfirmed_file: str | None = None
    # The columns of those versions, which keyed outputs may still have values in.
    unconfirmed_columns: Sequence[str] = ()
    # The accumulating outputs that it was written to.
    targets: Sequence[str] = ()

    @property
    def number(self) -> int:
        return self.name.number

    def list_files(self) -> list[str]:
        optional = filter(None, (self.pending_file, self.unconfirmed_file))
        return [self.layout["schema"], *(name for name, _ in self.superseded_files), *optional]

    @classmethod
    def from_json(cls, value: dict[str, Any]) -> Self:
        return cls(
            name=VersionName.from_json(value),
            layout=value["layout"],
            row_count=int(value["rows"]),
            token=str(value["token"]),
            commit_id=value["commit_id"],
            content=value["content"],
            options=ComparisonOptions.from_json(value["options"]),
            new_count=int(value["new"]),
            changed_count=int(value["changed"]),
            deleted_count=int(value["deleted"]),
            superseded_files=[(name, int(row_count)) for name, row_count in value["superseded"]],
            changes_layout=value["changes_layout"],
            is_open=value["is_open"],
            is_migrated=value["is_migrated"],
            pending_file=value["pending"],
            unconfirmed_file=value["unconfirmed"],
            unconfirmed_columns=list(value.get("unconfirmed_columns", ())),
            targets=list(value["targets"]),
        )

    def to_json(self) -> dict[str, Any]:
        return {
            **self.name.to_json(),
            "layout": self.layout,
            "rows": self.row_count,
            "token": self.token,
            "commit_id": self.commit_id,
            "content": self.content,
            "options": self.options.to_json(),
            "new": self.new_count,
            "changed": self.changed_count,
            "deleted": self.deleted_count,
            "superseded": list(map(list, self.superseded_files)),
            "changes_layout": self.changes_layout,
            "is_open": self.is_open,
            "is_migrated": self.is_migrated,
            "pending": self.pending_file,
            "unconfirmed": self.unconfirmed_file,
            "unconfirmed_columns": list(self.unconfirmed_columns),
            "targets": list(self.targets),
        }


def is_earlier_id(first: str, second: str) -> bool | None:
    """Return whether delivery id `first` is earlier, or None unless both are integers or both are ISO dates."""
    if all(re.fullmatch(r"[0-9]{1,100}", text) for text in (first, second)):
        return int(first) < int(second)
    first_time = _parse_time(first)
    second_time = _parse_time(second)
    return first_time < second_time if first_time and second_time else None


def _parse_time(text: str) -> datetime.datetime | None:
    """A month counts as its first day, and a time without a zone as UTC."""
    with suppress(ValueError):
        time = datetime.datetime.fromisoformat(f"{text}-01" if re.fullmatch(r"\d{4}-\d\d", text) else text)
        return time if time.tzinfo else time.replace(tzinfo=datetime.UTC)
    return None
