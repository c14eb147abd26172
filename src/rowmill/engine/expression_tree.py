"""Converts between a Polars expression and its tree of dicts and lists.

The tree is decoded from Polars' binary serialization, because its JSON has null for a NaN or an infinity.
"""

import io
from collections.abc import Iterator
from typing import Any

import msgpack
import polars as pl

from rowmill.engine.expression_functions import serialize_by_reference

Tree = Any
# A serialized Python function starts with an array whose first item is its `return_dtype`, or nil.
_FUNCTION_PREFIX = b"PLPYFN\x94"
_UNTYPED_FUNCTION_PREFIX = _FUNCTION_PREFIX + msgpack.packb(None)


def to_tree(expression: pl.Expr) -> Tree:
    return msgpack.unpackb(serialize_by_reference(expression), strict_map_key=False)


def to_expression(tree: Tree) -> pl.Expr:
    return pl.Expr.deserialize(io.BytesIO(msgpack.packb(tree)), format="binary")


def iterate_nodes(tree: Tree) -> Iterator[dict[str, Any]]:
    """Yield every dict in `tree` that is not part of a literal."""
    if isinstance(tree, dict) and "Literal" not in tree:
        yield tree
        tree = list(tree.values())
    for child in tree if isinstance(tree, list) else ():
        yield from iterate_nodes(child)


def is_untyped_function(node: dict[str, Any]) -> bool:
    """Return whether `node` calls a Python function that has no `return_dtype`."""
    return "AnonymousFunction" in node and node["AnonymousFunction"]["function"].startswith(_UNTYPED_FUNCTION_PREFIX)


def set_return_type(node: dict[str, Any], dtype: pl.DataType) -> Tree:
    """Return `node`, an untyped function, with `dtype` as its `return_dtype`."""
    call = node["AnonymousFunction"]
    packed_type = msgpack.packb(to_tree(pl.col("value").cast(dtype))["Cast"]["dtype"])
    function = _FUNCTION_PREFIX + packed_type + call["function"].removeprefix(_UNTYPED_FUNCTION_PREFIX)
    return {"AnonymousFunction": call | {"function": function}}


def get_function_name(function: Tree) -> str:
    """Return the name of a `Function` node's function, with its namespace, as in "CumSum" and "ListExpr.Sum"."""
    if isinstance(function, str):
        return function
    name, parameters = next(iter(function.items()))
    if name == "RollingExpr":
        parameters = parameters["function"]
    return f"{name}.{get_function_name(parameters)}" if name.endswith("Expr") or name == "Pow" else name
