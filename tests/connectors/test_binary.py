"""Fixed-width binary records, against the standard library's struct."""

import gzip
import struct
from pathlib import Path

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rowmill as rm
from rowmill.cli import main
from tests.connectors.common import push
from tests.helpers import rows_of, save

LAYOUT = {"i": "int16", "u": "uint64", "gap": "pad:3", "t": "text:8", "b": "bytes:2", "y": "bool", "v": "float32:2"}
FLOATS = st.floats(width=32, allow_nan=False)
ROW = st.fixed_dictionaries(
    {
        "i": st.integers(-(2**15), 2**15 - 1),
        "u": st.integers(0, 2**64 - 1),
        "t": st.none() | st.text("aé \n", min_size=1, max_size=4),
        "b": st.binary(min_size=2, max_size=2),
        "y": st.booleans(),
        "v": st.lists(FLOATS, min_size=2, max_size=2),
    }
)


@settings(max_examples=30)
@given(st.lists(ROW, max_size=9), st.sampled_from(["little", "big"]), st.sampled_from([None, 2]))
def test_records_are_read_and_written_as_struct_packs_them(rows, byte_order, batch_rows):
    packer = struct.Struct({"little": "<", "big": ">"}[byte_order] + "hQ3x8s2s?2f")
    packed = b"".join(packer.pack(r["i"], r["u"], (r["t"] or "").encode(), r["b"], r["y"], *r["v"]) for r in rows)
    options = {"layout": LAYOUT, "byte_order": byte_order}
    assert rows_of(save("in.dat", packed), batch_rows, **options) == rows
    push(rm.read("in.dat", **options), rm.write("out.bin", **options), batch_rows=batch_rows)
    assert Path("out.bin").read_bytes() == packed


def test_a_header_is_skipped_and_a_byte_order_mark_is_data():
    save("a.bin.gz", gzip.compress(b"\xff\xfe\xef\xbb\xbf\x01"))
    assert [row["n"] for row in rows_of("a.bin.gz", layout={"n": "uint8"})] == [255, 254, 239, 187, 191, 1]
    assert rows_of("a.bin.gz", layout={"n": "uint8"}, skip=5) == [{"n": 1}]


def test_text_ends_at_a_zero_byte_and_must_be_in_its_encoding():
    save("a.bin", b"ab\0zcaf\xe9")
    with pytest.raises(rm.BadRowError, match=r"record 2.*encoding"):
        rows_of("a.bin", layout={"t": "text:4"})
    assert rows_of("a.bin", layout={"t": "text:4"}, encoding="cp1252") == [{"t": "ab"}, {"t": "café"}]


def test_a_file_cut_short_ends_the_run_even_with_rejects():
    with pytest.raises(rm.BadRowError, match="record 3: the file ends after 1 of the record's 4 bytes"):
        rows_of(save("a.bin", bytes(9)), rejects="bad.csv", layout={"n": "int32"})


@pytest.mark.parametrize(
    ("field", "good", "bad"),
    [
        ("int8", "127", "128"),
        ("uint8", 1, -1),
        ("int32", 2.0, 2.5),
        ("int32", 1, None),
        ("float32", 1.5, 1e300),
        ("bool", 1, 2),
        ("text:2", "é", "éa"),
        ("text:2", "a", "\0a"),
        ("bytes:2", b"ab", b"a"),
        ("int8:2", [1, 2], [1]),
        ("int8:2", [1, 2], [1, 300]),
        ("int8:2", [1.0, 2.0], [1.0, 2.5]),
        ("float32:2", "[1, 2]", "[1, null]"),
    ],
)
def test_a_value_that_does_not_fit_is_a_bad_row_and_never_cut(field, good, bad):
    layout, rejects = {"x": field}, rm.collect()
    push(pl.DataFrame({"x": [good, good]}), rm.write("good.bin", layout=layout))
    push(pl.DataFrame({"x": [good, bad, good]}), rm.write("out.bin", layout=layout), rejects=rejects)
    assert Path("out.bin").read_bytes() == Path("good.bin").read_bytes() != b""
    assert rejects.frame["record"].to_list() == [2]


@pytest.mark.parametrize("layout", [{}, {"a": "text"}, {"a": "int3"}, {"a": "pad:1"}, {"a": "text:99999999999"}, "a"])
def test_a_bad_layout_is_refused(layout):
    with pytest.raises(rm.JobError, match="layout="):
        rm.read("a.bin", layout=layout)


def test_the_command_writes_appends_and_reads_records(capfd):
    for name, row in (("1.csv", "1,ab"), ("2.csv", "258,c")):
        options = ["--output-layout", "id=int16,name=text:3", "--output-byte-order", "big", "--append"]
        assert main(["copy", save(name, f"id,name\n{row}\n"), "-o", "a.bin", *options]) == 0
    assert Path("a.bin").read_bytes() == b"\0\1ab\0\1\2c\0\0"
    assert main(["copy", "a.bin", "--layout", "id=int16,name=text:3", "--byte-order", "big"]) == 0
    assert capfd.readouterr().out == "id,name\n1,ab\n258,c\n"
