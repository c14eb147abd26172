"""What earlier pushes to a tracked output left."""

import datetime
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from rowmill.storage.delivery import Delivery, DeliveryRecord
from rowmill.storage.manifest import MANIFEST, following_manifest
from rowmill.storage.state import State

_KIND = "list of output files"
_MAX_DELIVERIES = 1000


class Entry(NamedTuple):
    # Of the values that the file is for.
    digest: str
    size: int


@dataclass(frozen=True)
class Naming:
    """The values of a pattern's date and number placeholders."""

    time: datetime.datetime
    # 0 if the pattern has no number.
    number: int
    # The pattern with only its date filled in, and with both.
    series: str
    stamp: str


class OutputHistory:
    """Has a list of the files that were written under each stamp, and the deliveries that were appended."""

    def __init__(self, state: State | None, directory: Path) -> None:
        self._state = state
        self._directory = directory
        self._manifest = state.manifest if state else None
        if state and self._manifest:
            self._manifest.require_kind(state.folder, _KIND)
            self._manifest.verify(state.folder)
        self._content: dict[str, Any] = self._manifest.content if self._manifest else {"lists": {}, "last": None}

    def list_files(self, stamp: str | None) -> dict[str, Entry]:
        if stamp not in self._content["lists"]:
            return {}
        return {name: Entry(*entry) for name, entry in self._read_json(self._content["lists"][stamp]).items()}

    def find_naming(self, delivery: Delivery) -> tuple[datetime.datetime, int] | None:
        """Return the time and number of the last push if `delivery` repeats or corrects it."""
        if self._state is None or self._manifest is None or delivery.is_forced:
            return None
        with following_manifest(self._state.folder):
            if delivery.repeat_key is not None and delivery.repeat_key == self._content.get("repeat_key"):
                return datetime.datetime.fromisoformat(self._content["time"]), int(self._content["number"])
            if delivery.matches_legacy_id(self._list_last_legacy_id()):
                modified = (self._state.folder / MANIFEST).stat().st_mtime
                return datetime.datetime.fromtimestamp(modified), int(self._content["number"])
        return None

    def get_last_number(self, series: str) -> int:
        return int(self._content["number"]) if self._content.get("series") == series else 0

    @property
    def ends_with_legacy_delivery(self) -> bool:
        return bool(self._list_last_legacy_id())

    def list_deliveries(self) -> tuple[list[DeliveryRecord], list[str]]:
        """Return the records, and the ids of format version 1, of the deliveries whose rows are in the files.

        There are none once the appended files have been removed or truncated.
        """
        files = self.list_files(self._content["last"])
        if files and all((read_size(self._directory / name) or 0) < entry.size for name, entry in files.items()):
            return [], []
        records = self._read_json(self._content["deliveries"]) if self._content.get("deliveries") else []
        return DeliveryRecord.parse_all(records), [*self._content.get("earlier", []), *self._list_last_legacy_id()]

    def stage(
        self,
        naming: Naming,
        files: dict[str, Entry],
        delivery: Delivery,
        new_records: Sequence[DeliveryRecord] | None,
        *,
        keeps_lists: bool,
    ) -> None:
        """`new_records` is None unless the output appends. `keeps_lists` keeps the lists of other stamps too."""
        state = self._state
        assert state is not None
        records, legacy_ids = ([], []) if new_records is None else self.list_deliveries()
        lists = {stamp: state.folder / name for stamp, name in self._content["lists"].items() if keeps_lists}
        lists[naming.stamp] = self._write_json(files)
        records_file = None
        if new_records:
            records_file = self._write_json([record.to_text() for record in _drop_oldest([*records, *new_records])])
        elif records:
            records_file = state.folder / self._content["deliveries"]
        content = {
            "lists": {stamp: path.name for stamp, path in lists.items()},
            "last": naming.stamp,
            "series": naming.series,
            "number": naming.number,
            "time": naming.time.isoformat(),
            "repeat_key": delivery.repeat_key,
            "deliveries": records_file and records_file.name,
            "earlier": legacy_ids,
        }
        state.stage(_KIND, content, filter(None, [*lists.values(), records_file]))

    def _list_last_legacy_id(self) -> list[str]:
        legacy_id = self._manifest.legacy_delivery if self._manifest else None
        return [legacy_id] if legacy_id else []

    def _read_json(self, name: str) -> Any:
        assert self._state is not None
        assert self._manifest is not None
        return json.loads(self._manifest.read_bytes(self._state.folder, name))

    def _write_json(self, value: object) -> Path:
        assert self._state is not None
        path = self._state.new_file(".json")
        path.write_text(json.dumps(value))
        return path


def _drop_oldest(records: Sequence[DeliveryRecord]) -> list[DeliveryRecord]:
    newest_first = dict.fromkeys(record.delivery for record in reversed(records))
    kept = set(list(newest_first)[:_MAX_DELIVERIES])
    return [record for record in records if record.delivery in kept]


def read_size(path: Path) -> int | None:
    return path.stat().st_size if path.is_file() else None
