"""Killed before any fsync, rename or removal, the same command again gives the result of one clean run."""

import itertools
import json
import re
import shutil
import threading
from pathlib import Path

import pytest

import rowmill as rm
from rowmill.connectors.database.load import Session
from rowmill.storage.delivery import Delivery
from rowmill.storage.journal import PREPARED, Mark, Move
from rowmill.storage.state import read_committed
from tests.connectors.common import push, visible_files
from tests.connectors.forked import forking_killer
from tests.crash import command
from tests.helpers import save, snapshot

FEED = 'rm.changes("work/state", key="k", deleted={deleted})'
CHANGED = 'pl.col("_change") != "same"'


@pytest.fixture(scope="module")
def killer():
    with forking_killer() as killed_at_operation:
        yield killed_at_operation


def program(job):
    return lambda delivery: f"import polars as pl, rowmill as rm\n{job}.push({delivery!r})"


def run_here(source):
    with pytest.raises(SystemExit, match=r"^0$"):
        exec(f"{source}\nraise SystemExit(0)", {})


def files():
    """All files, without the times and the random ids in the manifests and the records of deliveries."""
    found = snapshot("work")
    for name in [name for name in found if name.endswith(".json")]:
        text = found[name].decode()
        if name.endswith("manifest.json"):
            text = json.dumps([json.loads(text)[part] for part in ("content", "commit")])
        found[name] = re.sub(r'"(committed_at|time|state_id|token)": "[^"]*"|\b[0-9a-f]{32}\b', "", text)
    return found


def kill_everywhere(killer, source_for, result=files, reset_store=lambda: None):
    """Returns the clean result of the second delivery, and how many places it could be killed at."""
    save("1.csv", "k,v\na,1\nb,1\nc,1\n")
    save("2.csv", "k,v\na,2\nb,1\nd,1\n")

    def reset():
        shutil.rmtree("work", ignore_errors=True)
        reset_store()
        run_here(source_for("1.csv"))

    reset()
    run_here(source_for("2.csv"))
    clean = result()
    for count in itertools.count(1):
        reset()
        was_killed = killer(source_for("2.csv"), count)
        run_here(source_for("2.csv"))
        assert result() == clean, f"killed at operation {count}"
        if not was_killed:
            break
    return clean, count


def copy(*options):
    return lambda delivery: command("copy", delivery, "--rejects", "work/bad.csv", "-q", *options)


@pytest.mark.slow
def test_split_files(killer):
    def result():  # The files are simply written again, so only the count of commits may differ.
        return visible_files("work"), len(snapshot("work"))

    _, places = kill_everywhere(killer, copy("-o", "work/out/{k}.csv"), result)
    assert visible_files("work/out") == {"a.csv": b"k,v\na,2\n", "b.csv": b"k,v\nb,1\n", "d.csv": b"k,v\nd,1\n"}
    assert places > 15


def test_append(killer):
    _, places = kill_everywhere(killer, copy("-o", "work/out/log.csv", "--append"))
    assert visible_files("work/out") == {"log.csv": b"k,v\na,1\nb,1\nc,1\na,2\nb,1\nd,1\n"}
    assert places > 15


@pytest.mark.slow
def test_backup_and_numbered_names(killer):
    outputs = 'rm.write("work/out/a.csv", "v", backup=True), rm.write("work/out/{#}.csv", "v")'
    kill_everywhere(killer, program(f"rm.Pusher().always({outputs})"))
    old, new = b"v\n1\n1\n1\n", b"v\n2\n1\n1\n"
    assert visible_files("work/out") == {"a.csv.bak": old, "a.csv": new, "1.csv": old, "2.csv": new}


@pytest.mark.slow
def test_split_files_and_append_with_changes(killer):
    feed = FEED.format(deleted='rm.write("work/out/gone.csv", append=True)')
    split = 'rm.write("work/out/{_change}.csv", "k")'
    kill_everywhere(killer, program(f"rm.Pusher().always({feed}).only_if({CHANGED}, {split})"))
    assert visible_files("work/out") == {"gone.csv": b"k,v\nc,1\n", "new.csv": b"k\nd\n", "changed.csv": b"k\na\n"}


