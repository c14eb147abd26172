"""MapReduce against sequential folds."""

import functools
import io
import itertools
import operator
import os
import signal
import sys
import threading
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rowmill as rm
from rowmill.runners.chunks import Pace


@pytest.fixture(scope="module")
def pool():
    with rm.MapReduce(2) as workers:
        yield workers


def same(item):
    return item


def pids(pool):
    return [worker.pid for worker in pool.status()]


def fold_by_key(reduce, pairs):
    groups = {}
    for key, value in pairs:
        groups[key] = reduce(groups[key], value) if key in groups else value
    return groups


def test_sum_and_product_on_the_same_workers(pool):
    before = pids(pool)
    assert pool.run(same, operator.add, 0, range(1, 11)) == 55
    assert pool.run(same, operator.mul, 1, range(1, 11), combine=operator.mul) == 3_628_800
    assert pool.run(lambda _: {os.getpid()}, operator.or_, set(), range(50)) <= set(before)
    assert pids(pool) == before
    assert repr(pool) == "<MapReduce: 2 idle>"


def test_no_data_and_no_workers(pool):
    assert pool.run(same, operator.add, 7, []) == 7
    assert pool.run(same, operator.add, 0, iter(()), combine=operator.add) == 0
    assert pool.by_key(same, operator.add, pl.DataFrame(schema={"a": int})) == {}
    with pytest.raises(rm.JobError, match="at least 1"):
        rm.MapReduce(0)


@settings(max_examples=25)
@given(st.lists(st.integers(), max_size=300), st.sampled_from([list, tuple, iter]), st.sampled_from(["", "start"]))
def test_run_equals_the_sequential_fold(pool, items, container, initial):
    assert pool.run(abs, operator.sub, 3, container(items)) == functools.reduce(operator.sub, map(abs, items), 3)
    joined = pool.run(str, lambda text, more: f"{text},{more}", initial, container(items), combine=operator.add)
    assert joined == initial + "".join(f",{item}" for item in items)


def test_with_combine_the_workers_fold_and_the_initial_value_is_left_alone(pool):
    def note(counts, value):
        counts[os.getpid()] += value
        return counts

    initial = Counter()
    counts = pool.run(same, note, initial, range(1000), combine=operator.add)
    assert counts.total() == 499_500
    assert os.getpid() not in counts
    assert not initial
    assert pool.run(same, np.add, np.zeros(2), np.ones((9, 2)), combine=np.add).tolist() == [9, 9]


def test_the_accumulator_may_be_an_open_file(pool, working_directory):
    with Path("out.txt").open("w") as out:
        pool.run(str, lambda file, text: file.write(text) and file, out, range(5))
    assert Path("out.txt").read_text() == "01234"


REDUCERS = [operator.add, max, operator.sub, lambda a, b: 10 * a + b, lambda a, b: f"{a}{b}", lambda a, _: a + 1]


@settings(max_examples=60)
@given(
    st.lists(st.lists(st.tuples(st.sampled_from([None, "fig", 1, 1.0, (None, "a")]), st.integers(1, 9)), max_size=6)),
    st.sampled_from(REDUCERS),
)
def test_by_key_equals_the_sequential_fold_of_each_key(pool, items, reduce):
    expected = fold_by_key(reduce, itertools.chain(*items))
    assert list(pool.by_key(same, reduce, items).items()) == list(expected.items())


@pytest.mark.parametrize(
    ("reduce", "values", "expected"),
    [
        (lambda balance, change: max(balance + change, 0), [1] * 9000 + [-9000] + [1] * 5, 5),
        (max, [1.0] * 20 + [float("nan")] * 9000 + [2.0], 2),
        (lambda first, second: second + first, ["a", "b"] * 50, "ba" * 50),
    ],
)
def test_a_reducer_that_is_associative_on_most_values_is_still_folded_in_order(pool, reduce, values, expected):
    assert pool.by_key(lambda value: [("k", value)], reduce, values) == {"k": expected}


def test_workers_fold_what_is_associative(pool):
    class Where(frozenset):
        def __add__(self, other):
            return Where({*self, *other, os.getpid()})

    def places(reduce, **options):
        return pool.by_key(lambda _: [("k", Where())] * 2, reduce, range(9), **options)["k"] - {os.getpid()}

    assert places(lambda a, b: a + b)
    assert places(lambda a, b: b + a, associative=True)
    assert not places(lambda a, b: b + a)
    assert not places(operator.add, associative=False)


