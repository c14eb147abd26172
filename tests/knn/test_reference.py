import json
import subprocess
import sys
import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pytest

import rowmill as rm
from rowmill.knn import scan, stored, tables
from tests.knn.oracle import METHODS, assert_same, brute_force

POINTS = np.array([[0.0, 0], [3, 4], [10, 0]])


def test_any_spelling_of_the_points(working_directory):
    np.save("points.npy", np.asfortranarray(POINTS.astype(">i2")))
    table = pl.DataFrame(POINTS, ["x", "y"])
    table.write_parquet("points.parquet")
    arrays = [POINTS.tolist(), np.repeat(POINTS, 2, axis=1)[:, ::2], POINTS.astype(np.float16), "points.npy"]
    tables = [table, table.to_arrow(), table.to_pandas(), table.to_dicts(), working_directory / "points.parquet"]
    for reference in [*map(rm.Reference.build, arrays), *(rm.Reference.build(t, on=("x", "y")) for t in tables)]:
        for query in ([3, 0], [[3, 0]], pd.DataFrame({"x": [3], "y": [0]}), pl.DataFrame({"x": [3], "y": [0]})):
            assert_same(reference.query(query, 2), ([[3, 4]], [[0, 1]]))


def test_changing_the_array_afterwards_changes_nothing():
    points = POINTS.copy()
    frozen = points.view()
    frozen.flags.writeable = False
    references = rm.Reference.build(points), rm.Reference.build(frozen)
    points[:] = 99
    assert [reference.query([3, 4], 1)[0].item() for reference in references] == [0, 0]


@pytest.mark.parametrize("method", METHODS)
def test_no_queries_and_missing_ones(method):
    reference = rm.Reference.build(POINTS)
    assert reference.query(np.empty((0, 2)), 2, method)[0].shape == (0, 2)
    assert_same(reference.query([[np.nan, 1], [10, 1]], 1, method), ([[np.inf], [1]], [[-1], [2]]))
    assert rm.Reference.build(np.empty((0, 2))).query(POINTS, 2, method)[1].shape == (3, 0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: rm.Reference.build({"x": [1]}), "Name the columns"),
        (lambda: rm.Reference.build({"x": ["1", "oops"]}, on="x"), "Record 2 of the reference.*'oops'"),
        (lambda: rm.Reference.build({"v": [[1, 2], [3]]}, on="v"), "Record 2 .* 1 numbers, not 2"),
        (lambda: rm.Reference.build([[1, 2], [3]]), "Points must be numbers"),
        (lambda: rm.Reference.build(np.array(["a"])), "Points must be numbers"),
        (lambda: rm.Reference.build(np.zeros((2, 2, 2))), "Points must be numbers"),
        (lambda: rm.Reference.build("missing.npy"), "Cannot read missing.npy"),
        (lambda: rm.Reference.build([[1, np.inf]]), "Index 0 .* at most 1e150"),
        (lambda: rm.Reference.build([[120, 30]], latlon=True), "swapped"),
        (lambda: rm.Reference.build([[1, 2, 3]], latlon=True), "two coordinates"),
        (lambda: rm.Reference.build(POINTS, latlon=True, metric="cosine"), "sets the metric"),
        (lambda: rm.Reference.build(POINTS, metric="cosin"), "Did you mean 'cosine'"),
        (lambda: rm.Reference.build(POINTS).query([[1, 2, 3]]), "has 2 coordinates"),
        (lambda: rm.Reference.build(POINTS).query([[1, 1e200]]), "Index 0 of the queries"),
        (lambda: rm.Reference.build(POINTS, metric="inner_product").query(POINTS, 1, "zknn"), "inner product"),
        (lambda: rm.nearest("cities.csv"), "needs Reference.build"),
    ],
)
def test_bad_input_gets_a_clear_error(call, message):
    with pytest.raises(rm.RowmillError, match=message):
        call()


@pytest.mark.parametrize(("dimensions", "metric"), [(2, "haversine"), (3, "euclidean"), (40, "cosine")])
def test_one_saved_reference_serves_every_method(working_directory, dimensions, metric):
    rng = np.random.default_rng(0)
    points, queries = rng.normal(size=(3000, dimensions)), rng.normal(size=(50, dimensions))
    points[5, 0] = np.nan
    kinds = pl.Series(rng.choice(["p", "q"], 3000), dtype=pl.Enum(["q", "p"]))
    built = rm.Reference.build(pl.DataFrame({"v": points, "kind": kinds}), on="v", metric=metric)
    built.save("saved")
    opened = rm.Reference.open("saved")
    assert (repr(opened), opened.left_out, opened.fingerprint) == (repr(built), 1, built.fingerprint)
    assert {path.suffix for path in (working_directory / "saved").iterdir()} == {".json", ".npy", ".arrow"}
    for method in METHODS:
        assert_same(opened.query(queries, 7, method), built.query(queries, 7, method))
    found = rm.collect(), rm.collect()
    for reference, output in zip((built, opened), found, strict=True):
        rm.Pusher().always(rm.nearest(reference, by="kind"), output).push(pl.DataFrame({"v": queries, "kind": "q"}))
    assert found[0].frame.equals(found[1].frame)


