"""Values cross to R and back unchanged."""

import datetime as dt
import decimal
import struct
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st
from polars.testing import assert_frame_equal, assert_series_equal

import rowmill as rm
from tests.r.support import through

# Under new names, so that every value has to make the whole trip.
COPY = '{ names(d) <- paste0("copy_", names(d)); d }'
# R cannot tell a value from a list of one, unless it is marked as a list.
MARK = """mark <- function(x, depth) {
  if (is.null(x) || !depth || is.data.frame(x)) return(x)
  if (!is.list(x)) return(if (is.raw(x)) x else I(x))
  if (is.null(names(x))) return(lapply(x, mark, depth - 1))
  if ("b c" %in% names(x)) x["b c"] <- list(mark(x[["b c"]], 1))
  x
}"""
TEXT = st.text(st.characters(codec="utf-8", exclude_characters="\0"), max_size=6) | st.sampled_from(["NA", "", "ÿ"])
MOMENTS = st.datetimes(dt.datetime(1800, 1, 1), dt.datetime(2200, 1, 1))
EXACT = 2**53
SCALARS = {
    pl.Boolean: st.booleans(),
    pl.Int8: st.integers(-128, 127),
    pl.UInt16: st.integers(0, 2**16 - 1),
    pl.Int32: st.integers(-(2**31), 2**31 - 1),
    pl.UInt32: st.integers(0, 2**32 - 1),
    pl.Int64: st.integers(-EXACT, EXACT),
    pl.UInt64: st.integers(0, EXACT),
    pl.Float32: st.floats(width=32),
    pl.Float64: st.floats(),
    pl.Decimal(12, 2): st.decimals(-(10**9), 10**9, places=2),
    pl.String: TEXT,
    pl.Binary: st.binary(max_size=6),
    pl.Categorical: TEXT,
    pl.Enum(["low", "NA", "é"]): st.sampled_from(["low", "NA", "é"]),
    pl.Date: st.dates(),
    pl.Time: st.times(),
    pl.Datetime("ms"): MOMENTS,
    pl.Datetime("us", "Asia/Kolkata"): MOMENTS.map(lambda moment: moment.replace(tzinfo=dt.UTC)),
    pl.Duration("us"): st.timedeltas(dt.timedelta(-30_000), dt.timedelta(30_000)),
    pl.Null: st.none(),
}
TYPES = {
    **SCALARS,
    **{pl.List(dtype): st.lists(st.none() | values, max_size=3) for dtype, values in SCALARS.items()},
    pl.Array(pl.Float64, 2): st.lists(st.floats(), min_size=2, max_size=2),
    pl.List(pl.List(pl.String)): st.lists(st.none() | st.lists(TEXT, max_size=2), max_size=2),
    pl.Struct({"a": pl.Float64, "b c": pl.List(pl.String)}): st.fixed_dictionaries(
        {"a": st.floats(), "b c": st.none() | st.lists(TEXT, max_size=2)}
    ),
    pl.List(pl.Struct({"a": pl.Date, "b": pl.String})): st.lists(
        st.fixed_dictionaries({"a": st.dates(), "b": st.none() | TEXT}), max_size=2
    ),
}


@st.composite
def frames(draw):
    rows, columns = draw(st.integers(1, 4)), []
    for number, (dtype, values) in enumerate(TYPES.items()):
        values = values if dtype == pl.Struct else st.none() | values  # A data frame has no missing row.
        columns.append(pl.Series(f"c{number}", draw(st.lists(values, min_size=rows, max_size=rows)), dtype))
    return pl.DataFrame(columns)


def over_16_mb():
    """One row, since the engine would cut up more. Each column is past the size of Rserve's short header."""
    numbers = np.random.default_rng(0).random(2_200_000)
    return pl.DataFrame({"numbers": pl.Series([numbers]), "text": ["é" * 9_000_000], "bytes": [numbers.tobytes()]})


