"""Detects a feed that was saved again with other number or date formats. Its text differs, so its rows are changed."""

from collections.abc import Iterator

import polars as pl

from rowmill.dtypes import remove_thousands_separators, replace_decimal_commas
from rowmill.feeds.compare import IS_CHANGED, STORED_ID, Compare
from rowmill.storage.frames import detach

_SAMPLE_ROWS = 500
_DATE = r"^\s*\d{1,4}[-/.]\d{1,2}[-/.]\d{1,4}\b"


class FormatHints:
    """Samples the first changed rows and the first new keys."""

    def __init__(self, compare: Compare) -> None:
        self._compare = compare
        stored_schema = compare.stored.layout.schema
        self._text_names = [
            name
            for name, stored_name in compare.stored_names.items()
            if compare.layout.schema.get(name, stored_schema[stored_name]) == stored_schema[stored_name] == pl.String
            and name not in compare.ignored
        ]
        self._value_names = [
            name for name in self._text_names if name not in compare.key and compare.columns.schema[name] == pl.String
        ]
        self._changed_rows = pl.DataFrame()
        self._new_keys = pl.DataFrame()

    def observe(self, dirty: pl.DataFrame) -> None:
        """`dirty` has the rows that the state must store."""
        if not dirty.height or not self._compare.stored.size:
            return
        is_new = dirty[STORED_ID] < 0
        if indices := self._select_sample(dirty[IS_CHANGED] & ~is_new, self._changed_rows):
            sample = dirty[indices, [*self._value_names, STORED_ID]]
            self._changed_rows = self._changed_rows.vstack(detach(sample))
        if indices := self._select_sample(is_new, self._new_keys):
            self._new_keys = self._new_keys.vstack(detach(self._compare.select_key(dirty[indices])))

    def describe_values(self) -> Iterator[str]:
        """Yield a hint for each column in which most sampled changes are only in the format."""
        for name in self._value_names if self._changed_rows.height else ():
            ids = self._changed_rows[STORED_ID].to_numpy()
            old = self._compare.stored.take(ids, [self._compare.stored_names[name]]).to_series()
            new = self._changed_rows[name]
            is_different = new.ne_missing(old)
            if not is_different.any():
                continue
            old = old.filter(is_different)
            new = new.filter(is_different)
            has_same_value = _compute_signatures(old) == _compute_signatures(new)
            has_other_pattern = old.str.replace_all(r"\d", "0") != new.str.replace_all(r"\d", "0")
            indices = (has_same_value & has_other_pattern).arg_true()
            if 2 * len(indices) >= len(new):
                yield (
                    f"Column {name!r} has another format than before: {old[indices[0]]!r} is now {new[indices[0]]!r}. "
                    "It is text, so those rows count as changed. To compare it by value, pass types= (--types), with "
                    "date_format=, decimal_comma= or thousands= if it needs one."
                )

    def describe_keys(self, absent_rows: pl.DataFrame) -> str | None:
        """Return a hint if new keys are keys among `absent_rows`, which are stored rows, in another format."""
        key = self._compare.key
        text_key = [name for name in key if name in self._text_names]
        if not (text_key and self._new_keys.height and absent_rows.height):
            return None
        old_keys = self._compare.rename_to_delivered(absent_rows)[:, key]
        if old_keys.schema != self._new_keys.schema:
            return None
        pairs = _add_signatures(self._new_keys).join(_add_signatures(old_keys), on="signature", suffix="_old")
        for new_key, old_key in pairs.select("key", "key_old").head(1).iter_rows():
            name = next(name for name in key if new_key[name] != old_key[name])
            return (
                f"The key column {name!r} seems to have another format than before: {old_key[name]!r} is absent and "
                f"{new_key[name]!r} is new. It is text, so those are different keys. To match them, pass types= "
                "(--types)."
            )
        return None

    @staticmethod
    def _select_sample(mask: pl.Series, sample: pl.DataFrame) -> list[int]:
        return mask.arg_true().head(_SAMPLE_ROWS - sample.height).to_list() if sample.height < _SAMPLE_ROWS else []


def _add_signatures(keys: pl.DataFrame) -> pl.DataFrame:
    signatures = [_compute_signatures(column) if column.dtype == pl.String else column for column in keys.get_columns()]
    return pl.DataFrame({"key": keys.to_struct(), "signature": pl.DataFrame(signatures).to_struct()})


def _compute_signatures(text: pl.Series) -> pl.Series:
    """Return text that is equal for all the formats of one number, date or boolean."""
    numbers = text.cast(pl.Float64, strict=False)
    if numbers.null_count() > text.null_count():
        for normalized in (remove_thousands_separators(text, ",", "."), replace_decimal_commas(text)):
            numbers = numbers.fill_null(normalized.cast(pl.Float64, strict=False))
    # Longer numbers that differ may be one float.
    signatures = numbers.cast(pl.String).zip_with((numbers.abs() < 1e15).fill_null(False), text)
    is_boolean = text.str.contains("(?i)^(true|false)$")
    signatures = text.str.to_lowercase().zip_with(is_boolean, signatures)
    if (is_date := text.str.contains(_DATE)).any():
        # The fields of a date in any order, without the century and without a time of midnight.
        field = pl.element().cast(pl.Int64, strict=False) % 100
        fields = text.str.extract_all(r"\d+").list.eval(field.filter(field > 0).sort().cast(pl.String))
        signatures = fields.list.join("-").zip_with(is_date, signatures)
    return signatures.alias(text.name)
