"""`changes` compares by value when a column's type differs between deliveries, and its state loses no value."""

import json
import random
from datetime import UTC, date, datetime
from decimal import Decimal
from fractions import Fraction
from pathlib import Path

import openpyxl
import polars as pl
import pyarrow as pa
import pytest

import rowmill as rm
from tests.arrow_samples import SAMPLES, read_values

pytestmark = pytest.mark.usefixtures("working_directory")
both_modes = pytest.mark.parametrize("mode", ["snapshot", "updates"])
# Within a group, a value of one type can equal a value of another.
TYPE_GROUPS = [
    ["int8", "int64", "uint64", "halffloat", "float", "double", "decimal64(18,0)", "decimal128(38,20)"],
    ["string", "string_view", "dictionary<values=string,indices=int32,ordered=0>"],
    ["date32[day]", "timestamp[ms]", "timestamp[us]", "timestamp[ns]", "timestamp[ns,tz=UTC]"],
    ["timestamp[us]", "timestamp[us,tz=UTC]", "timestamp[us,tz=Europe/Paris]"],
    ["time32[s]", "time64[ns]"],
    ["duration[ms]", "duration[us]", "duration[ns]"],
    ["list<item:int64>", "list<item:uint64>", "list<item:double>", "fixed_size_list<item:float>[2]"],
    [name for name in SAMPLES if name.startswith("struct")],
]
RELATED_PAIRS = sorted({(old, new) for group in TYPE_GROUPS for old in group for new in group if old != new})
# Every type is also the old one and the new one of a seeded pair, and follows itself.
_SHUFFLED_NAMES = random.Random(0).sample(list(SAMPLES), len(SAMPLES))
OTHER_PAIRS = [*zip(SAMPLES, _SHUFFLED_NAMES, strict=True), *zip(SAMPLES, SAMPLES, strict=True)]


def push(delivery, *later_steps, rejects=None, **options):
    """Return `_change` by key."""
    output = rm.collect()
    step = rm.changes("state", "id", **{"max_deleted": 1} | options)
    rm.Pusher(rejects=rejects).always(step, *later_steps, output).push(delivery)
    return dict(output.frame.select("id", "_change").rows())


def make_frame(values, dtype=None):
    return pl.DataFrame({"id": range(len(values)), "value": pl.Series(values, dtype=dtype)})


def write_workbook(path, *rows):
    workbook = openpyxl.Workbook()
    for row in [["id", "value"], *rows]:
        workbook.active.append(row)
    workbook.save(path)
    return path


def write_json(path, values):
    Path(path).write_text("".join(json.dumps({"id": key, "value": value}) + "\n" for key, value in enumerate(values)))
    return path


def read_comparable(array, other_type):
    """Beside a decimal, a float with a fraction represents its shortest decimal."""
    values = read_values(array)
    if not (pa.types.is_floating(array.type) and pa.types.is_decimal(other_type)):
        return values
    texts = (array if array.type == pa.float64() else array.cast(pa.float32())).cast(pa.string()).to_pylist()
    return [
        Fraction(Decimal(text)) if isinstance(value, Fraction) and abs(value) < 2**53 else value
        for value, text in zip(values, texts, strict=True)
    ]


def pair_all_values(old_name, new_name):
    """Return two columns that pair each old value, and null, with each new one."""
    old, new = (
        [array[index : index + 1] for index in range(len(array))]
        + (
            []
            if pa.types.is_union(array.type) or pa.types.is_run_end_encoded(array.type)
            else [pa.nulls(1, array.type)]
        )
        for array in (SAMPLES[old_name], SAMPLES[new_name])
    )
    return pa.concat_arrays([value for value in old for _ in new]), pa.concat_arrays(new * len(old))


def check_drift(old_name, new_name, mode):
    """Return whether the deliveries were accepted."""
    old, new = pair_all_values(old_name, new_name)
    rejects = rm.collect()
    try:
        push(pa.table({"id": range(len(old)), "payload": old}), mode=mode)
        changes = push(pa.table({"id": range(len(new)), "payload": new}), mode=mode, rejects=rejects)
        stored = rm.History("state").read_as_of(1).sort("id").collect()
        rm.History("state").read_scd2().collect()
    except rm.RowmillError as error:
        message = str(error)
    else:
        assert all("'payload'" in cause for cause in rejects.frame["cause"])
        assert len(changes) + rejects.frame.height == len(new)
        assert mode == "updates" or not rejects.frame.height
        assert read_values(stored["payload"].to_arrow()) == read_values(old)
        pairs = list(zip(read_comparable(old, new.type), read_comparable(new, old.type), strict=True))
        has_text = any(isinstance(value, str) for value in pairs[0])
        for key, change in changes.items():
            old_value, new_value = pairs[key]
            # Text may equal the value that it parses to, which other tests cover.
            if not (has_text and type(old_value) is not type(new_value)):
                assert change == ("same" if old_value == new_value else "changed"), pairs[key]
        return True
    assert "payload" in message
    return False


