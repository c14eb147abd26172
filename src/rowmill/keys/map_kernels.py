"""Takes a batch through a run of key-map steps one row at a time, so that a hot key costs no more than any other.

Values are never touched here. Each distinct key of the batch holds a *source*, which says where its value is: first
come the keys' values before the batch, then the rows' own, then those derived by adding or comparing. -1 is absent.
"""

import numpy as np
from numpy.typing import NDArray

from rowmill.jit import Const, kernel

FOUND, MISS, MATCH, DIFF, DUP, GET, PUT, PUT_IF_ABSENT, DELETE, DERIVE, STOP = range(11)


@kernel(interpret=2000)
def run_program(
    keys: Const[np.int64],
    actions: Const[np.int64],
    guarded: Const[np.bool_],
    codes: Const[np.int64],
    sources: NDArray[np.int64],
    results: NDArray[np.int64],
    derived: NDArray[np.int64],
) -> int:
    """Returns how many values were derived: `derived` has the two sources of each.

    `codes` is equal for sources of equal value. `results[step, row]` gets a condition's answer or the source for GET.
    """
    first_row, count = len(sources), 0
    for row in range(len(keys)):
        own, source, taken = first_row + row, sources[keys[row]], False
        for step in range(len(actions)):
            action = actions[step]
            if guarded[step] and not taken:
                continue
            if action <= DUP:
                if action in (MATCH, DIFF):
                    taken = source >= 0 and (codes[source] == codes[own]) == (action == MATCH)
                else:
                    taken = (source >= 0) != (action == MISS)
                results[step, row] = taken
            if action == GET:
                results[step, row] = source
            elif action in (PUT, DUP) or (source < 0 and action in (PUT_IF_ABSENT, DERIVE)):
                source = own
            elif action == DERIVE:
                derived[0, count], derived[1, count] = source, own
                source = first_row + len(keys) + count
                count += 1
            elif action == DELETE:
                source = -1
            elif action == STOP:
                break
        sources[keys[row]] = source
    return count


@kernel(interpret=2000)
def add_up(left: Const[np.int64], right: Const[np.int64], values: NDArray[np.number], known: NDArray[np.bool_]) -> None:
    """Fills the end of `values` with the derived sums. A null is a 0 that is not `known`."""
    first = len(values) - len(left)
    for i in range(len(left)):
        values[first + i] = values[left[i]] + values[right[i]]
        known[first + i] = known[left[i]] or known[right[i]]


@kernel(interpret=2000)
def pick_highest(
    left: Const[np.int64], right: Const[np.int64], ranks: Const[np.int64], picks: NDArray[np.int64]
) -> None:
    """Fills the end of `picks`, which starts with each ranked value's own place, with the places of the winners."""
    first = len(picks) - len(left)
    for i in range(len(left)):
        held = picks[left[i]]
        picks[first + i] = right[i] if ranks[right[i]] > ranks[held] else held
