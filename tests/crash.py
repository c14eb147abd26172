"""Kills a Python program with SIGKILL, at a chosen durable operation or after a chosen time."""

import signal
import subprocess
import sys
import time

_AT_OPERATION = """
import os, signal, sys
_left = [{count}]
def _step():
    _left[0] -= 1
    if _left[0] == 0:
        os.kill(os.getpid(), signal.SIGKILL)
sys.addaudithook(lambda event, _: _step() if event in ("os.rename", "os.remove", "os.rmdir") else None)
_fsync = os.fsync
os.fsync = lambda descriptor: (_step(), _fsync(descriptor))
"""


def command(*arguments):
    """A program that runs the rowmill command."""
    return f"import sys, rowmill.cli; sys.exit(rowmill.cli.main({[str(argument) for argument in arguments]!r}))"


def killed_at_operation(program, count, cwd=None):
    """Kills the program just before its count-th fsync, rename or removal. False if it ended before that."""
    source = "import rowmill\n" + _AT_OPERATION.format(count=count) + program
    done = subprocess.run([sys.executable, "-c", source], cwd=cwd, capture_output=True, text=True)
    assert done.returncode in (0, -signal.SIGKILL), done.stderr
    return done.returncode != 0


def killed_after(program, seconds, cwd=None):
    """Kills the program this long after its imports, or never for None. Returns whether it did, and the time run."""
    source = f"import rowmill.cli.group; rowmill.cli.group.command_group()\nprint(flush=True)\n{program}"
    with subprocess.Popen([sys.executable, "-c", source], cwd=cwd, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        start = time.perf_counter()
        try:
            process.wait(seconds)
        except subprocess.TimeoutExpired:
            process.kill()
    assert process.returncode in (0, -signal.SIGKILL)
    return process.returncode != 0, time.perf_counter() - start
