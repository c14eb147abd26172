"""A digest of a job's description. It is no part of a delivery's id.

A checkpoint is valid only for the job that saved it, and format version 1 recorded its deliveries under this digest.
The encoding is therefore frozen: a field that was added since then counts only if it differs from its default.
"""

import dataclasses
import functools
import hashlib
import os
import types
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import polars as pl

from rowmill.connectors.side_by_side import SideBySide
from rowmill.engine.function_identity import describe_function
from rowmill.engine.job import Job
from rowmill.errors import JobError, first_line
from rowmill.protocols import Output, Source
from rowmill.storage.disk import version_of

# The fields in format version 1 of the descriptions that have optional fields.
_FORMAT_1_FIELDS = {
    "Changes": "state key ignore deleted old duplicates max_deleted mode",
    "FileFormat": "name compression header sep sheet layout",
    "FileOutput": "path format columns",
    "FileSource": "pattern options store",
    "HBaseOutput": "address key columns unstored deletes",
    "Join": "other on right_on how suffix",
    "MapCondition": "map action amount prefix",
    "MapStep": "map action amount prefix",
    "Nearest": "reference on request by exclude_self columns nest drop_on",
    "RFunction": "name setup per_row returns server columns types",
    "ReadOptions": "format sep header names types encoding skip null quote ragged totals decimal_comma thousands "
    "date_format match sheet layout table query follow metadata group start",
    "TableOutput": "database table mode key columns",
    "TopicOutput": "address values key sep columns deletes",
}


def compute_job_digest(value: object) -> str:
    return hashlib.sha256(_describe(value).encode(errors="backslashreplace")).hexdigest()


def compute_legacy_delivery_id(job: Job, sources: Sequence[Source]) -> str | None:
    """Return the id that format version 1 gave this push, or None if an input is not a file or an object."""
    joined = [source for placed in job.steps() for source in placed.step.sources if _list_statuses(source)]
    inputs = [(_list_statuses(source), getattr(source, "options", None)) for source in (*sources, *joined)]
    if any(statuses is None for statuses, _ in inputs):
        return None
    with suppress(JobError):  # That version could not identify such a job either.
        return compute_job_digest([job.rules, job.rejects, job.limit, job.sample, job.seed, inputs])
    return None


def _list_statuses(source: Source) -> list[object] | None:
    if isinstance(source, SideBySide):
        sides = [_list_statuses(side) for side in source.sources]
        return None if None in sides else [status for side in sides for status in side or ()]
    if source.files is not None:
        return [version_of(path) for path in source.files]
    parts = source.list_parts()
    return None if parts is None else [(part.location, part.size, part.hash_content()) for part in parts]


def _describe(value: object) -> str:
    """Return text that is the same for an equal value in another process."""
    if isinstance(value, pl.Expr):
        try:
            return str(value.meta.serialize(format="json"))
        except pl.exceptions.ComputeError as error:
            raise JobError(
                f"A checkpoint identifies this job by its pickled expressions, and {value} cannot be pickled "
                f"({first_line(error)}). Call its function with rm.map_rows or rm.map_batches."
            ) from error
    if isinstance(value, pl.DataFrame):
        return _describe([value.schema, hashlib.sha256(value.hash_rows().to_numpy().data).hexdigest()])
    if isinstance(fingerprint := getattr(value, "fingerprint", None), str | bytes):
        return repr(fingerprint)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return f"{type(value).__name__}{_describe(_select_fields(value))}"
    if isinstance(value, Mapping):
        return _describe(list(value.items()))
    if isinstance(value, list | tuple):
        return f"[{','.join(map(_describe, value))}]"
    if isinstance(value, set | frozenset):
        return str(sorted(map(_describe, value)))
    if isinstance(value, os.PathLike):
        return str(os.path.realpath(value))
    if isinstance(value, functools.partial | types.FunctionType | types.MethodType):
        return describe_function(value)
    # The default repr holds an address.
    return type(value).__qualname__ if " at 0x" in repr(value) and not isinstance(value, str) else repr(value)


def _select_fields(description: Any) -> dict[str, object]:
    original_names = _FORMAT_1_FIELDS.get(type(description).__name__, "").split()
    selected = {}
    for field in dataclasses.fields(description):
        value = getattr(description, field.name)
        default = field.default_factory() if callable(field.default_factory) else field.default
        if field.compare and (not original_names or field.name in original_names or value != default):
            selected[field.name] = value
    if isinstance(description, Output) and description.file:
        selected["path"] = description.target
    return selected
