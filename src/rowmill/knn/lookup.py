"""Matches queries with reference rows by the values of key columns, for `by` and `exclude_self`."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl

from rowmill.columns import Columns
from rowmill.dtypes import cast_losslessly, find_conflicts, is_text
from rowmill.errors import JobError
from rowmill.knn.lane_kernels import Array
from rowmill.storage.key_numbers import KeyNumbers


@dataclass(frozen=True)
class Lookup:
    query_names: tuple[str, ...]
    # Names the reference's columns, as the types that they are compared in.
    schema: tuple[tuple[str, pl.DataType], ...]
    untyped: tuple[bool, ...]
    keys: KeyNumbers

    @classmethod
    def build(cls, names: Mapping[str, str], columns: Columns, frame: pl.DataFrame, theirs: Columns) -> Lookup:
        """`names` maps the queries' columns to those of the reference, which are `frame` and `theirs`."""
        query_names, reference_names = columns.find_all(names), find_in_reference(list(names.values()), theirs)
        pairs = list(zip(query_names, reference_names, strict=True))
        schema = tuple((other, _common_type(name, columns, other, theirs)) for name, other in pairs)
        untyped = tuple(name in columns.untyped or other in theirs.untyped for name, other in pairs)
        own = _comparable(frame.select(reference_names), schema, untyped)
        return cls(tuple(query_names), schema, untyped, KeyNumbers(own))

    @cached_property
    def reference_numbers(self) -> Array:
        """The number of each reference row's key, or -1."""
        return self.keys.of_rows.astype(np.int32)

    def numbers(self, rows: pl.DataFrame) -> Array:
        """The number of each query's key, or -1 if the reference lacks it."""
        given = _comparable(pl.DataFrame([rows[name] for name in self.query_names]), self.schema, self.untyped)
        return self.keys.find(given).astype(np.int32)


def find_in_reference(names: list[str], columns: Columns) -> list[str]:
    try:
        return columns.find_all(names)
    except JobError as error:
        raise JobError(f"In the reference: {error}") from None


def _common_type(name: str, columns: Columns, other: str, theirs: Columns) -> pl.DataType:
    types = columns.schema[name], theirs.schema[other]
    ours, their = (pl.String() if is_text(dtype) else dtype for dtype in types)
    if ours in (their, pl.Null) or name in columns.untyped:
        return their if their != pl.Null else pl.String()
    if their == pl.Null or other in theirs.untyped:
        return ours
    if not find_conflicts(ours, their):
        return their  # A query's value that this type cannot hold equals none of the reference's.
    raise JobError(f"Column {name!r} is {ours} and the reference's {other!r} is {their}. Give them one type.")


def _comparable(
    frame: pl.DataFrame, schema: tuple[tuple[str, pl.DataType], ...], untyped: tuple[bool, ...]
) -> pl.DataFrame:
    columns = []
    for column, (name, dtype), empty_is_null in zip(frame.get_columns(), schema, untyped, strict=True):
        values = cast_losslessly(column, dtype, declared=empty_is_null).values.alias(name)
        columns.append(values.replace("", None) if empty_is_null and dtype == pl.String else values)
    return pl.DataFrame(columns)
