"""Where a topic is, and the settings for its clients. Settings may hold passwords, so they are never shown."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self
from urllib.parse import unquote

from rowmill.errors import JobError

_USUAL_PORT = 9092
_SERVER = re.compile(r"(\[[0-9a-f:.]+\]|[\w.-]+)(?::(\d{1,5}))?", re.ASCII)
_TOPIC = re.compile(r"(?!\.\.?$)[\w.-]{1,249}", re.ASCII)
# Strict, because what follows an unescaped & in a password would otherwise be reported as an unknown setting.
_SETTING = re.compile(r"([a-z0-9_]+(?:\.[a-z0-9_]+)+|acks|debug|partitioner|retries)=(.*)", re.DOTALL)
_FORM = "Give a topic as kafka://host:port/topic or kafka://host:port,host:port/topic?setting=value"

# The guarantee rests on these. Each may be given only with one of the listed values, which are rowmill's own.
_FIXED: dict[str, tuple[str, ...]] = {
    "acks": ("all", "-1"),
    "request.required.acks": ("all", "-1"),
    "enable.idempotence": ("true",),
    "isolation.level": ("read_committed",),
    "enable.auto.commit": ("false",),
    "auto.commit.enable": ("false",),
    "enable.auto.offset.store": ("false",),
    "allow.auto.create.topics": ("false",),
    "enable.partition.eof": ("true",),
    "group.protocol": ("classic",),
    "partition.assignment.strategy": ("range",),
    "queuing.strategy": ("fifo",),
    "delivery.report.only.error": ("true",),
    "default.topic.config": (),
    "error_cb": (),
    "group.instance.id": (),
    "on_delivery": (),
    "queue.buffering.max.messages": (),
    "queue.buffering.max.kbytes": (),
    "test.mock.num.brokers": (),
    "transactional.id": (),
}
_GIVEN_ELSEWHERE = {
    "bootstrap.servers": "List the brokers in the address",
    "metadata.broker.list": "List the brokers in the address",
    "group.id": "Give group= (--group)",
    "auto.offset.reset": "Give start= (--start)",
}


@dataclass(frozen=True)
class Address:
    # Sorted, so that every order of the same brokers names the same cluster.
    servers: str
    topic: str
    settings: Mapping[str, Any] = field(default_factory=dict, repr=False, compare=False)

    @classmethod
    def of(cls, url: str, settings: Mapping[str, Any]) -> Self:
        """No message repeats the address, since any part of a malformed one may be a password."""
        location, _, query = url.partition("://")[2].partition("?")
        if "@" in location:
            raise JobError(f"{_FORM}. A user and a password go in the settings sasl.username and sasl.password.")
        hosts, _, topic = location.partition("/")
        servers = [_SERVER.fullmatch(host) for host in hosts.lower().split(",")]
        if not all(server and 0 < int(server[2] or _USUAL_PORT) < 1 << 16 for server in servers):
            raise JobError(f"{_FORM}. A host or a port is not valid.")
        if not _TOPIC.fullmatch(topic := topic.removesuffix("/")):
            raise JobError(f"{_FORM}. A topic's name has up to 249 letters, digits, '.', '_' and '-'.")
        pairs = [_SETTING.fullmatch(pair) for pair in query.split("&") if pair]
        if not all(pairs):
            raise JobError(f"{_FORM}. In a setting's value, spell & as %26 and % as %25.")
        given = {pair[1]: unquote(pair[2]) for pair in pairs if pair} | dict(settings)
        for name, value in given.items():
            _check_setting(str(name).removeprefix("topic."), value)
        names = sorted({f"{server[1]}:{server[2] or _USUAL_PORT}" for server in servers if server})
        return cls(",".join(names), topic, given)

    @property
    def cluster(self) -> str:
        return f"kafka://{self.servers}"

    def __str__(self) -> str:
        return f"{self.cluster}/{self.topic}"

    def number(self, setting: str, default: int) -> int:
        try:
            return int(self.settings.get(setting, default))
        except TypeError, ValueError:
            raise JobError(f"The Kafka setting {setting} must be a whole number.") from None


def _check_setting(name: str, value: object) -> None:
    if name in _GIVEN_ELSEWHERE:
        raise JobError(f"The Kafka setting {name} is rowmill's to choose. {_GIVEN_ELSEWHERE[name]} instead.")
    if name in _FIXED and str(value).lower() not in _FIXED[name]:
        raise JobError(
            f"The Kafka setting {name} cannot be changed, since rowmill relies on it to deliver each row once. "
            "Leave it out."
        )
