"""Changes to a JSON document that keep it JSON, chosen by bytes."""

import copy
from collections.abc import Iterator
from typing import Any

VALUES: list[Any] = [
    None,
    True,
    0,
    1,
    -1,
    2**70,
    1.5,
    "",
    "x",
    ".",
    "..",
    "../x",
    "\0",
    "\ud800",
    "x" * 300,
    [],
    {},
    [[]],
]


def places(value: Any) -> Iterator[tuple[Any, Any]]:
    """Each container in the document, with each of its keys."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


def edited(document: Any, choices: bytes) -> Any:
    """Each three bytes choose a place, what happens there, and a value. At most four edits are made."""
    top = [copy.deepcopy(document)]
    for where, how, which in zip(choices[0:12:3], choices[1::3], choices[2::3], strict=False):
        everywhere = list(places(top))
        container, key = everywhere[where % len(everywhere)]
        other, other_key = everywhere[which % len(everywhere)]
        value = copy.deepcopy(other[other_key] if how & 1 else VALUES[which % len(VALUES)])
        if how & 6 == 2 and container is not top:
            del container[key]
        elif how & 6 == 4 and isinstance(container, dict):
            container[str(value)[:300]] = container.pop(key)
        elif how & 6 == 6 and isinstance(container, list):
            container.append(value)
        else:
            container[key] = value
    return top[0]
