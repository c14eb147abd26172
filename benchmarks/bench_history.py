"""A recurring feed kept as a slowly changing dimension of type 2 (H1): loading, as-of reads and size on disk."""

import os
import statistics
import time
from collections.abc import Iterator
from pathlib import Path

import duckdb
import numpy as np
import polars as pl
from deltalake import DeltaTable, write_deltalake

import rowmill as rm
from benchmarks.feeds import NAMES, products
from benchmarks.harness import Result, race

ROW_COUNT = 1_000_000
DELIVERY_COUNT = int(os.environ.get("H1_DELIVERIES", "100"))


def generate_deliveries() -> Iterator[pl.DataFrame]:
    """In each delivery 1% of the rows get another price, 0.1% are gone, and as many are new."""
    feed = products(ROW_COUNT)
    for number in range(1, DELIVERY_COUNT + 1):
        yield feed
        draws = pl.Series(np.random.default_rng(number).random(feed.height))
        price = (
            pl.when(draws < 0.01)
            .then(pl.format("{}.{}", pl.col("price").str.head(3), pl.lit(number)))
            .otherwise("price")
        )
        added = products(int((draws >= 0.999).sum()), number).with_columns(pl.col("id") + f"-{number}")
        feed = pl.concat([feed.with_columns(price=price).filter(draws < 0.999), added], rechunk=True)


class RowmillHistory:
    def __init__(self, directory: Path) -> None:
        self.path = directory / "state"

    def load(self, delivery: Path, number: int) -> None:
        rm.Pusher().always(rm.changes(self.path, "id")).push(delivery, delivery=number, quiet=True)

    def read_as_of(self, number: int) -> pl.DataFrame:
        return rm.History(self.path).read_as_of(number).collect()

    def read_scd2(self) -> pl.DataFrame:
        periods = {"valid_from": pl.col("_valid_from").cast(pl.Int32), "valid_to": pl.col("_valid_to").cast(pl.Int32)}
        return rm.History(self.path).read_scd2().select(*NAMES, **periods).collect()


class DuckDbHistory:
    """One join finds the differences, MERGE closes their current rows, and the new values are inserted."""

    def __init__(self, directory: Path) -> None:
        self.path = directory / "history.duckdb"
        with duckdb.connect(self.path) as database:
            columns = ", ".join(f"{name} VARCHAR" for name in NAMES)
            database.sql(f"CREATE TABLE history ({columns}, valid_from INTEGER, valid_to INTEGER)")

    def load(self, delivery: Path, number: int) -> None:
        source = f"read_csv('{delivery}', header=true, auto_detect=false, columns={dict.fromkeys(NAMES, 'VARCHAR')})"
        is_different = " OR ".join(f"today.{name} IS DISTINCT FROM open.{name}" for name in NAMES)
        with duckdb.connect(self.path, config={"preserve_insertion_order": False}) as database:
            database.sql(f"""
                BEGIN;
                CREATE TEMP TABLE differences AS SELECT today.*, open.id AS closed_id
                FROM {source} today FULL JOIN (FROM history WHERE valid_to IS NULL) open ON today.id = open.id
                WHERE {is_different};
                MERGE INTO history USING differences ON history.id = closed_id AND valid_to IS NULL
                WHEN MATCHED THEN UPDATE SET valid_to = {number};
                INSERT INTO history SELECT {", ".join(NAMES)}, {number}, NULL FROM differences WHERE id IS NOT NULL;
                COMMIT""")

    def read_as_of(self, number: int) -> pl.DataFrame:
        condition = f"valid_from <= {number} AND (valid_to IS NULL OR valid_to > {number})"
        return self._query(f"SELECT {', '.join(NAMES)} FROM history WHERE {condition}")

    def read_scd2(self) -> pl.DataFrame:
        return self._query("FROM history")

    def _query(self, sql: str) -> pl.DataFrame:
        with duckdb.connect(self.path, read_only=True, config={"preserve_insertion_order": False}) as database:
            return database.sql(sql).pl()


