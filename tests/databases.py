"""Empty databases, each with a client of its own that does not go through rowmill or ADBC."""

import itertools
import json
import os
import pwd
import shutil
import signal
import socket
import sqlite3
import subprocess
import tempfile
import time
from contextlib import closing, contextmanager
from pathlib import Path
from urllib.parse import quote

import pytest

from services.testing import skip_or_fail

PASSWORD = "s3cr3t/p@ss#w0rd"
_numbers = itertools.count()


class SqliteClient:
    def __init__(self, path):
        self.path, self.url = path, f"sqlite:///{path}"

    def run(self, script):
        with closing(sqlite3.connect(self.path)) as connection:
            connection.executescript(script)

    def rows(self, query):
        with closing(sqlite3.connect(self.path)) as connection:
            return connection.execute(query).fetchall()

    def tables(self):
        return [name for (name,) in self.rows("SELECT name FROM sqlite_schema WHERE type = 'table' ORDER BY 1")]


class PostgresClient:
    password = PASSWORD

    def __init__(self, programs, port, name):
        self.programs, self.port, self.name = programs, port, name
        self.url = f"postgresql://tester:{quote(PASSWORD, safe='')}@127.0.0.1:{port}/{name}"

    def psql(self, **streams):
        command = [self.programs / "psql", "-XAtq", "-v", "ON_ERROR_STOP=1", self.url]
        return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, encoding="utf-8", **streams)

    def run(self, script):
        with self.psql(stderr=subprocess.PIPE) as process:
            output, errors = process.communicate(script)
        assert process.returncode == 0, errors
        return output

    def rows(self, query):
        lines = self.run(f"SELECT row_to_json(result) FROM ({query}) AS result").split("\n")[:-1]
        return [tuple(json.loads(line).values()) for line in lines]

    def tables(self):
        return [name for (name,) in self.rows("SELECT tablename FROM pg_tables WHERE schemaname = 'public' ORDER BY 1")]


def get_server_options(directory):
    """Return the arguments of Popen for a server in `directory`. PostgreSQL and PgBouncer refuse to run as root."""
    if os.geteuid() != 0:
        return {"cwd": directory}
    nobody = pwd.getpwnam("nobody")
    os.chown(directory, nobody.pw_uid, nobody.pw_gid)
    return {"cwd": directory, "user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def run_server(command, programs, port, options, stop_signal):
    log = Path(options["cwd"], "log")
    with log.open("w") as file, subprocess.Popen(command, stderr=file, **options) as server:
        try:
            deadline = time.monotonic() + 60
            while subprocess.run([programs / "pg_isready", "-q", "-h", "127.0.0.1", "-p", str(port)]).returncode:
                if server.poll() is not None or time.monotonic() > deadline:
                    skip_or_fail(f"{command[0]} did not start: {log.read_text()}")
                time.sleep(0.05)
            yield
        finally:
            server.send_signal(stop_signal)


@pytest.fixture(scope="session")
def postgres_server():
    found = [shutil.which("initdb"), *sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"), reverse=True)]
    if not any(found):
        skip_or_fail("PostgreSQL is not installed: run scripts/install-postgres.sh")
    programs = Path(next(filter(None, found))).resolve().parent
    with tempfile.TemporaryDirectory(prefix="rowmill-postgres-") as directory:
        user = get_server_options(directory)
        Path(directory, "password").write_text(PASSWORD)
        Path(directory, "password").chmod(0o644)
        options = ["-D", "data", "-U", "tester", "--pwfile=password", "--auth=md5", "-E", "UTF8", "--locale=C", "-N"]
        made = subprocess.run([programs / "initdb", *options], capture_output=True, text=True, **user)
        if made.returncode:
            skip_or_fail(f"initdb failed: {made.stderr}")
        port = find_free_port()
        command = [programs / "postgres", "-D", "data", "-h", "127.0.0.1", "-p", str(port), "-k", "", "-F"]
        with run_server(command, programs, port, user, signal.SIGQUIT):
            yield PostgresClient(programs, port, "postgres")


@pytest.fixture
def postgres(postgres_server):
    name = f"test{next(_numbers)}"
    postgres_server.run(f"CREATE DATABASE {name}")
    return PostgresClient(postgres_server.programs, postgres_server.port, name)


@pytest.fixture
def pooled_postgres(postgres):
    """The database through PgBouncer in transaction mode, with one server connection for all clients."""
    program = shutil.which("pgbouncer") or shutil.which("pgbouncer", path="/usr/sbin")
    if program is None:
        skip_or_fail("PgBouncer is not installed: run scripts/install-postgres.sh")
    with tempfile.TemporaryDirectory(prefix="rowmill-pgbouncer-") as directory:
        options = get_server_options(directory)
        port = find_free_port()
        Path(directory, "pgbouncer.ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={postgres.port} user=tester password='{PASSWORD}'\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\nauth_type = any\n"
            "pool_mode = transaction\ndefault_pool_size = 1\nquery_wait_timeout = 20\n"
        )
        Path(directory, "pgbouncer.ini").chmod(0o644)
        # PgBouncer may have no handler for SIGQUIT, which is ignored in a shell's background job.
        with run_server([program, "pgbouncer.ini"], postgres.programs, port, options, signal.SIGKILL):
            yield PostgresClient(postgres.programs, port, postgres.name)


@pytest.fixture
def sqlite(tmp_path):
    return SqliteClient(tmp_path / "test.db")


@pytest.fixture(params=["sqlite", "postgres"])
def database(request):
    return request.getfixturevalue(request.param)
