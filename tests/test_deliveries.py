"""Repeats, corrections and late files, for each kind of output."""

import datetime
import os
import shutil
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import polars as pl
import pytest

import rowmill as rm
from rowmill.cli import main
from tests.helpers import csv_rows, save, snapshot

pytestmark = pytest.mark.usefixtures("working_directory")
MONDAY = "id,price\na,1\nb,2\nc,3\n"
TUESDAY = "id,price\na,1\nb,9\nd,4\n"
IS_CHANGE = pl.col("_change") != "same"


class Target:
    """An output that accumulates rows, and an independent reader of its keys."""

    def __init__(self, output, read_keys):
        self.output = output
        self.read_keys = read_keys


@pytest.fixture(params=["file", "sqlite", "postgres", pytest.param("topic", marks=pytest.mark.service)])
def target(request):
    if request.param == "file":
        return Target(rm.write("log.csv", append=True), lambda: "".join(row["id"] for row in csv_rows("log.csv")))
    server = request.getfixturevalue(request.param)
    if request.param == "topic":
        return Target(rm.write(server.url), lambda: "".join(row["id"] for row in server.rows()))
    return Target(
        rm.write(server.url, table="log"), lambda: "".join(key for (key,) in server.rows("SELECT id FROM log"))
    )


def create_feed_job(*steps):
    return rm.Pusher().always(rm.changes("state", "id", deleted="out/deleted.csv")).only_if(IS_CHANGE, *steps)


def read_keys(path):
    return "".join(row["id"] for row in csv_rows(path))


def replace_keeping_size_and_time(path, content):
    status = Path(path).stat()
    assert len(content) == status.st_size
    Path(path).write_text(content)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def test_id_depends_only_on_names_content_and_part_read():
    def identify(source, **options):
        return rm.Pusher(**options).always(rm.KeyMap(key="id").put()).push(source).delivery

    Path("elsewhere").mkdir()
    original = identify(save("feed.csv", MONDAY))
    assert original.startswith("feed.csv@")
    assert (
        identify(save("elsewhere/feed.csv", MONDAY)) == identify(rm.read("feed.csv", types={"price": int})) == original
    )
    others = [identify(save("other.csv", MONDAY)), identify("feed.csv", limit=1), identify("feed.csv", sample=0.5)]
    replace_keeping_size_and_time("feed.csv", TUESDAY)
    assert len({original, *others, identify("feed.csv")}) == 5
    assert identify([{"id": 1}]) is None


def test_sqlite_table_is_identified_by_its_rows(sqlite):
    sqlite.run("CREATE TABLE feed AS SELECT 'a' AS id")
    job = rm.Pusher().always(rm.write(sqlite.url, table="log"))
    assert [job.push(rm.read(sqlite.url, table="feed")).already_applied for _ in range(2)] == [False, True]
    sqlite.run("UPDATE feed SET id = 'b'")
    job.push(rm.read(sqlite.url, table="feed"))
    assert sqlite.rows("SELECT id FROM log") == [("a",), ("b",)]


def test_second_download_edited_job_and_removed_outputs_keep_changes():
    def push(factor):
        score = rm.map_rows(lambda row: {"score": int(row["price"]) * factor}, keep=True)
        return create_feed_job(score, "out/scores.csv").push(save("feed.csv", TUESDAY))

    create_feed_job("out/scores.csv").push(save("feed.csv", MONDAY))
    assert not push(1).already_applied
    before = snapshot("state", "out"), Path("out/scores.csv").stat().st_mtime_ns
    assert push(1).already_applied
    assert (snapshot("state", "out"), Path("out/scores.csv").stat().st_mtime_ns) == before
    shutil.rmtree("out")
    assert push(10).version == 2
    assert [(row["id"], row["score"]) for row in csv_rows("out/scores.csv")] == [("b", "90"), ("d", "40")]
    assert read_keys("out/deleted.csv") == "c"


def test_changed_join_side_updates_output_of_repeat():
    for rate in (1, 2):
        join = rm.join(iter([{"id": "a", "rate": rate}]), on="id")
        rm.Pusher().always(join, rm.changes("state", "id"), "out.csv").push(save("feed.csv", MONDAY))
        assert [(row["rate"], row["_change"]) for row in csv_rows("out.csv")] == [(str(rate), "new")]


