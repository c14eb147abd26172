"""One block of JSON Lines: the types of its fields, and its rows and bad rows."""

import functools
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import polars as pl

from rowmill.columns import DataType
from rowmill.connectors.allowance import allowance
from rowmill.connectors.blocks import numbered, unreadable
from rowmill.connectors.csv_block import NOT_UTF8
from rowmill.connectors.json_limits import (
    MAX_SPARSE_CELLS,
    STRING,
    any_past_a_limit,
    broken_limit,
    count_list_items,
    find_sparse_list_cause,
    may_repeat_keys,
    without_escapes,
)
from rowmill.connectors.json_numbers import find_rounded_integer, may_have_rounded_integers, restore_number_text
from rowmill.connectors.json_views import one_of_each_shape, parse_flat
from rowmill.dtypes import ColumnTypes, count_leaf_fields, infer_json_schema, promote_schemas, replace_floats_with_text
from rowmill.errors import first_line
from rowmill.protocols import Block, Parsed

_PIECE_BYTES = 1 << 15
_MANY_FIELDS = 500
_MIN_SPARSE_KEYS = 32
_CONSTANT = re.compile(rb"(%s)|(NaN|-?Infinity)" % STRING.pattern)
# Polars reads the first half of a surrogate pair, if it stands alone, as a zero byte.
_HALF_PAIR = re.compile(rb"\\u[dD][89abAB]..(?!\\u[dD][c-fC-F])")


