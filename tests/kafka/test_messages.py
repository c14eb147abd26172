"""Each message is one record, whatever it holds. Python's own parsers, one message at a time, are the oracle."""

import csv
import io
import json
import pickle

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rowmill.columns import ROW
from rowmill.connectors.kafka.json_values import JsonValues, WiderFieldsError, as_json, from_json
from rowmill.connectors.kafka.messages import Decoder, MessageBlock, Messages
from rowmill.connectors.kafka.text_values import TextValues
from rowmill.connectors.options import ReadOptions

FIELDS = {"a": pl.Int64, "b": pl.String, "c": pl.Struct({"x": pl.List(pl.Float64)})}


def outcomes(format, fields, values):
    """For each message its row, "bad" or "tombstone"."""
    places = range(len(values))
    facts = pl.DataFrame({"partition": [0] * len(values), "offset": places, "key": [b"k"] * len(values)})
    block = MessageBlock("topic", Messages(values, facts), Decoder("topic", format, fields))
    parsed = pickle.loads(pickle.dumps(block)).read()
    found = [(row.pop(ROW), row) for row in parsed.rows.to_dicts()]
    assert parsed.rows[ROW].is_sorted()
    found += [(place, "bad") for bad in parsed.unreadable for place in bad.rows[ROW]]
    found += [(row[ROW], "tombstone") for row in parsed.tombstones.to_dicts()]
    found.sort(key=lambda pair: pair[0])
    assert [place for place, _ in found] == list(places)
    return [outcome for _, outcome in found]


records = st.fixed_dictionaries(
    {},
    optional={
        "a": st.none() | st.integers(-(2**63), 2**63 - 1),
        "b": st.none() | st.text('{}"\n\r\\é ,', max_size=5),
        "c": st.none() | st.fixed_dictionaries({"x": st.lists(st.floats(-1e9, 1e9), max_size=2)}),
    },
)
good_json = st.builds(
    lambda record, indent, ending: (
        (json.dumps(record, indent=indent, ensure_ascii=False) + ending).encode(),
        dict.fromkeys(FIELDS) | record,
    ),
    records,
    st.sampled_from([None, None, 2]),
    st.sampled_from(["", "", "\n", "\r\n"]),
)
BAD_JSON = [
    *(b"", b" ", b"\n", b"\x0c", b"null", b"5", b"[]", b'[{"a":1}]', b"{", b"}", b'{"a":', b"1}", b"\xff", b"\x00"),
    *(b"{}{}", b"{}\n{}", b'{"a":1},{"a":2}', b'{"a":1} x', b'{"b":"x\ny"}', b'{"b":"\xff"}', b'{"b":"}', b'{"}'),
    *(b'{"c":{"x":[]}', b'{"a":"1"}', b'{"a":true}', b'{"d":1}'),
    *(
        b'{"c":{"y":1}}',
        b'{"c":{"x":["1"]}}',
        b'{"c":5}',
        b'{"b":' + b"[" * 5000 + b"]" * 5000 + b"}",
    ),
]
bad_json = st.tuples(st.sampled_from(BAD_JSON), st.just("bad"))
tombstone = st.just((None, "tombstone"))


@settings(max_examples=200)
@given(st.lists(good_json | bad_json | tombstone, min_size=1, max_size=6) | st.lists(good_json, min_size=1))
def test_json_messages(cases):
    values, expected = map(list, zip(*cases, strict=True))
    assert outcomes(JsonValues(ReadOptions()), FIELDS, values) == expected


def test_no_two_bad_messages_make_a_good_one():
    format, good = JsonValues(ReadOptions()), {"a": 1, "b": None, "c": None}
    for value in BAD_JSON:
        assert outcomes(format, FIELDS, [b'{"a":1}', value, b'{"a":1}']) == [good, "bad", good]
    for halves in ([b'{"a":', b"1}"], [b'{"b":"}', b'{"}'], [b'{"c":{"x":[]}', b"}"]):
        assert outcomes(format, FIELDS, [*halves, b"{}{}"]) == ["bad"] * 3


