"""What fuzzing has found, each kind with its right outcome. fuzz/ has the fuzzers, which run outside the tests."""

import importlib
import json
import shutil
import struct
import zlib
from unittest import mock

import numpy as np
import pytest

import rowmill as rm
from fuzz import TARGETS, manifests, rserve
from rowmill.errors import BadRowError, RError, StateError
from rowmill.r import client, wire
from rowmill.storage.journal import POINTER, RECORD
from rowmill.storage.state import State
from tests.r.support import require_r

# Inputs as the fuzzers found them.
FOUND = {
    "delimited": [b'\xff\x00\x14\n9"x\r\n,4', b'"\x05sep="\n\n1\x0e'],
    "json_array": [b"\x07[,]", b'\x01{0Q}\\}"', b'\x03{"x":!}\r\n{"b":2.5,"b":true} {"\x05[{"\x01q['],
    "rserve": [
        *(b'"\x17\x08\x17\x01\x02\x03\x11\x01\x02', b'"\x17\x00\x11\x01\x04\x0c\r', b'"\x05', b'"', b"!", b"?", b" "),
        *(b'"\x17\t\x19\x01\x02\x03!\x08\x00\x00\xbe\x01\x02', b"date:", b"\x0b", b"\x17", b"\xff", b"\xa2\x0b"),
    ],
    "manifests": [b"N:Nx", b"nnql", b"N[_[", b"[[XA", b"1[Na", b"NN\x04z", b"\x00\xd0\x01\x00", b"z\x04_|", b"N[a\x0e"],
    "commit_records": [b"s\xd1d\xe4", b"lol\xe5-1\x1c", b"s\\u0000"],
}


@pytest.mark.parametrize("name", TARGETS)
def test_seeds_and_findings_pass_their_target(name, tmp_path_factory):
    target = importlib.import_module(f"fuzz.{name}")
    for data in [*target.SEEDS, *FOUND.get(name, [])]:
        target.check(data, tmp_path_factory.mktemp(name))


def rows_of(path, text, batch_rows=None, rejects=None, **options):
    path.write_text(text)
    rows = rm.collect()
    rm.Pusher(batch_rows=batch_rows, rejects=rejects).always(rows).push(rm.read(path, **options))
    return rows.frame.rows()


@pytest.mark.parametrize("quote", [True, False])
def test_a_ragged_row_that_is_cut_to_one_empty_field_is_null(tmp_path, quote):
    rows = rows_of(tmp_path / "in.csv", "x\n,cut\ny\n", names="a", sep=",", ragged=True, quote=quote)
    assert rows == [("x",), (None,), ("y",)]


def test_a_quote_is_never_taken_for_the_separator(tmp_path):
    assert rows_of(tmp_path / "in.csv", 'sep="\n1\n2\n')[-1] == ("2",)


@pytest.mark.parametrize("batch_rows", [1, None])
@pytest.mark.parametrize("text", ['[{"a":1},{"a":2},{"a":3}}]', '{"a":1} {"a":2} ] {"a":4}'])
def test_a_stray_bracket_is_reported_at_its_record(tmp_path, text, batch_rows):
    with pytest.raises(BadRowError, match="never opened") as caught:
        rows_of(tmp_path / "in.json", text, batch_rows)
    assert caught.value.record == 3


@pytest.mark.parametrize("neighbour", ["", "not JSON\n"])
def test_key_with_two_values_is_a_bad_row_beside_any_record(tmp_path, neighbour):
    text = neighbour + '{"b":2.5,"b":true}\n{"b":2.5}\n'
    assert rows_of(tmp_path / "in.jsonl", text, rejects=tmp_path / "rejects.csv") == [(2.5,)]


