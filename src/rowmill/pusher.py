"""The front door for jobs made of steps."""

import copy
import datetime
import inspect
import numbers
import os
import sys
import threading
from dataclasses import replace
from typing import Any, Self

import polars as pl

from rowmill.connectors.api import PathLike, as_output, as_sources, write
from rowmill.engine.job import COMMIT_SECONDS, MEMORY_MB, Job, PushOptions, Rule
from rowmill.engine.report import Report
from rowmill.engine.run import push
from rowmill.errors import JobError
from rowmill.protocols import Condition, Output, Source, Step
from rowmill.steps.expressions import SetColumns, When
from rowmill.storage.disk import as_folder
lazy from rowmill.keys.key_map import KeyMap

StepLike = Step | pl.Expr | PathLike


class Pusher:
    """An ordered list of steps that rows are pushed through. Each method returns a new Pusher.

    Args:
        label: A name for the progress bar and the report. It also tells apart jobs that add rows to one output.
        limit: Stop after this many records of the whole push.
        sample: Take this share of the records, above 0 and at most 1. The limit counts those taken.
        seed: Chooses the sample. The same seed takes the same records.
        rejects: An output for bad rows. Without one, the first bad row ends the push.
        batch_rows: The most rows in a batch. It changes speed and memory, never the result.
        max_rejects: Commit nothing if more rows are rejected: an integer count, or a fraction such as 0.01.
    """

    def __init__(
        self,
        label: str | None = None,
        limit: int | None = None,
        sample: float | None = None,
        seed: int | None = None,
        rejects: Output | PathLike | None = None,
        batch_rows: int | None = None,
        *,
        max_rejects: int | float | None = None,
    ) -> None:
        rejects_output = None if rejects is None else as_output(rejects)
        self._job = Job(label, limit, sample, seed or 0, rejects_output, batch_rows, max_rejects=max_rejects)

    def always(self, *steps: StepLike) -> Self:
        """Takes every row through these steps. An expression sets a column, and a path is an output."""
        return self._with_rule(None, steps)

    def only_if(self, condition: pl.Expr, *steps: StepLike) -> Self:
        """Takes the rows that meet the condition through these steps. It is tested once, and null counts as false."""
        if not isinstance(condition, pl.Expr):
            raise JobError(f"A condition is a Polars expression, such as pl.col('a') == 'x', not {condition!r}.")
        if not steps:
            raise JobError(
                "only_if takes the steps that it guards. To drop rows, give it rm.stop() and the opposite condition."
            )
        return self._with_rule(When(condition), steps)

    def if_found(self, key_map: KeyMap, *steps: StepLike) -> Self:
        """Takes the rows whose key is in the map through these steps."""
        return self._with_map_rule("if_found", key_map, steps)

    def if_miss(self, key_map: KeyMap, *steps: StepLike) -> Self:
        """Takes the rows whose key is not in the map through these steps."""
        return self._with_map_rule("if_miss", key_map, steps)

    def if_match(self, key_map: KeyMap, *steps: StepLike) -> Self:
        """Takes the rows whose key is in the map with equal values through these steps."""
        return self._with_map_rule("if_match", key_map, steps)

    def if_diff(self, key_map: KeyMap, *steps: StepLike) -> Self:
        """Takes the rows whose key is in the map with other values through these steps."""
        return self._with_map_rule("if_diff", key_map, steps)

    def if_dup(self, key_map: KeyMap, *steps: StepLike) -> Self:
        """Puts every row in the map, and takes those whose key was there already through these steps."""
        return self._with_map_rule("if_dup", key_map, steps)

    def parallel(self, processes: int) -> Self:
        """Runs the job's Python and R functions in this many processes. Row order is kept."""
        return self._with(parallel=processes)

    def push(
        self,
        *inputs: Any,
        delivery: str | int | datetime.date | None = None,
        force: bool = False,
        full_refresh: bool = False,
        on_repeat: str = "error",
        dry_run: bool = False,
        checkpoint: PathLike | None = None,
        cluster: str | Any = None,
        workers: int | None = None,
        memory_mb: int = MEMORY_MB,
        commit_seconds: float = COMMIT_SECONDS,
        until: threading.Event | None = None,
        quiet: bool = False,
    ) -> Report:
        """Runs the inputs one after another, as one delivery, and commits all outputs and state or none.

        Args:
            inputs: Anything that `read` takes, or what it returns.
            delivery: The delivery's id, such as its date. By default, the input files' names and a hash of their
                content. Rows from memory, standard input or a query are a new delivery unless they have an id.
            force: Treat the push as a new delivery, even if it repeats an earlier one.
            full_refresh: `changes` counts no row as same, and a mirror table is made equal to the delivery.
            on_repeat: If an output that rows are added to already has other rows from this delivery, raise an
                "error", or "skip" that output.
            dry_run: Do all the work but commit nothing.
            checkpoint: A folder from which the same job goes on where it stopped. For a topic it holds the position,
                and for files the work done so far.
            cluster: A Dask client, or a scheduler's address, whose workers do the work.
            workers: How many batches are worked on at once. By default, one for each core.
            memory_mb: Beyond about this much memory, sort, join and aggregate spill to temporary files.
            commit_seconds: How often a job with a checkpoint commits.
            until: A followed topic is left when this is set, after a last commit. SIGTERM and Ctrl-C do the same.
            quiet: Show no progress bar and no summary, which otherwise appear if standard error is a terminal.
        """
        sources = as_sources(*inputs)
        if not sources:
            raise JobError("push needs at least one input.")
        shown = not quiet and sys.stderr is not None and sys.stderr.isatty()
        folder = None if checkpoint is None else as_folder(checkpoint, "A checkpoint")
        options = PushOptions(
            dry_run=dry_run,
            workers=workers,
            progress=shown,
            memory_mb=memory_mb,
            checkpoint=folder,
            commit_seconds=commit_seconds,
            until=until,
            cluster=cluster,
            delivery=_format_delivery_id(delivery),
            force=force,
            full_refresh=full_refresh,
            on_repeat=on_repeat,
        )
        report = push(self._job, sources, options)
        if shown:
            print(report, file=sys.stderr)
        return report

    @property
    def outputs(self) -> list[Output]:
        """All that the job writes to, the rejects included."""
        return self._job.outputs()

    def __repr__(self) -> str:
        return str(self._job)

    def _with_map_rule(self, action: str, key_map: KeyMap, steps: tuple[StepLike, ...]) -> Self:
        from rowmill.keys.map_steps import MapCondition

        if not isinstance(key_map, KeyMap):
            raise JobError(f"{action} takes a KeyMap first, not {key_map!r}.")
        return self._with_rule(MapCondition(key_map, action), steps)

    def _with_rule(self, condition: Condition | None, steps: tuple[StepLike, ...]) -> Self:
        return self._with(rules=(*self._job.rules, Rule(condition, tuple(map(_as_step, steps)))))

    def _with(self, **changes: Any) -> Self:
        pusher = copy.copy(self)
        pusher._job = replace(self._job, **changes)
        return pusher


def _format_delivery_id(delivery: object) -> str | None:
    if isinstance(delivery, datetime.date):
        return delivery.isoformat()
    if isinstance(delivery, bool) or not isinstance(delivery, str | numbers.Integral | None):
        raise JobError(f"delivery is text, an integer or a date, not {type(delivery).__name__}.")
    return None if delivery is None else str(delivery)


def _as_step(step: StepLike) -> Step:
    if isinstance(step, pl.Expr):
        return SetColumns(step)
    if isinstance(step, str | os.PathLike):
        return write(step)
    if not isinstance(step, Step):
        found = type(step).__name__
        raise JobError(f"A step is a Polars expression, a path or one of rowmill's steps, not {found}.{_advice(step)}")
    return step


def _advice(given: object) -> str:
    if isinstance(given, Source):
        return " Give an input to push."
    if isinstance(given, list | tuple):
        return " Give the steps one by one, as in always(*steps)."
    if not inspect.isroutine(given):
        return ""
    if (given.__module__ or "").startswith("rowmill"):
        return f" Call it: {given.__name__}(...)."
    return " Wrap a function of your own in rm.map_rows or rm.map_batches."
