import gzip
import subprocess
import sys
from pathlib import Path

import polars as pl
import pytest

import rowmill as rm
from tests.helpers import save

EXAMPLES = Path(__file__).parent.parent / "examples"
pytestmark = pytest.mark.usefixtures("working_directory")


def run(example, *arguments):
    done = subprocess.run([sys.executable, EXAMPLES / example, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.slow
def test_demo():
    printed = run("demo.py")
    assert "1 new, 2 changed" in printed
    assert "Paris Roissy is changed (name)" in printed
    assert "Demo Field is new\n    near Brest" in printed
    assert "EGLC London City Airport is deleted" in printed
    assert "already applied as version 2" in printed
    assert "near.parquet has KSFO, LFPG, ZZZZ again" in printed
    assert "As of monday, LFPG is Charles de Gaulle" in printed
    assert "EGLC is back as London City Airport" in printed


def test_route_by_hash():
    save("monday.1.tsv.gz", gzip.compress(b"1\tnail\t2\tmon\n2\tbolt\t3\tmon\n"))
    save("tuesday.1.tsv.gz", gzip.compress(b"1\tnail\t2\ttue\n2\tbolt\t4\ttue\n"))
    save("tuesday.2.tsv.gz", gzip.compress(b"3\tnut\t1\ttue\n2\tbolt\t4\ttue\n"))
    for day in ("monday", "tuesday"):
        run("route_by_hash.py", f"{day}.*.tsv.gz", "state", "out")
    ids = {name: pl.read_csv(f"out/{name}.tsv", separator="\t")["id"].to_list() for name in ("new", "changed", "same")}
    assert ids == {"new": [3], "changed": [2], "same": [1, 2]}


def test_the_figures_of_the_export_import_bank(sample_data):
    applications = sample_data / "exim/applications-2010.csv"

    countries = rm.KeyMap(key="Country", value="rows")
    report = rm.Pusher().always(countries.add(1)).push(applications)
    assert (report.rows, len(countries), countries.lookup("Brazil")["rows"]) == (3743, 92, 88)

    rates, rate = rm.collect(), pl.col("Loan Interest Rate").str.strip_suffix("%").cast(pl.Float64)
    has_rate = pl.col("Loan Interest Rate").str.ends_with("%")
    rm.Pusher().only_if(has_rate, rm.aggregate(rates, rows=pl.len(), mean=rate.mean())).push(applications)
    assert rates.frame.row(0) == (50, pytest.approx(3.30088, abs=5e-6))

    brokered, programs = rm.collect(), rm.collect()
    rm.Pusher().always(
        rm.aggregate(brokered, "Brokered", rows=pl.len()), rm.aggregate(programs, "Program", rows=pl.len())
    ).push(applications)
    assert dict(brokered.frame.rows()) == {"Y": 2675, "N": 1068}
    assert sorted(programs.frame["rows"]) == [50, 232, 562, 2899]
