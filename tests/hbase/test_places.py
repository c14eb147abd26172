"""The commands of docs/places.md, with each method, against the same join on files and against plain trigonometry."""

import json
import shlex
import subprocess
import sys
from contextlib import chdir

import numpy as np
import polars as pl
import pytest

from rowmill.cli import main
from tests.hbase.fixtures import Table
from tests.kafka.fixtures import Topic, eventually
from tests.test_docs import BLOCK, ROOT

PAGE = (ROOT / "docs" / "places.md").read_text()
COMMANDS = [line for block in BLOCK.finditer(PAGE) for line in block[4].replace("\\\n", "").splitlines()]


class Example:
    """Runs the page's commands on servers, topics and a table of its own."""

    def __init__(self, folder, hbase, broker):
        self.folder, self.positions = folder, Topic(broker)
        self.replaced = {
            "hbase://localhost:9090/places": Table(hbase).url,
            "kafka://localhost:9092/positions": self.positions.url,
            "examples/places.py": str(ROOT / "examples" / "places.py"),
        }

    def command(self, marker, *more):
        """The first that has the marker. Options that are added override its own."""
        words = shlex.split(next(line for line in COMMANDS if marker in line))
        program = [sys.executable, *(["-m", "rowmill"] if words[0] == "rowmill" else [])]
        command = [*program, *(self.replaced.get(word, word) for word in words[1:]), *more]
        assert not any("localhost" in word for word in command)
        return command

    def run(self, marker, *more):
        done = subprocess.run(self.command(marker, *more), cwd=self.folder, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def call(self, marker, *more):
        """Runs a rowmill command in this process, which is quicker."""
        with chdir(self.folder):
            assert main(self.command(marker, *more)[3:]) == 0

    def written(self, marker, *more):
        self.call(marker, "-o", "written.csv", *more)
        return (self.folder / "written.csv").read_text()

    def answer_on(self, name):
        """A new topic that stands for the one that the page names."""
        topic = Topic(self.positions.broker)
        self.replaced[f"kafka://localhost:9092/{name}"] = topic.url
        return topic

    def on_files(self, *options):
        return self.written("knn positions.txt", *options)

    def nested_on_files(self, *options):
        lines = self.on_files("--nest", "--output-format", "jsonl", *options).splitlines()
        return [json.loads(line) for line in lines]


@pytest.fixture(scope="module")
def example(tmp_path_factory, hbase, broker):
    example = Example(tmp_path_factory.mktemp("places"), hbase, broker)
    for marker in ("cities", "copy places.csv", "positions kafka:", "positions positions.txt", "rowmill index"):
        example.run(marker)
    return example


def test_positions_are_text_and_their_answers_are_the_nearest(example):
    sent = example.positions.values()
    assert sent == (example.folder / "positions.txt").read_text().splitlines()
    assert len(sent) == 20
    places = pl.read_csv(example.folder / "places.csv")
    lats, lons = np.radians(places["lat"].to_numpy()), np.radians(places["lon"].to_numpy())
    for position, answer in zip(sent, example.nested_on_files(), strict=True):
        lat, lon = np.radians([float(degrees) for degrees in position.split(" ")])
        haversines = np.sin((lats - lat) / 2) ** 2 + np.cos(lat) * np.cos(lats) * np.sin((lons - lon) / 2) ** 2
        assert answer["ref_name"] == places["name"][np.argsort(haversines, kind="stable")[:11]].to_list()


@pytest.mark.parametrize(("method", "partitions"), [("exact", 4), ("bnlj", 3), ("zknn", 1), ("quick-zknn", 7)])
def test_each_method_equals_the_join_on_files(example, method, partitions):
    options = ["--method", method, "--partitions", str(partitions)]
    expected = example.on_files(*options)
    assert len(expected.splitlines()) == 1 + 20 * 11
    assert example.run("knn kafka:", *options) == expected
    assert example.written("positions places.index", *options) == expected
    answers = example.answer_on("answers")
    example.call("--method bnlj", *options)
    assert answers.rows() == example.nested_on_files(*options)


@pytest.mark.parametrize("partitions", ["1", "2", "16", "100"])
def test_any_number_of_partitions(example, partitions):
    exact, options = example.on_files(), ["--partitions", partitions]
    assert example.written("positions places.index", "--method", "bnlj", *options) == exact
    quick = ["--method", "quick-zknn", *options]
    assert example.written("positions places.index", *quick) == example.on_files(*quick)


def test_following_answers_each_position_once_across_runs(example):
    positions, expected = example.positions.values(), example.nested_on_files()
    live, answers = Topic(example.positions.broker).create(), example.answer_on("live-answers")
    command = example.command("--follow", "--commit-seconds", "0.2")
    command[command.index(example.positions.url)] = live.url
    for start, end in [(0, 8), (8, 20)]:
        with subprocess.Popen(command, cwd=example.folder, stderr=subprocess.DEVNULL) as job:
            try:
                live.produce(positions[start:end])
                eventually(lambda end=end: job.poll() is not None or len(answers.rows()) >= end)
            finally:
                job.terminate()
        assert job.returncode == 0
    assert answers.rows() == expected
