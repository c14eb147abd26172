"""File groups, null markers, skipped lines, generators, inputs side by side and JSON arrays."""

import gzip
import json
from pathlib import Path

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rowmill as rm
from rowmill.cli import main
from tests.connectors.common import push
from tests.helpers import csv_rows, rows_of, save


def test_a_regular_expression_chooses_whole_names_in_a_folder_or_a_glob():
    Path("in").mkdir()
    for name in ("part2.csv", "part1.csv", "part1.csv.old", "apart3.csv", "partx.csv"):
        save(f"in/{name}", f"name\n{name}\n")
    expected = [{"name": "part1.csv"}, {"name": "part2.csv"}]
    assert rows_of("in", match=r"part\d+\.csv") == rows_of("*/*", match=r"part\d+\.csv") == expected
    with pytest.raises(rm.InputError, match="No file in in has a name that matches"):
        rows_of("in", match="part")
    with pytest.raises(rm.JobError, match="regular expression"):
        rm.read("in", match="part(")


def test_a_null_marker_is_null_only_unquoted_and_whole():
    save("a.csv", 'a,b\n\\N,"\\N"\nNA,x\\N\n')
    assert rows_of("a.csv", null=["\\N", "NA"]) == [{"a": None, "b": "\\N"}, {"a": None, "b": "x\\N"}]
    assert rows_of(save("n.csv", "a,b\nNA,1\n2,1\n"), null="NA", types={"a": int})[0]["a"] is None


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(("name", "body"), [("a.csv", "a|x"), ("a.jsonl", '{"a":"x"}'), ("a.json", '[|{"a":"x"}]')])
def test_skipped_lines_may_hold_anything(name, body, end):
    save(name, f'an "open quote||{"long " * 20_000}|{body}|'.replace("|", end))
    assert rows_of(name, skip=3) == [{"a": "x"}]


def test_a_generator_is_read_only_as_far_as_needed():
    def endless():
        number = 0
        while True:
            yield {"n": (number := number + 1)}

    out = rm.collect()
    push(endless(), out, limit=20_000)
    assert out.frame["n"].to_list() == list(range(1, 20_001))


def test_a_generator_that_changes_its_columns_loses_nothing_silently():
    def rows():
        yield from ({"n": number} for number in range(9000))
        yield {"n": 1, "late": "x"}

    with pytest.raises(rm.BadRowError, match=r"record 9001.*'late'"):
        rows_of(rows())
    assert rows_of(rows(), types={"late": str})[-1] == {"n": 1, "late": "x"}


def test_a_generator_that_raises_commits_nothing():
    def rows():
        yield from ({"n": number} for number in range(20_000))
        raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        push(rows(), "out/a.csv")
    assert not Path("out").exists()


@pytest.mark.parametrize("batch_rows", [None, 1, 7])
def test_side_by_side_keeps_records_in_step_around_bad_ones(batch_rows):
    save("l1.csv", "a,v\n" + "".join(f"{n},left\n" if n != 3 else "short\n" for n in range(20)))
    save("l2.csv", "v,a\n" + "".join(f"left,{n}\n" for n in range(20, 50)))
    save("r.jsonl", "".join(f'{{"v":{n}}}\n' if n != 30 else "oops\n" for n in range(50)))
    out, bad = rm.collect(), rm.collect()
    both = rm.side_by_side("l*.csv", "r.jsonl", pl.DataFrame({"c": range(50)}))
    push(both, out, rejects=bad, batch_rows=batch_rows)
    assert out.frame.to_dicts() == [{"a": str(n), "v": "left", "v_2": n, "c": n} for n in range(50) if n not in (3, 30)]
    assert bad.frame["record"].to_list() == [4, 31]
    assert [cause.split(",")[0] for cause in bad.frame["cause"]] == ["in l1.csv", "in r.jsonl"]


@pytest.mark.parametrize("inputs", [("short.csv", "long.csv"), ("long.csv", "short.csv")])
def test_sides_of_unequal_length_end_the_run_even_with_rejects(inputs, capfd):
    save("short.csv", "a\n1\n")
    save("long.csv", "b\n1\n2\n")
    assert main(["copy", *inputs, "--side-by-side", "--rejects", "bad.csv", "-o", "out.csv"]) == 1
    assert "record 2: short.csv ends here and long.csv goes on" in capfd.readouterr().err
    assert not Path("out.csv").exists()


