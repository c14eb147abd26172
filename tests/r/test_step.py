"""The step's behaviour in a job: text types, bad rows, messages and state."""

import polars as pl
import pytest

import rowmill as rm
from rowmill.engine import held
from tests.r.support import rscript, through

CLASSES = 'rep(paste(sapply(d, function(column) class(column)[1]), collapse = " "), nrow(d))'


def csv(folder, text, name="in.csv"):
    (folder / name).write_text(text)
    return folder / name


@pytest.mark.parametrize("batch_rows", [1, None])
def test_text_is_typed_once_for_the_run_and_written_as_it_was(f, working_directory, batch_rows):
    text = (
        "x,zip,country,day,moment,flag,sex,id,mixed\n"
        "NA,12345,NA,2024-01-02,2024-01-02,TRUE,F,1,1\n"
        " 1.50,00501,DE,,2024-01-02T03:04:05+01:00,NA,F,9007199254740993,x\n"
        "1e3,99999,US,NA,2024-01-02 03:04,false,F,3,y\n"
    )
    step = f(f"{{ d$classes <- {CLASSES}; d$twice <- d$x * 2; d$has <- !is.na(d$country); d }}")
    rows, report = through(step, csv(working_directory, text), batch_rows=batch_rows)
    assert rows.select(rows.columns[:9]).write_csv() == text
    assert set(rows["classes"]) == {"numeric character character Date POSIXct logical character character character"}
    assert rows.select("twice", "has").rows() == [(None, True), (3.0, True), (2000.0, True)]
    assert "x as numeric; zip, country, sex, id, mixed as character; day as Date" in report.notices[0]
    assert "'00501' would lose digits" in report.notices[1]


def test_types_override_the_guess(f, working_directory):
    path = csv(working_directory, "a,b,c\n01,2,3\n")
    rows, _ = through(f(CLASSES, types={"a": "integer", "B": "factor"}), rm.read(path, types={"c": str}))
    assert rows.row(0) == ("01", "2", "3", "integer factor character")


@pytest.mark.parametrize(
    ("values", "advice"),
    [('"1,5"\n"2,5"', "decimal_comma"), ("1\n2\nn/a", "null="), ("31/12/2024\n01/02/2024", "date_format=")],
)
def test_a_column_that_nearly_holds_numbers_or_dates_gets_a_notice(f, working_directory, values, advice):
    rows, report = through(f(CLASSES), csv(working_directory, f"x\n{values}\n"))
    assert rows["f"][0] == "character"
    assert advice in report.notices[1]


@pytest.mark.parametrize("batch_rows", [997, None])
@pytest.mark.parametrize("budget", [0, 1 << 30])
def test_the_first_rows_that_reach_the_step_decide(f, working_directory, monkeypatch, batch_rows, budget):
    monkeypatch.setattr(held, "_BYTES_IN_MEMORY", budget)
    lines = ["skip,words,"] * 3000 + ["take,1,"] * 10_000 + ["take,oops,", "take,9007199254740993,", "take,2,late"]
    path, bad, out = csv(working_directory, "kind,x,sparse\n" + "\n".join(lines)), rm.collect(), rm.collect()
    pusher = rm.Pusher(rejects=bad, batch_rows=batch_rows).always("all.csv")
    pusher.only_if(pl.col("kind") == "take", f("paste(d$x * 2, d$sparse)")).always(out).push(path)
    assert bad.frame["record"].to_list() == [13_001, 13_002]
    assert "'oops'" in bad.frame["cause"][0]
    assert "would round" in bad.frame["cause"][1]
    assert out.frame["f"].to_list() == [None] * 3000 + ["2 NA"] * 10_000 + ["4 late"]
    assert (working_directory / "all.csv").read_text().split() == path.read_text().split()


@pytest.mark.parametrize("batch_rows", [1, None])
def test_a_text_column_that_r_changes_keeps_its_other_values(f, working_directory, batch_rows):
    path = csv(working_directory, "x\n1.50\n700\nNA\n-1\n")
    rows, _ = through(f("{ d$x <- ifelse(d$x < 0, NA, pmin(d$x, 100)); d }"), path, batch_rows=batch_rows)
    assert rows["x"].to_list() == ["1.50", "100", "NA", None]
    rows, _ = through(f("{ d$x <- pmin(d$x, 100); d }", returns={"x": float}), path, batch_rows=batch_rows)
    assert rows["x"].to_list() == [1.5, 100, None, -1]


@pytest.mark.parametrize("per_row", [False, True])
def test_a_column_in_another_letter_case_is_found(f, working_directory, per_row):
    body = "{ d$X <- d$x; d$y <- round(predict(fit, d), 1) + d[['add']] + with(d, Own) + switch('a', a = , b = 0); d }"
    step = f(body, "fit <- lm(dist ~ speed, cars)", per_row=per_row)
    rows, _ = through(step, csv(working_directory, "SPEED,Add,x,Own\n10.0,1,7,0\n"))
    assert rows.to_dicts() == [{"SPEED": "10.0", "Add": "1", "x": "7", "Own": "0", "X": 7, "y": 22.7}]


