"""A join whose other side fits in memory. Any worker joins a batch by itself, so no row waits for the input's end."""

from collections.abc import Mapping, Sequence

import numpy as np
import polars as pl

from rowmill.columns import DataType, only, set_columns
from rowmill.protocols import Operator, Outlet, Resident
from rowmill.storage.key_numbers import KeyNumbers
from rowmill.storage.keyed import Rows, take


class LookUpJoin(Operator, Resident):
    def __init__(
        self, how: str, on: Mapping[str, DataType], keys: pl.DataFrame, added: pl.DataFrame, untyped: Sequence[str]
    ) -> None:
        """`on` has the rows' key columns, with their types after the join. The other side is `keys` and `added`."""
        self._how, self._on, self._added, self._keys = how, dict(on), added, KeyNumbers(keys)
        self.sets, self.untyped = list(on), untyped
        numbers = self._keys.of_rows
        self.fans_out = how in ("inner", "left") and int((numbers >= 0).sum()) > self._keys.count
        # The other side's rows by key, and where each key's start. The key -1 has one row, of nulls.
        order = np.argsort(numbers, kind="stable")
        self._rows = np.append(order[numbers[order] >= 0], -1)
        self._counts = np.append(np.bincount(numbers + 1, minlength=1)[1:], 1)
        self._starts = np.cumsum(self._counts) - self._counts

    def apply(self, rows: pl.DataFrame, outlet: Outlet) -> pl.DataFrame:
        keys = [rows[name].cast(dtype) for name, dtype in self._on.items()]
        rows, numbers = set_columns(rows, keys), self._keys.find(pl.DataFrame(keys))
        if self._how != "left":
            kept = (numbers >= 0) != (self._how == "anti")
            rows, numbers = only(rows, pl.Series(kept)), numbers[kept]
        if self.fans_out:
            rows, places = self._for_each_match(rows, numbers, outlet)
        else:
            places = numbers
        return rows.hstack(take(self._added, self._rows[places]).get_columns()) if self._added.width else rows

    def _for_each_match(self, rows: pl.DataFrame, numbers: Rows, outlet: Outlet) -> tuple[pl.DataFrame, Rows]:
        counts = self._counts[numbers]
        outlet.reserve(int(counts.sum()) * (rows.width + self._added.width))
        owners = np.repeat(np.arange(rows.height), counts)
        shifts = self._starts[numbers] - (np.cumsum(counts) - counts)
        return take(rows, owners), np.arange(len(owners)) + shifts[owners]
