"""The geometry type: WKB bytes under GeoArrow's extension name, with the coordinate system in the type's metadata."""

import json
import struct
from collections.abc import Mapping
from typing import Any

import polars as pl

from rowmill.columns import DataType
from rowmill.errors import InputError

EXTENSION_NAME = "geoarrow.wkb"
# By WKB type code.
TYPE_NAMES = (
    "GEOMETRY",
    "POINT",
    "LINESTRING",
    "POLYGON",
    "MULTIPOINT",
    "MULTILINESTRING",
    "MULTIPOLYGON",
    "GEOMETRYCOLLECTION",
)
_DIMENSION_SUFFIXES = ("", " Z", " M", " ZM")
# PostGIS's extended WKB has flags where ISO WKB adds 1000 for Z and 2000 for M.
_Z_FLAG = 1 << 31
_M_FLAG = 1 << 30
_SRID_FLAG = 1 << 29


def is_geometry(dtype: DataType) -> bool:
    return isinstance(dtype, pl.BaseExtension) and dtype.ext_name() == EXTENSION_NAME


def get_geometry_metadata(dtype: DataType) -> Mapping[str, Any]:
    """Return `crs` and `edges`, each if it is known."""
    assert isinstance(dtype, pl.BaseExtension)
    return dict(json.loads(dtype.ext_metadata() or "{}"))


def format_as_wkt(geometries: pl.Series) -> pl.Series:
    """Each coordinate has the shortest digits that give the same float."""
    try:
        texts = [None if wkb is None else _WkbParser(wkb).parse_geometry() for wkb in geometries.to_physical()]
    except struct.error, IndexError, ValueError, RecursionError:
        raise InputError(
            f"Column {geometries.name!r} holds a geometry that is not valid WKB, or is a curve or a surface, which "
            "cannot be formatted as WKT. Write Parquet or Arrow."
        ) from None
    return pl.Series(geometries.name, texts, pl.String)


class _WkbParser:
    def __init__(self, wkb: bytes) -> None:
        self._wkb = wkb
        self._offset = 0
        self._byte_order = "<"

    def parse_geometry(self, *, with_name: bool = True) -> str:
        self._byte_order = "><"[self._unpack("B")[0]]
        (code,) = self._unpack("I")
        if code & _SRID_FLAG:
            self._unpack("I")
        dimensions, type_code = divmod(code & (_SRID_FLAG - 1), 1000)
        dimensions += bool(code & _Z_FLAG) + 2 * bool(code & _M_FLAG)
        name = TYPE_NAMES[type_code] + _DIMENSION_SUFFIXES[dimensions]
        body = self._parse_body(TYPE_NAMES[type_code], 2 + dimensions.bit_count())
        return f"{name} {body}" if with_name else body

    def _parse_body(self, type_name: str, axis_count: int) -> str:
        if type_name == "POINT":
            point = self._parse_point(axis_count)
            return "EMPTY" if set(point.split()) == {"nan"} else f"({point})"
        parts = range(self._unpack("I")[0])
        if type_name == "LINESTRING":
            texts = [self._parse_point(axis_count) for _ in parts]
        elif type_name == "POLYGON":
            texts = [self._parse_body("LINESTRING", axis_count) for _ in parts]
        else:
            texts = [self.parse_geometry(with_name=type_name == "GEOMETRYCOLLECTION") for _ in parts]
        return f"({', '.join(texts)})" if texts else "EMPTY"

    def _parse_point(self, axis_count: int) -> str:
        return " ".join([repr(coordinate).removesuffix(".0") for coordinate in self._unpack(f"{axis_count}d")])

    def _unpack(self, layout: str) -> tuple[Any, ...]:
        layout = self._byte_order + layout
        values = struct.unpack_from(layout, self._wkb, self._offset)
        self._offset += struct.calcsize(layout)
        return values
