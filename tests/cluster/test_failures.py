"""Workers that die, join late or are unfit, and a driver or a scheduler that goes away."""

import importlib
import os
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import rowmill as rm
from services.server import HOST, free_ports
from tests.cluster.fixtures import start
from tests.cluster.test_jobs import feed, published
from tests.cluster.test_knn import joined, points
from tests.helpers import save
from tests.r.support import require_r
from tests.r.test_processes import processes_in, wait_for

pytestmark = pytest.mark.usefixtures("working_directory")


def dying(at, folder):
    """A step that kills its process the first time that it meets each of these ids."""

    def die(rows):
        for mark in [folder / f"died at {id}" for id in at if str(id) in rows["id"]]:
            if not mark.exists():
                mark.touch()
                os.kill(os.getpid(), signal.SIGKILL)
        return rows

    return rm.map_batches(die, {}, keep=True)


def test_killing_workers_before_and_after_an_ordered_step_changes_no_output(cluster, working_directory, monkeypatch):
    monkeypatch.setattr("rowmill.steps.aggregate_spread.MANY_ROWS", 1000)
    feed(40_000).write_csv("in.csv")
    for place, on, (early, late) in [("local", None, ([], [])), ("spread", cluster.client, ([9000], [33_000]))]:
        rm.Pusher().always(
            dying(early, working_directory),
            rm.changes(f"{place}/.state", "id"),
            rm.aggregate(f"{place}/sums.csv", "id", rows=pl.len()),
            f"{place}/part {{kind}}.csv",
            dying(late, working_directory),
            f"{place}/all.csv",
        ).push("in.csv", cluster=on)
    assert len(list(working_directory.glob("died at *"))) == 2
    assert published("spread") == published("local")


@pytest.mark.parametrize("method", ["bnlj", "zknn"])
def test_the_parts_that_a_killed_worker_kept_are_placed_again(cluster, monkeypatch, method):
    monkeypatch.setattr("rowmill.runners.dask.runner.DaskCluster.memory", 600_000)
    step = rm.nearest(rm.Reference.build(points(4000, 0), on=("x", "y")), k=3, method=method, shifts=2)
    queries, victims = points(1200, 1), cluster.worker_pids()[:1]

    class Killer(rm.Writer):
        def write(self, rows):
            while victims:
                os.kill(victims.pop(), signal.SIGKILL)

    out = rm.collect()
    rm.Pusher(batch_rows=100).always(step, out, rm.write(Killer())).push(queries, cluster=cluster.client)
    assert not victims
    assert out.frame.equals(joined(step, queries)[0])


def test_a_worker_that_joins_late_gets_the_reference_the_map_and_r(cluster):
    require_r()
    names, extra = rm.KeyMap(key="ref_id", value="name"), []
    rm.Pusher().always(names.put()).push({"ref_id": pl.Series([0, 1], dtype=pl.UInt32), "name": ["near", "far"]})
    reference = rm.Reference.build(pl.DataFrame({"x": [0.0, 1e6]}).with_row_index("id"), on="x")

    def rows():
        yield from ({"x": float(n)} for n in range(9000))
        extra.append(cluster.add_worker())
        cluster.wait_for_workers(3)
        yield from ({"x": 1e6} for _ in range(24_000))

    job = rm.Pusher(batch_rows=1000).always(
        rm.nearest(reference, k=1),
        names.get(),
        rm.r_function("f", "f <- function(d) paste(word, d$name)", assign={"word": "very"}, returns=str),
        rm.map_batches(lambda rows: rows.with_columns(pid=os.getpid()), {"pid": int}, keep=True),
        out := rm.collect(),
    )
    try:
        job.push(rows(), cluster=cluster.client)
        assert set(out.frame["pid"]) == set(cluster.worker_pids())
    finally:
        cluster.remove_worker(*extra)
    assert out.frame["f"].to_list() == ["very near"] * 9000 + ["very far"] * 24_000


JOB = """
import os, sys
import rowmill as rm

R = "f <- function(d) { if (30000 %in% d$id && file.exists('hang')) { file.create('hanging'); repeat {} }; d$v + 1 }"
steps = rm.changes("out/.state", "id"), rm.r_function("f", R, columns=["id", "v"]), "out/{kind}.csv", "out/all.csv"
rm.Pusher().always(*steps).push("in.csv", cluster=sys.argv[1] or None)
"""


def test_a_killed_driver_publishes_nothing_leaves_nothing_and_can_run_again(cluster, working_directory):
    require_r()
    feed(40_000).write_csv("in.csv")
    command = [sys.executable, save("job.py", JOB)]
    subprocess.run([*command, ""], check=True, capture_output=True)
    clean = published("out")
    shutil.rmtree("out")
    Path("hang").touch()
    with subprocess.Popen([*command, cluster.address], stderr=subprocess.DEVNULL) as driver:
        try:
            wait_for(Path("hanging").exists)
        finally:
            driver.kill()
    # The workers are clearing up meanwhile, which os.walk does not mind.
    assert not list(Path("out").glob("[!.]*"))
    wait_for(
        lambda: (
            not processes_in(working_directory)
            and not any(".rowmill-cluster-" in path for path, *_ in os.walk(working_directory))
        )
    )
    Path("hang").unlink()
    subprocess.run([*command, cluster.address], check=True, capture_output=True)
    assert published("out") == clean


