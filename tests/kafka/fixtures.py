"""A real broker, and new topics on it."""

import pytest

from services.kafka import Kafka
from services.testing import running
from services.topic import Topic as Topic
from services.topic import eventually as eventually


@pytest.fixture(scope="session")
def broker(tmp_path_factory):
    """One for each test process. A test may stop it or restart it, and must leave it running."""
    with running(Kafka(tmp_path_factory.mktemp("kafka"), secure=True)) as server:
        yield server


@pytest.fixture
def new_topic(broker):
    """Makes empty topics: `new_topic(partitions=3, cleanup_policy="compact")`."""
    return lambda partitions=1, **config: Topic(broker).create(partitions, **config)


@pytest.fixture
def topic(new_topic):
    """An empty topic of one partition."""
    return new_topic()


@pytest.fixture
def kafka_in_docs(broker):
    """For pages that use the usual address."""
    return {"localhost:9092": broker.servers, "127.0.0.1:9092": broker.servers}
