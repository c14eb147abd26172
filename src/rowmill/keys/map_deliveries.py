"""The deliveries that a key map has received, and the version that a repeat of the latest one starts from."""

import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import polars as pl

from rowmill.errors import OutputError
from rowmill.keys.table import Table
from rowmill.storage.delivery import AlreadyApplied, Delivery, RowDigest
from rowmill.storage.hashing import Hashes
from rowmill.storage.manifest import MANIFEST, following_manifest
from rowmill.storage.state import State

KEY_MAP = "key map"
_MAX_DELIVERIES = 1000
_SAMPLE_SIZE = 16


@dataclass(frozen=True)
class MapDelivery:
    """One job's writes from one delivery."""

    keys: Sequence[str]
    # Digests of the delivery's id, of the job's label, and of each of its writing steps on the map.
    delivery: str
    label: str
    operations: Sequence[str]
    rows: RowDigest = field(default_factory=RowDigest)
    # The lowest hashes of the keys that reached those steps.
    key_sample: Sequence[int] = ()

    @classmethod
    def from_json(cls, value: dict[str, Any]) -> Self:
        rows = RowDigest(value["row_count"], value["hash_sum"])
        return cls(value["keys"], value["delivery"], value["label"], value["operations"], rows, value["key_sample"])

    def to_json(self) -> dict[str, Any]:
        return {
            "keys": self.keys,
            "delivery": self.delivery,
            "label": self.label,
            "operations": self.operations,
            "row_count": self.rows.row_count,
            "hash_sum": self.rows.hash_sum,
            "key_sample": self.key_sample,
        }


@dataclass(frozen=True)
class MapVersions:
    """All that a key map holds. A table of None is a map that does not exist."""

    latest: Table | None = None
    # The map before the last of `deliveries`. It is valid only if `can_recompute`.
    previous: Table | None = None
    can_recompute: bool = False
    deliveries: Sequence[MapDelivery] = ()

    @classmethod
    def open(cls, state: State) -> Self:
        manifest = state.manifest
        if manifest is None:
            return cls()
        manifest.require_kind(state.folder, KEY_MAP)
        content = manifest.content
        latest = Table.open(state.folder, manifest)
        previous = Table.open(state.folder, manifest, content["previous"]) if content.get("previous") else None
        with following_manifest(state.folder):
            name = content.get("deliveries")
            stored = json.loads(manifest.read_bytes(state.folder, name)) if name else []
            return cls(latest, previous, bool(content.get("can_recompute")), list(map(MapDelivery.from_json, stored)))

    def stage(self, state: State, *, has_new_delivery: bool) -> None:
        assert self.latest is not None
        content, files = self.latest.save(state)
        previous, previous_files = self.previous.save(state) if self.previous else (None, [])
        deliveries_file: Path | None = None
        if has_new_delivery:
            deliveries_file = state.new_file(".json")
            deliveries_file.write_text(json.dumps([delivery.to_json() for delivery in self.deliveries]))
        elif state.manifest and state.manifest.content.get("deliveries"):
            deliveries_file = state.folder / state.manifest.content["deliveries"]
        content["previous"] = previous
        content["can_recompute"] = self.can_recompute
        content["deliveries"] = deliveries_file and deliveries_file.name
        state.stage(KEY_MAP, content, filter(None, [*files, *previous_files, deliveries_file]))