@pytest.mark.parametrize(
    ("earlier", "later"),
    [("2026-01-09", "2026-01-10"), (9, 10), ("2026-01", "2026-02"), (datetime.date(2026, 1, 1), "2026-01-01T08:00Z")],
)
def test_late_delivery_is_refused_until_rollback_or_force(earlier, later):
    job = create_feed_job("out/changes.csv")
    job.push(save("feed.csv", MONDAY), delivery="initial")
    job.push(save("feed.csv", TUESDAY), delivery=later)
    before = snapshot("state", "out")
    for late in (earlier, "initial"):
        with pytest.raises(rm.InputError, match="rowmill rollback state --to 1"):
            job.push(save("feed.csv", MONDAY), delivery=late)
    assert snapshot("state", "out") == before
    rm.History("state").rollback("initial")
    assert [job.push("feed.csv", delivery=name).version for name in (earlier, later)] == [2, 3]
    assert job.push("feed.csv", delivery=earlier, force=True).version == 4


def test_alternating_files_are_new_versions():
    paths = [save("a.csv", MONDAY), save("b.csv", TUESDAY)] * 2
    assert [create_feed_job("out/changes.csv").push(path).version for path in paths] == [1, 2, 3, 4]


def test_named_rows_from_memory_are_repeated_or_corrected():
    job = create_feed_job("out/changes.csv")
    reports = [job.push([{"id": "a", "price": price}], delivery="day") for price in (1, 1, 2)]
    assert [(report.version, report.already_applied) for report in reports] == [(1, False), (1, True), (1, False)]
    assert rm.KeyMap("state").frame.rows() == [("a", 2)]


def test_truncated_correction_of_first_version_is_refused():
    job = create_feed_job("out/changes.csv")
    job.push(save("feed.csv", MONDAY), delivery=1)
    with pytest.raises(rm.InputError, match="lacks 2 of the 3"):
        job.push(save("feed.csv", "id,price\na,1\n"), delivery=1)


def test_accumulating_output_holds_each_version_once(target):
    job = create_feed_job(target.output)
    job.push(save("feed.csv", MONDAY), delivery=1)
    job.push(save("feed.csv", TUESDAY), delivery=2)
    assert create_feed_job(pl.col("price") + "0", target.output).push("feed.csv", delivery=2).already_applied
    with pytest.raises(rm.OutputError, match="cannot be taken back"):
        job.push(save("feed.csv", TUESDAY + "e,5\n"), delivery=2)
    assert target.read_keys() == "abcbd"
    job.push("feed.csv", delivery=2, force=True)
    assert target.read_keys() == "abcbde"


def test_accumulating_output_gets_same_rows_once_and_refuses_other_rows(target):
    def push(*steps, label=None, **options):
        return rm.Pusher(label).always(*steps, target.output).push("day*.csv", **options)

    save("day1.csv", "id,price\na,1\n")
    assert [push(pl.col("price").str.strip_chars(str(number + 5))).already_applied for number in (0, 1)] == [
        False,
        True,
    ]
    edit = pl.col("price") + "0"
    with pytest.raises(rm.OutputError, match=r"on_repeat.*force.*label"):
        push(edit)
    assert push(edit, on_repeat="skip").outputs == {target.output.name: 0}
    assert target.read_keys() == "a"
    push(edit, label="another job")
    push(force=True)
    save("day2.csv", "id,price\nb,1\n")
    with pytest.raises(rm.OutputError, match="some of its files"):
        push()
    rm.Pusher().always(target.output).push("day2.csv")
    assert target.read_keys() == "aaab"


def test_same_file_under_two_ids_is_two_deliveries(target):
    job = rm.Pusher().always(target.output)
    for delivery in (1, 2, 1):
        job.push(save("feed.csv", "id\na\n"), delivery=delivery)
    assert target.read_keys() == "aa"


def test_replaced_outputs_are_written_when_appended_one_has_delivery(database):
    job = rm.Pusher().always(
        rm.write("log.csv", append=True), "latest.csv", rm.write(database.url, table="t", key="id")
    )
    for name, price in (("a.csv", 1), ("b.csv", 2), ("a.csv", 1)):
        job.push(save(name, f"id,price\nx,{price}\n"))
    assert [row["price"] for name in ("log.csv", "latest.csv") for row in csv_rows(name)] == ["1", "2", "1"]
    assert database.rows("SELECT price FROM t") == [("1",)]


@pytest.mark.parametrize(
    "target", ["sqlite", "postgres", pytest.param("topic", marks=pytest.mark.service)], indirect=True
)
def test_overlapping_runs_of_one_delivery_add_one_copy(target):
    barrier = threading.Barrier(2, timeout=60)

    def wait_for_other_run(rows):
        barrier.wait()
        return rows

    job = rm.Pusher().always(rm.map_batches(wait_for_other_run, returns={"id": str}, keep=False), target.output)
    rm.Pusher().always(target.output).push([{"id": "z"}])
    with ThreadPoolExecutor(2) as threads:
        reports = list(threads.map(job.push, [save("feed.csv", "id\na\n")] * 2))
    assert sorted(report.already_applied for report in reports) == [False, True]
    assert target.read_keys() == "za"


