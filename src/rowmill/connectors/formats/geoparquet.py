"""GeoParquet's `geo` metadata, and GeoArrow's coordinate encodings."""

import json
import struct
from collections.abc import Mapping
from typing import Any

import polars as pl

from rowmill.dtypes.geometry import TYPE_NAMES, get_geometry_metadata, is_geometry

GEO_KEY = b"geo"
# Parquet and GeoParquet assume this system if none is named. GeoArrow does not.
DEFAULT_CRS = "OGC:CRS84"


def parse_geo_columns(key_values: Mapping[bytes, bytes]) -> dict[str, tuple[str, dict[str, Any]]]:
    """Return the GeoArrow extension name and metadata of each column that the `geo` key describes."""
    try:
        columns = json.loads(key_values.get(GEO_KEY, b"{}")).get("columns", {})
        return {
            name: (f"geoarrow.{column['encoding'].lower()}", {"crs": DEFAULT_CRS, **column})
            for name, column in columns.items()
        }
    except ValueError, LookupError, AttributeError, TypeError:  # Another program uses the key for something else.
        return {}


def serialize_geometry_metadata(metadata: Mapping[str, Any]) -> str:
    """Keep what applies to any subset of the rows, so that the files of one dataset have one type."""
    kept = {name: metadata[name] for name in ("crs", "edges", "epoch") if metadata.get(name) not in (None, "planar")}
    return json.dumps(kept, sort_keys=True)


def build_geo_metadata(schema: pl.Schema, source_metadata: bytes | None) -> bytes | None:
    """Return the `geo` value for a file with this schema. `source_metadata` is that of an input with the same one."""
    columns: dict[str, dict[str, Any]] = {}
    for name, dtype in schema.items():
        if is_geometry(dtype):
            columns[name] = {"encoding": "WKB", "geometry_types": [], "crs": None, **get_geometry_metadata(dtype)}
            if columns[name]["crs"] == DEFAULT_CRS:
                del columns[name]["crs"]
    if not columns:
        return source_metadata
    source = json.loads(source_metadata) if source_metadata and parse_geo_columns({GEO_KEY: source_metadata}) else {}
    for name, column in source.get("columns", {}).items():
        if name in columns and "covering" in column:
            columns[name]["covering"] = column["covering"]
    primary_column = source["primary_column"] if source.get("primary_column") in columns else next(iter(columns))
    return json.dumps({"version": "1.1.0", "primary_column": primary_column, "columns": columns}).encode()


def encode_wkb(coordinates: Any, type_name: str, axes: str) -> bytes:
    """Encode one value of a GeoArrow coordinate array. `axes` is "xy", "xyz", "xym" or "xyzm"."""
    type_code = TYPE_NAMES.index(type_name) + 1000 * (("z" in axes) + 2 * ("m" in axes))
    return struct.pack("<BI", 1, type_code) + _encode_body(coordinates, type_name, axes)


def _encode_body(coordinates: Any, type_name: str, axes: str) -> bytes:
    if type_name == "POINT":
        return struct.pack(f"<{len(axes)}d", *(coordinates.values() if isinstance(coordinates, dict) else coordinates))
    if type_name.startswith("MULTI"):
        parts = [encode_wkb(part, type_name.removeprefix("MULTI"), axes) for part in coordinates]
    else:
        parts = [_encode_body(part, "LINESTRING" if type_name == "POLYGON" else "POINT", axes) for part in coordinates]
    return struct.pack("<I", len(parts)) + b"".join(parts)
