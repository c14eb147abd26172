"""A job on files with a checkpoint goes on where it was killed."""

import itertools
import shutil
import subprocess
import sys
from pathlib import Path

import polars as pl
import pytest

import rowmill as rm
from tests.crash import killed_at_operation
from tests.helpers import save, snapshot

pytestmark = pytest.mark.usefixtures("working_directory")

JOB = """
import os, signal
import polars as pl
import rowmill as rm

def slow(row):
    with open("calls", "a") as calls:
        print(row["k"], file=calls)
    if row["k"] == "5000" and os.path.exists("kill"):
        os.remove("kill")
        os.kill(os.getpid(), signal.SIGKILL)
    return {"inverse": 1 / int(row["v"]) if row["v"] != "0" else None}

(
    rm.Pusher(rejects="out/bad.csv", batch_rows=ROWS)
    .always(rm.changes("state", "k", deleted="out/gone.csv"))
    .always(rm.map_rows(slow, keep=True), pl.col("inverse").fill_null(-1).cast(pl.UInt8).alias("whole"))
    .always(rm.aggregate("out/sum.csv", rows=pl.len()))
    .always(rm.sort("inverse"), rm.row_number(), "out/all.parquet")
    .push("in.csv", checkpoint="checkpoint", commit_seconds=0)
)
"""


def run(program):
    return subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)


def prepare(rows):
    rm.Pusher().always(rm.changes("before", "k")).push([{"k": str(k), "v": "1"} for k in range(-1, rows - 1)])
    pl.DataFrame({"k": range(rows)}).with_columns(v=pl.col("k") % 97).write_csv("in.csv")
    program = JOB.replace("ROWS", str(rows // 4 if rows < 100 else 200))
    reset()
    assert run(program).returncode == 0
    return program, result()


def reset():
    for folder in ("state", "out", "checkpoint"):
        shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree("before", "state")


def result():
    files = snapshot("out") | {"out/all.parquet": pl.read_parquet("out/all.parquet").rows()}
    return files, rm.KeyMap("state").frame.sort("k").rows()


@pytest.mark.slow
def test_the_rows_that_were_done_do_not_go_through_the_function_again():
    program, clean = prepare(6000)
    reset()
    Path("kill").touch()
    assert run(program).returncode == -9
    assert not list(Path("out").glob("[!.]*"))
    Path("calls").unlink()
    resumed = run(program)
    assert "Going on from the checkpoint" in resumed.stderr
    assert result() == clean
    # The first thousand give the function's types again.
    assert not set(Path("calls").read_text().split()) & set(map(str, range(1000, 4500)))


@pytest.mark.slow
def test_a_kill_while_progress_is_saved_or_cleared():
    program, clean = prepare(8)
    for count in itertools.count(1, 5):
        reset()
        was_killed = killed_at_operation(program, count)
        exec(program, {})
        assert result() == clean, f"killed at operation {count}"
        if not was_killed:
            break
    assert count > 50


def fail_at_the_end(data, *steps):
    out = rm.collect()
    job = rm.Pusher(batch_rows=1).always(*steps, rm.row_number(), pl.col("k").cast(pl.Int64), out)
    with pytest.raises(rm.BadRowError):
        job.push(data, checkpoint="checkpoint", commit_seconds=0)


def test_saved_work_is_dropped_when_the_input_or_a_map_has_changed(caplog):
    names = rm.KeyMap("names", "k", "name")
    rm.Pusher().always(names.put()).push([{"k": "1", "name": "old"}])
    fail_at_the_end(save("in.csv", "k\n1\n2\n3\nx\n"), names.get())
    fail_at_the_end("in.csv", names.get())
    assert "starts again" not in caplog.text
    rm.Pusher().always(names.put()).push([{"k": "1", "name": "new"}])
    fail_at_the_end("in.csv", names.get())
    fail_at_the_end(save("in.csv", "k\n5\n2\n3\nxy\n"), names.get())
    assert caplog.text.count("starts again") == 2


def test_a_join_goes_on_under_another_memory_budget():
    def fail_while_asked(rows):
        if Path("fail").exists():
            raise rm.WorkerError("as asked")
        return rows

    pl.select(k=pl.int_range(50_000)).write_csv("in.csv")
    job = rm.Pusher(batch_rows=10_000).always(
        pl.lit(1).alias("one"), rm.join("in.csv", "k"), rm.map_batches(fail_while_asked, returns={"k": str}), "out.csv"
    )
    Path("fail").touch()
    with pytest.raises(rm.RowmillError, match="as asked"):
        job.push("in.csv", checkpoint="checkpoint", commit_seconds=0, memory_mb=1)
    Path("fail").unlink()
    report = job.push("in.csv", checkpoint="checkpoint", commit_seconds=0)
    assert "Going on" in report.notices[0]
    assert pl.read_csv("out.csv")["k"].to_list() == list(range(50_000))


def test_an_input_that_cannot_be_read_again_is_refused():
    with pytest.raises(rm.JobError, match="read again"):
        rm.Pusher().always("out.csv").push([{"k": 1}], checkpoint="checkpoint")
