"""The schema after a function that declares none."""

from dataclasses import dataclass
from pathlib import Path

import polars as pl
import pytest

import rowmill as rm
from rowmill.engine import held
from rowmill.protocols import Kind, Operator, Step

BATCH_ROWS = [333, 1000, None]


def numbers(count):
    return pl.DataFrame({"n": range(count)}, schema={"n": pl.Int64})


@pytest.mark.parametrize("batch_rows", BATCH_ROWS)
@pytest.mark.parametrize(("odd_row", "dtype", "bad"), [(999, pl.Float64, []), (1000, pl.Int64, [1001])])
def test_the_first_thousand_rows_decide(batch_rows, odd_row, dtype, bad):
    out, rejects = rm.collect(), rm.collect()
    step = rm.map_rows(lambda row: [{"v": 1}, {"v": 0.5 if row["n"] == odd_row else 2}])
    rm.Pusher(batch_rows=batch_rows, rejects=rejects).always(step, out).push(numbers(1500))
    assert out.frame.schema == {"v": dtype}
    assert out.frame.height == 2 * (1500 - len(bad))
    assert rejects.frame["record"].to_list() == bad
    assert rejects.frame["text"].to_list() == [f'{{"n":{record - 1}}}' for record in bad]


def test_a_late_column_is_never_dropped_in_silence():
    step = rm.map_rows(lambda row: {**row, "late": 1} if row["n"] == 1200 else row)
    with pytest.raises(rm.BadRowError, match=r"record 1201.*'late'.*returns="):
        rm.Pusher().always(step).push(numbers(1500))


@pytest.mark.parametrize("batch_rows", BATCH_ROWS)
@pytest.mark.parametrize("first", [None, {"v": None}, {"v": []}])
def test_it_looks_past_first_results_that_tell_nothing(batch_rows, first):
    out = rm.collect()
    step = rm.map_rows(lambda row: first if row["n"] < 2500 else {"v": [row["n"]]})
    rm.Pusher(batch_rows=batch_rows).always(step, pl.col("v").list.sum(), out).push(numbers(3000))
    assert out.frame["v"].sum() == sum(range(2500, 3000))


@pytest.mark.parametrize("data", [numbers(0), numbers(5)])
def test_no_row_reaches_the_function(working_directory, data):
    step = rm.map_rows(lambda row: {**row, "score": 1})
    pusher = rm.Pusher().only_if(pl.col("n") < 0, step).only_if(pl.col("score") > 0, rm.write("high.csv", "n"))
    pusher.always(rm.write("all.csv", "n")).push(data)
    assert Path("high.csv").read_text() == "n\n"
    assert Path("all.csv").read_text() == data.write_csv()


def test_later_steps_are_checked_at_the_first_results_and_nothing_is_written(working_directory):
    pusher = rm.Pusher().always("before.csv", rm.map_rows(lambda row: {"v": 1}), pl.col("n") + 1)
    with pytest.raises(rm.JobError, match=r"step 3.*no column 'n'"):
        pusher.push(numbers(3))
    assert not list(working_directory.iterdir())


@pytest.mark.parametrize("batch_rows", [1, None])
def test_the_earliest_bad_row_is_the_one_reported(batch_rows):
    step = rm.map_rows(lambda row: {"v": "x" if row["n"] == 1 else "1", "w": 1 / (3 - row["n"])})
    with pytest.raises(rm.BadRowError, match="record 2: in step 2"):
        rm.Pusher(batch_rows=batch_rows).always(step, pl.col("v").cast(int)).push(numbers(5))
    with pytest.raises(rm.BadRowError, match=r"record 1: in step 1.*KeyError"):
        rm.Pusher(batch_rows=batch_rows).always(rm.map_rows(lambda row: row["v"]), pl.col("v")).push(numbers(5))


@pytest.mark.parametrize("batch_rows", BATCH_ROWS)
@pytest.mark.parametrize("memory", [0, 1 << 30])
def test_two_functions_and_writers_on_each_side(monkeypatch, batch_rows, memory):
    monkeypatch.setattr(held, "_BYTES_IN_MEMORY", memory)
    out = rm.collect()
    rare = rm.map_rows(lambda row: [{**row, "a": 1}, {**row, "a": 2}])
    every = rm.map_batches(lambda frame: frame.with_columns(b=pl.col("n") * 2))
    rm.Pusher(batch_rows=batch_rows).always(out).only_if(pl.col("n") % 7 == 6, rare).always(every, out).push(
        numbers(9000)
    )
    expected = []
    for n in range(9000):
        expected += [(n, None, None), *[(n, a, 2 * n) for a in ((1, 2) if n % 7 == 6 else (None,))]]
    assert out.frame.rows() == expected


@dataclass(frozen=True)
class Reverse(Step):
    def __str__(self):
        return "reverse"

    def open(self, columns, run):
        return [Reversing()]


class Reversing(Operator):
    kind, reorders = Kind.BLOCKING, True

    def __init__(self):
        self.frames = []

    def apply(self, rows, outlet):
        self.frames.append(rows)
        return rows.clear()

    def replay(self):
        yield pl.concat(self.frames).reverse()


@pytest.mark.parametrize("batch_rows", BATCH_ROWS)
def test_functions_around_a_blocking_step(batch_rows):
    out, rejects = rm.collect(), rm.collect()
    double, invert = rm.map_rows(lambda row: {"m": 2 * row["n"]}), rm.map_rows(lambda row: {"v": 1 / (row["m"] - 8)})
    rm.Pusher(batch_rows=batch_rows, rejects=rejects).always(double, Reverse(), invert, out).push(numbers(2500))
    assert out.frame["v"].to_list() == [1 / (2 * n - 8) for n in reversed(range(2500)) if n != 4]
    assert rejects.frame["record"].to_list() == [5]
