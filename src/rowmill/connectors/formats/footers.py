"""The lines under a table, such as `Source: ...` and `Page 1 of 1`: detects them, and applies `skip_footer`."""

import io
import re
from collections.abc import Buffer, Sequence

from rowmill.connectors.text_stream import MAX_RECORD_BYTES, RECORD_TOO_LONG, TextStream

# Only this many rows at the end of a table are examined.
MAX_FOOTER_ROWS = 20
_TOTAL = re.compile(r"\s*(grand\s+)?totals?\s*:?\s*", re.IGNORECASE)
_AMOUNT = re.compile(r"[\W\d]*")
_NOTE = re.compile(
    r"""\W*(
        (data\s)?sources?\s*: | (foot)?notes?\s*\d*\s*: | (quelle|fuente|fonte|disclaimer)\s*:
        | page\s\d+\s*(of|/)\s*\d+ | copyright\s(\(c\)|©|\d{4}) | ©
        | (report\s|file\s)?(generated|exported|printed|downloaded|extracted|created|last\supdated)(\s(on|at|by)\s|\s*:)
        | end\sof\s(report|file|data|list)\b
        | (total\s|number\sof\s)(rows|records)\s*[:=]?\s*\d | (row|record)\scount\s*[:=]?\s*\d
        | \d+\s(rows?|records?|row\(s\))(\s(affected|selected|exported|returned))?\W*$
    )""",
    re.IGNORECASE | re.VERBOSE,
)
_MIN_WORDS_IN_SENTENCE = 5
_READ_BYTES = 1 << 20

Cells = Sequence[str | None]


def looks_like_totals(cells: Cells) -> bool:
    label, *amounts = [cell for cell in cells if cell] or [""]
    return len(cells) > 1 and bool(_TOTAL.fullmatch(label)) and all(map(_AMOUNT.fullmatch, amounts))


def could_be_footer(cells: Cells, width: int) -> bool:
    """Whether the row lacks the shape of a data row in a table of `width` columns."""
    return width > 1 and (len(cells) != width or sum(map(bool, cells)) <= 1)


def count_footer_rows(last_rows: Sequence[Cells], width: int, *, includes_totals: bool) -> int:
    """Return how many of a table's last non-empty rows are a footer, or 0.

    A footer follows a complete data row. It has a note, or starts with a row of totals. A row of totals with nothing
    under it is left to `totals=`.
    """
    start = len(last_rows)
    while start and could_be_footer(last_rows[start - 1], width) and not looks_like_totals(last_rows[start - 1]):
        start -= 1
    if start in (0, len(last_rows)):
        return 0
    if looks_like_totals(last_rows[start - 1]):
        return len(last_rows) - start + includes_totals
    notes = [index for index in range(start, len(last_rows)) if _is_note(last_rows[index], width)]
    return len(last_rows) - notes[0] if notes else 0


def _is_note(cells: Cells, width: int) -> bool:
    text = next(filter(None, cells), "")
    is_sentence = len(cells) == 1 and len(text.split()) >= _MIN_WORDS_IN_SENTENCE
    return is_sentence or bool(_NOTE.match(text) and (cells[0] or len(cells) != width))


def describe_footer(name: str, line_count: int, skipped_count: int) -> str:
    lines = "a line that looks" if line_count == 1 else f"{line_count} lines that look"
    return (
        f"{name} ends in {lines} like a footer. To drop the footer, pass skip_footer={skipped_count + line_count} "
        "(--skip-footer). To read every line as a record, pass skip_footer=0."
    )


class FooterFilter(io.RawIOBase):
    """UTF-8 text without its last lines. Lines of only white space and separators are dropped but not counted.

    The lines are never parsed, so a footer may have any quotes or bytes.
    """

    def __init__(self, text: TextStream, line_count: int, separators: bytes) -> None:
        self._text = text
        self._line_count = line_count
        self._blank_bytes = b" \t\r\n" + separators
        # How many bytes at the start of `text.data` are known to precede the footer.
        self._available = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Buffer) -> int:
        while not self._available:
            if len(self._text.data) > MAX_RECORD_BYTES:
                raise OSError(RECORD_TOO_LONG)
            self._text.fill(2 * len(self._text.data) + _READ_BYTES)
            self._available = self._find_footer_offset(self._text.data)
            if self._text.ended:
                break
        view = memoryview(buffer).cast("B")
        size = min(len(view), self._available)
        view[:size] = self._text.take(size)
        self._available -= size
        return size

    def _find_footer_offset(self, data: bytearray) -> int:
        """Return where the footer would start if the text ended with `data`."""
        offset = len(data)
        remaining_count = self._line_count
        while offset and remaining_count:
            line_end = offset
            line_feed = data.rfind(b"\n", 0, line_end - 1)
            offset = max(line_feed, data.rfind(b"\r", line_feed + 1, line_end - 1)) + 1
            remaining_count -= bool(data[offset:line_end].strip(self._blank_bytes))
        return offset
