"""The lossless cast. Each value either reaches the target type unchanged or is reported as lost."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, NamedTuple

import polars as pl

from rowmill.columns import DataType, set_columns
from rowmill.dtypes.causes import describe_losses
from rowmill.dtypes.geometry import is_geometry
from rowmill.dtypes.json_text import decode_json_values, format_json_leaves, split_json_arrays, write_decimal_commas
from rowmill.dtypes.nested import (
    build_structs,
    flatten_lists,
    get_fields,
    get_item_type,
    make_nulls,
    set_nulls,
    split_into_lists,
)
from rowmill.dtypes.parsing import MAX_EXACT_FLOAT_INTEGER, TextFormat, parse_integral_numbers, parse_text
from rowmill.dtypes.promotion import is_text, promote_schemas, promote_types, resolve_naive_as_utc
from rowmill.dtypes.text import UNITS_PER_SECOND, format_as_text
from rowmill.errors import InputError

_ListType = pl.List | pl.Array | pl.Map
_SECONDS_PER_YEAR = 365 * 86_400
# A JSON array in which Polars' decoder alters no number: at most 15 digits before a point, and a short exponent.
_PLAIN_FLOAT_ARRAY = r"^\[(\s*-?[0-9]{1,15}(\.[0-9]+)?([eE][-+]?[0-9]{1,2})?\s*[,\]])*\]?$"
_PLAIN_INTEGER_ARRAY = r"^\[(\s*-?[0-9]{1,18}\s*[,\]])*\]?$"


class CastResult(NamedTuple):
    # Null where a value is lost.
    values: pl.Series
    # Which values the type cannot hold. None if it holds all.
    lost: pl.Series | None


def cast_losslessly(values: pl.Series, dtype: DataType, *, declared: bool = False) -> CastResult:
    """Cast `values` to `dtype`, and report each value that would change.

    Any value can become text. Struct fields are matched by name. A timestamp with no time zone is taken as UTC.

    Args:
        values: The column to cast.
        dtype: The target type.
        declared: Whether the user named `dtype`. Text is then parsed, a fraction is rounded to the nearest float,
            and a timestamp with no time zone is local time in the zone of `dtype`.
    """
    return _Caster(declared).cast(values, dtype)


def convert_values(
    values: pl.Series, dtype: DataType, *, decimal_comma: bool = False, date_format: str | None = None
) -> tuple[pl.Series, pl.Series | None]:
    """Cast `values` to a type that the user declared. Spaces around text are ignored, and empty text is null.

    Return the result and a cause for each lost value: null for the other values, and None if no value is lost.
    """
    converted, lost = _Caster(True, TextFormat(decimal_comma, date_format)).cast(values, dtype)
    return converted, None if lost is None else describe_losses(values, lost, converted.dtype)


def cast_columns(rows: pl.DataFrame, schema: Mapping[str, DataType]) -> tuple[pl.DataFrame, pl.Series | None]:
    """Cast the columns that `schema` names. Return the rows and, if a value is lost, the first cause for each row."""
    columns = []
    causes = []
    for values in rows.get_columns():
        if values.dtype != (dtype := schema.get(values.name, values.dtype)):
            converted, lost = cast_losslessly(values, dtype)
            columns.append(converted)
            if lost is not None:
                causes.append(describe_losses(values, lost, converted.dtype, is_promoted=True))
    if not columns:
        return rows, None
    return set_columns(rows, columns), pl.select(pl.coalesce(causes)).to_series() if causes else None


def cast_columns_or_raise(rows: pl.DataFrame, schema: Mapping[str, DataType]) -> pl.DataFrame:
    """Like `cast_columns`, for rows that cannot be rejected. Raise InputError if a value is lost."""
    rows, causes = cast_columns(rows, schema)
    if causes is not None:
        cause = causes.drop_nulls()[0]
        raise InputError(f"{cause[0].upper()}{cause[1:]}.")
    return rows


def choose_lossless_type(
    dtypes: Iterable[DataType], read_values: Callable[[DataType], Iterable[pl.Series]]
) -> DataType:
    """Return the promoted type, or String if a cast to it loses a value. This is for rows that cannot be rejected.

    `read_values` yields the values that have one of `dtypes`, in batches. It is called only if they need a cast.
    """
    distinct = list(dict.fromkeys(dtypes))
    promoted = reduce(lambda first, second: promote_types(first, second, resolve_naive_as_utc), distinct)
    for dtype in distinct:
        needs_check = promoted not in (dtype, pl.String) and dtype != pl.Null
        if needs_check and any(cast_losslessly(values, promoted).lost is not None for values in read_values(dtype)):
            return pl.String()
    return promoted


def concat_losslessly(frames: Sequence[pl.DataFrame]) -> pl.DataFrame:
    """Concatenate frames by column name, in promoted types. Raise InputError if a value is lost."""
    with suppress(pl.exceptions.SchemaError):  # Polars raises it if the types differ.
        return pl.concat(frames, how="diagonal")
    schema: Mapping[str, DataType] = {}
    for frame in frames:
        schema = promote_schemas(schema, frame.schema)
    return pl.concat([cast_columns_or_raise(frame, schema) for frame in frames], how="diagonal")


@dataclass(frozen=True)
class _Caster:
    declared: bool
    text_format: TextFormat = field(default_factory=TextFormat)

    def cast(self, values: pl.Series, target: DataType) -> CastResult:
        if values.dtype == target:
            return CastResult(values, None)
        dtype = target if isinstance(target, pl.DataType) else pl.Series(dtype=target).dtype
        if values.null_count() == len(values):
            return CastResult(make_nulls(dtype, len(values), values.name), None)
        if is_text(values.dtype) and self.declared and dtype != pl.Null:
            converted, values = self._parse(values.cast(pl.String), dtype)
        elif isinstance(values.dtype, pl.Struct) and isinstance(dtype, pl.Struct):
            converted = self._cast_structs(values, dtype)
        elif isinstance(values.dtype, _ListType) and isinstance(dtype, _ListType):
            items, lengths = flatten_lists(values)
            converted = _assemble_lists(self.cast(items, get_item_type(dtype)), lengths, dtype)
        else:
            converted = self._cast_scalars(values, dtype)
        return _report_nulls(converted.alias(values.name), values)

    def _cast_structs(self, structs: pl.Series, dtype: pl.Struct) -> pl.Series:
        """A field that `dtype` lacks is cast to Null, so that a value in it is lost."""
        fields = get_fields(structs)
        absent = make_nulls(pl.Null, len(structs))
        types = dict.fromkeys(fields, pl.Null) | dict(dtype.to_schema())
        results = {name: self.cast(fields.get(name, absent), field_type) for name, field_type in types.items()}
        return _assemble_structs(results, structs.is_null(), dtype)

    def _cast_scalars(self, values: pl.Series, dtype: pl.DataType) -> pl.Series:
        """Return null for each value that is lost."""
        source = values.dtype
        if dtype == pl.String:
            return _decode_utf8(values) if self.declared and source == pl.Binary else format_as_text(values)
        if is_geometry(source) and dtype == pl.Binary:
            return values.ext.storage()
        if is_text(source) and is_text(dtype):
            return values.cast(pl.String).cast(dtype, strict=False)
        if source.is_numeric() and dtype.is_numeric():
            return self._cast_numbers(values, dtype)
        if source in (pl.Date, pl.Datetime) and dtype in (pl.Date, pl.Datetime):
            return self._cast_timestamps(values, dtype)
        if source == pl.Duration and dtype == pl.Duration:
            return _cast_reversibly(values, dtype)
        if not self.declared or dtype == pl.Null or source.is_nested() or dtype.is_nested():
            return make_nulls(dtype, len(values))
        if pl.Boolean in (source, dtype) and (source.is_numeric() or dtype.is_numeric()):
            bits = _cast_reversibly(_cast_reversibly(values, pl.UInt8()), pl.Boolean())
            return bits if dtype == pl.Boolean else bits.cast(pl.UInt8).cast(dtype, strict=False)
        if source.is_integer() and isinstance(dtype, pl.Datetime) and not self.text_format.date_format:
            return _convert_epochs(values, dtype)
        return parse_text(self._cast_scalars(values, pl.String()), dtype, self.text_format)

    def _cast_numbers(self, numbers: pl.Series, dtype: pl.DataType) -> pl.Series:
        source = numbers.dtype
        if dtype.is_float() and source.is_decimal():
            floats = numbers.cast(pl.String).cast(dtype)  # Parsing rounds correctly, and Polars' direct cast does not.
            if self.declared:
                return set_nulls(floats, floats.is_infinite())
            return set_nulls(floats, _convert_floats_to_decimals(floats, source).ne_missing(numbers))
        if dtype.is_float() and source.is_float() and self.declared:
            floats = numbers.cast(dtype)
            return set_nulls(floats, floats.is_infinite() & numbers.is_finite())
        if dtype.is_decimal() and source.is_float():
            return _convert_floats_to_decimals(numbers, dtype)
        return _cast_reversibly(numbers, dtype)

    def _cast_timestamps(self, values: pl.Series, dtype: pl.DataType) -> pl.Series:
        """A date is its midnight."""
        if not isinstance(dtype, pl.Datetime):
            local_times = values.dt.replace_time_zone(None) if self.declared else values
            return _cast_reversibly(local_times, dtype)
        if self.declared and dtype.time_zone and not getattr(values.dtype, "time_zone", None):
            local_times = _cast_reversibly(values, pl.Datetime(dtype.time_unit))
            return local_times.dt.replace_time_zone(dtype.time_zone, ambiguous="null", non_existent="null")
        return _cast_reversibly(values, dtype)

    def _parse(self, text: pl.Series, dtype: pl.DataType) -> tuple[pl.Series, pl.Series]:
        """Return the parsed values, and `text` with null for the values that are missing and so not lost."""
        if dtype.is_nested():
            text = text.str.strip_chars().replace(["", "null"], None)
            return self._parse_json(text, dtype), text
        parsed = parse_text(text, dtype, self.text_format)
        if parsed.null_count() == text.null_count():
            return parsed, text
        text = text.str.strip_chars().replace("", None)
        if dtype.is_numeric():
            text = text.str.replace("^\u2212", "-")  # The minus sign of word processors.
        parse = parse_integral_numbers if dtype.is_integer() else parse_text
        return parsed.fill_null(parse(text, dtype, self.text_format)), text

    def _parse_json(self, text: pl.Series, dtype: pl.DataType) -> pl.Series:
        if isinstance(dtype, pl.List | pl.Array) and (dtype.inner.is_float() or dtype.inner.is_integer()):
            # The fast path, for vectors.
            pattern = _PLAIN_FLOAT_ARRAY if dtype.inner.is_float() else _PLAIN_INTEGER_ARRAY
            if text.str.contains(pattern).all():
                with suppress(pl.exceptions.PolarsError):
                    lists = text.str.json_decode(pl.List(pl.Float64 if dtype.inner.is_float() else pl.Int64))
                    return self.cast(lists, dtype).values
        return self._cast_json_values(decode_json_values(text), dtype).values

    def _cast_json_values(self, values: list[Any], dtype: DataType) -> CastResult:
        if isinstance(dtype, pl.Struct):
            schema = dtype.to_schema()
            objects = [value if _has_only_fields(value, schema) else None for value in values]
            results = {
                name: self._cast_json_values([(value or {}).get(name) for value in objects], field_type)
                for name, field_type in schema.items()
            }
            is_null = pl.Series([value is None for value in objects], dtype=pl.Boolean)
            converted = _assemble_structs(results, is_null, dtype)
        elif isinstance(dtype, _ListType):
            if isinstance(dtype, pl.Map):
                values = [_list_entries(value) if isinstance(value, dict) else value for value in values]
            items, lengths = split_json_arrays(values)
            converted = _assemble_lists(self._cast_json_values(items, get_item_type(dtype)), lengths, dtype)
        else:
            if self.text_format.decimal_comma and dtype.is_numeric():  # A JSON number always has a decimal point.
                values = write_decimal_commas(values)
            return self.cast(format_json_leaves(values), dtype)
        return _report_nulls(converted, pl.Series([None if value is None else True for value in values]))


def _report_nulls(converted: pl.Series, original: pl.Series) -> CastResult:
    lost = None
    if converted.null_count() > original.null_count():
        lost = converted.is_null() & original.is_not_null()
    return CastResult(converted, lost)


def _has_only_fields(value: Any, schema: Mapping[str, DataType]) -> bool:
    return isinstance(value, dict) and all(name in schema or item is None for name, item in value.items())


def _list_entries(mapping: dict[str, Any]) -> list[dict[str, Any]]:
    return [{"key": key, "value": value} for key, value in mapping.items()]


def _assemble_structs(results: Mapping[str, CastResult], is_null: pl.Series, dtype: pl.Struct) -> pl.Series:
    """A struct with a lost field is null."""
    for result in results.values():
        if result.lost is not None:
            is_null = is_null | result.lost
    return build_structs([results[name].values.alias(name) for name in dtype.to_schema()], is_null)


def _assemble_lists(items: CastResult, lengths: pl.Series, dtype: _ListType) -> pl.Series:
    """A list with a lost item is null, and so is one of another length than an array's."""
    lists = split_into_lists(items.values, lengths)
    if items.lost is not None:
        lists = set_nulls(lists, split_into_lists(items.lost, lengths).list.any())
    if isinstance(dtype, pl.Array):
        return set_nulls(lists, lengths != dtype.size).list.to_array(dtype.size)
    if isinstance(dtype, pl.Map):
        maps = set_nulls(lists, lists.list.eval(pl.element().struct["key"].is_null()).list.any()).list.to_map()
        return set_nulls(maps, maps.map.len() != lengths)  # A map keeps one entry for each key.
    return lists