@pytest.mark.slow
@pytest.mark.parametrize(("old_name", "new_name"), RELATED_PAIRS)
def test_related_types_are_compared_as_pyarrow_reads_them(old_name, new_name):
    assert check_drift(old_name, new_name, "snapshot") or "timestamp" in old_name + new_name


@pytest.mark.slow
@pytest.mark.parametrize(("old_name", "new_name"), RELATED_PAIRS[::3] + OTHER_PAIRS)
def test_any_type_drift_is_compared_by_value_or_refused(old_name, new_name):
    mode = random.Random(old_name + new_name).choice(["snapshot", "updates"])
    check_drift(old_name, new_name, "updates" if (old_name, new_name) in RELATED_PAIRS else mode)


@pytest.mark.slow
@both_modes
@pytest.mark.parametrize(
    "values",
    [[10, 2.5, 1e-7, 3.0], [{"a": 1}, {"b": 2.5}, {"b": 1, "a": 3}], [[1], [2.5], []], [True, False], [1, 2**60]],
    ids=["numbers", "objects", "arrays", "booleans", "integers"],
)
@pytest.mark.parametrize("placeholder", ["n/a", ""])
def test_one_string_in_a_json_column_changes_only_its_row(values, placeholder, mode):
    expected = dict.fromkeys(range(len(values)), "same") | {len(values): "changed"}
    push(write_json("1.jsonl", [*values, values[0]]), mode=mode)
    assert push(write_json("2.jsonl", [*values, placeholder]), mode=mode) == expected
    assert push(write_json("3.jsonl", [*values, values[1]]), mode=mode) == expected


def test_updates_remember_that_stored_text_was_a_number():
    push(write_json("1.jsonl", [10, 2.5, 30]), mode="updates")
    push(write_json("2.jsonl", ["n/a"]), mode="updates")
    assert push(write_json("3.jsonl", ["n/a", 2.5, 30]), mode="updates") == {0: "same", 1: "same", 2: "same"}


@both_modes
def test_only_the_workbook_cell_that_gains_a_time_or_text_is_changed(mode):
    days = [[1, date(2024, 1, 1)], [2, date(2024, 1, 2)]]
    push(write_workbook("1.xlsx", *days, [3, date(2024, 1, 3)]), mode=mode)
    for number, cell in enumerate([datetime(2024, 1, 3, 9, 30), "unknown", date(2024, 1, 3)], 2):
        assert push(write_workbook(f"{number}.xlsx", *days, [3, cell]), mode=mode) == {
            1: "same",
            2: "same",
            3: "changed",
        }


@pytest.mark.slow
@both_modes
@pytest.mark.parametrize(
    ("keys", "added_key"),
    [([1, 2], "2A"), ([1, 2], 2.5), ([1, 2.5], "2A"), ([date(2024, 1, 1), date(2024, 1, 2)], datetime(2024, 1, 2, 9))],
)
def test_workbook_key_of_another_type_is_one_new_row(keys, added_key, mode):
    rows = [[key, "a"] for key in keys]
    push(write_workbook("1.xlsx", *rows), mode=mode)
    assert list(push(write_workbook("2.xlsx", *rows, [added_key, "a"]), mode=mode).values()) == ["same", "same", "new"]
    deleted = rm.collect()
    assert list(push(write_workbook("3.xlsx", *rows), mode=mode, deleted=deleted).values()) == ["same", "same"]
    assert deleted.frame["id"].to_list() == ([added_key] if mode == "snapshot" else [])
    history = rm.History("state")
    assert history.list_versions().select("new", "changed", "deleted").rows()[1] == (1, 0, 0)
    assert history.read_changes(1, 2).collect().select("id", "_change").rows() == [(added_key, "new")]
    assert history.read_scd2().collect().height == 3
    history.rollback(1)
    assert list(push("2.xlsx", mode=mode).values()) == ["same", "same", "new"]


@pytest.mark.parametrize(
    ("old_keys", "new_keys"),
    [
        (
            pl.Series([datetime(2024, 1, 1), datetime(9999, 1, 1)]),
            pl.Series([datetime(2024, 1, 1), None]).dt.cast_time_unit("ns"),
        ),
        (pl.Series([datetime(2024, 1, 1), datetime(2024, 1, 2)]), pl.Series([datetime(2024, 1, 1, tzinfo=UTC), None])),
        (pl.Series([1, 2**53 + 1]), pl.Series([1.0, 2.0**53])),
        (pl.Series([Decimal("1.50"), Decimal("1.25")]), pl.Series([Decimal("1.5"), Decimal("1.2")])),
        (pl.Series([7, 8]), pl.Series(["7", "08"])),
    ],
)
def test_keys_of_another_type_are_matched_by_value(old_keys, new_keys):
    push(old_keys.to_frame("id"))
    deleted = rm.collect()
    assert list(push(new_keys.to_frame("id"), deleted=deleted).values()) == ["same", "new"]
    assert deleted.frame["id"].equals(old_keys[1:])
    assert rm.History("state").list_versions().select("new", "changed", "deleted").row(1) == (1, 0, 1)


