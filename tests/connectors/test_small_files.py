"""Many small files share blocks and skip the sniffing, and give what each gives when it is pushed alone."""

import pickle
import tempfile
from pathlib import Path

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rowmill as rm
from rowmill.connectors import csv_reader
from rowmill.engine.inputs import InputBatches

VALUES = [b"1", b"22", b"x", b"", b"NA", b"a b", b"\xc3\xa9", b'"q,;"', b'"two\nlines"', b'""', b'"a""b"', b"total"]
ODD_LINES = [b"", b" ", b",,", b",", b"1", b"1,2", b"1,2,3,4", b"1,2,3,", b"\xff,2,3", b'9" nail,2,3', b'"a"b,2,3']
ODD_LINES += [b"Total,1,2", b"\xef\xbb\xbf1,2,3", b"a,b,c", b"1;2;3", b"1, 2, 3", b"1,2,3\r4,5,6"]
ENDINGS = [b"Total,1,2", b" TOTALS:,,3", b'Total,1,"2\n"', b"Total,1,2\n,,\n ", b'"never closed,2,3']
HEADERS = [b"a,b,c"] * 8 + [b"c,a,b", b'"a","b","c"', b"a;b;c", b"a, b, c", b"a,b,c,", b"\na,b,c", b"sep=,\na,b,c"]
OPTIONS = [{}, {}, {"totals": "drop"}, {"totals": "keep"}, {"ragged": True}, {"null": "NA"}, {"types": {"b": int}}]
OPTIONS += [{"quote": False}, {"sep": ","}, {"encoding": "cp1252"}, {"header": True, "names": ["a", "b", "c"]}]


def rarely(values, usual):
    return st.sampled_from([usual] * 3 * len(values) + values)


@st.composite
def small_file(draw):
    header = draw(st.sampled_from(HEADERS))
    row = st.lists(st.sampled_from(VALUES), min_size=3, max_size=3).map((b";" if b";" in header else b",").join)
    trailing = draw(rarely([b","], b""))
    lines = [draw(rarely(ODD_LINES, None)) or line + trailing for line in draw(st.lists(row, max_size=5))]
    lines += filter(None, [draw(rarely(ENDINGS, None))])
    end = draw(rarely([b"\r\n", b"\r"], b"\n"))
    return draw(rarely([b"\xef\xbb\xbf"], b"")) + end.join([header, *lines]) + draw(rarely([b"", end * 2], end))


def outcome(data, **options):
    """The rows with their files, the rejects and the number of records, or the error's message."""
    rows, bad = rm.collect(), rm.collect()
    try:
        report = rm.Pusher(rejects=bad, **options).always(rm.source_file(), rows).push(data, quiet=True)
    except rm.RowmillError as error:
        return str(error)
    return rows.frame.to_dicts(), bad.frame.to_dicts(), report.rows


def write(folder, texts):
    paths = [Path(folder, f"in{number:03}.csv") for number in range(len(texts))]
    for path, text in zip(paths, texts, strict=True):
        path.write_bytes(text)
    return paths


def blocks(pattern):
    return [batch.origin.block for batch in InputBatches(rm.read(pattern).open(print)).batches(None, joins=True)]


@pytest.mark.slow
@settings(max_examples=100)
@given(st.lists(small_file(), min_size=2, max_size=8), st.sampled_from(OPTIONS))
def test_small_files_give_what_each_gives_alone(texts, options):
    with tempfile.TemporaryDirectory() as folder:
        rows, rejects, records, error = [], [], 0, None
        paths = write(folder, texts)
        for path in paths:
            try:
                fits = set(rm.read(path, **options).open(len)[0].columns.schema) == {"a", "b", "c"}
            except rm.RowmillError:
                fits = False
            if not fits:
                path.write_bytes(b"a,b,c\n")
            if isinstance(alone := outcome(rm.read(path, **options)), str):
                error = error or alone
            else:
                rows, rejects, records = rows + alone[0], rejects + alone[1], records + alone[2]
        assert outcome(rm.read(f"{folder}/*.csv", **options)) == (error or (rows, rejects, records))


