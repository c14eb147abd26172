import os
import signal
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

pytest_plugins = [
    "tests.cluster.fixtures",
    "tests.databases",
    "tests.hbase.fixtures",
    "tests.kafka.fixtures",
    "tests.markers",
    "tests.object_store",
]

# A shell starts a background job with Ctrl-C ignored, which the commands under test would inherit.
if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "rowmill", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("rowmill")


@pytest.fixture(scope="session")
def sample_data():
    folder = os.environ.get("ROWMILL_SAMPLE_DATA")
    if not folder:
        pytest.skip("set ROWMILL_SAMPLE_DATA to the folder of public sample data")
    return Path(folder)


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    """An empty working folder."""
    monkeypatch.chdir(tmp_path)
    return tmp_path
