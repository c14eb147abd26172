"""Footers, stray quotes, empty rows, compressed streams, and the options that apply to each format."""

import bz2
import gzip
import io
import json
import lzma
import sqlite3
import subprocess
import sys
import zipfile
from compression import zstd
from contextlib import closing, redirect_stdout
from pathlib import Path

import openpyxl
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rowmill as rm
from rowmill.connectors.json_limits import may_repeat_keys
from rowmill.errors import InputError, JobError
from tests.connectors.common import push
from tests.helpers import rows_of, save

pytestmark = pytest.mark.usefixtures("working_directory")

TABLE = "id,name,price\n1,nails,2\n2,bolts,3\n"
TABLE_ROWS = [{"id": "1", "name": "nails", "price": "2"}, {"id": "2", "name": "bolts", "price": "3"}]
# Each with the number of its non-empty lines.
FOOTERS = {
    "Source: Office of Statistics\n": 1,
    "\nSource: Office of Statistics, 2024\n\n": 1,
    ",,\nNotes:,,\nPrices exclude tax,,\n,,": 2,
    "Total,,5\nPage 1 of 1,,\n": 2,
    "(2 rows)": 1,
    '"Note: two\nlines",,\n': 2,
    "These figures are provisional and may change\n": 1,
}


def run_command(*arguments, **options):
    command = [sys.executable, "-m", "rowmill", *arguments]
    return subprocess.run(command, **{"capture_output": True, "text": True, **options})


def write_workbook(path, rows):
    workbook = openpyxl.Workbook()
    for row in rows:
        workbook.active.append(row)
    workbook.save(path)
    return path


@pytest.mark.parametrize("batch_rows", [1, None])
@pytest.mark.parametrize("footer", FOOTERS)
def test_footer_is_refused_until_it_is_skipped(footer, batch_rows):
    save("prices.csv", TABLE + footer)
    with pytest.raises(InputError, match=f"skip_footer={FOOTERS[footer]} "):
        rows_of("prices.csv", batch_rows, rejects="rejects.csv")
    assert rows_of("prices.csv", batch_rows, skip_footer=FOOTERS[footer]) == TABLE_ROWS


def test_footer_is_found_in_a_group_of_small_files():
    for name in ("a.csv", "c.csv"):
        save(name, TABLE)
    save("b.csv", TABLE + "Page 1 of 1,,\n")
    with pytest.raises(InputError, match=r"b\.csv ends in"):
        rows_of("?.csv")
    assert len(rows_of("?.csv", skip_footer=0)) == 7


@pytest.mark.parametrize("last_lines", ["John Smith,,\n", "Source: a,b,1\n", '3,"a\nSource: b",\n', ",Note: x,\n"])
def test_sparse_last_row_is_no_footer(last_lines):
    assert len(rows_of(save("prices.csv", TABLE + last_lines))) == 3


@pytest.mark.parametrize(
    ("name", "encode"),
    [
        ("crlf.csv", lambda text: text.replace("\n", "\r\n").encode()),
        ("cr.csv", lambda text: text.replace("\n", "\r").encode()),
        ("utf16.csv", lambda text: text.encode("utf-16")),
        ("latin1.csv.gz", lambda text: gzip.compress(text.encode("latin-1"))),
    ],
)
def test_skipped_footer_is_not_parsed(name, encode):
    body = "".join(f"{number},{'x' * 40}\n" for number in range(30_000))
    rows = rows_of(save(name, encode(f'id,text\n{body}"© Office\n\nPage 1\n')), skip_footer=2)
    assert [row["id"] for row in rows] == list(map(str, range(30_000)))


def test_footer_of_a_sheet():
    write_workbook("prices.xlsx", [["id", "price"], [1, 2], [2, 3], [], ["Total", 5], ["Source: Office"]])
    with pytest.raises(InputError, match="skip_footer=2 "):
        rows_of("prices.xlsx")
    assert rows_of("prices.xlsx", skip_footer=2) == [{"id": 1, "price": 2}, {"id": 2, "price": 3}]


def test_skip_footer_in_the_command_and_a_job_file():
    save("prices.csv", TABLE + "Source: Office\n")
    assert run_command("copy", "-", "--skip-footer", "1", input=TABLE + "Source: Office\n").stdout == TABLE
    save("job.toml", 'input = { path = "prices.csv", skip_footer = 1 }\n[[step]]\nwrite = "-"\n')
    result = run_command("run", "job.toml")
    assert result.stdout == TABLE, result.stderr


