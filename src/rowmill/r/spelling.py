"""The names under which R gets the columns."""

import re
from collections.abc import Sequence
from typing import Any

from rowmill.columns import match_name
from rowmill.errors import choices
from rowmill.r.from_r import text_of


class Spelling:
    """A column that the function or a model spells in another letter case, or as `read.csv` does, reaches R so."""

    def __init__(self, given: Sequence[str], names_used: list[Any]) -> None:
        read, predictors, (code,) = (text_of(names).drop_nulls().to_list() for names in names_used)
        self._in_r: dict[str, str] = {}
        as_read = {_syntactic(column): column for column in reversed(given)}
        for name in (*read, *predictors):
            column = match_name(name, given) or as_read.get(name)
            # If anything knows the column by its own name, it has to keep that.
            if column and column not in predictors and not re.search(rf"(?<![\w.]){re.escape(column)}(?![\w.])", code):
                self._in_r.setdefault(column, name)
        self._in_job = {name: column for column, name in self._in_r.items()}
        missing = [name for name in read if self.in_job(name) not in given]
        # For the end of an error. R reads a missing column as NULL, and fails later in some other way.
        self.advice = (
            f". The function reads the column {missing[0]!r}, which it does not get. {choices(missing[0], given)}"
            if missing
            else ""
        )

    def in_r(self, column: str) -> str:
        return self._in_r.get(column, column)

    def in_job(self, name: str) -> str:
        return self._in_job.get(name, name)


def _syntactic(name: str) -> str:
    """What R's `make.names` makes of a name, reserved words aside."""
    return re.sub(r"[^\w.]", ".", name if re.match(r"[^\W\d_]|\.(?!\d)", name) else f"X{name}")
