"""A plain-Python model of a feed's versions and of four outputs, which shares no code with rowmill."""

import copy
from collections import Counter
from dataclasses import dataclass, field


class Refused(Exception):
    """The model expects the action to fail and to change nothing."""


@dataclass(frozen=True)
class Delivery:
    file_name: str
    # The price and the note of each key. The note is None in a file without that column.
    rows: dict[str, tuple[int, str | None]]
    has_note: bool
    day: int | None = None

    @property
    def name(self):
        return None if self.day is None else f"2026-03-{self.day:02}"

    @property
    def content(self):
        lines = [f"{key},{price}" + f",{note or ''}" * self.has_note for key, (price, note) in self.rows.items()]
        return "\n".join(["id,price" + ",note" * self.has_note, *lines]) + "\n"

    @property
    def identity(self):
        return self.name or (self.file_name, self.content)


@dataclass(eq=False)
class Version:
    delivery: Delivery
    # Differs for each set of changes that a version has had.
    serial: int


@dataclass
class Model:
    has_log: bool
    factor: int = 1
    versions: list[Version] = field(default_factory=list)
    first_number: int = 1
    serial: int = 0
    # The replaced files, or None if they do not exist.
    labels: list[tuple] | None = None
    scores: list[tuple] | None = None
    log: list[tuple] | None = None
    # The delivery and the rows that were last appended for each version number.
    logged: dict[int, tuple] = field(default_factory=dict)
    # The version number and the keys of each push that the key map counted.
    counted: list[tuple[int, list[str]]] = field(default_factory=list)
    table: dict[str, tuple[int, int]] | None = None
    # The serial of the version that the table holds, and whether it had rows then.
    mirrored: tuple[int, bool] | None = None

    def copy(self):
        return copy.deepcopy(self)

    @property
    def counts(self):
        return Counter(key for _, keys in self.counted for key in keys)

    def get_rows(self, number):
        return self.versions[number - 1].delivery.rows if number else {}

    def compare(self, start, end):
        """Return the label of each key that differs between two versions."""
        old = self.get_rows(start)
        new = self.get_rows(end)
        labels = {key: "changed" if key in old else "new" for key in new if old.get(key) != new[key]}
        return labels | {key: "deleted" for key in old if key not in new}

    def list_periods(self):
        """Return the key, price, first version and last version + 1 of each value, as far as it is not pruned."""
        periods = []
        for number in range(1, len(self.versions) + 1):
            for key, label in self.compare(number - 1, number).items():
                for period in periods:
                    if period[0] == key and period[3] is None:
                        period[3] = number
                if label != "deleted":
                    periods.append([key, self.get_rows(number)[key][0], number, None])
        return [tuple(period) for period in periods if period[3] is None or period[3] > self.first_number]

    def push(self, delivery, *, force=False, full_refresh=False, skip=False):
        """Return whether the push is a repeat. After Refused, this object must be discarded."""
        latest = self.versions[-1] if self.versions else None
        replaced = (
            self.versions.pop() if latest and not force and latest.delivery.identity == delivery.identity else None
        )
        if not replaced and not force and delivery.day is not None:
            days = [version.delivery.day for version in self.versions if version.delivery.day is not None]
            if delivery.day in days or (days and delivery.day < days[-1]):
                raise Refused("rollback")
        if not full_refresh:
            self._check_mirror(replaced)
        is_correction = replaced is not None and replaced.delivery.content != delivery.content
        self.serial += 1
        self.versions.append(Version(delivery, replaced.serial if replaced and not is_correction else self.serial))
        number = len(self.versions)

        labels = self.compare(number - 1, number)
        default_label = "changed" if full_refresh else "same"
        self.labels = [(key, labels.get(key, default_label)) for key in delivery.rows]
        keys = [key for key, label in self.labels if label != "same"]
        self.scores = [(key, delivery.rows[key][0], delivery.rows[key][0] * self.factor) for key in keys]
        self._count(number, keys, replaced, skip)
        if self.has_log:
            self._append(number, delivery, replaced, is_correction, skip)
        self._mirror(delivery, keys, replaced.delivery if is_correction else None)
        return replaced is not None and not is_correction and not full_refresh

    def _check_mirror(self, replaced):
        if not self.versions and not self.table:
            return
        serial, had_rows = self.mirrored
        accepted = [version.serial for version in (*self.versions[-1:], replaced) if version]
        if serial not in accepted or (had_rows and not self.table):
            raise Refused("full_refresh")

    def _count(self, number, keys, replaced, skip):
        earlier = [sorted(counted_keys) for counted_number, counted_keys in self.counted if counted_number == number]
        if earlier and self.counted[-1][0] == number:
            self.counted.pop()
        elif any(earlier) and sorted(keys) in earlier:
            return
        elif any(earlier) and replaced:
            if skip:
                return
            raise Refused("on_repeat")
        self.counted.append((number, keys))

    def _append(self, number, delivery, replaced, is_correction, skip):
        identity, rows = self.logged.get(number, (None, None))
        if identity == delivery.identity:
            if sorted(rows) == sorted(self.scores):
                return
            if replaced and rows:
                if is_correction and not skip:
                    raise Refused("cannot be taken back")
                return
        self.log = [*(self.log or ()), *self.scores]
        self.logged[number] = (delivery.identity, self.scores)

    def _mirror(self, delivery, keys, corrected):
        """The table always has the delivery's keys and prices. A score is as old as the last write of its key."""
        previous = self.get_rows(len(self.versions) - 1)
        rewritten = set(keys)
        if corrected:
            rewritten |= {key for key in delivery.rows if corrected.rows.get(key) != previous.get(key)}
        scores = {key: score for key, (_, score) in (self.table or {}).items()}
        self.table = {
            key: (price, price * self.factor if key in rewritten else scores[key])
            for key, (price, _) in delivery.rows.items()
        }
        self.mirrored = (self.versions[-1].serial, bool(self.table))

    def rollback(self, number):
        if not self.first_number <= number <= len(self.versions):
            raise Refused("version")
        del self.versions[number:]

    def prune(self, keep_count):
        self.first_number = max(self.first_number, len(self.versions) - keep_count + 1)
