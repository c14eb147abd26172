"""Appending, backups, dated and numbered names, one file for each value, and a writer of the user's own."""

import csv
import datetime
import gzip
import os
import resource
import unicodedata
from collections import defaultdict
from pathlib import Path

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rowmill as rm
from rowmill.cli import main
from tests.connectors.common import push, visible_files
from tests.helpers import csv_rows, rows_of, save, snapshot


@pytest.mark.parametrize("name", ["log.csv", "log.tsv.gz", "log.jsonl", "log.csv.zst"])
def test_each_delivery_is_appended_once(name):
    save("1.csv", "a,b\n1,x\n")
    save("2.csv", "b,a\ny,2\n")
    applied = [
        push(given, rm.write(name, append=True)).already_applied for given in ("1.csv", "2.csv", "2.csv", "1.csv")
    ]
    assert applied == [False, False, True, True]
    assert rows_of(name) == [{"a": "1", "b": "x"}, {"a": "2", "b": "y"}]
    Path(name).unlink()
    push("2.csv", rm.write(name, append=True))
    push("1.csv", rm.write(name, append=True))
    assert [row["a"] for row in rows_of(name)] == ["2", "1"]


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_appending_follows_the_file_that_is_there(pack):
    name = save("log.csv" if pack is bytes else "log.csv.gz", pack(b"B;a\nx;1"))
    Path(name).chmod(0o600)
    push([{"a": 2, "b": "y;z"}], rm.write(name, append=True))
    assert (bytes if pack is bytes else gzip.decompress)(Path(name).read_bytes()) == b'B;a\nx;1\n"y;z";2\n'
    assert Path(name).stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("log.csv", b"a,c\n1,2\n", "it has the columns"),
        ("log.csv", b"a\n1\n", "it has the columns"),
        ("log.csv", "a,b\n".encode("utf-16"), "not in UTF-8"),
        ("log.csv.gz", gzip.compress(b"a,b\n1,2\n")[:-9], "cut short"),
    ],
)
def test_a_file_that_the_rows_would_spoil_is_left_alone(name, content, message):
    save(name, content)
    with pytest.raises(rm.OutputError, match=message):
        push([{"a": 1, "b": 2}], rm.write(name, append=True))
    assert snapshot(".") == {name: content}


def test_a_file_that_grows_during_the_run_is_not_overwritten():
    def rows():
        yield from ({"a": n} for n in range(10_000))
        save("log.csv", "a\nold\ntheirs\n")

    save("log.csv", "a\nold\n")
    with pytest.raises(rm.OutputError, match="changed while the job ran"):
        push(rows(), rm.write("log.csv", append=True))
    assert Path("log.csv").read_text() == "a\nold\ntheirs\n"


TRACKED = [("o/a.csv", {"append": True}), ("o/a.csv", {"backup": True}), ("o/{#}.csv", {}), ("o/{a}/x.csv", {})]


@pytest.mark.parametrize(("name", "options"), TRACKED)
def test_a_failed_push_and_a_dry_run_leave_no_trace(name, options):
    job = rm.Pusher(batch_rows=1).always(rm.write(name, **options))
    for _ in range(2):
        before = snapshot("."), sorted(Path().rglob("*"))
        with pytest.raises(rm.BadRowError):
            job.push([{"a": 1}, {"a": 2}, "no row"])
        assert job.push([{"a": 3}], dry_run=True).outputs == {name: 1}
        assert (snapshot("."), sorted(Path().rglob("*"))) == before
        job.push([{"a": 4}])


@pytest.mark.parametrize("options", [{}, {"append": True}])
def test_a_name_that_is_too_long_gets_a_message(options):
    with pytest.raises(rm.OutputError, match="too long"):
        push([{"a": 1}], rm.write("a" * 300 + ".csv", **options))


def test_a_backup_keeps_the_last_version_that_differs():
    for value, kept in (("1", None), ("2", b"a\n1\n"), ("2", b"a\n1\n"), ("3", b"a\n2\n")):
        push([{"a": value}], rm.write("out/a.csv", backup=True))
        files = visible_files("out")
        assert (files.pop("a.csv"), files.pop("a.csv.bak", None), files) == (f"a\n{value}\n".encode(), kept, {})