def test_a_sentinel_can_be_the_initial_value(pool):
    unset = object()
    assert pool.run(same, lambda least, n: n if least is unset else min(least, n), unset, [3, 1, 2]) == 1


def test_keys_meet_whatever_the_hash_seeds(pool):
    def slow_hash(_):
        time.sleep(0.05)
        return {hash("fig")}

    if "PYTHONHASHSEED" not in os.environ:
        assert pool.run(slow_hash, operator.or_, set(), range(6)) != {hash("fig")}
    assert pool.by_key(lambda key: [(key, 1)], operator.add, ["fig", None, "fig", None]) == {"fig": 2, None: 2}


@pytest.mark.parametrize("reduce", [operator.add, operator.sub])
def test_groups_spill_and_stay_right(pool, reduce):
    @dataclass(frozen=True)
    class Key:
        name: str

    def pairs(n):
        value = str(n) if reduce is operator.add else n
        return [(f"key {n % 9000}", value), ((None, n % 7), value), (Key(f"{n % 3}"), value), (None, value)]

    groups = pool.by_key(pairs, reduce, range(30_000), memory_mb=1)
    expected = fold_by_key(reduce, itertools.chain.from_iterable(map(pairs, range(30_000))))
    assert not isinstance(groups, dict)
    assert len(groups) == len(expected)
    assert dict(groups) == dict(groups.items()) == expected
    assert sorted(groups.values()) == sorted(expected.values())
    assert groups[Key("1")] == expected[Key("1")]
    assert "other" not in groups


def test_one_item_may_yield_millions_of_pairs(pool):
    assert pool.by_key(lambda n: itertools.repeat(("a", 1), n), operator.add, [2_500_000]) == {"a": 2_500_000}


def test_map_may_return_a_dict_or_nothing(pool):
    counts = pool.by_key(lambda line: Counter(line.split()) or None, operator.add, ["to be", "", "or to"])
    assert counts == {"to": 2, "be": 1, "or": 1}
    with pytest.raises(rm.BadRowError, match=r"(?s)Item 1:.*\(key, value\) pairs"):
        pool.by_key(lambda n: (n, 1), operator.add, [5])


def test_a_failing_mapper_shows_its_traceback_and_item_and_an_endless_input_is_not_drained(pool):
    def invert(n):
        return 1 / (n - 100)

    numbers, before = itertools.count(), pids(pool)
    with pytest.raises(rm.BadRowError, match=r"(?s)^Item 101: ZeroDivisionError.*n - 100.*The item was 100") as caught:
        pool.run(invert, operator.add, 0, numbers)
    assert str(caught.value).count('File "') == 1
    assert next(numbers) < 10_000
    assert pool.run(same, operator.add, 0, [1, 2]) == 3
    assert pids(pool) == before


@pytest.mark.parametrize("failure", [lambda _: next(iter(())), sys.exit])
def test_no_kind_of_error_is_taken_for_the_end(pool, failure):
    with pytest.raises(rm.BadRowError, match="Item 1"):
        pool.run(failure, operator.add, 0, [1, 2])
    with pytest.raises(rm.BadRowError, match="Item 1"):
        pool.by_key(failure, operator.add, [1, 2])


def test_a_failing_reducer_is_named(pool):
    with pytest.raises(rm.BadRowError, match=r"(?s)Item 3: in reduce, add: TypeError.*The value was 'x'"):
        pool.run(same, operator.add, 0, [1, 2, "x"])
    with pytest.raises(rm.BadRowError, match=r"(?s)In reduce, sub: TypeError.*The key was 'k'"):
        pool.by_key(lambda value: [("k", value)], operator.sub, [1, 2, "x"])


def test_the_work_of_a_killed_worker_is_redone(pool, tmp_path):
    def die_once(n):
        if n == 700 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return [n]

    os.kill(pids(pool)[0], signal.SIGKILL)
    assert pool.run(die_once, operator.iadd, [], range(1000)) == list(range(1000))
    assert (tmp_path / "died").exists()


