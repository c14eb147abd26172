"""A local S3 server, and an environment in which a client can reach nothing else."""

import itertools
import os
import re
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import pytest

from services.testing import skip_or_fail

KEY, SECRET = "AKIAMADEUPFORTESTS00", "made/up+secret/for/tests/0000000000000000"
_numbers = itertools.count()


@dataclass
class Bucket:
    name: str
    endpoint: str
    client: object
    log: Path

    @property
    def settings(self):
        return {"endpoint_url": self.endpoint, "key": KEY, "secret": SECRET}

    def put(self, name, content):
        """Returns the object's address."""
        self.client.put_object(Bucket=self.name, Key=name, Body=content)
        return f"s3://{self.name}/{name}"


def s3_environment(endpoint):
    """For processes that were started before the `bucket` fixture, such as a cluster's workers."""
    return {
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    """The server's address and its log of requests."""
    log = tmp_path_factory.mktemp("s3") / "log"
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", "0"]
    environment = {**os.environ, "AWS_EC2_METADATA_DISABLED": "true"}
    with log.open("w") as file, subprocess.Popen(command, stdout=file, stderr=file, env=environment) as server:
        try:
            deadline = time.monotonic() + 90
            while not (address := re.search(r"Running on (http://127\.0\.0\.1:\d+)", log.read_text())):
                if server.poll() is not None or time.monotonic() > deadline:
                    skip_or_fail(f"moto's S3 server did not start: {log.read_text()}")
                time.sleep(0.05)
            yield address[1], log
        finally:
            server.kill()


@pytest.fixture
def bucket(s3_server, monkeypatch):
    """An empty bucket, with the server and the keys in the environment."""
    import boto3
    import s3fs

    endpoint, log = s3_server
    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
        monkeypatch.delenv(name)
    for name, value in s3_environment(endpoint).items():
        monkeypatch.setenv(name, value)
    s3fs.S3FileSystem.clear_instance_cache()
    client = boto3.Session().client("s3", endpoint_url=endpoint)
    name = f"bucket{next(_numbers)}"
    client.create_bucket(Bucket=name)
    yield Bucket(name, endpoint, client, log)
    client.close()


@pytest.fixture
def s3_in_docs(bucket):
    bucket.put("2024/part1.csv", b"id,name\n1,Ada\n")
    bucket.put("2024/part2.csv", b"id,name\n2,Bo\n")
    return {"s3://deliveries": f"s3://{bucket.name}", "http://localhost:9000": bucket.endpoint}
