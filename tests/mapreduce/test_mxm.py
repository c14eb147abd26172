"""The musiXmatch reader and the lyrics example."""

import gzip
import json
import re
import subprocess
import sys
from pathlib import Path

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rowmill as rm
from tests.mapreduce.songs import analyse, read_songs, write_songs

LYRICS = Path(__file__).parents[2] / "examples" / "lyrics.py"
WORDS = ["i", "été", "you"]
HEADER = "# About\n%i,été,you\n"


def load(path, **options):
    rows = rm.collect()
    rm.Pusher(**options).always(rows).push(rm.read(path, format="mxm"))
    return rows.frame


@pytest.fixture(scope="module")
def songs(tmp_path_factory):
    path = tmp_path_factory.mktemp("songs") / "songs.txt"
    write_songs(path, 3000)
    return path


@pytest.mark.parametrize("batch_rows", [100, None])
def test_a_file_of_many_blocks_equals_a_plain_loop(songs, batch_rows):
    rows = load(songs, batch_rows=batch_rows).drop("mxm_id").rows()
    assert [(track, dict(zip(words, counts, strict=True))) for track, words, counts in rows] == list(read_songs(songs))


def parse(line):
    """The row, or None for a bad one."""
    if not (found := re.fullmatch(r" *([^, ][^,]*),([^,:]+)((?:, *\d+:\d+ *)*)(, *)?", line)):
        return None
    pairs = [(int(index), int(count)) for index, count in re.findall(r"(\d+):(\d+)", found[3])]
    indices = [index for index, _ in pairs]
    if len(set(indices)) < len(indices) or not set(indices) <= {1, 2, 3}:
        return None
    return found[1], found[2], [WORDS[index - 1] for index in indices], [count for _, count in pairs]


PIECES = ["TRé", ",7", ",1:2", ",2:30", ",3:1", ",4:1", ",0:1", ",", ":", " ", "x", "-", "#", ",1:", "5"]


@settings(max_examples=150)
@given(
    st.lists(st.tuples(st.sampled_from(["T,1", ""]), st.lists(st.sampled_from(PIECES), max_size=5)), max_size=8),
    st.sampled_from(["\n", "\r\n", "\r"]),
)
def test_any_line_is_a_row_a_comment_or_a_bad_row(tmp_path_factory, drawn, line_end):
    path, rejects = tmp_path_factory.getbasetemp() / "lines.txt", rm.collect()
    lines = [start + "".join(pieces) for start, pieces in drawn]
    path.write_bytes((HEADER + "\n".join(lines)).replace("\n", line_end).encode())
    records = [line.lstrip() for line in lines if line.strip() and not line.lstrip().startswith("#")]
    assert load(path, rejects=rejects).rows() == [row for row in map(parse, records) if row]
    bad = [(number, line) for number, line in enumerate(records, 1) if not parse(line)]
    assert rejects.frame["record", "text"].rows() == bad


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b"B,2,4:1", "outside the vocabulary, which runs from 1 to 3"),
        (b"B,2,18446744073709551617:1", "not index:count"),
        (b"B,1:1,2:1", "does not start with a track id and a musiXmatch id"),
        (b"\xff,2,1:1", "not UTF-8"),
        (b"%other,words", "another vocabulary"),
    ],
)
def test_a_bad_line_is_explained(working_directory, line, cause):
    Path("in.txt").write_bytes(f"{HEADER}A,1,1:1\n".encode() + line)
    with pytest.raises(rm.BadRowError, match=f"in.txt, record 2: .*{cause}"):
        load("in.txt")


def test_files_may_be_compressed_joined_or_differ_in_vocabulary(working_directory):
    Path("a.txt.gz").write_bytes(gzip.compress(f"{HEADER}A,1,2:5\n{HEADER}B,2\n".encode()))
    Path("b.txt").write_text("%no,été\nC,3,2:1,1:4\n", encoding="utf-8-sig")
    assert load("*.txt*").rows() == [("A", "1", ["été"], [5]), ("B", "2", [], []), ("C", "3", ["été", "no"], [1, 4])]


@pytest.mark.parametrize("text", ["", "# Only a comment", "A,1,1:1\n%i\n"])
def test_a_file_with_no_vocabulary_is_refused(working_directory, text):
    Path("in.txt").write_text(text)
    with pytest.raises(rm.InputError, match="not in the musiXmatch format"):
        load("in.txt")


def test_it_is_no_output_format(working_directory):
    with pytest.raises(rm.JobError, match="Unknown format 'mxm'"):
        rm.Pusher().always(rm.write("out.txt", format="mxm")).push([{"a": 1}])


@pytest.mark.slow
def test_map_reduce_reads_it(songs):
    with rm.MapReduce(2) as pool:
        totals = pool.by_key(
            lambda song: zip(song["words"], song["counts"], strict=True), int.__add__, rm.read(songs, format="mxm")
        )
    assert totals == analyse(songs)[1]


@pytest.mark.slow
def test_the_four_analyses_equal_a_plain_loop(songs, working_directory):
    def run(*arguments):
        return subprocess.check_output([sys.executable, LYRICS, songs, *arguments], encoding="utf-8").splitlines()

    stats, totals, tracks = analyse(songs)
    assert json.loads(run("stats")[0]) == pytest.approx(stats)
    assert run("grep", "corazón") == tracks["corazón"]
    assert run("grep", "absent") == []
    assert run("top", "9") == [f"{word}\t{count}" for word, count in totals.most_common(9)]
    run("index", "-o", "index.jsonl")
    assert dict(pl.read_ndjson("index.jsonl").rows()) == tracks
