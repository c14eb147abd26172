#!/bin/sh
# Builds the wheel, installs it with no extras for each Python given, and runs the main job there.
# Usage: scripts/check-wheel.sh python3.15
set -eu
root=$(cd "$(dirname "$0")/.." && pwd)
constraints=$root/constraints.txt
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

[ $# -gt 0 ] || set -- "python$(cat "$root/.python-version")"
for python in "$@"; do
    rm -rf "$work/venv" "$work/job"
    "$python" -m venv "$work/venv"
    bin=$work/venv/bin
    [ -d "$work/wheel" ] || "$bin/pip" wheel --quiet --no-deps --build-constraint "$constraints" \
        --wheel-dir "$work/wheel" "$root"
    "$bin/pip" install --quiet --only-binary :all: --constraint "$constraints" "$work"/wheel/*.whl
    mkdir "$work/job"
    (cd "$work/job" && "$bin/python" -I "$root/tests/bare_install.py" 50000)
    echo "Passed: $("$bin/rowmill" --version) on $("$bin/python" --version)"
done
