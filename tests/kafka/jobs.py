"""Jobs that run beside a test, in a thread or in a process."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import rowmill as rm
from tests.kafka.fixtures import eventually


def numbers(start, stop):
    return [{"n": n} for n in range(start, stop)]


class Following:
    def __init__(self, future):
        self.future = future

    def until(self, condition):
        """Waits for the condition, and raises the job's error if it ends first."""
        eventually(lambda: (self.future.done() and self.future.result() and False) or condition())

    @property
    def report(self):
        return self.future.result(60)


@contextmanager
def following(job, topic, checkpoint="checkpoint", commit_seconds=0.05, **options):
    stop = threading.Event()
    source = rm.read(topic.url, follow=True, **options)
    with ThreadPoolExecutor(1) as thread:
        running = Following(
            thread.submit(job.push, source, checkpoint=checkpoint, commit_seconds=commit_seconds, until=stop)
        )
        try:
            yield running
        finally:
            stop.set()


@contextmanager
def process(program):
    source = f"import polars as pl, rowmill as rm\n{program}"
    with subprocess.Popen([sys.executable, "-c", source], stderr=subprocess.PIPE, text=True) as running:
        try:
            yield running
        finally:
            running.kill()
