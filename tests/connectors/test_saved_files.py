"""Files as people, their editors and their scripts leave them."""

import bz2
import gzip
import io
import json
import lzma
import math
import os
import zipfile
from pathlib import Path

import openpyxl
import polars as pl
import pytest

import rowmill as rm
from rowmill.cli import main
from tests.connectors.common import push
from tests.helpers import csv_rows, rows_of, save

CLEAN = 'id,name,price\n1,"Zoë, M",1.50\n2,a b,\n'
ROWS = [{"id": "1", "name": "Zoë, M", "price": "1.50"}, {"id": "2", "name": "a b", "price": None}]
BATCHES = pytest.mark.parametrize("batch_rows", [1, None])


def zipped(**members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


@BATCHES
@pytest.mark.parametrize(
    "content",
    [
        'id, name, price\n1, "Zoë, M", 1.50\n2, a b, \n',
        'id;  name;     price\r\n1;   "Zoë, M"; 1.50\r\n2;   a b;\r\n;  ; \r\n',
        'id, name, price\n1,"Zoë, M", 1.50\n2, a b,',
        'id,,name,price\n1,,"Zoë, M",1.50\n2,,a b,\n',
        ',,,,,\n,,id,name,price,\n,,1,"Zoë, M",1.50,\n,,2,a b,,\n',
    ],
)
def test_spaced_separators_and_empty_columns(content, batch_rows):
    assert rows_of(save("in.csv", content), batch_rows) == ROWS


def test_spaces_stay_where_they_are_not_the_files_habit():
    assert rows_of(save("in.csv", "a,b\n1, x\n")) == [{"a": "1", "b": " x"}]
    assert rows_of(save("in.csv", "a, b\n1, x\n"), sep=",") == [{"a": "1", "b": " x"}]
    assert rows_of(save("in.csv", 'a, b\n1, " x,  y\n, z"\n')) == [{"a": "1", "b": " x,  y\n, z"}]


def test_a_late_value_in_an_empty_column_is_a_bad_row():
    with pytest.raises(rm.BadRowError, match="record 201: there is a value in a column with no name"):
        rows_of(save("in.csv", "a,,b\n" + "1,,2\n" * 200 + "1,x,2\n"))


@pytest.mark.parametrize(
    "lines",
    [
        ["tags", "red;blue", "green;red"],
        ["tags", "red;blue", "green;pink"],
        ["mail to", "a@x.org;b@x.org", "c@x.org;d@x.org"],
        ["lat and lon", "1.5;2", "3;4"],
        ["code", "A1|B2", "C3|D4"],
    ],
)
def test_one_column_whose_values_all_hold_a_separator(lines):
    report = push(save("in.csv", "\n".join(lines)), out := rm.collect())
    assert out.frame.to_dict(as_series=False) == {lines[0]: lines[1:]}
    assert "read as a single column" in report.notices[0]


@pytest.mark.parametrize(
    "content",
    ["Staff list\nname;city\nAda;London", "Staff\n\nname;city\nAda;London", "Sales\nname;2023\nA1;4", "x\na,b\nc,d"],
)
def test_a_title_is_not_taken_for_one_column(content):
    with pytest.raises(rm.InputError, match="skip="):
        rows_of(save("in.csv", content))


def test_a_zero_byte_in_a_value_is_text():
    assert rows_of(save("in.csv", "a,b\nx\0\0,1\n")) == [{"a": "x\0\0", "b": "1"}]
    assert rows_of(save("in.csv", "xy\0\0,1\n"), names=["a", "b"]) == [{"a": "xy\0\0", "b": "1"}]
    for header in (True, False):
        with pytest.raises(rm.InputError, match="encoding="):
            rows_of(save("in.csv", CLEAN.encode("utf-16-le")), header=header)


@pytest.mark.parametrize(
    ("format", "pack"),
    [
        ("csv.gz", gzip.compress),
        ("csv.bz2", bz2.compress),
        ("csv.xz", lzma.compress),
        ("csv.zip", lambda data: zipped(**{"t.csv": data, "__MACOSX/._t.csv": b""})),
    ],
)
def test_packed_text(format, pack):
    packed = pack(CLEAN.encode())
    assert rows_of(save(f"in.{format}", packed)) == ROWS
    with pytest.raises(rm.InputError, match=f"format='{format}'"):
        rows_of(save("in.csv", packed))
    assert rows_of("in.csv", format=format) == ROWS
    with pytest.raises(rm.InputError, match=f"in.{format}"):
        rows_of(save(f"in.{format}", packed[:-12]), rejects="bad.csv")


def test_a_zip_archive_has_the_format_of_its_one_file():
    assert rows_of(save("in.zip", zipped(**{"folder/t.jsonl": '{"a": 1}'}))) == [{"a": 1}]
    with pytest.raises(rm.InputError, match="holds 2 files"):
        rows_of(save("in.zip", zipped(a="a\n", b="b\n")))


def test_a_workbook_under_another_name_is_recognised():
    openpyxl.Workbook().save("in.csv")
    with pytest.raises(rm.InputError, match="format='xlsx'"):
        rows_of("in.csv")


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("1,234", {"thousands": ","}),
        ("1,234.0", {"thousands": ","}),
        ("1.234", {"thousands": ".", "decimal_comma": True}),
        ("1\u00a0234,0", {"thousands": " ", "decimal_comma": True}),
        ("1'234", {"thousands": "'"}),
    ],
)
def test_grouped_digits(text, options):
    save("in.tsv", f"n\tnote\n{text}\t1,2 or 3.4\n")
    with pytest.raises(rm.BadRowError, match="thousands="):
        rows_of("in.tsv", types={"n": float}, decimal_comma=options.get("decimal_comma", False))
    assert rows_of("in.tsv", types={"n": float}, **options) == [{"n": 1234, "note": "1,2 or 3.4"}]
    assert float(rows_of("in.tsv", **options)[0]["n"]) == 1234