@pytest.mark.slow
@pytest.mark.parametrize("data", [[{"n": n} for n in range(14)], pl.DataFrame({"n": range(14)})])
def test_an_item_that_always_kills_its_worker_is_named(pool, data):
    with pytest.raises(rm.BadRowError, match=r"(Item|record) 13: the worker process died of signal 9.*\{'n': 12\}"):
        pool.run(lambda row: row["n"] == 12 and os.kill(os.getpid(), signal.SIGKILL), operator.add, 0, data)
    assert pool.run(same, operator.add, 0, range(5)) == 10


def test_ctrl_c_stops_the_job_and_leaves_the_pool_usable(pool, tmp_path):
    def interrupt():
        while not (tmp_path / "started").exists():
            time.sleep(0.01)
        assert any(worker.busy for worker in pool.status())
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=interrupt, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        pool.run(lambda _: (tmp_path / "started").touch() or time.sleep(60), operator.add, 0, range(9))
    signal.signal(signal.SIGINT, handler)
    assert not any(worker.busy for worker in pool.status())
    assert pool.run(same, operator.add, 0, range(5)) == 10


def test_closing_ends_the_workers():
    with rm.MapReduce(1) as own:
        (pid,) = pids(own)
    assert not psutil.pid_exists(pid)
    with pytest.raises(rm.JobError, match="closed"):
        own.run(same, operator.add, 0, [1])


def test_inputs_are_read_by_the_workers(pool, working_directory):
    rows = pl.DataFrame({"n": range(60_000), "text": "some text"})
    rows[:50_000].write_csv("a.csv")
    rows[50_000:].select("text", "n").write_csv("b.csv")
    rows.write_parquet("rows.parquet")
    for data in (rm.read("*.csv", types={"n": int}), Path("rows.parquet"), rows, rows.lazy(), rows.to_pandas()):
        assert pool.run(lambda row: [row["n"]], operator.iadd, [], data, combine=operator.iadd) == list(range(60_000))


def test_a_bad_row_of_an_input_has_its_file_and_record(pool, working_directory):
    Path("a.csv").write_text("n\n1\n2\n")
    Path("b.csv").write_text("n\n" + "1\n" * 200_000 + "x\n1,2\n")
    with pytest.raises(rm.BadRowError, match=r"b.csv, record 200001: column 'n' holds 'x'"):
        pool.run(len, operator.add, 0, rm.read("*.csv", types={"n": int}, sep=","))
    with pytest.raises(rm.BadRowError, match=r"(?s)b.csv, record 200001: ValueError.*\{'n': 'x'\}"):
        pool.run(lambda row: int(row["n"]), operator.add, 0, rm.read("*.csv", sep=","))


def test_what_cannot_travel_gets_a_clear_error(pool):
    with pytest.raises(rm.JobError, match="cannot be sent"):
        pool.run(same, operator.add, 0, [threading.Lock()])
    with pytest.raises(rm.WorkerError, match="cannot pickle"):
        pool.run(lambda _: threading.Lock(), operator.add, 0, [1])
    with pytest.raises(rm.JobError, match="data is an iterable"):
        pool.run(same, operator.add, 0, 5)


def test_workers_follow_the_working_folder(pool, working_directory):
    Path("note.txt").write_text("here")
    assert pool.run(lambda name: Path(name).read_text(), operator.add, "", ["note.txt"]) == "here"


def test_a_terminal_gets_a_progress_bar(pool, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr(sys, "stderr", Terminal())
    pool.run(lambda _: time.sleep(0.06) or 1, operator.add, 0, range(6))
    assert "items" in sys.stderr.getvalue()


@pytest.mark.parametrize(("cost", "items"), [(1e-7, 5000), (1e-3, 250), (2.0, 1)])
def test_chunk_size_follows_the_cost(cost, items):
    pace = Pace(seconds=0.25, most=5000)
    for _ in range(10):
        pace.record(pace.items, pace.items * cost)
    assert pace.items == pytest.approx(items, abs=1)


def test_a_generator_or_a_mapper_may_fill_one_container_again(pool):
    row = {}

    def filled(n):
        row["n"] = n
        return row

    assert pool.run(lambda row: row["n"], operator.add, 0, map(filled, range(100))) == 4950
    assert pool.run(filled, lambda total, row: total + row["n"], 0, range(100)) == 4950


def test_a_bare_pair_of_short_texts_is_not_taken_for_two_pairs(pool):
    with pytest.raises(rm.BadRowError, match="one pair"):
        pool.by_key(same, operator.add, [("US", "CA")])
