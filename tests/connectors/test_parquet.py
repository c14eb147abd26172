"""Parquet and Arrow files as other programs write them. PyArrow, DuckDB, pandas and GeoPandas are the oracles."""

import datetime
import json
import uuid
from decimal import Decimal
from pathlib import Path

import duckdb
import geopandas
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import shapely

import rowmill as rm
from rowmill.dtypes.geometry import format_as_wkt
from rowmill.errors import InputError, JobError
from tests.connectors.common import push
from tests.helpers import csv_rows, rows_of, save

pytestmark = pytest.mark.usefixtures("working_directory")

UUID = uuid.UUID("123e4567-e89b-12d3-a456-426614174000")
INSTANT = datetime.datetime(2024, 1, 31, 10, tzinfo=datetime.UTC)
WIDE_DECIMAL = "1234567890123456789012345678901234567890123.45"
UUIDS = pa.array([UUID.bytes, None], pa.uuid())
TEXT_FORMATS = ["csv", "jsonl", "json", "xlsx"]

# Each column, whose second value is null, with its first value as rowmill reads it.
ARROW_COLUMNS = {
    "uuid": (UUIDS, str(UUID)),
    "json": (pa.array(['{"a": 1}', None], pa.json_()), '{"a": 1}'),
    "bool8": (pa.array([1, None], pa.int8()).cast(pa.bool8()), True),
    "fixed_offset": (pa.array([INSTANT, None], pa.timestamp("us", "+05:30")), INSTANT),
    "decimal256": (pa.array([Decimal(WIDE_DECIMAL), None], pa.decimal256(50, 2)), WIDE_DECIMAL),
    "narrow_decimal256": (pa.array([Decimal("1.5"), None], pa.decimal256(20, 2)), Decimal("1.5")),
    "decimal32": (pa.array([Decimal("1.5"), None], pa.decimal32(5, 2)), Decimal("1.5")),
    "date64": (pa.array([INSTANT.date(), None], pa.date64()), INSTANT.date()),
    "seconds": (pa.array([5, None], pa.duration("s")), datetime.timedelta(seconds=5)),
    "time": (pa.array([5, None], pa.time32("s")), datetime.time(0, 0, 5)),
    "float16": (pa.array([1.5, None], pa.float16()), 1.5),
    "list_view": (pa.array([[1, 2], None], pa.list_view(pa.int32())), [1, 2]),
    "integer_keys": (pa.array([[(17, "a")], None], pa.map_(pa.int32(), pa.string())), {17: "a"}),
    "tensor": (
        pa.array([[1.0, 2.0], None], pa.list_(pa.float64(), 2)).cast(pa.fixed_shape_tensor(pa.float64(), [1, 2])),
        [1.0, 2.0],
    ),
    "nested_uuid": (
        pa.ListArray.from_arrays([0, 2, 2], pa.StructArray.from_arrays([UUIDS], ["u"]), mask=pa.array([False, True])),
        [{"u": str(UUID)}, {"u": None}],
    ),
    "map_of_uuids": (
        pa.MapArray.from_arrays([0, 2, 2], ["a", "b"], UUIDS, mask=pa.array([False, True])),
        {"a": str(UUID), "b": None},
    ),
}


def write_arrow_table(table, path):
    if path.endswith(".parquet"):
        pq.write_table(table, path, row_group_size=1)
    else:
        with (pa.ipc.new_stream if path.endswith(".arrows") else pa.ipc.new_file)(path, table.schema) as writer:
            writer.write_table(table)
    return path


def read_arrow_table(path):
    return pq.read_table(path) if path.endswith(".parquet") else pa.ipc.open_file(path).read_all()


def write_with_duckdb(expression, options=""):
    with duckdb.connect(config={"autoinstall_known_extensions": False}) as connection:
        connection.execute(f"COPY (SELECT {expression} AS v) TO 'input.parquet' (FORMAT parquet{options})")
    return "input.parquet"


def read_values(data, column="v"):
    return [row[column] for row in rows_of(data)]