@pytest.mark.slow
@settings(max_examples=300)
@given(st.lists(st.from_regex(r'\{"[abd]":[-0-9.eE"tru\\nl}{\]\[, ]{0,8}\}', fullmatch=True), min_size=1, max_size=3))
def test_the_quick_parser_agrees_with_the_careful_one(texts):
    """A space before a message sends its block the careful way."""
    format = JsonValues(ReadOptions(types={"a": pl.Int64()}))
    fields = {"a": pl.Int64, "b": pl.String, "d": pl.Float64}
    quick, careful = (outcomes(format, fields, [start + text.encode() for text in texts]) for start in (b"", b" "))
    assert quick == careful


def as_python_reads_it(text, sep, width):
    if not text.strip(" \r\n"):
        return "bad"
    try:
        rows = list(csv.reader(io.StringIO(text.rstrip("\r\n"), newline=""), delimiter=sep, strict=True))
    except csv.Error:
        return "bad"
    cells = rows[0]
    if len(rows) > 1:
        return "bad"
    if not text.rstrip("\r\n").strip(sep):
        return [""] * width
    extra = len(cells) - width
    return cells[:width] if extra == 0 or (extra > 0 and text.rstrip("\r\n").endswith(sep * extra)) else "bad"


@settings(max_examples=300)
@given(st.lists(st.text('ab,,""\n\r', max_size=7), min_size=1, max_size=5), st.sampled_from(", \t"), st.integers(1, 3))
def test_delimited_messages(texts, sep, width):
    texts = [text.replace(",", sep) for text in texts]
    fields = dict.fromkeys("xyz"[:width], pl.String)
    found = outcomes(TextValues(ReadOptions(), sep), fields, [text.encode() for text in texts])
    cells = [row if row == "bad" else [cell or "" for cell in row.values()] for row in found]
    assert cells == [as_python_reads_it(text, sep, width) for text in texts]


def test_a_typed_field_takes_any_spelling_of_its_type():
    format = JsonValues(ReadOptions(types={"a": pl.Float64()}))
    fields = format.settle({"a": pl.Int64}, open_ended=True)
    values = [b'{"a":1}', b'{"a":1.5}', b'{"a":"2.5"}', b'{"a":"x"}', b'{"a":[1]}']
    assert outcomes(format, fields, values) == [{"a": 1}, {"a": 1.5}, {"a": 2.5}, "bad", "bad"]


@pytest.mark.parametrize(
    ("first", "later", "wider"),
    [
        ("48", ["3.0"], pl.Float64),
        ("1", [str(2**63)], pl.Int128),
        ("null", ["5", '"x"', "0.5"], pl.Float64),
        ("[]", ["[1,2]"], pl.List(pl.Int64)),
        ('{"x":1,"y":null}', ['{"x":0.5}', '{"y":true}', '{"z":1}'], pl.Struct({"x": pl.Float64, "y": pl.Boolean})),
    ],
)
def test_a_field_widens_for_a_later_value(first, later, wider):
    format, values = JsonValues(ReadOptions()), [b'{"a":%s}' % text.encode() for text in (first, *later)]
    fields = format.settle(format.survey(values[:1]), open_ended=True)
    assert outcomes(format, fields, values[:1]) == [json.loads(values[0])]
    with pytest.raises(WiderFieldsError) as caught:
        outcomes(format, fields, values)
    assert pickle.loads(pickle.dumps(caught.value)).fields == {"a": wider}
    assert outcomes(format, {"a": wider}, values)[1] != "bad"


def test_a_message_that_is_bad_anyway_widens_nothing():
    values = [b'{"a":1.5,"new":1}', b'{"n":' + b"[" * 200 + b"]" * 200 + b"}"]
    assert outcomes(JsonValues(ReadOptions()), {"a": pl.Int64, "n": pl.Null}, values) == ["bad"] * 2


def test_names_choose_fields_but_not_within_them():
    format = JsonValues(ReadOptions(names=("c",)))
    values = [b'{"z":1,"c":{"x":[]}}', b'{"c":{"y":1}}']
    assert outcomes(format, {"c": FIELDS["c"]}, values) == [{"c": {"x": []}}, "bad"]


def test_types_survive_a_checkpoint():
    dtype = pl.Struct({**FIELDS, "list": pl.List(pl.Struct({"list": pl.Int128, "e": pl.Struct({})})), "t": pl.Boolean})
    assert from_json(json.loads(json.dumps(as_json(dtype)))) == dtype
