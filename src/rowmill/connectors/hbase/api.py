"""What `read` and `write` make of an hbase:// address."""

from collections.abc import Mapping
from typing import Any

from rowmill.columns import left_out
from rowmill.connectors.options import ReadOptions
from rowmill.errors import JobError, needs_extra
from rowmill.protocols import Output, Source

with needs_extra("hbase", "An HBase table"):
    import happybase  # noqa: F401

from rowmill.connectors.hbase.address import Address
from rowmill.connectors.hbase.cells import KEY
from rowmill.connectors.hbase.output import HBaseOutput
from rowmill.connectors.hbase.source import HBaseSource

_READ_OPTIONS = {"names", "types", "decimal_comma", "thousands", "date_format", "settings"}


def source(url: str, options: ReadOptions) -> Source:
    _refuse([name for name in options.given() if name not in _READ_OPTIONS])
    return HBaseSource(Address.of(url, options.settings), options)


def output(
    url: str,
    columns: tuple[str, ...],
    key: tuple[str, ...],
    format: str | None,
    sep: str | None,
    settings: Mapping[str, Any],
) -> Output:
    _refuse([name for name, value in {"format": format, "sep": sep}.items() if value is not None])
    key = key or (KEY,)
    unstored = left_out(key, columns)
    return HBaseOutput(Address.of(url, settings), key, columns + unstored, unstored)


def _refuse(given: list[str]) -> None:
    if given:
        raise JobError(f"{given[0]}= does not apply to an HBase table.")
