"""HTML in which all text is escaped unless it came from `tag`."""

import html
import re

_UNPRINTABLE = re.compile("[\0-\x08\x0b-\x1f\x7f\ud800-\udfff\u202a-\u202e\u2066-\u2069]")


class Markup(str):
    """Text that is HTML already."""


def escape(text: object) -> Markup:
    if isinstance(text, Markup):
        return text
    return Markup(html.escape(_UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], str(text))))


def tag(name: str, /, *children: object, **attributes: object) -> Markup:
    """`name` may end in classes, as in "td.number". None is left out, as a child or as an attribute's value."""
    name, *classes = name.split(".")
    given = {"class": " ".join(classes) or None} | {key.replace("_", "-"): value for key, value in attributes.items()}
    listed = "".join(f' {key}="{escape(value)}"' for key, value in given.items() if value is not None)
    return Markup(f"<{name}{listed}>{''.join(escape(child) for child in children if child is not None)}</{name}>")
