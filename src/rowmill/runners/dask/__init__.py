"""The runner for a Dask cluster: the only part of rowmill that imports Dask."""