def test_saving_again_replaces_it_and_spares_those_who_have_it_open(working_directory):
    rm.Reference.build(POINTS).save("saved")
    first = rm.Reference.open("saved")
    first.save("saved")
    rm.Reference.build(np.empty((0, 2))).save("saved")
    assert len(rm.Reference.open("saved")) == 0
    assert first.query([9, 0], 1, "tree")[1].item() == 2


@pytest.mark.parametrize("harm", ["cut", "overwrite", "remove"])
def test_damage_to_any_file_is_found(working_directory, harm):
    rm.Reference.build(pl.DataFrame(POINTS, ["x", "y"]), on=("x", "y")).save("saved")
    for path in (working_directory / "saved").iterdir():
        content = path.read_bytes()
        path.unlink()
        if harm != "remove":
            path.write_bytes(content[:-9] if harm == "cut" else content[:-9] + b"\x7f" * 9)
        with pytest.raises(rm.StateError, match="damaged"):
            rm.Reference.open("saved")
        path.write_bytes(content)
    assert len(rm.Reference.open("saved")) == 3


def test_other_folders_and_versions_are_refused(working_directory, monkeypatch):
    rm.Pusher().always(rm.changes("state", key="id")).push({"id": [1]})
    with pytest.raises(rm.StateError, match="not a reference"):
        rm.Reference.open("state")
    with pytest.raises(rm.StateError, match="not a reference"):
        rm.Reference.build(POINTS).save("state")
    with pytest.raises(rm.StateError, match="not a saved reference"):
        rm.Reference.open("nowhere")
    rm.Reference.build(POINTS).save("saved")
    monkeypatch.setattr(stored, "LAYOUT", stored.LAYOUT + 1)
    with pytest.raises(rm.StateError, match="another version"):
        rm.Reference.open("saved")
    manifest = working_directory / "saved/manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 99}))
    with pytest.raises(rm.StateError, match="version 99"):
        rm.Reference.open("saved")


def test_bnlj_holds_one_block_of_a_mapped_reference(working_directory, monkeypatch):
    points = np.random.default_rng(0).normal(size=(100_000, 64))
    np.save("points.npy", points)
    rm.Reference.build(points[:100]).query(points[:5], 3, "bnlj")  # Compiling allocates too.
    monkeypatch.setattr(scan, "_BLOCK_VALUES", 1 << 18)
    tracemalloc.start()
    found = rm.Reference.build("points.npy").query(points[:5], 3, "bnlj")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < points.nbytes / 15
    assert_same(found, brute_force(points, points[:5], 3))


def test_a_table_kept_on_disk_equals_one_in_memory(working_directory, monkeypatch):
    monkeypatch.setattr(tables, "_SLICE_VALUES", 100)
    table = pl.DataFrame({"x": [None, *range(999)], "y": range(1000)}).with_columns(name=pl.format("place {}", "y"))
    table.write_csv("table.csv")
    in_memory, on_disk = (rm.Reference.build("table.csv", on=("x", "y"), on_disk=flag) for flag in (False, True))
    assert (on_disk.fingerprint, on_disk.untyped) == (in_memory.fingerprint, in_memory.untyped)
    assert_same(on_disk.query(POINTS, 3, "bnlj"), in_memory.query(POINTS, 3))
    assert len(rm.Reference.build(table.clear(), on="x", on_disk=True)) == 0
    with pytest.raises(rm.InputError, match="Record 92 of the reference: latitude 91"):
        rm.Reference.build("table.csv", latlon=("y", "x"), on_disk=True)


def test_the_fingerprint_is_the_same_in_another_process():
    reference = "rm.Reference.build({'x': [1.5, 2.0], 'name': ['a', None]}, on='x')"
    code = f"import rowmill as rm; print({reference}.fingerprint)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == eval(reference).fingerprint


def test_a_table_of_queries_is_read_by_name():
    reference = rm.Reference.build({"x": [9, 1], "y": [1, 9]}, on=["x", "y"])
    assert reference.query(pl.DataFrame({"id": ["a"], "y": [1], "x": [9]}), 1)[1].item() == 0


@pytest.mark.parametrize("on", [["a", "b"], [0]])
def test_on_does_not_choose_among_the_axes_of_an_array(on):
    with pytest.raises(rm.JobError, match="cannot choose"):
        rm.Reference.build([[1, 2, 3]], on=on)


def test_too_many_points_are_refused_before_they_are_copied():
    with pytest.raises(rm.JobError, match="at most 2,147,483,584 points"):
        rm.Reference.build(np.broadcast_to(np.zeros((1, 1000)), (2**31, 1000)))
