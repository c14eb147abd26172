"""rowmill inside another program: its environment, signals, garbage collector, exit, threads, forks and terminal."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from textwrap import dedent

import pytest

import rowmill as rm
from rowmill.cli import main
from rowmill.storage.streaming import memory_budget

BUDGET_VARIABLE = "POLARS_OOC_MEMORY_BUDGET_MB"
CONTROL_CHARACTERS = "\x1b[2J\x9b\r\u202e"


def run_host(source):
    """Returns the exit code and the lines of standard output."""
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", dedent(source)]
    result = subprocess.run(command, stdout=subprocess.PIPE, text=True, timeout=120)
    return result.returncode, result.stdout.splitlines()


@pytest.mark.parametrize("host_value", [None, "12345"])
def test_overlapping_budgets_keep_the_lowest_and_restore_the_environment(monkeypatch, host_value):
    monkeypatch.delenv(BUDGET_VARIABLE, raising=False)
    if host_value:
        monkeypatch.setenv(BUDGET_VARIABLE, host_value)
    with ExitStack() as first_push, ExitStack() as second_push:
        first_push.enter_context(memory_budget(100))
        lowest_budget = os.environ[BUDGET_VARIABLE]
        second_push.enter_context(memory_budget(100_000))
        assert os.environ[BUDGET_VARIABLE] == lowest_budget
        first_push.close()
        assert int(os.environ[BUDGET_VARIABLE]) >= 100_000
    assert os.environ.get(BUDGET_VARIABLE) == host_value


def test_main_leaves_the_process_as_it_was(working_directory, monkeypatch):
    monkeypatch.delenv("_RJEM_MALLOC_CONF", raising=False)
    monkeypatch.delenv("ARROW_DEFAULT_MEMORY_POOL", raising=False)
    Path("in.csv").write_text('id\n"a"\n')
    source = """
        import atexit, gc, os, resource, signal, sys

        resource.setrlimit(resource.RLIMIT_AS, (50 << 30, resource.getrlimit(resource.RLIMIT_AS)[1]))
        calls = []
        gc.disable = gc.freeze = signal.siginterrupt = lambda *_: calls.append("changed")
        atexit.register(print, "exit handler ran")

        import rowmill as rm
        from rowmill import cli

        sys.argv = ["rowmill", "copy", "in.csv", "-o", "out.parquet", "-q"]
        print(cli.main(), rm.Pusher().always(rm.sort("id"), "sorted.csv").push("in.csv").rows)
        import pyarrow

        print(pyarrow.default_memory_pool().backend_name)
        print(calls, os.environ.keys() & {"_RJEM_MALLOC_CONF", "ARROW_DEFAULT_MEMORY_POOL"})
        sys.exit(5)
    """
    assert run_host(source) == (5, ["0 1", "system", "[] set()", "exit handler ran"])


def test_main_runs_on_any_thread(working_directory):
    Path("in.csv").write_text("id\na\n")
    with ThreadPoolExecutor(1) as executor:
        assert executor.submit(main, ["copy", "in.csv", "-o", "out.csv"]).result() == 0


def test_forked_child_neither_holds_nor_releases_the_state_lock(working_directory):
    source = """
        import os
        import rowmill as rm
        from rowmill.storage import disk

        def try_push():
            try:
                return rm.Pusher().always(rm.changes("state", key="id")).push([{"id": 1}]).rows
            except rm.StateError:
                return "locked"

        read_end, write_end = os.pipe()

        def fork_child(row):
            if (pid := os.fork()) == 0:
                for descriptor in held_descriptors:
                    disk.release_lock(descriptor)
                os._exit(0)
            os.waitpid(pid, 0)
            print(try_push(), flush=True)
            if os.fork() == 0:  # It lives until its parent ends.
                os.close(write_end)
                os._exit(len(os.read(read_end, 1)))
            return row

        def note_locks(row):
            held_descriptors.extend(disk._lock_descriptors)
            return row

        held_descriptors = []
        steps = rm.changes("state", key="id"), rm.map_rows(note_locks), rm.map_rows(fork_child)
        rm.Pusher().always(*steps).push([{"id": 1}])
        print(try_push())
    """
    assert run_host(source) == (0, ["locked", "1"])


@pytest.mark.parametrize(
    "first_use",
    [
        "rm.Pusher().always(rm.collect()).push([{'id': 1}])",
        pytest.param(
            "pl.DataFrame({'id': [2, 1]}).sort('id')",
            marks=pytest.mark.skipif(sys.platform != "linux", reason="reads the names of threads from /proc"),
        ),
    ],
)
def test_job_in_a_child_forked_after_polars_has_run_is_refused(first_use):
    source = f"""
        import os, signal
        import polars as pl
        import rowmill as rm

        {first_use}
        if os.fork() == 0:
            signal.alarm(60)
            try:
                rm.Pusher().always(rm.collect()).push([{{"id": 1}}])
            except rm.JobError as error:
                print("spawn" in str(error), flush=True)
            os._exit(0)
        os.wait()
    """
    assert run_host(source) == (0, ["True"])


def test_forked_child_leaves_the_map_reduce_workers_of_its_parent():
    source = """
        import os, signal, sys
        import rowmill as rm

        with rm.MapReduce(1) as pool:
            worker_pid = pool.run(lambda _: os.getpid(), max, 0, [1])
            if (child_pid := os.fork()) == 0:
                signal.alarm(60)
                try:
                    pool.run(abs, max, 0, [1])
                except rm.JobError:
                    sys.exit(3)
            print(os.waitstatus_to_exitcode(os.waitpid(child_pid, 0)[1]))
            print(pool.run(lambda _: os.getpid(), max, 0, [1]) == worker_pid)
    """
    assert run_host(source) == (0, ["3", "True"])


def test_control_characters_are_escaped_in_notices_errors_and_peek(working_directory, capsys, caplog):
    def fail_with_value(row):
        raise ValueError(row["text"])

    rows = [{"id": 1, "text": f"a{CONTROL_CHARACTERS}b"}]
    with pytest.raises(rm.BadRowError) as raised:
        rm.Pusher().always(rm.map_rows(fail_with_value)).push(rows)
    changes = rm.changes("state", key="id")
    rm.Pusher().always(changes, rm.peek()).push(rows)
    rm.Pusher().always(changes).push([{**rows[0], f"a{CONTROL_CHARACTERS}b": 1}])
    peeked = capsys.readouterr().err
    assert main(["keys", "state"]) == 0
    assert main(["copy", f"a{CONTROL_CHARACTERS}b.csv"]) != 0
    listed, command_error = capsys.readouterr()
    for text in (str(raised.value), caplog.text, peeked, listed, command_error):
        assert r"\x1b[2J" in text
        assert set(text).isdisjoint("\x1b\x9b\r\u202e")
