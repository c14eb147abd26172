"""SQLite and PostgreSQL, checked through their own clients."""

import datetime as dt
import decimal
import itertools
import logging
import sys
import traceback
from collections import Counter
from pathlib import Path

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rowmill as rm
from rowmill.cli import main
from tests.connectors.common import push
from tests.helpers import rows_of, save, snapshot

_tables = (f"t{number}" for number in itertools.count())


def test_the_command_loads_a_table_once_and_reads_it_back(database, capfd):
    text = 'id,note\n0042,"a,b"\n42,\nNA,""\n'
    load = ["copy", save("a.csv", text), "-o", database.url, "--table", "notes"]
    assert main(load) == main(["copy", save("b.csv", "note,id\nx,7\n"), *load[2:]]) == main(load) == 0
    assert "already applied" in capfd.readouterr().err
    assert database.rows("SELECT * FROM notes") == [("0042", "a,b"), ("42", None), ("NA", ""), ("7", "x")]
    assert main(["copy", database.url, "--table", "notes"]) == 0
    assert main(["copy", database.url, "--query", "SELECT id FROM notes ORDER BY id DESC LIMIT 2; "]) == 0
    assert capfd.readouterr().out == f"{text}7,x\nid\nNA\n7\n"
    assert main(["copy", database.url, *load[2:]]) == 2
    assert main(["copy", database.url, *load[2:], "--output-table", "twin", "--key", "id"]) == 0
    assert database.rows("SELECT * FROM twin") == database.rows("SELECT * FROM notes")
    database.run("DELETE FROM notes")
    assert main(load) == 0
    assert len(database.rows("SELECT * FROM notes")) == 3


KEYED = st.lists(st.tuples(st.sampled_from([None, "", "a", "b"]), st.sampled_from([None, 1, 2])), max_size=8)


@settings(max_examples=8)
@given(st.lists(KEYED, min_size=2, max_size=3))
def test_a_key_replaces_all_its_rows_also_across_batches(database, deliveries):
    table, expected = next(_tables), []
    for number, keys in enumerate(deliveries):
        rows = [(*key, 100 * number + place) for place, key in enumerate(keys)]
        frame = pl.DataFrame(rows, {"j": str, "k": int, "v": int}, orient="row")
        push(frame, rm.write(database.url, table=table, key=["j", "k"]), batch_rows=2)
        expected = [row for row in expected if row[:2] not in keys] + rows
    assert Counter(database.rows(f"SELECT * FROM {table}")) == Counter(expected)


def test_a_table_follows_a_feed(database):
    table = rm.write(database.url, table="t", key="k", columns=["k", "v"])
    job = rm.Pusher().always(rm.changes("state", key="k", deleted=table)).only_if(pl.col("_change") != "same", table)
    for feed in ({"a": "1", "b": "1", "c": "1"}, {"a": "1", "b": "2", "d": "1"}, {"a": "1", "d": "1", "c": "3"}):
        job.push([{"k": key, "v": value} for key, value in feed.items()])
        assert sorted(database.rows("SELECT * FROM t")) == sorted(feed.items())
    assert len(database.rows("SELECT * FROM rowmill_commits")) == 2  # The last commit, and the mirrored version.


def test_replace_and_a_job_that_reads_the_database_it_writes(database):
    database.run("CREATE TABLE t (n INTEGER); INSERT INTO t VALUES (1), (2)")
    push(rm.read(database.url, table="t"), pl.col("n") * 10, rm.write(database.url, table="t", replace=True))
    push(rm.read(database.url, table="t"), rm.write(database.url, table="u"), limit=1)
    assert (database.rows("SELECT * FROM t"), database.rows("SELECT * FROM u")) == ([(10,), (20,)], [(10,)])


def test_names_and_values_stay_data(database):
    database.run("CREATE TABLE kept (a TEXT)")
    table, key, other = 'x"; DROP TABLE kept; -- $1 ?.%s', "k'); DROP TABLE kept; --", 'select "é" {0} $1'
    rows = [{key: "'); DROP TABLE kept; --", other: "\\N\t\\."}]
    for _ in range(2):
        push(rows, rm.write(database.url, table=table, key=key))
    assert database.tables() == ["kept", table]
    assert rows_of(database.url, table=table) == rows


