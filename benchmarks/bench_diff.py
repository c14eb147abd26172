"""`rowmill diff` (H2) against scripts that write the same three files, as whole processes and within one process.

The peers do less: they keep no order, list no changed columns and do not check for duplicate keys.
"""

import os
import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks import feeds
from benchmarks.feeds import NAMES, next_day, products, same_files
from benchmarks.harness import Result, race
from rowmill.cli import main

POLARS_SCAN = """
import polars as pl
old, new = (pl.scan_csv(path, infer_schema=False) if path.endswith("csv") else pl.scan_parquet(path) for path in INPUTS)
"""
POLARS_WRITE = """
differs = pl.any_horizontal(pl.col(name).ne_missing(pl.col(f"{name}_old")) for name in NAMES[1:])
both = new.join(old, on="id", how="full", suffix="_old")
kinds = [
    both.filter(pl.col("id_old").is_null()).select(NAMES),
    both.filter(pl.col("id").is_not_null(), pl.col("id_old").is_not_null(), differs).select(NAMES),
    both.filter(pl.col("id").is_null()).select(pl.col(f"{name}_old").alias(name) for name in NAMES),
]
pl.collect_all([rows.sink_csv(path, lazy=True) for rows, path in zip(kinds, OUTPUTS)], engine="streaming")
"""
# Rows with equal 64-bit hashes are taken as equal, which is not exact but is the fastest that Polars can do.
POLARS_HASH_FILTER = """
old, new = (rows.with_columns(hash=rows.hash_rows()).lazy() for rows in pl.collect_all([old, new]))
unmatched = [rows.join(other.select("hash"), on="hash", how="anti") for rows, other in ((old, new), (new, old))]
old, new = (rows.lazy() for rows in pl.collect_all(unmatched, engine="streaming"))
"""
DUCKDB = """
import duckdb
columns = dict.fromkeys(NAMES, "VARCHAR")
old, new = (
    f"read_csv('{path}', header=true, auto_detect=false, columns={columns})" if path.endswith("csv") else f"'{path}'"
    for path in INPUTS
)
differs = " OR ".join(f"n.{name} IS DISTINCT FROM o.{name}" for name in NAMES)
merged = ", ".join(f"if(n.id IS NULL, o.{name}, n.{name}) AS {name}" for name in NAMES)
with duckdb.connect(config={"preserve_insertion_order": False}) as database:
    database.sql(
        f'''CREATE TABLE changes AS SELECT {merged}, if(o.id IS NULL, 0, if(n.id IS NULL, 2, 1)) AS kind
        FROM {new} n FULL JOIN {old} o ON n.id = o.id WHERE {differs}'''
    )
    for kind, path in enumerate(OUTPUTS):
        database.sql(f"COPY (FROM changes WHERE kind = {kind}) TO '{path}'")
"""
DATACOMPY = """
from datacompy import PolarsCompare
comparison = PolarsCompare(*pl.collect_all([old, new]), join_columns="id")
is_same = pl.all_horizontal(f"{name}_match" for name in NAMES[1:])
changed = comparison.intersect_rows.filter(~is_same).select("id", **{name: f"{name}_df2" for name in NAMES[1:]})
for rows, path in zip([comparison.df2_unq_rows, changed, comparison.df1_unq_rows], OUTPUTS):
    rows.write_csv(path)
"""
PEER_SCRIPTS = {
    "Polars with row hashes": POLARS_SCAN + POLARS_HASH_FILTER + POLARS_WRITE,
    "Polars join": POLARS_SCAN + POLARS_WRITE,
    "DuckDB": DUCKDB,
    "datacompy": POLARS_SCAN + DATACOMPY,
}
# The command skips the interpreter's shutdown, so the peers do too.
FAST_EXIT = "\nimport os\nos._exit(0)"


def write_inputs(directory: Path, row_count: int, is_shuffled: bool, suffix: str) -> list[str]:
    old = products(row_count)
    new = next_day(old)
    new = new.sample(fraction=1, shuffle=True, seed=0) if is_shuffled else new
    paths = [str(directory / f"{name}.{suffix}") for name in ("old", "new")]
    for rows, path in zip((old, new), paths, strict=True):
        getattr(rows, f"write_{suffix}")(path)
    return paths


def time_case(directory: Path, case: str, target: float, inputs: list[str], is_process: bool) -> Result:
    # Bytecode is cached, as it is in an installed package.
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(directory / "bytecode")}

    def list_outputs(name: str) -> list[Path]:
        (directory / name).mkdir(exist_ok=True)
        return [directory / name / f"{kind}.csv" for kind in ("new", "changed", "deleted")]

    def run_python(*arguments: str) -> None:
        subprocess.run([sys.executable, *arguments], env=environment, stdout=subprocess.DEVNULL, check=True)

    def run_rowmill() -> list[Path]:
        arguments = ["diff", *inputs, "--key", "id", "-o", str(directory / "rowmill")]
        if is_process:
            run_python("-m", "rowmill", *arguments)
        elif main([*arguments, "--quiet"]):
            raise SystemExit(f"{case}: rowmill failed")
        return list_outputs("rowmill")

    def run_peer(name: str) -> list[Path]:
        outputs = list_outputs(name)
        script = f"INPUTS = {inputs}\nOUTPUTS = {list(map(str, outputs))}\nNAMES = {NAMES}\n{PEER_SCRIPTS[name]}"
        if is_process:
            run_python("-c", script + FAST_EXIT)
        else:
            exec(script, {})
        return outputs

    runs = {"rowmill": run_rowmill, **{name: partial(run_peer, name) for name in PEER_SCRIPTS}}
    title = f"diff of {case}, {'whole process' if is_process else 'in-process'}"
    return race(title, target, runs, same_files(NAMES, ordered=False))


def compare_files(directory: Path) -> Iterator[Result]:
    for case, target, row_count, is_shuffled, suffix in [
        ("two CSV files of 4M rows, same order", 2, feeds.ROWS, False, "csv"),
        ("two CSV files of 4M rows, shuffled", 2, feeds.ROWS, True, "csv"),
        ("two Parquet files of 4M rows", 2, feeds.ROWS, False, "parquet"),
        ("two CSV files of 100,000 rows", 1, 100_000, False, "csv"),
    ]:
        inputs = write_inputs(directory, row_count, is_shuffled, suffix)
        for is_process in (True, False):
            yield time_case(directory, case, target, inputs, is_process)


ROWS = {"H2": compare_files}
