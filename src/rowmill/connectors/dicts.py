"""Python dicts as the rows of a frame, with no value silently changed or dropped."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import polars as pl

from rowmill.dtypes import BUILD_ERRORS, build_column, cast_losslessly, make_nulls, merge_schemas
from rowmill.errors import JobError, first_line
from rowmill.row_dicts import as_columns

_REFILLED = frozenset({dict, list, set, bytearray, np.ndarray})


def snapshot(item: Any) -> Any:
    """The item, safe to hold while more are taken: its maker may fill the same dict or list again."""
    return item.copy() if type(item) in _REFILLED else item


def infer_dict_schema(dicts: Sequence[Any]) -> pl.Schema:
    """Return the promoted types of the rows. A row whose types conflict with those of earlier rows is skipped."""
    try:
        return _build(dicts).schema
    except BUILD_ERRORS:
        if len(dicts) == 1:
            return pl.Schema()
    first = infer_dict_schema(dicts[: len(dicts) // 2])
    second = infer_dict_schema(dicts[len(dicts) // 2 :])
    try:
        return merge_schemas(first, second)
    except JobError:
        return first


def conform_dicts(dicts: Sequence[Any], schema: pl.Schema, option: str) -> tuple[pl.DataFrame, dict[int, str]]:
    """The rows that fit the schema, and by place the cause for each that does not. `option` is how to widen it."""
    try:
        return conform(_build(dicts), schema, len(dicts)), {}
    except BUILD_ERRORS as error:
        if len(dicts) == 1:
            return schema.to_frame(), {0: f"{first_line(error).rstrip('.')}. Declare the columns with {option}"}
    half = len(dicts) // 2
    first, causes = conform_dicts(dicts[:half], schema, option)
    second, later_causes = conform_dicts(dicts[half:], schema, option)
    return pl.concat([first, second]), causes | {half + place: cause for place, cause in later_causes.items()}


def conform(frame: pl.DataFrame, schema: pl.Schema, height: int) -> pl.DataFrame:
    """The frame with exactly these columns. Raises ValueError if that would lose a value."""
    if frame.schema == schema:
        return frame
    for column in frame.get_columns():
        if column.name not in schema and column.null_count() < height:
            raise ValueError(f"there is a value for {column.name!r}, which earlier rows did not have")
    return pl.DataFrame([_conform_column(frame, name, dtype, height) for name, dtype in schema.items()])


def _conform_column(frame: pl.DataFrame, name: str, dtype: pl.DataType, height: int) -> pl.Series:
    if name not in frame.columns or frame[name].null_count() == height:
        return make_nulls(dtype, height, name)
    column = frame[name]
    converted, lost = cast_losslessly(column, dtype, declared=column.dtype == pl.String)
    if lost is None:
        return converted
    raise ValueError(f"{name!r} holds a value of type {column.dtype} where earlier rows had {dtype}")


def _build(dicts: Sequence[Any]) -> pl.DataFrame:
    if odd := [kind for kind in set(map(type, dicts)) if not issubclass(kind, Mapping)]:
        raise TypeError(f"the row is {odd[0].__name__}, not a dict")
    columns = []
    for name, values in as_columns(dicts).items():
        if not isinstance(name, str):
            raise TypeError(f"the row has the key {name!r}, which is not text")
        try:
            columns.append(build_column(values).alias(name))
        except BUILD_ERRORS as error:
            raise ValueError(f"{name!r} cannot be stored: {first_line(error)}") from None
    return pl.DataFrame(columns)
