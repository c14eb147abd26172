"""D1: a job of neighbours and R on a Dask cluster. D2: the driver's share in each kind of job."""

import operator
import shutil
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
import psutil
from polars.testing import assert_frame_equal

import rowmill as rm
from benchmarks.harness import ROUNDS, Result, added_memory
from services.dask_cluster import Dask

QUERIES, PLACES, FEED_ROWS = 2_500_000, 100_000, 1_000_000
MODEL = """
set.seed(1)
train <- data.frame(near = rexp(2000, 1e-4), far = rexp(2000, 3e-5), size = runif(2000, 0, 1e6), price = runif(2000))
train$y <- with(train, price + size / 1e6 - near / far + rnorm(2000))
forest <- randomForest::randomForest(y ~ ., train, ntree = 50, nodesize = 20)
"""
SCORE = "suppressMessages(library(randomForest)); score <- function(d) predict(forest, d)"


def _places(size: int) -> pl.DataFrame:
    rng = np.random.default_rng(size)
    columns = {"lat": rng.uniform(-60, 70, size), "lon": rng.uniform(-180, 180, size), "price": rng.random(size)}
    return (
        pl.DataFrame(columns).with_columns(pl.all().round(5), size=rng.integers(10**6, size=size)).with_row_index("id")
    )


def _scoring(folder: Path, queries: int) -> rm.Pusher:
    """Finds each row's 11 nearest places, scores it with a random forest, and writes every row."""
    _places(queries).drop("size").write_csv(folder / "queries.csv")
    saving = f"{MODEL}saveRDS(forest, {str(folder / 'forest.rds')!r})"
    rm.Pusher().always(rm.r_function("identity", saving)).push({"x": [1]}, quiet=True)
    return rm.Pusher().always(
        rm.nearest(rm.Reference.build(_places(PLACES), latlon=("lat", "lon")), columns="size", nest=True),
        pl.col("knn_distance").list.first().alias("near"),
        pl.col("knn_distance").list.last().alias("far"),
        pl.col("ref_size").list.mean().alias("size"),
        rm.r_function("score", SCORE, folder / "forest.rds", columns=["near", "far", "size", "price"]),
        rm.write(folder / "out/scored.csv", columns=["id", "lat", "lon", "price", "score"]),
    )


def _written(folder: Path) -> dict[Path, pl.DataFrame]:
    readers = {".csv": pl.read_csv, ".parquet": pl.read_parquet}
    return {path: readers[path.suffix](path) for path in (folder / "out").rglob("*") if path.suffix in readers}


def _in_turn(
    folder: Path, runs: dict[str, Callable[[], object]], before: Callable[[], object] = lambda: None
) -> tuple[dict[str, float], dict[str, str]]:
    """Each run's median time, and that with its memory as text. The warm-up measures memory and compares the files."""
    peaks, expected = {}, None
    for name, run in runs.items():
        shutil.rmtree(folder / "out", ignore_errors=True)
        before()
        with added_memory() as peaks[name]:
            run()
        written = _written(folder)
        expected = expected or written
        assert written, f"{name} wrote nothing"
        for path in {*expected, *written}:
            assert_frame_equal(written[path], expected[path], rel_tol=1e-12, abs_tol=0)
    seconds: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(ROUNDS):
        for name, run in runs.items():
            before()
            start = time.perf_counter()
            run()
            seconds[name].append(time.perf_counter() - start)
    medians = {name: statistics.median(times) for name, times in seconds.items()}
    return medians, {name: f"{medians[name]:.3f} s and {peaks[name].megabytes:.0f} MB" for name in runs}


def d1(folder: Path) -> Iterator[Result]:
    push = partial(_scoring(folder, QUERIES).push, folder / "queries.csv", quiet=True)
    with Dask(folder / "one", workers=1) as one, Dask(folder / "two") as two:
        clusters = {"two workers": two.address, "one worker": one.address, "the local runner": None}
        seconds, figures = _in_turn(folder, {name: partial(push, cluster=at) for name, at in clusters.items()})
    for peer, target in (("one worker", 1.7), ("the local runner", 0.7)):
        case = f"kNN and R, {QUERIES:,} rows, on two one-thread Dask workers against {peer}"
        shown = {name: figures[name] for name in ("two workers", peer)}
        yield Result(case, shown, seconds[peer] / seconds["two workers"], target)


