import json
import threading
from pathlib import Path

import duckdb
import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rowmill as rm
from rowmill.cli import main
from tests.helpers import csv_rows, save, snapshot

pytestmark = pytest.mark.usefixtures("working_directory")
RUNWAY_DATES = ["2026-06-22", "2026-07-21", "2026-08-22"]


def deliver(rows, delivery=None, state="state", **options):
    output = rm.collect()
    rm.Pusher().always(rm.changes(state, "id", **{"max_deleted": 1, **options}), output).push(rows, delivery=delivery)
    return output.frame


def create_feed(**prices):
    return pl.DataFrame({"id": list(prices), "price": list(prices.values())}, {"id": pl.String, "price": pl.Int64})


def read_sorted(frame, *columns):
    return sorted(frame.select(columns or pl.all()).collect().rows(), key=str)


def test_real_deliveries_come_back_exactly_and_scd2_equals_duckdb(sample_data):
    paths = {date: sample_data / "feed-runways" / f"runways-{date}.csv" for date in RUNWAY_DATES}
    for date, path in paths.items():
        assert main(["changes", str(path), "--key", "id", "--state", "state", "-o", "out", "--delivery", date]) == 0
    for date, path in paths.items():
        assert main(["history", "state", "--as-of", date, "-o", "as_of.csv"]) == 0
        restored = csv_rows("as_of.csv")
        assert list(restored[0]) == list(csv_rows(path)[0])
        assert sorted(restored, key=lambda row: row["id"]) == sorted(csv_rows(path), key=lambda row: row["id"])
    assert main(["history", "state", "--scd2", "-o", "scd2.csv"]) == 0
    selects = [
        f"SELECT *, {number} AS number FROM read_csv('{path}', all_varchar=true)"
        for number, path in enumerate(paths.values())
    ]
    # Consecutive versions with equal values have the same difference between the version's number and their rank.
    expected = duckdb.sql(f"""
        SELECT * EXCLUDE (number, island), {RUNWAY_DATES}[min(number) + 1], {RUNWAY_DATES}[max(number) + 2]
        FROM (
            SELECT *, number - row_number() OVER (PARTITION BY {", ".join(restored[0])} ORDER BY number) AS island
            FROM ({" UNION ALL ".join(selects)})
        ) GROUP BY ALL""").fetchall()
    actual = duckdb.sql("SELECT * EXCLUDE (_valid_from_at, _valid_to_at) FROM read_csv('scd2.csv', all_varchar=true)")
    assert len(expected) == 48_049 + 84 + 31 + 53 + 70
    assert sorted(actual.fetchall(), key=str) == sorted(expected, key=str)


ROWS = st.dictionaries(st.sampled_from("abcdef"), st.tuples(st.integers(0, 2), st.integers(0, 1)), min_size=1)


@given(st.lists(st.tuples(ROWS, st.booleans()), min_size=2, max_size=5), st.data())
@settings(max_examples=25)
def test_snapshots_and_updates_with_ignored_column_equal_dicts(tmp_path_factory, deliveries, data):
    state = tmp_path_factory.mktemp("state")
    versions = [{}]
    for rows, is_update in deliveries:
        events = [{"id": key, "price": price, "seen": seen} for key, (price, seen) in rows.items()]
        # In updates, a key first gets a value that its last event takes back.
        events = [event | {"price": 9} for event in events] + events if is_update else events
        deliver(events, state=state, ignore="seen", mode="updates" if is_update else "snapshot")
        versions.append(versions[-1] | rows if is_update else rows)
    history = rm.History(state)
    for number, rows in enumerate(versions[1:], 1):
        assert read_sorted(history.read_as_of(number)) == sorted(((key, *row) for key, row in rows.items()), key=str)
    start = data.draw(st.integers(0, len(deliveries)))
    end = data.draw(st.integers(1, len(deliveries)))
    old, new = versions[start], versions[end]
    expected = dict.fromkeys(old.keys() - new.keys(), "deleted") | dict.fromkeys(new.keys() - old.keys(), "new")
    expected |= {key: "changed" for key in old.keys() & new.keys() if old[key][0] != new[key][0]}
    assert dict(read_sorted(history.read_changes(start, end), "id", "_change")) == expected
    prices = [{key: row[0] for key, row in rows.items()} for rows in versions]
    starts = [pair for number in range(1, len(prices)) for pair in prices[number].items() - prices[number - 1].items()]
    assert read_sorted(history.read_scd2(), "id", "price") == sorted(starts, key=str)


def test_each_version_keeps_its_columns_and_types():
    deliveries = [
        pl.DataFrame({"id": [1, 2], "size": [1, 2], "kind": pl.Series(["x", "y"], dtype=pl.Enum(["x", "y"]))}),
        pl.DataFrame({"id": [1, 2], "size": [1.0, 2.5], "tags": [None, ["t"]]}),
        pl.DataFrame({"id": [1], "size": [1.0], "tags": pl.Series([None], dtype=pl.List(pl.String))}),
    ]
    for number, rows in enumerate(deliveries, 1):
        deliver(rows, number, schema_drift="ignore")
    history = rm.History("state")
    for number, rows in enumerate(deliveries, 1):
        restored = history.read_as_of(number).collect().sort("id")
        assert (restored.schema, restored.rows()) == (rows.schema, rows.rows())
    assert read_sorted(history.read_scd2(), "id", "size", "kind", "_valid_from", "_valid_to") == [
        (1, 1.0, None, "1", None),
        (2, 2.0, "y", "1", "2"),
        (2, 2.5, None, "2", "3"),
    ]
    history.rollback(1)
    assert deliver(deliveries[0])["_change"].to_list() == ["same", "same"]


