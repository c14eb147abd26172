"""Reading and writing inputs of awkward shapes beside Polars and DuckDB (F1), and time on ten times the input (F2)."""

import gzip
import json
import os
import shutil
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import duckdb
import polars as pl

import rowmill as rm
from benchmarks.feeds import products, same_files
from benchmarks.harness import Result, race

ROWS_IN_FILE = 1_000_000


def wide(folder: Path, rows: int = 50_000, columns: int = 200) -> Path:
    number = pl.int_range(rows)
    values = {f"c{at}": (number * (at + 7)) % 100_000 for at in range(columns - 1)}
    pl.select(id=number, **values).write_csv(folder / "in.csv")
    return folder / "in.csv"


def long_text(folder: Path, rows: int = 50_000, sentences: int = 20) -> Path:
    text = pl.format('Order {} came late, and the box said "fragile".\n', "id") + " More words follow here." * sentences
    products(rows).select("id", note=text, price="price").write_csv(folder / "in.csv")
    return folder / "in.csv"


def accents(folder: Path) -> Path:
    products(ROWS_IN_FILE).with_columns(name="Žluťoučký kůň 東京 " + pl.col("name")).write_csv(folder / "in.csv")
    return folder / "in.csv"


def all_quoted(folder: Path) -> Path:
    products(ROWS_IN_FILE).write_csv(folder / "in.csv", quote_style="always", line_terminator="\r\n")
    return folder / "in.csv"


def one_gzip(folder: Path) -> Path:
    (folder / "in.csv.gz").write_bytes(gzip.compress(products(2 * ROWS_IN_FILE).write_csv().encode(), 3))
    return folder / "in.csv.gz"


def small_files(folder: Path, files: int = 2000) -> Path:
    for number, part in enumerate(products(files * 100).iter_slices(100)):
        part.write_csv(folder / f"in{number:05}.csv")
    return folder / "in*.csv"


def json_lines(folder: Path) -> Path:
    products(ROWS_IN_FILE).with_columns(stock=pl.int_range(pl.len())).write_ndjson(folder / "in.jsonl")
    return folder / "in.jsonl"


def short_rows(folder: Path, rows: int = ROWS_IN_FILE) -> Path:
    """Every tenth row lacks its last field."""
    lines = products(rows).write_csv().splitlines()
    lines[1::10] = [line.rpartition(",")[0] for line in lines[1::10]]
    (folder / "in.csv").write_text("\n".join(lines) + "\n")
    return folder / "in.csv"


def _copy_beside_peers(case: str, source: Path, folder: Path) -> Result:
    ours, of_polars, of_duck = (folder / f"{name}.csv" for name in ("rowmill", "polars", "duckdb"))
    is_json, has_rejects = source.suffix == ".jsonl", "rejects" in case

    def rowmill() -> list[Path]:
        rm.Pusher(rejects=folder / "bad.csv" if has_rejects else None).always(ours).push(source, quiet=True)
        return [ours]

    def polars() -> list[Path]:
        rows = pl.scan_ndjson(source) if is_json else pl.scan_csv(source, infer_schema=False)
        if has_rejects:  # Polars pads a short row, so its last field tells.
            is_short = pl.last().is_null()
            bad = rows.filter(is_short).sink_csv(folder / "bad.csv", lazy=True)
            pl.collect_all([rows.filter(~is_short).sink_csv(of_polars, lazy=True), bad])
        else:
            rows.sink_csv(of_polars)
        return [of_polars]

    def duck() -> list[Path]:
        if is_json:
            table = f"read_ndjson('{source}')"
        else:
            table = (
                f"read_csv('{source}', auto_detect=false, header=true, columns={columns}, store_rejects={has_rejects})"
            )
        database.sql(f"COPY (FROM {table}) TO '{of_duck}'")
        if has_rejects:
            database.sql(f"COPY reject_errors TO '{folder / 'bad.csv'}'; DELETE FROM reject_errors")
        return [of_duck]

    columns = dict.fromkeys(rm.read(source).open(print)[0].columns.schema, "VARCHAR")
    with duckdb.connect() as database:
        return race(case, 1, {"rowmill": rowmill, "Polars": polars, "DuckDB": duck}, same_files(list(columns)))


def _chosen(cases: dict[str, object], folder: Path) -> Iterator[str]:
    """Each case gets an empty folder. ROWMILL_BENCH_CASE picks those whose name holds it."""
    for case in cases:
        if os.environ.get("ROWMILL_BENCH_CASE", "") in case:
            shutil.rmtree(folder)
            folder.mkdir()
            yield case


def shapes(folder: Path) -> Iterator[Result]:
    cases = {
        "200 columns, 50,000 rows": wide,
        "long quoted text, 50,000 rows": long_text,
        "accents, 1M rows": accents,
        "every field quoted, CRLF, 1M rows": all_quoted,
        "one gzip file, 2M rows": one_gzip,
        "2,000 files of 100 rows": small_files,
        "JSON Lines, 1M rows": json_lines,
        "10% rejects, 1M rows": short_rows,
    }
    for case in _chosen(cases, folder):
        yield _copy_beside_peers(f"copy to CSV, {case}", cases[case](folder), folder)


def _plain(folder: Path, rows: int) -> Path:
    products(rows).write_csv(folder / "in.csv")
    return folder / "in.csv"


def _one_field(folder: Path, size: int) -> Path:
    (folder / "in.csv").write_text('id,note\n1,"' + 'a ""b"",\n' * (size // 9) + '"\n')
    return folder / "in.csv"


def _own_fields(folder: Path, fields: int) -> Path:
    (folder / "in.jsonl").write_text(json.dumps(dict.fromkeys(map(str, range(fields)), 1)) + "\nbad\n")
    return folder / "in.jsonl"


def _bad_json(folder: Path, rows: int) -> Path:
    lines = products(rows).write_ndjson().splitlines()
    lines[1::10] = [line[:-1] for line in lines[1::10]]
    (folder / "in.jsonl").write_text("\n".join(lines))
    return folder / "in.jsonl"


def _workbook(folder: Path, rows: int) -> Path:
    rm.Pusher().always(folder / "in.xlsx").push(products(rows), quiet=True)
    return folder / "in.xlsx"


def growth(folder: Path) -> Iterator[Result]:
    cases: dict[str, tuple[Callable[[Path, int], Path], int]] = {
        "rows": (_plain, 400_000),
        "columns": (lambda folder, columns: wide(folder, 20, columns), 5000),
        "JSON fields": (_own_fields, 5000),
        "bytes in one field": (_one_field, 5_000_000),
        "files": (small_files, 300),
        "rows, 10% of them short": (short_rows, 200_000),
        "JSON records, 10% of them broken": (_bad_json, 20_000),
        "rows of a workbook": (_workbook, 30_000),
        "values to split by": (_plain, 1000),
    }
    for case in _chosen(cases, folder):
        make, usual = cases[case]
        seconds = {}
        for size in (usual, 10 * usual):
            (place := folder / str(size)).mkdir()
            source, times = make(place, size), []
            for round in range(3):
                output = place / str(round) / ("{id}.csv" if "split" in case else "out.csv")
                start = time.perf_counter()
                rm.Pusher(rejects=place / "bad.csv").always(output).push(source, quiet=True)
                times.append(time.perf_counter() - start)
            seconds[size] = statistics.median(times)
        figures = {f"{size:,}": f"{taken:.2f} s" for size, taken in seconds.items()}
        yield Result(f"ten times the {case}", figures, seconds[10 * usual] / seconds[usual], 13, at_most=True)


ROWS = {"F1": shapes, "F2": growth}
