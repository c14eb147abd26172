"""Polars expressions as steps and as conditions."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import polars as pl

from rowmill.columns import TAKEN, Columns, set_columns
from rowmill.engine.expression_checks import Checked
from rowmill.errors import JobError, first_line
from rowmill.protocols import Condition, Operator, Outlet, RowFailure, Run, Step
from rowmill.steps.arithmetic import IntegerPolynomial, rewrite_arithmetic


@dataclass(frozen=True, eq=False)
class SetColumns(Step):
    expression: pl.Expr
    opens_freely = True

    def __str__(self) -> str:
        name = self.expression.meta.output_name(raise_if_undetermined=False)
        return f"set({name or self.expression})"

    def open(self, columns: Columns, run: Run) -> Sequence[Operator]:
        if (
            not self.expression.meta.root_names()
            and self.expression.meta.output_name(raise_if_undetermined=False) == "literal"
        ):
            raise JobError("The expression has no name. Give the column that it sets with .alias(name).")
        return [_Evaluate(self.expression, columns)]


@dataclass(frozen=True, eq=False)
class When(Condition):
    expression: pl.Expr
    opens_freely = True

    def __str__(self) -> str:
        return f"only_if({_plainly(self.expression)})"

    def open(self, columns: Columns, run: Run) -> Sequence[Operator]:
        found = _Evaluate(self.expression, columns).types
        if len(found) != 1 or found.dtypes()[0] not in (pl.Boolean, pl.Null):
            raise JobError(f"A condition must give one true or false for each row, and this gives {dict(found)}.")
        return [_Evaluate(self.expression.cast(pl.Boolean).fill_null(False).alias(TAKEN), columns)]


class _Evaluate(Operator):
    def __init__(self, expression: pl.Expr, columns: Columns) -> None:
        checked, schema = Checked(expression, columns), columns.schema
        self.types = checked.types
        self.sets = list(checked.types)
        self.untyped = self.sets if checked.is_untyped else ()
        meta = checked.expression.meta
        if not meta.is_row_separable(schema=schema) or not (
            meta.is_length_preserving(schema=schema) or meta.is_scalar(schema=schema)
        ):
            raise JobError(
                "The expression looks across rows, and a step sees one row at a time. For a figure over many rows, "
                "use aggregate; for a date, give the format, which Polars would otherwise guess from other rows."
            )
        self._expression = RowExpression(checked.expression, schema)

    def apply(self, rows: pl.DataFrame, outlet: Outlet) -> pl.DataFrame:
        results = self._expression.evaluate(rows).get_columns()
        if any(len(result) != rows.height for result in results):  # A constant.
            results = [result.new_from_index(0, rows.height) for result in results]
        return set_columns(rows, results)


class RowExpression:
    """An expression on single rows, with exact arithmetic."""

    def __init__(self, expression: pl.Expr, schema: pl.Schema) -> None:
        self._original = expression
        self._rewritten = rewrite_arithmetic(expression, schema)
        self._polynomial = IntegerPolynomial.parse(expression, schema)

    def evaluate(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Raise RowFailure if the expression fails on a row or if its arithmetic overflows."""
        if self._rewritten[0] is self._original or (self._polynomial and self._polynomial.cannot_overflow(rows)):
            return self._evaluate_original(rows)
        try:
            return rows.select(self._rewritten)
        except Exception as error:  # A Python function inside the expression may raise anything.
            self._evaluate_original(rows)
            raise RowFailure(
                f"arithmetic overflow in {_plainly(self._original.meta.undo_aliases())}, or an integer that a float "
                "would round. Cast an operand to a wider type, such as pl.Int128 or pl.Float64"
            ) from error

    def _evaluate_original(self, rows: pl.DataFrame) -> pl.DataFrame:
        try:
            return rows.select(self._original)
        except Exception as error:
            if isinstance(error, pl.exceptions.PolarsError) and "is not supported" in first_line(error):
                # Polars finds some faults of the expression itself only once it has a value.
                reason = " ".join(str(error).split("This error")[0].split())
                raise JobError(f"In {self._original}: {reason}") from error
            raise RowFailure(first_line(error)) from error


def _plainly(expression: pl.Expr) -> str:
    """Polars' text for an expression, without the brackets and labels that it puts around simple operands."""
    text = re.sub(r"dyn \w+: ", "", str(expression))
    text = re.sub(r'(?<![\w)])\((col\("[^"]*"\)|"[^"]*"|[-\w.]+)\)', r"\1", text)
    return text[1:-1] if text.startswith("[") and text.endswith("]") else text
