"""File names with placeholders: {column} for a value, {%Y-%m-%d} for the time of the push, {###} for a number."""

import datetime
import glob
import hashlib
import os
import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from rowmill.connectors.files.partitions import encode_partition_value
from rowmill.errors import JobError, OutputError

MAX_NAME_BYTES = 255
_MAX_VALUE_BYTES = 100
_PLACEHOLDER = re.compile(r"\{\{|\}\}|\{([^{}]+)\}")
# What some file system forbids or drops, what would hide a file or leave the folder, and what is used for escaping.
_UNSAFE = re.compile(r'[\x00-\x1f\x7f<>:"/\\|?*%~]|\A[. ]|[. ]\Z|\A_(?=(?:null|empty)\Z)')
_DIGEST = 12


@dataclass(frozen=True)
class Column:
    name: str


@dataclass(frozen=True)
class Date:
    layout: str


@dataclass(frozen=True)
class Number:
    digits: int


Part = str | Column | Date | Number


@dataclass(frozen=True)
class Pattern:
    # The folder before the first placeholder. Every file lies inside it.
    folder: Path
    parts: tuple[Part, ...]

    @classmethod
    def parse(cls, path: str) -> Pattern:
        parts: list[Part] = [""]
        end = 0
        for found in _PLACEHOLDER.finditer(path):
            parts[-1] = f"{parts[-1]}{path[end : found.start()]}{'' if found[1] else found[0][0]}"
            parts += [_placeholder(found[1]), ""] if found[1] else []
            end = found.end()
        parts[-1] = f"{parts[-1]}{path[end:]}"
        folder, start = os.path.split(str(parts[0]))
        rest = "".join(part if isinstance(part, str) else "x" for part in [start, *parts[1:]])
        if len(parts) > 1 and {"", ".", ".."} & set(rest.split("/")):
            raise JobError(f"{path}: after a placeholder, each folder and the file need a name, and it cannot be '..'.")
        return cls(Path(folder), (start, *parts[1:]))

    def __str__(self) -> str:
        return "".join(map(_spelled, self.parts))

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(part.name for part in self.parts if isinstance(part, Column)))

    @property
    def partition_columns(self) -> list[str]:
        """The columns that name a Hive partition: a directory `status={status}`."""
        names = []
        parts = (f"/{self.parts[0]}", *self.parts[1:])
        for before, part, after in zip(parts, parts[1:], parts[2:], strict=False):
            if isinstance(part, Column) and isinstance(before, str) and isinstance(after, str):
                is_labelled = before.casefold().endswith(f"/{part.name.casefold()}=")
                if is_labelled and after.startswith("/"):
                    names.append(part.name)
        return names

    def has(self, kind: type) -> bool:
        return any(isinstance(part, kind) for part in self.parts)

    def dated(self, now: datetime.datetime) -> Pattern:
        return Pattern(self.folder, tuple(now.strftime(p.layout) if isinstance(p, Date) else p for p in self.parts))

    def numbered(self, number: int) -> Pattern:
        return Pattern(self.folder, tuple(f"{number:0{p.digits}}" if isinstance(p, Number) else p for p in self.parts))

    def highest_number(self) -> int:
        """The highest number among the files that match, or 0. The pattern has no date left."""
        wildcards = re.sub(r"\*+", "*", "".join(glob.escape(p) if isinstance(p, str) else "*" for p in self.parts))
        pieces = {Column: ".+?", Number: r"(\d+)"}
        exact = re.compile("".join(re.escape(p) if isinstance(p, str) else pieces[type(p)] for p in self.parts))
        names = glob.iglob(wildcards, root_dir=self.folder)  # noqa: PTH207
        return max((int(found[1]) for name in names if (found := exact.fullmatch(name))), default=0)

    def filled(self, values: Mapping[str, str]) -> str:
        return "".join(values[part.name] if isinstance(part, Column) else str(part) for part in self.parts)


def _placeholder(inside: str) -> Part:
    if inside.startswith("%"):
        return Date(inside)
    return Column(inside) if inside.strip("#") else Number(len(inside))


