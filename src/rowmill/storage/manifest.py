"""The JSON file that says what a stored folder holds, and the checks that its files are whole."""

import json
import os
import re
import zlib
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import polars as pl
from isal import isal_zlib

from rowmill.errors import StateError
from rowmill.storage.frames import MapFile
from rowmill.storage.shapes import Either, fits, is_count

MANIFEST = "manifest.json"
FORMAT_VERSION = 2
_BYTES_FOR_THREADS = 16 << 20
_FILE_NAME = re.compile(r"\w[\w.-]{0,200}", re.ASCII)
_BODY = {"kind": str, "content": dict, "files": dict, "commit": is_count}
_BODY_BY_VERSION = {1: _BODY | {"delivery": Either(None, str)}, 2: _BODY}
_SEAL = {"size": is_count, "modified_ns": int, "crc32": is_count}


@dataclass(frozen=True)
class Seal:
    """What a data file looked like when it was committed."""

    size: int
    modified_ns: int
    crc32: int

    @classmethod
    def of(cls, path: Path) -> Seal:
        status = path.stat()
        return cls(status.st_size, status.st_mtime_ns, _checksum(path))


@dataclass(frozen=True)
class Manifest:
    # What the folder holds, such as "feed state".
    kind: str
    content: dict[str, Any]
    files: dict[str, Seal] = field(default_factory=dict)
    commit: int = 0
    # Only in format version 1: a digest of the job and input files of the last commit, if they had one.
    legacy_delivery: str | None = None

    def to_json(self) -> str:
        files = {
            name: {"size": seal.size, "modified_ns": seal.modified_ns, "crc32": seal.crc32}
            for name, seal in self.files.items()
        }
        body = {"kind": self.kind, "content": self.content, "files": files, "commit": self.commit}
        return json.dumps({"format_version": FORMAT_VERSION, "crc32": _body_checksum(body), **body}, indent=1)

    @classmethod
    def read(cls, folder: Path) -> Manifest:
        """Raises FileNotFoundError if there is none."""
        try:
            body = json.loads((folder / MANIFEST).read_bytes())
            version = body.pop("format_version")
            if version not in range(1, FORMAT_VERSION + 1):
                raise StateError(
                    f"{folder} has format version {version!r}, and this rowmill reads up to {FORMAT_VERSION}. "
                    "Upgrade rowmill."
                )
            if body.pop("crc32") != _body_checksum(body):
                raise ValueError("wrong checksum")
            if not fits(body, _BODY_BY_VERSION[version]) or not all(map(_is_sealed_file, body["files"].items())):
                raise ValueError("wrong fields")
            files = {
                name: Seal(seal["size"], seal["modified_ns"], seal["crc32"]) for name, seal in body["files"].items()
            }
            return cls(body["kind"], body["content"], files, body["commit"], body.get("delivery"))
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise damaged(folder, f"{MANIFEST} is not as rowmill wrote it") from error

    def require_kind(self, folder: Path, kind: str) -> None:
        if self.kind != kind:
            raise StateError(f"{folder} holds a {self.kind}, not a {kind}. Give each its own folder.")

    def path(self, folder: Path, name: str) -> Path:
        """A data file that the content names. Only those that `verify` checks are read."""
        if not isinstance(name, str) or name not in self.files:
            raise damaged(folder, f"{MANIFEST} names a file that it does not list")
        return folder / name

    def verify(self, folder: Path, names: Collection[str] | None = None, *, map_file: MapFile | None = None) -> None:
        """Check the files in `names`, or all. One with its committed size and time is not read, unless with `map_file`.

        A caller that uses the same maps afterwards finds their pages in memory.
        """
        verify_bytes = map_file is not None
        seals = self.files if names is None else {self.path(folder, name).name: self.files[name] for name in names}

        def compute_checksum(path: Path) -> int:
            return _checksum(path) if map_file is None else isal_zlib.crc32(map_file(path))

        def check(name: str, seal: Seal) -> None:
            try:
                status = (folder / name).stat()
                trusted = status.st_mtime_ns == seal.modified_ns and not verify_bytes
                whole = status.st_size == seal.size and (trusted or compute_checksum(folder / name) == seal.crc32)
            except FileNotFoundError:
                raise damaged(folder, f"{name} is missing") from None
            if not whole:
                raise damaged(folder, f"{name} is not as rowmill wrote it")

        is_much = verify_bytes and sum(seal.size for seal in seals.values()) > _BYTES_FOR_THREADS
        with ThreadPoolExecutor(os.cpu_count()) as threads:
            list((threads.map if is_much else map)(check, seals, seals.values()))

    def read_bytes(self, folder: Path, name: str) -> bytes:
        """Return the checked content of a data file."""
        try:
            content = self.path(folder, name).read_bytes()
        except FileNotFoundError:
            raise damaged(folder, f"{name} is missing") from None
        if isal_zlib.crc32(content) != self.files[name].crc32:
            raise damaged(folder, f"{name} is not as rowmill wrote it")
        return content


def damaged(folder: Path, finding: str) -> StateError:
    return StateError(f"{folder} is damaged: {finding}. Restore it from a backup, or remove it to start again.")


@contextmanager
def following_manifest(folder: Path) -> Iterator[None]:
    """Goes around code that opens a folder as its manifest's content says, which may fit its checksum and be wrong."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError, pl.exceptions.PolarsError) as error:
        raise damaged(folder, f"{MANIFEST} does not describe its files") from error


def _is_sealed_file(entry: tuple[str, Any]) -> bool:
    return _FILE_NAME.fullmatch(entry[0]) is not None and fits(entry[1], _SEAL)


def _body_checksum(body: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(body, sort_keys=True).encode())


def _checksum(path: Path) -> int:
    checksum, buffer = 0, memoryview(bytearray(1 << 18))
    with path.open("rb", buffering=0) as file:
        while size := file.readinto(buffer):
            checksum = isal_zlib.crc32(buffer[:size], checksum)
    return checksum