def same_type(copy, original):
    """R has fewer types than Polars. This cast is strict, and the comparison after it is exact."""
    if original.dtype == pl.List(pl.Datetime("ms")) and copy.dtype == pl.List(pl.Datetime("us", "UTC")):
        copy = copy.list.eval(pl.element().dt.replace_time_zone(None))
    assert copy.dtype.is_nested() == original.dtype.is_nested() or copy.dtype == pl.Null, original
    return copy.cast(original.dtype).alias(original.name)


@pytest.mark.parametrize("per_row", [False, True])
@settings(max_examples=20, phases=[Phase.explicit, Phase.generate])
@given(data=frames())
@example(data=over_16_mb())
def test_every_column_type_makes_the_round_trip(f, per_row, data):
    depths = {name: str(dtype).count("List") + (dtype == pl.Array) for name, dtype in data.schema.items()}
    body = f"{{ for (name in names(d)) d[name] <- list(mark(d[[name]], depths[[name]] + !per_row)); {COPY} }}"
    step = f(body, MARK, per_row=per_row, assign={"depths": depths, "per_row": per_row})
    rows, _ = through(step, data)
    assert_frame_equal(rows.select(data.columns), data, check_exact=True)
    for column in data:
        assert_series_equal(same_type(rows[f"copy_{column.name}"], column), column, check_exact=True)


def test_the_awkward_values(f):
    berlin = ZoneInfo("Europe/Berlin")
    data = pl.DataFrame(
        {
            "number": [None, float("nan"), 0.123456789012345, -0.0],
            "text": ["NA", None, "Zürich 東京 🙂", ""],
            "date": [dt.date(1969, 12, 31), None, dt.date(2024, 2, 29), dt.date(1, 1, 1)],
            "time": [dt.datetime(2024, 10, 27, 2, 30, 0, 123456, berlin, fold=fold) for fold in (0, 1)] + [None] * 2,
            "factor": pl.Series(["b", None, "NA", "a"], dtype=pl.Categorical),
            "large": [5_000_000_000, -2147483648, None, 0],
            "small": pl.Series([1, -2147483648, None, 2147483647], dtype=pl.Int32),
        }
    )
    rows, _ = through(f(COPY), data)
    for column in data:
        assert rows[f"copy_{column.name}"].cast(column.dtype).equals(column)
    assert rows.schema["copy_time"] == data.schema["time"]
    assert np.signbit(rows["copy_number"][3])
    seen = (
        "data.frame(nan = is.nan(d$number), na = is.na(d$text), size = nchar(d$text), hour = format(d$time, '%H %Z'))"
    )
    assert through(f(seen), data)[0].select("nan", "na", "size", "hour").rows()[:3] == [
        (False, False, 2, "02 CEST"),
        (True, True, None, "02 CET"),
        (False, False, 11, None),
    ]


def test_a_nan_with_the_bits_of_na_stays_nan(f):
    (nan,) = struct.unpack("<d", struct.pack("<Q", 0x7FF80000000007A2))
    assert through(f("is.nan(d$x)"), {"x": [nan, None]})[0]["f"].to_list() == [True, False]


@pytest.mark.parametrize("batch_rows", [1, None])
def test_the_lowest_int32_does_not_change_the_type_of_other_rows(f, batch_rows):
    data = pl.DataFrame({"n": [100000, -2147483648, 3]}, {"n": pl.Int32})
    assert through(f("paste(d$n)"), data, batch_rows=batch_rows)[0]["f"].to_list() == ["100000", "-2147483648", "3"]


def test_an_integer_above_2_to_the_53_is_refused_or_exact(f):
    data = {"id": [1, 2**53 + 1, None], "x": [1, 2, 3]}
    with pytest.raises(rm.BadRowError, match=r"record 2.*9007199254740993.*integer64"):
        through(f("d$id"), data)
    for dtype in (pl.UInt64, pl.Decimal(20, 0)):
        with pytest.raises(rm.BadRowError, match="would round"):
            through(f("d$id", types={"id": "numeric"}), pl.DataFrame(data).cast({"id": dtype}))
    assert through(f("d$id + 2L", types={"id": "integer64"}), data)[0]["f"].to_list() == [3, 2**53 + 3, None]
    assert through(f("d$id", types={"id": "integer64"}, per_row=True), data)[0]["f"].to_list() == data["id"]
    assert through(f("d$id", types={"id": str}), data)[0]["f"].to_list() == ["1", "9007199254740993", None]
    assert through(f("d$x", columns="x"), data)[0]["id"].to_list() == data["id"]


