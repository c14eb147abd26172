"""`rowmill run` gives what the same job gives in Python, and explains a faulty file before touching anything."""

import inspect
import re
from pathlib import Path

import polars as pl
import pytest

import rowmill as rm
from rowmill.cli import job_file, main
from rowmill.cli.job_calls import signature
from tests.helpers import csv_rows, save
from tests.r.support import require_r

pytestmark = pytest.mark.usefixtures("working_directory")
ORDERS = "id,customer,price\n1,ann,9\n2,bob,10.50\n3,ann,2\n4,cy,7\n"
INPUT = 'input = { path = "orders.csv", types = { price = "float" } }\n'


@pytest.fixture
def run(working_directory, capfd):
    save("orders.csv", ORDERS)

    def command(text, *arguments):
        status = main(["run", save("job.toml", text), *arguments])
        return status, capfd.readouterr().err

    return command


def column(path, name):
    return [row[name] for row in csv_rows(path)]


def test_a_job_equals_its_python(run):
    save("towns.csv", "name;town\nann;Oslo\nbob;Rome\ncy;Oslo\n")
    status, err = run(
        f"""label = "orders"
        batch_rows = 2
        {INPUT}
        [[step]]
        set = {{ tax = "price / 4", total = "price + tax" }}
        join = {{ other = {{ path = "towns.csv", sep = ";" }}, on = "customer", right_on = "name" }}
        hash_columns = ["hash", "id", "town"]
        row_number = true

        [[step]]
        only_if = "total > 10 AND customer <> 'cy'"
        write = [{{ path = "toml/dear.csv", columns = ["id", "total"] }}, {{ path = "toml/dear.jsonl" }}]
        stop = true

        [[step]]
        aggregate = {{ output = {{ path = "toml/n.csv", sep = ";" }}, by = "town", n = "count(*)", s = "sum(price)" }}
        sort = {{ by = ["town", "price"], descending = true }}
        write = "toml/rest.csv"
        """
    )
    assert (status, err[:19]) == (0, "orders: 4 rows read"), err
    price = pl.col("price")
    (
        rm.Pusher()
        .always((price / 4).alias("tax"), (price + pl.col("tax")).alias("total"))
        .always(rm.join("towns.csv", "customer", right_on="name"), rm.hash_columns("hash", "id", "town"))
        .always(rm.row_number())
        .only_if(pl.col("total") > 10, rm.write("py/dear.csv", ["id", "total"]), "py/dear.jsonl", rm.stop())
        .always(rm.aggregate(rm.write("py/n.csv", sep=";"), "town", n=pl.len(), s=price.sum()))
        .always(rm.sort("town", "price", descending=True), "py/rest.csv")
        .push(rm.read("orders.csv", types={"price": float}))
    )
    ours, theirs = ({path.name: path.read_text() for path in Path(folder).iterdir()} for folder in ("toml", "py"))
    assert ours == theirs
    assert column("toml/rest.csv", "id") == ["4", "3"]


def test_key_maps_are_named_once_and_shared(run):
    status, err = run(
        f"""{INPUT}
        [key_map.seen]
        key = "customer"
        [key_map.visits]
        path = "visits"
        key = "customer"
        value = "count"
        [[step]]
        add = {{ key_map = "visits", amount = 1 }}
        get = "visits"
        [[step]]
        if_dup = "seen"
        write = "again.csv"
        """
    )
    assert status == 0, err
    assert [(row["id"], row["count"]) for row in csv_rows("again.csv")] == [("3", "2")]
    assert run('input = { key_map = "v" }\nkey_map.v = { path = "visits" }\n[[step]]\nwrite = "all.csv"')[0] == 0
    assert sorted(column("all.csv", "customer")) == ["ann", "bob", "cy"]


def test_references_and_inputs_side_by_side(run):
    rm.Reference.build({"price": [0.0, 10.0]}, on="price").save("index")
    save("more.csv", "note\na\nb\nc\nd\n")
    status, err = run(
        """input = { side_by_side = ["orders.csv", { path = "more.csv" }] }
        [[step]]
        nearest = { reference = "index", k = 1 }
        write = "out.csv"
        """
    )
    assert status == 0, err
    assert (column("out.csv", "knn_index"), column("out.csv", "note")) == (list("1101"), list("abcd"))


