"""Identifies the delivery of a push from its inputs, and refuses inputs that change while they are read."""

import functools
import os
import secrets
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from rowmill.engine.job import Job, PushOptions
from rowmill.errors import InputError
from rowmill.protocols import InputPart, Source
from rowmill.storage.delivery import Delivery, compute_digest
lazy from rowmill.engine.job_digest import compute_legacy_delivery_id

_MAX_NAMES_IN_ID = 3
_DIGEST_LENGTH_IN_ID = 16


def identify_delivery(
    job: Job, sources: Sequence[Source], options: PushOptions, notice: Callable[[str], None]
) -> Delivery:
    """Return the push's delivery. The inputs are hashed only if a state, an output or a checkpoint needs it."""
    delivery = Delivery(
        options.delivery or f"rows@{secrets.token_hex(_DIGEST_LENGTH_IN_ID // 2)}",
        is_named=options.delivery is not None,
        label=job.label,
        force=options.force,
        full_refresh=options.full_refresh,
        skips_ambiguous=options.on_repeat == "skip",
        compute_legacy_id=functools.cache(lambda: compute_legacy_delivery_id(job, sources)),
        is_legacy_id_unstable=any(placed.step.calls_python for placed in job.steps()),
        notice=notice,
    )
    steps = [*(placed.step for placed in job.steps()), *job.outputs()]
    if not (options.checkpoint or any(step.needs_delivery for step in steps)):
        return delivery
    parts = list_input_parts(sources)
    if parts is None:
        return delivery
    contents = hash_input_parts(parts)
    selection = (job.limit, job.sample, job.seed if job.sample else None)
    delivery.content = compute_digest(*contents)
    delivery.file_keys = [
        compute_digest(part.name, content, *selection) for part, content in zip(parts, contents, strict=True)
    ]
    delivery.modified_ns = max((part.modified_ns for part in parts if part.modified_ns is not None), default=None)
    if not delivery.is_named:
        digest = compute_digest(*sorted(delivery.file_keys))
        delivery.id = f"{_join_names(parts)}@{digest[:_DIGEST_LENGTH_IN_ID]}"
    return delivery


def list_input_parts(sources: Sequence[Source]) -> list[InputPart] | None:
    """Return the parts of all sources, or None if one of them cannot be identified."""
    parts: list[InputPart] = []
    for source in sources:
        source_parts = source.list_parts()
        if source_parts is None:
            return None
        parts += source_parts
    return parts


def hash_input_parts(parts: Sequence[InputPart]) -> list[str]:
    """Return a digest of each part's content and selection."""
    return [compute_digest(part.hash_content(), part.selection) for part in parts]


def _join_names(parts: Sequence[InputPart]) -> str:
    names = sorted(os.fsencode(part.name).decode(errors="backslashreplace") for part in parts)
    return ",".join(names) if len(names) <= _MAX_NAMES_IN_ID else f"{names[0]}+{len(names) - 1}"


class InputGuard:
    """Records the status of the input files before they are read. An object store checks its objects by itself."""

    def __init__(self, sources: Iterable[Source]) -> None:
        paths = [path for source in sources if not source.reads_snapshot for path in source.files or ()]
        self._statuses = {path: _read_status(path) for path in paths}

    def require_unchanged(self) -> None:
        for path, status in self._statuses.items():
            if _read_status(path) != status:
                raise InputError(
                    f"{path} changed while it was read, so nothing was committed. Run the job again once the file is "
                    "complete."
                )


def _read_status(path: Path) -> tuple[int, ...] | None:
    """The change time is included because, unlike the modification time, no program can set it back."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
