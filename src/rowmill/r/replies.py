"""The shapes of what rowmill's R code answers. The user's code shares its process, and can make malformed objects."""

from collections.abc import Callable
from typing import Any

import numpy as np
import polars as pl

from rowmill.errors import RError
from rowmill.r.to_r import NA_INTEGER
from rowmill.storage.shapes import Either, fits


def _vector(dtype: type, length: int | None = None) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, np.ndarray) and value.dtype == dtype and length in (None, len(value))


def _is_one_text(value: Any) -> bool:
    return isinstance(value, pl.Series) and len(value) == 1


def _are_names(value: Any) -> bool:
    return isinstance(value, pl.Series) and not value.has_nulls()


def _is_result(value: Any) -> bool:
    if not fits(value, (_vector(np.float64, 1), _TEXTS, list, Either(None, _TEXTS), _FLAG)):
        return False
    (rows,), names, columns, errors, _ = value
    return 0 <= rows < 2**53 and len(names) == len(columns) and (errors is None or len(errors) == rows)


_TEXTS, _FLAG = pl.Series, _vector(np.uint8, 1)
_INTEGERS, _DOUBLES, _LOGICALS = _vector(np.int32), _vector(np.float64), _vector(np.uint8)
# By action. The others answer with nothing that is used.
_VALUES = {
    "find_function": Either(None, _TEXTS),
    "names_used": (_TEXTS, _TEXTS, lambda code: _is_one_text(code) and _are_names(code)),
    "model_levels": [(_is_one_text, _TEXTS, _FLAG)],
    "call_on_batch": _is_result,
    "call_on_rows": _is_result,
    "call_on_sample": _is_result,
    "is_randomness_expected": _FLAG,
}
# The parts of each kind of packed column.
_PARTS = {
    b"factor": (_INTEGERS, _TEXTS),
    b"datetime": (_DOUBLES, _is_one_text),
    b"binary": (memoryview, _INTEGERS),
    b"struct": (_are_names, list, _LOGICALS),
    **dict.fromkeys([b"integer64", b"date", b"duration", b"time"], (_DOUBLES,)),
    **dict.fromkeys([b"list", b"cells"], (object, _INTEGERS)),
}


def malformed(finding: str) -> RError:
    return RError(
        f"Rserve's answer cannot be understood: {finding}. Check that the server is Rserve 1.8 or later, and that the "
        "R code leaves rowmill's own functions and R's base package alone."
    )


def checked(reply: Any, action: str) -> Any:
    """The reply of runtime.R's `respond`."""
    worked = (_VALUES.get(action, object), None, lambda refuses: _FLAG(refuses) and not refuses[0], _TEXTS, memoryview)
    if not fits(reply, Either(worked, (None, _is_one_text, _FLAG, _TEXTS, memoryview))):
        raise malformed(f"it is not what {action} returns")
    return reply


def packed_length(packed: Any) -> int | None:
    """How many values a packed column has, or None if its parts do not fit together."""
    if isinstance(packed, np.ndarray | pl.Series):
        return len(packed)
    if not isinstance(packed, list) or not packed or not _is_one_text(packed[0]):
        return None
    kind, parts = packed[0].item(), packed[1:]
    if kind not in _PARTS or not fits(parts, _PARTS[kind]):
        return None
    match kind:
        case b"factor":
            codes = parts[0][parts[0] != NA_INTEGER]
            return len(parts[0]) if ((codes > 0) & (codes <= len(parts[1]))).all() else None
        case b"struct":
            names, fields, absent = parts
            agree = len(names) == len(fields) and all(packed_length(field) == len(absent) for field in fields)
            return len(absent) if agree else None
        case b"binary" | b"list" | b"cells":
            items = len(parts[0]) if kind == b"binary" else packed_length(parts[0])
            sizes = parts[1][parts[1] != NA_INTEGER]
            return len(parts[1]) if (sizes >= 0).all() and sizes.sum(dtype=np.int64) == items else None
    return len(parts[0])
