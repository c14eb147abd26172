"""The exceptions that rowmill raises. Each message says what was found and what to do."""

import difflib
import logging
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from rowmill.host import try_use_polars

# What pandas, Polars, scikit-learn and SQL call rowmill's options.
_SYNONYMS = {
    "sep": ("delimiter", "separator"),
    "types": ("dtype", "dtypes", "schema", "schema_overrides"),
    "null": ("na_values", "null_values"),
    "skip": ("skiprows", "skip_rows"),
    "header": ("has_header", "include_header"),
    "limit": ("nrows", "n_rows", "head"),
    "descending": ("reverse", "ascending"),
    "k": ("n_neighbors", "neighbors", "neighbours"),
    "workers": ("n_jobs", "jobs", "threads"),
    "only_if": ("where", "filter", "if", "when"),
    "write": ("output",),
}
# C0 and C1 controls other than tab and line feed, and the characters that reorder bidirectional text.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def escape_control_characters(text: str) -> str:
    """Makes text that quotes data safe for a terminal, with Python's escape sequences."""
    return _CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text)


def log_notice(message: str) -> None:
    logging.getLogger("rowmill").warning(escape_control_characters(message))


class RowmillError(Exception):
    """The base of every error that rowmill reports."""

    def __str__(self) -> str:
        return escape_control_characters(super().__str__())


class JobError(RowmillError, ValueError):
    """The job cannot run as described: a missing column, a wrong type or a bad option."""


class MissingColumnError(JobError):
    def __init__(self, message: str, column: str = "") -> None:
        super().__init__(message)
        self.column = column


class InputError(RowmillError):
    """An input cannot be read, or is not a valid delivery."""


class BadRowError(InputError):
    """A record could not be parsed, or a step failed on it."""

    def __init__(self, message: str, file: str = "", record: int = 0) -> None:
        super().__init__(message)
        self.file = file
        self.record = record


class OutputError(RowmillError):
    """An output or a state could not be written."""


class StateError(RowmillError):
    """Stored data is in use, damaged or of an unknown format."""


class WorkerError(RowmillError):
    """A worker process could not do its work."""


class WorkerDiedError(WorkerError):
    """A task ended its worker process each time that it was tried."""


class RError(RowmillError):
    """R could not be started or reached, it ended or hung, or a function gave a result that fits no row."""


class MissingExtraError(JobError):
    """A feature's optional dependency is not installed."""


@contextmanager
def needs_extra(extra: str, feature: str) -> Iterator[None]:
    """Goes around the import of an optional dependency, as in `with needs_extra("kafka", "A topic"):`."""
    try:
        yield
    except ModuleNotFoundError as error:
        # rowmill is not on PyPI, so a command with its name could install a stranger's package.
        advice = f'In rowmill\'s folder, run: pip install ".[{extra}]"'
        if packages := _packages_of(extra):
            advice += f"\nOr, from any folder: pip install {packages}"
        raise MissingExtraError(f"{feature} needs the extra {extra!r}. {advice}") from error


def require_usable_polars() -> None:
    """Refuses work that would wait forever for Polars' thread pool."""
    if not try_use_polars():
        raise JobError(
            "This process was forked after Polars had started its threads, so a job would hang. Start it with "
            'multiprocessing\'s "spawn" or "forkserver" method, or fork before the first use of rowmill or Polars.'
        )


def _packages_of(extra: str) -> str:
    from importlib.metadata import distributions

    listed = [line.partition(";") for found in distributions(name="rowmill") for line in found.requires or ()]
    return " ".join(dict.fromkeys(f'"{name.strip()}"' for name, _, marker in listed if repr(extra) in marker))


def closest(wanted: str, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    """The known name that was most likely meant, if any is alike."""
    by_letters = {name.casefold(): name for name in known}
    letters = wanted.casefold()
    meant = [name for name in by_letters if letters in _SYNONYMS.get(name, ())]
    meant = meant or difflib.get_close_matches(letters, by_letters, n=1, cutoff=cutoff)
    return by_letters[meant[0]] if meant else None


def choices(wanted: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name: the closest known name, and what there is."""
    names = list(known)
    parts = [part.strip() for part in wanted.split(",")]
    meant = parts if len(parts) > 1 and set(parts) <= set(names) else closest(wanted, names)
    listed = ", ".join(map(repr, names[:30])) + (", ..." if len(names) > 30 else "")
    return (f"Did you mean {meant!r}? " if meant else "") + f"Available: {listed or 'none'}."


def one_of(option: str, value: str, known: Iterable[str]) -> None:
    names = list(known)
    if value not in names:
        raise JobError(f"Unknown {option} {value!r}. {choices(str(value), names)}")


def at_least(option: str, value: object, minimum: int) -> None:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value.__index__() < minimum:
        raise JobError(f"{option} must be a whole number of at least {minimum}, not {value!r}.")


def first_line(error: BaseException) -> str:
    """A library's message without the query plan and hints that follow it."""
    return str(error).strip().partition("\n")[0] or type(error).__name__
