"""One of the two inputs of `diff`."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import polars as pl

from rowmill.columns import Columns, match_name
from rowmill.connectors.api import collect
from rowmill.dtypes import format_as_text
from rowmill.engine.delivery import InputGuard
from rowmill.engine.inputs import InputBatches
from rowmill.engine.job import Job, PushOptions, Rule
from rowmill.engine.run import push
from rowmill.errors import InputError, JobError, MissingColumnError, log_notice, require_usable_polars
from rowmill.feeds.diff_operators import InputOperator
from rowmill.protocols import Operator, Reader, Run, Source, Step
from rowmill.streams import StreamSource

# `suggest_keys` reads this many rows of each input.
KEY_SAMPLE_ROWS = 100_000
_MAX_PAIRED_COLUMNS = 12
_TOMBSTONE = "the message is a tombstone, which a snapshot cannot have"


@dataclass(frozen=True, eq=False)
class DiffInput(Source):
    """An input that is already open, so that the columns of both inputs are checked before a row is read."""

    # "old" or "new".
    side: str
    sources: Sequence[Source]
    readers: Sequence[Reader]
    columns: Columns
    guard: InputGuard

    @classmethod
    def open_sources(cls, side: str, sources: Sequence[Source]) -> Self:
        require_usable_polars()
        guard = InputGuard(sources)
        readers = [reader for source in sources if not _is_empty_file(source) for reader in source.open(log_notice)]
        return cls(side, sources, readers, InputBatches(readers).columns, guard)

    def open(self, notice: Callable[[str], None]) -> Sequence[Reader]:
        return self.readers

    def describe(self) -> str:
        paths = [path for source in self.sources for path in source.files or ()]
        names = [reader.name for reader in self.readers] or list(map(str, paths)) or [f"the {self.side} input"]
        return names[0] if len(names) == 1 else f"{names[0]} and {len(names) - 1:,} more"

    def find_key(self, key: Sequence[str]) -> list[str]:
        try:
            return self.columns.find_all(key)
        except MissingColumnError as error:
            message = str(error).replace("There is", f"The {self.side} input has", 1)
            raise MissingColumnError(message, error.column) from None

    def apply_operators(self, first: Operator, last: InputOperator, options: PushOptions) -> None:
        rules = (Rule(None, (_DiffStep(self.columns, first, last),)),)
        has_columns = any(reader.columns.schema for reader in self.readers)
        # The engine reports tombstones only for a topic that it opens itself.
        has_topic = any(isinstance(source, StreamSource) for source in self.sources)
        job = Job(f"{self.side} input", rules=rules if has_columns else ())
        report = push(job, self.sources if has_topic else [self], options)
        if report.rows and not has_columns:
            raise JobError(f"The {self.side} input has {report.rows:,} rows but no columns.")

    def read_head(self, row_count: int) -> pl.DataFrame:
        rows = collect()
        push(Job(limit=row_count, rules=(Rule(None, (rows,)),)), [self], PushOptions())
        return rows.frame


def _is_empty_file(source: Source) -> bool:
    """A file of 0 bytes is not valid in most formats, but it is an input with no rows here."""
    files = source.files
    return files is not None and len(files) == 1 and files[0].is_file() and not files[0].stat().st_size


@dataclass(frozen=True)
class _DiffStep(Step):
    columns: Columns
    first: Operator
    last: InputOperator

    def __str__(self) -> str:
        return "diff"

    def open(self, columns: Columns, run: Run) -> Sequence[Operator]:
        if columns.schema != self.columns.schema:
            raise InputError(f"The columns of the {self.last.side} input changed while it was read.")
        self.last.locate_row = run.locate
        run.watch_tombstones(lambda tombstones: pl.repeat(_TOMBSTONE, tombstones.height, eager=True))
        return [self.first, self.last]


def suggest_keys(old: pl.DataFrame, new: pl.DataFrame) -> list[tuple[str, ...]]:
    """Return the columns or, if there are none, the pairs of columns whose values are unique in both frames.

    The keys that match the most rows come first.
    """
    old_names = {name: match_name(name, old.columns) for name in new.columns}
    shared = {name: old_name for name, old_name in old_names.items() if old_name is not None}
    old = pl.DataFrame([format_as_text(old[old_name]).alias(name) for name, old_name in shared.items()])
    new = pl.DataFrame([format_as_text(new[name]) for name in shared])
    for width, names in ((1, new.columns), (2, new.columns[:_MAX_PAIRED_COLUMNS])):
        match_counts = {}
        for key in itertools.combinations(names, width):
            old_keys = old[:, list(key)].to_struct()
            new_keys = new[:, list(key)].to_struct()
            if old_keys.n_unique() == old.height and new_keys.n_unique() == new.height:
                match_counts[key] = old.height + new.height - pl.concat([old_keys, new_keys]).n_unique()
        if match_counts:
            return sorted(match_counts, key=lambda key: -match_counts[key])
    return []
