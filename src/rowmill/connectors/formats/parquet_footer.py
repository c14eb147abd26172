"""What a Parquet file's footer says: its columns, and whether Polars or PyArrow has to decode it.

Polars is faster, but it misreads or rejects some valid files. It gets only those in which nothing is unusual.
"""

import itertools
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import IO, Any

import polars as pl
import pyarrow as pa
from pyarrow import parquet

from rowmill.connectors.formats.arrow_codecs import (
    INTERVAL_NAME,
    VARIANT_NAME,
    get_extension,
    get_storage_type,
    label_field,
)
from rowmill.connectors.formats.arrow_import import ArrowImporter
from rowmill.connectors.formats.geoparquet import DEFAULT_CRS
from rowmill.dtypes.geometry import EXTENSION_NAME

_BATCH_BYTES = 16 << 20
_MAX_BATCH_ROWS = 1 << 17
# In Thrift's compact encoding: a page's type and its two sizes, and then the optional fourth integer, the CRC.
_PAGE_HEADER_WITH_CHECKSUM = re.compile(rb"(?:\x15[\x80-\xff]*[\x00-\x7f]){3}\x15")
_SPARK_SCHEMA_KEY = b"org.apache.spark.sql.parquet.row.metadata"


@dataclass(frozen=True)
class ParquetDecoder:
    """Decodes row groups with PyArrow. It can be sent to a worker."""

    importer: ArrowImporter
    # The indexes of the columns whose INT96 timestamps are read as nanoseconds. The others are read as microseconds.
    nanosecond_columns: Sequence[int]

    def read_frames(self, content: IO[bytes], row_groups: Sequence[int] | None = None) -> Iterator[pl.DataFrame]:
        file = open_parquet(content)
        nanosecond_file = open_parquet(content, "ns") if self.nanosecond_columns else None
        for row_group in range(file.num_row_groups) if row_groups is None else row_groups:
            batches = _read_batches(file, row_group)
            if nanosecond_file:
                batches = map(self._merge_batches, batches, _read_batches(nanosecond_file, row_group), strict=True)
            yield from self.importer.convert_batches(batches)

    def _merge_batches(self, batch: pa.RecordBatch, nanosecond_batch: pa.RecordBatch) -> pa.RecordBatch:
        for index in self.nanosecond_columns:
            batch = batch.set_column(index, nanosecond_batch.field(index), nanosecond_batch.column(index))
        return batch


@dataclass(frozen=True)
class ParquetFooter:
    metadata: parquet.FileMetaData
    decoder: ParquetDecoder
    # The sum over the row groups. Some writers leave the footer's own count at 0.
    row_count: int
    requires_pyarrow: bool


def open_parquet(content: IO[bytes], int96_unit: str = "us") -> parquet.ParquetFile:
    return parquet.ParquetFile(
        content, coerce_int96_timestamp_unit=int96_unit, arrow_extensions_enabled=True, page_checksum_verification=True
    )


def read_footer(content: IO[bytes]) -> ParquetFooter | None:
    """Return None if PyArrow cannot parse it, as when Polars wrote 128-bit integers."""
    try:
        file = open_parquet(content)
        schema = file.schema_arrow
    except pa.ArrowException, OSError:
        return None
    metadata = file.metadata
    leaves = [file.schema.column(index) for index in range(metadata.num_columns)]
    row_groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
    row_count = sum(row_group.num_rows for row_group in row_groups)
    key_values = {**(metadata.metadata or {}), **(schema.metadata or {})}
    has_int96 = any(leaf.physical_type == "INT96" for leaf in leaves)
    nanosecond_columns = []
    # Spark's timestamps have no nanoseconds.
    if has_int96 and _SPARK_SCHEMA_KEY not in key_values:
        nanosecond_file = open_parquet(content, "ns")
        nanosecond_columns = _find_nanosecond_columns(file, nanosecond_file)
        for index in nanosecond_columns:
            schema = schema.set(index, nanosecond_file.schema_arrow.field(index))
    # PyArrow exposes the logical type of a group only in the schema's text.
    has_variants = "(Variant(" in str(file.schema) or b'"variant"' in key_values.get(_SPARK_SCHEMA_KEY, b"")
    remaining_leaves = iter(leaves)
    fields = [_label_logical_types(field, remaining_leaves, has_variants, key_values) for field in schema]
    importer = ArrowImporter(pa.schema(fields, key_values), row_count)
    requires_pyarrow = (
        has_int96
        or importer.needs_conversion
        or row_count != metadata.num_rows
        # Polars relies on a declared sort order without checking it.
        or any(row_group.sorting_columns for row_group in row_groups)
        # Polars does not verify them.
        or _has_page_checksums(content, row_groups)
    )
    return ParquetFooter(metadata, ParquetDecoder(importer, nanosecond_columns), row_count, requires_pyarrow)


