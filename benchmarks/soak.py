"""`python -m benchmarks.soak [MINUTES]` follows a topic with a stateful job, and prints what the process holds.

The job has `changes`, a key map, `nearest`, rejects, a file and a topic. Its 50,000 keys all come in the first minute.
"""

import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from confluent_kafka import Producer

from services.kafka import Kafka
from tests.kafka.fixtures import Topic

KEYS, MESSAGES_A_SECOND = 50_000, 2_000
JOB = """
import sys, numpy as np, polars as pl, rowmill as rm
places = rm.Reference.build(pl.DataFrame(np.random.default_rng(0).random((100_000, 2)), ["x", "y"]), on=["x", "y"])
out = rm.write(sys.argv[1] + "/out", key="id")
print(
    rm.Pusher(rejects="bad.csv")
    .always(rm.changes("state", "id", deleted=out))
    .only_if(pl.col("_change") == "same", rm.stop())
    .always(rm.KeyMap("counts", "id", "n").add(1), rm.nearest(places, on=["x", "y"], k=3, nest=True), "near.csv", out)
    .push(rm.read(sys.argv[1] + "/in", follow=True), checkpoint="checkpoint")
)
"""


def send(producer, chance, count):
    for _ in range(count):
        key = chance.randrange(KEYS)
        row = json.dumps({"id": key, "x": key / KEYS, "y": chance.randrange(4) / 4})
        producer.produce("in", chance.choices([row, None, "broken"], [989, 10, 1])[0], str(key))
    producer.poll(0)


def held(process, folder):
    manifests = [json.loads((folder / name / "manifest.json").read_text()) for name in ("state", "counts")]
    return {
        "resident MB": process.memory_info().rss >> 20,
        "open files": process.num_fds(),
        "threads": process.num_threads(),
        "mapped state files": sum(str(folder) in one.path for one in process.memory_maps()),
        "segments": sum(len(manifest["content"]["segments"]) for manifest in manifests),
    }


def main(minutes, folder):
    broker, chance = Kafka(folder / "kafka"), random.Random(0)
    broker.start()
    try:
        Topic(broker, "in").create(3)
        producer = Producer({"bootstrap.servers": broker.servers})
        send(producer, chance, KEYS)
        job = psutil.Popen([sys.executable, "-c", JOB, broker.address], cwd=folder, stdin=subprocess.DEVNULL)
        start, sent = time.monotonic(), 0
        try:
            for minute in range(1, minutes + 1):
                samples = []
                while (now := time.monotonic() - start) < 60 * minute:
                    send(producer, chance, due := int(now * MESSAGES_A_SECOND) - sent)
                    sent += due
                    if now % 60 > len(samples) and (folder / "state/manifest.json").exists():
                        samples.append(held(job, folder))
                    time.sleep(0.05)
                columns = {name: [sample[name] for sample in samples] for name in samples[0]}
                figures = [f"{name} {statistics.median(seen):.0f} (most {max(seen)})" for name, seen in columns.items()]
                print(f"minute {minute:2}: {', '.join(figures)}", flush=True)
            producer.flush()
        finally:
            job.terminate()
            job.wait()
    finally:
        broker.stop(kill=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="rowmill-soak-") as scratch:
        main(int(sys.argv[1]) if sys.argv[1:] else 10, Path(scratch))
