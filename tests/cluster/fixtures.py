"""A scheduler and two workers, as processes of their own."""

import os
from pathlib import Path

import pytest

from services.testing import running

ROOT = Path(__file__).parents[2]


def start(folder, **options):
    from services.dask_cluster import Dask

    # The workers import the tests' modules, and each has a hash seed of its own.
    python_path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = {"PYTHONPATH": python_path, "DASK_DISTRIBUTED__NANNY__PRE_SPAWN_ENVIRON__PYTHONHASHSEED": "random"}
    return running(Dask(folder, environment=environment, **options))


@pytest.fixture(scope="session")
def dask_server(tmp_path_factory):
    with start(tmp_path_factory.mktemp("dask")) as server:
        yield server


@pytest.fixture
def cluster(dask_server):
    """With both workers, even if the last test killed one."""
    dask_server.wait_for_workers(2)
    return dask_server


@pytest.fixture
def dask_in_docs(cluster):
    return {"tcp://10.0.0.5:8786": cluster.address}
