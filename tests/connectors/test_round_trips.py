"""Every Arrow type, with extreme values, through each format and database and back.

A value comes back as PyArrow reads the source, or its row or the whole push is refused with the column named.
"""

import random

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import rowmill as rm
from rowmill.dtypes import iterate_leaf_types
from tests.arrow_samples import SAMPLES, read_values

COLUMN = "payload"
FILE_FORMATS = ["csv", "jsonl", "xlsx"]
every_type = pytest.mark.parametrize("type_name", SAMPLES)


def make_table(type_name):
    """Return the sample's values and a null, in a seeded order. The ordinary value has the id 0."""
    values = SAMPLES[type_name]
    if not (pa.types.is_union(values.type) or pa.types.is_run_end_encoded(values.type)):
        values = pa.concat_arrays([values, pa.nulls(1, values.type)])
    ids = random.Random(type_name).sample(range(len(values)), len(values))
    return pa.table({"id": ids, COLUMN: pa.concat_arrays([values[index : index + 1] for index in ids])})


def write_arrow(table, path):
    with pa.ipc.new_file(path, table.schema) as writer:
        writer.write_table(table)
    return path


def read_by_id(table):
    return dict(zip(map(int, table["id"].to_pylist()), read_values(table[COLUMN]), strict=True))


def copy_rows(source, output):
    """Return how many rows were rejected, or None if the push was refused. Both must name the column."""
    rejects = rm.collect()
    try:
        rm.Pusher(rejects=rejects).always(output).push(source)
    except rm.RowmillError as error:
        message = str(error)
    else:
        assert all(COLUMN in cause for cause in rejects.frame["cause"]), rejects.frame["cause"].to_list()
        return rejects.frame.height
    assert COLUMN in message
    return None


def assert_read_equals_pyarrow(source, table):
    reject_count = copy_rows(source, "copy.arrow")
    if reject_count is not None:
        copied = pa.ipc.open_file("copy.arrow").read_all()
        assert_rows_are_unchanged(read_by_id(copied), table, reject_count)
    return reject_count


def assert_rows_are_unchanged(actual, table, reject_count):
    expected = read_by_id(table)
    assert actual == {key: expected[key] for key in actual}
    assert len(actual) + reject_count == len(expected)
    assert 0 in actual


def assert_round_trip(type_name, target, **options):
    table = make_table(type_name)
    source = write_arrow(table, "source.arrow")
    collector = rm.collect()
    if copy_rows(source, collector) is None:
        return
    dtype = collector.frame.schema[COLUMN]
    write_rejects = copy_rows(source, rm.write(target, **options))
    if write_rejects is None:
        # Some values end the push, so the others are written without them.
        rows = [table.slice(index, 1) for index in range(len(table))]
        rows = [row for row in rows if copy_rows(row, "trial.csv") is not None]
        table = pa.concat_tables(rows) if rows else table
        write_rejects = copy_rows(table, rm.write(target, **options))
        if write_rejects is None:
            assert dtype.is_nested()
            assert pl.Binary in iterate_leaf_types(dtype)
            return
    is_hexadecimal = dtype == pl.Binary and not (options or target.endswith(("parquet", "arrow")))
    types = {} if is_hexadecimal or dtype == pl.Null else {COLUMN: dtype}
    read_rejects = copy_rows(rm.read(target, types=types, **options), "result.arrow")
    assert read_rejects is not None
    actual = read_by_id(pa.ipc.open_file("result.arrow").read_all())
    if is_hexadecimal:
        actual = {key: None if text is None else bytes.fromhex(text) for key, text in actual.items()}
    assert_rows_are_unchanged(actual, table, write_rejects + read_rejects)


@every_type
def test_arrow_file_and_table_are_read_as_pyarrow_reads_them(type_name):
    table = make_table(type_name)
    assert_read_equals_pyarrow(write_arrow(table, "source.arrow"), table)
    assert_read_equals_pyarrow(table, table)


@every_type
def test_parquet_is_read_and_written_as_pyarrow_does(type_name):
    table = make_table(type_name)
    try:
        pq.write_table(table, "source.parquet")
    except pa.ArrowNotImplementedError, pa.ArrowInvalid:
        source = write_arrow(table, "source.arrow")
    else:
        source = "source.parquet"
        table = pq.read_table(source)
    reject_count = copy_rows(source, "copy.parquet")
    if reject_count is not None:
        assert_rows_are_unchanged(read_by_id(pq.read_table("copy.parquet")), table, reject_count)


@pytest.mark.slow
@every_type
@pytest.mark.parametrize("extension", FILE_FORMATS)
def test_file_round_trip(extension, type_name):
    assert_round_trip(type_name, f"target.{extension}")


@pytest.mark.slow
@every_type
def test_database_round_trip(database, type_name):
    assert_round_trip(type_name, database.url, table="target")
