"""Frames as Arrow memory: in mapped IPC files, copied, and measured."""

from collections.abc import Callable
from pathlib import Path

import polars as pl

from rowmill import arrow as pa
from rowmill.columns import DataType

type MapFile = Callable[[Path], pa.Buffer]
_FEW_BLOCKS, _BLOCK_BYTES = 8, 8 << 20


def write_frame(frame: pl.DataFrame, path: Path) -> None:
    with path.open("wb") as file:
        frame.write_ipc(file, compat_level=pl.CompatLevel.newest(), record_batch_size=max(frame.height, 1))


def map_file(path: Path) -> pa.Buffer:
    """Return a file's bytes as a memory map, which stays valid after the file is removed."""
    with pa.memory_map(str(path)) as file:
        return file.read_buffer()


def map_frame(path: Path, map_bytes: MapFile = map_file) -> pl.DataFrame:
    """Reads nothing but the file's layout."""
    frame = pl.from_arrow(pa.ipc.open_file(map_bytes(path)).read_all(), rechunk=False)
    assert isinstance(frame, pl.DataFrame)
    return frame


def series_of(array: pa.Array) -> pl.Series:
    """`pl.Series` would import pyarrow.compute, which takes as long as a small job."""
    return pl.DataFrame(pa.RecordBatch.from_arrays([array], [""])).to_series()


def detach(frame: pl.DataFrame) -> pl.DataFrame:
    """A copy that shares no buffer. A few rows filtered from a batch would otherwise keep all its text alive."""
    return pl.read_ipc(frame.rechunk().write_ipc(None).getvalue()).rechunk()


def fit_to_hold(frame: pl.DataFrame, already_held: int) -> pl.DataFrame:
    """Detaches what may be a small part of a block, unless so few are held that their blocks do not matter."""
    has_text = any(dtype.is_nested() or dtype in (pl.String, pl.Binary) for dtype in frame.dtypes)
    is_remnant = has_text and pl.Object not in frame.dtypes and size_of(frame) < _BLOCK_BYTES
    return detach(frame) if is_remnant and already_held >= _FEW_BLOCKS else frame


def mappable(dtype: DataType) -> pl.DataType:
    """The type to store, since categories and 128-bit integers cannot be read in place."""
    if isinstance(dtype, pl.List):
        return pl.List(mappable(dtype.inner))
    if isinstance(dtype, pl.Array):
        return pl.Array(mappable(dtype.inner), dtype.size)
    if isinstance(dtype, pl.Struct):
        return pl.Struct({field.name: mappable(field.dtype) for field in dtype.fields})
    if dtype in (pl.Categorical, pl.Enum, pl.Int128, pl.UInt128):
        return pl.String()
    return dtype if isinstance(dtype, pl.DataType) else dtype()


def size_of(frame: pl.DataFrame) -> int:
    """Bytes in memory. Polars' own estimate leaves out the 16 bytes that each piece of text takes besides itself."""
    return int(frame.estimated_size()) + 16 * frame.height * frame.dtypes.count(pl.String())
