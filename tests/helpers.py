import csv
from pathlib import Path

import rowmill as rm


def save(name, content):
    path = Path(name)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return name


def rows_of(data, batch_rows=None, rejects=None, **options):
    """The rows of an input, as dicts."""
    out = rm.collect()
    rm.Pusher(batch_rows=batch_rows, rejects=rejects).always(out).push(rm.read(data, **options))
    return out.frame.to_dicts()


def csv_rows(path):
    with Path(path).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def snapshot(*folders):
    """Every file under the folders with its bytes."""
    return {str(path): path.read_bytes() for folder in folders for path in Path(folder).rglob("*") if path.is_file()}