def table_and_files(database):
    return lambda: (sorted(database.rows("SELECT * FROM t")), files())


def test_a_table(killer, database):
    reset = lambda: database.run("DROP TABLE IF EXISTS t")  # noqa: E731
    (rows, _), places = kill_everywhere(
        killer, copy("-o", database.url, "--table", "t"), table_and_files(database), reset
    )
    assert ["".join(row) for row in rows] == ["a1", "a2", "b1", "b1", "c1", "d1"]
    assert places > 3


def test_postgres_with_changes(killer, postgres):
    """Rows are added with no key, so any that came twice would show. Two states hang on the one transaction."""
    feed = FEED.format(deleted='rm.write("work/tail/gone.csv", append=True)')
    table = f'rm.write({postgres.url!r}, ["k", "_change"], table="t")'
    job = program(f"rm.Pusher().always({feed}).only_if({CHANGED}, {table})")
    (rows, _), _ = kill_everywhere(
        killer, job, table_and_files(postgres), lambda: postgres.run("DROP TABLE IF EXISTS t")
    )
    assert rows == [("a", "changed"), ("a", "new"), ("b", "new"), ("c", "new"), ("d", "new")]
    assert visible_files("work/tail") == {"gone.csv": b"k,v\nc,1\n"}


@pytest.mark.parametrize("went_through", [True, False])
def test_a_commit_in_doubt_is_settled_only_by_its_database(database, went_through, monkeypatch):
    def lose_connection(session, commit=Session.commit):
        if went_through:
            commit(session)
        raise rm.OutputError("the connection is lost")

    steps = [rm.changes("state", key="k"), rm.write("log.csv", append=True), rm.write(database.url, "k", table="t")]
    with monkeypatch.context() as patch:
        patch.setattr(Session, "commit", lose_connection)
        with pytest.raises(rm.OutputError, match="lost"):
            push(save("1.csv", "k\na\n"), *steps)
    (record,) = Path().rglob(PREPARED)
    assert "s3cr3t" not in record.read_text()
    assert read_committed(Path("state")) is None
    for step in steps[:2]:
        with pytest.raises(rm.StateError, match="Run that job again"):
            push("1.csv", step)
    assert push("1.csv", *steps).already_applied == went_through
    assert database.rows("SELECT * FROM t") == [("a",)]
    assert Path("log.csv").read_text() == "k,_change,_changed_columns\na,new,[]\n"


def test_a_question_waits_for_a_commit_that_is_under_way(postgres):
    store = rm.write(postgres.url, table="t").store
    mark, answers = Mark(store.name, "owner", 1, "attempt"), []
    session = Session(store, Delivery(""), dry_run=False, stateful=True)
    session.prepare(mark)
    asking = threading.Thread(target=lambda: answers.append(store.has_committed(mark)))
    asking.start()
    while asking.is_alive() and not postgres.rows("SELECT 1 FROM pg_locks WHERE NOT granted"):
        pass
    session.commit()
    session.close()
    asking.join()
    assert answers == [True]


@pytest.mark.parametrize("written", [b"", b"ne", b"new\n", b"n\0\0\0", b"new\nlater\n"])
def test_an_append_that_was_cut_off_is_completed(written):
    Move(Path(save("staged", "new\n")), Path(save("log", b"old\n" + written)), "append", 4).do()
    assert snapshot(".") == {"log": b"old\n" + max(written, b"new\n", key=lambda text: len(text.rstrip(b"\0")))}


@pytest.mark.slow
@pytest.mark.parametrize("content", [b"old\ntheirs\n", b""])
def test_a_pending_append_overwrites_nothing_that_others_wrote(content):
    with pytest.raises(rm.StateError, match="rows are in staged"):
        Move(Path(save("staged", "new\n")), Path(save("log", content)), "append", 4).do()
    assert snapshot(".") == {"log": content, "staged": b"new\n"}
