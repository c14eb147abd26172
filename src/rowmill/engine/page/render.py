"""The sections of the page."""

from collections.abc import Iterator, Mapping
from typing import Any

from rowmill.engine.page.histogram import histogram
from rowmill.engine.page.layout import render_bar, render_bar_list, render_document, render_fragment, render_section
from rowmill.engine.page.markup import Markup, tag
from rowmill.engine.page.river import reaches, river
from rowmill.engine.report import Report, StepReport

_MOST_BARS = 12
_MOST_INPUTS = 3
_METRES = " in metres"
_COLOURED = ("new", "changed", "deleted", "rejected")


def page(report: Report) -> str:
    return render_document(f"{report.label or 'rowmill'}: run report", fragment(report))


def fragment(report: Report) -> Markup:
    return render_fragment(_header(report), *_sections(report))


def _header(report: Report) -> Markup:
    status = "Already applied" if report.already_applied else "Dry run" if report.dry_run else "Committed"
    pill = tag("span.status.done" if status == "Committed" else "span.status", status)
    return tag("header", tag("div", tag("p", "rowmill run report"), tag("h1", report.label or "Unnamed job")), pill)


def _sections(report: Report) -> Iterator[Markup]:
    if description := report.describe_delivery():
        yield tag("section", description)
    yield _totals(report)
    if report.notices:
        yield render_section("notices", "Notices", tag("ul", *(tag("li", notice) for notice in report.notices)))
    legend = "faint where they do not meet a condition" if any(step.guarded for step in report.steps) else None
    yield render_section("flow", "Rows through the steps", _flow(report), legend)
    charts = [_chart(title, counts, step) for step in report.steps for title, counts in step.breakdowns.items()]
    if report.outputs:
        charts.append(render_section("outputs", "Rows by output", render_bar_list(report.outputs)))
    yield tag("div.charts", *charts)
    if report.first_rejects:
        yield _rejects(report)


def _totals(report: Report) -> Markup:
    totals = {
        "Rows read": f"{report.rows:,}",
        "Rejected": f"{report.rejects:,}",
        "Rows to write" if report.dry_run else "Rows written": f"{sum(report.outputs.values()):,}",
        **({"Commits": f"{report.commits:,}"} if report.commits > 1 else {}),
        "Time": _duration(report.seconds),
    }
    tiles = [
        tag("div.bad" if name == "Rejected" and report.rejects else "div", tag("dt", name), tag("dd", value))
        for name, value in totals.items()
    ]
    return tag("dl.totals", *tiles)


def _flow(report: Report) -> Markup:
    named = ", ".join(report.inputs[:_MOST_INPUTS]) or "the input"
    more = f" and {len(report.inputs) - _MOST_INPUTS:,} more" if len(report.inputs) > _MOST_INPUTS else ""
    unread = report.rejects - sum(step.rejects for step in report.steps)
    reading = StepReport(
        f"read({named}{more})", report.rows, next(reaches(report)).rows_out, unread, report.read_seconds
    )
    slowest = max(step.seconds for step in (reading, *report.steps))
    steps = enumerate(zip([reading, *report.steps], river(report), strict=True))
    titles = [tag("th"), tag("th", "Step"), tag("th.number", "In"), tag("th.number", "Out"), tag("th.time", "Time")]
    rows = [_step_row(number, step, band, slowest) for number, (step, band) in steps]
    return tag("table", tag("thead", tag("tr", *titles)), tag("tbody", *rows))


def _step_row(number: int, step: StepReport, band: Markup, slowest: float) -> Markup:
    chips = [
        tag(f"span.chip.{name}" if name in _COLOURED else "span.chip", tag("b", f"{count:,}"), f" {name}")
        for name, count in {**step.counts, "rejected": step.rejects}.items()
        if count > 0
    ]
    if step.role != "output":
        chips += [tag("span.chip", f"to {name}") for name in step.outputs]
    call, bracket, arguments = step.name.partition("(")
    name = tag("code", tag("b", call), bracket + arguments)
    spent = tag("div", tag("span", _duration(step.seconds)), render_bar(step.seconds, slowest))
    return tag(
        f"tr.{step.role}{'.guarded' * step.guarded}",
        tag("td.river", band),
        tag("td.name", tag("div", tag("em", number or None), tag("div", name, *chips))),
        tag("td.number", f"{step.rows_in:,}"),
        tag("td.number", f"{step.rows_out:,}", tag("small", "met it") if step.role == "condition" else None),
        tag("td.time", spent),
    )


def _chart(title: str, counts: Mapping[Any, int], step: StepReport) -> Markup:
    if all(isinstance(key, float) for key in counts):
        drawn = histogram(counts, _length if title.endswith(_METRES) else _number)
        return render_section("spread", title.removesuffix(_METRES), drawn, step.name)
    ranked = sorted(counts.items(), key=lambda pair: (-pair[1], str(pair[0])))
    shown = f", the top {_MOST_BARS} of {len(ranked):,}" if len(ranked) > _MOST_BARS else ""
    return render_section("ranked", title, render_bar_list(dict(ranked[:_MOST_BARS])), step.name + shown)


def _rejects(report: Report) -> Markup:
    rows = [
        tag(
            "tr",
            tag("td", tag("code", row["file"]), tag("small", f"record {row['record']:,}")),
            tag("td", row["cause"], tag("small", row["step"])),
            tag("td", tag("code", row["text"])),
        )
        for row in report.first_rejects
    ]
    titles = tag("thead", tag("tr", *(tag("th", title) for title in ("Where", "Why", "Record"))))
    shown = f"the first {len(rows):,} of {report.rejects:,}" if len(rows) < report.rejects else None
    return render_section("rejects", "Rejects", tag("table", titles, tag("tbody", *rows)), shown)


def _duration(seconds: float) -> str:
    for unit, size in (("days", 86_400), ("h", 3_600), ("min", 60), ("s", 0.5)):
        if seconds >= 2 * size:
            return f"{seconds / max(size, 1):,.1f} {unit}"
    return f"{seconds * 1000:.0f} ms" if seconds >= 0.001 or not seconds else "<1 ms"


def _number(value: float) -> str:
    rounded = float(f"{value:.3g}")
    return f"{rounded:,.0f}" if 1000 <= abs(rounded) < 1e7 else f"{rounded:g}"


def _length(metres: float) -> str:
    return f"{_number(metres / 1000)} km" if metres >= 999.5 else f"{_number(metres)} m"
