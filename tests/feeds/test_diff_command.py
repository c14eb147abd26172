"""`rowmill diff`: its files, its exit codes, its display and its reports."""

import json
import os
import pty
import subprocess
import sys
import termios
from contextlib import suppress
from html.parser import HTMLParser
from pathlib import Path

import click
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rowmill.cli import main
from rowmill.engine.value_display import display_change, measure_width
from tests.helpers import save, snapshot

pytestmark = pytest.mark.usefixtures("working_directory")
OLD = "sku,name,price\nA,nails,2\nB,bolts,3\nC,glue,5\n"
NEW = "sku,name,price\nA,nails,2\nB,bolts ,4\nD,tape,\n"
COMMAND = ["diff", "old.csv", "new.csv", "--key", "sku"]


@pytest.fixture(autouse=True)
def input_files(working_directory):
    save("old.csv", OLD)
    save("new.csv", NEW)


def run_on_terminal(arguments, width, **environment):
    controller, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, width))
    inherited = {name: value for name, value in os.environ.items() if name not in ("COLUMNS", "NO_COLOR")}
    command = [sys.executable, "-m", "rowmill", *arguments]
    output = b""
    with subprocess.Popen(command, stdout=terminal, env=inherited | {"TERM": "xterm"} | environment) as process:
        os.close(terminal)
        with suppress(OSError):
            while data := os.read(controller, 1 << 16):
                output += data
    os.close(controller)
    assert process.returncode == 0
    return output.decode()


def test_piped_summary_is_plain_text(capsys):
    assert main(COMMAND) == 0
    assert capsys.readouterr().out.splitlines() == [
        "old  old.csv  3 rows",
        "new  new.csv  3 rows",
        "key  sku",
        "",
        "1 new, 1 changed, 1 deleted, 1 same",
        "",
        "Changes by column",
        "  name   1",
        "  price  1",
        "",
        "Changed rows",
        '~ B  name   "bolts" -> "bolts "',
        "     price  3 -> 4",
        "",
        "New rows",
        "  sku  name  price",
        "+ D    tape  null",
        "",
        "Deleted rows",
        "  sku  name  price",
        "- C    glue  5",
    ]


@pytest.mark.slow
@pytest.mark.parametrize(("width", "environment"), [(40, {}), (80, {}), (60, {"NO_COLOR": "1"})])
def test_terminal_output_fits_width_and_escapes_control_characters(width, environment):
    names = ["name\x1b]0;title\x07", *(f"a long column name, number {index}" for index in range(20))]
    for path, keys, middle in (("old.parquet", "ab", "OLD"), ("new.parquet", "ac", "NEW")):
        value = "\u6f22\u5b57\x1b[2J" * 30 + middle + "\u202e\r" * 30
        pl.DataFrame({"sku": [key * 90 for key in keys], **dict.fromkeys(names, value)}).write_parquet(path)
    output = run_on_terminal(["diff", "old.parquet", "new.parquet", "--key", "sku"], width, **environment)
    assert ("\x1b[31m" in output) == (not environment)
    lines = (output if environment else click.unstyle(output)).split("\r\n")
    assert all(line.isprintable() and measure_width(line) <= width for line in lines)
    assert width < 80 or any("OLD" in line and "NEW" in line for line in lines)


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        (None, "", ("null", '""')),
        ("null", None, ('"null"', "null")),
        ("a b", "a  b", ('"a b"', '"a  b"')),
        ("a b", "a\u00a0b", ('"a b"', '"a\\xa0b"')),
        ("a\n", "a\\n", ('"a\\n"', '"a\\\\n"')),
        ("caf\u00e9", "cafe\u0301", ('"caf\\xe9"', '"cafe\\u0301"')),
        ("x" * 99 + "1" + "y" * 99, "x" * 99 + "2" + "y" * 99, ("...xxxxxxxxxx1yyy...", "...xxxxxxxxxx2yyy...")),
    ],
)
def test_invisible_differences_are_made_visible(old, new, expected):
    assert tuple(value.text for value in display_change(old, new, 20)) == expected


@given(st.text(max_size=60), st.text(max_size=5), st.text(max_size=5), st.text(max_size=60), st.integers(12, 50))
def test_displayed_values_are_printable_and_fit(before, old, new, after, width):
    for value in display_change(before + old + after, before + new + after, width):
        assert value.text.isprintable()
        assert measure_width(value.text) <= width


@pytest.mark.parametrize("flags", [[], ["--old"], ["--schema-drift", "ignore"], ["--tolerance", "price=1"]])
@pytest.mark.parametrize(
    ("suffix", "old", "new"),
    [
        ("csv", OLD, NEW),
        ("csv", "Price,SKU,note\n2,A,\n3,B,x\n5,C,y\n", NEW),
        ("csv", "price,name,sku\n2,nails,A\n5,glue,C\n", NEW),
        ("jsonl", '{"sku":1,"price":2}\n{"sku":2,"price":3}\n', '{"sku":1,"price":2.5}\n{"sku":3,"price":1e-9}\n'),
    ],
)
def test_directory_output_equals_that_of_changes(suffix, old, new, flags):
    paths = [save(f"old.{suffix}", old), save(f"new.{suffix}", new)]
    for path in paths:
        assert main(["changes", path, "--key", "sku", "--state", "state", "-o", "expected", *flags]) == 0
    assert main(["diff", *paths, "--key", "sku", "-o", "actual", *flags]) == 0
    assert {path.name: path.read_text() for path in Path("actual").iterdir()} == {
        path.name: path.read_text() for path in Path("expected").iterdir()
    }