@dataclass
class JsonBlock(Block):
    data: bytes = field(repr=False)
    schema: pl.Schema
    size: int = 0
    # False if it is known that no object has a key twice.
    checks_keys: bool = True
    # The text fields in which a JSON number gets a decimal comma.
    decimal_comma_fields: frozenset[str] = frozenset()

    def may_repeat_keys(self) -> bool:
        return b"{" in self.data and may_repeat_keys(self._distinct_lines)

    @functools.cached_property
    def _distinct_lines(self) -> bytes:
        # Polars is so slow at finding types that the kernel pays for itself early.
        return one_of_each_shape(self.data) if allowance.is_spent_by(len(self.data), weight=4) else self.data

    def types(self) -> ColumnTypes:
        """The types of the fields in the lines that are valid."""
        if b"{" not in self.data:
            return {}
        data = self._distinct_lines
        if not any_past_a_limit(data) and (types := _infer(data)) is not None:
            return types
        valid = [line for line in self._lines if b"{" in line and isinstance(_check(line), dict)]
        types = _infer(b"\n".join(valid))
        return infer_json_schema(_DECODER.decode(line.decode()) for line in valid) if types is None else types

    def read(self) -> Parsed:
        if self.checks_keys and self.may_repeat_keys():
            return self._read_line_by_line()
        try:
            rows = parse_flat(self.data, self.schema)
            if rows is None and self.schema and self._is_safe_to_parse():
                rows = restore_number_text(_parse(self.data, self.schema), self.data, _parse, self.decimal_comma_fields)
            if rows is not None and not any(map(may_have_rounded_integers, rows.get_columns())):
                return Parsed(numbered(rows))
        except pl.exceptions.PolarsError:
            pass
        return self._read_line_by_line()

    def _read_line_by_line(self) -> Parsed:
        lines = self._lines
        causes = {place: cause for place, line in enumerate(lines) if (cause := self._fault(line))}
        valid = [place for place in range(len(lines)) if place not in causes]
        rows = self._parse_around_failures(lines, valid, causes) if self.schema else pl.DataFrame()
        rows = numbered(rows, [place for place in valid if place not in causes])
        return Parsed(rows, [unreadable(list(causes), list(causes.values()))] if causes else [])

    def texts(self, places: Sequence[int]) -> Sequence[str]:
        return [self._lines[place].decode(errors="backslashreplace") for place in places]

    def _is_safe_to_parse(self) -> bool:
        if any_past_a_limit(self.data) or _has_half_pair(self.data):
            return False
        return not (_may_expand(self.data, self.schema) and any(map(self._find_sparse_list_cause, self._lines)))

    def _find_sparse_list_cause(self, line: bytes) -> str | None:
        return find_sparse_list_cause(line, self._list_key_count) if self._list_key_count else None

    @functools.cached_property
    def _list_key_count(self) -> int:
        return count_list_keys(self.schema)

    def _fault(self, line: bytes) -> str | None:
        record = _check(line)
        if isinstance(record, str):
            return record
        if cause := self._find_sparse_list_cause(line):
            return cause
        if _has_half_pair(without_escapes(line)):
            return "the record is not valid JSON (half of a surrogate pair stands alone)"
        for name, value in record.items():
            if rounded := find_rounded_integer(value, self.schema.get(name)):
                return f"{name!r} holds {rounded}, which would be rounded since other records have fractions there"
        return None

    @functools.cached_property
    def _lines(self) -> list[bytes]:
        return [line for line in self.data.splitlines() if line.strip()]

    def _parse_around_failures(self, lines: list[bytes], places: list[int], causes: dict[int, str]) -> pl.DataFrame:
        """Python accepts a few things that Polars does not, such as lone surrogates. They are found by halving."""
        try:
            data = b"\n".join([lines[place] for place in places])
            rows = _parse_with_constants(data, self.schema)
            return restore_number_text(rows, data, _parse_with_constants, self.decimal_comma_fields)
        except pl.exceptions.PolarsError as error:
            if len(places) == 1:
                causes[places[0]] = f"the record is not valid JSON ({first_line(error)})"
                return self.schema.to_frame()
        halves = places[: len(places) // 2], places[len(places) // 2 :]
        return pl.concat([self._parse_around_failures(lines, half, causes) for half in halves])


def count_list_keys(schema: Mapping[str, DataType]) -> int:
    """Return the most leaf fields that the objects of one list have, or 0 if they are too few to matter."""
    counts = [0]
    for name, dtype in schema.items():
        if isinstance(dtype, pl.Struct):
            counts.append(count_list_keys(dtype.to_schema()))
        elif isinstance(dtype, pl.List):
            counts.append(count_leaf_fields({name: dtype}))
    return max(counts) if max(counts) >= _MIN_SPARSE_KEYS else 0


def _may_expand(data: bytes, schema: pl.Schema) -> bool:
    key_count = count_list_keys(schema)
    return bool(key_count) and key_count * count_list_items(data) > MAX_SPARSE_CELLS


def _infer(data: bytes) -> ColumnTypes | None:
    """None if Polars cannot tell, or would be slow: its time grows with the lines times the fields."""
    types: ColumnTypes = {}
    start = 0
    try:
        while start < len(data):
            end = data.find(b"\n", start + _PIECE_BYTES) + 1 or len(data)
            piece, start = data[start:end], end
            if not piece.strip():
                continue
            schema = pl.scan_ndjson(b"\n" + piece, infer_schema_length=None).collect_schema()
            if start < len(data) and count_leaf_fields(schema) > _MANY_FIELDS and piece.count(b"\n") > 100:
                return None
            if b"true" in piece or b"false" in piece:  # It takes a mix of numbers and booleans for numbers.
                if _may_expand(piece, schema):
                    return None
                _parse(piece, schema)
            types = types if schema == types else promote_schemas(types, schema)
    except pl.exceptions.PolarsError:
        return None
    return types


def _parse(data: bytes, schema: pl.Schema) -> pl.DataFrame:
    if not data.strip():
        return pl.DataFrame(schema=schema)
    if not data.startswith(b"{"):  # Polars would take some first bytes for the mark of compressed data.
        data = b"\n" + data
    return pl.read_ndjson(data, schema=schema)


def _parse_with_constants(data: bytes, schema: pl.Schema) -> pl.DataFrame:
    """Python's json module writes a bare NaN or Infinity, which Polars refuses. Floats are then read by way of text."""
    if b"NaN" not in data and b"Infinity" not in data:
        return _parse(data, schema)
    quoted = _CONSTANT.sub(lambda found: found[1] or b'"%s"' % found[2], data)
    rows = _parse(quoted, pl.Schema({name: replace_floats_with_text(dtype) for name, dtype in schema.items()}))
    return pl.DataFrame([column.cast(schema[column.name]) for column in rows.get_columns()])


def _has_half_pair(data: bytes | bytearray) -> bool:
    return b"\\" in data and bool(_HALF_PAIR.search(data))


class _RepeatedKeyError(Exception):
    """Parsers disagree on which value counts, and either choice loses the other."""


def _build_object(fields: list[tuple[str, object]]) -> dict[str, object]:
    record = dict(fields)
    if len(record) < len(fields):
        for name, value in fields:
            if repr(value) != repr(record[name]):
                raise _RepeatedKeyError(name)
    return record


_DECODER = json.JSONDecoder(object_pairs_hook=_build_object)


def _check(line: bytes) -> dict[str, object] | str:
    """The line's object, or why it has none."""
    if len(line) > 100 and (cause := broken_limit(line)):
        return cause
    try:
        record = _DECODER.decode(line.decode())
    except UnicodeDecodeError:
        return NOT_UTF8
    except _RepeatedKeyError as error:
        return f"an object has the key {error.args[0]!r} twice, with different values"
    except ValueError as error:
        is_spread = line.strip() in (b"[", b"{")
        advice = '. If records span several lines, give format="json" (--format json)' if is_spread else ""
        return f"the record is not valid JSON ({error}){advice}"
    return record if isinstance(record, dict) else "the record is JSON but not an object"