@pytest.mark.parametrize(
    "value",
    [
        'structure(0L, levels = c("a", "b"), class = "factor")',
        'structure(3L, levels = c("a", "b"), class = "factor")',
        'structure(1L, class = "integer64")',
        'structure(list(y = structure(list(a = 1, b = 1:3), class = "data.frame", row.names = 1L)), '
        'class = "data.frame", row.names = 1L)',
    ],
)
@pytest.mark.service
def test_a_malformed_r_object_is_a_bad_row(working_directory, value):
    require_r()
    (working_directory / "f.R").write_text(f"f <- function(d) {value}")
    with pytest.raises(BadRowError, match="malformed value"):
        rm.Pusher().always(rm.r_function("f", source="f.R")).push([{"x": 1}])


def nested(depth):
    value = wire.null()
    for _ in range(depth):
        value = wire.group(value)
    return value


@pytest.mark.parametrize(
    ("arriving", "message"),
    [
        (b"HTTP/1.1 400 Bad Request\r\n", "no valid header"),
        (struct.pack("<IIII", 0x10001, 0, 0, 0xFFFFFFFF), "does not fit in memory"),
        (rserve.message(b""), "cut short"),
        (rserve.answer([b"".join(wire.doubles(np.ones(3)))[:-8]]), "cut short"),
        (rserve.answer(wire.tagged(37, [struct.pack("<I", 99), b"raw"])), "cut short"),
        (rserve.answer(wire.tagged(63, [])), "kind 63"),
        (rserve.answer(nested(2000)), "nested more than"),
    ],
    ids=range(7),
)
def test_an_answer_that_is_not_rserves_is_an_error(tmp_path, arriving, message):
    replay = rserve.Replay(rserve.GREETING + rserve.message(b"") + arriving)
    with mock.patch.object(client, "_connect", return_value=replay), pytest.raises(RError, match=message):
        client.Connection(client.Address(str(tmp_path / "socket"))).evaluate(wire.null(), None)


@pytest.mark.parametrize(
    ("kind", "edit"),
    [
        ("map", lambda body: body.update(commit="2")),
        ("map", lambda body: body.update(content=None)),
        ("map", lambda body: body["content"].update(key=["absent"])),
        ("map", lambda body: body["content"].update(schema="../copy/data-000002-00001.arrow")),
        ("map", lambda body: body["files"].update({"../copy/data-000002-00001.arrow": [*body["files"].values()][0]})),  # noqa: RUF015
        ("reference", lambda body: body["content"].update(metric="unknown")),
        ("reference", lambda body: body["content"]["parts"].pop("grid")),
        ("reference", lambda body: body["content"]["parts"]["data"].update(values="../copy/data-000001-00001.npy")),
    ],
)
def test_a_wrong_manifest_with_the_right_checksum_is_damage(working_directory, kind, edit):
    for name in ("state", "copy"):
        shutil.copytree(manifests.SAMPLES / kind, working_directory / name)
    path = working_directory / "state" / "manifest.json"
    body = json.loads(path.read_text())
    del body["format_version"], body["crc32"]
    edit(body)
    crc32 = zlib.crc32(json.dumps(body, sort_keys=True).encode())
    path.write_text(json.dumps({"format_version": 1, "crc32": crc32, **body}))
    with pytest.raises(StateError, match="is damaged"):
        rm.Reference.open("state") if kind == "reference" else rm.Pusher().always(rm.collect()).push(rm.KeyMap("state"))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        *(
            (RECORD, json.dumps({"moves": [["new", "kept", "replace", 0], move], "mark": None}))
            for move in (["a", "kept", "rename", 0], ["a", "kept", "append", "4"], ["a\0", "b", "replace", 0])
        ),
        (RECORD, "[" * 5000),
        (POINTER, json.dumps("\ud800")),
    ],
    ids=range(5),
)
def test_a_damaged_commit_record_moves_no_file(tmp_path, name, text):
    files = {name: text, "new": "new", "kept": "kept"}
    for file, content in files.items():
        (tmp_path / file).write_text(content)
    with pytest.raises(StateError, match="cannot be read"):
        State(tmp_path)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == files
