"""A .json file gives the same records in blocks of any size as in one, and those that Python's json module finds.

The first byte is the size of a block.
"""

import json
import re
from pathlib import Path
from typing import Any

from fuzz.records import BAD, FATAL, ONE_BLOCK, REFUSED, records_of
from rowmill.connectors.api import read

SEEDS = [
    b'\x05[{"a":"x\\"],","b":[1,{"c":null}]},\n {"a":"\\\\"}]',
    b'\x03{"a":1}\r\n{"a":2.5,"b":true} {"a":{"b":[]}}',
    b'\x01[1,"x",[],{}, {"a":"\\u00e9"}]',
]
WORDS = [b'{"a":', b'"b":', b"},{", b"null", b"true", b"1.5", b"1e9", b'"x"', b"[]", b"{}", b"\\\\", b'\\"', b"\\u0000"]


def check(data: bytes, folder: Path) -> None:
    size, text, path = sum(data[:1]) % 64 + 1, data[1:], folder / "input.json"
    path.write_bytes(text)
    whole, cut = (records_of(read(path), block_bytes) for block_bytes in (ONE_BLOCK, size))
    assert kinds(cut) == kinds(whole), f"in blocks of {size}: {cut}, in one: {whole}"
    if not text.lstrip(b" \t\r\n").startswith(b"["):
        return
    try:
        expected = json.loads(without_spare_commas(text).decode(), object_pairs_hook=first_of_each_name)
    except RecursionError:
        return
    except ValueError:
        assert set(kinds(whole)) & {BAD, FATAL, REFUSED}, f"text that is not JSON gave only good rows: {whole}"
        return
    assert FATAL not in whole, f"valid JSON ends the run: {whole}"
    for records in (whole, cut):
        assert len(records) == len(expected), f"the json module: {expected}, rowmill: {records}"
        assert all(found == BAD or holds(found, value) for found, value in zip(records, expected, strict=True)), (
            f"the json module: {expected}, rowmill: {records}"
        )


def without_spare_commas(text: bytes) -> bytes:
    """The reader passes over a comma with no record on one side, as hand editing leaves them. No value is lost."""
    return re.sub(rb'("(?:[^"\\]|\\.)*")|(\[)[\s,]+|,\s*(?=[,\]])', rb"\1\2", text)


def first_of_each_name(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    return dict(reversed(fields))


def kinds(records: list[Any]) -> list[str]:
    return [record if isinstance(record, str) else "a row" for record in records]


def holds(found: Any, value: Any) -> bool:
    """A field that is missing is null, and a column of mixed kinds holds each value's JSON as text."""
    if isinstance(found, str) and not isinstance(value, str):
        return True
    if isinstance(found, dict) and isinstance(value, dict):
        return all(holds(found.get(name), value.get(name)) for name in {*found, *value})
    if isinstance(found, list) and isinstance(value, list):
        return len(found) == len(value) and all(map(holds, found, value, strict=True))
    return bool(found == value)
