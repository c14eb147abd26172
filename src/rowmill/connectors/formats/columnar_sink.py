"""Parquet and Arrow files as outputs."""

import base64
import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from typing import IO, Any

import polars as pl
lazy from pyarrow import parquet

from rowmill import arrow as pa
from rowmill.columns import FileMetadata
from rowmill.connectors.formats.geoparquet import GEO_KEY, build_geo_metadata
from rowmill.dtypes.nested import iterate_leaf_types
from rowmill.errors import JobError, first_line
from rowmill.protocols import Sink
from rowmill.storage.streaming import FedQuery
lazy from rowmill.connectors.formats.arrow_import import restore_column

_ARROW_SCHEMA_KEY = "ARROW:schema"
_ROW_GROUP_ROWS = 1 << 17
_ROW_GROUP_BYTES = 64 << 20


def make_columnar_opener(
    format: str, schema: pl.Schema, source: FileMetadata | None, output: str
) -> Callable[[IO[bytes]], Sink]:
    """`source` describes the columns that come unchanged from Parquet or Arrow inputs."""
    for name, dtype in schema.items():
        if format == "parquet" and _has_empty_struct(dtype):
            raise JobError(
                f"Cannot write {output}: column {name!r} has objects without any field, which Parquet cannot hold. "
                "Read it as text with types= (--types), or leave it out with columns= (--output-columns)."
            )
    key_values = dict(source.key_values) if source and source.schema == schema else {}
    if geo_metadata := build_geo_metadata(schema, key_values.get(GEO_KEY)):
        key_values[GEO_KEY] = geo_metadata
    fields = {name: field for name, field in source.arrow_fields.items() if name in schema} if source else {}
    # PyArrow has no 128-bit integers, and its Arrow files cannot change a dictionary between batches.
    polars_only_types = (pl.Int128, pl.UInt128, *([pl.Categorical] if format == "arrow" else []))
    needs_polars = any(leaf in polars_only_types for dtype in schema.values() for leaf in iterate_leaf_types(dtype))
    if not needs_polars and (fields or (key_values and format == "arrow")):
        return lambda file: PyArrowSink(file, format, schema, fields, key_values)
    return lambda file: PolarsSink(file, format, schema, key_values)


def _has_empty_struct(dtype: Any) -> bool:
    if isinstance(dtype, pl.Struct):
        return not dtype.fields or any(_has_empty_struct(field.dtype) for field in dtype.fields)
    return isinstance(dtype, pl.List | pl.Array) and _has_empty_struct(dtype.inner)


class PolarsSink(Sink):
    """Feeds batches to a Polars query on another thread, which encodes them on every core."""

    def __init__(self, file: IO[bytes], format: str, schema: pl.Schema, key_values: Mapping[bytes, bytes]) -> None:
        self._file = file
        metadata = functools.partial(_build_footer_metadata, key_values) if key_values else None

        def write_rows(rows: pl.LazyFrame) -> None:
            if format == "parquet":
                rows.sink_parquet(file, compression_level=1, metadata=metadata)
            else:
                rows.sink_ipc(file)

        self._query = FedQuery(schema, write_rows)

    def append(self, encoded: pl.DataFrame) -> None:
        with _translate_errors():
            self._query.put(encoded)

    def close(self) -> None:
        with _translate_errors():
            self._query.result()
        self._file.close()

    def abort(self) -> None:
        with suppress(OSError), closing(self._file), self._query:
            pass


def _build_footer_metadata(key_values: Mapping[bytes, bytes], context: Any) -> dict[str, str]:
    """The pairs also go into the embedded Arrow schema, since PyArrow ignores the footer's if there is one."""
    metadata = {_ARROW_SCHEMA_KEY: context.arrow_schema}
    with suppress(pa.ArrowNotImplementedError):  # The schema has a 128-bit integer.
        schema = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(context.arrow_schema)))
        metadata[_ARROW_SCHEMA_KEY] = base64.b64encode(schema.with_metadata(key_values).serialize()).decode()
    for key, value in key_values.items():
        with suppress(UnicodeDecodeError):  # Polars takes only text.
            metadata[key.decode()] = value.decode()
    return metadata


class PyArrowSink(Sink):
    """Writes columns with their original Arrow types, such as UUID, which Polars does not have."""

    def __init__(
        self,
        file: IO[bytes],
        format: str,
        schema: pl.Schema,
        fields: Mapping[str, pa.Field],
        key_values: Mapping[bytes, bytes],
    ) -> None:
        self._file = file
        self._fields = fields
        # A step such as a join may add nulls.
        arrow_fields = [
            fields.get(field.name, field).with_nullable(True) for field in schema.to_frame().to_arrow().schema
        ]
        self._schema = pa.schema(arrow_fields, key_values)
        self._pending: list[pa.Table] = []
        self._pending_rows = self._pending_bytes = 0
        with _translate_errors():
            if format == "parquet":
                self._writer = parquet.ParquetWriter(file, self._schema, compression="zstd", compression_level=1)
            else:
                self._writer = pa.ipc.new_file(file, self._schema)

    def append(self, encoded: pl.DataFrame) -> None:
        with _translate_errors():
            table = encoded.to_arrow()
            columns = [
                restore_column(column.combine_chunks(), self._fields[name]) if name in self._fields else column
                for name, column in zip(table.column_names, table.columns, strict=True)
            ]
            self._pending.append(pa.Table.from_arrays(columns, schema=self._schema))
            self._pending_rows += table.num_rows
            self._pending_bytes += table.nbytes
            if self._pending_rows >= _ROW_GROUP_ROWS or self._pending_bytes >= _ROW_GROUP_BYTES:
                self._write_pending()

    def close(self) -> None:
        with _translate_errors():
            self._write_pending()
            self._writer.close()
        self._file.close()

    def abort(self) -> None:
        with suppress(OSError, ValueError, pa.ArrowException), closing(self._file):
            self._writer.close()

    def _write_pending(self) -> None:
        if self._pending_rows:
            self._writer.write_table(pa.concat_tables(self._pending))
        self._pending.clear()
        self._pending_rows = self._pending_bytes = 0


@contextmanager
def _translate_errors() -> Iterator[None]:
    try:
        yield
    except (pl.exceptions.PolarsError, pa.ArrowException) as error:
        raise OSError(first_line(error).rstrip(".")) from error
