"""R1: a glm through rowmill, against `predict` in one R process that already holds the rows."""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import polars as pl

import rowmill as rm
from benchmarks.harness import Result, race
from rowmill.r import wire
from rowmill.r.client import Connection
from rowmill.r.server import MEMORY_SETTINGS, Server

ROWS_IN_MEMORY = 2_000_000
PREDICTORS = [f"x{number}" for number in range(11)]
SCORE = 'score <- function(d) predict(model, d, type = "response")'
SCRIPT = f"""{SCORE}
model <- readRDS("model.rds")
d <- read.csv(commandArgs(TRUE), colClasses = "numeric")
d$score <- score(d)
write.csv(d, "theirs.csv", row.names = FALSE)
"""


def _in_r(connection: Connection, code: str) -> object:
    return connection.evaluate(wire.call("eval", [wire.call("str2expression", [wire.texts(code)])]), None)


def _predictors(rows: int) -> np.ndarray:
    return np.random.default_rng(rows).standard_normal((len(PREDICTORS), rows))


def _train(peer: Connection, folder: Path) -> None:
    _in_r(
        peer,
        f"""setwd({str(folder)!r}); set.seed(1); predictors <- paste0("x", 0:{len(PREDICTORS) - 1})
        as_rows <- function(x) as.data.frame(matrix(x, ncol = length(predictors), dimnames = list(NULL, predictors)))
        train <- as_rows(rnorm(5000 * length(predictors)))
        train$y <- rbinom(5000, 1, plogis(rowMeans(train)))
        model <- glm(y ~ ., binomial, train)
        saveRDS(model, "model.rds"); {SCORE}; NULL""",
    )


def _in_memory(peers: dict[str, Connection], folder: Path, rows: int, server: str | None) -> Result:
    values = _predictors(rows)
    values.tofile(folder / "rows.bin")
    for peer in peers.values():
        _in_r(peer, f'd <- as_rows(readBin("rows.bin", "double", {values.size})); NULL')
    frame, out = pl.DataFrame(dict(zip(PREDICTORS, values, strict=True))), rm.collect()
    pusher = rm.Pusher().always(rm.r_function("score", SCORE, folder / "model.rds", server=server), out).parallel(2)
    return race(
        f"glm, {rows:,} rows in memory, {'Rserve already running' if server else 'starting R included'}",
        1,
        {"rowmill": lambda: pusher.push(frame, quiet=True)}
        | {name: partial(_predict, peer) for name, peer in peers.items()},
        agree=lambda _, peer: np.array_equal(out.frame["score"], _in_r(peer, "unname(p)")),
    )


def _predict(peer):
    _in_r(peer, "p <- score(d); NULL")
    return peer


def _command(folder: Path, rows: int, target: float) -> Result:
    pl.DataFrame(dict(zip(PREDICTORS, _predictors(rows), strict=True))).write_csv(
        folder / "rows.csv", float_precision=6
    )
    (folder / "script.R").write_text(SCRIPT)
    ours = [sys.executable, "-m", "rowmill", "r", "rows.csv", "--function=score", f"--source={SCORE}"]
    commands = {
        "rowmill": [*ours, "--load=model.rds", "-o", "ours.csv"],
        "Rscript": ["Rscript", "script.R", "rows.csv"],
    }
    return race(
        f"rowmill r, {rows:,} rows, CSV to CSV, whole process, against read.csv, predict and write.csv",
        target,
        {
            name: lambda command=command: subprocess.run(command, cwd=folder, check=True, capture_output=True)
            for name, command in commands.items()
        },
        agree=lambda *_: np.allclose(*(pl.read_csv(folder / name)["score"] for name in ("ours.csv", "theirs.csv"))),
    )


def r1(folder: Path) -> Iterator[Result]:
    with ExitStack() as running:
        tuned = running.enter_context(closing(Server()))
        with mock.patch.dict(MEMORY_SETTINGS, clear=True):
            plain = running.enter_context(closing(Server()))
        servers = {"predict in R as installed": plain, "predict in R with rowmill's memory settings": tuned}
        peers = {name: running.enter_context(closing(server.connect())) for name, server in servers.items()}
        for peer in peers.values():
            _train(peer, folder)
        yield _in_memory(peers, folder, ROWS_IN_MEMORY, None)
        yield _in_memory(peers, folder, ROWS_IN_MEMORY, tuned.address)
    yield _command(folder, 100_000, 1)
    yield _command(folder, 1000, 0.67)


ROWS = {"R1": r1}
