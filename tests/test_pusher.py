import os
import pty
import subprocess
import sys
from fractions import Fraction
from pathlib import Path

import polars as pl
import pytest

import rowmill as rm
from rowmill.engine import route
from tests.helpers import csv_rows, save

pytestmark = pytest.mark.usefixtures("working_directory")
NUMBERS = pl.DataFrame({"n": range(1000)})


def pushed(*steps, data=NUMBERS, **job):
    out = rm.collect()
    rm.Pusher(**job).always(*steps, out).push(data)
    return out.frame


def test_each_method_returns_a_new_pusher():
    out = rm.collect()
    base = rm.Pusher().always(out)
    base.always(rm.stop(), "never.csv")
    base.push(NUMBERS)
    assert out.frame.equals(NUMBERS)
    assert not Path("never.csv").exists()


def test_a_condition_is_tested_once_and_null_is_false():
    out, n = rm.collect(), pl.col("n")
    rm.Pusher().only_if(n > 0, -n, pl.lit("x").alias("mark")).always(out).push([{"n": 1}, {"n": None}, {"n": 0}])
    assert out.frame.rows() == [(-1, "x"), (None, None), (0, None)]


def test_the_limit_covers_the_whole_push_and_stops_reading():
    def endless():
        while True:
            yield {"n": 7}

    out = rm.collect()
    assert rm.Pusher(limit=1002).always(out).push(NUMBERS, endless()).rows == 1002
    assert out.frame["n"].to_list() == [*range(1000), 7, 7]
    assert pushed(data=save("in.csv", 'a,b\n1,2\n3\n4,"open'), limit=1).height == 1


@pytest.mark.slow
def test_the_sample_depends_only_on_the_seed():
    samples = [pushed(sample=0.2, seed=1, batch_rows=rows)["n"].to_list() for rows in (1, 7, None)]
    assert samples[0] == samples[1] == samples[2] != pushed(sample=0.2, seed=2)["n"].to_list()
    assert 150 < len(samples[0]) < 250
    assert pushed(sample=0.2, seed=1, limit=5)["n"].to_list() == samples[0][:5]


def test_a_dry_run_reports_but_leaves_nothing():
    keys = rm.KeyMap(key="n")
    report = (
        rm.Pusher(rejects="out/bad.csv").always("out/a.csv", "out/b.parquet", keys.put()).push(NUMBERS, dry_run=True)
    )
    assert report.outputs == {"out/a.csv": 1000, "out/b.parquet": 1000, "out/bad.csv": 0}
    assert (list(Path().iterdir()), len(keys)) == ([], 0)


def test_the_report_and_the_rejects_account_for_every_row():
    save("a.csv", "n,t\n1,a\nx,b\n")
    save("b.csv", "n,t\n3\n4,d\n5,e\n")
    job = rm.Pusher("numbers", rejects="bad.csv").always("all.csv", pl.col("n").cast(pl.Int64))
    report = job.only_if(pl.col("n") > 3, rm.stop()).always("small.csv").push("a.csv", "b.csv")
    assert (report.rows, report.rejects) == (5, 2)
    assert [(step.rows_in, step.rows_out, step.rejects) for step in report.steps] == [
        (4, 4, 0),
        (4, 3, 1),
        (3, 2, 0),
        (2, 0, 0),
        (1, 1, 0),
    ]
    assert [(row["file"], row["record"], row["step"], row["text"]) for row in csv_rows("bad.csv")] == [
        ("a.csv", "2", "step 2, set(n)", "x,b"),
        ("b.csv", "1", "input", "3"),
    ]
    assert str(report).startswith("numbers: 5 rows read, 2 rejected")


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (pl.col("nmae").alias("x"), "step 2.*no column 'nmae'. Did you mean 'name'"),
        ((pl.col("a") > 0.9).alias("x"), "'a' is text.*types="),
        ((pl.col("a") + pl.col("b")).alias("x"), "'9' would rank above '10'.*types="),
        ((pl.col("a") < pl.col("b")).alias("x"), "types="),
        (pl.max_horizontal("a", "b"), "types="),
        (pl.col("a").shift(), "looks across rows.*aggregate"),
        (pl.col("a").cast(pl.Int64).mean(), "looks across rows"),
        (pl.col("a").first().over("b"), "looks across rows"),
        (pl.col("a").drop_nulls(), "looks across rows"),
        (pl.lit(1), "no name"),
        (rm.write("x.csv", columns="c"), "no column 'c'"),
        (rm.write("early.csv", header=False), "other options"),
        (rm.aggregate("x.csv", top=pl.col("a").max()), "types="),
    ],
)
def test_a_job_is_checked_before_any_row_moves(step, message):
    save("in.csv", "name,a,b\nx,9,10\n")
    with pytest.raises(rm.JobError, match=message):
        rm.Pusher().always("early.csv", step).push("in.csv")
    assert [path.name for path in Path().iterdir()] == ["in.csv"]


