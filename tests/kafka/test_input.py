"""A topic read to its end."""

import datetime
import json
from pathlib import Path

import polars as pl
import pytest

import rowmill as rm
from tests.helpers import csv_rows, rows_of, save
from tests.kafka.jobs import numbers

pytestmark = pytest.mark.usefixtures("working_directory")


@pytest.mark.parametrize("checkpoint", [None, "checkpoint"])
def test_json_gives_what_the_same_rows_in_a_file_give(topic, checkpoint):
    rows = [{"id": f"{n:04}", "price": n, "tags": ["a"] * (n % 3), "at": {"x": n}} for n in range(12_000)]
    rows += [{"late": True, "price": 0.5, "at": {"y": "é\n"}}, {}]
    save("rows.jsonl", "".join(json.dumps(row) + "\n" for row in rows))
    topic.produce(rows)
    for name, given, kept in [("file", "rows.jsonl", None), ("topic", topic.url, checkpoint)]:
        job = rm.Pusher().always(
            (pl.col("price") * 2).alias("twice"), rm.write(f"{name}.jsonl"), rm.write(f"{name}.csv")
        )
        assert job.push(given, checkpoint=kept).rows == len(rows)
    for extension in ("jsonl", "csv"):
        assert Path(f"topic.{extension}").read_bytes() == Path(f"file.{extension}").read_bytes()


@pytest.mark.parametrize(
    ("lines", "options"),
    [
        (
            ["47.5 -122.25", "1.50 0042 "],
            {"sep": " ", "names": ["lat", "lon"], "types": {"lat": float}, "ragged": True},
        ),
        (['0042,"a,\nb",', 'NA,9" nail,""', "1,2,3"], {"format": "csv", "header": False, "null": "NA"}),
        (['"a\t1,5'], {"format": "tsv", "names": ["a", "b"], "quote": False, "decimal_comma": True}),
        (["é;1"], {"sep": ";", "names": ["a", "b"], "encoding": "cp1252"}),
    ],
)
def test_text_gives_what_the_same_lines_in_a_file_give(topic, lines, options):
    values = [line.encode(options.get("encoding", "utf-8")) for line in lines]
    expected = rows_of(save("rows.txt", b"\n".join(values)), **options)
    assert len(expected) == len(lines)
    assert rows_of(topic.produce(values).url, **options) == expected


@pytest.mark.parametrize("batch_rows", [None, 1])
def test_bad_messages_are_reported_by_partition_and_offset(new_topic, batch_rows):
    topic = new_topic(2).produce([{"a": 0}], partition=1, transaction="commit")
    topic.produce(['{\n "a": 1\n}', "", '{"a":2}\n{"a":3}', None, b"\xff", {"a": "x"}, {"a": 4}], partition=1)
    place = f"{topic.url}, partition 1"
    with pytest.raises(rm.BadRowError, match=rf"{place}, \w+ 3: the message is empty"):
        rows_of(topic.url, batch_rows, types={"a": int})
    rows = rows_of(topic.url, batch_rows, "rejects.csv", types={"a": int}, metadata="offset")
    assert [(row["a"], row["_offset"]) for row in rows] == [(0, 0), (1, 2), (4, 8)]
    assert [(bad["file"], bad["record"], bad["text"]) for bad in csv_rows("rejects.csv")] == [
        (place, "3", ""),
        (place, "4", '{"a":2}\n{"a":3}'),
        (place, "6", "\\xff"),
        (place, "7", '{"a": "x"}'),
    ]


def test_metadata(new_topic):
    topic = new_topic(3).produce(numbers(0, 3), keys=["7", None, b"\xff"], partition=2)
    rows = rows_of(topic.url, rejects="rejects.csv", metadata=["key", "partition", "offset", "time"])
    epoch = datetime.datetime.fromtimestamp(0, datetime.UTC)
    times = [epoch + datetime.timedelta(milliseconds=message.timestamp()[1]) for message in topic.messages()]
    assert rows == [
        {"n": 0, "_key": "7", "_partition": 2, "_offset": 0, "_time": times[0]},
        {"n": 1, "_key": None, "_partition": 2, "_offset": 1, "_time": times[1]},
    ]
    assert "the key is not UTF-8" in csv_rows("rejects.csv")[0]["cause"]
    assert rows_of(topic.url, metadata="key", types={"_key": pl.Binary})[2]["_key"] == b"\xff"
    with pytest.raises(rm.JobError, match="have a field '_key'"):
        rows_of(topic.produce([{"_key": 1}]).url, metadata="key")


def test_only_what_was_committed_when_the_push_began_is_read(topic):
    topic.produce(numbers(0, 2), transaction="commit").produce(numbers(90, 99), transaction="abort")
    topic.produce(numbers(2, 4)).produce(numbers(80, 89), transaction="abort")
    unfinished = topic.produce(numbers(70, 79), transaction="open")
    out = rm.collect()

    def add_more(rows):
        topic.produce(numbers(60, 61))
        return rows

    rm.Pusher(batch_rows=1).always(rm.map_batches(add_more), out).push(topic.url)
    unfinished.abort_transaction()
    assert out.frame.to_dicts() == numbers(0, 4)


def test_each_partition_keeps_its_order_and_no_offsets_are_left(new_topic):
    topic = new_topic(4).produce(numbers(0, 5000), keys=[str(n % 50) for n in range(5000)])
    topic.trim(10, partition=1)
    admin = topic.client.admin.AdminClient(topic.settings)
    groups = lambda: {each.group_id for each in admin.list_consumer_groups().result().valid}  # noqa: E731
    before = groups()
    rows = rows_of(topic.url, 700, metadata="partition")
    assert [{"n": row["n"]} for row in sorted(rows, key=lambda row: row["_partition"])] == topic.rows()
    assert len(rows) == 4990
    assert groups() <= before


def test_an_empty_topic_has_no_rows(topic):
    assert rows_of(topic.url) == []
    assert rows_of(topic.url, sep=",") == []
    assert rows_of(topic.produce([None], keys=["a"]).url, types={"a": int}) == []
    assert rows_of(topic.produce([""]).url, rejects="rejects.csv", sep=",") == []
    assert [bad["record"] for bad in csv_rows("rejects.csv")] == ["1"]


def test_large_messages_make_small_blocks(topic):
    topic.produce([{"text": "x" * 500_000}] * 40)
    (reader,) = rm.read(topic.url).open(print)
    sizes = [block.size for block in reader.blocks(None)]
    assert sum(sizes) == 40
    assert max(sizes) <= 16
