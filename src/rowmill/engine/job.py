"""A job, and the way that it is pushed, as frozen data."""

import math
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rowmill.allocators import memory_cap
from rowmill.errors import JobError, at_least, one_of
from rowmill.jit import POLICIES, POLICY, POLICY_VARIABLE
from rowmill.protocols import Condition, Output, Placed, Source, Step
from rowmill.storage.journal import Ask

# Spilling starts earlier under a cap.
MEMORY_MB = min(768, (memory_cap() or 1 << 40) // 5 >> 20)
COMMIT_SECONDS = 2.0


@dataclass(frozen=True)
class Rule:
    """Steps for the rows that meet a condition, or for all rows."""

    condition: Condition | None
    steps: tuple[Step, ...]


@dataclass(frozen=True)
class Job:
    label: str | None = None
    limit: int | None = None
    sample: float | None = None
    seed: int = 0
    rejects: Output | None = None
    batch_rows: int | None = None
    parallel: int | None = None
    rules: tuple[Rule, ...] = ()
    # An int is a number of rows, and a float a fraction of the records.
    max_rejects: int | float | None = None

    def __post_init__(self) -> None:
        at_least("seed", self.seed, 0)
        if self.limit is not None:
            at_least("limit", self.limit, 0)
        if self.batch_rows is not None:
            at_least("batch_rows", self.batch_rows, 1)
        if self.parallel is not None:
            at_least("parallel", self.parallel, 1)
        if self.sample is not None and not (isinstance(self.sample, int | float) and 0 < self.sample <= 1):
            raise JobError(f"sample is the share of rows to take, above 0 and at most 1, not {self.sample!r}.")
        if isinstance(self.max_rejects, float) and not 0 <= self.max_rejects <= 1:
            raise JobError(f"max_rejects is an integer count or a fraction from 0 to 1, not {self.max_rejects!r}.")
        if self.max_rejects is not None and not isinstance(self.max_rejects, float):
            at_least("max_rejects", self.max_rejects, 0)
        if self.max_rejects is not None and self.rejects is None:
            raise JobError("max_rejects needs rejects= (--rejects). Without it, the first bad row ends the push.")

    @property
    def partial(self) -> bool:
        return self.limit is not None or self.sample is not None

    def steps(self) -> Iterator[Placed]:
        position = 0
        for rule in self.rules:
            for step in (rule.condition, *rule.steps) if rule.condition else rule.steps:
                yield Placed(step, position, guarded=rule.condition is not None and step is not rule.condition)
                position += 1

    def __str__(self) -> str:
        """The steps in order, with those under a condition indented."""
        names = ("limit", "sample", "parallel", "batch_rows", "max_rejects")
        settings = [f"{name} {value}" for name in names if (value := getattr(self, name)) is not None]
        settings += [f"rejects to {self.rejects.name}"] if self.rejects else []
        lines, steps = (
            [(self.label or "Pusher") + (f" ({', '.join(settings)})" if settings else "")],
            list(self.steps()),
        )
        for placed in steps:
            remark = placed.step.remark(placed.position, steps, self.rejects is not None)
            lines.append(
                f"{placed.position + 1:3}. {'    ' * placed.guarded}{placed.step}{f'  [{remark}]' if remark else ''}"
            )
        return "\n".join(lines)

    def states(self) -> list[Path]:
        return [
            folder for step in (*(placed.step for placed in self.steps()), *self.outputs()) for folder in step.states
        ]

    def outputs(self) -> list[Output]:
        written = [output for placed in self.steps() for output in placed.step.outputs]
        return [*written, self.rejects] if self.rejects else written

    def list_sources(self) -> list[Source]:
        """Return the inputs that steps read by themselves."""
        return [source for placed in self.steps() for source in placed.step.sources]

    def create_commit_query(self) -> Ask | None:
        """Return the function that asks the job's transactional output about a commit that a crash left in doubt."""
        stores = {output.store.name: output.store for output in self.outputs() if output.store}
        if len(stores) > 1:
            first, second, *_ = stores
            raise JobError(
                f"A job can commit to only one database or broker, and this one writes to {first} and {second}."
            )
        if not stores:
            return None
        return lambda mark: stores[mark.store].has_committed(mark) if mark.store in stores else None


@dataclass(frozen=True)
class PushOptions:
    dry_run: bool = False
    workers: int | None = None
    progress: bool = False
    memory_mb: int = MEMORY_MB
    checkpoint: Path | None = None
    commit_seconds: float = COMMIT_SECONDS
    until: threading.Event | None = None
    cluster: Any = None
    delivery: str | None = None
    force: bool = False
    full_refresh: bool = False
    on_repeat: str = "error"

    def __post_init__(self) -> None:
        one_of(POLICY_VARIABLE, POLICY, POLICIES)
        one_of("on_repeat", self.on_repeat, ["error", "skip"])
        if self.delivery is not None and not (self.delivery.strip() and self.delivery.isprintable()):
            raise JobError(f'delivery must be printable text, such as "2026-08-22", not {self.delivery!r}.')
        at_least("memory_mb", self.memory_mb, 1)
        if not (isinstance(self.commit_seconds, int | float) and 0 <= self.commit_seconds < math.inf):
            raise JobError(f"commit_seconds is a number of seconds, 0 or more, not {self.commit_seconds!r}.")
