"""Where a table is, and how to talk to its gateway."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any
from urllib.parse import urlsplit

from rowmill.errors import JobError, one_of

_USUAL_PORT = 9090
_TABLE = re.compile(r"/(?:default:)?((?:\w+:)?\w[\w.-]*)/?")


@dataclass(frozen=True)
class Settings:
    # These two must be the gateway's. The defaults are HBase's own.
    transport: str = "buffered"
    protocol: str = "binary"
    # The only column family that is read, or the one that is written.
    family: str | None = None
    timeout_seconds: float = 30
    retry_seconds: float = 60
    # The largest request that a framed gateway takes.
    frame_mb: float = 2

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Settings:
        values = dict(given)
        for name, value in given.items():
            one_of("HBase setting", name, [field.name for field in fields(cls)])
            if name.endswith(("_seconds", "_mb")):
                values[name] = _number(name, value, least=0 if name == "retry_seconds" else 0.1)
        settings = cls(**values)
        one_of("transport", settings.transport, ["buffered", "framed"])
        one_of("protocol", settings.protocol, ["binary", "compact"])
        if settings.family is not None and not (isinstance(settings.family, str) and _is_family(settings.family)):
            raise JobError(f"{settings.family!r} cannot name a column family. Use letters and digits, as in 'd'.")
        return settings


@dataclass(frozen=True)
class Address:
    host: str
    port: int
    table: str
    settings: Settings

    @classmethod
    def of(cls, url: str, settings: Mapping[str, Any]) -> Address:
        """No message repeats the address, which may hold a password."""
        form = "Give an HBase table as hbase://host:port/table or hbase://host:port/namespace:table"
        if "@" in url:
            raise JobError(f"{form}, with no user or password: rowmill cannot log in to a Thrift gateway.")
        try:
            parts = urlsplit(url)
            host, port = parts.hostname, parts.port
        except ValueError:
            raise JobError(f"{form}. The host or the port is not valid.") from None
        if parts.query or parts.fragment:
            raise JobError(f"{form}. Options go in settings= (--setting or --output-setting).")
        if not host or not (table := _TABLE.fullmatch(parts.path)):
            raise JobError(f"{form}. A table's name has letters, digits, '_', '-' and '.'.")
        return cls(host, _USUAL_PORT if port is None else port, table[1], Settings.of(settings))

    @property
    def gateway(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    def __str__(self) -> str:
        return f"hbase://{self.gateway}/{self.table}"


def _number(name: str, value: Any, least: float) -> float:
    try:
        number = float(value)
    except TypeError, ValueError:
        number = math.nan
    if not least <= number <= 1e6:
        raise JobError(f"The HBase setting {name} is a number from {least} to 1,000,000, not {value!r}.")
    return number


def _is_family(name: str) -> bool:
    return name.isprintable() and re.fullmatch(r"[^.:/\\][^:/\\]{0,126}", name) is not None
