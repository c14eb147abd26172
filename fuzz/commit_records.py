"""A folder with any commit record is opened, or is refused with a RowmillError.

The first byte chooses the file, and whether the other bytes are its text or edits to it.
"""

import json
import os
from contextlib import suppress
from pathlib import Path
from unittest import mock

from fuzz.edits import edited
from rowmill.errors import RowmillError
from rowmill.storage.journal import POINTER, PREPARED, RECORD, Record
from rowmill.storage.state import State

STAGING = "staging-0123456789abcdef"
MOVES = [
    [f"{STAGING}/new", "../replaced.csv", "replace", 0],
    [f"{STAGING}/more", "../appended.csv", "append", 4],
    [f"{STAGING}/gone", "../removed.csv", "remove", 0],
]
DOCUMENTS = {
    RECORD: {"moves": MOVES, "mark": None},
    PREPARED: {"moves": MOVES, "mark": {"store": "a database", "owner": "job", "commit": 1, "attempt": "1"}},
    POINTER: "../holder",
}
SEEDS = [
    seed
    for number, document in enumerate(DOCUMENTS.values())
    for seed in (bytes([number, 5, 0, 0]), bytes([number + len(DOCUMENTS)]) + json.dumps(document).encode())
]
WORDS = [b'"append"', b'"remove"', b"null", b"-1", b"\\u0000", b"\\ud800", b"[[[[", b"1e999", b"../"]


class LeavesTheFolder(BaseException):
    """A record moves the files that it names, so one that names any outside the fuzzer's folder is not tried."""


def check(data: bytes, folder: Path) -> None:
    is_text, number = divmod(sum(data[:1]) % (2 * len(DOCUMENTS)), len(DOCUMENTS))
    name, document = list(DOCUMENTS.items())[number]
    inside = folder.resolve() / "inside"
    state = inside / "deep" / "state"
    (state / STAGING).mkdir(parents=True)
    # The first also stops the removal of empty folders from going further up.
    for file in ("../../../floor", f"{STAGING}/new", f"{STAGING}/more", "../appended.csv", "../removed.csv"):
        (state / file).write_text("row\n")
    (state.parent / "holder").mkdir()
    elsewhere = [[str(state / staged), str(state / target), *how] for staged, target, *how in MOVES]
    (state.parent / "holder" / RECORD).write_text(json.dumps({"moves": elsewhere, "mark": None}))
    (state / name).write_bytes(data[1:] if is_text else json.dumps(edited(document, data[1:])).encode())

    def confine(*paths: Path) -> None:
        if not all(inside in Path(os.path.normpath(path)).parents for path in paths):
            raise LeavesTheFolder

    def read_confined(path: Path, read=Record.read) -> Record:
        confine(path)
        record = read(path)
        confine(*(path for move in record.moves for path in move[:2]))
        return record

    with (
        mock.patch.object(Record, "read", read_confined),
        mock.patch("os.fsync"),
        suppress(RowmillError, LeavesTheFolder),
        State(state, lambda mark: True),
    ):
        moves = json.loads(data[1:])["moves"] if is_text and name != POINTER else []
        assert all(move[2] in ("replace", "append", "remove") for move in moves if len(move) > 2), "an unknown action"
