"""The inputs of one push as a single stream of batches."""

import copy
import time
from collections.abc import Generator, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from rowmill.columns import HIDDEN, ROW, Columns, match_name, set_columns
from rowmill.connectors.small_files import joined_blocks
from rowmill.dtypes import cast_columns, cast_losslessly, find_conflicts, promote_types
from rowmill.engine.batch import CAUSE, EMPTY_ROWS, INPUT, Batch, Origin, Rejected
from rowmill.engine.ledger import PLACE_BITS, Ledger
from rowmill.errors import InputError
from rowmill.protocols import Kind, Reader
from rowmill.storage.hashing import hash_rows

# What a table's column with an empty name is called, as it is in a file.
_UNNAMED = "column_1"


class InputBatches:
    """Matches the readers' columns by name. As a move, it reads a batch's block."""

    kind = Kind.PURE

    def __init__(self, readers: Sequence[Reader]) -> None:
        self.readers = readers
        self.exhausted = False
        # How many blocks it has given out.
        self.blocks = 0
        schema = pl.Schema()
        self._renames: list[dict[str, str]] = []
        # Files with the same header share their columns, so only the first of a run has to be matched.
        matched: list[tuple[Reader, dict[str, str]]] = []
        for reader in readers:
            if not matched or reader.columns is not matched[-1][0].columns:
                matched.append((reader, _add_columns(schema, reader, readers[0])))
            self._renames.append(matched[-1][1])
        for reader, renames in matched:
            if not reader.sparse and (missing := sorted(set(schema) - set(renames.values()))):
                raise InputError(
                    f"{reader.name} has no column {missing[0]!r}, which another input has. {_SAME_COLUMNS}"
                )
        if reserved := [name for name in schema if name.startswith(HIDDEN)]:
            raise InputError(f"The column {reserved[0]!r} has a name that rowmill keeps for itself. Rename it.")
        untyped = {renames[name] for reader, renames in matched for name in reader.columns.untyped}
        file_metadata = readers[0].columns.file_metadata if readers else None
        for reader, _ in matched[1:]:
            file_metadata = file_metadata and file_metadata.intersect(reader.columns.file_metadata)
        self.columns = Columns(schema, frozenset(untyped), file_metadata=file_metadata)
        self.empty = pl.DataFrame(schema={**schema, ROW: pl.Int64})
        self._dtypes = self.empty.dtypes

    def batches(self, batch_rows: int | None, *, joins: bool = False) -> Generator[Batch]:
        """With `joins`, small files may share a block. Its origin then has the first of their readers."""
        apart = ((index, block) for index, reader in enumerate(self.readers) for block in reader.blocks(batch_rows))
        for index, block in joined_blocks(self.readers) if joins and batch_rows is None else apart:
            self.blocks += 1
            yield Batch(self.empty, Origin(block, self.blocks - 1, index))
            if self.exhausted:
                return

    def for_workers(self) -> InputBatches:
        """One that can only read blocks."""
        parser = copy.copy(self)
        parser.readers = ()
        return parser

    def count_anew(self) -> None:
        """Numbers blocks from 0 again, so that a stream never runs out."""
        self.blocks = 0

    def __call__(self, batch: Batch) -> None:
        if (origin := batch.origin) is None:
            return
        start = time.perf_counter()
        parsed = origin.block.read()
        batch.tally(INPUT).seconds += time.perf_counter() - start
        batch.records = parsed.records
        if parsed.empty_row_count:
            batch.tally(INPUT).counts[EMPTY_ROWS] += parsed.empty_row_count
        batch.rows = self._rename(parsed.rows, origin)
        if batch.rows.columns != self.empty.columns or batch.rows.dtypes != self._dtypes:
            self._promote(batch)
        if batch.rows.columns != self.empty.columns:
            batch.rows = pl.concat([self.empty, batch.rows], how="diagonal")
        if parsed.tombstones.height:
            batch.tombstones = parsed.tombstones.with_columns(pl.col(ROW) + (origin.number << PLACE_BITS))
        if parsed.key_samples.height:
            batch.key_samples = set_columns(
                parsed.key_samples, [parsed.key_samples[ROW] + (origin.number << PLACE_BITS)]
            )
        for bad in parsed.unreadable:
            rows = self._keep_castable(self._rename(bad.rows, origin)).with_columns(pl.lit(bad.cause).alias(CAUSE))
            batch.rejected.append(Rejected(rows.sort(ROW), INPUT, bad.fatal))

    def _promote(self, batch: Batch) -> None:
        """Cast the rows to the delivery's types, and reject those in which that loses a value."""
        promoted, causes = cast_columns(batch.rows, self.columns.schema)
        if causes is not None:
            lossy_rows = self._keep_castable(batch.rows.filter(causes.is_not_null()))
            batch.rejected.append(Rejected(lossy_rows.with_columns(causes.drop_nulls().alias(CAUSE)), INPUT))
            promoted = promoted.filter(causes.is_null())
        batch.rows = promoted

    def _rename(self, rows: pl.DataFrame, origin: Origin) -> pl.DataFrame:
        """Return the rows under the delivery's column names, with the block's number in ROW."""
        renames = self._renames[origin.reader]
        columns = []
        for column in rows.get_columns():
            if column.name == ROW:
                columns.append(column + (origin.number << PLACE_BITS))
            else:
                name = renames[column.name]
                columns.append(column if name == column.name else column.alias(name))
        return pl.DataFrame(columns)

    def _keep_castable(self, bad_rows: pl.DataFrame) -> pl.DataFrame:
        """Cast bad rows to the delivery's types. A column that loses a value is dropped, as an unreadable one is."""
        schema = self.columns.schema
        results = [cast_losslessly(column, schema.get(column.name, column.dtype)) for column in bad_rows.get_columns()]
        return pl.DataFrame([values for values, lost in results if lost is None])


