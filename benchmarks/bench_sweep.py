"""Inputs that nothing was tuned to (W1), the same jobs through each interface at three sizes (W2), and start-up (U1).

A peer is a script. It runs in this process beside `Pusher`, and as a process of its own beside a command.
"""

import os
import shutil
import subprocess
import sys
from contextlib import chdir
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import polars as pl

from benchmarks.bench_knn import against_trees, on_the_globe, uniform
from benchmarks.bench_knn_command import SCRIPTS, same_distances, write_points
from benchmarks.feeds import next_day, products, same_files
from benchmarks.harness import race

CHANGES = {
    "Pusher": """
import polars as pl, rowmill as rm
job = rm.Pusher().always(rm.changes("state", {key}, deleted="ours/deleted.csv"))
for change in ("new", "changed"):
    job = job.only_if(pl.col("_change") == change, f"ours/{{change}}.csv")
job.push("today.csv", quiet=True)
""",
    "command": "changes today.csv --key {keys} --state state -o ours -q",
    "job file": """
input = "today.csv"
[[step]]
changes = {{ state = "state", key = {key}, deleted = "ours/deleted.csv" }}
[[step]]
only_if = "_change = 'new'"
write = "ours/new.csv"
[[step]]
only_if = "_change = 'changed'"
write = "ours/changed.csv"
""",
}
CHANGES_PEERS = {
    "Polars": """
import polars as pl
key, names = {key}, {names}
today, before = pl.scan_csv("today.csv", infer_schema=False), pl.scan_parquet("before.parquet")
both = today.join(before, on=key, how="full", suffix="_old")
now, then = pl.col(key[0]).is_not_null(), pl.col(key[0] + "_old").is_not_null()
differs = pl.any_horizontal(pl.col(name).ne_missing(pl.col(name + "_old")) for name in names if name not in key)
kinds = {{
    "new": both.filter(~then).select(names),
    "changed": both.filter(now, then, differs).select(names),
    "deleted": both.filter(~now).select(pl.col(name + "_old").alias(name) for name in names),
}}
sinks = [rows.sink_csv(f"theirs/{{kind}}.csv", lazy=True) for kind, rows in kinds.items()]
sinks.append(today.sink_parquet("next.parquet", compression="lz4", statistics=False, lazy=True))
pl.collect_all(sinks, engine="streaming")
""",
    "DuckDB": """
import duckdb
key, names = {key}, {names}
differs = " OR ".join(f"today.{{name}} IS DISTINCT FROM old.{{name}}" for name in names)
merged = ", ".join(f"if(today.{{key[0]}} IS NULL, old.{{name}}, today.{{name}}) AS {{name}}" for name in names)
with duckdb.connect(config={{"preserve_insertion_order": False}}) as database:
    columns = dict.fromkeys(names, "VARCHAR")
    today = f"read_csv('today.csv', header=true, auto_detect=false, columns={{columns}})"
    database.sql(f"CREATE TABLE today AS FROM {{today}}")
    database.sql(f'''CREATE TABLE found AS
        SELECT {{merged}}, if(old.{{key[0]}} IS NULL, 0, if(today.{{key[0]}} IS NULL, 2, 1)) AS kind
        FROM today FULL JOIN 'before.parquet' old USING ({{", ".join(key)}}) WHERE {{differs}}''')
    for number, kind in enumerate(["new", "changed", "deleted"]):
        database.sql(f"COPY (FROM found WHERE kind = {{number}}) TO 'theirs/{{kind}}.csv'")
    database.sql("COPY today TO 'next.parquet' (COMPRESSION lz4)")
""",
}
NEAREST = {
    "Pusher": """
import rowmill as rm
points = rm.Reference.build("points.csv", on=["x", "y"])
rm.Pusher().always(rm.nearest(points, on=["x", "y"], k=3), "ours.parquet").push("queries.csv", quiet=True)
""",
    "command": "knn queries.csv points.csv --on x,y -k 3 -o ours.parquet -q",
    "job file": """
input = "queries.csv"
[[step]]
nearest = {{ reference = {{ data = "points.csv", on = ["x", "y"] }}, on = ["x", "y"], k = 3 }}
write = "ours.parquet"
""",
}


def _python(*arguments):
    subprocess.run([sys.executable, *arguments], check=True, capture_output=True)


def _contest(case, interface, ours, peers, written, agree, before=lambda: None, target=1):
    """`written` takes "ours" or "theirs", and gives the files that `agree` compares."""

    def run(script, whose):
        if interface == "Pusher":
            exec(script, {})
        elif whose == "theirs":
            _python("-c", script)
        else:
            _python("-m", "rowmill", *("run job.toml -q" if interface == "job file" else script).split())
        return written(whose)

    if interface == "job file":
        Path("job.toml").write_text(ours)
    runs = {"rowmill": partial(run, ours, "ours")}
    runs |= {name: partial(run, script, "theirs") for name, script in peers.items()}
    return race(f"{case}, {interface}", target, runs, agree, before)


