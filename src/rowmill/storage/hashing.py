"""A 64-bit hash of rows that is the same in every release and on every machine.

Equal values hash alike whatever their width: Int8 and Int64, Float32 and Float64, text and categories.
"""

from collections.abc import Iterable

import numpy as np
import polars as pl
from numpy.typing import NDArray

from rowmill.errors import JobError
from rowmill.storage import hash_kernels
from rowmill.storage.text_views import Addresses

Hashes = NDArray[np.uint64]


def hash_rows(columns: Iterable[pl.Series], height: int) -> Hashes:
    hashes = np.zeros(height, np.uint64)
    for column in columns:
        words = _words(column)
        if height:
            valid = column.is_not_null().to_numpy() if column.has_nulls() else np.ones(height, np.bool_)
            hash_kernels.fold_words(words, valid, hashes)
    return hashes


def _words(column: pl.Series) -> Hashes:
    """One word for each value. Those of nulls are never read."""
    dtype = column.dtype
    if dtype == pl.Object:
        raise JobError(f"Column {column.name!r} holds Python objects, which have no stable hash.")
    if isinstance(dtype, pl.BaseExtension):
        return _words(column.ext.storage())
    if isinstance(dtype, pl.Struct):
        return hash_rows(column.struct.unnest().get_columns(), len(column))
    if dtype.is_nested():
        return _list_words(column.arr.to_list() if isinstance(dtype, pl.Array) else column.to_physical())
    if dtype.is_float():
        numbers = column.cast(pl.Float64).to_numpy()
        return np.where(np.isnan(numbers), np.nan, numbers + 0.0).view(np.uint64)  # One NaN, and -0.0 is 0.0.
    if dtype in (pl.String, pl.Binary):
        return _byte_words(column)
    if dtype in (pl.Int128, pl.UInt128):
        words = _byte_words(column.cast(pl.String))
        for narrow in (column.cast(pl.Int64, strict=False), column.cast(pl.UInt64, strict=False)):
            words = np.where(narrow.is_null().to_numpy(), words, _words(narrow))
        return words
    if dtype in (pl.Categorical, pl.Enum, pl.Decimal):
        return _byte_words(column.cast(pl.String))
    whole = column.to_physical().cast(pl.UInt64 if dtype == pl.UInt64 else pl.Int64)
    return whole.fill_null(0).to_numpy().view(np.uint64)


def _byte_words(column: pl.Series) -> Hashes:
    digests, addresses = np.empty(len(column), np.uint64), Addresses()
    if len(column):
        views, validity, bit, _ = addresses.of(column.rechunk())
        hash_kernels.digest_bytes(digests, views, validity, bit, np.array(addresses.buffers, np.int64))
    return digests


def _list_words(column: pl.Series) -> Hashes:
    offsets = np.zeros(len(column) + 1, np.int64)
    np.cumsum(column.list.len().fill_null(0).to_numpy(), out=offsets[1:])
    items = column.explode(empty_as_null=False, keep_nulls=False)
    digests = np.zeros(len(column), np.uint64)
    hash_kernels.digest_lists(hash_rows([items], len(items)), offsets, digests)
    return digests
