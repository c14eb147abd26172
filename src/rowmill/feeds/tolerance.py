"""Numeric comparison with an absolute tolerance."""

import sys
from collections.abc import Mapping, Sequence

import polars as pl

from rowmill.columns import Columns
from rowmill.dtypes import is_text
from rowmill.errors import JobError

# One digit short of the maximum precision, so that a difference cannot overflow.
_DECIMAL = pl.Decimal(37, 18)
_MAX_DECIMAL_TOLERANCE = 1e18
# Text such as a postal code or an article number, in which every digit counts.
_LEADING_ZERO = r"^0\d"


def resolve_tolerances(
    tolerance: float | Mapping[str, float] | None, columns: Columns, compared: Sequence[str], known: Columns
) -> dict[str, float]:
    """Return the tolerance of each column in `compared` that has one. `known` also has the stored columns."""
    if tolerance is None:
        return {}
    if not isinstance(tolerance, Mapping):
        return {name: tolerance for name in compared if columns.schema[name].is_numeric() or name in columns.untyped}
    tolerances = {known.find(name): value for name, value in tolerance.items()}
    for name in tolerances:
        dtype = known.schema[name]
        if not (dtype.is_numeric() or dtype in (pl.String, pl.Null)):
            raise JobError(f"tolerance applies to numbers, and column {name!r} is {dtype}.")
    return {name: value for name, value in tolerances.items() if name in compared}


def is_within_tolerance(new: pl.Series, old: pl.Series, tolerance: float) -> pl.Series:
    """Return whether each pair holds two numbers that differ by at most `tolerance`.

    The subtraction is decimal, so 1.01 is within 0.01 of 1.00 and integers above 2^53 keep every digit.
    """
    if not all(values.dtype.is_numeric() or is_text(values.dtype) for values in (new, old)):
        return pl.repeat(False, len(new), eager=True)
    texts = pl.DataFrame({"new": new.cast(pl.String), "old": old.cast(pl.String)})

    def compute_difference(dtype: pl.DataType) -> pl.Expr:
        return (pl.col("new").cast(dtype, strict=False) - pl.col("old").cast(dtype, strict=False)).abs()

    magnitude = pl.max_horizontal(pl.all().cast(pl.Float64, strict=False).abs())
    rounding_error = 4 * sys.float_info.epsilon * magnitude
    # This bound decides for floats whose magnitude is outside the range or below the scale of _DECIMAL.
    is_close_as_float = magnitude.is_finite() & (compute_difference(pl.Float64()) <= tolerance + rounding_error)
    decimal_tolerance = pl.lit(repr(min(tolerance, _MAX_DECIMAL_TOLERANCE))).cast(_DECIMAL)
    is_close_as_decimal = (compute_difference(_DECIMAL) <= decimal_tolerance).fill_null(new.dtype.is_float())
    is_code = pl.any_horizontal(pl.all().str.contains(_LEADING_ZERO))
    return texts.select((is_close_as_float & is_close_as_decimal & ~is_code).fill_null(False)).to_series()
