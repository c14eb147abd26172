import json

import pytest

from rowmill.cli import main
from tests.r.support import rscript


@pytest.fixture
def run(working_directory, capfd):
    (working_directory / "in.csv").write_text("id,x\n007,1.50\n008,NA\n009,-4\n")

    def command(*arguments):
        return main(["r", "in.csv", *arguments]), *capfd.readouterr()

    return command


def test_a_saved_model_scores_a_file(run, working_directory):
    rscript('saveRDS(c(slope = 2), "model.rds")')
    (working_directory / "score.R").write_text(
        'score <- function(d) paste(d$x * model[["slope"]] + by$amount, by$unit)\n'
    )
    by = json.dumps({"amount": 1, "unit": "a=b"})
    status, _, err = run(
        "--function=score", "--source=score.R", "--load=model.rds", f"--assign=by={by}", "-o", "out.csv"
    )
    assert status == 0
    assert (working_directory / "out.csv").read_text() == "id,x,score\n007,1.50,4 a=b\n008,NA,NA a=b\n009,-4,-7 a=b\n"
    assert "id as character; x as numeric" in err


def test_the_options_reach_the_step(run, shared_server, monkeypatch):
    monkeypatch.setenv("ROWMILL_RSERVE", shared_server)
    code = "f <- function(r) if (r$id == 9) stop('nine') else list(n = length(r) + r$id)"
    options = ["--per-row", "--columns=id", "--r-types=id=integer", "--returns=n=int", "--rejects=bad.csv"]
    status, out, _ = run("--function=f", "--source", code, *options)
    assert (status, out) == (0, "id,x,n\n007,1.50,8\n008,NA,9\n")


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["--function=f", "--assign=label=high"], 2, "double quotes"),
        (["--function=f", "--load=none.rds"], 2, "Cannot read none.rds"),
        (["--function=f"], 2, "R has no function 'f'"),
        (["--function=f", "--source=f <- function(d) log(d$id)"], 1, "in.csv, record 1"),
        (["--function=f", "--source=f <- function(d) quit()"], 1, "R ended"),
    ],
)
def test_faults(run, working_directory, arguments, status, message):
    found, _, err = run(*arguments, "-o", "out.csv")
    assert found == status
    assert message in err
    assert not (working_directory / "out.csv").exists()
