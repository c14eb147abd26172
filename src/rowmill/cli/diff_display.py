"""Prints a DiffReport: in colour and fitted to the width on a terminal, and as plain text elsewhere."""

import os
import shutil
import sys
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import click

from rowmill.engine.diff_report import CHANGE_KINDS, DiffReport, SampleRow
from rowmill.engine.value_display import (
    ELLIPSIS,
    ValueDisplay,
    display_change,
    display_value,
    escape_text,
    measure_width,
    truncate_text,
)

# How many rows of each kind are printed by default.
SAMPLE_SIZE = 10
_PIPED_WIDTH = 200
_MIN_WIDTH = 40
_MIN_COLUMN_WIDTH = 20
_MAX_RANKED_COLUMNS = 12
_MAX_CELLS_PER_ROW = 12
_BAR_WIDTH = 24
_ARROW = " -> "
_GAP = "  "
_COLORS = {"new": "green", "changed": "yellow", "deleted": "red"}
_MARKERS = {"new": "+", "changed": "~", "deleted": "-"}


class _Span(NamedTuple):
    """Printable text, with arguments for `click.style`."""

    text: str
    style: dict[str, Any] | None = None


_Line = list[_Span]
_DIM = {"dim": True}
_BOLD = {"bold": True}


def print_report(report: DiffReport, *, to_stderr: bool = False) -> None:
    stream = sys.stderr if to_stderr else sys.stdout
    if stream is None:
        return
    is_terminal = stream.isatty()
    use_color = is_terminal and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    width = _get_terminal_width(stream.fileno()) if is_terminal else _PIPED_WIDTH
    encoding = stream.encoding or "utf-8"
    has_bars = is_terminal and encoding.lower() == "utf-8"
    text = "\n".join(_render_line(line, width) for line in _format_report(report, width, has_bars))
    click.echo(text.encode(encoding, "backslashreplace").decode(encoding), stream, color=use_color)


def _get_terminal_width(descriptor: int) -> int:
    # shutil reads COLUMNS, but it asks only standard output for its size.
    fallback = os.get_terminal_size(descriptor).columns or 80
    return max(shutil.get_terminal_size((fallback, 0)).columns, _MIN_WIDTH)


def _render_line(line: _Line, width: int) -> str:
    is_too_wide = sum(measure_width(span.text) for span in line) > width
    rendered = []
    for text, style in line:
        is_last = is_too_wide and measure_width(text) > width - len(ELLIPSIS)
        visible_text = truncate_text(text + ELLIPSIS, width) if is_last else text
        rendered.append(click.style(visible_text, **style) if style and visible_text else visible_text)
        width -= measure_width(visible_text)
        if is_last:
            break
    return "".join(rendered).rstrip(" ")


def _format_report(report: DiffReport, width: int, has_bars: bool) -> Iterator[_Line]:
    yield from _format_heading(report, width)
    if column_changes := list(_format_column_changes(report, width)):
        yield from _format_title("Columns")
        yield from column_changes
    if report.changes_by_column:
        yield from _format_title("Changes by column", _MAX_RANKED_COLUMNS, len(report.changes_by_column), "top")
        yield from _format_ranking(report, width, has_bars)
    for kind in ("changed", "new", "deleted"):
        if rows := report.samples[kind]:
            yield from _format_title(f"{kind.capitalize()} rows", len(rows), report.counts[kind])
            yield from _format_changed_rows(report, width) if kind == "changed" else _format_rows(report, kind, width)


