import pytest

import rowmill as rm


@pytest.fixture
def every_push_on_the_cluster(cluster, monkeypatch):
    """For the tests of the local runner. Even the smallest batch waits in the shared folder between stages."""
    push = rm.Pusher.push
    monkeypatch.setattr("rowmill.engine.dispatch.LEAST_CARGO_BYTES", 0)
    monkeypatch.setattr(rm.Pusher, "push", lambda *given, **more: push(*given, **{"cluster": cluster.client, **more}))


@pytest.fixture
def nothing_shared(monkeypatch):
    """As with workers that have none of the driver's folders."""
    monkeypatch.setattr("rowmill.runners.dask.runner.DaskCluster.sees", lambda *_: False)
    monkeypatch.setattr("rowmill.runners.dask.runner.DaskCluster.scratch", lambda _: None)
