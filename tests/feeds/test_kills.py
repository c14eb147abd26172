"""SIGKILL at the durable operations of `changes`, `rollback` and `prune`. KILL_STRIDE=1 kills at each of them."""

import itertools
import os
import shutil
from pathlib import Path

import pytest

import rowmill as rm
from rowmill.cli import main
from tests.crash import command, killed_at_operation
from tests.helpers import save

pytestmark = [pytest.mark.usefixtures("working_directory"), pytest.mark.slow]
CHANGES = ["changes", "--key", "id", "--state", "work/state", "-o", "work/out", "-q"]
COMMANDS = {
    "new_version": [*CHANGES, "4.csv", "--delivery", "4"],
    "correction": [*CHANGES, "4.csv", "--delivery", "3"],
    "rollback": ["rollback", "work/state", "--to", "1"],
    "prune": ["prune", "work/state", "--keep", "1"],
}
# The test of `changes` in tests/test_commit.py kills at every operation, so a sample is enough here.
STRIDE = int(os.environ.get("KILL_STRIDE", "4"))


def read_history():
    history = rm.History("work/state")
    versions = history.list_versions().drop("committed_at")
    rows = [sorted(history.read_as_of(number).collect().rows()) for number in versions["version"]]
    return versions.rows(), rows


def read_outputs():
    return {path.name: path.read_bytes() for path in Path("work/out").glob("*.csv")}


@pytest.mark.parametrize("arguments", COMMANDS.values(), ids=COMMANDS)
def test_kill_leaves_history_before_or_after_and_retry_completes_it(arguments):
    def reset():
        shutil.rmtree("work")
        shutil.copytree("before", "work")

    for day in range(1, 5):
        save(f"{day}.csv", "id,price\n" + "".join(f"{key},{day * (key % 3 == 0)}\n" for key in range(day, day + 30)))
    for day in "123":
        assert main([*CHANGES, f"{day}.csv", "--delivery", day]) == 0
    shutil.copytree("work", "before")
    before = read_history()
    assert main(arguments) == 0
    after = read_history()
    outputs = read_outputs()
    kill_count = 0
    for operation_number in itertools.count(1, STRIDE):
        reset()
        if not killed_at_operation(command(*arguments), operation_number):
            break
        kill_count += 1
        assert read_history() in (before, after), operation_number
        assert main(arguments) == 0
        assert (read_history(), read_outputs()) == (after, outputs), operation_number
    print(f"{kill_count} kills")
    assert kill_count >= 8 // STRIDE
