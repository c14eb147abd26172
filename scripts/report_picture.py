"""Makes the pictures of the run report in docs/: python -m scripts.report_picture

The airports and cities are those of examples/demo.py. The second delivery's edits are made up.
"""

import contextlib
import tempfile
from pathlib import Path

import polars as pl

import rowmill as rm
from examples.demo import write_inputs
from tests.browser import screenshot

DOCS = Path(__file__).resolve().parent.parent / "docs"
WIDTH, HEIGHT = 1080, 1366


def edit_delivery():
    row = pl.int_range(pl.len())
    monday = pl.read_csv("monday.csv", infer_schema=False)
    monday.filter(row % 19 != 0).write_csv("monday.csv")
    monday.filter(row % 67 != 1).with_columns(
        elevation=pl.when(row % 4 == 0).then(pl.col("elevation").cast(float).add(1).cast(str)).otherwise("elevation"),
        name=pl.when(row % 11 == 0).then(pl.col("name").str.to_uppercase()).otherwise("name"),
        lat=pl.when(row == 4321)
        .then(pl.lit("<script>alert(1)</script>"))
        .when(row == 9001)
        .then(pl.lit("412.5"))
        .otherwise("lat"),
        lon=pl.when(row % 29 == 0).then(pl.col("lon").cast(float).round(2).cast(str)).otherwise("lon"),
    ).write_csv("tuesday.csv")


def main():
    write_inputs()
    edit_delivery()
    cities = rm.Reference.build("cities.csv", latlon=("latitude", "longitude"))
    job = (
        rm.Pusher("airports", rejects="rejects.csv")
        .always(rm.changes("state", key="icao", deleted="deleted.csv"))
        .only_if(pl.col("_change") == "same", rm.stop())
        .always(rm.nearest(cities, latlon=("lat", "lon"), k=1))
        .only_if(pl.col("knn_distance") > 100_000, "remote.csv", rm.stop())
        .always("near.parquet")
    )
    job.push("monday.csv", quiet=True)
    job.push("tuesday.csv", quiet=True).to_html("run.html")
    screenshot("run.html", DOCS / "report.png", WIDTH, HEIGHT)
    screenshot("run.html", DOCS / "report-dark.png", WIDTH, HEIGHT, dark=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        main()
