"""The files of a tracked output: how this push's take the place of earlier ones."""

import datetime
import filecmp
import hashlib
import itertools
import os
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import polars as pl

from rowmill.connectors.appending import continuation
from rowmill.connectors.file_format import FileFormat, Opener
from rowmill.connectors.file_names import Column, Date, Namer, Number, Pattern
from rowmill.connectors.text_sink import TextSink
from rowmill.connectors.tracked_history import Entry, Naming, OutputHistory, read_size
from rowmill.protocols import Sink, Staging
from rowmill.storage.access import PRIVATE_MODE, copy_access
from rowmill.storage.delivery import Delivery, DeliveryRecord
from rowmill.storage.journal import Move
from rowmill.storage.state import State

BACKUP = ".bak"


class Form(NamedTuple):
    """How the rows go into one file."""

    format: FileFormat
    columns: tuple[str, ...]
    # What must come before them, in a file that is added to.
    start: bytes = b""


class Planned(NamedTuple):
    form: Form
    name: str
    digest: str
    move: Move


@dataclass
class OpenFile:
    sink: Sink
    format: FileFormat
    # The columns in the order that the file wants, if that is not the rows' own.
    order: Sequence[str] | None

    def encode(self, rows: pl.DataFrame) -> Any:
        return in_order_of(self.order, self.sink.encode, rows)


def in_order_of(order: Sequence[str] | None, encode: Callable[[pl.DataFrame], Any], rows: pl.DataFrame) -> Any:
    return encode(rows if order is None else rows[:, list(order)])


class Openers:
    """Opens any number of files for rows of one schema, and checks the columns once for each form."""

    def __init__(self, schema: pl.Schema, output: str) -> None:
        self._schema, self._output = schema, output
        self._openers: dict[tuple[FileFormat, tuple[str, ...]], Opener] = {}

    def opener(self, form: Form) -> Opener:
        if (key := (form.format, form.columns)) not in self._openers:
            schema = pl.Schema({name: self._schema[name] for name in form.columns})
            self._openers[key] = form.format.opener(schema, self._output)
        return self._openers[key]

    def open(self, form: Form, path: Path) -> OpenFile:
        sink = self.opener(form)(path.open("wb"))
        if form.start and isinstance(sink, TextSink):
            sink.append(sink.compress(form.start))
        return OpenFile(sink, form.format, None if form.columns == tuple(self._schema) else form.columns)


