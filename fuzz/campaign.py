"""Fuzzes one target: mutates the inputs of a corpus, and adds to it each input that takes a new branch.

The run continues after an exception, and keeps the shortest input and its traceback for each line that raised. A crash,
a timeout or excessive memory use ends it, and leaves the input in the file `crash`.
"""

import faulthandler
import gc
import hashlib
import importlib
import resource
import sys
import tempfile
import time
import traceback
import warnings
from pathlib import Path
from random import Random
from types import ModuleType

from fuzz.coverage import BranchCoverage
from fuzz.mutation import mutate_input
from rowmill.jit import Kernel

TIMEOUT_SECONDS = 20
MAX_RSS_GROWTH_BYTES = 1500 << 20
_RSS_UNIT_BYTES = 1 if sys.platform == "darwin" else 1024
# Linux starts a process with its parent's peak RSS, so the limit applies to the growth above this value.
_INITIAL_PEAK_RSS = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def save_finding(findings_directory: Path, data: bytes, error: BaseException) -> None:
    frames = traceback.extract_tb(error.__traceback__)
    frame = [frame for frame in frames if "lib/python" not in frame.filename][-1]
    path = findings_directory / f"{type(error).__name__}-{Path(frame.filename).stem}-{frame.lineno}"
    if not path.exists() or len(data) < path.stat().st_size:
        path.write_bytes(data)
        path.with_suffix(".txt").write_text("".join(traceback.format_exception(error)), errors="backslashreplace")


def disable_kernel_compilation() -> None:
    """Compiled kernels report no coverage, and read past an array's end where Python raises IndexError."""
    for kernel in gc.get_objects():
        if type(kernel) is Kernel:
            kernel.allowance = sys.maxsize


def check_input(target: ModuleType, data: bytes, findings_directory: Path) -> None:
    crash_path = findings_directory / "crash"
    crash_path.write_bytes(data)
    faulthandler.dump_traceback_later(TIMEOUT_SECONDS, exit=True)
    with tempfile.TemporaryDirectory(prefix="rowmill-fuzz-") as directory:
        try:
            target.check(data, Path(directory))
        except KeyboardInterrupt:
            crash_path.unlink()
            raise
        except BaseException as error:  # A panic in Polars is not an Exception.
            save_finding(findings_directory, data, error)
    faulthandler.cancel_dump_traceback_later()
    peak_rss = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    growth_bytes = (peak_rss - _INITIAL_PEAK_RSS) * _RSS_UNIT_BYTES
    if growth_bytes > MAX_RSS_GROWTH_BYTES:
        sys.exit(f"Peak RSS grew by {growth_bytes:,} bytes, which exceeds the limit of {MAX_RSS_GROWTH_BYTES:,}.")
    crash_path.unlink()


def run_campaign(target_name: str, corpus_directory: Path, findings_directory: Path, seconds: int) -> None:
    target = importlib.import_module(f"fuzz.{target_name}")
    disable_kernel_compilation()
    warnings.simplefilter("error")
    faulthandler.enable()
    coverage = BranchCoverage()
    corpus = [*target.SEEDS, *(path.read_bytes() for path in sorted(corpus_directory.iterdir()))]
    for data in corpus:
        check_input(target, data, findings_directory)
    execution_count = len(corpus)
    random = Random()
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        data = mutate_input(corpus, target.WORDS, random)
        previous_branch_count = coverage.branch_count
        check_input(target, data, findings_directory)
        execution_count += 1
        if coverage.branch_count > previous_branch_count:
            corpus.append(data)
            (corpus_directory / hashlib.sha256(data).hexdigest()[:16]).write_bytes(data)
            print(f"#{execution_count} NEW branches: {coverage.branch_count}", flush=True)
    print(f"#{execution_count} DONE branches: {coverage.branch_count}", flush=True)


if __name__ == "__main__":
    run_campaign(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]), int(sys.argv[4]))
