"""The stored table behind feed state and key maps: immutable segments, probed newest first."""

import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from rowmill.columns import HIDDEN, only, require_plain
from rowmill.dtypes import cast_keys
from rowmill.errors import JobError
from rowmill.keys.segment import DELETED, VERSION_COLUMNS, Segment
from rowmill.storage.frames import map_file, mappable, write_frame
from rowmill.storage.hash_index import NewFile
from rowmill.storage.keyed import Keys, Rows, StoredRows, same_kind, storable, take
from rowmill.storage.manifest import Manifest, following_manifest
from rowmill.storage.state import State

FEED_STATE = "feed state"
# Prefixes the columns of a schema file that hold `Layout.former_types`.
_FORMER_TYPE = HIDDEN + "former_type_"
_SCAN_ROWS = 1 << 17


@dataclass(frozen=True)
class Layout:
    """A table's columns as the user knows them, and which of them are the key."""

    schema: pl.Schema
    key: tuple[str, ...]
    # Text that was never given a type.
    untyped: frozenset[str] = frozenset()
    # True if the stored rows also have VERSION_COLUMNS.
    is_versioned: bool = False
    # The earlier type of each text column whose stored values were formatted from that type.
    former_types: Mapping[str, pl.DataType] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name in self.schema:
            require_plain(name)
        if objects := [name for name, dtype in self.schema.items() if dtype == pl.Object]:
            raise JobError(f"Column {objects[0]!r} holds Python objects, which cannot be stored.")

    @property
    def values(self) -> list[str]:
        return [name for name in self.schema if name not in self.key]

    def to_stored(self, rows: pl.DataFrame, deleted: bool | pl.Series = False) -> pl.DataFrame:
        """Rows in the form that segments hold. Columns that they lack are null."""
        given = set(rows.columns)
        columns = [
            rows[name].cast(mappable(dtype))
            if name in given
            else pl.repeat(None, rows.height, dtype=mappable(dtype), eager=True).alias(name)
            for name, dtype in self.schema.items()
        ]
        marks = pl.Series(np.full(rows.height, deleted)) if isinstance(deleted, bool) else deleted
        versions = [
            rows[name] if name in given else pl.Series(name, dtype=pl.UInt32).clear(rows.height)
            for name in VERSION_COLUMNS
            if self.is_versioned
        ]
        return pl.DataFrame([*columns, marks.alias(DELETED), *versions])

    def from_stored(self, rows: pl.DataFrame) -> pl.DataFrame:
        columns = [column for column in rows.get_columns() if column.name in self.schema]
        return pl.DataFrame([column.cast(self.schema[column.name]) for column in columns])

    def keys_of(self, rows: pl.DataFrame) -> Keys:
        return Keys.of(pl.DataFrame([rows[name].cast(mappable(self.schema[name])) for name in self.key]))

    @classmethod
    def read(cls, folder: Path, manifest: Manifest, content: Mapping[str, Any]) -> Layout:
        """Return the layout that `describe` gave `content` for."""
        with following_manifest(folder):
            schema = pl.read_ipc(manifest.read_bytes(folder, content["schema"])).schema
            former_names = [name for name in schema if name.startswith(_FORMER_TYPE)]
            former_types = {name.removeprefix(_FORMER_TYPE): schema.pop(name) for name in former_names}
            is_versioned = manifest.kind == FEED_STATE
            layout = cls(schema, tuple(content["key"]), frozenset(content["untyped"]), is_versioned, former_types)
            if not layout.key or len(set(layout.key) & set(schema)) < len(layout.key):
                raise ValueError("the key is not among the columns")
            return layout

    def describe(self, schema_file: Path) -> dict[str, Any]:
        return {"schema": schema_file.name, "key": list(self.key), "untyped": sorted(self.untyped)}

    @functools.cached_property
    def _empty(self) -> pl.DataFrame:
        return self.to_stored(self.schema.to_frame())

    def new_segment(self, new_file: NewFile | None) -> Segment:
        return Segment(self._empty.clone(), self.key, new_file)


