"""Which steps of a job can share one in-order pass over a key map."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from rowmill.protocols import Output, Placed

if TYPE_CHECKING:
    from rowmill.keys.map_steps import MapStep

CONDITIONS = ("if_found", "if_miss", "if_match", "if_diff", "if_dup")
ARITHMETIC = ("add", "min", "max")
WRITES = ("if_dup", "put", "put_if_absent", "delete", *ARITHMETIC)
COMPARES = ("if_match", "if_diff")
READS_ROW_VALUES = (*COMPARES, "if_dup", "put", "put_if_absent", *ARITHMETIC)


@dataclass(frozen=True)
class Instruction:
    # None for stop().
    step: MapStep | None
    position: int
    # Whether it applies only to rows that the last condition among these instructions took.
    guarded: bool

    @property
    def action(self) -> str:
        return self.step.action if self.step else "stop"


def fuse(
    uses: Sequence[tuple[Placed, MapStep]], steps: Sequence[Placed], keeps_rejects: bool
) -> list[Instruction] | None:
    """All of a map's uses as one program, or None if a step between them could change or lose a row.

    Only outputs and stop() may stand between them, under no condition but the map's own. If the job continues after a
    bad row, an output that may reject one cannot.
    """
    (first, leader), last = uses[0], uses[-1][0]
    by_position = {placed.position: step for placed, step in uses}
    span = steps[first.position : last.position + 1]
    # Under another step's condition, the program sees only the rows that met it, so it cannot leave that rule.
    if first.guarded and not all(placed.guarded for placed in span):
        return None
    program = []
    for placed in span:
        step = by_position.get(placed.position)
        if step is not None or placed.step.stops:
            program.append(Instruction(step, placed.position, placed.guarded and not first.guarded))
        elif not isinstance(placed.step, Output) or (keeps_rejects and placed.step.may_reject_rows):
            return None
    actions = [instruction.action for instruction in program]
    arithmetic = {(step.action, step.amount) for _, step in uses if step.action in ARITHMETIC}
    if len(arithmetic) > 1 or (arithmetic and set(actions) & set(COMPARES)):
        return None
    if any(amount is not None for _, amount in arithmetic) and set(actions) & (set(READS_ROW_VALUES) - {"add"}):
        return None
    if any(
        step.map != leader.map or (step.action == "get" and not step.prefix and placed.position != last.position)
        for placed, step in uses
    ):
        return None
    return program
