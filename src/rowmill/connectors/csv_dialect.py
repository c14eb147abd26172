"""How delimited text is separated, going by its first lines."""

import re
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from rowmill.connectors.csv_records import Dialect, Records, find_quotes, last_record_end, split_records
from rowmill.connectors.options import ReadOptions
from rowmill.connectors.text_stream import MAX_RECORD_BYTES, RECORD_TOO_LONG, TextStream
from rowmill.errors import InputError

TITLE_ADVICE = "If a title stands above the header, give the number of lines to pass over as skip= (--skip)"
SEPARATORS = ",\t;|"
_SAMPLE_BYTES = 1 << 15
_SAMPLE_RECORDS = 100
_BLANK_LINES = re.compile(rb"(?:[ \t]*+[\r\n]++)*+")
_EXCEL_HINT = re.compile(rb"sep=([\t !#-~])[\r\n]")
_MARKS = {
    rb"\x1f\x8b": ("a gzip file", "csv.gz"),
    rb"\x28\xb5\x2f\xfd": ("a Zstandard file", "csv.zst"),
    rb"BZh\d1AY&SY": ("a bzip2 file", "csv.bz2"),
    rb"\xfd7zXZ": ("an xz file", "csv.xz"),
    rb"PK\x03\x04(?s:.{26})(\[Content_Types|_rels/|docProps/|xl/|mimetype)|\xd0\xcf\x11\xe0": ("a workbook", "xlsx"),
    rb"PK\x03\x04": ("a zip archive", "csv.zip"),
    rb"PAR1\x15": ("a Parquet file", "parquet"),
    rb"ARROW1\0": ("an Arrow file", "arrow"),
}


def find_dialect(
    stream: TextStream, name: str, usual_sep: str, options: ReadOptions, notice: Callable[[str], None]
) -> tuple[Dialect, Records]:
    """Also gives the first whole records, which stay in the stream."""
    stream.fill(_SAMPLE_BYTES)
    while blank := _BLANK_LINES.match(stream.data).end():  # type: ignore[union-attr]
        stream.take(blank)
        stream.fill(_SAMPLE_BYTES)
    sep = options.sep
    if hint := _EXCEL_HINT.match(stream.data):
        sep = sep or hint[1].decode()
        stream.take(hint.end())
    _refuse_other_content(bytes(stream.data[:256]), name, options)
    samples = _sample(stream, name, sep or usual_sep + SEPARATORS.replace(usual_sep, ""), options.quote)
    dialect = Dialect(sep or _choose_separator(samples, usual_sep, name, options), options.quote)
    records = samples[dialect.sep]
    if sep or not len(records):
        return dialect, records
    if records.widths[0] == 1 and not options.names:
        _check_single_column(stream.data, samples, usual_sep, name, options.header, notice)
    elif options.header and (spaced := _spaced_sample(stream, dialect, records)):
        notice(f"{name}: the spaces after each {dialect.sep!r} are left out. To keep them, give sep= (--sep).")
        return replace(dialect, spaced=True), spaced
    return dialect, records


def _refuse_other_content(start: bytes, name: str, options: ReadOptions) -> None:
    for mark, (what, format) in _MARKS.items():
        if re.match(mark, start):
            raise InputError(f"{name} is not text: it starts as {what} does. Give format={format!r} (--format).")
    # A value may be padded with zero bytes, but a name is not. In UTF-16, they come between the letters.
    if re.match(rb"[^\r\n]*\0" if options.header else rb"\0{0,3}[^\0]\0{1,3}[^\0]\0", start):
        raise InputError(f"{name} is not text in UTF-8. Give its format= (--format) or its encoding= (--encoding).")


def read_more(stream: TextStream, name: str) -> None:
    if len(stream.data) > MAX_RECORD_BYTES:
        raise InputError(f"{name}, first line: {RECORD_TOO_LONG}, or has a quote that never closes.")
    stream.fill(min(max(8 * len(stream.data), _SAMPLE_BYTES), MAX_RECORD_BYTES + 1))