def _feed(folder: Path) -> tuple[Path, Path]:
    """Two deliveries, of which the second changes 1% of the rows."""
    rng = np.random.default_rng(0)
    rows = pl.DataFrame({"id": rng.permutation(FEED_ROWS), "amount": rng.integers(10**5, size=FEED_ROWS)})
    texts = {name: (pl.col("id").hash(seed) % 10**18).cast(str) for seed, name in enumerate(["a", "b", "c", "d"])}
    rows = rows.with_columns(region=pl.col("id") % 50, customer=pl.col("id") % 250_000, **texts)
    rows.write_csv(folder / "first.csv")
    rows.with_columns(pl.col("amount") + (pl.col("id") % 100 == 0)).write_csv(folder / "second.csv")
    return folder / "first.csv", folder / "second.csv"


def _measured(
    folder: Path,
    case: str,
    server: Dask,
    on_cluster: Callable[[], int],
    locally: Callable[[], object],
    before: Callable[[], object] = lambda: None,
) -> str:
    """On one worker, so that the driver and the scheduler have a core to themselves. `on_cluster` gives bytes sent."""

    def task_seconds(dask_scheduler) -> float:
        return sum(prefix.all_durations["compute"] for prefix in dask_scheduler.task_prefixes.values())

    def clocks() -> np.ndarray:
        scheduler = sum(psutil.Process(server.processes[0].pid).cpu_times()[:2])
        return np.array([server.client.run_on_scheduler(task_seconds), time.process_time(), scheduler])

    def clocked() -> None:
        start, through_driver = clocks(), on_cluster()
        rounds.append([*clocks() - start, through_driver])

    rounds: list[list[float]] = []
    seconds, figures = _in_turn(folder, {"one worker": clocked, "the local runner": locally}, before)
    worker, driver, scheduler, through_driver = np.median(rounds[1:], axis=0)
    return (
        f"{case}: {seconds['the local runner'] / seconds['one worker']:.2f}x (no target)\n"
        f"      {', '.join(f'{name} {figure}' for name, figure in figures.items())}\n"
        f"      tasks {worker:.2f} s, driver {driver:.2f} s, scheduler {scheduler:.2f} s, so one driver keeps "
        f"{worker / max(driver, scheduler):.1f} workers busy; {through_driver / 1e6:.1f} MB through the driver"
    )


def d2(folder: Path) -> Iterator[str]:
    (first, second), out = _feed(folder), folder / "out"
    feed, state, amount = rm.read(second, types={"amount": int}), folder / "state", pl.col("amount")
    changes = rm.Pusher().always(rm.changes(state, "id")).only_if(pl.col("_change") != "same", out / "changed.csv")
    changes.push(first, quiet=True)
    state.rename(folder / "before")

    def restore() -> None:
        shutil.rmtree(state, ignore_errors=True)
        shutil.copytree(folder / "before", state)

    new = rm.Pusher()
    tax = rm.map_rows(lambda row: {"tax": row["amount"] // 5}, {"tax": int}, keep=True)
    jobs = {
        "kNN and R, to one CSV file": (_scoring(folder, QUERIES // 10), folder / "queries.csv"),
        "map_rows, to a split output": (new.always(tax, out / "tax/{region}.csv"), feed),
        "copy to one CSV file": (new.always(out / "copy.csv"), feed),
        "copy to one Parquet file": (new.always(out / "copy.parquet"), feed),
        "aggregate, 50 groups": (new.always(rm.aggregate(out / "few.csv", "region", mean=amount.mean())), feed),
        "aggregate, 250k groups": (new.always(rm.aggregate(out / "many.csv", "customer", mean=amount.mean())), feed),
        "changes, 1% changed": (changes, second),
        "sort": (new.always(rm.sort("amount"), out / "sorted.csv"), feed),
    }
    with Dask(folder / "dask", workers=1) as server:
        for case, (job, data) in jobs.items():
            on_cluster, locally = (partial(_push, job, data, cluster) for cluster in (server.client, None))
            yield _measured(folder, case, server, on_cluster, locally, restore)
        with rm.MapReduce(cluster=server.client, quiet=True) as spread, rm.MapReduce(quiet=True) as local:
            on_cluster, locally = (partial(_count, pool, folder) for pool in (spread, local))
            yield _measured(folder, "by_key, few groups", server, on_cluster, locally)


def _push(job: rm.Pusher, data: object, cluster: object) -> int:
    return job.push(data, cluster=cluster, quiet=True).driver_bytes


def _count(pool: rm.MapReduce, folder: Path) -> int:
    before = pool.driver_bytes
    counts = pool.by_key(lambda row: [(row["region"], 1)], operator.add, folder / "second.csv")
    (folder / "out").mkdir(exist_ok=True)
    pl.DataFrame(list(counts.items()), orient="row").write_csv(folder / "out/counts.csv")
    return pool.driver_bytes - before


ROWS = {"D1": d1, "D2": d2}
