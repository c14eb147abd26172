import pytest

import rowmill as rm
from rowmill.connectors.kafka import cluster
from services.server import free_ports
from tests.helpers import rows_of

URL = "kafka://127.0.0.1:9/topic"


@pytest.mark.parametrize(
    ("url", "name"),
    [
        ("kafka://Host/t", "kafka://host:9092/t"),
        ("KAFKA://b:2,a:1,b:2/T.x-1/", "kafka://a:1,b:2/T.x-1"),
        ("kafka://[::1]:5/t?sasl.password=s@e/c?ret&acks=all", "kafka://[::1]:5/t"),
    ],
)
def test_an_address_is_named_without_its_settings(url, name):
    assert rm.write(url).name == name


@pytest.mark.parametrize(
    "url",
    [
        "kafka://user:secret@host/t",
        "kafka://user:secret?@host/t",
        "kafka://user:se/secret@host/t",
        "kafka://host:secret/t",
        "kafka://host:70000/secret",
        "kafka:///secret",
        "kafka://secret",
        "kafka://host/secret/b",
        "kafka://secret/..",
        "kafka://host/t?sasl.password=a&secret",
        "kafka://host/t?sasl.password=a&secret=b",
    ],
)
@pytest.mark.parametrize("make", [rm.read, rm.write])
def test_a_malformed_address_is_not_repeated(url, make):
    with pytest.raises(rm.JobError, match="Give a topic as") as caught:
        make(url)
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize(
    "setting",
    [
        "acks=1",
        "topic.request.required.acks=0",
        "enable.idempotence=false",
        "enable.auto.commit=true",
        "isolation.level=read_uncommitted",
        "auto.offset.reset=latest",
        "transactional.id=mine",
        "group.id=mine",
        "bootstrap.servers=other",
        "partition.assignment.strategy=cooperative-sticky",
    ],
)
def test_settings_that_would_break_the_guarantee_are_refused(setting):
    name, value = setting.split("=")
    with pytest.raises(rm.JobError, match=name.removeprefix("topic.")):
        rm.read(f"{URL}?{setting}")
    with pytest.raises(rm.JobError, match=name.removeprefix("topic.")):
        rm.write(URL, settings={name: value})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"skip": 1}, "skip= does not apply to a topic"),
        ({"sheet": "a"}, "sheet= does not apply"),
        ({"sep": ",", "names": ["a"], "header": True}, "header= does not apply"),
        ({"ragged": True}, "ragged= does not apply to JSON"),
        ({"format": "json", "sep": ","}, "sep= does not apply to JSON"),
        ({"format": "parquet"}, "Unknown format for messages"),
        ({"metadata": "ofset"}, "Did you mean 'offset'"),
        ({"start": "end"}, "Unknown start"),
        ({"group": ""}, "name of a consumer group"),
        ({"names": ["a", "a"]}, "named 'a'"),
        ({"group": "g"}, "needs checkpoint="),
        ({"start": "latest"}, "needs checkpoint="),
        ({"settings": {"linger.mss": 5}}, "No such configuration property"),
    ],
)
def test_options_that_do_not_apply_are_refused(options, message):
    with pytest.raises(rm.RowmillError, match=message):
        rows_of(URL, **options)


def test_a_broker_that_was_never_there_is_an_error(monkeypatch):
    monkeypatch.setattr(cluster, "FIRST_CONTACT_SECONDS", 0.3)
    url = f"kafka://127.0.0.1:{free_ports(1)[0]}/t"
    with pytest.raises(rm.InputError, match=r"Cannot connect to kafka://127.*refused"):
        rows_of(url)
    with pytest.raises(rm.OutputError, match="Cannot connect"):
        rm.Pusher().always(rm.write(url)).push([{"a": 1}])


def test_a_missing_topic_is_an_error_and_is_not_created(broker, working_directory):
    for checkpoint in (None, "checkpoint"):
        with pytest.raises(rm.InputError, match="There is no topic 'absent'"):
            rm.Pusher().push(f"{broker.address}/absent", checkpoint=checkpoint)


def secured(broker, protocol, **changes):
    settings = {"security.protocol": protocol, "ssl.ca.location": str(broker.certificate)}
    if protocol == "SASL_SSL":
        settings |= {"sasl.mechanism": "PLAIN", "sasl.username": broker.user, "sasl.password": broker.password}
    return settings | {name.replace("_", "."): value for name, value in changes.items()}


@pytest.mark.parametrize("protocol", ["SSL", "SASL_SSL"])
def test_a_stream_runs_over_tls_and_with_a_password(broker, new_topic, working_directory, protocol, caplog, capfd):
    source, target = new_topic().produce([{"a": 1}]), new_topic()
    settings, address = secured(broker, protocol), f"kafka://{broker.listeners[protocol]}"
    query = "&".join(f"{name}={value}" for name, value in settings.items())
    given = rm.read(f"{address}/{source.name}?{query}")
    job = rm.Pusher().always(rm.write(f"{address}/{target.name}", settings=settings), rm.write("out.csv"))
    report = job.push(given, checkpoint="checkpoint")
    assert target.rows() == [{"a": 1}]
    stored = [path.read_text() for path in working_directory.rglob("*.json")]
    shown = [*stored, repr(given), str(job), repr(job), str(report), repr(report), caplog.text, *capfd.readouterr()]
    assert stored
    assert not any(broker.password in text for text in shown)


def test_a_wrong_password_is_an_error_that_does_not_show_it(broker, topic, capfd):
    url = f"kafka://{broker.listeners['SASL_SSL']}/{topic.name}"
    with pytest.raises(rm.InputError, match="Invalid username or password") as caught:
        rows_of(url, settings=secured(broker, "SASL_SSL", sasl_password="secret"))
    assert "secret" not in str(caught.value) + capfd.readouterr().err


def test_a_certificate_that_is_not_trusted_is_an_error(broker, topic):
    with pytest.raises(rm.InputError, match="certificate verify failed"):
        rows_of(f"kafka://{broker.listeners['SSL']}/{topic.name}", settings={"security.protocol": "SSL"})