class Table:
    """Rows have ids that count through the segments, oldest first. Any number of threads may read it."""

    def __init__(
        self, layout: Layout, segments: Sequence[Segment] = (), size: int = 0, schema_file: Path | None = None
    ) -> None:
        # The file that holds the layout's schema, once it has been saved.
        self.schema_file = schema_file
        self.layout, self.segments = layout, list(segments)
        # How many keys it has, not counting deleted ones.
        self.size = size
        self.rows = pl.concat([layout.new_segment(None).rows, *(segment.rows for segment in segments)], rechunk=False)
        self.stored_rows = StoredRows(self.rows)
        self._starts = list(itertools.accumulate((segment.rows.height for segment in segments), initial=0))

    def __reduce__(self) -> tuple[Any, ...]:
        return Table, (self.layout, self.segments, self.size)

    @classmethod
    def open(
        cls, folder: Path, manifest: Manifest, content: Mapping[str, Any] | None = None, *, verify_bytes: bool = False
    ) -> Table:
        """Open the table that `content` describes. By default, that is the manifest's content."""
        content = manifest.content if content is None else content
        path = functools.partial(manifest.path, folder)
        layout = Layout.read(folder, manifest, content)
        with following_manifest(folder):
            descriptions = content["segments"]
            names = [name for each in descriptions for name in (*each["rows"], each["index"], each.get("dead")) if name]
            map_once = functools.cache(map_file)
            manifest.verify(folder, names, map_file=map_once if verify_bytes else None)
            segments = []
            for description in descriptions:
                files = list(map(path, description["rows"]))
                segment = Segment.open(files, path(description["index"]), layout.key, layout.is_versioned, map_once)
                if description.get("dead"):
                    segment.dead_ids_file = path(description["dead"])
                    segment.dead_ids = np.load(segment.dead_ids_file)
                segments.append(segment)
            return cls(layout, segments, operator.index(content["size"]), path(content["schema"]))

    def list_dead_ids(self) -> Iterator[Rows]:
        """Yield the ids of the tombstones and of the superseded rows. A later `save` stores them."""
        for number, segment in enumerate(self.segments[1:], 1):
            if segment.dead_ids is None:
                older = Table(self.layout, self.segments[:number])
                ids = [older.find(self.layout.keys_of(rows)) for rows in segment.rows.iter_slices(_SCAN_ROWS)]
                ids.append(np.flatnonzero(segment.rows[DELETED].to_numpy()) + self._starts[number])
                dead_ids = np.concatenate(ids)
                segment.dead_ids = dead_ids[dead_ids >= 0]
            yield segment.dead_ids

    def compute_live_mask(self) -> NDArray[np.bool_]:
        """Return which ids hold a key's current row."""
        is_live = np.ones(self.rows.height, np.bool_)
        for ids in self.list_dead_ids():
            is_live[ids] = False
        return is_live

    def find(self, keys: Keys) -> Rows:
        """The id of the row that holds each key, or -1 if it is absent or deleted."""
        if len(self.segments) < 2:  # The oldest segment has no tombstones.
            return self.segments[0].find(keys) if self.segments else np.full(len(keys), -1, np.int64)
        # The newest row whose hash matches is nearly always the key's, so the keys are compared once.
        ids = self.segments[0].index.find_candidates(keys.hashes)
        is_final = self._is_final
        undecided = np.arange(len(keys)) if is_final is None else np.flatnonzero(~is_final[ids])
        hashes = keys.hashes[undecided]
        for segment, start in zip(self.segments[1:], self._starts[1:], strict=False):
            rows = segment.index.find_candidates(hashes)
            indices = np.flatnonzero(rows >= 0)
            ids[undecided[indices]] = rows[indices] + start
        collisions = np.flatnonzero(self.stored_rows.differ(keys.frame, self.layout.key, ids) & (ids >= 0))
        if len(collisions):
            ids[collisions] = self._find_in_each_segment(keys.at(collisions))
        newer = np.flatnonzero(ids >= self._starts[1])
        ids[newer[take(self.rows[:, [DELETED]], ids[newer]).to_series().to_numpy()]] = -1
        return ids

    @functools.cached_property
    def _is_final(self) -> NDArray[np.bool_] | None:
        """For each id and for -1, whether no newer segment has the key. None if that would take lookups."""
        if any(segment.dead_ids is None for segment in self.segments[1:]):
            return None
        return np.append(self.compute_live_mask(), False)

    def _find_in_each_segment(self, keys: Keys) -> Rows:
        ids = np.full(len(keys), -1, np.int64)
        for segment, start in zip(self.segments, self._starts, strict=False):
            rows = segment.find(keys)
            ids = np.where(rows >= 0, rows + start, ids)
        return ids

    def find_values(self, keys: pl.DataFrame) -> Rows:
        """As `find`, for key columns of any types. A key that the table's types cannot hold is absent."""
        columns = []
        is_lost = np.zeros(keys.height, np.bool_)
        for column, name in zip(keys.get_columns(), self.layout.key, strict=True):
            dtype = self.layout.schema[name]
            converted, lost = (column, None) if same_kind(column.dtype, dtype) else cast_keys(column, dtype)
            columns.append(converted)
            if lost is not None:
                is_lost |= lost.to_numpy()
        ids = self.find(Keys.of(storable(pl.DataFrame(columns))))
        ids[is_lost] = -1
        return ids

    def take(self, ids: Rows, columns: Sequence[str] | None = None) -> pl.DataFrame:
        """The rows with these ids, and nulls for -1."""
        return self.layout.from_stored(
            take(self.rows[:, list(self.layout.schema if columns is None else columns)], ids)
        )

    def scan(self) -> Iterator[pl.DataFrame]:
        """Each key's row, in the order written."""
        return map(self.layout.from_stored, self.scan_stored())

    def scan_stored(self, select: Callable[[int, int], NDArray[np.bool_]] | None = None) -> Iterator[pl.DataFrame]:
        """As `scan`, in the form that segments hold. `select(start, end)` may choose among a range of ids."""
        is_live = self.compute_live_mask()
        for start in range(0, self.rows.height, _SCAN_ROWS):
            end = min(start + _SCAN_ROWS, self.rows.height)
            ids = np.flatnonzero(is_live[start:end] & select(start, end) if select else is_live[start:end]) + start
            if len(ids):
                yield self.rows[start:end] if len(ids) == end - start else take(self.rows, ids)

    def after(self, written: Segment, size: int, new_file: NewFile | None) -> Table:
        """The table with a push's writes. Segments of like size merge, so a row is rewritten only a few times."""
        kept, merging = list(self.segments), [written]
        if not written.keys:
            return self
        while kept and kept[-1].keys <= 2 * sum(segment.keys for segment in merging):
            merging.insert(0, kept.pop())
        if len(merging) > 1 or written.keys < written.rows.height or (not kept and written.rows[DELETED].any()):
            written = merge(merging, self.layout, new_file, tombstones=bool(kept))
        return Table(self.layout, [*kept, written] if written.keys else kept, size, self.schema_file)

    def save_layout(self, state: State) -> dict[str, Any]:
        """Write the schema unless it is in a file already, and return the result of `Layout.describe`."""
        if self.schema_file is None:
            self.schema_file = state.new_file(".arrow")
            former_types = {_FORMER_TYPE + name: dtype for name, dtype in self.layout.former_types.items()}
            write_frame(pl.DataFrame(schema={**self.layout.schema, **former_types}), self.schema_file)
        return self.layout.describe(self.schema_file)

    def save(self, state: State) -> tuple[dict[str, Any], list[Path]]:
        """Write what is not in a file yet. Return the content for a manifest, and all files that it names."""
        layout = self.save_layout(state)
        descriptions = []
        files = [state.locate(layout["schema"])]
        for segment in self.segments:
            row_files, index_file = segment.save(state.new_file)
            dead_ids_file = segment.save_dead_ids(state.new_file)
            dead = dead_ids_file and dead_ids_file.name
            descriptions.append({"rows": [file.name for file in row_files], "index": index_file.name, "dead": dead})
            files += filter(None, [*row_files, index_file, dead_ids_file])
        return {**layout, "size": self.size, "segments": descriptions}, files


