"""`diff`: two inputs compared by key, with no state."""

import tempfile
from collections.abc import Container, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import polars as pl

from rowmill.columns import Columns, Names, as_names
from rowmill.connectors.api import as_sources
from rowmill.engine.diff_report import OLD_PREFIX, InputSummary
from rowmill.engine.job import PushOptions
from rowmill.errors import InputError, JobError, one_of
from rowmill.feeds.compare import Compare
from rowmill.feeds.comparison_options import DUPLICATE_MODES, ComparisonOptions
from rowmill.feeds.diff_input import DiffInput
from rowmill.feeds.diff_operators import LABEL_SCHEMA, CollectChanges, ConvertOldRows, IndexOldRows, InputCompare
from rowmill.feeds.diff_prefilter import remove_identical_records
from rowmill.feeds.diff_result import combine_changes
from rowmill.feeds.diff_storage import FrameBuffer, SpillDirectory
from rowmill.keys.table import Layout, Table
from rowmill.runners.threads import Threads
from rowmill.storage.disk import writing


def diff(
    old: Any,
    new: Any,
    key: Names,
    *,
    ignore: Names | None = None,
    tolerance: float | Mapping[str, float] | None = None,
    schema_drift: str = "compare",
    old_values: bool = False,
    duplicates: str = "error",
) -> pl.LazyFrame:
    """Compare two inputs by key, and return the new, changed and deleted rows.

    The result has the columns of both inputs, then `_change` (new, changed or deleted) and `_changed_columns`. New and
    changed rows come first, in the order of `new`. Deleted rows follow with their last values, in the order of `old`.
    The comparison is finished when the call returns, and rows that exceed memory are in memory-mapped temporary files.

    Args:
        old: The earlier input: anything that `push` takes.
        new: The later input. It may have another format.
        key: The column or columns that identify a row.
        ignore: Columns whose differences do not make a row changed.
        tolerance: The largest absolute difference between numbers that is not a change, or one for each column.
        schema_drift: For an added or dropped column: "compare" it as null, "ignore" it, or raise an "error".
        old_values: Also add `_old_<column>` for each column outside the key.
        duplicates: For a key that an input has twice, "error", or keep the "first" or the "last" row.
    """
    options = ComparisonOptions.from_arguments(ignore, tolerance, schema_drift)
    one_of("duplicates", duplicates, DUPLICATE_MODES)
    if not as_names(key):
        raise JobError("diff needs at least one key column.")
    old_input = DiffInput.open_sources("old", as_sources(old))
    new_input = DiffInput.open_sources("new", as_sources(new))
    comparison = Comparison(
        old_input, new_input, as_names(key), options, OLD_PREFIX if old_values else None, duplicates
    )
    return comparison.run(PushOptions()).changes


@dataclass(frozen=True)
class DiffResult:
    changes: pl.LazyFrame
    # The key and both schemas use the new input's spelling of each name.
    key: tuple[str, ...]
    old: InputSummary
    new: InputSummary
    # Whether a column that is compared is in only one input.
    has_column_difference: bool


