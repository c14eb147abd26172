import io
import subprocess
import sys
from pathlib import Path

import numpy as np
import polars as pl
import pytest

from tests.knn.oracle import brute_force

EXAMPLES = Path(__file__).parents[2] / "examples"


def example(name, *arguments, given=None):
    return subprocess.check_output([sys.executable, EXAMPLES / name, *arguments], input=given, text=True)


@pytest.mark.slow
def test_nearest_places():
    assert pl.read_csv(io.StringIO(example("nearest_places.py")))["ref_countrycode"].to_list()[::3] == [
        "FR",
        "AU",
        "FJ",
    ]
    assert (
        pl.read_csv(io.StringIO(example("nearest_places.py", "-", given="64.1355 -21.8954\n")))["ref_name"][0]
        == "Reykjavík"
    )


@pytest.mark.slow
def test_near_duplicates():
    pairs = pl.read_csv(io.StringIO(example("near_duplicates.py")))
    assert pairs["row", "ref_row"].rows() == [(row, 19_995 + row) for row in range(5)]


@pytest.mark.slow
def test_classify_digits(sample_data):
    folder = sample_data / "vec-pendigits"
    training, test = (
        np.loadtxt(folder / f"pendigits.{part}", int, delimiter=",", skiprows=1) for part in ("tra", "tes")
    )
    classes = training[brute_force(training[:, :16], test[:, :16], 3)[1], 16].tolist()
    right = sum(max(near, key=near.count) == true for near, true in zip(classes, test[:, 16], strict=True))
    assert example("classify_digits.py", folder).startswith(f"{right:,} of 3,498 digits are right (97.")