def _format_heading(report: DiffReport, width: int) -> Iterator[_Line]:
    for label, side in (("old", report.old), ("new", report.new)):
        rows = "" if side.row_count is None else f"{_GAP}{side.row_count:,} row{'s' * (side.row_count != 1)}"
        # The end of a path says more than its start.
        name = truncate_text(escape_text(side.name)[::-1], width - len(rows) - 5)[::-1]
        yield [_Span(label + _GAP, _DIM), _Span(name, _BOLD), _Span(rows)]
    yield [_Span("key" + _GAP, _DIM), _Span(", ".join(map(escape_text, report.key)))]
    yield []
    counts = [
        _Span(f"{count:,} {kind}", {"fg": _COLORS[kind], "bold": True} if count and kind in CHANGE_KINDS else None)
        for kind, count in report.counts.items()
    ]
    yield from _wrap_items([], counts, width)
    if not report.has_changed_rows:
        yield [_Span("No rows differ.", {"fg": "green", "bold": True})]
    elif (
        report.counts["new"] and report.counts["deleted"] and report.counts["changed"] == report.counts.get("same") == 0
    ):
        yield [_Span("No key is in both inputs. Keys such as 7, 07 and 7.0 differ as text.", {"fg": "yellow"})]


def _format_title(title: str, listed_count: int = 0, count: int = 0, selection: str = "first") -> Iterator[_Line]:
    yield []
    yield [
        _Span(title, _BOLD),
        _Span(f" ({selection} {listed_count:,} of {count:,})" if listed_count < count else "", _DIM),
    ]


def _format_column_changes(report: DiffReport, width: int) -> Iterator[_Line]:
    for label, kind, names in report.list_column_changes(_ARROW):
        items = [_Span(escape_text(name)) for name in names[:_MAX_RANKED_COLUMNS]]
        if len(names) > len(items):
            items.append(_Span(f"and {len(names) - len(items):,} more", _DIM))
        yield from _wrap_items([_Span(f"{_MARKERS[kind]} {label:9}", {"fg": _COLORS[kind]})], items, width)


def _wrap_items(prefix: _Line, items: Sequence[_Span], width: int) -> Iterator[_Line]:
    """Join the items with commas, on as many lines as they need."""
    indent = sum(measure_width(span.text) for span in prefix)
    line = [*prefix, items[0]]
    for item in items[1:]:
        if sum(measure_width(span.text) for span in (*line, item)) + 3 > width:
            yield [*line, _Span(",")]
            line = [_Span(" " * indent), item]
        else:
            line += [_Span(", "), item]
    yield line


