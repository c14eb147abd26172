"""`killed_at_operation` for hundreds of runs: each is forked from a process that has already imported rowmill."""

import json
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from tests.crash import _AT_OPERATION

# It must run nothing of Polars itself, or its children would hang.
_PARENT = """
import json, os, signal, sys, adbc_driver_manager.dbapi
import rowmill.cli.group; rowmill.cli.group.command_group()
for line in sys.stdin:
    folder, source = json.loads(line)
    if (child := os.fork()) == 0:
        signal.alarm(120)
        os.chdir(folder)
        try:
            exec(source, {})
        except SystemExit as end:
            os._exit(end.code)
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
"""


@contextmanager
def forking_killer():
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", _PARENT]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as parent:

        def killed_at_operation(program, count):
            source = _AT_OPERATION.format(count=count) + program
            print(json.dumps([str(Path.cwd()), source]), file=parent.stdin, flush=True)
            status = int(parent.stdout.readline())
            assert status in (0, -signal.SIGKILL)
            return status != 0

        yield killed_at_operation
