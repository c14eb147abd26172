"""What a workbook's zip archive tells before a whole sheet is loaded into memory."""

import re
import shutil
import zipfile
from collections.abc import Callable, Iterator

import numpy as np

from rowmill.allocators import memory_cap
from rowmill.connectors.input_file import InputFile
from rowmill.errors import InputError

MAX_UNPACKED_BYTES = 4 << 30
# Real workbooks unpack to less than 50 times their size. A small one may have any ratio.
MAX_RATIO = 100
_SMALL_BYTES = 256 << 20
_UNCALCULATED = re.compile(rb"</f>(?:<v ?/>|<v></v>)?</c>")
_STRING_END = re.compile(rb"</(?:\w+:)?si>|<(?:\w+:)?si ?/>")
_SHARED_CELL = re.compile(rb"""t=["']s["'][^<]{0,200}+<(?:\w+:)?v>(\d{1,9})""")
_LEAST_CELL_BYTES = len('<c t="s"><v>0</v></c>')


def inspect_archive(file: InputFile, notice: Callable[[str], None]) -> None:
    # A loaded sheet takes about three times the size of its XML.
    most = min(MAX_UNPACKED_BYTES, max(_SMALL_BYTES, MAX_RATIO * file.size), (memory_cap() or 1 << 62) // 4)
    with zipfile.ZipFile(file.path) as archive:
        sheets = [one for one in archive.infolist() if re.fullmatch(r"xl/worksheets/.*\.xml", one.filename)]
        room = most - sum(member.file_size for member in archive.infolist())
        if room < 0 or _shared_text_exceeds(archive, sheets, room):
            raise InputError(
                f"{file.name} unpacks to more than the limit of {most >> 20:,} MB, which is the least of 4 GB, "
                f"{MAX_RATIO} times its size and a quarter of any cap on memory. Save the sheet as CSV."
            )
        if any(map(_UNCALCULATED.search, _pieces(archive, sheets))):
            notice(f"{file.name} has formulas with no saved result, which are read as null.")


def repack_archive(file: InputFile) -> None:
    """Point `file` at a copy with consistent headers, since calamine refuses some archives that Excel opens."""
    with (
        zipfile.ZipFile(file.path) as source,
        file.replace_with_copy() as copy,
        zipfile.ZipFile(copy, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as target,
    ):
        for name in dict.fromkeys(source.namelist()):
            with source.open(name) as member, target.open(name, "w", force_zip64=True) as repacked:
                shutil.copyfileobj(member, repacked)


def _shared_text_exceeds(archive: zipfile.ZipFile, sheets: list[zipfile.ZipInfo], room: int) -> bool:
    """A text is stored once, and is copied for each cell that holds it."""
    shared = [one for one in archive.infolist() if one.filename.lower() == "xl/sharedstrings.xml"]
    ends = (found.end() for one in shared[:1] for found in _STRING_END.finditer(archive.read(one)))
    lengths = np.diff(np.fromiter(ends, np.int64), prepend=0)
    if lengths.max(initial=0) * sum(sheet.file_size for sheet in sheets) // _LEAST_CELL_BYTES <= room:
        return False
    for piece in _pieces(archive, sheets):
        room -= int(lengths.take(np.array(list(map(int, _SHARED_CELL.findall(piece))), np.int64), mode="clip").sum())
        if room < 0:
            return True
    return False


def _pieces(archive: zipfile.ZipFile, members: list[zipfile.ZipInfo]) -> Iterator[bytes]:
    for member in members:
        with archive.open(member) as content:
            yield from iter(lambda: content.read(1 << 22), b"")
