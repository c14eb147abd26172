import inspect
import io
import json
import logging
import signal
import subprocess
import sys
from pathlib import Path

import polars as pl
import pytest

import rowmill as rm
from rowmill.cli import main, options
from rowmill.connectors.file_source import FileSource
from tests.helpers import csv_rows, rows_of, save

pytestmark = pytest.mark.usefixtures("working_directory")
ROWMILL = [sys.executable, "-m", "rowmill"]


def piped(data, *arguments):
    return subprocess.run([*ROWMILL, *arguments], input=data, capture_output=True, check=True)


@pytest.mark.slow
def test_standard_input_and_output_carry_only_rows():
    done = piped(b"a;b\n1;x\n", "copy", "-", "-o", "-", "--types", "a=int", "--output-format", "jsonl")
    assert done.stdout == b'{"a":1,"b":"x"}\n'
    assert b"1 rows read" in done.stderr
    parquet = piped(done.stdout, "copy", "-", "--format", "jsonl", "--output-format", "parquet").stdout
    assert pl.read_parquet(io.BytesIO(parquet)).rows() == [(1, "x")]
    assert piped(parquet, "copy", "-", "--format", "parquet", "-q").stdout == b"a,b\n1,x\n"


def test_the_shared_options():
    save("in.txt", "title\n1|NA\nx|2\n3|4\n5|6\n")
    options = "--skip 1 --sep | --names a,b --types a=int --null NA --limit 3 --rejects bad.csv --workers 1"
    assert main(["copy", "in.txt", "-o", "out.csv", "--dry-run", *options.split()]) == 0
    assert not Path("out.csv").exists()
    assert main(["copy", "in.txt", "-o", "out.csv", *options.split()]) == 0
    assert (Path("out.csv").read_text(), csv_rows("bad.csv")[0]["text"]) == ("a,b\n1,\n3,4\n", "x|2")


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        ("copy none.csv", 1, "There is no file none.csv"),
        ("copy in.csv --types a=int", 1, "in.csv, record 1"),
        ("copy in.csv --types a=integr", 2, "Did you mean"),
        ("copy in.csv -o out.what", 2, "format"),
        ("copy in.csv --sample 5", 2, "sample"),
        ("changes in.csv --key c --state s -o out", 2, "no column 'c'"),
        ("changes in.csv --key a --state in.csv -o out", 1, "is a file"),
    ],
)
def test_a_mistake_gets_a_message_and_an_exit_code(arguments, code, message, capsys):
    save("in.csv", "a,b\nx,y\n")
    assert main(arguments.split()) == code
    assert message in capsys.readouterr().err
    assert [path.name for path in Path().iterdir()] == ["in.csv"]


def test_each_option_of_the_library_has_a_flag():
    def arguments(function):
        return set(inspect.signature(function).parameters)

    assert arguments(rm.read) == {"path", *options.READ, *options.STREAM}
    assert arguments(rm.write) == {"path", "settings", *options.WRITE}
    assert arguments(rm.Pusher.push) == {"self", "inputs", "until", *options.DELIVERY, *options.PUSH}


