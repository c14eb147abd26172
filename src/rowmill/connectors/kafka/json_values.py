"""Messages that each hold one JSON object."""

import codecs
import json
from typing import Any

import numpy as np
import polars as pl
import pyarrow.json

from rowmill.columns import DataType, match_name
from rowmill.connectors.blocks import numbered
from rowmill.connectors.json_lines import JsonBlock
from rowmill.connectors.json_numbers import choose_source_types, find_decimal_comma_fields
from rowmill.connectors.json_views import parse_flat
from rowmill.connectors.kafka.messages import EMPTY, Format, around
from rowmill.dtypes import ColumnTypes, infer_json_type, promote_types
from rowmill.protocols import Parsed
from rowmill.streams import InterruptedStreamError

# A tab is as good as a line break between tokens, and as wrong inside a string.
_ONE_LINE = bytes.maketrans(b"\r\n", b"\t\t")


class WiderFieldsError(InterruptedStreamError):
    """A stream is to go on from its last commit with these fields."""

    def __init__(self, message: str, fields: ColumnTypes | None = None) -> None:
        super().__init__(message)
        self.fields = fields or {}


class JsonValues(Format):
    def declared(self) -> ColumnTypes | None:
        options = self.options
        return {} if options.follow and options.names and set(options.names) <= set(options.types) else None

    def survey(self, values: list[bytes]) -> ColumnTypes:
        return JsonBlock(b"\n".join(_lines(values)), pl.Schema()).types()

    def settle(self, found: ColumnTypes, *, open_ended: bool) -> ColumnTypes:
        options = self.options
        fields = choose_source_types({name: found.get(name, pl.Null) for name in options.names or found}, options)
        if not open_ended:
            return fields
        metadata = [f"_{fact}" for fact in options.metadata]
        for given, wanted in options.types.items():
            name = match_name(given, [*fields, *metadata]) or given
            if name in fields or not (options.names or name in metadata):
                fields[name] = _leading_to(wanted, fields.get(name, pl.Null))
        return fields

    def parse(self, values: list[bytes], fields: ColumnTypes) -> Parsed:
        if (rows := _parse_strictly(values, fields)) is not None:
            return Parsed(numbered(rows))
        lines = _lines(values)
        data = b"\n".join(lines)
        found = JsonBlock(data, pl.Schema()).types()
        # Text holds any value, and `types=` then converts it or finds it bad.
        given, typed = fields, {match_name(name, fields) for name in self.options.types}
        fields = {
            name: dtype if name not in typed or _holds(dtype, found.get(name, pl.Null)) else pl.String
            for name, dtype in fields.items()
        }
        if not self._misfit(found, fields):
            parsed = self._read_block(data, fields)
            if parsed.records == len(lines):
                return parsed
        causes = {place: cause for place, line in enumerate(lines) if (cause := self._fault(line, fields))}
        self._ask_to_widen([lines[place] for place in causes], fields, given)
        places = [place for place in range(len(lines)) if place not in causes]
        parsed = self._read_block(b"\n".join([lines[place] for place in places]), fields)
        return around(parsed, places, causes)

    def _read_block(self, data: bytes, fields: ColumnTypes) -> Parsed:
        decimal_comma_fields = find_decimal_comma_fields(fields, self.options)
        return JsonBlock(data, pl.Schema(fields), decimal_comma_fields=decimal_comma_fields).read()

    def _ask_to_widen(self, misfits: list[bytes], fields: ColumnTypes, stored: ColumnTypes) -> None:
        """Raises if wider types would hold some of the messages. The earliest message decides, at any block size."""
        wider = dict(fields)
        for line in misfits:
            found = _types_in(line)
            trial = {name: _widened(dtype, found.get(name, pl.Null)) for name, dtype in wider.items()}
            if trial != wider and not self._misfit(found, trial) and JsonBlock(line, pl.Schema()).types():
                wider = trial
        if changed := {name: dtype for name, dtype in wider.items() if dtype != fields[name]}:
            told = ", ".join(f"{name!r} is now {dtype}" for name, dtype in changed.items())
            raise WiderFieldsError(f"To hold a message's values, {told}.", stored | changed)

    def _fault(self, line: bytes, fields: ColumnTypes) -> str | None:
        """None also for what is no JSON object, which the parser reports in its own words."""
        return self._misfit(_types_in(line), fields) if line.strip() else EMPTY

    def _misfit(self, found: ColumnTypes, fields: ColumnTypes) -> str | None:
        for name, dtype in found.items():
            if name not in fields and not self.options.names:
                return (
                    f"the field {name!r} was not in the messages that the columns were taken from. "
                    "To add it, give it a type in types= (--types). To pass over such fields, give names= (--names)"
                )
            if name in fields and not _holds(fields[name], dtype):
                return (
                    f"the field {name!r} is {dtype} here, but {fields[name]} in the messages that the columns were "
                    "taken from. Give it a type that holds both in types= (--types)"
                )
        return None


