"""Sums of integers are exact, or an error."""

import polars as pl
import pytest

import rowmill as rm

V, TOP = pl.col("v"), 2**63 - 1


def total(values, expression, by, dtype=pl.Int64):
    out = rm.collect()
    rows = pl.DataFrame({"k": "a", "v": pl.Series(values, dtype=dtype)})
    rm.Pusher(batch_rows=1).always(rm.aggregate(out, by, total=expression, rows=pl.len())).push(rows)
    assert out.frame.columns == ["k", "total", "rows"][not by :]
    return out.frame["total"]


@pytest.mark.parametrize("by", [None, "k"])
@pytest.mark.parametrize(
    ("values", "expression", "dtype"),
    [
        ([TOP, 1], V.sum(), pl.Int64),
        ([-TOP, -2], V.sum(), pl.Int64),
        ([2**64 - 1, 1], V.sum(), pl.UInt64),
        ([TOP, 1], V.sum() / pl.len(), pl.Int64),
        ([TOP, 1, -5], V.filter(V > 0).sum(), pl.Int64),
        ([2**31 - 1, 1], V.cast(pl.Int32).sum(), pl.Int64),
    ],
)
def test_a_sum_that_would_wrap_is_an_error(values, expression, dtype, by):
    with pytest.raises(rm.InputError, match=r"a sum for 'total' is -?\d+, which U?Int\d\d cannot hold"):
        total(values, expression, by, dtype)


@pytest.mark.parametrize("by", [None, "k"])
def test_a_sum_that_fits_keeps_its_type_and_a_wider_one_is_exact(by):
    fitting = total([TOP, 5, None, -5], V.sum(), by)
    assert (fitting.item(), fitting.dtype) == (TOP, pl.Int64)
    assert total([TOP, TOP], V.cast(pl.Int128).sum(), by).item() == 2 * TOP
    assert total([None], V.sum(), by).item() == 0
    assert total([[1, 2], [3]], V.list.eval(pl.element() * 1).list.sum().sum(), by, pl.List(pl.Int64)).item() == 6
