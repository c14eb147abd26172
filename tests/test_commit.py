"""After a crash or a full disk at any moment, the same command again gives one clean run's files and state."""

import itertools
import json
import random
import shutil
import subprocess
import sys
from pathlib import Path

import polars as pl
import pytest

import rowmill as rm
from rowmill.cli import main
from tests.crash import command, killed_after, killed_at_operation
from tests.helpers import snapshot

pytestmark = pytest.mark.usefixtures("working_directory")


def changes(delivery):
    return [
        "changes",
        delivery,
        "--key",
        "k",
        "--state",
        "work/state",
        "-o",
        "work/out",
        "--rejects",
        "work/bad.csv",
        "-q",
    ]


def result():
    """All files, with the file times taken out of the manifests, and Arrow files as rows: their buffers vary."""
    files = snapshot("work")
    files |= {
        name: pl.read_ipc(data).to_dict(as_series=False) for name, data in files.items() if name.endswith(".arrow")
    }
    for name in [name for name in files if name.endswith("manifest.json")]:
        manifest = json.loads(files[name])
        content = manifest["content"]
        # These are random, or the time of the run.
        del content["state_id"]
        for version in content["versions"]:
            del version["token"], version["committed_at"]
        files[name] = content, manifest["commit"], list(manifest["files"])
    return files


def prepare(rows, is_first=False):
    """Writes two deliveries. Returns how to go back to before the second, and what a clean run of it gives."""
    first = pl.DataFrame({"k": range(rows)}).with_columns(v=pl.format("a value for key {}", "k"))
    first.write_csv("1.csv")
    second = first.with_columns(pl.col("k") + rows // 10, v=pl.format("a value for key {}", pl.col("k") + rows // 10))
    second.with_columns(v=pl.when(pl.col("k") % 2 == 0).then(pl.lit("other")).otherwise("v")).write_csv("2.csv")
    Path("work").mkdir()
    assert is_first or main(changes("1.csv")) == 0
    shutil.copytree("work", "before")

    def reset():
        shutil.rmtree("work")
        shutil.copytree("before", "work")

    assert main(changes("2.csv")) == 0
    return reset, result()


@pytest.mark.slow
@pytest.mark.parametrize("is_first", [True, False])
def test_a_kill_at_each_stage_of_the_commit(is_first):
    reset, clean = prepare(200, is_first)
    for count in itertools.count(1):
        reset()
        was_killed = killed_at_operation(command(*changes("2.csv")), count)
        assert main(changes("2.csv")) == 0
        assert result() == clean, f"killed at operation {count}"
        if not was_killed:
            break
    assert count > 20


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_kills_at_random_moments(seed):
    reset, clean = prepare(60_000)
    reset()
    _, longest = killed_after(command(*changes("2.csv")), None)
    moments, kills = random.Random(seed), 0
    while kills < 25:
        reset()
        was_killed, ran = killed_after(command(*changes("2.csv")), moments.uniform(0, longest))
        kills, longest = kills + was_killed, longest if was_killed else ran
        assert main(changes("2.csv")) == 0
        assert result() == clean


FULL_DISK = """
import os, shutil
from pathlib import Path
import rowmill.cli.group; rowmill.cli.group.command_group()
from tests.helpers import snapshot
shutil.copytree("before", "work", dirs_exist_ok=True)
before, failures = snapshot("work"), 0
for free in range(0, 4 << 20, 24 << 10):
    status = os.statvfs("work")
    Path("work/filler").write_bytes(bytes(max(status.f_bavail * status.f_frsize - free, 0)))
    code = rowmill.cli.main({arguments!r})
    Path("work/filler").unlink()
    if code == 0:
        break
    assert code == 1 and snapshot("work") == before, free
    failures += 1
assert code == 0 and failures > 5, failures
shutil.copytree("work", "after")
"""


def test_a_full_disk_gives_a_clear_error_and_leaves_everything_as_it_was():
    _, clean = prepare(5000)
    mount = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=4m tmpfs work && exec "$@"', "sh"]
    if not shutil.which("unshare") or subprocess.run([*mount, "true"], capture_output=True).returncode:
        pytest.skip("this system does not let a test mount a small disk of its own")
    program = f"import sys; sys.path.insert(0, {str(Path(__file__).parent.parent)!r})" + FULL_DISK.format(
        arguments=changes("2.csv")
    )
    done = subprocess.run([*mount, sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert all("Cannot write" in line and "No space left" in line for line in done.stderr.splitlines()), done.stderr
    shutil.rmtree("work")
    Path("after").rename("work")
    assert result() == clean


@pytest.mark.parametrize("name", ["out.parquet", "out.arrow", "out.csv.gz", "out.jsonl"])
def test_every_format_reports_a_full_disk(name):
    Path(name).symlink_to("/dev/full")
    if not Path(name).exists():
        pytest.skip("this system has no /dev/full")
    with pytest.raises(rm.OutputError, match=f"Cannot write {name}.*No space left"):
        rm.Pusher().always(name).push(pl.DataFrame({"n": range(500_000)}))
