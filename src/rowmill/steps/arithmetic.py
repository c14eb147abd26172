"""Rewrites the arithmetic in an expression where Polars would give a wrong value.

- Polars divides by a constant by multiplying with its reciprocal, so `49.0 // 49` is 0 except in a batch of one row.
- Integers and nanosecond timestamps wrap around. The rewritten expression raises an error instead.
- An integer that `when` or `fill_null` merges with floats is rounded. That raises an error too.
- A product of decimals is rounded to the larger of their scales. It gets the sum of their scales instead.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Self

import polars as pl

from rowmill.columns import HIDDEN, DataType
from rowmill.dtypes import (
    MAX_DECIMAL_PRECISION,
    UNITS_PER_SECOND,
    get_bit_width,
    iterate_leaf_types,
    replace_leaf_types,
)
from rowmill.engine.expression_tree import (
    Tree,
    get_function_name,
    is_untyped_function,
    iterate_nodes,
    set_return_type,
    to_expression,
    to_tree,
)

_DIVISIONS = {"TrueDivide", "FloorDivide", "Modulus", "Divide", "RustDivide"}
# The result of these fits in an integer of twice the width.
_WIDENED_OPERATIONS = {"Plus", "Minus", "Multiply", "FloorDivide", "Negate", "Abs", "Diff", "CumSum", "SumHorizontal"}
_WIDENED_OPERATIONS |= {"Sum", "ListExpr.Sum", "ListExpr.Diff", "ArrayExpr.Sum", "RollingExpr.Sum"}
_OVERFLOWING_OPERATIONS = _WIDENED_OPERATIONS | {"Pow.Generic", "Product", "CumProd"}
_CROSS_ROW_OPERATIONS = {"Sum", "Product", "CumSum", "CumProd", "Diff", "RollingExpr.Sum"}
# These choose one of their operands for each row.
_SELECTIONS = {"Ternary", "FillNull", "Coalesce"}
_REWRITTEN_OPERATIONS = _DIVISIONS | _OVERFLOWING_OPERATIONS | _SELECTIONS
# Prefixes the columns that represent `pl.element()` and `pl.field()` while types are resolved.
_BOUND = HIDDEN + "bound_"

type _Term = str | int | tuple[str, _Term, _Term]


def rewrite_arithmetic(expression: pl.Expr, schema: pl.Schema, *, check_row_overflow: bool = True) -> list[pl.Expr]:
    """Return expressions with the same output columns as `expression`, or just `expression` if it needs no change.

    Args:
        expression: Its selectors are lists of names, as `Checked` makes them.
        schema: The columns that it reads.
        check_row_overflow: False leaves the overflow checks out of the parts that work on single rows.
    """
    tree = to_tree(expression)
    if not any(map(_get_operation, iterate_nodes(tree))):
        return [expression]
    rewriter = _Rewriter(schema, check_row_overflow)
    trees = rewriter.expand_selectors(tree)
    if trees != [tree] and rewriter.resolve_schema(trees) != rewriter.resolve_schema([tree]):
        trees = [tree]
    rewritten = rewriter.rewrite(trees)
    return [expression] if rewritten == trees else list(map(to_expression, rewritten))


@dataclass(frozen=True)
class IntegerPolynomial:
    """Sums and products of Int64 columns and integers. The columns' extremes can rule out an overflow cheaply."""

    # A column's name, a constant, or an operator's name with its two operands.
    term: _Term

    @classmethod
    def parse(cls, expression: pl.Expr, schema: pl.Schema) -> Self | None:
        term = _parse_term(to_tree(expression.meta.undo_aliases()), schema)
        return None if term is None else cls(term)

    def cannot_overflow(self, rows: pl.DataFrame) -> bool:
        return _bound_magnitude(self.term, rows) < 2**63


def _parse_term(node: Tree, schema: pl.Schema) -> _Term | None:
    match node:
        case {"Column": str(name)} if schema[name] == pl.Int64:
            return name
        case {"Literal": {"Dyn": {"Int": _}}}:
            return int(pl.select(to_expression(node)).item())
        case {"BinaryExpr": {"left": left, "op": "Plus" | "Minus" | "Multiply" as name, "right": right}}:
            left_term = _parse_term(left, schema)
            right_term = _parse_term(right, schema)
            return None if left_term is None or right_term is None else (name, left_term, right_term)
    return None


