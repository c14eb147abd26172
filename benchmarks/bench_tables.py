"""Filtering, aggregating, sorting and joining, from file to file and in order (P3), and at other sizes (W3)."""

from collections.abc import Iterator
from pathlib import Path

import duckdb
import polars as pl

import rowmill as rm
from benchmarks import feeds
from benchmarks.feeds import NAMES, products, same_files
from benchmarks.harness import Result, race


def tables(folder: Path, height: int = feeds.ROWS) -> Iterator[Result]:
    source, other = folder / "in.csv", folder / "other.csv"
    feed = products(height).with_columns(pl.col("price").str.replace(".", "", literal=True))
    feed.write_csv(source)
    feed.sample(fraction=0.25, seed=0, shuffle=True).select("id", stock=pl.col("category")).write_csv(other)
    rows = pl.scan_csv(source, schema={**dict.fromkeys(NAMES, pl.String), "price": pl.Int64})
    columns = {**dict.fromkeys(NAMES, "VARCHAR"), "price": "BIGINT"}
    table = f"read_csv('{source}', header=true, auto_detect=false, columns={columns})"
    numbered = f"(SELECT *, row_number() OVER () AS n FROM {table})"
    price, out = pl.col("price"), folder / "rowmill.csv"
    totals = {"rows": pl.len(), "total": price.sum()}
    cases = {
        "filter and derive": (
            rm.Pusher().only_if(price < 50_000, rm.stop()).always((price * 2).alias("twice"), out),
            rows.filter(price >= 50_000).with_columns(twice=price * 2),
            f"SELECT *, price * 2 AS twice FROM {table} WHERE price >= 50000",
            ["id", "twice"],
        ),
        "aggregate by name": (
            rm.Pusher().always(rm.aggregate(out, "name", **totals)),
            rows.group_by("name", maintain_order=True).agg(**totals),
            f"SELECT name, count(*) AS rows, sum(price) AS total FROM {numbered} GROUP BY name ORDER BY min(n)",
            ["name", "rows", "total"],
        ),
        "sort": (
            rm.Pusher().always(rm.sort("price"), out),
            rows.sort("price", maintain_order=True),
            f"SELECT * EXCLUDE n FROM {numbered} ORDER BY price, n",
            ["id"],
        ),
        "left join to a quarter as many": (
            rm.Pusher().always(rm.join(other, "id", "left"), out),
            rows.join(pl.scan_csv(other, infer_schema=False), on="id", how="left", maintain_order="left"),
            f"SELECT * EXCLUDE n FROM {numbered} LEFT JOIN '{other}' USING (id) ORDER BY n",
            ["id", "stock"],
        ),
    }
    for case, (job, query, sql, compared) in cases.items():

        def ours(job: rm.Pusher = job) -> list[Path]:
            job.push(rm.read(source, types={"price": int}), quiet=True)
            return [out]

        def polars(query: pl.LazyFrame = query) -> list[Path]:
            query.sink_csv(folder / "polars.csv")
            return [folder / "polars.csv"]

        def duck(sql: str = sql) -> list[Path]:
            duckdb.sql(f"COPY ({sql}) TO '{folder / 'duckdb.csv'}'")
            return [folder / "duckdb.csv"]

        yield race(
            f"{case}, {height:,} rows", 1, {"rowmill": ours, "Polars": polars, "DuckDB": duck}, same_files(compared)
        )


def other_sizes(folder: Path) -> Iterator[Result]:
    for height in (1000, 100_000, 10_000_000):
        yield from tables(folder, height)


ROWS = {"P3": tables, "W3": other_sizes}