def test_the_command_line_takes_the_place_of_the_files_values(run):
    save("other.csv", "id,customer,price\n5,di,N/A\n6,ed,1\n7,fay,2\n")
    text = f'limit = 1\nquiet = true\n{INPUT}[[step]]\nset.twice = "price * 2"\nwrite = "out.csv"'
    assert run(text, "--dry-run") == (0, "")
    assert not Path("out.csv").exists()
    assert run(text)[0] == 0
    assert column("out.csv", "twice") == ["18.0"]
    assert run(text, "other.csv", "--limit=2", "--null=N/A")[0] == 0
    assert column("out.csv", "twice") == ["", "2.0"]


def test_a_stateful_job_is_applied_once(run):
    text = '\ufeffinput = "orders.csv"\r\n[[step]]\r\nchanges = { state = "s", key = "id" }\r\nwrite = "out.csv"\r\n'
    assert run(text)[0] == 0
    assert "already applied" in run(text)[1]
    assert column("out.csv", "_change") == ["new"] * 4


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("reject = 'bad.csv'", "job.toml: unknown key 'reject'. Did you mean 'rejects'"),
        ("[[steps]]", "Did you mean 'step'"),
        ("[step]\nstop = true", r"\[\[step\]\]"),
        ("[[step]]\nwrit = 'a.csv'", r"\[\[step\]\] 1: unknown key 'writ'. Did you mean 'write'"),
        ("[[step]]\nwrite = { path = 'a.csv', colums = 'id' }", "write: unknown key 'colums'. Did you mean 'columns'"),
        ("[[step]]\nnearest = { reference = { data = 'none.csv', latlong = 'x' } }", "Did you mean 'latlon'"),
        ("[[step]]\nnearest.reference.data = 'none.csv'\n[[step]]\nstpo = true", "2: unknown key 'stpo'"),
        ("[[step]]\nchanges = { state = 's' }", "changes: the key 'key' is missing"),
        ("[[step]]\nchanges = { state = 's', key = 'id', old = 'no' }", "old: expected true or false, found text"),
        ("[[step]]\nchanges = { state = 's', key = ['id', 2] }", "key, item 2: expected text, found a whole number"),
        ("[[step]]\nchanges = { state = 's', key = 'id', mode = 'snap' }", r"1, changes: .*Did you mean 'snapshot'"),
        ("[[step]]\nwrite = 'a.csv'\ncolumns = 'id'", "'columns' is an option of write"),
        ("[[step]]\nstop = true\nlimit = 1", "'limit' is an option of the job"),
        ("[[step]]\nstop = false", "give true, or leave it out"),
        ("[[step]]\nstop = true\nonly_if = 'id = 1'", "Put it first"),
        ("[[step]]\nonly_if = 'true'\nif_dup = 'a'", "takes one condition"),
        ("[[step]]\nonly_if = 'id >'", "cannot read the SQL"),
        ("[[step]]\nset.x = 'id price'", "cannot read the SQL"),
        ("[[step]]\nonly_if = true", "expected SQL text"),
        ("[[step]]\nonly_if = 'id = 1'", "To drop the rows that meet it"),
        ("[[step]]\nonly_if = 'customer = Zebedee'\nstop = true", "text takes single quotes: 'Zebedee'"),
        ("[[step]]\nwhere = 'true'", "Did you mean 'only_if'"),
        ("output = 'a.csv'", "A step goes under the line"),
        ("label = orders", "Text takes quotes"),
        ("[[step]]\nwrite = 'a.csv'\nwrite = 'b.csv'", "A key comes twice"),
        ("[[step]]\nnearest = { reference = 'orders.csv' }", "data = FILE"),
        ("[[step]]\nonly_if = \"custmer = 'x'\"\nstop = true", "Did you mean 'customer'"),
        ("[[step]]\nonly_if = 'price > 9'\nstop = true", "text, as it was read"),
        ("[[step]]\nonly_if = 'price > id'\nstop = true", "text, as it was read"),
        ("[[step]]\nonly_if = 'price BETWEEN id AND customer'\nstop = true", "text, as it was read"),
        ("[[step]]\nset.sum = 'price + id'", "text, as it was read"),
        ("[[step]]\nset.most = 'greatest(price, id)'", "text, as it was read"),
        ("[[step]]\naggregate = { output = 'a.csv', most = 'max(price)' }", "text, as it was read"),
        ("[[step]]\nset.mean = 'avg(CAST(price AS DOUBLE))'", "looks across rows"),
        ("[[step]]\nonly_if = 'id IN (SELECT 1)'\nstop = true", "column"),
        ("[key_map.seen]\nkey = 'id'\n[[step]]\nput = 'sean'", "Did you mean 'seen'"),
        ("[[step]]\nmap_rows = 'os.system'", "unknown key 'map_rows'"),
        ("parallel = 'two'\n[[step]]\nstop = true", "parallel must be a whole number"),
        ("[[step]\n", "not valid TOML.*line 2"),
        ("", "has no steps"),
    ],
)
def test_a_faulty_file_is_explained(run, text, message):
    status, err = run(f"input = 'orders.csv'\n{text}")
    assert status == 2
    assert re.search(message, err), err
    assert sorted(path.name for path in Path().iterdir()) == ["job.toml", "orders.csv"]


