"""Matches a job's columns with a key map's, and finds the types of a new map."""

from collections.abc import Mapping, Sequence

import polars as pl

from rowmill.columns import Columns, match_name
from rowmill.dtypes import find_conflicts, promote_types
from rowmill.engine.expression_checks import TYPES_ADVICE
from rowmill.errors import JobError
from rowmill.keys.table import Layout
from rowmill.storage.frames import mappable


def new_layout(
    key: Sequence[str], value: Mapping[str, pl.DataType | None], columns: Columns, amounts: Sequence[float | None]
) -> Layout:
    """`amounts` has the constant, or None, of each `add` that the job makes on the map."""
    if not key:
        raise JobError("The map is new, so it needs key=.")
    schema = pl.Schema({name: columns.schema[name] for name in columns.find_all(key)})
    names = tuple(schema)
    constants = [pl.Series([amount]).dtype for amount in amounts if amount is not None]
    for name, declared in value.items():
        found = match_name(name, columns.schema)
        if declared is None and not constants and found is None:
            raise JobError(
                f"The map is new and the rows have no column {name!r} yet, so its type is unknown. "
                f"Give it, as in value={{{name!r}: int}}."
            )
        dtype = declared or (
            max(constants, key=lambda kind: kind.is_float()) if constants else columns.schema[str(found)]
        )
        if amounts and declared is None and dtype.is_numeric():  # Sums outgrow the type of what is added.
            dtype = pl.Int64() if dtype.is_integer() else pl.Float64()
        schema[name] = dtype
    if unknown := [name for name, dtype in schema.items() if dtype == pl.Null]:
        raise JobError(f"The map is new and {unknown[0]!r} holds only nulls, so its type is unknown. {TYPES_ADVICE}")
    untyped = [name for name in schema if match_name(name, columns.untyped) and not value.get(name)]
    return Layout(schema, names, frozenset(name for name in untyped if schema[name] == pl.String))


def pair_up(given: Sequence[str], stored: Sequence[str], what: str, *, may_be_fewer: bool = False) -> dict[str, str]:
    """The given name for each of the map's own. Names that the map does not have stand for its columns in order."""
    matched = {own: name for name in given if (own := match_name(name, stored))}
    if len(matched) == len(given) and (may_be_fewer or len(given) == len(stored)):
        return {own: matched[own] for own in stored if own in matched} if given else {own: own for own in stored}
    if not given:
        return {own: own for own in stored}
    if len(given) != len(stored):
        raise JobError(f"The map's {what} is {list(stored)}, and {list(given)} does not match it.")
    return dict(zip(stored, given, strict=True))


def check_types(names: Mapping[str, str], columns: Columns, layout: Layout, *, is_stored: bool) -> None:
    """Columns that will be stored must fit the map's types. Those that are only compared must be of the same kind."""
    for own, name in names.items():
        given, held = columns.schema[name], layout.schema[own]
        if not (_fits(given, held) if is_stored else not find_conflicts(given, held)):
            advice = TYPES_ADVICE if name in columns.untyped else f"Cast it with pl.col({name!r}).cast()."
            raise JobError(f"Column {name!r} is {given}, but the map holds {held}. {advice}")


def check_arithmetic(
    action: str, amount: float | None, names: Mapping[str, str], columns: Columns, layout: Layout
) -> None:
    if not names:
        raise JobError(f"{action} needs a map with value=, and this one is a set.")
    for own, name in names.items():
        held = layout.schema[own]
        if amount is None and name in columns.untyped:
            raise JobError(f"Column {name!r} is text, as it was read, so '9' would rank above '10'. {TYPES_ADVICE}")
        is_number = held.is_float() or (held.is_integer() and _fits(held, pl.Int64()))
        if (action == "add" and not is_number) or mappable(held) != held or held.is_nested():
            raise JobError(f"{action} cannot work on {own!r}, which is {held}.")
        if isinstance(amount, float) and not held.is_float():
            raise JobError(f"The map holds whole numbers in {own!r}, so {amount} cannot be added.")


def _fits(given: pl.DataType, held: pl.DataType) -> bool:
    """Return whether `held` is the promoted type. A value that it still cannot hold ends the push."""
    return promote_types(given, held) == held and not find_conflicts(given, held)
