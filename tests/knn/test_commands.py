import json

import numpy as np
import polars as pl
import pytest

from rowmill.cli import main


@pytest.fixture(autouse=True)
def files(working_directory):
    (working_directory / "cities.csv").write_text(
        "name,lat,lng,land\nOslo,59.91,10.75,NO\nBern,46.95,7.45,CH\nBasel,47.56,7.59,CH\n"
    )
    (working_directory / "trips.csv").write_text("id,lat,lon,country\n01,47.00,7.5,CH\n02,50,8,NO\n")


@pytest.fixture
def rows(capfd):
    def run(command):
        assert main(command.split()) == 0
        return pl.read_csv(capfd.readouterr().out.encode(), infer_schema=False)

    return run


PLACES = "knn trips.csv cities.csv --latlon lat,lon --ref-latlon lat,lng"


def test_places(rows):
    found = rows(f"{PLACES} -k 2 --columns name")
    assert found.columns == ["id", "lat", "lon", "country", "knn_rank", "knn_distance", "knn_index", "ref_name"]
    assert found["id", "lat", "ref_name"].rows() == [
        ("01", "47.00", "Bern"),
        ("01", "47.00", "Basel"),
        ("02", "50", "Basel"),
        ("02", "50", "Bern"),
    ]


def test_nest_by_and_max_distance(rows):
    assert list(map(json.loads, rows(f"{PLACES} --by country=land --nest")["ref_name"])) == [
        ["Bern", "Basel"],
        ["Oslo"],
    ]
    assert rows(f"{PLACES} --max-distance 10000")["ref_name"].to_list() == ["Bern", None]


@pytest.mark.parametrize("option", ["--exclude-self", "--exclude-self-by name"])
def test_a_self_join(rows, option):
    found = rows(f"knn cities.csv cities.csv --latlon lat,lng -k 1 {option}")
    assert found["ref_name"].to_list() == ["Basel", "Basel", "Bern"]


def test_a_saved_reference(rows, capfd):
    assert main(["index", "cities.csv", "--latlon", "lat,lng", "-o", "saved"]) == 0
    assert "3 rows, 0 left out, searched by tree" in capfd.readouterr().err
    assert rows("knn trips.csv saved --latlon lat,lon --method bnlj").equals(rows(PLACES))
    assert main(["knn", "trips.csv", "saved", "--on", "lat,lon", "--metric", "cosine"]) == 2
    assert "indexed for the metric haversine" in capfd.readouterr().err


def test_npy_files(rows):
    np.save("queries.npy", np.float32([[1, 0, 0], [0, 0, 2]]))
    np.save("points.npy", np.float32([[0, 0, 5], [3, 0, 0]]))
    found = rows("knn queries.npy points.npy -k 1 --metric inner-product")
    assert found.rows() == [("0", "1", "-3.0", "1"), ("1", "1", "-10.0", "0")]


def test_read_options_reach_the_reference_on_request(working_directory, rows, capfd):
    (working_directory / "commas.csv").write_text("x;n\n1,5;a\n")
    (working_directory / "more.csv").write_text("x;n\n3,5;b\n")
    assert main(["knn", "commas.csv", "more.csv", "--on", "x", "--decimal-comma"]) == 1
    assert "--ref-alike" in capfd.readouterr().err
    assert rows("knn commas.csv more.csv --on x --decimal-comma --ref-alike")["knn_distance"].to_list() == ["2.0"]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("knn trips.csv cities.csv", "--latlon"),
        ("knn trips.csv cities.csv --latlon lat,lon", "--ref-latlon"),
        ("knn trips.csv cities.csv --latlon lat", "two coordinates"),
        (f"{PLACES} -k 0", "k must be"),
        (f"{PLACES} -o cities.csv", "both the reference and the output"),
        ("knn trips.csv c*.csv --latlon lat,lon -o cities.csv", "both the reference and the output"),
        ("knn - - --on x", "standard input"),
    ],
)
def test_a_wrong_command(capfd, command, message):
    assert main(command.split()) == 2
    assert message in capfd.readouterr().err
