"""Dicts as an input: each value arrives as it was, or its row is a bad row."""

import datetime

import pytest

import rowmill as rm

DAY = datetime.date(2024, 3, 1)


@pytest.mark.parametrize("batch_rows", [1, None])
@pytest.mark.parametrize(
    ("given", "expected", "bad_records"),
    [
        ([1, 0.5, None], [1.0, 0.5, None], []),
        ([[1, 2.5], [3]], [[1.0, 2.5], [3.0]], []),
        ([1, "a", 2.5, True, DAY], ["1", "a", "2.5", "true", "2024-03-01"], []),
        ([2**53 + 1, 0.5], [0.5], [1]),
        ([[2**53 + 1], [0.5]], [[0.5]], [1]),
        ([{"b": 2**53 + 1}, {"b": 0.5}], [{"b": 0.5}], [1]),
        ([True, 2], [True], [2]),
        ([2, True], [2], [2]),
        ([3, DAY], [3], [2]),
        ([1, object()], [1], [2]),
    ],
)
def test_no_value_is_silently_changed(given, expected, bad_records, batch_rows):
    out, rejects = rm.collect(), rm.collect()
    rm.Pusher(rejects=rejects, batch_rows=batch_rows).always(out).push([{"a": value} for value in given])
    assert repr(out.frame["a"].to_list()) == repr(expected)
    assert rejects.frame["record"].to_list() == bad_records
