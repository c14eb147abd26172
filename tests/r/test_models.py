"""Models trained in R give R's own predictions, and the per-record form does what onyx-r does."""

import re

import numpy as np
import polars as pl
import pytest

import rowmill as rm
from tests.r.support import rscript, through

ROWS = 150
TRAIN = """
set.seed(1)
make <- function(n) {
  d <- data.frame(a = rnorm(n), b = runif(n) * 1e6, n = sample(50L, n, TRUE), kind = sample(c("x", "y", "é"), n, TRUE))
  d$kind <- factor(d$kind)
  d$y <- rbinom(n, 1, plogis(d$a + d$n / 50 - (d$kind == "x")))
  d
}
train <- make(400)
glm_fit <- glm(y ~ a + log(b) + poly(n, 2) + kind, binomial, train)
forest <- randomForest::randomForest(b ~ a + n + kind, train, ntree = 30)
save(glm_fit, file = "glm.RData")
saveRDS(forest, "forest.rds")
new <- make(ROWS)
writeBin(unname(predict(glm_fit, new, type = "response")), "glm.bin")
writeBin(unname(predict(forest, new)), "forest.bin")
new[c("a", "b")] <- lapply(new[c("a", "b")], sprintf, fmt = "%.17g")
write.csv(new, "new.csv", row.names = FALSE, fileEncoding = "UTF-8")
"""


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    rscript(f"setwd({str(folder)!r}); ROWS <- {ROWS}\n{TRAIN}")
    return folder


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize("batch_rows", [1, None])
@pytest.mark.parametrize("model", ["glm", "forest"])
def test_predictions_equal_those_of_r_bit_for_bit(trained, model, batch_rows, workers):
    if model == "glm":
        code = 'score <- function(d) predict(glm_fit, d, type = "response")'
        step = rm.r_function("score", code, trained / "glm.RData", returns=float)
    else:
        code = "library(randomForest); score <- function(d) predict(forest, d)"
        step = rm.r_function("score", code, trained / "forest.rds")
    rows, _ = through(step, trained / "new.csv", batch_rows=batch_rows, parallel=workers)
    assert rows["score"].to_numpy().tobytes() == (trained / f"{model}.bin").read_bytes()
    assert rows.drop("score").equals(pl.read_csv(trained / "new.csv", infer_schema=False))


@pytest.mark.parametrize(("batch_rows", "dtype"), [(1, pl.String), (7, pl.Categorical), (None, pl.String)])
@pytest.mark.parametrize("model", ["glm", "forest"])
def test_an_unseen_level_spoils_only_its_row(trained, f, model, batch_rows, dtype):
    data, bad = pl.read_csv(trained / "new.csv").head(20), rm.collect()
    data[11, "kind"] = "never seen"
    body = f'predict({"glm_fit" if model == "glm" else model}, d, type = "response")'
    step = f(body, "library(randomForest)", load=[trained / "glm.RData", trained / "forest.rds"])
    rows, _ = through(step, data.cast({"kind": dtype}), rejects=bad, batch_rows=batch_rows)
    assert rows["f"].to_list() == np.delete(np.fromfile(trained / f"{model}.bin")[:20], 11).tolist()
    assert bad.frame["record"].to_list() == [12]
    assert re.search("(?i)new (factor )?level", bad.frame["cause"][0])


def test_digits_that_are_a_models_levels_reach_it_as_such(f, working_directory):
    (working_directory / "in.csv").write_text("cyl,wt\n6,3\n4,2\n")
    fit = "fit <- lm(mpg ~ cyl + wt, transform(mtcars, cyl = factor(cyl), wt = cut(wt, c(0, 2.5, 9))))"
    rows, report = through(f("predict(fit, transform(d, wt = cut(wt, c(0, 2.5, 9))))", fit), "in.csv")
    expected = rscript(f"{fit}; cat(round(fitted(fit)[c(1, 3)], 6), sep = ' ')")
    assert rows["f"].to_list() == pytest.approx([float(value) for value in expected.split()], abs=1e-4)
    assert "cyl as character; wt as numeric" in report.notices[0]


TEXT_FOREST = "set.seed(1); t <- transform(iris, Species = paste(Species)); fit <- randomForest::randomForest({})\n"
BY_FORMULA = TEXT_FOREST.format("Sepal.Width ~ Species, t, ntree = 3")


@pytest.mark.parametrize("per_row", [False, True])
@pytest.mark.parametrize(
    "fit",
    [
        BY_FORMULA,
        TEXT_FOREST.format("t['Species'], t$Sepal.Width, ntree = 1"),
        TEXT_FOREST.format("Sepal.Width ~ Species, transform(t, Species = ordered(Species)), ntree = 1"),
        TEXT_FOREST.format("Sepal.Width ~ Species, transform(t, Species = nchar(Species)), ntree = 1"),
    ],
    ids=["text", "no formula", "ordered", "numbers"],
)
def test_a_forest_that_would_number_each_batchs_text_is_refused(f, fit, per_row):
    step = f("tryCatch(predict(fit, as.data.frame(d)), error = function(e) 0)", fit, per_row=per_row)
    with pytest.raises(rm.JobError, match=r"'Species' as text.*levels="):
        through(step, {"Species": ["virginica"]}, rejects=rm.collect())


