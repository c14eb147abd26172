"""Coverage-guided fuzzing of the parsers that rowmill has of its own. `python -m fuzz --help` says how to run it.

A target is a module with `SEEDS`, the `WORDS` that mutations may insert, and `check(data, folder)`, which raises for a
finding. It may write in the empty `folder`. The tests replay findings through the same targets.
"""

TARGETS = ("delimited", "json_array", "lyrics", "rserve", "manifests", "commit_records")
