"""Which format and compression a file name or a `format=` means."""

from dataclasses import dataclass

from rowmill.connectors.options import CONVERSION_OPTIONS
from rowmill.errors import JobError, one_of

FORMATS = {
    "csv": "csv",
    "txt": "csv",
    "tsv": "tsv",
    "tab": "tsv",
    "jsonl": "jsonl",
    "ndjson": "jsonl",
    "json": "json",
    "xlsx": "excel",
    "xlsm": "excel",
    "xlsb": "excel",
    "xls": "excel",
    "ods": "excel",
    "excel": "excel",
    "bin": "binary",
    "binary": "binary",
    "parquet": "parquet",
    "pq": "parquet",
    "arrow": "arrow",
    "arrows": "arrow",
    "feather": "arrow",
    "ipc": "arrow",
}
COMPRESSIONS = {"gz": "gzip", "gzip": "gzip", "zst": "zstd", "zstd": "zstd"}
_READ_FORMATS = FORMATS | {"mxm": "mxm"}
_READ_COMPRESSIONS = COMPRESSIONS | {"bz2": "bzip2", "xz": "xz", "zip": "zip"}
_COMPRESSIBLE = ("csv", "tsv", "jsonl", "json", "binary", "mxm")
_FILE_OPTIONS = CONVERSION_OPTIONS | {"format", "match", "null", "settings"}
_TEXT_OPTIONS = _FILE_OPTIONS | {"encoding", "skip"}
_TABLE_OPTIONS = {"header", "names", "skip", "skip_footer", "totals", "units"}
_DELIMITED_OPTIONS = _TEXT_OPTIONS | _TABLE_OPTIONS | {"sep", "quote", "ragged"}
# The options of `read` that each format takes. A file with an unknown extension is delimited text.
READ_OPTIONS = {
    None: _DELIMITED_OPTIONS,
    "csv": _DELIMITED_OPTIONS,
    "tsv": _DELIMITED_OPTIONS,
    "jsonl": _TEXT_OPTIONS,
    "json": _TEXT_OPTIONS,
    "mxm": _TEXT_OPTIONS,
    "binary": _TEXT_OPTIONS | {"layout"},
    "excel": _FILE_OPTIONS | _TABLE_OPTIONS | {"sheet"},
    "parquet": _FILE_OPTIONS,
    "arrow": _FILE_OPTIONS,
}


@dataclass(frozen=True)
class Format:
    # None if the extension is not a known one.
    name: str | None
    compression: str | None


def format_of(path: str, given: str | None, has_layout: bool = False, *, reading: bool = False) -> Format:
    """`given` may name a compression too, as in "csv.gz". A layout makes the file binary, whatever its extension."""
    known = _READ_FORMATS if reading else FORMATS
    compressions = _READ_COMPRESSIONS if reading else COMPRESSIONS
    file_name = path.rstrip("/").rpartition("/")[2]
    name, compression = _split(file_name.partition(".")[2], compressions)
    if given is not None:
        name, given_compression = _split(given, compressions)
        one_of("format", name, known)
        compression = given_compression or compression
    found = Format("binary" if has_layout else known.get(name), compression)
    if has_layout and FORMATS.get(name, "binary") != "binary" and (given or name != "txt"):
        raise JobError(f'{path} is {FORMATS[name]}, which has no layout=. If it holds records, give format="binary".')
    if found.compression and found.name not in (None, *_COMPRESSIBLE):
        raise JobError(
            f"{path}: only text and binary records can be compressed with {compression}, and this is {found.name}."
        )
    return found


def _split(extensions: str, compressions: dict[str, str]) -> tuple[str, str | None]:
    parts = extensions.lower().split(".")
    compression = compressions[parts.pop()] if parts[-1] in compressions else None
    return parts[-1] if parts else "", compression
