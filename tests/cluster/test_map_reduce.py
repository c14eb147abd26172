"""The cases of the local pool, and the shuffle."""

import datetime
import fractions
import itertools
import operator
import os
from dataclasses import dataclass

import numpy as np
import pytest

import rowmill as rm
from tests.mapreduce import test_map_reduce as local
from tests.mapreduce.test_map_reduce import (  # noqa: F401
    fold_by_key,
    same,
    test_a_bad_row_of_an_input_has_its_file_and_record,
    test_a_failing_mapper_shows_its_traceback_and_item_and_an_endless_input_is_not_drained,
    test_a_failing_reducer_is_named,
    test_a_reducer_that_is_associative_on_most_values_is_still_folded_in_order,
    test_keys_meet_whatever_the_hash_seeds,
    test_no_data_and_no_workers,
    test_no_kind_of_error_is_taken_for_the_end,
    test_sum_and_product_on_the_same_workers,
    test_what_cannot_travel_gets_a_clear_error,
    test_with_combine_the_workers_fold_and_the_initial_value_is_left_alone,
    test_workers_fold_what_is_associative,
)


@pytest.fixture
def pool(cluster):
    with rm.MapReduce(cluster=cluster.client) as workers:
        yield workers


@pytest.fixture
def few_groups_are_many(monkeypatch):
    monkeypatch.setattr("rowmill.mapreduce.shuffle.MANY_GROUPS", 50)
    monkeypatch.setattr("rowmill.mapreduce.shuffle.SOURCE_BYTES", 50_000)


def test_a_reducer_that_does_not_commute(pool):
    local.test_run_equals_the_sequential_fold.hypothesis.inner_test(pool, list(range(300)), iter, "start")


def test_the_work_of_a_killed_worker_is_redone(pool, tmp_path):
    def die_once(n):
        if n == 700 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os._exit(1)
        return [n]

    assert pool.run(die_once, operator.iadd, [], range(1000)) == list(range(1000))
    assert (tmp_path / "died").exists()


@pytest.mark.usefixtures("few_groups_are_many")
@pytest.mark.parametrize(("reduce", "memory_mb"), [(operator.add, 99), (operator.sub, 99), (operator.add, 1)])
def test_many_groups_are_shuffled_and_equal_keys_meet(cluster, pool, reduce, memory_mb):
    @dataclass(frozen=True)
    class Key:
        name: str

    def pairs(n):
        number = [int, float, np.int64, np.float32, complex, fractions.Fraction][n % 6](n % 101)
        keys = [f"key {n % 9000}", np.str_(f"key {n % 11}"), (None, n % 7), Key(f"{n % 3}"), None, number, b"b"]
        keys += [datetime.date(2024, 1, 1 + n % 9), np.True_, frozenset("ab")]
        return [(key, f"{n} " if reduce is operator.add else n) for key in (keys if n % 13 == 0 else keys[:1])]

    with cluster.tasks_run() as tasks:
        groups = pool.by_key(pairs, reduce, range(20_000), memory_mb=memory_mb)
    expected = fold_by_key(reduce, itertools.chain.from_iterable(map(pairs, range(20_000))))
    assert any("shuffle" in name for name in tasks)
    if memory_mb == 1:
        assert not isinstance(groups, dict)
        assert dict(groups.items()) == expected
    else:
        assert list(groups.items()) == list(expected.items())


@pytest.mark.usefixtures("few_groups_are_many")
def test_a_shuffle_survives_a_killed_worker_and_names_a_failing_reducer(pool, tmp_path):
    def minus(first, second):
        if second == 19_000 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os._exit(1)
        return first - second

    expected = fold_by_key(operator.sub, [(n % 5000, n) for n in range(20_000)])
    assert pool.by_key(lambda n: [(n % 5000, n)], minus, range(20_000)) == expected
    assert (tmp_path / "died").exists()
    with pytest.raises(rm.BadRowError, match=r"(?s)In reduce, sub: TypeError.*The key was 4999"):
        pool.by_key(lambda n: [(n % 5000, "x" if n == 9999 else n)], operator.sub, range(10_000))
