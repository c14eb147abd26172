"""Where an Rserve listens."""

from dataclasses import dataclass, field
from typing import Self
from urllib.parse import unquote, urlsplit

from rowmill.errors import JobError

_DEFAULT_PORT = 6311


@dataclass(frozen=True)
class Address:
    # A socket's path, or a host and port.
    place: str | tuple[str, int]
    login: str | None = field(default=None, repr=False, compare=False)

    @classmethod
    def parse(cls, server: str) -> Self:
        if "/" in server and "://" not in server and "@" not in server:
            return cls(server)
        try:
            parts = urlsplit(server if "://" in server else f"rserve://{server}")
            if parts.scheme != "rserve" or not parts.hostname or parts.path.strip("/") or parts.query or parts.fragment:
                raise ValueError
            place = parts.hostname, parts.port or _DEFAULT_PORT
        except ValueError:
            raise JobError(
                "server= is host:port, rserve://user:password@host:port or the path of a socket. "
                "Write /, ? and # in a password as %2F, %3F and %23."
            ) from None
        return cls(place, parts.username and f"{unquote(parts.username)}\n{unquote(parts.password or '')}")

    def __str__(self) -> str:
        return self.place if isinstance(self.place, str) else "{}:{}".format(*self.place)
