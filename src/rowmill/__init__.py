"""Push rows through ordered steps: find what changed, join nearest neighbours, route to outputs.

Each public name is imported when it is first used, so that a job loads only the features that it has.
"""

import importlib
from typing import TYPE_CHECKING

from rowmill import allocators, host  # noqa: F401  Their import and fork hooks must be installed first.

if TYPE_CHECKING:
    from rowmill.connectors.api import collect as collect
    from rowmill.connectors.api import read as read
    from rowmill.connectors.api import side_by_side as side_by_side
    from rowmill.connectors.api import write as write
    from rowmill.connectors.writer import Writer as Writer
    from rowmill.engine.report import Report as Report
    from rowmill.engine.report import StepReport as StepReport
    from rowmill.errors import BadRowError as BadRowError
    from rowmill.errors import InputError as InputError
    from rowmill.errors import JobError as JobError
    from rowmill.errors import OutputError as OutputError
    from rowmill.errors import RError as RError
    from rowmill.errors import RowmillError as RowmillError
    from rowmill.errors import StateError as StateError
    from rowmill.errors import WorkerError as WorkerError
    from rowmill.feeds.diff import diff as diff
    from rowmill.feeds.history import History as History
    from rowmill.feeds.step import changes as changes
    from rowmill.keys.key_map import KeyMap as KeyMap
    from rowmill.knn.reference import Reference as Reference
    from rowmill.knn.step import nearest as nearest
    from rowmill.mapreduce.pool import MapReduce as MapReduce
    from rowmill.pusher import Pusher as Pusher
    from rowmill.r.step import r_function as r_function
    from rowmill.steps.aggregate import aggregate as aggregate
    from rowmill.steps.functions import map_batches as map_batches
    from rowmill.steps.functions import map_rows as map_rows
    from rowmill.steps.join import join as join
    from rowmill.steps.rows import explode as explode
    from rowmill.steps.rows import hash_columns as hash_columns
    from rowmill.steps.rows import peek as peek
    from rowmill.steps.rows import row_number as row_number
    from rowmill.steps.rows import source_file as source_file
    from rowmill.steps.sort import sort as sort
    from rowmill.steps.stop import stop as stop

_HOMES = {
    "connectors.api": "collect read side_by_side write",
    "connectors.writer": "Writer",
    "engine.report": "Report StepReport",
    "errors": "BadRowError InputError JobError OutputError RError RowmillError StateError WorkerError",
    "feeds.diff": "diff",
    "feeds.history": "History",
    "feeds.step": "changes",
    "keys.key_map": "KeyMap",
    "knn.reference": "Reference",
    "knn.step": "nearest",
    "mapreduce.pool": "MapReduce",
    "pusher": "Pusher",
    "r.step": "r_function",
    "steps.aggregate": "aggregate",
    "steps.functions": "map_batches map_rows",
    "steps.join": "join",
    "steps.rows": "explode hash_columns peek row_number source_file",
    "steps.sort": "sort",
    "steps.stop": "stop",
}
_HOME_OF = {name: home for home, names in _HOMES.items() for name in names.split()}


def __dir__() -> list[str]:
    return [*_HOME_OF, *(name for name in globals() if name.startswith("__"))]


def _load(name: str) -> object:
    if (home := _HOME_OF.get(name)) is None:
        raise AttributeError(f"module 'rowmill' has no attribute {name!r}")
    with host.pause_garbage_collection():
        found = getattr(importlib.import_module(f"rowmill.{home}"), name)
        explained = importlib.import_module("rowmill.arguments").explained
    return globals().setdefault(name, explained(found))


if not TYPE_CHECKING:  # A type checker would take any name for one of the package's.
    __getattr__, __all__ = _load, sorted(_HOME_OF)
