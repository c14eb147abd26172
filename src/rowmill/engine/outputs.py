"""The outputs of one push: one sink for each target, however many steps write to it."""

import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import polars as pl

from rowmill.columns import HIDDEN, Columns, visible
from rowmill.connectors.ahead import on_threads
from rowmill.dtypes import cast_columns_or_raise, merge_schemas
from rowmill.engine.batch import Batch, in_order
from rowmill.engine.report import Report
from rowmill.errors import JobError
from rowmill.protocols import Cluster, Kind, Output, Sink, Staging
from rowmill.storage.delivery import Delivery, RowDigest
from rowmill.storage.disk import writing
from rowmill.storage.spool import Spool

_WRITER = HIDDEN + "writer"
_ROWS_OF_A_TASK = 1 << 15


@dataclass
class _Target:
    output: Output
    name: str
    # No rows, and every column that any of its writers has.
    empty: pl.DataFrame
    sink: Sink | None = None
    # What a cluster's workers call instead of the sink's `encode`.
    encoder: Callable[[pl.DataFrame], Any] | None = None
    # Its rows wait here when its writers stand on both sides of a blocking step.
    held: Spool | None = None


@dataclass(frozen=True)
class _Unencoded:
    """Rows for a sink that can encode them only in the driver."""

    rows: pl.DataFrame


@dataclass(frozen=True)
class _Encoding:
    empty: pl.DataFrame
    # None if its rows are held.
    encode: Callable[[pl.DataFrame], Any] | None
    # False if the digest needs only the number of rows.
    hashes_rows: bool = False

    def __call__(self, frames: Sequence[tuple[int, pl.DataFrame]], order: Sequence[str]) -> tuple[RowDigest, Any]:
        """Merges one batch's frames for a target, each with its writer's position. Returns digest and encoding."""
        schema, wanted = self.empty.schema, {*order, *self.empty.columns}
        parts = []
        for position, rows in frames:
            rows = rows[:, [column for column in rows.columns if column in wanted]]
            if self.encode and len(frames) > 1:
                rows = cast_columns_or_raise(rows, schema)
            parts.append(rows if self.encode else rows.with_columns(pl.lit(position).alias(_WRITER)))
        rows = in_order(parts, order)
        if self.encode is None:
            return RowDigest(rows.height), rows
        own = rows[:, [name for name in rows.columns if name in schema]]
        own = (
            own if own.schema == schema else pl.concat([self.empty, cast_columns_or_raise(own, schema)], how="diagonal")
        )
        return self._compute_digest(own), self.encode(own)

    def _compute_digest(self, rows: pl.DataFrame) -> RowDigest:
        return RowDigest.from_rows(visible(rows)) if self.hashes_rows else RowDigest(rows.height)


