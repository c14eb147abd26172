"""What newcomers get wrong, in Python and on the command line, and what they are told."""

import inspect
import json
import pickle
import shlex
import subprocess
import sys
from pathlib import Path

import polars as pl
import pytest

import rowmill as rm
from rowmill.cli import main
from tests.helpers import save

pytestmark = pytest.mark.usefixtures("files")


@pytest.fixture
def files(working_directory):
    save("a.csv", "icao,lat,lon\nENGM,60.19,11.10\n")


@pytest.mark.parametrize(
    ("mistake", "advice"),
    [
        (lambda: rm.Pusher(reject="r.csv"), "Did you mean 'rejects'"),
        (lambda: rm.Pusher().push("a.csv", dryrun=True), "Did you mean 'dry_run'"),
        (lambda: rm.Pusher().push("a.csv", types={}), "It is an option of .*read"),
        (lambda: rm.Pusher().push("a.csv", dry_run="false"), "dry_run= is True or False"),
        (lambda: rm.Pusher.always(rm.stop()), "Make a Pusher first"),
        (lambda: rm.Pusher().only_if(pl.col("icao") == "x"), "To drop rows"),
        (lambda: rm.Pusher().always(lambda row: row), "map_rows"),
        (lambda: rm.Pusher().always(rm.stop), r"Call it: stop\("),
        (lambda: rm.Pusher().always(rm.read("a.csv")), "Give an input to push"),
        (lambda: rm.Pusher().push("a.cvs"), "Did you mean a.csv"),
        (lambda: rm.read("a.csv", delimiter=";"), "Did you mean 'sep'"),
        (lambda: rm.read("a.csv", header=0), "header= is True or False"),
        (lambda: rm.read("a.csv", sep=1), "sep= is text, not int"),
        (lambda: rm.changes("state"), "missing a required argument: 'key'"),
        (lambda: rm.changes("state", key=pl.col("a")), "key= is text or a list, not Expr"),
        (lambda: rm.sort(by="a"), "without a name"),
        (lambda: rm.KeyMap(keys="a"), "Did you mean 'key'"),
        (lambda: rm.Reference("a.csv", latlon=("lat", "lon")), "Reference.build"),
        (lambda: rm.Reference.build("a.csv", latlon="lat,lon"), r"Did you mean \['lat', 'lon'\]"),
        (lambda: rm.Reference.build("a.csv", LatLon=("lat", "lon")), "Did you mean 'latlon'"),
    ],
)
def test_in_python(mistake, advice):
    with pytest.raises(rm.RowmillError, match=advice):
        mistake()


def test_a_wrong_call_is_still_a_type_error_and_the_users_own_is_left_alone():
    with pytest.raises(TypeError):
        rm.read()
    with pytest.raises(TypeError, match="has no len") as raised:
        rm.Pusher().push(len(number) for number in [1])
    assert not isinstance(raised.value, rm.RowmillError)


def test_the_public_functions_keep_their_looks():
    assert pickle.loads(pickle.dumps(rm.read)) is rm.read
    assert "sep" in inspect.signature(rm.read).parameters
    assert "Args:" in rm.Pusher.push.__doc__


@pytest.mark.parametrize(
    ("line", "code", "advice"),
    [
        ("merge a.csv", 2, "The commands are changes, copy"),
        ("copy a.csv --delimiter ';'", 2, "Did you mean --sep?"),
        ("copy a.csv --ouput b.csv", 2, "Did you mean --output?"),
        ("knn a.csv a.csv --k 3", 2, "Did you mean -k?"),
        ("knn a.csv a.csv --latlon lat, lon", 2, "without spaces"),
        ("copy a.csv b.csv", 1, "write -o before it"),
        ("copy a.csv -o out", 2, "Give --output-format"),
        ("copy a.csv --rejects bad", 2, "--rejects: Cannot tell the format of 'bad'. Use an extension"),
        ("copy a.csv --follow", 2, "--follow does not apply"),
        ("copy a.csv -o b.db --table t --output-sep ';'", 2, "--output-sep does not apply"),
        ("copy a.csv --setting sasl.password=hunter2", 2, "Outputs take --output-setting"),
        ("copy a.csv --output-setting sasl.password=hunter2", 2, "Inputs take --setting"),
        ("copy a.csv --setting hunter2", 2, "NAME=VALUE"),
        ("keys a postgresql://me:hunter2@127.0.0.1/shop", 2, "too many arguments"),
        ("changes a.csv --key icao --state state -o new.csv", 2, "names the folder"),
        ("changes a.csv --key icao --state s3://bucket/state -o out", 2, "a folder on this machine"),
        ("index a.csv --on lat -o s3://bucket/index", 2, "a folder on this machine"),
        (f"knn a.csv {'x' * 300}.csv --on lat", 1, "x.csv"),
    ],
)
def test_on_the_command_line(line, code, advice, capsys):
    assert main(shlex.split(line)) == code
    out, err = capsys.readouterr()
    assert advice in err
    assert (out, err[:9], "hunter2" in err) == ("", "rowmill: ", False)
    assert [path.name for path in Path().iterdir()] == ["a.csv"]


def test_a_defect_keeps_its_traceback(monkeypatch, capsys):
    monkeypatch.setattr(rm.Pusher, "push", lambda *_, **__: 1 / 0)
    assert main(["copy", "a.csv", "-o", "b.csv", "--json"]) == 70
    out, err = capsys.readouterr()
    assert (json.loads(out)["error"]["type"], "Traceback" in err) == ("ZeroDivisionError", True)


def test_a_closed_standard_output_loses_no_rows():
    done = subprocess.run(["sh", "-c", '"$0" -m rowmill copy a.csv >&-', sys.executable], capture_output=True)
    assert (done.returncode, done.stderr) == (1, b"rowmill: Standard output is closed. Name a file with -o.\n")
