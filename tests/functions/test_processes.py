"""Functions in worker processes: order, failures, deaths and what is left behind."""

import linecache
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import polars as pl
import psutil
import pytest
from polars.testing import assert_frame_equal

import rowmill as rm
from rowmill.runners import processes

NUMBERS = pl.DataFrame({"n": range(5000)})


def test_order_and_types_are_kept_and_no_process_is_left():
    data = NUMBERS.with_columns(small=pl.lit(1, pl.Int8), kind=pl.lit("a", pl.Enum(["a"])))
    offset, out, before = 3, rm.collect(), psutil.Process().children()
    rows = rm.map_rows(lambda row: [{**row, "m": row["n"] + offset, "pid": os.getpid()}] * (row["n"] % 3))
    batches = rm.map_batches(lambda frame: frame.with_columns(pl.col("m") * 2))
    rm.Pusher(batch_rows=900).always(rows, batches, out).parallel(2).push(data)
    expected = data[[n for n in range(5000) for _ in range(n % 3)]].with_columns(m=(pl.col("n") + 3) * 2)
    assert_frame_equal(out.frame.drop("pid"), expected)
    assert os.getpid() not in out.frame["pid"]
    assert psutil.Process().children() == before


def test_a_few_slow_rows_are_shared_among_the_processes(tmp_path):
    def wait_for_the_other(row):
        (tmp_path / str(os.getpid())).touch()
        deadline = time.monotonic() + 20
        while len(list(tmp_path.iterdir())) < 2 and time.monotonic() < deadline:
            time.sleep(0.01)
        return {"pid": os.getpid()}

    out = rm.collect()
    rm.Pusher().always(rm.map_rows(wait_for_the_other), out).parallel(2).push(NUMBERS.head(2))
    assert out.frame["pid"].n_unique() == 2


def test_a_failure_comes_back_with_its_traceback():
    with pytest.raises(rm.BadRowError, match=r"(?s)record 4001.*ZeroDivisionError.*in <lambda>.*\{'n': 4000\}"):
        rm.Pusher().always(rm.map_rows(lambda row: {"v": 1 / (row["n"] - 4000)})).parallel(2).push(NUMBERS)


def test_a_notebook_cell_shows_in_the_traceback(monkeypatch):
    cell, namespace = "def fail(row):\n    return row['typo']\n", {"__name__": "__main__"}
    monkeypatch.setitem(linecache.cache, "<cell 1>", (len(cell), None, cell.splitlines(keepends=True), "<cell 1>"))
    exec(compile(cell, "<cell 1>", "exec"), namespace)
    with pytest.raises(rm.BadRowError, match=r"<cell 1>\", line 2, in fail\s+return row\['typo'\]"):
        rm.Pusher().always(rm.map_rows(namespace["fail"])).parallel(1).push(NUMBERS)


def test_the_work_of_a_killed_worker_is_redone(tmp_path):
    def die_once(row):
        if row["n"] == 2500 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return row

    out = rm.collect()
    rm.Pusher().always(rm.map_rows(die_once), out).parallel(2).push(NUMBERS)
    assert (tmp_path / "died").exists()
    assert_frame_equal(out.frame, NUMBERS)


def test_a_row_that_always_kills_its_worker_is_a_bad_row():
    out, rejects = rm.collect(), rm.collect()
    step = rm.map_batches(lambda frame: os._exit(3) if 1 in frame["n"] else frame)
    rm.Pusher(rejects=rejects).always(step, out).parallel(2).push(NUMBERS.head(4))
    assert out.frame["n"].to_list() == [0, 2, 3]
    assert rejects.frame["record"].to_list() == [2]
    assert "exited with status 3" in rejects.frame["cause"][0]


def test_a_function_that_cannot_travel_is_refused_first():
    lock = threading.Lock()
    with pytest.raises(rm.JobError, match=r"step 1.*cannot be sent to a worker process.*lock"):
        rm.Pusher().always(rm.map_rows(lambda row: lock and row)).parallel(2).push(NUMBERS)


def test_function_with_unresolved_lazy_imports_runs_in_worker_process():
    namespace = {"__name__": "__main__"}
    script = """
lazy import colorsys
lazy from fractions import Fraction
function = lambda row: {"n": colorsys.ONE_THIRD + Fraction(row["n"], 2)}
"""
    exec(script, namespace)
    output = rm.collect()
    rm.Pusher().always(rm.map_rows(namespace["function"]), output).parallel(2).push({"n": [1]})
    assert output.frame["n"].to_list() == [1 / 3 + 1 / 2]


def test_a_result_too_large_for_the_driver_is_an_error_and_no_hang(monkeypatch):
    def run_out(connection):
        raise MemoryError

    with processes.Processes(1) as pool:
        with monkeypatch.context() as patched:
            patched.setattr(processes.Connection, "recv_bytes", run_out)
            assert isinstance(pool.submit(abs, -1).exception(timeout=20), MemoryError)
        assert pool.submit(abs, -2).result(timeout=20) == 2


def test_a_worker_loads_neither_numpy_nor_arrow_for_plain_values():
    out = rm.collect()
    loaded = rm.map_rows(lambda row: {"n": row["n"] + 1, "loaded": " ".join({"numpy", "pyarrow"} & set(sys.modules))})
    rm.Pusher().always(loaded, out).parallel(1).push(NUMBERS.head(2000))
    assert set(out.frame["loaded"]) == {""}


# No main guard, and a function that holds the GIL for good.
STUCK = """
import os, pathlib, re, signal
signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell starts background jobs with it ignored.
import rowmill as rm
def stick(row):
    pathlib.Path(f"{os.getpid()}.pid").touch()
    re.match("(a+)+b", "a" * 99)
rm.Pusher().always(rm.map_rows(stick, {"n": int}), "out.csv").parallel(2).push([{"n": 1}, {"n": 2}])
"""


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()


@pytest.mark.slow
@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGINT])
def test_no_worker_outlives_the_driver(working_directory, ending):
    Path("job.py").write_text(STUCK)
    with subprocess.Popen([sys.executable, "job.py"], stderr=subprocess.DEVNULL) as driver:
        started = eventually(lambda: len(list(working_directory.glob("*.pid"))) == 2)
        driver.send_signal(ending)
        ended = eventually(lambda: driver.poll() is not None)
        driver.kill()
    assert ended
    assert started
    assert eventually(lambda: not any(is_running(int(path.stem)) for path in working_directory.glob("*.pid")))
    assert not Path("out.csv").exists()