class Outputs:
    def __init__(self, report: Report, scratch: Callable[[], Path], get_delivery: Callable[[], Delivery]) -> None:
        self._report = report
        self._scratch = scratch
        self._get_delivery = get_delivery
        self._targets: dict[str, _Target] = {}
        # Whether this push, or an earlier one on the same stream, has committed to them.
        self.has_committed = self.is_resumed = False

    def declare(self, output: Output, schema: pl.Schema) -> None:
        """Any hidden columns in the schema go to the sink too."""
        names = Columns(schema).find_all(output.columns) or list(schema)
        names += [name for name in schema if name.startswith(HIDDEN)]
        empty = pl.DataFrame(schema={name: schema[name] for name in names})
        target = self._targets.setdefault(output.target, _Target(output, output.name, empty))
        if getattr(target.output, "key", None) != getattr(output, "key", None):
            raise JobError(f"Another step writes to {output.name} with another key=. Give both the same.")
        if target.output.deletes and not output.deletes:
            # The writer's options and order of columns come first.
            target.output, target.empty, empty = output, empty, target.empty
        if output.deletes == target.output.deletes and _settings(target.output) != _settings(output):
            raise JobError(f"Another step writes to {output.name} with other options. Give both the same.")
        target.empty = merge_schemas(target.empty.schema, empty.schema).to_frame()
        if output.is_listed:
            self._report.outputs.setdefault(target.name, 0)

    def get_schema(self, output: Output) -> pl.Schema:
        return self._targets[output.target].empty.schema

    def open(self, staging: Staging | None, but: Collection[str], cluster: Cluster | None) -> None:
        """Opens the sinks of all declared targets but some, for which more columns may yet be declared."""
        for name, target in self._targets.items():
            if target.sink is None and name not in but:
                output = target.output
                if self.has_committed or self.is_resumed:
                    output = output.continued(new_push=not self.has_committed)
                with writing(target.name):
                    target.sink = output.open_sink(target.empty.schema, staging)
                target.encoder = target.sink.encoder_on(cluster) if cluster else None

    def hold(self, names: Collection[str]) -> None:
        """Keeps these targets' rows on disk until `release`."""
        for name, target in self._targets.items():
            if name in names and target.held is None:
                target.held = Spool(self._scratch())

    def encodings(self, *, for_workers: bool = False) -> dict[str, _Encoding]:
        encodings = {}
        for name, target in self._targets.items():
            if target.held:
                encodings[name] = _Encoding(target.empty, None)
            elif target.sink is not None:
                encode = target.encoder or (_Unencoded if for_workers else target.sink.encode)
                hashes_rows = target.output.accumulates and self._get_delivery().is_identified
                encodings[name] = _Encoding(target.empty, encode, hashes_rows)
        return encodings

    def append(self, name: str, digest: RowDigest, encoded: Any) -> None:
        target = self._targets[name]
        if target.held:
            target.held.add(encoded)
            return
        assert target.sink is not None
        with writing(target.name), self._report.timing(target.name):
            target.sink.append(target.sink.encode(encoded.rows) if isinstance(encoded, _Unencoded) else encoded)
        digests = self._get_delivery().row_digests
        digests[name] = digests.get(name, RowDigest()) + digest
        if target.output.is_listed:
            self._report.outputs[target.name] += digest.row_count

    def write(self, output: Output, rows: pl.DataFrame) -> None:
        if rows.height:
            encoding = self.encodings()[output.target]
            for encoded in on_threads(lambda part: encoding([(0, part)], ()), rows.iter_slices(_ROWS_OF_A_TASK)):
                self.append(output.target, *encoded)

    def release(self, order: Sequence[str]) -> None:
        for target in self._targets.values():
            held, target.held = target.held, None
            for rows in held.sorted([*order, _WRITER]) if held else ():
                self.write(target.output, rows)

    def close(self) -> None:
        for target in self._targets.values():
            assert target.sink is not None
            with writing(target.name), self._report.timing(target.name):
                target.sink.close()

    def committed(self) -> None:
        """A stream then opens the sinks again."""
        self.has_committed = True
        for target in self._targets.values():
            sink, target.sink = target.sink, None
            assert sink is not None
            sink.committed()

    def abort(self) -> None:
        """Does nothing after `committed`."""
        for target in self._targets.values():
            if target.sink is not None:
                target.sink.abort()


def _settings(output: Output) -> object:
    """An output without the spelling of its path, which two steps may give differently."""
    return replace(output, path=output.target) if output.file else output  # type: ignore[type-var]


@dataclass(frozen=True)
class Encode:
    """The move that turns a batch's sent rows into what the sinks will append."""

    outputs: Outputs | None
    order: Sequence[str]
    encodings: Mapping[str, _Encoding]
    kind = Kind.PURE

    @classmethod
    def of(cls, outputs: Outputs, order: Sequence[str]) -> Encode:
        return cls(outputs, order, outputs.encodings())

    def for_workers(self) -> Encode:
        assert self.outputs is not None
        return Encode(None, self.order, self.outputs.encodings(for_workers=True))

    def __call__(self, batch: Batch) -> None:
        for target in dict.fromkeys(sent.target for sent in batch.sent):
            frames = [(sent.position, sent.rows) for sent in batch.sent if sent.target == target]
            start = time.perf_counter()
            batch.encoded.append((target, *self.encodings[target](sorted(frames, key=lambda f: f[0]), self.order)))
            batch.tally(frames[0][0]).seconds += time.perf_counter() - start
        batch.sent.clear()
