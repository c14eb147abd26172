"""The Arrow types that Polars lacks or misreads, each with its conversion to a type that Polars has, and back."""

import functools
import json
import re
import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import polars as pl
import pyarrow as pa

from rowmill.connectors.formats.geoparquet import encode_wkb, serialize_geometry_metadata
from rowmill.connectors.formats.variant import format_variant
from rowmill.dtypes.geometry import EXTENSION_NAME, TYPE_NAMES
from rowmill.storage.frames import series_of

NAME_KEY = b"ARROW:extension:name"
METADATA_KEY = b"ARROW:extension:metadata"
# The Parquet reader labels fields with these, since PyArrow has no type for them.
INTERVAL_NAME = "parquet.interval"
VARIANT_NAME = "arrow.parquet.variant"
_MAX_DECIMAL_PRECISION = 38
_COORDINATE_ENCODINGS = {f"geoarrow.{name.lower()}": name for name in TYPE_NAMES[1:-1]}

Conversion = Callable[[pa.Array], pa.Array]


@dataclass(frozen=True)
class Codec:
    # Takes the array, or the storage of an extension array.
    decode: Conversion
    # Gives an array that casts to the original type. None if PyArrow cannot write that type.
    encode: Conversion | None = None
    # The field metadata of the decoded array.
    metadata: dict[bytes, bytes] | None = None


def get_extension(field: pa.Field) -> tuple[str | None, bytes]:
    """Return the extension's name and metadata, whether or not some library has registered it with PyArrow."""
    if isinstance(field.type, pa.BaseExtensionType):
        return field.type.extension_name, getattr(field.type, "__arrow_ext_serialize__", bytes)()
    metadata = field.metadata or {}
    return metadata[NAME_KEY].decode() if NAME_KEY in metadata else None, metadata.get(METADATA_KEY, b"")


def get_storage_type(data_type: pa.DataType) -> pa.DataType:
    return data_type.storage_type if isinstance(data_type, pa.BaseExtensionType) else data_type


def label_field(field: pa.Field, name: str, metadata: Any = None) -> pa.Field:
    """Return the field as the storage of this extension."""
    labels = {NAME_KEY: name, METADATA_KEY: "" if metadata is None else json.dumps(metadata)}
    return field.with_type(get_storage_type(field.type)).with_metadata(labels)


def find_codec(field: pa.Field) -> Codec | None:
    """Return the codec of the field itself, without regard to its children."""
    name, metadata = get_extension(field)
    return _find_extension_codec(name, metadata) or _find_storage_codec(get_storage_type(field.type))


def _find_extension_codec(name: str | None, metadata: bytes) -> Codec | None:
    if name == "arrow.uuid":
        return Codec(_format_uuids, _parse_uuids)
    if name == "arrow.bool8":
        return Codec(_make_cast(pa.bool_()), _make_cast(pa.int8()))
    if name == INTERVAL_NAME:
        return Codec(_make_formatter(_format_parquet_interval))
    if name in (VARIANT_NAME, "parquet.variant"):
        return Codec(_make_formatter(format_variant))
    if name == "pandas.period":
        frequency = json.loads(metadata)["freq"]
        return Codec(functools.partial(_format_periods, frequency), functools.partial(_parse_periods, frequency))
    if name == EXTENSION_NAME or name in _COORDINATE_ENCODINGS:
        geometry_metadata = serialize_geometry_metadata(json.loads(metadata or "{}"))
        labels = {NAME_KEY: EXTENSION_NAME.encode(), METADATA_KEY: geometry_metadata.encode()}
        if name == EXTENSION_NAME:
            return Codec(_make_cast(pa.large_binary()), metadata=labels)
        return Codec(functools.partial(_encode_geometries, _COORDINATE_ENCODINGS[name]), metadata=labels)
    return None


