"""Several inputs read in step, so that the first record of each makes the first row, and so on."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import polars as pl

from rowmill.columns import HIDDEN, ROW, Columns, visible
from rowmill.connectors.blocks import FaultBlock, numbered
from rowmill.connectors.text_sink import encode_json_lines
from rowmill.errors import InputError
from rowmill.protocols import Block, InputPart, Parsed, Reader, Source, Unreadable

_CAUSE, _FATAL = HIDDEN + "side_cause", HIDDEN + "side_fatal"


@dataclass(frozen=True)
class SideBySide(Source):
    sources: tuple[Source, ...]

    @property
    def files(self) -> Sequence[Path] | None:
        return [path for source in self.sources for path in source.files or ()] or None

    def list_parts(self) -> Sequence[InputPart] | None:
        parts = []
        for number, source in enumerate(self.sources, 1):
            if (side := source.list_parts()) is None:
                return None
            parts += [replace(part, selection=f"side {number} {part.selection}") for part in side]
        return parts

    @property
    def options(self) -> object:
        """What, besides the files, makes this the same input in another run."""
        return [(len(source.list_parts() or ()), getattr(source, "options", None)) for source in self.sources]

    def open(self, notice: Callable[[str], None]) -> Sequence[Reader]:
        return [_SideReader([source.open(notice) for source in self.sources], notice)]


class _SideReader(Reader):
    def __init__(self, sides: Sequence[Sequence[Reader]], notice: Callable[[str], None]) -> None:
        self._sides, self._names = sides, [dict[str, str]() for _ in sides]
        self.name = " beside ".join(map(_name, sides))
        self.size = sum(reader.size for reader in sides[0])
        schema, untyped = pl.Schema(), set[str]()
        own = {name for side in sides for name in side[0].columns.schema}
        for number, (side, names) in enumerate(zip(sides, self._names, strict=True), 1):
            first = side[0].columns
            if odd := [reader.name for reader in side if dict(reader.columns.schema) != dict(first.schema)]:
                raise InputError(f"{odd[0]} and {side[0].name} are on one side, and have different columns or types.")
            for name, dtype in first.schema.items():
                names[name] = name
                while names[name] in schema or (names[name] != name and names[name] in own):
                    names[name] += f"_{number}"
                if names[name] != name:
                    notice(f"{_name(side)}: an earlier input has a column {name!r}, so this one is {names[name]!r}.")
                schema[names[name]] = dtype
            untyped |= {names[name] for name in first.untyped}
        self.columns = Columns(schema, frozenset(untyped))

    def blocks(self, rows: int | None) -> Iterator[Block]:
        with ThreadPoolExecutor(len(self._sides), thread_name_prefix="rowmill-side") as pool:
            feeds = [_Feed(side, names, rows, pool) for side, names in zip(self._sides, self._names, strict=True)]
            while height := min([feed.available() for feed in feeds]):
                yield _SideBlock([feed.take(height) for feed in feeds], feeds[0].progress())
            if longer := [feed for feed in feeds if feed.available()]:
                shorter = next(feed for feed in feeds if feed not in longer)
                cause = f"{shorter.name} ends here and {longer[0].name} goes on. Each needs a record for every row"
                yield FaultBlock(self.columns.schema, cause)


class _Feed:
    """One side's records, bad ones too, with the next block being parsed meanwhile."""

    def __init__(
        self, readers: Sequence[Reader], names: dict[str, str], rows: int | None, pool: ThreadPoolExecutor
    ) -> None:
        self.name, self._names, self._pool = _name(readers), names, pool
        self._blocks = ((reader.name, block) for reader in readers for block in reader.blocks(rows))
        self._parsing: deque[Future[pl.DataFrame]] = deque()
        self._records = pl.DataFrame()
        self._progress = 0

    def available(self) -> int:
        """How many records `take` can give. 0 at the end."""
        while not self._records.height:
            while len(self._parsing) < 2 and (found := next(self._blocks, None)):
                self._parsing.append(self._pool.submit(self._parse, *found))
                self._progress += found[1].size
            if not self._parsing:
                break
            self._records = self._parsing.popleft().result()
        return self._records.height

    def take(self, height: int) -> pl.DataFrame:
        taken, self._records = self._records.head(height), self._records.slice(height)
        return taken

    def progress(self) -> int:
        progress, self._progress = self._progress, 0
        return progress

    def _parse(self, name: str, block: Block) -> pl.DataFrame:
        parsed = block.read()
        frames = [parsed.rows.with_columns(pl.lit(None, pl.String).alias(_CAUSE), pl.lit(False).alias(_FATAL))]
        for bad in parsed.unreadable:
            cause = pl.concat_str(pl.lit(f"in {name}, "), pl.lit(bad.cause))
            frames.append(bad.rows.select(ROW).with_columns(cause.alias(_CAUSE), pl.lit(bad.fatal).alias(_FATAL)))
        records = pl.concat(frames, how="diagonal").sort(ROW) if parsed.unreadable else frames[0]
        return records[:, [*self._names, _CAUSE, _FATAL]].rename(self._names)


@dataclass
class _SideBlock(Block):
    sides: list[pl.DataFrame]
    size: int

    def read(self) -> Parsed:
        columns = [column for side in self.sides for column in visible(side).get_columns()]
        rows = numbered(pl.DataFrame(columns))
        causes = pl.select(pl.coalesce([side[_CAUSE] for side in self.sides])).to_series()
        if causes.null_count() == len(causes):
            return Parsed(rows)
        fatal = pl.select(pl.any_horizontal([side[_FATAL] for side in self.sides])).to_series()
        kinds = [(causes.is_not_null() & ~fatal, False), (fatal, True)]
        bad = [
            Unreadable(rows.select(ROW).filter(kind), causes.filter(kind), ends) for kind, ends in kinds if kind.any()
        ]
        return Parsed(rows.filter(causes.is_null()), bad)

    def texts(self, places: Sequence[int]) -> Sequence[str]:
        """The parts that could be read, as JSON."""
        rows = pl.DataFrame([column[places] for side in self.sides for column in visible(side).get_columns()])
        return encode_json_lines(rows).decode().split("\n")[:-1]


def _name(readers: Sequence[Reader]) -> str:
    return readers[0].name + (" and the files after it" if len(readers) > 1 else "")