def _spelled(part: Part) -> str:
    if isinstance(part, str):
        return part.replace("{", "{{").replace("}", "}}")
    if isinstance(part, Number):
        return "{" + "#" * part.digits + "}"
    return "{" + (part.name.casefold() if isinstance(part, Column) else part.layout) + "}"


class Namer:
    """Gives each combination of values a file of its own, also where names differ only in case or accent encoding."""

    def __init__(self, pattern: Pattern, given: Mapping[str, str]) -> None:
        """`given` has the names that earlier pushes gave out, each with the digest of its values."""
        self._pattern, self._columns = pattern, pattern.columns
        self._partition_columns = pattern.partition_columns
        self._names = {digest: name for name, digest in given.items()}
        self._taken = set(map(_folded, given))
        slots = sum(isinstance(part, Column) for part in pattern.parts)
        fixed = max(map(len, os.fsencode(pattern.filled(dict.fromkeys(self._columns, ""))).split(b"/")))
        self._room = min((MAX_NAME_BYTES - len(".bak") - fixed) // max(slots, 1), _MAX_VALUE_BYTES) - _DIGEST - 1
        if slots and self._room < 1:
            raise OutputError(f"Cannot write {pattern.folder / str(pattern)}: the name leaves no room for the values.")

    def name(self, values: Sequence[str | None]) -> tuple[str, str]:
        """The file's name and the digest of the values."""
        digest = hashlib.sha256(ascii(tuple(values)).encode()).hexdigest()[:32]
        if digest not in self._names:
            texts = [self._encode(column, value, digest) for column, value in zip(self._columns, values, strict=True)]
            name = self._fill(texts)
            if _folded(name) in self._taken:
                name = self._fill(self._disambiguate(values, texts, digest))
            if _folded(name) in self._taken:
                raise OutputError(f"Cannot write {self._pattern.folder / name}: two values would share that file.")
            self._names[digest] = name
            self._taken.add(_folded(name))
        return self._names[digest], digest

    def _fill(self, texts: Sequence[str]) -> str:
        return self._pattern.filled(dict(zip(self._columns, texts, strict=True)))

    def _encode(self, column: str, value: str | None, digest: str, *, escape_all: bool = False) -> str:
        if column not in self._partition_columns:
            return self._text(value, digest)
        # Readers take the value from the directory's name, so it cannot be shortened or given a suffix.
        text = encode_partition_value(value, escape_all=escape_all)
        if len(f"{column}={text}".encode()) > MAX_NAME_BYTES:
            raise OutputError(
                f"Cannot write {self._pattern.folder}: the value {text[:40]!r}... of column {column!r} is too long for "
                f"a partition directory, whose name has at most {MAX_NAME_BYTES} bytes."
            )
        return text

    def _disambiguate(self, values: Sequence[str | None], texts: Sequence[str], digest: str) -> list[str]:
        """Return other texts for values whose name differs from an earlier one only in case or accent encoding."""
        indexes = [index for index, column in enumerate(self._columns) if column not in self._partition_columns]
        if not indexes:
            pairs = zip(self._columns, values, strict=True)
            return [self._encode(column, value, digest, escape_all=True) for column, value in pairs]
        unique_texts = list(texts)
        unique_texts[indexes[-1]] = f"{texts[indexes[-1]].partition('~')[0]}~{digest[:_DIGEST]}"
        return unique_texts

    def _text(self, value: str | None, digest: str) -> str:
        if not value:
            return "_null" if value is None else "_empty"
        text = _UNSAFE.sub(lambda found: f"%{ord(found[0]):02X}", value[: self._room + 1]).encode()
        if len(text) <= self._room:
            return text.decode()
        return f"{text[: self._room].decode(errors='ignore')}~{digest[:_DIGEST]}"


def _folded(name: str) -> str:
    return (
        name.lower()
        if name.isascii()
        else unicodedata.normalize("NFD", unicodedata.normalize("NFD", name).upper().casefold())
    )
