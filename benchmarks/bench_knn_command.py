"""`rowmill knn` from CSV to Parquet, as a whole process, against scripts that write the same rows."""

import subprocess
import sys

import numpy as np
import polars as pl

from benchmarks.bench_knn import uniform
from benchmarks.harness import race

POLARS = """
import numpy as np, polars as pl
queries, points = pl.read_csv("queries.csv"), pl.read_csv("points.csv")
{search}
(
    queries[np.repeat(np.arange(queries.height, dtype=np.uint32), 3)]
    .with_columns(knn_rank=np.tile([1, 2, 3], queries.height), knn_index=rows)
    .hstack(points.select(pl.all().name.prefix("ref_"))[rows])
    .with_columns(knn_distance=((pl.col.x - pl.col.ref_x) ** 2 + (pl.col.y - pl.col.ref_y) ** 2).sqrt())
    .write_parquet("theirs.parquet")
)
"""
PYCANOPY = """
import pycanopy
engine = pycanopy.Engine.from_coords(points["x"].to_numpy(), points["y"].to_numpy())
rows = engine.batch_knn_join(queries["x"].to_numpy(), queries["y"].to_numpy(), 3)
"""
PYKDTREE = """
from pykdtree.kdtree import KDTree
rows = KDTree(points["x", "y"].to_numpy(order="c")).query(queries["x", "y"].to_numpy(order="c"), 3)[1].ravel()
"""
SEDONA = """
import sedonadb
sedonadb.connect().sql('''
    SELECT q.id, q.x, q.y, ST_Distance(q.place, p.place) AS knn_distance, p.id AS ref_id, p.x AS ref_x, p.y AS ref_y
    FROM (SELECT *, ST_Point(x, y) AS place FROM 'queries.csv') q
    JOIN (SELECT *, ST_Point(x, y) AS place FROM 'points.csv') p ON ST_KNN(q.place, p.place, 3, false)
''').to_parquet("theirs.parquet")
"""
SCRIPTS = {"Polars and PyCanopy": POLARS.format(search=PYCANOPY), "Polars and pykdtree": POLARS.format(search=PYKDTREE)}


def write_points(folder, points, queries):
    for name, coordinates in zip(("points", "queries"), uniform(points, queries, 2), strict=True):
        table = pl.DataFrame(coordinates * 1000, ["x", "y"]).with_row_index("id")
        table.write_csv(folder / f"{name}.csv", float_precision=6)


def same_distances(ours, theirs):
    def distances(path):
        return pl.read_parquet(path).sort(pl.col("id").cast(int), "knn_distance")["knn_distance"].to_numpy()

    return np.allclose(distances(ours), distances(theirs), rtol=1e-9)


def k4(folder):
    write_points(folder, 1_000_000, 2_000_000)

    def run(written, *arguments):
        subprocess.run([sys.executable, *arguments], cwd=folder, check=True, capture_output=True)
        return folder / written

    command = "-m rowmill knn queries.csv points.csv --on x,y -k 3 -o ours.parquet"
    runs = {"rowmill": lambda: run("ours.parquet", *command.split())}
    for name, script in (SCRIPTS | {"SedonaDB": SEDONA}).items():
        runs[name] = lambda script=script: run("theirs.parquet", "-c", script)
    yield race("rowmill knn, CSV to Parquet, 2M x 1M, k=3", 2, runs, same_distances)


ROWS = {"K4": k4}
