"""The progress bar on standard error."""

import sys
from typing import Any


def progress_bar(label: str | None, size: int) -> Any:
    """A tqdm bar whose postfix the caller sets. `size` is in any unit, or 0 if unknown."""
    from tqdm import tqdm

    layout = "{l_bar}{bar}| {elapsed}<{remaining}{postfix}" if size else "{desc} {elapsed}{postfix}"
    return tqdm(desc=label, total=size or None, bar_format=layout, leave=False, file=sys.stderr, miniters=0)
