"""An operator's month against a plain-Python model. OPERATOR_EXAMPLES and OPERATOR_SEED choose a longer run."""

import os
import shutil
import sqlite3
import tempfile
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import polars as pl
import pytest
from hypothesis import seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule, run_state_machine_as_test

import rowmill as rm
from tests.feeds.operator_model import Delivery, Model, Refused
from tests.helpers import csv_rows, snapshot

KEYS = "abcde"
VALUES = st.tuples(st.integers(1, 3), st.sampled_from([None, "x"]))
EDITS = st.dictionaries(st.sampled_from(KEYS), st.none() | VALUES, max_size=3)
# The durable operation before which the process dies, and whether the operator then runs the same push again.
KILLS = st.sampled_from([None, None, 1]).flatmap(
    lambda kind: st.none() if kind is None else st.tuples(st.integers(1, 70), st.booleans())
)
RARELY = st.sampled_from([False, False, False, True])


@contextmanager
def simulate_kill(directory, operation_number):
    """Leave `directory` as a SIGKILL before that fsync, rename or removal would: copy it then, and restore it after."""
    image = directory.with_name("image")
    remaining = [operation_number]

    def intercept(operation):
        def count_and_call(*arguments, **options):
            remaining[0] -= 1
            if remaining[0] == 0:
                shutil.copytree(directory, image)
            return operation(*arguments, **options)

        return count_and_call

    with pytest.MonkeyPatch.context() as patch:
        for name in ("fsync", "replace", "unlink", "rmdir"):
            patch.setattr(os, name, intercept(getattr(os, name)))
        yield
    if image.exists():
        shutil.rmtree(directory)
        image.rename(directory)


def read_tuples(path, *columns):
    if not path.exists():
        return None
    return [tuple(int(row[name]) if row[name].isdigit() else row[name] for name in columns) for row in csv_rows(path)]