def test_single_file_output_and_standard_output(capfd):
    assert main([*COMMAND, "-o", "changes.parquet", "--old", "-q"]) == 0
    assert pl.read_parquet("changes.parquet").select("sku", "_change", "_old_price").rows() == [
        ("B", "changed", "3"),
        ("D", "new", None),
        ("C", "deleted", "5"),
    ]
    assert capfd.readouterr().out == ""
    assert main([*COMMAND, "-o", "-"]) == 0
    captured = capfd.readouterr()
    assert pl.read_csv(captured.out.encode()).columns == ["sku", "name", "price", "_change", "_changed_columns"]
    assert "1 new, 1 changed, 1 deleted" in captured.err


def test_reading_options_apply_to_the_input_that_takes_them():
    save("old.txt", "title\nsku|price\nA|2,5\n")
    pl.DataFrame({"sku": ["A"], "price": [2.5]}).write_parquet("new.parquet")
    flags = "--key sku --skip 1 --sep | --decimal-comma --types price=float --exit-code"
    assert main(["diff", "old.txt", "new.parquet", *flags.split()]) == 0


@pytest.mark.parametrize(
    ("arguments", "expected_code", "message"),
    [
        ("old.csv new.csv --key sku --exit-code", 1, "1 changed"),
        ("old.csv old.csv --key sku --exit-code", 0, "No rows differ"),
        ("new.csv lower.csv --key sku", 0, "No key is in both inputs"),
        ("old.csv wider.csv --key sku --exit-code", 1, "added"),
        ("old.csv wider.csv --key sku --exit-code --ignore note", 0, "added"),
        ("old.csv wider.csv --key sku --exit-code --schema-drift ignore", 0, "added"),
        ("old.csv missing.csv --key sku", 1, "There is no file missing.csv"),
        ("old.csv missing.csv --key sku --exit-code", 2, "There is no file missing.csv"),
        ("old.csv new.csv --key sku -o .", 2, "new.csv is both an input and an output"),
        ("old.csv new.csv --key sku -o old.csv", 2, "old.csv is both an input and an output"),
        ("old.csv new.csv --key sku -o page.html", 2, "--report"),
        ("old.csv new.csv --key sku --report page.txt", 2, "--report takes"),
        ("old.csv new.csv --key sku --tolerance 1,price=2", 2, "pass one number"),
        ("old.csv new.csv --key sku --tolerance nan", 2, "tolerance must be"),
        ("- - --key sku", 2, "Only one"),
    ],
)
def test_exit_code_and_message(capsys, arguments, expected_code, message):
    save("wider.csv", "sku,name,price,note\nA,nails,2,\nB,bolts,3,\nC,glue,5,\n")
    save("lower.csv", NEW.lower())
    files = snapshot(".")
    assert main(["diff", *arguments.split()]) == expected_code
    assert message in "".join(capsys.readouterr())
    assert snapshot(".") == files


def test_failed_write_leaves_no_change_file():
    Path("out/deleted.csv").mkdir(parents=True)
    assert main([*COMMAND, "-o", "out"]) != 0
    assert not snapshot("out")


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("n,order id,v\n1,a,x\n2,b,x\n", "n,order id,v\n3,a,x\n4,b,y\n", ["  --key 'order id'", "  --key n"]),
        ("a,b,c\n1,1,x\n1,2,x\n2,1,x\n", "a,b,c\n1,1,x\n", ["  --key a,b"]),
        ("a\n1\n1\n", "a\n1\n", []),
    ],
)
def test_missing_key_error_suggests_unique_columns(capsys, old, new, expected):
    assert main(["diff", save("old.csv", old), save("new.csv", new)]) == 2
    assert capsys.readouterr().err.splitlines()[1:] == expected


def test_json_summary_is_printed_and_saved(capsys):
    save("old.jsonl", '{"sku":"A","price":2,"note":null}\n{"sku":"B","price":3,"note":null}\n')
    save("new.jsonl", '{"sku":"A","price":2.5,"stock":1}\n')
    assert main(["diff", "old.jsonl", "new.jsonl", "--key", "sku", "--json", "--report", "report.json"]) == 0
    expected = {
        "ok": True,
        "different": True,
        "key": ["sku"],
        "old": {"name": "old.jsonl", "rows": 2},
        "new": {"name": "new.jsonl", "rows": 1},
        "counts": {"new": 0, "changed": 1, "deleted": 1, "same": 0},
        "added_columns": ["stock"],
        "dropped_columns": ["note"],
        "retyped_columns": {"price": {"old": "Int64", "new": "Float64"}},
        "changes_by_column": {"price": 1, "stock": 1},
    }
    assert json.loads(capsys.readouterr().out) == json.loads(Path("report.json").read_text()) == expected


class PageParser(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags = []
        self.text = ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)

    def handle_data(self, data):
        self.text += data


def test_page_escapes_all_text_and_states_its_row_limit():
    markup = "<script>alert(1)<img src=x>"
    pl.DataFrame({"sku": range(300), markup: markup, f"{markup}2": None}).write_parquet("<script>.parquet")
    pl.DataFrame({"sku": range(1, 301), markup: f"{markup}!"}).write_parquet("new.parquet")
    assert main(["diff", "<script>.parquet", "new.parquet", "--key", "sku", "--report", "page.html"]) == 0
    page = PageParser(Path("page.html").read_text())
    assert not {"script", "img", "link", "a"} & set(page.tags)
    assert page.tags.count("del") == page.tags.count("ins") == 200
    assert "the first 200 of 299 rows" in page.text
    assert f"{markup}!" in page.text
