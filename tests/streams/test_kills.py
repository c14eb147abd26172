"""Through kills and broker restarts, a stateful job on a topic leaves the files, state and topic of one clean run."""

import itertools
import random
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import polars as pl
import pytest

import rowmill as rm
from tests.connectors.forked import forking_killer
from tests.kafka.fixtures import eventually

pytestmark = pytest.mark.usefixtures("working_directory")
SCENES = 5
JOB = """
import os, signal, threading
import polars as pl
import rowmill as rm

places = rm.Reference.build(pl.DataFrame({{"name": list("abcd"), "x": [0.0, 3.0, 6.0, 9.0]}}), on="x")
topic = rm.write({output!r}, key="id", columns=["id", "serial", "_change", "ref_name"])
if {kill_after} is not None:
    timer = threading.Timer({kill_after}, os.kill, [os.getpid(), signal.SIGKILL])
    timer.start()
(
    rm.Pusher(rejects="{folder}/bad.csv")
    .always(rm.changes("{folder}/state", "id", ignore="serial", deleted=topic))
    .only_if(pl.col("_change") == "same", rm.stop())
    .always(rm.KeyMap("{folder}/counts", "id", "n").add(1), rm.nearest(places, on="x", k=2), "{folder}/near.csv", topic)
    .push(rm.read({input!r}, follow={follow}), checkpoint="{folder}/checkpoint", commit_seconds={seconds})
)
"""


class Scene:
    def __init__(self, new_topic, seed=0):
        self._home = Path(f"scene{seed}")
        self.input, self._new_topic = new_topic(3), new_topic
        self.outputs = {"work": new_topic(2)}
        self._random, self._serials = random.Random(seed), itertools.count()
        self.send(50)

    def send(self, count):
        """Updates of 40 keys, with some tombstones, some broken messages and some that `nearest` rejects."""
        keys = [str(self._random.randrange(40)) for _ in range(count)]
        values = []
        for key in keys:
            row = {"id": key, "serial": next(self._serials), "x": self._random.choice([*"12478", "1", "1", "far"])}
            values.append(self._random.choice([row] * 12 + [None, f"broken {row['serial']}"]))
        self.input.produce(values, keys)

    def program(self, folder="work", follow=False, kill_after=None, seconds=0.05):
        topics = {"input": self.input.url, "output": self.outputs[folder].url}
        return JOB.format(folder=self._home / folder, follow=follow, kill_after=kill_after, seconds=seconds, **topics)

    def result(self, folder):
        """Order holds within a partition, and so for each key."""
        exec(self.program(folder, seconds=5), {})
        messages = sorted(self.outputs[folder].messages(), key=lambda message: message.key())
        folder = self._home / folder
        return {
            "file": pl.read_csv(f"{folder}/near.csv").sort("id", maintain_order=True).rows(),
            "rejects": sorted(pl.read_csv(f"{folder}/bad.csv").rows()),
            "state": sorted(rm.KeyMap(f"{folder}/state").frame.rows()),
            "counts": sorted(rm.KeyMap(f"{folder}/counts").frame.rows()),
            "topic": [(message.key(), message.value()) for message in messages],
        }

    def check(self):
        self.outputs["clean"] = self._new_topic(2)
        found, clean = self.result("work"), self.result("clean")
        for name, expected in clean.items():
            assert expected
            assert found[name] == expected, name
        assert any(value is None for _, value in clean["topic"])

    @contextmanager
    def sending(self):
        stop = threading.Event()

        def keep_sending():
            while not stop.wait(0.2):
                self.send(30)

        thread = threading.Thread(target=keep_sending)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join()


def side_by_side(play, new_topic):
    """A run mostly waits for the broker, so several scenes share out the kills."""
    with ThreadPoolExecutor(SCENES) as threads:
        return list(threads.map(lambda number: play(number, Scene(new_topic, number)), range(SCENES)))


def test_a_kill_at_each_stage_of_the_commit(new_topic):
    def play(number, scene):
        exec(scene.program(), {})
        with forking_killer() as killed_at_operation:
            for count in itertools.count(number + 1, SCENES):
                scene.send(30)
                was_killed = killed_at_operation(scene.program(seconds=20), count)
                exec(scene.program(seconds=20), {})
                if not was_killed:
                    break
        scene.check()
        return count

    assert min(side_by_side(play, new_topic)) > 30


def test_kills_at_random_moments(new_topic):
    def play(number, scene):
        moments = random.Random(number)
        with forking_killer() as killed_at_operation, scene.sending():
            start = time.monotonic()
            killed_at_operation(scene.program(), 25)
            to_first_commit = time.monotonic() - start
            for _ in range(50 // SCENES):
                seconds = moments.uniform(0.5 * to_first_commit, 1.5 * to_first_commit + 0.2)
                assert killed_at_operation(scene.program(follow=True, kill_after=seconds), -1)
        # Looking past any open transaction, which the next run ends.
        sent = len(scene.outputs["work"].messages("read_uncommitted"))
        scene.check()
        return sent

    # The runs that were killed did much of the work.
    assert sum(side_by_side(play, new_topic)) > 100


def test_the_broker_is_restarted_under_the_job_and_sigterm_ends_it(new_topic, broker):
    scene = Scene(new_topic)

    def size():
        return Path("scene0/work/near.csv").stat().st_size if Path("scene0/work/near.csv").exists() else 0

    command = [sys.executable, "-c", scene.program(follow=True, seconds=0.3)]
    with subprocess.Popen(command) as job:
        try:
            for kill in (False, True, None):
                before = size()
                with scene.sending():
                    eventually(lambda: job.poll() is not None or size() > before + 1000)  # noqa: B023
                scene.send(200)
                if kill is not None:
                    broker.restart(kill=kill)
            job.send_signal(signal.SIGTERM)
            assert job.wait(60) == 0
        finally:
            job.kill()
    scene.check()
