"""The parts that the run report and the diff report share."""

from collections.abc import Mapping
from importlib.resources import files

from rowmill.engine.page.markup import Markup, tag

_HEAD = Markup(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
    "<style>:root{color-scheme:light dark}body{margin:0}body>.rowmill{min-height:100vh}</style>"
)


def render_document(title: str, body: Markup) -> str:
    return (
        "<!doctype html>\n" + tag("html", tag("head", _HEAD, tag("title", title)), tag("body", body), lang="en") + "\n"
    )


def render_fragment(*children: Markup) -> Markup:
    """Its styles apply to nothing outside it, so it can be embedded in a notebook."""
    style = Markup(files("rowmill.engine.page").joinpath("style.css").read_text(encoding="utf-8"))
    return tag("div.rowmill", tag("style", style), tag("main", *children))


def render_section(kind: str, title: str, content: Markup, caption: str | None = None) -> Markup:
    return tag(f"section.{kind}", tag("h2", title, tag("small", caption) if caption else None), content)


def render_bar_list(counts: Mapping[str, int]) -> Markup:
    max_count = max(counts.values())
    rows = [
        tag("tr", tag("th", tag("code", name)), tag("td", render_bar(count, max_count)), tag("td.number", f"{count:,}"))
        for name, count in counts.items()
    ]
    return tag("table.list", tag("tbody", *rows))


def render_bar(value: float, max_value: float) -> Markup:
    return tag("span.bar", tag("i", style=f"width:{100 * value / max_value:.1f}%") if value else None)
