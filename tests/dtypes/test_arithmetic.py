"""Arithmetic in expressions equals Python's at any batch size, or the row is a bad row."""

import math
import operator
import pickle
import threading
from datetime import datetime, timedelta
from decimal import Decimal

import numpy as np
import polars as pl
import polars.selectors as cs
import pytest

import rowmill as rm
from rowmill.engine.expression_tree import to_expression, to_tree

X = pl.col("x")
FLOATS = [49.0, 98.0, 147.0, 0.3, 1e308, 5e-324, -7.7, *(index + 0.1 for index in range(40))]
INTEGER_RANGES = {
    pl.Int8: (-(2**7), 2**7 - 1),
    pl.UInt8: (0, 2**8 - 1),
    pl.Int32: (-(2**31), 2**31 - 1),
    pl.UInt32: (0, 2**32 - 1),
    pl.Int64: (-(2**63), 2**63 - 1),
    pl.UInt64: (0, 2**64 - 1),
    pl.Int128: (-(2**127), 2**127 - 1),
}


def push(rows, *steps, **options):
    output = rm.collect()
    rm.Pusher(**options).always(*steps, output).push(rows)
    return output.frame


def aggregate(rows, expression, by=None):
    output = rm.collect()
    rm.Pusher().always(rm.aggregate(output, by, result=expression)).push(rows.with_columns(group=1))
    return output.frame["result"].to_list()[0]


