"""What `read` and `write` make of a kafka:// address."""

from collections.abc import Mapping
from typing import Any

from rowmill.columns import left_out
from rowmill.connectors.csv_header import refuse_repeated
from rowmill.connectors.formats.registry import FORMATS
from rowmill.connectors.options import ReadOptions
from rowmill.errors import JobError, needs_extra, one_of
from rowmill.protocols import Output, Source

with needs_extra("kafka", "A topic"):
    import confluent_kafka  # noqa: F401

from rowmill.connectors.kafka.address import Address
from rowmill.connectors.kafka.feed import AFTER_GAP, FROM_GROUP
from rowmill.connectors.kafka.messages import METADATA
from rowmill.connectors.kafka.output import TopicOutput
from rowmill.connectors.kafka.source import TopicSource

_SEPARATORS = {"json": None, "jsonl": None, "csv": ",", "tsv": "\t"}
_FOR_ALL = {"format", "sep", "names", "types", "encoding", "decimal_comma", "thousands", "date_format"}
_FOR_ALL |= {"follow", "metadata", "group", "start", "settings"}
_FOR_TEXT = {"null", "quote", "ragged"}


def source(url: str, options: ReadOptions) -> Source:
    address, sep = Address.of(url, options.settings), _separator(options.format, options.sep)
    for name in options.given():
        says_no_header = name == "header" and not options.header
        if name not in _FOR_ALL and not says_no_header and (sep is None or name not in _FOR_TEXT):
            raise JobError(f"{name}= does not apply to {'JSON messages' if name in _FOR_TEXT else 'a topic'}.")
    for fact in options.metadata:
        one_of("metadata", fact, METADATA)
    if options.start is not None:
        one_of("start", options.start, ["earliest", "latest", FROM_GROUP, AFTER_GAP])
    if options.group is not None and not (
        isinstance(options.group, str) and options.group.isprintable() and options.group
    ):
        raise JobError(f"group= is the name of a consumer group, not {options.group!r}.")
    if options.start == FROM_GROUP and options.group is None:
        raise JobError(f'start="{FROM_GROUP}" needs group= (--group).')
    refuse_repeated(list(options.names), str(address))
    return TopicSource(address, options, sep, options.follow)


def output(
    url: str,
    columns: tuple[str, ...],
    key: tuple[str, ...],
    format: str | None,
    sep: str | None,
    settings: Mapping[str, Any],
) -> Output:
    only_in_key = left_out(key, columns)
    return TopicOutput(Address.of(url, settings), columns, key, _separator(format, sep), columns + only_in_key)


def _separator(format: str | None, sep: str | None) -> str | None:
    """None for JSON. A separator alone means delimited text."""
    if format is None:
        return sep
    one_of("format for messages", format.lower(), [name for name, kind in FORMATS.items() if kind in _SEPARATORS])
    usual = _SEPARATORS[FORMATS[format.lower()]]
    if usual is None and sep is not None:
        raise JobError("sep= does not apply to JSON messages.")
    return sep or usual
