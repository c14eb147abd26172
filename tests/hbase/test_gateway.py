"""Gateways that die, hang, forget their scanners, or speak another dialect."""

import itertools
import signal
import socket
import subprocess
import sys
import threading
import time

import polars as pl
import pytest

import rowmill as rm
from rowmill.errors import InputError, JobError, OutputError
from services.server import HOST
from tests.hbase.fixtures import LEASE_SECONDS, Table, own_gateway
from tests.hbase.test_input import blocks, read
from tests.hbase.test_output import write

KEYS = [f"{number:05}" for number in range(12_000)]


@pytest.fixture(scope="module")
def long_table(hbase):
    return Table(hbase).create().put({key: {"d:x": key} for key in KEYS})


def keys_of(some_blocks):
    return [key for block in some_blocks for key in block.read().rows["x"]]


def test_a_scan_outlasts_its_lease(hbase, long_table):
    lost_before = hbase.log.read_text().count("missing scanner")
    pending = blocks(rm.read(long_table.url, names="x"), 1000)
    first = next(pending)
    time.sleep(LEASE_SECONDS + 1)
    assert keys_of([first, *pending]) == KEYS
    assert hbase.log.read_text().count("missing scanner") > lost_before


def test_reading_and_writing_outlast_a_killed_gateway(hbase, long_table, hbase_table):
    with own_gateway(hbase) as port:
        restart = threading.Thread(target=hbase.start_gateway, args=[port])
        calls = itertools.count()

        def kill_once(rows):
            if next(calls) == 3:
                hbase.kill_gateway(port)
                restart.start()
            return rows

        rows = rm.collect()
        job = rm.Pusher(batch_rows=500).always(rm.map_batches(kill_once), rows, rm.write(hbase_table.url_at(port)))
        job.push(rm.read(long_table.url_at(port), names="x"))
        restart.join()
    assert rows.frame["_key"].to_list() == KEYS
    assert hbase_table.rows() == long_table.rows()


def test_a_gateway_that_hangs_or_stays_away_ends_the_job(hbase, long_table, hbase_table):
    with own_gateway(hbase) as port:
        gateway = hbase.processes[-1]
        read(rm.read(long_table.url_at(port), names="x"), limit=1)
        hbase_table.create()

        def frames():
            for number in range(100_000):
                if number == 50_000:
                    gateway.send_signal(signal.SIGSTOP)
                yield {"_key": "r", "x": number}

        pending = list(blocks(rm.read(long_table.url_at(port), settings={"retry_seconds": "0.3"})))
        with pytest.raises(OutputError, match=r"no answer in 2 s.*timeout_seconds"):
            write(frames(), hbase_table.url_at(port), {"batch_rows": 1000}, settings={"timeout_seconds": 2})
        hbase.kill_gateway(port)
        with pytest.raises(InputError, match="Lost the connection"):
            keys_of(pending)


def test_a_framed_compact_gateway(hbase, hbase_table, working_directory):
    rows = pl.DataFrame({"_key": KEYS[:41], "x": ["x" * 200_000] * 39 + ["y" * 2_090_000, "z" * (2 << 20)]})
    settings = {"transport": "framed", "protocol": "compact"}
    with own_gateway(hbase, "--framed", "--compact") as port:
        url = hbase_table.url_at(port)
        assert write(rows, url, {"rejects": "rejects.csv"}, settings=settings).rejects == 1
        assert "larger than a frame" in (working_directory / "rejects.csv").read_text()
        assert read(rm.read(url, settings=settings)).equals(rows[:40])
        for wrong in ({}, {"transport": "framed"}, {"protocol": "compact"}):
            with pytest.raises(InputError, match="--framed there needs transport=framed"):
                read(rm.read(url, settings=wrong | {"timeout_seconds": 1}))


@pytest.mark.parametrize("wrong", [{"transport": "framed"}, {"protocol": "compact"}])
def test_settings_that_are_not_those_of_a_plain_gateway(long_table, wrong):
    with pytest.raises(InputError, match="are the gateway's"):
        read(rm.read(long_table.url, settings=wrong | {"timeout_seconds": 1}))


def test_no_server_is_one_line_on_the_terminal(working_directory):
    (working_directory / "in.csv").write_text("id\n1\n")
    with socket.socket() as ours:
        ours.bind((HOST, 0))
        url = f"hbase://{HOST}:{ours.getsockname()[1]}/table"
        command = [sys.executable, "-m", "rowmill", "copy", "in.csv", "-o", url, "--key", "id"]
        done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode
    (line,) = done.stderr.splitlines()
    assert f"Cannot connect to {url}" in line


@pytest.mark.parametrize(
    "url",
    [
        "hbase://",
        "hbase:///table",
        "hbase://127.0.0.1",
        "hbase://127.0.0.1:port/table",
        "hbase://127.0.0.1/a/b",
        "hbase://127.0.0.1/table?password=secret",
        "hbase://user:secret@127.0.0.1/table",
        "hbase://user:secret/@127.0.0.1/table",
    ],
)
def test_bad_addresses(url):
    for make in (rm.read, rm.write):
        with pytest.raises(JobError, match="hbase://host:port/table") as caught:
            make(url)
        assert "secret" not in str(caught.value)


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        *((rm.read, {name: value}, f"{name}= does not apply") for name, value in [("sep", ";"), ("header", False)]),
        *((rm.read, {name: value}, f"{name}= does not apply") for name, value in [("skip", 1), ("follow", True)]),
        *((rm.write, {name: value}, f"{name}= does not apply") for name, value in [("sep", ";"), ("format", "csv")]),
        (rm.write, {"replace": True}, "replace= does not apply"),
        (rm.read, {"settings": {"transprt": "framed"}}, "Did you mean 'transport'"),
        (rm.read, {"settings": {"transport": "http"}}, "Unknown transport"),
        (rm.read, {"settings": {"timeout_seconds": "soon"}}, "is a number"),
        (rm.write, {"settings": {"family": "a:b"}}, "cannot name a column family"),
    ],
)
def test_options_that_do_not_apply(make, options, message):
    with pytest.raises(JobError, match=message):
        make("hbase://127.0.0.1/table", **options)
