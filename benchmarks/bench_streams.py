"""S1: JSON from a topic, filtered and with a derived field, to a topic, against Quix Streams and Bytewax.

Start-up is not timed: each tool's job runs through all rounds. A backlog is written in a transaction, and the clock
runs from that transaction's commit until a reader of committed messages could have all results. Memory is the most
that a job's processes together had resident.
"""

import io
import itertools
import json
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import polars as pl
import psutil

from benchmarks.harness import ROUNDS, Result
from services.jars import HOME
from services.kafka import Kafka
from services.server import HOST, free_ports
from services.topic import Topic, eventually

MESSAGES = 1_000_000
PARTITIONS = 2
COMMIT_SECONDS = 0.5
RATE, STEADY_SECONDS, STEADY_COMMIT_SECONDS = 1000, 3, 0.1
PEERS = ("quixstreams==3.28.1", "bytewax[kafka]==0.21.1", "orjson")
# Each tool's function in stream_jobs.py. As two processes, each is faster than as one.
TOOLS, COPIES = {"rowmill": "rowmill", "Quix Streams": "quix", "Bytewax": "bytewax"}, 2


def peers_python():
    folder = HOME / "stream-peers"
    if not (folder / "installed").exists():
        subprocess.run([sys.executable, "-m", "venv", "--clear", folder], check=True)
        subprocess.run([folder / "bin/python", "-m", "pip", "install", "--quiet", *PEERS], check=True)
        (folder / "installed").touch()
    return folder / "bin/python"


def orders(count):
    random = np.random.default_rng(1)
    return pl.DataFrame(
        {
            "id": np.arange(count),
            "user": random.integers(0, 100_000, count),
            "item": random.integers(0, 1000, count),
            "price": random.integers(1, 100_000, count) / 100,
            "quantity": random.integers(1, 11, count),
            "sent": 1.7e9 + np.arange(count) / 8,
        }
    ).with_columns(user=pl.format("user-{}", "user"), item=pl.format("item-{}", "item"))


def totals(rows):
    return rows.filter(pl.col("quantity") > 2).with_columns(total=pl.col("price") * pl.col("quantity"))


class Running(ExitStack):
    """A tool's job between two new topics."""

    def __init__(self, broker, folder, tool, seconds):
        super().__init__()
        self.source, self.target = Topic(broker).create(PARTITIONS), Topic(broker).create(PARTITIONS)
        self.callback(self.source.delete)
        self.callback(self.target.delete)
        self._tool, self._processes, self.megabytes = tool, [], 0
        (folder := folder / self.target.name).mkdir()
        command = [sys.executable if tool == "rowmill" else peers_python(), Path(__file__).with_name("stream_jobs.py")]
        addresses = ",".join(f"{HOST}:{port}" for port in free_ports(COPIES))
        for copy in range(COPIES):
            arguments = [tool, broker.servers, self.source.name, self.target.name, str(seconds), str(copy), addresses]
            with (folder / f"{copy}.log").open("w") as log:
                process = self.enter_context(subprocess.Popen(command + arguments, cwd=folder, stdout=log, stderr=log))
            self.callback(process.kill)
            self._processes.append(psutil.Process(process.pid))
        self._watcher = self.enter_context(self.target.consumer())

    def await_start(self):
        """Until it has answered a message from each partition, and each copy has its share."""
        for partition in range(PARTITIONS):
            self.source.produce([orders(1).row(0, named=True) | {"id": -1, "quantity": 5}], partition=partition)
        eventually(lambda: len(self.target.messages()) == PARTITIONS)
        if self._tool != "bytewax":
            group = lambda: self.source.admin("describe_consumer_groups", [self.target.name])  # noqa: E731
            eventually(lambda: sum(bool(each.assignment.topic_partitions) for each in group().members) == COPIES)

    def set_turn(self, is_its_turn):
        """Bytewax polls so busily that it would slow the others. They idle quietly, and would lose their partitions."""
        for process in self._processes if self._tool == "bytewax" else ():
            (process.resume if is_its_turn else process.suspend)()

    def note_memory(self):
        self.megabytes = max(self.megabytes, sum(each.memory_info().rss for each in self._processes) / 2**20)

    def ends(self, watcher):
        asked = [self.target.client.TopicPartition(self.target.name, each, -1) for each in range(PARTITIONS)]
        return watcher.offsets_for_times(asked, 30)

    def committed_end(self):
        return sum(each.offset for each in self.ends(self._watcher))

    def results(self, count):
        values = eventually(lambda: len(found := self.target.messages()) >= count + PARTITIONS and found)
        rows = pl.read_ndjson(io.BytesIO(b"\n".join(message.value() for message in values)))
        return rows.filter(pl.col("id") >= 0).sort("id")


@contextmanager
def all_running(broker, folder, seconds):
    with ExitStack() as stack:
        jobs = {name: stack.enter_context(Running(broker, folder, tool, seconds)) for name, tool in TOOLS.items()}
        for job in jobs.values():
            job.await_start()
        yield jobs