def _find_storage_codec(data_type: pa.DataType) -> Codec | None:
    types = pa.types
    if types.is_decimal(data_type):
        if not 0 <= data_type.scale <= data_type.precision <= _MAX_DECIMAL_PRECISION:
            return Codec(_make_formatter(lambda decimal: format(decimal, "f")), _make_cast(data_type))
        if not types.is_decimal128(data_type):
            return Codec(_make_cast(pa.decimal128(data_type.precision, data_type.scale)), _make_cast(data_type))
    if types.is_timestamp(data_type):
        zone = data_type.tz if data_type.tz is None or _is_polars_time_zone(data_type.tz) else "UTC"
        # Polars would multiply seconds by 1000 without checking for overflow.
        polars_type = pa.timestamp("ms" if data_type.unit == "s" else data_type.unit, zone)
        if polars_type != data_type:
            return Codec(_make_cast(polars_type), _make_cast(data_type))
    if data_type == pa.duration("s"):
        return Codec(_make_cast(pa.duration("ms")), _make_cast(data_type))
    if types.is_date64(data_type):
        return Codec(_make_cast(pa.date32()))
    if types.is_interval(data_type):
        return Codec(_make_formatter(lambda interval: _format_interval(*interval)))
    if types.is_union(data_type):
        raise ValueError("union types are not supported")
    return None


@functools.cache
def _is_polars_time_zone(zone: str) -> bool:
    """Polars has no fixed offsets but whole hours, and panics when it imports a zone that it does not know."""
    try:
        pl.Series(dtype=pl.Datetime).dt.replace_time_zone(zone)
    except pl.exceptions.PolarsError:
        return False
    return True


def _make_cast(data_type: pa.DataType) -> Conversion:
    return lambda array: array.cast(data_type)


def _make_formatter(format_value: Callable[[Any], str | None]) -> Conversion:
    def format_values(array: pa.Array) -> pa.Array:
        return pa.array(
            [None if value is None else format_value(value) for value in array.to_pylist()], pa.large_utf8()
        )

    return format_values


def _format_uuids(array: pa.Array) -> pa.Array:
    digits = series_of(array).bin.encode("hex")
    return digits.str.replace(r"^(.{8})(.{4})(.{4})(.{4})", "$1-$2-$3-$4-").to_arrow()


def _parse_uuids(array: pa.Array) -> pa.Array:
    return series_of(array).str.replace_all("-", "", literal=True).str.decode("hex").to_arrow().cast(pa.binary(16))


def _format_parquet_interval(encoded: bytes) -> str:
    months, days, milliseconds = struct.unpack("<3I", encoded)
    return _format_interval(months, days, milliseconds * 10**6)


def _format_interval(months: int, days: int, nanoseconds: int) -> str:
    """ISO 8601. The three parts stay separate, since months and days have no fixed length."""
    seconds, fraction = divmod(abs(nanoseconds), 10**9)
    time = f"T{'-' * (nanoseconds < 0)}{f'{seconds}.{fraction:09}'.rstrip('0').rstrip('.')}S"
    date = "".join(f"{count}{unit}" for count, unit in ((months, "M"), (days, "D")) if count)
    return "P" + date + (time if nanoseconds or not date else "")


def _import_pandas() -> Any:
    try:
        import pandas
    except ImportError:
        raise ValueError("reading a pandas Period needs pandas. Run: pip install pandas") from None
    return pandas


def _format_periods(frequency: str, ordinals: pa.Array) -> pa.Array:
    encoded = ordinals.dictionary_encode()
    periods = _import_pandas().PeriodIndex.from_ordinals(encoded.dictionary.to_numpy(), freq=frequency)
    return pa.array(list(map(str, periods)), pa.large_utf8()).take(encoded.indices)


def _parse_periods(frequency: str, texts: pa.Array) -> pa.Array:
    encoded = texts.dictionary_encode()
    # A year of fewer than four digits would be taken for a day or for a year of this century.
    padded = [re.sub(r"^\d+", lambda year: year[0].zfill(4), text) for text in encoded.dictionary.to_pylist()]
    return pa.array(_import_pandas().PeriodIndex(padded, freq=frequency).asi8, pa.int64()).take(encoded.indices)


def _encode_geometries(type_name: str, array: pa.Array) -> pa.Array:
    point_type = array.type
    while pa.types.is_list(point_type) or pa.types.is_large_list(point_type):
        point_type = point_type.value_type
    if pa.types.is_struct(point_type):
        axes = "".join(point_type.names)
    else:
        axes = "xym" if point_type.value_field.name == "xym" else "xyzm"[: point_type.list_size]
    geometries = [None if value is None else encode_wkb(value, type_name, axes) for value in array.to_pylist()]
    return pa.array(geometries, pa.large_binary())
