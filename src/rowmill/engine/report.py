"""What a push did."""

import math
import os
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Self, cast

import numpy as np
import polars as pl
from numpy.typing import NDArray

from rowmill.errors import escape_control_characters
from rowmill.protocols import Condition, Output, Placed
from rowmill.storage.disk import writing

FIRST_REJECTS = 20
_LONGEST_TEXT = 500
# A bin holds the numbers that agree in sign, exponent and the first four bits of the fraction.
BIN_SHIFT = 48


def bins(values: NDArray[np.float64]) -> dict[float, int]:
    """A histogram for `Outlet.break_down`. Each key is the end of its bin that is nearer to 0.

    The bins are fixed, 16 for each doubling, so histograms add up exactly however the values were batched.
    """
    counts = np.bincount((np.asarray(values, np.float64).view(np.uint64) >> BIN_SHIFT).view(np.int64), minlength=1)
    used = np.flatnonzero(counts)
    found: dict[float, int] = {}
    for edge, count in zip((used << BIN_SHIFT).view(np.float64).tolist(), counts[used].tolist(), strict=True):
        if math.isfinite(edge):
            found[edge + 0.0] = found.get(edge, 0) + count  # -0.0 is 0.
    return found


def occurrences(lists: pl.Series) -> dict[str, int]:
    """How often each name is in these lists, for `Outlet.break_down`."""
    return dict(lists.explode().drop_nulls().value_counts().iter_rows())


@dataclass
class StepReport:
    """What one step or condition did.

    Attributes:
        name: The step, as `print(job)` shows it.
        rows_in: The rows that it saw.
        rows_out: The rows that it gave or, for a condition, that met it.
        rejects: The rows that it failed on.
        seconds: Summed over workers, so the steps' times can add up to more than the push's.
        counts: The step's own figures, such as the new, changed, same and deleted rows of `changes`.
        breakdowns: Under each title, counts by name or by histogram bin. A bin's key is its end nearer to 0.
        role: "condition", "stop", "output" or "step".
        guarded: Whether it sees only the rows that met the condition above it.
        outputs: The names of the outputs that it writes to.
    """

    name: str
    rows_in: int = 0
    rows_out: int = 0
    rejects: int = 0
    seconds: float = 0.0
    counts: Counter[str] = field(default_factory=Counter)
    breakdowns: dict[str, Counter[Any]] = field(default_factory=dict)
    role: str = "step"
    guarded: bool = False
    outputs: tuple[str, ...] = ()

    @classmethod
    def of(cls, placed: Placed) -> Self:
        step = placed.step
        roles = {"condition": isinstance(step, Condition), "stop": step.stops, "output": isinstance(step, Output)}
        role = next((role for role, has in roles.items() if has), "step")
        return cls(str(step), role=role, guarded=placed.guarded, outputs=tuple(one.name for one in step.outputs))

    def break_down(self, title: str, rows: Mapping[Any, int]) -> None:
        if rows:
            self.breakdowns.setdefault(title, Counter()).update(rows)

    def add(self, other: StepReport) -> None:
        self.rows_in += other.rows_in
        self.rows_out += other.rows_out
        self.rejects += other.rejects
        self.seconds += other.seconds
        self.counts.update(other.counts)
        for title, rows in other.breakdowns.items():
            self.break_down(title, rows)


