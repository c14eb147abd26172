import shutil
import subprocess
import sys
from pathlib import Path

import polars as pl

from tests.helpers import snapshot

EXAMPLE = Path(__file__).parents[2] / "examples" / "scored_airports"


def python(*arguments):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout + done.stderr


def test_the_whole_job_gives_the_same_in_python_and_in_toml(working_directory):
    python(EXAMPLE / "prepare.py")
    python(EXAMPLE / "job.py")
    review, accepted = pl.read_csv("out/review.csv"), pl.read_parquet("out/accepted.parquet")
    assert review["score"].min() > 0.9 >= accepted["score"].max()
    assert "KSFO" in review["icao"]
    files = {name: data for name, data in snapshot("out").items() if name.endswith(".csv")}

    shutil.rmtree("state")
    shutil.rmtree("out")
    toml = ["-m", "rowmill", "run", EXAMPLE / "job.toml"]
    python(*toml)
    assert files.items() <= snapshot("out").items()
    assert pl.read_parquet("out/accepted.parquet").equals(accepted)
    assert "already applied" in python(*toml)

    Path("today/airports.part1.csv.gz").touch()  # A second download is the same delivery.
    assert "already applied" in python(*toml)
    assert files.items() <= snapshot("out").items()

    python(*toml, "--force")  # A new delivery, in which nothing changed.
    assert Path("out/review.csv").read_text() == ",".join(review.columns) + "\n"
    assert pl.read_parquet("out/accepted.parquet").columns == accepted.columns
