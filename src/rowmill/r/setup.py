"""What `source=`, `load=` and `assign=` do in each R process, read into memory so that it travels with the job."""

import hashlib
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import polars as pl

from rowmill.errors import JobError, first_line
from rowmill.protocols import RowFailure
from rowmill.r import to_r, wire

Script = str | os.PathLike[str]
Saved = str | os.PathLike[str] | bytes
# Rserve takes 256 MB in one message unless it is set up otherwise.
_CHUNK_BYTES = 16 << 20
_LOOKS_LIKE_CODE = re.compile(r"[\n(=]|<-")


@dataclass(frozen=True)
class Action:
    """A call of one of runtime.R's functions."""

    what: str
    function: str
    arguments: bytes = field(repr=False)

    @property
    def fingerprint(self) -> str:
        return f"{self.function} {hashlib.sha256(self.arguments).hexdigest()}"


def actions(source: Any, load: Any, assign: Mapping[str, Any] | None) -> tuple[Action, ...]:
    if assign is not None and not isinstance(assign, Mapping):
        raise JobError('assign= maps R names to values, as in assign={"cutoff": 0.5}.')
    saved = load.items() if isinstance(load, Mapping) else [(None, one) for one in _several(load)]
    return (
        *map(_run_script, _several(source)),
        *(action for name, one in saved for action in _load(name, one)),
        *(_assign(name, value) for name, value in (assign or {}).items()),
    )


def define_predict(argument_names: Sequence[str]) -> Action:
    """Makes `predict` on the loaded model the function, with the assigned values `argument_names` as arguments."""
    return _action("finding the model", "define_predict", to_r.names(list(argument_names)))


def _several(given: Any) -> Sequence[Any]:
    return () if given is None else given if isinstance(given, list | tuple) else [given]


def _action(what: str, function: str, *arguments: wire.Encoded) -> Action:
    return Action(what, function, b"".join(wire.group(*arguments)))


def _run_script(script: Script) -> Action:
    if not isinstance(script, str | os.PathLike):
        raise JobError(f"source= is a file of R code or the code itself, not {type(script).__name__}.")
    name, code = "source=", str(script)
    if _is_file_name(script):
        name = os.fspath(script)
        try:
            code = _read(script).decode("utf-8-sig")
        except UnicodeDecodeError:
            raise JobError(f"{name} is not UTF-8 text. Save it as UTF-8; if it is saved data, use load=.") from None
    if "\0" in code:
        raise JobError(f"{name} is not R code, since it holds a zero byte. For saved data, use load=.")
    return _action(f"running {name}", "run_code", wire.texts(re.sub("\r\n?", "\n", code)), _name(name))


def _is_file_name(script: Script) -> bool:
    if not isinstance(script, str) or not _LOOKS_LIKE_CODE.search(script):
        return True
    return "\n" not in script and (script.lower().endswith(".r") or os.path.isfile(script))  # noqa: PTH113


def _load(name: str | None, saved: Saved) -> Iterator[Action]:
    if not isinstance(saved, str | os.PathLike | bytes):
        raise JobError(f"load= is an RData or .rds file or its bytes, not {type(saved).__name__}.")
    if isinstance(saved, bytes):
        what, data, name = "loading the bytes of load=", saved, name or "model"
    else:
        what, data, name = f"loading {os.fspath(saved)}", _read(saved), name or Path(saved).stem
    for start in range(0, max(len(data), 1), _CHUNK_BYTES):
        yield _action(what, "receive_bytes", wire.raw(memoryview(data)[start : start + _CHUNK_BYTES]))
    yield _action(what, "load_received", _name(name))


def _assign(name: str, value: Any) -> Action:
    try:
        return _action(f"assigning {name!r}", "assign_value", _name(name), to_r.pack_value(value, name))
    except (RowFailure, TypeError, ValueError, OverflowError, pl.exceptions.PolarsError) as error:
        cause = first_line(error).removeprefix(f"column {name!r} ").partition(". Give r_function")[0]
        raise JobError(f"assign= cannot give {name!r} to R: {cause.rstrip('.')}.") from None


def _name(name: str) -> wire.Encoded:
    if not isinstance(name, str) or not name or "\0" in name:
        raise JobError(f"{name!r} cannot be a name in R.")
    return wire.texts(name.encode(errors="replace").decode())


def _read(path: Script) -> bytes:
    try:
        return Path(path).expanduser().read_bytes()
    except (OSError, ValueError) as error:
        raise JobError(f"Cannot read {os.fspath(path)}: {getattr(error, 'strerror', error)}.") from None
