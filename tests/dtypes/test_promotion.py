"""Wherever two types meet in one column, each value is kept exactly or its row is a bad row."""

from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from pathlib import Path

import polars as pl
import pytest

import rowmill as rm

pytestmark = pytest.mark.usefixtures("working_directory")
LARGE = 2**53 + 1
DAY = datetime(2024, 1, 31)
# Two columns of different types. Every value but the second of the first column fits the promoted type.
LOSSY_PAIRS = {
    "int_float": (pl.Series([1, LARGE]), pl.Series([0.5])),
    "decimal_float": (pl.Series([Decimal("0.10"), Decimal("1234567890123456.78")]), pl.Series([0.5])),
    "decimal_scale": (pl.Series([Decimal(1), Decimal(10**37)]), pl.Series([Decimal("0.001")])),
    "unsigned_signed": (pl.Series([1, 2**127], dtype=pl.UInt128), pl.Series([-1])),
    "us_ns": (pl.Series([DAY, datetime(9999, 12, 31)]), pl.Series([DAY], dtype=pl.Datetime("ns"))),
    "date_ns": (pl.Series([DAY.date(), date(1, 1, 1)]), pl.Series([DAY], dtype=pl.Datetime("ns"))),
    "duration": (pl.Series([timedelta(1), timedelta(10**6)]), pl.Series([timedelta(2)], dtype=pl.Duration("ns"))),
    "list": (pl.Series([[1], [2, LARGE]]), pl.Series([[0.5]])),
    "struct": (pl.Series([{"a": 1, "b": "x"}, {"a": LARGE, "b": "y"}]), pl.Series([{"b": "z", "a": 0.5}])),
}
lossy_pairs = pytest.mark.parametrize(("first", "second"), LOSSY_PAIRS.values(), ids=LOSSY_PAIRS)


def list_values(values):
    """Return Python values that compare equal across the types of LOSSY_PAIRS."""
    converted = {date: lambda day: datetime(day.year, day.month, day.day), Decimal: lambda number: float(number)}
    return [converted.get(type(value), lambda same: same)(value) for value in values.to_list()]


def push(job, *inputs):
    output = rm.collect()
    job.always(output).push(*inputs)
    return output.frame


@lossy_pairs
def test_value_that_another_input_would_alter_is_a_bad_row(first, second):
    rejects = rm.collect()
    result = push(rm.Pusher(rejects=rejects), first.to_frame("value"), second.to_frame("value"))
    assert list_values(result["value"]) == list_values(first[:1]) + list_values(second)
    assert rejects.frame["record"].to_list() == [2]
    assert "column 'value' holds" in rejects.frame["cause"].item()


@lossy_pairs
@pytest.mark.parametrize("batch_rows", [1, None])
@pytest.mark.parametrize("sets_lossy_value", [False, True])
def test_value_that_a_conditional_step_would_alter_is_a_bad_row(first, second, sets_lossy_value, batch_rows):
    rows = pl.DataFrame({"id": [1, 2, 3], "first": first[[0, 1, 0]], "second": second[[0, 0, 0]]})
    target, source = ("second", "first") if sets_lossy_value else ("first", "second")
    condition = (pl.col("id") == 3) != sets_lossy_value
    rejects = rm.collect()
    job = rm.Pusher(rejects=rejects, batch_rows=batch_rows).only_if(condition, pl.col(source).alias(target))
    assert list_values(push(job, rows)[target]) == list_values(first[:1]) + list_values(second)
    assert rejects.frame["record"].to_list() == [2]


@lossy_pairs
@pytest.mark.parametrize("between", [[], [rm.sort("id")]], ids=["streamed", "spilled"])
def test_value_that_another_writer_of_an_output_would_alter_is_an_error(first, second, between):
    rows = pl.DataFrame({"id": [1, 2], "value": first, "other": second[[0, 0]]})
    with pytest.raises(rm.RowmillError, match="'value' holds"):
        rm.Pusher().always("output.parquet", pl.col("other").alias("value"), *between, "output.parquet").push(rows)
    assert not Path("output.parquet").exists()


