"""However a job is cut into commits and runs, it gives what the naive interpreter gives."""

import json
import tempfile
from pathlib import Path

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rowmill as rm
from rowmill.engine import follow
from rowmill.protocols import Kind, Operator, Step
from tests import test_random_jobs as random_jobs
from tests.interpreter import Interpreter
from tests.streams.log import Log

NAMES = ("first", "second", "last")
ROWS = st.lists(random_jobs.row, min_size=4, max_size=16)
BATCH_ROWS = st.sampled_from([1, 2, 5])


class Killed(BaseException):
    pass


class Kill(Step, Operator):
    """Ends the push at the first batch after a countdown. It has no field, so the job stays the same job."""

    kind = Kind.ORDERED

    def __init__(self, rows):
        self.left = rows

    def __str__(self):
        return "kill"

    def open(self, columns, run):
        return [self]

    def apply(self, rows, outlet):
        self.left -= rows.height
        if self.left < 0:
            raise Killed
        return rows


@pytest.fixture(autouse=True)
def _quickly(monkeypatch):
    monkeypatch.setattr("os.fsync", lambda descriptor: None)
    monkeypatch.setattr(follow, "_PAUSE_SECONDS", 0)


def job_in(folder, job, batch_rows):
    keymaps = {name: rm.KeyMap(folder / name, "k", "v") for name in ("m", "other")}
    rm.Pusher().always(*(one.put() for one in keymaps.values())).push([{"k": "a", "v": 1}])
    outputs = {name: rm.write(folder / f"{name}.jsonl") for name in NAMES}
    outputs["narrow"] = random_jobs.create_narrow_output(folder / "narrow.bin")
    return random_jobs.build(
        job, rm.Pusher(batch_rows=batch_rows, rejects=folder / "bad.jsonl"), keymaps, outputs
    ), keymaps


def check(folder, job, rows, keymaps):
    def lines(name):
        path = folder / f"{name}.jsonl"
        return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []

    expected = Interpreter(job, {name: {"a": 1} for name in keymaps})
    expected.push(rows)
    for name in NAMES:
        assert random_jobs.without_nulls(lines(name)) == random_jobs.without_nulls(expected.outputs[name]), name
    assert [line["record"] for line in lines("bad")] == expected.rejects
    assert {name: dict(keymap.frame.rows()) for name, keymap in keymaps.items()} == expected.maps
    return expected


@pytest.mark.slow
@pytest.mark.parametrize("kind", random_jobs.JOBS)
@given(data=st.data(), rows=ROWS, batch_rows=BATCH_ROWS)
@settings(max_examples=25)
def test_a_stream_with_restarts_and_interruptions(kind, data, rows, batch_rows):
    job = [rule for rule in data.draw(random_jobs.JOBS[kind]) if rule[1] != [("sort",)]] + [(None, [("write", "last")])]
    places = st.sets(st.integers(0, len(rows)), max_size=2)
    with tempfile.TemporaryDirectory() as name:
        pusher, keymaps = job_in(folder := Path(name), job, batch_rows)
        interruptions, read = data.draw(places), 0
        for end in sorted(data.draw(places) | {len(rows)}):
            log = Log(rows[:end], random_jobs.SCHEMA, interruptions=interruptions)
            read += pusher.push(log, checkpoint=folder / "checkpoint", commit_seconds=0).rows
        check(folder, job, rows, keymaps)
        assert read == len(rows)


@pytest.mark.slow
@pytest.mark.parametrize("kind", random_jobs.JOBS)
@given(data=st.data(), rows=ROWS, batch_rows=BATCH_ROWS)
@settings(max_examples=25)
def test_a_job_on_a_file_that_is_killed_and_goes_on(kind, data, rows, batch_rows):
    job = [*data.draw(random_jobs.JOBS[kind]), (None, [("write", "last")])]
    with tempfile.TemporaryDirectory() as name:
        pusher, keymaps = job_in(folder := Path(name), job, batch_rows)
        pl.DataFrame(rows, random_jobs.SCHEMA).write_parquet(folder / "in.parquet")
        for survived in [*sorted(data.draw(st.sets(st.integers(0, len(rows)), min_size=1, max_size=2))), 1000]:
            try:
                killing = pusher.always(Kill(survived))
                report = killing.push(folder / "in.parquet", checkpoint=folder / "checkpoint", commit_seconds=0)
                break
            except Killed:
                assert not (folder / "last.jsonl").exists()
        expected = check(folder, job, rows, keymaps)
        assert (report.rows, report.rejects) == (len(rows), len(expected.rejects))
        assert report.steps[-1].rows_in == len(expected.outputs["last"])
        assert [path.name for path in (folder / "checkpoint").iterdir()] == ["manifest.json"]
