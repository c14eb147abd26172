"""Converts Arrow data of any type to Polars frames, and converted columns back to their original types."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import polars as pl
import pyarrow as pa
lazy import pyarrow.compute as pc

from rowmill.columns import Columns, FileMetadata
from rowmill.connectors.formats.arrow_codecs import Codec, find_codec, get_extension, get_storage_type, label_field
from rowmill.connectors.formats.geoparquet import parse_geo_columns
from rowmill.errors import first_line

_PANDAS_KEY = b"pandas"
_CONVERSION_ERRORS = (pa.ArrowException, pl.exceptions.PolarsError, ValueError, OverflowError)


class ColumnImportError(OSError):
    """A type or a value cannot be converted. As an OSError, it is reported under the name of the file."""


class ArrowImporter:
    """Converts the batches of one file or table. Its methods raise ColumnImportError."""

    def __init__(self, schema: pa.Schema, row_count: int | None = None) -> None:
        """`row_count` is that of the whole file, if it is known."""
        key_values = {key: value for key, value in (schema.metadata or {}).items() if key != b"ARROW:schema"}
        geo_columns = parse_geo_columns(key_values)
        if len(set(schema.names)) < len(schema):
            raise ColumnImportError(f"it has two columns named {max(schema.names, key=schema.names.count)!r}")
        self._fields = [
            label_field(field, *geo_columns[field.name]) if field.name in geo_columns else field for field in schema
        ]
        converted = [field for field in self._fields if _call_for_column(field, _needs_conversion, field)]
        self._converted_names = {field.name for field in converted}
        self._range_index = _take_range_index(key_values, schema.names, row_count)
        # The types as Polars should read them from the file itself.
        self.file_schema = self._convert_columns([pa.nulls(0, field.type) for field in schema]).schema
        polars_schema = self.add_index(self.file_schema.to_frame(), 0).schema
        reversible = {field.name: field for field in converted if _is_reversible(field)}
        self.columns = Columns(polars_schema, file_metadata=FileMetadata(polars_schema, key_values, reversible))

    @property
    def needs_conversion(self) -> bool:
        """Whether Polars would misread a column, or would not check it."""
        fields = (nested for field in self._fields for nested in iterate_fields(field))
        # Polars reads a time of 24:00 as null.
        return bool(self._converted_names) or any(pa.types.is_time(field.type) for field in fields)

    def convert_batches(self, batches: Iterable[pa.RecordBatch]) -> Iterator[pl.DataFrame]:
        return (self._convert_columns(batch.columns) for batch in batches)

    def add_index(self, frame: pl.DataFrame, first_row: int) -> pl.DataFrame:
        """Add the column of a named pandas RangeIndex, which pandas stores only in the metadata."""
        if self._range_index is None:
            return frame
        name, values = self._range_index
        return frame.hstack([pl.Series(name, values[first_row : first_row + frame.height], pl.Int64)])

    def _convert_columns(self, arrays: Sequence[pa.Array]) -> pl.DataFrame:
        pairs = zip(self._fields, arrays, strict=True)
        converted = [_call_for_column(field, self._convert_column, array, field) for field, array in pairs]
        schema = pa.schema([field for _, field in converted])
        return pl.DataFrame(pa.RecordBatch.from_arrays([array for array, _ in converted], schema=schema))

    def _convert_column(self, array: pa.Array, field: pa.Field) -> tuple[pa.Array, pa.Field]:
        array.validate(full=True)
        if field.name not in self._converted_names:
            return array, field
        return _convert(array, field, lambda codec: codec.decode)


def add_index(frames: Iterable[pl.DataFrame], importer: ArrowImporter) -> Iterator[pl.DataFrame]:
    """Apply `ArrowImporter.add_index` to all the frames of a file."""
    first_row = 0
    for frame in frames:
        yield importer.add_index(frame, first_row)
        first_row += frame.height


def restore_column(array: pa.Array, field: pa.Field) -> pa.Array:
    """Reverse the conversion of a field in `FileMetadata.arrow_fields`. Raise OSError if a value does not fit."""
    return _call_for_column(field, lambda: _convert(array, field, lambda codec: codec.encode)[0].cast(field.type))


def iterate_fields(field: pa.Field) -> Iterator[pa.Field]:
    """Yield the field and its descendants, depth first."""
    yield field
    data_type = get_storage_type(field.type)
    if pa.types.is_dictionary(data_type):
        yield from iterate_fields(pa.field("values", data_type.value_type))
    for index in range(data_type.num_fields):
        yield from iterate_fields(data_type.field(index))


def _call_for_column[T](field: pa.Field, function: Callable[..., T], *arguments: Any) -> T:
    try:
        return function(*arguments)
    except _CONVERSION_ERRORS as error:
        raise ColumnImportError(f"column {field.name!r}: {first_line(error)}") from error


def _is_list_view(data_type: pa.DataType) -> bool:
    return bool(pa.types.is_list_view(data_type) or pa.types.is_large_list_view(data_type))


def _has_unsupported_layout(field: pa.Field) -> bool:
    data_type = get_storage_type(field.type)
    return _is_list_view(data_type) or pa.types.is_run_end_encoded(data_type)


def _needs_conversion(field: pa.Field) -> bool:
    return any(
        find_codec(nested) or get_extension(nested)[0] or _has_unsupported_layout(nested)
        for nested in iterate_fields(field)
    )


def _is_reversible(field: pa.Field) -> bool:
    return not any(
        _has_unsupported_layout(nested)
        or pa.types.is_dictionary(nested.type)
        or ((codec := find_codec(nested)) and codec.encode is None)
        for nested in iterate_fields(field)
    )


def _convert(array: pa.Array, field: pa.Field, select_conversion: Callable[[Codec], Any]) -> tuple[pa.Array, pa.Field]:
    """Apply one direction of each codec, at any depth. An extension type without a codec becomes its storage."""
    if not _needs_conversion(field):
        return array, field.with_type(array.type)
    if isinstance(array, pa.ExtensionArray):
        array = array.storage
    data_type = get_storage_type(field.type)
    if codec := find_codec(field):
        array = select_conversion(codec)(array)
        return array, pa.field(field.name, array.type, metadata=codec.metadata)
    if pa.types.is_dictionary(data_type):
        return _convert(array.dictionary_decode(), pa.field(field.name, data_type.value_type), select_conversion)
    if pa.types.is_run_end_encoded(data_type):
        values = pc.run_end_decode(array)
        return _convert(values, pa.field(field.name, data_type.value_type), select_conversion)
    if data_type.num_fields:
        array = _convert_children(array, data_type, select_conversion)
    return array, pa.field(field.name, array.type)


def _convert_children(array: pa.Array, data_type: pa.DataType, select_conversion: Callable[[Codec], Any]) -> pa.Array:
    is_null = array.is_null()
    if pa.types.is_struct(data_type):
        pairs = zip(array.flatten(), data_type, strict=True)
        children = [_convert(child, field, select_conversion) for child, field in pairs]
        fields = [field for _, field in children]
        return pa.StructArray.from_arrays([child for child, _ in children], fields=fields, mask=is_null)
    if pa.types.is_map(data_type):
        array = array.cast(pa.list_(array.type.field(0)))
    lengths = pc.list_value_length(array).fill_null(0).cast(pa.int64())
    offsets = pa.concat_arrays([pa.array([0], pa.int64()), pc.cumulative_sum(lengths)])
    # `flatten` cannot build an empty array that contains an extension type.
    items = array.flatten() if offsets[-1].as_py() else array.values[:0]
    items, item_field = _convert(items, data_type.field(0), select_conversion)
    if pa.types.is_map(data_type):
        map_type = pa.map_(item_field.type.field(0).with_nullable(False), item_field.type.field(1))
        return pa.MapArray.from_arrays(offsets.cast(pa.int32()), items.field(0), items.field(1), map_type, mask=is_null)
    lists = pa.LargeListArray.from_arrays(offsets, items, pa.large_list(item_field), mask=is_null)
    return lists.cast(pa.list_(item_field, data_type.list_size)) if pa.types.is_fixed_size_list(data_type) else lists


def _take_range_index(
    key_values: dict[bytes, bytes], column_names: Sequence[str], row_count: int | None
) -> tuple[str, range] | None:
    """Return a named RangeIndex, and rewrite the pandas metadata so that it holds for the rows in any order."""
    try:
        metadata = json.loads(key_values.get(_PANDAS_KEY, b"{}"))
        (index,) = [index for index in metadata["index_columns"] if isinstance(index, Mapping)]
        name = index["name"]
        values = range(index["start"], index["stop"], index["step"])
        is_column = isinstance(name, str) and name not in column_names and len(values) == row_count
        metadata["index_columns"] = [name] if is_column else []
        if is_column:
            types = {"pandas_type": "int64", "numpy_type": "int64", "metadata": None}
            metadata["columns"].append({"name": name, "field_name": name, **types})
    except ValueError, LookupError, TypeError:
        return None
    key_values[_PANDAS_KEY] = json.dumps(metadata).encode()
    return (name, values) if is_column else None
