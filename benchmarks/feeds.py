"""A generated product feed, and comparisons of the files that jobs write."""

import gzip
from pathlib import Path

import numpy as np
import polars as pl

ROWS = 4_000_000
NAMES = ["id", "name", "price", "category", "updated"]


def products(rows: int, seed: int = 0) -> pl.DataFrame:
    """Ids are unique and in random order. A row is about 60 bytes of text."""
    random = np.random.default_rng(seed)
    numbers = pl.DataFrame({"id": random.permutation(rows) + seed * rows, "n": random.integers(0, 1_000_000, rows)})
    return numbers.select(
        id=pl.format("SKU{}", pl.col("id") + 100_000_000),
        name=pl.format("Product {} from shop {}", "n", pl.col("n") % 977),
        price=pl.format("{}.{}", pl.col("n") // 1000, pl.col("n") % 90 + 10),
        category=pl.format("c{}", pl.col("n") % 50),
        updated=(pl.col("n") % 365 + 20_000).cast(pl.Date).cast(pl.String),
    )


def next_day(feed: pl.DataFrame) -> pl.DataFrame:
    """1% of the rows get another price, 0.1% are gone and as many are new."""
    draws = pl.Series(np.random.default_rng(1).random(feed.height))
    edited = feed.with_columns(price=pl.when(draws < 0.01).then(pl.col("price") + "5").otherwise("price"))
    return pl.concat([edited.filter(draws < 0.999), products(feed.height, 1).head(int((draws >= 0.999).sum()))])


def write_parts(feed: pl.DataFrame, folder: Path, suffix: str = ".tsv") -> list[str]:
    folder.mkdir()
    paths = [folder / f"part{number}{suffix}" for number in range(4)]
    for path, part in zip(paths, feed.iter_slices(-(-feed.height // 4)), strict=True):
        text = part.write_csv(separator="\t").encode()
        path.write_bytes(gzip.compress(text, 3) if suffix.endswith(".gz") else text)
    return [str(path) for path in paths]


def same_files(columns: list[str], *, ordered: bool = True):
    """Compares two lists of CSV or TSV files on these columns, as text."""

    def read(path: Path) -> pl.DataFrame:
        rows = pl.read_csv(path, separator="\t" if path.suffix == ".tsv" else ",", infer_schema=False).select(columns)
        return rows if ordered else rows.sort(columns)

    return lambda ours, theirs: all(read(one).equals(read(other)) for one, other in zip(ours, theirs, strict=True))