@pytest.mark.parametrize("extension", ["parquet", "arrow"])
@pytest.mark.parametrize("case", ARROW_COLUMNS)
def test_arrow_type_is_read_copied_and_compared(case, extension):
    column, expected = ARROW_COLUMNS[case]
    table = pa.table({"id": [1, 2], "v": column})
    path = write_arrow_table(table, f"input.{extension}")
    assert read_values(path) == read_values(table) == [expected, None]

    push(path, f"copy.{extension}", *(f"copy.{text_format}" for text_format in TEXT_FORMATS), batch_rows=1)
    assert read_arrow_table(f"copy.{extension}").to_pylist() == read_arrow_table(path).to_pylist()
    if isinstance(column.type, pa.BaseExtensionType):
        assert read_arrow_table(f"copy.{extension}")["v"].type == column.type

    changes = rm.collect()
    job = rm.Pusher().always(rm.changes("state", key="id"), changes)
    job.push(path)
    job.push(write_arrow_table(table.set_column(1, "v", column.take([0, 0])), f"next.{extension}"))
    assert changes.frame["_change"].to_list() == ["same", "changed"]


@pytest.mark.parametrize(
    ("column", "expected"),
    [
        (pa.RunEndEncodedArray.from_arrays([2], ["a"]), ["a", "a"]),
        (pa.array([(7, -19, -1_500_000_000), (0, 0, 0)], pa.month_day_nano_interval()), ["P7M-19DT-1.5S", "PT0S"]),
        (pa.array([Decimal(1200)], pa.decimal128(5, -2)), ["1200"]),
    ],
)
@pytest.mark.parametrize("path", ["input.arrow", "input.arrows"])
def test_types_that_only_arrow_files_have(column, expected, path):
    assert read_values(write_arrow_table(pa.table({"v": column}), path)) == expected


@pytest.mark.parametrize(
    "column",
    [
        pa.UnionArray.from_sparse(pa.array([0], pa.int8()), [pa.array([1])]),
        pa.array([2**62], pa.timestamp("s")),
        pa.array([86_400], pa.int32()).view(pa.time32("s")),
    ],
)
def test_value_that_no_column_holds_is_refused_with_its_column(column):
    with pytest.raises(InputError, match="column 'measurement'"):
        rows_of(write_arrow_table(pa.table({"measurement": column}), "input.arrow"))


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("'{\"a\":1}'::JSON", '{"a":1}'),
        (f"'{UUID}'::UUID", str(UUID)),
        ("INTERVAL '7 months 19 days 3.5 seconds'", "P7M19DT3.5S"),
        ("[{'i': INTERVAL 1 DAY, 'j': '1'::JSON}]", [{"i": "P1D", "j": "1"}]),
        ("MAP {1: INTERVAL 1 DAY}", {1: "P1D"}),
    ],
)
def test_logical_types_of_duckdb(expression, expected):
    assert read_values(write_with_duckdb(expression)) == [expected]


@pytest.mark.parametrize("expression", ["DATE '5000000-01-31'", "[TIMESTAMP 'infinity']"])
def test_date_beyond_the_calendar_is_copied_but_not_formatted(expression):
    push(write_with_duckdb(expression), "copy.parquet")
    assert pq.read_table("copy.parquet")["v"].equals(
        pq.read_table("input.parquet")["v"].cast(pq.read_schema("copy.parquet")[0].type)
    )
    for text_format in TEXT_FORMATS:
        with pytest.raises(rm.RowmillError, match="Column 'v'"):
            push("input.parquet", f"copy.{text_format}")


def test_variants_equal_duckdb_json():
    wide_object = ", ".join(f"'k{index}': {index}" for index in range(300))
    values = [
        "{'size': 17, 'tags': ['a', NULL], 'inner': {'é': true}}",
        "{'size': 'large'}",
        "{'other': 1.5::DOUBLE}",
        f"{{{wide_object}}}",
        "range(300)",
        "repeat('x', 70000)",
        "-5::TINYINT",
        "9007199254740993",
        "12345678901234567890.123",
        "DATE '2024-01-31'",
        f"'{UUID}'::UUID",
    ]
    write_with_duckdb(f"unnest([{', '.join(f'({value})::VARIANT' for value in values)}])")
    expected = [text for (text,) in duckdb.sql("SELECT v::JSON FROM 'input.parquet'").fetchall()]
    actual = read_values("input.parquet")
    assert [json.loads(text, parse_float=Decimal) for text in actual] == [
        json.loads(text, parse_float=Decimal) for text in expected
    ]


