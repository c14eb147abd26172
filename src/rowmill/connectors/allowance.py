"""When the kernels for text are worth loading. They give the same results as the libraries."""

import sys
from collections.abc import Iterable
from dataclasses import dataclass

from rowmill.allocators import memory_cap
from rowmill.jit import POLICY, scale_threshold


@dataclass
class Allowance:
    """Loading kernels takes longer than a small job does, so a process leaves its first text to the libraries."""

    left: int
    # Smaller blocks do not count, so that a slow stream never stops to compile.
    least_block: int = 0 if POLICY == "always" else 1 << 15

    def expect(self, sizes: Iterable[int]) -> None:
        """Files that would use it up need not start slowly. A call of Polars costs as much as 128 kB of text does."""
        if 2 * sum(max(size, 1 << 17) for size in sizes) > self.left:
            self.left = -1

    def is_spent_by(self, size: int, weight: int = 1) -> bool:
        if size < self.least_block:
            return self.left < 0
        # Once another kernel has been loaded, most of the cost is paid.
        self.left -= weight * size * (8 if "llvmlite" in sys.modules else 1)
        return self.left < 0


# Under a low cap they are never loaded: LLVM and Arrow's buffers take room that a large sort needs.
_HAS_LOW_CAP = (memory_cap() or 1 << 62) < 4 << 30
allowance = Allowance(scale_threshold(1 << 62 if _HAS_LOW_CAP else 96 << 20))