@pytest.mark.parametrize("units", [",,$", '"(code)",,[mol/l]', ",kg,km/h"])
def test_row_of_units_is_refused_until_an_option_decides(units):
    header, body = TABLE.split("\n", 1)
    save("a.csv", TABLE)
    save("b.csv", f"{header}\n{units}\n{body}")
    write_workbook(
        "b.xlsx", [[cell.strip('"') or None for cell in line.split(",")] for line in Path("b.csv").read_text().split()]
    )
    for pattern, expected in {"?.csv": TABLE_ROWS * 2, "b.xlsx": TABLE_ROWS}.items():
        with pytest.raises(InputError, match='units="drop"'):
            rows_of(pattern)
        assert rows_of(pattern, units="drop") == expected
        assert len(rows_of(pattern, units="keep")) == len(expected) + 1


def test_units_as_values_are_records():
    assert len(rows_of(save("a.csv", "from,to\nkg,g\nm,ft\n"))) == 2


@pytest.mark.parametrize("sep", ["\t", "|"])
@pytest.mark.parametrize("lines", [['1,"Heavy,a', "2,bolt,b", '3,pipe 9",c'], ['1,"Heavy,a', '2,b,9"']])
def test_quotes_do_not_join_complete_records(sep, lines):
    save("parts.txt", "\n".join(["id,name,size", "0,x,y", *lines, "4,glue,d\n"]).replace(",", sep))
    for batch_rows in (1, None):
        with pytest.raises(rm.RowmillError, match=r"record 2: .*quote=False"):
            rows_of("parts.txt", batch_rows, rejects="rejects.csv")
    assert [",".join(row.values()) for row in rows_of("parts.txt", quote=False)][1:-1] == lines


def test_quoted_line_ends_in_tab_separated_text():
    assert rows_of(save("a.tsv", 'id\tname\n1\t"two\nlines"\n')) == [{"id": "1", "name": "two\nlines"}]
    assert rows_of(save("b.tsv", 'id\tname\n1\t"a\nb\tc"\n'), quote=True) == [{"id": "1", "name": "a\nb\tc"}]


@pytest.mark.parametrize("extension", ["csv", "tsv", "xlsx", "jsonl", "parquet"])
@pytest.mark.parametrize("names", [["a"], ["a", "b"]])
def test_row_of_nulls_is_read_back(extension, names):
    frame = pl.DataFrame(dict.fromkeys(names, (None, "x", None, "y", None)))
    push(frame, f"rows.{extension}")
    assert rows_of(f"rows.{extension}") == frame.to_dicts()


@pytest.mark.parametrize("batch_rows", [1, None])
@pytest.mark.parametrize(
    "text", ["a,b\n,\n1,2\n\n,\n,\n3,4\n", 'a\r\n\r\n"1\r\n\r\n"\r\n\r\n\r\n3\r\n', "a\n\n1\n\n\n3\n"]
)
def test_skipped_empty_rows_are_counted(text, batch_rows):
    report = push(rm.read(save("rows.csv", text), types={"a": int}), rm.collect(), batch_rows=batch_rows)
    assert report.rows == 2
    assert report.notices == ["Skipped 3 empty rows of the input."]


def test_skipped_empty_rows_of_a_sheet_are_counted():
    report = push(write_workbook("rows.xlsx", [[], ["a"], [1], [], [], [2]]), rm.collect())
    assert report.notices == ["Skipped 2 empty rows of the input."]


JSON_KEYS = st.sampled_from(["a", "b", "", '{":', "a_long_key_1", "a_long_key_2", "b_long_key_1"]).map(json.dumps)
JSON_VALUES = st.recursive(
    st.sampled_from(["1", '"}:"', r'"\""']),
    lambda values: (
        st.lists(values, max_size=3).map(lambda items: f"[{','.join(items)}]")
        | st.lists(st.tuples(JSON_KEYS, values), max_size=3).map(
            lambda pairs: f"{{{','.join(map(' : '.join, pairs))}}}"
        )
    ),
)


@given(st.lists(JSON_VALUES, max_size=3))
def test_repeated_json_keys_are_found_at_any_depth(lines):
    key_lists = []
    for line in lines:
        json.loads(line, object_pairs_hook=lambda pairs: key_lists.append([key for key, _ in pairs]))
    assert may_repeat_keys("\n".join(lines).encode()) == any(len(set(keys)) < len(keys) for keys in key_lists)


@pytest.mark.parametrize("copies", [1, 100_000])
def test_json_key_with_two_values_is_a_bad_row(copies):
    text = '{"id": 1, "v": 1}\n' * copies + '{"id": 2, "v": 1, "v": 2}\n{"id": 3, "v": 4, "v": 4}\n'
    assert rows_of(save("a.jsonl", text), rejects="rejects.csv")[-2:] == [{"id": 1, "v": 1}, {"id": 3, "v": 4}]
    assert "'v' twice" in Path("rejects.csv").read_text()


