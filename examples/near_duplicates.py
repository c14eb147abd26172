"""Lists the pairs of embeddings that point almost the same way, by a cosine self-join.

    python examples/near_duplicates.py [EMBEDDINGS.npy]

Without a file, it makes 20,000 random vectors and plants five noisy copies among them.
"""

import sys

import numpy as np
import polars as pl

import rowmill as rm

if sys.argv[1:]:
    embeddings = np.load(sys.argv[1])
else:
    rng = np.random.default_rng(0)
    embeddings = rng.normal(size=(20_000, 384)).astype(np.float32)
    embeddings[-5:] = 3 * embeddings[:5] + rng.normal(scale=0.3, size=(5, 384))

table = pl.DataFrame({"embedding": embeddings}).with_row_index("row")
reference = rm.Reference.build(table, on="embedding", metric="cosine")

(
    rm.Pusher("near duplicates")
    .always(rm.nearest(reference, k=None, max_distance=0.05, exclude_self=True, drop_on=True))
    # Each pair is found from both ends, and a row with no neighbour has a null here.
    .only_if(pl.col("row") < pl.col("ref_row"), rm.write("-", columns=("row", "ref_row", "knn_distance")))
    .push(table)
)