_SAME_COLUMNS = "The inputs of one push need the same columns, in any order."


def _add_columns(schema: pl.Schema, reader: Reader, first: Reader) -> dict[str, str]:
    """Widens the schema to hold the reader's columns, and returns the schema's name for each."""
    unmatched = [name for name in schema if name not in reader.columns.schema]
    renames = {}
    for name, dtype in reader.columns.schema.items():
        known = name if name in schema else match_name(name, unmatched) or name or _UNNAMED
        if known in unmatched:
            unmatched.remove(known)
        renames[name] = known
        before = schema.get(known, pl.Null())
        if not reader.sparse and find_conflicts(before, dtype):
            raise InputError(
                f"Column {name!r} is {dtype} in {reader.name} but {before} in {first.name}. Match them with types=."
            )
        schema[known] = promote_types(before, dtype)
    return renames


@dataclass
class Select:
    """The move that applies the sample, then the limit. A bad record counts like any other."""

    inputs: InputBatches
    ledger: Ledger
    limit: int | None
    sample: float | None
    seed: int
    taken: int = 0
    kind = Kind.ORDERED

    @property
    def left(self) -> int | None:
        return None if self.limit is None else self.limit - self.taken

    def __call__(self, batch: Batch) -> None:
        if batch.origin is None:
            return
        rows = pl.concat([batch.rows[ROW], *(bad.rows[ROW] for bad in batch.rejected)])
        rows = (rows if batch.tombstones is None else pl.concat([rows, batch.tombstones[ROW]])).sort()
        if self.sample is not None and self.sample < 1:
            seeds = pl.Series(np.full(len(rows), self.seed % (1 << 64), np.uint64))
            draws = hash_rows([seeds, self.ledger.ordinals(rows, batch.origin.number)], len(rows))
            rows = rows.filter(pl.Series(draws < np.uint64(self.sample * 2.0**64)))
        if self.limit is not None:
            rows = rows.head(self.limit - self.taken)
            self.inputs.exhausted = self.taken + len(rows) >= self.limit
        self.taken += len(rows)
        chosen = pl.col(ROW).is_in(rows.implode())
        batch.rows = batch.rows.filter(chosen)
        batch.tombstones = None if batch.tombstones is None else batch.tombstones.filter(chosen)
        # An input that breaks off ends the run even if the sample passes over that record.
        last = rows[-1] if len(rows) else -1
        kept = [
            bad
            if bad.fatal and (not self.inputs.exhausted or bad.rows[ROW][0] <= last)
            else Rejected(bad.rows.filter(chosen), INPUT)
            for bad in batch.rejected
        ]
        batch.rejected = [bad for bad in kept if bad.rows.height]


@dataclass(frozen=True)
class Cut:
    """The move that holds batches to `batch_rows` or, without that, shares each block out in pieces."""

    rows: int | None
    pieces: int
    kind = Kind.PURE

    def __call__(self, batch: Batch) -> list[Batch] | None:
        size = self.rows or (-(-batch.records // self.pieces) if batch.records else batch.rows.height + 1)
        starts = range(size, batch.rows.height, size)
        return batch.split(starts, [ROW]) if starts else None
