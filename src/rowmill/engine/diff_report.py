"""A summary of a frame of changes, which the terminal, the page and the JSON report share."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import polars as pl

from rowmill.dtypes import format_as_text

OLD_PREFIX = "_old_"
CHANGE_KINDS = ("new", "changed", "deleted")


@dataclass(frozen=True)
class InputSummary:
    """The old or the new side of a comparison. A report leaves out what is None."""

    name: str
    # Rows with distinct keys.
    row_count: int | None = None
    schema: pl.Schema | None = None


@dataclass(frozen=True)
class SampleRow:
    """Values are text, or None for null."""

    values: Mapping[str, str | None]
    changed_columns: Sequence[str]
    # Empty if the frame has no old values.
    old_values: Mapping[str, str | None]


@dataclass(frozen=True)
class DiffReport:
    key: Sequence[str]
    old: InputSummary
    new: InputSummary
    # The data columns of the frame.
    columns: Sequence[str]
    # The rows of each of CHANGE_KINDS, and "same" if the number of rows is known.
    counts: Mapping[str, int]
    # In descending order.
    changes_by_column: Mapping[str, int]
    # The first rows of each of CHANGE_KINDS.
    samples: Mapping[str, Sequence[SampleRow]]

    @classmethod
    def from_changes(
        cls,
        changes: pl.LazyFrame,
        key: Sequence[str],
        old: InputSummary,
        new: InputSummary,
        sample_size: int,
        old_prefix: str = OLD_PREFIX,
    ) -> Self:
        """`changes` has the layout of the result of `diff`. `sample_size` is the most rows to keep of each kind."""
        names = changes.collect_schema().names()
        columns = names[: names.index("_change")]
        queries = [
            changes.group_by("_change").len(),
            changes.select(pl.col("_changed_columns").explode()).drop_nulls().group_by("_changed_columns").len(),
            *(changes.filter(pl.col("_change") == kind).head(sample_size) for kind in CHANGE_KINDS),
        ]
        kind_counts, column_counts, *heads = pl.collect_all(queries, engine="streaming")
        counts = dict.fromkeys(CHANGE_KINDS, 0) | dict(kind_counts.iter_rows())
        if new.row_count is not None:
            counts["same"] = new.row_count - counts["new"] - counts["changed"]
        positions = {name: index for index, name in enumerate(columns)}
        ranked = sorted(column_counts.iter_rows(), key=lambda item: (-item[1], positions[item[0]]))
        samples = {
            kind: _convert_sample(rows, columns, old_prefix) for kind, rows in zip(CHANGE_KINDS, heads, strict=True)
        }
        return cls(key, old, new, columns, counts, dict(ranked), samples)

    @property
    def has_changed_rows(self) -> bool:
        return any(self.counts[kind] for kind in CHANGE_KINDS)

    def list_added_columns(self) -> list[str]:
        return _list_missing_columns(self.new.schema, self.old.schema)

    def list_dropped_columns(self) -> list[str]:
        return _list_missing_columns(self.old.schema, self.new.schema)

    def list_retyped_columns(self) -> dict[str, tuple[str, str]]:
        """Return the old and the new type by column. A column of only nulls has no type to compare."""
        old_schema = self.old.schema or pl.Schema()
        return {
            name: (str(old_schema[name]), str(dtype))
            for name, dtype in (self.new.schema or {}).items()
            if dtype != pl.Null and old_schema.get(name, dtype) not in (dtype, pl.Null)
        }

    def list_column_changes(self, arrow: str) -> list[tuple[str, str, list[str]]]:
        """Return a label, one of CHANGE_KINDS and the columns, for each kind of schema change that occurred."""
        retyped = [f"{name} ({old}{arrow}{new})" for name, (old, new) in self.list_retyped_columns().items()]
        changes = [
            ("added", "new", self.list_added_columns()),
            ("dropped", "deleted", self.list_dropped_columns()),
            ("retyped", "changed", retyped),
        ]
        return [(label, kind, names) for label, kind, names in changes if names]

    def list_sample_columns(self, kind: str) -> list[str]:
        """Return the key, and then the other columns of the input that rows of this kind come from."""
        schema = (self.old if kind == "deleted" else self.new).schema or self.columns
        return [*self.key, *(name for name in self.columns if name in schema and name not in self.key)]

    def to_dict(self) -> dict[str, Any]:
        return {
            "key": list(self.key),
            "old": {"name": self.old.name, "rows": self.old.row_count},
            "new": {"name": self.new.name, "rows": self.new.row_count},
            "counts": dict(self.counts),
            "added_columns": self.list_added_columns(),
            "dropped_columns": self.list_dropped_columns(),
            "retyped_columns": {
                name: {"old": old_type, "new": new_type}
                for name, (old_type, new_type) in self.list_retyped_columns().items()
            },
            "changes_by_column": dict(self.changes_by_column),
        }


def _list_missing_columns(schema: pl.Schema | None, other: pl.Schema | None) -> list[str]:
    return [] if schema is None or other is None else [name for name in schema if name not in other]


def _convert_sample(rows: pl.DataFrame, columns: Sequence[str], old_prefix: str) -> list[SampleRow]:
    texts = {
        column.name: format_as_text(column).to_list()
        for column in rows.get_columns()
        if column.name != "_changed_columns"
    }
    added_names = texts.keys() - columns
    old_names = {name: old_prefix + name for name in columns if old_prefix + name in added_names}
    return [
        SampleRow(
            {name: texts[name][index] for name in columns},
            changed_columns or [],
            {name: texts[old_name][index] for name, old_name in old_names.items()},
        )
        for index, changed_columns in enumerate(rows["_changed_columns"].to_list())
    ]