def _bound_magnitude(term: _Term, rows: pl.DataFrame) -> int:
    """Return an upper bound of at least 1, so that it also bounds every operand."""
    if isinstance(term, tuple):
        name, left, right = term
        bounds = [_bound_magnitude(left, rows), _bound_magnitude(right, rows)]
        return math.prod(bounds) if name == "Multiply" else sum(bounds)
    extremes = [term] if isinstance(term, int) else [rows[term].min(), rows[term].max()]
    return max([1, *(abs(extreme) for extreme in extremes if isinstance(extreme, int))])


@dataclass(frozen=True)
class _Operation:
    name: str
    operands: Sequence[Tree]
    # Returns the node with other operands.
    rebuild: Callable[[Sequence[Tree]], Tree]

    def apply_to(self, operands: Sequence[pl.Expr]) -> pl.Expr:
        """Return the operation on `operands`, and on its own further operands, such as the `n` of `diff`."""
        return to_expression(self.rebuild([*map(to_tree, operands), *self.operands[len(operands) :]]))


def _get_operation(node: dict[str, Any]) -> _Operation | None:
    match node:
        case {"BinaryExpr": {"left": left, "op": str(name), "right": right}}:
            operation = _Operation(
                name, [left, right], lambda new: {"BinaryExpr": {"left": new[0], "op": name, "right": new[1]}}
            )
        case {"Function": {"input": operands, "function": function} as call}:
            name = get_function_name(function)
            operation = _Operation(name, operands, lambda new: {"Function": call | {"input": list(new)}})
        case {"Ternary": dict(parts)}:
            operands = list(parts.values())
            operation = _Operation("Ternary", operands, lambda new: {"Ternary": dict(zip(parts, new, strict=True))})
        case {"Agg": {"Sum": operand}}:
            operation = _Operation("Sum", [operand], lambda new: {"Agg": {"Sum": new[0]}})
        case _:
            return None
    return operation if operation.name in _REWRITTEN_OPERATIONS else None


