"""`python -m benchmarks.chart OUTPUT PICTURE` draws the ratios in the saved output of `make bench`."""

import re
import sys
from pathlib import Path

from matplotlib.figure import Figure

LINE = re.compile(r"^([KPRMSDH][1-6]|U1) +(.*): ([\d.]+)x \(target ([\d.]+)x, (met|MISSED)\)$", re.MULTILINE)
COLOURS = {"met": "#2a7f62", "MISSED": "#c8553d"}


def draw(text, picture):
    rows = [found for found in LINE.findall(text) if found[0] != "D2"][::-1]
    figure = Figure(figsize=(10, 0.22 * len(rows) + 1), layout="constrained")
    axes = figure.subplots()
    for place, (_, _, ratio, target, verdict) in enumerate(rows):
        axes.barh(place, float(ratio) - 1, left=1, height=0.7, color=COLOURS[verdict])
        axes.plot(float(target), place, "|", color="black", markersize=10)
        axes.annotate(
            f"{float(ratio):.3g}x",
            (1, place),
            xycoords=("axes fraction", "data"),
            xytext=(4, -3),
            textcoords="offset points",
            size=8,
        )
    labels = [f"{name}  {case if len(case) < 64 else case[:61] + '...'}" for name, case, *_ in rows]
    axes.set_yticks(range(len(rows)), labels, size=8)
    axes.set(
        xscale="log",
        ylim=(-1, len(rows)),
        xlabel="the peer's time over rowmill's; a tick is the target, and red misses it",
    )
    ticks = [0.25, 0.5, 1, 2, 5, 10, 100]
    axes.set_xticks(ticks, [f"{tick:g}x" for tick in ticks])
    axes.axvline(1, color="grey", linewidth=0.8)
    figure.savefig(picture, dpi=90)


if __name__ == "__main__":
    draw(Path(sys.argv[1]).read_text(), sys.argv[2])