def test_a_forest_that_was_trained_on_text_is_right_once_it_gets_the_levels(f):
    step = f("predict(fit, transform(d, Species = ordered(Species, levels(iris$Species))))", BY_FORMULA)
    rows, _ = through(step, {"Species": ["virginica", "setosa"]}, batch_rows=1)
    expected = rscript(f"{BY_FORMULA}cat(sprintf('%a', predict(fit, t)[c(150, 1)]))")
    assert rows["f"].to_list() == [float.fromhex(value) for value in expected.split()]


def test_a_matrix_gives_a_column_for_each_of_its_own(f):
    fit = "fit <- lm(dist ~ speed, cars)"
    rows, _ = through(f('predict(fit, d, interval = "confidence")', fit), {"speed": [10, 20]}, batch_rows=1)
    assert rows.columns == ["speed", "f_fit", "f_lwr", "f_upr"]
    assert rows["f_fit"].round(3).to_list() == [21.745, 61.069]


ONE_TO_FIVE = [{"n": n} for n in range(1, 6)]


def test_onyx_r_sourced_function():
    step = rm.r_function("rfun", "rfun <- function(segment) list(n = segment$n + 1)", per_row=True)
    assert through(step, ONE_TO_FIVE)[0].to_dicts() == [{"n": n} for n in range(2, 7)]


def test_onyx_r_assigned_values():
    code = "rfun <- function(segment) list(n = segment$n + one * nested$two)"
    step = rm.r_function("rfun", code, assign={"one": 1, "nested": {"two": 2}}, per_row=True)
    assert through(step, ONE_TO_FIVE)[0].to_dicts() == [{"n": n} for n in range(3, 8)]


@pytest.mark.parametrize("as_bytes", [False, True])
def test_onyx_r_loaded_data(working_directory, as_bytes):
    rscript('loaded <- 1:10; save(loaded, file = "data.RData")')
    load = (working_directory / "data.RData").read_bytes() if as_bytes else "data.RData"
    step = rm.r_function("rfun", "rfun <- function(segment) list(n = segment$n + loaded)", load, per_row=True)
    assert through(step, ONE_TO_FIVE)[0].to_dicts() == [{"n": list(range(n + 1, n + 11))} for n in range(1, 6)]


@pytest.mark.parametrize("from_text", [False, True])
def test_r_reads_the_lists_of_nested_neighbours(f, working_directory, from_text):
    table = pl.DataFrame({"x": [0.0, 1, 10], "price": [2, 4, 9], "name": list("abc")})
    table.write_csv("shops.csv")
    shops = rm.Reference.build("shops.csv" if from_text else table, on="x")
    out = rm.collect()
    score = f('data.frame(mean = sapply(d$ref_price, mean), names = sapply(d$ref_name, paste, collapse = ""))')
    rm.Pusher().always(rm.nearest(shops, k=2, nest=True), score, out).push({"x": [0.2, 9.0]})
    assert out.frame.select("mean", "names").rows() == [(3.0, "ab"), (6.5, "cb")]
    assert out.frame["ref_price"][0].to_list() == (["2", "4"] if from_text else [2, 4])


def test_a_matrix_that_drops_to_a_vector_for_one_row(f):
    rows, _ = through(f("cbind(a = d$x, b = -d$x)[, 1:2]"), {"x": [1, 2, 3]}, batch_rows=2)
    assert rows["f_a", "f_b"].rows() == [(1, -1), (2, -2), (3, -3)]


@pytest.mark.parametrize(
    "body",
    [
        "{ d$y <- 2 * d$x; d[order(d$x), 'y', drop = FALSE] }",
        "data.frame(y = round(predict(lm(y ~ x, list(x = 1:2, y = c(2, 4))), d[order(d$x), , drop = FALSE])))",
        "data.frame(y = c(2, 4, 6))[d$x, , drop = FALSE]",
    ],
)
def test_row_names_in_another_order_shift_no_result(f, body):
    assert through(f(body), {"x": [3, 1, 2]})[0]["y"].to_list() == [6, 2, 4]


def test_a_model_that_was_trained_after_read_csv(f, working_directory):
    (working_directory / "in.csv").write_text("unit price,2nd,port,y\n1,0,,1\n2,1,S,7\n3,0,S,4\n4,1,,3\n9,0,,2\n")
    fit = f"fit <- lm(y ~ ., read.csv('{working_directory}/in.csv'))"
    rows, _ = through(f("predict(fit, d)", fit), "in.csv", batch_rows=2)
    expected = rscript(f"{fit}; cat(fitted(fit))")
    assert rows["f"].to_list() == pytest.approx([float(value) for value in expected.split()], abs=1e-5)
    assert rows.columns == ["unit price", "2nd", "port", "y", "f"]
