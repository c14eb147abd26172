"""`tolerance`, `max_changed`, `emit_deleted` and `schema_drift`, and rows that are rejected around `changes`."""

from decimal import Decimal
from pathlib import Path

import polars as pl
import pytest

import rowmill as rm
from rowmill.cli import main
from tests.helpers import csv_rows, save, snapshot

pytestmark = pytest.mark.usefixtures("working_directory")
CHANGES = ["changes", "feed.csv", "--key", "id", "--state", "state", "-o", "out"]


def deliver(rows, *later, before=(), rejects=None, **options):
    output = rm.collect()
    step = rm.changes("state", "id", **{"max_deleted": 1, **options})
    rm.Pusher(rejects=rejects).always(*before, step, *later, output).push(rows)
    return output.frame


def list_labels(*arguments, **options):
    return deliver(*arguments, **options)["_change"].to_list()


@pytest.mark.parametrize(
    ("old", "new", "tolerance", "label"),
    [
        (1.0, 1.01, 0.01, "same"),
        (1.0, 1.011, 0.01, "changed"),
        (Decimal("1.00"), Decimal("0.99"), 0.01, "same"),
        (2**53, 2**53 + 1, 0.5, "changed"),
        (2**62, 2**62 + 1, 1, "same"),
        (1e300, 1.0000001e300, 1e295, "same"),
        (1e-30, 2e-30, 1e-31, "changed"),
        (1.0, float("nan"), 5, "changed"),
        (1.0, float("inf"), 5, "changed"),
        (0.0, None, 5, "changed"),
    ],
)
def test_tolerance_on_typed_values(old, new, tolerance, label):
    deliver([{"id": 1, "value": old}])
    assert list_labels([{"id": 1, "value": new}], tolerance=tolerance) == [label]


def test_tolerance_on_delimited_text_from_command():
    save("feed.csv", "id,price,weight,code\na,1.00,5,0042\nb,1.00,5,0042\nc,n/a,5,0042\nd,1,5,0042\n")
    assert main(CHANGES) == 0
    save("feed.csv", "id,price,weight,code\na,1.01,5,0042\nb,1.00,5.01,0042\nc,none,5,0042\nd,1,5,42\n")
    for tolerance, expected in (("price=0.01", "bcd"), ("0.01", "cd")):
        assert main([*CHANGES, "--tolerance", tolerance]) == 0
        assert [row["id"] for row in csv_rows("out/changed.csv")] == list(expected)


@pytest.mark.parametrize("mode", ["snapshot", "updates"])
def test_slow_drift_is_reported_once_it_exceeds_tolerance(mode):
    events = [{"id": 1, "price": price, "seen": price} for price in (100, 101, 102, 103, 104, 106)]
    batches = [events] if mode == "updates" else [[event] for event in events]
    labels = [label for rows in batches for label in list_labels(rows, mode=mode, tolerance=2, ignore="seen")]
    assert labels == ["new", "same", "same", "changed", "same", "changed"]


@pytest.mark.parametrize("mode", ["snapshot", "updates"])
def test_full_refresh_stores_values_that_it_reports(mode):
    job = rm.Pusher().always(rm.changes("state", "id", tolerance=1, mode=mode))
    job.push([{"id": 1, "price": 10.0}])
    job.push([{"id": 1, "price": 10.5}], full_refresh=True)
    assert list_labels([{"id": 1, "price": 9.2}], tolerance=1, mode=mode) == ["changed"]


def test_feed_may_drop_column_that_options_name():
    rows = [[{"id": 1, "seen": 1, "size": None}], [{"id": 1}], [{"id": 1}], [{"id": 1}]]
    labels = [list_labels(delivery, ignore="seen", tolerance={"size": 1}) for delivery in rows]
    assert labels == [["new"], ["same"], ["same"], ["same"]]


def test_max_changed_refuses_and_leaves_everything():
    save("feed.csv", "id,price\na,1\nb,1\nc,1\nd,1\n")
    assert main(CHANGES) == 0
    before = snapshot("state", "out")
    save("feed.csv", "id,price\na,2\nb,2\nc,1\nd,1\ne,1\n")
    assert main([*CHANGES, "--max-changed", "0.4"]) == 1
    assert snapshot("state", "out") == before
    assert main([*CHANGES, "--max-changed", "0.5"]) == 0


def test_absent_column_is_compared_as_null():
    deliveries = ["id,a\n1,x\n2,x\n", 'id,a,b\n1,x,y\n2,x,""\n', "id,a\n1,x\n2,x\n"]
    columns = [deliver(save("feed.csv", text))["_changed_columns"].to_list() for text in deliveries]
    assert columns[1:] == [[["b"], []], [["b"], []]]
    with pytest.raises(rm.InputError, match=r"added: b.*schema_drift"):
        deliver(save("feed.csv", deliveries[1]), schema_drift="error")
    assert list_labels("feed.csv", schema_drift="ignore") == ["same", "same"]


