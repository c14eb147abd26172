import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rowmill.storage import keyed, text_views
from rowmill.storage.text_kernels import PLAINLY

# Long values that differ in one byte at any place, on both sides of the 12 bytes that a view holds itself.
texts = st.none() | st.builds(
    lambda before, odd, after: "x" * before + odd + "x" * after,
    st.integers(0, 22),
    st.sampled_from(["", "y", "é", " ", "\r"]),
    st.integers(0, 9),
)


def is_loose(text):
    return text is not None and (not text or text != text.strip(" ") or "\r" in text)


@pytest.mark.slow
@given(st.lists(st.lists(texts, min_size=1, max_size=12), min_size=1, max_size=4), st.data())
@settings(max_examples=200)
def test_the_text_kernels_agree_with_python(chunks, data):
    column = pl.concat([pl.Series("t", ["cut off", *chunk], pl.String)[1:] for chunk in chunks], rechunk=False)
    values = [*column.to_list(), None]
    rows = data.draw(st.lists(st.integers(-1, len(column) - 1), min_size=1, max_size=30))
    reversed_value = {row: values[row] and values[row][::-1] for row in rows}
    near = [data.draw(st.sampled_from([values[row], reversed_value[row]]) | texts) for row in rows]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text_views, "KERNEL_ROWS", 0)
        stored = keyed.StoredRows(column.to_frame())
        verdicts = stored.differ_in(pl.Series(near, dtype=pl.String), "t", np.array(rows))
        assert text_views.may_be_loose(column) == any(map(is_loose, values))
    pairs = [(value, values[row]) for value, row in zip(near, rows, strict=True)]
    assert verdicts.tolist() == [(one != other) * (PLAINLY - any(map(is_loose, (one, other)))) for one, other in pairs]