@dataclass(frozen=True)
class _Rewriter:
    schema: pl.Schema
    check_row_overflow: bool
    check_overflow: bool = True
    # Whether the tree is the argument of `list.eval` or of a similar function.
    is_nested_scope: bool = False

    def resolve_schema(self, trees: Sequence[Tree]) -> pl.Schema | None:
        """Return the output columns of `trees`, or None if they have no meaning outside their parent."""
        with suppress(pl.exceptions.PolarsError):
            expressions = [to_expression(_bind_names(tree) if self.is_nested_scope else tree) for tree in trees]
            return pl.LazyFrame(schema=self.schema).select(expressions).collect_schema()
        return None

    def resolve_type(self, tree: Tree) -> pl.DataType:
        """Return Null unless `tree` gives exactly one column."""
        schema = self.resolve_schema([tree])
        return schema.dtypes()[0] if schema and len(schema) == 1 else pl.Null()

    def expand_selectors(self, node: Tree) -> list[Tree]:
        """Return one tree for each column that the selectors in `node` choose, since the columns' types may differ."""
        match node:
            case {"Selector": {"ByName": {"names": [_, *_] as names}}}:
                return [{"Column": name} for name in names]
            case {"Function": {"input": _} as call} | {"AnonymousFunction": {"input": _} as call} if (
                len(self.resolve_schema([node]) or ()) == 1
            ):
                # A function such as sum_horizontal takes all the columns as its arguments.
                inputs = [tree for argument in call["input"] for tree in self.expand_selectors(argument)]
                return [{next(iter(node)): call | {"input": inputs}}]
            case dict() if "Literal" not in node:
                return [dict(zip(node, values, strict=True)) for values in self.expand_selectors(list(node.values()))]
            case list():
                expansions = [self.expand_selectors(child) for child in node]
                count = max(map(len, expansions), default=1)
                return [[trees[index % len(trees)] for trees in expansions] for index in range(count)]
        return [node]

    def rewrite(self, node: Tree) -> Tree:
        if isinstance(node, list):
            return [self.rewrite(child) for child in node]
        if not isinstance(node, dict) or "Literal" in node:
            return node
        if "evaluation" in node:
            evaluation = self._enter_scope(node).rewrite(node["evaluation"])
            return node | {"expr": self.rewrite(node["expr"]), "evaluation": evaluation}
        # In a deserialized expression, Polars would infer the type for each batch by calling it on dummy values.
        if is_untyped_function(node) and (return_type := self.resolve_type(node)) != pl.Null:
            node = set_return_type(node, return_type)
        operation = _get_operation(node)
        if (operation or "Eval" in node or "StructEval" in node) and self._skips_overflow_check(node):
            return replace(self, check_overflow=False).rewrite(node)
        if operation is None:
            return {key: self.rewrite(child) for key, child in node.items()}
        rewritten = replace(operation, operands=[self.rewrite(operand) for operand in operation.operands])
        rebuilt = rewritten.rebuild(rewritten.operands)
        schema = self.resolve_schema([rebuilt])
        # Polars folds a constant exactly, and its type must stay open.
        if not schema or len(schema) > 1 or _is_constant(node):
            return rebuilt
        replacement = self._replace_operation(rewritten, schema.dtypes()[0])
        return rebuilt if replacement is None else to_tree(replacement.alias(schema.names()[0].removeprefix(_BOUND)))

    def _skips_overflow_check(self, node: Tree) -> bool:
        if self.check_row_overflow or not self.check_overflow or self.is_nested_scope:
            return False
        meta = to_expression(node).meta
        return bool(meta.root_names()) and meta.is_row_separable(schema=self.schema)

    def _enter_scope(self, node: Tree) -> _Rewriter:
        dtype = self.resolve_type(node["expr"])
        bound: dict[str, DataType]
        if isinstance(dtype, pl.Struct) and isinstance(node["evaluation"], list):
            bound = {_BOUND + field.name: field.dtype for field in dtype.fields}
        else:
            bound = {_BOUND: dtype.inner if isinstance(dtype, pl.List | pl.Array) else dtype}
        return replace(self, schema=pl.Schema({**self.schema, **bound}), is_nested_scope=True)

    def _replace_operation(self, operation: _Operation, dtype: pl.DataType) -> pl.Expr | None:
        leaf_types = list(iterate_leaf_types(dtype))
        operands = list(map(to_expression, operation.operands))
        if operation.name in _DIVISIONS and any(leaf.is_float() or leaf == pl.Duration for leaf in leaf_types):
            return _divide_by_column(operation, operands, dtype)
        if operation.name in _SELECTIONS:
            return self._check_selection(operation, operands) if dtype == pl.Float64 and self.check_overflow else None
        if operation.name in ("Diff", "ListExpr.Diff"):
            operands = operands[:1]
        types = [self.resolve_type(operand) for operand in operation.operands[: len(operands)]]
        if operation.name == "Multiply" and all(operand_type.is_decimal() for operand_type in types):
            return _multiply_decimals(operands, types)
        if not self._may_overflow(operation):
            return None
        if isinstance(dtype, pl.Datetime | pl.Duration):
            return _check_against_floats(operation, operands, types, dtype) if dtype.time_unit == "ns" else None
        if not leaf_types or not all(leaf.is_integer() for leaf in leaf_types):
            return None
        width = max(map(get_bit_width, leaf_types))
        if width <= 64 and operation.name in _WIDENED_OPERATIONS:
            return _compute_in_wider_type(operation, operands, types, pl.Int64 if width <= 32 else pl.Int128).cast(
                dtype
            )
        return None if dtype.is_nested() else _check_against_floats(operation, operands, types, dtype)

    def _check_selection(self, operation: _Operation, operands: Sequence[pl.Expr]) -> pl.Expr | None:
        types = [pl.Null if _is_constant(operand) else self.resolve_type(operand) for operand in operation.operands]
        may_round = [dtype.is_integer() and get_bit_width(dtype) >= 64 for dtype in types]
        if not any(may_round):
            return None
        pairs = zip(operands, may_round, strict=True)
        return operation.apply_to(
            [_evaluate_once(_cast_to_exact_floats, [operand]) if is_wide else operand for operand, is_wide in pairs]
        )

    def _may_overflow(self, operation: _Operation) -> bool:
        if not self.check_overflow or operation.name not in _OVERFLOWING_OPERATIONS:
            return False
        if operation.name == "Sum":  # ExactSums checks the sums of an aggregate.
            return self.is_nested_scope
        if operation.name == "FloorDivide" and _is_constant(operation.operands[1]):
            return bool(pl.select(to_expression(operation.operands[1]).eq_missing(-1)).to_series().any())
        return True


def _bind_names(node: Tree, keys: tuple[str, ...] = ("Element", "Field")) -> Tree:
    """Replace `pl.element()` and `pl.field()` with columns. `keys` has those that no inner scope rebinds."""
    match node:
        case "Element" if "Element" in keys:
            return {"Column": _BOUND}
        case {"Field": [name]} if "Field" in keys:
            return {"Column": _BOUND + name}
        case {"evaluation": evaluation, "expr": argument}:
            rebound = "Field" if isinstance(evaluation, list) else "Element"
            inner_keys = tuple(key for key in keys if key != rebound)
            return node | {"expr": _bind_names(argument, keys), "evaluation": _bind_names(evaluation, inner_keys)}
        case dict() if "Literal" not in node and "Column" not in node:
            return {key: _bind_names(child, keys) for key, child in node.items()}
        case list():
            return [_bind_names(child, keys) for child in node]
    return node


