"""`rm.diff` against a comparison of plain dicts."""

import json
import tempfile
from datetime import date
from decimal import Decimal
from pathlib import Path

import duckdb
import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rowmill as rm
from rowmill.cli import main
from rowmill.storage import hashing
from tests.helpers import save

ROWS = st.lists(
    st.fixed_dictionaries(
        {
            "id": st.none() | st.integers(0, 12),
            "name": st.none() | st.sampled_from(["", " ", "a", "a value that is longer than twelve bytes"]),
            "amount": st.none() | st.integers(0, 2),
        }
    ),
    max_size=15,
)
SCHEMA = {"id": pl.Int64, "name": pl.String, "amount": pl.Int64}


def index_by_key(rows, duplicates):
    """Each key's row, in the order of the rows that are kept."""
    indexed = {}
    for row in rows:
        if duplicates == "last":
            indexed.pop(row["id"], None)
        indexed.setdefault(row["id"], row)
    return indexed


def compute_expected_changes(old_rows, new_rows, duplicates):
    old = index_by_key(old_rows, duplicates)
    new = index_by_key(new_rows, duplicates)
    changes = []
    for key, row in (new | {key: row for key, row in old.items() if key not in new}).items():
        old_row = old.get(key, {})
        columns = [name for name in SCHEMA if old_row and row[name] != old_row[name]]
        label = "new" if key not in old else "deleted" if key not in new else "changed" if columns else None
        if label:
            old_values = {f"_old_{name}": old_row.get(name) for name in ("name", "amount")}
            changes.append({**row, "_change": label, "_changed_columns": columns, **old_values})
    return changes


@pytest.mark.slow
@settings(max_examples=100)
@given(ROWS, ROWS, st.sampled_from(["first", "last"]))
def test_diff_equals_dict_comparison(old_rows, new_rows, duplicates):
    old = pl.DataFrame(old_rows, SCHEMA)
    new = pl.DataFrame(new_rows, SCHEMA)
    actual = rm.diff(old, new, "id", old_values=True, duplicates=duplicates).collect()
    assert actual.to_dicts() == compute_expected_changes(old_rows, new_rows, duplicates)
    assert actual.columns == [*SCHEMA, "_change", "_changed_columns", "_old_name", "_old_amount"]


def test_result_has_union_of_columns_across_formats(tmp_path):
    pl.DataFrame({"ID": [1, 2, 3], "price": [1.5, 2.0, 3.0], "note": [None, "x", "y"]}).write_parquet(
        tmp_path / "old.parquet"
    )
    (tmp_path / "new.csv").write_text("id,price,stock\nA4,9,1\n2,2.5,\n1,1.50,\n")
    assert rm.diff(tmp_path / "old.parquet", tmp_path / "new.csv", "id").collect().rows() == [
        ("A4", "9", "1", None, "new", []),
        ("2", "2.5", None, None, "changed", ["price", "note"]),
        ("3", "3.0", None, "y", "deleted", []),
    ]


@pytest.mark.parametrize("side", ["old", "new"])
@pytest.mark.parametrize("other_keys", ["1\n2\n", "7\n"])
def test_duplicate_key_error_names_file_and_both_records(tmp_path, side, other_keys):
    (tmp_path / "duplicate.csv").write_text("id\n1\n2\n3\n2\n")
    (tmp_path / "other.csv").write_text(f"id\n{other_keys}")
    inputs = [tmp_path / "duplicate.csv", tmp_path / "other.csv"]
    message = (
        f"The {side} input has the key id='2' twice: in .*duplicate.csv, record 2 and in .*duplicate.csv, record 4"
    )
    with pytest.raises(rm.InputError, match=message):
        rm.diff(*(inputs if side == "old" else reversed(inputs)), "id")


@pytest.mark.parametrize("duplicates", ["first", "last"])
def test_keys_with_equal_hashes_stay_distinct(monkeypatch, duplicates):
    hash_rows = hashing.hash_rows
    monkeypatch.setattr(hashing, "hash_rows", lambda columns, height: hash_rows(columns, height) & np.uint64(3 << 62))
    generator = np.random.default_rng(0)
    old, new = (
        pl.DataFrame({"id": generator.integers(0, 60, 70), "name": "a", "amount": generator.integers(0, 2, 70)})
        for _ in range(2)
    )
    actual = rm.diff(old, new, "id", old_values=True, duplicates=duplicates).collect()
    assert actual.to_dicts() == compute_expected_changes(old.to_dicts(), new.to_dicts(), duplicates)


