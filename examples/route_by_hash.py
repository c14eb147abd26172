"""Routes a feed's rows to new, changed and same: python route_by_hash.py 'feed/part*.tsv.gz' STATE OUT"""

import sys

import rowmill as rm

parts, state, out = sys.argv[1:]
known = rm.KeyMap(state, key="id", value="hash")
report = (
    rm.Pusher("route")
    .always(rm.hash_columns("hash", "name", "price"))
    .if_miss(known, f"{out}/new.tsv", known.put(), rm.stop())
    .if_diff(known, f"{out}/changed.tsv", known.put(), rm.stop())
    .if_match(known, f"{out}/same.tsv")
    .push(rm.read(parts, names=["id", "name", "price", "updated"]))
)
