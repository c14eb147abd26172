"""Workbooks, against openpyxl."""

import datetime as dt
import decimal
import sys
import zipfile
from pathlib import Path

import openpyxl
import polars as pl
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from openpyxl.utils.escape import unescape

import rowmill as rm
from rowmill.cli import main
from tests.connectors.common import push
from tests.helpers import rows_of, save


def workbook(name="a.xlsx", **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(name)
    return name


def cells(name):
    return [list(row) for row in openpyxl.load_workbook(name).active.iter_rows()]


def test_a_column_of_one_kind_has_its_type_and_a_mixed_one_is_text():
    day, moment = dt.date(2024, 2, 29), dt.datetime(2024, 2, 29, 1, 2, 3)
    rows = [
        ["text", "whole", "real", "flag", "day", "moment", "clock", "mixed", "errors", "empty"],
        ["0042", 1, 1, True, day, day, dt.time(1, 2), 7, "#DIV/0!", None],
        [],
        [None, None, 2.5, False, None, moment, None, "x", 1.5, None],
    ]
    assert [list(row.values()) for row in rows_of(workbook(only=rows))] == [
        ["0042", 1, 1.0, True, day, dt.datetime(2024, 2, 29), dt.time(1, 2), "7", "#DIV/0!", None],
        [None, None, 2.5, False, None, moment, None, "x", "1.5", None],
    ]
    assert [row["errors"] for row in rows_of("a.xlsx", null="#DIV/0!")] == [None, 1.5]


def test_the_last_cell_of_a_long_sheet_counts_for_its_type(monkeypatch):
    monkeypatch.setattr("rowmill.connectors.excel_reader._CHUNK_CELLS", 10)
    workbook(only=[["a", "b"], *([n, n] for n in range(50)), [0.5, "x"]])
    assert rows_of("a.xlsx")[-2:] == [{"a": 49.0, "b": "49"}, {"a": 0.5, "b": "x"}]


def test_a_sheet_must_be_chosen_if_several_hold_cells():
    assert rows_of(workbook(blank=[], data=[["a"], [1]])) == [{"a": 1}]
    report = push(workbook(notes=[["Read me"]], data=[["a", "b"], [1, 2]]), "out.csv")
    assert (Path("out.csv").read_text(), "only the sheet 'data'" in report.notices[0]) == ("a,b\n1,2\n", True)
    workbook(one=[["a"], [1]], Two=[["b"], [2]])
    with pytest.raises(rm.InputError, match=r"'one', 'Two'.*sheet="):
        rows_of("a.xlsx")
    assert rows_of("a.xlsx", sheet="two") == [{"b": 2}]
    with pytest.raises(rm.InputError, match="no sheet 'three'"):
        rows_of("a.xlsx", sheet="three")


def test_a_title_and_a_row_of_totals_name_their_options():
    workbook(only=[[], [None, "Report"], [], [None, "n", "v"], [None, 1, 2], [None, "Total", 2]])
    with pytest.raises(rm.InputError, match="skip="):
        rows_of("a.xlsx")
    with pytest.raises(rm.BadRowError, match=r"record 2.*totals="):
        rows_of("a.xlsx", skip=2)
    assert rows_of("a.xlsx", skip=2, totals="drop") == [{"n": 1, "v": 2}]
    assert rows_of("a.xlsx", skip=4, totals="keep", names=["x", "y"]) == [{"x": "1", "y": 2}, {"x": "Total", "y": 2}]


def test_formulas_without_a_saved_result_get_a_notice():
    report = push(workbook(only=[["a", "b"], [1, "=A2+1"]]), "out.csv")
    assert "formulas with no saved result" in report.notices[0]


def test_what_is_no_workbook_gets_a_message(monkeypatch):
    whole = Path(workbook(only=[["a"], [1]])).read_bytes()
    with zipfile.ZipFile("a.xlsx") as source, zipfile.ZipFile("far.xlsx", "w") as far:
        corner = b'<row r="1048576"><c r="XFD1048576"><v>1</v></c></row></sheetData>'
        for name in source.namelist():
            far.writestr(name, source.read(name).replace(b"</sheetData>", corner))
    for name in (save("cut.xlsx", whole[:-200]), save("text.xlsx", "a,b\n"), save("empty.xlsx", ""), "far.xlsx"):
        with pytest.raises(rm.InputError, match=f"Cannot read {name}"):
            rows_of(name)
    monkeypatch.setitem(sys.modules, "python_calamine", None)
    with pytest.raises(rm.JobError, match=r'pip install "\.\[excel\]"'):
        rows_of("a.xlsx")


@settings(max_examples=15)
@given(st.lists(st.text("=+-@1A <>&\"'_x0D\r\n\t\x01é😀", min_size=1, max_size=9), min_size=1, max_size=9))
@example(["=1+1", "=cmd|' /C calc'!A0", "#N/A", "0042", "_x0041_", "_x0041_x0042_", " a "])
def test_text_stays_text_and_is_never_a_formula(texts):
    push(pl.DataFrame({"=name": texts}), "a.xlsx", batch_rows=2)
    found = [row[0] for row in cells("a.xlsx")]
    assert {cell.data_type for cell in found} == {"s"}
    assert [unescape(cell.value) for cell in found] == ["=name", *texts]
    assert [row["=name"] for row in rows_of("a.xlsx")] == texts


def test_values_are_cells_of_their_kind_unless_excel_would_change_them():
    moment = dt.datetime(2024, 2, 29, 1, 2, 3)
    pairs = {
        "whole": ([-5, 1234567890123456], [-5, "1234567890123456"]),
        "real": ([0.1, float("inf")], [0.1, "inf"]),
        "decimal": ([decimal.Decimal("1.50"), decimal.Decimal("12345678901234.56")], [1.5, "12345678901234.56"]),
        "flag": ([None, True], [None, True]),
        "day": ([moment.date(), dt.date(1899, 1, 1)], [dt.datetime(2024, 2, 29), "1899-01-01"]),
        "moment": ([moment, None], [moment, None]),
        "zoned": ([None, moment.replace(tzinfo=dt.UTC)], [None, "2024-02-29 01:02:03.000000+00:00"]),
        "clock": ([moment.time(), None], [moment.time(), None]),
        "list": ([[1, 2], None], ["[1,2]", None]),
    }
    push(pl.DataFrame({name: written for name, (written, _) in pairs.items()}), rm.write("a.xlsx", sheet='R&D "1"'))
    columns = zip(*cells("a.xlsx"), strict=True)
    assert {name.value: [cell.value for cell in rest] for name, *rest in columns} == {n: p[1] for n, p in pairs.items()}
    assert openpyxl.load_workbook("a.xlsx").sheetnames == ['R&D "1"']


def test_what_a_sheet_cannot_hold_is_refused():
    with pytest.raises(rm.BadRowError, match=r"record 2.*32,767 characters"):
        push(pl.DataFrame({"a": ["é" * 32_767, "😀" * 16_384]}), "a.xlsx")
    with pytest.raises(rm.OutputError, match="1,048,575 rows"):
        push(pl.DataFrame({"a": pl.repeat(True, 1_048_576, eager=True)}), "a.xlsx")
    for name, options in (("a.xls", {}), ("a.xlsx", {"sheet": "a/b"}), ("a.xlsx", {"append": True})):
        with pytest.raises(rm.JobError):
            rm.write(name, **options)
    assert not list(Path().iterdir())


@pytest.mark.parametrize(("place", "byte"), [(8, 0x01), (8, 0x20), (10, 9)], ids=["encrypted", "patched", "deflate64"])
def test_a_sheet_that_cannot_be_unpacked_is_explained(place, byte):
    push(pl.DataFrame({"a": [1]}), "a.xlsx")
    data = bytearray(Path("a.xlsx").read_bytes())
    data[data.rindex(b"PK\1\2") + place] = byte
    with pytest.raises(rm.InputError, match=r"Cannot read b\.xlsx"):
        rows_of(save("b.xlsx", data))


def test_the_command_goes_through_a_workbook_and_back(capfd):
    text = "id,price\n0042,1.50\n,NA\n"
    assert main(["copy", save("a.csv", text), "-o", "a.xlsx", "--output-sheet", "Prices"]) == 0
    assert main(["copy", "a.csv", "-o", "a.xlsx", "--dry-run"]) == 0
    assert main(["copy", "a.xlsx", "--sheet", "Prices"]) == 0
    assert capfd.readouterr().out == text
