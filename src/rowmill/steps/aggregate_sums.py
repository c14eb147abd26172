"""Polars lets a sum wrap around. So `aggregate` computes each sum in a wider type too, and checks its range."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

import polars as pl

from rowmill.columns import HIDDEN, set_columns, visible
from rowmill.errors import InputError

# These types have no wider exact type, so the magnitude of their stored integers is summed in Float64.
_MAX_MAGNITUDES = {pl.Int128: 2.0**127, pl.UInt128: 2.0**128, pl.Decimal: 1e38, pl.Duration: 2.0**63}
# Covers the rounding error of that sum.
_FLOAT_MARGIN = 1 - 1e-9
_WIDENED_TYPES = (pl.Int32, pl.UInt32, pl.Int64, pl.UInt64)


@dataclass(frozen=True)
class _WideSum:
    column_name: str
    output_name: str
    # The type that the sum must fit.
    dtype: pl.DataType


class ExactSums:
    def __init__(self, step: str, expressions: Sequence[pl.Expr], schema: pl.Schema) -> None:
        """A wide sum is a hidden column, unless it can replace a whole expression."""
        self._step = step
        self.expressions: list[pl.Expr] = []
        self._wide_sums: list[_WideSum] = []
        for expression in expressions:
            name = expression.meta.output_name()
            unaliased = expression.meta.undo_aliases()
            output = expression
            for terms, dtype in _find_exact_sums(unaliased, schema):
                is_widened = dtype in _WIDENED_TYPES
                wide_sum = (terms.cast(pl.Int128) if is_widened else terms.to_physical().cast(pl.Float64)).sum()
                if is_widened and unaliased.meta.eq(terms.sum()):
                    column_name = name
                    output = wide_sum.alias(name)
                else:
                    column_name = f"{HIDDEN}sum{len(self._wide_sums)}"
                    self.expressions.append(wide_sum.alias(column_name))
                self._wide_sums.append(_WideSum(column_name, name, dtype))
            self.expressions.append(output)

    def for_output(self, groups: pl.DataFrame) -> pl.DataFrame:
        narrowed = []
        for wide_sum in self._wide_sums:
            sums = groups[wide_sum.column_name]
            if sums.dtype.is_float():
                if (sums.abs() >= _MAX_MAGNITUDES[wide_sum.dtype.base_type()] * _FLOAT_MARGIN).any():
                    raise InputError(
                        f"In {self._step}: a sum for {wide_sum.output_name!r} is out of the range of {wide_sum.dtype}. "
                        "Put .cast(pl.Float64) before .sum()."
                    )
                continue
            narrowed.append(sums.cast(wide_sum.dtype, strict=False))
            if len(overflows := sums.filter(narrowed[-1].is_null())):
                raise InputError(
                    f"In {self._step}: a sum for {wide_sum.output_name!r} is {overflows[0]}, which {wide_sum.dtype} "
                    "cannot hold. Put .cast(pl.Int128) or .cast(pl.Float64) before .sum()."
                )
        return visible(set_columns(groups, narrowed))


def _find_exact_sums(expression: pl.Expr, schema: pl.Schema) -> Iterator[tuple[pl.Expr, pl.DataType]]:
    """Yield the terms of each sum in `expression` that can wrap around, and the type that Polars gives the sum."""
    for inner in expression.meta.pop(schema=schema):
        with suppress(pl.exceptions.PolarsError):  # A part that works on a list's items has no meaning by itself.
            if expression.meta.eq(inner.sum()):
                term_type, sum_type = (schema.to_frame().select(part).dtypes[0] for part in (inner, expression))
                if sum_type.base_type() in _MAX_MAGNITUDES or (term_type == sum_type and sum_type in _WIDENED_TYPES):
                    yield inner, sum_type
            yield from _find_exact_sums(inner, schema)
