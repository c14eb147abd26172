"""Opens a workbook, and loads the sheet that is meant."""

import codecs
import mmap
import os
import subprocess
import sys
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from rowmill.allocators import memory_cap
from rowmill.columns import match_name
from rowmill.connectors.excel_archive import inspect_archive, repack_archive
from rowmill.connectors.input_file import InputFile
from rowmill.errors import InputError, choices, first_line, needs_extra

_ADVICE = "Delete any stray cell far from the table, or save the sheet as CSV."
_ENCRYPTED = "the workbook is encrypted with a password. Save it without one"
_COMPOUND_FILE_SIGNATURE = bytes.fromhex("d0cf11e0a1b11ae1")
_TRIAL = """
import resource, sys, python_calamine
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_DATA, (int(sys.argv[1]),) * 2)
workbook = python_calamine.load_workbook(sys.stdin.buffer)
workbook.get_sheet_by_index(int(sys.argv[2]), load_merged_cells=False)
"""


@contextmanager
def open_sheet(file: InputFile, wanted: str | None, notice: Callable[[str], None]) -> Iterator[Any]:
    with needs_extra("excel", "Reading a workbook"):
        import python_calamine
    try:
        with file.reading():
            if zipfile.is_zipfile(file.path):
                inspect_archive(file, notice)
            else:
                _refuse_other_content(file)
            try:
                workbook = _load_workbook(file)
            except python_calamine.CalamineError:
                if not zipfile.is_zipfile(file.path):
                    raise
                repack_archive(file)
                workbook = _load_workbook(file)
            with workbook:
                yield _load(workbook, file, _sheet_name(workbook, file, wanted, notice))
    # zipfile raises RuntimeError for a part that is encrypted, or packed in a way that it does not know.
    except (python_calamine.CalamineError, zipfile.BadZipFile, OverflowError, RuntimeError) as error:
        if isinstance(error, python_calamine.PasswordError):
            raise InputError(f"Cannot read {file.name}: {_ENCRYPTED}.") from error
        if "Cell limit exceeded" in str(error):
            raise InputError(
                f"Cannot read {file.name}: a sheet has more cells between its corners than the limit of 100 million. "
                + _ADVICE
            ) from error
        raise InputError(f"Cannot read {file.name} as a workbook: {first_line(error).rstrip('.')}.") from error


def _load_workbook(file: InputFile) -> Any:
    import python_calamine

    with file.path.open("rb") as content:
        return python_calamine.load_workbook(content)


def _refuse_other_content(file: InputFile) -> None:
    """Name the content of a file that is no ZIP archive, if it is not a readable .xls workbook either."""
    with file.path.open("rb") as content:
        start = content.read(1 << 12)
        if start.startswith(_COMPOUND_FILE_SIGNATURE):
            with mmap.mmap(content.fileno(), 0, access=mmap.ACCESS_READ) as data:
                if data.find("EncryptedPackage\0".encode("utf-16-le")) >= 0:
                    raise OSError(_ENCRYPTED)
            return
    if not start:
        raise OSError("it is empty")
    if start.startswith(b"PK"):
        raise OSError("its ZIP archive is truncated or corrupt")
    is_utf16 = start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = start.decode("utf-16" if is_utf16 else "utf-8-sig", errors="replace").lstrip()
    if text.startswith(("<", "MIME-Version")):
        raise OSError("it is an HTML or XML document, not a workbook. Open it and save it as .xlsx or CSV")
    if "\0" not in text:
        format = "tsv" if "\t" in text else "csv"
        raise OSError(f'it is delimited text, not a workbook. Pass format="{format}" (--format {format})')


def _load(workbook: Any, file: InputFile, name: str) -> Any:
    """The library keeps every cell between a sheet's corners, and aborts if it cannot. So a child tries it first."""
    if cap := memory_cap():
        command = [sys.executable, "-P", "-c", _TRIAL, str(cap // 2), str(workbook.sheet_names.index(name))]
        quiet = os.environ | {"RUST_BACKTRACE": "0"}
        with file.path.open("rb") as content:
            trial = subprocess.run(command, stdin=content, capture_output=True, env=quiet)
        if trial.returncode < 0:
            raise InputError(
                f"Cannot read {file.name}: the sheet {name!r} takes more than the limit of {cap >> 21:,} MB, which is "
                f"half the cap on memory. {_ADVICE}"
            )
    return workbook.get_sheet_by_name(name, load_merged_cells=False)


def _sheet_name(workbook: Any, file: InputFile, wanted: str | None, notice: Callable[[str], None]) -> str:
    if wanted is not None:
        if (found := match_name(wanted, workbook.sheet_names)) is None:
            raise InputError(f"{file.name} has no sheet {wanted!r}. {choices(wanted, workbook.sheet_names)}")
        return found
    shown: list[str] = [
        sheet.name
        for sheet in workbook.sheets_metadata
        if (str(sheet.typ), str(sheet.visible)) == ("SheetTypeEnum.WorkSheet", "SheetVisibleEnum.Visible")
    ]
    if len(shown) == 1:
        return shown[0]
    widths = {name: _load(workbook, file, name).width for name in shown}
    filled = [name for name in shown if widths[name]]
    # Beside a table, a sheet of one column holds notes.
    candidates = [name for name in filled if widths[name] > 1] or filled
    if not candidates:
        raise InputError(f"{file.name} is empty: it has not even a header.")
    if len(candidates) > 1:
        listed = ", ".join(map(repr, shown[:30]))
        raise InputError(f"{file.name} has several sheets: {listed}. Choose one with sheet= (--sheet).")
    if len(filled) > 1:
        notice(f"{file.name}: only the sheet {candidates[0]!r} is read. For another, give sheet= (--sheet).")
    return candidates[0]