TEXT = st.text('"\\[]{},\n\r é:a', max_size=8)
RECORDS = st.lists(
    st.fixed_dictionaries(
        {
            "s": TEXT,
            "n": st.none() | st.integers(-(2**63), 2**63 - 1),
            "l": st.lists(st.fixed_dictionaries({"t": TEXT}), max_size=2),
        }
    ),
    max_size=12,
)


@settings(max_examples=40)
@given(RECORDS, st.sampled_from([None, 0, 2]), st.sampled_from([None, 1, 3]), st.booleans())
def test_json_is_read_and_written_as_the_standard_library_does(records, indent, batch_rows, as_array):
    loose = "".join(json.dumps(record, indent=indent) for record in records)
    save("in.json", json.dumps(records, indent=indent) if as_array or not records else loose)
    assert rows_of("in.json", batch_rows) == records
    push("in.json", "out.json", "out.json.gz", batch_rows=batch_rows)
    assert json.loads(Path("out.json").read_bytes()) == records
    assert json.loads(gzip.decompress(Path("out.json.gz").read_bytes())) == records


def test_a_json_array_on_one_line_is_read_in_blocks():
    records = [{"n": number, "text": 'a "quoted\\" ],{ text'} for number in range(40_000)]
    (reader,) = rm.read(save("a.json", json.dumps(records))).open(print)
    assert max(len(block.data) for block in reader.blocks(None)) < Path("a.json").stat().st_size * 0.6
    assert rows_of("a.json") == records


@pytest.mark.parametrize("element", ["5", "null", "[1]", '{"a":x}', '{"a":2} {"a":2}', '{"a":2} 7', '"text"'])
def test_an_element_that_is_no_object_is_a_bad_row(element):
    save("a.json", f'[{{"a":1}},\n{element},\n{{"a":3}}]')
    push("a.json", "out.csv", rejects="bad.csv")
    assert csv_rows("out.csv") == [{"a": "1"}, {"a": "3"}]
    assert [(row["record"], row["text"].strip()) for row in csv_rows("bad.csv")] == [("2", element)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[{"a":1},{"a":2}', "record 2: the JSON ends too early"),
        ('[{"a":1},', "record 2: the JSON ends too early"),
        ('[{"a":1},{"a":"x}]', "ends too early"),
        ('[{"a":1}] [{"a":2}]', "more text after the end"),
        ('[{"a":1}}', "never opened"),
        ("a,b\n1,2\n", "does not start with a JSON array"),
        ("", "is empty"),
    ],
)
def test_broken_json_ends_the_run_even_with_rejects(text, message):
    with pytest.raises(rm.InputError, match=message):
        push(save("a.json", text), "out.csv", rejects="bad.csv")
    assert not Path("out.csv").exists()


def test_json_that_is_nearly_right_names_the_cause():
    with pytest.raises(rm.BadRowError, match="double quotes"):
        rows_of(save("a.json", "[{'a':1}]"))
    with pytest.raises(rm.BadRowError, match="--format json"):
        rows_of(save("a.jsonl", '{\n"a":1\n}'))


def test_a_json_element_past_the_limits_is_refused():
    with pytest.raises(rm.InputError, match="limit of 100"):
        rows_of(save("deep.json", '[{"a":' + "[" * 5000 + "]" * 5000 + "}]"))
    with pytest.raises(rm.InputError, match="limit of 64 MB"):
        rows_of(save("long.json", '[{"a":"' + "x" * (65 << 20) + '"}]'))


def test_a_generator_may_fill_one_dict_again():
    def rows():
        row = {}
        for row["n"] in range(3):
            yield row

    assert rows_of(rows()) == [{"n": 0}, {"n": 1}, {"n": 2}]


@pytest.mark.parametrize(
    "text",
    [
        "jdbc:postgresql://me:hush@host/db",
        " postgresql://me:hush@host/db",
        "host=host password=hush dbname=db",
        "Server=host;Pwd=hush",
    ],
)
@pytest.mark.parametrize("name", [rm.read, rm.write])
def test_an_address_in_another_spelling_is_not_shown_as_a_file_name(name, text):
    with pytest.raises(rm.JobError, match="address") as caught:
        name(text)
    assert "hush" not in str(caught.value)


@pytest.mark.parametrize("batch_rows", [None, 1])
def test_nested_dicts_may_differ_in_their_keys(batch_rows):
    out = rm.collect()
    push([{"a": {"x": 1}}, {"a": {"y": 2, "x": 3}}], out, batch_rows=batch_rows)
    assert out.frame["a"].to_list() == [{"x": 1, "y": None}, {"x": 3, "y": 2}]
