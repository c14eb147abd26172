"""`python -m benchmarks [ROW ...]` prints the named rows of the speed table, or all of them.

Each `bench_*.py` module has ROWS, which maps a row's name to a function that takes a scratch folder and yields results.
"""

import importlib
import logging
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.harness import machine

rows = {}
for module in sorted(Path(__file__).parent.glob("bench_*.py")):
    rows |= importlib.import_module(f"benchmarks.{module.stem}").ROWS


def run(name: str) -> None:
    logging.getLogger("rowmill").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory(prefix="rowmill-bench-") as folder:
        for result in rows[name](Path(folder)):
            print(f"{name:5} {result}", flush=True)


if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(rows):
        sys.exit(f"Unknown rows {sorted(unknown)}. Available: {' '.join(sorted(rows))}")
    if len(names := sys.argv[1:] or sorted(rows)) == 1:
        run(names[0])
    else:
        # Each has a process of its own, so that it neither inherits another's memory nor ends with its failure.
        print(machine(), flush=True)
        failed = [name for name in names if subprocess.call([sys.executable, "-m", "benchmarks", name])]
        sys.exit(f"These rows failed: {' '.join(failed)}" if failed else 0)
