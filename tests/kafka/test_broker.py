import socket

import pytest

from services.jars import UnavailableError
from services.kafka import Kafka


def test_the_broker_listens_on_its_own_loopback_ports_and_no_others(broker):
    assert broker.listening() == {("127.0.0.1", port) for port in broker.ports}


def test_a_port_in_use_is_named(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(UnavailableError, match=f"needs port {port}"):
            Kafka(tmp_path, [port, port]).start()


def test_the_oracle_sees_only_committed_messages(topic):
    topic.produce([{"a": 1}, None]).produce([{"a": 2}], transaction="abort").produce([{"a": 3}], transaction="commit")
    assert topic.rows() == [{"a": 1}, None, {"a": 3}]
    assert len(topic.messages("read_uncommitted")) == 4