def merge(segments: Sequence[Segment], layout: Layout, new_file: NewFile | None, *, tombstones: bool) -> Segment:
    merged = layout.new_segment(new_file)
    largest = max(segment.keys for segment in segments)
    merged.reserve(largest, largest)
    for rows, keys in latest_rows(segments, layout):
        if not tombstones and rows[DELETED].any():
            alive = np.flatnonzero(~rows[DELETED].to_numpy())
            rows, keys = take(rows, alive), keys.at(alive)
        merged.put(rows, keys)
    return merged


def latest_rows(segments: Sequence[Segment], layout: Layout) -> Iterator[tuple[pl.DataFrame, Keys]]:
    """The last row that was written for each key, tombstones included."""
    for number, segment in enumerate(segments):
        height = segment.rows.height
        in_use = segment.index.rows_in_use(height) if segment.keys < height else None
        for start in range(0, height, _SCAN_ROWS):
            rows = segment.rows[start : start + _SCAN_ROWS]
            if in_use is not None:
                rows = only(rows, pl.Series(in_use[start : start + _SCAN_ROWS]))
            keys = layout.keys_of(rows)
            for newer in segments[number + 1 :]:
                latest = np.flatnonzero(newer.find(keys) < 0)
                if len(latest) < len(keys):
                    rows, keys = take(rows, latest), keys.at(latest)
            yield rows, keys
