"""Where a database is. The password stays in this object, which shows and compares only the rest."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import quote, unquote

from rowmill.connectors.formats.registry import format_of
from rowmill.errors import JobError

_SQLITE_EXTENSIONS = (".db", ".sqlite", ".sqlite3")
_SCHEME = re.compile(r"(sqlite3?|postgres(?:ql)?)(?:\+\w+)?:(.*)", re.IGNORECASE | re.DOTALL)
# The parameters that tell one database from another. Any other may be a secret.
_SHOWN = ("host", "hostaddr", "port", "dbname", "user", "service", "options")
_PARAMETERS = re.compile(rf"\?(?=(?:{'|'.join(_SHOWN)}|pass\w+|ssl\w+|\w+_\w+)=)")
_LOCATION = re.compile(r"(?:(?:\[[\w:.%]+\]|[\w.%-]*)(?::\d+)?,?)*+(?:/[^/]*)?")
_PASSWORD_PARAMETER = re.compile(r"[&;?,/\s](?:(?:ssl)?pass(?:word|wd)?|pwd) *=", re.IGNORECASE)
_MISTYPED_SCHEME = re.compile(r"postgres(?:ql)?(?:\+\w+)?[;/\\]+[^/]*:.*@", re.IGNORECASE | re.DOTALL)
# user:password@host, with an optional port, database and query, after anything that is not a directory.
_CREDENTIALS = re.compile(r"(?:[^/]*//)?[^/:]*:.*@(?:\[[\w:.%]+\]|[\w.,:-]*)(?:/[^/]*)?(?:\?.*)?", re.DOTALL)
_FORM = (
    "Write it as postgresql://user:password@host:port/database. "
    "In a user name or a password, spell ? as %3F, & as %26 and % as %25."
)


@dataclass(frozen=True)
class Address:
    # The same for each spelling of a file's path. It has no password.
    name: str
    # For SQLite.
    file: Path | None = None
    # For PostgreSQL.
    url: str = field(default="", repr=False, compare=False)


def address_of(text: str) -> Address | None:
    """None if the text does not name a database."""
    found = _SCHEME.match(text)
    if found is None:
        refuse_mistyped_address(text)
        return _sqlite(text) if text.lower().endswith(_SQLITE_EXTENSIONS) and "://" not in text else None
    if not found[2].startswith("//"):
        raise JobError(f"A database address starts with {found[1].lower()}://.")
    if found[1].lower().startswith("postgres"):
        return _postgres(found[2][2:])
    path = found[2][2:].removeprefix("/")
    if path in ("", ":memory:"):
        raise JobError("An SQLite address names a file: sqlite:///relative.db or sqlite:////absolute/path.db.")
    return _sqlite(path)


def refuse_mistyped_address(path: str) -> None:
    """Raise for a path that may hold a password, which a message or a file name would show."""
    if re.match(r"\w[\w+]*://", path) or os.path.lexists(path):
        return
    has_extension = format_of(path.rpartition("@")[2], None, reading=True).name is not None
    has_credentials = _MISTYPED_SCHEME.match(path) or (_CREDENTIALS.fullmatch(path) and not has_extension)
    if has_credentials or (_PASSWORD_PARAMETER.search(path.replace("/", "_")) and not has_extension):
        raise JobError(f"A path looks like a database address with a password, so it is not shown. {_FORM}")


def malformed() -> JobError:
    """It repeats nothing of the address, since any part of a malformed one may be the password."""
    return JobError(f"The PostgreSQL address cannot be read. {_FORM}")


def _sqlite(path: str) -> Address:
    file = Path(os.path.realpath(Path(path).expanduser()))
    return Address(f"sqlite:///{file}", file)


def _postgres(text: str) -> Address:
    # People paste passwords unescaped, so the last @ ends one, and only a ? before a parameter's name starts those.
    main, *parameters = _PARAMETERS.split(text, maxsplit=1)
    credentials, _, location = main.rpartition("@")
    if not parameters:
        location, *parameters = location.split("?", 1)
    if not _LOCATION.fullmatch(location) or _PASSWORD_PARAMETER.search(main.partition("?")[0]):
        raise malformed()
    user, has_password, password = credentials.partition(":")
    user = quote(unquote(user), safe="", errors="surrogateescape")
    secret = ":" + quote(unquote(password, errors="surrogateescape"), safe="", errors="surrogateescape")
    pairs = [pair.replace("@", "%40") for pair in "".join(parameters).split("&") if pair]
    shown = "&".join(pair for pair in pairs if pair.partition("=")[0] in _SHOWN)
    name = f"postgresql://{user and user + '@'}{location}{shown and '?' + shown}"
    if _PASSWORD_PARAMETER.search(unquote(name)):
        raise malformed()
    login = user + (secret if has_password else "")
    # A later parameter overrides an earlier one.
    query = "&".join(["connect_timeout=30", "fallback_application_name=rowmill", *pairs, "client_encoding=UTF8"])
    return Address(name, url=f"postgresql://{login and login + '@'}{location}?{query}")
