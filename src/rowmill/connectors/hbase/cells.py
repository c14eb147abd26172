"""From the names of columns to cells (`family:qualifier`), and back."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from rowmill.connectors.hbase.address import Address
from rowmill.errors import JobError, choices

KEY = "_key"
NEW_FAMILY = "d"


@dataclass(frozen=True)
class Families:
    address: Address
    names: Sequence[str]

    def __post_init__(self) -> None:
        chosen = self.address.settings.family
        if chosen is not None and chosen not in self.names:
            raise JobError(f"{self.address} has no column family {chosen!r}. {choices(chosen, self.names)}")

    def cell(self, column: str) -> bytes:
        if self._has_family(column):
            return column.encode()
        if self.address.settings.family is None and len(self.names) > 1:
            raise JobError(
                f"{self.address} has the column families {', '.join(self.names)}. Say which holds {column!r}: "
                f"give the setting family, or name the column as in '{self.names[0]}:{column}'."
            )
        return f"{self.address.settings.family or self.names[0]}:{column}".encode()

    def cells(self, columns: Iterable[str]) -> dict[bytes, str]:
        """The column of each cell."""
        found: dict[bytes, str] = {}
        for column in columns:
            if (cell := self.cell(column)) in found:
                raise JobError(f"The columns {found[cell]!r} and {column!r} are the same cell of {self.address}.")
            found[cell] = column
        return found

    def columns(self, cells: Iterable[bytes]) -> dict[bytes, str]:
        """Names each cell by its qualifier, or in full if that could be mistaken. Leaves out names that are no text."""
        full = {cell: text for cell in sorted(cells) if (text := as_utf8(cell)) is not None}
        qualifiers = {cell: text.partition(":")[2] for cell, text in full.items()}
        uses = Counter([*qualifiers.values(), KEY, ""])
        return {
            cell: full[cell] if uses[qualifier] > 1 or self._has_family(qualifier) else qualifier
            for cell, qualifier in qualifiers.items()
        }

    def _has_family(self, column: str) -> bool:
        family, colon, _ = column.partition(":")
        return bool(colon) and family in self.names


def is_placeholder(cell: bytes, length: int) -> bool:
    """A cell with neither qualifier nor value keeps a row of nulls in being, since HBase has no row without a cell."""
    return length == 0 and cell.index(b":") == len(cell) - 1


def as_utf8(data: bytes) -> str | None:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return None