@lossy_pairs
@pytest.mark.parametrize("checkpoint", [None, "checkpoint"], ids=["lookup", "blocking"])
def test_join_matches_keys_of_different_types_by_value(first, second, checkpoint):
    first.to_frame("key").write_ipc("left.arrow")
    rounded_keys = first.cast(second.dtype, strict=False)
    pl.DataFrame({"key": rounded_keys, "found": True}).write_ipc("right.arrow")
    job = rm.Pusher().always(rm.join("right.arrow", "key", "left"), rm.write("output.arrow"))
    job.push("left.arrow", checkpoint=checkpoint)
    result = pl.read_ipc("output.arrow")
    assert result["key"].to_list() == first.to_list()
    assert result["found"].to_list() == [True, None]


def test_full_join_refuses_a_key_that_the_promoted_type_would_alter():
    job = rm.Pusher().always(rm.join(pl.DataFrame({"key": [0.5]}), "key", "full"))
    assert push(job, pl.DataFrame({"key": [1]}))["key"].to_list() == [1, 0.5]
    with pytest.raises(rm.RowmillError, match=f"'key' holds '{LARGE}'"):
        push(job, pl.DataFrame({"key": [LARGE]}))


def test_nearest_groups_do_not_match_a_rounded_key():
    reference = rm.Reference.build(pl.DataFrame({"x": [0.0, 1.0], "group": [2.0**53, 1.0]}), on="x")
    queries = pl.DataFrame({"x": 0.0, "group": [LARGE, 2**53, 1]})
    assert push(rm.Pusher().always(rm.nearest(reference, k=1, by="group")), queries)["knn_index"].to_list() == [
        None,
        0,
        1,
    ]


@pytest.mark.parametrize(
    ("first", "second", "expected_type"),
    [
        (pl.Series(["a"], dtype=pl.Categorical), pl.Series(["b"]), pl.String),
        (pl.Series(["a"], dtype=pl.Enum(["a"])), pl.Series(["b"], dtype=pl.Enum(["b"])), pl.String),
        (pl.Series([DAY], dtype=pl.Datetime("ns")), pl.Series([DAY], dtype=pl.Datetime("ms")), pl.Datetime("ns")),
        (
            pl.Series([DAY]).dt.replace_time_zone("Asia/Tokyo"),
            pl.Series([DAY.replace(tzinfo=UTC)]),
            pl.Datetime("us", "UTC"),
        ),
        (pl.Series([2**64 - 1], dtype=pl.UInt64), pl.Series([-1]), pl.Int128),
        (pl.Series([[1, 2]], dtype=pl.Array(pl.Int8, 2)), pl.Series([[300]]), pl.List(pl.Int64)),
    ],
)
def test_inputs_of_one_kind_are_promoted(first, second, expected_type):
    values = push(rm.Pusher(), first.to_frame("value"), second.to_frame("value"))["value"]
    assert values.dtype == expected_type
    assert values.to_list() == first.to_list() + second.to_list()


@pytest.mark.parametrize(
    ("first", "second"), [(1, "a"), (True, 1), (DAY, DAY.replace(tzinfo=UTC)), ([1], [DAY]), ({"a": 1}, {"a": "x"})]
)
def test_inputs_of_different_kinds_are_refused(first, second):
    with pytest.raises(rm.InputError, match=r"Column 'value' is .* types="):
        push(rm.Pusher(), pl.DataFrame({"value": [first]}), pl.DataFrame({"value": [second]}))


@lossy_pairs
def test_key_map_never_stores_or_matches_an_altered_value(first, second):
    rounded = first.cast(second.dtype, strict=False).to_frame("key").with_columns(value=pl.col("key"))
    key_map = rm.KeyMap(key="key", value="value")
    rm.Pusher().always(key_map.put()).push(rounded)
    rows = pl.DataFrame({"key": first, "value": first})
    assert push(rm.Pusher().if_match(key_map, pl.lit(True).alias("matched")), rows)["matched"].to_list() == [True, None]
    with pytest.raises(rm.RowmillError, match="'key'"):
        rm.Pusher().always(key_map.put()).push(rows)
