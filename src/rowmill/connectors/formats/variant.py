"""Decodes Parquet's VARIANT type, shredded or not, to JSON text. PyArrow gives only its storage."""

import datetime
import itertools
import json
import math
import struct
import uuid
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Any

import numpy as np

_PRIMITIVE, _SHORT_STRING, _OBJECT, _ARRAY = range(4)
# The following tables are keyed by the id of a primitive type.
_CONSTANTS = {0: None, 1: True, 2: False}
_NUMBER_LAYOUTS = {3: "<b", 4: "<h", 5: "<i", 6: "<q", 7: "<d", 14: "<f"}
_DECIMAL_SIZES = {8: 4, 9: 8, 10: 16}
# The unit, and the suffix that names the time zone.
_TIMESTAMPS = {12: ("us", "+00:00"), 13: ("us", ""), 18: ("ns", "+00:00"), 19: ("ns", "")}
_DATE, _BINARY, _STRING, _TIME, _UUID = 11, 15, 16, 17, 20


def format_variant(storage: Mapping[str, Any] | None) -> str | None:
    """`storage` is the struct of `metadata`, `value` and `typed_value`. Raise ValueError if it is malformed."""
    if storage is None:
        return None
    try:
        value = _reassemble(storage, _decode_field_names(storage["metadata"]))
        return None if value is None else _format_json(value)
    except (struct.error, LookupError, TypeError, RecursionError) as error:
        raise ValueError("a VARIANT value is malformed") from error


def _decode_integers(data: bytes, offset: int, size: int, count: int) -> list[int]:
    end = offset + size * count
    if end > len(data):
        raise IndexError(end)
    return [int.from_bytes(data[start : start + size], "little") for start in range(offset, end, size)]


def _decode_field_names(metadata: bytes) -> list[str]:
    if metadata[0] & 0x0F != 1:
        raise ValueError(f"VARIANT version {metadata[0] & 0x0F} is not supported")
    size = (metadata[0] >> 6) + 1
    (count,) = _decode_integers(metadata, 1, size, 1)
    offsets = _decode_integers(metadata, 1 + size, size, count + 1)
    names = metadata[1 + size * (count + 2) :]
    return [names[start:end].decode() for start, end in itertools.pairwise(offsets)]


def _reassemble(group: Mapping[str, Any] | None, names: Sequence[str]) -> Any:
    """Merge a group's encoded `value` with its shredded `typed_value`."""
    encoded = group.get("value") if group else None
    shredded = group.get("typed_value") if group else None
    value = None if encoded is None else _decode_value(encoded, 0, names)
    if isinstance(shredded, list):
        return [_reassemble(element, names) for element in shredded]
    if isinstance(shredded, dict):
        # A field with neither value is absent from this object.
        present = {
            name: field for name, field in shredded.items() if any(v is not None for v in (field or {}).values())
        }
        fields = (value or {}) | {name: _reassemble(field, names) for name, field in present.items()}
        return dict(sorted(fields.items()))
    return value if shredded is None else shredded


def _decode_value(data: bytes, offset: int, names: Sequence[str]) -> Any:
    header, basic_type = divmod(data[offset], 4)
    offset += 1
    if basic_type == _PRIMITIVE:
        return _decode_primitive(data, offset, header)
    if basic_type == _SHORT_STRING:
        return struct.unpack_from(f"{header}s", data, offset)[0].decode()
    count_size = 4 if header & (16 if basic_type == _OBJECT else 4) else 1
    (count,) = _decode_integers(data, offset, count_size, 1)
    offset += count_size
    field_ids = []
    if basic_type == _OBJECT:
        id_size = (header >> 2 & 3) + 1
        field_ids = _decode_integers(data, offset, id_size, count)
        offset += id_size * count
    offset_size = (header & 3) + 1
    value_offsets = _decode_integers(data, offset, offset_size, count)
    # Values that share bytes would let a few bytes expand without bound.
    if len(set(value_offsets)) < count:
        raise ValueError("the elements of a VARIANT value overlap")
    offset += offset_size * (count + 1)
    values = [_decode_value(data, offset + value_offset, names) for value_offset in value_offsets]
    if basic_type == _ARRAY:
        return values
    return dict(sorted(zip([names[field_id] for field_id in field_ids], values, strict=True), key=lambda item: item[0]))


def _decode_primitive(data: bytes, offset: int, type_id: int) -> Any:
    def unpack(layout: str, skipped_size: int = 0) -> Any:
        return struct.unpack_from(layout, data, offset + skipped_size)[0]

    if type_id in _CONSTANTS:
        return _CONSTANTS[type_id]
    if type_id in _NUMBER_LAYOUTS:
        return unpack(_NUMBER_LAYOUTS[type_id])
    if type_id in _DECIMAL_SIZES:
        unscaled = int.from_bytes(unpack(f"{_DECIMAL_SIZES[type_id]}s", 1), "little", signed=True)
        return Decimal(f"{unscaled}e-{data[offset]}")
    if type_id in _TIMESTAMPS:
        unit, zone = _TIMESTAMPS[type_id]
        return str(np.array(unpack("<q"), f"datetime64[{unit}]")).removesuffix(".000000") + zone
    if type_id == _DATE:
        return str(np.datetime64(unpack("<i"), "D"))
    if type_id == _TIME:
        return (datetime.datetime.min + datetime.timedelta(microseconds=unpack("<q"))).time()
    if type_id in (_BINARY, _STRING):
        content = unpack(f"{unpack('<I')}s", 4)
        return content.decode() if type_id == _STRING else content
    if type_id == _UUID:
        return uuid.UUID(bytes=unpack("16s"))
    raise ValueError(f"VARIANT type {type_id} is not supported")


def _format_json(value: Any) -> str:
    """Unlike `json.dumps`, this writes a decimal as a number with all its digits."""
    if isinstance(value, dict):
        return "{" + ",".join(f"{_format_json(name)}:{_format_json(field)}" for name, field in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_format_json, value)) + "]"
    if isinstance(value, Decimal):
        return format(value, "f")
    if isinstance(value, float) and not math.isfinite(value):
        return f'"{json.dumps(value)}"'
    if isinstance(value, datetime.date | datetime.time):
        return f'"{value.isoformat()}"'
    if isinstance(value, bytes | uuid.UUID):
        return f'"{value.hex() if isinstance(value, bytes) else value}"'
    return json.dumps(value, ensure_ascii=False)
