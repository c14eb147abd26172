"""Applies `types=` and the spelling of numbers to any reader. A value that does not convert makes a bad row."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Protocol, runtime_checkable

import polars as pl

from rowmill.columns import Columns
from rowmill.connectors.options import ReadOptions
from rowmill.dtypes import convert_values, is_text, remove_thousands_separators, replace_decimal_commas
from rowmill.errors import JobError, first_line
from rowmill.protocols import Block, Parsed, Reader, Unreadable


@runtime_checkable
class _InferringReader(Protocol):
    def prepare_for_types(self, options: ReadOptions) -> None:
        """Change the inferred type of each column in which it would alter a value before `types=` converts it."""


def with_types(reader: Reader, options: ReadOptions, null: Sequence[str] = ()) -> Reader:
    """`null` is the text that means a missing value, for a reader that has not seen to that itself."""
    if (options.types or options.decimal_comma) and isinstance(reader, _InferringReader):
        reader.prepare_for_types(options)
    is_needed = options.types or options.decimal_comma or options.thousands or null
    return TypedReader(reader, options, null) if is_needed else reader


class TypedReader(Reader):
    def __init__(self, reader: Reader, options: ReadOptions, null: Sequence[str]) -> None:
        self.name, self.size, self.sparse = reader.name, reader.size, reader.sparse
        self.reader, self._options, self._null = reader, options, null
        try:
            self._types = {reader.columns.find(name): dtype for name, dtype in options.types.items()}
            for name, dtype in self._types.items():
                _require_convertible(name, reader.columns.schema[name], dtype)
        except JobError as error:
            raise JobError(f"types= for {reader.name}: {first_line(error)}") from None
        schema = pl.Schema({**reader.columns.schema, **self._types})
        self.columns = Columns(schema, reader.columns.untyped - set(self._types))

    def blocks(self, rows: int | None) -> Iterator[Block]:
        for block in self.reader.blocks(rows):
            yield self.typed(block)

    def typed(self, block: Block) -> Block:
        return _TypedBlock(block, self._types, self._options, self._null, block.size)


def _require_convertible(name: str, source: pl.DataType, target: pl.DataType) -> None:
    has_text = is_text(source) or target == pl.String
    if pl.Object in (source, target) or (
        source.is_nested() != target.is_nested() and not has_text and source != pl.Null
    ):
        raise JobError(f"column {name!r} is {source}, which cannot be converted to {target}.")


@dataclass
class _TypedBlock(Block):
    block: Block
    types: Mapping[str, pl.DataType]
    options: ReadOptions
    null: Sequence[str]
    size: int

    def read(self) -> Parsed:
        parsed, options = self.block.read(), self.options
        columns = {column.name: self._respelled(column) for column in parsed.rows.get_columns()}
        causes = {}
        for name, dtype in self.types.items():
            columns[name], cause = convert_values(
                columns[name], dtype, decimal_comma=options.decimal_comma, date_format=options.date_format
            )
            if cause is not None:
                causes[name] = cause
        rows = pl.DataFrame(columns)
        if not causes:
            return replace(parsed, rows=rows)
        first_cause = pl.select(pl.coalesce(list(causes.values()))).to_series()
        unreadable = [*parsed.unreadable, *_bad_rows(rows, causes, first_cause)]
        return replace(parsed, rows=rows.filter(first_cause.is_null()), unreadable=unreadable)

    def _respelled(self, values: pl.Series) -> pl.Series:
        if values.dtype != pl.String:
            return values
        options, wanted = self.options, self.types.get(values.name)
        if self.null:
            values = values.replace(self.null, None)
        if options.thousands and (wanted is None or wanted.is_numeric()):
            values = remove_thousands_separators(values, options.thousands, "," if options.decimal_comma else ".")
        return replace_decimal_commas(values) if options.decimal_comma and wanted is None else values

    def texts(self, places: Sequence[int]) -> Sequence[str] | pl.Series | None:
        return self.block.texts(places)


def _bad_rows(rows: pl.DataFrame, causes: dict[str, pl.Series], first_cause: pl.Series) -> Iterator[Unreadable]:
    """Grouped by which columns failed, so that each group keeps all the columns that did not."""
    failed = pl.DataFrame({str(number): cause.is_not_null() for number, cause in enumerate(causes.values())})
    groups = failed.with_row_index().filter(first_cause.is_not_null()).group_by(failed.columns).agg("index")
    for *flags, places in groups.iter_rows():
        lost = {name for name, flag in zip(causes, flags, strict=True) if flag}
        yield Unreadable(rows[places, [name for name in rows.columns if name not in lost]], first_cause[places])
