"""A job on a cluster gives what the interpreter, or the local runner, gives."""

import datetime
import os
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from polars.testing import assert_frame_equal

import rowmill as rm
from tests import test_random_jobs as random_jobs
from tests.helpers import save, snapshot
from tests.streams import test_random_jobs as random_streams

pytestmark = pytest.mark.usefixtures("working_directory")
ROWS = st.lists(random_jobs.row, min_size=4, max_size=14)


def feed(rows, seed=0):
    rng = np.random.default_rng(seed)
    numbers = pl.DataFrame({"id": np.arange(rows), "kind": rng.integers(0, 7, rows), "v": rng.integers(0, 99, rows)})
    return numbers.with_columns(text=pl.format("{} {}", pl.lit("some words that make the row wide " * 6), "id"))


def published(folder):
    return {Path(path).name: data for path, data in snapshot(folder).items() if "/." not in path}


@pytest.mark.usefixtures("every_push_on_the_cluster")
@pytest.mark.parametrize("kind", random_jobs.JOBS)
@given(data=st.data(), rows=ROWS, batch_rows=st.sampled_from([7, None, 2]))
@settings(max_examples=12)
def test_a_random_job_equals_the_interpreter(tmp_path_factory, kind, data, rows, batch_rows):
    check = random_jobs.test_a_random_job_equals_the_interpreter.hypothesis.inner_test
    check(tmp_path_factory, kind, batch_rows, None, data, rows, rows[-2:])


@pytest.mark.usefixtures("every_push_on_the_cluster")
@pytest.mark.parametrize(
    "test",
    [
        random_streams.test_a_stream_with_restarts_and_interruptions,
        random_streams.test_a_job_on_a_file_that_is_killed_and_goes_on,
    ],
)
@given(data=st.data(), rows=ROWS)
@settings(max_examples=5)
def test_a_random_job_with_a_checkpoint(test, data, rows):
    test.hypothesis.inner_test("mixed", data, rows, 7)


@pytest.mark.parametrize("shares_folders", [True, False])
def test_changes_gives_the_same_and_the_driver_gets_only_keys_and_changed_rows(cluster, request, shares_folders):
    if not shares_folders:
        request.getfixturevalue("nothing_shared")
    first = feed(60_000)
    changed = first.with_columns(v=pl.when(pl.col("id") % 100 == 0).then(-1).otherwise("v"))
    first.write_csv("first.csv")
    pl.concat([changed[300:], feed(60_100)[60_000:]]).write_csv("second.csv")
    for place, on in {"local": None, "spread": cluster.address}.items():
        job = (
            rm.Pusher(rejects=f"{place}/bad.csv")
            .only_if(pl.col("kind") == "3", pl.col("v").alias("w"))
            .always(rm.changes(f"{place}/.state", "id", deleted=f"{place}/gone.csv", old=True), rm.row_number())
            .only_if(pl.col("_change") == "same", rm.stop())
            .only_if(pl.col("id") == "500", pl.col("text").cast(int).alias("fails"))
            .always(f"{place}/out.csv")
        )
        job.push("first.csv", cluster=on)
        report = job.push("second.csv", cluster=on)
    assert published("spread") == {
        name: data.replace(b"local/", b"spread/") for name, data in published("local").items()
    }
    assert rm.KeyMap("spread/.state").frame.sort("id").equals(rm.KeyMap("local/.state").frame.sort("id"))
    assert (report.rejects, report.outputs["spread/gone.csv"]) == (1, 300)
    assert (report.driver_bytes < Path("second.csv").stat().st_size / 2) == shares_folders


def test_a_key_map_sends_the_driver_only_its_own_columns(cluster):
    feed(60_000).write_csv("in.csv")
    counts = rm.KeyMap("counts", "v", "n")
    job = rm.Pusher().always("out/{kind}.csv", counts.add(1), counts.get()).only_if(pl.col("n") == 1, "firsts.csv")
    report = job.push("in.csv", cluster=cluster.client)
    assert pl.read_csv("firsts.csv").drop("n").equals(feed(60_000).unique("v", keep="first", maintain_order=True))
    assert dict(counts.frame.rows()) == dict(feed(60_000)["v"].cast(str).value_counts().rows())
    assert pl.read_csv("out/*.csv").sort("id").equals(feed(60_000))
    assert report.driver_bytes < Path("in.csv").stat().st_size / 3


