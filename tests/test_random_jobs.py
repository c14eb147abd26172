"""Random jobs on random rows give what the naive interpreter gives, at any batch size, on any number of workers."""

import copy
import functools
import itertools

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rowmill as rm
from tests.interpreter import Interpreter

SCHEMA = {"k": pl.String, "v": pl.Int64, "t": pl.String}
EXPRESSIONS = {
    "double": pl.col("v") * 2 % 7,
    "parse": pl.col("t").cast(pl.Int64),
    "one": pl.lit(1, pl.Int64),
    "key_of_v": (pl.col("v") % 3).replace_strict({0: "a", 1: "b", 2: "c"}, default=None),
    "floor_by_49": (pl.col("v") * 49.0 // 49).cast(pl.Int64),
    "overflow": pl.col("v") * 2**61 // 2**61,
    "quotient": (pl.col("v") + 0.1) / 3,
    "remainder": (pl.col("v") * 49.0 + 0.5) % 49,
    "chain": pl.col("v") / 49 * 49 - pl.col("v") / 0.7 / 10,
    "is_whole": pl.col("v") * 49 / 49 == pl.col("v"),
    "large": pl.col("v") > 2,
    "is_a": pl.col("k") == "a",
    "parsed_large": pl.col("t").cast(pl.Int64) > 2,
}


def one_of(*choices):
    """Tuples with one of each choice's options."""
    return st.tuples(*(st.sampled_from(choice.split("|")) for choice in choices))


maps = "m|m|m|other"
routing = st.one_of(one_of("write", "first|second"), one_of("write", "first|narrow"), st.just(("stop",)))
map_steps = st.one_of(one_of("put|put_if_absent|delete|add|count|min|max", maps), one_of("get", maps, "|old_"))
row_steps = st.one_of(
    one_of("set", "v|w", "double|parse|one|floor_by_49|overflow"),
    one_of("set", "f", "quotient|remainder|chain"),
    one_of("set", "k", "key_of_v"),
    one_of("explode|explode|row_number"),
)
map_conditions = one_of("if_found|if_miss|if_match|if_diff|if_dup", maps)
conditions = one_of("only_if", "large|is_a|parsed_large|is_whole")


def jobs(conditions, steps, *other_rules):
    rule = st.tuples(conditions, st.lists(steps, min_size=1, max_size=3))
    return st.lists(st.one_of(rule, rule, rule, *other_rules), min_size=2, max_size=5)


JOBS = {
    "rows": jobs(st.none() | conditions, row_steps | routing, st.just((None, [("sort",)]))),
    "maps": jobs(st.none() | map_conditions | map_conditions, map_steps | routing),
    "mixed": jobs(
        st.none() | conditions | map_conditions, map_steps | row_steps | routing, st.just((None, [("sort",)]))
    ),
}
row = st.fixed_dictionaries(
    {
        "k": st.sampled_from(["a", "a", "a", "b", "c", "d", "e", None]),
        "v": st.sampled_from([0, 1, 2, 3, 4, None]),
        "t": st.sampled_from(["1", "3", "4", "4 1", "2 x 3", "x", None]),
    }
)


def create_narrow_output(path):
    """Return an output that rejects each row whose `t` is longer than one character."""
    return rm.write(path, layout={"t": "text:1"})


def build(job, pusher, keymaps, outputs, reuses_steps=False):
    numbers = itertools.count()

    def steps_of(name, *arguments):
        if name == "set":
            return [EXPRESSIONS[arguments[1]].alias(arguments[0])]
        if name == "write":
            return [outputs[arguments[0]]]
        if name == "explode":
            parts = f"parts{next(numbers)}"
            return [pl.col("t").str.split(" ").alias(parts), rm.explode(parts), pl.col(parts).alias("t")]
        if not arguments:
            return [{"stop": rm.stop(), "sort": rm.sort("v"), "row_number": rm.row_number("n")}[name]]
        keymap = keymaps[arguments[0]]
        special = {"count": keymap.add(1), "put_if_absent": keymap.put(if_absent=True)}
        return [special.get(name) or getattr(keymap, name)(*arguments[1:])]

    get_steps = functools.cache(steps_of) if reuses_steps else steps_of
    for condition, steps in job:
        built = [one for step in steps for one in (steps_of if step == ("explode",) else get_steps)(*step)]
        if condition is None:
            pusher = pusher.always(*built)
        else:
            name, argument = condition
            pusher = getattr(pusher, name)(EXPRESSIONS[argument] if name == "only_if" else keymaps[argument], *built)
    return pusher


def without_nulls(rows):
    return [{name: value for name, value in row.items() if value is not None and "parts" not in name} for row in rows]


@pytest.mark.slow
@pytest.mark.parametrize(("batch_rows", "workers"), [(1, 1), (1, 2), (7, 1), (7, 2), (None, 1), (None, 2)])
@pytest.mark.parametrize("kind", JOBS)
@given(data=st.data(), rows=st.lists(row, min_size=4, max_size=24), stored=st.lists(row, min_size=1, max_size=3))
@settings(max_examples=50)
def test_a_random_job_equals_the_interpreter(tmp_path_factory, kind, batch_rows, workers, data, rows, stored):
    job = [*data.draw(JOBS[kind]), (None, [("write", "last")])]
    folder = tmp_path_factory.mktemp("job")
    keymaps = {"m": rm.KeyMap(key="k", value="v"), "other": rm.KeyMap(folder / "map", "k", "v")}
    rm.Pusher().always(*(keymap.put() for keymap in keymaps.values())).push(pl.DataFrame(stored, SCHEMA))
    before = {name: {row["k"]: row["v"] for row in stored} for name in keymaps}
    expected = Interpreter(job, copy.deepcopy(before))
    expected.push(rows)
    outputs = {name: rm.collect() for name in ("first", "second", "last")}
    narrow_path = folder / "narrow.bin"
    all_outputs = outputs | {"narrow": create_narrow_output(narrow_path)}
    reuses_steps = data.draw(st.booleans())
    create_job = functools.partial(build, job, keymaps=keymaps, outputs=all_outputs, reuses_steps=reuses_steps)
    source = pl.DataFrame(rows, SCHEMA)
    if data.draw(st.booleans()):
        source.with_columns(filler=1).write_csv(folder / "in.csv")
        source = rm.read(folder / "in.csv", types={"v": int})
        for output in expected.outputs.values():
            output[:] = [row | {"filler": "1"} for row in output]

    if expected.rejects:
        with pytest.raises(rm.BadRowError) as error:
            create_job(rm.Pusher(batch_rows=batch_rows)).push(source, workers=workers)
        assert error.value.record == expected.rejects[0]
        assert {name: dict(keymap.frame.rows()) for name, keymap in keymaps.items()} == before

    bad = rm.collect()
    report = create_job(rm.Pusher(batch_rows=batch_rows, rejects=bad)).push(source, workers=workers)
    for name, output in outputs.items():
        assert without_nulls(output.frame.to_dicts()) == without_nulls(expected.outputs[name]), name
    narrow_text = narrow_path.read_text() if narrow_path.exists() else ""
    assert narrow_text == "".join(row["t"] or "\0" for row in expected.outputs["narrow"])
    assert bad.frame["record"].to_list() == expected.rejects
    assert {name: dict(keymap.frame.rows()) for name, keymap in keymaps.items()} == expected.maps
    assert [len(keymap) for keymap in keymaps.values()] == [len(table) for table in expected.maps.values()]
    assert (report.rows, report.rejects) == (len(rows), len(expected.rejects))
