"""A value reaches an existing column unchanged, or its row is a bad row."""

import datetime as dt
from decimal import Decimal
from zoneinfo import ZoneInfo

import pytest

import rowmill as rm
from tests.connectors.common import push

NOON_IN_OSLO = dt.datetime(2024, 1, 31, 12, tzinfo=ZoneInfo("Europe/Oslo"))


@pytest.mark.parametrize(
    ("column_type", "exact_value", "expected_text", "altered_values"),
    [
        ("numeric(8, 2)", "1.2500", "1.25", ["12.345", "1e-3", "1234567", "x", "."]),
        ("numeric(8, 2)", 0.1, "0.10", [0.1 + 0.2]),
        ("numeric(8, 2)", Decimal("1.250"), "1.25", [Decimal("1.255")]),
        ("numeric(50, 1)", "9" * 49, "9" * 49 + ".0", ["0.05"]),
        ("numeric(3, -2)", 1200, "1200", [1250, 100_000]),
        ("real", "0.1", "0.1", ["47.6062095", "16777217"]),
        ("real", 0.1, "0.1", [47.6062095, 1e300]),
        ("float8", "0.10000000000000001", "0.1", ["1234567890123456.78"]),
        ("float8", 2**53, "9.007199254740992e+15", [2**53 + 1]),
        ("real[]", [0.1, 0.5], "{0.1,0.5}", [[0.5, 47.6062095]]),
        ("money", "1.25", "$1.25", ["1.255"]),
        ("int", "7.0", "7", ["7.5"]),
        ("time(1)", "10:00:00.5", "10:00:00.5", ["10:00:00.55"]),
        ("timestamp(0)", "2024-01-31T12:00:00+01:00", "2024-01-31 11:00:00", ["2024-01-31 23:59:59.6"]),
        ("timestamp(0)", NOON_IN_OSLO, "2024-01-31 11:00:00", [NOON_IN_OSLO.replace(microsecond=1)]),
        ("timestamptz", "2024-01-31 11:00", "2024-01-31 11:00:00+00", ["2024-01-31 11:00:00.0000001"]),
        ("timestamptz", dt.date(2024, 1, 31), "2024-01-31 00:00:00+00", []),
        ("date", dt.datetime(2024, 1, 31), "2024-01-31", [dt.datetime(2024, 1, 31, 1)]),
        ("text", NOON_IN_OSLO, "2024-01-31 11:00:00+00", []),
        ("bytea", "dead", r"\xdead", ["hello"]),
        ("bytea", r"\xdead", r"\xdead", [r"\xdea"]),
    ],
)
def test_postgres_stores_value_exactly_or_rejects_it(postgres, column_type, exact_value, expected_text, altered_values):
    postgres.run(f"CREATE TABLE t (v {column_type}); ALTER DATABASE {postgres.name} SET timezone = 'Asia/Tokyo'")
    rows = [{"v": value} for value in (exact_value, *altered_values)]
    for _ in range(2):
        report = push(rows, rm.write(postgres.url, table="t", key="v"), rejects=rm.collect())
        assert report.rejects == len(altered_values)
    assert postgres.run("SET timezone = 'UTC'; SELECT v FROM t").splitlines() == [expected_text]


@pytest.mark.parametrize(
    ("column_type", "exact_value", "altered_value"),
    [("numeric(4, 1)[]", "{1.50,2}", "{1.55}"), ("interval(0)", "1 day", "0.5 s"), ("varchar(2)[]", "{ab}", "{abc}")],
)
def test_postgres_refuses_value_that_a_type_modifier_would_alter(postgres, column_type, exact_value, altered_value):
    postgres.run(f"CREATE TABLE t (v {column_type})")
    push([{"v": exact_value}], rm.write(postgres.url, table="t"))
    with pytest.raises(rm.OutputError, match="column 'v' has a value that"):
        push([{"v": altered_value}], rm.write(postgres.url, table="t"))
    assert len(postgres.rows("SELECT * FROM t")) == 1


@pytest.mark.parametrize(
    ("column_type", "values", "expected"),
    [
        ("DECIMAL(20, 2)", ["1.25", "1234567890123456.78", "9007199254740993", "9" * 20], [1.25, 9007199254740993]),
        ("REAL", [2**53, 2**53 + 1], [2.0**53]),
        ("INTEGER", ["text that is not a number"], ["text that is not a number"]),
    ],
)
def test_sqlite_rejects_number_that_column_affinity_would_round(sqlite, column_type, values, expected):
    sqlite.run(f"CREATE TABLE t (v {column_type})")
    push([{"v": value} for value in values], rm.write(sqlite.url, table="t"), rejects=rm.collect())
    assert [value for (value,) in sqlite.rows("SELECT v FROM t")] == expected


def test_table_in_missing_schema_is_refused(postgres):
    with pytest.raises(rm.OutputError, match="there is no schema 'staging'"):
        push([{"v": 1}], rm.write(postgres.url, table="staging.prices"))
    assert postgres.tables() == []
    postgres.run("CREATE SCHEMA staging")
    for name in ("Staging.prices", "public.a.b", "a.b"):
        push([{"v": 1}], rm.write(postgres.url, table=name))
    assert postgres.rows("SELECT * FROM staging.prices") == [(1,)]
    assert postgres.rows('SELECT * FROM "a.b"') == [(1,), (1,)]
