"""A musiXmatch file gives the same songs in blocks of any size as a plain reading of its lines does.

The first byte is the size of a block.
"""

import re
from pathlib import Path
from typing import Any

from fuzz.records import BAD, FATAL, ONE_BLOCK, REFUSED, records_of
from rowmill.connectors.api import read

SEEDS = [
    b"\x09# songs\n%i,love,you\nTRA,1,1:3,2:1,3:2\r\nTRB,2, 2:4 ,\n%i,love,you\nTRC,3\n",
    b"\x02%a,a,\xc3\xa9\rT,1,3:1",
]
WORDS = [b",1:1", b"\n%", b"\n#", b"\r\n", b"999999999999999999", b"\xc3\xa9", b"\xef\xbb\xbf"]
SONG = re.compile(rb"([^,]+),([^,:]+)((?:, *\d{1,18}:\d{1,18} *)*)(?:, *)?")


def check(data: bytes, folder: Path) -> None:
    size, text, path = sum(data[:1]) % 64 + 1, data[1:], folder / "input.mxm"
    path.write_bytes(text)
    whole, cut = (records_of(read(path), block_bytes) for block_bytes in (ONE_BLOCK, size))
    assert cut == whole, f"in blocks of {size}: {cut}, in one: {whole}"
    if not text.startswith((b"\xff\xfe", b"\xfe\xff", b"\0\0\xfe\xff")):  # The marks of UTF-16 and UTF-32.
        expected = line_by_line(text.removeprefix(b"\xef\xbb\xbf"))
        assert whole == expected, f"line by line: {expected}, rowmill: {whole}"


def line_by_line(text: bytes) -> list[Any]:
    lines = [line.lstrip(b" ") for line in re.split(rb"[\r\n]", text)]
    first, *rest = [line for line in lines if line and not line.startswith(b"#")] or [b""]
    if not first.startswith(b"%") or first.decode(errors="replace").encode() != first:
        return [REFUSED]
    vocabulary = [word.strip() for word in first[1:].decode().rstrip(", ").split(",")]
    records = [FATAL if line.startswith(b"%") else song(line, vocabulary) for line in rest if line != first]
    return records[: records.index(FATAL) + 1] if FATAL in records else records


def song(line: bytes, vocabulary: list[str]) -> Any:
    if not (match := SONG.fullmatch(line)) or line.decode(errors="replace").encode() != line:
        return BAD
    pairs = [(int(index), int(count)) for index, count in re.findall(rb"(\d+):(\d+)", match[3])]
    if len(dict(pairs)) < len(pairs) or not all(0 < index <= len(vocabulary) for index, _ in pairs):
        return BAD
    words, counts = [vocabulary[index - 1] for index, _ in pairs], [count for _, count in pairs]
    return {"track_id": match[1].decode(), "mxm_id": match[2].decode(), "words": words, "counts": counts}