@pytest.mark.parametrize("name", ["{kind}.csv.gz", "{kind}/{v}.jsonl", "{kind}.parquet"])
def test_workers_write_the_files_of_a_split_output(cluster, name):
    feed(40_000).write_csv("in.csv")
    reports = [
        rm.Pusher().always(f"{place}/{name}").push("in.csv", cluster=on)
        for place, on in {"local": None, "spread": cluster.client}.items()
    ]
    files = [sorted(path.relative_to(top) for path in Path(top).rglob("[!.]*.*")) for top in ("local", "spread")]
    files = [[path for path in paths if not str(path).startswith(".")] for paths in files]
    assert files[0] == files[1]
    read = {".gz": pl.read_csv, ".jsonl": Path.read_bytes, ".parquet": pl.read_parquet}[Path(name).suffix]
    for path in files[0]:
        ours, theirs = read("spread" / path), read("local" / path)
        assert ours == theirs if isinstance(ours, bytes) else ours.equals(theirs)
    assert reports[1].driver_bytes < Path("in.csv").stat().st_size / 10
    assert not list(Path().rglob(".rowmill-cluster-*"))


def test_a_split_output_is_added_to_in_each_files_own_form(cluster):
    Path("out").mkdir()
    save("out/a.csv", "n;kind\n0;a")
    job = rm.Pusher().always(rm.write("out/{kind}.csv", append=True))
    job.push({"kind": ["a", "b", "a"], "n": [1, 2, 3]}, cluster=cluster.client)
    assert published("out") == {"a.csv": b"n;kind\n0;a\n1;a\n3;a\n", "b.csv": b"kind,n\nb,2\n"}


FOLDED = {
    "rows": pl.len(),
    "total": pl.col("small").sum(),
    "mean": (pl.col("x") * 2).mean(),
    "share": (pl.col("x") > 0.5).mean(),
    "known": pl.col("x").count(),
    "lowest": pl.col("x").min(),
    "latest": pl.col("day").max(),
    "first": pl.col("x").first(),
    "last": pl.col("word").last(),
}
WHOLE = {"median": pl.col("x").median(), "words": pl.col("word").n_unique(), "all": pl.col("small").implode()}


@pytest.mark.parametrize(
    ("by", "expressions", "shuffles"),
    [
        ("few", FOLDED, False),
        (None, FOLDED, False),
        (None, {"rows": pl.len()}, False),
        (None, WHOLE, False),
        ("few", WHOLE, False),
        (("many", "word"), FOLDED, True),
        ("many", WHOLE, True),
        (("many", "x"), {}, True),
    ],
)
def test_aggregates(cluster, monkeypatch, by, expressions, shuffles):
    rng, size = np.random.default_rng(1), 30_000
    rows = pl.DataFrame(
        {
            "few": pl.Series(rng.integers(0, 5, size)).replace(4, None),
            "many": rng.integers(0, 9000, size),
            "small": rng.integers(2**30, 2**31, size, np.int32),
            "x": pl.Series(rng.random(size).round(1)).replace(0.3, None),
            "word": pl.Series(rng.choice(["a", "b", "c"], size), dtype=pl.Categorical),
            "day": pl.Series(rng.integers(0, 999, size, np.int32)).cast(pl.Date),
        }
    )
    monkeypatch.setattr("rowmill.steps.aggregate_spread.MANY_ROWS", 1000 if shuffles else size)
    ours, theirs = rm.collect(), rm.collect()
    rm.Pusher().always(rm.aggregate(theirs, by, **expressions)).push(rows)
    with cluster.tasks_run() as tasks:
        report = rm.Pusher().always(rm.aggregate(ours, by, **expressions)).push(rows, cluster=cluster.client)
    assert_frame_equal(ours.frame, theirs.frame, rel_tol=1e-12, categorical_as_str=True)
    assert any("shuffle" in name for name in tasks) == shuffles
    assert list(report.outputs.values()) == [theirs.frame.height]


@pytest.mark.parametrize("by", ["kind", None])
def test_aggregates_of_no_rows_of_nulls_and_with_a_checkpoint(cluster, by):
    pl.DataFrame({"kind": ["a", "b", "a"], "x": [None, float("nan"), None]}).write_parquet("in.parquet")
    for limit in (0, 1, None):
        found = [rm.collect(), rm.collect()]
        for out, options in zip(found, [{}, {"cluster": cluster.client, "checkpoint": "checkpoint"}], strict=True):
            step = rm.aggregate(out, by, n=pl.len(), **{how: getattr(pl, how)("x") for how in ("mean", "sum", "max")})
            rm.Pusher(limit=limit).always(step).push("in.parquet", **options)
        assert_frame_equal(found[1].frame, found[0].frame)


