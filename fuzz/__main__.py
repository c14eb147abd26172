"""Fuzzes each target in a process of its own, and ends with status 1 if any has a finding."""

import argparse
import re
import shutil
import subprocess
import sys
from pathlib import Path

from fuzz import TARGETS

HOME = Path(__file__).resolve().parent


def fuzz(target: str, seconds: int) -> bool:
    corpus, findings = HOME / "corpus" / target, HOME / "findings" / target
    shutil.rmtree(findings, ignore_errors=True)
    for folder in (corpus, findings):
        folder.mkdir(parents=True, exist_ok=True)
    command = [sys.executable, "-m", "fuzz.campaign", target, str(corpus), str(findings), str(seconds)]
    with (log := findings.with_suffix(".log")).open("w") as file:
        status = subprocess.run(command, cwd=HOME.parent, stdout=file, stderr=file).returncode
    progress = re.findall(r"^#(\d+)\s+\w+\s+branches: (\d+)", log.read_text(errors="replace"), re.MULTILINE)
    runs, branches = progress[-1] if progress else (0, 0)
    found = sorted(path for path in findings.iterdir() if path.suffix != ".txt")
    print(f"{target}: {int(runs):,} executions, {int(branches):,} branches, {len(found)} findings", flush=True)
    for path in found:
        print(f"  {path}: {path.read_bytes()[:200]!r}")
    if status:
        print(f"  It ended early. See {log}.")
    return not found and not status


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m fuzz", description=__doc__)
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=f"of {', '.join(TARGETS)}; all by default")
    parser.add_argument("--seconds", type=int, default=60, help="for each target (default 60)")
    options = parser.parse_args()
    if unknown := set(options.targets) - set(TARGETS):
        parser.error(f"there is no target {unknown.pop()!r}")
    are_clean = [fuzz(target, options.seconds) for target in options.targets or TARGETS]
    sys.exit(0 if all(are_clean) else 1)


if __name__ == "__main__":
    main()
