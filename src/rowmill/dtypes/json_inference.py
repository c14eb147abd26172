"""Infers column types from decoded JSON values."""

from collections.abc import Iterable, Mapping
from typing import Any

import polars as pl

from rowmill.columns import DataType
from rowmill.dtypes.promotion import ColumnTypes


def count_leaf_fields(types: Mapping[str, DataType]) -> int:
    """How many columns they would make if objects were flattened."""
    return sum(map(_leaves, types.values()))


def _leaves(dtype: DataType) -> int:
    if isinstance(dtype, pl.Struct):
        return sum(_leaves(field.dtype) for field in dtype.fields) or 1
    return _leaves(dtype.inner) if isinstance(dtype, pl.List) else 1


def infer_json_type(value: Any) -> DataType:
    return _type_of_all([value])


def infer_json_schema(records: Iterable[Mapping[str, Any]]) -> ColumnTypes:
    values: dict[str, list[Any]] = {}
    for record in records:
        for name, value in record.items():
            values.setdefault(name, []).append(value)
    return {name: _type_of_all(found) for name, found in values.items()}


def _type_of_all(values: list[Any]) -> DataType:
    kinds = set(map(type, values)) - {type(None)}
    if kinds == {dict}:
        return pl.Struct(infer_json_schema(filter(None, values)))
    if kinds == {list}:
        return pl.List(_type_of_all([item for items in filter(None, values) for item in items]))
    if kinds == {int}:
        return pl.Int64 if all(-(1 << 63) <= value < 1 << 63 for value in filter(None, values)) else pl.Int128
    if kinds and kinds <= {int, float}:
        return pl.Float64
    return pl.Null if not kinds else pl.Boolean if kinds == {bool} else pl.String
