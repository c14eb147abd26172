"""The R step on a cluster."""

import os
from pathlib import Path

import polars as pl
import psutil
import pytest

import rowmill as rm
from tests.r import test_models
from tests.r.support import require_r
from tests.r.test_models import trained  # noqa: F401
from tests.r.test_processes import wait_for


@pytest.fixture(scope="module", autouse=True)
def _r():
    require_r()


@pytest.mark.usefixtures("every_push_on_the_cluster")
@pytest.mark.parametrize("model", ["glm", "forest"])
def test_predictions_equal_those_of_r_bit_for_bit(trained, model):  # noqa: F811
    test_models.test_predictions_equal_those_of_r_bit_for_bit(trained, model, 20, None)


def test_each_worker_has_its_own_r_with_the_types_that_the_driver_found(cluster, working_directory):
    codes = pl.when(pl.col("n") < 15_000).then(pl.lit("x")).otherwise(pl.col("n").cast(str))
    pl.DataFrame({"n": range(60_000)}).with_columns(code=codes).write_csv("in.csv")
    code = """status <- readLines("/proc/self/stat")
    cat(paste(Sys.getpid(), status, "\\n"), file = "started", append = TRUE)
    f <- function(d) {
      if (59000 %in% d$n) stop("no")
      if (59001 %in% d$n) warning("late")
      data.frame(twice = d$n * factor, seen_as = class(d$code), pid = Sys.getpid())
    }"""
    out, bad = rm.collect(), rm.collect()
    job = rm.Pusher(rejects=bad, batch_rows=2000).always(rm.r_function("f", code, assign={"factor": 2}), out)
    report = job.push("in.csv", cluster=cluster.client)
    assert out.frame["twice"].to_list() == [2 * n for n in range(60_000) if n != 59_000]
    assert out.frame["seen_as"].unique().to_list() == ["character"]
    assert bad.frame["record", "text"].rows() == [(59_001, "59000,59000")]
    assert any("late" in notice for notice in report.notices)
    started = [line.split() for line in Path("started").read_text().splitlines()]
    # The driver's and the two workers', each a child of another Rserve.
    assert len(started) == len({fields[4] for fields in started}) == out.frame["pid"].n_unique() == 3
    wait_for(lambda: not any(map(is_running, out.frame["pid"].unique())))


def is_running(pid):
    return psutil.pid_exists(pid) and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE


def test_r_that_hangs_on_a_worker_is_ended_with_the_push(cluster, working_directory):
    code = """f <- function(d) if (d$x == 2) { cat(Sys.getpid(), file = "pid"); repeat {} } else {
      while (!file.exists("pid")) Sys.sleep(0.01)
      stop("bad")
    }"""
    step = rm.r_function("f", code, timeout=None, returns=float)
    with pytest.raises(rm.BadRowError, match="record 1"):
        rm.Pusher(batch_rows=1).always(step, "out.csv").push({"x": [1, 2]}, cluster=cluster.client)
    wait_for(lambda: not is_running(int(Path("pid").read_text())))
    assert [path.name for path in working_directory.iterdir()] == ["pid"]


def test_a_worker_without_r_is_reported_before_any_row_moves(cluster, working_directory):
    address, path = min(cluster.client.nthreads()), os.environ["PATH"]
    cluster.client.run(lambda: os.environ.update(PATH=str(working_directory)), workers=[address])
    try:
        with cluster.tasks_run() as tasks, pytest.raises(rm.RError, match=f"worker at {address}.*no Rscript"):
            rm.Pusher().always(rm.r_function("identity"), "out.csv").push({"x": [1]}, cluster=cluster.client)
    finally:
        cluster.client.run(lambda: os.environ.update(PATH=path))
    assert not tasks
    assert not list(working_directory.iterdir())