@pytest.mark.parametrize("first_appends", [True, False])
@pytest.mark.parametrize("has_state", [True, False])
def test_appending_and_replacing_jobs_exclude_each_other(first_appends, has_state):
    def create_job(appends, *steps):
        state = [rm.KeyMap(f"map{appends}", key="id").put()] if has_state else []
        return rm.Pusher().always(*steps, *state, rm.write("out.csv", append=appends))

    def run_second_job(rows):
        with pytest.raises(rm.OutputError, match="another run is writing it"):
            create_job(not first_appends).push([{"id": "second"}])
        return rows

    create_job(first_appends, rm.map_batches(run_second_job, returns={"id": str}, keep=False)).push([{"id": "first"}])
    assert read_keys("out.csv") == "first"
    assert not list(Path().glob("*.tmp"))


def test_repeat_keeps_numbered_dated_and_backup_names():
    outputs = ["out/part{#}.csv", "out/at-{%H%M%S%f}.csv", rm.write("out/latest.csv", backup=True)]
    create_feed_job(*outputs).push(save("feed.csv", MONDAY))
    create_feed_job(*outputs).push(save("feed.csv", TUESDAY))
    names = sorted(Path("out").glob("[a-z]*"))
    create_feed_job(pl.lit(1).alias("edited"), *outputs).push("feed.csv")
    assert sorted(Path("out").glob("[a-z]*")) == names
    assert (read_keys("out/latest.csv.bak"), "edited" in csv_rows("out/part2.csv")[0]) == ("abc", True)


@pytest.mark.parametrize("path", ["counts", None], ids=["stored", "in_memory"])
def test_key_map_is_recomputed_for_latest_delivery_and_counts_older_one_once(path):
    counts = rm.KeyMap(path, key="id", value="count")
    save("a.csv", "id\na\nb\n")
    save("b.csv", "id\nb\n")
    for amount, name in ((5, "a.csv"), (1, "a.csv"), (1, "b.csv"), (1, "a.csv"), (1, "b.csv")):
        rm.Pusher().always(counts.add(amount)).push(name)
    assert dict(counts.frame.rows()) == {"a": 1, "b": 2}
    with pytest.raises(rm.OutputError, match="on_repeat"):
        rm.Pusher().always(counts.add(1), counts.get(), "out.csv").push("a.csv")
    rm.Pusher("another job").always(counts.add(1)).push("b.csv")
    rm.Pusher().always(counts.delete()).push("a.csv", force=True)
    assert len(counts) == 0


def test_repeat_sees_key_map_as_first_run_did_and_older_delivery_is_put_again():
    prices = rm.KeyMap("prices", key="id", value="price")
    job = rm.Pusher().if_miss(prices, "new.csv").always(prices.put())
    job.push(save("a.csv", MONDAY))
    assert [job.push(save("b.csv", TUESDAY)).already_applied for _ in range(2)] == [False, True]
    assert read_keys("new.csv") == "d"
    job.push("a.csv")
    assert prices.lookup("b")["price"] == "2"


def test_two_unlabelled_jobs_do_not_undo_each_other_in_key_map():
    known = rm.KeyMap("known", key="id")
    rm.Pusher().only_if(pl.col("id") == "a", known.put()).push(save("feed.csv", MONDAY))
    with pytest.raises(rm.OutputError, match="label"):
        rm.Pusher().only_if(pl.col("id") == "b", known.put()).push("feed.csv")
    assert known.frame.rows() == [("a",)]


def test_repeated_push_with_limit_counts_once():
    counts = rm.KeyMap("counts", key="id", value="count")
    for _ in range(2):
        rm.Pusher(limit=1).always(rm.changes("state", key="id"), counts.add(1)).push(save("feed.csv", MONDAY))
    assert counts.frame.rows() == [("a", 1)]


def test_writer_gets_same_text_for_repeat_and_another_for_each_new_delivery():
    class Recorder(rm.Writer):
        def write(self, rows):
            pass

        def commit(self, delivery):
            texts.append(delivery)

    texts = []
    job = create_feed_job(rm.write(Recorder()))
    for content, options in [(MONDAY, {}), (TUESDAY, {}), (TUESDAY, {}), (MONDAY, {}), (MONDAY, {"force": True})]:
        job.push(save("feed.csv", content), **options)
    assert [texts.index(text) for text in texts] == [0, 1, 1, 3, 4]