class Comparison:
    """The constructor checks the columns and the options, and `run` reads the rows."""

    def __init__(
        self,
        old: DiffInput,
        new: DiffInput,
        key: tuple[str, ...],
        options: ComparisonOptions,
        old_prefix: str | None,
        duplicates: str,
    ) -> None:
        """With `old_prefix`, the result has the old values in columns whose names start with it."""
        # An empty file or list has no columns, so it takes those of the other input.
        default_columns = new.columns if new.columns.schema else old.columns
        if not default_columns.schema:
            default_columns = Columns(pl.Schema(dict.fromkeys(key, pl.String)))
        self._old = old if old.columns.schema else replace(old, columns=default_columns)
        self._new = new if new.columns.schema else replace(new, columns=default_columns)
        self._options = options
        self._duplicates = duplicates
        old_key = self._old.find_key(key)
        self._key = self._new.find_key(key)
        self._check_free_names(LABEL_SCHEMA)

        # Untyped text may hold keys that the old input's type cannot, so such keys are matched as text.
        old_columns = self._old.columns
        text_key = {
            old_name: pl.String()
            for old_name, new_name in zip(old_key, self._key, strict=True)
            if new_name in self._new.columns.untyped
            and (old_columns.schema[old_name].is_integer() or old_columns.schema[old_name] == pl.Date)
        }
        stored_columns = replace(old_columns, schema=pl.Schema({**old_columns.schema, **text_key}))
        old_compare = Compare(stored_columns, old_key, ComparisonOptions(), False, None, lambda _: None)
        self._convert_old_rows = ConvertOldRows(old_compare, list(text_key))

        compare = self._create_compare(Table(Layout(stored_columns.schema, tuple(old_key), stored_columns.untyped)))
        self._old_schema = compare.rename_to_delivered(old_columns.schema.to_frame()).schema
        self._deleted_schema = compare.rename_to_delivered(stored_columns.schema.to_frame()).schema
        self._ignored = compare.ignored
        value_names = [name for name in {**self._new.columns.schema, **self._old_schema} if name not in self._key]
        self._old_names = {} if old_prefix is None else {name: old_prefix + name for name in value_names}
        self._check_free_names(set(self._old_names.values()))

    def run(self, options: PushOptions) -> DiffResult:
        result = self._compare_remainder(options) or self._compare_rows(self._old, self._new, 0, options)
        self._old.guard.require_unchanged()
        self._new.guard.require_unchanged()
        return result

    def _compare_remainder(self, options: PushOptions) -> DiffResult | None:
        """Return the result of the fast path for delimited text, or None if the inputs must be compared in full."""
        remainder = remove_identical_records(
            self._old.readers, self._new.readers, self._key, options.memory_mb << 20, options.workers
        )
        if remainder is None:
            return None
        old = replace(self._old, readers=[remainder.old_reader])
        new = replace(self._new, readers=[remainder.new_reader])
        with Threads(1) as thread:
            is_valid = thread.submit(remainder.has_unique_pairs)
            try:
                result = self._compare_rows(old, new, len(remainder.pair_hashes), replace(options, progress=False))
            except InputError:  # Its message does not have the record numbers of the files.
                return None
            return result if is_valid.result() else None

    def _compare_rows(self, old: DiffInput, new: DiffInput, removed_count: int, options: PushOptions) -> DiffResult:
        with writing("temporary files"):
            temporary_directory = tempfile.TemporaryDirectory(prefix="rowmill-")
        with temporary_directory as path:
            directory = SpillDirectory(Path(path), options.memory_mb << 20)
            indexer = IndexOldRows(self._convert_old_rows.compare, self._duplicates, directory)
            old.apply_operators(self._convert_old_rows, indexer, options)
            compare = self._create_compare(indexer.table)
            collector = CollectChanges(compare, indexer.matches, self._old_names, self._duplicates, directory)
            new.apply_operators(compare, collector, options)
            deleted = FrameBuffer(self._deleted_schema, directory)
            for rows in collector.scan_deleted_rows():
                deleted.append(rows)
        old_count = removed_count + indexer.table.size
        new_count = old_count - deleted.get_frame().height + collector.new_key_count
        unshared_names = set(self._old_schema).symmetric_difference(new.columns.schema)
        return DiffResult(
            combine_changes(collector.changes, deleted, new.columns.schema, self._old_names),
            tuple(self._key),
            InputSummary(self._old.describe(), old_count, self._old_schema),
            InputSummary(self._new.describe(), new_count, new.columns.schema),
            self._options.schema_drift != "ignore" and bool(unshared_names - self._ignored),
        )

    def _create_compare(self, old_table: Table) -> Compare:
        return InputCompare(self._new.columns, self._key, self._options, False, old_table, lambda _: None)

    def _check_free_names(self, added_names: Container[str]) -> None:
        for diff_input in (self._old, self._new):
            if conflicts := [name for name in diff_input.columns.schema if name in added_names]:
                raise JobError(
                    f"The {diff_input.side} input has a column {conflicts[0]!r}, and diff adds a column of that name. "
                    "Rename the input's column."
                )