def test_deleted_rows_follow_input_through_later_steps():
    deliver([{"id": key, "price": 1} for key in "abc"])
    double = rm.map_rows(lambda row: {"double": row["price"] * 2}, keep=True)
    rows = deliver([{"id": "c", "price": 2}], double, rm.row_number(), emit_deleted=True, old=True)
    assert rows.select("id", "_change", "_old_price", "double", "row").rows() == [
        ("c", "changed", 1, 4, 1),
        ("a", "deleted", 1, 2, 2),
        ("b", "deleted", 1, 2, 3),
    ]


def test_deleted_row_that_later_step_rejects_comes_again():
    deliver([{"id": "a", "price": "x"}, {"id": "b", "price": "1"}, {"id": "c", "price": "1"}])
    rows = [{"id": "c", "price": "1"}]
    assert deliver(rows, pl.col("price").cast(int), rejects="bad.csv", emit_deleted=True)["id"].to_list() == ["c", "b"]
    assert deliver(rows, emit_deleted=True).select("id", "_change").rows() == [("c", "same"), ("a", "deleted")]


def test_emitted_deleted_row_is_not_written_back_to_mirror(sqlite):
    table = rm.write(sqlite.url, ["id"], table="feed", key="id")
    for keys in ("ab", "b"):
        deliver([{"id": key} for key in keys], table, deleted=table, emit_deleted=True)
    assert sqlite.rows("SELECT id FROM feed") == [("b",)]


def test_options_in_job_file():
    Path("job.toml").write_text("""
input = "feed.csv"
delivery = 2026-01-02
rejects = "bad.csv"
max_rejects = 0.5
on_repeat = "skip"
[[step]]
[step.changes]
state = "state"
key = "id"
tolerance = { price = 0.5 }
max_changed = 1
emit_deleted = true
schema_drift = "ignore"
[[step]]
write = "out.csv"
""")
    save("feed.csv", "id,price\na,1\nb,1\n")
    assert main(["run", "job.toml", "--delivery", "2026-01-01"]) == 0
    save("feed.csv", "id,price,note\na,1.5,x\n")
    assert main(["run", "job.toml"]) == 0
    assert [row["_change"] for row in csv_rows("out.csv")] == ["same", "deleted"]
    assert rm.History("state").list_versions()["delivery"].to_list() == ["2026-01-01", "2026-01-02"]


def parse_row(row):
    return {**row, "price": int(row["price"])}


FUNCTIONS = {
    "row": (rm.map_rows(parse_row), ["3"]),
    "batch": (rm.map_batches(lambda rows: rows.cast({"price": pl.Int64})), ["3"]),
    "typed_key": (rm.map_rows(lambda row: {**parse_row(row), "id": int(row["id"])}), ["3"]),
    "altered_key": (rm.map_rows(lambda row: {**parse_row(row), "id": int(row["id"]) + 1}), []),
}


@pytest.mark.parametrize(("function", "deleted"), FUNCTIONS.values(), ids=FUNCTIONS)
def test_row_rejected_by_earlier_function_keeps_only_its_key(function, deleted):
    for text in ("id,price\n1,1\n2,1\n3,1\n", "id,price\n1,1\n2,x\n4,x\n"):
        deliver(save("feed.csv", text), before=[function], rejects="bad.csv", deleted="deleted.csv")
    assert [row["id"] for row in csv_rows("deleted.csv")] == deleted


def test_rejected_row_keeps_key_that_function_would_have_cleaned():
    clean = rm.map_rows(lambda row: {**parse_row(row), "id": row["id"].strip().lower()})
    for text in ("id,price\na,1\nb,1\nc,1\n", "id,price\na,1\n B,x\n"):
        deliver(save("feed.csv", text), before=[clean], rejects="bad.csv", deleted="deleted.csv")
    assert [row["id"] for row in csv_rows("deleted.csv")] == ["c"]


def test_dry_run_has_counts_and_refusals_of_real_run():
    deliver([{"id": key} for key in "abc"])
    job = rm.Pusher().always(rm.changes("state", "id"))
    with pytest.raises(rm.InputError, match="lacks 2 of the 3"):
        job.push([{"id": "a"}], dry_run=True)
    rows = [{"id": key} for key in "abd"]
    assert job.push(rows, dry_run=True).steps[0].counts == job.push(rows).steps[0].counts
