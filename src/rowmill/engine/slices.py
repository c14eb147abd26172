"""Steps that share a table, such as a key map, run together on slices in which no key comes twice.

So do all the steps after one that has to know which rows they reject.

Within such a slice no row can see another's writes, so taking it through the steps one step at a time equals taking
one row at a time.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import polars as pl

from rowmill.columns import TAKEN
from rowmill.engine.batch import Batch, Move
from rowmill.engine.deliver import Deliver
from rowmill.engine.route import Node
from rowmill.errors import JobError
from rowmill.protocols import Kind
from rowmill.storage.hashing import hash_rows


class Slicer:
    def __init__(self) -> None:
        # Tables that were used before a step that looks ahead in the stream, since the last blocking step.
        self._used_earlier: set[Hashable] = set()

    def arrange(self, moves: Sequence[Move]) -> list[Move]:
        """The next moves of the job, with those from a table's first use to its last in the driver, in slices."""
        uses: dict[Hashable, list[int]] = defaultdict(list)
        for place, move in enumerate(moves):
            if isinstance(move, Node) and move.operator.shares:
                if move.operator.shares.table in self._used_earlier:
                    raise JobError(
                        f"In {move.placed}: between this step and an earlier one on the map stands a function whose "
                        "types are found by looking at many rows, so a row could miss what the one before it wrote. "
                        "Give the function returns= and keep=True or False, and give R the types of text columns with "
                        "types=."
                    )
                uses[move.operator.shares.table].append(place)
        is_barrier = any(move.kind is Kind.BLOCKING for move in moves)
        self._used_earlier = set() if is_barrier else self._used_earlier | set(uses)
        return _with_slices(moves, uses)


def _with_slices(moves: Sequence[Move], uses: Mapping[Hashable, list[int]]) -> list[Move]:
    cuts: dict[int, list[Move]] = defaultdict(list)
    in_driver: set[int] = set()
    for table, places in uses.items():
        first, last = places[0], places[-1]
        if first == last:
            continue
        span = [(place, node) for place in range(first, last + 1) if isinstance(node := moves[place], Node)]
        keys = {use.key for _, node in span if (use := node.operator.shares) and use.table == table}
        is_steady = len(keys) == 1 and not any(node.sets.intersection(*keys) for _, node in span[:-1])
        # Rows that a step fans out have their parent's key, so they are cut apart again.
        for place in [first, *(place + 1 for place, node in span[:-1] if node.operator.fans_out)]:
            cuts[place].append(_Slice(partial(_by_key, next(iter(keys)) if is_steady else ()), dict(span)[place].order))
        in_driver.update(range(first, last + 1))
    # The last move reports the rejects, unless some come only after a blocking step or a look ahead.
    if moves and isinstance(moves[-1], Deliver) and not any(move.kind is Kind.BLOCKING for move in moves):
        for place, move in enumerate(moves):
            if isinstance(move, Node) and move.operator.independent_pieces:
                cuts[place].append(_Slice(partial(_among_all, move, move.operator.independent_pieces), move.order))
                in_driver.update(range(place, len(moves)))
    return [
        wrapped
        for place, move in enumerate(moves)
        for wrapped in (*cuts[place], _InDriver(move) if place in in_driver else move)
    ]


@dataclass(frozen=True)
class _InDriver:
    move: Move
    kind = Kind.ORDERED

    def __call__(self, batch: Batch) -> list[Batch] | None:
        return self.move(batch)


@dataclass(frozen=True)
class _Slice:
    starts: Callable[[pl.DataFrame], Sequence[int]]
    order: Sequence[str]
    kind = Kind.ORDERED

    def __call__(self, batch: Batch) -> list[Batch] | None:
        if not (starts := self.starts(batch.rows)):
            return None
        batch.moves_made += 1
        return batch.split(starts, self.order)


def _by_key(key: Sequence[str], rows: pl.DataFrame) -> Sequence[int]:
    """The key is empty if the steps change it, so that only single rows are safe."""
    return repeats(rows[:, list(key)]) if key else range(1, rows.height)


def _among_all(node: Node, starts: Callable[[pl.DataFrame], Sequence[int]], rows: pl.DataFrame) -> Sequence[int]:
    """Cuts among the rows that the node is to see, as places among all."""
    found = starts(node.given(rows))
    return rows[TAKEN].arg_true().gather(list(found)).to_list() if node.placed.guarded and found else found


def repeats(keys: pl.DataFrame) -> list[int]:
    """Where to cut so that no piece holds a key twice. Keys that only share a hash cost a needless cut."""
    hashes = hash_rows(keys.get_columns(), keys.height)
    ranked = np.sort(hashes)
    if not (ranked[1:] == ranked[:-1]).any():
        return []
    starts, seen = [], set[int]()
    for place, key in enumerate(hashes.tolist()):
        if key in seen:
            starts.append(place)
            seen.clear()
        seen.add(key)
    return starts
