"""P5: a Python function on each row, file to file."""

import compileall
import csv
import filecmp
from pathlib import Path

import numpy as np
import polars as pl

import rowmill as rm
from benchmarks.harness import race


def write_orders(path, rows):
    random = np.random.default_rng(0)
    number = pl.int_range(rows)
    pl.select(
        order=pl.format("A{}", number),
        customer=pl.format("customer number {}", pl.Series(random.integers(0, 50_000, rows))),
        email=pl.format("User{}@Example.org", pl.Series(random.integers(0, 50_000, rows))),
        country=pl.Series(["de", "fr", "br", "jp", "us"]).gather(random.integers(0, 5, rows)),
        day=pl.Series(random.integers(18_000, 20_000, rows)).cast(pl.Date),
        quantity=pl.Series(random.integers(1, 20, rows)),
        price=pl.Series(random.integers(100, 99_999, rows) / 100),
        note=pl.Series(["gift", "call first, then ring", "none"]).gather(random.integers(0, 3, rows)),
    ).write_csv(path)


def price_orders(folder, rows):
    import petl

    # Nested, so that it goes to the workers as a script's function does, and they need not import this module.
    def price_order(row):
        row["email"] = row["email"].lower()
        row["cents"] = round(100 * float(row["price"])) * int(row["quantity"])
        row["size"] = "large" if row["cents"] > 500_000 else "small"
        return row

    # As an installer would. Each worker imports rowmill, and the peers' bytecode is there already.
    compileall.compile_dir(Path(rm.__file__).parent, quiet=1)
    source = folder / "orders.csv"
    write_orders(source, rows)
    given = pl.read_csv(source, n_rows=0).columns
    names = [*given, "cents", "size"]

    def ours():
        rm.Pusher().always(rm.map_rows(price_order), folder / "ours.csv").parallel(2).push(source, quiet=True)
        return folder / "ours.csv"

    def with_petl():
        table = petl.fromcsv(source).rowmap(lambda row: price_order(dict(zip(given, row))).values(), names)  # noqa: B905
        table.tocsv(folder / "petl.csv", lineterminator="\n")
        return folder / "petl.csv"

    def with_csv():
        with source.open(newline="") as lines, (folder / "loop.csv").open("w", newline="") as output:
            writer = csv.writer(output, lineterminator="\n")  # Faster than DictWriter.
            writer.writerow(names)
            writer.writerows(price_order(row).values() for row in csv.DictReader(lines))
        return folder / "loop.csv"

    runs = {"rowmill": ours, "petl": with_petl, "DictReader": with_csv}
    return race(f"map_rows, {rows:,} rows, CSV to CSV", 2, runs, lambda *paths: filecmp.cmp(*paths, shallow=False))


ROWS = {"P5": lambda folder: (price_orders(folder, rows) for rows in (100_000, 2_000_000))}
