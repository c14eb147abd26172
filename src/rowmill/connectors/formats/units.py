"""Detects a row of units, such as `,kg,$`, between a table's header and its records."""

import re
from collections.abc import Sequence

from rowmill.connectors.formats.footers import Cells
from rowmill.errors import InputError

# How many records under the row are examined.
SAMPLE_ROWS = 20
_UNIT = r"""(
    [$€£¥%‰°] | °[CF] | USD | EUR | GBP | CHF | JPY | deg(rees)? | [kcmµ]?m[²³23]? | [kmµ]?g | t | [mM]?[lL]
    | m?s | sec | min | h | hours | days | years | [kM]?Wh? | [kM]?Hz | [hk]?Pa | bar | ft | lbs? | oz | mi | mph
    | pcs | ppm | [kMG]B
)"""
_UNIT_CELL = re.compile(rf"{_UNIT}(/{_UNIT})? | \([^\d()][^()]*\) | \[[^\d\[\]][^\[\]]*\]", re.VERBOSE)
_NUMBER = re.compile(r"[-+]?[\d.,]*\d([eE][-+]?\d+)?")


def should_drop_units(first_rows: Sequence[Cells], units: str | None, name: str) -> bool:
    """Apply `units=` to the rows under the header. By default a row of units is refused."""
    if units == "keep" or not _starts_with_units(first_rows):
        return False
    if units is None:
        raise InputError(
            f'{name}: the row under the header looks like a row of units. Pass units="drop" or units="keep" (--units).'
        )
    return True


def is_unit_row(cells: Cells) -> bool:
    return len(cells) > 1 and any(cells) and all(_UNIT_CELL.fullmatch(cell.strip()) for cell in cells if cell)


def _starts_with_units(rows: Sequence[Cells]) -> bool:
    """Every value of the first row must be a unit, and at least one must stand above a column of numbers."""
    if not rows or not is_unit_row(rows[0]):
        return False
    for index, unit in enumerate(rows[0]):
        values = [value.strip() for row in rows[1:] if index < len(row) and (value := row[index])]
        if unit and values and all(map(_NUMBER.fullmatch, values)):
            return True
    return False