def _is_constant(node: Tree) -> bool:
    match node:
        case {"BinaryExpr": {"left": left, "right": right}}:
            return _is_constant(left) and _is_constant(right)
        case {"Function": {"input": [operand], "function": "Negate"}}:
            return _is_constant(operand)
    return isinstance(node, dict) and "Literal" in node


def _divide_by_column(operation: _Operation, operands: Sequence[pl.Expr], dtype: pl.DataType) -> pl.Expr:
    """A struct broadcasts the divisor to a full column, and evaluates each operand once."""
    dividend, divisor = (operand.cast(dtype) if dtype.is_float() else operand for operand in operands)
    quotient = operation.apply_to([pl.field("dividend"), pl.field("divisor")])
    pair = pl.struct(dividend=dividend, divisor=divisor)
    return pair.struct.with_fields(quotient=quotient).struct.field("quotient").cast(dtype)


def _multiply_decimals(operands: Sequence[pl.Expr], types: Sequence[pl.DataType]) -> pl.Expr | None:
    scale = sum(dtype.scale for dtype in types if isinstance(dtype, pl.Decimal))
    if scale >= MAX_DECIMAL_PRECISION:
        return None
    return operands[0].cast(pl.Decimal(MAX_DECIMAL_PRECISION, scale)) * operands[1]


def _compute_in_wider_type(
    operation: _Operation, operands: Sequence[pl.Expr], types: Sequence[pl.DataType], wide_type: DataType
) -> pl.Expr:
    def widen_leaf(leaf: DataType) -> DataType:
        return wide_type if leaf.is_integer() else leaf

    pairs = zip(operands, types, strict=True)
    widened = [operand.cast(replace_leaf_types(dtype, widen_leaf)) for operand, dtype in pairs]
    return widened[0] * -1 if operation.name == "Negate" else operation.apply_to(widened)  # Int128 has no negation.


def _check_against_floats(
    operation: _Operation, operands: Sequence[pl.Expr], types: Sequence[pl.DataType], dtype: pl.DataType
) -> pl.Expr:
    """Repeat the operation on floats. A result that has wrapped around differs from that by at least 2^width."""

    def build_check(*values: pl.Expr) -> pl.Expr:
        result = operation.apply_to(values)
        estimate = operation.apply_to([_to_floats(*pair) for pair in zip(values, types, strict=True)])
        width = 64 if dtype.is_temporal() else get_bit_width(dtype)
        error = (_to_floats(result, dtype) - estimate).abs() / 2.0 ** (width - 8)
        # The strict cast raises for an error of 128 or more.
        return pl.when(error.cast(pl.Int8).fill_null(0) >= 0).then(result)

    return build_check(*operands) if operation.name in _CROSS_ROW_OPERATIONS else _evaluate_once(build_check, operands)


def _evaluate_once(build: Callable[..., pl.Expr], operands: Sequence[pl.Expr]) -> pl.Expr:
    """Return `build(*operands)`, which may repeat an operand, without repeating the calls of a Python function."""
    trees = list(map(to_tree, operands))
    if not any("AnonymousFunction" in node for node in iterate_nodes(trees)):
        return build(*operands)
    # A constant stays outside the struct, where its type is open.
    fields = {f"operand_{index}": operands[index] for index, tree in enumerate(trees) if not _is_constant(tree)}
    arguments = [
        operands[index] if _is_constant(tree) else pl.field(f"operand_{index}") for index, tree in enumerate(trees)
    ]
    values = pl.struct(operand.alias(name) for name, operand in fields.items())
    return values.struct.with_fields(result=build(*arguments)).struct.field("result")


def _cast_to_exact_floats(integers: pl.Expr) -> pl.Expr:
    floats = integers.cast(pl.Float64)
    is_rounded = floats.cast(pl.Int128) != integers.cast(pl.Int128)
    # The strict cast raises for 128.
    return floats + (is_rounded.cast(pl.Int16) * 128).cast(pl.Int8)


def _to_floats(values: pl.Expr, dtype: pl.DataType) -> pl.Expr:
    """A temporal value becomes a count of nanoseconds."""
    if isinstance(dtype, pl.Datetime | pl.Duration):
        return values.to_physical().cast(pl.Float64) * (1e9 / UNITS_PER_SECOND[dtype.time_unit])
    if dtype.is_temporal():
        return values.to_physical().cast(pl.Float64) * (86_400e9 if dtype == pl.Date else 1)
    return values.cast(replace_leaf_types(dtype, lambda _: pl.Float64))
