"""Checks on a user's expression that Polars does not make."""

from typing import Any

import polars as pl

from rowmill.columns import Columns
from rowmill.engine.expression_tree import Tree, get_function_name, iterate_nodes, to_expression, to_tree
from rowmill.errors import JobError, first_line

TYPES_ADVICE = "Give it a type with read(..., types=) or .cast()."
# Operations that Polars allows on text but that mean something else there: "9" ranks above "10", and + joins.
_OPERATORS = {"Plus", "Lt", "LtEq", "Gt", "GtEq"}
_FUNCTIONS = {"MaxHorizontal", "MinHorizontal", "SumHorizontal", "IsBetween", "Max", "Min", "Sum", "ArgMax", "ArgMin"}
# After these, the first argument is still the text that it was.
_KEEP_TEXT = {"FillNull", "DropNulls", "Coalesce", "Unique"}
# The list functions that rank or add the items, and those that give some of the items unchanged.
_LIST_ARITHMETIC = {"Max", "Min", "Sum", "Mean", "Median", "Std", "Var", "ArgMax", "ArgMin", "Sort", "Diff"}
_LIST_SELECTIONS = {"Get", "Gather", "GatherEvery", "Slice", "Shift", "DropNulls", "Unique", "Reverse", "Sample"}


class Checked:
    """An expression that fits the columns.

    In `expression`, names have the columns' own letter case, and selectors are lists of names, so that it gives the
    same on a frame that also has hidden columns.
    """

    def __init__(self, expression: pl.Expr, columns: Columns) -> None:
        self._columns, self._empty = columns, columns.schema.to_frame()
        self._reads: dict[str, None] = {}
        self._untyped = columns.untyped | columns.untyped_lists
        try:
            given = to_tree(expression)
            self._tree = self._resolved(given)
            self.expression = expression if self._tree == given else to_expression(self._tree)
            self._refuse_text_as_number(self._tree, None)
            self.types = self._empty.select(self.expression).schema
        except pl.exceptions.PolarsError as error:
            text = [name for name in self._reads if name in self._untyped]
            advice = f" Column {text[0]!r} is text, as it was read. {TYPES_ADVICE}" if text else ""
            raise JobError(f"{first_line(error).rstrip('.')}.{advice}") from error

    @property
    def reads(self) -> list[str]:
        return list(self._reads)

    @property
    def is_untyped(self) -> bool:
        """Whether it gives text as it was read."""
        return bool(self._find_untyped_column(self._tree, None))

    @property
    def operations(self) -> set[str]:
        """Its functions and aggregations, by Polars' inner names."""
        return {name for node in iterate_nodes(self._tree) for name in _operations(node)}

    @property
    def outermost(self) -> str | None:
        """The aggregation that it ends in, if any."""
        node = self._tree
        while isinstance(node, dict) and "Alias" in node:
            node = node["Alias"][0]
        return next(iter(node["Agg"])) if isinstance(node, dict) and "Agg" in node else None

    def _resolved(self, node: Tree) -> Tree:
        if isinstance(node, list):
            return [self._resolved(child) for child in node]
        if not isinstance(node, dict) or "Literal" in node:
            return node
        if node.get("Column"):  # Inside a list, the name is empty.
            self._reads[name := self._columns.find(node["Column"])] = None
            return {"Column": name}
        if "Selector" in node:
            given = node["Selector"].get("ByName", {}) if isinstance(node["Selector"], dict) else {}
            names = self._columns.find_all(given["names"]) if given.get("strict") else self._selected(node)
            self._reads |= dict.fromkeys(names)
            return {"Selector": {"ByName": {"names": names, "strict": True}}}
        return {
            key: child if key == "evaluation" and "variant" in node else self._resolved(child)
            for key, child in node.items()
        }

    def _selected(self, selector: Tree) -> list[str]:
        return self._empty.select(to_expression(selector)).columns

    def _refuse_text_as_number(self, node: Tree, element: str | None) -> None:
        """`element` is the untyped column whose items `pl.element()` gives, if any."""
        if isinstance(node, dict) and "Literal" not in node:
            names = [self._find_untyped_column(operand, element) for operand in _ambiguous_operands(node)]
            if names and all(names):
                text_type = "pl.List(pl.String)" if names[0] in self._columns.untyped_lists else "pl.String"
                raise JobError(
                    f"Column {names[0]!r} is text, as it was read, so '9' would rank above '10' and + would join. "
                    f"{TYPES_ADVICE} If text is what you mean, cast it to {text_type}."
                )
            for key, child in node.items():
                is_scope = key == "evaluation" and not isinstance(child, list)
                self._refuse_text_as_number(
                    child, self._find_untyped_column(node["expr"], element) if is_scope else element
                )
        for child in node if isinstance(node, list) else ():
            self._refuse_text_as_number(child, element)

    def _find_untyped_column(self, node: Tree, element: str | None) -> str | None:
        """Return the untyped column whose values, or whose lists' items, the node gives."""
        match node:
            case "Element":
                return element
            case {"Column": name}:
                return name if name in self._untyped else None
            case {"Selector": {"ByName": {"names": [name, *_] as names}}}:
                return name if self._untyped.issuperset(names) else None
            case {"Alias": [inner, _]} | {"Filter": {"input": inner}} | {"Explode": {"input": inner}}:
                return self._find_untyped_column(inner, element)
            case {"Eval": {"expr": inner, "evaluation": evaluation}}:
                return self._find_untyped_column(evaluation, self._find_untyped_column(inner, element))
            case {"Function": {"input": [inner, *_]} as call} if (
                _KEEP_TEXT & set(_operations(call)) or _get_list_function(call) in _LIST_SELECTIONS
            ):
                return self._find_untyped_column(inner, element)
        return None


def _get_list_function(call: dict[str, Any]) -> str | None:
    namespace, _, name = get_function_name(call["function"]).partition(".")
    return name if namespace == "ListExpr" else None


def _operations(node: dict[str, Any]) -> list[str]:
    """The names under which a node is a function or an aggregation."""
    function = node.get("function", node.get("Agg", {}))
    function = function.get("Boolean", function) if isinstance(function, dict) else function
    return [function] if isinstance(function, str) else list(function) if isinstance(function, dict) else []


def _ambiguous_operands(node: dict[str, Any]) -> list[Tree]:
    """The operands of a node that could rank or add text."""
    if isinstance(node.get("op"), str) and node["op"] in _OPERATORS and "left" in node:
        return [node["left"], node["right"]]
    if "Function" in node and _get_list_function(node["Function"]) in _LIST_ARITHMETIC:
        return list(node["Function"]["input"][:1])
    if not _FUNCTIONS & set(_operations(node)):
        return []
    if "Agg" not in node:
        return list(node["input"])
    return [one.get("input", one) if isinstance(one, dict) else one for one in node["Agg"].values()]