@pytest.mark.slow
@pytest.mark.parametrize("duplicates", ["first", "last"])
def test_spilled_comparison_equals_duckdb_and_removes_its_files(working_directory, monkeypatch, duplicates):
    Path("temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(working_directory / "temporary"))
    monkeypatch.setattr("rowmill.feeds.diff_storage._FILE_BYTES", 1 << 20)
    generator = np.random.default_rng(1)
    for name in ("old", "new"):
        ids = generator.integers(0, 500_000, 300_000)
        pl.DataFrame({"id": ids, "value": generator.integers(0, 3, len(ids))}).write_parquet(f"{name}.parquet")
    arguments = f"diff old.parquet new.parquet --key id --duplicates {duplicates} --memory-mb 1 -o out.parquet -q"
    assert main(arguments.split()) == 0
    order = "ASC" if duplicates == "first" else "DESC"
    old, new = (
        f"""(SELECT *, file_row_number AS position FROM read_parquet('{name}.parquet')
        QUALIFY row_number() OVER (PARTITION BY id ORDER BY file_row_number {order}) = 1)"""
        for name in ("old", "new")
    )
    expected = duckdb.sql(
        f"""SELECT id, coalesce(n.value, o.value),
            CASE WHEN o.value IS NULL THEN 'new' WHEN n.value IS NULL THEN 'deleted' ELSE 'changed' END
        FROM {new} n FULL JOIN {old} o USING (id) WHERE n.value IS DISTINCT FROM o.value
        ORDER BY n.position NULLS LAST, o.position"""
    )
    assert pl.read_parquet("out.parquet").drop("_changed_columns").rows() == expected.fetchall()
    assert not list(Path("temporary").iterdir())


def test_temporary_files_are_removed_after_an_error(working_directory, monkeypatch):
    Path("temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(working_directory / "temporary"))
    with pytest.raises(rm.BadRowError, match=r"new\.csv, record 2"):
        rm.diff(save("old.csv", "id,v\n1,a\n"), save("new.csv", "id,v\n1,a\n2,b,c\n3,d\n"), "id")
    assert not list(Path("temporary").iterdir())


@pytest.mark.parametrize(
    ("name", "content"), [("a.csv", "id,v\n"), ("a.csv", ""), ("a.jsonl", ""), ("a.json", "[]"), (None, None)]
)
def test_empty_input(working_directory, name, content):
    empty = save(name, content) if name else []
    rows = save("rows.csv", "id,v\n1,a\n")
    assert rm.diff(empty, rows, "id").collect().rows() == [("1", "a", "new", [])]
    assert rm.diff(rows, empty, "id").collect().rows() == [("1", "a", "deleted", [])]
    assert rm.diff(empty, empty, "id").collect().is_empty()


def test_input_that_changes_while_it_is_read_is_refused(working_directory):
    def generate_new_rows():
        save("old.csv", "id\n1\n2\n")
        yield {"id": "1"}

    with pytest.raises(rm.InputError, match=r"old\.csv changed while it was read"):
        rm.diff(save("old.csv", "id\n1\n"), generate_new_rows(), "id")


def test_inputs_may_be_globs_lists_and_lazy_frames(working_directory):
    save("a1.csv", "id,v\n1,a\n")
    save("a2.csv", "v,id\nb,2\n")
    new = pl.LazyFrame({"id": [2, 1], "v": ["B", "a"]})
    for old in ("a*.csv", ["a1.csv", "a2.csv"], rm.read("a*.csv", types={"id": int})):
        assert rm.diff(old, new, "id").select("v", "_change").collect().rows() == [("B", "changed")]


@pytest.mark.parametrize(
    ("deleted_value", "new_value", "expected"),
    [
        (1, 2.5, [2.5, 1.0]),
        (2**53 + 1, 2.5, ["2.5", "9007199254740993"]),
        (Decimal("0.12345678901234567890"), 2.5, ["2.5", "0.12345678901234567890"]),
        (date(2026, 1, 2), 7, ["7", "2026-01-02"]),
        (b"\xff", "text", ["text", "ff"]),
        ([1], [2.5], [[2.5], [1.0]]),
        ({"a": 1}, {"b": "x"}, [{"a": None, "b": "x"}, {"a": 1, "b": None}]),
        ([1], "text", ["text", "[1]"]),
        (None, 3, [3, None]),
        (3, None, [None, 3]),
    ],
)
def test_retyped_column_loses_no_value(deleted_value, new_value, expected):
    old = pl.DataFrame({"id": [1], "v": [deleted_value]})
    new = pl.DataFrame({"id": [2], "v": [new_value]})
    actual = rm.diff(old, new, "id", old_values=True).collect()
    assert actual["v"].to_list() == expected
    assert actual["_old_v"].to_list() == [None, deleted_value]


def test_categorical_and_128_bit_columns_keep_their_types():
    schema = {"id": pl.Categorical(), "v": pl.Int128(), "e": pl.Enum(["x", "y"])}
    old = pl.DataFrame({"id": ["a", "b"], "v": [1, 2**100], "e": ["x", "y"]}, schema)
    new = pl.DataFrame({"id": ["a", "c"], "v": [1, 3], "e": ["y", "y"]}, schema)
    actual = rm.diff(old, new, "id").collect()
    assert dict(actual[:, :3].schema) == schema
    assert actual.rows() == [
        ("a", 1, "y", "changed", ["e"]),
        ("c", 3, "y", "new", []),
        ("b", 2**100, "y", "deleted", []),
    ]


def test_ignore_tolerance_and_schema_drift(working_directory):
    old = save("old.csv", "id,price,seen,note\n1,1.00,mon,\n2,1.00,mon,\n3,1.00,mon,x\n")
    new = save("new.csv", "id,price,seen\n1,1.01,tue\n2,1.02,tue\n3,1.00,tue\n")

    def list_changes(**options):
        return rm.diff(old, new, "id", ignore="seen", **options).select("id", "_changed_columns").collect().rows()

    assert list_changes() == [("1", ["price"]), ("2", ["price"]), ("3", ["note"])]
    assert list_changes(tolerance=0.01, schema_drift="ignore") == [("2", ["price"])]
    assert list_changes(tolerance={"price": 0.5}) == [("3", ["note"])]
    with pytest.raises(rm.InputError, match=r"The old and the new input have different columns \(dropped: note\)"):
        list_changes(schema_drift="error")


@pytest.mark.parametrize(
    ("old", "new", "options", "message"),
    [
        ({"code": [1]}, {"id": [1]}, {}, "The old input has no column 'id'"),
        ({"id": [1]}, {"idd": [1]}, {}, "The new input has no column 'id'. Did you mean 'idd'"),
        ({"id": [1]}, {"id": [True]}, {}, "is Boolean in the new input but Int64 in the old input"),
        ({"id": [1], "_change": [1]}, {"id": [1]}, {}, "The old input has a column '_change'"),
        ({"id": [1], "v": [1]}, {"id": [1], "_old_v": [1]}, {"old_values": True}, "new input has a column '_old_v'"),
        ({"id": [1]}, {"id": [1]}, {"ignore": "v"}, "There is no column 'v'"),
        ({"id": [1]}, {"id": [1]}, {"duplicates": "all"}, "Unknown duplicates"),
        ({"id": [1]}, {"id": [1]}, {"tolerance": -1}, "tolerance must be"),
    ],
)
def test_invalid_comparison_is_refused(old, new, options, message):
    with pytest.raises(rm.JobError, match=message):
        rm.diff(old, new, "id", **options)


@pytest.mark.parametrize(("feed", "key"), [("feed-runways", "id"), ("feed-sp500", "Symbol")])
def test_public_feed_gives_recorded_changes(sample_data, feed, key):
    for expected in json.loads((sample_data / feed / "expected.json").read_text()):
        paths = [sample_data / feed / expected[name] for name in ("old", "new_file")]
        actual = rm.diff(*paths, key, schema_drift="ignore").collect()
        for kind in ("new", "changed", "deleted"):
            assert sorted(actual.filter(_change=kind)[key]) == sorted(expected[kind])
        column_counts = actual["_changed_columns"].explode().drop_nulls().value_counts()
        assert dict(column_counts.iter_rows()) == expected["changed_by_column"]
