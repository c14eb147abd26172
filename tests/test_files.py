import csv
import gzip
import io
import json
from datetime import date, datetime, timedelta
from pathlib import Path

import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rowmill as rm
from tests.helpers import csv_rows, rows_of, save

pytestmark = pytest.mark.usefixtures("working_directory")
CLEAN = "id,name,price\n1,Zoë,1.50\n2,NA,\n"
CLEAN_ROWS = [{"id": "1", "name": "Zoë", "price": "1.50"}, {"id": "2", "name": "NA", "price": None}]
BATCHES = pytest.mark.parametrize("batch_rows", [1, None])


@BATCHES
def test_csv_spectrum(sample_data, batch_rows):
    files = sorted((sample_data / "csv-spectrum/csvs").glob("*.csv"))
    assert len(files) == 11
    for file in files:
        expected = json.loads((file.parent.parent / "json" / f"{file.stem}.json").read_text())
        assert rows_of(file, batch_rows) == expected, file.name


def test_text_passes_through_as_typed():
    text = 'a,b\n0042,NA\n42,1.50\n"",\n x ,"9"" nail"\n'
    rm.Pusher().always("out.csv").push(save("in.csv", text))
    assert Path("out.csv").read_text() == text


@BATCHES
@pytest.mark.parametrize(
    "content",
    [
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", "|"),
        "sep=;\r\n" + CLEAN.replace(",", ";"),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        b"\xfe\xff" + CLEAN.encode("utf-16-be"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", "\r\r\n"),
        CLEAN.rstrip("\n"),
        "\n\n" + CLEAN.replace("\n", "\n\n  \n"),
        ",,\n" + CLEAN.replace("\n", "\n,,\n,\n"),
        CLEAN.replace("\n", ",\n"),
        CLEAN.replace("\n", ",,,\n"),
        CLEAN.replace("price\n", "price,\n"),
        CLEAN.replace("0\n", "0,\n").replace("A,\n", "A,,\n"),
        CLEAN.replace("id,name,price", ' id , "name" ,price '),
    ],
)
def test_a_file_as_people_save_it_reads_like_the_clean_one(content, batch_rows):
    assert rows_of(save("in.CSV", content), batch_rows) == CLEAN_ROWS


@pytest.mark.parametrize(
    ("content", "message", "options"),
    [
        (CLEAN.encode("cp1252"), "record 1.*not UTF-8.*encoding=", {"encoding": "cp1252"}),
        ("Prices\n\n" + CLEAN, "title.*skip=", {"skip": 1}),
        ("Prices\n" + CLEAN.replace(",", ";"), "title.*skip=", {"skip": 1}),
        ("Prices,,\n" + CLEAN, "title.*skip=", {"skip": 1}),
        (CLEAN + "Total,,1.50\n\n", "record 3.*totals=", {"totals": "drop"}),
        (CLEAN.replace("NA,", "NA"), "record 2.*2 fields where 3.*ragged=", {"ragged": True}),
        (CLEAN.replace("1.50", "1.50,x"), "record 1.*4 fields where 3", {"ragged": True}),
    ],
)
@BATCHES
def test_an_ambiguous_file_names_the_cause_and_the_option(content, message, options, batch_rows):
    with pytest.raises(rm.InputError, match=message):
        rows_of(save("in.csv", content), batch_rows)
    assert rows_of("in.csv", batch_rows, **options) == CLEAN_ROWS


def test_decimal_commas_and_other_dates():
    save("in.csv", "price;day\n1,5;02/01/2024\n")
    with pytest.raises(rm.BadRowError, match="decimal_comma"):
        rows_of("in.csv", types={"price": float})
    with pytest.raises(rm.BadRowError, match="date_format"):
        rows_of("in.csv", types={"day": date})
    options = {"types": {"price": float, "day": date}, "decimal_comma": True, "date_format": "%d/%m/%Y"}
    assert rows_of("in.csv", **options) == [{"price": 1.5, "day": date(2024, 1, 2)}]
    assert rows_of("in.csv", decimal_comma=True)[0]["price"] == "1.5"


def test_types_ignore_spaces_and_the_case_of_names():
    save("in.csv", "N,ok,at\n 4.0 ,TRUE,2024-01-02 03:04:05\n,no,2024-01-02T03:04\n")
    assert rows_of("in.csv", types={"n": int, "ok": "bool", "at": pl.Datetime}) == [
        {"N": 4, "ok": True, "at": datetime(2024, 1, 2, 3, 4, 5)},
        {"N": None, "ok": False, "at": datetime(2024, 1, 2, 3, 4)},
    ]


@BATCHES
def test_a_value_that_is_not_of_its_type(batch_rows):
    save("in.csv", "n\n4\noops\n6\n")
    with pytest.raises(rm.BadRowError, match=r"in\.csv, record 2: column 'n' holds 'oops'"):
        rows_of("in.csv", batch_rows, types={"n": int})
    assert rows_of("in.csv", batch_rows, "bad.csv", types={"n": int}) == [{"n": 4}, {"n": 6}]
    assert [(row["file"], row["record"], row["text"]) for row in csv_rows("bad.csv")] == [("in.csv", "2", "oops")]


@BATCHES
def test_bad_rows_go_to_rejects_with_their_text(batch_rows):
    save("in.csv", b'a,b\n1,9" nail\n2\n\n3,x,y\n4,"a"b\n5,\xe9\n6,"l1\r\nl2"\n')
    assert rows_of("in.csv", batch_rows, "bad.csv") == [{"a": "1", "b": '9" nail'}, {"a": "6", "b": "l1\r\nl2"}]
    bad = [(row["record"], row["text"]) for row in csv_rows("bad.csv")]
    assert bad == [("2", "2"), ("3", "3,x,y"), ("4", '4,"a"b'), ("5", "5,\\xe9")]


@BATCHES
@pytest.mark.parametrize("rest", ["3,c\n4,d\n", '3,"c"\n4,d\n'])
def test_a_quote_that_never_closes_ends_the_run_even_with_rejects(rest, batch_rows):
    save("in.csv", 'a,b\n1,a\n2,"b\n' + rest)
    with pytest.raises(rm.BadRowError, match=r"in\.csv, record 2: a quote"):
        rm.Pusher(rejects="out/bad.csv", batch_rows=batch_rows).always("out/rows.csv").push("in.csv")
    assert [path.name for path in Path().iterdir()] == ["in.csv"]
    assert rows_of("in.csv", quote=False)[1] == {"a": "2", "b": '"b'}


@pytest.mark.parametrize("name", ["in.csv.gz", "in.csv.zst", "in.jsonl.gz", "in.parquet", "in.arrow"])
def test_a_file_cut_short_commits_nothing(name):
    rm.Pusher().always(name).push(pl.DataFrame({"n": range(300_000)}).with_columns(h=pl.col("n").hash()))
    save(name, Path(name).read_bytes()[:-5000])
    with pytest.raises(rm.InputError, match=name):
        rm.Pusher(rejects="bad.csv").always("out.csv").push(name)
    assert [path.name for path in Path().iterdir()] == [name]


@pytest.mark.parametrize("start", ["x^", "x\x01", "(", "\ufeff"])
def test_a_block_may_start_with_anything(start):
    lines = [f"{start}{number},b" for number in range(6000)]
    rows = rows_of(save("in.csv", "\n".join(["a,b", *lines, '"quoted",b', *lines])), batch_rows=1000)
    assert [f"{row['a']},{row['b']}" for row in rows] == [*lines, "quoted,b", *lines]


def test_every_member_of_a_gzip_file_is_read():
    assert rows_of(save("in.csv.gz", gzip.compress(b"a\n1\n") + gzip.compress(b"2\n"))) == [{"a": "1"}, {"a": "2"}]


@pytest.mark.parametrize(
    ("name", "content", "limit"),
    [
        ("in.csv", lambda: b"a,b\n1,2\n3," + b"x" * (65 << 20), "record 2.*64 MB"),
        ("in.csv", lambda: b"x" * (65 << 20), "64 MB"),
        ("in.csv", lambda: ",".join(map(str, range(100_001))) + "\n", "100,000"),
        ("in.jsonl", lambda: b'{"a":"' + b"x" * (65 << 20), "64 MB"),
        ("in.jsonl", lambda: '{"a":1}\n{"a":' + "[" * 100_000 + "]" * 100_000 + "}\n", "record 2.*limit of 100"),
    ],
)
def test_input_past_a_limit_is_refused(name, content, limit):
    with pytest.raises(rm.InputError, match=limit):
        rows_of(save(name, content()))


@pytest.mark.parametrize(
    ("content", "message"),
    [("", "empty"), ("a,a\n1,2\n", "two columns named 'a'"), ("a,,c\n1,2,3\n", "column 2 has no name")],
)
def test_a_bad_header(content, message):
    with pytest.raises(rm.InputError, match=message):
        rows_of(save("in.csv", content))


def test_headers():
    assert rows_of(save("in.csv", "a,b")) == []
    assert rows_of(save("in.csv", '"","a"\n"1",5\n')) == [{"column_1": "1", "a": "5"}]
    assert rows_of(save("in.tsv", "1\t2\n"), header=False) == [{"column_1": "1", "column_2": "2"}]
    assert rows_of("in.tsv", names=["a", "b"]) == [{"a": "1", "b": "2"}]
    assert rows_of(save("in.csv", "x,y\n1,2\n"), names=["a", "b"], header=True) == [{"a": "1", "b": "2"}]


def test_inputs_are_matched_by_column_name():
    save("p1.csv", "a,b\n1,2\n")
    save("p2.csv", "B;a\n4;3\n")
    assert rows_of("p*.csv") == [{"a": "1", "b": "2"}, {"a": "3", "b": "4"}]
    save("p3.csv", "a\n5\n")
    with pytest.raises(rm.InputError, match=r"p3\.csv has no column 'b'"):
        rows_of("p*.csv")


def test_paths_that_cannot_work_fail_before_any_row_moves():
    save("in.csv", CLEAN)
    Path("link.csv").symlink_to("in.csv")
    with pytest.raises(rm.InputError, match="No file matches"):
        rows_of("none*.csv")
    with pytest.raises(rm.JobError, match="both an input and an output"):
        rm.Pusher().always("link.csv").push("i*.csv")
    with pytest.raises(rm.OutputError, match=r"in\.csv/out\.csv"):
        rm.Pusher().always("in.csv/out.csv").push("in.csv")
    assert Path("in.csv").read_text() == CLEAN


cells = st.none() | st.text('ab ,;"\n\r\t\ufeffé', max_size=5)


@pytest.mark.slow
@given(
    st.integers(1, 3).flatmap(lambda n: st.lists(st.tuples(*[cells] * n), max_size=12)), st.sampled_from([1, 3, None])
)
@settings(max_examples=150)
def test_written_csv_is_what_the_csv_module_and_rowmill_read_back(rows, batch_rows):
    names = [f"c{number}" for number in range(len(rows[0]) if rows else 1)]
    rm.Pusher(batch_rows=batch_rows).always("out.csv").push(
        pl.DataFrame(rows, dict.fromkeys(names, pl.String), orient="row")
    )
    assert [list(row.values()) for row in csv_rows("out.csv")] == [[cell or "" for cell in row] for row in rows]
    expected = [(None, *row[1:]) if not row[0] and set(row[1:]) <= {None} else row for row in rows]
    assert [tuple(row.values()) for row in rows_of("out.csv", batch_rows, sep=",")] == expected


@pytest.mark.slow
@given(st.text('a,"\n\r ', max_size=30))
@settings(max_examples=300)
def test_any_text_is_read_as_the_csv_module_does_at_every_batch_size_or_refused(body):
    save("in.csv", "x,y\na,a\n" + body)

    def outcome(batch_rows):
        bad = rm.collect()
        try:
            return rows_of("in.csv", batch_rows, bad, sep=","), bad.frame.rows()
        except rm.BadRowError as error:
            return str(error)

    whole = outcome(None)
    assert outcome(1) == whole
    if not isinstance(whole, str) and not whole[1]:
        records = [row for row in csv.reader(io.StringIO("a,a\n" + body, newline="")) if len(row) == 2 and any(row)]
        assert [[row["x"] or "", row["y"] or ""] for row in whole[0] if row["x"] or row["y"]] == records


TYPED = pl.DataFrame(
    {
        "n": [1, None],
        "s": ["", None],
        "list": [[1.5], None],
        "struct": [{"a": "x"}, {"a": None}],
        "day": [date(2024, 1, 2), None],
        "span": [timedelta(days=1), None],
        "kind": pl.Series(["p", "q"], dtype=pl.Categorical),
    }
)


@BATCHES
@pytest.mark.parametrize("name", ["t.parquet", "t.arrow"])
def test_binary_formats_keep_types(name, batch_rows):
    out = rm.collect()
    rm.Pusher(batch_rows=batch_rows).always(name).push(TYPED)
    rm.Pusher(batch_rows=batch_rows).always(out).push(name)
    assert out.frame.equals(TYPED)
    assert out.frame.schema == TYPED.schema
    rm.Pusher(limit=0).always(name).push(TYPED)
    assert rows_of(name) == []


def test_csv_holds_a_list_as_json():
    rm.Pusher().always("t.csv").push(TYPED)
    first, second = csv_rows("t.csv")
    assert (json.loads(first["list"]), json.loads(first["struct"]), second["list"]) == ([1.5], {"a": "x"}, "")
    assert rows_of("t.csv", types={"list": pl.List(pl.Float64)})[0]["list"] == [1.5]


@BATCHES
@pytest.mark.parametrize("name", ["t.tsv", "t.csv.gz", "t.tsv.zst", "t.jsonl", "t.ndjson.gz", "t.jsonl.zst"])
def test_text_formats_round_trip(name, batch_rows):
    rm.Pusher(batch_rows=batch_rows).always(name).push(save("in.csv", CLEAN))
    assert rows_of(name, batch_rows) == CLEAN_ROWS


@BATCHES
def test_json_lines_lose_no_field_and_no_value(batch_rows):
    save("in.jsonl", '\ufeff{"a":1,"m":true,"d":"2024-01-02"}\r\n\n{"a":2.5,"m":[1]}\nnot json\n[1]\n{"late":{"x":1}}')
    rows = rows_of("in.jsonl", batch_rows, "bad.csv")
    assert [(row["a"], row["m"], row["d"], row["late"]) for row in rows] == [
        (1, "true", "2024-01-02", None),
        (2.5, "[1]", None, None),
        (None, None, None, {"x": 1}),
    ]
    assert [(row["record"], row["text"]) for row in csv_rows("bad.csv")] == [("3", "not json"), ("4", "[1]")]


ROWS = [{"a": 1, "b": "x"}, {"a": 2, "b": None}]


@pytest.mark.parametrize(
    "make",
    [
        list,
        iter,
        pl.DataFrame,
        pl.LazyFrame,
        pd.DataFrame,
        lambda rows: pd.DataFrame(rows).set_index("a"),
        pa.Table.from_pylist,
        lambda rows: pa.Table.from_pylist(rows).to_reader(),
    ],
)
def test_tables_are_inputs(make):
    assert rows_of(make(ROWS)) == ROWS


def test_a_generator_row_that_does_not_fit_is_a_bad_row():
    rows = [{"a": number} for number in range(9000)] + [{"a": 1.5}, {"a": 1, "b": 2}, {"a": 7}]
    bad = rm.collect()
    assert rows_of(iter(rows), rejects=bad) == [*rows[:9000], {"a": 7}]
    assert bad.frame["record"].to_list() == [9001, 9002]


def test_arrow_streams_are_read():
    table = pa.Table.from_pylist(ROWS)
    with pa.ipc.new_stream("in.arrows", table.schema) as writer:
        writer.write_table(table)
    assert rows_of("in.arrows") == ROWS


def test_a_replaced_file_keeps_its_permissions_and_a_link_its_target():
    Path(save("real.csv", "old")).chmod(0o600)
    Path("link.csv").symlink_to("real.csv")
    rm.Pusher().always(rm.write("link.csv", columns=["b", "a"], header=False)).push(ROWS)
    assert Path("link.csv").is_symlink()
    assert (Path("real.csv").read_text(), Path("real.csv").stat().st_mode & 0o777) == ("x,1\n,2\n", 0o600)


@pytest.mark.parametrize("odd", ["plain", "a,b", 'a"b', "a\nb", "a\rb", "", None])
def test_one_value_that_needs_quotes_in_a_large_batch_gets_them(odd):
    rows = pl.DataFrame({"n": range(3000), "text": ["plain"] * 2999 + [odd]}).cast(pl.String)
    rm.Pusher().always("out.csv").push(rows)
    assert rows_of("out.csv") == rows.to_dicts()
