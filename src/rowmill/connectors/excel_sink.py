"""An Excel workbook of one sheet, written as rows come."""

import re
import shutil
import tempfile
import zipfile
from contextlib import suppress
from typing import IO

import polars as pl

from rowmill.columns import escape_name
from rowmill.connectors.excel_cells import ESCAPES, STYLES, header_row, sheet_rows
from rowmill.connectors.unfit import first_cause, refuse_unfit, where
from rowmill.dtypes import format_as_text
from rowmill.errors import JobError, OutputError
from rowmill.protocols import Sink

MAX_ROWS = 1_048_575
MAX_COLUMNS = 16_384
MAX_CELL = 32_767
_SHEET_NAME = re.compile(r"(?!')[^\\/?*\[\]:\x00-\x1f]{1,31}(?<!')")

_XML = '<?xml version="1.0" encoding="UTF-8" standalone="yes"?>\n'
_SCHEMAS = "http://schemas.openxmlformats.org"
_MAIN = f'xmlns="{_SCHEMAS}/spreadsheetml/2006/main"'
_RELATION = f"{_SCHEMAS}/officeDocument/2006/relationships"
_PART_TYPE = "application/vnd.openxmlformats-officedocument.spreadsheetml"
_CONTENT_TYPES = (
    f'<Types xmlns="{_SCHEMAS}/package/2006/content-types">'
    '<Default Extension="rels" ContentType="application/vnd.openxmlformats-package.relationships+xml"/>'
    '<Default Extension="xml" ContentType="application/xml"/>'
    f'<Override PartName="/xl/workbook.xml" ContentType="{_PART_TYPE}.sheet.main+xml"/>'
    f'<Override PartName="/xl/worksheets/sheet1.xml" ContentType="{_PART_TYPE}.worksheet+xml"/>'
    f'<Override PartName="/xl/styles.xml" ContentType="{_PART_TYPE}.styles+xml"/></Types>'
)


def check_sheet_name(name: str) -> None:
    if not _SHEET_NAME.fullmatch(name):
        raise JobError(f"A sheet's name has 1 to 31 characters, none of them \\ / ? * [ ] or a colon, unlike {name!r}.")


def check_cells(rows: pl.DataFrame, names: list[str]) -> pl.Series | None:
    columns = map(rows.get_column, names)
    return first_cause(_too_long(column) for column in columns if not column.dtype.is_numeric())


def _too_long(values: pl.Series) -> pl.Series | None:
    text = format_as_text(escape_name(values))
    if not (text.str.len_bytes() > MAX_CELL).any():
        return None
    units = text.str.len_chars() + text.str.count_matches("[\U00010000-\U0010ffff]")  # Excel counts UTF-16.
    return where(
        units > MAX_CELL, f"column {values.name!r} is longer than the {MAX_CELL:,} characters of an Excel cell"
    )


class ExcelSink(Sink):
    """The sheet waits in a temporary file, since its size decides the form of the archive."""

    def __init__(self, file: IO[bytes], schema: pl.Schema, sheet: str, header: bool, output: str) -> None:
        self._file, self._schema, self._name, self._output = file, schema, sheet, output
        self._rows, self._first_row = 0, int(header)
        self._cells = tempfile.TemporaryFile()  # noqa: SIM115
        if header:
            self._cells.write(header_row(schema.names()))

    def encode(self, rows: pl.DataFrame) -> tuple[int, bytes]:
        refuse_unfit(check_cells(rows, rows.columns), self._output)
        return (rows.height, sheet_rows(rows)) if rows.width else (0, b"")

    def append(self, encoded: tuple[int, bytes]) -> None:
        self._rows += encoded[0]
        if self._rows > MAX_ROWS:
            raise OutputError(f"Cannot write {self._output}: a sheet holds {MAX_ROWS:,} rows. Write CSV or Parquet.")
        self._cells.write(encoded[1])

    def close(self) -> None:
        # An archive is written with seeks, which a pipe refuses and a device ignores.
        with self._file, self._cells, tempfile.TemporaryFile() as packed:
            self._pack(packed)
            packed.seek(0)
            shutil.copyfileobj(packed, self._file)

    def _pack(self, file: IO[bytes]) -> None:
        with zipfile.ZipFile(file, "w") as archive:
            for name, content in self._parts().items():
                archive.writestr(zipfile.ZipInfo(name), _XML + content, zipfile.ZIP_DEFLATED)
            sheet = zipfile.ZipInfo("xl/worksheets/sheet1.xml")
            sheet.compress_type, sheet.file_size = zipfile.ZIP_DEFLATED, self._cells.tell()
            sheet._compresslevel = 1  # type: ignore[attr-defined]
            self._cells.seek(0)
            with archive.open(sheet, "w") as member:
                member.write(self._sheet_start().encode())
                shutil.copyfileobj(self._cells, member, 1 << 20)
                member.write(b"</sheetData></worksheet>")

    def abort(self) -> None:
        for file in (self._cells, self._file):
            with suppress(OSError):
                file.close()

    def _sheet_start(self) -> str:
        """A date in too narrow a column would show as ####."""
        widths = [
            max(min(len(name) + 3, 40), 20 if dtype == pl.Datetime else 12) for name, dtype in self._schema.items()
        ]
        columns = "".join(f'<col min="{n}" max="{n}" width="{w}" customWidth="1"/>' for n, w in enumerate(widths, 1))
        corner = f"{_letters(max(len(widths), 1))}{max(self._rows + self._first_row, 1)}"
        return (
            f'{_XML}<worksheet {_MAIN}><dimension ref="A1:{corner}"/>{columns and f"<cols>{columns}</cols>"}<sheetData>'
        )

    def _parts(self) -> dict[str, str]:
        name = self._name.translate(str.maketrans(ESCAPES | {'"': "&quot;"}))
        return {
            "[Content_Types].xml": _CONTENT_TYPES,
            "_rels/.rels": _relations(officeDocument="xl/workbook.xml"),
            "xl/workbook.xml": f'<workbook {_MAIN} xmlns:r="{_RELATION}"><sheets>'
            f'<sheet name="{name}" sheetId="1" r:id="rId1"/></sheets></workbook>',
            "xl/_rels/workbook.xml.rels": _relations(worksheet="worksheets/sheet1.xml", styles="styles.xml"),
            "xl/styles.xml": f"<styleSheet {_MAIN}>{STYLES}</styleSheet>",
        }


def _relations(**targets: str) -> str:
    relations = [
        f'<Relationship Id="rId{number}" Type="{_RELATION}/{kind}" Target="{target}"/>'
        for number, (kind, target) in enumerate(targets.items(), 1)
    ]
    return f'<Relationships xmlns="{_SCHEMAS}/package/2006/relationships">{"".join(relations)}</Relationships>'


def _letters(column: int) -> str:
    return _letters((column - 1) // 26) + chr(ord("A") + (column - 1) % 26) if column else ""
