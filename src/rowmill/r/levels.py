"""Factor levels: those that the loaded models record, and those of `levels=`. models.R applies them in `predict`."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import polars as pl

from rowmill.dtypes import format_as_text
from rowmill.errors import JobError
from rowmill.r.from_r import text_of


@dataclass(frozen=True)
class Trained:
    """What the models know of one predictor."""

    levels: Sequence[str]
    # Most models take text as well, and match it to their levels.
    needs_factor: bool


def trained_predictors(found: list[Any]) -> dict[str, Trained]:
    """From the answer of models.R's `model_levels`. A name on which two models disagree is left out."""
    known: dict[str, Trained] = {}
    disputed = set()
    for name, levels, needs_factor in found:
        name, levels = text_of(name).item(), text_of(levels).drop_nulls().to_list()
        before = known.get(name, Trained(levels, needs_factor=False))
        if before.levels != levels:
            disputed.add(name)
        known[name] = Trained(levels, before.needs_factor or bool(needs_factor[0]))
    return {name: trained for name, trained in known.items() if name not in disputed}


def parse_levels(levels: Mapping[str, Iterable[Any]] | None) -> tuple[tuple[str, tuple[str, ...]], ...]:
    """The argument `levels=` as pairs of a column name and its labels."""
    if levels is None:
        return ()
    if not isinstance(levels, Mapping):
        raise JobError('levels= maps column names to lists of levels, as in levels={"kind": ["ship", "bus"]}.')
    return tuple((column, _parse_labels(column, values)) for column, values in levels.items())


def _parse_labels(column: str, values: Iterable[Any]) -> tuple[str, ...]:
    is_ordered_collection = isinstance(values, Iterable) and not isinstance(values, str | bytes | set | frozenset)
    items = list(values) if is_ordered_collection else []
    if not items or not all(isinstance(item, str | Real) for item in items):
        raise JobError(f"levels= needs a list of text or numbers for column {column!r}, not {values!r}.")
    labels = tuple(item if isinstance(item, str) else _to_labels(pl.Series([item])).item() for item in items)
    if len(set(labels)) < len(labels):
        raise JobError(f"levels= has a duplicate level for column {column!r}: {list(labels)}.")
    return labels


def _to_labels(values: pl.Series) -> pl.Series:
    """Values as R spells them in a factor's levels."""
    labels = format_as_text(values)
    if values.dtype == pl.Boolean:
        return labels.str.to_uppercase()
    return labels.str.strip_suffix(".0") if values.dtype.is_float() else labels


def apply_declared_levels(
    values: pl.Series, levels: Sequence[str], *, is_untyped_text: bool
) -> tuple[pl.Series, pl.Series | None]:
    """The values as an Enum of `levels`, and a cause for each that is not one of them."""
    labels = _to_labels(values)
    if is_untyped_text:  # As read.csv reads them.
        labels = labels.fill_null("") if "" in levels else labels
        labels = labels.replace([label for label in ("", "NA") if label not in levels], None)
    factor = labels.cast(pl.Enum(levels), strict=False)
    if factor.null_count() == labels.null_count():
        return factor, None
    cause = pl.lit(f"column {values.name!r} holds '") + pl.lit(labels).str.head(80) + "', which is not in levels="
    return factor, pl.select(pl.when(factor.is_null()).then(cause)).to_series()


def with_levels(values: pl.Series, levels: Sequence[str]) -> pl.Series:
    """Other values become further levels, and it is for the function or its model to refuse them."""
    text = values.cast(pl.String)
    factor = text.cast(pl.Enum(levels), strict=False)
    if factor.null_count() == text.null_count():
        return factor
    return text.cast(pl.Enum([*levels, *text.filter(factor.is_null()).drop_nulls().unique().sort()]))