class OperatorMonth(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.root = Path(tempfile.mkdtemp(prefix="operator-"))
        self.work = self.root / "work"
        self.work.mkdir()
        self.history = rm.History(self.work / "state")
        self.deliveries = []
        self.model = None

    def teardown(self):
        try:
            if self.model and self.model.versions:
                self.check_history()
        finally:
            shutil.rmtree(self.root)

    def create_job(self):
        work = self.work
        columns = ["id", "price", "score"]
        table = rm.write(work / "mirror.db", columns, table="feed", key="id")
        log = [rm.write(work / "log" / "log.csv", columns, append=True)] if self.model.has_log else []
        counts = rm.KeyMap(work / "counts", key="id", value="count")
        score = (pl.col("price").cast(int) * self.model.factor).alias("score")
        return (
            rm.Pusher()
            .always(rm.changes(work / "state", key="id", deleted=table, max_deleted=1), work / "out" / "labels.csv")
            .only_if(pl.col("_change") == "same", rm.stop())
            .always(score, work / "out" / "scores.csv", *log, counts.add(1), table)
        )

    def push(self, delivery, kill=None, **options):
        path = self.root / delivery.file_name
        path.write_text(delivery.content)
        job = self.create_job()
        arguments = {
            "delivery": delivery.name,
            "force": options.get("force", False),
            "full_refresh": options.get("full_refresh", False),
            "on_repeat": "skip" if options.get("skip") else "error",
            "workers": 1,
        }
        expected = self.model.copy()
        try:
            is_repeat = expected.push(delivery, **options)
        except Refused as refusal:
            self.assert_refused(lambda: job.push(path, **arguments), str(refusal))
            return
        if kill is None or arguments["force"]:
            assert job.push(path, **arguments).already_applied == is_repeat
        else:
            operation_number, retries = kill
            with simulate_kill(self.work, operation_number):
                job.push(path, **arguments)
            if len(expected.versions) > len(self.model.versions):
                # A dry run finishes or drops the interrupted commit. All of it has happened, or none.
                job.push(path, dry_run=True, **arguments)
                if self.count_versions() == len(expected.versions):
                    self.model = expected
                self.check_outputs()
                if retries:
                    self.push(delivery, **options)
                return
            job.push(path, **arguments)
        self.model = expected
        self.check_outputs()

    def assert_refused(self, action, message):
        def read_files():
            return {name: content for name, content in snapshot(self.work).items() if not name.endswith(".tmp")}

        before = read_files()
        with pytest.raises(rm.RowmillError, match=message):
            action()
        assert read_files() == before

    def count_versions(self):
        with suppress(rm.InputError):
            return self.history.list_versions()["version"][-1]
        return 0

    def check_outputs(self):
        model = self.model
        assert read_tuples(self.work / "out" / "labels.csv", "id", "_change") == model.labels
        assert read_tuples(self.work / "out" / "scores.csv", "id", "price", "score") == model.scores
        assert read_tuples(self.work / "log" / "log.csv", "id", "price", "score") == model.log
        assert self.read_table() == sorted((key, *values) for key, values in (model.table or {}).items())
        if model.versions:
            assert dict(rm.KeyMap(self.work / "counts").frame.rows()) == model.counts
            self.check_latest_version()

    def read_table(self):
        with closing(sqlite3.connect(self.work / "mirror.db")) as connection, suppress(sqlite3.OperationalError):
            return connection.execute("SELECT id, CAST(price AS INTEGER), score FROM feed ORDER BY id").fetchall()
        return []

    def check_latest_version(self):
        versions = self.history.list_versions()
        assert versions["version"].to_list() == list(range(self.model.first_number, len(self.model.versions) + 1))
        self.check_version(len(self.model.versions))

    def check_version(self, number):
        delivery = self.model.versions[number - 1].delivery
        rows = self.history.read_as_of(number).collect()
        assert rows.columns == ["id", "price", "note"][: 2 + delivery.has_note]
        assert sorted(rows.rows()) == sorted(
            (key, str(price), note)[: rows.width] for key, (price, note) in delivery.rows.items()
        )

    def check_history(self):
        model = self.model
        for row in self.history.list_versions().iter_rows(named=True):
            number = row["version"]
            labels = list(model.compare(number - 1, number).values())
            assert [row[label] for label in ("new", "changed", "deleted")] == [
                labels.count(label) for label in ("new", "changed", "deleted")
            ]
            self.check_version(number)
        changes = self.history.read_changes(model.first_number, len(model.versions)).collect()
        assert dict(changes.select("id", "_change").rows()) == model.compare(model.first_number, len(model.versions))
        times = dict(self.history.list_versions().select("committed_at", "version").rows())
        periods = self.history.read_scd2().select("id", "price", "_valid_from_at", "_valid_to_at").collect().rows()
        # The numbers of pruned versions are not listed.
        actual = [(key, int(price), times.get(start, 0), times.get(end, 0)) for key, price, start, end in periods]
        expected = [
            (key, price, start if start >= model.first_number else 0, end or 0)
            for key, price, start, end in model.list_periods()
        ]
        assert sorted(actual) == sorted(expected)

    def edit_delivery(self, delivery, edits, **fields):
        delivery = replace(delivery, **fields)
        rows = {key: values for key, values in (delivery.rows | edits).items() if values}
        return replace(
            delivery, rows={key: (price, note if delivery.has_note else None) for key, (price, note) in rows.items()}
        )

    def deliver(self, delivery, kill=None, **options):
        self.deliveries.append(delivery)
        self.push(delivery, kill, **options)

    @property
    def last(self):
        return self.model.versions[-1].delivery if self.model.versions else self.deliveries[-1]

    @initialize(has_log=st.booleans(), is_named=st.booleans(), kill=KILLS)
    def start(self, has_log, is_named, kill):
        self.model = Model(has_log)
        self.deliver(Delivery("feed.csv", dict.fromkeys("abc", (1, None)), False, 1 if is_named else None), kill)

    @rule(edits=EDITS, file_name=st.sampled_from(["feed.csv", "other.csv"]), is_unnamed=RARELY, kill=KILLS)
    def deliver_next(self, edits, file_name, is_unnamed, kill):
        days = [delivery.day for delivery in self.deliveries if delivery.day]
        day = min(max(days) + 1, 31) if days and not is_unnamed else None
        self.deliver(self.edit_delivery(self.last, edits, file_name=file_name, day=day), kill)

    @rule(edits=EDITS, kill=KILLS)
    def add_or_drop_column(self, edits, kill):
        day = self.last.day and min(self.last.day + 1, 31)
        self.deliver(self.edit_delivery(self.last, edits, has_note=not self.last.has_note, day=day), kill)

    @rule(kill=KILLS, force=RARELY)
    def download_again(self, kill, force):
        self.push(self.last, kill, force=force)

    @rule(edits=EDITS, toggles_column=RARELY, skip=RARELY, kill=KILLS)
    def correct(self, edits, toggles_column, skip, kill):
        has_note = self.last.has_note != toggles_column
        self.deliver(self.edit_delivery(self.last, edits, has_note=has_note), kill, skip=skip)

    @rule(index=st.integers(0, 30), full_refresh=st.booleans())
    def deliver_late(self, index, full_refresh):
        self.push(self.deliveries[index % len(self.deliveries)], full_refresh=full_refresh)

    @rule(edits=st.just({}) | EDITS, kill=KILLS)
    def refresh(self, edits, kill):
        self.deliver(self.edit_delivery(self.last, edits), kill, full_refresh=True)

    @rule(factor=st.integers(1, 3), pushes_again=st.booleans())
    def edit_job(self, factor, pushes_again):
        self.model.factor = factor
        if pushes_again:
            self.push(self.last)

    @rule(output=st.sampled_from(["out", "log", "table"]))
    def delete_output(self, output):
        if output == "table":
            with closing(sqlite3.connect(self.work / "mirror.db")) as connection:
                connection.execute("DROP TABLE IF EXISTS feed")
            self.model.table = None
            return
        shutil.rmtree(self.work / output, ignore_errors=True)
        if output == "out":
            self.model.labels = self.model.scores = None
        else:
            self.model.log = None
            self.model.logged = {}

    @precondition(lambda self: self.model.versions)
    @rule(distance=st.integers(0, 3), operation_number=st.none() | st.integers(1, 20))
    def roll_back(self, distance, operation_number):
        number = len(self.model.versions) - distance
        try:
            self.model.rollback(number)
        except Refused as refusal:
            self.assert_refused(lambda: self.history.rollback(number), f"(?i){refusal}")
        else:
            self.change_history(lambda: self.history.rollback(number), operation_number)

    @precondition(lambda self: self.model.versions)
    @rule(keep_count=st.integers(1, 3), operation_number=st.none() | st.integers(1, 12))
    def prune(self, keep_count, operation_number):
        self.model.prune(keep_count)
        self.change_history(lambda: self.history.prune(keep_count), operation_number)

    def change_history(self, action, operation_number):
        if operation_number:
            with simulate_kill(self.work, operation_number):
                action()
        action()
        self.check_outputs()


@pytest.mark.slow
def test_operator_month_equals_model(monkeypatch):
    # A kill is simulated from a copy of the directory, so nothing depends on what has reached the disk.
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    options = settings(max_examples=int(os.environ.get("OPERATOR_EXAMPLES", "25")), stateful_step_count=16)
    run_state_machine_as_test(seed(int(os.environ.get("OPERATOR_SEED", "0")))(OperatorMonth), settings=options)
