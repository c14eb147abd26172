"""Runs in an empty folder, on a rowmill with no extras: the main job works, and each extra names its command."""

import csv
import importlib.util
import random
import shutil
import subprocess
import sys
from pathlib import Path

import polars as pl

import rowmill as rm
from rowmill.errors import MissingExtraError

COPY = rm.Pusher().always("copy.csv")
# Each extra's module, and a use of it. No address is reached, since that module is known to be missing first.
NEEDS = {
    "cluster": ("distributed", lambda: COPY.push("cities.csv", cluster="tcp://127.0.0.1:1")),
    "excel": ("python_calamine", lambda: COPY.push("book.xlsx")),
    "hbase": ("happybase", lambda: COPY.push("hbase://127.0.0.1:1/table")),
    "kafka": ("confluent_kafka", lambda: COPY.push("kafka://127.0.0.1:1/topic")),
    "postgres": ("adbc_driver_postgresql", lambda: COPY.push("postgresql://127.0.0.1:1/shop")),
    "s3": ("s3fs", lambda: COPY.push("s3://bucket/rows.csv")),
}


def write_places(name, places):
    with Path(name).open("w", newline="") as file:
        csv.writer(file).writerows([("id", "lat", "lon"), *places])


def main_job(rows):
    generator = random.Random(0)
    places = [(n, generator.uniform(-80, 80), generator.uniform(-180, 180)) for n in range(rows)]
    write_places("cities.csv", places)
    write_places("monday.csv", places[:-1])
    write_places("tuesday.csv", [(0, *places[5][1:]), (1, "north", 0), *places[3:]])
    if shutil.which("Rscript") and not subprocess.run(["Rscript", "-e", "library(Rserve)"]).returncode:
        score = rm.r_function("score", source="score <- function(d) sapply(d$knn_distance, min)")
    else:
        print("R is not installed, so an expression does the scoring.")
        score = pl.col("knn_distance").list.min().alias("score")
    job = (
        rm.Pusher("airports", rejects="rejects.csv")
        .always(rm.changes("state", key="id", deleted="deleted.csv"))
        .only_if(pl.col("_change") == "same", rm.stop())
        .always(rm.nearest(rm.Reference.build("cities.csv", latlon=("lat", "lon")), k=3, nest=True), score)
        .always("out.parquet")
    )
    job.push("monday.csv")
    assert pl.read_parquet("out.parquet")["ref_id"].list.first().to_list() == [str(n) for n in range(rows - 1)]
    report = job.push("tuesday.csv")
    found = pl.read_parquet("out.parquet").select("id", "_change", pl.col("ref_id").list.first(), "score")
    assert found.rows() == [("0", "changed", "5", 0), (str(rows - 1), "new", str(rows - 1), 0)]
    assert (report.rejects, pl.read_csv("deleted.csv")["id"].to_list()) == (1, [2])
    assert "north" in report.to_html()


def extras():
    subprocess.run([sys.executable, "-m", "rowmill", "copy", "rejects.csv", "-o", "book.xlsx", "-q"], check=True)
    for extra, (module, use) in NEEDS.items():
        assert importlib.util.find_spec(module) is None, f"{module} is installed."
        try:
            use()
        except MissingExtraError as error:
            message = str(error)
        else:
            message = f"{extra} was not missed."
        print(message)
        assert f'pip install ".[{extra}]"' in message


if __name__ == "__main__":
    main_job(int(sys.argv[1]))
    extras()
