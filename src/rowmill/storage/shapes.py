"""Whether nested values that came from a file or another process are as their writer would have made them."""

import os
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, init=False)
class Either:
    options: tuple[Any, ...]

    def __init__(self, *options: Any) -> None:
        object.__setattr__(self, "options", options)


def fits(value: Any, shape: Any) -> bool:
    """A shape is a type, a test, a constant, `Either` of some shapes, or one of these:

    - `[item]`, a list of any length;
    - `(first, second, ...)`, a list of just these;
    - `{"name": field, ...}`, a dict with just these fields.
    """
    if isinstance(shape, Either):
        return any(fits(value, option) for option in shape.options)
    if isinstance(shape, list):
        return isinstance(value, list) and all(fits(item, shape[0]) for item in value)
    if isinstance(shape, tuple):
        return isinstance(value, list) and len(value) == len(shape) and all(map(fits, value, shape, strict=True))
    if isinstance(shape, dict):
        has_fields = isinstance(value, dict) and value.keys() == shape.keys()
        return has_fields and all(fits(value[name], field) for name, field in shape.items())
    if isinstance(shape, type):
        return isinstance(value, shape)
    return bool(shape(value)) if callable(shape) else type(value) is type(shape) and value == shape


def is_count(value: Any) -> bool:
    return type(value) is int and 0 <= value < 1 << 63


def is_path(value: Any) -> bool:
    """Whether the system can take it as one."""
    try:
        return isinstance(value, str) and b"\0" not in os.fsencode(value)
    except UnicodeEncodeError:
        return False
