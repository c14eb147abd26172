"""Blocks that workers fetch by themselves give what the driver's own reading gives."""

# ruff: noqa: F811
import datetime
import json
import os
import pickle
from concurrent.futures import Future
from pathlib import Path

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rowmill as rm
from rowmill.columns import ROW
from rowmill.connectors import csv_reader, csv_spans, input_file, spans, text_stream
from rowmill.errors import InputError
from tests.helpers import save
from tests.object_store import bucket, s3_server  # noqa: F401


class Elsewhere:
    """A runner whose tasks and results must pickle."""

    workers = 2

    def sees(self, path):
        return path.name != "laptop.csv"

    def submit(self, task, *args):
        future = Future()
        task, args = pickle.loads(pickle.dumps((task, args)))
        future.set_result(pickle.loads(pickle.dumps(task(*args))))
        return future


def records(source, rows=None, largest=None):
    """Each record's values, or its cause and text, up to the first fatal one."""
    found = []
    for reader in source.open(lambda notice: None):
        for sent in map(pickle.dumps, reader.blocks(rows)):
            assert largest is None or len(sent) < largest
            block = pickle.loads(sent)
            parsed = block.read()
            by_place = {row.pop(ROW): row for row in parsed.rows.to_dicts()}
            for bad in parsed.unreadable:
                places = bad.rows[ROW].to_list()
                causes = [bad.cause] * len(places) if isinstance(bad.cause, str) else bad.cause
                texts = block.texts(places)
                texts = [None] * len(places) if texts is None else texts
                by_place |= {p: (c, None if bad.fatal else t) for p, c, t in zip(places, causes, texts, strict=True)}
            found += [by_place[place] for place in range(parsed.records)]
            if any(bad.fatal for bad in parsed.unreadable):
                return found
    return found


def assert_same(source, rows=None):
    expected = records(source)
    assert records(source.spread(Elsewhere()), rows, largest=3000) == expected
    return expected


FIELDS = st.sampled_from(["a", "", '"b\nc"', '"\r\n,\n"', '"""\n"""', '9" x', '"', '"a"b', "Total", "1", '",",', "é"])


@pytest.mark.slow
@settings(max_examples=300)
@given(
    st.lists(st.lists(FIELDS, min_size=1, max_size=3), max_size=12),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.booleans(),
    st.integers(1, 3),
)
def test_any_text_at_any_cut(lines, end, is_ended, rows):
    text = end.join(["\ufefftitle", "x,y", *map(",".join, lines)]) + end * is_ended
    assert_same(rm.read(save("t.csv", text), sep=",", skip=1, skip_footer=0), rows)


@pytest.mark.parametrize("rows", [1, 2, 7, None])
@pytest.mark.parametrize("end", ["\n", "\r\n"])
def test_json_lines(rows, end):
    lines = [json.dumps({"n": n, "text": "x" * (n * 7 % 50)}) for n in range(40)] + ["", "{bad", '{"late": 1.5}']
    found = assert_same(rm.read(save("t.jsonl", "\ufeff" + end.join(lines))), rows)
    assert found[-1] == {"n": None, "text": None, "late": 1.5}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("t.csv", "a,b\n1,2\n3," + "x" * 900_000 + "\n5,6\n"),
        ("t.csv", 'a,b\n1,2\n3,"' + "x\n" * 450_000),
        ("t.jsonl", '{"a":1}\n{"a":"' + "x" * 900_000 + '"}\n{"a":3}\n'),
    ],
    ids=["line", "quote", "json"],
)
def test_a_record_past_the_limit(monkeypatch, name, text):
    for module in (csv_reader, csv_spans, spans, text_stream):
        monkeypatch.setattr(module, "MAX_RECORD_BYTES", 400_000)
    monkeypatch.setattr(input_file.InputFile, "block_bytes", lambda *_: 50_000)  # An eighth of the limit, as usual.
    _, (cause, _) = assert_same(rm.read(save(name, text)))
    assert "longer than the limit" in cause


def test_files_and_objects_of_many_blocks(bucket):
    frame = pl.DataFrame({"n": range(20_000)}).with_columns(
        text=pl.format('line {}\n"more" text, and more', "n"),
        kind=pl.lit("b", pl.Enum(["a", "b"])),
        day=datetime.date(2024, 1, 2),
    )
    frame.write_csv("t.csv")
    frame.write_ndjson("t.jsonl")
    frame.write_parquet("t.parquet", row_group_size=3000)
    frame.write_parquet("arrow.parquet", row_group_size=3000, use_pyarrow=True)
    frame.clear().write_parquet("empty.parquet")
    for name in ("t.csv", "t.jsonl", "t.parquet", "arrow.parquet", "empty.parquet"):
        expected = assert_same(rm.read(name, types={"n": int}))
        assert len(expected) == 20_000 * (name != "empty.parquet")
        stored = rm.read(bucket.put(name, Path(name).read_bytes()), types={"n": int}).spread(Elsewhere())
        assert records(stored, largest=3000) == expected
        assert stored.open(print)[0].columns == rm.read(name, types={"n": int}).open(print)[0].columns


def test_other_inputs_carry_their_data(bucket):
    wide = pl.DataFrame({"n": pl.Series([1 << 100], dtype=pl.Int128)})
    wide.write_parquet("wide.parquet")
    assert assert_same(rm.read(bucket.put("wide.parquet", Path("wide.parquet").read_bytes()))) == wide.to_dicts()
    assert assert_same(rm.read(save("t.csv", "a\né\n".encode("utf-16")))) == [{"a": "é"}]
    (reader,) = rm.read(save("laptop.csv", "a\n1\n")).spread(Elsewhere()).open(print)
    (block,) = reader.blocks(None)
    Path("laptop.csv").unlink()
    assert block.read().rows["a"].to_list() == ["1"]


def test_a_worker_with_no_such_file_or_another_says_so():
    (reader,) = rm.read(save("t.csv", "a\n1\n")).spread(Elsewhere()).open(print)
    (block,) = reader.blocks(None)
    os.utime("t.csv", (1, 1))
    with pytest.raises(InputError, match="changed while the job ran"):
        block.read()
    Path("t.csv").unlink()
    with pytest.raises(InputError, match="all machines share"):
        block.read()