class MapUpdate:
    """Chooses the version of a map that a push starts from, and decides whether its writes are committed."""

    def __init__(
        self,
        name: str,
        versions: MapVersions,
        state: State | None,
        delivery: Delivery,
        operations: Collection[str],
        *,
        adds: bool,
        is_read: bool,
    ) -> None:
        """`adds` says that the job has an `add`, which is not idempotent, and `is_read` that rows depend on the map."""
        self._name = f"The key map {name}"
        self.versions = versions
        self._state = state
        self._delivery = delivery
        self._adds = adds
        self._is_read = is_read
        self._record = MapDelivery(delivery.record_keys, delivery.id_digest, delivery.label_digest, sorted(operations))
        self._earlier = self._find_earlier_records() if delivery.is_identified and not delivery.is_forced else []
        self._replaced = self._find_replaced_record()
        self.base = versions.previous if self._replaced else versions.latest
        self._has_common_key = False
        self._check_legacy_delivery()

    def _find_earlier_records(self) -> list[MapDelivery]:
        keys = set(self._delivery.lookup_keys)
        record = self._record
        return [
            earlier
            for earlier in self.versions.deliveries
            if earlier.label == record.label
            and not keys.isdisjoint(earlier.keys)
            and (self._delivery.feed_version or not set(record.operations).isdisjoint(earlier.operations))
        ]

    def _find_replaced_record(self) -> MapDelivery | None:
        if (
            not self._earlier
            or not self.versions.can_recompute
            or self._earlier[-1] is not self.versions.deliveries[-1]
        ):
            return None
        last = self._earlier[-1]
        return last if self._delivery.feed_version or last.delivery == self._record.delivery else None

    def _check_legacy_delivery(self) -> None:
        state = self._state
        delivery = self._delivery
        if state is None or state.manifest is None or state.manifest.legacy_delivery is None:
            return
        if delivery.matches_legacy_id([state.manifest.legacy_delivery]):
            raise AlreadyApplied
        if not (delivery.may_repeat_legacy_delivery and delivery.is_legacy_id_unstable):
            return
        is_older = (
            delivery.modified_ns is not None and delivery.modified_ns <= (state.folder / MANIFEST).stat().st_mtime_ns
        )
        if is_older and (self._adds or self._is_read):
            if delivery.skips_ambiguous:
                raise AlreadyApplied
            raise OutputError(
                f"{self._name} may have this delivery from an earlier release, whose record of a job with a Python "
                'function depends on the Python version. If it has, pass on_repeat="skip" (--on-repeat skip). If not, '
                "pass force=True (--force)."
            )

    def observe(self, key_hashes: Hashes, values: pl.DataFrame) -> None:
        """Account for rows that reach a writing step."""
        if not self._delivery.is_identified or not len(key_hashes):
            return
        record = self._record
        rows = RowDigest(len(key_hashes))
        if self._adds:
            rows = RowDigest.from_rows(pl.DataFrame([pl.Series("", key_hashes), *values.get_columns()]))
        is_full = len(record.key_sample) == _SAMPLE_SIZE
        candidates = key_hashes[key_hashes < np.uint64(record.key_sample[-1])] if is_full else key_hashes
        sample = np.union1d(candidates, np.array(record.key_sample, np.uint64))[:_SAMPLE_SIZE]
        self._record = replace(record, rows=record.rows + rows, key_sample=sample.tolist())
        if self._replaced and not self._has_common_key:
            self._has_common_key = bool(np.isin(key_hashes, np.array(self._replaced.key_sample, np.uint64)).any())

    def stage(self, result: Table) -> None:
        """Make `result` the next version, unless the map has the delivery already."""
        delivery = self._delivery
        is_skipped = self._is_skipped()
        delivery.is_repeat_for[self._name] = is_skipped or self._replaced is not None
        if is_skipped:
            return
        records = list(self.versions.deliveries)
        if delivery.is_identified:
            kept = records[:-1] if self._replaced else records
            self.versions = MapVersions(result, self.base, True, [*kept, self._record][-_MAX_DELIVERIES:])
        else:
            self.versions = MapVersions(result, None, False, records)
        if self._state:
            self.versions.stage(self._state, has_new_delivery=delivery.is_identified)

    def _is_skipped(self) -> bool:
        delivery = self._delivery
        version = delivery.feed_version
        if self._replaced:
            # Two jobs without labels that write different keys from one file must not undo each other.
            is_disjoint = self._replaced.key_sample and not self._has_common_key
            is_same_input = not (version or delivery.is_named or delivery.full_refresh)
            if not (is_disjoint and is_same_input):
                return False
        elif not self._adds or not any(earlier.rows.row_count for earlier in self._earlier):
            return False
        elif any(earlier.rows == self._record.rows for earlier in self._earlier) and not self._is_read:
            return True
        elif version and not version.is_replacement:
            return False
        delivery.skip_or_refuse(self._name)
        return True
