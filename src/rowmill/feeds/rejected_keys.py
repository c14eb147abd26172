"""The stored keys of rows that were rejected before `changes`. They are not deleted, although no row brings them."""

from contextlib import suppress

import numpy as np
import polars as pl

from rowmill.dtypes import convert_values
from rowmill.errors import JobError
from rowmill.feeds.compare import Compare
from rowmill.storage.keyed import Rows


class RejectedKeys:
    """A Python function may overwrite the key. Its rejects count as readable if it altered no other row's key."""

    def __init__(self, compare: Compare) -> None:
        self._compare = compare
        self._has_unreadable_key = False
        self._relies_on_functions = False
        # None until a row has come through the functions.
        self._do_functions_keep_key: bool | None = None

    @property
    def is_complete(self) -> bool:
        """Whether the key of every rejected row is known."""
        return not self._has_unreadable_key and (not self._relies_on_functions or bool(self._do_functions_keep_key))

    def observe(self, rows: pl.DataFrame) -> None:
        """Compare the keys of rows that reach `changes` with what they were before any function."""
        for name in self._compare.key:
            original = rows.get_column(self._compare.columns.name_original(name), default=None)
            if original is not None and rows.height and self._do_functions_keep_key is not False:
                converted = _convert_or_none(original, rows[name].dtype)
                self._do_functions_keep_key = converted is not None and converted.eq_missing(rows[name]).all()

    def find_stored_ids(self, position: int, rows: pl.DataFrame) -> Rows:
        """Return the ids in the stored table of rows that the step at `position` rejected."""
        columns = self._compare.columns
        key = self._compare.key
        keys = [
            _convert_or_none(rows[name], columns.schema[name])
            if name in rows.columns and columns.computed_by.get(name, position - 1) < position
            else None
            for name in key
        ]
        frames = [pl.DataFrame([column for column in keys if column is not None])]
        if any(columns.set_by.get(name, position - 1) >= position for name in key):
            self._relies_on_functions = True
            # A function that cleans keys alters none of the clean ones, so these forms are kept too.
            stripped = pl.col(pl.String).str.strip_chars()
            forms = (stripped, stripped.str.to_lowercase(), stripped.str.to_uppercase())
            frames += [frames[0].with_columns(form) for form in forms]
        if frames[0].width == len(key):
            with suppress(JobError):  # The key may be a stored one in another format.
                return np.concatenate([self._compare.find_stored_ids(frame) for frame in frames])
        self._has_unreadable_key = True
        return np.zeros(0, np.int64)


def _convert_or_none(values: pl.Series, dtype: pl.DataType) -> pl.Series | None:
    with suppress(pl.exceptions.PolarsError):
        converted, causes = convert_values(values, dtype)
        return converted if causes is None else None
    return None
