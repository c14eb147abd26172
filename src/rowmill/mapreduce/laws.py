"""Whether the user's functions may be applied out of turn. Where they may not, the job folds in order."""

import math
import operator
import pickle
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from copy import deepcopy
from types import FunctionType
from typing import Any

from rowmill.errors import JobError
from rowmill.runners.failures import FUNCTION_ERRORS
from rowmill.runners.pickling import dumps

# Not max or min: with a NaN among the values, their result depends on the grouping.
_ASSOCIATIVE = (operator.add, operator.iadd, operator.mul, operator.or_, operator.ior, operator.and_)
_PLAIN_SUM = (lambda first, second: first + second).__code__


def is_neutral(combine: Callable[[Any, Any], Any], initial: Any, accumulator: Any) -> bool:
    """Whether a chunk after `accumulator` may start from `initial`, as with 0 for a sum but not with 10."""
    with suppress(*FUNCTION_ERRORS):
        # `combine` may change its arguments, and a pickle copies a large accumulator faster than deepcopy.
        return _are_alike(combine(pickle.loads(dumps(accumulator)), deepcopy(initial)), accumulator)
    return False


def is_empty_container(value: Any) -> bool:
    """An empty container has nothing that could overwrite or add to an accumulator."""
    return isinstance(value, dict | list | tuple | set | frozenset | str | bytes) and not value


def require_no_negative_count(value: Any) -> None:
    """Adding Counters drops counts below 1, so the result depends on the grouping if any is negative."""
    if isinstance(value, Counter) and min(value.values(), default=0) < 0:
        raise JobError("Counters with negative counts cannot be added in parallel. Pass associative=False.")


def simplified(reduce: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """`operator.add` for a function that does nothing but add its two arguments."""
    code = reduce.__code__ if isinstance(reduce, FunctionType) else None
    is_sum = code is not None and (code.co_argcount, code.co_code) == (2, _PLAIN_SUM.co_code)
    return operator.add if is_sum else reduce


def is_associative(reduce: Callable[[Any, Any], Any]) -> bool:
    """Only known functions count. No trial on some values shows what a function does with others."""
    return any(reduce is known for known in _ASSOCIATIVE)


def _are_alike(first: Any, second: Any) -> bool:
    """Equal, with floats to rounding."""
    with suppress(*FUNCTION_ERRORS):  # An array has no single truth.
        if first == second:
            return True
    if isinstance(first, float) and isinstance(second, float):
        return math.isclose(first, second) or (math.isnan(first) and math.isnan(second))
    if type(first) is not type(second):
        return False
    if isinstance(first, list | tuple):
        return len(first) == len(second) and all(map(_are_alike, first, second, strict=True))
    if isinstance(first, dict):
        return first.keys() == second.keys() and all(_are_alike(value, second[key]) for key, value in first.items())
    if hasattr(first, "tolist"):
        return _are_alike(first.tolist(), second.tolist())
    return _are_alike(vars(first), vars(second)) if hasattr(first, "__dict__") else dumps(first) == dumps(second)
