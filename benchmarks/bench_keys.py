"""Routing by a stored map (P1), finding changes (P2), and de-duplicating and counting (P4)."""

import csv
import shutil
from collections.abc import Iterator
from pathlib import Path

import duckdb
import numpy as np
import polars as pl

import rowmill as rm
from benchmarks import feeds
from benchmarks.feeds import NAMES, next_day, products, same_files, write_parts
from benchmarks.harness import Result, race


def scan(paths: list[str]) -> pl.LazyFrame:
    return pl.scan_csv(paths, separator="\t", infer_schema=False)


def duck_scan(paths: list[str]) -> str:
    columns = dict.fromkeys(NAMES, "VARCHAR")
    return f"read_csv({paths}, delim='\t', header=true, auto_detect=false, columns={columns})"


def routing(folder: Path) -> Iterator[Result]:
    feed, out = products(feeds.ROWS), folder / "out"
    known = rm.KeyMap(folder / "map", "id", "hash")
    rm.Pusher().always(rm.hash_columns("hash", "name", "price"), known.put()).push(feed, quiet=True)
    their_hash = pl.struct("name", "price").hash()
    feed.select("id", old=their_hash).write_parquet(folder / "polars.parquet", compression="uncompressed")
    with duckdb.connect(folder / "map.duckdb") as database:
        database.sql("CREATE TABLE known AS SELECT id, hash(name, price) AS old FROM feed")

    def files(peer: str) -> list[Path]:
        return [out / f"{peer}-{kind}.tsv" for kind in ("new", "changed", "same")]

    def ours() -> list[Path]:
        new, changed, same = (rm.write(path, columns=NAMES) for path in files("rowmill"))
        job = rm.Pusher().always(rm.hash_columns("hash", "name", "price"))
        job.if_miss(known, new).if_diff(known, changed).if_match(known, same).push(*parts, quiet=True)
        return files("rowmill")

    def polars() -> list[Path]:
        stored = pl.scan_parquet(folder / "polars.parquet")
        rows = scan(parts).with_columns(hash=their_hash).join(stored, on="id", how="left", maintain_order="left")
        tests = [pl.col("old").is_null(), pl.col("old") != pl.col("hash"), pl.col("old") == pl.col("hash")]
        sinks = [
            rows.filter(test).select(NAMES).sink_csv(path, separator="\t", lazy=True)
            for test, path in zip(tests, files("polars"), strict=True)
        ]
        pl.collect_all(sinks, engine="streaming")
        return files("polars")

    def duck() -> list[Path]:
        with duckdb.connect(folder / "map.duckdb", read_only=True) as database:
            database.sql(
                f"""CREATE TEMP TABLE routed AS SELECT feed.*, old = hash(name, price) AS is_same
                FROM {duck_scan(parts).replace("read_csv", "(SELECT *, row_number() OVER () AS n FROM read_csv")}) feed
                LEFT JOIN known USING (id) ORDER BY n"""
            )
            for test, path in zip(["is_same IS NULL", "NOT is_same", "is_same"], files("duckdb"), strict=True):
                database.sql(f"COPY (SELECT {','.join(NAMES)} FROM routed WHERE {test}) TO '{path}' (DELIMITER '\t')")
        return files("duckdb")

    def clear() -> None:
        out.mkdir(exist_ok=True)

    for case, suffix in [("plain", ".tsv"), ("gzip", ".tsv.gz")]:
        parts = write_parts(next_day(feed), folder / case, suffix)
        runs = {"rowmill": ours, "Polars": polars, "DuckDB": duck}
        yield race(f"route 4M rows by a stored map, {case}", 2, runs, same_files(NAMES), clear)


