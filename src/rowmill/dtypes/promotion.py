"""The type promotion rule: which type a column gets when it has values of two types.

Some pairs have no type that holds every value of both, such as Int64 and Float64, or microseconds and nanoseconds.
Values therefore reach the promoted type through `cast_losslessly`, which reports those that do not fit.
"""

from collections.abc import Callable, Mapping

import polars as pl

from rowmill.columns import DataType
from rowmill.dtypes.text import UNITS_PER_SECOND
from rowmill.errors import JobError

ColumnTypes = dict[str, DataType]
# Returns the type for a pair, at any depth, whose values are of different kinds.
ConflictResolver = Callable[[DataType, DataType], DataType]

MAX_DECIMAL_PRECISION = 38
_SIGNED_TYPES = {8: pl.Int8(), 16: pl.Int16(), 32: pl.Int32(), 64: pl.Int64(), 128: pl.Int128()}
_UNSIGNED_TYPES = {8: pl.UInt8(), 16: pl.UInt16(), 32: pl.UInt32(), 64: pl.UInt64(), 128: pl.UInt128()}
_FLOAT_TYPES = {16: pl.Float16(), 32: pl.Float32(), 64: pl.Float64()}
_BIT_WIDTHS: dict[DataType, int] = {
    dtype.base_type(): width
    for types in (_SIGNED_TYPES, _UNSIGNED_TYPES, _FLOAT_TYPES)
    for width, dtype in types.items()
}


def is_text(dtype: DataType) -> bool:
    return dtype in (pl.String, pl.Categorical, pl.Enum)


def get_bit_width(dtype: DataType) -> int:
    """Return the width of an integer or float type."""
    return _BIT_WIDTHS[dtype.base_type()]


def promote_types(first: DataType, second: DataType, on_conflict: ConflictResolver | None = None) -> pl.DataType:
    """Return the type for values of both types. By default, values of different kinds are promoted to String."""
    promoted = _promote_same_kind(first, second, on_conflict)
    if promoted is None:
        promoted = on_conflict(first, second) if on_conflict else pl.String
    return promoted if isinstance(promoted, pl.DataType) else promoted()


def promote_schemas(
    first: Mapping[str, DataType], second: Mapping[str, DataType], on_conflict: ConflictResolver | None = None
) -> ColumnTypes:
    """Match columns by name. One that only `second` has comes last."""
    return {
        name: promote_types(first.get(name, pl.Null), second.get(name, pl.Null), on_conflict)
        for name in {**first, **second}
    }


def resolve_naive_as_utc(first: DataType, second: DataType) -> DataType:
    """The ConflictResolver for one column in two deliveries, in which a timestamp may gain or lose its time zone."""
    zoned, other = (first, second) if getattr(first, "time_zone", None) else (second, first)
    if isinstance(zoned, pl.Datetime) and zoned.time_zone and other in (pl.Date, pl.Datetime):
        naive = promote_types(pl.Datetime(zoned.time_unit), other)
        assert isinstance(naive, pl.Datetime)
        return pl.Datetime(naive.time_unit, zoned.time_zone)
    return pl.String


def find_conflicts(first: DataType, second: DataType) -> list[tuple[DataType, DataType]]:
    """Return the pairs of types, at any depth, whose values are of different kinds."""
    conflicts = []

    def record_conflict(left: DataType, right: DataType) -> DataType:
        conflicts.append((left, right))
        return pl.String

    promote_types(first, second, record_conflict)
    return conflicts


def merge_schemas(first: Mapping[str, DataType], second: Mapping[str, DataType]) -> pl.Schema:
    """Promote the columns of rows that steps of one job produce.

    Values of different kinds may meet only if one is text and the other is not nested. Raise JobError otherwise.
    """
    for name, dtype in first.items():
        for pair in find_conflicts(dtype, second.get(name, dtype)):
            if pl.String not in pair or any(side.is_nested() for side in pair):
                raise JobError(
                    f"Column {name!r} would be {dtype} in some rows and {second[name]} in others. "
                    "Cast it, or use a new name."
                )
    return pl.Schema(promote_schemas(first, second))


def _promote_same_kind(first: DataType, second: DataType, on_conflict: ConflictResolver | None) -> DataType | None:
    if second == pl.Null or first == second:
        return first
    if first == pl.Null:
        return second
    if first.is_numeric() and second.is_numeric():
        return _promote_numbers(first, second)
    if is_text(first) and is_text(second):
        return pl.String
    if isinstance(first, pl.Struct) and isinstance(second, pl.Struct):
        return pl.Struct(promote_schemas(first.to_schema(), second.to_schema(), on_conflict))
    if isinstance(first, pl.Map) and isinstance(second, pl.Map):
        key = promote_types(first.key, second.key, on_conflict)
        return pl.Map(key, promote_types(first.value, second.value, on_conflict))
    if isinstance(first, pl.List | pl.Array) and isinstance(second, pl.List | pl.Array):
        inner = promote_types(first.inner, second.inner, on_conflict)
        if isinstance(first, pl.Array) and isinstance(second, pl.Array) and first.size == second.size:
            return pl.Array(inner, first.size)
        return pl.List(inner)
    return _promote_temporal(first, second)


def _promote_numbers(first: DataType, second: DataType) -> DataType:
    pair = (first, second)
    if any(dtype.is_float() for dtype in pair):
        if any(dtype.is_decimal() for dtype in pair):
            return pl.Float64
        # A float holds every integer of half its width.
        width = max(get_bit_width(dtype) * (1 if dtype.is_float() else 2) for dtype in pair)
        return _FLOAT_TYPES[min(width, 64)]
    if any(dtype.is_decimal() for dtype in pair):
        scale = max(dtype.scale for dtype in pair if isinstance(dtype, pl.Decimal))
        return pl.Decimal(min(max(map(_count_integer_digits, pair)) + scale, MAX_DECIMAL_PRECISION), scale)
    if all(dtype.is_unsigned_integer() for dtype in pair):
        return _UNSIGNED_TYPES[max(map(get_bit_width, pair))]
    width = max(get_bit_width(dtype) * (2 if dtype.is_unsigned_integer() else 1) for dtype in pair)
    return _SIGNED_TYPES[min(width, 128)]


def _count_integer_digits(dtype: DataType) -> int:
    if isinstance(dtype, pl.Decimal):
        return dtype.precision - dtype.scale
    return len(str(1 << get_bit_width(dtype)))


def _promote_temporal(first: DataType, second: DataType) -> DataType | None:
    """A timestamp with a time zone is an instant, and one without is not, so the two are of different kinds."""
    if isinstance(first, pl.Datetime | pl.Duration) and isinstance(second, pl.Datetime | pl.Duration):
        unit = max(first.time_unit, second.time_unit, key=UNITS_PER_SECOND.__getitem__)
        if isinstance(first, pl.Duration) or isinstance(second, pl.Duration):
            return pl.Duration(unit) if type(first) is type(second) else None
        if first.time_zone == second.time_zone:
            return pl.Datetime(unit, first.time_zone)
        return pl.Datetime(unit, "UTC") if first.time_zone and second.time_zone else None
    for date_type, other in ((first, second), (second, first)):
        if date_type == pl.Date and isinstance(other, pl.Datetime) and other.time_zone is None:
            return other
    return None