class DeltaHistory:
    """Polars finds the differences, and one merge of delta-rs closes and inserts their rows."""

    def __init__(self, directory: Path) -> None:
        self.path = directory / "delta"

    def load(self, delivery: Path, number: int) -> None:
        today = pl.scan_csv(delivery, infer_schema=False)
        period = {"valid_from": pl.lit(number, pl.Int32), "valid_to": pl.lit(None, pl.Int32)}
        if number == 1:
            write_deltalake(self.path, today.with_columns(**period).collect())
            return
        current = pl.scan_delta(self.path).filter(pl.col("valid_to").is_null()).select(NAMES)
        is_different = pl.any_horizontal(pl.col(name).ne_missing(pl.col(f"{name}_old")) for name in NAMES)
        differences = today.join(current, on="id", how="full", suffix="_old").filter(is_different).collect()
        closed = differences.select(closed_id="id_old").drop_nulls()
        opened = differences.filter(pl.col("id").is_not_null()).select(*NAMES, **period)
        source = pl.concat([opened, closed], how="diagonal")
        merge = DeltaTable(self.path).merge(source, "t.id = s.closed_id AND t.valid_to IS NULL", "s", "t")
        merge = merge.when_matched_update({"valid_to": str(number)})
        merge.when_not_matched_insert({name: f"s.{name}" for name in opened.columns}).execute()
        DeltaTable(self.path).vacuum(retention_hours=0, dry_run=False, enforce_retention_duration=False)

    def read_as_of(self, number: int) -> pl.DataFrame:
        is_valid = (pl.col("valid_from") <= number) & (pl.col("valid_to").is_null() | (pl.col("valid_to") > number))
        return pl.scan_delta(self.path).filter(is_valid).select(NAMES).collect()

    def read_scd2(self) -> pl.DataFrame:
        return pl.scan_delta(self.path).collect()


def measure_size(path: Path) -> int:
    return sum(file.stat().st_size for file in (path, *path.rglob("*")) if file.is_file())


def have_same_rows(actual: pl.DataFrame, expected: pl.DataFrame) -> bool:
    return actual.sort(actual.columns).equals(expected.select(actual.columns).sort(actual.columns))


def compare_histories(directory: Path) -> Iterator[Result]:
    """The tools load each delivery in turn, so the deliveries are the rounds, and their times are summed."""
    tools = {
        "rowmill": RowmillHistory(directory),
        "DuckDB": DuckDbHistory(directory),
        "delta-rs": DeltaHistory(directory),
    }
    seconds: dict[str, list[float]] = {name: [] for name in tools}
    delivery = directory / "delivery.csv"
    for number, feed in enumerate(generate_deliveries(), 1):
        feed.write_csv(delivery)
        for name, tool in tools.items():
            os.sync()
            start = time.perf_counter()
            tool.load(delivery, number)
            seconds[name].append(time.perf_counter() - start)
        if number == 1:
            first_size = measure_size(tools["rowmill"].path)
    rowmill_name, *peers = tools
    for name in peers:
        if not have_same_rows(tools[rowmill_name].read_scd2(), tools[name].read_scd2()):
            raise SystemExit(f"SCD type 2: rowmill and {name} disagree")
    figures = {name: f"{sum(times):.1f} s (median {statistics.median(times):.3f} s)" for name, times in seconds.items()}
    ratio = min(sum(seconds[name]) for name in peers) / sum(seconds[rowmill_name])
    yield Result(f"load {DELIVERY_COUNT} deliveries of 1M rows, 1% changed", figures, ratio, 3)

    for number in (1, DELIVERY_COUNT // 2, DELIVERY_COUNT):
        runs = {name: lambda tool=tool, number=number: tool.read_as_of(number) for name, tool in tools.items()}
        yield race(f"read as of delivery {number}", 3, runs, have_same_rows)

    sizes = {"one delivery": first_size} | {name: measure_size(tool.path) for name, tool in tools.items()}
    figures = {name: f"{size / 2**20:.0f} MB" for name, size in sizes.items()}
    yield Result("state with history over one delivery's", figures, sizes[rowmill_name] / first_size, 3, at_most=True)


ROWS = {"H1": compare_histories}
