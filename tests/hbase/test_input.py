import pickle
import random

import polars as pl
import pytest

import rowmill as rm
from rowmill.errors import BadRowError, InputError, JobError
from tests.hbase.fixtures import Table


def read(source, **job):
    rows = rm.collect()
    rm.Pusher(**job).always(rows).push(source)
    return rows.frame


def blocks(source, rows=None):
    (reader,) = source.open(print)
    return reader.blocks(rows)


@pytest.fixture(scope="module")
def spread(hbase):
    """Sparse rows in five regions, one of them empty. One qualifier shows only in the last row."""
    chance = random.Random(1)
    keys = [f"{chance.choice('012389abcdef')}{chance.getrandbits(40):010x}" for _ in range(9000)]
    rows = {
        key: {f"d:{name}": f"{name} {key} é" for name in chance.sample("abcd", chance.randint(1, 4))} for key in keys
    }
    rows |= {"33333333": {"d:a": "a region's first key"}, "zzz": {"d:late": "0042"}}
    rows |= {"66666666": {"d:b": "another"}}
    expected = [
        {"_key": key} | {name: rows[key].get(f"d:{name}") for name in [*"abcd", "late"]} for key in sorted(rows)
    ]
    return Table(hbase).create_in_regions(5).put(rows), expected


@pytest.mark.parametrize("batch_rows", [None, 700])
def test_every_cell_arrives_in_key_order(spread, batch_rows):
    table, expected = spread
    frame = read(table.url, batch_rows=batch_rows)
    assert frame.columns == ["_key", "a", "b", "c", "d", "late"]
    assert frame.to_dicts() == expected


def test_blocks_are_read_by_themselves_in_any_order(spread):
    table, expected = spread
    copies = [pickle.loads(pickle.dumps(block)) for block in blocks(rm.read(table.url), 1000)]
    frames = [block.read().rows for block in reversed(copies)]
    assert len(frames) > 4
    assert pl.concat(frames[::-1]).select(*expected[0]).to_dicts() == expected


def test_a_cluster_copies_a_table(spread, hbase_table, cluster):
    table, expected = spread
    rows = rm.collect()
    rm.Pusher(batch_rows=1000).always(rows, rm.write(hbase_table.url)).push(table.url, cluster=cluster.address)
    assert rows.frame.to_dicts() == expected
    assert hbase_table.rows() == table.rows()


def test_names_choose_columns_and_keep_every_row(spread):
    table, expected = spread
    rows = rm.collect()
    report = rm.Pusher().always(rows).push(rm.read(table.url, names=["late", "d:a", "misspelt"]))
    assert rows.frame.columns == ["_key", "late", "d:a", "misspelt"]
    assert rows.frame.rows() == [(row["_key"], row["late"], row["a"], None) for row in expected]
    assert ["misspelt" in notice for notice in report.notices] == [True]


def test_a_limit_takes_the_first_keys(spread):
    table, expected = spread
    assert read(rm.read(table.url, names="a"), limit=3)["_key"].to_list() == [row["_key"] for row in expected[:3]]


def test_text_stays_text_until_it_is_given_a_type(hbase_table, working_directory):
    hbase_table.create().put({"1": {"d:n": "0042", "d:x": "1,5"}, "2": {"d:n": "", "d:x": "2"}, "3": {"d:n": "many"}})
    assert read(hbase_table.url)["n"].to_list() == ["0042", "", "many"]
    with pytest.raises(JobError, match="types="):
        rm.Pusher().always((pl.col("n") + pl.col("x")).alias("sum")).push(hbase_table.url)
    typed = rm.read(hbase_table.url, types={"_key": int, "n": int, "x": float}, decimal_comma=True)
    assert read(typed, rejects="rejects.csv").rows() == [(1, 42, 1.5), (2, None, 2.0)]
    assert "many" in (working_directory / "rejects.csv").read_text()


def test_names_that_could_be_mistaken_show_their_family(hbase_table):
    cells = ["a:x", "b:x", "a:only", "a:_key", "b:", "a:b:only", "a:dc:title"]
    hbase_table.create("ab").put({"r": {cell: cell for cell in cells}})
    names = {cell: cell for cell in cells} | {"a:only": "only", "a:dc:title": "dc:title"}
    assert read(hbase_table.url).to_dicts() == [{"_key": "r"} | {names[cell]: cell for cell in cells}]
    family = rm.read(hbase_table.url, settings={"family": "b"})
    assert read(family).to_dicts() == [{"_key": "r", "b:": "b:", "x": "b:x"}]
    with pytest.raises(JobError, match=r"families a, b.*'a:x'"):
        read(rm.read(hbase_table.url, names="x"))
    with pytest.raises(JobError, match="no column family 'c'"):
        read(rm.read(hbase_table.url, settings={"family": "c"}))


def test_bytes_that_are_not_utf8_make_bad_rows_unless_asked_for(hbase_table, working_directory):
    rows = {
        "a": {"d:v": "1", "d:n": "1"},
        "b": {"d:v": b"\xff", "d:n": "2"},
        "c": {b"d:\xfe": "3"},
        b"d\x80": {"d:v": "4"},
    }
    hbase_table.create().put(rows)
    with pytest.raises(BadRowError, match=r"row 'b' has bytes that are not UTF-8 in the column 'v'"):
        read(hbase_table.url)
    assert read(rm.read(hbase_table.url, types={"n": int}), rejects="rejects.csv").rows() == [("a", 1, "1")]
    rejects = (working_directory / "rejects.csv").read_text().splitlines()[1:]
    assert [text in line for text, line in zip(["'b'", r"d:\xfe", r"d\x80"], rejects, strict=True)] == [True] * 3
    raw = read(rm.read(hbase_table.url, names="v", types={"_key": pl.Binary, "v": pl.Binary}))
    assert raw.rows() == [(b"a", b"1"), (b"b", b"\xff"), (b"c", None), (b"d\x80", b"4")]


def test_a_column_that_appears_during_the_run_is_not_dropped_silently(hbase_table):
    hbase_table.create().put({"a": {"d:x": "1"}, "b": {"d:x": "2"}})
    (block,) = blocks(rm.read(hbase_table.url))
    hbase_table.put({"b": {"d:new": "3"}, "c": {"d:x": "4"}})
    parsed = block.read()
    assert parsed.rows["_key"].to_list() == ["a", "c"]
    assert "row 'b' got the cell 'd:new'" in parsed.unreadable[0].cause[0]


def test_large_cells_make_small_blocks(hbase_table):
    hbase_table.create().put({f"{number:03}": {"d:x": "x" * 300_000} for number in range(80)})
    sizes = [block.read().rows["x"].str.len_bytes().sum() for block in blocks(rm.read(hbase_table.url))]
    assert sum(sizes) == 80 * 300_000
    assert max(sizes) < 10 << 20


def test_too_many_columns_are_refused_but_can_be_chosen_from(hbase_table):
    hbase_table.create().put({"r": {f"d:{number}": str(number) for number in range(5000)}})
    with pytest.raises(InputError, match=r"more than 4,096 columns.*names="):
        read(hbase_table.url)
    assert read(rm.read(hbase_table.url, names="77")).rows() == [("r", "77")]


def test_a_missing_table_and_an_empty_one(hbase_table):
    hbase_table.create()
    assert read(hbase_table.url).shape == (0, 1)
    with pytest.raises(InputError, match=f"no table '{hbase_table.name}x'. Did you mean '{hbase_table.name}'"):
        read(hbase_table.url + "x")
