"""`types=` gives the exact value or a bad row."""

import json
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from pathlib import Path
from zoneinfo import ZoneInfo

import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rowmill as rm
from rowmill.cli import main
from rowmill.dtypes import convert_values

pytestmark = pytest.mark.usefixtures("working_directory")
BAD_ROW = object()
PARIS = ZoneInfo("Europe/Paris")
POINT = pl.Struct({"x": pl.Int64, "y": pl.Decimal(30, 2)})


def read_column(source, dtype=None, batch_rows=None, **options):
    """Return the values of column `value`, with BAD_ROW for each rejected record."""
    output = rm.collect()
    rejects = rm.collect()
    types = dtype and {"value": dtype}
    rm.Pusher(rejects=rejects, batch_rows=batch_rows).always(output).push(rm.read(source, types=types, **options))
    values = output.frame["value"].to_list()
    for record, cause in rejects.frame.select("record", "cause").rows():
        assert "'value'" in cause
        values.insert(record - 1, BAD_ROW)
    return values


def write_json_values(*texts):
    Path("input.jsonl").write_text("".join(f'{{"id": "7", "value": {text}}}\n' for text in texts))
    return "input.jsonl"


@pytest.mark.parametrize(
    ("dtype", "expected"),
    [
        ("decimal(18,2)", {"12.34": Decimal("12.34"), "12.3400": Decimal("12.34"), "12.345": BAD_ROW, "1e-3": BAD_ROW}),
        ("decimal(4, 2)", {"1.5e1": Decimal(15), "100": BAD_ROW, " 0e-9 ": Decimal(0), "NaN": BAD_ROW}),
        ("int", {"101.00": 101, "1e3": 1000, "1.5": BAD_ROW, "1e-30": BAD_ROW, str(2**63): BAD_ROW}),
        ("float", {str(2**53 + 1): BAD_ROW, str(2**60): 2.0**60, str(10**23): 1e23, "1e400": BAD_ROW, "0.1": 0.1}),
        ("float32", {"1e39": BAD_ROW, "-inf": float("-inf"), "0.5": 0.5}),
        ("date", {"2024-01-31 00:00:00": date(2024, 1, 31), "2024-01-31T10:00:00": BAD_ROW}),
        ("time", {"10:00:00.25": time(10, 0, 0, 250_000), "10:00:00.1234567891": BAD_ROW}),
        (
            "duration",
            {"2 days 00:00:01.5": timedelta(2, 1.5), "-25:00:00": -timedelta(hours=25), "1 day": timedelta(1)},
        ),
        ("duration", {"-P1DT2.5S": -timedelta(1, 2.5), "PT0.0000001S": BAD_ROW, "P1M": BAD_ROW, "P": BAD_ROW}),
        (
            "datetime",
            {
                "2024-01-31T10:00:00Z": datetime(2024, 1, 31, 10),
                "2024-01-31 10:00+05:30": datetime(2024, 1, 31, 4, 30),
                "2024-01-31 10:00:00.1234560": datetime(2024, 1, 31, 10, 0, 0, 123_456),
                "2024-01-31 10:00:00.1234567": BAD_ROW,
            },
        ),
        ("datetime[ns]", {"2024-01-31": datetime(2024, 1, 31), "9999-12-31": BAD_ROW, "1500-01-01": BAD_ROW}),
        ("datetime(UTC)", {"2024-01-31T10:00:00+01:00": datetime(2024, 1, 31, 9, tzinfo=UTC)}),
        (
            "datetime(ms, Europe/Paris)",
            {
                "2024-01-31 10:00": datetime(2024, 1, 31, 10, tzinfo=PARIS),
                "2024-01-31 10:00Z": datetime(2024, 1, 31, 11, tzinfo=PARIS),
                "2024-03-31 02:30": BAD_ROW,
                "2024-10-27 02:30": BAD_ROW,
            },
        ),
        (pl.List(pl.Float64), {"[1, 2.5]": [1, 2.5], f"[{2**53 + 1}]": BAD_ROW, "{}": BAD_ROW, "[1,": BAD_ROW}),
        (pl.Array(pl.Int8, 2), {"[1, null]": [1, None], "[1]": BAD_ROW, "[1, 300]": BAD_ROW}),
        (pl.Map(pl.Int64, pl.String), {'{"1": "a"}': {1: "a"}, '{"a": "b"}': BAD_ROW, '{"1": "", "01": ""}': BAD_ROW}),
        (
            POINT,
            {
                '{"y": 1234567890123456.78, "z": null}': {"x": None, "y": Decimal("1234567890123456.78")},
                '{"x": 1.5}': BAD_ROW,
                '{"x": 1, "z": 2}': BAD_ROW,
            },
        ),
    ],
    ids=lambda value: "" if isinstance(value, dict) else str(value),
)
@pytest.mark.parametrize("batch_rows", [1, None])
def test_text_converts_exactly_or_is_a_bad_row(dtype, expected, batch_rows):
    pl.DataFrame({"value": list(expected)}).with_row_index().write_csv("input.csv")
    assert read_column("input.csv", dtype, batch_rows) == list(expected.values())


