"""What the commits of a stream do to each kind of output and step."""

import os
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

import polars as pl
import pytest

import rowmill as rm
from tests.helpers import save, snapshot
from tests.kafka.fixtures import eventually
from tests.r.support import require_r
from tests.streams.log import Log

pytestmark = pytest.mark.usefixtures("working_directory")
NUMBER = {"n": pl.Int64}


def numbers(end, **options):
    return Log([{"n": n} for n in range(end)], NUMBER, **options)


def push(job, log, **options):
    return job.push(log, checkpoint="checkpoint", commit_seconds=0, **options)


@contextmanager
def following(job, log):
    stop, log.follow = threading.Event(), True
    with ThreadPoolExecutor(1) as threads:
        running = threads.submit(push, job, log, until=stop)
        try:
            yield running
        finally:
            stop.set()
        running.result()


def read(path):
    return Path(path).read_text() if Path(path).exists() else None


@pytest.mark.parametrize("name", ["out.csv", "out.tsv.gz", "out.jsonl", "{{out}}.csv", "{%Y}.csv", "{###}.parquet"])
def test_a_file_is_replaced_by_a_new_checkpoint_and_then_only_grows(name):
    Path("out").mkdir()
    job = rm.Pusher().always(f"out/{name}")
    if "#" not in name:
        job.push([{"old": 1}])
    assert [push(job, numbers(end)).rows for end in (7, 7, 9)] == [7, 0, 2]
    found = rm.collect()
    rm.Pusher().always(found).push(rm.read("out/[!.]*", types={"n": int}))
    assert found.frame["n"].to_list() == list(range(9))


def test_a_commit_with_no_row_for_a_numbered_file_makes_none():
    push(rm.Pusher().only_if(pl.col("n").is_in([0, 7]), "out/{###}.parquet"), numbers(12))
    assert [pl.read_parquet(path)["n"].to_list() for path in sorted(Path("out").glob("*.parquet"))] == [[0], [7]]