def test_text_operations_that_are_meant_are_allowed():
    a, b = pl.col("a"), pl.col("b")
    steps = (a + " " + b).alias("x"), (a > "2").alias("y"), (a.cast(pl.String) + b).alias("z")
    assert pushed(*steps, data=save("in.csv", "A,b\n9,10\n")).row(0) == ("9", "10", "9 10", True, "910")


def test_expressions_on_many_columns_see_only_the_users():
    assert pushed(pl.col(pl.Int64) + 1, pl.sum_horizontal(pl.all()).alias("sum")).row(0) == (1, 1)


def test_a_python_function_in_an_expression_makes_bad_rows():
    inverse = pl.col("n").map_elements(lambda n: float(Fraction(1, n)), return_dtype=pl.Float64)
    with pytest.raises(rm.BadRowError, match=r"record 1: .*Fraction"):
        pushed(inverse)


def test_a_column_cannot_be_a_list_for_only_some_rows():
    with pytest.raises(rm.JobError, match="use a new name"):
        rm.Pusher().only_if(pl.lit(True), rm.explode("l")).push([{"l": [1]}])


def test_batches_stay_small_after_a_fan_out(monkeypatch):
    monkeypatch.setattr(route, "MAX_CELLS", 3000)
    heights, both = [], rm.collect()
    lists = pl.int_ranges(50).alias("item")
    note = rm.map_batches(
        lambda rows: heights.append(rows.height) or rows, returns={"n": int, "items": int, "item": int}
    )
    rm.Pusher().always(both, lists.alias("items"), rm.explode("items"), pl.col("items").alias("item"), both, note).push(
        NUMBERS
    )
    assert max(heights) <= 1000
    assert both.frame.select("n", "item").rows() == [(n, item) for n in range(1000) for item in (None, *range(50))]


def test_printing_a_pusher_lists_its_steps():
    job = rm.Pusher("demo", limit=5).only_if(pl.col("n") > 1, "a.csv", rm.stop()).always(rm.row_number())
    assert [line.rstrip() for line in str(job).splitlines()] == [
        "demo (limit 5)",
        '  1. only_if(col("n") > 1)',
        "  2.     write(a.csv)",
        "  3.     stop()",
        "  4. row_number(row)",
    ]


def test_a_terminal_gets_a_progress_bar_and_a_summary():
    screen, terminal = pty.openpty()
    program = "import rowmill as rm; rm.Pusher('job').always('out.csv').push([{'n': 1}])"
    subprocess.run(
        [sys.executable, "-c", program],
        stderr=terminal,
        check=True,
        env=os.environ | {"TQDM_NCOLS": "80", "TQDM_NROWS": "24"},
    )
    shown = os.read(screen, 10_000).decode()
    os.close(screen)
    os.close(terminal)
    assert "0%|" in shown
    assert "job: 1 rows read" in shown


def test_a_process_that_has_only_imported_rowmill_can_fork():
    program = """
import inspect, os, signal, rowmill as rm
import rowmill.cli.group; rowmill.cli.group.command_group(); inspect.getmembers(rm)
if os.fork() == 0:
    signal.alarm(30)
    os._exit(rm.Pusher().always(rm.collect()).push([{"a": 1}]).rows)
print(os.waitstatus_to_exitcode(os.wait()[1]))
"""
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, check=True).stdout.strip() == b"1"


def test_pyarrow_is_loaded_only_when_needed_and_outlives_the_thread_that_loads_it():
    program = """import sys, rowmill as rm
rm.Pusher().always("out.csv").push("plain.csv")
assert "pyarrow" not in sys.modules
for _ in range(3):
    rm.Pusher().always("out.csv").push("quoted.csv")
assert "pyarrow" in sys.modules"""
    save("plain.csv", "a,b\n1,2\n")
    save("quoted.csv", 'a,b\n"1,5",2\n')
    subprocess.run([sys.executable, "-c", program], check=True)
    assert Path("out.csv").read_text() == 'a,b\n"1,5",2\n'


def test_importing_loads_no_heavy_library():
    program = """import inspect, sys, rowmill.cli.group
rowmill.cli.group.command_group(); inspect.getmembers(rowmill)
print(*{'numba', 'llvmlite', 'pandas', 'dask', 'tqdm'} & set(sys.modules))"""
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, check=True).stdout.strip() == b""
