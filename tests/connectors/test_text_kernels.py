"""The kernels for large blocks give what the libraries give for small ones."""

import csv
import datetime
import io
import json

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rowmill as rm
from rowmill.connectors import csv_views
from rowmill.connectors.allowance import allowance
from rowmill.connectors.csv_records import Dialect, find_quotes, last_record_end, quotes_by_the_book
from rowmill.connectors.json_lines import JsonBlock
from rowmill.connectors.text_sink import encode_csv
from tests.helpers import rows_of, save


def both_ways(run):
    result = with_kernels(run)
    assert result == with_kernels(run, after=1 << 60)
    return result


def with_kernels(run, after=-1):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(allowance, "left", after)
        return run()


WORDS = st.builds(str.__mul__, st.sampled_from("xé "), st.integers(0, 40))
TEXT = st.lists(WORDS | st.sampled_from(['"', ",", "\n", "\r", "\r\n", "\0", "\ufeff"]), max_size=4).map("".join)
FIELD = WORDS | TEXT.map(lambda text: '"' + text.replace('"', '""') + '"')
ODD = st.sampled_from(['9" nail', '"a"b', '"a" ', '"', '"a"b"c"', "\r", "\udcff"])


def lines_of(field):
    line = st.tuples(st.lists(field, min_size=1, max_size=4).map(",".join), st.sampled_from(["\n", "\r\n"]))
    return st.lists(line.map("".join), max_size=8).map(lambda lines: "".join(lines).encode(errors="surrogateescape"))


@pytest.mark.slow
@settings(max_examples=300)
@given(
    lines_of(FIELD) | lines_of(FIELD | ODD),
    st.sampled_from(["a", "ab", "abc"]),
    st.sampled_from([{}, {}, {"ragged": True}, {"quote": False}]),
    st.sampled_from([None, 2]),
)
def test_reading(data, names, options, batch_rows):
    def read():
        bad = rm.collect()
        try:
            return rows_of(path, batch_rows, bad, sep=",", **options), bad.frame.rows()
        except rm.BadRowError as error:
            return str(error)

    path = save("in.csv", f"{','.join(names)}\n{','.join(names)}\n".encode() + data)
    both_ways(read)


@settings(max_examples=300)
@given(lines_of(FIELD | ODD) | lines_of(FIELD), st.integers(0, 70))
def test_cutting(data, less):
    data, dialect = data[: len(data) - less], Dialect(",", quote=True)
    is_regular = b'"' in data and quotes_by_the_book(data, dialect)
    expected = last_record_end(data, find_quotes(data, dialect), len(data)) if is_regular else None
    assert with_kernels(lambda: csv_views.last_record_end(data, dialect)) == (expected or None)


@pytest.mark.slow
@settings(max_examples=150)
@given(st.integers(1, 3).flatmap(lambda n: st.lists(st.tuples(*[st.none() | TEXT] * n), min_size=1, max_size=6)))
def test_writing(rows):
    frame = pl.DataFrame(rows, dict.fromkeys("abc"[: len(rows[0])], pl.String), orient="row")
    # Of several chunks and buffers, and not from the start of any.
    frame = pl.concat([pl.concat([frame] * 150, rechunk=True), frame] * 2, rechunk=False).rechunk()[3:]
    text = both_ways(lambda: encode_csv(frame, ",")).decode()
    assert list(csv.reader(io.StringIO(text, newline=""))) == [[cell or "" for cell in row] for row in frame.rows()]


@settings(max_examples=30)
@given(st.lists(st.floats(), min_size=30, max_size=30), st.sampled_from(",\t;-."))
def test_writing_other_types(floats, sep):
    frame = pl.DataFrame({"x": [*floats, None, 1e15, 1e16, 1e-5, 1e-7, -0.0] * 8}).with_columns(
        narrow=pl.col("x").cast(pl.Float32),
        whole=pl.col("x").cast(pl.Int64, strict=False),
        truth=pl.col("x") > 0,
        day=pl.when(pl.col("x") > 1).then(datetime.date(987, 6, 5)),
        kind=pl.lit("a,b", pl.Categorical),
        items=pl.concat_list("x"),
    )
    both_ways(lambda: encode_csv(frame, sep))


def test_writing_whole_numbers():
    sizes = [factor * 10**power + less for power in range(19) for factor in (1, 7) for less in (-1, 0, 1)]
    numbers = [*sizes, *(-size for size in sizes), 2**63 - 1, -(2**63), *range(0, 10**8, 9973)]
    frame = pl.DataFrame({"n": [0, *numbers, None], "k": 5})[1:]
    text = with_kernels(lambda: encode_csv(frame, ",")).decode()
    assert text == "".join(f"{number},5\n" for number in [*numbers, ""])


NAME = st.sampled_from(["a", "b", 'q"', "\\", "a long name of a field 1", "a long name of a field 2"])
SCALAR = st.sampled_from([None, True, 1, 23, -4, 1.5, 1e30, 2**63 - 1, 2**63, "", "x", '":', "\\", "x" * 40])
VALUE = st.recursive(SCALAR, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(NAME, inner), max_leaves=3)
SPELLING = st.sampled_from([(",", ":"), (", ", " : ")])
RECORD = st.builds(json.dumps, st.dictionaries(NAME, VALUE, max_size=2), separators=SPELLING)


@settings(max_examples=200)
@given(
    st.lists(RECORD | st.sampled_from(['{"a":01}', '{"b":"\\x"}', '{"a":"\\', "", '{"a":1}', '{"b":""}']), max_size=8)
)
def test_json_types(lines):
    both_ways(lambda: list(JsonBlock("\n".join(lines).encode(), pl.Schema()).types().items()))