def test_a_failure_in_one_table_commits_nothing(database):
    database.run("CREATE TABLE one (n INTEGER); INSERT INTO one VALUES (0); CREATE TABLE two (n INTEGER UNIQUE)")
    tables = [rm.write(database.url, table=name, replace=True, columns="n") for name in ("one", "new", "two")]
    with pytest.raises(rm.OutputError, match=r"(?i)unique"):
        push([{"k": 1, "n": 1}, {"k": 2, "n": 1}], rm.changes("out/state", key="k"), "out/a.csv", *tables)
    assert (database.tables(), database.rows("SELECT * FROM one")) == (["one", "two"], [(0,)])
    assert not Path("out").exists()


def test_a_dry_run_and_a_failed_first_push_create_nothing(database):
    job = rm.Pusher().always(rm.write(database.url, table="t"))
    assert list(job.push([{"a": 1}], dry_run=True).outputs.values()) == [1]
    with pytest.raises(rm.BadRowError):
        job.push([{"a": 1}, "no row"])
    assert not list(Path().iterdir())
    assert database.tables() == []


def test_mistakes_get_a_message_before_any_row_moves(database):
    database.run("CREATE TABLE orders (id INTEGER); CREATE TABLE other (id INTEGER)")
    with pytest.raises(rm.JobError, match=r"Table orders has no column 'idd'\. Did you mean 'id'"):
        push([{"idd": 1}], rm.write(database.url, table="orders"))
    with pytest.raises(rm.JobError, match="no column 'nope'"):
        push([{"id": 1}], rm.write(database.url, table="orders", key="nope"))
    with pytest.raises(rm.JobError, match="only one database"):
        push([{"id": 1}], rm.write(database.url, table="orders"), rm.write("other.db", table="t"))
    with pytest.raises(rm.JobError, match="table="):
        rm.write(database.url)
    for options, message in [
        ({"table": "order"}, "Did you mean 'orders'"),
        ({}, "give table="),
        ({"query": "SELECT x"}, "x"),
    ]:
        with pytest.raises(rm.InputError, match=message):
            rows_of(database.url, **options)
    with pytest.raises(rm.InputError):
        rows_of(database.url, query="DROP TABLE orders")
    assert database.tables() == ["orders", "other"]


def test_sqlite_columns_get_a_type_that_holds_every_value(sqlite):
    sqlite.run(
        "CREATE TABLE t (late, widened, mixed, big, bytes, never REAL);"
        "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 9000)"
        "INSERT INTO t SELECT NULL, 1, 0.30000000000000004, 9007199254740993, NULL, NULL FROM n;"
        "INSERT INTO t VALUES ('x', 1.5, 'y', 0.5, x'ff', NULL)"
    )
    first, *_, last = [tuple(row.values()) for row in rows_of(sqlite.path)]
    assert first == (None, 1.0, "0.30000000000000004", "9007199254740993", None, None)
    assert last == ("x", 1.5, "y", "0.5", b"\xff", None)


def test_sqlite_gets_every_value_unchanged_or_not_at_all(sqlite):
    row = {
        "t": "a\0b",
        "y": True,
        "d": dt.date(1, 2, 3),
        "x": decimal.Decimal("1.10"),
        "l": [1],
        "u": 2**64 - 1,
        "f": 0.1,
    }
    bad = rm.collect()
    push(pl.DataFrame([row, row | {"f": float("nan")}]), rm.write(sqlite.url, table="t"), rejects=bad)
    assert sqlite.rows("SELECT * FROM t") == [("a\0b", 1, "0001-02-03", "1.10", "[1]", str(2**64 - 1), 0.1)]
    assert rows_of(sqlite.url)[0]["t"] == "a\0b"
    assert "NaN" in bad.frame["cause"].item()


