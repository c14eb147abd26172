"""Models with text, digit and ordered factors give the predictions that they give in R, or are refused."""

import polars as pl
import pytest

import rowmill as rm
from rowmill.cli import main
from tests.r.support import rscript, through

# No factor's levels are sorted, and the rows are, so that most batches lack some level.
LEVELS = {"carrier": ["ship", "a b", "rail"], "zone": [30, 5, 10], "size": ["small", "medium", "large"]}
# By name: the training call, and the prediction on `d`.
RECORDING_MODELS = {
    "lm": ("lm(full, training)", "predict(model, d)"),
    "glm": ("glm(update(full, label ~ .), binomial, training)", "predict(model, d)"),
    "glm_on_codes": ("glm(y ~ as.integer(zone) + I(size > 'small'), data = training)", "predict(model, d)"),
    "gam": ("mgcv::gam(y ~ s(x) + s(zone, bs = 're') + carrier + size, data = training)", "predict(model, d)"),
    "rpart": ("rpart::rpart(full, training, cp = 0.001)", "predict(model, d)"),
    "gbm": ("gbm::gbm(full, 'gaussian', training, n.trees = 40)", "gbm::predict.gbm(model, newdata = d, 40)"),
    "naiveBayes": ("e1071::naiveBayes(update(full, label ~ .), training)", "predict(model, d, type = 'raw')[, 2]"),
    "ordering_ranger": (
        "ranger::ranger(full, training, num.trees = 9, respect.unordered.factors = 'order')",
        "predict(model, data = d, num.threads = 1)$predictions",
    ),
    "unordered_forest": ("randomForest::randomForest(y ~ carrier + zone, training, ntree = 9)", "predict(model, d)"),
    "text_svm": ("e1071::svm(y ~ x + carrier, training)", "predict(model, d)"),
    "digit_svm": ("e1071::svm(y ~ x + zone, training)", "predict(model, d)"),
    "ordered_svm": ("e1071::svm(y ~ x + size, training)", "predict(model, d)"),
}
MODELS_WITHOUT_LEVELS = {
    "ranger": ("ranger::ranger(full, training, num.trees = 9)", "predict(model, d, num.threads = 1)$predictions"),
    "randomForest": ("randomForest::randomForest(full, training, ntree = 9)", "predict(model, d)"),
    "svm": ("e1071::svm(full, training)", "predict(model, d)"),
}
MODELS = RECORDING_MODELS | MODELS_WITHOUT_LEVELS
TRAINING_DATA = """
set.seed(1)
draw <- function(levels, ...) factor(sample(levels, 300, TRUE), levels, ...)
training <- data.frame(
  x = round(runif(300), 3), carrier = draw(c("ship", "a b", "rail")), zone = draw(c(30, 5, 10)),
  size = draw(c("small", "medium", "large"), ordered = TRUE)
)
training$y <- with(training, x + c(0, 3, 1)[carrier] + c(2, 0, 4)[zone] + c(0, 1, 3)[size] + rnorm(300))
training$label <- factor(training$y + rnorm(300, sd = 2) > 5)
full <- y ~ x + carrier + zone + size
d <- head(training, 22)[1:4]
d <- d[order(d$carrier, d$zone), ]
write.csv(d, "rows.csv", row.names = FALSE)
expected <- list()
"""
LOAD_PACKAGES = "for (name in c('e1071', 'gbm', 'mgcv', 'randomForest', 'ranger', 'rpart')) loadNamespace(name)"


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("factors")
    training_code = "".join(
        f"model <- {training}; saveRDS(model, '{name}.rds'); expected${name} <- as.vector({prediction})\n"
        for name, (training, prediction) in MODELS.items()
    )
    rscript(f"setwd({str(directory)!r})\n{TRAINING_DATA}{training_code}write.csv(expected, 'expected.csv')")
    return directory


def assert_equals_r(scores, model_directory, model_name):
    expected = pl.read_csv(model_directory / "expected.csv")[model_name]
    assert scores.to_list() == pytest.approx(expected.to_list(), rel=1e-12), model_name


@pytest.mark.parametrize(("batch_rows", "is_typed"), [(1, False), (7, False), (None, False), (7, True)])
@pytest.mark.parametrize(
    ("models", "levels"), [(RECORDING_MODELS, None), (MODELS_WITHOUT_LEVELS, LEVELS)], ids=["recorded", "declared"]
)
def test_predictions_equal_those_of_r(f, model_directory, models, levels, batch_rows, is_typed):
    """The typed input has `zone` as integers and `carrier` as a Categorical."""
    columns = [f"{name} = local({{ model <- fit_{name}; as.vector({models[name][1]}) }})" for name in models]
    load = {f"fit_{name}": model_directory / f"{name}.rds" for name in models}
    step = f(f"data.frame({', '.join(columns)})", LOAD_PACKAGES, load=load, levels=levels)
    path = model_directory / "rows.csv"
    data = pl.read_csv(path, schema_overrides={"carrier": pl.Categorical}) if is_typed else path
    rows, _ = through(step, data, batch_rows=batch_rows, parallel=1)
    for name in models:
        assert_equals_r(rows[name], model_directory, name)


