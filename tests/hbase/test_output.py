import random

import polars as pl
import pytest

import rowmill as rm
from rowmill.errors import BadRowError, JobError, OutputError
from tests.hbase.test_input import read


def write(rows, url, job=None, **options):
    return rm.Pusher(**job or {}).always(rm.write(url, **options)).push(rows)


def test_a_file_becomes_a_table_and_comes_back(hbase_table, working_directory):
    (working_directory / "in.csv").write_text('id,name,code\n2,"Zoë, ""Z""",0042\n1,,\n3,"",NA\n')
    write("in.csv", hbase_table.url, key="id")
    assert hbase_table.rows() == {
        "1": {"d:id": "1"},
        "2": {"d:id": "2", "d:name": 'Zoë, "Z"', "d:code": "0042"},
        "3": {"d:id": "3", "d:name": "", "d:code": "NA"},
    }
    assert read(hbase_table.url).select("id", "name", "code").equals(read("in.csv").sort("id"))


def test_values_of_any_type_are_text_and_bytes_stay_bytes(hbase_table):
    rows = pl.DataFrame({"_key": [b"\xff"], "n": [1.5], "ok": [True], "list": [[1, 2]], "raw": [b"\x00\x80"]})
    write(rows, hbase_table.url)
    assert hbase_table.raw() == {
        b"\xff": {b"d:n": b"1.5", b"d:ok": b"true", b"d:list": b"[1,2]", b"d:raw": b"\x00\x80"}
    }


def test_several_key_columns_cannot_run_together(hbase_table):
    rows = pl.DataFrame({"a": ["x,y", "x", "x"], "b": ["z", "y,z", None], "v": [1, 2, 3]})
    write(rows, hbase_table.url, key=["a", "b"], columns="v")
    assert hbase_table.rows() == {'["x,y","z"]': {"d:v": "1"}, '["x","y,z"]': {"d:v": "2"}, '["x",null]': {"d:v": "3"}}


def test_a_null_removes_its_cell_and_never_the_row(hbase_table):
    hbase_table.create().put({"a": {"d:x": "old", "d:y": "old", "d:other": "kept"}, "b": {"d:x": "old"}})
    write([{"_key": "a", "x": None, "y": "new"}, {"_key": "b", "x": None, "y": None}], hbase_table.url)
    assert hbase_table.rows() == {"a": {"d:y": "new", "d:other": "kept"}, "b": {"d:": ""}}
    assert read(hbase_table.url).rows() == [("a", "kept", "new"), ("b", None, None)]


@pytest.mark.parametrize("batch_rows", [1, 7, None])
def test_rows_with_one_key_keep_their_order(hbase_table, batch_rows):
    chance = random.Random(batch_rows)
    # Each key's cell is removed and put again at once, which HBase loses if both fall in one millisecond.
    rows = [{"id": str(key), "v": value} for key in range(60) for value in ["first", None, str(key)]]
    rows += [{"id": str(chance.randrange(60, 65)), "v": chance.choice([None, str(turn)])} for turn in range(60)]
    write(pl.DataFrame(rows), hbase_table.url, {"batch_rows": batch_rows}, key="id")
    last = {row["id"]: {f"d:{name}": value for name, value in row.items() if value} for row in rows}
    assert hbase_table.rows() == last


def test_deleted_keys_leave_the_table(hbase_table, working_directory):
    hbase_table.create("de").put({"2": {"e:other": "x"}})
    table = rm.write(hbase_table.url, key="id", settings={"family": "d"})
    job = rm.Pusher().always(rm.changes("state", key="id", deleted=table))
    job = job.always(rm.write(hbase_table.url, key="id", settings={"family": "d"}))
    job.push([{"id": 1, "v": "a"}, {"id": 2, "v": "b"}])
    assert hbase_table.rows()["2"]["e:other"] == "x"
    job.push([{"id": 1, "v": "c"}, {"id": 3, "v": "d"}])
    assert {key: cells["d:v"] for key, cells in hbase_table.rows().items()} == {"1": "c", "3": "d"}


def test_families(hbase_table):
    hbase_table.create("ab")
    with pytest.raises(JobError, match="give the setting family"):
        write([{"_key": "r", "x": "1"}], hbase_table.url)
    with pytest.raises(JobError, match="'x' and 'a:x' are the same cell"):
        write([{"_key": "r", "x": "1", "a:x": "2"}], hbase_table.url, settings={"family": "a"})
    write([{"_key": "r", "x": "1", "b:x": "2", "dc:title": "3"}], hbase_table.url, settings={"family": "a"})
    assert hbase_table.rows() == {"r": {"a:x": "1", "b:x": "2", "a:dc:title": "3"}}


