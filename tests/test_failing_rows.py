"""The search for the bad rows of a failed batch, with functions that need several rows."""

import polars as pl
import pytest

import rowmill as rm

ROW_COUNT = 300


def create_rows(invalid_indices):
    return pl.DataFrame({"x": [-1 - index if index in invalid_indices else index for index in range(ROW_COUNT)]})


def double_at_least_three_rows(frame):
    if frame.height < 3:
        raise ValueError("too few rows")
    if (frame["x"] < 0).any():
        raise ValueError("x is negative")
    return frame.select(twice=pl.col("x") * 2)


@pytest.mark.parametrize("returns", [None, {"twice": int}])
@pytest.mark.parametrize("batch_rows", [1, 7, None])
@pytest.mark.parametrize("invalid_indices", [(), (0,), (2, 150, 299), tuple(range(20))])
def test_only_invalid_rows_are_rejected(invalid_indices, batch_rows, returns):
    output = rm.collect()
    rejects = rm.collect()
    step = rm.map_batches(double_at_least_three_rows, returns, keep=True)
    rm.Pusher(rejects=rejects, batch_rows=batch_rows).always(step, output).push(create_rows(invalid_indices))
    assert rejects.frame["record"].to_list() == [index + 1 for index in invalid_indices]
    assert all("x is negative" in cause for cause in rejects.frame["cause"])
    assert output.frame.rows() == [(x, 2 * x) for x in range(ROW_COUNT) if x not in invalid_indices]


def test_first_invalid_row_ends_the_run_without_rejects():
    with pytest.raises(rm.BadRowError, match="record 4:"):
        rm.Pusher().always(rm.map_batches(double_at_least_three_rows), rm.collect()).push(create_rows([3]))


@pytest.mark.parametrize("invalid_index", [0, 1, 2, 150])
def test_function_that_needs_distinct_rows_is_refused(working_directory, invalid_index):
    def check_distinct_rows(frame):
        if frame["x"].n_unique() < 2 or (frame["x"] < 0).any():
            raise ValueError("invalid frame")
        return frame

    job = rm.Pusher(rejects="rejects.csv").always(rm.map_batches(check_distinct_rows), "out.csv")
    with pytest.raises(rm.JobError, match="fails on a row alone"):
        job.push(create_rows([invalid_index]))
    assert not list(working_directory.iterdir())