@dataclass
class Report:
    """What a push did. It prints as a summary, and a notebook shows it as a page.

    Attributes:
        label: The job's label.
        steps: A `StepReport` for each step and condition, in order.
        rows: The records taken from the inputs, bad ones included.
        rejects: The bad rows.
        outputs: The rows written, by output.
        notices: What the push had to say.
        seconds: How long it took.
        read_seconds: The time spent in parsing the inputs, summed over workers.
        dry_run: Whether it was a dry run.
        already_applied: Whether the push repeated a delivery, so that it added nothing to any output or state.
        delivery: The delivery's id, if the job has a state or an output that remembers deliveries.
        version: The version that the delivery has in the state of `changes`.
        commits: How many times a stream committed.
        inputs: The names of the files, tables and topics that were read.
        first_rejects: The first 20 rows of the rejects, as dicts, with long values cut short.
        driver_bytes: On a cluster, the bytes that the driver sent to the workers and got back from them.
    """

    label: str | None
    steps: list[StepReport]
    rows: int = 0
    rejects: int = 0
    outputs: dict[str, int] = field(default_factory=dict)
    notices: list[str] = field(default_factory=list)
    seconds: float = 0.0
    dry_run: bool = False
    already_applied: bool = False
    commits: int = 0
    inputs: list[str] = field(default_factory=list)
    first_rejects: list[dict[str, Any]] = field(default_factory=list)
    driver_bytes: int = 0
    read_seconds: float = 0.0
    delivery: str | None = None
    version: int | None = None

    def add_tally(self, position: int, tally: StepReport) -> None:
        if position < 0:
            self.read_seconds += tally.seconds
        else:
            self.steps[position].add(tally)

    @contextmanager
    def timing(self, output: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        # Steps that share an output share its sink too, so the first stands for all.
        if writer := next((step for step in self.steps if step.role == "output" and output in step.outputs), None):
            writer.seconds += time.perf_counter() - start

    def add_rejects(self, rows: pl.DataFrame) -> None:
        self.rejects += rows.height
        for row in rows.head(FIRST_REJECTS - len(self.first_rejects)).iter_rows(named=True):
            self.first_rejects.append({name: _cut(value) for name, value in row.items()})

    def to_dict(self) -> dict[str, Any]:
        """Every field as plain data, which `json.dumps` takes."""
        return cast(dict[str, Any], _plain(self))

    def to_html(self, path: str | os.PathLike[str] | None = None) -> str:
        """The report as one page that needs no script and no network.

        Args:
            path: A file to save it in as well.
        """
        from rowmill.engine.page.render import page

        html = page(self)
        if path is not None:
            save(Path(path).expanduser(), html)
        return html

    def describe_delivery(self) -> str | None:
        """One sentence with the delivery's id and version, and whether the push was a repeat."""
        subject = f"Delivery {self.delivery}" if self.delivery else "This delivery"
        if self.already_applied:
            version = f" as version {self.version}" if self.version else ""
            return f"{subject} was already applied{version}, so nothing was added twice."
        return f"{subject} {'would be' if self.dry_run else 'is'} version {self.version}." if self.version else None

    def _repr_html_(self) -> str:
        from rowmill.engine.page.render import fragment

        return str(fragment(self))

    def __str__(self) -> str:
        label = self.label or "rowmill"
        ending = " (dry run: nothing was committed)" if self.dry_run else ""
        lines = [f"{label}: {self.rows:,} rows read, {self.rejects:,} rejected, {self.seconds:.2f} s{ending}"]
        if description := self.describe_delivery():
            lines.append(f"  {description}")
        names = [step.name if len(step.name) <= 48 else step.name[:45] + "..." for step in self.steps]
        for name, step in zip(names, self.steps, strict=True):
            counts = {"rejected": step.rejects, **step.counts} if step.rejects else step.counts
            details = ", ".join(f"{count:,} {what}" for what, count in counts.items())
            flow = f"{step.rows_in:>11,} in {step.rows_out:>11,} out {step.seconds:6.2f} s"
            lines.append(f"  {name:{max(map(len, names))}} {flow}  {details}".rstrip())
        return escape_control_characters("\n".join(lines))


def save(path: Path, text: str) -> None:
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")


def _plain(value: Any) -> Any:
    if isinstance(value, Report | StepReport):
        return {one.name: _plain(getattr(value, one.name)) for one in fields(value)}
    if isinstance(value, Mapping):
        # The order in which a counter met its keys depends on the batches.
        keys = sorted(value) if isinstance(value, Counter) else value
        return {key: _plain(value[key]) for key in keys}
    return list(map(_plain, value)) if isinstance(value, list | tuple) else value


def _cut(value: Any) -> Any:
    return value[:_LONGEST_TEXT] + "..." if isinstance(value, str) and len(value) > _LONGEST_TEXT else value
