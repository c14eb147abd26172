"""Takes rows that a step supplies at a commit through the later steps, to the keyed outputs only."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import polars as pl

from rowmill.columns import ROW, TAKEN
from rowmill.engine.batch import CAUSE, Batch, Move
from rowmill.engine.outputs import Encode, Outputs
from rowmill.engine.route import Node
from rowmill.errors import OutputError
from rowmill.protocols import REPLAYED, Kind, Output


def create_replay_batch(source: Node, rows: pl.DataFrame) -> Batch:
    """Return `rows` as a batch that has just left `source`."""
    order = [pl.col(ROW).alias(name) for name in source.order]
    rows = pl.concat([source.empty_result, rows.with_columns(order)], how="diagonal_relaxed")
    return Batch(rows.with_columns(pl.lit(True).alias(TAKEN)) if source.placed.guarded else rows)


def plan_replay(nodes: Sequence[Node], source: Node, outputs: Outputs, order: Sequence[str]) -> list[Move]:
    """Return the moves from `source` to the last keyed output, without the steps that only have side effects."""
    later = [node for node in nodes if node.placed.position > source.placed.position]
    last = max(index for index, node in enumerate(later) if _is_keyed_output(node))
    applied = [node for node in later[: last + 1] if _is_keyed_output(node) or not node.placed.step.passes_rows]
    return [*applied, _MarkReplayed(), Encode.of(outputs, order), _AppendReplayed(outputs)]


def _is_keyed_output(node: Node) -> bool:
    return isinstance(node.placed.step, Output) and node.placed.step.is_keyed


class _MarkReplayed:
    kind = Kind.ORDERED

    def __call__(self, batch: Batch) -> None:
        batch.sent = [replace(sent, rows=sent.rows.with_columns(pl.lit(True).alias(REPLAYED))) for sent in batch.sent]


@dataclass(frozen=True)
class _AppendReplayed:
    outputs: Outputs
    kind = Kind.ORDERED

    def __call__(self, batch: Batch) -> None:
        if batch.rejected:
            rejected = batch.rejected[0]
            raise OutputError(
                f"A keyed output needs the earlier values of a key back, and step {rejected.position + 1} fails on "
                f"them: {rejected.rows[CAUSE][0].rstrip('.')}. Nothing was changed. To write every key again, pass "
                "full_refresh=True (--full-refresh)."
            )
        for target, digest, encoded in batch.encoded:
            self.outputs.append(target, digest, encoded)
