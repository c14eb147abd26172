"""Globs, dataset directories and Hive partitions."""

import datetime
import glob
import os
from pathlib import Path

import duckdb
import polars as pl
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq
import pytest

import rowmill as rm
from rowmill.connectors.files.listing import LocalFileSystem, expand_glob
from rowmill.errors import InputError
from tests.helpers import rows_of

pytestmark = pytest.mark.usefixtures("working_directory")

ORDERS = pa.table(
    {
        "id": [1, 2, 3, 4, 5],
        "status": ["open", "a/b=c %41 é", None, "open", "Open"],
        "year": [2023, 2024, 2024, -5, None],
        "day": [datetime.date(2024, 1, day) for day in (1, 1, 2, 2, 3)],
        "zip": ["00501", "10001", "10001", "00501", "10001"],
    }
)
PARTITION_COLUMNS = ORDERS.column_names[1:]


def write_files(text_by_path):
    for path, text in text_by_path.items():
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_text(text)


def read_sorted_rows(*inputs):
    collector = rm.collect()
    rm.Pusher().always(collector).push(*inputs)
    return collector.frame.sort("id").to_dicts()


def write_with_pyarrow(directory):
    pq.write_to_dataset(ORDERS, directory, partition_cols=PARTITION_COLUMNS)


def write_with_duckdb(directory):
    with duckdb.connect() as connection:
        connection.register("orders", ORDERS)
        connection.execute(f"COPY orders TO '{directory}' (FORMAT parquet, PARTITION_BY (status, year, day, zip))")


def write_with_polars(directory):
    pl.DataFrame(ORDERS).write_parquet(directory, partition_by=PARTITION_COLUMNS)


@pytest.mark.parametrize("write_dataset", [write_with_pyarrow, write_with_duckdb, write_with_polars])
def test_partition_directories_are_columns(write_dataset):
    Path("run=7").mkdir()
    write_dataset("run=7/orders")
    write_files({"run=7/orders/_SUCCESS": "", "run=7/orders/.part.crc": "x", "run=7/orders/_temporary/0.parquet": "x"})
    pattern = "run=7/orders/*/*/*/*/*.parquet"
    expanded_by_shell = [str(path) for path in Path().glob(pattern)]
    for inputs in (["run=7/orders"], ["run=7/orders/"], [pattern], expanded_by_shell):
        assert read_sorted_rows(*inputs) == ORDERS.to_pylist()
    assert sorted(rm.read("run=7/orders").files) == sorted(map(Path, expanded_by_shell))


def test_directory_of_one_partition_adds_no_column():
    """A daily snapshot in `day=.../` would otherwise differ from the last one in every row."""
    write_files({"feed/day=2024-01-01/part.csv": "id\n1\n"})
    assert rows_of("feed/day=2024-01-01") == rows_of("feed/day=2024-01-01/*.csv") == [{"id": "1"}]


def test_partition_columns_of_delimited_text_are_untyped_text():
    write_files({"feed/n=7/part.csv": "id\n1\n", "feed/n=x/part.csv": "id\n2\n"})
    assert rows_of("feed") == [{"id": "1", "n": "7"}, {"id": "2", "n": "x"}]
    assert rows_of("feed", types={"n": int}, rejects="rejects.csv") == [{"id": "1", "n": 7}]


def test_file_that_moves_to_another_partition_is_a_new_delivery():
    write_files({"feed/status=open/part-0.csv": "id\n1\n"})
    job = rm.Pusher().always(rm.changes("state", key="id"), "changes.csv")
    job.push("feed")
    Path("feed/status=open").rename("feed/status=closed")
    assert not job.push("feed").already_applied
    assert rows_of("changes.csv")[0]["_change"] == "changed"
    assert [part.name for part in rm.read("feed").list_parts()] == ["status=closed/part-0.csv"]


def test_partitioned_objects_are_read(bucket):
    write_with_pyarrow("orders")
    for path in Path("orders").rglob("*.parquet"):
        bucket.put(str(path), path.read_bytes())
    bucket.put("orders/_SUCCESS", b"")
    bucket.put("orders/.hidden.parquet", b"x")
    for pattern in ("orders", "orders/", "orders/**/*.parquet"):
        assert read_sorted_rows(f"s3://{bucket.name}/{pattern}") == ORDERS.to_pylist()


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("feed/_delta_log/0.json", "Delta Lake"),
        ("feed/metadata/v1.metadata.json", "Iceberg"),
        ("feed/notes.jsonl", r"several formats.*glob"),
    ],
)
def test_directory_that_is_no_plain_dataset_is_refused(path, message):
    write_files({"feed/part.csv": "id\n1\n", path: "{}"})
    with pytest.raises(InputError, match=message):
        rows_of("feed")