def test_a_new_table_gets_the_chosen_family_even_with_no_rows(hbase_table):
    write(pl.DataFrame(schema={"_key": pl.String}), hbase_table.url, settings={"family": "info"})
    write([{"_key": "r", "x": "1"}], hbase_table.url)
    assert hbase_table.rows() == {"r": {"info:x": "1"}}


def test_keys_that_hbase_cannot_hold_are_bad_rows(hbase_table, working_directory):
    rows = pl.DataFrame({"_key": [None, "", "k" * 32_001, "k" * 32_000], "x": ["1", "2", "3", "4"]})
    with pytest.raises(BadRowError, match="null or empty"):
        write(rows, hbase_table.url)
    assert write(rows, hbase_table.url, {"rejects": "rejects.csv"}).rejects == 3
    assert read(hbase_table.url).rows() == [("k" * 32_000, "4")]


def test_a_dry_run_or_a_job_that_fails_its_checks_leaves_no_table(hbase_table):
    rows = [{"id": 1, "name": "a"}]
    report = rm.Pusher().always(rm.write(hbase_table.url, key="id")).push(rows, dry_run=True)
    assert report.outputs == {hbase_table.url: 1}
    with pytest.raises(JobError, match=r"needs a row key.*--key.*'id', 'name'"):
        write(rows, hbase_table.url)
    with pytest.raises(JobError, match="needs a row key"):
        write(rows, hbase_table.url, columns="name")
    with pytest.raises(JobError, match="no column 'code'"):
        write(rows, hbase_table.url, key="code")
    assert not hbase_table.exists()


def test_what_hbase_refuses_is_reported_at_once(hbase, hbase_table):
    patient = {"retry_seconds": 300}
    with pytest.raises(OutputError, match="NamespaceNotFoundException"):
        write([{"_key": "r", "x": "1"}], f"{hbase.address}/nowhere:table", settings=patient)
    with pytest.raises(OutputError, match="size too large"):
        write([{"_key": "r", "x": "x" * (11 << 20)}], hbase_table.url, settings=patient)


@pytest.mark.parametrize("batch_rows", [1, None])
def test_a_topic_with_tombstones_is_mirrored_in_order(hbase_table, topic, working_directory, batch_rows):
    hbase_table.create().put({"back": {"d:stale": "x"}})
    job = rm.Pusher(batch_rows=batch_rows).always(
        rm.changes("state", key="id", deleted=rm.write(hbase_table.url, key="id")),
        rm.write(hbase_table.url, key="id", columns="v"),
    )
    for events, expected in [
        ([("gone", "1"), ("back", "2"), ("gone", None), ("back", None), ("back", "3")], {"back": {"d:v": "3"}}),
        ([("back", None), ("gone", "4")], {"gone": {"d:v": "4"}}),
    ]:
        topic.produce([value and {"id": key, "v": value} for key, value in events], [key for key, _ in events])
        job.push(topic.url, checkpoint="checkpoint")
        assert hbase_table.rows() == expected


def test_refused_delivery_sends_no_row(hbase_table, working_directory):
    table = rm.write(hbase_table.url, key="id", columns="v")
    job = rm.Pusher(batch_rows=1).always(rm.changes("state", key="id", deleted=table), table)
    with pytest.raises(BadRowError):
        job.push([{"id": "a", "v": "1"}, {"id": "", "v": "1"}])
    assert not hbase_table.exists()
    job.push([{"id": key, "v": "1"} for key in "abc"])
    with pytest.raises(rm.InputError, match="max_deleted"):
        job.push([{"id": "a", "v": "2"}, {"id": "z", "v": "2"}])
    assert hbase_table.rows() == {key: {"d:v": "1"} for key in "abc"}


def test_mirror_loses_the_cell_of_a_dropped_column(hbase_table, working_directory):
    hbase_table.create().put({"a": {"d:own": "kept"}})
    table = rm.write(hbase_table.url, key="id")
    job = rm.Pusher().always(rm.changes("state", key="id", deleted=table), table)
    job.push([{"id": "a", "note": "x"}])
    job.push([{"id": "a"}])
    cells = hbase_table.rows()["a"]
    assert (cells.get("d:note"), cells["d:own"]) == (None, "kept")
