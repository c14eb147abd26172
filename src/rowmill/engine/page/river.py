"""The band beside the steps, whose width is the number of rows that are in the job at each point."""

from collections.abc import Iterator
from dataclasses import dataclass

from rowmill.engine.page.markup import Markup, tag
from rowmill.engine.report import Report, StepReport

# In hundredths of the width, so that one row among millions can still be seen.
_THINNEST = 1.5


@dataclass(frozen=True)
class Reach:
    """The band at one step."""

    # The rows that the step sees, above and below it.
    rows_in: int
    rows_out: int
    # The rows that go past it, since they did not meet its condition.
    passing_in: int = 0
    passing_out: int = 0


def reaches(report: Report) -> Iterator[Reach]:
    """One for reading the inputs, then one for each step."""
    yield Reach(report.rows, report.steps[0].rows_in if report.steps else report.rows - report.rejects)
    passing = 0
    for step in report.steps:
        if step.guarded:
            yield Reach(step.rows_in, step.rows_out, passing, passing)
        else:  # The rows that went past the last condition's steps join the others here.
            joining, passing = min(passing, step.rows_in), _not_taken(step) if step.role == "condition" else 0
            yield Reach(step.rows_in - joining, step.rows_out, joining, passing)


def _not_taken(condition: StepReport) -> int:
    return max(condition.rows_in - condition.rejects - condition.rows_out, 0)


def river(report: Report) -> list[Markup]:
    found = list(reaches(report))
    widest = max(1, *(max(one.rows_in + one.passing_in, one.rows_out + one.passing_out) for one in found))

    def width(rows: int) -> float:
        return max((100 - 2 * _THINNEST) * rows / widest, _THINNEST) if rows else 0

    drawn = []
    for one in found:
        above, below = width(one.passing_in), width(one.passing_out)
        bands = (
            _band("passing", 0, above, 0, below),
            _band("seen", above, above + width(one.rows_in), below, below + width(one.rows_out)),
        )
        drawn.append(tag("svg", *bands, viewBox="0 0 100 10", preserveAspectRatio="none", aria_hidden="true"))
    return drawn


def _band(kind: str, top_left: float, top_right: float, left: float, right: float) -> Markup:
    outline = (
        f"M{top_left:.1f} 0C{top_left:.1f} 5 {left:.1f} 5 {left:.1f} 10H{right:.1f}"
        f"C{right:.1f} 5 {top_right:.1f} 5 {top_right:.1f} 0Z"
    )
    return tag(f"path.{kind}", d=outline)
