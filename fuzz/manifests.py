"""A stored folder with any manifest opens, or is refused with a RowmillError.

The first byte chooses the folder, and whether the other bytes are the manifest or edits to it. An edited one gets the
right checksum, or it would reach nothing but the test of that.
"""

import json
import shutil
import zlib
from contextlib import suppress
from pathlib import Path

from fuzz.edits import edited
from rowmill.errors import RowmillError
from rowmill.keys.map_table import open_committed
from rowmill.knn import stored
from rowmill.storage.manifest import MANIFEST
from rowmill.storage.state import State

SAMPLES = Path(__file__).resolve().parent.parent / "tests" / "formats" / "1"
KINDS = ("feed", "map", "reference")
SEEDS = [
    *(bytes([kind, 9, 0, 0]) for kind in range(len(KINDS))),
    bytes([len(KINDS)]) + json.dumps(json.loads((SAMPLES / "feed" / MANIFEST).read_bytes())).encode(),
]
WORDS = [b'"format_version":1', b'"crc32":', b'"files":{}', b"null", b"[[[[", b"NaN", b"1e999"]


def check(data: bytes, folder: Path) -> None:
    is_text, kind = divmod(sum(data[:1]) % (2 * len(KINDS)), len(KINDS))
    state = shutil.copytree(SAMPLES / KINDS[kind], folder / "deep" / "state")
    text = data[1:]
    if not is_text:
        body = edited(json.loads((state / MANIFEST).read_bytes()), text)
        if isinstance(body, dict):
            summed = {name: value for name, value in body.items() if name not in ("crc32", "format_version")}
            body["crc32"] = zlib.crc32(json.dumps(summed, sort_keys=True).encode())
        text = json.dumps(body).encode()
    (state / MANIFEST).write_bytes(text)
    with suppress(RowmillError):
        if KINDS[kind] == "reference":
            stored.read(state)
        elif (table := open_committed(state)) is not None:
            assert sum(rows.height for rows in table.scan()) >= 0
    with suppress(RowmillError), State(state) as opened:
        assert opened.new_file(".npy").parent == opened.staging