def write_int96(columns, path="input.parquet"):
    pq.write_table(pa.table(columns), path, use_deprecated_int96_timestamps=True, store_schema=False, row_group_size=2)
    return path


def test_int96_timestamps_keep_their_range_and_precision():
    dates = [datetime.datetime(9999, 12, 31), datetime.datetime(1, 1, 1), None]
    nanoseconds = [0, None, 1_706_695_200_123_456_789]
    columns = {"date": dates, "nested": [[date] for date in dates], "exact": pa.array(nanoseconds, pa.timestamp("ns"))}
    collector = rm.collect()
    push(write_int96(columns), collector)
    assert collector.frame["date"].to_list() == dates
    assert collector.frame["nested"].to_list() == columns["nested"]
    assert collector.frame["exact"].dt.epoch("ns").to_list() == nanoseconds


def test_row_groups_are_read_when_the_footer_counts_no_rows(bucket):
    pq.write_table(pa.table({"v": [1, 2, 3]}), "input.parquet")
    content = Path("input.parquet").read_bytes()
    # In Thrift's compact encoding: the field num_rows, the value 3, and the field row_groups.
    offset = content.rindex(b"\x16\x06\x19\x1c")
    content = content[: offset + 1] + b"\0" + content[offset + 2 :]
    assert pq.read_metadata(save("input.parquet", content)).num_rows == 0
    assert read_values("input.parquet") == read_values(bucket.put("input.parquet", content)) == [1, 2, 3]


@pytest.mark.parametrize(
    ("column", "options"),
    [
        (pa.array(map(Decimal, range(9000)), pa.decimal128(7, 3)), {"use_byte_stream_split": True}),
        (pa.array([uuid.UUID(int=number).bytes for number in range(9000)], pa.uuid()), {}),
    ],
)
def test_row_groups_of_an_object_get_the_same_decoder(bucket, column, options):
    pq.write_table(pa.table({"v": column}), "input.parquet", row_group_size=2000, use_dictionary=False, **options)
    address = bucket.put("input.parquet", Path("input.parquet").read_bytes())
    expected = [value if isinstance(value, Decimal) else str(value) for value in column.to_pylist()]
    assert read_values("input.parquet") == read_values(address) == expected


def test_page_checksums_are_verified():
    options = {"write_page_checksum": True, "compression": "none", "use_dictionary": False}
    pq.write_table(pa.table({"v": range(1000)}), "input.parquet", **options)
    assert read_values("input.parquet") == list(range(1000))
    content = bytearray(Path("input.parquet").read_bytes())
    content[2000] ^= 1
    with pytest.raises(InputError, match="checksum"):
        rows_of(save("input.parquet", bytes(content)))


def test_declared_sort_order_is_not_trusted():
    pq.write_table(pa.table({"v": [2, 3, 1]}), "input.parquet", sorting_columns=[pq.SortingColumn(0)])
    collector = rm.collect()
    push("input.parquet", rm.sort("v"), collector)
    assert collector.frame["v"].to_list() == [1, 2, 3]


@pytest.mark.parametrize("extension", ["parquet", "arrow"])
def test_polars_only_types_are_copied(extension):
    frame = pl.DataFrame({"v": pl.Series([2**100], dtype=pl.Int128), "e": pl.Series(["a"], dtype=pl.Enum(["b", "a"]))})
    collector = rm.collect()
    push(frame, f"input.{extension}")
    push(f"input.{extension}", collector)
    assert collector.frame.equals(frame)
    assert collector.frame.schema == frame.schema


