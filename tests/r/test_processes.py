"""R's processes: how they start, fail and end, and an Rserve that is already running."""

import os
import signal
import socket
import stat
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

import rowmill as rm
from rowmill.r.server import Server, started_ahead
from tests.r.support import through

# Notes its own process and the folder of its temporary files.
NOTE = 'cat(Sys.getpid(), dirname(tempdir()), "\\n", file = "noted", append = TRUE)\n'


def wait_for(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def processes_in(folder):
    """Those alive that work in the folder, this one aside."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            found += [process] if process.pid != os.getpid() and Path(process.cwd()) == folder else []
    return found


def assert_nothing_is_left(working_directory):
    wait_for(lambda: not processes_in(working_directory))
    assert not Path((working_directory / "noted").read_text().split()[1]).exists()
    assert not (working_directory / "out.csv").exists()


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("quit('no')", "R ended while running f"),
        ("tools::pskill(Sys.getpid(), 9)", "R ended while running f"),
        ("repeat {}", "no answer within 1 s while running f.*timeout="),
        ("system('sleep 600')", "no answer within 1 s"),
    ],
)
def test_r_quits_or_hangs_in_a_batch(working_directory, fault, message):
    step = rm.r_function("f", f"{NOTE}f <- function(d) {{ if (3 %in% d$x) {fault}; d$x }}", timeout=1, returns=float)
    with pytest.raises(rm.RError, match=message):
        rm.Pusher(rejects="bad.csv", batch_rows=1).always(step, "out.csv").parallel(2).push({"x": range(6)})
    assert_nothing_is_left(working_directory)
    assert not (working_directory / "bad.csv").exists()


def test_a_bad_row_ends_the_run_while_another_worker_hangs(working_directory):
    code = f"{NOTE}f <- function(d) if (d$x == 1) {{ Sys.sleep(0.3); stop('bad') }} else repeat {{}}"
    step = rm.r_function("f", code, timeout=None, returns=float)
    with pytest.raises(rm.BadRowError, match="record 1"):
        rm.Pusher(batch_rows=1).always(step, "out.csv").parallel(2).push({"x": [1, 2]})
    assert_nothing_is_left(working_directory)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
def test_no_process_outlives_a_killed_command(working_directory, number):
    (working_directory / "in.csv").write_text("x\n1\n")
    code = f"f <- function(d) {{ {NOTE} repeat {{}} }}"
    command = [sys.executable, "-m", "rowmill", "r", "in.csv", "--function", "f", "--source", code, "-o", "out.csv"]
    with subprocess.Popen([*command, "--returns", "f=float"], stderr=subprocess.PIPE, text=True) as running:
        try:
            wait_for(
                lambda: (
                    (working_directory / "noted").exists() and (working_directory / "noted").read_text().endswith("\n")
                )
            )
            assert len(processes_in(working_directory)) == 4  # The command, the watchdog, Rserve and its fork.
            running.send_signal(number)
            assert "Traceback" not in running.communicate(timeout=10)[1]
        finally:
            running.kill()
    assert_nothing_is_left(working_directory)


def test_the_socket_is_private_and_no_port_is_open(working_directory):
    server = Server()
    try:
        server.connect().close()
        assert stat.S_IMODE(Path(server.address).parent.stat().st_mode) == 0o700
        assert not [port for process in processes_in(working_directory) for port in process.net_connections("inet")]
    finally:
        server.close()


def test_r_that_was_started_ahead_serves_the_step_or_is_ended_unused(working_directory):
    with started_ahead():
        assert processes_in(working_directory)
        rows, _ = through(rm.r_function("f", "f <- function(d) Sys.getenv('TMPDIR')", per_row=True), {"x": [1]})
        assert not Path(rows["f"][0]).exists()
        wait_for(lambda: not processes_in(working_directory))
    with started_ahead():
        assert processes_in(working_directory)
    wait_for(lambda: not processes_in(working_directory))


def test_r_is_missing(working_directory, monkeypatch):
    monkeypatch.setenv("PATH", str(working_directory))
    with pytest.raises(rm.RError, match=r"no Rscript on the PATH.*apt-get install"):
        through(rm.r_function("identity"), {"x": [1]})


def test_rserve_is_missing(working_directory, monkeypatch):
    (working_directory / "profile.R").write_text('assign(".lib.loc", .Library, environment(.libPaths))\n')
    monkeypatch.setenv("R_PROFILE_USER", str(working_directory / "profile.R"))
    with pytest.raises(rm.RError, match=r"no package called .Rserve.*install.packages"):
        through(rm.r_function("identity"), {"x": [1]})
    wait_for(lambda: not processes_in(working_directory))


def test_text_survives_an_ascii_locale_and_a_long_temporary_path(working_directory, monkeypatch):
    (deep := working_directory / ("long" * 30)).mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(deep))
    monkeypatch.setenv("LC_ALL", "C")
    rows, _ = through(rm.r_function("f", "f <- function(d) paste(toupper(d$größe), 'é')"), {"größe": ["ü"]})
    assert rows["f"].to_list() == ["Ü é"]


@contextmanager
def tcp_rserve(folder, settings=""):
    """Without `remote enable`, Rserve listens on 127.0.0.1 only."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    (folder / "conf").write_text(f"port {port}\nworkdir {folder}\n{settings}\n")
    command = ["Rscript", "-e", "Rserve::run.Rserve(config.file = 'conf')"]
    running = psutil.Popen(command, cwd=folder, stdout=subprocess.DEVNULL, process_group=0)
    try:
        wait_for(lambda: running.net_connections("inet"))
        assert {listening.laddr.ip for listening in running.net_connections("inet")} == {"127.0.0.1"}
        yield f"127.0.0.1:{port}", running
    finally:
        os.killpg(running.pid, signal.SIGKILL)
        running.wait()


def test_a_running_rserve_is_used_and_left_running(working_directory, monkeypatch):
    with tcp_rserve(working_directory, "maxinbuf 1000") as (address, running):
        monkeypatch.setenv("PATH", "")
        step = rm.r_function("f", "f <- function(d) paste(d$x, k)", assign={"k": "é"}, server=address)
        assert through(step, {"x": ["ü", "b"]}, parallel=2, batch_rows=1)[0]["f"].to_list() == ["ü é", "b é"]
        with pytest.raises(rm.RError, match="maxinbuf"):
            through(step, {"x": ["a" * 3_000_000]})
        with pytest.raises(rm.RError, match="no answer"):
            through(rm.r_function("f", "f <- function(d) repeat {}", server=address, timeout=0.3), {"x": [1]})
        wait_for(lambda: all(child.status() == psutil.STATUS_ZOMBIE for child in running.children()))
        assert running.poll() is None
    with pytest.raises(rm.RError, match=f"Cannot reach Rserve at {address}"):
        through(step, {"x": [1]})


def test_a_login_and_its_password_stays_secret(working_directory):
    (working_directory / "users").write_text("ann s3cret/\n")
    with tcp_rserve(working_directory, f"auth required\nplaintext enable\npwdfile {working_directory / 'users'}") as (
        address,
        _,
    ):
        step = rm.r_function("base::rowSums", server=f"rserve://ann:s3cret%2F@{address}")
        rows, report = through(step, {"x": [1]})
        assert rows["rowSums"].to_list() == [1]
        assert "s3cret" not in f"{step!r} {report!r}"
        for login, message in [("", "needs a login"), ("ann:s3cret@", "refused the user"), ("ann:s3cret/@", "%2F")]:
            with pytest.raises(rm.RowmillError, match=message) as caught:
                through(rm.r_function("identity", server=f"rserve://{login}{address}"), {"x": [1]})
            assert "s3cret" not in str(caught.value)