@pytest.mark.parametrize("batch_rows", [1, None])
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_division_by_a_constant_equals_numpy(dtype, batch_rows):
    values = np.array(FLOATS[:4] + FLOATS[6:], dtype)
    steps = [(X / 49).alias("quotient"), (X // 49).alias("floor"), (X % 49).alias("rest"), (X / 0.3 / 7).alias("chain")]
    result = push(pl.DataFrame({"x": values}), *steps, batch_rows=batch_rows)
    assert set(result.dtypes) == {pl.Series(values).dtype}
    assert result["quotient"].to_list() == (values / dtype(49)).tolist()
    assert result["floor"].to_list() == (values // dtype(49)).tolist()
    assert result["rest"][:3].to_list() == [0, 0, 0]
    assert result["chain"].to_list() == (values / dtype(0.3) / dtype(7)).tolist()


@pytest.mark.parametrize(
    "expression",
    [
        X / pl.lit(49.0),
        X / pl.col("constant"),
        X.fill_null(math.nan).clip(-math.inf, math.inf) / 49,
        (pl.concat_list(X, X) / 49).list.first(),
        pl.concat_list(X).list.eval(pl.element() / 49).list.first(),
        pl.struct(X).struct.with_fields(pl.field("x") / 49).struct.field("x"),
        pl.struct(X / 49).struct.field("x"),
        pl.max_horizontal(pl.col("x", "copy") / 49),
        pl.when(X != 0).then(X / 49),
        X.map_batches(lambda values: values, pl.Float64, is_elementwise=True) / 49,
    ],
    ids=range(10),
)
def test_division_is_exact_wherever_it_is_nested(expression):
    rows = pl.DataFrame({"x": FLOATS, "copy": FLOATS}).with_columns(constant=49.0)
    assert push(rows, expression.alias("result"))["result"].to_list() == [value / 49 for value in FLOATS]


@pytest.mark.parametrize(
    ("build_expression", "expected"),
    [
        (lambda function: X.map_elements(function, pl.Int64) / 49, [1, 2]),
        (lambda function: X.map_elements(function, pl.Int64) * 2, [98, 196]),
        (lambda function: X.map_elements(function, pl.Int64) ** 2, [49**2, 98**2]),
        (lambda function: X.map_elements(function, pl.Int64).fill_null(0.5), [49, 98]),
        (lambda function: pl.col("X").map_elements(function, pl.Int64), [49, 98]),
        (
            lambda function: (X / 49 * 49).map_batches(
                lambda values: pl.Series(map(function, values), dtype=pl.Float64), pl.Float64, is_elementwise=True
            ),
            [49, 98],
        ),
    ],
    ids=["division", "product", "power", "selection", "column_case", "map_batches"],
)
def test_rewritten_expression_calls_the_original_function_once_per_value(build_expression, expected):
    arguments = []
    unpicklable_lock = threading.Lock()

    def record_argument(value):
        with unpicklable_lock:
            arguments.append(value)
        return value

    assert push(pl.DataFrame({"x": [49, 98]}), build_expression(record_argument))["x"].to_list() == expected
    assert arguments == [49, 98]


def test_return_type_of_a_python_function_is_not_inferred_for_each_batch():
    arguments = []
    expression = X.map_elements(lambda value: arguments.append(value) or value) / 49
    values = [49, 98, 147, 196]
    assert push(pl.DataFrame({"x": values}), expression, batch_rows=1)["x"].to_list() == [1, 2, 3, 4]
    assert sorted(arguments[-len(values) :]) == values


def test_checkpoint_refuses_an_unpicklable_function(tmp_path):
    lock = threading.Lock()
    pl.DataFrame({"x": [1]}).write_parquet(tmp_path / "input.parquet")
    job = rm.Pusher().always(
        X.map_batches(lambda values: lock and values, pl.Int64, is_elementwise=True), tmp_path / "output.parquet"
    )
    with pytest.raises(rm.JobError, match="cannot be pickled"):
        job.push(tmp_path / "input.parquet", checkpoint=tmp_path / "checkpoint")


def test_overflow_after_a_python_function_is_a_bad_row():
    rejects = rm.collect()
    expression = X.map_elements(operator.pos, pl.Int64) ** 2
    assert push(pl.DataFrame({"x": [3, 2**32]}), expression, rejects=rejects)["x"].to_list() == [9]
    assert rejects.frame["record"].to_list() == [2]


def test_rebuilt_expression_calls_a_copy_where_the_original_function_does_not_exist():
    pickled_expression = pickle.dumps(to_expression(to_tree(X.map_batches(lambda values: values + 1, pl.Int64))))
    assert pl.DataFrame({"x": [1]}).select(pickle.loads(pickled_expression)).item() == 2


def test_selector_over_columns_of_different_types_keeps_names_and_types():
    rows = pl.DataFrame({"a": pl.Series([49, 100], dtype=pl.Int8), "b": pl.Series([49.0, 1.0], dtype=pl.Float32)})
    rejects = rm.collect()
    result = push(rows, (cs.numeric() // 49).name.suffix("_floor"), pl.col("a", "b") * 2, rejects=rejects)
    assert result.to_dicts() == [{"a": 98, "b": 98.0, "a_floor": 1, "b_floor": 1.0}]
    assert result.dtypes == [pl.Int8, pl.Float32] * 2
    assert rejects.frame["record"].to_list() == [2]


@pytest.mark.parametrize("by", [None, "group"])
def test_division_in_an_aggregate_is_exact(by):
    rows = pl.DataFrame({"x": [49.0, 49.0, 98.0]})
    assert aggregate(rows, (X // 49).sum(), by) == 4
    assert aggregate(rows, X.sum() // 49, by) == 4
    assert aggregate(rows, (X // X.min()).implode(), by) == [1, 1, 2]


@pytest.mark.parametrize("dtype", INTEGER_RANGES, ids=str)
@pytest.mark.parametrize("function", [operator.add, operator.sub, operator.mul, operator.floordiv])
def test_integer_operator_is_exact_or_a_bad_row(dtype, function):
    low, high = INTEGER_RANGES[dtype]
    values = sorted({low, low + 1, max(low, -1), 1, 2, math.isqrt(high), math.isqrt(high) + 1, high - 1, high})
    pairs = [(x, y) for x in values for y in values if y]
    rows = pl.DataFrame(pairs, schema={"x": dtype, "y": dtype}, orient="row")
    rejects = rm.collect()
    result = push(rows, function(X, pl.col("y")).alias("result"), rejects=rejects)
    expected = [(x, y, function(x, y)) for x, y in pairs if low <= function(x, y) <= high]
    assert result.rows() == expected
    assert result["result"].dtype == dtype
    assert rejects.frame.height == len(pairs) - len(expected)
    assert rejects.frame["cause"].str.contains("arithmetic overflow").all()


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        (-X, -3),
        (X.abs(), 3),
        (X**2, 9),
        (X // -1, -3),
        (pl.sum_horizontal(X, X), 6),
        (pl.concat_list(X, X).list.sum(), 6),
        (pl.concat_arr(X, X).arr.sum(), 6),
        ((pl.concat_list(X) * 2).list.first(), 6),
        (pl.concat_list(X, 1).list.diff().list.last(), -2),
        (pl.concat_list(X, X).list.eval(pl.element().cum_sum()).list.last(), 6),
        (pl.concat_list(X, X).list.agg(pl.element().sum()), 6),
    ],
    ids=range(11),
)
def test_integer_function_that_overflows_is_a_bad_row(expression, expected):
    rejects = rm.collect()
    result = push(pl.DataFrame({"x": [3, -(2**63), None]}), expression.alias("result"), rejects=rejects)
    assert result["result"][0] == expected
    assert rejects.frame["record"].to_list() == [2]


@pytest.mark.parametrize("batch_rows", [1, None])
def test_overflow_in_a_branch_that_the_row_does_not_take_is_ignored(batch_rows):
    rows = pl.DataFrame({"x": pl.Series([0, 1, 5], dtype=pl.UInt64)})
    previous = pl.when(X > 0).then(X - 1)
    assert push(rows, previous, batch_rows=batch_rows)["x"].to_list() == [None, 0, 4]
    assert aggregate(rows, previous.sum(), "group") == 4


@pytest.mark.parametrize("by", [None, "group"])
@pytest.mark.parametrize(
    ("dtype", "value", "expression"),
    [
        (pl.Int128, 2**126, X.sum()),
        (pl.UInt128, 2**127, X.sum()),
        (pl.Decimal(38, 0), Decimal(9 * 10**37), X.sum()),
        (pl.Duration("ns"), timedelta(days=50_000), X.sum()),
        (pl.Int64, 2**32, X.dot(X)),
        (pl.Int64, 2**31, X.dot(X)),
        (pl.Int64, 2**62, X.cum_sum().last()),
        (pl.Int128, 2**126, X.cum_sum().last()),
        (pl.Int64, 2**22, X.product()),
        (pl.Int64, 2**22, X.cum_prod().max()),
        (pl.Int64, 2**62, X.max() + X.min()),
    ],
    ids=range(11),
)
def test_aggregate_that_overflows_is_an_error(dtype, value, expression, by):
    with pytest.raises(rm.RowmillError, match="aggregate"):
        aggregate(pl.DataFrame({"x": pl.Series([value] * 3, dtype=dtype)}), expression, by)


@pytest.mark.parametrize("by", [None, "group"])
def test_aggregate_within_range_is_exact(by):
    rows = pl.DataFrame({"x": [2**31, -(2**31) + 1, 3]})
    assert aggregate(rows, X.cum_sum().implode(), by) == [2**31, 1, 4]
    assert aggregate(rows[1:], X.dot(X), by) == (2**31 - 1) ** 2 + 9
    assert aggregate(rows[1:].cast(pl.Int32), X.dot(X), by) == (2**31 - 1) ** 2 + 9
    assert aggregate(rows[1:], X.product(), by) == -3 * (2**31 - 1)
    assert aggregate(rows.cast(pl.Int128), (X * 2**90).sum(), by) == 2**92


@pytest.mark.parametrize(
    "expression", [pl.when(X > 0).then(X).otherwise(0.5), X.fill_null(0.5), pl.coalesce(X, 0.5)], ids=range(3)
)
def test_integer_that_a_merge_with_floats_would_round_is_a_bad_row(expression):
    rejects = rm.collect()
    result = push(pl.DataFrame({"x": [2**53, 2**53 + 1, None, 2**63 - 1]}), expression, rejects=rejects)
    assert result["x"].to_list() == [2.0**53, 0.5]
    assert rejects.frame["record"].to_list() == [2, 4]


def test_product_of_decimals_keeps_every_digit():
    rows = pl.DataFrame({"x": [Decimal("1.25")], "rate": [Decimal("0.075")]})
    assert push(rows, X * pl.col("rate"))["x"].item() == Decimal("0.09375")
    assert aggregate(rows, (X * pl.col("rate")).sum()) == Decimal("0.09375")


def test_nanosecond_timestamp_past_its_range_is_a_bad_row():
    rows = pl.DataFrame({"x": pl.Series([datetime(2000, 1, 1), datetime(2200, 1, 1)], dtype=pl.Datetime("ns"))})
    rejects = rm.collect()
    result = push(rows, X + pl.duration(days=36_525, time_unit="ns"), rejects=rejects)
    assert result["x"].to_list() == [datetime(2100, 1, 1)]
    assert rejects.frame["record"].to_list() == [2]
