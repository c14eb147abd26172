"""Large blocks of JSON Lines by way of kernels. What they leave to Polars gives the same results there."""

import json

import numpy as np
import polars as pl
import pyarrow as pa

from rowmill.connectors import json_flat_kernels as kernels
from rowmill.connectors import json_kernels
from rowmill.connectors.allowance import allowance
from rowmill.connectors.csv_views import count_lines, packed_column

_KINDS = {
    pl.String: kernels.TEXT,
    pl.Int64: kernels.WHOLE,
    pl.Float64: kernels.FRACTION,
    pl.Boolean: kernels.TRUTH,
    pl.Null: kernels.NOTHING,
}
# A name is looked for among all others, which is slow if there are many in any order.
_MOST_FIELDS = 200
# Empty lines would count as rows until they are read.
_MOST_CELLS = 1 << 23
_SLACK = 32


def _parts(data: bytes) -> list[tuple[pa.Buffer, int]]:
    """The lines, in buffers that can be read past the given size. Only the last few are copied for that."""
    cut = data.rfind(b"\n", 0, max(len(data) - _SLACK, 0)) + 1
    rest = data[cut:] + b"\n"
    return [(pa.py_buffer(data), cut), (pa.py_buffer(rest + bytes(_SLACK)), len(rest))]


def one_of_each_shape(data: bytes) -> bytes:
    """A few lines that have all the fields and types."""
    lines = []
    for text, size in _parts(data):
        shapes, ends = np.zeros((2, np.count_nonzero(np.frombuffer(text, np.uint8, size) == ord("\n"))), np.int64)
        json_kernels.hash_shapes(text.address, size, shapes, ends)
        firsts = pl.Series(shapes).arg_unique().to_numpy()
        bounds = map(slice, np.append(0, ends)[firsts].tolist(), ends[firsts].tolist(), strict=True)
        lines += list(map(memoryview(text).__getitem__, bounds))
    return b"".join(lines)


def parse_flat(data: bytes, schema: pl.Schema) -> pl.DataFrame | None:
    """None unless every line is a valid object of single values, each of its column's own type."""
    kinds = [_KINDS.get(dtype.base_type(), -1) for dtype in schema.values()]
    if -1 in kinds or not 0 < len(kinds) <= _MOST_FIELDS or "" in schema or len(data) < allowance.least_block:
        return None
    if not allowance.is_spent_by(len(data)) or (line_feeds := count_lines(data)) is None:
        return None
    # A record has at least six bytes, and one that turns out to be bad is written too.
    most_rows = min(line_feeds, len(data) // 6) + 1
    if most_rows * len(kinds) > _MOST_CELLS:
        return None
    names = [pa.py_buffer(json.dumps(name, ensure_ascii=False).encode() + bytes(8)) for name in schema]
    views = [pa.allocate_buffer(16 * most_rows) for _ in names]
    for buffer in views:
        words = np.frombuffer(buffer, np.int64)
        words[::2], words[1::2] = 0, 1
    facts = zip(names, kinds, views, strict=True)
    fields = np.array([(name.address, name.size - 8, kind, buffer.address) for name, kind, buffer in facts])
    # Starting at 1 has each column looked through for nulls.
    sizes, height, parts = np.ones(len(names), np.int64), 0, _parts(data)
    spares = [pa.allocate_buffer(size + _SLACK) for _, size in parts]
    for (text, size), spare in zip(parts, spares, strict=True):
        height = kernels.split_flat(text.address, text.address + size, height, spare.address, fields, sizes)
        if height < 0:
            return None
    columns = [packed_column(buffer, height, size) for buffer, size in zip(views, sizes.tolist(), strict=True)]
    texts = pl.DataFrame(pa.RecordBatch.from_arrays(columns, list(schema))).get_columns()
    return pl.DataFrame([_typed(text, schema[text.name]) for text in texts])


def _typed(text: pl.Series, dtype: pl.DataType) -> pl.Series:
    if dtype == pl.Null:
        return pl.Series(text.name, dtype=pl.Null).extend_constant(None, len(text))
    return text == "true" if dtype == pl.Boolean else text.cast(dtype)
