"""Columns of every Arrow type with extreme values, and their values as PyArrow reads them."""

import math
import uuid
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pyarrow as pa

NANOSECONDS_PER_UNIT = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}
NANOSECONDS_PER_DAY = 86_400 * 10**9
INT64_LIMITS = [-(2**63) + 1, 2**63 - 1]
# 2024-01-31, the day before 1970, 0001-01-01 and 9999-12-31.
DAYS = [19_753, -1, -719_162, 2_932_896]
TEXTS = ["a", "", " 1.50 ", 'é"\\,;\t😀', "x\r\ny\rz\n", "NA", "null", "=1+1", "_x0041_", "\x00", "\x7f\u2028", "\\N"]
BYTES = [b"ab", b"", b"\x00\xff", b"\\x", b"'\n"]


def make_integers(dtype):
    limits = np.iinfo(str(dtype))
    values = [1, 0, 2**24 + 1, 2**53, 2**53 + 1, int(limits.min), int(limits.max)]
    return pa.array([value for value in values if limits.min <= value <= limits.max], dtype)


def make_floats(dtype):
    limits = np.finfo(dtype)
    values = [1, 0.1, -0.0, 1 / 3, limits.max, limits.min, limits.smallest_subnormal, math.nan, math.inf, -math.inf]
    return pa.array(np.array(values + ([] if dtype == np.float16 else [2.0**53, 2.0**63, 1e23]), dtype))


def make_decimals(dtype):
    largest = Decimal(f"{'9' * dtype.precision}e{-dtype.scale}")
    return pa.array([Decimal(1), Decimal(f"1e{-dtype.scale}"), largest, largest.copy_negate()], dtype)


def make_timestamps(unit, zone=None):
    units_per_day = NANOSECONDS_PER_DAY // NANOSECONDS_PER_UNIT[unit]
    counts = [days * units_per_day for days in DAYS if abs(days * units_per_day) < 2**63]
    return pa.array([*counts, counts[0] + 1, -1, *INT64_LIMITS], pa.timestamp(unit, zone))