@pytest.mark.parametrize(
    ("values", "dtype", "expected"),
    [
        ([0.1, 12.345, 1234567.89], "decimal(30,2)", [Decimal("0.1"), BAD_ROW, Decimal("1234567.89")]),
        ([Decimal("1.50"), Decimal("1.25")], "decimal(9,1)", [Decimal("1.5"), BAD_ROW]),
        ([2**53, 2**53 + 1], "float", [2.0**53, BAD_ROW]),
        ([0, 1, 2], "bool", [False, True, BAD_ROW]),
        ([datetime(2024, 1, 1), datetime(2024, 1, 1, 9)], "date", [date(2024, 1, 1), BAD_ROW]),
        ([datetime(2024, 1, 1, 9)], "datetime(Europe/Paris)", [datetime(2024, 1, 1, 9, tzinfo=PARIS)]),
        ([1_704_067_200_000, 1_704_067_200], "datetime(ms)", [datetime(2024, 1, 1), BAD_ROW]),
        ([20240131], "date", [BAD_ROW]),
        ([b"caf\xc3\xa9", b"\xff", None], "text", ["café", BAD_ROW, None]),
        ([time(1, 2, 3, 4)], "text", ["01:02:03.000004"]),
        ([{"y": 2, "x": 1}], POINT, [{"x": 1, "y": Decimal(2)}]),
        ([[1.0], [1.5]], pl.List(pl.Int64), [[1], BAD_ROW]),
    ],
)
def test_typed_value_converts_exactly_or_is_a_bad_row(values, dtype, expected):
    assert read_column(pl.DataFrame({"value": values}), dtype) == expected


def test_date_format_applies_to_integers_and_to_offsets():
    assert read_column(pl.DataFrame({"value": [20240131]}), "date", date_format="%Y%m%d") == [date(2024, 1, 31)]
    assert read_column(pl.DataFrame({"value": [86_400]}), "datetime", date_format="%s") == [datetime(1970, 1, 2)]
    rows = pl.DataFrame({"value": ["31.01.2024 10:00 +0100"]})
    assert read_column(rows, "datetime", date_format="%d.%m.%Y %H:%M %z") == [datetime(2024, 1, 31, 9)]


@given(st.lists(st.from_regex(r"-?[0-9]{1,6}(\.[0-9]{0,6})?([eE][-+]?[0-9])?", fullmatch=True), min_size=1))
def test_decimal_parsing_equals_python(texts):
    values, _ = convert_values(pl.Series(texts), pl.Decimal(9, 3))
    numbers = [Decimal(text) for text in texts]
    assert values.to_list() == [
        number if abs(number) < 10**6 and number * 1000 % 1 == 0 else None for number in numbers
    ]


