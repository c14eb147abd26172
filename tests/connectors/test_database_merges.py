"""Writes to a table that has rows change only the rows and the columns that they must."""

import itertools
from collections import Counter

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rowmill as rm
from rowmill.cli import main
from tests.connectors.common import push
from tests.databases import PostgresClient
from tests.helpers import save

_table_names = (f"merged{number}" for number in itertools.count())
SCHEMA = {"j": str, "k": int, "v": int}
ROWS = st.lists(
    st.tuples(st.sampled_from([None, "", "a"]), st.sampled_from([None, 1]), st.sampled_from([None, 1, 2])), max_size=7
)


def get_serial_type(database):
    return "serial" if isinstance(database, PostgresClient) else "INTEGER PRIMARY KEY AUTOINCREMENT"


def log_events(database, table):
    """Record the `id` of each deleted or updated row in the table `{table}_log`."""
    script = f"CREATE TABLE {table}_log (event text, id int);"
    for event in ("delete", "update"):
        insert = f"INSERT INTO {table}_log VALUES ('{event}', OLD.id);"
        trigger = f"CREATE TRIGGER {table}_{event} AFTER {event} ON {table} FOR EACH ROW"
        if isinstance(database, PostgresClient):
            script += f"CREATE FUNCTION {table}_{event}() RETURNS trigger AS $$ BEGIN {insert} RETURN NULL; END $$ "
            script += f"LANGUAGE plpgsql; {trigger} EXECUTE FUNCTION {table}_{event}();"
        else:
            script += f"{trigger} BEGIN {insert} END;"
    database.run(script)


@pytest.mark.parametrize("options", [{"key": ["j", "k"]}, {"replace": True}], ids=["key", "replace"])
@settings(max_examples=12)
@given(old_rows=ROWS, new_rows=ROWS)
def test_write_makes_the_fewest_deletes_and_updates(database, options, old_rows, new_rows):
    table = next(_table_names)
    database.run(f"CREATE TABLE {table} (id {get_serial_type(database)}, j text, k int, v int)")
    log_events(database, table)
    for rows in (old_rows, new_rows):
        push(pl.DataFrame(rows, SCHEMA, orient="row"), rm.write(database.url, table=table, **options), batch_rows=3)

    new_keys = Counter(row[:2] for row in new_rows)
    untouched_rows = [row for row in old_rows if "key" in options and row[:2] not in new_keys]
    assert Counter(database.rows(f"SELECT j, k, v FROM {table}")) == Counter(untouched_rows + new_rows)
    removed_count = (Counter(old_rows) - Counter(new_rows) - Counter(untouched_rows)).total()
    surplus_count = (Counter(row[:2] for row in old_rows) - new_keys).total() - len(untouched_rows)
    delete_count = surplus_count if "key" in options else removed_count
    events = Counter(event for (event,) in database.rows(f"SELECT event FROM {table}_log"))
    assert (events["delete"], events["update"]) == (delete_count, removed_count - delete_count)
    kept_rows = database.rows(f"SELECT id, j, k FROM {table} WHERE id <= {len(old_rows)}")
    assert len(kept_rows) == len(old_rows) - delete_count
    assert all(old_rows[row_id - 1][:2] == (j, k) for row_id, j, k in kept_rows)


@settings(max_examples=12)
@given(old_rows=ROWS, new_rows=ROWS)
def test_upsert_of_all_columns_of_plain_table_replaces_rows_of_written_keys(sqlite, old_rows, new_rows):
    table = next(_table_names)
    sqlite.run(f"CREATE TABLE {table} (j text, k int, v int)")
    for rows in (old_rows, new_rows):
        push(pl.DataFrame(rows, SCHEMA, orient="row"), rm.write(sqlite.url, table=table, key=["j", "k"]))
    new_keys = {row[:2] for row in new_rows}
    untouched_rows = [row for row in old_rows if row[:2] not in new_keys]
    assert Counter(sqlite.rows(f"SELECT * FROM {table}")) == Counter(untouched_rows + new_rows)


