"""The options of `read`, each declared once."""

import codecs
import re
from collections.abc import Container, Mapping
from dataclasses import dataclass, field, fields

import polars as pl

from rowmill.connectors.layout import Layout
from rowmill.errors import JobError, at_least, one_of

# The options that convert values, which every input takes.
CONVERSION_OPTIONS = frozenset({"types", "decimal_comma", "thousands", "date_format"})
DATABASE_OPTIONS = CONVERSION_OPTIONS | {"format", "table", "query"}


@dataclass(frozen=True)
class ReadOptions:
    format: str | None = None
    sep: str | None = None
    header: bool = True
    names: tuple[str, ...] = ()
    types: Mapping[str, pl.DataType] = field(default_factory=dict)
    encoding: str | None = None
    skip: int = 0
    null: tuple[str, ...] = ()
    quote: bool = True
    ragged: bool = False
    totals: str | None = None
    decimal_comma: bool = False
    thousands: str | None = None
    date_format: str | None = None
    match: str | None = None
    sheet: str | None = None
    layout: Layout | None = None
    table: str | None = None
    query: str | None = None
    follow: bool = False
    metadata: tuple[str, ...] = ()
    group: str | None = None
    start: str | None = None
    # They may hold passwords.
    settings: Mapping[str, object] = field(default_factory=dict, repr=False, compare=False)
    # None refuses text that ends in a footer.
    skip_footer: int | None = None
    # True for `quote=True`, as opposed to the default, which refuses quotes that may be plain text.
    trusts_quotes: bool = False
    units: str | None = None

    def __post_init__(self) -> None:
        at_least("skip", self.skip, 0)
        if self.skip_footer is not None:
            at_least("skip_footer", self.skip_footer, 0)
        if self.totals is not None:
            one_of("totals", self.totals, ["keep", "drop"])
        if self.units is not None:
            one_of("units", self.units, ["keep", "drop"])
        if self.thousands is not None:
            one_of("thousands", self.thousands, [",", ".", " ", "'"])
        if self.thousands == ("," if self.decimal_comma else "."):
            needed = "does not go with" if self.decimal_comma else "needs"
            raise JobError(f"thousands={self.thousands!r} {needed} decimal_comma=True (--decimal-comma).")
        try:
            re.compile(self.match or "")
        except (re.error, TypeError) as error:
            raise JobError(f"match= is a regular expression as text, and {self.match!r} is not: {error}.") from None
        if self.encoding is not None:
            try:
                codecs.lookup(self.encoding)
            except LookupError:
                raise JobError(f"Unknown encoding {self.encoding!r}. Examples: cp1252, latin-1, utf-16.") from None

    def given(self) -> list[str]:
        """The names of those that `read` would not have set so by itself."""
        usual = ReadOptions(header=not self.names)
        names = [one.name for one in fields(self) if getattr(self, one.name) != getattr(usual, one.name)]
        return [name for name in names if name != "trusts_quotes"]

    def require_applicable(self, applicable: Container[str], input_kind: str) -> None:
        """Refuse an option that the input would ignore."""
        for name in self.given():
            if name not in applicable:
                raise JobError(f"{name}= does not apply to {input_kind}.")


def separator(sep: str | None) -> str | None:
    """The character, which may be spelled `\\t` or `tab` as shells make people do."""
    sep = "\t" if sep in ("\\t", "tab") else sep
    if sep is not None and (len(sep) != 1 or not sep.isascii() or sep in '"\r\n\0'):
        raise JobError(f"sep must be one ASCII character other than a quote or a line end, not {sep!r}.")
    return sep
