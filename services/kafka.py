"""Apache Kafka as one KRaft node."""

import base64
import secrets
import subprocess
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path

from services.jars import UnavailableError, fetch, program
from services.server import HOST, QUICK_START, Server, free_ports, java

ARTIFACTS = ("org.apache.kafka:kafka_2.13:4.4.0", "org.slf4j:slf4j-simple:1.7.36")
USUAL_PORTS = (9092, 9093)
SETTINGS: dict[str, object] = {
    "process.roles": "broker,controller",
    "node.id": 1,
    "controller.listener.names": "CONTROLLER",
    "inter.broker.listener.name": "PLAINTEXT",
    "log.dirs": "data",
    "auto.create.topics.enable": "false",
    "offsets.topic.replication.factor": 1,
    "offsets.topic.num.partitions": 1,
    "transaction.state.log.replication.factor": 1,
    "transaction.state.log.min.isr": 1,
    "transaction.state.log.num.partitions": 1,
    "share.coordinator.state.topic.replication.factor": 1,
    "share.coordinator.state.topic.min.isr": 1,
    "group.initial.rebalance.delay.ms": 0,
    "group.min.session.timeout.ms": 1000,
    "transaction.abort.timed.out.transaction.cleanup.interval.ms": 1000,
    # After a crash, the node cannot register again until its old session has run out.
    "broker.heartbeat.interval.ms": 250,
    "broker.session.timeout.ms": 4000,
    "log.cleaner.dedupe.buffer.size": 4 << 20,
    "log.cleaner.backoff.ms": 500,
    "log.index.size.max.bytes": 1 << 20,
}
# The broker's ports are open some time before it takes requests.
STARTED = b"Kafka Server started"


class Kafka(Server):
    """With `secure` it also has a TLS listener, and one that asks for a password (SASL/PLAIN) inside TLS.

    ACLs then apply to the user of that listener.
    """

    name = "Kafka"

    def __init__(
        self,
        folder: Path,
        ports: Sequence[int] | None = None,
        secure: bool = False,
        settings: Mapping[str, object] | None = None,
        heap: str = "512m",
        java_options: Sequence[str] = QUICK_START,
    ) -> None:
        protocols = ["PLAINTEXT", "CONTROLLER", *(["SSL", "SASL_SSL"] if secure else [])]
        super().__init__(folder, ports or free_ports(len(protocols)))
        self.listeners = {protocol: f"{HOST}:{port}" for protocol, port in zip(protocols, self.ports, strict=True)}
        self.servers = self.listeners["PLAINTEXT"]
        self.address = f"kafka://{self.servers}"
        self.user, self.password = "rowmill", secrets.token_hex(12)
        self.certificate = folder / "certificate.pem"
        self.settings = SETTINGS | self._addresses() | (self._security() if secure else {}) | dict(settings or {})
        self.heap, self.java_options = heap, java_options

    def launch(self) -> None:
        jars = fetch("kafka", *ARTIFACTS)
        (self.folder / "server.properties").write_text("".join(f"{k}={v}\n" for k, v in self.settings.items()))
        if "SSL" in self.listeners and not self.certificate.exists():
            self._make_certificate()
        if not (self.folder / "data" / "meta.properties").exists():
            cluster = base64.urlsafe_b64encode(uuid.uuid4().bytes).decode().rstrip("=")
            self._prepare(java(jars, "kafka.tools.StorageTool", "format", f"-t={cluster}", "-c", "server.properties"))
        self.log.write_bytes(b"")
        options = [*self.java_options, "-Dorg.slf4j.simpleLogger.showDateTime=true"]
        self.run(java(jars, "kafka.Kafka", "server.properties", heap=self.heap, options=options))
        self.wait_until(lambda: STARTED in self.log.read_bytes())

    def _addresses(self) -> dict[str, object]:
        listeners = ",".join(f"{protocol}://{address}" for protocol, address in self.listeners.items())
        return {
            "listeners": listeners,
            "advertised.listeners": listeners,
            "listener.security.protocol.map": "CONTROLLER:PLAINTEXT,PLAINTEXT:PLAINTEXT,SSL:SSL,SASL_SSL:SASL_SSL",
            "controller.quorum.voters": f"1@{self.listeners['CONTROLLER']}",
        }

    def _security(self) -> dict[str, object]:
        login = f'org.apache.kafka.common.security.plain.PlainLoginModule required user_{self.user}="{self.password}";'
        return {
            "ssl.keystore.type": "PKCS12",
            "ssl.keystore.location": "keys.p12",
            "ssl.keystore.password": self.password,
            "sasl.enabled.mechanisms": "PLAIN",
            "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
            "allow.everyone.if.no.acl.found": "true",
            "super.users": "User:ANONYMOUS",
            "listener.name.sasl_ssl.plain.sasl.jaas.config": login,
        }

    def _make_certificate(self) -> None:
        keytool = [program("keytool"), *(f"-J{option}" for option in QUICK_START)]
        store = ["-keystore", "keys.p12", "-storepass", self.password, "-alias", "broker"]
        self._prepare([*keytool, "-genkeypair", *store, "-keyalg", "EC", "-dname", "CN=test", "-ext", f"san=ip:{HOST}"])
        self._prepare([*keytool, "-exportcert", *store, "-rfc", "-file", self.certificate.name])

    def _prepare(self, command: Sequence[str]) -> None:
        done = subprocess.run(command, cwd=self.folder, capture_output=True, text=True)
        if done.returncode:
            raise UnavailableError(
                f"Kafka could not be set up in {self.folder}:\n{(done.stdout + done.stderr)[-2000:]}"
            )