COMPRESSORS = {"gz": gzip.compress, "bz2": bz2.compress, "xz": lzma.compress, "zst": zstd.compress}
STREAM_TEXTS = [b"id\n1\n2\n", b"", b"3\n" * 70_000, b"4\n"]


@pytest.mark.parametrize(
    ("extension", "padding_size"),
    [("gz", 0), ("gz", 4), ("bz2", 0), ("bz2", 3), ("xz", 4), ("xz", 1 << 17), ("zst", 0)],
)
def test_every_compressed_stream_is_read(extension, padding_size):
    streams = [COMPRESSORS[extension](text) + bytes(padding_size) for text in STREAM_TEXTS]
    rows = rows_of(save(f"rows.csv.{extension}", b"".join(streams)))
    assert [row["id"] for row in rows] == b"".join(STREAM_TEXTS).decode().split()[1:]


@pytest.mark.parametrize("damage", [lambda data: b"?" + data[1:], lambda data: data[:-3], lambda data: data[:1]])
@pytest.mark.parametrize("extension", COMPRESSORS)
def test_corrupt_later_stream_is_refused(extension, damage):
    compress = COMPRESSORS[extension]
    save(f"rows.csv.{extension}", compress(b"id\n1\n") + damage(compress(b"2\n")))
    with pytest.raises(rm.RowmillError, match=rf"rows\.csv\.{extension}"):
        rows_of(f"rows.csv.{extension}", rejects="rejects.csv")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"id\tname\n1\ta\n", 'format="tsv"'),
        ("id,name\n".encode("utf-16"), 'format="csv"'),
        (b"\n<html><table>", "HTML"),
        (b"PK\x03\x04 cut", "truncated"),
        (bytes.fromhex("d0cf11e0a1b11ae1") + "EncryptedPackage\0".encode("utf-16-le"), "password"),
    ],
)
def test_file_that_is_no_readable_workbook_is_identified(content, message):
    with pytest.raises(InputError, match=message):
        rows_of(save("prices.xls", content))


def test_workbook_with_inconsistent_zip_headers_is_read():
    content = bytearray(Path(write_workbook("prices.xlsx", [["id"], [7]])).read_bytes())
    with zipfile.ZipFile("prices.xlsx") as archive:
        for member in archive.infolist():
            content[member.header_offset + 10] ^= 1  # The modification time in the local header.
    assert rows_of(save("prices.xlsx", bytes(content))) == [{"id": 7}]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.csv", {"sheet": "x"}),
        ("a.parquet", {"names": ["b"]}),
        ("a.parquet", {"skip": 1}),
        ("a.jsonl", {"header": False}),
        ("a.jsonl", {"skip_footer": 1}),
        ("a.xlsx", {"encoding": "cp1252"}),
    ],
)
def test_inapplicable_option_is_refused(name, options):
    push([{"a": 1}], name)
    with pytest.raises(JobError, match=f"{next(iter(options))}= does not apply"):
        rows_of(name, **options)


def test_file_option_is_refused_for_memory_and_databases():
    with closing(sqlite3.connect("a.db")) as connection:
        connection.execute("CREATE TABLE t (a)")
    for data in ([{"a": 1}], "a.db"):
        with pytest.raises(JobError, match="sep= does not apply"):
            rm.read(data, sep=";")


def test_flag_needs_to_apply_to_only_one_input():
    save("a.csv", "a;b\n1;2\n")
    push([{"a": "3", "b": "4"}], "b.parquet")
    assert run_command("copy", "a.csv", "b.parquet", "--sep", ";").stdout == "a,b\n1,2\n3,4\n"
    assert "--sheet does not apply" in run_command("copy", "a.csv", "b.parquet", "--sheet", "x").stderr


def test_standard_streams_may_be_text_only(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("city\nZürich\n"))
    with redirect_stdout(io.StringIO()) as output:
        push("-", rm.write("-", format="jsonl"))
        with pytest.raises(rm.RowmillError, match="text stream"):
            push([{"a": 1}], rm.write("-", format="parquet"))
    assert output.getvalue() == '{"city":"Zürich"}\n'


@pytest.mark.parametrize("path", ["/dev/stdout", "/dev/fd/1", "/proc/self/fd/1", "link.csv"])
def test_descriptor_path_appends_to_a_redirected_file(path):
    Path("link.csv").symlink_to("/dev/stdout")
    save("log.txt", "earlier\n")
    with Path("log.txt").open("a") as log:
        run_command("copy", save("prices.csv", TABLE), "-o", path, "--json", capture_output=False, stdout=log)
    assert Path("log.txt").read_text() == "earlier\n" + TABLE
