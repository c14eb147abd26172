"""A frame in a file of a folder that several machines share."""

import secrets
from dataclasses import dataclass
from pathlib import Path

import polars as pl

from rowmill.errors import WorkerError
from rowmill.storage.disk import writing


@dataclass(frozen=True)
class Parked:
    path: Path
    height: int
    size: int

    @classmethod
    def of(cls, frame: pl.DataFrame, folder: Path) -> Parked:
        path = new_name(folder)
        with writing(f"temporary files in {folder}"), path.open("wb") as file:
            frame.clone().write_ipc(file)
            return cls(path, frame.height, file.tell())

    def read(self) -> pl.DataFrame:
        try:
            return pl.read_ipc(self.path.read_bytes())
        except OSError as error:
            raise WorkerError(
                f"Cannot read {self.path}, which another machine wrote: {error.strerror}. "
                "Every worker must have that folder under the same path."
            ) from None

    def remove(self) -> None:
        self.path.unlink(missing_ok=True)


def new_name(folder: Path) -> Path:
    """A task that is run twice at once, as when its worker only seemed lost, never writes one file twice."""
    return folder / secrets.token_hex(12)