def test_sqlite_compares_keys_as_the_table_stores_them(sqlite):
    sqlite.run("CREATE TABLE t (k TEXT); INSERT INTO t VALUES ('0042'), ('42')")
    sqlite.run("CREATE TABLE n (k INTEGER); INSERT INTO n VALUES (42)")
    push([{"k": 42}], rm.write(sqlite.url, table="t", key="k"))
    push([{"k": "0042"}], rm.write(sqlite.url, table="n", key="k"))
    assert (sqlite.rows("SELECT * FROM t"), sqlite.rows("SELECT * FROM n")) == ([("0042",), ("42",)], [(42,)])


def test_what_is_no_sqlite_database_is_left_alone():
    save("text.db", "not a database, but long enough to tell" * 9)
    before = snapshot(".")
    for name, message in (("missing.db", "There is no file"), ("text.db", "not a database")):
        with pytest.raises(rm.InputError, match=message):
            rows_of(name, table="t")
    with pytest.raises(rm.OutputError, match="not a database"):
        push([{"a": 1}], rm.write("text.db", table="t"))
    assert snapshot(".") == before


def test_postgres_keeps_types_both_ways(postgres):
    moment = dt.datetime(2024, 2, 29, 1, 2, 3, 456789)
    row = {"i": -(2**63), "f": 0.1, "y": True, "b": b"\0\xff", "d": moment.date(), "t": moment.time(), "m": moment}
    row |= {"z": moment.replace(tzinfo=dt.UTC), "l": [1, None], "s": ["a,b", ""]}
    as_text = {"x": decimal.Decimal("1.10"), "o": {"a": 1}, "u": 2**64 - 1, "p": dt.timedelta(hours=1)}
    push(pl.DataFrame([row | as_text, dict.fromkeys(row | as_text)]), rm.write(postgres.url, table="t"))
    assert postgres.rows("SELECT x + 1, o->'a' AS a, l[1], m FROM t LIMIT 1") == [(2.1, 1, 1, moment.isoformat())]
    texts = {"x": "1.10", "o": '{"a": 1}', "u": str(2**64 - 1), "p": "01:00:00"}
    assert rows_of(postgres.url) == [row | texts, dict.fromkeys(row | texts)]


def test_postgres_values_that_no_column_holds_are_bad_rows(postgres):
    values = "('2020-01-01'::date, '{1}'::int[]), ('infinity', '{1}'), (NULL, '{{1},{2}}')"
    bad, query = rm.collect(), f"SELECT * FROM (VALUES {values}) AS t (d, l)"
    assert rows_of(postgres.url, rejects=bad, query=query) == [{"d": dt.date(2020, 1, 1), "l": [1]}]
    assert bad.frame["record"].to_list() == [2, 3]


def test_text_goes_into_typed_columns_and_is_never_cut_rounded_or_guessed(postgres):
    postgres.run(
        "CREATE SCHEMA s; CREATE DOMAIN code AS varchar(3); CREATE TYPE mood AS ENUM ('ok');"
        "CREATE TABLE s.t (serial serial, id int NOT NULL, c code, day date, price numeric(6, 2), m mood, pad char(3))"
    )
    good = "07,abc,2024-02-01,1.50,ok,ab"
    wrong = [
        ("07", "x"),
        ("07", ""),
        ("07", "3000000000"),
        ("abc", "abcd"),
        ("2024-02-01", "01/02/2024"),
        ("abc", "a\0"),
    ]
    save("in.csv", "\n".join(["ID,c,day,price,m,pad", good, *[good] * 3, *(good.replace(*pair) for pair in wrong)]))
    report = push("in.csv", rm.write(postgres.url, table="s.T", key="id"), rejects="bad.csv")
    assert report.rejects == len(wrong)
    assert postgres.rows("SELECT * FROM s.t") == [(n, 7, "abc", "2024-02-01", 1.5, "ok", "ab ") for n in (1, 2, 3, 4)]
    with pytest.raises(rm.BadRowError, match=r"'1\.5'"):
        push([{"id": 1.5}], rm.write(postgres.url, table="s.t"))
    with pytest.raises(rm.OutputError, match="limit of 63 bytes"):
        push([{"é" * 32: 1}], rm.write(postgres.url, table="long"))


