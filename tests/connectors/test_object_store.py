# ruff: noqa: F811
import gzip
import io
import socket
import sys
import traceback
from pathlib import Path

import openpyxl
import polars as pl
import pytest

import rowmill as rm
from rowmill.errors import InputError, JobError
from tests.connectors.common import push
from tests.helpers import csv_rows, rows_of, save, snapshot
from tests.object_store import KEY, SECRET, bucket, s3_server  # noqa: F401

ROWS = pl.DataFrame({"id": [f"{n:05}" for n in range(30_000)], "note": ['a "b",\nc', "é", None] * 10_000})


def _bytes(write):
    buffer = io.BytesIO()
    write(buffer)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("t.csv", lambda: _bytes(ROWS.write_csv)),
        ("t.csv.gz", lambda: gzip.compress(_bytes(ROWS.write_csv))),
        ("t.csv.zst", lambda: _bytes(lambda file: ROWS.write_csv(file, compression="zstd"))),
        ("a folder/é #1 [x].CSV", lambda: ROWS.write_csv(separator="\t").encode("utf-16")),
        ("t.jsonl", lambda: _bytes(ROWS.write_ndjson)),
        ("t.json", lambda: _bytes(ROWS.write_json)),
        ("t.parquet", lambda: _bytes(lambda file: ROWS.write_parquet(file, row_group_size=7000))),
        ("t.arrow", lambda: _bytes(ROWS.write_ipc)),
    ],
)
def test_an_object_gives_the_rows_of_the_file(bucket, name, make):
    assert rows_of(bucket.put(name, make())) == ROWS.to_dicts()


def test_a_workbook(bucket):
    book = openpyxl.Workbook()
    book.active.append(["id"])
    book.active.append([7])
    assert rows_of(bucket.put("t.xlsx", _bytes(book.save))) == [{"id": 7}]


def test_globs_and_expressions_read_in_order_of_name(bucket):
    for name in ("in/part2.csv.gz", "in/part1.csv.gz", "in/other.csv.gz", "in/old/part3.csv.gz"):
        bucket.put(name, gzip.compress(f"name\n{name}\n".encode()))
    bucket.put("in/", b"")

    def names(pattern, **options):
        return [row["name"][3:-7] for row in rows_of(f"s3://{bucket.name}/{pattern}", **options)]

    assert names("in/part*.csv.gz") == names("in", match=r"part\d\.csv\.gz") == ["part1", "part2"]
    assert names("in/**/part*.gz") == ["old/part3", "part1", "part2"]
    assert names("in") == ["old/part3", "other", "part1", "part2"]
    assert names("in/*") == ["other", "part1", "part2"]
    for pattern, message in [("in/*.tsv", "No file matches"), ("none.csv", "There is no file")]:
        with pytest.raises(InputError, match=message):
            names(pattern)
    with pytest.raises(InputError, match="s3://absent/"):
        rows_of("s3://absent/*.csv")


def test_a_bad_row_names_the_object(bucket):
    address = bucket.put("t.csv", b"a,b\n1,2\n3\n")
    assert len(rows_of(address, rejects="bad.csv")) == 1
    assert {address, "2", "3"} <= set(csv_rows("bad.csv")[0].values())


def test_a_delivery_is_known_by_size_and_etag(bucket):
    job = rm.Pusher().always(rm.changes("state", key="id"), rm.write("out.csv"))
    pattern = f"s3://{bucket.name}/part*.csv"
    bucket.put("part1.csv", b"id,v\n1,a\n")
    assert not job.push(pattern).already_applied
    before = snapshot(".")
    assert job.push(pattern).already_applied
    assert snapshot(".") == before
    bucket.put("part1.csv", b"id,v\n1,b\n")
    assert not job.push(pattern).already_applied
    bucket.put("part2.csv", b"id,v\n2,b\n")
    job.push(pattern)
    assert [row["_change"] for row in csv_rows("out.csv")] == ["same", "new"]


def test_beside_a_local_file(bucket):
    both = rm.side_by_side(bucket.put("a.csv", b"id\n1\n"), save("b.csv", "v\nx\n"))
    with pytest.raises(JobError, match=r"b\.csv"):
        push(both, rm.write("b.csv"))
    assert [push(both, rm.changes("state", key="id")).already_applied for _ in range(2)] == [False, True]


def test_an_object_that_is_replaced_in_mid_job_commits_nothing(bucket):
    content = b"id\n" + b"1234567\n" * 2_000_000
    address = bucket.put("t.csv", content)

    def replace(rows):
        if rows.height and not Path("replaced").exists():
            Path("replaced").touch()
            bucket.put("t.csv", content.replace(b"7", b"8"))
        return rows

    with pytest.raises(InputError, match="changed while the job ran"):
        push(address, rm.map_batches(replace), rm.write("out.csv"), batch_rows=20_000)
    assert not Path("out.csv").exists()


def test_settings_stand_in_for_the_environment(bucket, monkeypatch):
    address = bucket.put("t.csv", b"id\n1\n")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    with pytest.raises(InputError, match=r"credentials.*settings="):
        rows_of(address)
    source = rm.read(address, settings=bucket.settings | {"anon": "false"})
    report = push(source, rm.changes("state", key="id"), rm.write("out.csv"))
    assert csv_rows("out.csv")[0]["id"] == "1"
    written = b"".join(snapshot(".").values()).decode("latin-1") + repr(source) + repr(report) + str(report)
    assert SECRET not in written
    assert KEY not in written


def test_no_failure_shows_a_credential(bucket):
    address = bucket.put("t.csv", b"id\n1\n")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        unreachable = f"http://user:{'hunter' + '2'}@127.0.0.1:{closed.getsockname()[1]}"
        once = {"config_kwargs": {"retries": {"total_max_attempts": 1}}}
        for path, settings in [
            (f"s3://{KEY}:{SECRET}@{bucket.name}/t.csv", {}),
            (f"{address}?X-Amz-Signature={SECRET}", {}),
            (address, {"key": f"{KEY}\n", "secret": SECRET, **once}),
            (address, {"secret_key": SECRET}),
            (address, {"endpoint_url": unreachable, **once}),
        ]:
            with pytest.raises(rm.RowmillError) as failure:
                rows_of(path, settings=settings)
            shown = "".join(traceback.format_exception(failure.value))
            assert not any(secret in shown for secret in (KEY, SECRET, "hunter2"))


def test_an_output_is_refused():
    with pytest.raises(JobError, match="all-or-nothing"):
        rm.write("s3://bucket/out.csv")


def test_the_missing_extra_is_named(bucket, monkeypatch):
    monkeypatch.setitem(sys.modules, "s3fs", None)
    with pytest.raises(JobError, match=r'pip install "\.\[s3\]"'):
        rows_of(f"s3://{bucket.name}/t.csv")