def _sample(stream: TextStream, name: str, separators: str, quote: bool) -> dict[str, Records]:
    """The first whole records as each separator would split them. The first separator is the expected one."""
    size, expected = _SAMPLE_BYTES, Dialect(separators[0], quote)
    while True:
        data = bytes(stream.data[:size])
        is_all = stream.ended and size >= len(stream.data)
        has_line_end = b"\n" in data or b"\r" in data
        if is_all or (has_line_end and last_record_end(data, find_quotes(data, expected), len(data))):
            present = [sep for sep in separators if sep == expected.sep or sep.encode() in data]
            samples = {sep: _whole_records(data, Dialect(sep, quote), is_all) for sep in present}
            if is_all or len(samples[expected.sep]):
                return samples
        if size >= len(stream.data):
            read_more(stream, name)
        size *= 4


def _whole_records(data: bytes, dialect: Dialect, ended: bool) -> Records:
    records = split_records(data, dialect)
    return (records if ended else records.only(records.ends < len(data))).only(slice(_SAMPLE_RECORDS))


def _choose_separator(samples: dict[str, Records], usual: str, name: str, options: ReadOptions) -> str:
    """The one that splits the first line, and most of the others into as many fields."""
    agreement = {
        sep: float(np.mean((records.widths == records.widths[0]) & ~records.flawed))
        for sep, records in samples.items()
        if len(records) and records.widths[0] > 1 and len(options.names) != 1
    }
    if len(agreement) > 1:
        agreement.pop("|", None)
    if not agreement:
        return usual
    best = [sep for sep, share in agreement.items() if share == max(agreement.values())]
    if "\t" in best:
        return "\t"
    if len(best) > 1 and len(samples[best[0]]) > 1 and agreement[best[0]] == 1:
        raise InputError(f"{name} could be separated by {best[0]!r} or by {best[1]!r}. Give sep= (--sep).")
    chosen = max(best, key=lambda sep: int(samples[sep].widths[0]))
    # With no header to go by, a separator in the first value proves little.
    return chosen if options.header or agreement[chosen] > 0.5 or usual in agreement else usual


def _spaced_sample(stream: TextStream, dialect: Dialect, plain: Records) -> Records | None:
    """The first records, if they were typed as `a, b, c`: no separator touches a word, in the header or in a row."""
    if dialect.sep == "\t" or f"{dialect.sep} ".encode() not in stream.data[: plain.ends[0]]:
        return None
    records = _whole_records(bytes(stream.data), replace(dialect, spaced=True), stream.ended)
    end_offset = min(int(records.ends.max(initial=0)), len(stream.data) - 1)
    separators = records.separators[records.separators < end_offset]
    following = {stream.data[place + 1] for place in separators.tolist()}
    return records if following <= set(f' "\r\n{dialect.sep}'.encode()) else None


def _check_single_column(
    data: bytearray, samples: dict[str, Records], usual: str, name: str, has_header: bool, notice: Callable[[str], None]
) -> None:
    """A single first field above lines that all split alike is a title, or the name of a column of values like a;b."""
    for sep, records in samples.items():
        table = records.only(slice(np.argmax(records.widths > 1) if len(records) else 0, None))
        width = table.widths[0] if len(table) > 1 else 1
        if width == 1 or records.widths[0] > 1 or np.mean(table.widths == width) <= 0.9:
            continue
        found = f"{name} has one field in its first line, then lines of {width} fields separated by {sep!r}"
        lines = [data[start:end].decode(errors="replace") for start, end in zip(table.starts, table.ends, strict=True)]
        above = data[: table.starts[0]].decode(errors="replace")
        if sep in (usual, "\t") or not has_header or _looks_like_title(above, [line.split(sep) for line in lines]):
            advice = "If it has a single column, give sep= (--sep) a character that it does not use"
            raise InputError(f"{found}. {TITLE_ADVICE}. {advice}.")
        notice(f"{found}. It is read as a single column. {TITLE_ADVICE}.")


def _looks_like_title(above: str, lines: list[list[str]]) -> bool:
    """Whether an empty line follows it, or the next line could be a header and something sets that apart."""
    first, *rest = lines
    names, values = list(filter(None, first)), {value for line in rest for value in line}
    if not above.splitlines()[-1].strip():
        return True
    if len(set(names) - values) < len(names) or any(re.search(r"@|://", name) for name in names):
        return False
    words = [at for at, name in enumerate(first) if name and not re.search(r"\d", name)]
    has_word_above_number = any(re.search(r"\d", line[at]) for line in rest for at in words if at < len(line))
    return has_word_above_number or (len(words) == len(names) and " " in above.strip())
