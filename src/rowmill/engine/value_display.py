"""Formats values for display, so that no character is invisible or acts on a terminal, and a difference is in view."""

import unicodedata
from typing import NamedTuple

ELLIPSIS = "..."
NULL_TEXT = "null"


class ValueDisplay(NamedTuple):
    """The text of a value in three parts. `difference` is the part that the other value of a pair does not have."""

    before: str
    difference: str = ""
    after: str = ""
    is_null: bool = False

    @property
    def text(self) -> str:
        return self.before + self.difference + self.after


def escape_text(text: str, *, ascii_only: bool = False) -> str:
    """Replace control, format and space characters other than U+0020 with Python escape sequences."""
    if text.isprintable() and not ascii_only:
        return text
    return "".join(
        character if character.isprintable() and (character.isascii() or not ascii_only) else ascii(character)[1:-1]
        for character in text
    )


def measure_width(text: str) -> int:
    """Return the number of terminal cells that printable text takes."""
    return len(text) if text.isascii() else sum(map(_measure_character, text))


def truncate_text(text: str, width: int) -> str:
    if len(text) <= 4 * width and measure_width(text) <= width:
        return text
    return _take_prefix(text, width - len(ELLIPSIS)) + ELLIPSIS[: max(width, 0)]


def display_value(value: str | None, width: int) -> ValueDisplay:
    if value is None:
        return ValueDisplay(NULL_TEXT, is_null=True)
    head = value[: 4 * width + 1]
    text = f'"{_escape_quoted(head, False)}"' if _needs_quotes(value) else head
    return ValueDisplay(truncate_text(text, width))


def display_change(old: str | None, new: str | None, width: int) -> tuple[ValueDisplay, ValueDisplay]:
    """Return both values, each in at most `width` cells. Text that they share is shortened first."""
    if old is None or new is None:
        return display_value(old, width), display_value(new, width)
    prefix_length = _count_common_prefix(old, new)
    suffix_length = _count_common_prefix(old[prefix_length:][::-1], new[prefix_length:][::-1])
    # Composed and decomposed accents, for example, look the same.
    is_same_normalized = unicodedata.normalize("NFKC", old) == unicodedata.normalize("NFKC", new)
    is_quoted = is_same_normalized or old.split() == new.split() or _needs_quotes(old) or _needs_quotes(new)

    def display_parts(value: str) -> ValueDisplay:
        end = len(value) - suffix_length
        limit = 4 * width + 1
        before = value[:prefix_length][-limit:]
        difference = value[prefix_length:end][:limit]
        after = value[end:][:limit]
        if is_quoted:
            before = '"' + _escape_quoted(before, False)
            difference = _escape_quoted(difference, is_same_normalized)
            after = _escape_quoted(after, False) + '"'
        return _shorten_parts(before, difference, after, width)

    return display_parts(old), display_parts(new)


def _count_common_prefix(first: str, second: str) -> int:
    differences = (index for index, pair in enumerate(zip(first, second, strict=False)) if pair[0] != pair[1])
    return next(differences, min(len(first), len(second)))


def _shorten_parts(before: str, difference: str, after: str, width: int) -> ValueDisplay:
    if measure_width(before + difference + after) <= width:
        return ValueDisplay(before, difference, after)
    before_width = max(width // 3, width - measure_width(difference) - min(measure_width(after), width // 3))
    if measure_width(before) > before_width:
        before = truncate_text(before[::-1], before_width)[::-1]
    available = width - measure_width(before)
    if measure_width(difference) > available - min(measure_width(after), len(ELLIPSIS)):
        return ValueDisplay(before, _take_prefix(difference, available - len(ELLIPSIS)), ELLIPSIS)
    return ValueDisplay(before, difference, truncate_text(after, available - measure_width(difference)))


def _needs_quotes(value: str) -> bool:
    is_ambiguous = value in ("", NULL_TEXT) or value.startswith('"') or " -> " in value
    return is_ambiguous or value != value.strip() or not value.isprintable()


def _escape_quoted(text: str, ascii_only: bool) -> str:
    return escape_text(text.replace("\\", "\\\\").replace('"', '\\"'), ascii_only=ascii_only)


def _measure_character(character: str) -> int:
    if unicodedata.category(character) in ("Mn", "Me"):
        return 0
    return 2 if unicodedata.east_asian_width(character) in "WF" else 1


def _take_prefix(text: str, width: int) -> str:
    used = 0
    for index, character in enumerate(text[: 4 * max(width, 0)]):
        used += _measure_character(character)
        if used > width:
            return text[:index]
    return text[: 4 * max(width, 0)]
