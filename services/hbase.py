"""Standalone HBase, which embeds ZooKeeper, and its Thrift gateway."""

import socket
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from xml.sax.saxutils import escape

from services.jars import fetch
from services.server import HOST, QUICK_START, Server, free_ports, java

# HBase declares Hadoop 3.4.2, which calls Subject.getSubject. That throws UnsupportedOperationException on Java 25.
HADOOP_GROUP = "org.apache.hadoop"
ARTIFACTS = (
    "org.apache.hbase:hbase-server:2.6.4-hadoop3",
    "org.apache.hbase:hbase-thrift:2.6.4-hadoop3",
    f"{HADOOP_GROUP}:hadoop-client:3.5.0",
    f"{HADOOP_GROUP}:hadoop-common:3.5.0",
    f"{HADOOP_GROUP}:hadoop-hdfs:3.5.0",
)
# The gateway, ZooKeeper, the master and the region server.
USUAL_PORTS = (9090, 2181, 16000, 16020)
SETTINGS: dict[str, object] = {
    "hbase.cluster.distributed": "false",
    # The local file system cannot promise what HDFS does.
    "hbase.unsafe.stream.capability.enforce": "false",
    "hbase.wal.provider": "filesystem",
    "hbase.zookeeper.quorum": HOST,
    "hbase.zookeeper.property.clientPortAddress": HOST,
    "hbase.master.ipc.address": HOST,
    "hbase.regionserver.ipc.address": HOST,
    "hbase.master.hostname": "localhost",
    "hbase.unsafe.regionserver.hostname": "localhost",
    "hbase.master.info.port": -1,
    "hbase.regionserver.info.port": -1,
    "hbase.master.wait.on.regionservers.timeout": 100,
    "hbase.master.wait.on.regionservers.interval": 100,
    "hbase.procedure.remote.dispatcher.delay.msec": 10,
    "hbase.assignment.dispatch.wait.msec": 10,
    "hbase.client.pause": 50,
    "hbase.regionserver.handler.count": 8,
    "hbase.server.allocator.buffer.size": 16 << 10,
}
OPENED = ("java.io", "java.nio", "java.lang", "java.lang.reflect", "java.util", "java.util.concurrent")
OPENED_INTERNALS = ("sun.nio.ch", "jdk.internal.ref", "jdk.internal.misc")
LOGGING = """log4j.rootLogger=WARN,console
log4j.logger.org.apache.hadoop.hbase.master.HMaster=INFO
log4j.appender.console=org.apache.log4j.ConsoleAppender
log4j.appender.console.layout=org.apache.log4j.PatternLayout
log4j.appender.console.layout.ConversionPattern=%d %p %c{1}: %m%n
"""
STARTED = b"Master has completed initialization"


class HBase(Server):
    """Its gateway has HBase's default transport and protocol: buffered and binary."""

    name = "HBase"

    def __init__(
        self, folder: Path, ports: Sequence[int] | None = None, settings: Mapping[str, object] | None = None
    ) -> None:
        super().__init__(folder.resolve(), ports or free_ports(len(USUAL_PORTS)))
        self.port, zookeeper, master, region_server = self.ports
        self.address = f"hbase://{HOST}:{self.port}"
        self.settings = SETTINGS | {
            "hbase.rootdir": f"file://{self.folder / 'data'}",
            "hbase.tmp.dir": self.folder / "tmp",
            "hadoop.tmp.dir": self.folder / "tmp",
            "hbase.zookeeper.property.clientPort": zookeeper,
            "hbase.master.port": master,
            "hbase.regionserver.port": region_server,
            **(settings or {}),
        }
        self._gateways: dict[int, subprocess.Popen[bytes]] = {}

    def launch(self) -> None:
        self.log.write_bytes(b"")
        (self.folder / "log4j.properties").write_text(LOGGING)
        # Java takes names from this file alone, so that it never asks a name server for the machine's own.
        (self.folder / "hosts").write_text(f"{HOST} localhost {socket.gethostname()}\n")
        (self.folder / "hbase-site.xml").write_text(_as_xml(self.settings))
        self.run(self.command("org.apache.hadoop.hbase.master.HMaster", "start", heap="768m"))
        self.wait_until(lambda: STARTED in self.log.read_bytes())
        self.start_gateway(self.port)

    def start_gateway(self, port: int, *options: str) -> None:
        """Options are those of `hbase thrift`, such as --framed and --compact."""
        main = "org.apache.hadoop.hbase.thrift.ThriftServer"
        arguments = [*options, "-b", HOST, "-p", str(port), "--infoport", "-1", "start"]
        self._gateways[port] = self.run(self.command(main, *arguments))
        self.wait_until(lambda: self.is_listening(port))
        self.assert_loopback_only()

    def kill_gateway(self, port: int) -> None:
        gateway = self._gateways.pop(port)
        self.processes.remove(gateway)
        gateway.kill()
        gateway.wait()

    def command(self, main: str, *arguments: str, heap: str = "384m") -> list[str]:
        """Runs one of HBase's programs with this server's settings, if the working folder is the server's."""
        options = [
            *QUICK_START,
            *(f"--add-opens=java.base/{package}=ALL-UNNAMED" for package in OPENED + OPENED_INTERNALS),
            "-Djdk.net.hosts.file=hosts",
        ]
        jars = fetch("hbase", *ARTIFACTS, overridden_group=HADOOP_GROUP)
        command = java(jars, main, *arguments, heap=heap, options=options)
        command[command.index("-cp") + 1] += ":."  # HBase finds its settings on the class path.
        return command


def _as_xml(settings: Mapping[str, object]) -> str:
    each = "<property><name>{}</name><value>{}</value></property>\n"
    properties = "".join(each.format(name, escape(str(value))) for name, value in settings.items())
    return f"<configuration>\n{properties}</configuration>\n"
