"""Between columns of Python values and rows as dicts."""

import functools
import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

_WIDEST_COMPILED = 1000


def as_dicts(names: Sequence[str], columns: Sequence[list[Any]], height: int) -> list[dict[str, Any]]:
    if not 0 < len(names) <= _WIDEST_COMPILED:
        return [{name: column[place] for name, column in zip(names, columns, strict=True)} for place in range(height)]
    return _dict_maker(tuple(names))(columns)


@functools.lru_cache(maxsize=64)
def _dict_maker(names: tuple[str, ...]) -> Callable[[Sequence[list[Any]]], list[dict[str, Any]]]:
    """A dict display is twice as fast as dict(zip()). Only numbered variables enter the code, never the names."""
    numbers = range(len(names))
    display, values = "".join(f"k{n}: v{n}, " for n in numbers), "".join(f"v{n}, " for n in numbers)
    keys = {f"k{number}": name for number, name in enumerate(names)}
    return eval(f"lambda columns: [{{{display}}} for {values} in zip(*columns)]", keys)  # type: ignore[no-any-return]


def as_columns(dicts: Sequence[Mapping[Any, Any]], missing: object = None) -> dict[Any, list[Any]]:
    """The values under each key that any dict has, in the order in which the keys come up."""
    if set(map(type, dicts)) == {dict} and sum(map(len, dicts)) == len(dicts) * len(dicts[0]):
        with suppress(KeyError):
            return {name: list(map(operator.itemgetter(name), dicts)) for name in dicts[0]}
    names = dict.fromkeys(itertools.chain.from_iterable(dicts))
    return {name: [row.get(name, missing) for row in dicts] for name in names}