def test_few_groups_leave_the_rows_on_the_workers(cluster):
    feed(60_000).write_csv("in.csv")
    step = rm.aggregate("out.csv", "kind", mean=pl.col("v").cast(int).mean())
    assert rm.Pusher().always(step).push("in.csv", cluster=cluster.client).driver_bytes < 200_000
    expected = feed(60_000).group_by("kind", maintain_order=True).agg(mean=pl.col("v").mean())
    assert_frame_equal(pl.read_csv("out.csv"), expected)


@pytest.mark.parametrize("returns", [None, {"pid": int, "day": datetime.date}])
def test_python_functions_run_on_both_workers_and_their_bad_rows_keep_their_text(cluster, returns):
    def note(row):
        return {"pid": os.getpid(), "day": datetime.date.fromordinal(1 // (row["id"] != "31234"))}

    feed(40_000).write_csv("in.csv")
    out, bad = rm.collect(), rm.collect()
    job = rm.Pusher(rejects=bad).always(rm.map_rows(note, returns, keep=True), out)
    job.push("in.csv", cluster=cluster.client)
    assert out.frame["id"].to_list() == [str(n) for n in range(40_000) if n != 31234]
    assert set(out.frame["pid"][1000:]) == set(cluster.worker_pids())
    assert bad.frame["record", "text"].rows() == [(31235, Path("in.csv").read_text().splitlines()[31235])]
    with pytest.raises(rm.BadRowError, match=r"(?s)in.csv, record 31235.*ZeroDivisionError.*fromordinal"):
        rm.Pusher().always(rm.map_rows(note, returns)).push("in.csv", cluster=cluster.client)


def test_the_modules_beside_a_script_travel_with_it_as_they_are_now(cluster):
    save("in.csv", "n\n1\n")
    step = "rm.map_rows(helper.scale, {'n': int})"
    save(
        "job.py",
        f"import helper, rowmill as rm\nrm.Pusher().always({step}, '-').push('in.csv', cluster={cluster.address!r})",
    )
    save("helper.py", "FACTOR = 20\ndef scale(row):\n    return {'n': int(row['n']) * FACTOR}")
    done = subprocess.run([sys.executable, "job.py"], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("n\n20\n", "")


def test_a_limit_a_sample_a_join_and_sinks_that_stay_in_the_driver(cluster):
    class Counter(rm.Writer):
        def start(self, schema):
            self.file, self.rows = Path(os.devnull).open(), 0  # noqa: SIM115

        def write(self, rows):
            self.rows += rows.height

        def commit(self, delivery):
            self.file.close()

    feed(30_000).write_csv("in.csv")
    names = pl.DataFrame({"kind": ["1", "2", "2"], "name": ["one", "two", "deux"]})
    results = []
    for on in (None, cluster.client):
        shutil.rmtree("out", ignore_errors=True)
        job = rm.Pusher(limit=9000, sample=0.5).always(rm.source_file(), "out/all.json", rm.join(names, "kind"))
        job = job.always("out/all.json", rm.write("out/t.sqlite", table="t"), rm.write(counter := Counter()))
        report = job.push("in.csv", cluster=on)
        with closing(sqlite3.connect("out/t.sqlite")) as database:
            table = database.execute("SELECT * FROM t").fetchall()
        counts = [(step.rows_in, step.rows_out) for step in report.steps]
        results.append((Path("out/all.json").read_bytes(), table, counter.rows, report.rows, counts))
    assert results[0] == results[1]


def test_workers_fetch_their_own_ranges_of_objects(cluster, bucket):
    rows = feed(20_000)
    address = bucket.put("feed.csv", data := rows.write_csv().encode())
    source = rm.read(address, settings=bucket.settings)
    report = rm.Pusher().always("out/{kind}.parquet").push(source, cluster=cluster.client)
    assert pl.read_parquet("out/*.parquet").cast(rows.schema).sort("id").equals(rows)
    assert report.driver_bytes < len(data) / 10


def test_the_command_takes_a_schedulers_address(cluster):
    save("in.csv", "n\n1\n2\n")
    command = [sys.executable, "-m", "rowmill", "copy", "in.csv", "-o", "out.jsonl", "--cluster", cluster.address]
    with cluster.tasks_run() as tasks:
        subprocess.run(command, check=True)
    assert Path("out.jsonl").read_text() == '{"n":"1"}\n{"n":"2"}\n'
    assert tasks
