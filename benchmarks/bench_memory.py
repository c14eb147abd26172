"""Peak memory: on ten times the rows (U2), and for blocking steps and a key map at full scale (U3)."""

import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import polars as pl
import psutil

import rowmill as rm
from benchmarks.feeds import products
from benchmarks.harness import Result

CAP_MB = 2048


def peak(program: str, folder: Path, *, mapped: bool = False) -> tuple[float, float]:
    """A program's peak megabytes, sampled every 2 ms, and its seconds. Mapped files count only if `mapped`."""
    start, highest = time.perf_counter(), 0
    process = psutil.Popen([sys.executable, "-c", f"import polars as pl, rowmill as rm\n{program}"], cwd=folder)
    while process.poll() is None:
        memory = process.memory_info()
        highest = max(highest, memory.rss - (0 if mapped else memory.shared))
        time.sleep(0.002)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, program)
    return highest / 2**20, time.perf_counter() - start


def write_feed(path: Path, millions: int) -> None:
    with path.open("wb") as file:
        for seed in range(millions):
            products(1_000_000, seed).write_csv(file, include_header=seed == 0)


def growth(folder: Path) -> Iterator[Result]:
    jobs = {
        "copy, CSV to Parquet": 'rm.Pusher().always("out.parquet")',
        "changes, first delivery": 'rm.Pusher().always(rm.changes("state{size}", "id"), "out.csv")',
        "changes, next delivery": 'rm.Pusher().always(rm.changes("state{size}", "id"), "next.csv")',
        "nearest, k=3": """places = rm.Reference.build(pl.DataFrame(dict(price=range(1000))), on="price")
rm.Pusher().always(rm.nearest(places, on="price", k=3), "out.parquet")""",
    }
    for size in (2, 20):
        write_feed(folder / f"{size}.csv", size)
    for case, job in jobs.items():
        small, large = (peak(job.format(size=size) + f'.push("{size}.csv", quiet=True)', folder)[0] for size in (2, 20))
        yield Result(case, {"2M rows": f"{small:.0f} MB", "20M rows": f"{large:.0f} MB"}, large / small, 1.25, True)


def under_the_cap(case: str, megabytes: float, seconds: float, **figures: str) -> Result:
    figures = {"peak": f"{megabytes:.0f} MB", "time": f"{seconds:.1f} s", **figures}
    return Result(f"{case}, share of a 2 GB cap", figures, megabytes / CAP_MB, 1, at_most=True)


def blocking_at_scale(folder: Path) -> Iterator[Result]:
    write_feed(folder / "in.csv", 40)
    steps = {
        "sort": 'rm.sort("name"), "out.parquet"',
        "join to as many": 'rm.join("in.csv", "id"), "out.parquet"',
        "aggregate to 40M groups": 'rm.aggregate("out.parquet", "id", total=pl.col("price").sum())',
        "median in 40M groups": 'rm.aggregate("out.parquet", "id", middle=pl.col("price").median())',
    }
    for case, step in steps.items():
        program = f'rm.Pusher().always({step}).push(rm.read("in.csv", types=dict(price=float)), quiet=True)'
        figures = peak(program, folder, mapped=True)
        if pl.scan_parquet(folder / "out.parquet").select(pl.len()).collect().item() != 40_000_000:
            raise SystemExit(f"{case}: rows were lost")
        yield under_the_cap(f"{case}, 40M rows", *figures)


def map_at_scale(folder: Path) -> Iterator[Result]:
    put = """rows = pl.select(k=pl.int_range(0, 50_000_000, 50_000), v=1)
rm.Pusher().always(rm.KeyMap("map").put()).push(rows)"""
    with (folder / "keys.csv").open("wb") as file:
        for start in range(0, 50_000_000, 1_000_000):
            pl.select(k=pl.int_range(start, start + 1_000_000), v=0).write_csv(file, include_header=start == 0)
    build = 'rm.Pusher().always(rm.KeyMap("map", "k", "v").put()).push(rm.read("keys.csv", types=dict(k=int, v=int)))'
    yield under_the_cap("put 50M keys in a stored map", *peak(build, folder))
    before = {path: path.stat().st_size for path in (folder / "map").iterdir()}
    figures = peak(put, folder)
    written = sum(path.stat().st_size for path in set((folder / "map").iterdir()) - set(before))
    if len(rm.KeyMap(folder / "map")) != 50_000_000 or rm.KeyMap(folder / "map").lookup(50_000)["v"] != 1:
        raise SystemExit("the map is wrong")
    sizes = {
        "map": f"{sum(before.values()) / 2**20:.0f} MB",
        "written": f"{written / 1024:.0f} kB",
    }
    yield under_the_cap("open it and commit 1,000 changes", *figures, **sizes)


ROWS = {"U2": growth, "U3": blocking_at_scale, "U4": map_at_scale}
