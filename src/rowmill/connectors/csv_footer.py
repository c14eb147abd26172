"""Finds a footer at the end of delimited text."""

from rowmill.connectors.csv_block import TRAILING, Shape
from rowmill.connectors.csv_records import Bytes, split_fields, split_records, without_spacing
from rowmill.connectors.formats.footers import MAX_FOOTER_ROWS, could_be_footer, count_footer_rows

# A footer is searched for in at least this many bytes at the end of the text.
TAIL_BYTES = 1 << 13


def may_have_footer(tail: Bytes, shape: Shape) -> bool:
    """A quick test of the last line. `tail` is the end of the text, and may start anywhere."""
    if shape.options.skip_footer == 0:
        return False
    text = tail.rstrip(b" \t\r\n" + shape.dialect.sep.encode())
    start = max(text.rfind(b"\n"), text.rfind(b"\r")) + 1
    last_line = tail[start:].splitlines()[0] if text else b""
    fields = last_line.split(shape.dialect.sep.encode())
    if b'"' not in last_line and len(fields) == len(shape.names) > 1 and fields[0].strip() and fields[-1].strip():
        return False
    if not (last_line and could_be_footer(_split_cells(last_line, shape), _count_columns(shape))):
        return False
    if shape.dialect.quote and last_line.count(b'"') % 2:
        # It probably ends a record of several lines. Records then start after line ends that have paired quotes below.
        start = tail.find(b"\n") + 1
        while start and tail.count(b'"', start) % 2:
            start = tail.find(b"\n", start) + 1
        if start and len(split_records(tail[start:], shape.dialect)) > 1:
            return bool(count_footer_lines(tail[start:], shape))
    return True


def count_footer_lines(data: Bytes, shape: Shape) -> int:
    """Return the `skip_footer` that drops the footer, or 0. `data` starts at a record and ends with the text."""
    data = without_spacing(data, shape.dialect) if shape.dialect.spaced else data
    records = split_records(data, shape.dialect).only(slice(-MAX_FOOTER_ROWS, None))
    texts = [data[start:end] for start, end in zip(records.starts, records.ends, strict=True)]
    texts = [text for text in texts if text.strip()]
    rows = [_split_cells(text, shape) for text in texts]
    row_count = count_footer_rows(rows, _count_columns(shape), includes_totals=shape.options.totals is None)
    lines = [line for text in texts[len(texts) - row_count :] for line in text.splitlines()]
    return sum(bool(line.strip(b" \t" + shape.dialect.sep.encode())) for line in lines)


def _count_columns(shape: Shape) -> int:
    return sum(not name.startswith(TRAILING) for name in shape.names)


def _split_cells(record: Bytes, shape: Shape) -> list[str]:
    """Return the record's fields, without those that belong to no column."""
    cells = split_fields(record, shape.dialect) or list(shape.names)
    if len(cells) != len(shape.names):
        return cells
    return [cell.strip() for name, cell in zip(shape.names, cells, strict=True) if not name.startswith(TRAILING)]