def test_a_file_that_cannot_be_read(run, capfd):
    assert run("[[step]]\nstop = true")[1].startswith("rowmill: job.toml has no input")
    assert "not UTF-8" in run("label = 'é'".encode("utf-16"))[1]
    assert main(["run", "none.toml"]) == 2
    assert "Cannot read none.toml" in capfd.readouterr().err


def test_a_misplaced_address_is_not_shown(run):
    status, err = run("input = 'orders.csv'\n[[step]]\nwrite = { path = 'a', header = 'postgresql://u:s3cret@h/d' }")
    assert status == 2
    assert "s3cret" not in err


def test_the_manual_names_every_step_and_condition():
    manual = (Path(__file__).parent.parent / "docs/job-files.md").read_text()
    assert [name for name in [*job_file.step_functions(), *job_file.conditions()] if f"`{name}`" not in manual] == []
    assert {"r_function", "put", "only_if"} <= {*job_file.step_functions(), *job_file.conditions()}


@pytest.mark.service
def test_the_manuals_files_run(run):
    manual = (Path(__file__).parent.parent / "docs/job-files.md").read_text()
    orders, visits = re.findall(r"^```toml\n(.*?)^```", manual, re.MULTILINE | re.DOTALL)
    save("visits.csv", "visitor,page\na,home\na,shop\nb,home\n")
    assert run(visits)[0] == 0
    assert (column("first-visits.csv", "visitor"), rm.KeyMap("state/pages").lookup("home")["views"]) == (
        ["a", "b"],
        2,
    )

    require_r()
    save("orders.1.csv", "id,price,quantity,country\n1,600,2,US\n2,600,2,DE\n")
    assert run(orders)[0] == 0
    assert (column("out/review.csv", "id"), pl.read_parquet("out/scored.parquet").rows()) == (["1"], [("2", 1200, 600)])


def test_the_manuals_sql(run):
    save("days.csv", "day,unit price\n2024-02-29,10\n2024-03-01,9\n2024-03-02,\n")
    status, err = run(
        """input = { path = "days.csv", types = { day = "date" } }
        [[step]]
        only_if = "day >= DATE '2024-03-01'"
        set.size = '''CASE WHEN "unit price" IS NULL THEN 'none' WHEN CAST("unit price" AS INT) > 8 THEN 'high' END'''
        write = "out.csv"
        """
    )
    assert status == 0, err
    assert column("out.csv", "size") == ["high", "none"]


def test_every_argument_has_an_annotation_to_go_by():
    for function in [*job_file.step_functions().values(), rm.read, rm.Reference.build, rm.KeyMap, rm.Pusher]:
        for name, parameter in signature(function).parameters.items():
            assert name == "self" or parameter.annotation is not inspect.Parameter.empty, (function, name)