def test_upsert_of_all_columns_fires_no_delete_trigger(sqlite):
    sqlite.run("CREATE TABLE t (id int, v int); INSERT INTO t VALUES (1, 1), (2, 2)")
    log_events(sqlite, "t")
    push([{"id": 1, "v": 1}, {"id": 2, "v": 3}], rm.write(sqlite.url, table="t", key="id"))
    assert sqlite.rows("SELECT * FROM t_log") == [("update", 2)]


@pytest.fixture
def shop(database):
    database.run(
        f"CREATE TABLE customers (id {get_serial_type(database)} UNIQUE, name text UNIQUE, city text, since text);"
        "CREATE TABLE orders (item text, customer int REFERENCES customers (id) ON DELETE CASCADE);"
        "INSERT INTO customers (name, city, since) VALUES ('Ann', 'Oslo', '2020'), ('Bob', 'Lima', '2021');"
        "INSERT INTO orders VALUES ('anvil', 1), ('bolt', 2)"
    )
    return database


def test_replace_identifies_rows_by_unique_key_and_cascades_only_for_deleted_rows(shop):
    rows = [{"name": "Cy", "city": "Rome"}, {"name": "Ann", "city": "Bergen"}]
    push(rows, rm.write(shop.url, table="customers", replace=True))
    expected = [(1, "Ann", "Bergen", "2020"), (3, "Cy", "Rome", None)]
    assert shop.rows("SELECT * FROM customers ORDER BY id") == expected
    assert shop.rows("SELECT * FROM orders") == [("anvil", 1)]


def test_replace_of_referenced_table_without_unique_key_is_refused(shop):
    with pytest.raises(rm.OutputError, match="cannot tell a changed row from a deleted one"):
        push([{"city": "Oslo"}, {"city": "Quito"}], rm.write(shop.url, table="customers", replace=True))
    assert len(shop.rows("SELECT * FROM orders")) == 2


def test_rows_of_one_key_are_identified_by_primary_key(database):
    suffix = "" if isinstance(database, PostgresClient) else "WITHOUT ROWID"
    database.run(
        f"CREATE TABLE lines (cart int, line int, n int, note text, PRIMARY KEY (cart, line)) {suffix};"
        "INSERT INTO lines VALUES (1, 1, 5, 'first'), (1, 2, 5, 'second'), (2, 1, 5, 'other')"
    )
    rows = [{"cart": 1, "line": 2, "n": 6}, {"cart": 1, "line": 3, "n": 7}]
    push(rows, rm.write(database.url, table="lines", key="cart"))
    expected = [(1, 2, 6, "second"), (1, 3, 7, None), (2, 1, 5, "other")]
    assert database.rows("SELECT * FROM lines ORDER BY cart, line") == expected


def test_write_through_view_updates_rows_in_place(postgres):
    postgres.run(
        "CREATE TABLE t (id serial PRIMARY KEY, k int, v text); CREATE VIEW w AS SELECT k, v FROM t;"
        "CREATE TABLE child (id int REFERENCES t ON DELETE CASCADE);"
        "INSERT INTO t (k, v) VALUES (1, 'a'), (2, 'b'), (2, 'c'); INSERT INTO child VALUES (1), (2), (3)"
    )
    output = rm.write(postgres.url, table="w", key="k")
    push([{"k": 1, "v": "A"}], output)
    push([{"k": 2, "v": "B"}, {"k": 2, "v": "c"}], output)
    assert postgres.rows("SELECT * FROM t ORDER BY id") == [(1, 1, "A"), (2, 2, "B"), (3, 2, "c")]
    with pytest.raises(rm.OutputError, match="cannot tell a changed row"):
        push([{"k": 1, "v": "other"}], rm.write(postgres.url, table="w", replace=True))
    postgres.run("UPDATE t SET v = 'c' WHERE k = 2")
    with pytest.raises(rm.OutputError, match="has identical rows"):
        push([{"k": 2, "v": "c"}], output)
    assert len(postgres.rows("SELECT * FROM child")) == 3


def test_partitioned_table_with_json_column_is_merged(postgres):
    postgres.run(
        "CREATE TABLE t (k int, doc json, note text) PARTITION BY LIST (k);"
        "CREATE TABLE t1 PARTITION OF t FOR VALUES IN (1); CREATE TABLE t2 PARTITION OF t FOR VALUES IN (2);"
        "INSERT INTO t VALUES (1, '1', 'a'), (1, '2', 'b'), (2, '1', 'c')"
    )
    push([{"k": 1, "doc": "2"}], rm.write(postgres.url, table="t", key="k"))
    assert postgres.rows("SELECT * FROM t ORDER BY k") == [(1, 2, "b"), (2, 1, "c")]