@settings(max_examples=30)
@given(st.lists(small_file(), min_size=2, max_size=8), st.none() | st.integers(1, 12), st.sampled_from([None, 0.5]))
def test_limit_and_sample_choose_the_same_rows_as_in_blocks_of_one_file(texts, limit, sample):
    with tempfile.TemporaryDirectory() as folder:
        write(folder, texts)
        pattern, options = f"{folder}/*.csv", {"limit": limit, "sample": sample}
        assert outcome(pattern, **options) == outcome(pattern, batch_rows=1000, **options)


def test_files_that_start_alike_are_sniffed_once_and_share_a_block(monkeypatch):
    write(".", [b"a,b\n%d,x\n" % number for number in range(50)])
    sniffed, read_start = [], csv_reader.read_start
    monkeypatch.setattr(csv_reader, "read_start", lambda *args, **more: sniffed.append(1) or read_start(*args, **more))
    assert [block.read().records for block in blocks("*.csv")] == [50]
    assert len(sniffed) == 1


def test_a_push_parses_them_together_and_counts_only_their_records(monkeypatch):
    write(".", [b"a,b\n1,2\n,\n3,4\n", b"a,b\n5,6\n \n", b"a,b\n7,8\nshort", b"a,b\n9,0\n"])
    parsed, read = [], csv_reader.CsvBlock.read
    monkeypatch.setattr(csv_reader.CsvBlock, "read", lambda block: parsed.append(1) or read(block))
    rows, rejects, _ = outcome("*.csv")
    assert [row["file"] for row in rows] == ["in000.csv", "in000.csv", "in001.csv", "in002.csv", "in003.csv"]
    assert [(bad["file"], bad["record"], bad["text"]) for bad in rejects] == [("in002.csv", 2, "short")]
    assert len(parsed) == 1


@pytest.mark.parametrize("pattern", ["linked/*.csv", "link*.csv", "real/../real/*.csv"])
def test_an_output_that_a_glob_reaches_through_a_link_is_refused(pattern):
    Path("real").mkdir()
    paths = write("real", [b"a,b\n1,2\n"] * 2)
    Path("linked").symlink_to("real")
    Path("link.csv").symlink_to(paths[1])
    with pytest.raises(rm.JobError, match="both an input and an output"):
        rm.Pusher().always(paths[1]).push(pattern)


def test_blocks_are_the_same_each_time_and_can_be_pickled():
    write(".", [b"a,b\n" + b"%d,some words\n" % number * 1000 for number in range(60)])
    first, second = blocks("*.csv"), pickle.loads(pickle.dumps(blocks("*.csv")))
    assert 1 < len(first) < 10
    assert first == second
    assert pl.concat([block.read().rows for block in second])["a"].to_list() == [str(n // 1000) for n in range(60_000)]


def test_a_row_that_fails_in_a_step_is_reported_under_its_own_file():
    write(".", [b"a,b\n1,2\n3,4", b"a,b\n", b"a,b\n5,6\n\n7,oops\n", b"a,b\n8,9\n"])
    step, bad = pl.col("b").cast(pl.Int64).alias("n"), rm.collect()
    with pytest.raises(rm.BadRowError, match=r"^in002.csv, record 2: in step 1"):
        rm.Pusher().always(step, rm.collect()).push("*.csv")
    rm.Pusher(rejects=bad).always(step, rm.collect()).push("*.csv")
    assert bad.frame.select("file", "record", "text").rows() == [("in002.csv", 2, "7,oops")]


def test_a_later_file_with_other_columns_is_refused_before_any_row_moves():
    write(".", [b"a,b\n1,2\n"] * 5 + [b"a,c\n1,2\n"])
    with pytest.raises(rm.InputError, match="has no column"):
        InputBatches(rm.read("*.csv").open(print))


def test_a_file_whose_header_changes_after_the_check_is_not_joined():
    paths = write(".", [b"a,b\n1,2\n"] * 5)
    input_batches = InputBatches(rm.read("*.csv").open(print))
    paths[3].write_bytes(b"b,a\n20,10\n")
    with pytest.raises(rm.InputError, match=r"in003\.csv.*changed"):
        list(input_batches.batches(None, joins=True))
