"""How a failure of the user's own function is told."""

import reprlib
import traceback
from pathlib import PurePath
from types import TracebackType

import polars as pl

# A function that calls sys.exit has failed too. Ctrl-C is not its fault.
FUNCTION_ERRORS = (Exception, SystemExit, pl.exceptions.PanicException)
# A function of batches that fails on one row is called again on this many copies, in case it needs several rows.
SINGLE_ROW_COPIES = 8

_brief = reprlib.Repr()
_brief.maxdict = _brief.maxlist = _brief.maxtuple = 30
_brief.maxstring = _brief.maxother = _brief.maxlong = 200


def name_of(function: object) -> str:
    function = getattr(function, "func", function)
    return str(getattr(function, "__name__", type(function).__name__)).strip("<>")


def brief(value: object) -> str:
    text = _brief.repr(value)
    return text if len(text) <= 2000 else text[:2000] + "..."


def users_frames(error: BaseException) -> TracebackType | None:
    """The traceback from the user's function down."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals.get("__name__", "").startswith("rowmill."):
        frames = frames.tb_next
    return frames


def in_one_line(error: BaseException) -> str:
    frames = users_frames(error)
    place = f" (line {frames.tb_lineno} of {PurePath(frames.tb_frame.f_code.co_filename).name})" if frames else ""
    return _headline(error) + place


def in_full(error: BaseException) -> str:
    frames = users_frames(error)
    trace = traceback.format_exception(type(error), error, frames) if frames or error.__cause__ else []
    return f"{_headline(error)}\n{''.join(trace)}"


def _headline(error: BaseException) -> str:
    message = str(error).strip().partition("\n")[0]
    return type(error).__name__ + (f": {message}" if message else "")