def test_delimited_key_that_may_be_a_stored_integer_is_refused():
    push(pl.DataFrame({"id": [7, 8]}))
    Path("2.csv").write_text("id\n007\n8\n")
    with pytest.raises(rm.JobError, match=r"The key 'id' is Int64 .* '007'.* types="):
        push("2.csv")
    Path("3.csv").write_text("id\n7\n8\n8A\n")
    assert push("3.csv") == {"7": "same", "8": "same", "8A": "new"}
    assert push("2.csv")["007"] == "new"
    with pytest.raises(rm.JobError, match=r"The key 'id' is Int64 .* '007'.* types="):
        push(pl.DataFrame({"id": [7, 8]}))


@pytest.mark.slow
@pytest.mark.parametrize("is_rejected_before", [False, True])
@pytest.mark.parametrize(
    ("old", "new"),
    [
        (pl.Series(["n/a", "1.5"]), pl.Series([None, 1.5])),
        (pl.Series([2**53 + 1, 1]), pl.Series([2.0**53, 1.0])),
        (pl.Series([1.5, 1.0]), pl.Series([1, 1])),
        (pl.Series([datetime(9999, 1, 1), None]), pl.Series([None, None], dtype=pl.Datetime("ns"))),
        (pl.Series(["a", None]), None),
    ],
    ids=["text", "integer", "fraction", "timestamp", "dropped"],
)
def test_rejected_row_keeps_a_value_that_the_new_type_cannot_hold(old, new, is_rejected_before):
    push(make_frame(old))
    delivery = pl.DataFrame({"id": [0, 1]}) if new is None else make_frame(new)
    reject_first_row = (pl.col("id") - 1).cast(pl.UInt8).is_null().alias("unused")
    steps = [reject_first_row, rm.changes("state", "id", ignore="unused" if is_rejected_before else None)]
    report = rm.Pusher(rejects=rm.collect()).always(*(steps if is_rejected_before else steps[::-1])).push(delivery)
    assert report.rejects == 1
    assert rm.History("state").read_changes(1, 2).collect().is_empty()
    assert push(delivery, ignore="unused" if is_rejected_before else None) == {0: "changed", 1: "same"}


def test_emitted_deleted_row_is_converted_exactly_or_refused():
    push(make_frame(["1", "2.5", "n/a"]))
    with pytest.raises(rm.InputError, match=r"Column 'value' is Float64 .* 'n/a'"):
        push(make_frame([1.0]), emit_deleted=True)
    push(make_frame(["1", "2.5"]))
    values = rm.collect()
    push(make_frame([1.0]), values, emit_deleted=True)
    assert values.frame.select("value", "_change").rows() == [(1.0, "same"), (2.5, "deleted")]


def test_scd2_has_every_digit_of_every_version():
    push(make_frame([2**53 + 1, 1]))
    push(make_frame([0.5, 1.0]))
    values = rm.History("state").read_scd2().collect()["value"]
    assert sorted(map(Decimal, values)) == [Decimal("0.5"), 1, 2**53 + 1]


def test_updates_compare_arrays():
    vectors = make_frame([[1, 2], [3, 4]], pl.Array(pl.Float32, 2))
    push(vectors, mode="updates")
    assert push(make_frame([[1, 2], [3, 5]], pl.Array(pl.Float32, 2)), mode="updates") == {0: "same", 1: "changed"}


def write_orders(path, template):
    lines = [template.format(key=101 + index, day=13 + index % 16) for index in range(40)]
    Path(path).write_text("id;shipped;price\n" + "\n".join(lines))
    return path


@pytest.mark.parametrize(
    ("template", "column"),
    [
        ("{key};1/{day}/2024;1{day}0.50", "shipped"),
        ("{key};{day}.01.24 00:00;1{day}0.50", "shipped"),
        ("{key};2024-01-{day};1{day}0.5", "price"),
        ("{key};2024-01-{day};1,{day}0.50", "price"),
        ("{key};2024-01-{day};1{day}0,50", "price"),
        ("{key};2024-02-{day};1{day}0.51", None),
    ],
)
def test_notice_names_a_column_that_was_saved_in_another_format(template, column):
    job = rm.Pusher().always(rm.changes("state", "id"))
    job.push(write_orders("1.csv", "{key};2024-01-{day};1{day}0.50"))
    notices = job.push(write_orders("2.csv", template)).notices
    assert [notice.split("'")[1] for notice in notices if "types=" in notice] == ([column] if column else [])


@pytest.mark.parametrize("key_template", ["{key}.0", "00{key}"])
def test_keys_in_another_format_are_named_and_types_matches_them(key_template):
    push(write_orders("1.csv", "{key};a;b"))
    with pytest.raises(rm.InputError, match=r"The key column 'id' seems to have another format.*types="):
        push(write_orders("2.csv", key_template + ";a;b"), max_deleted=0.5)
    assert set(push(rm.read("2.csv", types={"id": int})).values()) == {"same"}
