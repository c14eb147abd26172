"""A version as the command line names it, where a number and a delivery's id are both text."""

import re

from rowmill.errors import JobError
from rowmill.feeds.history import History


def resolve_version(history: History, text: str) -> int | str:
    """Return the argument for `History`. The prefixes `version:` and `delivery:` resolve an ambiguity."""
    if match := re.fullmatch(r"version:([0-9]{1,18})", text):
        return int(match[1])
    if not re.fullmatch(r"[0-9]{1,18}", text):
        return text.removeprefix("delivery:")
    versions = history.list_versions()
    numbers = versions.filter(delivery=text)["version"]
    if numbers.is_empty():
        return int(text)
    if int(text) != numbers[-1] and int(text) in versions["version"]:
        raise JobError(
            f"{text} is both a version number and the id of version {numbers[-1]}. Write version:{text} or "
            f"delivery:{text}."
        )
    return text


def describe_range(first: int, last: int) -> str:
    return f"version {first}" if first == last else f"versions {first} to {last}"
