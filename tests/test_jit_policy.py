import os
import subprocess
import sys

import pytest

PROGRAM = """
import sys, rowmill as rm
rm.Pusher().always(rm.KeyMap(key="k").put(), "out.csv").push("in.csv")
print("llvmlite" in sys.modules)
"""


def run_with_policy(directory, policy):
    (directory / "in.csv").write_text('k\n"a,b"\nc\n')
    environment = os.environ | {"ROWMILL_JIT": policy}
    command = [sys.executable, "-c", PROGRAM]
    return subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True)


@pytest.mark.parametrize(("policy", "loads_kernels"), [("auto", False), ("never", False), ("always", True)])
def test_policy_decides_whether_a_small_job_loads_kernels(tmp_path, policy, loads_kernels):
    assert run_with_policy(tmp_path, policy).stdout == f"{loads_kernels}\n"
    assert (tmp_path / "out.csv").read_text() == (tmp_path / "in.csv").read_text()


def test_unknown_policy_is_refused(tmp_path):
    assert "JobError: Unknown ROWMILL_JIT" in run_with_policy(tmp_path, "off").stderr
