"""A real HBase, and tables that are written and read with plain happybase, so that they can judge rowmill."""

import subprocess
import uuid
from contextlib import closing, contextmanager

import pytest

from services.hbase import HBase
from services.server import HOST, free_ports
from services.testing import running

LEASE_SECONDS = 3


def as_bytes(value):
    return value.encode() if isinstance(value, str) else value


class Table:
    def __init__(self, server, name=None):
        self.server = server
        self.name = name or f"table_{uuid.uuid4().hex[:12]}"
        self.url = self.url_at(server.port)

    def url_at(self, port):
        return f"hbase://{HOST}:{port}/{self.name}"

    def connect(self):
        import happybase  # Here, so that test runs which use no table do not load it.

        return closing(happybase.Connection(HOST, self.server.port, timeout=60_000))

    def create(self, families=("d",)):
        with self.connect() as connection:
            connection.create_table(self.name, {family: {} for family in families})
        return self

    def create_in_regions(self, regions):
        """The regions share out the keys from 00000000 to ffffffff. Thrift cannot make such a table."""
        tool = [
            "org.apache.hadoop.hbase.util.RegionSplitter",
            self.name,
            "HexStringSplit",
            "-c",
            str(regions),
            "-f",
            "d",
        ]
        subprocess.run(self.server.command(*tool), cwd=self.server.folder, check=True, capture_output=True)
        return self

    def exists(self):
        with self.connect() as connection:
            return self.name.encode() in connection.tables()

    def put(self, rows):
        """`rows` maps each key to its cells, as in {"a": {"d:x": "1"}}."""
        with self.connect() as connection, connection.table(self.name).batch(batch_size=5000) as batch:
            for key, cells in rows.items():
                batch.put(as_bytes(key), {as_bytes(cell): as_bytes(value) for cell, value in cells.items()})
        return self

    def raw(self):
        with self.connect() as connection:
            return dict(connection.table(self.name).scan())

    def rows(self):
        return {
            key.decode(): {cell.decode(): value.decode() for cell, value in cells.items()}
            for key, cells in self.raw().items()
        }


@contextmanager
def own_gateway(server, *options):
    """The port of one more gateway, which a test may kill and start again."""
    (port,) = free_ports(1)
    server.start_gateway(port, *options)
    try:
        yield port
    finally:
        if server.is_listening(port):
            server.kill_gateway(port)


@pytest.fixture(scope="session")
def hbase(tmp_path_factory):
    """One for each test process."""
    settings = {"hbase.client.scanner.timeout.period": LEASE_SECONDS * 1000, "hbase.server.thread.wakefrequency": 250}
    with running(HBase(tmp_path_factory.mktemp("hbase"), settings=settings)) as server:
        yield server


@pytest.fixture
def hbase_table(hbase):
    """A table that does not exist yet."""
    return Table(hbase)


@pytest.fixture
def hbase_in_docs(hbase):
    return {"localhost:9090": f"{HOST}:{hbase.port}"}