def as_json(dtype: DataType) -> Any:
    """A type that JSON values can have, for a checkpoint."""
    if isinstance(dtype, pl.Struct):
        return [[field.name, as_json(field.dtype)] for field in dtype.fields]
    return {"list": as_json(dtype.inner)} if isinstance(dtype, pl.List) else str(dtype)


def from_json(stored: Any) -> DataType:
    if isinstance(stored, list):
        return pl.Struct({name: from_json(dtype) for name, dtype in stored})
    return pl.List(from_json(stored["list"])) if isinstance(stored, dict) else getattr(pl, stored)()


def _parse_strictly(values: list[bytes], fields: ColumnTypes) -> pl.DataFrame | None:
    """The rows, if each message is an object that has only known fields, of just their types.

    The kernel and PyArrow check that as they parse, which is several times as fast as finding the types first.
    """
    if not values or not fields or not all(map(_is_simple, fields.values())):
        return None
    data, schema = b"\n".join(values), pl.Schema(fields)
    text = np.frombuffer(data, np.uint8)
    breaks = np.flatnonzero(text == ord("\n"))
    # Only between two objects can a line break stand between } and {. So each message has one object or more.
    if len(breaks) != len(values) - 1 or not (data.startswith(b"{") and data.endswith(b"}")):
        return None
    if (text[breaks - 1] != ord("}")).any() or (text[breaks + 1] != ord("{")).any():
        return None
    try:
        if (rows := parse_flat(data, schema)) is None:
            rows = _parse_with_arrow(data, schema)
    except pyarrow.ArrowException:
        return None
    return rows if rows.height == len(values) and not any(map(_has_doubtful_floats, rows.get_columns())) else None


def _parse_with_arrow(data: bytes, schema: pl.Schema) -> pl.DataFrame:
    reading = pyarrow.json.ReadOptions(use_threads=False, block_size=len(data) + 1)
    known = schema.to_arrow(compat_level=pl.CompatLevel.oldest())
    parsing = pyarrow.json.ParseOptions(known, unexpected_field_behavior="error")
    return pl.DataFrame(pyarrow.json.read_json(pyarrow.BufferReader(data), reading, parsing))


def _has_doubtful_floats(values: pl.Series) -> bool:
    """A whole number may have been rounded to make a large float, and the two parsers differ on the sign of -0."""
    if isinstance(values.dtype, pl.Struct):
        return any(map(_has_doubtful_floats, values.struct.unnest().get_columns()))
    if isinstance(values.dtype, pl.List):
        return _has_doubtful_floats(values.explode())
    if values.dtype != pl.Float64:
        return False
    numbers = values.to_numpy()
    return bool((np.abs(numbers) >= 2.0**53).any() or np.signbit(numbers[numbers == 0]).any())


def _is_simple(dtype: DataType) -> bool:
    if isinstance(dtype, pl.Struct):
        return bool(dtype.fields) and all(_is_simple(field.dtype) for field in dtype.fields)
    if isinstance(dtype, pl.List):
        return _is_simple(dtype.inner)
    return dtype in (pl.Int64, pl.Float64, pl.Boolean, pl.String, pl.Null)


def _lines(values: list[bytes]) -> list[bytes]:
    data = b"".join(values)
    if b"\n" in data or b"\r" in data or codecs.BOM_UTF8 in data:
        return [value.removeprefix(codecs.BOM_UTF8).translate(_ONE_LINE) for value in values]
    return values


def _types_in(line: bytes) -> ColumnTypes:
    try:
        record = json.loads(line.decode())
        return {name: infer_json_type(value) for name, value in record.items()} if isinstance(record, dict) else {}
    except ValueError, RecursionError:
        return {}


def _widened(column: DataType, values: DataType) -> DataType:
    """Null becomes any type, and a number a wider one. An object gains no fields, which could go on for ever."""
    if isinstance(column, pl.Struct) and isinstance(values, pl.Struct):
        inner = values.to_schema()
        return pl.Struct({field.name: _widened(field.dtype, inner.get(field.name, pl.Null)) for field in column.fields})
    if isinstance(column, pl.List) and isinstance(values, pl.List):
        return pl.List(_widened(column.inner, values.inner))
    return (
        promote_types(column, values) if column == pl.Null or (column.is_numeric() and values.is_numeric()) else column
    )


def _holds(column: DataType, values: DataType) -> bool:
    return promote_types(column, values) == column


def _leading_to(wanted: pl.DataType, found: DataType) -> DataType:
    """The type in which to read a field that `types=` will convert. It spares most blocks the way through text."""
    if wanted.is_float() and found in (pl.Null, pl.Int64):
        return pl.Float64
    if found == pl.Null and (wanted.is_integer() or wanted == pl.Boolean):
        return pl.Int64 if wanted.is_integer() else pl.Boolean
    return pl.String if found == pl.Null else found