def _cast_reversibly(values: pl.Series, dtype: pl.DataType) -> pl.Series:
    """Return null for each value that the inverse cast does not restore."""
    converted = values.cast(dtype, strict=False)
    if values.dtype.is_integer() and dtype.is_integer():
        return converted
    return set_nulls(converted, converted.cast(values.dtype, strict=False).ne_missing(values))


def _convert_floats_to_decimals(floats: pl.Series, dtype: pl.DataType) -> pl.Series:
    """A float with a fraction represents the shortest decimal that rounds to it, so 0.1 is exactly one tenth."""
    text = floats.cast(pl.String)
    is_large = floats.cast(pl.Float64).abs() >= MAX_EXACT_FLOAT_INTEGER
    if is_large.any():
        text = floats.cast(pl.Int128, strict=False).cast(pl.String).zip_with(is_large, text)
    return parse_text(text, dtype, TextFormat())


def _convert_epochs(counts: pl.Series, dtype: pl.Datetime) -> pl.Series:
    """An integer counts the unit of `dtype` since 1970. A result within a year of 1970 means it has another unit."""
    counts = counts.cast(pl.Int64, strict=False)
    year = _SECONDS_PER_YEAR * UNITS_PER_SECOND[dtype.time_unit]
    return set_nulls(counts, counts.is_between(-year, year) & (counts != 0)).cast(dtype)


def _decode_utf8(values: pl.Series) -> pl.Series:
    with suppress(pl.exceptions.PolarsError):
        return values.cast(pl.String)
    text = pl.Series(values.name, [(value or b"").decode(errors="replace") for value in values], dtype=pl.String)
    return set_nulls(text, text.cast(pl.Binary).ne_missing(values))
