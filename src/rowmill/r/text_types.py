"""The R types of text columns: told from the first rows, once for the run, and then held to."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import polars as pl

from rowmill.dtypes import convert_values, format_as_text, split_into_lists
from rowmill.r.levels import Trained
from rowmill.r.to_r import LARGEST_EXACT, too_large

R_TYPES: dict[str, pl.DataType] = {
    "numeric": pl.Float64(),
    "integer": pl.Int32(),
    "integer64": pl.Int64(),
    "logical": pl.Boolean(),
    "character": pl.String(),
    "factor": pl.Categorical(),
    "ordered": pl.Categorical(),
    "Date": pl.Date(),
    "POSIXct": pl.Datetime("us", "UTC"),
}
# Counted in rows, so that the types do not depend on the batch size. A column with no value yet gets a longer look.
_ROWS_TO_SEE, _MOST_ROWS_TO_SEE = 10_000, 100_000
# Codes that are written in digits: as numbers, they would lose a leading zero or their last digits.
_CODE = r"^(?:[-+]?0\d+|[-+]?\d{17,})$"
_WHOLE = r"^\s*[-+]?\d+\s*$"
_SPELLINGS = {
    "logical": r"^(?:TRUE|FALSE|True|False|true|false)$",
    "Date": r"^\d{4}-\d\d-\d\d$",
    "POSIXct": r"^\d{4}-\d\d-\d\d(?:$|[T ]\d\d:\d\d)",
}
_OTHER_DATE = r"^(?:\d\d?[-/. ](?:\d\d?|\p{L}{3,9})[-/. ]\d{2,4}|\d{4}[-/.]\d\d?[-/.]\d\d?|\p{L}{3,9} \d\d?,? \d{4})\b"
_OTHER_NUMBER = r"^[-+−(]?\p{Sc}?\s?[-+−]?\d[\d.,'’\s]*(?:\p{Sc}|%|\)|-)?$"  # noqa: RUF001


@dataclass(frozen=True)
class Guess:
    r_type: str
    # Why a column that looks like numbers or dates is text.
    doubt: str | None = None


def guess_types(
    names: Sequence[str], frames: Iterator[pl.DataFrame], trained: Mapping[str, Trained]
) -> dict[str, Guess]:
    """Takes only as many of the frames as it needs. Returns nothing if there is no row."""
    seen: dict[str, list[pl.Series]] = {name: [] for name in names}
    open_names, rows = list(names), 0
    for frame in frames:
        for name in open_names:
            seen[name].append(frame[name].head(_MOST_ROWS_TO_SEE - rows))
        rows += frame.height
        if rows >= _ROWS_TO_SEE:
            open_names = [name for name in open_names if _values(seen[name], _ROWS_TO_SEE).is_empty()]
        if rows >= _MOST_ROWS_TO_SEE or not open_names:
            break
    guesses = {}
    for name, parts in seen.items() if rows else ():
        values = _values(parts, _ROWS_TO_SEE)
        values = values if len(values) else _values(parts, _MOST_ROWS_TO_SEE)
        guess, known = _guess(values), trained.get(name)
        # Numbers that are not the model's levels are for the function to turn into them, as with cut().
        if known:
            are_levels = guess.r_type == "character" or 2 * values.is_in(known.levels).sum() >= len(values)
            guess = Guess("factor" if known.needs_factor else "character") if are_levels else guess
        guesses[name] = guess
    return guesses


def _values(parts: list[pl.Series], rows: int) -> pl.Series:
    """Those of the first rows that are not missing."""
    parts[:1] = [pl.concat(parts)]
    del parts[1:]
    values = parts[0].head(rows)
    values = (values.explode(empty_as_null=False) if values.dtype == pl.List else values).str.strip_chars()
    return values.filter((values != "") & (values != "NA"))


def _guess(values: pl.Series) -> Guess:
    if values.is_empty():
        return Guess("numeric")
    numbers = values.cast(pl.Float64, strict=False)
    if not numbers.has_nulls() and numbers.is_finite().any():
        is_code = values.str.contains(_CODE) | _is_rounded(values, numbers)
        if not is_code.any():
            return Guess("numeric")
        return Guess("character", f"as a number, {values.filter(is_code)[0]!r} would lose digits")
    for r_type, spelling in _SPELLINGS.items():
        if values.str.contains(spelling).all() and convert_values(values, R_TYPES[r_type])[1] is None:
            return Guess(r_type)
    return Guess("character", _doubt(values, numbers))


def _doubt(values: pl.Series, numbers: pl.Series) -> str | None:
    is_date = values.str.contains(_OTHER_DATE)
    if 2 * is_date.sum() > len(values):
        odd = values.filter(convert_values(values, R_TYPES["POSIXct"])[0].is_null()).append(values)[0]
        return f"{odd[:40]!r} is not a date as year-month-day. For another spelling, use read's types= and date_format="
    if numbers.has_nulls() and 2 * (numbers.is_not_null() | values.str.contains(_OTHER_NUMBER)).sum() > len(values):
        cause = convert_values(values.filter(numbers.is_null()).head(1), pl.Float64())[1]
        return None if cause is None else str(cause[0]).replace(f"column {values.name!r}", "it", 1)
    return None


def _is_rounded(text: pl.Series, numbers: pl.Series) -> pl.Series:
    is_large = (numbers.abs() >= LARGEST_EXACT).fill_null(False)
    return is_large & text.str.contains(_WHOLE) if is_large.any() else is_large


def describe(guesses: Mapping[str, Guess]) -> str:
    by_type: dict[str, list[str]] = {}
    for name, guess in guesses.items():
        by_type.setdefault(guess.r_type, []).append(name)
    return "; ".join(f"{', '.join(names)} as {r_type}" for r_type, names in by_type.items())


def for_r(values: pl.Series, r_type: str) -> tuple[pl.Series, pl.Series | None]:
    """The column as R is to get it, and a cause for each value that does not fit, as `convert` gives them."""
    dtype = R_TYPES[r_type]
    if values.dtype == pl.List:
        items, causes = for_r(values.explode(empty_as_null=False, keep_nulls=False), r_type)
        lengths = values.list.len()
        first_causes = None if causes is None else split_into_lists(causes, lengths).list.drop_nulls().list.first()
        return split_into_lists(items, lengths).alias(values.name), first_causes
    if r_type in ("character", "factor"):
        text = values.replace("", None) if values.dtype == pl.String else format_as_text(values)
        return text.cast(dtype), None
    if values.dtype != pl.String:
        # Packing makes doubles of these too, and refuses what a cast would round.
        keeps_its_own = r_type == "numeric" and values.dtype in (pl.Int64, pl.UInt64, pl.Int128, pl.UInt128, pl.Decimal)
        return (values, None) if keeps_its_own else convert_values(values, dtype)
    converted, causes = convert_values(_without_na(values, values), dtype)
    if causes is not None:
        converted, causes = convert_values(_without_na(values, values.str.strip_chars()), dtype)
    if causes is not None:
        causes += f". R gets this column as {r_type}; to choose, give r_function types= (--r-types)"
    # The conversion leaves a null for an integer that it would round.
    numbers = converted if causes is None else values.str.strip_chars().cast(pl.Float64, strict=False)
    if r_type == "numeric" and (is_rounded := _is_rounded(values, numbers)).any():
        cause = pl.lit(too_large(values.name, "a whole number of over 15 digits"))
        causes = pl.select(pl.when(is_rounded).then(cause).otherwise(causes)).to_series()
    return converted, causes


def _without_na(values: pl.Series, spelled: pl.Series) -> pl.Series:
    is_na = spelled.eq_missing("NA")
    return values.set(is_na, None) if is_na.any() else values