@pytest.mark.parametrize("frequency", ["M", "Q-MAR", "W", "D", "h", "Y"])
def test_pandas_frame_survives_a_copy(frequency):
    columns = {"v": pd.period_range("2024-01-31", periods=2, freq=frequency), "range": pd.interval_range(0, 2)}
    frame = pd.DataFrame(columns | {"count": pd.array([1, None], "Int64")}, pd.RangeIndex(7, 9, name="id"))
    frame.to_parquet("input.parquet")
    assert read_values("input.parquet") == read_values(frame) == list(map(str, frame["v"]))
    assert read_values("input.parquet", "id") == [7, 8]
    push("input.parquet", rm.sort("id", descending=True), "copy.parquet")
    pd.testing.assert_frame_equal(pd.read_parquet("copy.parquet"), frame[::-1], check_index_type=False)


@pytest.mark.parametrize("extension", ["parquet", "arrow"])
def test_file_metadata_is_carried_while_it_applies(extension):
    for name in ("a", "b"):
        table = pa.table({"id": [1], "v": [2]}, metadata={"license": "CC0", "part": name})
        write_arrow_table(table, f"{name}.{extension}")
    push(f"a.{extension}", f"copy.{extension}", rm.write(f"subset.{extension}", columns="id"))
    push(f"[ab].{extension}", f"both.{extension}")
    assert read_arrow_table(f"copy.{extension}").schema.metadata == {b"license": b"CC0", b"part": b"a"}
    assert read_arrow_table(f"both.{extension}").schema.metadata == {b"license": b"CC0"}
    assert not read_arrow_table(f"subset.{extension}").schema.metadata


@pytest.mark.parametrize(
    "step",
    [
        pl.lit("x").alias("v"),
        rm.map_rows(lambda row: {**row, "v": "x"}),
        rm.map_batches(lambda rows: rows.with_columns(v=pl.lit("x"))),
    ],
)
def test_column_that_a_step_sets_is_written_with_its_new_type(step):
    push(write_arrow_table(pa.table({"v": UUIDS}), "input.parquet"), step, "copy.parquet")
    assert pq.read_table("copy.parquet")["v"].to_pylist() == ["x", "x"]


def test_objects_without_fields_are_refused_for_parquet():
    with pytest.raises(JobError, match="column 'v'"):
        push(save("input.jsonl", '{"id": 1, "v": [{}]}\n'), "copy.parquet")


@pytest.mark.parametrize("name", ["^x$", "*"])
@pytest.mark.parametrize(
    "values", [["a"], [1.5], [[1.5]], [{"^y$": float("nan")}], [b"a"], [INSTANT], [datetime.timedelta(1)], [None]]
)
def test_column_named_like_a_pattern_is_written_in_every_format(name, values):
    paths = [f"copy.{extension}" for extension in (*TEXT_FORMATS, "parquet", "arrow")]
    push(pa.table({"id": [1], name: values}), *paths)
    assert all(list(rows_of(path)[0]) == ["id", name] for path in paths)


GEOMETRIES = shapely.from_wkt(
    [
        "POINT (0.30000000000000004 -1e-300)",
        "POINT EMPTY",
        "POINT ZM (1 2 3 4)",
        "LINESTRING Z (0 0 1, 1 1 2)",
        "LINESTRING M (0 0 1, 1 1 2)",
        "POLYGON ((0 0, 9 0, 9 9, 0 0), (1 0.5, 2 0.5, 2 1, 1 0.5))",
        "MULTIPOINT ((0 0), (1 1))",
        "MULTILINESTRING ((0 0, 1 1), EMPTY)",
        "MULTIPOLYGON (((0 0, 1 0, 1 1, 0 0)))",
        "GEOMETRYCOLLECTION (POINT (1 2), POLYGON EMPTY, GEOMETRYCOLLECTION EMPTY)",
    ]
)