def test_history_commands(capsys):
    for day, rows in enumerate([create_feed(a=1, b=1), create_feed(a=2, c=1), create_feed(a=3, c=1)], 1):
        deliver(rows, f"2026-01-0{day}")

    def run_command(*arguments, exit_code=0):
        capsys.readouterr()
        assert main(list(arguments)) == exit_code
        captured = capsys.readouterr()
        return captured.out + captured.err

    assert [line.split()[:2] + line.split()[3:] for line in run_command("history", "state").splitlines()] == [
        ["version", "delivery", "new", "changed", "deleted", "rows"],
        ["1", "2026-01-01", "2", "0", "0", "2"],
        ["2", "2026-01-02", "1", "1", "1", "2"],
        ["3", "2026-01-03", "0", "1", "0", "2"],
    ]
    run_command("history", "state", "--from", "2026-01-01", "--to", "3", "--old", "-o", "net")
    assert [(row["price"], row["_old_price"]) for row in csv_rows("net/changed.csv")] == [("3", "1")]
    assert [row["id"] for row in csv_rows("net/new.csv")] == ["c"]
    assert csv_rows("net/deleted.csv") == [{"id": "b", "price": "1"}]
    periods = [line.split(",")[:4] for line in run_command("history", "state", "--get", "a").splitlines()[1:]]
    assert periods == [
        ["a", "1", "2026-01-01", "2026-01-02"],
        ["a", "2", "2026-01-02", "2026-01-03"],
        ["a", "3", "2026-01-03", ""],
    ]
    assert "has the key z" in run_command("history", "state", "--get", "z", exit_code=1)
    assert "Removed version 3" in run_command("rollback", "state", "--to", "2026-01-02")
    assert "Removed version 1" in run_command("prune", "state", "--keep", "1")
    assert "was pruned" in run_command("history", "state", "--as-of", "1", exit_code=1)
    assert "no state" in run_command("rollback", "missing", "--to", "1", exit_code=1)
    assert not Path("missing").exists()


def test_number_that_is_also_another_versions_id_needs_prefix(capsys):
    deliver(create_feed(a=1), 2)
    deliver(create_feed(a=5), 3)
    assert main(["history", "state", "--as-of", "2"]) == 2
    assert main(["history", "state", "--as-of", "delivery:2"]) == 0
    assert main(["history", "state", "--as-of", "version:2"]) == 0
    assert capsys.readouterr().out == "id,price\na,1\nid,price\na,5\n"


def test_default_id_can_be_shortened_to_file_name():
    deliver(save("monday.csv", "id,price\na,1\n"))
    deliver(save("tuesday.csv", "id,price\na,2\n"))
    assert read_sorted(rm.History("state").read_as_of("monday.csv")) == [("a", "1")]


def test_history_costs_what_changed_and_prune_frees_it():
    def measure_history():
        versions = json.loads(Path("state/manifest.json").read_text())["content"]["versions"]
        return sum(Path("state", name).stat().st_size for version in versions for name, _ in version["superseded"])

    rows = pl.DataFrame({"id": range(100_000), "text": "some text that repeats", "price": 0})
    deliver(rows)
    assert measure_history() == 0
    for day in range(1, 6):
        rows = rows.with_columns(price=pl.when(pl.col("id") % 100 == day).then(day).otherwise("price"))
        deliver(rows)
    size = measure_history()
    assert size < 5 * 1000 * 10  # A row has 38 bytes before compression.
    rm.History("state").prune(1)
    assert measure_history() < size / 4
    assert len(list(Path("state").iterdir())) == len(json.loads(Path("state/manifest.json").read_text())["files"]) + 1


def test_frame_stays_valid_after_its_files_are_removed():
    for price in (1, 2, 3):
        deliver(create_feed(a=price))
    history = rm.History("state")
    frames = [history.read_as_of(1), history.read_as_of(3), history.read_scd2()]
    deliver(create_feed(a=4))
    history.prune(1)
    assert [read_sorted(frame, "price") for frame in frames] == [[(1,)], [(3,)], [(1,), (2,), (3,)]]


def test_readers_see_whole_versions_while_job_runs():
    def deliver_many():
        for price in range(2, 16):
            deliver(pl.DataFrame({"id": np.arange(2000), "price": price}))

    deliver(pl.DataFrame({"id": np.arange(2000), "price": 1}))
    history = rm.History("state")
    writer = threading.Thread(target=deliver_many)
    writer.start()
    try:
        while True:
            number = history.list_versions()["version"][-1]
            assert history.read_as_of(number).collect()["price"].to_list() == [number] * 2000
            if not writer.is_alive():
                break
    finally:
        writer.join()
    assert history.list_versions().height == 15


def test_damaged_history_file_is_refused():
    deliver(create_feed(a=1))
    deliver(create_feed(a=2))
    name = json.loads(Path("state/manifest.json").read_text())["content"]["versions"][1]["superseded"][0][0]
    content = Path("state", name).read_bytes()
    Path("state", name).write_bytes(content[:-20] + bytes(20))
    before = snapshot("state")
    for action in (rm.History("state").read_as_of, rm.History("state").rollback):
        with pytest.raises(rm.StateError, match="damaged"):
            action(1)
    assert snapshot("state") == before