@pytest.mark.parametrize("model_name", ["glm", "gam", "rpart", "gbm", "digit_svm", "ranger", "randomForest"])
def test_command_without_a_function_calls_predict(model_directory, shared_server, model_name):
    options = ["--levels=carrier=ship,a b,rail", "--levels=zone=30,5,10", "--levels=size=small,medium,large"]
    options = options if model_name in MODELS_WITHOUT_LEVELS else []
    paths = [str(model_directory / "rows.csv"), f"--load={model_directory / model_name}.rds"]
    assert main(["r", *paths, *options, f"--server={shared_server}", "-o", "out.csv"]) == 0
    assert_equals_r(pl.read_csv("out.csv")["predict"], model_directory, model_name)


def test_assigned_values_are_arguments_of_the_default_predict(model_directory, shared_server):
    step = rm.r_function(load=model_directory / "naiveBayes.rds", assign={"type": "raw"}, server=shared_server)
    rows, _ = through(step, model_directory / "rows.csv")
    assert_equals_r(rows["predict_TRUE"], model_directory, "naiveBayes")


@pytest.mark.parametrize(
    ("model_names", "columns", "message"),
    [
        (["naiveBayes"], ["x", "zone", "size"], "needs the column 'carrier'"),
        (["lm", "rpart"], None, "there are several: lm, rpart"),
    ],
)
def test_default_predict_refuses_a_wrong_job(model_directory, shared_server, model_names, columns, message):
    load = [model_directory / f"{name}.rds" for name in model_names]
    with pytest.raises(rm.JobError, match=message):
        through(rm.r_function(load=load, columns=columns, server=shared_server), model_directory / "rows.csv")


@pytest.mark.parametrize(
    ("model_name", "column", "types"),
    [
        ("ranger", "carrier", {"carrier": "factor"}),
        ("ranger", "zone", None),
        ("randomForest", "size", None),
        ("svm", "zone", None),
        ("svm", "size", None),
    ],
)
def test_missing_levels_are_refused_with_the_column_named(model_directory, shared_server, model_name, column, types):
    levels = {name: labels for name, labels in LEVELS.items() if name != column}
    load = model_directory / f"{model_name}.rds"
    step = rm.r_function(load=load, levels=levels, types=types, server=shared_server, verify=False)
    with pytest.raises(rm.JobError, match=f"column '{column}'.*levels="):
        through(step, model_directory / "rows.csv", rejects=rm.collect())


def test_levels_apply_to_a_model_that_the_function_loads(f, model_directory):
    body = f"predict(readRDS('{model_directory}/text_svm.rds'), transform(d, carrier = factor(carrier)))"
    rows, _ = through(f(body, "library(e1071)"), model_directory / "rows.csv", batch_rows=7)
    assert_equals_r(rows["f"], model_directory, "text_svm")


def test_forest_on_small_integers_needs_a_type_only_outside_their_range(f):
    fit = "t <- data.frame(n = rep(1:3, 20)); fit <- randomForest::randomForest(t, 10 * t$n + 1:60 / 1e6, ntree = 3)"
    rows, report = through(f("round(predict(fit, d))", fit), {"n": [3, 1]})
    assert rows["f"].to_list() == [30, 10]
    assert "'n' was a factor" in report.notices[0]
    with pytest.raises(rm.JobError, match="column 'n'"):
        through(f("predict(fit, d)", fit), {"n": [0]})
    assert through(f("round(predict(fit, d))", fit, types={"n": float}), {"n": [0]})[0]["f"].to_list() == [10]


def test_declared_levels_give_the_codes_and_reject_other_values(f, working_directory):
    (working_directory / "in.csv").write_text("size,zone\nlarge,5\nhuge,5\nNA,30\nsmall,\n")
    rejects = rm.collect()
    levels = {"size": LEVELS["size"], "zone": LEVELS["zone"]}
    step = f("data.frame(big = d$size > 'small', code = as.integer(d$zone))", levels=levels, types={"size": "ordered"})
    rows, _ = through(step, "in.csv", rejects=rejects)
    assert rows["big", "code"].rows() == [(True, 2), (None, 1), (False, None)]
    assert rejects.frame["cause"].to_list() == ["column 'size' holds 'huge', which is not in levels="]


def test_job_file_takes_levels_and_verify(working_directory, shared_server):
    (working_directory / "in.csv").write_text("zone\n5\n30\n")
    (working_directory / "job.toml").write_text(f"""input = "in.csv"
        [[step]]
        [step.r_function]
        name = "f"
        source = "f <- function(d) as.integer(d$zone) + round(runif(nrow(d)) / 10, 5)"
        levels = {{ zone = [30, "5"] }}
        verify = false
        server = "{shared_server}"
        [[step]]
        write = "out.csv"
    """)
    assert main(["run", "job.toml"]) == 0
    assert pl.read_csv("out.csv")["f"].floor().to_list() == [2, 1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"levels": ["a"]}, "maps column names"),
        ({"levels": {"x": "ab"}}, "needs a list"),
        ({"levels": {"x": {"a", "b"}}}, "needs a list"),
        ({"levels": {"x": [1, "1"]}}, "duplicate level"),
        ({"levels": {"y": ["a"]}}, "no column 'y'"),
        ({"levels": {"x": ["a"]}, "types": {"x": "numeric"}}, "cannot be numeric"),
        ({"types": {"x": "ordered"}}, "needs its order"),
    ],
)
def test_invalid_levels_are_refused(f, options, message):
    with pytest.raises(rm.JobError, match=message):
        through(f("1", **options), {"x": ["a"]})