@pytest.mark.parametrize("options", [{"flavor": "iso"}, {"byte_order": 0, "include_srid": True}])
def test_wkt_has_the_exact_coordinates(options):
    texts = format_as_wkt(pl.Series(list(shapely.to_wkb(shapely.set_srid(GEOMETRIES, 4326), **options))))
    assert list(shapely.to_wkb(shapely.from_wkt(texts.to_list()))) == list(shapely.to_wkb(GEOMETRIES))


def make_sites(geometries, crs="EPSG:4258"):
    columns = {"id": np.arange(len(geometries)), "x": np.arange(len(geometries), dtype=float)}
    return geopandas.GeoDataFrame(columns, geometry=geopandas.GeoSeries(geometries, crs=crs))


@pytest.mark.parametrize(
    ("index", "crs", "options"),
    [
        (0, "EPSG:4258", {}),
        (9, None, {}),
        (5, "EPSG:3857", {"write_covering_bbox": True}),
        *((index, "OGC:CRS84", {"geometry_encoding": "geoarrow"}) for index in (0, 3, 5, 6, 8)),
    ],
)
def test_geopandas_reads_a_copy(index, crs, options):
    sites = make_sites([GEOMETRIES[index], None], crs)
    sites.to_parquet("sites.parquet", **options)
    outputs = ["copy.parquet", "copy.feather", rm.write("subset.parquet", columns="geometry"), "id={id}/part.parquet"]
    push("sites.parquet", *outputs, *(f"copy.{text_format}" for text_format in TEXT_FORMATS))
    assert list(geopandas.read_parquet("copy.parquet").columns) == list(sites.columns)
    copies = [*map(geopandas.read_parquet, ["copy.parquet", "subset.parquet"]), geopandas.read_feather("copy.feather")]
    for copy in copies:
        assert list(copy.geometry) == list(sites.geometry)
        assert copy.crs == sites.crs
    assert geopandas.read_parquet("id=0/part.parquet").crs == sites.crs
    for text_format in TEXT_FORMATS:
        assert list(shapely.from_wkt(read_values(f"copy.{text_format}", "geometry"))) == list(sites.geometry)


@pytest.mark.parametrize("options", ["", ", GEOPARQUET_VERSION 'NONE'"])
def test_geometry_of_duckdb(options):
    push(write_with_duckdb("'POINT (1 2)'::GEOMETRY", options), "copy.csv")
    assert csv_rows("copy.csv") == [{"v": "POINT (1 2)"}]
    assert rows_of("input.parquet", types={"v": bytes}) == [{"v": shapely.Point(1, 2).wkb}]


@pytest.mark.parametrize(
    "make_step",
    [
        lambda: rm.sort("x"),
        lambda: rm.join(pl.DataFrame({"id": [0, 1], "name": ["a", "b"]}), on="id"),
        lambda: rm.map_rows(lambda row: {**row, "y": 1}),
        lambda: rm.map_batches(lambda rows: rows),
        lambda: rm.changes("state", key="id", old=True),
        lambda: rm.nearest(rm.Reference.build("sites.parquet", on="x"), on="x", k=1),
    ],
)
def test_geometry_passes_through_steps(make_step):
    sites = make_sites(GEOMETRIES[[0, 5]])
    sites.to_parquet("sites.parquet")
    push("sites.parquet", make_step(), "copy.parquet", "copy.csv", rm.write("copy.db", table="sites"))
    assert list(geopandas.read_parquet("copy.parquet").geometry) == list(sites.geometry)
    for row, geometry in zip(csv_rows("copy.csv"), sites.geometry, strict=True):
        assert shapely.from_wkt(row.get("ref_geometry", row["geometry"])) == geometry


def test_changes_compares_geometry():
    job = rm.Pusher().always(rm.changes("state", key="id", deleted="deleted.csv"), "changes.csv")
    for name, longitudes in {"monday.parquet": [1, 2, 3], "tuesday.parquet": [1, 5]}.items():
        make_sites(shapely.points(longitudes, 50)).to_parquet(name)
        job.push(name)
    assert [row["_change"] for row in csv_rows("changes.csv")] == ["same", "changed"]
    assert [row["geometry"] for row in csv_rows("deleted.csv")] == ["POINT (3 50)"]
