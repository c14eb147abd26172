"""Matches rows to those of a table in memory by their keys, for joins."""

import numpy as np
import polars as pl

from rowmill.storage.hash_index import HashIndex
from rowmill.storage.keyed import Keys, Rows, StoredRows


class KeyNumbers:
    """Numbers a table's distinct keys from 0, in the order of their first rows. A key with a null matches nothing."""

    def __init__(self, table: pl.DataFrame) -> None:
        keys, is_head = Keys.of(table), np.ones(table.height, np.bool_)
        for column in filter(pl.Series.has_nulls, table.get_columns()):
            is_head &= column.is_not_null().to_numpy()
        firsts = keys.first_occurrences()
        is_head &= firsts == np.arange(table.height)
        distinct = keys.at(np.flatnonzero(is_head))
        self.count = len(distinct)
        # The number of each row's key, or -1.
        self.of_rows: Rows = np.where(is_head, np.cumsum(is_head) - 1, -1)[firsts]
        self._stored, self._index = StoredRows(distinct.frame), HashIndex()
        self._index.reserve(self.count, self.count, None)
        self._index.point(distinct.hashes, np.full(self.count, -1), 0)

    def find(self, keys: pl.DataFrame) -> Rows:
        """The number of each key, or -1."""
        return self._index.find(Keys.of(keys), self._stored, self._stored.frame.columns)