def _has_page_checksums(content: IO[bytes], row_groups: Sequence[Any]) -> bool:
    """The footer does not say, so this looks at the first page. A writer gives all pages a checksum, or none."""
    if not (row_groups and row_groups[0].num_columns):
        return False
    content.seek(row_groups[0].column(0).data_page_offset)
    return bool(_PAGE_HEADER_WITH_CHECKSUM.match(content.read(32)))


def _read_batches(file: parquet.ParquetFile, row_group: int, columns: list[str] | None = None) -> Any:
    metadata = file.metadata.row_group(row_group)
    batch_rows = min(_BATCH_BYTES * metadata.num_rows // max(metadata.total_byte_size, 1) + 1, _MAX_BATCH_ROWS)
    return file.iter_batches(batch_rows, [row_group], columns)


def _find_nanosecond_columns(file: parquet.ParquetFile, nanosecond_file: parquet.ParquetFile) -> list[int]:
    """Return the INT96 columns that use their nanoseconds. Such a column can hold only the years 1678 to 2261."""
    indexes = []
    fields = zip(file.schema_arrow, nanosecond_file.schema_arrow, strict=True)
    for index, (field, nanosecond_field) in enumerate(fields):
        if field.type == nanosecond_field.type:
            continue
        has_nanoseconds = is_out_of_range = False
        for row_group in range(file.num_row_groups):
            readings = [_read_batches(source, row_group, [field.name]) for source in (file, nanosecond_file)]
            for batches in zip(*readings, strict=True):
                leaves = [_iterate_leaf_arrays(batch.column(field.name)) for batch in batches]
                for coarse, fine in zip(*leaves, strict=True):
                    if coarse.type != fine.type:
                        microseconds = coarse.drop_null().view(pa.int64()).to_numpy()
                        nanoseconds = fine.drop_null().view(pa.int64()).to_numpy()
                        # Both sides overflow alike.
                        has_nanoseconds |= bool((microseconds * 1000 != nanoseconds).any())
                        is_out_of_range |= bool((nanoseconds // 1000 != microseconds).any())
        if has_nanoseconds and is_out_of_range:
            raise OSError(
                f"column {field.name!r} has INT96 timestamps with nanoseconds and others outside the years 1678 to "
                "2261, and no type holds both"
            )
        if has_nanoseconds:
            indexes.append(index)
    return indexes


def _iterate_leaf_arrays(array: pa.Array) -> Iterator[pa.Array]:
    if isinstance(array, pa.ExtensionArray):
        yield from _iterate_leaf_arrays(array.storage)
    elif pa.types.is_struct(array.type):
        yield from itertools.chain.from_iterable(map(_iterate_leaf_arrays, array.flatten()))
    elif array.type.num_fields:
        yield from _iterate_leaf_arrays(array.values)
    else:
        yield array


def _label_logical_types(
    field: pa.Field, leaves: Iterator[parquet.ColumnSchema], has_variants: bool, key_values: dict[bytes, bytes]
) -> pa.Field:
    """Label what PyArrow reads as plain bytes or structs. `leaves` are the Parquet columns from this field's on."""
    data_type = get_storage_type(field.type)
    if not data_type.num_fields:
        leaf = next(leaves)
        description = json.loads(leaf.logical_type.to_json()) if leaf.physical_type.endswith("BYTE_ARRAY") else {}
        if description.get("Type") == "Interval":
            return label_field(field, INTERVAL_NAME)
        if description.get("Type") in ("Geometry", "Geography"):
            return label_field(field, EXTENSION_NAME, _describe_geometry(description, key_values))
        return field
    children = [data_type.field(index) for index in range(data_type.num_fields)]
    labelled = [_label_logical_types(child, leaves, has_variants, key_values) for child in children]
    if has_variants and _has_variant_layout(data_type):
        return label_field(field, VARIANT_NAME)
    if get_extension(field)[0] or all(new is old for new, old in zip(labelled, children, strict=True)):
        return field
    if pa.types.is_struct(data_type):
        return field.with_type(pa.struct(labelled))
    if pa.types.is_map(data_type):
        return field.with_type(pa.map_(*labelled[0].type))
    return field.with_type(pa.large_list(labelled[0]))


def _has_variant_layout(data_type: pa.DataType) -> bool:
    names = set(data_type.names) if pa.types.is_struct(data_type) else set()
    has_names = {"metadata"} < names <= {"metadata", "value", "typed_value"}
    return has_names and data_type.field("metadata").type == pa.binary()


def _describe_geometry(logical_type: dict[str, Any], key_values: dict[bytes, bytes]) -> dict[str, Any]:
    crs = logical_type.get("crs") or DEFAULT_CRS
    if isinstance(crs, str) and crs.startswith("projjson:"):
        crs = key_values.get(crs.removeprefix("projjson:").encode(), crs.encode()).decode()
    if isinstance(crs, str) and crs.startswith("{"):
        crs = json.loads(crs)
    edges = logical_type.get("algorithm", "spherical") if logical_type["Type"] == "Geography" else None
    return {"crs": crs, "edges": edges}
