"""What a reader makes of a file, record by record, in a form that can be compared."""

from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any
from unittest import mock

from rowmill.columns import ROW
from rowmill.connectors.input_file import InputFile
from rowmill.errors import RowmillError
from rowmill.protocols import Reader, Source

BAD, FATAL, REFUSED = "a bad row", "a bad row that ends the run", "the file is refused"
ONE_BLOCK = 1 << 20


class Inline:
    """A cluster in this thread, so that readers cut their files into spans."""

    workers = 1

    def sees(self, path: Path) -> bool:
        return True

    def submit(self, task: Callable[..., Any], /, *args: Any) -> Future[Any]:
        future: Future[Any] = Future()
        future.set_result(task(*args))
        return future


def records_of(source: Source, block_bytes: int) -> list[Any]:
    """A dict for each good record and BAD for each bad one, up to FATAL. Or just REFUSED."""
    with mock.patch.object(InputFile, "block_bytes", return_value=block_bytes):
        try:
            (reader,) = source.open(lambda _: None)
            return _read(reader)
        except RowmillError:
            return [REFUSED]


def _read(reader: Reader) -> list[Any]:
    records: list[Any] = []
    for block in reader.blocks(None):
        parsed = block.read()
        assert dict(parsed.rows.drop(ROW).schema) == dict(reader.columns.schema), (
            "a block has other columns than its reader"
        )
        found = {row.pop(ROW): row for row in parsed.rows.to_dicts()}
        for bad in parsed.unreadable:
            places = bad.rows[ROW].to_list()
            found |= dict.fromkeys(places, FATAL if bad.fatal else BAD)
            texts = block.texts(places)
            assert texts is None or len(texts) == len(places), "a bad row has no text"
        assert sorted(found) == list(range(parsed.records)), "a record is lost, or counted twice"
        records += [found[place] for place in sorted(found)]
        if FATAL in records:
            return records[: records.index(FATAL) + 1]
    return records
