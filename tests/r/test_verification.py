"""Results that depend on the batch, random streams, list results and the description of errors."""

import polars as pl
import pytest

import rowmill as rm
from tests.r.support import rscript, through

ROW_COUNT = 300
# Sorted by `kind`, so that most batches have one level. Only one late row has a missing value.
ROWS = pl.DataFrame(
    {
        "x": [index / 8 for index in range(ROW_COUNT)],
        "kind": [["ship", "bus", "rail"][index // 100] for index in range(ROW_COUNT)],
        "sparse": [None if index == 233 else float(index) for index in range(ROW_COUNT)],
    }
)


@pytest.mark.parametrize("batch_rows", [1, 25, None])
@pytest.mark.parametrize(
    "expression",
    [
        "as.vector(scale(d$x))",
        "cumsum(d$x)",
        "as.integer(factor(d$kind))",
        "merge(d, data.frame(kind = c('bus', 'rail', 'ship'), rate = 1:3))$rate",
        "ifelse(is.na(d$sparse), mean(d$sparse, na.rm = TRUE), d$sparse)",
    ],
)
def test_batch_dependent_function_is_refused(f, working_directory, expression, batch_rows):
    step = f(f"data.frame(twice = 2 * d$x, result = {expression})")
    with pytest.raises(rm.JobError, match="depend on the batch: the column 'result'"):
        rm.Pusher(batch_rows=batch_rows, rejects="rejects.csv").always(step, "out.csv").push(ROWS)
    assert not list(working_directory.iterdir())


def test_random_function_needs_verify_false(f):
    with pytest.raises(rm.JobError, match=r"draws random numbers.*verify=False"):
        through(f("runif(nrow(d))"), ROWS)
    assert through(f("runif(nrow(d))", verify=False), ROWS)[0]["f"].n_unique() > ROW_COUNT - 2


def test_verification_leaves_the_seeded_stream_and_checks_the_other_columns(f):
    rows, _ = through(f("runif(nrow(d))", "set.seed(7)"), ROWS, batch_rows=20, parallel=1)
    expected = rscript(f"set.seed(7); cat(sprintf('%a', runif({ROW_COUNT})))")
    assert sorted(rows["f"]) == sorted(map(float.fromhex, expected.split()))
    with pytest.raises(rm.JobError, match="the column 'rank'"):
        through(f("data.frame(noise = runif(nrow(d)), rank = rank(d$x))", "set.seed(7)"), ROWS)


def test_processes_draw_distinct_streams_after_set_seed(f):
    body = "{ Sys.sleep(0.05); data.frame(pid = Sys.getpid(), draw = runif(nrow(d))) }"
    step = f(body, "set.seed(7)", returns={"pid": int, "draw": float}, verify=False)
    rows, _ = through(step, ROWS, batch_rows=20, parallel=2)
    assert rows["pid"].n_unique() == 2
    assert rows["draw"].n_unique() > ROW_COUNT - 2


def test_ties_that_a_forest_breaks_at_random_are_accepted(f, working_directory):
    rscript("saveRDS(randomForest::randomForest(data.frame(x = 1:40 / 1.1), gl(2, 1, 40), ntree = 2), 'model.rds')")
    rows, _ = through(f("predict(model, d)", "library(randomForest)", load="model.rds"), ROWS.select("x"))
    assert set(rows["f"]) == {"1", "2"}


def test_result_that_is_logical_in_some_batches(f):
    body = "ifelse(d$x > 1, 2, FALSE)"
    assert through(f(body), {"x": [2, 0]}, batch_rows=1)[0]["f"].to_list() == [2, 0]
    with pytest.raises(rm.JobError, match=r"logical for one batch.*returns="):
        through(f(body), {"x": [0, 2]}, batch_rows=1)
    assert through(f(body, returns=float), {"x": [0, 2]}, batch_rows=1)[0]["f"].to_list() == [0, 2]


@pytest.mark.parametrize("row_count", [1, 4, 5])
def test_list_of_columns_and_single_values_at_any_row_count(f, row_count):
    step = f("list(twice = 2 * d$x, negative = -d$x, df = 30L, day = as.Date('2024-01-02'))")
    rows, _ = through(step, {"x": range(row_count)})
    expected = [(x, 2 * x, -x, 30, "2024-01-02") for x in range(row_count)]
    assert rows.cast({"day": pl.String}).rows() == expected


@pytest.mark.parametrize("row_count", [1, 2])
def test_named_list_with_an_item_for_each_row(f, row_count):
    rows, _ = through(f("setNames(lapply(d$x, rep, 2), paste0('key', d$x))"), {"x": range(row_count)})
    assert rows["f"].to_list() == [[x, x] for x in range(row_count)]


@pytest.mark.parametrize("per_row", [False, True])
def test_error_has_the_call_stack(f, per_row):
    source = "get_rate <- function(kind) c(bus = 1)[[kind]]; compute_fare <- function(kind) 2 * get_rate(kind)"
    step = f("base::vapply(d$kind, function(kind) compute_fare(kind), 0)", source, per_row=per_row)
    stack = "R call stack: f > base::vapply > FUN > compute_fare > get_rate"
    with pytest.raises(rm.BadRowError, match=rf"record 2.*subscript out of bounds.*{stack}\.$"):
        through(step, {"kind": ["bus", "ship"]})


@pytest.mark.parametrize("per_row", [False, True])
@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("sigmoid(d$x)", 'could not find function "sigmoid"'),
        ("predict(model, d)", "object 'model' not found"),
        ("predict(structure(list(), class = 'fit'), d)", "no applicable method"),
        ("notInstalled::score(d)", "no package called"),
    ],
)
def test_missing_definition_is_a_job_error(f, body, message, per_row):
    with pytest.raises(rm.JobError, match=rf"{message}.*library\(\)"):
        through(f(body, per_row=per_row), {"x": [1, 2]}, rejects=rm.collect())


@pytest.mark.parametrize("body", ["get(d$name)", "{ if (d$name == 'pi') value <- pi; value }"])
def test_object_that_only_some_rows_lack_is_a_row_error(f, body):
    rows, report = through(f(body, per_row=True), {"name": ["unknown", "pi"]}, rejects=rm.collect())
    assert (rows["name"].to_list(), report.rejects) == (["pi"], 1)


@pytest.mark.parametrize("batch_rows", [1, None])
def test_function_that_fails_on_one_row_rejects_only_invalid_rows(f, batch_rows):
    fit = "fit <- lm(x * y ~ poly(x, y, degree = 2), expand.grid(x = 1:6, y = 1:6))"
    x_values = [-1 if index in (0, 2, 30) else index for index in range(40)]
    rejects = rm.collect()
    step = f("{ stopifnot(d$x >= 0); predict(fit, d) }", fit)
    rows, _ = through(step, {"x": x_values, "y": [0.5] * 40}, rejects=rejects, batch_rows=batch_rows)
    assert rejects.frame["record"].to_list() == [1, 3, 31]
    assert rows["f"].to_list() == pytest.approx([x / 2 for x in x_values if x >= 0])
