"""The page of a diff."""

from collections.abc import Iterator, Sequence
from itertools import islice

from rowmill.engine.diff_report import CHANGE_KINDS, DiffReport, SampleRow
from rowmill.engine.page.layout import render_bar_list, render_document, render_fragment, render_section
from rowmill.engine.page.markup import Markup, tag
from rowmill.engine.value_display import ValueDisplay, display_change, display_value, escape_text

# How many rows of each kind the page shows.
SAMPLE_SIZE = 200
_MAX_COLUMNS = 50
_MAX_BARS = 12
_MAX_VALUE_WIDTH = 200


def render_diff_page(report: DiffReport) -> str:
    old_name = escape_text(report.old.name)
    new_name = escape_text(report.new.name)
    title = tag("h1.inputs", tag("span", old_name), " ", tag("span", f"\u2192 {new_name}"))
    subtitle = tag("p", "rowmill diff, by ", tag("code", ", ".join(map(escape_text, report.key))))
    status = tag("span.status", "Rows differ") if report.has_changed_rows else tag("span.status.done", "No rows differ")
    header = tag("header", tag("div", subtitle, title), status)
    charts = list(_render_charts(report))
    sections = [
        _render_totals(report),
        *([tag("div.charts", *charts)] if charts else []),
        *(_render_rows(report, kind) for kind in ("changed", "new", "deleted") if report.samples[kind]),
    ]
    return render_document(f"{old_name} \u2192 {new_name}: diff", render_fragment(header, *sections))


def _render_totals(report: DiffReport) -> Markup:
    tiles = [
        tag(
            f"div.{kind}" if count and kind in CHANGE_KINDS else "div",
            tag("dt", kind.capitalize()),
            tag("dd", f"{count:,}"),
        )
        for kind, count in report.counts.items()
    ]
    row_counts = [
        tag("div", tag("dt", f"Rows in {side} input"), tag("dd", f"{row_count:,}"))
        for side, row_count in (("old", report.old.row_count), ("new", report.new.row_count))
        if row_count is not None
    ]
    return tag("dl.totals", *tiles, *row_counts)


def _render_charts(report: DiffReport) -> Iterator[Markup]:
    if counts := report.changes_by_column:
        bars = render_bar_list({escape_text(name): count for name, count in islice(counts.items(), _MAX_BARS)})
        caption = f"the top {_MAX_BARS} of {len(counts):,}" if len(counts) > _MAX_BARS else None
        yield render_section("ranked", "Changes by column", bars, caption)
    rows = [
        tag(
            "tr", tag("th", tag(f"span.chip.{kind}", label)), tag("td", tag("code", ", ".join(map(escape_text, names))))
        )
        for label, kind, names in report.list_column_changes(" \u2192 ")
    ]
    if rows:
        yield render_section("drift", "Columns", tag("table", tag("tbody", *rows)))


def _render_rows(report: DiffReport, kind: str) -> Markup:
    rows = report.samples[kind]
    captions = []
    if len(rows) < report.counts[kind]:
        captions.append(f"the first {len(rows):,} of {report.counts[kind]:,} rows")
    if kind == "changed":
        titles = [*report.key, "Column", "Old value", "New value"]
        lines = [line for row in rows for line in _render_changed_row(row, report.key)]
        if any(len(row.changed_columns) > _MAX_COLUMNS for row in rows):
            captions.append(f"up to {_MAX_COLUMNS} columns of each")
    else:
        names = report.list_sample_columns(kind)
        titles = names[:_MAX_COLUMNS]
        lines = [tag("tr", *(_render_cell(row, name, report.key) for name in titles)) for row in rows]
        if len(titles) < len(names):
            captions.append(f"{len(titles)} of {len(names):,} columns")
    head = tag("thead", tag("tr", *(tag("th", escape_text(title)) for title in titles)))
    table = tag("div", tag("table", head, tag("tbody", *lines)))
    return render_section(f"cells.{kind}", f"{kind.capitalize()} rows", table, ", ".join(captions))


def _render_changed_row(row: SampleRow, key: Sequence[str]) -> Iterator[Markup]:
    """Yield one table row for each changed cell. The key is in the first."""
    for index, name in enumerate(row.changed_columns[:_MAX_COLUMNS]):
        old, new = display_change(row.old_values.get(name), row.values[name], _MAX_VALUE_WIDTH)
        yield tag(
            "tr.continued" if index else "tr",
            *(tag("td") if index else _render_cell(row, key_name, key) for key_name in key),
            tag("td.column", tag("code", escape_text(name))),
            tag("td.value", tag("del", _render_value(old)) if name in row.old_values else None),
            tag("td.value", tag("ins", _render_value(new))),
        )


def _render_cell(row: SampleRow, name: str, key: Sequence[str]) -> Markup:
    return tag("td.key" if name in key else "td", _render_value(display_value(row.values[name], _MAX_VALUE_WIDTH)))


def _render_value(value: ValueDisplay) -> Markup:
    if value.is_null:
        return tag("code.null", value.text)
    is_partial = value.difference and (value.before or value.after)
    return tag("code", value.before, tag("mark", value.difference) if is_partial else value.difference, value.after)
