"""Parses the types that `types=`, `--types` and `returns=` accept."""

import datetime
import re
from typing import Any

import polars as pl

from rowmill.dtypes.promotion import MAX_DECIMAL_PRECISION
from rowmill.dtypes.text import UNITS_PER_SECOND
from rowmill.errors import JobError, choices

TYPE_NAMES: dict[str, pl.DataType] = {
    "text": pl.String(),
    "str": pl.String(),
    "string": pl.String(),
    "int": pl.Int64(),
    "int32": pl.Int32(),
    "int64": pl.Int64(),
    "float": pl.Float64(),
    "float32": pl.Float32(),
    "float64": pl.Float64(),
    "bool": pl.Boolean(),
    "date": pl.Date(),
    "datetime": pl.Datetime("us"),
    "time": pl.Time(),
    "duration": pl.Duration("us"),
    "bytes": pl.Binary(),
}
_PYTHON_TYPES = (str, bytes, int, float, bool, datetime.date, datetime.datetime, datetime.time)
# Square brackets are accepted too, and parentheses need quoting in a shell.
_PARAMETERIZED_NAME = re.compile(r"(decimal|datetime)\s*(?:\((.*)\)|\[(.*)\])", re.IGNORECASE)
_DECIMAL_USAGE = (
    f"A decimal needs a precision from 1 to {MAX_DECIMAL_PRECISION} and a scale from 0 to the precision, "
    "as in decimal(18,2)."
)
_DATETIME_USAGE = "A datetime takes a unit (ms, us or ns), a time zone or both, as in datetime(ns,Europe/Paris)."


def parse_type(specification: Any) -> pl.DataType:
    """Return the type for a Polars type, a Python type, a name in TYPE_NAMES, `decimal(P,S)` or `datetime(ZONE)`."""
    if isinstance(specification, pl.DataType):
        return specification
    name = specification.__name__ if specification in _PYTHON_TYPES else specification
    if isinstance(name, str):
        return _parse_type_name(name.strip())
    try:
        return pl.Series(dtype=specification).dtype
    except TypeError, ValueError:
        raise JobError(f"{specification!r} is not a type. Give a Polars type, such as pl.Int64.") from None


def _parse_type_name(name: str) -> pl.DataType:
    if name.lower() in TYPE_NAMES:
        return TYPE_NAMES[name.lower()]
    if match := _PARAMETERIZED_NAME.fullmatch(name):
        parameters = [parameter.strip() for parameter in (match[2] or match[3] or "").split(",")]
        parse_parameters = _parse_decimal if match[1].lower() == "decimal" else _parse_datetime
        return parse_parameters(name, parameters)
    if name.lower() == "decimal":
        raise JobError(f"Invalid type {name!r}. {_DECIMAL_USAGE}")
    raise JobError(f"Unknown type {name!r}. {choices(name, [*TYPE_NAMES, 'decimal(P,S)', 'datetime(ZONE)'])}")


def _parse_decimal(name: str, parameters: list[str]) -> pl.Decimal:
    if len(parameters) == 2 and all(re.fullmatch(r"\d\d?", parameter) for parameter in parameters):
        precision, scale = map(int, parameters)
        if max(scale, 1) <= precision <= MAX_DECIMAL_PRECISION:
            return pl.Decimal(precision, scale)
    raise JobError(f"Invalid type {name!r}. {_DECIMAL_USAGE}")


def _parse_datetime(name: str, parameters: list[str]) -> pl.DataType:
    unit: Any = parameters.pop(0) if parameters[0] in UNITS_PER_SECOND else "us"
    if len(parameters) > 1 or "" in parameters:
        raise JobError(f"Invalid type {name!r}. {_DATETIME_USAGE}")
    zone = parameters[0] if parameters else None
    try:
        return pl.Series(dtype=pl.Datetime(unit, "UTC" if zone == "utc" else zone)).dtype
    except pl.exceptions.PolarsError:
        raise JobError(f"Unknown time zone {zone!r} in the type {name!r}. {_DATETIME_USAGE}") from None