@pytest.mark.parametrize("batch_rows", [1, None])
def test_json_number_keeps_every_digit(batch_rows):
    texts = ["1234567890123456.78", "1.50", "0.10000000000000000001", "9007199254740993.0", "-1E+2"]
    source = write_json_values(*texts)
    assert read_column(source, "text", batch_rows) == texts
    assert read_column(source, "decimal(38,20)", batch_rows) == [Decimal(text) for text in texts]
    assert read_column(source, "int", batch_rows) == [BAD_ROW, BAD_ROW, BAD_ROW, 2**53 + 1, -100]
    assert read_column(write_json_values(*texts, '"n/a \\" 1.50"'), None, batch_rows) == [*texts, 'n/a " 1.50']


@pytest.mark.parametrize("thousands", [None, "."])
def test_number_format_applies_to_json_strings_and_not_to_json_numbers(thousands):
    options = {"decimal_comma": True, "thousands": thousands}
    texts = ["1234567890123456.78", "1.234", "-1.5e2"]
    expected = [Decimal(text) for text in texts]
    source = write_json_values(*texts, "0.10000000000000000001")
    assert read_column(source, "decimal(30,3)", **options) == [*expected, BAD_ROW]
    assert read_column(source, "text", **options)[:3] == texts
    source = write_json_values(*texts, '"1.234,5"')
    assert read_column(source, "decimal(30,3)", 1, **options) == [*expected, Decimal("1234.5")]
    assert read_column(source, **options) == [*texts, "1234.5"]
    source = write_json_values('{"x": "1,0", "y": 1234567890123456.78}')
    assert read_column(source, POINT, **options) == [{"x": 1, "y": expected[0]}]
    assert read_column(write_json_values('[1.25, "2,5"]'), pl.List(pl.Float64), **options) == [[1.25, 2.5]]


def test_json_number_keeps_every_digit_beside_an_invalid_record_and_a_nan():
    source = write_json_values("1234567890123456.78", "NaN", "1.50")
    assert read_column(source, "decimal(20,2)") == [Decimal("1234567890123456.78"), BAD_ROW, Decimal("1.5")]


def test_nested_json_number_keeps_every_digit_or_is_a_bad_row():
    source = write_json_values('{"x": 1, "y": 1234567890123456.78}')
    assert read_column(source, POINT) == [{"x": 1, "y": Decimal("1234567890123456.78")}]
    source = write_json_values(f'[{{"x": {2**53 + 1}}}]', '[{"x": 0.5}]')
    assert read_column(source) == [BAD_ROW, [{"x": 0.5}]]
    source = write_json_values('{"x": ["a", 1234567890123456.78], "y": 0.1}')
    assert read_column(source) == [{"x": ["a", "1234567890123456.78"], "y": 0.1}]


def test_json_object_and_array_convert_to_their_json():
    texts = ['{"size": 1234567890123456.78, "tags": ["a", "1"]}', '{"other": true}']
    assert read_column(write_json_values(*texts), "text") == texts
    assert json.loads(read_column(pl.DataFrame({"value": [[{"size": 17}]]}), "text")[0]) == [{"size": 17}]


def test_types_flag_takes_decimals_and_time_zones():
    Path("input.csv").write_text("price (eur),at,count\n1.50,2024-01-31T10:00:00Z,3\n")
    types = "price (eur)=decimal(18,2),at=datetime[ns, Europe/Paris],count=int"
    assert main(["copy", "input.csv", "--types", types, "-o", "output.parquet"]) in (0, None)
    assert pl.read_parquet("output.parquet").dtypes == [pl.Decimal(18, 2), pl.Datetime("ns", "Europe/Paris"), pl.Int64]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("decimal", r"decimal\(18,2\)"),
        ("decimal(39,2)", "precision from 1 to 38"),
        ("decimal(2,3)", "scale from 0"),
        ("datetime(Mars/Olympus)", "Unknown time zone 'Mars/Olympus'"),
        ("datetime(s,UTC)", "ms, us or ns"),
    ],
)
def test_invalid_type_name_is_refused(name, message):
    with pytest.raises(rm.JobError, match=message):
        rm.read("input.csv", types={"value": name})
