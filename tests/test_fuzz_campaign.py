"""The fuzzer itself, on targets with known defects."""

import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parent.parent
PROGRAM = """
import os, sys, types
from pathlib import Path
from fuzz.campaign import run_campaign

def check(data, directory):
    if b"defect" in data:
        {defect}

sys.modules["fuzz.planted"] = types.SimpleNamespace(SEEDS=[b"a"], WORDS=[b"defect"], check=check)
run_campaign("planted", Path(sys.argv[1]), Path(sys.argv[2]), 1)
"""


@pytest.mark.parametrize(
    ("defect", "expected_exit_code", "finding_pattern"),
    [("raise IndexError", 0, "IndexError-*[0-9]"), ("os._exit(9)", 9, "crash")],
)
def test_campaign_saves_input_that_triggers_defect(tmp_path_factory, defect, expected_exit_code, finding_pattern):
    corpus_directory = tmp_path_factory.mktemp("corpus")
    findings_directory = tmp_path_factory.mktemp("findings")
    command = [sys.executable, "-c", PROGRAM.format(defect=defect), corpus_directory, findings_directory]
    assert subprocess.run(command, cwd=ROOT).returncode == expected_exit_code
    (finding_path,) = findings_directory.glob(finding_pattern)
    assert b"defect" in finding_path.read_bytes()
