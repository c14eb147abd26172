"""The options that decide whether two rows with one key differ. `changes`, `diff` and `History` share them."""

import math
import numbers
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from rowmill.columns import Names, as_names
from rowmill.errors import JobError, one_of

DUPLICATE_MODES = ("error", "first", "last")
SCHEMA_DRIFT_MODES = ("compare", "ignore", "error")


@dataclass(frozen=True)
class ComparisonOptions:
    ignore: tuple[str, ...] = ()
    # The largest absolute difference that is not a change: for every numeric column, or by column name.
    tolerance: float | Mapping[str, float] | None = None
    # One of SCHEMA_DRIFT_MODES.
    schema_drift: str = "compare"

    @classmethod
    def from_arguments(
        cls, ignore: Names | None, tolerance: float | Mapping[str, float] | None, schema_drift: str
    ) -> Self:
        """Validate the arguments of a public function. Raise JobError for an invalid one."""
        one_of("schema_drift", schema_drift, SCHEMA_DRIFT_MODES)
        if isinstance(tolerance, Mapping):
            tolerance = {name: _validate_tolerance(value) for name, value in tolerance.items()}
        elif tolerance is not None:
            tolerance = _validate_tolerance(tolerance)
        return cls(as_names(ignore), tolerance, schema_drift)

    @classmethod
    def from_json(cls, value: Mapping[str, Any]) -> Self:
        return cls.from_arguments(value["ignore"], value["tolerance"], value["schema_drift"])

    def list_names(self) -> set[str]:
        return {*self.ignore, *(self.tolerance if isinstance(self.tolerance, Mapping) else ())}

    def select_names(self, is_kept: Callable[[str], bool]) -> Self:
        """Return the options without the columns for which `is_kept` is false."""
        tolerance = self.tolerance
        if isinstance(tolerance, Mapping):
            tolerance = {name: value for name, value in tolerance.items() if is_kept(name)}
        return replace(self, ignore=tuple(filter(is_kept, self.ignore)), tolerance=tolerance)

    def to_json(self) -> dict[str, Any]:
        return {"ignore": list(self.ignore), "tolerance": self.tolerance, "schema_drift": self.schema_drift}


def _validate_tolerance(value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 <= float(value) < math.inf:
        raise JobError(
            f'tolerance must be a number of at least 0, or one for each column, as in {{"price": 0.01}}, not {value!r}.'
        )
    return float(value)
