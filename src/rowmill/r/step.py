"""The `r_function` step: its options, and their checks against the columns that reach it."""

import math
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import polars as pl

from rowmill.columns import Columns, Names, as_names
from rowmill.dtypes import parse_type
from rowmill.engine.conform import Conformed
from rowmill.errors import JobError, one_of
from rowmill.protocols import Operator, Run, Step
from rowmill.r.address import Address
from rowmill.r.call import Call, Signature
from rowmill.r.levels import parse_levels
from rowmill.r.sessions import Sessions
from rowmill.r.setup import Action, Saved, Script, actions, define_predict
from rowmill.r.text_types import R_TYPES

DEFAULT_TIMEOUT = 600.0
# The names that `read` has for R's types.
_READ_NAMES = {"text": "character", "str": "character", "int": "integer", "float": "numeric", "bool": "logical"}
_READ_NAMES |= {"string": "character", "int64": "integer64", "date": "Date", "datetime": "POSIXct"}


def r_function(
    name: str | None = None,
    source: Script | Sequence[Script] | None = None,
    load: Saved | Sequence[Saved] | Mapping[str, Saved] | None = None,
    assign: Mapping[str, Any] | None = None,
    per_row: bool = False,
    returns: str | type | pl.DataType | Mapping[str, Any] | None = None,
    server: str | None = None,
    *,
    columns: Names | None = None,
    types: Mapping[str, Any] | None = None,
    levels: Mapping[str, Sequence[str | int | float]] | None = None,
    verify: bool = True,
    timeout: float | None = DEFAULT_TIMEOUT,
) -> Step:
    """A step that calls an R function on each batch, as a data frame.

    A vector that it returns becomes the column `name`, and a data frame adds its columns. `source`, `load` and `assign`
    are read now, and applied in that order in each R process.

    Args:
        name: The function, or package::function. By default, `predict` on the one model of `load`, with the values
            of `assign` as further arguments.
        source: R code or a file of it, or a list of these.
        load: An RData or .rds file or its bytes, or a list of these. model.rds is bound as `model`, and so are the
            bytes of an .rds file. A dict gives other names.
        assign: Python values to bind in R, by name. They may be nested.
        per_row: Call the function on each record, as a named list. A named list that it returns adds its fields.
        returns: The type of the vector, or a type for each column that the function sets. By default, those of its
            first results.
        server: An Rserve that is already running: host:port, rserve://user:password@host:port or a socket's path. By
            default, each push starts its own.
        columns: The columns that R gets. By default, all.
        types: The R type of some columns: numeric, integer, integer64, logical, character, factor, ordered, Date or
            POSIXct. The columns themselves stay as they are. By default, text from a file is typed by its first rows.
        levels: The factor levels of some columns, in the order of the training data, for a model that does not record
            them. A row with any other value is a bad row.
        verify: Score samples again in other partitions, and refuse a function whose results depend on the batch.
            False is for a function that draws random numbers, reads the clock or has side effects.
        timeout: The most seconds that one call may take, or None for no limit.
    """
    setup = actions(source, load, assign)
    if name is None:
        if load is None or per_row:
            raise JobError(
                "r_function needs the name of an R function (--function), or a model in load= (--load) to call "
                "predict on whole batches."
            )
        name = "predict"
        setup += (define_predict(list(assign or ())),)
    if not isinstance(name, str) or not name or not name.isprintable():
        raise JobError(f"r_function needs the name of an R function, not {name!r}.")
    if timeout is not None and not (isinstance(timeout, int | float) and 0 < timeout < math.inf):
        raise JobError(f"timeout is a number of seconds above 0, not {timeout!r}.")
    if types is not None and not isinstance(types, Mapping):
        raise JobError('types= maps column names to R types, as in types={"kind": "factor"}.')
    if returns is not None and not isinstance(returns, Mapping):
        returns = {_column_of(name): returns}
    return RFunction(
        name,
        setup,
        bool(per_row),
        None if returns is None else {column: parse_type(wanted) for column, wanted in returns.items()},
        None if server is None else Address.parse(str(server)),
        as_names(columns),
        {column: _r_type(wanted) for column, wanted in (types or {}).items()},
        timeout,
        parse_levels(levels),
        bool(verify),
    )


def _column_of(function: str) -> str:
    return function.rpartition("::")[2]


def _r_type(wanted: Any) -> str:
    name = str(getattr(wanted, "__name__", wanted))
    name = _READ_NAMES.get(name.lower(), name)
    one_of("R type", name, R_TYPES)
    return name


def _resolve_levels(
    declared: Mapping[str, Sequence[str]], types: Mapping[str, str], columns: Columns
) -> dict[str, Sequence[str]]:
    """Checks `levels=` against `types=`, and adds the levels of Enum columns that have the type factor or ordered."""
    levels = dict(declared)
    for column in levels:
        if columns.schema[column].is_nested() or types.get(column, "factor") not in ("factor", "ordered"):
            actual_type = types.get(column, columns.schema[column])
            raise JobError(f"levels= makes column {column!r} a factor, so its type cannot be {actual_type}.")
    for column, r_type in types.items():
        dtype = columns.schema[column]
        if r_type in ("factor", "ordered") and isinstance(dtype, pl.Enum):
            levels.setdefault(column, dtype.categories.to_list())
        if r_type == "ordered" and column not in levels:
            raise JobError(f"Column {column!r} has the type ordered, so it needs its order in levels= (--levels).")
    return levels


@dataclass(frozen=True)
class RFunction(Step):
    name: str
    setup: tuple[Action, ...]
    per_row: bool
    returns: Mapping[str, pl.DataType] | None
    server: Address | None
    columns: tuple[str, ...]
    types: Mapping[str, str]
    timeout: float | None = field(compare=False)
    levels: tuple[tuple[str, tuple[str, ...]], ...] = ()
    verify: bool = field(default=True, compare=False)

    def __str__(self) -> str:
        return f"r_function({self.name})"

    def open(self, columns: Columns, run: Run) -> Sequence[Operator]:
        given = tuple(columns.find_all(self.columns) or columns.schema)
        types = {columns.find(column): r_type for column, r_type in self.types.items()}
        levels = _resolve_levels({columns.find(column): labels for column, labels in self.levels}, types, columns)
        signature = Signature(
            _column_of(self.name), self.per_row, given, types, levels, self.returns, run.keeps_rejects
        )
        sessions = Sessions(self.name, self.setup, self.server, self.timeout, run.parallel or run.workers, run.notice)
        run.on_stop(sessions.interrupt)
        # The workers' R starts while the driver's does, and a fault of the job itself is reported from the driver's.
        with ThreadPoolExecutor(1) as beside:
            run.enter(sessions)
            starting = beside.submit(cluster.on_each, Sessions.start, sessions) if (cluster := run.cluster) else None
            call = Call(signature, columns, sessions, run, verify=self.verify and not self.per_row)
        if starting:
            starting.result()
        if call.unknown:
            run.preview(call.preview)
        if self.returns is None:
            return [call]
        schema = pl.Schema({**columns.schema, **self.returns})
        return [Conformed(call, schema, declared=schema)]