def give_turn(jobs, name):
    for other, job in jobs.items():
        job.set_turn(other == name)
    return jobs[name]


def write_backlog(job, values):
    """Gives the producer, whose transaction is open."""
    settings = {"transactional.id": job.source.name, "queue.buffering.max.messages": 0, "linger.ms": 50}
    producer = job.source.client.Producer(job.source.settings | settings)
    producer.list_topics(job.source.name)
    producer.init_transactions()
    producer.begin_transaction()
    for partition in range(PARTITIONS):
        producer.produce_batch(job.source.name, [{"value": one} for one in values[partition::PARTITIONS]], partition)
    producer.flush()
    return producer


def drain_seconds(job, values, results):
    producer, end = write_backlog(job, values), job.committed_end() + results
    start = time.perf_counter()
    producer.commit_transaction()
    while job.committed_end() < end:
        assert time.perf_counter() < start + 600, "some results never came"
        job.note_memory()
        time.sleep(0.02)
    return time.perf_counter() - start


def compared(case, target, jobs, rounds, show):
    """`rounds` has each tool's seconds in each round."""
    medians = {name: statistics.median(seconds) for name, seconds in rounds.items()}
    figures = {name: f"{show(median)} and {jobs[name].megabytes:.0f} MB" for name, median in medians.items()}
    return Result(
        case, figures, min(medians[name] for name in medians if name != "rowmill") / medians["rowmill"], target
    )


def throughput(broker, folder):
    rows = orders(MESSAGES)
    values, expected = rows.write_ndjson().encode().splitlines(), totals(rows)
    rounds = {name: [] for name in TOOLS}
    with all_running(broker, folder, COMMIT_SECONDS) as jobs:
        for name in TOOLS:  # A round that warms each up, and is checked.
            drain_seconds(job := give_turn(jobs, name), values, expected.height)
            if not job.results(expected.height).equals(expected):
                raise SystemExit(f"S1: {name} gave other results for the backlog")
        for _, name in itertools.product(range(ROUNDS), TOOLS):
            rounds[name].append(drain_seconds(give_turn(jobs, name), values, expected.height))
    case = f"{MESSAGES:,} messages, a commit every {COMMIT_SECONDS:g} s"
    return compared(case, 5, jobs, rounds, lambda seconds: f"{seconds:.2f} s")


def delays(job, isolation, starts, expected):
    """From the sending of each message until a reader has its result."""
    found, deadline = [], time.monotonic() + STEADY_SECONDS + 60
    with job.target.consumer(**{"isolation.level": isolation, "enable.partition.eof": False}) as reader:
        reader.assign(starts)
        while len(found) < expected.height:
            assert time.monotonic() < deadline, "some results never came"
            if message := reader.poll(0.1):
                found.append(json.loads(message.value()) | {"came": time.time()})
    rows = pl.DataFrame(found).sort("id")
    if not rows.drop("sent", "came").equals(expected.drop("sent")):
        raise SystemExit(f"S1: {job.target.name} has other results for the steady messages")
    return rows.filter(pl.col("id") >= RATE).select(pl.col("came") - pl.col("sent")).to_series()


def steady_p99(job, isolation):
    """The first second is left out."""
    rows = orders(RATE * (STEADY_SECONDS + 1))
    with job.target.consumer(**{"isolation.level": "read_uncommitted"}) as watcher:
        starts = job.ends(watcher)
    with ThreadPoolExecutor(1) as thread:
        reader = thread.submit(delays, job, isolation, starts, totals(rows))
        producer = job.source.client.Producer(job.source.settings | {"linger.ms": 0, "socket.nagle.disable": True})
        producer.list_topics(job.source.name)
        start = time.monotonic()
        for number, row in enumerate(rows.to_dicts()):
            time.sleep(max(start + number / RATE - time.monotonic(), 0))
            producer.produce(job.source.name, json.dumps(row | {"sent": time.time()}), partition=number % PARTITIONS)
        producer.flush()
        job.note_memory()
        return np.percentile(reader.result(), 99)


def delay(broker, folder):
    """Bytewax has no transactions, so its equal is a reader of rowmill's topic that does not wait for them."""
    rivals = {"read_committed": ("Quix Streams", "exactly once"), "read_uncommitted": ("Bytewax", "at least once")}
    with all_running(broker, folder, STEADY_COMMIT_SECONDS) as jobs:
        for isolation, (peer, guarantee) in rivals.items():
            rounds = {"rowmill": [], peer: []}
            for _, name in itertools.product(range(ROUNDS), rounds):
                rounds[name].append(steady_p99(give_turn(jobs, name), isolation))
            case = f"p99 delay at {RATE:,} messages/s, {guarantee}, a commit every {STEADY_COMMIT_SECONDS:g} s"
            yield compared(case, 1, jobs, rounds, lambda seconds: f"{1000 * seconds:.0f} ms")


def streams(folder):
    with Kafka(folder / "kafka", heap="1g", java_options=[], settings={"log.segment.delete.delay.ms": 0}) as broker:
        yield throughput(broker, folder)
        yield from delay(broker, folder)


ROWS = {"S1": streams}