def _format_ranking(report: DiffReport, width: int, has_bars: bool) -> Iterator[_Line]:
    ranked = list(report.changes_by_column.items())[:_MAX_RANKED_COLUMNS]
    names = [truncate_text(escape_text(name), width // 2) for name, _ in ranked]
    name_width = max(map(measure_width, names))
    max_count = ranked[0][1]
    count_width = len(f"{max_count:,}")
    bar_width = min(_BAR_WIDTH, width - name_width - count_width - 3 * len(_GAP)) if has_bars else 0
    for name, (_, count) in zip(names, ranked, strict=True):
        line = [_Span(_GAP), *_pad_cell([_Span(name)], name_width), _Span(f"{count:{count_width},}")]
        if bar_width > 0:
            line += [_Span(_GAP), _Span("\u25a0" * max(bar_width * count // max_count, 1), {"fg": "yellow"})]
        yield line


def _format_changed_rows(report: DiffReport, width: int) -> Iterator[_Line]:
    """One line for each changed cell. A row's key is on the first of its lines."""
    rows = report.samples["changed"]
    key_cells = [_format_key(row, report.key, width // 3) for row in rows]
    key_width = max(measure_width(span.text) for span in key_cells)
    names = {name: escape_text(name) for row in rows for name in row.changed_columns[:_MAX_CELLS_PER_ROW]}
    name_width = min(max(map(measure_width, names.values()), default=0), width // 4)
    value_width = width - key_width - name_width - 3 * len(_GAP)
    for row, key_cell in zip(rows, key_cells, strict=True):
        prefix = [_Span(f"{_MARKERS['changed']} ", {"fg": "yellow"}), *_pad_cell([key_cell], key_width)]
        for name in row.changed_columns[:_MAX_CELLS_PER_ROW]:
            name_cell = _pad_cell([_Span(truncate_text(names[name], name_width), _DIM)], name_width)
            yield [*prefix, *name_cell, *_format_change(row, name, value_width)]
            prefix = [_Span(" " * (key_width + 2 * len(_GAP)))]
        if (hidden_count := len(row.changed_columns) - _MAX_CELLS_PER_ROW) > 0:
            yield [*prefix, _Span(f"and {hidden_count:,} more", _DIM)]


def _format_key(row: SampleRow, key: Sequence[str], width: int) -> _Span:
    return _Span(truncate_text(", ".join(display_value(row.values[name], width).text for name in key), width))


def _format_change(row: SampleRow, name: str, width: int) -> _Line:
    if name not in row.old_values:
        return _style_value(display_value(row.values[name], width), "green")
    width -= len(_ARROW)
    values = (row.old_values[name], row.values[name])
    # A short value leaves the rest of its half of the width to the other.
    shorter_width = min(measure_width(value.text) for value in display_change(*values, width))
    pair = display_change(*values, max(width // 2, width - shorter_width))
    return [*_style_value(pair[0], "red"), _Span(_ARROW, _DIM), *_style_value(pair[1], "green")]


def _style_value(value: ValueDisplay, color: str | None) -> _Line:
    if value.is_null:
        return [_Span(value.text, {"dim": True, "italic": True})]
    style = {"fg": color} if color else None
    emphasis = {"fg": color, "bold": True, "underline": bool(value.before or value.after) or None}
    return [_Span(value.before, style), _Span(value.difference, emphasis), _Span(value.after, style)]


def _format_rows(report: DiffReport, kind: str, width: int) -> Iterator[_Line]:
    """A table with as many of the columns as fit."""
    rows = report.samples[kind]
    names = report.list_sample_columns(kind)
    full_widths = [
        max(
            measure_width(escape_text(name)),
            *(measure_width(display_value(row.values[name], width).text) for row in rows),
        )
        for name in names[:width]
    ]
    widths = _fit_columns(full_widths, width - len(_GAP))
    more = ""
    if len(widths) < len(names):
        widths = _fit_columns(full_widths, width - len(_GAP) - len(f"{_GAP}+{len(names):,} more"))
        more = f"+{len(names) - len(widths):,} more"
    columns = list(zip(names, widths, strict=False))
    header = [_Span(_GAP)]
    for name, column_width in columns:
        header += _pad_cell([_Span(truncate_text(escape_text(name), column_width), _DIM)], column_width)
    yield [*header, _Span(more, _DIM)] if more else header[:-1]
    for row in rows:
        line = [_Span(f"{_MARKERS[kind]} ", {"fg": _COLORS[kind]})]
        for name, column_width in columns:
            line += _pad_cell(_style_value(display_value(row.values[name], column_width), _COLORS[kind]), column_width)
        yield line[:-1]


def _fit_columns(full_widths: Sequence[int], available: int) -> list[int]:
    """Return the widths of the leading columns that fit. The first column and then the narrow ones keep theirs."""
    widths = [min(full_widths[0], available if len(full_widths) == 1 else available // 2)]
    available -= widths[0]
    for full_width in full_widths[1:]:
        if (column_width := min(full_width, _MIN_COLUMN_WIDTH)) + len(_GAP) > available:
            break
        widths.append(column_width)
        available -= column_width + len(_GAP)
    for index in sorted(range(len(widths)), key=lambda index: full_widths[index] - widths[index]):
        extra = min(full_widths[index] - widths[index], available)
        widths[index] += extra
        available -= extra
    return widths


def _pad_cell(cell: _Line, width: int) -> _Line:
    """The last span is the padding and the gap to the next cell."""
    return [*cell, _Span(" " * (width - sum(measure_width(span.text) for span in cell)) + _GAP)]