class TrackedFiles:
    """Without a state and staging it serves a dry run, and files are checked but go nowhere."""

    def __init__(
        self,
        pattern: Pattern,
        format: FileFormat,
        schema: pl.Schema,
        append: bool,
        backup: bool,
        output: str,
        target: str,
        state: State | None,
        staging: Staging | None,
        of_stream: bool,
    ) -> None:
        self._of_stream = of_stream
        self.schema, self.output, self.state = schema, output, state
        self._format, self._append, self._backup, self._staging = format, append, backup, staging
        self._folder = pattern.folder
        self._history = OutputHistory(state, pattern.folder)
        self._target = target
        self._delivery = staging.delivery if staging else Delivery("")
        # Only then can a stamp come again after another, as a weekday does, with files that must be told apart.
        self._keeps_lists = pattern.has(Date) and pattern.has(Column) and not pattern.has(Number)
        is_one_file = not pattern.has(Column)
        # A repeat or a correction of the last push writes the same files, and keeps their backups.
        last_naming = self._history.find_naming(self._delivery)
        self._repeats_last_push = last_naming is not None
        time, number = last_naming or (datetime.datetime.now(), 0)
        pattern = pattern.dated(time)
        series = str(pattern)
        if pattern.has(Number):
            number = number or max(pattern.highest_number(), self._history.get_last_number(series)) + 1
            pattern = pattern.numbered(number)
        self._naming = Naming(time, number, series, str(pattern))
        if staging and is_one_file and (path := self._folder / pattern.filled({})).parent.is_dir():
            staging.lock(path)
        listed = self._history.list_files(self._naming.stamp)
        self._earlier = {name: entry for name, entry in listed.items() if (self._folder / name).is_file()}
        self._namer = Namer(pattern, {name: entry.digest for name, entry in self._earlier.items()} if append else {})
        self.openers = Openers(schema, output)
        self.openers.opener(Form(format, tuple(schema)))
        self._done: dict[str, tuple[Entry, Move]] = {}
        self._staged = itertools.count()

    def plan(self, values: Sequence[str | None]) -> Planned:
        """Once its staged file has been written, pass it to `note_written`."""
        name, digest = self._namer.name(values)
        move = Move(self._new_staged(), self._folder / name)
        if self._staging and self._staging.check(move.target):
            move.staged.touch(PRIVATE_MODE)
        form = Form(self._format, tuple(self.schema))
        if self._append and (size := read_size(move.target)):
            is_ours = self._earlier.get(name) == (digest, size)
            if found := continuation(move.target, self._format, self.schema, is_ours, self._of_stream):
                form, move = Form(found.format, found.columns, found.start), move._replace(action="append", offset=size)
        return Planned(form, name, digest, move)

    def note_written(self, file: Planned) -> None:
        if self._staging and file.move.target.exists():
            copy_access(file.move.target, file.move.staged)
        self._done[file.name] = Entry(file.digest, file.move.offset + file.move.staged.stat().st_size), file.move

    def finish(self) -> None:
        """Stages the moves and the next state. Removals come first, for file systems that ignore case."""
        if self.state is None or self._staging is None:
            return
        delivery = self._delivery
        files = {name: entry for name, (entry, _) in self._done.items()}
        records = None
        if not self._append:
            delivery.is_repeat_for[self._target] = self._repeats_last_push
            moves = self._list_replacements()
        elif (records := self._admit()) is None:
            return
        elif self._target in delivery.skipped_targets:
            files = self._earlier
            moves = []
        else:
            files = self._earlier | files
            moves = [move for _, move in self._done.values()]
        for move in moves:
            self._staging.add(move)
        if self._append or not self._repeats_last_push or files != self._history.list_files(self._naming.stamp):
            self._history.stage(self._naming, files, delivery, records, keeps_lists=self._keeps_lists)

    def _admit(self) -> list[DeliveryRecord] | None:
        """Return the records to store, or None if the files and their history have the delivery already."""
        delivery = self._delivery
        earlier, legacy_ids = self._history.list_deliveries()
        records = delivery.admit(self._target, self.output, earlier)
        if records and (delivery.matches_legacy_id(legacy_ids) or self._repeats_legacy_rows()):
            delivery.set_skipped(self._target, True)
        return records

    def _repeats_legacy_rows(self) -> bool:
        """Whether the last push was by format version 1, and the files end with exactly the staged bytes."""
        if not (self._history.ends_with_legacy_delivery and self._delivery.may_repeat_legacy_delivery):
            return False
        moves = [move for _, move in self._done.values()]
        return bool(moves) and all(move.action == "append" and _ends_with(move.target, move.staged) for move in moves)

    def _list_replacements(self) -> list[Move]:
        moves: list[Move] = []
        for name, entry in self._earlier.items():
            if name not in self._done:
                path = self._folder / name
                self._delivery.require_replaceable(self._target, path)
                # A file that someone has changed since is backed up, never dropped.
                moves += self._keep(path) if self._needs_backup(name) or read_size(path) != entry.size else []
                moves.append(Move(self._new_staged(), path, "remove"))
        for name, (_, move) in self._done.items():
            is_checked = self._needs_backup(name) or self._target in self._delivery.protected_targets
            if is_checked and move.target.is_file() and not filecmp.cmp(move.staged, move.target, shallow=False):
                self._delivery.require_replaceable(self._target, move.target)
                moves += self._keep(move.target)
            moves.append(move)
        return moves

    def _needs_backup(self, name: str) -> bool:
        entry = self._earlier.get(name)
        is_from_same_delivery = self._repeats_last_push and entry and entry.size == read_size(self._folder / name)
        return self._backup and not is_from_same_delivery

    def _keep(self, path: Path) -> list[Move]:
        """The move that makes the backup. It works on a second name, so a repeat cannot back up the new file."""
        staged = self._new_staged()
        try:
            os.link(path, staged)
        except OSError:
            staged.touch(PRIVATE_MODE)
            copy_access(path, staged)
            shutil.copyfile(path, staged)
        return [Move(staged, path.with_name(path.name + BACKUP))]

    def _new_staged(self) -> Path:
        return self.state.staging / f"file-{next(self._staged)}" if self.state else Path(os.devnull)


def _ends_with(path: Path, suffix_path: Path) -> bool:
    size = suffix_path.stat().st_size
    if not 0 < size <= path.stat().st_size:
        return False
    with path.open("rb") as file, suffix_path.open("rb") as suffix:
        file.seek(-size, os.SEEK_END)
        return hashlib.file_digest(file, "sha256").digest() == hashlib.file_digest(suffix, "sha256").digest()
