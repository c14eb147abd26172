"""Neighbours on a cluster, with the reference whole on each worker and split among them."""

from pathlib import Path

import numpy as np
import polars as pl
import pytest

import rowmill as rm
from tests.cluster.fixtures import start
from tests.knn.oracle import EXACT_METHODS, METHODS, brute_force

pytestmark = pytest.mark.usefixtures("working_directory")


def points(size, seed):
    """On a coarse grid, so that there are many ties. Some have no coordinates."""
    rng = np.random.default_rng(seed)
    kinds = rng.choice(["a", "b", "rare"], size, p=[0.7, 0.299, 0.001])
    frame = pl.DataFrame({"x": rng.integers(-40, 40, size) / 2, "y": rng.integers(-40, 40, size) / 2, "kind": kinds})
    return frame.with_row_index("id").with_columns(x=pl.when(pl.col("id") % 97 != 5).then("x"))


def joined(step, queries, on=None):
    out = rm.collect()
    report = rm.Pusher().always(step, out).push(queries, cluster=on)
    return out.frame, report


@pytest.fixture
def small_workers(monkeypatch):
    monkeypatch.setattr("rowmill.runners.dask.runner.DaskCluster.memory", 600_000)


@pytest.mark.parametrize("is_split", [False, True])
@pytest.mark.parametrize("method", METHODS)
def test_each_method_gives_the_local_answer(cluster, request, method, is_split):
    if is_split:
        request.getfixturevalue("small_workers")
    table, queries = points(4000, 0), points(3000, 1)
    plane, globe = rm.Reference.build(table, on=("x", "y")), rm.Reference.build(table, latlon=("x", "y"))
    cases = [(plane, queries, {"k": 5}), (globe, table, {"by": "kind", "exclude_self": True, "nest": True, "k": 70})]
    cases += [(plane, queries, {"k": None, "max_distance": 2})] if method == "bnlj" else []
    for reference, rows, options in cases:
        step = rm.nearest(reference, method=method, shifts=2, **options)
        (ours, report), (theirs, local) = joined(step, rows, cluster.client), joined(step, rows)
        assert ours.equals(theirs)
        assert report.notices == local.notices


@pytest.mark.usefixtures("small_workers")
@pytest.mark.parametrize("metric", ["cosine", "inner_product"])
def test_split_vectors_equal_brute_force(cluster, metric):
    rng = np.random.default_rng(2)
    vectors, queries = rng.standard_normal((2500, 24), np.float32), rng.standard_normal((40, 24), np.float32)
    step = rm.nearest(rm.Reference.build(vectors, metric=metric), k=4, method=EXACT_METHODS[-1], nest=True)
    found, _ = joined(step, pl.DataFrame({"vector": queries}), cluster.client)
    assert found["knn_index"].to_list() == brute_force(vectors, queries, 4, metric)[1].tolist()


def test_a_reference_goes_out_once_and_a_saved_one_not_at_all(cluster):
    reference = rm.Reference.build(points(200_000, 0), on=("x", "y"))
    reference.save("saved")
    points(2000, 1).write_csv("in.csv")
    size, sent = sum(path.stat().st_size for path in Path("saved").glob("*.arrow")) + 200_000 * 20, []
    for one in (reference, rm.Reference.open("saved")):
        job = rm.Pusher(batch_rows=100).always(rm.nearest(one, k=1, columns="id"), pl.col("knn_index").alias("first"))
        job = job.always(rm.row_number(), rm.aggregate(out := rm.collect(), total=pl.col("first").sum()))
        sent.append(job.push("in.csv", cluster=cluster.client).driver_bytes)
        assert out.frame.item() == joined(rm.nearest(one, k=1), "in.csv")[0]["knn_index"].sum()
    assert 0.5 * size < sent[0] - sent[1] < 1.1 * size


@pytest.mark.service
def test_a_reference_larger_than_a_workers_memory_limit(tmp_path):
    rng = np.random.default_rng(3)
    vectors = np.lib.format.open_memmap("reference.npy", "w+", np.float32, (1_100_000, 128))
    for part in np.array_split(vectors, 11):
        part[:] = rng.random(part.shape, np.float32)
    queries = pl.DataFrame({"vector": rng.random((30, 128), np.float32)})
    step = rm.nearest(rm.Reference.build("reference.npy"), k=3, method="bnlj", nest=True, drop_on=True)
    expected, _ = joined(step, queries)
    with start(tmp_path / "dask", memory_limit="500MB") as small:
        assert vectors.nbytes > 500e6
        before = small.worker_pids()
        assert joined(step, queries, small.address)[0].equals(expected)
        assert small.worker_pids() == before