def test_a_closed_pipe_is_quiet():
    pl.DataFrame({"n": range(500_000)}).write_csv("in.csv")
    with subprocess.Popen([*ROWMILL, "copy", "in.csv"], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.readline()
        process.stdout.close()
        assert process.stderr.read() == b""
    assert process.returncode == 128 + signal.SIGPIPE


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_command_leaves_nothing(number):
    arguments = [*ROWMILL, "changes", "-", "--key", "n", "--state", "state", "-o", "out"]
    restore = {"preexec_fn": lambda: signal.signal(signal.SIGINT, signal.default_int_handler)}
    with subprocess.Popen(arguments, stdin=subprocess.PIPE, stderr=subprocess.PIPE, **restore) as process:
        process.stdin.write(pl.DataFrame({"n": range(900_000)}).write_csv().encode())
        process.stdin.flush()
        process.send_signal(number)
        process.stdin.close()
        assert b"Traceback" not in process.stderr.read()
    assert (process.returncode, list(Path().iterdir())) == (128 + number, [])


SIGNALLED_WHILE_LOADING = """
import os, signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)
pending = [{number}]
def at_import(event, facts):
    if event == "import" and facts[0] == "polars" and pending:
        os.kill(os.getpid(), pending.pop())
sys.addaudithook(at_import)
from rowmill.cli import run_console
sys.exit(run_console())
"""


@pytest.mark.parametrize(("number", "word"), [(signal.SIGINT, "Interrupted"), (signal.SIGTERM, "Terminated")])
def test_a_signal_while_the_libraries_load_gives_no_traceback(number, word):
    program = SIGNALLED_WHILE_LOADING.format(number=int(number))
    command = [sys.executable, "-c", program, "copy", save("in.csv", "a\n1\n"), "-o", "out.csv"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr, Path("out.csv").exists()) == (128 + number, f"rowmill: {word}.\n", False)


@pytest.mark.parametrize("quiet", [[], ["-q"]])
def test_compiling_is_announced_unless_quiet(quiet):
    program = """
import rowmill.cli.group, rowmill.jit
rowmill.cli.group._Group.invoke = lambda *_: rowmill.jit._announce()
rowmill.cli.run_console()
"""
    command = [sys.executable, "-c", program, "copy", save("in.csv", "a\n1\n"), *quiet]
    assert (b"note: Compiling kernels" in subprocess.run(command, capture_output=True).stderr) == (not quiet)


def test_a_job_file_loads_only_the_features_that_it_uses():
    save("in.csv", "a\n1\n")
    save("job.toml", 'input = "in.csv"\n[[step]]\nwrite = "out.csv"\n')
    program = "import sys, rowmill.cli; rowmill.cli.main(['run', 'job.toml']); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout.split()
    assert csv_rows("out.csv") == [{"a": "1"}]
    assert [name for name in loaded if name.startswith(("rowmill.knn", "rowmill.r.", "rowmill.mapreduce"))] == []


def test_a_missing_column_of_a_table_points_to_a_flag_that_exists(capsys):
    assert main(["copy", save("a.csv", "a\n1\n"), "-o", "out.db", "--table", "t"]) == 0
    wider = ["copy", save("b.csv", "a,b\n1,2\n"), "-o", "out.db", "--table", "t"]
    assert main(wider) == 2
    assert "(--output-columns)" in capsys.readouterr().err
    assert main([*wider, "--output-columns", "a"]) == 0


def test_keys_does_not_repeat_an_address(capsys):
    assert main(["keys", "postgresql://user:hunter2@127.0.0.1/db"]) == 2
    assert "hunter2" not in capsys.readouterr().err


def test_json_is_all_that_standard_output_holds(capsys):
    save("in.csv", "a\n1\nx\n")
    assert main(["copy", "in.csv", "-o", "out.csv", "--types", "a=int", "--rejects", "bad.csv", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["ok"], report["rows"], report["outputs"]) == (True, 2, {"out.csv": 1, "bad.csv": 1})
    assert (report["steps"][0]["rows_out"], report["first_rejects"][0]["text"]) == (1, "x")

    assert main(["copy", "in.csv", "-o", "out.csv", "--types", "a=int", "--json"]) == 1
    out, err = capsys.readouterr()
    message = err.removeprefix("rowmill: ").strip()
    error = {"type": "BadRowError", "message": message, "file": "in.csv", "record": 2}
    assert json.loads(out) == {"ok": False, "exit_code": 1, "error": error}

    assert main(["copy", "in.csv", "--typo", "-o", "out.csv", "--json"]) == 2
    assert json.loads(capsys.readouterr().out)["exit_code"] == 2


@pytest.mark.parametrize(
    ("arguments", "rows"),
    [("copy in.csv", "a\n1\n"), ("run job.toml", "a\n1\n"), ("copy in.csv --typo", ""), ("copy none.csv", "")],
)
def test_json_gives_way_to_rows(arguments, rows, capsys):
    save("in.csv", "a\n1\n")
    save("job.toml", "input = 'in.csv'\n[[step]]\nwrite = '-'")
    main([*arguments.split(), "--json"])
    out, err = capsys.readouterr()
    assert (out, json.loads(err.splitlines()[-1])["ok"]) == (rows, bool(rows))


def test_changes_keeps_a_table_equal_to_the_feed():
    arguments = ["--key", "id", "--state", "state", "-o", "shop.db", "--table", "t"]
    assert main(["changes", save("1.csv", "id,v\n1,a\n2,b\n3,c\n"), *arguments]) == 0
    assert main(["changes", save("2.csv", "id,v\n1,a\n2,B\n4,d\n"), *arguments]) == 0
    assert sorted((row["id"], row["v"]) for row in rows_of("shop.db")) == [("1", "a"), ("2", "B"), ("4", "d")]


@pytest.mark.parametrize(("input_name", "expected_code"), [("in.csv", 0), ("missing.csv", 1)])
def test_in_process_call_preserves_host_logging_and_signal_handlers(input_name, expected_code, caplog):
    def get_host_state():
        return list(logging.root.handlers), logging.root.level, signal.getsignal(signal.SIGTERM)

    save("in.csv", "a\n1\n")
    caplog.set_level(logging.INFO)
    state_before_call = get_host_state()
    assert main(["copy", input_name, "-o", "out.csv"]) == expected_code
    assert get_host_state() == state_before_call


def test_read_flag_lists_each_input_once_to_find_its_format(monkeypatch):
    listed_patterns = []
    get_applicable_options = FileSource.get_applicable_options

    def record_listing(source):
        listed_patterns.append(source.pattern)
        return get_applicable_options(source)

    monkeypatch.setattr(FileSource, "get_applicable_options", record_listing)
    pl.DataFrame({"a": ["5"], "b": ["6"]}).write_parquet("3.parquet")
    paths = [str(save("1.csv", "a;b\n1;2\n")), str(save("2.csv", "a;b\n3;4\n")), "3.parquet"]
    assert main(["copy", *paths, "--sep", ";", "-o", "out.csv"]) == 0
    assert Path("out.csv").read_text() == "a,b\n1,2\n3,4\n5,6\n"
    assert listed_patterns == paths
