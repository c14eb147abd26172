"""Input past each stated limit is refused by name, in a process that is capped at 2 GB."""

import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import polars as pl
import pyarrow as pa
import pytest
from isal import igzip

import rowmill as rm
from rowmill.storage.streaming import FedQuery, memory_budget
from tests.helpers import rows_of, save

SHEET = b"<worksheet><sheetData>%s</sheetData></worksheet>"


def capped(flag, *command):
    script = f'ulimit {flag} 2097152 && exec "$@"'
    # Printing a backtrace needs memory too, and Polars hangs if there is none.
    environment = {**os.environ, "RUST_BACKTRACE": "0"}
    return subprocess.run(
        ["sh", "-c", script, "-", sys.executable, *command],
        capture_output=True,
        text=True,
        env=environment,
        timeout=300,
    )


def bomb(start, unit, megabytes=4096, end=b""):
    piece = igzip.compress(unit * ((16 << 20) // len(unit)))
    return igzip.compress(start) + piece * (megabytes // 16) + igzip.compress(end)


def workbook(name, cells, shared=""):
    rm.Pusher().always("base.xlsx").push([{"a": 1}])
    with (
        zipfile.ZipFile("base.xlsx") as base,
        zipfile.ZipFile(name, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as book,
    ):
        for member in base.namelist():
            book.writestr(member, SHEET % cells if "worksheets/" in member else base.read(member))
        book.writestr("xl/sharedStrings.xml", f"<sst><si><t>{shared}</t></si></sst>")
    return name


CASES = {
    "line": (lambda: save("line.csv.gz", bomb(b"a,b\n1,2\n3,", b"x")), "record 2: the record is longer than the limit"),
    "quote": (lambda: save("quote.csv.gz", bomb(b'a,b\n1,"', b'""\n')), "64 MB, or a quote never closes"),
    "header": (lambda: save("header.csv.gz", bomb(b'"a', b"\n,;\t|")), "first line: the record is longer"),
    "columns": (lambda: save("columns.csv.gz", bomb(b"a", b",", 48, b"\n1\n")), "the limit is 100,000"),
    "fields": (lambda: save("fields.csv.gz", bomb(b"a,b\n1,2\n1", b",", 48, b"\n")), "50331649 fields where 2"),
    "short rows": (lambda: save("short.csv.gz", bomb(b"a,b\n1,2\n", b"1\n")), "record 2: the row has 1 field"),
    "JSON line": (lambda: save("line.jsonl.gz", bomb(b'{"a":"', b"x")), "limit of 64 MB"),
    "depth": (lambda: save("deep.json.gz", bomb(b'[{"a":', b"[")), "deeper than the limit of 100"),
    "values": (lambda: save("values.jsonl.gz", bomb(b'{"a":[', b"1,", 48, b"1]}\n")), "limit of 2,000,000"),
    "nested fields": (
        lambda: save("fields.jsonl", "".join(json.dumps({"m": {n: 1}}) + "\n" for n in range(100_001))),
        "nested fields than the limit of 100,000",
    ),
    "cell": (lambda: workbook("cell.xlsx", b"<row><c><v>%s</v></c></row>" % (b"1" * (257 << 20))), "limit of 256 MB"),
    "repeated text": (
        lambda: workbook("text.xlsx", b'<row><c t="s"><v>0</v></c></row>' * 200_000, "x" * 32_000),
        "unpacks to more than the limit",
    ),
    "stray cell": (
        lambda: workbook("stray.xlsx", b'<row><c r="A1"><v>1</v></c><c r="CA1000000"><v>1</v></c></row>'),
        "limit of 1,024 MB, which is half the cap",
    ),
    "corners": (
        lambda: workbook("far.xlsx", b'<row><c r="A1"><v>1</v></c><c r="XFD1048576"><v>1</v></c></row>'),
        "limit of 100 million",
    ),
}
REFUSE_ALL = """
import sys, rowmill as rm
for path in sys.argv[1:]:
    try:
        rm.Pusher().always("out.csv").push(path)
    except rm.InputError as error:
        print(error, flush=True)
"""


@pytest.mark.slow
def test_each_limit_refuses_its_input_under_a_cap():
    ended = capped("-v", "-c", REFUSE_ALL, *(make() for make, _ in CASES.values()))
    assert ended.returncode == 0, ended.stdout + ended.stderr
    for (_, expected), message in zip(CASES.values(), ended.stdout.splitlines(), strict=True):
        assert expected in message
    assert not Path("out.csv").exists()


def test_a_sheet_with_a_stray_cell_is_read_under_a_cap_that_has_room():
    name = workbook("stray.xlsx", b'<row><c r="A1"><v>1</v></c><c r="A9000"><v>2</v></c></row>')
    ended = capped("-v", "-m", "rowmill", "copy", name, "-q")
    assert (ended.stdout, ended.stderr) == ("1\n2\n", "note: Skipped 8,998 empty rows of the input.\n")


RESERVED = """
import re, rowmill as rm
rm.Pusher().always(rm.sort("text"), "out.parquet").push("in.csv")
print(re.search(r"VmPeak:\\s+(\\d+)", open("/proc/self/status").read())[1])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize("flag", ["-v", "-d"])
def test_a_small_job_reserves_little_of_a_cap(flag, monkeypatch):
    monkeypatch.setenv("POLARS_MAX_THREADS", "2")
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "2")
    save("in.csv", 'text\n"b"\n"a"\n')
    ended = capped(flag, "-c", RESERVED)
    assert ended.returncode == 0, ended.stderr
    assert int(ended.stdout) < 1 << 20
    assert rows_of("out.parquet") == [{"text": "a"}, {"text": "b"}]


def test_blocks_are_cut_by_what_their_rows_spell_out():
    pl.select(text=pl.repeat("x" * 20_000, 50_000)).write_parquet("in.parquet")
    save("in.jsonl", "".join(json.dumps({n % 3000: 1}) + "\n" for n in range(6000)))
    save("in.csv", ",".join(map(str, range(5000))) + "\n1" * 6000)
    for name, most in [("in.parquet", 500), ("in.jsonl", 1500), ("in.csv", 1800)]:
        (reader,) = rm.read(name, **({"ragged": True, "sep": ","} if name == "in.csv" else {})).open(print)
        assert next(iter(reader.blocks(None))).read().rows.height < most


@pytest.mark.parametrize("step", [rm.sort("t"), rm.aggregate(rm.collect(), "t", n=pl.col("n").median())])
def test_rows_that_wait_do_not_keep_the_text_of_those_that_were_dropped(step):
    before, held = pa.total_allocated_bytes(), []

    def batches():
        for _ in range(60):
            held.append(pa.total_allocated_bytes() - before)
            yield pa.record_batch({"t": pa.array(["x" * 1000] * 4000, pa.string_view()), "n": range(4000)})

    table = pa.RecordBatchReader.from_batches(pa.schema({"t": pa.string_view(), "n": pa.int64()}), batches())
    rm.Pusher().only_if(pl.col("n") > 0, rm.stop()).always(step).push(table, workers=2)
    assert max(held) < 100 << 20


@pytest.mark.parametrize("last", ["", None])
def test_text_in_arrows_memory_cannot_escape_the_budget(last):
    before = pa.total_allocated_bytes()
    with memory_budget(1), FedQuery(pl.Schema({"t": pl.String}), pl.LazyFrame.collect) as query:
        for _ in range(40):
            query.put(pl.DataFrame({"t": pa.array(["x" * 10_000] * 1000 + [last], pa.string_view())}))
        rows = query.result()
    assert rows["t"].unique(maintain_order=True).to_list() == ["x" * 10_000, last]
    assert pa.total_allocated_bytes() - before < 150 << 20


@pytest.mark.parametrize("value", [1, True])
def test_record_with_distinct_keys_in_a_list_is_a_bad_row_under_a_memory_cap(value):
    records = [{"id": 1, "a": {"items": [{f"k{index}": value} for index in range(5000)]}}, {"id": 2}]
    save("in.jsonl", "".join(json.dumps(record) + "\n" for record in records))
    ended = capped("-v", "-m", "rowmill", "copy", "in.jsonl", "--output-columns", "id", "--rejects", "bad.csv", "-q")
    assert ended.stdout == "id\n2\n", ended.stderr
    assert "5,000 distinct keys" in Path("bad.csv").read_text()


def test_blocks_shrink_when_list_objects_have_distinct_keys():
    records = [{"items": [{f"k{(row * 50 + index) % 2000}": 1} for index in range(50)]} for row in range(200)]
    (reader,) = rm.read(save("in.jsonl", "".join(json.dumps(record) + "\n" for record in records))).open(print)
    assert 0 < next(iter(reader.blocks(None))).read().rows.height <= 12