def make_times(dtype):
    units_per_day = NANOSECONDS_PER_DAY // NANOSECONDS_PER_UNIT[dtype.unit]
    return pa.array([units_per_day // 2, 0, 1, units_per_day - 1], dtype)


def make_durations(unit):
    return pa.array([NANOSECONDS_PER_DAY // NANOSECONDS_PER_UNIT[unit], 0, 1, -1, *INT64_LIMITS], pa.duration(unit))


def wrap_in_lists(items):
    return pa.ListArray.from_arrays(range(len(items) + 1), items)


_ISO_INTERVALS = {(1, 2, 3): "P1M2DT0.000000003S", (-1, 0, 2**62): "P-1MT4611686018.427387904S"}
_INTEGER_LISTS = [[1], [], [None], [2**53 + 1, -(2**63)]]
_SAMPLES = [
    pa.array([None, None]),
    pa.array([True, False]),
    *(make_integers(pa.type_for_alias(f"{sign}int{width}")) for sign in ("", "u") for width in (8, 16, 32, 64)),
    *map(make_floats, (np.float16, np.float32, np.float64)),
    *map(make_decimals, (pa.decimal32(9, 2), pa.decimal64(18, 0), pa.decimal128(18, 2), pa.decimal128(38, 20))),
    make_decimals(pa.decimal256(76, 10)),
    *(pa.array(TEXTS, dtype) for dtype in (pa.string(), pa.large_string(), pa.string_view())),
    pa.array(TEXTS).dictionary_encode(),
    pa.array([1, 2**62]).dictionary_encode(),
    *(pa.array(BYTES, dtype) for dtype in (pa.binary(), pa.large_binary(), pa.binary_view())),
    pa.array([b"ab", b"\x00\xff"], pa.binary(2)),
    pa.array([*DAYS, -719_163, 2_932_897, -(2**31), 2**31 - 1], pa.date32()),
    pa.array([days * 86_400_000 for days in DAYS], pa.date64()),
    *map(make_times, (pa.time32("s"), pa.time32("ms"), pa.time64("us"), pa.time64("ns"))),
    *map(make_timestamps, NANOSECONDS_PER_UNIT),
    *(make_timestamps(*pair) for pair in [("us", "UTC"), ("ns", "UTC"), ("us", "Europe/Paris"), ("ms", "+05:30")]),
    *map(make_durations, NANOSECONDS_PER_UNIT),
    pa.array(list(_ISO_INTERVALS), pa.month_day_nano_interval()),
    *(pa.array(_INTEGER_LISTS, make(pa.int64())) for make in (pa.list_, pa.large_list, pa.list_view)),
    pa.array([[1, 0.5], [math.nan, None], [math.inf, 1e-45]], pa.list_(pa.float32(), 2)),
    *map(wrap_in_lists, (make_floats(np.float64), pa.array(TEXTS), pa.array(BYTES), make_timestamps("us"))),
    *map(wrap_in_lists, (make_decimals(pa.decimal128(38, 20)), make_integers(pa.uint64()), make_durations("us"))),
    pa.array([[[1]], [[], None], [[2**63 - 1, None]]]),
    pa.array([{"a": 1, "b": "x"}, {"a": None, "b": None}, {"a": 2**53 + 1, "b": ""}]),
    pa.array([{"b": "x", "a": 1.0, "c": None}, {"b": "", "a": 2.0**53, "c": None}, {"a": math.nan, "c": [1]}]),
    pa.array([[("a", 1)], [], [("", None), ("b", 2**63 - 1)]], pa.map_(pa.string(), pa.int64())),
    pa.array([[(1, 0.5)], [(-(2**31), math.inf)]], pa.map_(pa.int32(), pa.float64())),
    pa.array([uuid.UUID(int=1).bytes, b"\xff" * 16], pa.uuid()),
    pa.array(['{"a": 1.50}', "null"], pa.json_()),
    pa.RunEndEncodedArray.from_arrays([1, 3], [1, 2**62]),
    pa.UnionArray.from_sparse(pa.array([0, 1], pa.int8()), [pa.array([1, 2]), pa.array(["a", "b"])]),
]
# By type name. The first value of each is an ordinary one, which equals the first of the other types of its kind.
SAMPLES = {str(array.type).replace(" ", ""): array for array in _SAMPLES}


def read_values(array):
    """Return Python values that are equal if and only if they mean the same, whatever the Arrow type."""
    return [_read_scalar(scalar) for scalar in array]


def _read_scalar(scalar):
    dtype = scalar.type
    if not scalar.is_valid:
        return None
    if isinstance(scalar, pa.DictionaryScalar | pa.RunEndEncodedScalar | pa.UnionScalar):
        return _read_scalar(scalar.value)
    if pa.types.is_date(dtype):
        return "timestamp", scalar.value * (NANOSECONDS_PER_DAY if dtype == pa.date32() else 10**6)
    if isinstance(scalar, pa.TimestampScalar | pa.Time32Scalar | pa.Time64Scalar | pa.DurationScalar):
        kind = "time" if pa.types.is_time(dtype) else str(dtype).partition("[")[0]
        return kind, scalar.value * NANOSECONDS_PER_UNIT[dtype.unit]
    if pa.types.is_struct(dtype):
        return {name: _read_scalar(field) for name, field in scalar.items() if field.is_valid}
    if pa.types.is_nested(dtype):
        return read_values(scalar.values)
    value = scalar.as_py()
    if isinstance(value, bool):
        return "bool", value
    if isinstance(value, float) and not math.isfinite(value):
        return "float", str(value)
    # No Polars type holds these, so they are text.
    if isinstance(value, uuid.UUID):
        return str(value)
    if pa.types.is_decimal(dtype) and dtype.precision > 38:
        return f"{value:f}"
    if isinstance(value, pa.MonthDayNano):
        return _ISO_INTERVALS[tuple(value)]
    return Fraction(value) if isinstance(value, int | float | Decimal) else value
