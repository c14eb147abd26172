"""A table as an input."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import polars as pl

from rowmill.columns import Columns, match_name, only, without
from rowmill.connectors.blocks import numbered
from rowmill.connectors.hbase.address import Address
from rowmill.connectors.hbase.cells import KEY, Families, as_utf8, is_placeholder
from rowmill.connectors.hbase.gateway import Gateway
from rowmill.connectors.hbase.survey import KeyRange, Survey, joined
from rowmill.connectors.options import ReadOptions
from rowmill.connectors.typed import with_types
from rowmill.errors import InputError
from rowmill.protocols import Block, Parsed, Reader, Source, Unreadable


@dataclass(frozen=True)
class HBaseSource(Source):
    address: Address
    options: ReadOptions

    def open(self, notice: Callable[[str], None]) -> Sequence[Reader]:
        return [with_types(_TableReader(self.address, self.options, notice), self.options)]


@dataclass(frozen=True)
class _Shape:
    """How a table's cells become a frame."""

    schema: pl.Schema
    columns: Mapping[bytes, str]
    # Those that `types=` converts afterwards.
    typed: frozenset[str]
    # False if the user chose the columns, so that other cells are no fault.
    is_whole: bool


class _TableReader(Reader):
    sparse = True

    def __init__(self, address: Address, options: ReadOptions, notice: Callable[[str], None]) -> None:
        self.name, self._address, self._notice = str(address), address, notice
        with Gateway(address, InputError) as gateway:
            if (names := gateway.families()) is None:
                raise gateway.no_such_table()
            families, regions = Families(address, names), gateway.region_starts()
        if options.names:
            columns, self._pieces = families.cells(name for name in options.names if name != KEY), None
        else:
            survey = Survey(address)
            self._pieces = survey.of_regions(regions)
            self.size = sum(piece.rows for piece in self._pieces)
            columns = families.columns(survey.cells)
        known = [KEY, *columns.values()]
        types = {match_name(name, known) or name: dtype for name, dtype in options.types.items()}
        schema = pl.Schema({name: pl.Binary if types.get(name) == pl.Binary else pl.String for name in known})
        self.columns = Columns(schema, frozenset(name for name in known if schema[name] == pl.String))
        self._shape = _Shape(schema, columns, frozenset(types), is_whole=not options.names)

    def blocks(self, rows: int | None) -> Iterator[Block]:
        for keys in joined(self._pieces or self._survey_on_the_way(), rows, len(self.columns.schema)):
            yield _RangeBlock(self._address, self._shape, keys, keys.rows)

    def _survey_on_the_way(self) -> Iterator[KeyRange]:
        survey = Survey(self._address, only=self._shape.columns)
        yield from survey.pieces()
        for cell, name in self._shape.columns.items():
            if cell not in survey.cells:
                self._notice(f"No row of {self.name} has the cell {cell.decode()!r}, so the column {name!r} is null.")


@dataclass
class _RangeBlock(Block):
    address: Address
    shape: _Shape
    keys: KeyRange
    size: int

    def read(self) -> Parsed:
        with Gateway(self.address, InputError, was_reached=True) as gateway:
            rows = [row for fetched in gateway.scan(self.keys.start, self.keys.stop) for row in fetched]
        values: dict[bytes, list[bytes | None]] = {cell: [None] * len(rows) for cell in self.shape.columns}
        causes: dict[int, str] = {}
        for place, row in enumerate(rows):
            for cell, content in row.columns.items():
                if cell in values:
                    values[cell][place] = content.value
                elif self.shape.is_whole and not is_placeholder(cell, len(content.value)):
                    causes[place] = _why_no_column(cell)
        keys = [row.row for row in rows]
        named = {KEY: keys, **{name: values[cell] for cell, name in self.shape.columns.items()}}
        frame, damaged = self._decode(named, causes)
        if not causes:
            return Parsed(frame)
        is_bad = pl.Series([place in causes for place in range(len(rows))])
        cause = pl.Series([f"row {_shown(keys[place])} {causes[place]}" for place in sorted(causes)])
        bad = Unreadable(without(only(frame, is_bad), damaged | self.shape.typed), cause)
        return Parsed(only(frame, ~is_bad), [bad])

    def _decode(
        self, values: Mapping[str, Sequence[bytes | None]], causes: dict[int, str]
    ) -> tuple[pl.DataFrame, set[str]]:
        """Also gives the columns in which some value is no text, and adds a cause for each such row."""
        columns, damaged = [], set()
        for name, dtype in self.shape.schema.items():
            try:
                column = pl.Series(name, values[name], pl.Binary).cast(dtype)
            except pl.exceptions.PolarsError:
                texts = [None if value is None else as_utf8(value) for value in values[name]]
                column = pl.Series(name, texts, pl.String)
                damaged.add(name)
                cause = (
                    f"has bytes that are not UTF-8 in the column {name!r}. To read them as they are, "
                    f'give types={{"{name}": "bytes"}}'
                )
                for place, (value, text) in enumerate(zip(values[name], texts, strict=True)):
                    if text is None and value is not None:
                        causes.setdefault(place, cause)
            columns.append(column)
        return numbered(pl.DataFrame(columns)), damaged


def _why_no_column(cell: bytes) -> str:
    if as_utf8(cell) is None:
        return f"has the cell {_shown(cell)}, whose name is not UTF-8. To pass over it, list the others in names="
    return f"got the cell {_shown(cell)}, a new column, after the job began. Run it again, or give names="


def _shown(name: bytes) -> str:
    return repr(as_utf8(name[:80]) or name[:80]).removeprefix("b")
