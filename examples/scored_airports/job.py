"""Scores the airports that changed since the last delivery, by the cities around them. Run prepare.py first."""

import polars as pl

import rowmill as rm

cities = rm.Reference.build("cities.csv", latlon=("lat", "lng"))

report = (
    rm.Pusher("airports", rejects="out/rejects.csv")
    .always(rm.changes("state/airports", key="icao", deleted="out/deleted.csv"))
    .only_if(pl.col("_change") == "same", rm.stop())
    .always(rm.nearest(cities, latlon=("lat", "lon"), k=3, nest=True))
    .always(rm.r_function("score", source="score.R", load="model.RData"))
    .only_if(pl.col("score") > 0.9, rm.write("out/review.csv"), rm.stop())
    .always(rm.write("out/accepted.parquet"))
    .push("today/airports.part*.csv.gz", quiet=True)
)
print(report)