@pytest.mark.parametrize(
    "pattern",
    [
        "*",
        "*/*.csv",
        "**/*.csv",
        "a/**",
        "**/b/**/?.csv",
        "a/.*",
        "*/b/1.csv",
        "./[a-c]*/[!1].csv",
        "x/*",
        "*/",
        "a//*",
    ],
)
def test_glob_matches_the_files_of_the_standard_library(pattern):
    names = ["1.csv", "a/1.csv", "a/2.csv", "a/.3.csv", "a/b/1.csv", "a/b/b/2.csv", ".d/1.csv", "c.csv/2.csv"]
    write_files(dict.fromkeys(names, ""))
    expected = {Path(path) for path in glob.glob(pattern, recursive=True) if Path(path).is_file()}  # noqa: PTH207
    assert sorted(Path(entry.path) for entry in expand_glob(pattern, LocalFileSystem())) == sorted(expected)


@pytest.mark.parametrize("pattern", ["feed", "feed/*/*.csv", "feed/**/*.csv", "feed/*/rows.csv"])
def test_inaccessible_directory_is_refused(pattern, monkeypatch):
    write_files({"feed/east/rows.csv": "id\n1\n", "feed/west/rows.csv": "id\n2\n"})

    def deny_access(function):
        def call(path=".", **options):
            if str(path).startswith("feed/west"):
                raise PermissionError(13, "Permission denied", path)
            return function(path, **options)

        return call

    # File modes do not restrict root.
    monkeypatch.setattr(os, "scandir", deny_access(os.scandir))
    monkeypatch.setattr(os, "stat", deny_access(os.stat))
    with pytest.raises(InputError, match=r"feed/west.*Permission denied"):
        rows_of(pattern)


def test_prefix_that_cannot_be_listed_is_refused(bucket, monkeypatch):
    import s3fs

    bucket.put("feed/east/rows.csv", b"id\n1\n")
    bucket.put("feed/west/rows.csv", b"id\n2\n")
    list_objects = s3fs.S3FileSystem._lsdir

    async def deny_listing(self, path, *arguments, **options):
        if path.rstrip("/").endswith("west"):
            raise PermissionError("Access Denied")
        return await list_objects(self, path, *arguments, **options)

    monkeypatch.setattr(s3fs.S3FileSystem, "_lsdir", deny_listing)
    for pattern in ("feed", "feed/*/*.csv", "feed/**/*.csv"):
        with pytest.raises(InputError, match="Access Denied"):
            rows_of(f"s3://{bucket.name}/{pattern}")


def test_written_partitions_are_read_by_other_programs():
    pattern = "orders/status={status}/year={year}/day={day}/zip={zip}/part.parquet"
    job = rm.Pusher().always(pattern)
    job.push(ORDERS.set_column(1, "status", pa.array(["gone"] * 5)))
    job.push(ORDERS)
    assert read_sorted_rows("orders") == ORDERS.to_pylist()
    partitioning = pyarrow.dataset.partitioning(ORDERS.schema.remove(0), flavor="hive")
    assert pq.read_table("orders", partitioning=partitioning).sort_by("id") == ORDERS
    query = "SELECT id, status, year, day, zip FROM 'orders/**/*.parquet' ORDER BY id"
    assert duckdb.sql(query).fetchall() == [tuple(row.values()) for row in ORDERS.to_pylist()]
    assert (
        pl.read_parquet("orders/**/*.parquet", hive_partitioning=True)
        .sort("id")["status"]
        .equals(pl.Series(ORDERS["status"]))
    )


@pytest.mark.parametrize("extension", ["parquet", "csv"])
def test_every_partition_value_has_its_own_directory(extension):
    values = ["us", "US", "Us", "", None, "__HIVE_DEFAULT_PARTITION__", "../x", "a.", "%41", "_x", "é" * 100]
    frame = pl.DataFrame({"id": range(len(values)), "_v": values})
    rm.Pusher().always(rm.write(f"out/_v={{_v}}/part.{extension}", columns="id")).push(frame)
    assert [row["_v"] for row in read_sorted_rows(rm.read("out", types={"id": int}))] == values
    assert len({path.name.casefold() for path in Path("out").glob("_v=*")}) == len(values)


def test_partition_value_is_never_shortened():
    with pytest.raises(rm.RowmillError, match="column 'v' is too long"):
        rm.Pusher().always("out/v={v}/part.parquet").push([{"id": 1, "v": "x" * 300}])
