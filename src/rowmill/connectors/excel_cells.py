"""Values as the XML of a sheet's cells. Text goes into text cells, so it is never a formula."""

import datetime

import polars as pl

from rowmill.dtypes import format_as_text, require_formattable

# Excel keeps 15 digits, and counts days wrongly before March 1900.
_DIGITS = 15
_FIRST_DAY, _LAST_DAY = datetime.date(1900, 3, 1), datetime.date(9999, 12, 31)
_DAYS_TO_1970 = 25_569
# Places in STYLES. With the number format "Text", a value stays text when someone edits the cell.
_DATE, _DATETIME, _TIME, _HEADER, _TEXT = range(1, 6)
_NULL_CELL = "<c/>"
ESCAPES = {"&": "&amp;", "<": "&lt;", ">": "&gt;", "\r": "&#13;"}
ESCAPES |= {chr(code): f"_x{code:04X}_" for code in [*range(32), 0xFFFE, 0xFFFF] if chr(code) not in "\t\n\r"}
STYLES = (
    '<numFmts count="2"><numFmt numFmtId="164" formatCode="yyyy-mm-dd"/>'
    '<numFmt numFmtId="165" formatCode="yyyy-mm-dd hh:mm:ss"/></numFmts>'
    '<fonts count="2"><font><sz val="11"/><name val="Calibri"/></font>'
    '<font><b/><sz val="11"/><name val="Calibri"/></font></fonts>'
    '<fills count="2"><fill><patternFill patternType="none"/></fill><fill><patternFill patternType="gray125"/></fill>'
    '</fills><borders count="1"><border/></borders><cellStyleXfs count="1"><xf/></cellStyleXfs>'
    '<cellXfs count="6"><xf/><xf numFmtId="164" applyNumberFormat="1"/><xf numFmtId="165" applyNumberFormat="1"/>'
    '<xf numFmtId="21" applyNumberFormat="1"/><xf numFmtId="49" fontId="1" applyNumberFormat="1" applyFont="1"/>'
    '<xf numFmtId="49" applyNumberFormat="1"/></cellXfs>'
    '<cellStyles count="1"><cellStyle name="Normal" xfId="0" builtinId="0"/></cellStyles>'
)


def header_row(names: list[str]) -> bytes:
    cells = pl.Series("name", names, pl.String).to_frame().select(_text_cell(pl.col("name"), _HEADER))
    return f"<row>{''.join(cells.to_series())}</row>".encode()


def sheet_rows(rows: pl.DataFrame) -> bytes:
    cells = pl.DataFrame([_cells(column).alias(str(place)) for place, column in enumerate(rows.get_columns())])
    if all(column.has_nulls() for column in rows.get_columns()):
        # Readers skip a row of empty cells, and cannot even count those at the end of a sheet.
        is_null_row = pl.all_horizontal(pl.all() == _NULL_CELL)
        cells = cells.with_columns(pl.when(is_null_row).then(_text_cell(pl.lit(""), _TEXT)).otherwise("0").alias("0"))
    lines = cells.select(pl.concat_str(pl.lit("<row>"), pl.all(), pl.lit("</row>")))
    return lines.write_csv(include_header=False, quote_style="never").encode()


def _cells(values: pl.Series) -> pl.Series:
    """Each value as a cell of its own kind or, where Excel would change it, as text."""
    dtype, value = values.dtype, pl.col("value")
    own: pl.Expr = pl.lit(None, pl.String)
    if dtype == pl.Boolean:
        own = pl.concat_str(pl.lit('<c t="b"><v>'), value.cast(pl.UInt8), pl.lit("</v></c>"))
    elif dtype.is_float():
        own = pl.when(value.is_finite()).then(_number_cell(value, 0))
    elif dtype.is_numeric():
        digits = value.cast(pl.String).str.replace(r"\.0*$|(\.\d*?)0+$", "${1}").str.replace_all(r"^[-0.]+|\.", "")
        fits = value.cast(pl.Float64).abs() < 10**_DIGITS if dtype.is_integer() else digits.str.len_bytes() <= _DIGITS
        own = pl.when(fits).then(_number_cell(value, 0))
    elif dtype == pl.Time:
        own = pl.when(_is_whole_millisecond(value)).then(_number_cell(value.to_physical() / 86_400e9, _TIME))
    elif dtype == pl.Date or (isinstance(dtype, pl.Datetime) and dtype.time_zone is None):
        require_formattable(values)
        days = value.to_physical() if dtype == pl.Date else value.dt.epoch("ms") / 86_400e3
        fits = value.cast(pl.Date).is_between(_FIRST_DAY, _LAST_DAY)
        if dtype != pl.Date:
            fits &= _is_whole_millisecond(value)
        own = pl.when(fits).then(_number_cell(days + _DAYS_TO_1970, _DATE if dtype == pl.Date else _DATETIME))
    cells = values.alias("value").to_frame().with_columns(own.alias("own"))["own"]
    if cells.null_count() > values.null_count():
        cells = cells.fill_null(
            format_as_text(values).alias("text").to_frame().select(_text_cell(pl.col("text"), _TEXT)).to_series()
        )
    return cells.fill_null(_NULL_CELL)


def _is_whole_millisecond(times: pl.Expr) -> pl.Expr:
    """Excel's finest unit of time is the millisecond."""
    return times.dt.nanosecond() % 1_000_000 == 0


def _number_cell(number: pl.Expr, style: int) -> pl.Expr:
    return pl.concat_str(pl.lit(f'<c s="{style}"><v>' if style else "<c><v>"), number, pl.lit("</v></c>"))


def _text_cell(text: pl.Expr, style: int) -> pl.Expr:
    # Excel reads _x0041_ as a character, so such text has its first underscore escaped in the same way.
    escaped = text.str.replace_all(r"_(x[0-9A-Fa-f]{4})", "_x005F_${1}").str.replace_many(ESCAPES)
    return pl.concat_str(
        pl.lit(f'<c t="inlineStr" s="{style}"><is><t xml:space="preserve">'), escaped, pl.lit("</t></is></c>")
    )
