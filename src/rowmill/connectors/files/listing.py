"""Expands globs and dataset directories, on disk and in object stores.

`glob.glob` and fsspec's `glob` skip a directory that they cannot list. A feed would then lose that directory's keys, so
every error here is raised.
"""

import glob
import os
import re
import stat
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

_WILDCARD = re.compile(r"[*?\[]")
# The directories in which table formats record which of their data files are current.
_TABLE_LOGS = {"_delta_log": "a Delta Lake table", ".hoodie": "a Hudi table"}


class Entry(NamedTuple):
    path: str
    is_directory: bool
    # An object's size and ETag, as fsspec gives them.
    details: Mapping[str, Any] | None = None
    # True for a local file that is no pipe, device or dangling link.
    is_regular_file: bool = False

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]


class FileSystem(Protocol):
    def get_entry(self, path: str) -> Entry | None:
        """Return None if the path does not exist."""

    def list_directory(self, path: str) -> Sequence[Entry]: ...


class LocalFileSystem:
    def get_entry(self, path: str) -> Entry | None:
        try:
            mode = os.stat(path or ".").st_mode  # noqa: PTH116
        except FileNotFoundError, NotADirectoryError:
            # A dangling symbolic link is listed, so that reading it fails.
            return Entry(path, False) if os.path.lexists(path) else None
        return Entry(path, stat.S_ISDIR(mode), None, stat.S_ISREG(mode))

    def list_directory(self, path: str) -> Sequence[Entry]:
        with os.scandir(path or ".") as entries:
            return [Entry(join_path(path, entry.name), entry.is_dir(), None, entry.is_file()) for entry in entries]


def has_wildcard(text: str) -> bool:
    return bool(_WILDCARD.search(text))


def join_path(directory: str, name: str) -> str:
    return directory + name if not directory or directory.endswith("/") else f"{directory}/{name}"


def get_glob_root(pattern: str) -> str:
    """Return the directories before the first wildcard, with the separator that ends them."""
    literal_prefix = _WILDCARD.split(pattern, maxsplit=1)[0]
    return literal_prefix[: literal_prefix.rfind("/") + 1]


def expand_glob(pattern: str, file_system: FileSystem) -> list[Entry]:
    """Return the files that match. As in a shell, a wildcard does not match a leading dot."""
    root = get_glob_root(pattern)
    if not has_wildcard(pattern) or pattern.endswith("/"):
        return []
    segments = [segment for segment in pattern.removeprefix(root).split("/") if segment]
    if segments[-1] == "**":
        segments.append("*")
    root_entry = file_system.get_entry(root)
    if root_entry is None or not root_entry.is_directory:
        return []
    # Two `**` segments can match one file in several ways.
    return list({entry.path: entry for entry in _match_segments(root, segments, file_system)}.values())


def _match_segments(
    directory: str, segments: Sequence[str], file_system: FileSystem, entries: Sequence[Entry] | None = None
) -> Iterator[Entry]:
    """`entries` is the listing of `directory`, if the caller has it."""
    segment = segments[0]
    if entries is None and has_wildcard(segment):
        entries = file_system.list_directory(directory)
    if segment == "**":
        yield from _match_segments(directory, segments[1:], file_system, entries)
        for entry in entries or ():
            if entry.is_directory and not entry.name.startswith("."):
                yield from _match_segments(entry.path, segments, file_system)
        return
    if has_wildcard(segment):
        expression = re.compile(glob.translate(segment))
        is_hidden_allowed = segment.startswith(".")
        visible = [entry for entry in entries or () if is_hidden_allowed or not entry.name.startswith(".")]
        matches = [entry for entry in visible if expression.match(entry.name)]
    else:
        literal_entry = file_system.get_entry(join_path(directory, segment))
        matches = [literal_entry] if literal_entry else []
    for entry in matches:
        if len(segments) == 1 and not entry.is_directory:
            yield entry
        elif len(segments) > 1 and entry.is_directory:
            yield from _match_segments(entry.path, segments[1:], file_system)


def list_dataset(directory: str, file_system: FileSystem) -> Iterator[Entry]:
    """Yield the data files at any depth. As in Spark, hidden files and markers such as `_SUCCESS` are no data."""
    for entry in file_system.list_directory(directory):
        table_kind = "an Iceberg table" if entry.name.endswith(".metadata.json") else _TABLE_LOGS.get(entry.name)
        if table_kind:
            raise OSError(f"it is {table_kind}, whose data files also hold deleted and replaced rows")
        is_partition = entry.is_directory and "=" in entry.name
        is_marker = (entry.name.startswith("_") and not is_partition) or entry.name.endswith("_$folder$")
        if is_marker or entry.name.startswith("."):
            continue
        if entry.is_directory:
            yield from list_dataset(entry.path, file_system)
        else:
            yield entry