def test_numbers_follow_the_highest_file_and_are_not_used_again():
    Path("out").mkdir()
    save("out/r-007.csv", "theirs")
    save("out/r-x.csv", "theirs")
    save("in.csv", "a\n1\n")
    assert [push("in.csv", "out/r-{###}.csv").already_applied for _ in range(2)] == [False, True]
    Path("out/r-008.csv").rename("taken.csv")
    push([{"a": 2}], "out/r-{###}.csv")
    assert sorted(visible_files("out")) == ["r-007.csv", "r-009.csv", "r-x.csv"]


def test_a_dated_name_has_the_day_of_the_push():
    days = {datetime.date.today()}
    push([{"a": 1}], "out/{%Y/%m}/{{day}}-{%d}-{#}.csv")
    days.add(datetime.date.today())
    assert list(visible_files("out")) in [[f"{day:%Y/%m}/{{day}}-{day:%d}-1.csv"] for day in days]


def test_rejects_and_deleted_rows_can_be_appended():
    for name, keys in (("1.csv", "abc"), ("2.csv", "ab"), ("3.csv", "a")):
        save(name, "k,v\n" + "".join(f"{key},1\n" for key in keys) + "x,oops\n")
        step = rm.changes("state", key="k", deleted=rm.write("gone.csv", append=True))
        push(rm.read(name, types={"v": int}), step, rejects=rm.write("bad.csv", append=True))
    assert [row["k"] for row in csv_rows("gone.csv")] == ["c", "b"]
    assert [row["file"] for row in csv_rows("bad.csv")] == ["1.csv", "2.csv", "3.csv"]


AWKWARD = [
    "../x",
    "a/b",
    "a%2Fb",
    "/etc/x",
    "..",
    ".",
    "",
    None,
    "_null",
    "_empty",
    "a",
    "A",
    "a ",
    "a.",
    "é",
    "e\u0301",
]
AWKWARD += ["ß", "ss", "x\0", "x\\y", "*", "é" * 300, "é" * 300 + "x", "%" * 300, ".rowmill-0", "a-b", "b-a"]


def groups_in(folder, read=rows_of):
    """The rows of each file, having checked that no file system would take two of them for one."""
    names = list(visible_files(folder))
    assert len({unicodedata.normalize("NFD", name).casefold() for name in names}) == len(names)
    assert not any(part.startswith(".") or len(part.encode()) > 255 for name in names for part in name.split("/"))
    return sorted((read(Path(folder, name)) for name in names), key=lambda rows: rows[0]["n"])


def grouped(rows, by):
    groups = defaultdict(list)
    for row in rows:
        groups[tuple(row[name] for name in by)].append(row)
    return list(groups.values())


@pytest.mark.parametrize("pattern", ["out/{k}.jsonl", "out/{k}/part.parquet", "out/{k}-{k}-{k}.json.gz"])
def test_every_value_gets_its_own_file_inside_the_folder(pattern):
    rows = [{"n": n, "k": key} for n, key in enumerate(AWKWARD * 2)]
    push(rows, pattern, batch_rows=5)
    assert groups_in("out") == grouped(rows, "k")
    assert [path.name for path in Path().iterdir()] == ["out"]


@settings(max_examples=12)
@given(st.lists(st.lists(st.tuples(*[st.sampled_from(["a", "A", "a-a", "", None])] * 2), max_size=9), max_size=3))
def test_appending_by_value_keeps_each_value_in_one_file(tmp_path_factory, deliveries):
    folder, rows = tmp_path_factory.mktemp("split"), []
    for delivery in deliveries:
        new = [{"n": n, "j": j, "k": k} for n, (j, k) in enumerate(delivery, len(rows))]
        frame = pl.DataFrame(new, {"n": int, "j": str, "k": str})
        push(frame, rm.write(folder / "{j}-{k}.jsonl", append=True), batch_rows=2)
        rows += new
    assert groups_in(folder) == grouped(rows, "jk")


@settings(max_examples=15)
@given(st.lists(st.tuples(st.sampled_from("abc"), st.none() | st.text('x",;\n\r', max_size=4)), max_size=9))
def test_split_text_is_cut_only_between_records(tmp_path_factory, pairs):
    folder = tmp_path_factory.mktemp("split")
    save(folder / "b.csv", "v;n\n")
    save(folder / "c.csv", "n;v\n")
    frame = pl.DataFrame(pairs, {"k": str, "v": str}, orient="row").with_row_index("n")
    push(frame, rm.write(folder / "{k}.csv", ["n", "v"], append=True))
    for key in set(frame["k"]):
        with (folder / f"{key}.csv").open(newline="") as file:
            found = list(csv.DictReader(file, delimiter="," if key == "a" else ";"))
        assert found == [{"n": str(n), "v": value or ""} for n, (k, value) in enumerate(pairs) if k == key]