@pytest.mark.parametrize(
    ("fault", "message"),
    [("missing", "cannot import rowmill"), ("older", "has another version of rowmill"), ("edited", "the rowmill code")],
)
def test_an_unfit_worker_is_reported_before_any_row_moves(cluster, working_directory, fault, message):
    package = working_directory / "other" / "rowmill"
    if fault == "edited":
        shutil.copytree(Path(rm.__file__).parent, package)
    package.mkdir(parents=True, exist_ok=True)
    with (package / "__init__.py").open("a") as file:
        file.write("raise ModuleNotFoundError(\"No module named 'rowmill'\")" if fault == "missing" else "# Changed.")
    before = set(cluster.client.nthreads())
    worker = cluster.add_worker(nanny=False, PYTHONPATH=str(package.parent))
    try:
        cluster.wait_for_workers(3)
        (address,) = set(cluster.client.nthreads()) - before
        with cluster.tasks_run() as tasks, pytest.raises(rm.WorkerError, match=f"{address}.*{message}"):
            rm.Pusher().always("out.csv").push({"n": [1]}, cluster=cluster.client)
    finally:
        cluster.remove_worker(worker)
    assert not tasks
    assert not Path("out.csv").exists()


@pytest.mark.service
def test_a_cluster_with_no_worker_and_a_scheduler_that_goes_away(working_directory, monkeypatch):
    monkeypatch.setattr("rowmill.runners.dask.workers.PATIENCE_SECONDS", 0.3)
    job = rm.Pusher().always(
        rm.map_rows(lambda _: (working_directory / "busy").touch() or threading.Event().wait(), {}, keep=True)
    )
    with start(working_directory / "dask", workers=0, nanny=False) as server:
        with pytest.raises(rm.WorkerError, match="has had no worker"):
            job.push({"n": [1]}, cluster=server.address)
        server.add_worker()
        server.wait_for_workers(1)
        server.client.close()
        killer = threading.Thread(
            target=lambda: wait_for((working_directory / "busy").exists) or server.processes[0].kill()
        )
        killer.start()
        monkeypatch.setattr("rowmill.runners.dask.workers.CONNECT_SECONDS", 1)
        with pytest.raises(rm.WorkerError, match="connection to the Dask scheduler was lost"):
            job.always("out.csv").push({"n": [1]}, cluster=server.address)
        killer.join()
    assert not Path("out.csv").exists()


def test_an_address_with_no_scheduler(monkeypatch):
    monkeypatch.setattr("rowmill.runners.dask.workers.CONNECT_SECONDS", 0.2)
    with pytest.raises(rm.WorkerError, match="Cannot reach a Dask scheduler"):
        rm.Pusher().always("out.csv").push({"n": [1]}, cluster=f"tcp://{HOST}:{free_ports(1)[0]}")
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    "wrong", ["", 4, np.zeros(2), f"http://{HOST}:1", f"{HOST}:port", f"tcp://bob:s3cret@{HOST}:1"]
)
def test_what_is_no_cluster(wrong):
    with pytest.raises(rm.JobError, match="cluster=") as error:
        rm.MapReduce(cluster=wrong)
    assert "s3cret" not in str(error.value)


def counting(after=0):
    seen = [0]

    def number(row):
        seen[0] += int(row["id"]) >= after
        return {"n": seen[0]}

    return number


def test_a_function_that_keeps_state_stays_in_the_driver_or_is_refused(cluster):
    feed(20_000).write_csv("in.csv")
    report = rm.Pusher().always(rm.map_rows(counting()), out := rm.collect()).push("in.csv", cluster=cluster.client)
    assert out.frame["n"].to_list() == list(range(1, 20_001))
    assert "stays in the driver" in report.notices[0]
    for step in (rm.map_rows(counting(), {"n": int}, keep=False), rm.map_rows(counting(after=19_999))):
        with pytest.raises(rm.JobError, match="changes a variable outside itself"):
            rm.Pusher().always(step, "out.csv").push("in.csv", cluster=cluster.client)
        assert not Path("out.csv").exists()
    assert rm.Pusher().always(step).parallel(1).push("in.csv", cluster=cluster.client).rows == 20_000


def test_a_file_that_only_the_workers_lack_rejects_no_row(cluster):
    step = rm.map_rows(lambda row: {"text": Path(row["name"]).read_text()}, {"text": str}, keep=True)
    job = rm.Pusher(rejects="bad.csv").always(step, "out.csv")
    with pytest.raises(rm.WorkerError, match="works in the driver but not on a worker: FileNotFoundError"):
        job.push({"name": [save("here.txt", "x")]}, cluster=cluster.client)
    assert not Path("out.csv").exists()
    assert job.push({"name": ["nowhere.txt"]}, cluster=cluster.client).rejects == 1


def test_the_first_of_two_jobs_to_end_leaves_the_others_modules_travelling(cluster, working_directory, monkeypatch):
    save("beside.py", "def double(n):\n    return 2 * n")
    monkeypatch.syspath_prepend(working_directory)
    double = importlib.import_module("beside").double
    with rm.MapReduce(cluster=cluster.client) as first, rm.MapReduce(cluster=cluster.client) as second:
        first.close()
        assert second.run(double, max, 0, [1, 2]) == 4
    del sys.modules["beside"]