def test_split_files_grow():
    push(rm.Pusher().always((pl.col("n") // 4).alias("part"), rm.write("out/{part}.csv", "n")), numbers(7))
    assert [read(f"out/{part}.csv") for part in (0, 1)] == ["n\n0\n1\n2\n3\n", "n\n4\n5\n6\n"]


def test_standard_output_has_one_header_in_each_push(capfd):
    for end in (5, 7):
        push(rm.Pusher().always("-"), numbers(end))
    assert capfd.readouterr().out.split() == ["n", "0", "1", "2", "3", "4", "n", "5", "6"]


def test_a_pipe_stays_open_between_commits():
    os.mkfifo("pipe")
    with ThreadPoolExecutor(1) as threads:
        text = threads.submit(Path("pipe").read_text)
        push(rm.Pusher().always("pipe"), numbers(7))
    assert text.result().split() == ["n", *"0123456"]


def test_a_table_is_replaced_only_once():
    job = rm.Pusher().always(rm.write("out.sqlite", table="t", replace=True))
    job.push([{"n": -1}])
    push(job, numbers(5, interruptions={4}))
    push(job, numbers(7))
    with closing(sqlite3.connect("out.sqlite")) as database:
        assert database.execute("SELECT n FROM t").fetchall() == [(n,) for n in range(7)]


@pytest.mark.parametrize(
    ("step", "advice"),
    [
        (rm.sort("n"), "never does"),
        (rm.join(pl.DataFrame({"n": [1]}), on="n"), "never does"),
        (rm.aggregate("sum.csv", total=pl.col("n").sum()), "never does"),
        (rm.changes("state", "n", mode="snapshot"), "never does"),
        (rm.write("out.parquet"), r"\{###\}"),
        (rm.write("-", format="json"), "JSON Lines"),
        (rm.KeyMap(key="n").put(), "Give it a path"),
    ],
    ids=str,
)
def test_what_cannot_work_on_a_stream_is_refused_before_any_row_moves(step, advice):
    with pytest.raises(rm.JobError, match=advice):
        push(rm.Pusher().always("all.csv", step), numbers(3, follow=True))
    assert not Path("all.csv").exists()


def test_following_needs_a_checkpoint_that_no_unfinished_job_on_files_holds():
    job = rm.Pusher(batch_rows=1).always(pl.col("n").cast(pl.Int64), "out.csv")
    with pytest.raises(rm.JobError, match="checkpoint="):
        job.push(numbers(1, follow=True))
    with pytest.raises(rm.BadRowError):
        push(job, save("in.csv", "n\n1\n2\nx\n"))
    with pytest.raises(rm.StateError, match="holds a checkpoint of a job on files"):
        push(job, numbers(1))
    push(job, save("in.csv", "n\n1\n"))
    assert push(job, numbers(2)).rows == 2


def test_a_header_that_was_written_before_the_columns_were_known_gives_way():
    job = rm.Pusher().always(rm.map_rows(lambda row: {"big": row["n"]} if row["n"] > 2 else None), "out.csv")
    for end in (2, 4, 4, 5):
        push(job, numbers(end))
    assert read("out.csv") == "big\n3\n4\n"
    with pytest.raises(rm.OutputError, match="Move the file away"):
        push(rm.Pusher().always("out.csv"), numbers(6))


def test_a_stream_with_no_columns_yet_is_left_for_the_next_run():
    job = rm.Pusher().always(rm.changes("state", "n"), "out.csv")
    assert "nothing to do" in push(job, Log([], {})).notices[0]
    assert push(job, numbers(2)).rows == 2


def test_a_file_that_is_moved_away_before_the_commit_starts_anew():
    def rotate(row):
        if row["n"] == 4 and not Path("old.csv").exists():
            Path("out.csv").rename("old.csv")
        return row

    push(rm.Pusher().always(rm.map_rows(rotate, returns={"n": int}), "out.csv"), numbers(6))
    assert (read("old.csv"), read("out.csv")) == ("n\n0\n1\n2\n", "n\n3\n4\n5\n")


@pytest.mark.service
def test_r_gets_text_in_the_same_types_in_every_run():
    require_r()
    job = rm.Pusher().always(rm.r_function("f", source="f <- function(d) paste(class(d$code), d$code)"), "out.csv")
    for codes in (["A1", "1.50"], ["A1", "1.50", "1.50"]):
        push(job, Log([{"code": code} for code in codes], {"code": pl.String}, untyped={"code"}))
    assert pl.read_csv("out.csv")["f"].to_list() == ["character A1", "character 1.50", "character 1.50"]


@pytest.mark.service
def test_r_may_get_the_signal_to_stop_too():
    require_r()
    code = 'f <- function(d) { if (any(d$n == 4)) { file.create("hit"); Sys.sleep(0.5); quit() }; d$n }'
    log = numbers(3)
    with following(
        rm.Pusher().always(rm.r_function("f", source=code.replace("hit", f"{Path.cwd()}/hit")), "o.csv"), log
    ) as running:
        eventually(lambda: read("o.csv"))
        log.messages.append({"n": 4})
        eventually(Path("hit").exists)
    assert running.result().rows == 3


def test_steps_that_need_the_end_commit_once_for_each_push():
    job = rm.Pusher().always(rm.sort("n", descending=True), "out.csv", rm.aggregate("sums.csv", n=pl.col("n").sum()))
    assert [push(job, numbers(end)).commits for end in (7, 9)] == [1, 1]
    assert read("out.csv").split() == ["n", *"6543210", *"87"]
    assert read("sums.csv").split() == ["n", "21", "15"]


def test_a_limit_leaves_the_rest_for_the_next_push_and_a_sample_goes_on_where_it_was():
    whole = rm.collect()
    rm.Pusher(sample=0.5).always(whole).push(numbers(40))
    job = rm.Pusher(limit=4, sample=0.5).always(rm.map_rows(lambda row: row), "out.csv")
    while push(job, numbers(40, burst=10)).rows == 4:
        pass
    assert pl.read_csv("out.csv").equals(whole.frame)


def test_a_dry_run_starts_at_the_position_and_moves_nothing():
    out = rm.collect()
    job = rm.Pusher().always(rm.changes("state", "n"), rm.KeyMap("map", "n").put(), "out.csv", out)
    push(job, numbers(2))
    before = snapshot(".")
    push(job, numbers(9), dry_run=True)
    assert out.frame["n"].to_list() == list(range(2, 9))
    assert snapshot(".") == before


def test_rows_are_committed_as_they_come_and_a_second_copy_is_refused():
    log, job = numbers(0), rm.Pusher().always("out.csv")
    with following(job, log) as running:
        eventually(lambda: read("out.csv") == "n\n")
        log.messages.append({"n": 1})
        eventually(lambda: read("out.csv") == "n\n1\n")
        with pytest.raises(rm.StateError, match="in use"):
            push(job, log)
    assert (running.result().rows, running.result().commits) == (1, 2)


def test_functions_take_their_types_from_the_first_rows_that_come_and_keep_them(caplog):
    def halve(row):
        return {"half": row["n"] / 2 if row["n"] % 2 else row["n"] // 2}

    log = numbers(1)
    job = rm.Pusher().only_if(pl.col("n") > 0, rm.map_rows(halve, keep=True)).always(rm.map_rows(dict), "out.csv")
    with following(job, log):
        eventually(lambda: "Nothing is committed until" in caplog.text)
    assert read("out.csv") is None
    with following(job, log):
        log.messages.append({"n": 1})
        eventually(lambda: read("out.csv") == "n,half\n0,\n1,0.5\n")
    with following(job, log):
        log.messages.append({"n": 0})
        eventually(lambda: read("out.csv").endswith("0,\n"))
        log.messages.append({"n": 2})
        eventually(lambda: read("out.csv").endswith("2,1.0\n"))


def test_a_bad_row_keeps_what_was_committed_and_comes_again():
    job = rm.Pusher().always((12 // (pl.col("n") - 4)).cast(pl.UInt8).alias("q"), "out.csv")
    log = Log([{"n": n} for n in (5, 6, 7, 8, 3, 10)], NUMBER)
    for _ in range(2):
        with pytest.raises(rm.BadRowError, match="record 5"):
            push(job, log)
        assert pl.read_csv("out.csv")["n"].to_list() == [5, 6, 7]
