"""Objects in S3 and similar stores, through fsspec. Every failure becomes an OSError that holds no credential."""

import importlib.util
import io
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import IO, Any

from rowmill.connectors.files.listing import Entry, has_wildcard, join_path
from rowmill.errors import JobError, MissingExtraError, needs_extra

CHANGED = "it changed while the job ran"
# The package that gives fsspec each scheme.
_PACKAGES = {"s3": "s3fs", "s3a": "s3fs", "gs": "gcsfs", "gcs": "gcsfs", "az": "adlfs", "abfs": "adlfs"}
_SECRET_NAME = re.compile(r"key|secret|token|pass|credential|connection_string|username", re.IGNORECASE)
_CLOUD_VARIABLES = ("AWS_", "AZURE_", "GOOGLE_", "FSSPEC_")
_LOGIN = re.compile(r"(?<=://)\S*@")
_SIGNED_QUERY = re.compile(r"[?&](?:x-amz-|x-goog-|sig=|signature=|awsaccesskeyid=)", re.IGNORECASE)
_ADVICE = "Give credentials as the store's own tools take them, or in settings= (--setting)"
_FLAGS = {"true": True, "false": False}
_LEAST_READ, _MOST_READ = 128 << 10, 8 << 20


def is_object_address(text: str) -> bool:
    scheme, is_address, _ = text.partition("://")
    return bool(is_address) and scheme.lower() in _PACKAGES


@dataclass(frozen=True)
class Store:
    scheme: str
    settings: Mapping[str, object] = field(repr=False, compare=False)

    @staticmethod
    def of(address: str, settings: Mapping[str, object]) -> Store:
        scheme, _, path = address.partition("://")
        if re.match(r"[^/]*:.*@|[^/]*@(?![^/]*\.core\.windows\.net(/|$))", path) or _SIGNED_QUERY.search(path):
            raise JobError(f"An address of an object is {scheme}://bucket/name, with no key in it. {_ADVICE}.")
        if not re.fullmatch(r"[\w.@-]+", path.partition("/")[0]):
            raise JobError(f"{scheme}:// is followed by the whole name of one bucket, as in {scheme}://bucket/*.csv.")
        # On the command line every setting is text, and "false" would count as true.
        return Store(scheme.lower(), {name: _FLAGS.get(str(value).lower(), value) for name, value in settings.items()})

    @contextmanager
    def connected(self) -> Iterator[Any]:
        package = _PACKAGES[self.scheme]
        if package != "s3fs" and not importlib.util.find_spec(package):
            raise MissingExtraError(f"Reading from {self.scheme}:// needs a package. Run: pip install {package}")
        with needs_extra("s3", "Reading from S3"):
            importlib.import_module(package)
            import fsspec
        with self.guarded():
            kind = fsspec.get_filesystem_class(self.scheme)
            # A listing that was kept from an earlier push would hide a new delivery.
            yield kind(**{**self.settings, "use_listings_cache": False})

    @contextmanager
    def guarded(self) -> Iterator[None]:
        failure = None
        try:
            yield
        except Exception as error:  # Each store's client has exceptions of its own.
            failure = self._explain(error)
        if failure:  # Raised out here, so that it does not carry the client's exception.
            raise OSError(failure)

    def _explain(self, error: Exception) -> str:
        if type(error).__name__ == "FileExpired":
            return CHANGED
        if isinstance(error, FileNotFoundError):
            return "the store has no such bucket or object"
        message = _LOGIN.sub("", getattr(error, "strerror", None) or str(error))
        variables = {name: value for name, value in os.environ.items() if name.startswith(_CLOUD_VARIABLES)}
        for secret in sorted({*_secrets(self.settings), *_secrets(variables)}, key=len, reverse=True):
            message = message.replace(secret, "***")
        message = message.strip().partition("\n")[0].rstrip(".") or type(error).__name__
        is_about_login = isinstance(error, PermissionError) or "Credential" in type(error).__name__
        return f"{message}. {_ADVICE}" if is_about_login else message


class ObjectFileSystem:
    """A store as a `FileSystem`. Its paths are addresses, with the scheme."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def get_entry(self, path: str) -> Entry | None:
        with self._store.connected() as system:
            try:
                details = system.info(path.partition("://")[2])
            except FileNotFoundError:
                return None
            except PermissionError:
                # A user who may only list some names is refused any other, and a glob is such a name.
                if not has_wildcard(path):
                    raise
                return None
        return Entry(path, details["type"] == "directory", details)

    def list_directory(self, path: str) -> list[Entry]:
        directory = path.partition("://")[2].rstrip("/")
        with self._store.connected() as system:
            listing = system.ls(directory, detail=True)
        return [
            Entry(join_path(path, details["name"].rpartition("/")[2]), details["type"] == "directory", details)
            for details in listing
            # Consoles create an empty object with the directory's name.
            if details["name"] != directory and not details["name"].endswith("/")
        ]

    def get_object(self, entry: Entry) -> StoredObject:
        assert entry.details is not None
        name = f"{self._store.scheme}://{entry.path.partition('://')[2]}"
        return StoredObject(name, entry.details["size"], _etag(entry.details), self._store)


@dataclass(frozen=True)
class StoredObject:
    name: str
    size: int
    # None if the store gives none.
    etag: str | None
    store: Store

    def open(self) -> IO[bytes]:
        """Raises OSError, now or on a later read, if the object is no longer the one that was listed."""
        with self.store.connected() as system:
            file = system.open(self.name.partition("://")[2], "rb", cache_type="none")
            if (file.size, _etag(file.details)) != (self.size, self.etag):
                raise OSError(CHANGED)
        return io.BufferedReader(_ReadAhead(file, self.store))


class _ReadAhead(io.RawIOBase):
    """Each request costs a round trip, so requests grow for as long as the reading goes straight on."""

    def __init__(self, file: Any, store: Store) -> None:
        self._file, self._store = file, store
        self._place, self._ahead, self._request = 0, memoryview(b""), _LEAST_READ

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        place: int = offset + (0, self._place, self._file.size)[whence]
        if place != self._place:
            self._place, self._ahead, self._request = place, memoryview(b""), _LEAST_READ
        return place

    def readinto(self, buffer: Any) -> int:
        if not self._ahead and self._place < self._file.size:
            with self._store.guarded():
                self._file.seek(self._place)
                self._ahead = memoryview(self._file.read(max(len(buffer), self._request)))
            self._request = min(4 * self._request, _MOST_READ)
        taken, self._ahead = self._ahead[: len(buffer)], self._ahead[len(buffer) :]
        buffer[: len(taken)] = taken
        self._place += len(taken)
        return len(taken)


def _etag(details: Mapping[str, Any]) -> str | None:
    etag = details.get("ETag") or details.get("etag")
    return str(etag).strip('"') if etag else None


def _secrets(settings: Mapping[str, object], is_secret: bool = False) -> Iterator[str]:
    """Word by word, since a message may spell the white space in a value another way."""
    for name, value in settings.items():
        named_so = is_secret or bool(_SECRET_NAME.search(str(name)))
        if isinstance(value, Mapping):
            yield from _secrets(value, named_so)
        elif named_so and isinstance(value, str):
            yield from value.split()
