"""The kernel for flat JSON Lines gives what Python's json module and Polars give."""

import json

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rowmill.connectors.allowance import allowance
from rowmill.connectors.json_lines import JsonBlock
from rowmill.connectors.json_views import parse_flat

SCHEMA = pl.Schema(
    {"t": pl.String, "a rather long name": pl.String, "n": pl.Int64, "x": pl.Float64, "ok": pl.Boolean, "no": pl.Null}
)
TEXT = st.text(st.characters(min_codepoint=1, codec="utf-8") | st.sampled_from('x"\\/\n\t{},:'), max_size=30)
FRACTION = st.floats(-1e15, 1e15).filter(lambda number: not 0 < abs(number) < 1e-90) | st.integers(-99, 99)
VALUES = [TEXT, TEXT, st.integers(1 - 10**18, 10**18 - 1), FRACTION, st.booleans(), st.none()]
RECORD = st.fixed_dictionaries({}, optional={name: kind | st.none() for name, kind in zip(SCHEMA, VALUES, strict=True)})
PIECES = [bytes([byte]) for byte in b'"\\{}[],: \t\r\n\0\x1f\xff-+.eE019u'] + [b"", b"null", b"true", b"NaN", b"-0"]
PIECES += [b"\\u0000", b"\\ud800", b"\\udc00", b"\\u00E9", b"\\/", b"e999", b"9" * 19, b'"n":1,', b'"t":null,']


@st.composite
def lines(draw):
    records = draw(st.lists(RECORD.filter(bool).flatmap(lambda one: st.permutations(list(one.items()))), max_size=5))
    style = {"ensure_ascii": draw(st.booleans()), "separators": draw(st.sampled_from([None, (",", ":"), (" ,", " :")]))}
    end = draw(st.sampled_from(["\n", "\r\n", " \n\n "]))
    return (end.join(json.dumps(dict(one), **style) for one in records) + draw(st.sampled_from(["", end]))).encode()


def with_allowance(left, run):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(allowance, "left", left)
        patch.setattr(allowance, "least_block", 0)
        return run()


def assert_same_either_way(data):
    def read():
        parsed = JsonBlock(data, SCHEMA).read()
        bad = [(one.rows.rows(), list(one.cause)) for one in parsed.unreadable]
        return parsed.rows.schema, repr(parsed.rows.rows()), bad

    assert with_allowance(-1, read) == with_allowance(1 << 60, read), data


@settings(max_examples=200)
@given(lines())
def test_valid_lines_are_read_by_the_kernel_as_python_reads_them(data):
    rows = with_allowance(-1, lambda: parse_flat(data, SCHEMA))
    assert rows.schema == SCHEMA
    assert rows.to_dicts() == [dict.fromkeys(SCHEMA) | json.loads(line) for line in data.splitlines() if line.strip()]


@settings(max_examples=200)
@given(lines(), st.floats(0, 1), st.integers(0, 2), st.sampled_from(PIECES))
def test_damaged_lines_give_the_same_rows_and_bad_rows(data, where, cut, piece):
    place = int(where * len(data))
    assert_same_either_way(data[:place] + piece + data[place + cut :])


@pytest.mark.slow
def test_every_small_change_to_a_line_gives_the_same():
    line = b'{"t":"a\\u00e9\\n","n":-10,"x":0.5e+1,"ok":false,"no":null}\n'
    for place in range(len(line)):
        for piece in PIECES:
            assert_same_either_way(line[:place] + piece + line[place + place % 2 :])
