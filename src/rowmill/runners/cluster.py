"""The way to a cluster. Dask is imported only when one is asked for."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from rowmill.errors import log_notice, needs_extra
from rowmill.protocols import Run

if TYPE_CHECKING:
    from rowmill.runners.dask.runner import DaskCluster


def connect(cluster: object, run: Run | None = None) -> DaskCluster:
    """Checks the workers of a Dask client, a Dask cluster or a scheduler's address. Use it as a context manager."""
    with needs_extra("cluster", "cluster= (--cluster)"):
        import distributed  # noqa: F401
    from rowmill.runners.dask.runner import DaskCluster

    return DaskCluster(cluster, run, run.notice if run else log_notice)


@dataclass(frozen=True)
class Rebuilt:
    """Its pickle loads as what the function returns."""

    function: Callable[..., object]
    arguments: tuple[Any, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        return self.function, self.arguments
