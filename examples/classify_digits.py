"""Classifies handwritten digits by the vote of their three nearest neighbours.

    python examples/classify_digits.py FOLDER

FOLDER holds pendigits.tra and pendigits.tes, each with the header line `c1,c2,...,c16,class` added. The data is by
E. Alpaydin and F. Alimoglu: Pen-Based Recognition of Handwritten Digits, UCI Machine Learning Repository,
doi:10.24432/C5MG6K, CC BY 4.0.
"""

import sys
from pathlib import Path

import polars as pl

import rowmill as rm

if len(sys.argv) != 2:
    sys.exit(__doc__)
training, test = (
    rm.read(Path(sys.argv[1], f"pendigits.{part}"), "csv", types={"class": int}) for part in ("tra", "tes")
)
reference = rm.Reference.build(training, on=[f"c{number}" for number in range(1, 17)])

first, second, third = (pl.col("ref_class").list.get(place) for place in range(3))
vote = pl.when(second == third).then(second).otherwise(first)  # The nearest wins unless the other two agree.

digits = rm.collect(["class", "vote"])
rm.Pusher("digits").always(rm.nearest(reference, k=3, columns="class", nest=True), vote.alias("vote"), digits).push(
    test
)

right = (digits.frame["class"] == digits.frame["vote"]).sum()
print(f"{right:,} of {digits.frame.height:,} digits are right ({right / digits.frame.height:.1%}).")
