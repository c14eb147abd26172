"""The fast path for delimited text gives the result, or the error, of the ordinary comparison."""

import gzip
import tempfile
from pathlib import Path
from unittest.mock import patch

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rowmill as rm
from rowmill.engine.job import PushOptions
from rowmill.feeds import diff_prefilter
from rowmill.feeds.comparison_options import ComparisonOptions
from rowmill.feeds.diff import Comparison
from rowmill.feeds.diff_input import DiffInput

KEYS = [
    *"123456789",
    "",
    '""',
    " 1",
    "2 ",
    '"3"',
    '" 4"',
    "a",
    " a",
    '"a""b"',
    "a key with more than 16 bytes",
    "Total",
]
VALUES = ["", '""', "x", '"x"', "y", "5", " 5", "\u00e9", '"a,b"', '"a\nb"', '"a\r\nb"', '"a""b"', "z" * 70]
RECORDS = st.tuples(st.sampled_from(KEYS), st.sampled_from(VALUES), st.sampled_from(VALUES)).map(",".join)
IRREGULAR_RECORDS = st.sampled_from(["", " ", ",,", "1,x", "1,x,y,z", '1,a"b,c', '1,"a"b,c', '1,"a,b', "1,x\r2,y"])


@st.composite
def generate_file_pair(draw):
    shared = draw(st.lists(RECORDS, min_size=1, max_size=8, unique_by=lambda record: record.partition(",")[0]))
    shared += draw(st.lists(IRREGULAR_RECORDS, max_size=1)) if draw(st.integers(0, 3)) == 0 else []
    files = []
    for _ in range(2):
        records = draw(st.permutations(shared + draw(st.lists(RECORDS, max_size=2))))
        line_ending = draw(st.sampled_from(["\n", "\r\n"]))
        text = line_ending.join(["id,a,b", *records]) + draw(st.sampled_from([line_ending, ""]))
        files.append(text.encode())
    return files


def compare_files(old, new, key, duplicates, min_input_bytes, block_bytes):
    with patch.multiple(
        diff_prefilter, BLOCK_BYTES=block_bytes, MIN_INPUT_BYTES=min_input_bytes, MAX_REMAINING_FRACTION=100
    ):
        try:
            inputs = [DiffInput.open_sources(side, [rm.read(path)]) for side, path in (("old", old), ("new", new))]
            result = Comparison(*inputs, key, ComparisonOptions(), "_old_", duplicates).run(PushOptions())
        except rm.RowmillError as error:
            return str(error)
    return result.changes.collect().rows(), result.old, result.new


def count_removed_pairs(old, new, memory_bytes=1 << 28):
    readers = [rm.read(path).open(print) for path in (old, new)]
    remainder = diff_prefilter.remove_identical_records(*readers, ["id"], memory_bytes, None)
    return len(remainder.pair_hashes) if remainder and remainder.has_unique_pairs() else None


@pytest.mark.slow
@settings(max_examples=150)
@given(
    generate_file_pair(),
    st.sampled_from([("id",), ("b", "id")]),
    st.sampled_from(["error", "first", "last"]),
    st.sampled_from([20, 60, 4096]),
)
def test_prefilter_does_not_change_result(contents, key, duplicates, block_bytes):
    with tempfile.TemporaryDirectory() as directory:
        paths = [Path(directory, name) for name in ("old.csv", "new.csv")]
        for path, content in zip(paths, contents, strict=True):
            path.write_bytes(content)
        expected = compare_files(*paths, key, duplicates, 1 << 60, block_bytes)
        assert compare_files(*paths, key, duplicates, 0, block_bytes) == expected


@pytest.fixture
def products(working_directory, monkeypatch):
    monkeypatch.setattr(diff_prefilter, "BLOCK_BYTES", 1 << 16)
    ids = pl.Series(np.random.default_rng(0).permutation(60_000))
    frame = pl.DataFrame({"id": ids, "name": 'a "product", number ' + ids.cast(pl.String), "price": ids % 100})
    frame.write_csv("old.csv")
    return frame


@pytest.mark.parametrize("new_path", ["new.csv", "new.csv.gz", "part*.csv"])
def test_identical_records_are_removed_in_any_order(products, new_path):
    new = (
        products[100:]
        .with_columns(price=pl.col("price") + (pl.col("id") % 50 == 0))
        .sample(fraction=1, shuffle=True, seed=0)
    )
    new.write_csv("new.csv", line_terminator="\r\n")
    Path("new.csv.gz").write_bytes(gzip.compress(Path("new.csv").read_bytes(), 1))
    new[:999].write_csv("part1.csv")
    new[999:].write_csv("part2.csv")
    changed_ids = new.filter(pl.col("id") % 50 == 0)["id"]
    assert count_removed_pairs("old.csv", new_path) == new.height - len(changed_ids)
    actual = rm.diff("old.csv", new_path, "id").collect()
    assert actual["id"].cast(int).to_list() == [*changed_ids, *products["id"][:100]]


@pytest.mark.parametrize("side", ["old", "new"])
@pytest.mark.parametrize("price_change", [0, 1])
def test_duplicate_of_identical_record_is_reported_with_file_record_numbers(products, side, price_change):
    pl.concat([products, products[6].with_columns(pl.col("price") + price_change)]).write_csv("duplicate.csv")
    paths = ["duplicate.csv", "old.csv"] if side == "old" else ["old.csv", "duplicate.csv"]
    with pytest.raises(rm.InputError, match=rf"The {side} input .* record 7 and in duplicate\.csv, record 60001\."):
        rm.diff(*paths, "id")


@pytest.mark.parametrize(("start", "end"), [(0, 60_000), (100, 60_000), (0, 20_000), (25_000, 59_999)])
def test_inputs_in_same_order_may_differ_in_length(products, start, end):
    products[start:end].write_csv("new.csv")
    expected = [*products["id"][:start], *products["id"][end:]]
    assert count_removed_pairs("old.csv", "new.csv") == end - start
    for paths, kind in ((["old.csv", "new.csv"], "deleted"), (["new.csv", "old.csv"], "new")):
        actual = rm.diff(*paths, "id").select(pl.col("id").cast(int), "_change").collect()
        assert actual.rows() == [(key, kind) for key in expected]


def test_invalid_utf8_in_identical_records_is_reported(products):
    Path("bad.csv").write_bytes(Path("old.csv").read_bytes() + b"-1,\xff,1\n-2,a,1\n")
    with pytest.raises(rm.BadRowError, match="record 60001"):
        rm.diff("bad.csv", "bad.csv", "id")


def test_prefilter_gives_up_beyond_memory_budget_and_when_most_records_differ(products):
    products.with_columns(pl.col("price") + 1).write_csv("new.csv")
    products.reverse().write_csv("reversed.csv")
    half_size = Path("old.csv").stat().st_size // 2
    assert count_removed_pairs("old.csv", "old.csv", half_size) == products.height
    assert count_removed_pairs("old.csv", "reversed.csv", half_size) is None
    assert count_removed_pairs("old.csv", "new.csv") is None