def _changes(case, before, today, key, interfaces=("Pusher",), target=1):
    for name in ("state", "first"):
        shutil.rmtree(name, ignore_errors=True)
    Path("theirs").mkdir(exist_ok=True)
    given = {"key": key, "keys": ",".join(key), "names": today.columns}
    before.write_csv("today.csv")
    before.write_parquet("before.parquet", compression="lz4")
    exec(CHANGES["Pusher"].format(**given), {})
    Path("state").rename("first")
    today.write_csv("today.csv")

    def reset():
        shutil.rmtree("state", ignore_errors=True)
        shutil.copytree("first", "state", copy_function=os.link)

    def files(whose):
        return [Path(whose, f"{kind}.csv") for kind in ("new", "changed", "deleted")]

    peers = {name: script.format(**given) for name, script in CHANGES_PEERS.items()}
    for interface in interfaces:
        ours, agree = CHANGES[interface].format(**given), same_files(today.columns, ordered=False)
        yield _contest(f"changes, {case}", interface, ours, peers, files, agree, reset, target)


def _nearest(queries, points, interfaces=("Pusher",), before=lambda: None, target=1):
    write_points(Path(), points, queries)
    for interface in interfaces:
        case, ours = f"nearest, {queries:,} x {points:,}, k=3", NEAREST[interface].format()
        yield _contest(
            case, interface, ours, SCRIPTS, lambda whose: Path(f"{whose}.parquet"), same_distances, before, target
        )


def untuned(folder):
    feed = products(1_000_000)
    split = feed.with_columns(shop=pl.col("id").str.tail(3), id=pl.col("id").str.head(-3))
    wide = products(100_000).with_columns(
        ((pl.int_range(pl.len()) * n) % 9973).cast(str).alias(f"c{n}") for n in range(195)
    )
    notes = products(100_000).with_columns(name=pl.col("name") + ', "Žluťoučký" 東京\n' + "More words. " * 40)
    with chdir(folder):
        yield from _changes("1M rows, a compound key", split, _repriced(split), ["id", "shop"])
        yield from _changes("1M rows, sorted keys", feed.sort("id"), next_day(feed).sort("id"), ["id"])
        yield from _changes("1M rows, all changed", feed, feed.with_columns(pl.col("price") + "5"), ["id"])
        yield from _changes("100,000 rows of 200 columns", wide, _repriced(wide), ["id"])
        yield from _changes("100,000 rows of long quoted text", notes, _repriced(notes), ["id"])
        if data := os.environ.get("ROWMILL_SAMPLE_DATA"):
            yield from _real(Path(data))
        yield from _nearest(1000, 2_000_000)
        yield from _nearest(2_000_000, 1000)


def _real(data):
    runways = [pl.read_csv(path, infer_schema=False) for path in sorted(data.glob("feed-runways/*.csv"))]
    yield from _changes(f"{runways[1].height:,} real runways", *runways[:2], ["id"])
    cities = pl.read_csv(data / "geo-cities/cities5000.csv", columns=["lat", "lng"]).to_numpy()
    airports = pl.read_csv(data / "geo-airports/airports.csv", columns=["lat", "lon"]).to_numpy()
    yield on_the_globe(f"nearest, {len(airports):,} airports x {len(cities):,} cities, arrays", 1, cities, airports)
    known, asked = (
        np.loadtxt(data / f"vec-pendigits/pendigits.{part}", delimiter=",", skiprows=1) for part in ("tra", "tes")
    )
    case = f"nearest, {len(asked):,} x {len(known):,} pen digits in 16-D, arrays"
    yield against_trees(case, 1, known[:, :16].copy(), asked[:, :16].copy(), 11)


def _repriced(feed):
    is_changed = pl.Series(np.random.default_rng(1).random(feed.height) < 0.01)
    return feed.with_columns(price=pl.when(is_changed).then(pl.col("price") + "5").otherwise("price"))


def interfaces(folder):
    with chdir(folder):
        for rows in (1000, 100_000, 10_000_000):
            # A job file differs from the command only in how it starts.
            chosen = ["Pusher", "command", "job file"][: 3 if rows < 10_000_000 else 2]
            yield from _changes(f"{rows:,} rows", feed := products(rows), next_day(feed), ["id"], chosen)
            yield from _nearest(rows, 100_000, chosen)
            yield against_trees(f"nearest, {rows:,} x 100,000, k=3, arrays", 1, *uniform(100_000, rows, 2), 3)


def start_up(folder):
    """At most 1.5 times the peer's time, and 10 times if the kernels have never been compiled."""
    cache = folder / "cache"
    copy = "import polars as pl; pl.scan_csv('in.csv', infer_schema=False).sink_csv('theirs.csv')"
    with chdir(folder):
        (feed := products(1000)).write_csv("in.csv")
        written, agree = (lambda whose: [Path(f"{whose}.csv")]), same_files(feed.columns)
        ours = "copy in.csv -o ours.csv -q"
        yield _contest("copy, 1,000 rows", "command", ours, {"Polars": copy}, written, agree, target=0.67)
        yield from _changes("1,000 rows", feed, next_day(feed), ["id"], ["command"], 0.67)
        for points in (1000, 100_000):
            yield from _nearest(1000, points, ["command"], target=0.67)
            with mock.patch.dict(os.environ, XDG_CACHE_HOME=str(cache)):
                (first,) = _nearest(1000, points, ["command"], partial(shutil.rmtree, cache, ignore_errors=True), 0.1)
            yield replace(first, case=f"{first.case}, first run ever")


ROWS = {"W1": untuned, "W2": interfaces, "U1": start_up}