def test_sqlite_keys_that_collate_equal_are_one_key(sqlite):
    sqlite.run("CREATE TABLE t (k TEXT COLLATE NOCASE, v TEXT, note TEXT); INSERT INTO t VALUES ('a', '0', 'kept')")
    push([{"k": "A", "v": "1"}, {"k": "a", "v": "x\0y"}], rm.write(sqlite.url, table="t", key="k"))
    push([{"k": "A", "v": "1"}, {"k": "a", "v": "x\0z"}], rm.write(sqlite.url, table="t", key="k"))
    assert sqlite.rows("SELECT * FROM t") == [("A", "1", "kept"), ("a", "x\0z", None)]


@pytest.mark.parametrize(("schema_drift", "expected_note"), [("compare", None), ("ignore", "x")])
def test_mirror_clears_only_the_column_that_its_feed_dropped(database, schema_drift, expected_note):
    database.run("CREATE TABLE t (k text, v text, note text, own text)")
    table = rm.write(database.url, table="t", key="k")
    job = rm.Pusher().always(rm.changes("state", key="k", deleted=table, schema_drift=schema_drift))
    job = job.only_if(pl.col("_change") == "same", rm.stop()).always(table)
    database.run('ALTER TABLE t ADD "_change" text; ALTER TABLE t ADD "_changed_columns" text')
    job.push([{"k": "a", "v": "1", "note": "x"}])
    database.run("UPDATE t SET own = 'kept'")
    job.push([{"k": "a", "v": "2"}])
    assert database.rows("SELECT k, v, note, own FROM t") == [("a", "2", expected_note, "kept")]


def test_changes_command_chooses_columns_of_existing_table(database, capfd):
    database.run(
        "CREATE TABLE whole (id text, price text, note text, own text); CREATE TABLE part (ID text, price text)"
    )
    database.run("CREATE TABLE other (id text, cost text)")

    def run_changes(table, text, *options):
        arguments = ["--key", "id", "--state", f"{table}-state", "-o", database.url, "--table", table, *options]
        return main(["changes", save("feed.csv", text), *arguments])

    for text in ("id,price,note\na,1,x\nb,2,y\nc,3,z\n", "id,price,note\na,1,x\nb,5,y\n"):
        assert run_changes("whole", text) == run_changes("part", text) == 0
    assert database.rows("SELECT * FROM whole ORDER BY id") == [("a", "1", "x", None), ("b", "5", "y", None)]
    assert database.rows("SELECT * FROM part ORDER BY id") == [("a", "1"), ("b", "5")]
    assert "no column for note" in capfd.readouterr().err
    assert run_changes("other", text) == 2
    assert "--output-columns" in capfd.readouterr().err
    assert run_changes("other", text, "--output-columns", "id") == 0
    assert run_changes("whole", "id,price\na,1\nb,5\n") == 0
    assert database.rows("SELECT note FROM whole") == [(None,), (None,)]


def test_nothing_outlives_a_transaction_on_a_pooled_connection(pooled_postgres):
    pooled_postgres.run("CREATE TABLE t (k text, v text); INSERT INTO t VALUES ('a', '1')")
    query = (
        "SELECT name, setting FROM pg_settings UNION ALL SELECT 'temporary', relname FROM pg_class WHERE "
        "relpersistence = 't' UNION ALL SELECT 'lock', objid::text FROM pg_locks WHERE locktype = 'advisory' "
        "UNION ALL SELECT 'session', pg_backend_pid()::text"
    )
    expected = sorted(pooled_postgres.rows(query))
    table = rm.write(pooled_postgres.url, table="copied", key="k")
    for _ in range(2):
        push(rm.read(pooled_postgres.url, table="t"), rm.changes("state", key="k", deleted=table), table)
    assert pooled_postgres.rows("SELECT k, v FROM copied") == [("a", "1")]
    assert sorted(pooled_postgres.rows(query)) == expected