def finding_changes(folder: Path) -> Iterator[Result]:
    feed, values = products(feeds.ROWS), NAMES[1:]
    rm.Pusher().always(rm.changes(folder / "monday", "id")).push(*write_parts(feed, folder / "first"), quiet=True)
    feed.write_parquet(folder / "monday.parquet", compression="lz4")

    def files(peer: str) -> list[Path]:
        return [folder / f"{peer}-{kind}.csv" for kind in ("new", "changed", "deleted")]

    def reset() -> None:
        shutil.rmtree(folder / "state", ignore_errors=True)
        shutil.copytree(folder / "monday", folder / "state", copy_function=lambda old, new: Path(new).hardlink_to(old))

    def ours() -> list[Path]:
        new, changed, deleted = files("rowmill")
        job = rm.Pusher().always(rm.changes(folder / "state", "id", deleted=deleted))
        change = pl.col("_change")
        job.only_if(change == "new", new).only_if(change == "changed", changed).push(*parts, quiet=True)
        return files("rowmill")

    def polars() -> list[Path]:
        today, before = scan(parts), pl.scan_parquet(folder / "monday.parquet")
        both = today.join(before, on="id", how="full", suffix="_old")
        differs = pl.any_horizontal(pl.col(name).ne_missing(pl.col(f"{name}_old")) for name in values)
        kinds = [
            both.filter(pl.col("id_old").is_null()).select(NAMES),
            both.filter(pl.col("id").is_not_null(), pl.col("id_old").is_not_null(), differs).select(NAMES),
            both.filter(pl.col("id").is_null()).select(pl.col(f"{name}_old").alias(name) for name in NAMES),
        ]
        sinks = [rows.sink_csv(path, lazy=True) for rows, path in zip(kinds, files("polars"), strict=True)]
        snapshot = today.sink_parquet(folder / "polars.parquet", compression="lz4", statistics=False, lazy=True)
        pl.collect_all([*sinks, snapshot], engine="streaming")
        return files("polars")

    def duck() -> list[Path]:
        differs = " OR ".join(f"today.{name} IS DISTINCT FROM old.{name}" for name in NAMES)
        merged = ", ".join(f"if(today.id IS NULL, old.{name}, today.{name}) AS {name}" for name in NAMES)
        with duckdb.connect(config={"preserve_insertion_order": False}) as database:
            database.sql(f"CREATE TABLE today AS FROM {duck_scan(parts)}")
            database.sql(
                f"""CREATE TABLE found AS SELECT {merged}, if(old.id IS NULL, 0, if(today.id IS NULL, 2, 1)) AS kind
                FROM today FULL JOIN '{folder / "monday.parquet"}' old ON today.id = old.id WHERE {differs}"""
            )
            for kind, path in enumerate(files("duckdb")):
                database.sql(f"COPY (FROM found WHERE kind = {kind}) TO '{path}'")
            database.sql(f"COPY today TO '{folder / 'duckdb.parquet'}' (COMPRESSION lz4)")
        return files("duckdb")

    tuesday = next_day(feed)
    for case, rows in [("same order", tuesday), ("shuffled", tuesday.sample(fraction=1, shuffle=True, seed=0))]:
        parts = write_parts(rows, folder / case)
        runs = {"rowmill": ours, "Polars": polars, "DuckDB": duck}
        yield race(f"changes in 4M rows, 1% changed, {case}", 2, runs, same_files(NAMES, ordered=False), reset)


def deduplicating(folder: Path) -> Iterator[Result]:
    source = folder / "in.csv"

    def ours() -> tuple[list[Path], int]:
        counts = rm.KeyMap(key="id", value="rows")
        job = rm.Pusher().if_miss(counts, folder / "rowmill.csv").always(counts.add(1))
        job.push(source, quiet=True)
        return [folder / "rowmill.csv"], counts.lookup(probe)["rows"]

    def loop() -> tuple[list[Path], int]:
        counts: dict[str, int] = {}
        with source.open(newline="") as file, (folder / "loop.csv").open("w", newline="") as out:
            rows, write = csv.reader(file), csv.writer(out).writerow
            write(next(rows))
            for row in rows:
                if (seen := counts.get(row[0], 0)) == 0:
                    write(row)
                counts[row[0]] = seen + 1
        return [folder / "loop.csv"], counts[probe]

    def agree(mine: tuple[list[Path], int], theirs: tuple[list[Path], int]) -> bool:
        return mine[1] == theirs[1] and same_files(NAMES)(mine[0], theirs[0])

    unique = products(feeds.ROWS // 2)
    skewed = np.random.default_rng(0).zipf(1.3, unique.height) % 10_000
    for case, feed in [("unique keys", unique), ("10,000 skewed keys", unique.with_columns(unique["id"][skewed]))]:
        feed.write_csv(source)
        probe = feed["id"][0]
        yield race(f"de-duplicate and count 2M rows, {case}", 10, {"rowmill": ours, "dict loop": loop}, agree)


ROWS = {"P1": routing, "P2": finding_changes, "P4": deduplicating}
