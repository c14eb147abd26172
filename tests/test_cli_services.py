"""The commands on a real broker, a real HBase and a real cluster."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from rowmill.cli import main
from tests.helpers import csv_rows, save
from tests.kafka.fixtures import eventually

pytestmark = pytest.mark.usefixtures("working_directory")


def rowmill(line):
    assert main(line.split()) == 0


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_knn_follows_a_topic_until_it_is_stopped(new_topic, number):
    queries, found, rejects = new_topic().produce(["a|1", "b|oops", "c|9"]), new_topic(), new_topic()
    save("points.csv", "name,x\nlow,0\nhigh,10\n")
    line = (
        f"knn {queries.url} points.csv --on x -k 1 --ref-alike --sep | --names id,x --format csv --metadata offset "
        f"--follow --group watchers --start earliest --checkpoint at --commit-seconds 0.2 --setting client.id=hunter2 "
        f"-o {found.url} --rejects {rejects.url} --output-setting client.id=hunter2 --json --report run.html"
    )
    restore = {"preexec_fn": lambda: signal.signal(signal.SIGINT, signal.default_int_handler)}
    with subprocess.Popen([sys.executable, "-m", "rowmill", *line.split()], stdout=subprocess.PIPE, **restore) as job:
        try:
            eventually(lambda: job.poll() is not None or len(found.rows()) == 2)
            job.send_signal(number)
            printed = job.communicate(timeout=60)[0].decode()
        finally:
            job.kill()
    assert job.returncode == 0
    assert [(row["id"], row["_offset"], row["ref_name"]) for row in found.rows()] == [("a", 0, "low"), ("c", 2, "high")]
    assert [row["text"] for row in rejects.rows()] == ["b|oops"]
    report = json.loads(printed)
    assert (report["rows"], sum(report["steps"][0]["breakdowns"]["Neighbours by distance"].values())) == (3, 2)
    assert "hunter2" not in printed + Path("run.html").read_text()


def test_changes_takes_a_topic_as_updates_unless_told_otherwise(topic, capsys):
    topic.produce([{"id": "a", "v": 1}, {"id": "a", "v": 2}])
    rowmill(f"changes {topic.url} --key id --state updates -o out --json")
    assert [row["v"] for name in ("new", "changed") for row in csv_rows(f"out/{name}.csv")] == ["1", "2"]
    assert json.loads(capsys.readouterr().out)["steps"][0]["breakdowns"] == {"Changed rows by column": {"v": 1}}
    assert main(f"changes {topic.url} --key id --state whole -o out --mode snapshot".split()) == 1
    assert "comes twice" in capsys.readouterr().err


def test_changes_keeps_a_topic_and_a_table_equal_to_the_feed(topic, hbase_table):
    hbase_table.create()
    for number, text in enumerate(["id,v\n1,a\n2,b\n3,c\n", "id,v\n1,a\n2,B\n4,d\n"]):
        for state, url in (("topic", topic.url), ("table", hbase_table.url)):
            rowmill(f"changes {save(f'{number}.csv', text)} --key id --state {state} -o {url}")
    latest = {
        message.key().decode(): row and row["v"] for message, row in zip(topic.messages(), topic.rows(), strict=True)
    }
    assert latest == {"1": "a", "2": "B", "3": None, "4": "d"}
    assert {key: cells["d:v"] for key, cells in hbase_table.rows().items()} == {"1": "a", "2": "B", "4": "d"}


def test_addresses_are_references_and_take_a_key_map(topic, hbase_table):
    save("points.csv", "name,x\nlow,0\nhigh,10\n")
    rowmill(f"copy points.csv -o {hbase_table.create().url} --key name")
    rowmill("changes points.csv --key name --state state -o out")
    rowmill(f"keys state -o {topic.url} --output-setting linger.ms=1")
    rowmill(f"index {topic.url} --on x --setting client.id=test -o index")
    save("queries.csv", "x\n7\n")
    for reference in (topic.url, hbase_table.url, "index"):
        rowmill(f"knn queries.csv {reference} --on x -k 1 -o near.csv")
        assert [row["knn_distance"] for row in csv_rows("near.csv")] == ["3.0"]


def test_a_job_file_resumes_a_topic_and_takes_settings_from_the_command(new_topic, capsys):
    source, target = new_topic().produce([{"n": 1}]), new_topic()
    job = f"""checkpoint = "at"
    commit_seconds = 1
    input = {{ path = "{source.url}", metadata = ["offset"], settings = {{ client.id = "reader" }} }}
    [[step]]
    write = "{target.url}"
    """
    rowmill(f"run {save('job.toml', job)}")
    source.produce([{"n": 2}])
    rowmill("run job.toml --setting fetch.wait.max.ms=20 --output-setting linger.ms=1")
    assert target.rows() == [{"n": 1, "_offset": 0}, {"n": 2, "_offset": 1}]
    for flag in ("--setting", "--output-setting"):
        assert main(["run", "job.toml", flag, "no.such.setting=1"]) == 2
        assert "no.such.setting" in capsys.readouterr().err


def test_the_report_is_the_same_on_a_cluster(cluster, capsys):
    save("points.csv", "x\n" + "".join(f"{n * n}\n" for n in range(300)))
    reports = []
    for option in ("", f"--cluster {cluster.address}"):
        rowmill(f"knn points.csv points.csv --on x -k 2 -o near.csv --json {option}")
        reports.append(json.loads(capsys.readouterr().out))
    local, remote = reports
    assert remote["driver_bytes"] > 0 == local["driver_bytes"]
    assert remote["steps"][0]["breakdowns"] == local["steps"][0]["breakdowns"] != {}