@pytest.mark.parametrize("body", ["d$prize * 2", "data.frame(a = d[, 1], b = d$prize)"])
def test_a_misspelt_column_is_named_when_r_fails(f, body):
    with pytest.raises(rm.BadRowError, match=r"reads the column 'prize'.*Did you mean 'price'"):
        through(f(body), {"price": [1, 2]})


def test_null_stays_in_its_row(f):
    assert through(f("2 * d$x"), {"x": [1, None, 3]})[0]["f"].to_list() == [2, None, 6]


@pytest.mark.parametrize("body", ["d$x[-1]", "sum(d$x)", "c(d$x, 0)", "d[1:2, , drop = FALSE]"])
def test_a_result_of_the_wrong_length_ends_the_run(f, working_directory, body):
    with pytest.raises(rm.RError, match=r"length \d for 4 rows"):
        rm.Pusher(rejects="bad.csv").always(f(body), "out.csv").push({"x": [1, 2, 3, 4]})
    assert not list(working_directory.iterdir())


def test_a_row_that_the_function_drops_is_a_bad_row(f):
    data, bad = {"x": [1, None, 3]}, rm.collect()
    with pytest.raises(rm.BadRowError, match=r"record 2.*length 0 for 1 row\."):
        through(f("2 * na.omit(d$x)"), data)
    assert through(f("2 * na.omit(d$x)"), data, rejects=bad)[0].rows() == [(1, 2), (3, 6)]


@pytest.mark.parametrize(("kept", "is_slow"), [("", False), ("[-3]", False), ("[c(1, 4)]", True)])
def test_rows_that_r_reorders_keep_their_own_results(f, working_directory, kept, is_slow):
    lines = [f"{'cab'[n % 3]},{n}.50,2024-01-0{n % 9 + 1},{n}" for n in range(36)]
    path = csv(working_directory, "key,x,day,unseen\n" + "\n".join(lines))
    body = f"transform(merge(d, data.frame(key = letters, y = 1:26)), y = x * y){kept}"
    rows, report = through(f(body, columns=["key", "x", "day"]), path)
    assert rows.drop("y").write_csv().split() == path.read_text().split()
    assert rows["y"].to_list() == [(n + 0.5) * [3, 1, 2][n % 3] for n in range(36)]
    assert any("another order" in notice for notice in report.notices) == is_slow


def test_values_that_happen_to_be_swapped_are_not_taken_for_moved_rows(f):
    rows, _ = through(f("data.frame(x = 1 - d$x, was = d$x)"), {"x": [0.0, 1, 1, 0]})
    assert rows.rows() == [(1, 0), (0, 1), (0, 1), (1, 0)]


@pytest.mark.parametrize("returns", [None, {"y": int}])
def test_each_record_is_called_once_though_some_fail(f, working_directory, returns):
    body = '{ calls <<- calls + 1; if (d$x %% 2 == 0) stop("even ", d$x); d$y <- calls; d }'
    step, bad = f(body, "calls <- 0", per_row=True, returns=returns, types={"x": "numeric"}), rm.collect()
    rows, _ = through(step, csv(working_directory, "x\n1\n2\noops\n3\n4\n"), rejects=bad)
    assert rows.rows() == [("1", 1), ("3", 3)]
    assert [cause[:15] for cause in bad.frame["cause"]] == ["R error: even 2", "column 'x' hold", "R error: even 4"]


def test_a_function_for_one_record_still_works_and_gets_a_hint(f):
    rows, report = through(f('if (d$x > 1) "high" else "low"'), {"x": [1, 2, 3]})
    assert rows["f"].to_list() == ["low", "high", "high"]
    assert "per_row=True" in report.notices[0]


@pytest.mark.parametrize("per_row", [False, True])
def test_what_r_says_reaches_the_user(f, per_row):
    body = '{ message("héllo"); print("shown"); if (any(d$x == 3)) stop("no threes"); sqrt(d$x) }'
    with pytest.raises(rm.BadRowError, match=r"record 2.*r_function\(f\): R error: no threes\.$"):
        through(f(body, per_row=per_row), {"x": [1, 3]})
    _, report = through(f(body, per_row=per_row), {"x": [-1]})
    assert report.notices == ["R message: héllo", "R warning: NaNs produced (in sqrt)", 'R printed: [1] "shown"']


def test_a_function_that_fails_on_every_row_is_pointed_out(f):
    _, report = through(f("stop('no model')"), {"x": range(40)}, rejects=rm.collect())
    assert report.rejects == 40
    assert "every row so far" in report.notices[0]


def test_a_chatty_function_does_not_flood_the_report(f):
    _, report = through(f("{ message(d$x); 1 }", per_row=True), {"x": range(500)}, batch_rows=50)
    assert len(report.notices) == 101
    assert "not shown" in report.notices[-1]