def test_groups_larger_than_memory_keep_their_order_and_types(monkeypatch):
    monkeypatch.setattr("rowmill.connectors.grouping._MEMORY_BYTES", 8000)
    frame = pl.DataFrame({"n": range(2000), "k": [n % 40 if n % 3 else 0 for n in range(2000)]})
    frame = frame.with_columns(kind=pl.lit("x", pl.Enum(["x", "y"])), both=pl.concat_list("n", "k"))
    push(frame, "out/{k}.parquet", batch_rows=50)
    assert groups_in("out", lambda path: pl.read_parquet(path).to_dicts()) == grouped(frame.to_dicts(), "k")
    assert pl.read_parquet("out/7.parquet").schema == frame.schema


def test_more_values_than_file_handles():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        push(pl.DataFrame({"k": [*range(2000)] * 2, "v": range(4000)}), rm.write("out/{k}.csv", columns="v"))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert visible_files("out") == {f"{k}.csv": f"v\n{k}\n{k + 2000}\n".encode() for k in range(2000)}


def test_files_of_the_last_push_go_and_other_files_stay():
    push([{"k": key} for key in ("kept", "gone", "edited")], "out/{k}/rows.csv")
    save("out/edited/rows.csv", "k\nedited by hand\n")
    Path("out/theirs").mkdir()
    save("out/theirs/rows.csv", "theirs")
    push([{"k": "kept"}, {"k": "new"}], "out/{k}/rows.csv")
    assert sorted(visible_files("out")) == ["edited/rows.csv.bak", "kept/rows.csv", "new/rows.csv", "theirs/rows.csv"]
    assert not Path("out/gone").exists()


def test_a_value_cannot_overwrite_an_input_or_another_output():
    save("in.csv", "k\nin\nbad\n")
    with pytest.raises(rm.JobError, match="both an input and an output"):
        push("in.csv", "{k}.csv")
    with pytest.raises(rm.JobError, match="Two outputs"):
        push("in.csv", "out/{k}.csv", rejects="out/bad.csv")
    with pytest.raises(rm.JobError, match="both an input and an output"):
        push("in.csv", rm.write("in.csv", append=True))
    with pytest.raises(rm.JobError, match=r"no column 'kk'.*\{\{"):
        push("in.csv", "out/{kk}.csv")
    assert snapshot(".") == {"in.csv": b"k\nin\nbad\n"}


def test_the_command_splits_real_data_by_country(sample_data):
    assert main(["copy", str(sample_data / "exim/applications-2010.csv"), "-o", "out/{Country}.csv", "-q"]) == 0
    files = {name: csv_rows(Path("out", name)) for name in visible_files("out")}
    assert (len(files), len(files["Brazil.csv"]), sum(map(len, files.values()))) == (92, 88, 3743)


class Recorder(rm.Writer):
    def __init__(self, fails=False):
        self.calls, self.fails = [], fails

    def start(self, schema):
        self.calls.append(schema.names())

    def write(self, rows):
        self.calls += rows["a"].to_list()

    def commit(self, delivery):
        if self.fails:
            raise ConnectionError("mine")
        self.delivery = delivery
        self.calls.append("commit")

    def abort(self):
        self.calls.append("abort")


def test_a_writer_gets_rows_in_order_and_the_same_delivery_for_the_same_files():
    save("in.csv", "a,b\n" + "".join(f"{n},x\n" for n in range(50)))
    first, again, edited, dry = Recorder(), Recorder(), Recorder(), Recorder()
    push("in.csv", rm.write(first, columns="a"), batch_rows=3)
    os.utime("in.csv", (1, 1))
    push("in.csv", rm.write(again, columns="a"))
    push(save("in.csv", "a,b\n1,y\n"), rm.write(edited, columns="a"))
    rm.Pusher().always(rm.write(dry)).push("in.csv", dry_run=True)
    assert first.calls == [["a"], *map(str, range(50)), "commit"]
    assert None is not first.delivery == again.delivery != edited.delivery
    assert dry.calls == []


def test_a_writer_that_cannot_commit_holds_back_everything_else():
    writer = Recorder(fails=True)
    with pytest.raises(ConnectionError, match="mine"):
        push([{"a": 1}], rm.changes("state", key="a"), "out.csv", rm.write(writer, columns="a"))
    assert writer.calls == [["a"], 1, "abort"]
    assert not list(Path().iterdir())