def test_a_zero_byte_in_text_is_a_bad_row(f):
    bad = rm.collect()
    assert through(f("d$t"), {"t": ["a", "b\0c", "d"]}, rejects=bad)[0]["f"].to_list() == ["a", "d"]
    assert "zero byte" in bad.frame["cause"][0]


@pytest.mark.parametrize("per_row", [False, True])
def test_columns_that_come_back_untouched_keep_their_types(f, per_row):
    data = pl.DataFrame(
        {
            "n": [1, None],
            "money": [decimal.Decimal("1234567890.12345678901"), None],
            "moment": pl.Series([1_700_000_000_123_456_789, 5], dtype=pl.Datetime("ns")),
            "nested": [{"a": [1]}, None],
        }
    )
    assert_frame_equal(through(f("{ d$one <- 1; d }", per_row=per_row), data)[0].drop("one"), data, check_exact=True)


@pytest.mark.parametrize("batch_rows", [1, None])
def test_changing_one_time_leaves_the_nanoseconds_of_the_others(f, batch_rows):
    data = pl.DataFrame({"t": [1_700_000_000_123_456_789, 0]}, {"t": pl.Datetime("ns")})
    rows, _ = through(f("{ d$t[d$t < 1] <- .POSIXct(2); d }"), data, batch_rows=batch_rows)
    assert rows["t"].to_physical().to_list() == [1_700_000_000_123_456_789, 2 * 10**9]


@pytest.mark.parametrize("batch_rows", [1, None])
def test_records_nest_both_ways(f, batch_rows):
    data = [
        {"id": 1, "user": {"name": "a", "tags": ["x"]}, "orders": [{"sum": 1.5}, {"sum": 2.0}]},
        {"id": 2, "user": None, "orders": []},
    ]
    body = """list(
      total = sum(vapply(d$orders, function(order) order$sum, 0)),
      about = list(tags = I(toupper(d$user$tags)), known = !is.null(d$user), day = as.Date("2024-01-01") + d$id),
      lines = lapply(d$orders, function(order) list(twice = 2 * order$sum))
    )"""
    rows, _ = through(f(body, per_row=True), data, batch_rows=batch_rows)
    assert rows.select("total", "about", "lines").rows() == [
        (3.5, {"tags": ["X"], "known": True, "day": dt.date(2024, 1, 2)}, [{"twice": 3.0}, {"twice": 4.0}]),
        (0.0, {"tags": [], "known": False, "day": dt.date(2024, 1, 3)}, []),
    ]


@pytest.mark.parametrize("batch_rows", [1, None])
@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("if (d$n == 2) list(n = 20) else list(m = 'x')", {"n": [1, 20, 3], "m": ["x", None, "x"]}),
        ("if (d$n != 1) d$n", {"f": [None, 2, 3]}),
        ("if (d$n == 1) NA else Sys.Date() - Sys.Date()", {"f": [None, dt.timedelta(0), dt.timedelta(0)]}),
        ("if (d$n == 1) NA else seq_len(4 - d$n)", {"f": [None, [1, 2], [1]]}),
        ("factor(letters[d$n])", {"f": ["a", "b", "c"]}),
        ("data.frame(a = d$n, b = 'x')", {"a": [1, 2, 3], "b": ["x"] * 3}),
        ("if (d$n == 2) 'two' else 1L", {"f": ["1", "two", "1"]}),
    ],
)
def test_what_a_record_function_may_return(f, body, expected, batch_rows):
    rows, _ = through(f(body, per_row=True), {"n": [1, 2, 3]}, batch_rows=batch_rows)
    assert rows.to_dict(as_series=False) == {"n": [1, 2, 3], **expected}


