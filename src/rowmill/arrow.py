"""PyArrow, imported when a name of it is first used. A small job on plain text never needs it.

That may happen on a worker thread, which crashed PyArrow 25.0.0 once the thread had ended.
"""

import importlib
import sys
from typing import Any


def allocated_bytes() -> int:
    return int(importlib.import_module("pyarrow").total_allocated_bytes()) if "pyarrow" in sys.modules else 0


def __getattr__(name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(name)
    return globals().setdefault(name, getattr(importlib.import_module("pyarrow"), name))
