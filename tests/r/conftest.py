import pytest

import rowmill as rm
from rowmill.r.server import Server
from tests.r.support import require_r


@pytest.fixture(scope="session", autouse=True)
def _r():
    require_r()


@pytest.fixture(scope="session")
def shared_server(_r):
    server = Server()
    server.connect().close()
    yield server.address
    server.close()


@pytest.fixture(scope="session")
def f(shared_server):
    """Makes a step of the R function `f` with this body, on one Rserve for all tests, which saves starting R."""

    def step(body, source="", **options):
        return rm.r_function("f", f"{source}\nf <- function(d) {body}", server=shared_server, **options)

    return step
