import pytest

from rowmill.knn import direct


@pytest.fixture(autouse=True)
def small_searches_run_in_numpy(monkeypatch):
    """Each test starts as a new process would, whatever ran before it. The methods other than "exact" use kernels."""
    monkeypatch.setattr(direct, "_allowance", direct.ALLOWANCE)
