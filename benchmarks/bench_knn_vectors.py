"""Nearest neighbours in many dimensions. BLAS and Numba read their settings once, so each race has its own process."""

import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import numpy as np

import rowmill as rm
from benchmarks.bench_knn import equally_near, tree_peers, uniform
from benchmarks.harness import race

AVX2 = {
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,+bmi,+bmi2,+lzcnt,+popcnt",
    "OPENBLAS_CORETYPE": "Haswell",
}


def has(feature):
    import llvmlite.binding as llvm

    return llvm.get_host_cpu_features().get(feature, False)


def best_blas():
    """The OpenBLAS in FAISS's wheel falls back to a generic kernel on processors newer than itself, unless told."""
    return (
        {"OPENBLAS_CORETYPE": "SkylakeX"}
        if has("avx512bw")
        else {"OPENBLAS_CORETYPE": "Haswell"}
        if has("avx2")
        else {}
    )


def apart(settings, function, *arguments):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("OPENBLAS_")} | settings
    spawn = multiprocessing.get_context("spawn")
    with mock.patch.dict(os.environ, environment, clear=True), ProcessPoolExecutor(1, spawn) as process:
        return process.submit(function, *arguments).result()


def let_blas_threads_sleep():
    time.sleep(0.1)


def vectors(points, queries, dimensions):
    return [part.astype(np.float32) for part in uniform(points, queries, dimensions)]


def against(peers, case, target, size):
    import faiss
    from sklearn.neighbors import NearestNeighbors

    points, queries = vectors(*size)
    known = {
        "FAISS": lambda: faiss.knn(queries, points, 11)[1],
        "scikit-learn": lambda: NearestNeighbors(algorithm="brute").fit(points).kneighbors(queries, 11)[1],
        **tree_peers(points, queries, 11),
    }
    runs = {"rowmill": lambda: rm.Reference.build(points).query(queries, 11)[1]}
    runs |= {name: known[name] for name in peers if name in known}
    case += f" ({rm.Reference.build(points).exact_method})"
    # The peers rank in float32.
    return race(case, target, runs, equally_near(points, queries, 1e-3), let_blas_threads_sleep)


def against_sgemm(case, size):
    """The whole search against only the matrix product, in blocks that are the best case for BLAS."""
    points, queries = vectors(*size)
    product = np.empty((2000, 2000), np.float32)

    def multiply():
        for block in np.split(queries, len(queries) // 2000):
            for other in np.split(points, len(points) // 2000):
                np.matmul(block, other.T, out=product)

    runs = {"rowmill": lambda: rm.Reference.build(points).query(queries, 11), "sgemm": multiply}
    # The product alone has no neighbours to compare.
    return race(f"{case}, {2e-9 * np.prod(size):.0f} GFLOP", 0.8, runs, lambda *_: True, let_blas_threads_sleep)


def k3(folder):
    for dimensions in (16, 128, 384):
        case, size = f"{dimensions}-D float32, 100k x 6k, k=11", (6000, 100_000, dimensions)
        yield apart({}, against, ["FAISS", "scikit-learn"], f"{case}, peers as installed", 5, size)
        yield apart(best_blas(), against, ["FAISS"], f"{case}, FAISS told the processor", 5, size)
        if dimensions >= 128:
            yield apart({}, against_sgemm, f"{case}, against NumPy's sgemm", size)
    if has("avx2"):
        yield apart(AVX2, against_sgemm, "128-D float32, both held to AVX2, against sgemm", (6000, 100_000, 128))


def sweep(folder):
    for dimensions in (2, 4, 8, 12, 16, 32, 64, 128, 384, 768):
        peers = ["SciPy", "pykdtree", "napf", "PyCanopy"] if dimensions <= 12 else []  # Past 12, they take minutes.
        peers += ["FAISS", "scikit-learn"] if dimensions >= 8 else []
        yield apart(best_blas(), against, peers, f"{dimensions}-D, 4k x 30k, k=11", 1, (30_000, 4000, dimensions))


ROWS = {"K3": k3, "Ksweep": sweep}