MODIFICATIONS = {
    "truncated": lambda path: os.truncate(path, 13),
    "rewritten": lambda path: replace_keeping_size_and_time(path, TUESDAY),
    "replaced": lambda path: Path(save("download.tmp", TUESDAY)).replace(path),
}


@pytest.mark.parametrize("modify", MODIFICATIONS.values(), ids=MODIFICATIONS)
@pytest.mark.parametrize("path", ["feed.csv", "side.csv"])
def test_input_that_changes_while_it_is_read_is_refused(modify, path):
    def modify_input(rows):
        # File times have the resolution of a clock tick.
        while Path(save("clock", "")).stat().st_ctime_ns <= Path(path).stat().st_ctime_ns:
            Path("clock").unlink()
        modify(path)
        return rows

    job = rm.Pusher().always(rm.join(save("side.csv", MONDAY), on="id"), rm.map_batches(modify_input), "out.csv")
    with pytest.raises(rm.InputError, match=f"{path} changed while it was read"):
        job.push(save("feed.csv", MONDAY))
    assert not Path("out.csv").exists()


def create_interruptible_job(*steps):
    def fail_on_late_rows(rows):
        if Path("fail").exists() and "0099" in rows["id"]:
            raise ConnectionError("the service is unavailable")
        return rows

    return rm.Pusher(batch_rows=5).always(*steps, rm.map_batches(fail_on_late_rows), "out.csv")


@pytest.mark.parametrize("change", ["input", "key_map", "join_side", "imported_helper"])
def test_checkpoint_is_discarded_if_anything_that_rows_depend_on_changed(change, monkeypatch):
    def call_helper(row):
        import checkpoint_helper

        return {"value": checkpoint_helper.VALUE}

    def push(value):
        rm.Pusher().always(rates.put()).push([{"value": "old", "rate": value}])
        save("checkpoint_helper.py", f"VALUE = {value!r}")
        monkeypatch.delitem(sys.modules, "checkpoint_helper", raising=False)
        text = "id,value\n" + "".join(f"{index:04},{value if change == 'input' else 'old'}\n" for index in range(100))
        save("feed.csv", text)
        os.utime("feed.csv", (1, 1))
        steps = {
            "input": [],
            "key_map": [rates.get(), pl.col("rate").alias("value")],
            "join_side": [rm.join([{"value": "old", "rate": value}], on="value"), pl.col("rate").alias("value")],
            "imported_helper": [rm.map_rows(call_helper, returns={"value": str}, keep=True)],
        }
        create_interruptible_job(*steps[change]).push("feed.csv", checkpoint="checkpoint", commit_seconds=0, workers=1)

    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    rates = rm.KeyMap(key="value", value="rate")
    Path("fail").touch()
    with pytest.raises(rm.BadRowError):
        push("old")
    Path("fail").unlink()
    push("new")
    assert [row["value"] for row in csv_rows("out.csv")] == ["new"] * 100


@pytest.mark.parametrize("path", ["out.csv", "out.parquet", "out/{id}.csv", "sqlite", "postgres"])
def test_push_with_every_record_rejected_replaces_nothing(path, request):
    database = request.getfixturevalue(path) if "." not in path else None
    output = rm.write(database.url, table="t", replace=True) if database else path
    job = rm.Pusher(rejects="bad.csv").always(pl.col("price").cast(int), output)
    job.push(save("feed.csv", MONDAY))
    before = snapshot("out") | {name: Path(name).read_bytes() for name in ["bad.csv", path] if Path(name).exists()}
    with pytest.raises(rm.InputError, match=r"all 1 records were rejected.*feed\.csv, record 1"):
        job.push(save("feed.csv", "id,price\na,$1\n"))
    assert all(Path(name).read_bytes() == content for name, content in before.items())
    assert not database or len(database.rows("SELECT * FROM t")) == 3


@pytest.mark.parametrize(("limit", "exit_code"), [("1", 1), ("2", 0), ("0.4", 1), ("50%", 0), ("1.5", 2)])
def test_max_rejects(limit, exit_code):
    save("feed.csv", "price\n1\nx\n2\ny\n")
    arguments = ["copy", "feed.csv", "--types", "price=int", "--rejects", "bad.csv", "-o", "out.csv"]
    assert main([*arguments, "--max-rejects", limit]) == exit_code
    assert Path("out.csv").exists() == (exit_code == 0)