def test_source_load_and_assign_apply_in_order_once_for_each_worker(working_directory):
    rscript('a <- b <- "loaded"; save(a, b, file = "my data.RData"); saveRDS("rds", "model.rds", compress = "xz")')
    (working_directory / "a (1).R").write_bytes(b"\xef\xbb\xbfa <- b <- c <- 'sourc\xc3\xa9d'\r\nrm(list = 'a')\r\n")
    code = """cat(Sys.getpid(), "\\n", file = "starts", append = TRUE)
      f <- function(d) { Sys.sleep(0.02); data.frame(pid = Sys.getpid(), seen = paste(a, b, c, model)) }"""
    load, returns = ["my data.RData", working_directory / "model.rds"], {"pid": int, "seen": str}
    step = rm.r_function("f", ["a (1).R", code], load, {"b": "assigned"}, returns=returns)
    for path in list(working_directory.iterdir()):
        path.unlink()
    rows, _ = through(step, {"x": range(30)}, batch_rows=1, parallel=3)
    assert set(rows["seen"]) == {"loaded assigned sourcéd rds"}
    assert sorted(map(int, (working_directory / "starts").read_text().split())) == sorted(set(rows["pid"]))
    assert rows["pid"].n_unique() == 3


def test_the_users_names_cannot_break_the_runtime(f):
    clobber = "closeAllConnections(); c <- list <- lapply <- pack <- function(...) stop('masked')"
    assert through(f("d$x", f"rm(list = ls(all.names = TRUE)); {clobber}"), {"x": [1]})[0]["f"].to_list() == [1]


def test_a_function_of_a_package(shared_server):
    rows, _ = through(rm.r_function("base::rowSums", server=shared_server), {"a": [1, 2], "b": [3, 4]})
    assert rows["rowSums"].to_list() == [4, 6]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"source": "scor.R"}, "Cannot read scor.R"),
        ({"source": "score <- function(d) {"}, "unexpected end of input"),
        ({"source": "library(notThere)"}, "no package called .notThere"),
        ({"source": "scores <- function(d) 1"}, "R has no function 'score'.*Did you mean 'scores'"),
        ({"load": b"not R's"}, "loading the bytes of load=.*unknown input format"),
        ({"load": b""}, "loading the bytes of load="),
        ({"types": {"x": "numerik"}}, "Did you mean 'numeric'"),
        ({"columns": "y"}, "no column 'y'"),
        ({"timeout": 0}, "above 0"),
        ({"source": "score <- function(d) data.frame(z = d$x)", "returns": float}, "returns= declares"),
    ],
)
def test_a_faulty_job_is_refused_and_writes_nothing(working_directory, shared_server, options, message):
    with pytest.raises(rm.JobError, match=message):
        rm.Pusher().always(rm.r_function("score", server=shared_server, **options), "out.csv").push({"x": [1]})
    assert not list(working_directory.iterdir())


def test_returns_checks_later_steps_first_and_refuses_what_does_not_fit(f, working_directory):
    with pytest.raises(rm.JobError, match="no column 'g'"):
        rm.Pusher().always(f("quit()", returns=int), pl.col("g") + 1).push({"x": [1]})
    bad = rm.collect()
    assert through(f("d$x / 2", returns=int), {"x": [2, 3]}, rejects=bad)[0].rows() == [(2, 1)]
    assert "'1.5'" in bad.frame["cause"][0]


@pytest.mark.parametrize(
    ("body", "options", "header"),
    [
        ("d$x * 2", {}, "x,f"),
        ("data.frame(f = d$x, g = d$x)", {}, "x,f,g"),
        ("if (nrow(d)) d$x else stop('no rows')", {}, "x,f"),
        ("d$x", {"per_row": True}, "x,f"),
        ("quit()", {"returns": {"f": float, "h": str}}, "x,f,h"),
    ],
)
def test_a_delivery_in_which_no_row_reaches_r(f, working_directory, body, options, header):
    pusher = rm.Pusher().only_if(pl.col("x") == "1", rm.stop()).always(f(body, **options))
    report = pusher.only_if(pl.col("f") > 0.9, "high.csv").always("all.csv").push(csv(working_directory, "x\n1\n"))
    assert (working_directory / "high.csv").read_text() == (working_directory / "all.csv").read_text() == header + "\n"
    assert not report.notices


def test_repeated_delivery_is_scored_with_current_script_model_and_value(working_directory, shared_server):
    path = csv(working_directory, "id\n1\n")

    def push_and_read_score():
        step = rm.r_function("f", "f.R", "model.rds", {"k": k}, server=shared_server)
        job = rm.Pusher().always(rm.changes("state", key="id")).only_if(pl.col("_change") == "new", step, "out.csv")
        job.push(path)
        return pl.read_csv("out.csv")["f"].item()

    k = [1]
    (working_directory / "f.R").write_text("f <- function(d) d$id + model + k")
    rscript('saveRDS(1, "model.rds"); saveRDS(2, "next.rds")')
    assert push_and_read_score() == 3
    (working_directory / "f.R").write_text("f <- function(d) d$id * model + k")
    assert push_and_read_score() == 2
    (working_directory / "next.rds").replace(working_directory / "model.rds")
    assert push_and_read_score() == 3
    k = [2]
    assert push_and_read_score() == 4