@pytest.mark.parametrize("batch_rows", [1, None])
def test_several_values_after_single_ones_need_a_declaration(f, batch_rows):
    data = {"n": [1, 2]}
    with pytest.raises(rm.BadRowError, match=r"record 2.*several values.*returns="):
        through(f("seq_len(d$n)", per_row=True), data, batch_rows=batch_rows)
    rows, _ = through(f("seq_len(d$n)", per_row=True, returns=pl.List(pl.Int8)), data, batch_rows=batch_rows)
    assert rows["f"].to_list() == [[1], [1, 2]]


@pytest.mark.parametrize("batch_rows", [1, 2, None])
@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("list(a = d$n, b = toupper(d$t))", {"a": [1, 2, 3], "b": ["X", "Y", "Z"]}),
        ("Map(function(t, n) n, d$t, d$n)", {"f": [[1], [2], [3]]}),
        ("lapply(d$n, seq_len)", {"f": [[1], [1, 2], [1, 2, 3]]}),
        ("ifelse(d$n == 1, NA, d$t)", {"f": [None, "y", "z"]}),
        ("as.matrix(d$n) %*% 2", {"f": [2, 4, 6]}),
        (
            "strptime(paste0('2024-01-0', d$n), '%F', 'UTC')",
            {"f": [dt.datetime(2024, 1, n, tzinfo=dt.UTC) for n in (1, 2, 3)]},
        ),
    ],
)
def test_what_a_batch_function_may_return(f, body, expected, batch_rows):
    data = {"n": [1, 2, 3], "t": ["x", "y", "z"]}
    assert through(f(body), data, batch_rows=batch_rows)[0].to_dict(as_series=False) == data | expected


@pytest.mark.parametrize(
    ("value", "in_r"),
    [
        (None, "NULL"),
        (True, "TRUE"),
        (100000, "1e5"),
        ([1, None, 2.5], "c(1, NA, 2.5)"),
        (["a", None], "c('a', NA)"),
        ([1, "a", [True]], "list(1, 'a', TRUE)"),
        ([], "list()"),
        ({"a": {"b": [{"c": None}]}}, "list(a = list(b = list(list(c = NULL))))"),
        (b"\0\xff", "as.raw(c(0, 255))"),
        (dt.date(2024, 1, 2), "as.Date('2024-01-02')"),
        (np.float32(0.5), "0.5"),
        (np.arange(6.0).reshape(2, 3), "matrix(c(0, 1, 2, 3, 4, 5), 2, byrow = TRUE)"),
        (pl.Series([1.0, 2.0]), "c(1, 2)"),
        (pl.DataFrame({"a": [1.0], "b": ["x"]}), "data.frame(a = 1, b = 'x')"),
        (pd.DataFrame({"a": [1.0, 2.0]}), "data.frame(a = c(1, 2))"),
    ],
    ids=str,
)
def test_assigned_values(f, value, in_r):
    assert through(f(f"identical(value, {in_r})", assign={"value": value}), {"n": [1]})[0]["f"].item()


@pytest.mark.parametrize("value", [2**53 + 1, [0.5, 2**60], 10**40, "a\0b", object(), {"a": {1}}])
def test_a_value_that_r_cannot_hold_is_refused(value):
    with pytest.raises(rm.JobError, match="assign= cannot give 'x' to R"):
        rm.r_function("f", assign={"x": value})


@pytest.mark.parametrize("per_row", [False, True])
def test_names_and_text_stay_data(f, working_directory, per_row):
    code = "`\"'); file.create('ran'); # \\ \n ${x} é"
    data = {code: [code], "...": ["dots"]}
    step = f("{ d$same <- d[[1]] == get(names(d)[1]); d }", assign={code: code}, per_row=per_row)
    assert through(step, data)[0].to_dict(as_series=False) == {**data, "same": [True]}
    with pytest.raises(rm.JobError, match="R has no function"):
        through(rm.r_function("file.create('ran'); identity"), data)
    assert not list(working_directory.iterdir())