def test_replacing_a_key_does_not_cascade_to_other_tables(postgres):
    postgres.run(
        "CREATE TABLE parent (id int PRIMARY KEY, v text);"
        "CREATE TABLE child (id int REFERENCES parent ON DELETE CASCADE);"
        "INSERT INTO parent VALUES (1, 'old'); INSERT INTO child VALUES (1)"
    )
    push([{"id": 1, "v": "new"}, {"id": 2, "v": "new"}], rm.write(postgres.url, table="parent", key="id"))
    assert postgres.rows("SELECT * FROM parent ORDER BY id") == [(1, "new"), (2, "new")]
    assert postgres.rows("SELECT * FROM child") == [(1,)]


def test_a_missing_right_fails_before_rows_move(postgres):
    postgres.run("CREATE TABLE t (a int); CREATE ROLE reader LOGIN PASSWORD 'x'; GRANT SELECT ON t TO reader")
    output = rm.write(f"postgresql://reader:x@127.0.0.1:{postgres.port}/{postgres.name}", table="t")
    with pytest.raises(rm.OutputError, match="permission denied for table t"):
        push([{"a": 1}, "a bad row that is never reached"], output)


def test_the_password_may_be_given_in_any_way_and_is_kept_nowhere(postgres, capfd, caplog):
    caplog.set_level(logging.DEBUG)
    place, escaped = f"127.0.0.1:{postgres.port}/{postgres.name}", postgres.url.split(":")[2].split("@")[0]
    urls = [
        postgres.url,
        f"postgres://tester:{postgres.password}@{place}",
        f"postgresql://tester@{place}?password={escaped}",
    ]
    shown = []
    for url in urls:
        output, source = rm.write(url, table="t", key="k"), rm.read(url, table="t")
        job = rm.Pusher().always(rm.changes("state", key="k", deleted=output), output)
        report = job.push(save("in.csv", "k\n1\n") if url is urls[0] else "in.csv")
        assert report.already_applied == (url is not urls[0])
        shown += [
            output,
            source,
            job,
            vars(job),
            report,
            push(rm.read(url, table="t", types={"k": "date"}), rejects="bad.csv"),
        ]
    everything = [*map(str, shown), *map(repr, shown), snapshot("."), postgres.rows("SELECT * FROM rowmill_commits")]
    assert "s3cr3t" not in f"{everything}{capfd.readouterr()}{caplog.text}"


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://tester:hush@{place}",
        "postgresql://tester:hush@hush/hush?hush#hush%zz@{place}",
        "postgresql://tester@{place}?password=hush&hush=hush",
        "postgresql://tester@{place}?password=hush%zz",
        "postgresql://tester@{place}?sslpassword=hush@hush&password=hush",
        "postgresql://tester:hush%00@{place}",
        "postgresql://tester:hush@{place}?sslmode=nonsense",
        "postgresql://tester:hush@[{place}",
        "postgresql://tester:hush{place}",
        "postgresql:/tester:hush@{place}",
        "postgresql+psycopg://tester:hush@{place}",
        "postgresql//tester:hush@{place}",
        "postgres;//tester:hush@{place}.csv",
        "tester:hush@{place}",
        "tester:hush/hush@{place}.db",
        "tester:hush@{place}?sslrootcert=/a/b",
        "{place}?password=hush",
        "postgresql://tester@{place}&password=hush",
        "postgresql://tester@{place};password=hush",
        "postgresql://tester@{place}?user=tester;password=hush",
        "postgresql://tester;password=hush@{place}",
        "mysql://tester:hush@{place}",
    ],
)
def test_no_error_shows_the_password(postgres_server, url, capfd):
    url = url.format(place=f"127.0.0.1:{postgres_server.port}/postgres")
    for attempt in (lambda: rows_of(url, table="t"), lambda: push([{"a": 1}], rm.write(url, table="t"))):
        with pytest.raises(rm.RowmillError) as caught:
            attempt()
        assert "hush" not in "".join(traceback.format_exception(caught.value)) + str(capfd.readouterr())


def test_a_missing_driver_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "adbc_driver_postgresql", None)
    with pytest.raises(rm.JobError, match=r'pip install "\.\[postgres\]"'):
        rows_of("postgresql://127.0.0.1:1/none", table="t")
