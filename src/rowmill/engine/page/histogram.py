"""Draws the fixed bins that `report.bins` counts, on an axis that suits them."""

import itertools
import math
from collections.abc import Callable, Mapping

import numpy as np

from rowmill.engine.page.markup import Markup, tag
from rowmill.engine.report import BIN_SHIFT

_BARS = 40
# A few stray values would stretch the axis, so this share at each end joins the outermost bar.
_STRAY = 0.001
_LOG_BEYOND = 100
# Beyond this, the width of the axis would overflow.
_HUGE = 1e300


class Distribution:
    """Takes the values to be spread evenly within each bin."""

    def __init__(self, bins: Mapping[float, int]) -> None:
        near = np.array(sorted(bins), np.float64)
        far = np.where(near == 0, 0, (near.view(np.int64) + (1 << BIN_SHIFT)).view(np.float64))
        counts = np.array([bins[edge] for edge in near.tolist()], np.float64)
        self.total = float(counts.sum())
        self._edges = np.column_stack([np.minimum(near, far), np.maximum(near, far)]).ravel().clip(-_HUGE, _HUGE)
        self._below = np.column_stack([counts.cumsum() - counts, counts.cumsum()]).ravel()

    def quantile(self, share: float) -> float:
        return float(np.interp(share * self.total, self._below, self._edges))

    def between(self, edges: list[float]) -> list[float]:
        """The count between each two edges. The outermost also take all that lies beyond."""
        return [float(count) for count in np.diff([0, *np.interp(edges[1:-1], self._edges, self._below), self.total])]


def histogram(bins: Mapping[float, int], show: Callable[[float], str]) -> Markup:
    whole = Distribution(bins)
    # Exact matches are often many, and a logarithmic axis has no place for them.
    zeros = bins.get(0.0, 0) if min(bins) >= 0 else 0
    rest = {edge: count for edge, count in bins.items() if edge or not zeros}
    bars, ticks, is_log = _bars(Distribution(rest), show) if rest else ([], [], False)
    tallest = max([zeros, *(count for count, _ in bars)])

    def plot(kind: str, bars: list[tuple[float, str]], ticks: list[tuple[float, str]]) -> Markup:
        drawn = [
            tag("div", tag("i", style=f"height:{100 * count / tallest:.1f}%") if count else None, title=title)
            for count, title in bars
        ]
        labels = [tag("span", label, style=f"left:{100 * place:.1f}%") for place, label in ticks]
        return tag(f"div.{kind}", tag("div.bars", *drawn), tag("div.ticks", *labels))

    summary = (
        f"{whole.total:,.0f} in all. Half are within about {show(whole.quantile(0.5))}, "
        f"and 95% within {show(whole.quantile(0.95))}.{' The axis is logarithmic.' * is_log}"
    )
    plots = [
        plot("zero", [(zeros, f"Exactly 0: {zeros:,}")], [(0.5, "0")]) if zeros else None,
        plot("plot", bars, ticks) if bars else None,
    ]
    return tag("figure", tag("div.histogram", *plots, role="img", aria_label=summary), tag("figcaption", summary))


def _bars(
    values: Distribution, show: Callable[[float], str]
) -> tuple[list[tuple[float, str]], list[tuple[float, str]], bool]:
    """Each bar's count and title, each tick's place from 0 to 1 and label, and whether the axis is logarithmic."""
    low, high = values.quantile(_STRAY), values.quantile(1 - _STRAY)
    if is_log := low > 0 and high > _LOG_BEYOND * low:
        start, end = math.log10(low), math.log10(high)
        edges = np.logspace(start, end, _BARS + 1).tolist()
        powers = range(math.ceil(start), math.floor(end) + 1, math.ceil((end - start) / 6))
        ticks = [((power - start) / (end - start), show(10.0**power)) for power in powers]
    else:
        low = 0 if 0 < low < high / 2 else low
        high = high if high > low else low + max(1, abs(low))
        edges = np.linspace(low, high, _BARS + 1).tolist()
        unit = 10.0 ** math.floor(math.log10((high - low) / 5))
        step = next(unit * size for size in (1, 2, 5, 10) if (high - low) / (unit * size) <= 5.5)
        marks = range(math.ceil(low / step), math.floor(high / step) + 1)
        ticks = [((mark * step - low) / (high - low), show(mark * step)) for mark in marks]
    bars = [
        (count, f"{show(left)} to {show(right)}: about {count:,.0f}")
        for count, (left, right) in zip(values.between(edges), itertools.pairwise(edges), strict=True)
    ]
    return bars, ticks, is_log
