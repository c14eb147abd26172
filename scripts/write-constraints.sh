#!/bin/sh
# Rewrites constraints.txt with the latest versions that pyproject.toml allows, for the tests and the build backend.
# Usage: scripts/write-constraints.sh python3.15
set -eu
cd "$(dirname "$0")/.."
work_directory=$(mktemp -d)
trap 'rm -rf "$work_directory"' EXIT

"${1:-python3.15}" -m venv "$work_directory/venv"
pip=$work_directory/venv/bin/pip
"$pip" install --quiet --no-compile '.[test]' hatchling editables
{
    echo "# The versions that the tests run with. \`make constraints\` rewrites this file."
    "$pip" list --format=freeze --exclude pip --exclude rowmill
} >"$work_directory/constraints.txt"
mv "$work_directory/constraints.txt" constraints.txt
