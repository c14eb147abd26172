"""Tables and iterables of dicts as inputs, and `collect` as an output."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import polars as pl

from rowmill import arrow as pa
from rowmill.columns import Columns
from rowmill.connectors.blocks import frame_blocks, numbered, unreadable
from rowmill.connectors.dicts import conform_dicts, infer_dict_schema, snapshot
from rowmill.connectors.options import ReadOptions
from rowmill.connectors.typed import with_types
from rowmill.errors import InputError, JobError, first_line
from rowmill.protocols import Block, Output, Parsed, Reader, Sink, Source, Staging
lazy from rowmill.connectors.formats.arrow_import import ArrowImporter, ColumnImportError

_DICTS_PER_BLOCK = 8192


@dataclass(frozen=True, eq=False)
class MemorySource(Source):
    data: Any
    options: ReadOptions

    def open(self, notice: Callable[[str], None]) -> Sequence[Reader]:
        try:
            return [with_types(self._reader(), self.options)]
        except (pl.exceptions.PolarsError, pa.ArrowException, ColumnImportError) as error:
            raise InputError(f"Cannot read the table: {first_line(error)}") from error

    def _reader(self) -> Reader:
        data = self.data
        if type(data).__module__.startswith(("pandas", "geopandas")):
            data = _convert_pandas(data)
        if isinstance(data, pl.LazyFrame):
            return _FrameReader(Columns(data.collect_schema()), data.collect_batches(lazy=True), 0)
        if isinstance(data, pa.Table) and (importer := _make_importer(data.schema)):
            frames = importer.convert_batches(data.to_batches())
            return _FrameReader(importer.columns, frames, data.num_rows)
        if isinstance(data, pa.RecordBatchReader):
            if importer := _make_importer(data.schema):
                return _FrameReader(importer.columns, importer.convert_batches(data), 0)
            return _FrameReader(Columns(pl.DataFrame(data.schema.empty_table()).schema), map(pl.DataFrame, data), 0)
        if isinstance(data, Mapping) or hasattr(data, "__arrow_c_stream__"):
            frame = data if isinstance(data, pl.DataFrame) else pl.DataFrame(data)
            return _FrameReader(Columns(frame.schema), [frame], frame.height)
        if isinstance(data, Iterable) and not isinstance(data, bytes):
            return _DictReader(data, self.options.types)
        raise JobError(f"An input is a path, a table or an iterable of dicts, not {type(data).__name__}.")


def _make_importer(schema: pa.Schema) -> ArrowImporter | None:
    """Return None if Polars imports all the types correctly by itself."""
    importer = ArrowImporter(schema.remove_metadata())
    return importer if importer.needs_conversion else None


def _convert_pandas(data: Any) -> pl.DataFrame | pa.Table:
    has_named_index = any(name is not None for name in data.index.names)
    if hasattr(type(data), "crs"):  # A GeoDataFrame.
        return pa.table(data.to_arrow(index=has_named_index))
    if data.ndim == 2 and any(map(_may_need_conversion, data.dtypes)):
        return pa.Table.from_pandas(data.reset_index() if has_named_index else data, preserve_index=False)
    return pl.from_pandas(data, include_index=has_named_index)


def _may_need_conversion(pandas_dtype: Any) -> bool:
    is_zoned = getattr(pandas_dtype, "tz", None) is not None
    return is_zoned or type(pandas_dtype).__name__ in ("PeriodDtype", "IntervalDtype", "ArrowDtype")


class _FrameReader(Reader):
    name = "table"

    def __init__(self, columns: Columns, frames: Iterable[pl.DataFrame], height: int) -> None:
        self.columns = columns
        self.size = height
        self._frames = frames

    def blocks(self, rows: int | None) -> Iterator[Block]:
        try:
            yield from frame_blocks(self._frames, rows, self.size)
        except (pl.exceptions.PolarsError, pa.ArrowException, ColumnImportError) as error:
            raise InputError(f"Cannot read the table: {first_line(error)}") from error


class _DictReader(Reader):
    """A list's columns come from all its rows. Those of any other iterable come from its first rows and `types=`."""

    name = "rows"
    sparse = True

    def __init__(self, dicts: Iterable[Any], types: Mapping[str, pl.DataType]) -> None:
        self._rest = iter(dicts) if isinstance(dicts, Sequence) else map(snapshot, dicts)
        self.size = len(dicts) if isinstance(dicts, Sequence) else 0
        self._first = list(itertools.islice(self._rest, self.size or _DICTS_PER_BLOCK))
        if self._first and not isinstance(self._first[0], Mapping):
            raise JobError(f"The rows of an input must be dicts, and the first is {type(self._first[0]).__name__}.")
        found = infer_dict_schema(self._first)
        unseen = {name: dtype for name, dtype in types.items() if found.get(name, pl.Null) == pl.Null}
        self.columns = Columns(pl.Schema({**found, **unseen}))

    def blocks(self, rows: int | None) -> Iterator[Block]:
        dicts = itertools.chain(self._first, self._rest)
        while chunk := list(itertools.islice(dicts, rows or _DICTS_PER_BLOCK)):
            yield _DictBlock(chunk, self.columns.schema, len(chunk))


@dataclass
class _DictBlock(Block):
    dicts: list[Any]
    schema: pl.Schema
    size: int

    def read(self) -> Parsed:
        rows, causes = conform_dicts(self.dicts, self.schema, "types=")
        if not causes:
            return Parsed(numbered(rows))
        good = [place for place in range(len(self.dicts)) if place not in causes]
        return Parsed(numbered(rows, good), [unreadable(list(causes), list(causes.values()))])

    def texts(self, places: Sequence[int]) -> Sequence[str]:
        return [repr(self.dicts[place]) for place in places]


@dataclass(frozen=True, eq=False)
class Collect(Output):
    """An output in memory. `frame` holds the rows of the last push that ran to its end, a dry run included.

    On a stream, it holds those that the push has committed so far.
    """

    columns: tuple[str, ...] = ()
    _frames: list[pl.DataFrame] = field(default_factory=lambda: [pl.DataFrame()], repr=False, compare=False)
    adds: bool = field(default=False, repr=False, compare=False)

    def __str__(self) -> str:
        return "collect()"

    @property
    def frame(self) -> pl.DataFrame:
        return self._frames[0]

    @property
    def target(self) -> str:
        return f"memory at {id(self):#x}"

    def continued(self, *, new_push: bool) -> Output:
        return replace(self, adds=not new_push)

    def open_sink(self, schema: pl.Schema, staging: Staging | None) -> Sink:
        return _CollectSink(self._frames, self.frame if self.adds else schema.to_frame())


class _CollectSink(Sink):
    def __init__(self, result: list[pl.DataFrame], earlier: pl.DataFrame) -> None:
        self._result = result
        self._batches = [earlier]

    def append(self, encoded: pl.DataFrame) -> None:
        self._batches.append(encoded)

    def committed(self) -> None:
        self._result[0] = pl.concat(self._batches)
