"""A key map during one push: what was committed, and what the push has written over it."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl
from numpy.typing import NDArray

from rowmill.keys.map_deliveries import KEY_MAP
from rowmill.keys.segment import DELETED
from rowmill.keys.table import FEED_STATE, Table, merge
from rowmill.storage.keyed import Keys, Rows, take
from rowmill.storage.manifest import Manifest
from rowmill.storage.state import State, read_consistently

# A key that is written again leaves a dead row. They are cleared out once they outnumber the keys by this many.
_SPARE_ROWS = 200_000


def open_committed(folder: Path) -> Table | None:
    """The table as last committed, while another push may be replacing its files."""

    def open_table(manifest: Manifest) -> Table:
        if manifest.kind != FEED_STATE:
            manifest.require_kind(folder, KEY_MAP)
        return Table.open(folder, manifest)

    return read_consistently(folder, open_table)


@dataclass(frozen=True)
class Entries:
    """What a map holds for some distinct keys."""

    keys: Keys
    present: NDArray[np.bool_]
    # Nulls for the keys that are absent. It has no columns for a set.
    values: pl.DataFrame
    # Their rows among the push's own writes, or -1.
    written_rows: Rows


class MapTable:
    def __init__(self, committed: Table, state: State | None) -> None:
        self._new_file = state.new_file if state else None
        self.layout = committed.layout
        self.start_from(committed)

    def start_from(self, committed: Table) -> None:
        """On a stream, continue from what has just been committed."""
        self.committed = committed
        self.written = self.layout.new_segment(self._new_file)
        self._size = committed.size

    def look_up(self, keys: Keys, committed_ids: Rows) -> Entries:
        rows = self.written.find(keys)
        is_written = rows >= 0
        present = committed_ids >= 0
        present[is_written] = ~take(self.written.rows[:, [DELETED]], rows[is_written]).to_series().to_numpy()
        values = pl.DataFrame()
        if names := self.layout.values:
            both = pl.concat([self.committed.rows[:, names], self.written.rows[:, names]], rechunk=False)
            values = take(
                both, np.where(present, np.where(is_written, rows + self.committed.rows.height, committed_ids), -1)
            )
        return Entries(keys, present, values, rows)

    def write(self, entries: Entries, places: Rows, present: NDArray[np.bool_], values: Sequence[pl.Series]) -> None:
        """Gives the entries at these places new values, or deletes those that are no longer `present`."""
        keys = entries.keys.at(places)
        self._size += int(present.sum()) - int(entries.present[places].sum())
        rows = self.layout.to_stored(keys.frame.hstack(list(values)), deleted=pl.Series(~present))
        self.written.put(rows, keys, entries.written_rows[places])
        if self.written.rows.height > 2 * self.written.keys + _SPARE_ROWS:
            crowded = self.written
            self.written = merge([crowded], self.layout, self._new_file, tombstones=True)
            crowded.discard()

    def build_result(self) -> Table:
        """Return the committed table with the writes."""
        return self.committed.after(self.written, self._size, self._new_file)