def test_a_comma_that_groups_nothing_stays_bad():
    with pytest.raises(rm.BadRowError, match="'1,5'"):
        rows_of(save("in.tsv", "n\tm\n1,5\t\n"), types={"n": float}, thousands=",")


@BATCHES
def test_json_keeps_nan_and_infinity(batch_rows):
    rows = [
        {"x": 0.1, "v": [1e300, None], "s": {"f": 2.5, "t": "NaN"}, "t": 'NaN "Infinity"'},
        {"x": math.nan, "v": [-math.inf], "s": None, "t": None},
        {"x": None, "v": [], "s": {"f": math.inf, "t": "inf"}, "t": "é"},
    ]
    save("in.jsonl", "\n".join(map(json.dumps, rows)))
    assert repr(rows_of("in.jsonl", batch_rows)) == repr(rows)
    push("in.jsonl", "out.jsonl", "out.json", "out.csv", batch_rows=batch_rows)
    spelled = [rows[0], rows[1] | {"x": "NaN", "v": ["-Infinity"]}, rows[2] | {"s": {"f": "Infinity", "t": "inf"}}]
    assert json.loads(Path("out.json").read_text()) == spelled
    assert list(map(json.loads, Path("out.jsonl").read_text().splitlines())) == spelled
    types = {"x": float, "v": pl.List(pl.Float64), "s": pl.Struct({"f": pl.Float64, "t": pl.String})}
    for name in ("out.csv", "out.jsonl"):
        assert repr(rows_of(name, types=types)) == repr(rows)


def test_half_a_surrogate_pair_is_a_bad_row():
    save("in.jsonl", '{"a":"\\ud83d\\ude00"}\n{"a":"\\ud800"}\n{"a":"\\\\ud800"}\n')
    assert rows_of("in.jsonl", rejects="bad.csv") == [{"a": "😀"}, {"a": "\\ud800"}]
    assert [row["record"] for row in csv_rows("bad.csv")] == ["2"]


def test_json_as_other_tools_write_it():
    assert rows_of(save("in.jsonl", '[\n {"a": "n/a"},\n {"a": 1.5}\n]'), null="n/a", types={"a": float}) == [
        {"a": None},
        {"a": 1.5},
    ]
    report = push(save("in.jsonl", "{'a': 1}\n"), rm.collect(), rejects="bad.csv")
    assert "not valid JSON" in report.notices[0]


@pytest.mark.parametrize("format", ["csv", "json", "csv.gz"])
def test_a_run_that_fails_on_its_first_row_prints_nothing(format, capfdbinary):
    assert main(["copy", save("in.csv", "a,b\n1\n"), "--output-format", format]) == 1
    assert capfdbinary.readouterr().out == b""


def test_odd_and_mistyped_names():
    name = save(os.fsdecode(b"\xff.csv"), "a,b\n1\n")
    rows_of(name, rejects="bad.csv")
    assert csv_rows("bad.csv")[0]["file"] == "\\xff.csv"
    with pytest.raises(rm.InputError, match=r"Did you mean bad\.csv"):
        rows_of("bad.cvs")


def test_closed_standard_input(monkeypatch):
    monkeypatch.setattr("sys.stdin", None)
    with pytest.raises(rm.InputError, match="standard input: it is closed"):
        rows_of("-")
